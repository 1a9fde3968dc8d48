"""OpenVINO's branches and loops. A port map connects a layer's inputs and outputs to those of its body."""

from collections.abc import Mapping, Sequence
from functools import partial

from stridescope.errors import ModelError
from stridescope.importers.openvino.ops.generation import get_seeds
from stridescope.importers.openvino.ops.registry import IrOp, LayerBody, register_converter
from stridescope.ir import dims
from stridescope.ir.types import require
from stridescope.lowering.control import MAX_TRIP_COUNT, UNKNOWN_DIM, emit_branch, emit_loop, inline_graph
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import flip_axes, index_axis, move_axis, slice_axis
from stridescope.ops.base import Input, Output

type PortMapEntry = Mapping[str, str]


def _get_external_port(mapping: PortMapEntry) -> int:
    return int(mapping["external_port_id"])


def _inline_body(emit: Emitter, body: LayerBody, body_inputs: Mapping[str, Value]) -> dict[str, Value]:
    results = inline_graph(emit, body.graph, [body_inputs[node.id] for node in body.graph.find_nodes(Input)])
    return dict(zip((node.id for node in body.graph.find_nodes(Output)), results, strict=True))


def _get_external_outputs(body: LayerBody) -> list[PortMapEntry]:
    return sorted((mapping for mapping in body.outputs if _get_external_port(mapping) >= 0), key=_get_external_port)


@register_converter("If", category="control")
def _convert_if(emit: Emitter, op: IrOp, *inputs: Value) -> Sequence[Value]:
    def emit_body(body: LayerBody, *values: Value) -> Sequence[Value]:
        results = _inline_body(
            emit, body, {mapping["node"]: values[_get_external_port(mapping)] for mapping in body.inputs}
        )
        return [results[mapping["node"]] for mapping in _get_external_outputs(body)]

    return emit_branch(
        emit, inputs[0], inputs, partial(emit_body, op.bodies["then_"]), partial(emit_body, op.bodies["else_"])
    )


def _slice_loop_input(emit: Emitter, x: Value, mapping: PortMapEntry) -> Value:
    """Return the slices of `x`, stacked on a new first axis in iteration order."""
    axis, stride = x.type.normalize_axis(int(mapping["axis"])), int(mapping.get("stride", 1))
    size, part_size = x.shape[axis], int(mapping.get("part_size", abs(stride)))
    if part_size != abs(stride):
        raise ModelError(
            f"part_size={part_size} with stride={stride} is not supported: slices would overlap or leave gaps"
        )
    # A negative bound counts from one past the end.
    bounds = int(mapping.get("start", 0)), int(mapping.get("end", -1))
    start, end = (bound + size + 1 if bound < 0 else bound for bound in bounds)
    start, end = (start, end) if stride > 0 else (end, start)
    x = slice_axis(emit, x, axis, start, end - start)
    split = emit.reshape(x, (*x.shape[:axis], (end - start) // part_size, part_size, *x.shape[axis + 1 :]))
    return move_axis(emit, split if stride > 0 else flip_axes(emit, split, axis), axis, 0)


def _concat_loop_output(emit: Emitter, stack: Value, mapping: PortMapEntry) -> Value:
    if "axis" not in mapping:
        return index_axis(emit, stack, 0, stack.shape[0] - 1)
    axis = int(mapping["axis"]) % (stack.rank - 1)
    x = move_axis(emit, flip_axes(emit, stack, 0) if int(mapping.get("stride", 1)) < 0 else stack, 0, axis)
    return emit.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _has_seeded_generator(body: LayerBody) -> bool:
    ops = (node.op for node in body.graph if isinstance(node.op, IrOp))
    return any(
        (op.name == "RandomUniform" and any(get_seeds(op))) or any(map(_has_seeded_generator, op.bodies.values()))
        for op in ops
    )


@register_converter("Loop", "TensorIterator", category="control")
def _convert_loop(emit: Emitter, op: IrOp, *inputs: Value) -> Sequence[Value]:
    body = op.bodies[""]
    if _has_seeded_generator(body):
        raise ModelError("its body has a RandomUniform with seeds, whose state would have to advance per iteration")
    external_inputs = [mapping for mapping in body.inputs if _get_external_port(mapping) >= 0]
    carried = [mapping for mapping in external_inputs if mapping["node"] in body.back_edges]
    sliced = [mapping for mapping in external_inputs if "axis" in mapping and mapping not in carried]
    invariant = [mapping for mapping in external_inputs if mapping not in carried + sliced]
    iteration_ids = [mapping["node"] for mapping in body.inputs if mapping.get("purpose") == "current_iteration"]
    condition_ids = [mapping["node"] for mapping in body.outputs if mapping.get("purpose") == "execution_condition"]
    back_edge_ids = [body.back_edges[mapping["node"]] for mapping in carried]
    collected = [
        mapping for mapping in _get_external_outputs(body) if "axis" in mapping or mapping["node"] not in back_edge_ids
    ]
    slices = [_slice_loop_input(emit, inputs[_get_external_port(mapping)], mapping) for mapping in sliced]

    def emit_iteration(iteration: Value, previous_condition: Value, *values: Value) -> Sequence[Value]:
        body_inputs = dict(zip((mapping["node"] for mapping in carried + sliced + invariant), values, strict=True))
        for node in iteration_ids:
            declared = body.graph[node].type
            body_inputs[node] = emit.reshape(emit.cast(iteration, declared.dtype), (1,) * declared.rank)
        results = _inline_body(emit, body, body_inputs)
        condition = results[condition_ids[0]] if condition_ids else emit.constant(1, "bool")
        return [
            condition,
            *(results[node] for node in back_edge_ids),
            *(results[mapping["node"]] for mapping in collected),
        ]

    max_trip_count, condition, trip_count = emit.constant(MAX_TRIP_COUNT, "i64"), emit.constant(1, "bool"), UNKNOWN_DIM
    if op.name == "Loop":
        count, condition = emit.cast(emit.reshape(inputs[0], ()), "i64"), inputs[1]
        max_trip_count = emit.apply("where", emit.apply("less", count, 0), max_trip_count, count)
    else:
        trip_count, lengths = slices[0].shape[0], tuple(x.shape[0] for x in slices)
        require(
            dims.all_of(dims.equal(trip_count, length) for length in lengths), "it iterates over lengths of {}", lengths
        )
    for x in slices:
        max_trip_count = emit.apply("min", max_trip_count, emit.scalar(x.shape[0], "i64"))
    initial_values, invariant_values = (
        [inputs[_get_external_port(mapping)] for mapping in mappings] for mappings in (carried, invariant)
    )
    results = emit_loop(
        emit, max_trip_count, condition, initial_values, slices, invariant_values, emit_iteration, trip_count
    )
    return [
        _concat_loop_output(emit, results[len(carried) + collected.index(mapping)], mapping)
        if mapping in collected
        else results[back_edge_ids.index(mapping["node"])]
        for mapping in _get_external_outputs(body)
    ]
