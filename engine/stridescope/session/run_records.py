"""Conversion of a plan, bound to the sizes of one run, to a RunRecord."""

import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial

from stridescope.codegen.kernel_spec import KernelSpec, build_invocations
from stridescope.document import (
    BufferRecord,
    Finding,
    InPlaceRecord,
    InputRecord,
    NodeRunRecord,
    RunRecord,
    RunSummary,
    make_unused_lanes_finding,
    sort_findings,
)
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Node
from stridescope.ir.layout import Layout
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array
from stridescope.ops.base import Constant, Output
from stridescope.ops.host import HostCall, HostOp
from stridescope.ops.movement import Movement, Reorder
from stridescope.runtime.binding import Binding
from stridescope.runtime.input_generator import find_dynamic_dims
from stridescope.runtime.inputs import get_declared_inputs
from stridescope.runtime.memory_planner import compute_buffer_bytes
from stridescope.runtime.timing import Measurement
from stridescope.session.stage_records import build_in_place_record, build_tensor_records, get_execution_target

_NON_COMPUTE_CATEGORIES = ("shape", "control")


def build_run_record(binding: Binding, inputs: Mapping[str, Array], has_random_inputs: bool) -> RunRecord:
    """Describe the layouts, buffers and findings of one run, without times.

    Args:
        binding: The plan at the sizes of `inputs`.
        inputs: The run's input arrays by name.
        has_random_inputs: Whether any of them was generated.
    """
    binding = binding.merge_segments()
    graph, count_moved_bytes = binding.graph, cache(partial(_count_moved_bytes, binding.sizes))
    nodes = {
        node.id: _build_executed_record(node, binding, count_moved_bytes)
        if node.id in binding.owners
        else _build_unexecuted_record(node)
        for node in graph
    }
    copies = [(node, nodes[node.id]) for node in graph if nodes[node.id]["copies"]]
    summary = RunSummary(
        kernel_launches=sum(record["launches"] for record in nodes.values() if record["runs_on"] == "device"),
        copy_kernels=sum(record["launches"] for _, record in copies if record["runs_on"] == "device"),
        bytes_copied=sum(_count_copied_bytes(node, binding) for node, _ in copies),
        host_nodes=sum(_is_host_computation(node, nodes[node.id]) for node in graph),
        arena_bytes=binding.arena.total_bytes,
        live_bytes_peak=binding.live_peak_bytes,
        latency_ms=None,
        kernel_time_ms=None,
    )
    record = RunRecord(
        dims={name: binding.sizes.values[name] for name in find_dynamic_dims(graph)},
        inputs=[
            InputRecord(name=name, dtype=type.dtype, shape=list(inputs[name].shape))
            for name, type in get_declared_inputs(graph).items()
        ],
        seeded=has_random_inputs,
        nodes=nodes,
        buffers=_build_buffer_records(binding),
        summary=summary,
        timing=None,
        findings=_collect_findings(binding, nodes),
    )
    if graph.missing_outputs:
        record["missing_outputs"] = dict(graph.missing_outputs)
    return record


def add_measurement(record: RunRecord, measurement: Measurement) -> RunRecord:
    """Return a copy of the untimed `record` with the times of `measurement`."""
    nodes, timing = dict(record["nodes"]), measurement.timing
    for node_id, (start_us, time_us, spread_us) in measurement.nodes.items():
        if nodes[node_id]["runs_on"] != "nothing":
            nodes[node_id] = nodes[node_id] | {"start_us": start_us, "time_us": time_us, "spread_us": spread_us}
    findings = [
        finding if finding["kind"] == "block-lanes" else finding | {"time_us": nodes[finding["node"]]["time_us"]}
        for finding in record["findings"]
    ]
    summary = record["summary"] | {"latency_ms": timing["latency_ms"], "kernel_time_ms": timing["kernels_ms"]}
    return record | {"nodes": nodes, "summary": summary, "timing": timing, "findings": sort_findings(findings)}


def _is_host_computation(node: Node, record: NodeRunRecord) -> bool:
    is_on_host = record["runs_on"] == "host" or isinstance(node.op, HostOp)
    return is_on_host and node.op.category not in _NON_COMPUTE_CATEGORIES


def _build_unexecuted_record(node: Node) -> NodeRunRecord:
    """For a node in a branch that was not taken or, before a run, after a data-dependent size. Sizes stay symbolic."""
    return NodeRunRecord(
        outputs=build_tensor_records(node, node.id),
        in_place=build_in_place_record(node.in_place),
        runs_on=get_execution_target(node),
        kernel=node.kernel,
        launches=0,
        copies=False,
        flops=0,
        bytes_moved=0,
        start_us=None,
        time_us=None,
        spread_us=None,
    )


def _count_accessed_bytes(layout: Layout, dtype: str, sizes: SymbolBindings) -> int:
    """A broadcast axis is read once."""
    counts = (
        sizes(size)
        for size, stride in zip(layout.shape, layout.strides, strict=True)
        if sizes(stride) or not sizes(size)
    )
    return math.prod(counts) * DTYPES[dtype].itemsize


def _count_moved_bytes(sizes: SymbolBindings, spec: KernelSpec) -> int:
    *input_bytes, result_bytes = (_count_accessed_bytes(tensor.layout, tensor.dtype, sizes) for tensor in spec.tensors)
    shapes = [sizes.evaluate_shape(operand.layout.shape) for operand in spec.operands]
    operand_bytes = spec.op.count_read_bytes(input_bytes[: len(shapes)], result_bytes, *shapes)
    return operand_bytes + sum(input_bytes[len(shapes) :]) + result_bytes


