"""ONNX's branches and loops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from stridescope.importers.onnx.ops.registry import OnnxOp, OnnxSubgraph, register_converter
from stridescope.ir import dims
from stridescope.ir.types import require
from stridescope.lowering.control import MAX_TRIP_COUNT, BodyFunction, emit_branch, emit_loop, inline_graph
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import flip_axes, move_axis

_register_control_converter = partial(register_converter, category="control", takes_sequences=True)
_SCAN_LIST_ATTRIBUTES = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")


def _build_body(emit: Emitter, op: OnnxOp, name: str) -> BodyFunction:
    """Return a function that takes the subgraph's declared inputs, followed by all values that `op` captures."""
    body: OnnxSubgraph = op[name]

    def inline_body(*values: Value) -> Sequence[Value]:
        explicit_count = len(values) - len(op.captured_keys)
        captured = dict(zip(op.captured_keys, values[explicit_count:], strict=True))
        arguments = [*values[:explicit_count], *(captured[key] for key in body.captured_keys)]
        return inline_graph(emit, body.graph, arguments)

    return inline_body


def _split_captured_inputs(op: OnnxOp, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Value]]:
    explicit_count = len(inputs) - len(op.captured_keys)
    return list(inputs[:explicit_count]), inputs[explicit_count:]


@_register_control_converter("If")
def _convert_if(emit: Emitter, op: OnnxOp, condition: Value, *captured: Value) -> Sequence[Value]:
    return emit_branch(
        emit, condition, captured, _build_body(emit, op, "then_branch"), _build_body(emit, op, "else_branch")
    )


def _get_declared_shape(body: OnnxSubgraph, input_index: int, default_rank: int) -> tuple[int, ...]:
    """Return the declared shape of a one-element input of `body`. Exporters declare both [] and [1]."""
    assert body.proto
    declared_type = body.proto.input[input_index].type.tensor_type
    return (1,) * (len(declared_type.shape.dim) if declared_type.HasField("shape") else default_rank)


@_register_control_converter("Loop")
def _convert_loop(emit: Emitter, op: OnnxOp, *inputs: Value | None) -> Sequence[Value]:
    explicit, captured = _split_captured_inputs(op, inputs)
    max_trip_count, condition, *carried = explicit + [None] * (2 - len(explicit))
    body, initial_condition = _build_body(emit, op, "body"), condition or emit.constant(1, "bool")
    iteration_shape = _get_declared_shape(op["body"], 0, default_rank=0)
    condition_shape = _get_declared_shape(op["body"], 1, default_rank=initial_condition.rank)

    def expand_iteration(iteration: Value, condition_in: Value, *arguments: Value) -> Sequence[Value]:
        results = body(
            emit.reshape(iteration, iteration_shape), emit.reshape(condition_in, condition_shape), *arguments
        )
        # With a trip count and no condition, the body's own condition is ignored.
        return [emit.constant(1, "bool"), *results[1:]] if max_trip_count and not condition else results

    trip_count = max_trip_count or emit.constant(MAX_TRIP_COUNT, "i64")
    return emit_loop(emit, trip_count, initial_condition, carried, [], captured, expand_iteration)


def _emit_scan(
    emit: Emitter, states: Sequence[Value], scanned: Sequence[Value], captured: Sequence[Value], body: BodyFunction
) -> list[Value]:
    """Call `body(*states, *slices, *captured)` for each index on axis 0 of `scanned`."""
    iteration_count, lengths = scanned[0].shape[0], tuple(x.shape[0] for x in scanned)
    require(
        dims.all_of(dims.equal(iteration_count, length) for length in lengths),
        "its scan inputs differ in length: {}",
        lengths,
    )

    def expand_iteration(iteration: Value, condition_in: Value, *arguments: Value) -> Sequence[Value]:
        return [emit.constant(1, "bool"), *body(*arguments)]

    trip_count, condition = emit.scalar(iteration_count, "i64"), emit.constant(1, "bool")
    return emit_loop(emit, trip_count, condition, states, scanned, captured, expand_iteration, iteration_count)


def _convert_batched_scan(emit: Emitter, op: OnnxOp, batched: list[Value], captured: Sequence[Value]) -> list[Value]:
    """In opset 8, each state and scan input has a batch axis, and the scan is along axis 1."""
    state_count, body = len(batched) - op["num_scan_inputs"], _build_body(emit, op, "body")
    directions = op.get("directions") or [0] * op["num_scan_inputs"]
    pairs = zip(batched[state_count:], directions, strict=True)
    batched = [*batched[:state_count], *(flip_axes(emit, x, 1) if is_reversed else x for x, is_reversed in pairs)]

    def scan_sample(*values: Value) -> Sequence[Value]:
        return _emit_scan(emit, values[:state_count], values[state_count : len(batched)], values[len(batched) :], body)

    return _emit_scan(emit, [], batched, captured, scan_sample)


@_register_control_converter("Scan", note="opset 8 without `sequence_lens`")
def _convert_scan(emit: Emitter, op: OnnxOp, *inputs: Value | None) -> Sequence[Value]:
    explicit, captured = _split_captured_inputs(op, inputs)
    if op.opset < 9:
        return _convert_batched_scan(emit, op, explicit[1:], captured)
    states, scanned = explicit[: -op["num_scan_inputs"]], explicit[-op["num_scan_inputs"] :]

    attributes = {name: op.get(name) for name in _SCAN_LIST_ATTRIBUTES}

    def get_list_entry(name: str, index: int) -> int:
        return attributes[name][index] if attributes[name] else 0

    scanned = [move_axis(emit, x, get_list_entry("scan_input_axes", index), 0) for index, x in enumerate(scanned)]
    scanned = [
        flip_axes(emit, x, 0) if get_list_entry("scan_input_directions", index) else x
        for index, x in enumerate(scanned)
    ]
    results = _emit_scan(emit, states, scanned, captured, _build_body(emit, op, "body"))
    for index, x in enumerate(results[len(states) :]):
        x = flip_axes(emit, x, 0) if get_list_entry("scan_output_directions", index) else x
        results[len(states) + index] = move_axis(emit, x, 0, get_list_entry("scan_output_axes", index))
    return results
