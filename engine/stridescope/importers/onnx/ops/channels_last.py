"""ONNX Runtime's channels-last ops. Each is the channels-first op between two transposes."""

from stridescope.importers.onnx.ops.registry import (
    MICROSOFT_PREFIX,
    OnnxOp,
    emit_onnx_op,
    qualify_microsoft_names,
    register_converter,
)
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import move_axis

_PROVIDER_PREFIX = "com.ms.internal.nhwc."
"""The domain of the ops that XNNPACK and other execution providers request."""
_TITLES = {
    **{_PROVIDER_PREFIX + name: name for name in ("Conv", "ConvTranspose", "QLinearConv")},
    f"{MICROSOFT_PREFIX}NhwcConv": "Conv",
}
_POOL_TITLES = {
    **{_PROVIDER_PREFIX + name: name for name in ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")},
    f"{MICROSOFT_PREFIX}NhwcMaxPool": "MaxPool",
}


def _emit_transposed(emit: Emitter, op: OnnxOp, title: str, x: Value, *parameters: Value | None) -> Value:
    result = emit_onnx_op(emit, title, move_axis(emit, x, -1, 1), *parameters, **op.forward_attributes("channels_last"))
    return move_axis(emit, result, 1, -1)


@register_converter(*_TITLES, category="convolution")
def _convert_conv(emit: Emitter, op: OnnxOp, x: Value, *parameters: Value) -> Value:
    if op.name == "NhwcConv":
        # Only this op has channels-last weights too.
        parameters = (move_axis(emit, parameters[0], -1, 1), *parameters[1:])
    return _emit_transposed(emit, op, _TITLES[op.title], x, *parameters)


@register_converter(*_POOL_TITLES, category="pool")
def _convert_pool(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return _emit_transposed(emit, op, _POOL_TITLES[op.title], x)


@register_converter(*qualify_microsoft_names("NhwcFusedConv"), category="convolution")
def _convert_fused_conv(
    emit: Emitter, op: OnnxOp, x: Value, weights: Value, bias: Value | None = None, addend: Value | None = None
) -> Value:
    addend = addend and move_axis(emit, addend, -1, 1)
    return _emit_transposed(emit, op, f"{MICROSOFT_PREFIX}FusedConv", x, weights, bias, addend)


@register_converter(*qualify_microsoft_names("QLinearConv"), category="convolution")
def _convert_quantized_conv(emit: Emitter, op: OnnxOp, x: Value, *parameters: Value) -> Value:
    if op.get("channels_last"):
        return _emit_transposed(emit, op, "QLinearConv", x, *parameters)
    return emit_onnx_op(emit, "QLinearConv", x, *parameters, **op.forward_attributes("channels_last"))
