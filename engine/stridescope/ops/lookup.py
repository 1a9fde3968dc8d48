"""Ops that gather elements by index, or generate indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np

from stridescope.errors import InputError, ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType, is_integer, require


def validate_indices(indices: Array, size: Any) -> Array:
    is_invalid = (indices < -size) | (indices >= size)
    if is_invalid.any():
        axis_size = np.broadcast_to(size, indices.shape)[is_invalid][0]
        raise InputError(f"index {indices[is_invalid][0]} is out of range for an axis of size {axis_size}")
    return indices


def redirect_to_zeros(x: Array, indices: Array, axis: int) -> tuple[Array, Array]:
    """Return operands for a gather in which each index that is out of range selects an appended slice of zeros."""
    size, indices = x.shape[axis], indices.astype(np.int64)
    is_inside = (indices >= -size) & (indices < size)
    if is_inside.all():
        return x, indices
    zeros = np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    return np.concatenate([x, zeros], axis), np.where(is_inside, indices % max(size, 1), size)


def _require_integers(indices: TensorType) -> None:
    if not is_integer(indices.dtype):
        raise ShapeError(f"indices must be integers, not {indices.dtype}")


@dataclass(frozen=True)
class LookupOp(Op):
    """Copies the elements of its first operand that the indices select."""

    category = "lookup"

    @override
    def count_read_bytes(self, byte_counts: Sequence[int], result_bytes: int, *shapes: tuple[int, ...]) -> int:
        return min(byte_counts[0], result_bytes) + sum(byte_counts[1:])


@dataclass(frozen=True)
class Gather(LookupOp):
    axis: int
    fills_zeros: bool = False
    """Whether an index that is out of range selects zeros. Otherwise it stops the run."""

    @override
    def infer_type(self, x: TensorType, indices: TensorType) -> TensorType:
        _require_integers(indices)
        return x.with_shape((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    @override
    def compute_reference(self, x: Array, indices: Array) -> Array:
        if self.fills_zeros:
            x, indices = redirect_to_zeros(x, indices, self.axis)
        return x.take(validate_indices(indices, x.shape[self.axis]), self.axis)

    @override
    def compute_symbolic(self, x: Array, indices: Array) -> Array | None:
        return self.compute_reference(x, indices.astype(np.int64)) if dims.is_static(indices.flat) else None


@dataclass(frozen=True)
class GatherRows(Gather):
    """A gather whose indices the compiler computed, so its kernel does not check them."""


@dataclass(frozen=True)
class GatherColumns(LookupOp):
    """`matrix.T[indices]`: the gather of a table that is stored transposed."""

    fills_zeros: bool = False
    """As in `Gather`."""

    @override
    def infer_type(self, matrix: TensorType, indices: TensorType) -> TensorType:
        return Gather(0).infer_type(matrix.with_shape(matrix.shape[::-1]), indices)

    @override
    def compute_reference(self, matrix: Array, indices: Array) -> Array:
        table, indices = redirect_to_zeros(matrix.T, indices, 0) if self.fills_zeros else (matrix.T, indices)
        return table[validate_indices(indices, len(table))]


@dataclass(frozen=True)
class GatherElements(LookupOp):
    """Each index selects a position on `axis`, and keeps its own position on the other axes."""

    axis: int
    fills_zeros: bool = False
    """As in `Gather`."""

    @override
    def infer_type(self, x: TensorType, indices: TensorType) -> TensorType:
        _require_integers(indices)
        if indices.rank != x.rank:
            raise ShapeError(f"indices {indices} do not match data {x}")
        is_inside = (dims.less(indices.shape[a], x.shape[a] + 1) for a in range(x.rank) if a != self.axis)
        require(dims.all_of(is_inside), "indices {} are larger than data {}", indices.shape, x.shape)
        return x.with_shape(indices.shape)

    @override
    def compute_reference(self, x: Array, indices: Array) -> Array:
        if self.fills_zeros:
            x, indices = redirect_to_zeros(x, indices, self.axis)
        coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
        coordinates[self.axis] = validate_indices(indices, x.shape[self.axis])
        return x[tuple(coordinates)]


@dataclass(frozen=True)
class GatherND(LookupOp):
    """The last axis of the indices selects a position on the data's first axes after the `batch_axes` shared ones."""

    batch_axes: int = 0

    @override
    def infer_type(self, x: TensorType, indices: TensorType) -> TensorType:
        _require_integers(indices)
        depth = indices.shape[-1] if indices.rank > self.batch_axes >= 0 else None
        if not isinstance(depth, int) or not 0 < depth <= x.rank - self.batch_axes:
            raise ShapeError(f"indices {indices} do not match data {x}")
        is_same_batch = dims.all_of(dims.equal(x.shape[axis], indices.shape[axis]) for axis in range(self.batch_axes))
        require(is_same_batch, "shapes {} and {} differ on their batch axes", x.shape, indices.shape)
        return x.with_shape((*indices.shape[:-1], *x.shape[self.batch_axes + depth :]))

    @override
    def compute_reference(self, x: Array, indices: Array) -> Array:
        validate_indices(indices, np.array(x.shape[self.batch_axes :][: indices.shape[-1]]))
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_axes]
        return x[(*batch, *np.moveaxis(indices, -1, 0))]


@dataclass(frozen=True)
class Range(Op):
    start: Dim
    count: Dim
    step: Dim
    dtype: str
    category = "lookup"

    @override
    def infer_type(self) -> TensorType:
        return TensorType(self.dtype, (self.count,))

    @override
    def compute_reference(self) -> Array:
        start, count, step = np.array([self.start, self.count, self.step])
        return start + np.arange(count) * step

    @override
    def compute_symbolic(self) -> Array | None:
        return self.compute_reference()
