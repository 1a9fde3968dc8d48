"""The profile that ONNX Runtime writes: a Chrome trace with one event per node and run."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from stridescope.backends.onnxruntime.protos import StoredType, translate_dtype

type TraceEvent = Mapping[str, Any]
_KERNEL_SUFFIX = "_kernel_time"
_CONTROL_FLOW_OPS = ("If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")


@dataclass(frozen=True)
class NodeEvent:
    name: str
    start_us: float
    """From the start of its run."""
    duration_us: float
    arguments: Mapping[str, Any]
    subgraph_times_us: Counter[str] | None = None
    """For a control flow node, the total time of the nodes that its subgraphs ran, by op type."""

    @property
    def op_type(self) -> str:
        return str(self.arguments.get("op_name", ""))

    @property
    def provider(self) -> str | None:
        return self.arguments.get("provider")

    def get_byte_count(self, key: str) -> int | None:
        return int(self.arguments[key]) if key in self.arguments else None

    def get_types(self, key: str) -> list[StoredType]:
        """Return the types under "input_type_shape" or "output_type_shape". Values that are not tensors have none."""
        entries = self.arguments.get(key) or ()
        return [StoredType(translate_dtype(name), tuple(shape)) for entry in entries for name, shape in entry.items()]


@dataclass(frozen=True)
class TraceRun:
    duration_us: float
    events: list[NodeEvent]
    """Of the top-level nodes, in order. The time of a subgraph's nodes is part of their parent's."""


def split_runs(events: Iterable[TraceEvent]) -> list[TraceRun]:
    """Group the node events of a profile by run. The events of an incomplete last run are dropped."""
    runs = []
    pending_events: list[NodeEvent] = []
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith(_KERNEL_SUFFIX):
            subgraph_times_us = None
            if event["args"].get("op_name") in _CONTROL_FLOW_OPS:
                subgraph_times_us = Counter[str]()
                # An event is written when it ends, so a subgraph's events directly precede that of its parent.
                while pending_events and pending_events[-1].start_us > event["ts"]:
                    child = pending_events.pop()
                    subgraph_times_us.update(child.subgraph_times_us or {child.op_type: round(child.duration_us)})
            name = event["name"].removesuffix(_KERNEL_SUFFIX)
            pending_events.append(NodeEvent(name, event["ts"], event["dur"], event["args"], subgraph_times_us))
        elif event.get("name") == "model_run":
            node_events = [replace(item, start_us=item.start_us - event["ts"]) for item in pending_events]
            runs.append(TraceRun(event["dur"], node_events))
            pending_events = []
    return runs


def match_events(nodes: Sequence[onnx.NodeProto], run: TraceRun) -> list[NodeEvent | None]:
    """Return the event of each of `nodes`. An unnamed node is matched by op type, since both lists have one order."""
    node_names = {node.name for node in nodes}
    queues: defaultdict[tuple[str, str], deque[NodeEvent]] = defaultdict(deque)
    for event in run.events:
        queues[event.name if event.name in node_names else "", event.op_type].append(event)
    return [queue.popleft() if (queue := queues[node.name, node.op_type]) else None for node in nodes]


def read_traced_types(nodes: Sequence[onnx.NodeProto], events: Sequence[NodeEvent | None]) -> dict[str, StoredType]:
    """Return the types that the tensors had in a run, by name."""
    types: dict[str, StoredType] = {}
    for node, event in zip(nodes, events, strict=True):
        for names, key in ((node.input, "input_type_shape"), (node.output, "output_type_shape")):
            present_names = list(filter(None, names))
            # The lists omit sequences and prepacked weights, so only a complete one can be aligned.
            if event and len(traced_types := event.get_types(key)) == len(present_names):
                types.update(zip(present_names, traced_types, strict=True))
    return types
