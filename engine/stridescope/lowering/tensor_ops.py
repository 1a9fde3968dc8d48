"""Tensor operations for converters. Each emits a few primitives, and most emit none if they would be an identity."""

from collections.abc import Mapping, Sequence
from typing import Any

from stridescope.ir.dims import Dim, Shape
from stridescope.lowering.composite import squeeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.lookup import Range
from stridescope.ops.movement import Broadcast, Concat, Crop, Permute
from stridescope.ops.rows import Reduce
from stridescope.ops.windows import Pad


def slice_axis(emit: Emitter, x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """Return `size` elements of `axis`, from `start` and `step` apart."""
    axis = x.type.normalize_axis(axis)
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    starts = tuple(start if index == axis else 0 for index in range(x.rank))
    steps = tuple(step if index == axis else 1 for index in range(x.rank))
    return emit(Crop(starts, (*x.shape[:axis], size, *x.shape[axis + 1 :]), steps, axis), x)


def index_axis(emit: Emitter, x: Value, axis: int, index: Dim) -> Value:
    """Return the slice at `index` of `axis`, with that axis removed."""
    axis = x.type.normalize_axis(axis)
    return emit.reshape(slice_axis(emit, x, axis, index, 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


def flip_axes(emit: Emitter, x: Value, *axes: int) -> Value:
    """Reverse `x` along the non-negative `axes`."""
    starts = tuple(size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape))
    return emit(Crop(starts, x.shape, tuple(-1 if axis in axes else 1 for axis in range(x.rank))), x)


def permute_axes(emit: Emitter, x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.rank)) else emit(Permute(tuple(order)), x)


def move_axis(emit: Emitter, x: Value, source: int, destination: int) -> Value:
    """Move the axis `source` to the position `destination`, as `numpy.moveaxis` does."""
    order = list(range(x.rank))
    order.insert(x.type.normalize_axis(destination), order.pop(x.type.normalize_axis(source)))
    return permute_axes(emit, x, order)


def pad_axes(emit: Emitter, x: Value, pads: Mapping[int, tuple[Dim, Dim]], fill: float = 0) -> Value:
    """Pad `x` with `fill`. `pads` maps a non-negative axis to its lower and upper pad."""
    lower, upper = zip(*(pads.get(axis, (0, 0)) for axis in range(x.rank)), strict=True)
    return emit(Pad(lower, upper), x, emit.constant(fill, x.dtype)) if any(pad != 0 for pad in lower + upper) else x


def broadcast_to(emit: Emitter, x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else emit(Broadcast(tuple(shape)), x)


def concat_values(emit: Emitter, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else emit(Concat(parts[0].type.normalize_axis(axis)), *parts)


def align_to_axis(emit: Emitter, x: Value, axis: int, rank: int) -> Value:
    """Reshape the elements of `x` so that they broadcast along `axis` of a tensor of `rank`."""
    return emit.reshape(x, (x.type.element_count, *[1] * (rank - 1 - axis % rank)))


def make_iota(emit: Emitter, shape: Shape, axis: int, dtype: str = "i64") -> Value:
    """Return each element's index on `axis`, as a tensor that broadcasts to `shape`."""
    return align_to_axis(emit, emit(Range(0, shape[axis], 1, dtype)), axis, len(shape))


def make_diagonal_offsets(emit: Emitter, shape: Shape) -> Value:
    """Return column index minus row index, for the last two axes of `shape`."""
    return make_iota(emit, shape[-2:], 1) - make_iota(emit, shape[-2:], 0)


def reduce_axes(emit: Emitter, x: Value, kind: Any, *axes: int, keep_dims: bool = True) -> Value:
    """Reduce `axes` with a `Reduce.kind`. With no axes, return `x`."""
    sorted_axes = x.type.normalize_axes(axes)
    if not sorted_axes:
        return x
    result = emit(Reduce(sorted_axes, kind), x)
    return result if keep_dims else squeeze_axes(emit, result, sorted_axes)
