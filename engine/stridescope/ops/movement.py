"""Ops that only rearrange data. Each can be a layout change instead of a copy."""

from dataclasses import dataclass, field
from typing import Any, Literal, override

import numpy as np

from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.layout import Layout
from stridescope.ir.op import Op
from stridescope.ir.types import DTYPES, Array, TensorType, expand_rank, is_broadcastable, require

View = tuple[Layout, Dim]
"""A layout on the input's buffer, and the condition under which it holds the op's result."""


@dataclass(frozen=True)
class Movement(Op):
    category = "movement"

    def compute_view(self, source: Layout) -> View | None:
        """Return the result as a view of `source`, or None if no strides describe it."""
        return None

    @override
    def compute_symbolic(self, *inputs: Any) -> Array | None:
        return self.compute_reference(*inputs)


def _create_unconditional_view(layout: Layout | None) -> View | None:
    return layout and (layout, 1)


@dataclass(frozen=True)
class Crop(Movement):
    starts: Shape
    sizes: Shape
    steps: Shape
    axis: int | None = None
    """The cropped axis, if there is exactly one and it is static."""
    source: Literal["crop", "split", "slice"] = "crop"
    constant: bool = True
    """Whether the file gave axis and lengths as constants."""
    is_variadic: bool = field(default=False, compare=False)
    """Whether it is part of a split by lengths rather than into equal parts. Only the OpenVINO policies read it."""

    @override
    def format_attributes(self) -> dict[str, str]:
        # Stored captures lack this field, and must compare equal to a new plan of the same model.
        return {name: value for name, value in super().format_attributes().items() if name != "is_variadic"}

    @staticmethod
    def from_axis(shape: Shape, axis: int, start: Dim, size: Dim, constant: bool = True) -> "Crop":
        starts = tuple(start if a == axis else 0 for a in range(len(shape)))
        return Crop(starts, (*shape[:axis], size, *shape[axis + 1 :]), (1,) * len(shape), axis, "split", constant)

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if not len(self.starts) == len(self.sizes) == len(self.steps) == x.rank:
            raise ShapeError(f"a crop of rank {len(self.sizes)} does not match input {x}")
        if self.source == "crop":
            for start, size, step, input_size in zip(self.starts, self.sizes, self.steps, x.shape, strict=True):
                ends = (start, start + (size - 1) * step)
                is_inside = dims.all_of(dims.less(-1, end) * dims.less(end, input_size) for end in ends)
                is_valid = dims.all_of([dims.less(-1, size), dims.any_of([is_inside, dims.equal(size, 0)])])
                require(
                    is_valid, "a crop of sizes {} at starts {} is outside shape {}", self.sizes, self.starts, x.shape
                )
        return x.with_shape(self.sizes)

    @override
    def compute_reference(self, x: Array) -> Array:
        open_slices = tuple(slice(start, None, step) for start, step in zip(self.starts, self.steps, strict=True))
        return np.asarray(x[open_slices][tuple(map(slice, self.sizes))], x.dtype) if x.ndim else x

    @override
    def compute_view(self, source: Layout) -> View | None:
        return _create_unconditional_view(source.crop_view(self.starts, self.sizes, self.steps))


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    @override
    def infer_type(self, *parts: TensorType) -> TensorType:
        shape = list(parts[0].shape)
        for part in parts[1:]:
            if part.rank != len(shape) or part.dtype != parts[0].dtype:
                raise ShapeError(f"{parts[0]} and {part} cannot be concatenated")
            other_axes = [axis for axis in range(part.rank) if axis != self.axis]
            is_compatible = dims.all_of(dims.equal(shape[axis], part.shape[axis]) for axis in other_axes)
            require(
                is_compatible,
                "shapes {} and {} cannot be concatenated on axis {}",
                parts[0].shape,
                part.shape,
                self.axis,
            )
            for axis in other_axes:
                shape[axis] = part.shape[axis] if isinstance(part.shape[axis], int) else shape[axis]
        shape[self.axis] = dims.sum_dims(part.shape[self.axis] for part in parts)
        return parts[0].with_shape(shape)

    @override
    def compute_reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def compute_input_windows(self, output_layout: Layout, *parts: TensorType) -> list[Layout]:
        """Return the layout of each input within the output buffer."""
        windows = []
        start: Dim = 0
        for part in parts:
            windows.append(output_layout.slice_axis(self.axis, start, part.shape[self.axis]))
            start += part.shape[self.axis]
        return windows


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape
    mode: Literal["base", "squeeze", "unsqueeze"] = "base"
    pattern: tuple[int, ...] = ()
    """The target shape or the axes, as the file gave them. Empty unless they were constant there."""

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        is_nonnegative = dims.all_of(dims.less(-1, size) for size in self.shape)
        is_valid = dims.all_of([is_nonnegative, dims.equal(x.element_count, dims.product(self.shape))])
        require(is_valid, "shape {} cannot be reshaped to {}", x.shape, self.shape)
        return x.with_shape(self.shape)

    @override
    def compute_reference(self, x: Array) -> Array:
        return x.reshape(self.shape)  # type: ignore[arg-type]

    @override
    def compute_view(self, source: Layout) -> View | None:
        return source.reshape_view(self.shape)


