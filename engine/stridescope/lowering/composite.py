"""Ops whose parameters are tensors. Shape inference expands each into primitives, which lowering splices in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, override

from stridescope.document import Category
from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.op import Op
from stridescope.ir.types import (
    Requirement,
    TensorType,
    add_requirements,
    broadcast_shapes,
    is_integer,
    normalize_axis,
    require,
)
from stridescope.lowering.emit import Emitter, Value, is_data_dependent
from stridescope.ops.movement import Broadcast, Crop, Reshape


@dataclass(frozen=True)
class Composite(Op):
    """An op that has no kernel, and is defined by its expansion into primitives."""

    category: ClassVar[Category] = "movement"
    shape_operands: ClassVar[tuple[int, ...]] = (1, 2)

    def expand(self, emit: Emitter, *inputs: Any) -> Sequence[Value]:
        """Emit the op's primitives.

        Args:
            emit: The active emitter.
            inputs: One `Value` of known rank per input.

        Returns:
            One value per output.

        Raises:
            ModelError: The inputs are invalid for the op, or the form is not supported.
        """
        raise NotImplementedError

    def delegate(
        self, emit: Emitter, inputs: Sequence[Value], declared_types: Sequence[TensorType | None], reason: str
    ) -> Sequence[Value] | None:
        """Emit a `DelegatedCall` that runs the op in another engine, after `expand` has failed.

        Args:
            declared_types: The type that the file declares for each output, if any.
            reason: Why `expand` failed.

        Returns:
            One value per output, or None if no installed engine runs the op.
        """
        return None

    def infer_unranked_types(self, *inputs: Any) -> Sequence[TensorType]:
        """Return the output types if an input has unknown rank, or nothing for unranked outputs of the first dtype."""
        return ()

    def get_shape_operands(self) -> tuple[int, ...]:
        """Return the indices of the inputs whose values determine a shape."""
        return self.shape_operands

    @property
    def reads_only_shape(self) -> bool:
        return False


def split_axis(
    emit: Emitter, x: Value, axis: Dim, lengths: Sequence[Dim], is_constant: bool, is_variadic: bool = False
) -> list[Value]:
    """Emit one crop per length, consecutive along `axis`.

    Args:
        axis: A non-negative axis, which may be symbolic.
        is_constant: Whether the axis and the lengths are constants in the model. The in-place rules read this.
        is_variadic: Whether the model lists the lengths, as opposed to a count of equal parts.
    """
    parts = []
    start: Dim = 0
    for length in lengths:
        if isinstance(axis, int):
            crop = Crop.from_axis(x.shape, axis, start, length, is_constant)
        else:
            axis_mask = [dims.equal(axis, index) for index in range(x.rank)]
            sizes = tuple(
                dims.select(is_split_axis, length, size) for is_split_axis, size in zip(axis_mask, x.shape, strict=True)
            )
            starts = tuple(is_split_axis * start for is_split_axis in axis_mask)
            crop = Crop(starts, sizes, (1,) * x.rank, None, "split", False)
        parts.append(emit(replace(crop, is_variadic=is_variadic), x))
        start += length
    return parts


def _resolve_axis(x: Value, axis: Value) -> tuple[Dim, Dim]:
    """Return `axis` as a non-negative expression, and the size of `x` on it."""
    [raw_axis] = axis.read_dims("axis")
    if isinstance(raw_axis, int):
        return x.type.normalize_axis(raw_axis), x.shape[raw_axis]
    is_in_range = dims.less(-x.rank - 1, raw_axis) * dims.less(raw_axis, x.rank)
    require(is_in_range, "axis {} is out of range for rank {}", raw_axis, x.rank)
    normalized_axis = dims.select(dims.less(raw_axis, 0), raw_axis + x.rank, raw_axis)
    length = dims.sum_dims(dims.equal(normalized_axis, index) * size for index, size in enumerate(x.shape))
    return normalized_axis, length


def _require_integer(role: str, value: Value) -> None:
    if not is_integer(value.dtype):
        raise ShapeError(f"the {role} must be an integer, not {value.dtype}")


@dataclass(frozen=True)
class Split(Composite):
    """Splits the first input into equal parts, along the axis in the second input."""

    parts: int

    def _validate_inputs(self, axis: Value) -> None:
        _require_integer("axis", axis)
        if self.parts < 1:
            raise ShapeError(f"the number of parts must be positive, not {self.parts}")
        if axis.rank:
            raise ShapeError(f"the axis must be a scalar, not of shape {dims.format_shape(axis.shape)}")

    @override
    def expand(self, emit: Emitter, x: Value, axis: Value) -> Sequence[Value]:
        self._validate_inputs(axis)
        normalized_axis, length = _resolve_axis(x, axis)
        low, high = dims.get_bounds(length)
        if low != high and high < self.parts:
            raise ShapeError(f"the length's upper bound, {int(high)}, is below the number of parts, {self.parts}")
        if low != high and -(-low // self.parts) * self.parts > high:
            raise ShapeError(f"no length in {dims.format_bounds(length)} is a multiple of {self.parts}")
        require(dims.equal(length % self.parts, 0), "the length {} is not a multiple of {}", length, self.parts)
        return split_axis(emit, x, normalized_axis, [length // self.parts] * self.parts, axis.weight is not None)

    @override
    def infer_unranked_types(self, x: Value, axis: Value) -> Sequence[TensorType]:
        self._validate_inputs(axis)
        return [TensorType(x.dtype, (), is_ranked=False)] * self.parts


@dataclass(frozen=True)
class VariadicSplit(Composite):
    """Splits into parts with the lengths in the third input. One length may be -1, for the remainder."""

    @staticmethod
    def _validate_inputs(axis: Value, lengths: Value) -> Shape:
        _require_integer("axis", axis)
        _require_integer("lengths", lengths)
        if axis.shape not in ((), (1,)):
            raise ShapeError(f"the axis must be a scalar or have shape [1], not {dims.format_shape(axis.shape)}")
        if lengths.rank != 1:
            raise ShapeError(f"the lengths must be a list, not of shape {dims.format_shape(lengths.shape)}")
        return lengths.read_dims("lengths")

    @override
    def expand(self, emit: Emitter, x: Value, axis: Value, lengths: Value) -> Sequence[Value]:
        requested = self._validate_inputs(axis, lengths)
        normalized_axis, length = _resolve_axis(x, axis)
        is_constant = axis.weight is not None and lengths.weight is not None
        return split_axis(emit, x, normalized_axis, resolve_lengths(requested, length), is_constant, is_variadic=True)

    @override
    def infer_unranked_types(self, x: Value, axis: Value, lengths: Value) -> Sequence[TensorType]:
        return [TensorType(x.dtype, (), is_ranked=False)] * len(self._validate_inputs(axis, lengths))


def resolve_lengths(requested: Shape, length: Dim) -> Shape:
    """Return `requested` with a -1 replaced by the remainder, and require that the sum is `length`."""
    inferred_mask = [dims.equal(size, -1) for size in requested]
    require(
        dims.all_of(dims.less(-2, size) for size in requested), "the lengths {} must each be at least -1", requested
    )
    require(dims.less(dims.sum_dims(inferred_mask), 2), "only one of the lengths {} may be -1", requested)
    remainder = length - dims.sum_dims(requested) - dims.sum_dims(inferred_mask)
    is_consistent = dims.select(dims.any_of(inferred_mask), dims.less(-1, remainder), dims.equal(remainder, 0))
    require(is_consistent, "the lengths {} do not add up to {}", requested, length)
    return tuple(
        dims.select(is_inferred, remainder, size) for is_inferred, size in zip(inferred_mask, requested, strict=True)
    )


@dataclass(frozen=True)
class BroadcastTo(Composite):
    """The second input is the target shape. In explicit mode the third maps each input axis to an output axis."""

    mode: Literal["numpy", "bidirectional", "explicit"] = "numpy"

    @override
    def expand(self, emit: Emitter, x: Value, target: Value, *mapping: Value) -> Sequence[Value]:
        shape = target.read_dims("target shape")
        if self.mode == "bidirectional":
            shape = broadcast_shapes(x.shape, shape)
        elif self.mode == "explicit":
            axes = mapping[0].read_ints("axis map") if mapping else None
            if axes is None or len(axes) != x.rank or list(axes) != sorted(set(axes) & set(range(len(shape)))):
                raise ShapeError(
                    f"the axis map must give {x.rank} of the {len(shape)} output axes, in increasing order"
                )
            x = unsqueeze_axes(emit, x, [axis for axis in range(len(shape)) if axis not in axes])
        elif self.mode != "numpy":
            raise ShapeError(f"unknown broadcast mode {self.mode!r}")
        return [emit(Broadcast(shape), x)]


@dataclass(frozen=True)
class ReshapeTo(Composite):
    """The second input is the target shape. In it, -1 is inferred and, with `zero_keeps`, 0 copies the input's size."""

    zero_keeps: bool = True

    @override
    def expand(self, emit: Emitter, x: Value, target: Value) -> Sequence[Value]:
        requested = target.read_dims("target shape")
        sizes = list(requested)
        for axis, size in enumerate(requested[: x.rank] if self.zero_keeps else ()):
            is_zero = dims.equal(size, 0)
            if isinstance(size, int) or dims.get_bounds(size)[0] < 0 or is_data_dependent(size):
                sizes[axis] = dims.select(is_zero, x.shape[axis], size)
            elif is_zero != 0 and size != x.shape[axis]:
                # The expressions stay simple, and the rare inputs that make it 0 get a plan of their own.
                is_literal = dims.any_of([1 - is_zero, dims.equal(x.shape[axis], 0)])
                add_requirements([Requirement(is_literal, "the target size {} is 0", (size,), is_assumption=True)])
        inferred_mask = [dims.equal(size, -1) for size in sizes]
        require(dims.less(dims.sum_dims(inferred_mask), 2), "only one size of the target shape {} may be -1", requested)
        explicit_elements = dims.product(
            dims.select(is_inferred, 1, size) for is_inferred, size in zip(inferred_mask, sizes, strict=True)
        )
        inferred_size = x.type.element_count // explicit_elements if explicit_elements != 0 else 0
        shape = tuple(
            dims.select(is_inferred, inferred_size, size)
            for is_inferred, size in zip(inferred_mask, sizes, strict=True)
        )
        return [emit(Reshape(shape, "base", target.read_ints("target shape") if target.weight else ()), x)]


