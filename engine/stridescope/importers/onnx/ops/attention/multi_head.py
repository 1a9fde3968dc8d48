"""Attention, QAttention and MultiHeadAttention of ONNX Runtime's domain, `com.microsoft`."""

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.attention.core import (
    AttentionOptions,
    append_to_cache,
    compute_attention,
    merge_heads,
    split_heads,
    validate_pair,
)
from stridescope.importers.onnx.ops.attention.rotary import rotate_by_position
from stridescope.importers.onnx.ops.registry import (
    MICROSOFT_PREFIX,
    OnnxOp,
    emit_onnx_op,
    qualify_microsoft_names,
    register_converter,
)
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import DTYPES, require
from stridescope.lowering.composite import split_axis, unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import align_to_axis, concat_values, index_axis, slice_axis
from stridescope.ops.lookup import Range
from stridescope.ops.products import MatMul


def _decode_length_mask(emit: Emitter, mask: Value, batch_size: Dim, key_count: Dim) -> Value:
    """A rank-1 mask starts with each entry's end position. One of length `2 * batch_size` has start positions next."""
    [length], columns = mask.shape, emit(Range(0, key_count, 1, mask.dtype))
    is_valid = dims.any_of(dims.equal(length, size) for size in (batch_size, 2 * batch_size, 3 * batch_size + 2))
    require(is_valid, "a rank-1 mask of length {} does not fit batch_size={}", length, batch_size)
    is_visible = emit.apply("less", columns, align_to_axis(emit, slice_axis(emit, mask, 0, 0, batch_size), 0, 4))
    has_starts = 0 if length == batch_size else dims.equal(length, 2 * batch_size)
    if has_starts == 0:
        return is_visible
    starts = slice_axis(emit, mask, 0, has_starts * batch_size, batch_size) * emit.scalar(has_starts, mask.dtype)
    return emit.apply("and", is_visible, emit.apply("greater_equal", columns, align_to_axis(emit, starts, 0, 4)))


def _decode_padding_mask(emit: Emitter, mask: Value, batch_size: Dim, key_count: Dim) -> Value:
    """Return whether each key is visible, as a tensor that broadcasts to [batch, head, query, key]."""
    mask = emit.cast(mask, "i32")
    if mask.rank == 1:
        return _decode_length_mask(emit, mask, batch_size, key_count)
    if mask.rank not in (2, 3):
        raise ModelError(f"a mask_index or key_padding_mask of rank {mask.rank} is not supported")
    is_visible = emit.apply("greater", mask, 0)
    if mask.rank == 3:
        return unsqueeze_axes(emit, is_visible, [1])
    # ONNX Runtime ignores a mask that has to be broadcast from one column.
    is_exact = dims.all_of(map(dims.equal, mask.shape, (batch_size, key_count)))
    if (is_ignored := dims.equal(mask.shape[1], 1) * (1 - is_exact)) != 0:
        is_visible = emit.apply("or", is_visible, emit.scalar(is_ignored, "bool"))
    return unsqueeze_axes(emit, is_visible, [1, 2])


def _build_additive_mask(
    emit: Emitter, op: OnnxOp, queries: Value, key_count: Dim, past_length: Dim, padding_mask: Value | None
) -> Value | None:
    (batch_size, _, row_count, _), dtype = queries.shape, queries.dtype
    # Hidden keys get finite scores, so a row without visible keys is an average and not NaN.
    lowest = float(np.finfo(DTYPES[dtype]).min)
    filter_value, mask = max(op.get("mask_filter_value", -1e4), lowest), None
    if padding_mask:
        is_visible = _decode_padding_mask(emit, padding_mask, batch_size, key_count)
        mask = emit.apply("where", is_visible, 0, emit.constant(filter_value, dtype))
    if op.get("unidirectional") == 1:
        positions = align_to_axis(emit, emit(Range(past_length, row_count, 1, "i32")), 0, 2)
        is_visible = emit.apply("less_equal", emit(Range(0, key_count, 1, "i32")), positions)
        if key_count != past_length + row_count:
            # In ONNX Runtime the last query sees every key, even if there are more new keys than queries.
            is_last = emit.apply("equal", positions, emit.scalar(past_length + row_count - 1, "i32"))
            is_visible = emit.apply("or", is_visible, is_last)
        mask = emit.apply("where", is_visible, mask or 0, emit.constant(lowest, dtype))
    return mask


def _emit_attention(
    emit: Emitter,
    op: OnnxOp,
    operands: tuple[Value, Value, Value],
    past_length: Dim,
    padding_mask: Value | None,
    bias: Value | None,
) -> tuple[Value, Value | None]:
    """Return the output, and the masked scores if the node has the output `qk`."""
    queries, keys, _ = operands
    mask = _build_additive_mask(emit, op, queries, keys.shape[2], past_length, padding_mask)
    mask = bias + mask if bias and mask else bias or mask
    options = AttentionOptions(
        op.get("scale") or None, exposed_stage="masked" if any(op.requested_outputs[3:]) else None
    )
    output, scores = compute_attention(emit, *operands, mask, options)
    return merge_heads(emit, output), scores


_SELF_ATTENTION_NOTE = "without a shared cache buffer or a rank-4 mask"


