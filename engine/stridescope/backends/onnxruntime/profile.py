"""A run of ONNX Runtime on another machine: the model from `optimized_model_filepath`, with its profile."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
import onnx
from google.protobuf.message import DecodeError

from stridescope.backends.categories import classify_op
from stridescope.backends.document import build_saved_document
from stridescope.backends.graph import EngineGraph
from stridescope.backends.onnxruntime import OPTIMIZED_MODEL, layouts
from stridescope.backends.onnxruntime.graph_reader import build_engine_graph
from stridescope.backends.onnxruntime.in_place import count_arena_bytes
from stridescope.backends.onnxruntime.trace import TraceRun, match_events, split_runs
from stridescope.document import DeviceRecord, Document, EngineRecord
from stridescope.errors import InputError
from stridescope.files import read_text

_CPU_PROVIDER = "CPUExecutionProvider"
_FUSION_SUFFIX = re.compile(r"/\w+Fusion(?:/|_token_\d+)*$")
"""A fusion appends its name to that of one of the nodes that it replaces."""
_GPU_PROVIDER_PREFIXES = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX", "Dml", "WebGpu")


def read_profile(path: Path, timing_path: Path | None = None) -> Document:
    """Implements `TimedProfileReader.read_profile`."""
    if timing_path is None:
        raise InputError(f"{path} is ONNX Runtime's profile; open the optimized model, and give this as its profile")
    model, runs = _read_model(path), _read_runs(timing_path)
    runs = [_rename_reorder_events(model.graph.node, run) for run in runs]
    _check_same_graph(model.graph.node, runs[-1], path, timing_path)
    timed_runs, notices = _select_runs_at_last_shapes(runs)
    try:
        graph = build_engine_graph(model, timed_runs)
        graph.arena_bytes = count_arena_bytes(runs) if len(timed_runs) == len(runs) else None
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} or its profile {timing_path} is corrupt: {type(error).__name__} {error}") from error
    _complete_nodes(graph)
    graph.notices += notices
    providers = list(dict.fromkeys(event.provider or _CPU_PROVIDER for event in runs[-1].events))
    if providers != [_CPU_PROVIDER]:
        graph.notices.append("node times are measured on the host, so an asynchronous provider's may be launch times")
    labels = [provider.removesuffix("ExecutionProvider") for provider in providers]
    device = DeviceRecord(
        id=providers[0],
        name=f"ONNX Runtime {', '.join(labels)}",
        kind="gpu" if any(provider.startswith(_GPU_PROVIDER_PREFIXES) for provider in providers) else "cpu",
        driver="unknown",
        problem=None,
    )
    engine = EngineRecord(name="onnxruntime", version=None)
    return build_saved_document(
        graph, path, engine, device, OPTIMIZED_MODEL.stage_name, "The graph that ONNX Runtime ran."
    )


def _complete_nodes(graph: EngineGraph) -> None:
    """Set the categories and origins, which come from the source model in a live run."""
    producer_origins: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.kind == "input":
            node.origin = [node.name]
        elif node.kind == "reorder":
            node.origin = list(producer_origins.get(node.inputs[0], ())) if node.inputs else []
        elif node.kind == "compute":
            node.category = classify_op(node.op)
            # A new node may be named after its op alone.
            is_generated = node.attributes.get("domain") and re.fullmatch(
                rf"{re.escape(node.op)}(_token_\d+)?", node.name
            )
            node.origin = [] if is_generated else [_FUSION_SUFFIX.sub("", name) for name in node.origin]
        producer_origins |= {tensor.name: node.origin for tensor in node.outputs}


def _read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except DecodeError as error:
        raise InputError(f"{path} is corrupt, or is not an ONNX model") from error
    if not model.graph.node:
        raise InputError(f"{path} is corrupt, or is not an ONNX model: it has no nodes")
    return model


class _TraceEvent(TypedDict):
    name: str
    ts: float
    dur: Annotated[float, msgspec.Meta(ge=0)]
    cat: NotRequired[str]
    args: dict[str, Any]


def _read_runs(path: Path) -> list[TraceRun]:
    try:
        runs = split_runs(msgspec.json.decode(read_text(path), type=list[_TraceEvent]))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt, or is not a profile from ONNX Runtime: {error}") from error
    if not (runs := [run for run in runs if run.events]):
        raise InputError(f"{path} has no complete run; run the session before end_profiling()")
    return runs


def _rename_reorder_events(nodes: Sequence[onnx.NodeProto], run: TraceRun) -> TraceRun:
    """Each session numbers its reorders differently, so where the order is the same, that identifies them."""
    if len(nodes) != len(run.events):
        return run
    events = []
    for node, event in zip(nodes, run.events, strict=True):
        is_reorder = layouts.is_blocked_reorder(node)
        if node.op_type != event.op_type or not (is_reorder or node.name in ("", event.name)):
            return run
        events.append(dataclasses.replace(event, name=node.name) if is_reorder else event)
    return TraceRun(run.duration_us, events)


def _check_same_graph(nodes: Sequence[onnx.NodeProto], run: TraceRun, path: Path, timing_path: Path) -> None:
    matched_ids = set(map(id, match_events(nodes, run)))
    # ONNX Runtime turns Constant nodes into initializers at every optimization level.
    untimed_count = sum(node.op_type != "Constant" for node in nodes) - len(matched_ids - {id(None)})
    unmatched_events = [event for event in run.events if id(event) not in matched_ids]
    if unmatched_events:
        first = unmatched_events[0]
        cause = f"{len(unmatched_events)} of its {len(run.events)} nodes, such as {first.op_type} {first.name[:80]!r},"
        cause += " are not in that model"
    elif untimed_count:
        cause = f"{untimed_count} of that model's nodes did not run"
    else:
        return
    raise InputError(
        f"{timing_path} is not the profile of {path}: {cause}; use the model that the same session saved to "
        "optimized_model_filepath"
    )


def _select_runs_at_last_shapes(runs: list[TraceRun]) -> tuple[list[TraceRun], list[str]]:
    """A median over different input shapes would describe none of them."""

    def get_shapes(run: TraceRun) -> list[object]:
        return [event.arguments.get("output_type_shape") for event in run.events]

    last_shapes = get_shapes(runs[-1])
    selected = [run for run in runs if get_shapes(run) == last_shapes]
    notices = []
    if len(selected) < len(runs):
        notices.append(f"the profile has runs at several shapes; times are of the {len(selected)} at the last run's")
    if len(selected) == 1:
        notices.append("times are of one run, which includes the warm-up; profile several runs")
    return selected, notices
