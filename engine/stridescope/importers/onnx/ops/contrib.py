"""Ops of `com.microsoft` that ONNX Runtime's diffusion optimizer, its quantizer and skl2onnx write."""

import numpy as np

from stridescope.importers.onnx.dtypes import NF4_VALUES
from stridescope.importers.onnx.ops.registry import (
    MICROSOFT_PREFIX,
    OnnxOp,
    emit_onnx_op,
    qualify_microsoft_names,
    register_converter,
)
from stridescope.ir import dims
from stridescope.ir.types import require
from stridescope.lowering.composite import split_axis, unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import concat_values, move_axis, pad_axes, reduce_axes, slice_axis
from stridescope.ops.lookup import Gather

_FP4_MAGNITUDES = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_BNB4_VALUES = (np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]), NF4_VALUES)
"""By `quant_type`, the value of each code."""


@register_converter(*qualify_microsoft_names("GatherND", "Trilu", "GridSample"), category="lookup")
def _convert_standardized_op(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    """ONNX later adopted these ops."""
    attributes = op.forward_attributes()
    if "mode" in attributes:
        attributes["mode"] = attributes["mode"].removeprefix("bi")
    return emit_onnx_op(emit, op.name, *inputs, **attributes)


@register_converter(*qualify_microsoft_names("Range"), category="lookup", shape_input_indices=(0, 1, 2))
def _convert_range(emit: Emitter, op: OnnxOp, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return emit_onnx_op(emit, "Range", start, limit, delta or emit.constant(1, start.dtype))


@register_converter(
    *qualify_microsoft_names("Pad"), category="lookup", shape_input_indices=(1,), defaults={"mode": "constant"}
)
def _convert_pad(emit: Emitter, op: OnnxOp, x: Value, pads: Value, fill: Value | None = None) -> Value:
    """`pads` may have the shape [1, 2 * rank]."""
    return emit_onnx_op(emit, "Pad", x, pads, fill, mode=op["mode"])


@register_converter(*qualify_microsoft_names("ExpandDims"), category="movement")
def _convert_expand_dims(emit: Emitter, op: OnnxOp, x: Value, axis: Value) -> Value:
    return unsqueeze_axes(emit, x, axis.read_ints("axis"))


@register_converter(*qualify_microsoft_names("BiasAdd"), category="elementwise")
def _convert_bias_add(emit: Emitter, op: OnnxOp, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@register_converter(*qualify_microsoft_names("BiasSplitGelu"), category="elementwise")
def _convert_bias_split_gelu(emit: Emitter, op: OnnxOp, x: Value, bias: Value) -> Value:
    require(dims.equal(x.shape[-1] % 2, 0), "the last size of input shape {} is odd", x.shape)
    linear, gate = split_axis(emit, x + bias, x.rank - 1, [x.shape[-1] // 2] * 2, is_constant=True)
    return linear * emit.apply("gelu", gate)


@register_converter(*qualify_microsoft_names("GemmFastGelu"), category="matrix")
def _convert_gemm_fast_gelu(emit: Emitter, op: OnnxOp, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return emit_onnx_op(emit, f"{MICROSOFT_PREFIX}FastGelu", emit_onnx_op(emit, "MatMul", x, weights), bias)


@register_converter(*qualify_microsoft_names("GroupNorm", "SkipGroupNorm"), category="normalise")
def _convert_group_norm(
    emit: Emitter,
    op: OnnxOp,
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
) -> list[Value]:
    channel_axis = -1 if op.get("channels_last", 1) else 1
    total = move_axis(emit, x, channel_axis, -1)
    if skip:
        total += unsqueeze_axes(emit, skip, [1, 2]) if skip.rank == 2 else move_axis(emit, skip, channel_axis, -1)
    total = total + bias if bias else total
    operands = move_axis(emit, total, -1, 1), emit.cast(scale, x.dtype), emit.cast(shift, x.dtype)
    result = emit_onnx_op(emit, "GroupNormalization", *operands, num_groups=op["groups"], epsilon=op.get("epsilon"))
    result = emit.apply("silu", result) if op.get_choice("activation", (0, 1)) else result
    results = [move_axis(emit, result, 1, channel_axis), move_axis(emit, total, -1, channel_axis)]
    return results[: op.output_count]


@register_converter(*qualify_microsoft_names("CDist"), category="matrix")
def _convert_distances(emit: Emitter, op: OnnxOp, a: Value, b: Value) -> Value:
    """Expanding the square into a matmul would cancel for close points."""
    squares = emit.apply("square", unsqueeze_axes(emit, a, [1]) - b)
    sums = reduce_axes(emit, squares, "sum", 2, keep_dims=False)
    return emit.apply("sqrt", sums) if op.get_choice("metric", ("sqeuclidean", "euclidean")) == "euclidean" else sums


@register_converter(*qualify_microsoft_names("MatMulBnb4"), category="matrix")
def _convert_bnb4_matmul(emit: Emitter, op: OnnxOp, x: Value, packed: Value, scales: Value) -> Value:
    """The blocks span the flattened [N, K] weights, and the high half of a byte comes first."""
    op.ignore_attributes("training_mode", reason="it affects only the gradient")
    op.get_choice("transB", (1,))
    block_size, element_count = op["block_size"], op["N"] * op["K"]
    block_count = dims.ceil_divide(element_count, block_size)
    packed = emit.reshape(packed, (dims.ceil_divide(element_count, 2), 1))
    halves = [emit.apply("shift_right", packed, 4), emit.apply("bit_and", packed, 15)]
    codes = emit.reshape(concat_values(emit, halves, 1), (2 * packed.shape[0],))
    codes = pad_axes(emit, codes, {0: (0, block_count * block_size - codes.shape[0])})
    table = emit.constant(_BNB4_VALUES[op.get_choice("quant_type", (0, 1))], x.dtype)
    blocks = emit(Gather(0), table, emit.cast(emit.reshape(codes, (block_count, block_size)), "i32"))
    elements = emit.reshape(blocks * emit.reshape(scales, (block_count, 1)), codes.shape)
    weights = emit.reshape(slice_axis(emit, elements, 0, 0, element_count), (op["N"], op["K"]))
    return emit_onnx_op(emit, "MatMul", x, move_axis(emit, weights, 0, 1))
