"""Scales and zero points, which are constant within blocks of a tensor, and how data movement changes those blocks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.dims import Shape
from stridescope.ir.layout import find_reshape_groups
from stridescope.ir.op import Op
from stridescope.ir.types import Array, expand_rank
from stridescope.ir.weights import Weight
from stridescope.ops.movement import Crop, Permute, Reshape


def apply_to_weight(op: Op, weight: Weight) -> Weight:
    return Weight.from_sources(op.infer_type(weight.type), lambda array: op.evaluate([array]), weight)


def load_weight(weight: Weight) -> Array | None:
    """Return None if the file is missing or has changed. The passes still run then, and a run reports the error."""
    try:
        return weight.load()
    except ModelError:
        return None


def format_parameter(values: Array) -> str:
    low, high = values.min(), values.max()
    return f"{low:.6g}" if low == high else f"{low:.3g} to {high:.3g} by channel"


@dataclass(frozen=True)
class BlockedParameter:
    """A constant of a tensor's rank. Index i of an axis reads `i // block_size`, or 0 if `weight` has size 1 there."""

    weight: Weight
    block_sizes: tuple[int, ...]

    @staticmethod
    def from_weight(weight: Weight) -> "BlockedParameter":
        return BlockedParameter(weight, (1,) * weight.type.rank)

    @property
    def shape(self) -> Shape:
        return self.weight.type.shape

    @property
    def varying_axes(self) -> set[int]:
        return {axis for axis, size in enumerate(self.shape) if size != 1}

    @cached_property
    def values(self) -> Array | None:
        return load_weight(self.weight)

    @property
    def scalar(self) -> float | None:
        return None if self.varying_axes or self.values is None else self.values.item()

    def format_values(self) -> str:
        if block_sizes := [self.block_sizes[axis] for axis in sorted(self.varying_axes) if self.block_sizes[axis] > 1]:
            return f"one per block of {' by '.join(map(str, block_sizes))}"
        return "unknown" if self.values is None else format_parameter(self.values)

    def varies_only_along(self, *axes: int) -> bool:
        """Return whether it is constant along every other axis, and has no blocks."""
        return self.varying_axes <= set(axes) and all(self.block_sizes[axis] == 1 for axis in self.varying_axes)

    def expand_rank(self, rank: int) -> "BlockedParameter":
        return self._reshape_values(expand_rank(self.shape, rank), (1,) * (rank - len(self.shape)) + self.block_sizes)

    def apply_movement(self, op: Op, source_shape: Shape, result_shape: Shape) -> "BlockedParameter | None":
        """Return the parameter of the result of `op`, or None if blocks cannot describe it."""
        if not self.varying_axes:
            return self._reshape_values((1,) * len(result_shape), (1,) * len(result_shape))
        match op:
            case Permute():
                block_sizes = tuple(self.block_sizes[axis] for axis in op.axes)
                return BlockedParameter(apply_to_weight(op, self.weight), block_sizes)
            case Reshape():
                return self._apply_reshape(source_shape, result_shape)
            case Crop():
                return self._apply_crop(op)
        return None

    def _reshape_values(self, shape: Shape, block_sizes: tuple[int, ...]) -> "BlockedParameter":
        weight = self.weight if shape == self.shape else apply_to_weight(Reshape(shape), self.weight)
        return BlockedParameter(weight, block_sizes)

    def _apply_crop(self, crop: Crop) -> "BlockedParameter | None":
        starts, sizes = [0] * len(self.shape), [1] * len(self.shape)
        for axis in self.varying_axes:
            start, size, block_size = crop.starts[axis], crop.sizes[axis], self.block_sizes[axis]
            if not (isinstance(start, int) and isinstance(size, int)) or start % block_size or crop.steps[axis] != 1:
                return None
            starts[axis], sizes[axis] = start // block_size, -(-size // block_size)
        values_crop = Crop(tuple(starts), tuple(sizes), (1,) * len(sizes))
        return BlockedParameter(apply_to_weight(values_crop, self.weight), self.block_sizes)

    def _apply_reshape(self, source_shape: Shape, result_shape: Shape) -> "BlockedParameter | None":
        shape, block_sizes = [1] * len(result_shape), [1] * len(result_shape)
        for sources, targets in find_reshape_groups(source_shape, result_shape):
            if self.varying_axes.isdisjoint(sources):
                continue
            if not dims.is_static([*(source_shape[a] for a in sources), *(result_shape[a] for a in targets)]):
                return None
            if len(sources) == len(targets) == 1:
                shape[targets[0]] = dims.estimate_size(self.shape[sources[0]])
                block_sizes[targets[0]] = self.block_sizes[sources[0]]
                continue
            if (run_length := self._get_run_length(sources, source_shape)) is None:
                return None
            for axis in reversed(targets):
                size = dims.estimate_size(result_shape[axis])
                if max(size, run_length) % min(size, run_length):
                    return None
                block_sizes[axis] = min(size, run_length)
                shape[axis], run_length = size // block_sizes[axis], run_length // block_sizes[axis]
        return self._reshape_values(tuple(shape), tuple(block_sizes))

    def _get_run_length(self, axes: tuple[int, ...], shape: Shape) -> int | None:
        """Return how many consecutive elements of the flattened `axes` share each value, or None if no count does."""
        last_axis = max(self.varying_axes.intersection(axes))
        is_dense_before = all(self.shape[axis] == shape[axis] for axis in axes if axis < last_axis)
        if not is_dense_before or self.shape[last_axis] * self.block_sizes[last_axis] != shape[last_axis]:
            return None
        return self.block_sizes[last_axis] * dims.estimate_size(dims.product(shape[a] for a in axes if a > last_axis))


def convert_zero_points(values: Array, dtype: np.dtype[np.integer]) -> Array | None:
    """Return `values` as `dtype`, or None if that would change one of them."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    return converted if np.array_equal(converted, values) else None
