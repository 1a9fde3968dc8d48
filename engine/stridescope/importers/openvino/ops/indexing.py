"""OpenVINO's gather, scatter, search and top-k ops."""

from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.registry import emit_onnx_op, emit_onnx_outputs
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import DTYPES, is_float
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import (
    align_to_axis,
    broadcast_to,
    concat_values,
    make_diagonal_offsets,
    reduce_axes,
    slice_axis,
)
from stridescope.ops.lines import Accumulate, Ranking, Scatter
from stridescope.ops.lookup import Gather, GatherElements, Range
from stridescope.ops.rows import get_identity_element


@register_converter("Gather", category="lookup")
def _convert_gather(emit: Emitter, op: IrOp, x: Value, indices: Value, axis_input: Value) -> Value:
    [axis], batch_dims = map(x.type.normalize_axis, axis_input.read_ints("axis")), op.get_int("batch_dims", 0)
    if batch_dims < 0:
        batch_dims += indices.rank
    fills_zeros = op.opset >= 8
    if batch_dims == 0:
        return emit(Gather(axis, fills_zeros), x, indices)
    if not 0 < batch_dims <= min(axis, indices.rank):
        raise ModelError(
            f"batch_dims={op.get_int('batch_dims')} is out of range for axis={axis} and indices {indices.type}"
        )
    index_count = dims.product(indices.shape[batch_dims:])
    aligned_indices = emit.reshape(
        indices, (*indices.shape[:batch_dims], *[1] * (axis - batch_dims), index_count, *[1] * (x.rank - axis - 1))
    )
    leading_shape, trailing_shape = x.shape[:axis], x.shape[axis + 1 :]
    aligned_indices = broadcast_to(emit, aligned_indices, (*leading_shape, index_count, *trailing_shape))
    result = emit(GatherElements(axis, fills_zeros), x, aligned_indices)
    return emit.reshape(result, (*leading_shape, *indices.shape[batch_dims:], *trailing_shape))


@register_converter("GatherND", category="lookup")
def _convert_gather_nd(emit: Emitter, op: IrOp, x: Value, indices: Value) -> Value:
    batch_dims = op.get_int("batch_dims", 0)
    result = emit_onnx_op(emit, "GatherND", x, indices, batch_dims=batch_dims)
    if batch_dims and op.opset < 8:
        return emit.reshape(result, (dims.product(result.shape[:batch_dims]), *result.shape[batch_dims:]))
    return result


@register_converter("GatherElements", category="lookup")
def _convert_gather_elements(emit: Emitter, op: IrOp, x: Value, indices: Value) -> Value:
    return emit_onnx_op(emit, "GatherElements", x, indices, axis=op.get_int("axis"))


_NEGATIVE_INDEX_MODES = ("ignore_negative", "ignore-negative", "normalize")
_REDUCTIONS = {"none": "none", "copy": "none", "sum": "add", "mean": "add", "prod": "mul", "min": "min", "max": "max"}


@register_converter("ScatterNDUpdate", category="lookup")
def _convert_scatter_nd(emit: Emitter, op: IrOp, x: Value, indices: Value, updates: Value) -> Value:
    reduction = op.get_choice("reduction", ("none", "copy", "sum", "sub", "prod", "min", "max"), "none")
    if reduction == "sub" and x.dtype == "bool":
        counts = emit_onnx_op(
            emit, "ScatterND", emit.cast(x, "i32"), indices, emit.cast(updates, "i32"), reduction="add"
        )
        return emit.cast(emit.apply("bit_and", counts, 1), "bool")
    if reduction == "sub":
        reduction, updates = "sum", emit.apply("neg", updates)
    return emit_onnx_op(emit, "ScatterND", x, indices, updates, reduction=_REDUCTIONS[reduction])


