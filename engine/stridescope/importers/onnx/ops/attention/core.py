"""Scaled dot-product attention in primitives, shared by the converters of all attention ops."""

import math
from dataclasses import dataclass
from functools import reduce

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.arithmetic import cast_to_type
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import TensorType, require
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, concat_values, move_axis, reduce_axes, slice_axis
from stridescope.ops.products import MatMul
from stridescope.ops.rows import Softmax


@dataclass(frozen=True)
class AttentionOptions:
    scale: float | None = None
    """None means `1 / sqrt(head_size)`."""
    softcap: float = 0
    """If positive, the scores become `softcap * tanh(scores / softcap)` before the mask is added."""
    sinks: Value | None = None
    """One logit per head, which adds only to the softmax's denominator."""
    softmax_type: TensorType | None = None
    zeroes_masked_rows: bool = False
    """A row whose mask is -inf throughout gives zeros instead of NaN."""
    exposed_stage: str | None = None
    """The intermediate tensor to return: "scaled", "capped", "masked" or "probabilities"."""


def split_heads(emit: Emitter, x: Value, head_count: Dim) -> Value:
    """Convert [batch, sequence, hidden] to [batch, head, sequence, head_size]. A rank-4 `x` is returned as it is."""
    if x.rank == 4:
        return x
    if x.rank != 3 or dims.get_bounds(head_count)[1] < 1:
        raise ModelError(f"{x.type} cannot be split into num_heads={head_count}")
    is_divisible = dims.equal(x.shape[2] % head_count, 0)
    require(is_divisible, "hidden_size={} is not a multiple of num_heads={}", x.shape[2], head_count)
    return move_axis(emit, emit.reshape(x, (*x.shape[:2], head_count, x.shape[2] // head_count)), 1, 2)


def merge_heads(emit: Emitter, x: Value) -> Value:
    batch_size, head_count, row_count, head_size = x.shape
    return emit.reshape(move_axis(emit, x, 1, 2), (batch_size, row_count, head_count * head_size))


def append_to_cache(emit: Emitter, past: Value | None, new: Value) -> Value:
    return concat_values(emit, [past, new], 2) if past else new


def validate_pair(names: str, first: Value | None, second: Value | None) -> None:
    if bool(first) != bool(second):
        raise ModelError(f"its inputs {names} must be given together")


def build_mask(emit: Emitter, conditions: list[Value], bias: Value | None, dtype: str) -> Value | None:
    """Return an additive mask: `bias` or 0 where all `conditions` hold, and -inf elsewhere."""
    if not conditions:
        return bias
    is_visible = reduce(lambda first, second: emit.apply("and", first, second), conditions)
    return emit.apply("where", is_visible, bias or 0, emit.constant(-math.inf, dtype))


def compute_attention(
    emit: Emitter, queries: Value, keys: Value, values: Value, mask: Value | None, options: AttentionOptions
) -> tuple[Value, Value | None]:
    """Compute attention over [batch, head, sequence, head_size] operands. Query heads may share key heads.

    Returns:
        The output in the layout of `queries`, and `options.exposed_stage` as [batch, head, query, key].
    """
    (batch_size, head_count, row_count, head_size), kv_head_count = queries.shape, keys.shape[1]
    is_grouped = dims.equal(head_count % kv_head_count, 0)
    require(is_grouped, "num_heads={} is not a multiple of kv_num_heads={}", head_count, kv_head_count)
    dtype = queries.dtype
    # These forms do not fuse, so their scores are stored, and unscaled scores overflow f16.
    compute_dtype = "f32" if dtype == "f16" and (options.softcap > 0 or options.sinks) else dtype

    def group_heads(x: Value, is_shared: bool = False) -> Value:
        """Split the head axis into [kv_head, query head of the group]. `is_shared` means one per key head."""
        x = emit.cast(x, compute_dtype)
        x = unsqueeze_axes(emit, x, [0]) if x.rank == 3 else x
        if head_count == kv_head_count or x.rank < 4:
            return x
        if is_shared or x.shape[1] == 1:
            return unsqueeze_axes(emit, x, [2])
        is_broadcast = 0 if x.shape[1] == head_count else dims.equal(x.shape[1], 1)
        groups = (dims.select(is_broadcast, 1, size) for size in (kv_head_count, head_count // kv_head_count))
        return emit.reshape(x, (x.shape[0], *groups, *x.shape[2:]))

    def ungroup_heads(x: Value) -> Value:
        return emit.cast(emit.reshape(x, (batch_size, head_count, row_count, x.shape[-1])), dtype)

    queries, keys, values = group_heads(queries), group_heads(keys, True), group_heads(values, True)
    mask = mask and group_heads(mask)
    scaled = _scale_scores(emit, emit(MatMul(), queries, move_axis(emit, keys, -1, -2)), options.scale, head_size)
    capped = emit.apply("tanh", scaled / options.softcap) * options.softcap if options.softcap > 0 else scaled
    masked = capped + mask if mask else capped
    sinks = options.sinks and group_heads(emit.reshape(options.sinks, (1, head_count, 1, 1)))
    probabilities = _compute_softmax(emit, masked, sinks, options.softmax_type)
    if mask and options.zeroes_masked_rows:
        is_masked_row = emit.apply("equal", reduce_axes(emit, mask, "max", -1), -math.inf)
        probabilities = emit.apply("where", is_masked_row, 0, probabilities)
    stages = {"scaled": scaled, "capped": capped, "masked": masked, "probabilities": probabilities}
    exposed = ungroup_heads(stages[options.exposed_stage]) if options.exposed_stage else None
    return ungroup_heads(emit(MatMul(), probabilities, values)), exposed


def _scale_scores(emit: Emitter, scores: Value, scale: float | None, head_size: Dim) -> Value:
    if scale is not None:
        return scores if scale == 1 else scores * scale
    if isinstance(head_size, int):
        return scores * head_size**-0.5
    return scores / emit.apply("sqrt", emit.scalar(head_size, scores.dtype))


def _compute_softmax(emit: Emitter, scores: Value, sinks: Value | None, softmax_type: TensorType | None) -> Value:
    softmax = Softmax((scores.rank - 1,))
    if sinks:
        logits = concat_values(emit, [scores, broadcast_to(emit, sinks, (*scores.shape[:-1], 1))], -1)
        return slice_axis(emit, emit(softmax, logits), -1, 0, scores.shape[-1])
    if softmax_type:
        probabilities = cast_to_type(emit, emit(softmax, cast_to_type(emit, scores, softmax_type)), softmax_type)
        return emit.cast(probabilities, scores.dtype)
    return emit(softmax, scores)
