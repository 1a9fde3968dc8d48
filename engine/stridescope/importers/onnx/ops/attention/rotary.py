"""Rotary position embedding, as ONNX and ONNX Runtime's domain define it."""

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.attention.core import merge_heads, split_heads
from stridescope.importers.onnx.ops.registry import OnnxOp, qualify_microsoft_names, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import require
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import concat_values, slice_axis
from stridescope.ops.lookup import Gather, Range

_FREQUENCY_BASE = 10_000


def rotate_pairs(emit: Emitter, x: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    """Rotate the first `2 * pair_count` features of each head.

    `x` is [batch, head, sequence, head_size]; `cos` and `sin` are [batch, sequence, pair_count].
    """
    pair_count, head_size = cos.shape[2], x.shape[3]
    is_inside_head = dims.less(2 * pair_count, head_size + 1)
    require(is_inside_head, "rotary_embedding_dim={} exceeds head_size={}", 2 * pair_count, head_size)
    cos, sin = unsqueeze_axes(emit, cos, [1]), unsqueeze_axes(emit, sin, [1])
    real, imaginary = (
        slice_axis(emit, x, 3, index, pair_count, 2)
        if is_interleaved
        else slice_axis(emit, x, 3, index * pair_count, pair_count)
        for index in (0, 1)
    )
    slices = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if is_interleaved:
        pairs = concat_values(emit, [unsqueeze_axes(emit, half, [4]) for half in slices], 4)
        slices = [emit.reshape(pairs, (*x.shape[:3], 2 * pair_count))]
    if head_size != 2 * pair_count:
        slices.append(slice_axis(emit, x, 3, 2 * pair_count, head_size - 2 * pair_count))
    return concat_values(emit, slices, 3)


def rotate_by_position(emit: Emitter, x: Value, first_position: Dim, rotary_size: Dim) -> Value:
    """Rotate the first `rotary_size` features of each head as GPT-NeoX does, for an op that takes no angles."""
    if not isinstance(rotary_size, int) or rotary_size % 2 or not 0 < rotary_size <= dims.get_bounds(x.shape[3])[1]:
        raise ModelError(f"rotary_embedding_dim={rotary_size} must be static, even, and at most head_size={x.shape[3]}")
    exponents = emit.cast(emit(Range(0, rotary_size // 2, 2, "i32")), "f32") / rotary_size
    positions = emit.cast(emit(Range(first_position, x.shape[2], 1, "i32")), "f32")
    angles = unsqueeze_axes(emit, positions, [0, 2]) / emit.apply("pow", _FREQUENCY_BASE, exponents)
    cos, sin = (emit.cast(emit.apply(function, angles), x.dtype) for function in ("cos", "sin"))
    return rotate_pairs(emit, x, cos, sin, is_interleaved=False)


def _apply_embedding(emit: Emitter, x: Value, heads: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    if cos.rank != 3:
        raise ModelError(f"position_ids and cos_cache must give rank-3 angles, not {cos.type}")
    is_per_token = dims.equal(cos.shape[1], heads.shape[2])
    require(is_per_token, "it has angles for {} positions, but sequence_length={}", cos.shape[1], heads.shape[2])
    result = rotate_pairs(emit, heads, cos, sin, is_interleaved)
    return result if x.rank == 4 else merge_heads(emit, result)


@register_converter("RotaryEmbedding", category="elementwise")
def _convert_rotary_embedding(
    emit: Emitter, op: OnnxOp, x: Value, cos: Value, sin: Value, position_ids: Value | None = None
) -> Value:
    heads = split_heads(emit, x, op.get("num_heads", 0))
    pair_count = (op.get("rotary_embedding_dim") or heads.shape[3]) // 2
    if position_ids:
        cos, sin = emit(Gather(0), cos, position_ids), emit(Gather(0), sin, position_ids)
    is_wide_enough = dims.less(pair_count, cos.shape[-1] + 1)
    require(is_wide_enough, "cos_cache has {} columns, but {} are needed", cos.shape[-1], pair_count)
    cos, sin = slice_axis(emit, cos, -1, 0, pair_count), slice_axis(emit, sin, -1, 0, pair_count)
    return _apply_embedding(emit, x, heads, cos, sin, bool(op.get("interleaved")))


@register_converter(*qualify_microsoft_names("RotaryEmbedding"), category="elementwise")
def _convert_contrib_rotary_embedding(
    emit: Emitter, op: OnnxOp, x: Value, position_ids: Value, cos_cache: Value, sin_cache: Value
) -> Value:
    op.ignore_attributes("scale", reason="no kernel of ONNX Runtime applies it")
    op.ignore_attributes("is_packed_batching", reason="it only allows sequence_length to exceed the caches' length")
    cache_length, cache_width = cos_cache.shape
    heads = split_heads(emit, x, op.get("num_heads") or x.shape[-1] // (2 * cache_width))
    pair_count = op.get("rotary_embedding_dim", 0) // 2 or cache_width
    require(
        dims.less(pair_count, cache_width + 1), "cos_cache has {} columns, but {} are needed", cache_width, pair_count
    )
    if position_ids.rank < 2:
        position_ids = emit.reshape(position_ids, (1, 1)) + emit(Range(0, heads.shape[2], 1, position_ids.dtype))

    def gather_angles(cache: Value) -> Value:
        if pair_count != cache_width:
            # ONNX Runtime reads a wider cache with a row stride of `pair_count`.
            elements = slice_axis(
                emit, emit.reshape(cache, (cache.type.element_count,)), 0, 0, cache_length * pair_count
            )
            cache = emit.reshape(elements, (cache_length, pair_count))
        return emit(Gather(0), cache, position_ids)

    return _apply_embedding(
        emit, x, heads, gather_angles(cos_cache), gather_angles(sin_cache), op.get("interleaved") == 1
    )
