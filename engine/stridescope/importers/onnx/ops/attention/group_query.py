"""GroupQueryAttention of ONNX Runtime's domain, whose cache holds a different length for each batch entry."""

from collections.abc import Sequence
from dataclasses import dataclass

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.attention.cache_format import CacheFormat, read_cache_format
from stridescope.importers.onnx.ops.attention.core import (
    AttentionOptions,
    build_mask,
    compute_attention,
    merge_heads,
    split_heads,
    validate_pair,
)
from stridescope.importers.onnx.ops.attention.rotary import rotate_pairs
from stridescope.importers.onnx.ops.registry import (
    OnnxOp,
    emit_onnx_op,
    qualify_microsoft_names,
    register_converter,
)
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import require
from stridescope.lowering.composite import split_axis
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import align_to_axis, broadcast_to, make_iota, pad_axes, slice_axis
from stridescope.ops.lines import Scatter
from stridescope.ops.lookup import Gather, GatherElements, Range

_STAGE_BY_QK_OUTPUT = {0: None, 1: "masked", 2: "probabilities"}


@dataclass(frozen=True)
class _TokenPositions:
    """The absolute token positions of one call. Tensors are i32, and broadcast against [batch, head, row, column]."""

    past_lengths: Value
    total_lengths: Value
    query_positions: Value
    max_total_length: Dim
    is_first_prompt: Dim
    has_padded_chunks: bool


@register_converter(*qualify_microsoft_names("GroupQueryAttention"), category="matrix", note="without a float8 cache")
def _convert_group_query_attention(emit: Emitter, op: OnnxOp, *inputs: Value) -> list[Value]:
    query, key, value, past_key, past_value, seqlens_k, total_length, *rest = pad_inputs(inputs, 17)
    cos_cache, sin_cache, position_ids, bias, head_sink, k_scale, v_scale, *norm_weights, query_lengths = rest
    _validate_attributes(op, past_key)
    validate_pair("key and value", key, value)
    validate_pair("past_key and past_value", past_key, past_value)
    validate_pair("q_norm_weight and k_norm_weight", *norm_weights)
    head_counts = op["num_heads"], op["kv_num_heads"], op["kv_num_heads"]
    if not key:
        head_size = query.shape[2] // sum(head_counts)
        query, key, value = split_axis(emit, query, 2, [head_size * count for count in head_counts], True)
    queries, keys, values = (split_heads(emit, *pair) for pair in zip((query, key, value), head_counts, strict=True))
    row_count, new_key_count = queries.shape[2], keys.shape[2]
    is_valid_count = dims.any_of([dims.equal(new_key_count, row_count), dims.equal(new_key_count, 0)])
    require(is_valid_count, "kv_sequence_length={} must be 0 or sequence_length={}", new_key_count, row_count)
    step = _compute_token_positions(emit, op, seqlens_k, total_length, query_lengths, row_count)
    queries, keys = _normalize_heads(emit, op, queries, keys, norm_weights)
    queries, keys = _rotate_heads(emit, op, step, (queries, keys), cos_cache, sin_cache, position_ids)
    key_format = read_cache_format(emit, op, "k", k_scale, past_key, keys)
    value_format = read_cache_format(emit, op, "v", v_scale, past_value, values)
    keys, present_key, key_positions = _update_cache(emit, op, step, key_format, past_key, keys)
    values, present_value, _ = _update_cache(emit, op, step, value_format, past_value, values)
    bias = bias and _align_bias(emit, op, bias, key_positions)
    conditions = _build_visibility_conditions(emit, op, step, key_positions)
    if op.get("smooth_softmax") == 1 and not head_sink:
        head_sink = emit.constant([0] * head_counts[0], query.dtype)
    stage = _STAGE_BY_QK_OUTPUT[op.get("qk_output", 0)]
    options = AttentionOptions(op.get("scale") or None, op.get("softcap", 0), head_sink, exposed_stage=stage)
    mask = build_mask(emit, conditions, bias, query.dtype)
    output, scores = compute_attention(emit, queries, keys, values, mask, options)
    results = [merge_heads(emit, output), present_key, present_value]
    if scores:
        # ONNX Runtime writes 0 for hidden keys, also before the softmax.
        for is_visible in conditions:
            scores = emit.apply("where", is_visible, scores, 0)
        results.append(slice_axis(emit, scores, 3, 0, step.max_total_length))
    return results


