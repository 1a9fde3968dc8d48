"""Tensor types before layout assignment, and the conditions that shapes must meet."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.symbol_bindings import SymbolBindings

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for name, code in {
        "f16": "f2", "f32": "f4", "f64": "f8", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8",
        "u8": "u1", "u16": "u2", "u32": "u4", "u64": "u8", "bool": "?",
    }.items()
}  # fmt: skip
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BYTE_DTYPES = ("u8", "i8")
"""The types of quantized tensors."""
MAX_RANK = 32
MAX_NODE_COUNT = 200_000
MAX_NESTING_DEPTH = 30
"""Of nested bodies and functions."""
MAX_TRACKED_VALUES = 64
"""The elements of integer tensors up to this size are tracked as expressions."""


def is_integer(dtype: str) -> bool:
    return dtype[0] in "iu"


def is_float(dtype: str) -> bool:
    return dtype[0] == "f"


@final
@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: Shape
    values: tuple[Dim, ...] | None = None
    """The elements in row-major order, for a small integer tensor that follows from shapes and constants."""
    is_ranked: bool = True
    """False if the rank is unknown; `shape` is then empty."""
    declared_dtype: str | None = field(default=None, compare=False)
    """The file's type, such as bfloat16 or int4, if it is stored in the wider `dtype`. See also `host_values`."""
    map_keys: tuple[int | str, ...] = field(default=(), compare=False)
    """For a sequence of maps, which is stored as a matrix, the key of each column."""
    sequence_element: "TensorType | None" = None
    """For a sequence, the type of its tensors. The sequence stays on the host, and this tensor is its length.

    For an input map, the type of its values.
    """
    optional_state: Literal["empty", "unknown"] | None = None
    """For an optional that may be empty, which stays on the host as None or a value of type `sequence_element`.

    This tensor is then 0 if it is empty, and otherwise 1. An optional that has a value has that value's type.
    """

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def element_count(self) -> Dim:
        return dims.product(self.shape)

    @property
    def byte_count(self) -> Dim:
        return self.element_count * DTYPES[self.dtype].itemsize

    @cached_property
    def is_static(self) -> bool:
        return dims.is_static(self.shape)

    @property
    def is_small(self) -> bool:
        return (
            self.is_static
            and self.sequence_element is None
            and dims.estimate_size(self.element_count) <= MAX_TRACKED_VALUES
        )

    @property
    def can_hold_values(self) -> bool:
        return not is_float(self.dtype) and self.is_small

    def with_shape(self, shape: Sequence[Dim]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def normalize_axis(self, axis: int) -> int:
        return normalize_axis(axis, self.rank)

    def normalize_axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        """Return `axes` as nonnegative indices, sorted and without duplicates."""
        return tuple(sorted(set(map(self.normalize_axis, axes))))

    def __str__(self) -> str:
        if self.optional_state:
            return f"optional {self.sequence_element}"
        if self.sequence_element:
            return f"{'map' if self.declared_dtype == 'map' else 'sequence'} of {self.sequence_element}"
        dtype = self.declared_dtype if self.declared_dtype == "string" else self.dtype
        return f"{dtype} {dims.format_shape(self.shape) if self.is_ranked else '[...]'}"


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes that can be checked only at run time."""

    condition: Dim
    message_template: str
    arguments: tuple[Dim | Shape, ...]
    body_label: str | None = None
    """The label of the branch or loop that requires it."""
    is_assumption: bool = False
    """Inputs that violate it are valid, and get a plan that is specialized for them."""

    def format_message(self, sizes: SymbolBindings | None = None) -> str:
        def show(size: Dim) -> Dim:
            # A size that depends on data which the run has not read yet stays an expression.
            return sizes(size) if sizes and dims.find_symbols(size) <= sizes.values.keys() else size

        shown = [dims.format_shape(map(show, n)) if isinstance(n, tuple) else show(n) for n in self.arguments]
        return self.message_template.format(*shown)


_active_requirements: ContextVar[list[Requirement] | None] = ContextVar("requirements", default=None)


def require(condition: Dim, message_template: str, *arguments: Dim | Shape) -> None:
    """Check `condition` now if it is static, and otherwise record it for each run to check.

    Args:
        condition: An expression that must be 1.
        message_template: The error message, with a `{}` for each of `arguments`.
        arguments: Sizes or shapes, which are evaluated for the message.

    Raises:
        ShapeError: `condition` is false for all inputs.
    """
    if condition == 0:
        raise ShapeError(Requirement(condition, message_template, arguments).format_message())
    if condition != 1 and (collected := _active_requirements.get()) is not None:
        collected.append(Requirement(condition, message_template, arguments))


def add_requirements(requirements: Iterable[Requirement]) -> None:
    if (collected := _active_requirements.get()) is not None:
        collected.extend(requirements)


@contextmanager
def collect_requirements() -> Iterator[list[Requirement]]:
    requirements: list[Requirement] = []
    token = _active_requirements.set(requirements)
    try:
        yield requirements
    finally:
        _active_requirements.reset(token)


def expand_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result[len(result) - len(shape) :]:
            continue
        rank = max(len(result), len(shape))
        pairs = list(zip(expand_rank(result, rank), expand_rank(shape, rank), strict=True))
        merged = tuple(dims.broadcast_dims(a, b) for a, b in pairs)
        fits = (is_broadcastable(size, to) for pair, to in zip(pairs, merged, strict=True) for size in pair)
        require(dims.all_of(fits), "shapes {} and {} do not broadcast", result, shape)
        result = merged
    return result


def is_broadcastable(size: Dim, target: Dim) -> Dim:
    return dims.any_of([dims.equal(size, target), dims.equal(size, 1)])


def follows_index(size: Dim, target: Dim) -> Dim:
    """Return the condition under which an axis of `size`, broadcast to `target`, has a nonzero stride."""
    return 1 if size == target else 1 - dims.equal(size, 1)
