"""Matrix multiplication and fused attention."""

from dataclasses import dataclass
from typing import override

import numpy as np

from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType, broadcast_shapes, is_broadcastable, require
from stridescope.ops.rows import Normalize, Softmax
from stridescope.ops.summation import multiply_matrices


@dataclass(frozen=True)
class MatMul(Op):
    """Multiplies over the last two axes; the other axes broadcast."""

    category = "matrix"

    @override
    def infer_type(self, a: TensorType, b: TensorType) -> TensorType:
        if min(a.rank, b.rank) < 2 or a.dtype != b.dtype:
            raise ShapeError(f"{a} and {b} cannot be multiplied")
        require(dims.equal(a.shape[-1], b.shape[-2]), "shapes {} and {} cannot be multiplied", a.shape, b.shape)
        return a.with_shape((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    @override
    def compute_reference(self, a: Array, b: Array) -> Array:
        return multiply_matrices(a, b)

    @override
    def count_flops(self, result: TensorType, a: TensorType, b: TensorType) -> Dim:
        return 2 * result.element_count * a.shape[-1]


@dataclass(frozen=True)
class IndexedMatMul(MatMul):
    """`a[indices] @ b`, for two matrices and row indices that the compiler computed."""

    @override
    def infer_type(self, a: TensorType, b: TensorType, *indices: TensorType) -> TensorType:
        return super().infer_type(a.with_shape((*indices[0].shape, a.shape[-1])), b)

    @override
    def compute_reference(self, a: Array, b: Array, *indices: Array) -> Array:
        return multiply_matrices(a[indices], b)

    @override
    def count_flops(self, result: TensorType, a: TensorType, b: TensorType, *indices: TensorType) -> Dim:
        return super().count_flops(result, a, b)


@dataclass(frozen=True)
class NormalizedMatMul(MatMul):
    """`rms_norm(a) @ b`, over the last axis of `a`."""

    epsilon: float

    @property
    @override
    def title(self) -> str:
        return "RMSNormMatMul"

    def normalize_rows(self, a: Array) -> Array:
        return Normalize((a.ndim - 1,), self.epsilon, centres=False).compute_reference(a)

    @override
    def compute_reference(self, a: Array, b: Array) -> Array:
        return multiply_matrices(self.normalize_rows(a), b)

    @override
    def count_flops(self, result: TensorType, a: TensorType, b: TensorType) -> Dim:
        return super().count_flops(result, a, b) + 2 * a.element_count


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(queries @ keys * scale + mask) @ values`. The keys are transposed, and the mask is optional."""

    scale: float = 1.0
    guarded: bool = False
    """Whether a row whose softmax is NaN, such as a fully masked one, gives zeros."""
    category = "matrix"

    @override
    def infer_type(self, queries: TensorType, keys: TensorType, values: TensorType, *mask: TensorType) -> TensorType:
        scores = MatMul().infer_type(queries, keys)
        for addend in mask:
            sizes = zip(reversed(addend.shape), reversed(scores.shape[-2:]), strict=False)
            is_valid = dims.all_of(is_broadcastable(size, target) for size, target in sizes)
            require(is_valid, "the mask {} does not broadcast to the scores {}", addend.shape, scores.shape)
        return MatMul().infer_type(scores, values)

    @override
    def compute_reference(self, queries: Array, keys: Array, values: Array, *mask: Array) -> Array:
        scores = queries @ keys * self.scale + sum(mask)
        weights = Softmax((scores.ndim - 1,)).compute_reference(scores)
        return multiply_matrices(np.where(np.isnan(weights), 0, weights) if self.guarded else weights, values)

    @override
    def count_flops(self, result: TensorType, queries: TensorType, keys: TensorType, *rest: TensorType) -> Dim:
        return 2 * dims.product(result.shape[:-1]) * keys.shape[-1] * (queries.shape[-1] + result.shape[-1])