def _validate_attributes(op: OnnxOp, past_key: Value | None) -> None:
    window_size, causal = op.get("local_window_size", -1), op.get_choice("causal", (1, 0))
    qk_output = op.get_choice("qk_output", tuple(_STAGE_BY_QK_OUTPUT))
    if window_size == 0 or (window_size > 0 and not causal):
        raise ModelError(f"causal={causal} with local_window_size={window_size} is not supported")
    if bool(qk_output) != any(op.requested_outputs[3:]):
        raise ModelError(f"qk_output={qk_output} must be 1 or 2 with the output output_qk, and 0 without it")
    if op.get("sliding_window_cache") == 1 and (window_size < 0 or qk_output or not past_key):
        raise ModelError("sliding_window_cache=1 needs local_window_size > 0, past_key and qk_output=0")


def _compute_token_positions(
    emit: Emitter, op: OnnxOp, seqlens_k: Value, total_length: Value, query_lengths: Value | None, row_count: Dim
) -> _TokenPositions:
    [max_total_length] = total_length.read_dims("total_sequence_length")
    total_lengths = align_to_axis(emit, seqlens_k + 1, 0, 4)
    is_first_prompt = 0 if query_lengths else dims.equal(max_total_length, row_count)
    # New tokens end at each entry's total length, except in a first prompt, which is padded on the right.
    new_lengths = align_to_axis(emit, query_lengths, 0, 4) if query_lengths else emit.scalar(row_count, "i32")
    past_lengths = emit.apply("max", total_lengths - new_lengths, 0) * emit.scalar(1 - is_first_prompt, "i32")
    query_positions = past_lengths + align_to_axis(emit, emit(Range(0, row_count, 1, "i32")), 2, 4)
    return _TokenPositions(
        past_lengths, total_lengths, query_positions, max_total_length, is_first_prompt, bool(query_lengths)
    )


def _normalize_heads(
    emit: Emitter, op: OnnxOp, queries: Value, keys: Value, weights: list[Value | None]
) -> list[Value]:
    default_epsilon = op.get("qk_norm_epsilon", 1e-6)
    epsilons = op.get("q_norm_epsilon", default_epsilon), op.get("k_norm_epsilon", default_epsilon)
    return [
        emit_onnx_op(emit, "SimplifiedLayerNormalization", x, weight, epsilon=epsilon) if weight else x
        for x, weight, epsilon in zip((queries, keys), weights, epsilons, strict=True)
    ]


def _rotate_heads(
    emit: Emitter,
    op: OnnxOp,
    step: _TokenPositions,
    operands: Sequence[Value],
    cos_cache: Value | None,
    sin_cache: Value | None,
    position_ids: Value | None,
) -> Sequence[Value]:
    is_interleaved = op.get("rotary_interleaved") == 1
    if op.get("do_rotary") != 1:
        op.ignore_inputs(cos_cache, sin_cache, position_ids, reason="they apply only with do_rotary")
        return operands
    if not (cos_cache and sin_cache):
        raise ModelError("do_rotary=1 needs the inputs cos_cache and sin_cache")
    positions = _compute_rotary_positions(emit, step, position_ids)
    cos, sin = emit(Gather(0), cos_cache, positions), emit(Gather(0), sin_cache, positions)
    # With a shared cache, the keys have no rows.
    return [
        rotate_pairs(
            emit, x, slice_axis(emit, cos, 1, 0, x.shape[2]), slice_axis(emit, sin, 1, 0, x.shape[2]), is_interleaved
        )
        for x in operands
    ]


def _compute_rotary_positions(emit: Emitter, step: _TokenPositions, position_ids: Value | None) -> Value:
    """Return [batch, sequence] indices into the rotary caches."""
    batch_size, _, row_count, _ = step.query_positions.shape
    if not position_ids:
        positions = step.query_positions
        if step.has_padded_chunks:
            # Padding rows may lie beyond the rotary caches. Their results are unspecified.
            positions = emit.apply("min", positions, step.total_lengths - 1)
        return emit.reshape(positions, (batch_size, row_count))
    # ONNX Runtime reads `position_ids` as a flat array, and in a first prompt reads only its first element.
    flat_ids = emit.reshape(position_ids, (position_ids.type.element_count,))
    explicit = emit.reshape(slice_axis(emit, flat_ids, 0, 0, batch_size * row_count), (batch_size, row_count))
    consecutive = slice_axis(emit, flat_ids, 0, 0, 1) + emit(Range(0, row_count, 1, flat_ids.dtype))
    return emit.apply("where", emit.scalar(step.is_first_prompt, "bool"), consecutive, explicit)


