"""Integer overflow in shape arithmetic.

Tensors wrap at the width of their dtype, and size expressions do not. An expression that could overflow is assumed not
to, which keeps shapes simple. The compiler specializes the plan for inputs that violate such an assumption, so that the
values become static, and wrap exactly.
"""

import math
from functools import lru_cache

import numpy as np

from stridescope.ir import dims
from stridescope.ir.dims import Atom, Dim, Expr
from stridescope.ir.types import DTYPES, Array, Requirement, add_requirements, is_integer

_MAX_DIM = 2**31 - 1
_MAX_ELEMENT = 2**64


def wrap_values(values: Array, dtype: str) -> Array | None:
    """Return an object array of sizes as a tensor of `dtype` holds them.

    Returns:
        None if a symbolic value overflows even at typical sizes. The tensor is then computed as ordinary data.
    """
    if not is_integer(dtype):
        return values
    wrapped = [_wrap_value(value, dtype) for value in values.flat]
    return None if None in wrapped else np.array(wrapped, object).reshape(values.shape)


def _wrap_value(value: Dim, dtype: str) -> Dim | None:
    low, high = _get_range(dtype)
    if not isinstance(value, Expr):
        return (int(value) - low) % (high - low + 1) + low
    if low < 0 and _compute_max_magnitude(value) <= high:
        return value
    is_in_range = dims.all_of([dims.less(low - 1, value), dims.less(value, high + 1)])
    if not dims.estimate_size(is_in_range):
        return None
    if is_in_range != 1:
        add_requirements([Requirement(is_in_range, f"the value {{}} overflows {dtype}", (value,), is_assumption=True)])
    return value


@lru_cache
def _get_range(dtype: str) -> tuple[int, int]:
    limits = np.iinfo(DTYPES[dtype])
    return int(limits.min), int(limits.max)


@lru_cache(maxsize=1 << 14)
def _compute_max_magnitude(value: Dim) -> float:
    if not isinstance(value, Expr):
        return abs(value)
    return sum(abs(factor) * math.prod(map(_compute_atom_magnitude, atoms)) for atoms, factor in value.terms)


def _compute_atom_magnitude(atom: Atom) -> float:
    low, high = atom.bounds
    if atom.depth > dims.MAX_RECURSION_DEPTH:
        limit: float = math.inf
    elif atom.kind == "symbol":
        # A nonnegative symbol is a dimension or a count, and any other is an element of a tensor.
        limit = _MAX_DIM if low >= 0 else _MAX_ELEMENT
    else:
        # No function of sizes exceeds its largest argument, or 1.
        limit = max(1, *map(_compute_max_magnitude, atom.args))
    return min(limit, max(-low, high))
