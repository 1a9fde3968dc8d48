"""TFLite's convolutions, matmuls, pools, resizes and normalizations. Spatial ops receive channels-first data."""

import struct
from collections.abc import Sequence
from typing import Any

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.tflite.ops.registry import (
    ANY_ORDER,
    CUSTOM_PREFIX,
    FILE_ORDER,
    SPATIAL,
    OperandTraits,
    TfliteOp,
    register_converter,
)
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import move_axis, permute_axes, reduce_axes
from stridescope.ops.windows import Resize

_AUTO_PADS = {"SAME": "SAME_UPPER", "VALID": "VALID"}
_WEIGHT_ORDERS = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}
"""The permutation from the file's weights to ONNX's: output channels, input channels, and then the spatial axes."""
_MIN_L2_NORM = 1e-6
_SAME_PADDING_CODE = 1
"""In LiteRT's C structs, which number the paddings differently from the schema."""


def _get_window_attributes(op: TfliteOp, axis_letters: str = "hw") -> dict[str, Any]:
    strides = [op.get_option(f"stride_{letter}") for letter in axis_letters]
    return {"strides": strides, "auto_pad": _AUTO_PADS[op.get_option("padding")]}


@register_converter(*_WEIGHT_ORDERS, category="convolution", traits=SPATIAL)
def _convert_conv(emit: Emitter, op: TfliteOp, x: Value, weights: Value, bias: Value | None = None) -> Value:
    weights, axis_letters = permute_axes(emit, weights, _WEIGHT_ORDERS[op.name]), "dhw"[5 - weights.rank :]
    dilations = [op.get_option(f"dilation_{letter}_factor", 1) for letter in axis_letters]
    group_count = x.shape[1] // weights.shape[1] if isinstance(x.shape[1], int) else 1
    attributes = _get_window_attributes(op, axis_letters)
    return emit_onnx_op(emit, "Conv", x, weights, bias, group=group_count, dilations=dilations, **attributes)


def _emit_transposed_conv(
    emit: Emitter, x: Value, weights: Value, bias: Value | None, strides: Sequence[int], output_sizes: Sequence[Dim]
) -> Value:
    """The output size determines the padding, of which an odd element is at the end."""
    weights = permute_axes(emit, weights, (3, 0, 1, 2))
    attributes = {"strides": tuple(strides), "output_shape": tuple(output_sizes), "auto_pad": "SAME_UPPER"}
    return emit_onnx_op(emit, "ConvTranspose", x, weights, bias, **attributes)


