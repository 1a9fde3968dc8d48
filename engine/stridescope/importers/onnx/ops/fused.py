"""The fused ops that ONNX Runtime's optimizer and model builder write, in the domain `com.microsoft`."""

from functools import reduce

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.layers import compute_norm_statistics
from stridescope.importers.onnx.ops.registry import (
    OnnxOp,
    emit_onnx_op,
    qualify_microsoft_names,
    register_converter,
)
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, make_iota, move_axis, reduce_axes
from stridescope.ops.lookup import Gather


@register_converter(*qualify_microsoft_names("Gelu", "BiasGelu", "FastGelu"), category="elementwise")
def _convert_gelu(emit: Emitter, op: OnnxOp, x: Value, bias: Value | None = None) -> Value:
    return emit.apply("gelu_tanh" if op.name == "FastGelu" else "gelu", x + bias if bias else x)


@register_converter(*qualify_microsoft_names("QuickGelu"), category="elementwise")
def _convert_quick_gelu(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return x * emit.apply("sigmoid", x * op.get("alpha", 1.702))


@register_converter(*qualify_microsoft_names("FusedMatMul", "TransposeMatMul"), category="matrix")
def _convert_fused_matmul(emit: Emitter, op: OnnxOp, *operands: Value) -> Value:
    def transpose_operand(x: Value, operand_name: str) -> Value:
        x = move_axis(emit, x, 0, -2) if op.get(f"transBatch{operand_name}") else x
        return move_axis(emit, x, -1, -2) if op.get(f"trans{operand_name}") and x.rank > 1 else x

    result = emit_onnx_op(emit, "MatMul", *map(transpose_operand, operands, "AB"))
    return result if op.get("alpha", 1) == 1 else result * op["alpha"]


_CONV_ACTIVATION_PARAMETERS = {
    "Identity": (), "Relu": (), "Tanh": (), "Sigmoid": (), "HardSwish": (),
    "LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max"),
}  # fmt: skip
_GEMM_ACTIVATIONS = (
    "Identity", "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "LeakyRelu", "HardSigmoid", "Elu", "Celu", "Selu",
    "ThresholdedRelu", "ScaledTanh", "ParametricSoftplus",
)  # fmt: skip


@register_converter(*qualify_microsoft_names("FusedConv"), category="convolution")
def _convert_fused_conv(
    emit: Emitter, op: OnnxOp, x: Value, weights: Value, bias: Value | None = None, addend: Value | None = None
) -> Value:
    activation = op.get_choice("activation", tuple(_CONV_ACTIVATION_PARAMETERS))
    names, parameters = _CONV_ACTIVATION_PARAMETERS[activation], op.get("activation_params", ())
    if names and len(parameters) != len(names):
        raise ModelError(f"activation={activation} needs {len(names)} activation_params, not {len(parameters)}")
    result = emit_onnx_op(emit, "Conv", x, weights, bias, **op.forward_attributes("activation", "activation_params"))
    return emit_onnx_op(
        emit, activation, result + addend if addend else result, **dict(zip(names, parameters, strict=False))
    )


@register_converter(*qualify_microsoft_names("FusedGemm"), category="matrix")
def _convert_fused_gemm(emit: Emitter, op: OnnxOp, a: Value, b: Value, c: Value | None = None) -> Value:
    parameters = {name: op.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    attributes = op.forward_attributes("activation", *(f"activation_{name}" for name in parameters))
    result = emit_onnx_op(emit, "Gemm", a, b, c, **attributes)
    return emit_onnx_op(emit, op.get_choice("activation", _GEMM_ACTIVATIONS), result, **parameters)


def _emit_layer_norm(
    emit: Emitter, op: OnnxOp, x: Value, scale: Value, bias: Value | None, is_centered: bool = True
) -> Value:
    name = "LayerNormalization" if is_centered else "SimplifiedLayerNormalization"
    return emit_onnx_op(emit, name, x, scale, bias, epsilon=op.get("epsilon", 1e-12))


@register_converter(
    *qualify_microsoft_names("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), category="normalise"
)
def _convert_skip_layer_norm(
    emit: Emitter, op: OnnxOp, x: Value, skip: Value, scale: Value, *rest: Value | None
) -> list[Value | None]:
    is_centered = op.name == "SkipLayerNormalization"
    shift, bias = pad_inputs(rest if is_centered else (None, *rest), 2)
    total = (x + bias if bias else x) + skip
    result = _emit_layer_norm(emit, op, total, scale, shift, is_centered)
    if not any(op.requested_outputs[1:3]):
        return [result, None, None, total]
    wide_total = reduce(Value.__add__, (emit.promote_to_f32(term) for term in (x, skip, bias) if term))
    statistics = compute_norm_statistics(emit, wide_total, [total.rank - 1], op.get("epsilon", 1e-12), is_centered)
    return [result, *statistics, total]


@register_converter(*qualify_microsoft_names("EmbedLayerNormalization"), category="normalise")
def _convert_embed_layer_norm(emit: Emitter, op: OnnxOp, *inputs: Value) -> list[Value]:
    ids, segment_ids, token_table, position_table, segment_table, scale, bias, mask, position_ids = pad_inputs(
        inputs, 9
    )
    total = emit(Gather(0), token_table, ids) + emit(
        Gather(0), position_table, position_ids or make_iota(emit, ids.shape, 1)
    )
    total = total + emit(Gather(0), segment_table, segment_ids) if segment_ids else total
    op.ignore_attributes("mask_index_type", reason="the output mask_index holds lengths for every value")
    if mask:
        lengths = reduce_axes(emit, emit.cast(emit.apply("equal", mask, 1), "i32"), "sum", 1, keep_dims=False)
    else:
        lengths = broadcast_to(emit, emit.constant(0, "i32"), ids.shape[:1])
    return [_emit_layer_norm(emit, op, total, scale, bias), lengths, total]
