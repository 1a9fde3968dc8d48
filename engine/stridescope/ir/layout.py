"""The address of every element of a tensor in its buffer, and how views change it.

Strides and offset are authoritative. Padding is derived from them, so the two cannot disagree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import final

import numpy as np

from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.formats import Format
from stridescope.ir.hashing import cache_hash
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array, expand_rank, follows_index

PadAmounts = tuple[int, ...]


@final
@cache_hash
@dataclass(frozen=True)
class Layout:
    shape: Shape
    format: Format
    strides: Shape
    """On a blocked axis, the step from one block to the next."""
    offset: Dim
    buffer_size: Dim
    """The element count of the entire buffer."""
    phase: Shape
    """On a blocked axis, the position of index 0 within its block."""
    unused_lanes: Shape
    """On a blocked axis, the number of unused lanes in the buffer's last block."""
    halo_lower: PadAmounts
    """Zeros that a consumer may rely on. The rest of the padding may hold another tensor's data."""
    halo_upper: PadAmounts
    dynamic_padding_axes: frozenset[int] = frozenset()
    """The axes whose padding the OpenVINO policies treat as known only at run time."""
    halo_value: int = 0
    """What the halo of an 8-bit tensor holds instead of zeros: its zero point."""

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def create_dense(
        shape: Shape, format: Format | None = None, lower: PadAmounts = (), upper: PadAmounts = ()
    ) -> Layout:
        """Return a layout that owns its buffer, with a halo of `lower` and `upper` zeros."""
        zeros = (0,) * len(shape)
        format, lower, upper = format or Format.create_planar(len(shape)), lower or zeros, upper or zeros
        strides: list[Dim] = list(zeros)
        unused_lanes: list[Dim] = list(zeros)
        step: Dim = format.block_element_count
        for axis in reversed(format.order):
            padded, block = lower[axis] + shape[axis] + upper[axis], format.get_block_size(axis)
            count = dims.ceil_divide(padded, block)
            strides[axis], unused_lanes[axis], step = step, count * block - padded, step * count
        offset = dims.sum_dims(lower[a] // format.get_block_size(a) * strides[a] for a in format.order)
        phase = tuple(amount % format.get_block_size(axis) for axis, amount in enumerate(lower))
        return Layout(shape, format, tuple(strides), offset, step, phase, tuple(unused_lanes), lower, upper)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def has_halo(self) -> bool:
        return any(self.halo_lower) or any(self.halo_upper)

    @cached_property
    def padding(self) -> tuple[Shape, Shape] | None:
        """The lower and upper padding that gives these addresses, or None if no padding does."""
        lower: list[Dim] = [0] * self.rank
        upper = lower.copy()
        if 0 in self.shape:
            return tuple(lower), tuple(upper)
        span, remaining_offset = self.buffer_size, self.offset
        for axis in self.format.order:
            stride, block = self.strides[axis], self.format.get_block_size(axis)
            count, remainder = dims.divide_with_remainder(span, stride)
            lower_count, remaining_offset = dims.divide_with_remainder(remaining_offset, stride)
            lower[axis] = lower_count * block + self.phase[axis]
            upper[axis] = count * block - self.unused_lanes[axis] - lower[axis] - self.shape[axis]
            if (
                remainder != 0
                or dims.get_bounds(stride)[1] <= 0
                or min(map(dims.estimate_size, (lower[axis], upper[axis]))) < 0
            ):
                return None
            span = stride
        return (
            (tuple(lower), tuple(upper)) if remaining_offset == 0 and span == self.format.block_element_count else None
        )

    @cached_property
    def padded_axes(self) -> frozenset[int]:
        """The axes with nonzero padding, or all axes if padding cannot describe the view."""
        if self.padding is None:
            return frozenset(range(max(self.rank, 1)))
        return frozenset(a for a, amounts in enumerate(zip(*self.padding, strict=True)) if amounts != (0, 0))

    @cached_property
    def dynamic_axes(self) -> frozenset[int]:
        amounts = zip(*self.padding or (), strict=True)
        return self.dynamic_padding_axes | {axis for axis, pair in enumerate(amounts) if not dims.is_static(pair)}

    @property
    def inner_axis(self) -> int | None:
        """The axis along which consecutive elements are nearest in memory."""
        nesting = (*self.format.order, *(axis for axis, _ in self.format.blocks))
        return next((a for a in reversed(nesting) if self.shape[a] != 1 and self.strides[a] != 0), None)

    def has_same_addresses(self, other: Layout) -> Dim:
        """Return the condition under which both layouts give each element the same offset from the first."""
        if self.format.blocks != other.format.blocks or self.phase != other.phase:
            return int(0 in self.shape)
        return dims.all_of(
            dims.any_of(
                [dims.equal(a, b), dims.less(self.phase[axis] + self.shape[axis], self.format.get_block_size(axis) + 1)]
            )
            for axis, (a, b) in enumerate(zip(self.strides, other.strides, strict=True))
        )

    @cached_property
    def is_row_major(self) -> Dim:
        return self.has_same_addresses(Layout.create_dense(self.shape))

    def has_halo_of(self, other: Layout) -> bool:
        pairs = zip(self.halo_lower + self.halo_upper, other.halo_lower + other.halo_upper, strict=True)
        return all(actual >= required for actual, required in pairs)

    def with_halo(self, lower: Sequence[int], upper: Sequence[int]) -> Layout:
        """Return a layout that owns its buffer, with a halo of at least `lower` and `upper`."""
        merged = tuple(map(max, self.halo_lower, lower)), tuple(map(max, self.halo_upper, upper))
        dense = Layout.create_dense(self.shape, self.format, *merged)
        return replace(dense, dynamic_padding_axes=self.dynamic_padding_axes, halo_value=self.halo_value)

    def crop_view(self, starts: Shape, sizes: Shape, steps: Shape) -> Layout | None:
        """Return the view, or None if a blocked axis has a step other than 1."""
        if any(steps[axis] != 1 for axis, _ in self.format.blocks):
            return None
        offset, phase = self.offset, []
        for axis, start in enumerate(starts):
            position, block = self.phase[axis] + start, self.format.get_block_size(axis)
            offset += position // block * self.strides[axis]
            phase.append(position % block)
        axes = range(self.rank)
        return replace(
            self,
            shape=sizes,
            strides=tuple(self.strides[a] * steps[a] for a in axes),
            offset=offset,
            phase=tuple(phase),
            halo_lower=tuple(self.halo_lower[a] * (starts[a] == 0 and steps[a] == 1) for a in axes),
            halo_upper=tuple(
                self.halo_upper[a] * (starts[a] + sizes[a] == self.shape[a] and steps[a] == 1) for a in axes
            ),
        )

    def slice_axis(self, axis: int, start: Dim, size: Dim) -> Layout:
        starts = tuple(start if a == axis else 0 for a in range(self.rank))
        view = self.crop_view(starts, (*self.shape[:axis], size, *self.shape[axis + 1 :]), (1,) * self.rank)
        assert view is not None
        return view

    def permute_view(self, axes: tuple[int, ...]) -> Layout:
        fields = ("shape", "strides", "phase", "unused_lanes", "halo_lower", "halo_upper")
        moved = {name: tuple(getattr(self, name)[axis] for axis in axes) for name in fields}
        masked = frozenset(map(axes.index, self.dynamic_padding_axes))
        return Layout(
            format=self.format.permute_axes(axes),
            offset=self.offset,
            buffer_size=self.buffer_size,
            dynamic_padding_axes=masked,
            halo_value=self.halo_value,
            **moved,
        )

    def broadcast_view(self, shape: Shape) -> Layout | None:
        """Return the view with stride 0 on the broadcast axes, or None for a blocked format, whose lanes have no
        stride.
        """
        if self.format.blocks:
            return self if shape == self.shape else None
        added_rank = len(shape) - self.rank
        aligned_axes = zip(
            expand_rank(self.shape, len(shape)), shape, (self.buffer_size,) * added_rank + self.strides, strict=True
        )
        strides = tuple(stride * follows_index(size, target) for size, target, stride in aligned_axes)
        return self._create_unblocked(
            shape, (*range(added_rank), *(axis + added_rank for axis in self.format.order)), strides
        )

    def reshape_view(self, shape: Shape) -> tuple[Layout, Dim] | None:
        """Return the view and the condition under which it is valid, or None for a blocked format."""
        if shape == self.shape:
            return self, 1
        if self.format.blocks:
            return None
        if 0 in shape:
            return replace(Layout.create_dense(shape), buffer_size=self.buffer_size), 1
        strides: dict[int, Dim] = {}
        depth: dict[int, int] = {}
        conditions = []
        for sources, targets in find_reshape_groups(self.shape, shape):
            stride, is_uniform = self._merge_axes(sources)
            conditions.append(is_uniform)
            for axis in reversed(targets):
                strides[axis], stride = stride, stride * shape[axis]
                depth[axis] = self.format.order.index(sources[-1]) if sources else self.rank
        for axis in range(len(shape)):
            depth.setdefault(axis, depth.get(axis - 1, -1))
        order = tuple(sorted(depth, key=lambda axis: (depth[axis], axis)))
        # The stride of a new axis of size 1 is arbitrary: choose the one that gives it no padding.
        outer = self.buffer_size
        for axis in order:
            outer = strides.setdefault(axis, 1 if axis == order[-1] else outer)
        return self._create_unblocked(shape, order, tuple(strides[a] for a in range(len(shape)))), dims.all_of(
            conditions
        )

    def _merge_axes(self, axes: Sequence[int]) -> tuple[Dim, Dim]:
        """Return the stride of `axes` merged into one, and the condition under which that stride is uniform."""
        if not axes:
            return 1, 1
        size, stride = self.shape[axes[-1]], self.strides[axes[-1]]
        conditions = []
        for axis in reversed(axes[:-1]):
            if self.strides[axis] != size * stride:
                is_unit = dims.less(size, 2)
                is_contiguous = dims.equal(self.strides[axis], size * stride)
                conditions.append(dims.any_of([is_contiguous, is_unit, dims.less(self.shape[axis], 2)]))
                stride = dims.select(is_unit, self.strides[axis], stride)
            size *= self.shape[axis]
        return stride, dims.all_of(conditions)

    def remove_blocks(self) -> Layout | None:
        """Return a planar view with the same addresses, if only the feature axis is blocked and its blocks are
        contiguous.
        """
        if [axis for axis, _ in self.format.blocks] != [1] or any(size != 1 for size in self.shape[2:]):
            return None
        if self.strides[1] != self.format.block_element_count:
            return None
        planar = self._create_unblocked(self.shape, tuple(range(self.rank)), (self.strides[0], *[1] * (self.rank - 1)))
        return replace(planar, offset=self.offset + self.phase[1])

    def _create_unblocked(self, shape: Shape, order: tuple[int, ...], strides: Shape) -> Layout:
        zeros = (0,) * len(shape)
        return Layout(shape, Format(order), strides, self.offset, self.buffer_size, zeros, zeros, zeros, zeros)

    def select_layout(self, condition: Dim, otherwise: Layout) -> Layout:
        """Return this layout where `condition` holds, and `otherwise` elsewhere. Both must have the same blocks."""
        if isinstance(condition, int):
            return self if condition else otherwise

        def select_values(name: str) -> Shape:
            pairs = zip(getattr(self, name), getattr(otherwise, name), strict=True)
            return tuple(dims.select(condition, a, b) for a, b in pairs)

        if self.halo_value != otherwise.halo_value:
            zeros = (0,) * self.rank
            return replace(self, halo_lower=zeros, halo_upper=zeros, halo_value=otherwise.halo_value).select_layout(
                condition, otherwise
            )
        return replace(
            otherwise,
            strides=select_values("strides"),
            offset=dims.select(condition, self.offset, otherwise.offset),
            buffer_size=dims.select(condition, self.buffer_size, otherwise.buffer_size),
            phase=select_values("phase"),
            unused_lanes=select_values("unused_lanes"),
            halo_lower=tuple(map(min, self.halo_lower, otherwise.halo_lower)),
            halo_upper=tuple(map(min, self.halo_upper, otherwise.halo_upper)),
            dynamic_padding_axes=self.dynamic_padding_axes | otherwise.dynamic_padding_axes,
        )

    def bind_symbols(self, sizes: SymbolBindings) -> Layout:
        """Return a static copy, with every expression evaluated at `sizes`."""
        shape, strides = sizes.evaluate_shape(self.shape), sizes.evaluate_shape(self.strides)
        order = self.format.order
        steps = [abs(strides[axis]) for axis in order if shape[axis] > 1 and strides[axis]]
        if steps != sorted(steps, reverse=True):
            # A run-time verdict selected the layout with the other axis order.
            order = tuple(sorted(order, key=lambda axis: -abs(strides[axis])))
        return replace(
            self,
            shape=shape,
            format=replace(self.format, order=order),
            strides=strides,
            offset=sizes(self.offset),
            buffer_size=sizes(self.buffer_size),
            phase=sizes.evaluate_shape(self.phase),
            unused_lanes=sizes.evaluate_shape(self.unused_lanes),
        )

    def compute_addresses(self) -> Array:
        """Return the address of each element of a static layout."""
        result = np.asarray(self.offset, np.int64)
        for axis, (size, phase, stride) in enumerate(np.array([self.shape, self.phase, self.strides], np.int64).T):
            index = np.arange(size) + phase
            step = index // self.format.get_block_size(axis) * stride
            for divisor, count, inner in self.format.get_block_digits(axis):
                step += index // divisor % count * inner
            result = np.add.outer(result, step)
        return result


@lru_cache(maxsize=1 << 12)
def find_reshape_groups(source: Shape, target: Shape) -> tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]:
    """Return the smallest ranges of `source` and `target` axes that hold the same elements.

    Axes of size 1 are omitted, unless both shapes have one at the same position.
    """

    def is_boundary(i: int, j: int) -> bool:
        before = dims.product(source[:i]) == dims.product(target[:j])
        return before or dims.product(source[i:]) == dims.product(target[j:])

    groups: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
    i = j = 0
    while i < len(source) or j < len(target):
        units = source[i : i + 1] == (1,), target[j : j + 1] == (1,)
        if any(units):
            if all(units):
                groups.append(((i,), (j,)))
            i, j = i + units[0], j + units[1]
            continue
        ends = ((m, n) for m in range(i + 1, len(source) + 1) for n in range(j + 1, len(target) + 1))
        m, n = next((end for end in ends if is_boundary(*end)), (len(source), len(target)))
        groups.append(
            (tuple(a for a in range(i, m) if source[a] != 1), tuple(a for a in range(j, n) if target[a] != 1))
        )
        i, j = m, n
    return tuple(groups)


def pack_array(array: Array, layout: Layout) -> Array:
    """Return the entire buffer of a static `layout` that owns it, with zeros in the halo and the unused lanes."""
    return np.ascontiguousarray(transpose_to_storage_order(array, layout)).reshape(-1)


def transpose_to_storage_order(array: Array, layout: Layout) -> Array:
    """Return an array whose elements in row-major order are those of `pack_array`. Without padding, it is a view."""
    format = layout.format
    if format == Format.create_planar(layout.rank) and not layout.has_halo:
        return array
    pads = [(layout.halo_lower[a], layout.halo_upper[a] + layout.unused_lanes[a]) for a in range(layout.rank)]
    if any(map(any, pads)):
        array = np.pad(array, np.array(pads))
    nesting = [(axis, array.shape[axis] // format.get_block_size(axis)) for axis in format.order] + list(format.blocks)
    logical = sorted(range(len(nesting)), key=lambda position: nesting[position][0])
    split = array.reshape([nesting[position][1] for position in logical])
    return split.transpose(np.argsort(logical))