@register_converter(
    "TRANSPOSE_CONV", category="convolution", traits=OperandTraits("channels-first", (2,)), shape_input_indices=(0,)
)
def _convert_transpose_conv(
    emit: Emitter, op: TfliteOp, output_shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    strides = _get_window_attributes(op)["strides"]
    return _emit_transposed_conv(emit, x, weights, bias, strides, output_shape.read_dims("output shape")[1:3])


@register_converter(
    f"{CUSTOM_PREFIX}Convolution2DTransposeBias", category="convolution", traits=SPATIAL, note="MediaPipe's"
)
def _convert_transpose_conv_with_bias(emit: Emitter, op: TfliteOp, x: Value, weights: Value, bias: Value) -> Value:
    """The custom options are a C struct of the padding, the horizontal stride and the vertical stride."""
    if len(options := op.custom_options or b"") != struct.calcsize("<3i"):
        raise ModelError(f"its custom options have {len(options)} bytes, not {struct.calcsize('<3i')}")
    padding, *strides = struct.unpack("<3i", options)
    output_sizes = []
    for size, kernel_size, stride in zip(x.shape[2:], weights.shape[1:3], strides[::-1], strict=True):
        total_pad = dims.maximum(kernel_size - (size - 1) % stride - 1, 0) if padding == _SAME_PADDING_CODE else 0
        output_sizes.append(stride * (size - 1) + kernel_size - total_pad)
    return _emit_transposed_conv(emit, x, weights, bias, strides[::-1], output_sizes)


@register_converter("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D", category="pool", traits=SPATIAL)
def _convert_pool(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    attributes = _get_window_attributes(op)
    attributes["kernel_shape"] = op.get_option("filter_height"), op.get_option("filter_width")
    if op.name == "L2_POOL_2D":
        return emit.apply("sqrt", emit_onnx_op(emit, "AveragePool", emit.apply("square", x), **attributes))
    return emit_onnx_op(emit, "MaxPool" if op.name == "MAX_POOL_2D" else "AveragePool", x, **attributes)


@register_converter("RESIZE_BILINEAR", category="lookup", traits=SPATIAL, shape_input_indices=(1,))
def _convert_resize_bilinear(emit: Emitter, op: TfliteOp, x: Value, size: Value) -> Value:
    coordinates = _choose_coordinates(op)
    return emit(Resize((*x.shape[:2], *size.read_dims("size")), None, "linear", coordinates), x)


@register_converter(
    "RESIZE_NEAREST_NEIGHBOR",
    category="lookup",
    traits=OperandTraits("channels-first", copies_levels=True),
    shape_input_indices=(1,),
)
def _convert_resize_nearest(emit: Emitter, op: TfliteOp, x: Value, size: Value) -> Value:
    coordinates = _choose_coordinates(op)
    rounding = "half_up" if coordinates == "align_corners" else "floor"
    return emit(Resize((*x.shape[:2], *size.read_dims("size")), None, "nearest", f"{coordinates}_by_step", rounding), x)


def _choose_coordinates(op: TfliteOp) -> str:
    if op.get_option("align_corners"):
        return "align_corners"
    return "half_pixel" if op.get_option("half_pixel_centers") else "asymmetric"


@register_converter("FULLY_CONNECTED", category="matrix", traits=FILE_ORDER)
def _convert_fully_connected(emit: Emitter, op: TfliteOp, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if not op.get_option("keep_num_dims"):
        x = emit.reshape(x, (x.type.element_count // weights.shape[1], weights.shape[1]))
    result = emit_onnx_op(emit, "MatMul", x, permute_axes(emit, weights, (1, 0)))
    return result + emit.reshape(bias, weights.shape[:1]) if bias else result


@register_converter("BATCH_MATMUL", category="matrix", traits=FILE_ORDER)
def _convert_batch_matmul(emit: Emitter, op: TfliteOp, a: Value, b: Value) -> Value:
    operands = (move_axis(emit, x, -1, -2) if op.get_option(name) else x for x, name in ((a, "adj_x"), (b, "adj_y")))
    return emit_onnx_op(emit, "MatMul", *operands)


@register_converter("SOFTMAX", category="normalise", traits=ANY_ORDER)
def _convert_softmax(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    scaled = x if (beta := op.get_option("beta")) == 1 else x * beta
    return emit_onnx_op(emit, "Softmax", scaled, axis=op.map_axis(x, -1))


@register_converter("LOG_SOFTMAX", category="normalise", traits=ANY_ORDER)
def _convert_log_softmax(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return emit_onnx_op(emit, "LogSoftmax", x, axis=op.map_axis(x, -1))


@register_converter("L2_NORMALIZATION", category="normalise", traits=ANY_ORDER)
def _convert_l2_normalization(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    norm = emit.apply("sqrt", reduce_axes(emit, emit.apply("square", x), "sum", op.map_axis(x, -1)))
    return x / emit.apply("max", norm, _MIN_L2_NORM)


@register_converter("LOCAL_RESPONSE_NORMALIZATION", category="normalise", traits=SPATIAL)
def _convert_local_response_normalization(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    size = 2 * op.get_option("radius") + 1
    # ONNX divides alpha by the window's size.
    alpha, beta, bias = op.get_option("alpha") * size, op.get_option("beta"), op.get_option("bias")
    return emit_onnx_op(emit, "LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)
