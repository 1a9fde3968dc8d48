"""The quantized ops of ONNX Runtime's domain, `com.microsoft`."""

from collections.abc import Sequence

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.quantized import combine_scales, dequantize_values, round_and_saturate
from stridescope.importers.onnx.ops.registry import (
    MICROSOFT_PREFIX,
    OnnxOp,
    emit_onnx_op,
    emit_onnx_outputs,
    qualify_microsoft_names,
    register_converter,
)
from stridescope.ir import dims
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import concat_values, move_axis, pad_axes, reduce_axes, slice_axis
from stridescope.ops.lookup import Gather
from stridescope.ops.movement import Crop


def _squeeze_scalar(emit: Emitter, x: Value) -> Value:
    return emit.reshape(x, ()) if x.type.element_count == 1 else x


def _round_with_zero_point(emit: Emitter, scaled: Value, zero: Value | None, like: Value) -> Value:
    """Add the zero point before rounding, unlike QuantizeLinear. An odd one changes the direction of ties."""
    return round_and_saturate(
        emit, scaled + emit.reshape(emit.cast(zero, "f32"), ()) if zero else scaled, None, like.type
    )


def _requantize_values(emit: Emitter, x: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    zero_point = zero and emit.reshape(zero, ())
    return round_and_saturate(emit, x / emit.reshape(emit.cast(scale, "f32"), ()), zero_point, (zero or like).type)


@register_converter(*qualify_microsoft_names("QGemm"), category="matrix")
def _convert_quantized_gemm(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = pad_inputs(inputs, 9)
    a, b = move_axis(emit, a, 0, op.get("transA", 0)), move_axis(emit, b, 0, op.get("transB", 0))
    sums = emit_onnx_op(emit, "MatMulInteger", a, b, a_zero, b_zero)
    factor = combine_scales(emit, sums, a_scale * op.get("alpha", 1), b_scale, -1)
    result = emit.cast(sums + bias if bias else sums, "f32") * (factor / emit.reshape(scale, ()) if scale else factor)
    return round_and_saturate(emit, result, emit.reshape(zero, ()), zero.type) if zero else result


@register_converter(*qualify_microsoft_names("MatMulIntegerToFloat", "DynamicQuantizeMatMul"), category="matrix")
def _convert_scaled_integer_matmul(emit: Emitter, op: OnnxOp, a: Value, b: Value, *rest: Value) -> Value:
    if op.name == "DynamicQuantizeMatMul":
        a, a_scale, a_zero = emit_onnx_outputs(emit, "DynamicQuantizeLinear", a, output_count=3)
        rest = (a_scale, rest[0], a_zero, *rest[1:])
    a_scale, b_scale, a_zero, b_zero, bias = pad_inputs(rest, 5)
    sums = emit_onnx_op(emit, "MatMulInteger", a, b, a_zero, b_zero)
    # Either scale may be per row or per column: ONNX Runtime's fusion does not order them, and they broadcast.
    first, second = (_squeeze_scalar(emit, emit.cast(scale, "f32")) for scale in (a_scale, b_scale))
    if bias and any(scale.rank > 1 and scale.shape[-2] != 1 for scale in (first, second)):
        raise ModelError("its input bias is not supported with a scale per row")
    result = emit.cast(emit.cast(sums, "f32") * (first * second), a_scale.dtype)
    return result + bias if bias else result


@register_converter(*qualify_microsoft_names("QLinearAdd"), category="elementwise")
def _convert_quantized_add(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    """Scales are often a power of two apart, so that many sums are ties. Their ratios keep those exact."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = pad_inputs(inputs, 8)
    scaled = dequantize_values(emit, a, a_scale / scale, a_zero) + dequantize_values(emit, b, b_scale / scale, b_zero)
    return _round_with_zero_point(emit, scaled, zero, a)


@register_converter(*qualify_microsoft_names("QLinearMul"), category="elementwise")
def _convert_quantized_multiply(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = pad_inputs(inputs, 8)
    product = dequantize_values(emit, a, emit.constant(1, "f32"), a_zero)
    product *= dequantize_values(emit, b, emit.constant(1, "f32"), b_zero)
    return _round_with_zero_point(emit, product * emit.reshape(a_scale * b_scale / scale, ()), zero, a)


@register_converter(*qualify_microsoft_names("QLinearWhere"), category="elementwise")
def _convert_quantized_where(emit: Emitter, op: OnnxOp, condition: Value, *inputs: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs[:8]
    branches = dequantize_values(emit, x, x_scale, x_zero), dequantize_values(emit, y, y_scale, y_zero)
    return _requantize_values(emit, emit.apply("where", condition, *branches), scale, zero, x)


@register_converter(*qualify_microsoft_names("QEmbedLayerNormalization"), category="normalise")
def _convert_quantized_embedding(emit: Emitter, op: OnnxOp, *inputs: Value) -> Sequence[Value]:
    operands = pad_inputs(inputs, 18)
    tables = (
        x and dequantize_values(emit, x, *parameters)
        for x, *parameters in zip(operands[2:7], operands[8:13], operands[13:], strict=True)
    )
    return emit_onnx_outputs(
        emit,
        f"{MICROSOFT_PREFIX}EmbedLayerNormalization",
        *operands[:2],
        *tables,
        operands[7],
        **op.forward_attributes(),
    )


@register_converter(*qualify_microsoft_names("QLinearSigmoid", "QLinearLeakyRelu"), category="elementwise")
def _convert_quantized_activation(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    x, x_scale, x_zero, scale, zero = pad_inputs(inputs, 5)
    result = emit_onnx_op(
        emit, op.name.removeprefix("QLinear"), dequantize_values(emit, x, x_scale, x_zero), **op.forward_attributes()
    )
    return _requantize_values(emit, result, scale, zero, x)


@register_converter(*qualify_microsoft_names("QLinearConcat"), category="elementwise")
def _convert_quantized_concat(emit: Emitter, op: OnnxOp, scale: Value, zero: Value, *inputs: Value) -> Value:
    triples = [pad_inputs(inputs[index : index + 3], 3) for index in range(0, len(inputs), 3)]
    result = concat_values(emit, [dequantize_values(emit, *triple) for triple in triples], op["axis"])
    return _requantize_values(emit, result, scale, zero, inputs[0])


@register_converter(*qualify_microsoft_names("QLinearSoftmax"), category="normalise")
def _convert_quantized_softmax(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    x, x_scale, x_zero, scale, zero = pad_inputs(inputs, 5)
    softmax = OnnxOp("Softmax", "", op.get("opset", 13), {"axis": op.get("axis", -1)}, (True,))
    [probabilities] = softmax.expand(emit, dequantize_values(emit, x, x_scale, x_zero))
    # ONNX Runtime multiplies by an integer level count instead of dividing by the scale.
    level_count = emit.apply("floor", emit.apply("div", 1, emit.reshape(scale, ())))
    return round_and_saturate(emit, probabilities * level_count, zero and emit.reshape(zero, ()), x.type)


@register_converter(*qualify_microsoft_names("QLinearGlobalAveragePool"), category="pool")
def _convert_quantized_global_pool(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    """The sum is exact and is scaled once, so that ties stay ties."""
    x, x_scale, x_zero, scale, zero = pad_inputs(inputs, 5)
    axes = range(1, x.rank - 1) if op.get("channels_last") else range(2, x.rank)
    centered = emit.cast(x, "i32") - emit.reshape(emit.cast(x_zero, "i32"), ()) if x_zero else emit.cast(x, "i32")
    factor = x_scale / (scale * emit.scalar(dims.product(x.shape[axis] for axis in axes), "f32"))
    scaled = emit.cast(reduce_axes(emit, centered, "sum", *axes), "f32") * emit.reshape(factor, ())
    return round_and_saturate(emit, scaled, zero and emit.reshape(zero, ()), x.type)


@register_converter(*qualify_microsoft_names("QLinearAveragePool"), category="pool")
def _convert_quantized_average_pool(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    x, x_scale, x_zero, scale, zero = pad_inputs(inputs, 5)
    channel_axis, attributes = -1 if op.get("channels_last") else 1, op.forward_attributes("channels_last")
    image = move_axis(emit, dequantize_values(emit, x, x_scale, x_zero), channel_axis, 1)
    result = emit_onnx_op(emit, "AveragePool", image, **attributes)
    if op.get("ceil_mode") and op.get("count_include_pad") and not op.get("auto_pad", "").startswith("SAME"):
        # Unlike AveragePool, it divides by the full window size where the last window extends beyond the padding.
        axis_count = x.rank - 2
        pads, strides = op.get("pads") or [0] * 2 * axis_count, op.get("strides") or [1] * axis_count
        amounts = {2 + axis: (pads[axis], pads[axis_count + axis] + strides[axis] - 1) for axis in range(axis_count)}
        extended = emit_onnx_op(
            emit, "AveragePool", pad_axes(emit, image, amounts), kernel_shape=op["kernel_shape"], strides=strides
        )
        result = emit(Crop((0,) * x.rank, result.shape, (1,) * x.rank), extended)
    return _round_with_zero_point(emit, move_axis(emit, result, 1, channel_axis) / emit.reshape(scale, ()), zero, x)


def unpack_bits(emit: Emitter, x: Value, bits: int) -> Value:
    """Unpack each byte of the last axis into values of `bits` bits, least significant first."""
    shifts = emit.constant(np.arange(0, 8, bits), "u8")
    numbers = emit.apply("bit_and", emit.apply("shift_right", unsqueeze_axes(emit, x, [-1]), shifts), 2**bits - 1)
    return emit.reshape(numbers, (*x.shape[:-1], x.shape[-1] * (8 // bits)))


@register_converter(
    *qualify_microsoft_names("MatMulNBits"),
    category="matrix",
    note="`g_idx` only with 4 bits and unpacked zero points",
    defaults={"bits": 4, "weight_prepacked": 0},
)
def _convert_matmul_nbits(
    emit: Emitter, op: OnnxOp, a: Value, packed: Value, scales: Value, *rest: Value | None
) -> Value:
    zero_points, group_indices, bias = pad_inputs(rest, 3)
    op.ignore_attributes("accuracy_level", reason="it is a minimum, and the input is never narrowed")
    depth, column_count, bits, block_size = op["K"], op["N"], op.get_choice("bits", (4, 2, 8)), op["block_size"]
    if group_indices and (bits != 4 or (zero_points and zero_points.dtype == "u8")):
        # ONNX Runtime's CPU kernel contradicts its schema here: it assumes 4 bits, and drops packed zero points.
        raise ModelError("its input g_idx is supported only with bits=4, and without packed zero_points")
    block_count = -(-depth // block_size)
    weights = emit.cast(
        unpack_bits(emit, emit.reshape(packed, (column_count, block_count, block_size * bits // 8)), bits), "f32"
    )

    def broadcast_to_weights(parameters: Value) -> Value:
        """`parameters` has one element for each column and block."""
        parameters = emit.reshape(emit.cast(parameters, "f32"), (column_count, block_count))
        if not group_indices:
            return unsqueeze_axes(emit, parameters, [2])
        indices = pad_axes(
            emit, slice_axis(emit, group_indices, 0, 0, depth), {0: (0, block_count * block_size - depth)}
        )
        return emit(Gather(1), parameters, emit.reshape(indices, (block_count, block_size)))

    if zero_points and zero_points.dtype == "u8":
        zero_points = emit.reshape(zero_points, (column_count, zero_points.type.element_count // column_count))
        zero_points = slice_axis(emit, unpack_bits(emit, zero_points, bits), 1, 0, block_count)
    weights -= broadcast_to_weights(zero_points) if zero_points else 2 ** (bits - 1)
    weights *= broadcast_to_weights(scales)
    weights = slice_axis(
        emit, emit.reshape(emit.cast(weights, a.dtype), (column_count, block_count * block_size)), 1, 0, depth
    )
    result = emit_onnx_op(emit, "MatMul", a, move_axis(emit, weights, 0, 1))
    return result + bias if bias else result


@register_converter(*qualify_microsoft_names("GatherBlockQuantized"), category="lookup")
def _convert_gather_block_quantized(
    emit: Emitter, op: OnnxOp, table: Value, indices: Value, scales: Value, zero_points: Value | None = None
) -> Value:
    """Only the gathered rows are dequantized, unless a block spans several rows."""
    axis, block_axis = (
        table.type.normalize_axis(op.get(name, default)) for name, default in (("gather_axis", 0), ("quantize_axis", 1))
    )
    is_packed, bits = table.dtype == "u8" and not table.type.declared_dtype, op.get("bits", 4)
    if is_packed and (bits not in (2, 4, 8) or (bits < 8 and block_axis != table.rank - 1)):
        raise ModelError("only bytes of 2, 4 or 8 bits, in blocks along the last axis, are supported")
    if gathers_first := axis != block_axis and scales.shape[axis] == table.shape[axis]:
        table, scales = emit(Gather(axis), table, indices), emit(Gather(axis), scales, indices)
        zero_points = zero_points and emit(Gather(axis), zero_points, indices)
        block_axis += indices.rank - 1 if block_axis > axis else 0
    if is_packed:
        table = unpack_bits(emit, table, bits)
        default_zero_point = emit.constant(2 ** (bits - 1), "u8")
        zero_points = (
            slice_axis(emit, unpack_bits(emit, zero_points, bits), -1, 0, scales.shape[-1])
            if zero_points
            else default_zero_point
        )
    block_size = op.get("block_size", 128) or dims.estimate_size(table.shape[block_axis])
    result = emit.cast(dequantize_values(emit, table, scales, zero_points, block_axis, block_size), scales.dtype)
    return result if gathers_first else emit(Gather(axis), result, indices)
