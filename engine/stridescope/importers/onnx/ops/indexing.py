"""ONNX's ops that compute indices, or gather, scatter and accumulate by index."""

from typing import Any

from stridescope.errors import ModelError
from stridescope.importers.onnx.dtypes import make_tensor_type
from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import is_float, normalize_axis, require
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.emit import Emitter, UnsupportedError, Value
from stridescope.lowering.tensor_ops import (
    align_to_axis,
    broadcast_to,
    index_axis,
    make_diagonal_offsets,
    make_iota,
    reduce_axes,
)
from stridescope.ops.lines import Accumulate, Ranking, Scatter
from stridescope.ops.lookup import GatherElements


@register_converter("ArgMax", "ArgMin", category="pool")
def _convert_arg_extremum(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    axis, selects_last = x.type.normalize_axis(op.get("axis", 0)), op.get("select_last_index")
    require(dims.less(0, x.shape[axis]), "axis {} of shape {} is empty", axis, x.shape)
    is_extremum = emit.apply("equal", x, reduce_axes(emit, x, op.name[3:].lower(), axis))
    if is_float(x.dtype):
        is_extremum = emit.apply("or", is_extremum, emit.apply("not", emit.apply("equal", x, x)))
    indices = emit.apply("where", is_extremum, make_iota(emit, x.shape, axis, "i32"), -1 if selects_last else 2**31 - 1)
    return emit.cast(
        reduce_axes(emit, indices, "max" if selects_last else "min", axis, keep_dims=op.get("keepdims", 1)), "i64"
    )


@register_converter("TopK", category="lookup", shape_input_indices=(1,))
def _convert_top_k(emit: Emitter, op: OnnxOp, x: Value, k: Value | None = None) -> list[Value]:
    axis, [count] = x.type.normalize_axis(op.get("axis", -1)), k.read_dims("k") if k else [op["k"]]
    op.ignore_attributes("sorted", reason="sorted order is valid for either value")
    indices = emit(Ranking(axis, count, bool(op.get("largest", 1))), x)
    return [emit(GatherElements(axis), x, indices), indices]


@register_converter("CumSum", "CumProd", category="pool")
def _convert_cumulative(emit: Emitter, op: OnnxOp, x: Value, axis: Value) -> Value:
    [axis_index] = axis.read_ints("axis")
    function: Any = "add" if op.name == "CumSum" else "mul"
    return emit(
        Accumulate(x.type.normalize_axis(axis_index), function, bool(op.get("exclusive")), bool(op.get("reverse"))), x
    )


@register_converter("GatherElements", category="lookup")
def _convert_gather_elements(emit: Emitter, op: OnnxOp, x: Value, indices: Value) -> Value:
    return emit(GatherElements(x.type.normalize_axis(op.get("axis", 0))), x, indices)


def _get_scatter_reduction(op: OnnxOp) -> Any:
    reduction = op.get_choice("reduction", ("none", "add", "mul", "max", "min", "mean"))
    if reduction == "mean":
        raise UnsupportedError("its kernel does not support reduction=mean")
    return None if reduction == "none" else reduction


@register_converter("ScatterElements", "Scatter", category="lookup", note="`reduction=mean` on the host")
def _convert_scatter_elements(emit: Emitter, op: OnnxOp, x: Value, indices: Value, updates: Value) -> Value:
    return emit(Scatter(x.type.normalize_axis(op.get("axis", 0)), _get_scatter_reduction(op)), x, indices, updates)


@register_converter("ScatterND", category="lookup", note="`reduction=mean` on the host")
def _convert_scatter_nd(emit: Emitter, op: OnnxOp, x: Value, indices: Value, updates: Value) -> Value:
    index_depth = indices.shape[-1]
    if not isinstance(index_depth, int) or index_depth > x.rank:
        emit.specialization_keys |= indices.find_roots()
        raise ModelError(f"indices {indices.type} do not fit data {x.type}")
    update_count, row_count, slice_size = map(
        dims.product, (indices.shape[:-1], x.shape[:index_depth], x.shape[index_depth:])
    )
    indices = emit.reshape(emit.cast(indices, "i64"), (update_count, index_depth))
    flat_indices, is_valid = emit.constant(0, "i64"), emit.constant(1, "bool")
    for axis in range(index_depth):
        index, size = index_axis(emit, indices, 1, axis), emit.scalar(x.shape[axis], "i64")
        index = emit.apply("where", emit.apply("less", index, 0), index + size, index)
        is_in_range = emit.apply("and", emit.apply("greater_equal", index, 0), emit.apply("less", index, size))
        flat_indices, is_valid = flat_indices * size + index, emit.apply("and", is_valid, is_in_range)
    # An out-of-range index on one axis must not alias a valid flat index.
    flat_indices = broadcast_to(
        emit, align_to_axis(emit, emit.apply("where", is_valid, flat_indices, 2**62), 0, 2), (update_count, slice_size)
    )
    result = emit(
        Scatter(0, _get_scatter_reduction(op)),
        emit.reshape(x, (row_count, slice_size)),
        flat_indices,
        emit.reshape(updates, (update_count, slice_size)),
    )
    return emit.reshape(result, x.shape)


@register_converter("TensorScatter", category="lookup")
def _convert_tensor_scatter(
    emit: Emitter, op: OnnxOp, cache: Value, update: Value, starts: Value | None = None
) -> Value:
    axis = cache.type.normalize_axis(op.get("axis", -2))
    indices = make_iota(emit, update.shape, axis)
    indices = indices + align_to_axis(emit, starts, 0, cache.rank) if starts else indices
    if op.get_choice("mode", ("linear", "circular")) == "circular":
        indices = emit.apply("mod", indices, emit.scalar(cache.shape[axis], "i64"))
    return emit(Scatter(axis), cache, broadcast_to(emit, indices, update.shape), update)


@register_converter("OneHot", category="lookup", shape_input_indices=(1,))
def _convert_one_hot(emit: Emitter, op: OnnxOp, indices: Value, depth: Value, values: Value) -> Value:
    axis = normalize_axis(op.get("axis", -1), indices.rank + 1)
    [class_count] = emit.cast(depth, "i64").read_dims("depth")
    require(dims.less(-1, class_count), "depth={} is negative", class_count)
    indices = unsqueeze_axes(emit, emit.cast(indices, "i64"), [axis])
    if op.opset >= 11:
        indices = emit.apply(
            "where", emit.apply("less", indices, 0), indices + emit.scalar(class_count, "i64"), indices
        )
    is_hot = emit.apply(
        "equal", indices, make_iota(emit, (*indices.shape[:axis], class_count, *indices.shape[axis + 1 :]), axis)
    )
    return emit.apply("where", is_hot, index_axis(emit, values, 0, 1), index_axis(emit, values, 0, 0))


@register_converter("Trilu", category="elementwise")
def _convert_trilu(emit: Emitter, op: OnnxOp, x: Value, k: Value | None = None) -> Value:
    comparison = "greater_equal" if op.get("upper", 1) else "less_equal"
    return emit.apply(
        "where", emit.apply(comparison, make_diagonal_offsets(emit, x.shape), emit.reshape(k, ()) if k else 0), x, 0
    )


@register_converter("EyeLike", category="elementwise")
def _convert_eye_like(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    op.ignore_inputs(x, reason="only its shape and type are used")
    type = make_tensor_type(op["dtype"]) if "dtype" in op.attribute_values else x.type
    is_on_diagonal = emit.apply("equal", make_diagonal_offsets(emit, x.shape), op.get("k", 0))
    return emit.cast(is_on_diagonal, type.dtype).with_declared_dtype(type.declared_dtype)


@register_converter("ReverseSequence", category="lookup")
def _convert_reverse_sequence(emit: Emitter, op: OnnxOp, x: Value, lengths: Value) -> Value:
    axis = x.type.normalize_axis(op.get("time_axis", 0))
    time_indices = make_iota(emit, x.shape, axis)
    lengths = align_to_axis(emit, emit.cast(lengths, "i64"), op.get("batch_axis", 1), x.rank)
    indices = emit.apply("where", emit.apply("less", time_indices, lengths), lengths - 1 - time_indices, time_indices)
    return emit(GatherElements(axis), x, broadcast_to(emit, indices, x.shape))