@dataclass(frozen=True)
class ShapeOf(Composite):
    start: int = 0
    end: int | None = None
    category = "shape"

    @override
    def expand(self, emit: Emitter, x: Value) -> Sequence[Value]:
        sizes = x.shape[self.start : self.end]
        return [emit.shape_value(sizes, (len(sizes),))]

    @property
    @override
    def reads_only_shape(self) -> bool:
        return True


def _normalize_unique_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    normalized = tuple(sorted({normalize_axis(axis, rank) for axis in axes}))
    if len(normalized) != len(axes):
        raise ShapeError(f"the axes {list(axes)} repeat an axis")
    return normalized


def unsqueeze_axes(emit: Emitter, x: Value, axes: Sequence[int]) -> Value:
    """Insert axes of size 1 at the output positions `axes`."""
    added = _normalize_unique_axes(axes, x.rank + len(axes))
    sizes = iter(x.shape)
    shape = tuple(1 if axis in added else next(sizes) for axis in range(x.rank + len(axes)))
    return emit(Reshape(shape, "unsqueeze", added), x) if added else x


def squeeze_axes(emit: Emitter, x: Value, axes: Sequence[int] | None) -> Value:
    """Remove `axes`, which must have size 1. With None, remove every axis of size 1."""
    if axes is None:
        is_rank_known = dims.all_of(1 - dims.equal(size, 1) for size in x.shape if not isinstance(size, int))
        require(is_rank_known, "with no axes given, the rank depends on which sizes of {} are 1", x.shape)
    removed = _normalize_unique_axes(
        [index for index, size in enumerate(x.shape) if size == 1] if axes is None else axes, x.rank
    )
    are_unit_axes = dims.all_of(dims.equal(x.shape[axis], 1) for axis in removed)
    require(are_unit_axes, "axes {} of shape {} are not all of size 1", removed, x.shape)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in removed)
    return emit(Reshape(shape, "squeeze", () if axes is None else removed), x)
