"""TFLite's gathers, scatters, ranges and selections."""

from collections.abc import Sequence

from stridescope.importers.onnx.ops.registry import emit_onnx_op, emit_onnx_outputs
from stridescope.importers.tflite.ops.equivalents import emit_ir_op, emit_vector
from stridescope.importers.tflite.ops.registry import COPY, FILE_ORDER, TfliteOp, register_converter
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, permute_axes


@register_converter("GATHER", category="lookup", traits=COPY)
def _convert_gather(emit: Emitter, op: TfliteOp, x: Value, indices: Value) -> Value:
    axis = op.get_option("axis")
    if batch_axis_count := op.get_option("batch_dims"):
        return emit_ir_op(emit, "Gather", 7, x, indices, emit.constant(axis, "i64"), batch_dims=batch_axis_count)
    return emit_onnx_op(emit, "Gather", x, emit.cast(indices, "i32") if indices.dtype == "i16" else indices, axis=axis)


@register_converter("EMBEDDING_LOOKUP", category="lookup", traits=FILE_ORDER)
def _convert_embedding_lookup(emit: Emitter, op: TfliteOp, indices: Value, table: Value) -> Value:
    return emit_onnx_op(emit, "Gather", table, indices)


@register_converter("GATHER_ND", category="lookup", traits=COPY)
def _convert_gather_nd(emit: Emitter, op: TfliteOp, x: Value, indices: Value) -> Value:
    return emit_onnx_op(emit, "GatherND", x, emit.cast(indices, "i64"))


@register_converter("SCATTER_ND", category="lookup", traits=FILE_ORDER, shape_input_indices=(2,))
def _convert_scatter_nd(emit: Emitter, op: TfliteOp, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = broadcast_to(emit, emit.constant(0, updates.dtype), shape.read_dims("shape"))
    return emit_onnx_op(emit, "ScatterND", zeros, emit.cast(indices, "i64"), updates, reduction="add")


@register_converter("ONE_HOT", category="lookup", traits=COPY, shape_input_indices=(1,))
def _convert_one_hot(
    emit: Emitter, op: TfliteOp, indices: Value, depth: Value, on_value: Value, off_value: Value
) -> Value:
    scalars = (emit.reshape(value, ()) for value in (depth, on_value, off_value))
    return emit_ir_op(emit, "OneHot", 1, indices, *scalars, axis=op.get_option("axis"))


@register_converter("RANGE", category="lookup", traits=COPY, shape_input_indices=(0, 1, 2))
def _convert_range(emit: Emitter, op: TfliteOp, start: Value, limit: Value, delta: Value) -> Value:
    return emit_onnx_op(emit, "Range", start, limit, delta)


@register_converter("TOPK_V2", category="lookup", traits=COPY, shape_input_indices=(1,))
def _convert_top_k(emit: Emitter, op: TfliteOp, x: Value, k: Value) -> Sequence[Value]:
    values, indices = emit_onnx_outputs(emit, "TopK", x, emit_vector(emit, k.read_dims("k")), output_count=2)
    return [values, emit.cast(indices, op.get_output_dtype(1))]


@register_converter("WHERE", category="host", traits=COPY)
def _convert_where(emit: Emitter, op: TfliteOp, condition: Value) -> Value:
    return permute_axes(emit, emit_onnx_op(emit, "NonZero", condition), (1, 0))