@register_converter("ScatterElementsUpdate", category="lookup")
def _convert_scatter_elements(emit: Emitter, op: IrOp, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    kind, use_init_val = op.get_choice("reduction", _REDUCTIONS, "none"), op.get_bool("use_init_val", True)

    def scatter_values(base: Value, values: Value, reduction: str) -> Value:
        values = broadcast_to(emit, values, indices.shape)
        return emit_onnx_op(
            emit, "ScatterElements", base, indices, values, axis=axis.read_ints("axis")[0], reduction=reduction
        )

    if not use_init_val and _REDUCTIONS[kind] != "none":
        x = scatter_values(x, emit.constant(get_identity_element(kind, DTYPES[x.dtype]), x.dtype), "none")
    result = scatter_values(x, updates, _REDUCTIONS[kind])
    if kind != "mean":
        return result
    counts = scatter_values(
        broadcast_to(emit, emit.constant(use_init_val, "i32"), x.shape), emit.constant(1, "i32"), "add"
    )
    return emit.apply("div" if is_float(x.dtype) else "floor_div", result, _emit_mean_divisor(emit, counts, x))


def _emit_mean_divisor(emit: Emitter, counts: Value, like: Value) -> Value:
    return emit.cast(emit.apply("max", counts, 1), like.dtype)


def _gather_weighted_rows(emit: Emitter, table: Value, indices: Value, weights: Value | None) -> Value:
    rows = emit(Gather(0), table, indices)
    return rows * emit.reshape(weights, (*weights.shape, *[1] * (table.rank - 1))) if weights else rows


@register_converter("EmbeddingBagPacked", "EmbeddingBagPackedSum", category="lookup")
def _convert_embedding_bag_packed(
    emit: Emitter, op: IrOp, table: Value, indices: Value, weights: Value | None = None
) -> Value:
    reduction = op.get_choice("reduction", ("sum", "mean"), "sum")
    return reduce_axes(emit, _gather_weighted_rows(emit, table, indices, weights), reduction, 1, keep_dims=False)


@register_converter("EmbeddingBagOffsets", "EmbeddingBagOffsetsSum", category="lookup")
def _convert_embedding_bag_offsets(
    emit: Emitter, op: IrOp, table: Value, indices: Value, offsets: Value, *optional_inputs: Value
) -> Value:
    """An empty bag gives the default row, or zeros if that is -1 or absent."""
    (default, weights), (index_count,), (bag_count,) = pad_inputs(optional_inputs, 2), indices.shape, offsets.shape

    def sum_segments(values: Value, segment_ids: Value, length: dims.Dim) -> Value:
        zeros = broadcast_to(emit, emit.constant(0, values.dtype), (length, *values.shape[1:]))
        return emit(
            Scatter(0, "add"),
            zeros,
            broadcast_to(emit, align_to_axis(emit, segment_ids, 0, values.rank), values.shape),
            values,
        )

    def emit_ones(length: dims.Dim) -> Value:
        return broadcast_to(emit, emit.constant(1, "i32"), [length])

    # Bags are numbered from 1, and 0 takes the indices before the first offset.
    start_counts = sum_segments(emit_ones(bag_count), offsets, index_count + 1)
    bag_ids = slice_axis(emit, emit(Accumulate(0, "add"), start_counts), 0, 0, index_count)
    sums, sizes = (
        slice_axis(emit, sum_segments(values, bag_ids, bag_count + 1), 0, 1, bag_count)
        for values in (_gather_weighted_rows(emit, table, indices, weights), emit_ones(index_count))
    )
    sizes = align_to_axis(emit, sizes, 0, sums.rank)
    is_mean = op.get_choice("reduction", ("sum", "mean"), "sum") == "mean"
    result = sums / _emit_mean_divisor(emit, sizes, sums) if is_mean else sums
    if not default:
        return result
    row = emit.apply("where", emit.apply("equal", default, -1), 0, emit(Gather(0), table, default))
    return emit.apply("where", emit.apply("equal", sizes, 0), row, result)


@register_converter("ScatterUpdate", category="lookup")
def _convert_scatter_update(
    emit: Emitter, op: IrOp, x: Value, indices: Value, updates: Value, axis_input: Value
) -> Value:
    [axis] = map(x.type.normalize_axis, axis_input.read_ints("axis"))
    shape = (*x.shape[:axis], indices.type.element_count, *x.shape[axis + 1 :])
    return emit(
        Scatter(axis),
        x,
        broadcast_to(emit, align_to_axis(emit, indices, axis, x.rank), shape),
        emit.reshape(updates, shape),
    )


@register_converter("SliceScatter", category="lookup", shape_input_indices=(2, 3, 4))
def _convert_slice_scatter(
    emit: Emitter, op: IrOp, x: Value, updates: Value, start: Value, stop: Value, step: Value, axes: Value | None = None
) -> Value:
    flat_indices = emit.reshape(emit(Range(0, x.type.element_count, 1, "i32")), x.shape)
    flat_indices = emit_onnx_op(emit, "Slice", flat_indices, start, stop, axes, step)
    flat = (emit.reshape(value, [value.type.element_count]) for value in (x, flat_indices, updates))
    return emit.reshape(emit(Scatter(0), *flat), x.shape)


@register_converter("Bucketize", "SearchSorted", category="lookup")
def _convert_search_sorted(emit: Emitter, op: IrOp, first: Value, second: Value) -> Value:
    """Count the bounds below each value."""
    is_bucketize = op.name == "Bucketize"
    x, bounds = (first, second) if is_bucketize else (second, first)
    if x.dtype != bounds.dtype:
        x, bounds = emit.cast(x, "f64"), emit.cast(bounds, "f64")
    counts_equal = not op.get_bool("with_right_bound", True) if is_bucketize else op.get_bool("right_mode")
    bounds = unsqueeze_axes(emit, bounds, [-2] if bounds.rank > 1 else [])
    is_below = emit.apply("less_equal" if counts_equal else "less", bounds, unsqueeze_axes(emit, x, [-1]))
    counts = reduce_axes(emit, emit.cast(is_below, "i32"), "sum", -1, keep_dims=False)
    return emit.cast(counts, op.get_dtype("output_type"))


@register_converter("ReverseSequence", category="lookup")
def _convert_reverse_sequence(emit: Emitter, op: IrOp, x: Value, lengths: Value) -> Value:
    return emit_onnx_op(
        emit, "ReverseSequence", x, lengths, time_axis=op.get_int("seq_axis", 1), batch_axis=op.get_int("batch_axis", 0)
    )


@register_converter("OneHot", category="lookup", shape_input_indices=(1,))
def _convert_one_hot(emit: Emitter, op: IrOp, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    if op.get_choice("negative_indices_mode", _NEGATIVE_INDEX_MODES, "ignore_negative") != "normalize":
        indices = emit.apply("where", emit.apply("less", indices, 0), emit.cast(depth, indices.dtype), indices)
    values = concat_values(emit, [emit.reshape(off, (1,)), emit.reshape(on, (1,))], 0)
    return emit_onnx_op(emit, "OneHot", indices, depth, values, axis=op.get_int("axis"))


@register_converter("Eye", category="lookup", shape_input_indices=(0, 1, 3))
def _convert_eye(
    emit: Emitter, op: IrOp, rows: Value, columns: Value, diagonal: Value, batch: Value | None = None
) -> Value:
    shape = (*(batch.read_dims("batch") if batch else ()), *rows.read_dims("rows"), *columns.read_dims("columns"))
    ones = emit.apply("equal", make_diagonal_offsets(emit, shape), emit.reshape(emit.cast(diagonal, "i64"), ()))
    return broadcast_to(emit, emit.cast(ones, op.get_dtype("output_type")), shape)


@register_converter("TopK", category="lookup", shape_input_indices=(1,))
def _convert_top_k(emit: Emitter, op: IrOp, x: Value, k: Value) -> Sequence[Value]:
    axis, [count] = x.type.normalize_axis(op.get_int("axis")), k.read_dims("k")
    count = dims.minimum(count, x.shape[axis])
    indices = emit(Ranking(axis, count, op.get_choice("mode", ("max", "min")) == "max"), x)
    op.ignore_attributes("stable", reason="equal elements always keep their order")
    if op.get_choice("sort", ("value", "index", "none"), "value") == "index":
        indices = emit_onnx_outputs(emit, "TopK", indices, emit.shape_value([count], (1,)), axis=axis, largest=0)[0]
    return [emit(GatherElements(axis), x, indices), emit.cast(indices, op.get_dtype("index_element_type", "i32"))]
