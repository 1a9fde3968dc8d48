"""Live bytes and in-place verdicts, inferred from the allocator's counters. ONNX Runtime prints no allocation plan."""

from collections.abc import Sequence

import onnx

from stridescope.backends.graph import EngineNode, make_in_place_record
from stridescope.backends.onnxruntime.trace import NodeEvent, TraceRun
from stridescope.document import InPlaceRecord

_ALIASING_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
"""Their kernels share the input's buffer where the planner allows it, and otherwise copy."""
_COPYING_OPS = (
    "Concat", "Split", "Slice", "Transpose", "Expand", "Tile", "Pad", "DepthToSpace", "SpaceToDepth",
    "ReorderInput", "ReorderOutput", "MemcpyFromHost", "MemcpyToHost",
)  # fmt: skip
_IN_USE_KEY, _ALLOCATED_KEY = "mem_bytes_requested_in_use", "mem_requested_in_use_delta"


def count_weight_bytes(first_run: TraceRun) -> int | None:
    """Return the bytes that the allocator held before a session's first run."""
    in_use, allocated = (
        first_run.events[0].get_byte_count(key) if first_run.events else None for key in (_IN_USE_KEY, _ALLOCATED_KEY)
    )
    return None if in_use is None or allocated is None else in_use - allocated


def count_arena_bytes(runs: Sequence[TraceRun]) -> int | None:
    """Return the most bytes of activations that the last of a session's `runs` held, with its memory pattern."""
    providers = {event.provider for run in runs[:1] for event in run.events}
    if len(runs) < 2 or len(providers) != 1 or (weight_bytes := count_weight_bytes(runs[0])) is None:
        return None
    return max((event.get_byte_count(_IN_USE_KEY) or 0 for event in runs[-1].events), default=0) - weight_bytes


def describe_memory_use(
    nodes: Sequence[EngineNode],
    node_protos: Sequence[onnx.NodeProto],
    events: Sequence[NodeEvent | None],
    is_reuse_disabled: bool,
) -> None:
    """Set `runs`, `copies`, `in_place` and `live_bytes`. The counters are evidence only if `is_reuse_disabled`."""
    ordered_events = sorted(filter(None, events), key=lambda event: event.start_us)
    # Each provider has an allocator of its own.
    has_counters = is_reuse_disabled and len({event.provider for event in ordered_events}) == 1
    weight_bytes = count_weight_bytes(TraceRun(0, ordered_events)) if has_counters else None
    for node, proto, event in zip(nodes, node_protos, events, strict=True):
        allocated_bytes = None
        if event and weight_bytes is not None and (in_use := event.get_byte_count(_IN_USE_KEY)) is not None:
            node.live_bytes, allocated_bytes = in_use - weight_bytes, event.get_byte_count(_ALLOCATED_KEY)
        output_bytes = event.get_byte_count("output_size") if event else None
        node.runs = True
        if proto.op_type in _ALIASING_OPS:
            node.in_place = _infer_aliasing(proto, allocated_bytes, output_bytes)
            node.runs = None if node.in_place["actual"] is None else not node.in_place["actual"]
            node.copies = bool(node.runs)
        elif proto.op_type in _COPYING_OPS:
            node.in_place = _infer_copy(proto, allocated_bytes)
            node.copies = True
        elif allocated_bytes == 0 and output_bytes:
            node.attributes["output buffer"] = "that of an input (inferred: the node allocated no memory)"


def _infer_aliasing(proto: onnx.NodeProto, allocated_bytes: int | None, output_bytes: int | None) -> InPlaceRecord:
    if allocated_bytes is None or not output_bytes:
        cause = "its output is empty" if output_bytes == 0 else "the allocator's counters are not available"
        return make_in_place_record(None, "not-recorded", f"Whether this {proto.op_type} copies is not known: {cause}.")
    if allocated_bytes == 0:
        evidence = f"with buffer reuse off, it allocated nothing for its output of {output_bytes:,} bytes"
        return make_in_place_record(True, "inferred-view", f"Inferred: {evidence}.")
    return make_in_place_record(
        False, "inferred-copy", f"Inferred: it allocated {allocated_bytes:,} bytes for its output."
    )


def _infer_copy(proto: onnx.NodeProto, allocated_bytes: int | None) -> InPlaceRecord:
    evidence = f"ONNX Runtime's tensors have no strides, so its {proto.op_type} writes a new one"
    if allocated_bytes:
        evidence += f"; it allocated {allocated_bytes:,} bytes"
    return make_in_place_record(False, "inferred-copy", f"Inferred: {evidence}.")
