"""When a floating-point sum is long enough to need more than one f32 accumulator.

The error of a sequential sum grows linearly with its term count. Above these limits, kernels add blocks of terms with
Kahan's compensation, and references accumulate in f64.
"""

from typing import Any

import numpy as np

from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import Array

MAX_SEQUENTIAL_TERMS = 128
"""For reductions, pools and scans, whose terms often share a sign, so that their rounding errors add up."""
MAX_SEQUENTIAL_PRODUCTS = 8192
"""For matmuls, convolutions and attention, where compensation costs registers."""


def is_long_sum(term_count: Dim) -> bool:
    """Return whether `term_count` can exceed MAX_SEQUENTIAL_TERMS."""
    return dims.get_bounds(term_count)[1] > MAX_SEQUENTIAL_TERMS


def is_long_dot_product(term_count: Dim) -> bool:
    """Return whether `term_count` can exceed MAX_SEQUENTIAL_PRODUCTS."""
    return dims.get_bounds(term_count)[1] > MAX_SEQUENTIAL_PRODUCTS


def get_accumulator_dtype(x: Array) -> np.dtype[Any]:
    """Return the dtype in which a reference reduces `x`. Integers wrap at their own width."""
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b`, accumulated in f64 if the dot products are long."""
    return np.matmul(a, b, dtype=get_accumulator_dtype(a) if is_long_dot_product(a.shape[-1]) else None)
