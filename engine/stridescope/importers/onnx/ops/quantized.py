"""Quantized ops. The passes of `passes/quantization/` match the primitives that they lower to."""

from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.onnx.dtypes import NARROW_TYPES, make_tensor_type
from stridescope.importers.onnx.ops.arithmetic import cast_to_type, ignore_float8_attributes
from stridescope.importers.onnx.ops.layers import emit_conv
from stridescope.importers.onnx.ops.registry import MICROSOFT_PREFIX, OnnxOp, emit_onnx_op, register_converter
from stridescope.ir.types import DTYPES, TensorType, is_integer
from stridescope.lowering.composite import squeeze_axes, unsqueeze_axes
from stridescope.lowering.emit import Emitter, UnsupportedError, Value
from stridescope.lowering.tensor_ops import align_to_axis, broadcast_to, reduce_axes, slice_axis
from stridescope.ops.quantized import IntegerMatMul


def _broadcast_parameter(emit: Emitter, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Reshape a scale or zero point so that it broadcasts against `x`."""
    if parameter.type.element_count == 1:
        return emit.reshape(parameter, ())
    axis = x.type.normalize_axis(axis)
    if not block_size:
        return align_to_axis(emit, parameter, axis, x.rank) if parameter.rank == 1 else parameter
    leading_dims, (block_count, *trailing_dims) = parameter.shape[:axis], parameter.shape[axis:]
    blocked_shape = (*leading_dims, block_count, block_size, *trailing_dims)
    repeated = broadcast_to(emit, unsqueeze_axes(emit, parameter, [axis + 1]), blocked_shape)
    flattened = emit.reshape(repeated, (*leading_dims, block_count * block_size, *trailing_dims))
    return slice_axis(emit, flattened, axis, 0, x.shape[axis])


def _subtract_zero_point(
    emit: Emitter, x: Value, zero_point: Value | None, axis: int = 1, block_size: int = 0
) -> Value:
    if x.dtype == "i32" and zero_point:
        return emit.cast(x - _broadcast_parameter(emit, zero_point, x, axis, block_size), "f32")
    promoted = emit.cast(x, "f32")
    if not zero_point:
        return promoted
    return promoted - _broadcast_parameter(emit, emit.cast(zero_point, "f32"), x, axis, block_size)


def dequantize_values(
    emit: Emitter, x: Value, scale: Value, zero_point: Value | None, axis: int = 1, block_size: int = 0
) -> Value:
    centered = _subtract_zero_point(emit, x, zero_point, axis, block_size)
    return centered * _broadcast_parameter(emit, emit.cast(scale, "f32"), x, axis, block_size)


def round_and_saturate(emit: Emitter, scaled: Value, zero_point: Value | None, type: TensorType) -> Value:
    if not is_integer(type.dtype):
        raise UnsupportedError(f"kernels do not round to {type.declared_dtype or type.dtype}")
    bit_count = NARROW_TYPES[type.declared_dtype][1] if type.declared_dtype else 8 * DTYPES[type.dtype].itemsize
    low = -(2 ** (bit_count - 1)) if type.dtype[0] == "i" else 0
    # f32 represents the limits of integer types up to 24 bits exactly.
    rounded = emit.apply("round", emit.cast(scaled, "f64") if bit_count > 24 else emit.promote_to_f32(scaled))
    rounded = rounded + emit.cast(zero_point, rounded.dtype) if zero_point else rounded
    clipped = emit.apply("clip", rounded, low, low + 2**bit_count - 1)
    return emit.cast(clipped, type.dtype).with_declared_dtype(type.declared_dtype)


@register_converter("DequantizeLinear", f"{MICROSOFT_PREFIX}DequantizeLinear", category="elementwise")
def _convert_dequantize_linear(
    emit: Emitter, op: OnnxOp, x: Value, scale: Value, zero_point: Value | None = None
) -> Value:
    result = dequantize_values(emit, x, scale, zero_point, op.get("axis", 1), op.get("block_size", 0))
    type = make_tensor_type(op["output_dtype"]) if op.get("output_dtype") else scale.type
    return result if type.declared_dtype == "float8e8m0" else cast_to_type(emit, result, type)


@register_converter(
    "QuantizeLinear", f"{MICROSOFT_PREFIX}QuantizeLinear", category="elementwise", note="to floats on the host"
)
def _convert_quantize_linear(
    emit: Emitter, op: OnnxOp, x: Value, scale: Value, zero_point: Value | None = None
) -> Value:
    ignore_float8_attributes(op)
    declared_type = make_tensor_type(op["output_dtype"]) if op.get("output_dtype") else None
    type = zero_point.type if zero_point else declared_type or TensorType("u8", ())
    if declared_type and (declared_type.dtype, declared_type.declared_dtype) != (type.dtype, type.declared_dtype):
        raise ModelError(f"its attribute 'output_dtype' = {op['output_dtype']} does not match its zero point, {type}")
    axis_and_block_size = op.get("axis", 1), op.get("block_size", 0)
    precision = make_tensor_type(op["precision"]) if op.get("precision") else scale.type
    dtype = "f64" if precision.dtype in ("f64", "i32") else "f32"
    scaled = emit.cast(x, dtype) / _broadcast_parameter(emit, emit.cast(scale, dtype), x, *axis_and_block_size)
    # Before opset 23 the precision of the division is unspecified, and ONNX Runtime uses f32.
    if op.opset >= 23 and (precision.dtype == "f16" or precision.declared_dtype == "bfloat16"):
        scaled = cast_to_type(emit, scaled, precision)
    return round_and_saturate(
        emit, scaled, zero_point and _broadcast_parameter(emit, zero_point, x, *axis_and_block_size), type
    )


@register_converter("DynamicQuantizeLinear", category="elementwise")
def _convert_dynamic_quantize_linear(emit: Emitter, op: OnnxOp, x: Value) -> Sequence[Value]:
    def compute_extremum(kind: str) -> Value:
        # Reduce the rows first: a single reduction over all axes would leave most of the device idle.
        rows = reduce_axes(emit, x, kind, -1) if x.rank > 1 else x
        return emit.apply(kind, reduce_axes(emit, rows, kind, *range(x.rank), keep_dims=False), 0)

    low, high, type = compute_extremum("min"), compute_extremum("max"), TensorType("u8", ())
    scale = emit.apply("where", emit.apply("equal", high, low), 1, (high - low) / 255)
    zero_point = round_and_saturate(emit, (0 - low) / scale, None, type)
    return [round_and_saturate(emit, x / scale, zero_point, type), scale, zero_point]


@register_converter("MatMulInteger", category="matrix")
def _convert_matmul_integer(
    emit: Emitter, op: OnnxOp, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    lhs, rhs = unsqueeze_axes(emit, a, [0] if a.rank == 1 else []), unsqueeze_axes(emit, b, [1] if b.rank == 1 else [])
    zero_points = [_broadcast_parameter(emit, a_zero or emit.constant(0, a.dtype), lhs, -2)]
    zero_points += [_broadcast_parameter(emit, b_zero, rhs, -1)] if b_zero else []
    result = emit(IntegerMatMul(), lhs, rhs, *zero_points)
    added_axes = [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1]
    return squeeze_axes(emit, result, added_axes) if added_axes else result


@register_converter("ConvInteger", category="convolution")
def _convert_conv_integer(
    emit: Emitter, op: OnnxOp, x: Value, weights: Value, x_zero: Value | None = None, weights_zero: Value | None = None
) -> Value:
    zero_points = [x_zero or emit.constant(0, x.dtype), *([weights_zero] if weights_zero else [])]
    return emit_conv(emit, op, x, weights, *(_broadcast_parameter(emit, zero, x, 1) for zero in zero_points))


def combine_scales(emit: Emitter, sums: Value, lhs_scale: Value, rhs_scale: Value, axis: int) -> Value:
    row_scale = _broadcast_parameter(emit, emit.cast(lhs_scale, "f32"), sums, -2)
    return row_scale * _broadcast_parameter(emit, emit.cast(rhs_scale, "f32"), sums, axis)


@register_converter("QLinearMatMul", "QLinearConv", category="matrix")
def _convert_qlinear_matmul_or_conv(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, *bias = inputs
    if not (is_integer(a.dtype) and is_integer(b.dtype)):
        raise UnsupportedError("its operands are floats")
    is_conv = op.name == "QLinearConv"
    sums = emit_onnx_op(
        emit, "ConvInteger" if is_conv else "MatMulInteger", a, b, a_zero, b_zero, **op.forward_attributes()
    )
    sums = sums + align_to_axis(emit, bias[0], 1, sums.rank) if bias else sums
    input_scale = combine_scales(emit, sums, a_scale, b_scale, 1 if is_conv else -1)
    factor = input_scale / _broadcast_parameter(emit, emit.cast(scale, "f32"), sums, -2)
    return round_and_saturate(
        emit, emit.cast(sums, "f32") * factor, _broadcast_parameter(emit, zero, sums, -2), zero.type
    )