def _append_rows(emit: Emitter, past: Value, past_lengths: Value, new: Value, capacity: Dim) -> Value:
    """Return `capacity` rows: `past_lengths` rows of `past`, then `new`, then zeros.

    Unused rows of `past` may hold NaN, which a zero probability would not cancel.
    """
    cache = pad_axes(emit, past, {2: (0, capacity - past.shape[2])})
    cache = emit.apply("where", emit.apply("less", make_iota(emit, cache.shape, 2, "i32"), past_lengths), cache, 0)
    if new.shape[2] == 0:
        return cache
    indices = broadcast_to(emit, past_lengths + make_iota(emit, new.shape, 2, "i32"), new.shape)
    return emit(Scatter(2), cache, indices, new)


def _update_cache(
    emit: Emitter, op: OnnxOp, step: _TokenPositions, cache_format: CacheFormat, past: Value | None, new: Value
) -> tuple[Value, Value, Value]:
    """Return the rows to attend to, the present cache, and the absolute position of each row to attend to."""
    new = cache_format.encode_rows(emit, new)
    past = past or slice_axis(emit, new, 2, 0, 0)
    if op.get("sliding_window_cache") == 1:
        rows, present, positions = _update_windowed_cache(emit, step, op["local_window_size"], past, new)
    else:
        rows = present = _update_full_cache(emit, step, past, new)
        positions = emit(Range(0, present.shape[2], 1, "i32"))
    return cache_format.decode_rows(emit, rows), present, positions


def _update_full_cache(emit: Emitter, step: _TokenPositions, past: Value, new: Value) -> Value:
    capacity = past.shape[2] + dims.maximum(step.max_total_length - past.shape[2], 0)
    # Without new rows, the cache is another layer's, and already holds this step's tokens.
    is_shared = 0 if new.shape[2] == step.query_positions.shape[2] else dims.equal(new.shape[2], 0)
    valid_lengths = step.past_lengths
    if is_shared != 0:
        valid_lengths = emit.apply("where", emit.scalar(is_shared, "bool"), step.total_lengths, valid_lengths)
    return _append_rows(emit, past, valid_lengths, new, capacity)


def _update_windowed_cache(
    emit: Emitter, step: _TokenPositions, window_size: int, past: Value, new: Value
) -> tuple[Value, Value, Value]:
    """Like `_update_cache`, for a cache that evicts its oldest `capacity - window_size + 1` rows at once."""
    capacity = past.shape[2]
    require(dims.less(window_size, capacity + 1), "local_window_size={} exceeds cache length {}", window_size, capacity)
    block_size = emit.scalar(capacity - window_size + 1, "i32")

    def count_evicted(lengths: Value) -> Value:
        overflow = emit.apply("max", lengths - emit.scalar(capacity, "i32"), 0)
        return emit.apply("floor_div", overflow + block_size - 1, block_size) * block_size

    evicted_before, evicted_after = count_evicted(step.past_lengths), count_evicted(step.total_lengths)
    # A step may read rows that it evicts, so attention reads a longer copy.
    staged = _append_rows(emit, past, step.past_lengths - evicted_before, new, capacity + new.shape[2])
    positions = evicted_after + make_iota(emit, past.shape, 2, "i32")
    is_resident = emit.apply("less", positions, step.total_lengths)
    indices = broadcast_to(emit, emit.apply("where", is_resident, positions - evicted_before, 0), past.shape)
    present = emit.apply("where", is_resident, emit(GatherElements(2), staged, indices), 0)
    return staged, present, evicted_before + emit(Range(0, staged.shape[2], 1, "i32"))


def _align_bias(emit: Emitter, op: OnnxOp, bias: Value, key_positions: Value) -> Value:
    """Return the column of `bias` for each cache row. `bias` is indexed by absolute position."""
    key_count = key_positions.shape[-1]
    if op.get("sliding_window_cache") != 1:
        return pad_axes(emit, bias, {3: (0, key_count - bias.shape[3])})
    batch_size = key_positions.shape[0]
    indices = emit.apply("min", key_positions, emit.scalar(bias.shape[3] - 1, "i32"))
    indices = broadcast_to(emit, indices, (batch_size, *bias.shape[1:3], key_count))
    return emit(GatherElements(3), broadcast_to(emit, bias, (batch_size, *bias.shape[1:])), indices)


def _build_visibility_conditions(emit: Emitter, op: OnnxOp, step: _TokenPositions, key_positions: Value) -> list[Value]:
    ends = step.total_lengths
    if op.get("causal", 1):
        ends = emit.apply("min", step.query_positions + 1, ends)
    conditions = [emit.apply("less", key_positions, ends)]
    if (window_size := op.get("local_window_size", -1)) > 0:
        conditions.append(emit.apply("greater_equal", key_positions, ends - min(window_size, 2**31 - 1)))
    return conditions
