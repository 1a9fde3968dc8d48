"""ONNX's Attention. The standard's function body mistakes rank-4 inputs with head counts for rank-3 ones."""

import math

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.dtypes import make_tensor_type
from stridescope.importers.onnx.ops.attention.core import (
    AttentionOptions,
    append_to_cache,
    build_mask,
    compute_attention,
    merge_heads,
    split_heads,
    validate_pair,
)
from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import TensorType, require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import align_to_axis, pad_axes
from stridescope.ops.lookup import Range

_STAGE_BY_OUTPUT_MODE = {0: "scaled", 1: "capped", 2: "masked", 3: "probabilities"}


@register_converter("Attention", category="matrix")
def _convert_attention(emit: Emitter, op: OnnxOp, *inputs: Value) -> list[Value | None]:
    query, key, value, attn_mask, past_key, past_value, key_lengths = pad_inputs(inputs, 7)
    validate_pair("past_key and past_value", past_key, past_value)
    if key_lengths and past_key:
        raise ModelError("its input nonpad_kv_seqlen cannot be combined with past_key")
    if not query.rank == key.rank == value.rank:
        raise ModelError(f"Q, K and V must have the same rank, not {query.rank}, {key.rank} and {value.rank}")
    queries = _split_operand(emit, op, query, "q_num_heads")
    keys, values = (
        append_to_cache(emit, past, _split_operand(emit, op, new, "kv_num_heads"))
        for past, new in ((past_key, key), (past_value, value))
    )
    row_count, key_count = queries.shape[2], keys.shape[2]
    conditions = _build_position_conditions(emit, op, row_count, key_count, past_key, key_lengths)
    bias = attn_mask and _pad_mask(emit, op, attn_mask, key_count, query.dtype)
    mode = op.get_choice("qk_matmul_output_mode", tuple(_STAGE_BY_OUTPUT_MODE))
    scale, scaled_keys = op.get("scale"), keys
    if query.dtype == "f16" and isinstance(queries.shape[3], int):
        # The standard scales both operands before the product, which would overflow otherwise.
        scale = queries.shape[3] ** -0.5 if scale is None else scale
        root = math.sqrt(abs(scale))
        queries, scaled_keys, scale = queries * math.copysign(root, scale), keys * root, 1
    options = AttentionOptions(
        scale,
        op.get("softcap", 0),
        softmax_type=_get_softmax_type(op, query),
        zeroes_masked_rows=bool(attn_mask or key_lengths) or op.get("left_window_size", -1) >= 0,
        exposed_stage=_STAGE_BY_OUTPUT_MODE[mode] if any(op.requested_outputs[3:]) else None,
    )
    mask = build_mask(emit, conditions, bias, query.dtype)
    output, scores = compute_attention(emit, queries, scaled_keys, values, mask, options)
    return [output if query.rank == 4 else merge_heads(emit, output), keys, values, scores]


def _split_operand(emit: Emitter, op: OnnxOp, x: Value, attribute: str) -> Value:
    if x.rank != 4:
        return split_heads(emit, x, op[attribute])
    if head_count := op.get(attribute):
        require(
            dims.equal(x.shape[1], head_count), f"{attribute}={{}} differs from axis 1 of {{}}", head_count, x.shape
        )
    return x


def _get_softmax_type(op: OnnxOp, query: Value) -> TensorType | None:
    if not (precision := op.get("softmax_precision")):
        return None
    softmax_type = make_tensor_type(precision)
    # Softmax kernels compute in at least f32, and a cast would prevent fusion.
    is_default = softmax_type.dtype == ("f64" if query.dtype == "f64" else "f32") and not softmax_type.declared_dtype
    return None if is_default else softmax_type


def _pad_mask(emit: Emitter, op: OnnxOp, mask: Value, key_count: Dim, dtype: str) -> Value:
    """Convert `attn_mask` to an additive mask that hides the keys beyond its last axis."""
    if mask.dtype == "bool":
        mask = emit.apply("where", mask, 0, emit.constant(-math.inf, dtype))
    mask = emit.cast(mask if mask.rank else emit.reshape(mask, (1,)), dtype)
    if op.opset < 24:
        return mask
    return pad_axes(emit, mask, {mask.rank - 1: (0, dims.maximum(key_count - mask.shape[-1], 0))}, -math.inf)


def _build_position_conditions(
    emit: Emitter, op: OnnxOp, row_count: Dim, key_count: Dim, past_key: Value | None, key_lengths: Value | None
) -> list[Value]:
    """Return the conditions that `is_causal`, the window sizes and `nonpad_kv_seqlen` put on a visible key."""
    left_size, right_size = op.get("left_window_size", -1), op.get("right_window_size", -1)
    if min(left_size, right_size) < -1:
        raise ModelError(f"left_window_size={left_size} and right_window_size={right_size} must be at least -1")
    right_size = 0 if op.get("is_causal") else right_size
    key_positions = emit(Range(0, key_count, 1, "i64"))
    query_positions = align_to_axis(emit, emit(Range(past_key.shape[2] if past_key else 0, row_count, 1, "i64")), 0, 2)
    conditions = []
    if key_lengths:
        lengths = align_to_axis(emit, emit.cast(key_lengths, "i64"), 0, 4)
        query_positions += lengths - emit.scalar(row_count, "i64")
        conditions.append(emit.apply("less", key_positions, lengths))
    if left_size >= 0:
        conditions.append(emit.apply("less_equal", query_positions - key_positions, left_size))
    if right_size >= 0:
        conditions.append(emit.apply("less_equal", key_positions - query_positions, right_size))
    return conditions
