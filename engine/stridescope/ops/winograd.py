"""A 3x3 convolution by Winograd's F(2x2, 3x3), which takes 16 multiplications for 4 outputs instead of 36.

It is the largest Winograd tile in which each output is computed from its own receptive field only. Larger tiles rely
on other pixels canceling, so one outlier changes its neighbors' outputs by its rounding error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from stridescope.ir.dims import Dim
from stridescope.ir.types import Array, TensorType
from stridescope.ops.windows import Conv, SlidingWindowOp

TILE_SIZE, PATCH_SIZE = 2, 4
WEIGHT_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
INPUT_TRANSFORM = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
OUTPUT_TRANSFORM = ((1, 1, 1, 0), (0, 1, -1, -1))


def transform_filters(filters: Array) -> Array:
    transform = np.kron(WEIGHT_TRANSFORM, WEIGHT_TRANSFORM).astype(np.float32)
    return (filters.reshape(-1, transform.shape[1]) @ transform.T).reshape(*filters.shape[:2], PATCH_SIZE, PATCH_SIZE)


@dataclass(frozen=True)
class WinogradConv(SlidingWindowOp):
    """`weights` is [out, in, 4, 4], from `transform_filters`. `direct_weights` is read only for non-finite outputs."""

    category = "convolution"

    @property
    @override
    def title(self) -> str:
        return "Conv"

    @override
    def infer_type(self, x: TensorType, weights: TensorType, direct_weights: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], weights.shape[0], *self.compute_output_sizes(x.shape)))

    @override
    def compute_reference(self, x: Array, weights: Array, direct_weights: Array) -> Array:
        return Conv(self.window, self.strides, self.dilations, self.lower, self.upper).compute_reference(
            x, direct_weights
        )

    @override
    def count_flops(self, result: TensorType, x: TensorType, weights: TensorType, direct_weights: TensorType) -> Dim:
        return 2 * result.element_count * weights.shape[1] * PATCH_SIZE**2 // TILE_SIZE**2

    @override
    def count_read_bytes(self, byte_counts: Sequence[int], result_bytes: int, *shapes: tuple[int, ...]) -> int:
        return sum(byte_counts[:2])