@dataclass(frozen=True)
class Permute(Movement):
    axes: tuple[int, ...]

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if sorted(self.axes) != list(range(x.rank)):
            raise ShapeError(f"{list(self.axes)} is not a permutation of the axes of {x}")
        return x.with_shape([x.shape[axis] for axis in self.axes])

    @override
    def compute_reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    @override
    def compute_view(self, source: Layout) -> View | None:
        return source.permute_view(self.axes), 1

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.axes.index, range(len(self.axes))))


@dataclass(frozen=True)
class Broadcast(Movement):
    """`out[i] = in[i % size]` on each axis, with shapes aligned at the right."""

    shape: Shape
    tiles: bool = False
    """Whether axes longer than 1 may repeat too."""

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if x.rank > len(self.shape):
            raise ShapeError(f"shape {dims.format_shape(x.shape)} has more axes than {dims.format_shape(self.shape)}")
        for size, target in zip(expand_rank(x.shape, len(self.shape)), self.shape, strict=True):
            require(dims.less(-1, target), "the target shape {} has a negative size", self.shape)
            if not self.tiles:
                require(is_broadcastable(size, target), "shape {} does not broadcast to {}", x.shape, self.shape)
            elif size != target:
                is_multiple = dims.equal(target % size if size != 0 else target, 0)
                require(is_multiple, "the output size {} is not a multiple of the input size {}", target, size)
        return x.with_shape(self.shape)

    @override
    def compute_reference(self, x: Array) -> Array:
        shape: Any = self.shape
        if not self.tiles:
            return np.broadcast_to(x, shape)
        input_shape: Any = expand_rank(x.shape, len(shape))
        return np.tile(x, [target // max(size, 1) for size, target in zip(input_shape, shape, strict=True)])

    def has_repeated_axis(self, source: Shape) -> bool:
        """Return whether an axis longer than 1 may be tiled, which no stride can express."""
        pairs = zip(expand_rank(source, len(self.shape)), self.shape, strict=True)
        return self.tiles and any(size not in (1, target) for size, target in pairs)

    @override
    def compute_view(self, source: Layout) -> View | None:
        return (
            None
            if self.has_repeated_axis(source.shape)
            else _create_unconditional_view(source.broadcast_view(self.shape))
        )


@dataclass(frozen=True)
class Reorder(Movement):
    """A copy into the node's format and padding, optionally with another dtype or rank."""

    dtype: str | None = None
    shape: Shape | None = None
    cause: str | None = field(default=None, compare=False)
    """Why a pass inserted it."""

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if self.dtype is not None and self.dtype not in DTYPES:
            raise ShapeError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        shape = x.shape if self.shape is None else Reshape(self.shape).infer_type(x).shape
        return TensorType(self.dtype or x.dtype, shape)

    @override
    def compute_reference(self, x: Array) -> Array:
        return x if self.shape is None else Reshape(self.shape).compute_reference(x)

    @override
    def compute_symbolic(self, *inputs: Any) -> Array | None:
        return None

    @override
    def compute_view(self, source: Layout) -> View | None:
        return source.reshape_view(source.shape if self.shape is None else self.shape)