def _count_copied_bytes(node: Node, binding: Binding) -> int:
    return sum(
        binding.sizes(invocation.spec.result.type.byte_count)
        for invocation in build_invocations(binding.graph, node)
        if binding.sizes(invocation.launch_condition)
    )


def _build_bound_verdict(node: Node, binding: Binding) -> InPlaceRecord | None:
    """Return the node's in-place record, with the symbolic layouts in its reason evaluated at this run's sizes."""
    record = build_in_place_record(node.in_place, binding.sizes)
    if record is None or "[" not in record["reason"]:
        return record
    reason = record["reason"]
    for layout in (node.assigned_layout, *(binding.graph[source].assigned_layout for source in node.operands)):
        for sizes, symbolic_text in _format_symbolic_lists(layout):
            if symbolic_text in reason:
                reason = reason.replace(symbolic_text, dims.format_shape(binding.sizes.evaluate_shape(sizes)))
    # A view that is invalid at some sizes may be valid at these, so the reason states its scope.
    caveat = " (Decided for all sizes; these are this run's.)" if record["planned"] == "no" else ""
    return record if reason == record["reason"] else record | {"reason": reason + caveat}


@lru_cache(maxsize=1 << 12)
def _format_symbolic_lists(layout: Layout) -> list[tuple[tuple[Dim, ...], str]]:
    lists = (layout.shape, layout.strides, *(layout.padding or ()))
    return [(sizes, dims.format_shape(sizes)) for sizes in lists if not dims.is_static(sizes)]


def _build_executed_record(
    node: Node, binding: Binding, count_moved_bytes: Callable[[KernelSpec], int]
) -> NodeRunRecord:
    graph, sizes = binding.graph, binding.sizes
    specs = [
        invocation.spec for invocation in build_invocations(graph, node) if binding.sizes(invocation.launch_condition)
    ]
    moved_bytes = sum(map(count_moved_bytes, specs))
    flops = 0
    if specs:
        flops = sizes(node.op.count_flops(node.type, *(graph[source].type for source in node.operands)))
        flops += sizes(node.type.element_count) * len(node.epilogue.steps) if node.epilogue else 0
    is_executed = bool(specs) or isinstance(node.op, HostOp)
    if isinstance(node.op, HostCall):
        moved_bytes = sum(sizes(graph[node_id].type.byte_count) for node_id in (node.id, *node.inputs))
    is_pure_movement = (
        isinstance(node.op, Movement) and not node.epilogue and node.type.dtype == graph[node.inputs[0]].type.dtype
    )
    return NodeRunRecord(
        outputs=[]
        if isinstance(node.op, Output)
        else build_tensor_records(node, binding.owners[node.id], binding.get_layout(node)),
        in_place=_build_bound_verdict(node, binding),
        runs_on=get_execution_target(node) if is_executed else "nothing",
        kernel=node.kernel if is_executed else None,
        launches=len(specs),
        copies=bool(specs) and is_pure_movement,
        flops=flops,
        bytes_moved=moved_bytes,
        start_us=None,
        time_us=None,
        spread_us=None,
    )


def _build_buffer_records(binding: Binding) -> list[BufferRecord]:
    graph = binding.graph
    members: dict[str, list[str]] = {}
    for node in graph:
        members.setdefault(binding.owners.get(node.id, node.id), []).append(node.id)
    offsets = dict(zip((node.id for node in binding.buffers), binding.arena.compute_global_offsets(), strict=True))
    return [
        BufferRecord(
            owner=node.id,
            kind="arena" if node.lifetime else "constant",
            bytes=compute_buffer_bytes(node, binding.sizes),
            elements=binding.sizes(node.assigned_layout.buffer_size),
            offset=offsets.get(node.id),
            first=node.lifetime[0] if node.lifetime else 0,
            last=node.lifetime[1] if node.lifetime else len(graph) - 1,
            members=members[node.id],
        )
        for node in (*binding.buffers, *graph.find_nodes(Constant))
    ]


def _collect_findings(binding: Binding, nodes: dict[str, NodeRunRecord]) -> list[Finding]:
    findings = []
    for node in binding.graph:
        record = nodes[node.id]
        verdict = record["in_place"]
        if record["copies"] and verdict:
            size = _count_copied_bytes(node, binding)
            finding = Finding(
                node=node.id,
                kind="copy",
                time_us=None,
                bytes=size,
                cause=verdict["reason"],
                blamed=verdict["blamed"],
            )
            findings.append(finding | {"kind": "reorder"} if isinstance(node.op, Reorder) else finding)
        elif _is_host_computation(node, record):
            cause = (
                node.op.reason
                if isinstance(node.op, HostOp)
                else "numpy computes it, because no OpenCL device is in use."
            )
            findings.append(
                Finding(node=node.id, kind="host", time_us=None, bytes=record["bytes_moved"], cause=cause, blamed=[])
            )
        if record["launches"] and not node.alias and any((layout := binding.get_layout(node)).unused_lanes):
            axis = next(axis for axis, unused_lanes in enumerate(layout.unused_lanes) if unused_lanes)
            size, unused_lanes = binding.sizes.evaluate_shape((layout.shape[axis], layout.unused_lanes[axis]))
            buffer_bytes = compute_buffer_bytes(node, binding.sizes)
            findings.append(
                make_unused_lanes_finding(node.id, layout.format.name, axis, size, unused_lanes, buffer_bytes)
            )
    return sort_findings(findings)