@register_converter(*qualify_microsoft_names("Attention"), category="matrix", note=_SELF_ATTENTION_NOTE)
def _convert_attention(emit: Emitter, op: OnnxOp, *inputs: Value) -> list[Value]:
    x, weights, bias, mask, past, attention_bias, used_length = pad_inputs(inputs, 7)
    op.ignore_inputs(used_length, reason="it applies only to a shared cache buffer")
    projected = emit(MatMul(), x, weights)
    return _emit_self_attention(emit, op, projected + bias if bias else projected, mask, past, attention_bias)


@register_converter(*qualify_microsoft_names("QAttention"), category="matrix", note=_SELF_ATTENTION_NOTE)
def _convert_quantized_attention(emit: Emitter, op: OnnxOp, *inputs: Value) -> list[Value]:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = pad_inputs(inputs, 9)
    projected = emit_onnx_op(
        emit, f"{MICROSOFT_PREFIX}MatMulIntegerToFloat", x, weights, x_scale, scale, x_zero, zero, bias
    )
    return _emit_self_attention(emit, op, projected, mask, past, None)


def _emit_self_attention(
    emit: Emitter, op: OnnxOp, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    """`projected` is the concatenation of the queries, keys and values on the last axis."""
    if op.get("past_present_share_buffer") and past:
        raise ModelError(f"past_present_share_buffer={op['past_present_share_buffer']} is not supported")
    hidden_sizes = op.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    queries, *new_rows = (
        split_heads(emit, x, op["num_heads"]) for x in split_axis(emit, projected, 2, hidden_sizes, True)
    )
    past_length = past.shape[3] if past else 0
    if op.get("do_rotary") == 1:
        rotary_size = op.get("rotary_embedding_dim") or queries.shape[3]
        queries, new_rows[0] = (rotate_by_position(emit, x, past_length, rotary_size) for x in (queries, new_rows[0]))
    op.ignore_attributes("rotary_embedding_dim", reason="it applies only with do_rotary")
    keys, values = (
        append_to_cache(emit, past and index_axis(emit, past, 0, index), x) for index, x in enumerate(new_rows)
    )
    output, _ = _emit_attention(emit, op, (queries, keys, values), past_length, mask, bias)
    if not any(op.requested_outputs[1:]):
        return [output]
    return [output, concat_values(emit, [unsqueeze_axes(emit, x, [0]) for x in (keys, values)], 0)]


def _unpack_operands(emit: Emitter, packed: Value, omitted: list[Value | None]) -> list[Value]:
    """Split [batch, sequence, head, operand, head_size], which replaces itself and the `omitted` inputs after it."""
    batch_size, length, head_count, operand_count, head_size = packed.shape
    if any(omitted) or operand_count != len(omitted) + 1:
        raise ModelError(
            f"its packed input {packed.type} must hold the {len(omitted) + 1} last of query, key and value"
        )
    shape = batch_size, length, head_count * head_size
    return [emit.reshape(slice_axis(emit, packed, 3, index, 1), shape) for index in range(len(omitted) + 1)]


@register_converter(
    *qualify_microsoft_names("MultiHeadAttention"), category="matrix", note="without `cache_indirection`"
)
def _convert_multi_head_attention(emit: Emitter, op: OnnxOp, *inputs: Value) -> list[Value | None]:
    *operands, bias, mask, attention_bias, past_key, past_value, used_length, cache_indirection = pad_inputs(inputs, 10)
    if (packed_index := next((index for index, x in enumerate(operands) if x and x.rank == 5), None)) is not None:
        operands[packed_index:] = _unpack_operands(emit, operands[packed_index], operands[packed_index + 1 :])
    if not all(operands) or operands[0].rank != 3:
        raise ModelError("it needs a query of rank 3 with a key and a value, or a packed query or key of rank 5")
    if cache_indirection:
        raise ModelError("its input cache_indirection is not supported")
    validate_pair("past_key and past_value", past_key, past_value)
    if bias:
        sizes = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in operands]
        biases = split_axis(emit, bias, 0, sizes, True)
        operands = [x + operand_bias if x.rank == 3 else x for x, operand_bias in zip(operands, biases, strict=True)]
    queries, *new_rows = (split_heads(emit, x, op["num_heads"]) for x in operands)
    buffers, past_length = (past_key, past_value), past_key.shape[2] if past_key else 0
    if past_key and used_length:
        capacity, [past_length] = past_length, used_length.read_dims("past_sequence_length")
        end = past_length + new_rows[0].shape[2]
        fits = dims.all_of([dims.less(-1, past_length), dims.less(end, capacity + 1)])
        require(fits, "past_sequence_length={} and the new keys do not fit cache length {}", past_length, capacity)
        pasts = [slice_axis(emit, buffer, 2, 0, past_length) for buffer in buffers]
        keys, values = map(append_to_cache, [emit] * 2, pasts, new_rows)
        presents = [
            concat_values(emit, [rows, slice_axis(emit, buffer, 2, end, capacity - end)], 2)
            for rows, buffer in zip((keys, values), buffers, strict=True)
        ]
    else:
        op.ignore_inputs(used_length, reason="there is no cache buffer")
        keys, values = presents = list(map(append_to_cache, [emit] * 2, buffers, new_rows))
    output, scores = _emit_attention(emit, op, (queries, keys, values), past_length, mask, attention_bias)
    return [output, *presents, scores]
