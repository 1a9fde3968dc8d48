"""Ops that reduce or normalize rows, where a row is all elements along `axes`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args, override

import numpy as np

from stridescope.document import Category
from stridescope.errors import ShapeError
from stridescope.ir.dims import Dim
from stridescope.ir.formula import FUNCTIONS
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType, is_float
from stridescope.ops.summation import get_accumulator_dtype

ReduceKind = Literal["sum", "mean", "prod", "max", "min"]


@dataclass(frozen=True)
class RowOp(Op):
    axes: tuple[int, ...]
    category: ClassVar[Category] = "normalise"

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if not self.axes or list(self.axes) != sorted(set(self.axes) & set(range(x.rank))):
            raise ShapeError(f"{list(self.axes)} are not distinct axes of {x}")
        if self.category == "normalise" and not is_float(x.dtype):
            raise ShapeError(f"the input must have a floating-point dtype, not {x.dtype}")
        return x.with_shape(x.shape)

    @override
    def count_flops(self, result: TensorType, x: TensorType) -> Dim:
        return 4 * x.element_count


@dataclass(frozen=True)
class Softmax(RowOp):
    @override
    def compute_reference(self, x: Array) -> Array:
        powers = np.exp(x - x.max(self.axes, keepdims=True, initial=-np.inf))
        return powers / Reduce(self.axes, "sum").compute_reference(powers)


@dataclass(frozen=True)
class LogSoftmax(RowOp):
    """The largest term is 1 and is left out of the sum, so that a probability near 1 keeps its logarithm."""

    @override
    def compute_reference(self, x: Array) -> Array:
        shifted = x - x.max(self.axes, keepdims=True, initial=-np.inf)
        sum_rows = Reduce(self.axes, "sum").compute_reference
        rest = sum_rows(np.where(shifted == 0, 0, np.exp(shifted)))
        return shifted - np.log1p(rest + (sum_rows((shifted == 0).astype(x.dtype)) - 1))


@dataclass(frozen=True)
class Normalize(RowOp):
    """Layer or RMS normalization. Scale and bias are separate element-wise ops."""

    epsilon: float
    centres: bool = True
    scales: bool = True

    @property
    @override
    def title(self) -> str:
        return "LayerNorm" if self.centres else "RMSNorm"

    @override
    def compute_reference(self, x: Array) -> Array:
        compute_mean = Reduce(self.axes, "mean").compute_reference
        x = x - compute_mean(x) if self.centres else x
        return x / np.sqrt(compute_mean(x * x) + self.epsilon) if self.scales else x


@dataclass(frozen=True)
class Reduce(RowOp):
    """The reduced axes are kept, with size 1."""

    kind: ReduceKind
    category = "pool"

    @property
    @override
    def title(self) -> str:
        return f"Reduce{self.kind.title()}"

    @override
    def infer_type(self, x: TensorType) -> TensorType:
        if self.kind not in get_args(ReduceKind):
            raise ShapeError(f"kind must be one of {', '.join(get_args(ReduceKind))}, not {self.kind!r}")
        return x.with_shape([1 if axis in self.axes else size for axis, size in enumerate(super().infer_type(x).shape)])

    @override
    def compute_reference(self, x: Array) -> Array:
        if self.kind in ("max", "min"):
            return getattr(x, self.kind)(self.axes, keepdims=True, initial=get_identity_element(self.kind, x.dtype))
        if self.kind != "mean":
            return getattr(x, self.kind)(self.axes, get_accumulator_dtype(x), keepdims=True).astype(x.dtype)
        count = math.prod(x.shape[axis] for axis in self.axes)
        if x.dtype.kind == "f":
            return (x.sum(self.axes, np.float64, keepdims=True) / count).astype(x.dtype)
        total = x.sum(self.axes, np.uint64 if x.dtype.kind == "u" else np.int64, keepdims=True)
        return FUNCTIONS["div"].reference(total, total.dtype.type(max(count, 1))).astype(x.dtype)

    @override
    def compute_symbolic(self, x: Array) -> Array | None:
        return getattr(x, self.kind)(self.axes, keepdims=True) if self.kind in ("sum", "prod") else None

    @override
    def count_flops(self, result: TensorType, x: TensorType) -> Dim:
        return x.element_count


def get_identity_element(kind: str, dtype: np.dtype[Any]) -> Any:
    """Return the initial value of a reduction of `kind`."""
    if kind not in ("max", "min"):
        return int(kind == "prod")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
    return kind == "min" if dtype.kind == "b" else -np.inf if kind == "max" else np.inf
