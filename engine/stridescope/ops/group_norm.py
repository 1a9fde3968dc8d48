"""Group normalization in two ops, so that many work-groups can share a group.

The positions of an image, in row-major order, are split into parts of `get_part_size` positions. The last parts may be
shorter, or empty.
"""

from dataclasses import dataclass
from typing import override

import numpy as np

from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType


def get_part_size(shape: Shape, part_count: Dim) -> Dim:
    return dims.ceil_divide(dims.product(shape[2:]), part_count)


def split_positions(x: Array, part_count: int) -> list[Array]:
    """Return each part of `x` as an array of [batch, channel, position]."""
    size = dims.estimate_size(get_part_size(x.shape, part_count))
    flat = x.reshape(*x.shape[:2], dims.estimate_size(dims.product(x.shape[2:])))
    return [flat[..., index * size : (index + 1) * size] for index in range(part_count)]


@dataclass(frozen=True)
class ChannelMoments(Op):
    """Gives [batch, 2, part, channel]: the mean and the variance of each part, which are 0 for an empty one."""

    part_count: int
    category = "pool"
    supports_epilogue = False

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if x.rank < 3:
            raise ShapeError(f"{x} has no spatial axes")
        return TensorType("f32", (x.shape[0], 2, self.part_count, x.shape[1]))

    @override
    def compute_reference(self, x: Array) -> Array:
        moments = np.zeros((len(x), 2, self.part_count, x.shape[1]))
        for index, part in enumerate(split_positions(x, self.part_count)):
            if part.size:
                moments[:, 0, index], moments[:, 1, index] = part.mean(2, np.float64), part.var(2, np.float64)
        return moments

    @override
    def count_flops(self, result: TensorType, x: TensorType) -> Dim:
        return 4 * x.element_count


@dataclass(frozen=True)
class GroupNorm(Op):
    """Normalizes each group of adjacent channels, given the `ChannelMoments` of the same tensor."""

    group_count: int
    epsilon: float
    category = "normalise"

    @override
    def infer_type(self, x: TensorType, moments: TensorType) -> TensorType:
        if x.shape[1] % self.group_count != 0:
            raise ShapeError(f"the channels of {x} do not divide into group_count={self.group_count}")
        return x.with_shape(x.shape)

    def merge_moments(self, x: Array, moments: Array) -> tuple[Array, Array]:
        """Return the mean and the inverse deviation of each channel's group, which broadcast to `x`."""
        batch_size, _, part_count, channel_count = moments.shape
        group_size = channel_count // self.group_count
        lengths = np.array([part.shape[2] for part in split_positions(x, part_count)])
        weights = (lengths / (lengths.sum() * group_size))[:, None, None]
        means, variances = moments.reshape(batch_size, 2, part_count, self.group_count, group_size).swapaxes(0, 1)
        mean = (weights * means).sum((1, 3), keepdims=True)
        variance = (weights * (variances + (means - mean) ** 2)).sum((1, 3), keepdims=True)
        shape = (batch_size, channel_count, *[1] * (x.ndim - 2))
        scale = (variance + self.epsilon) ** -0.5
        return mean.repeat(group_size, 3).reshape(shape), scale.repeat(group_size, 3).reshape(shape)

    @override
    def compute_reference(self, x: Array, moments: Array) -> Array:
        mean, scale = self.merge_moments(x, moments)
        return np.asarray((x - mean) * scale)

    @override
    def count_flops(self, result: TensorType, x: TensorType, moments: TensorType) -> Dim:
        return 2 * x.element_count
