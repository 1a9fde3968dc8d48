"""Convolution and matmul as one contraction, so that each tiled kernel is written once:

out[group, row, column] = sum over tap and depth of lhs[group, row, tap, depth] * rhs[group, tap, depth, column]
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import NamedTuple, override

from stridescope.codegen.accessor import Lanes, get_c_type
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.formats import Format, get_weight_letters
from stridescope.ops.products import IndexedMatMul
from stridescope.ops.windows import Conv, SlidingWindowOp

type Tap = str | tuple[str, ...]
"""A flat index into the window, or an index for each of its axes."""


def emit_window_indices(
    writer: KernelWriter, positions: Sequence[str], taps: Sequence[str], checked_axes: Container[int] | None = None
) -> tuple[list[str], str]:
    """Return the input's spatial indices for one tap, and the bounds condition. A halo makes the condition empty.

    The condition covers the spatial axes in `checked_axes`, or by default all.
    """
    op, layout = writer.op, writer.inputs[0].tensor.layout
    assert isinstance(op, SlidingWindowOp)
    # A halo's zeros would change a maximum, or a mean that excludes the padding.
    can_read_halo = isinstance(op, Conv) or getattr(op, "counts_padding", False)
    can_read_halo &= layout.halo_value == (getattr(op, "halo_value", None) if op.is_quantized else 0)
    indices, conditions = [], []
    for axis, (position, tap, overhang) in enumerate(
        zip(positions, taps, op.compute_overhang(layout.shape), strict=True)
    ):
        terms = [
            f"{text} * {step}" if step > 1 else text
            for text, step in ((position, op.strides[axis]), (tap, op.dilations[axis]))
            if text != "0"
        ]
        index = (
            "("
            + (" + ".join(terms) or "0")
            + (f" - {writer.format_size(op.lower[axis])})" if op.lower[axis] != 0 else ")")
        )
        # An unchanged position may be an UnraveledIndex, which lets the accessor skip its divisions.
        indices.append(position if terms == [position] and op.lower[axis] == 0 else index)
        if checked_axes is not None and axis not in checked_axes:
            continue
        if dims.less(layout.halo_lower[axis + 2] * can_read_halo, op.lower[axis]) != 0:
            conditions.append(f"{index} >= 0")
        if dims.less(layout.halo_upper[axis + 2] * can_read_halo, overhang) != 0:
            conditions.append(f"{index} < {writer.format_argument(f'in0_size{axis + 2}', layout.shape[axis + 2])}")
    return indices, " && ".join(conditions)


class ContiguousRows(NamedTuple):
    condition: str
    """That the rows are evenly spaced in the lhs, and that all their taps are in bounds."""
    stride: Dim


class Contraction(ABC):
    group_count: Dim
    row_count: Dim
    column_count: Dim
    depth: Dim
    window: tuple[int, ...] = (1,)
    tap_count = 1
    depth_axis: int
    """An axis of the lhs."""
    column_axis: int
    """An axis of the rhs."""
    result_axis: int
    """The axis of the result that holds the columns."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer = writer
        self.lhs, self.rhs = writer.inputs[:2]

    @staticmethod
    def from_writer(writer: KernelWriter) -> "Contraction":
        if isinstance(writer.op, IndexedMatMul):
            return _IndexedContraction(writer)
        return _ConvContraction(writer) if isinstance(writer.op, Conv) else MatMulContraction(writer)

    @abstractmethod
    def get_lhs_index(self, group: str, row: str, tap: Tap, depth: str) -> tuple[list[str], str]:
        """Return the index, and the bounds condition, which is empty if it always holds."""

    @abstractmethod
    def get_rhs_index(self, group: str, tap: str, depth: str, column: str) -> list[str]: ...

    @abstractmethod
    def get_result_index(self, group: str, row: str, column: str) -> list[str]: ...

    @abstractmethod
    def split_result_index(self, index: Sequence[str]) -> tuple[str, str, str]:
        """Return the group, row and column of an element of the result."""

    @abstractmethod
    def get_weight_axes(self) -> tuple[tuple[int, ...], int, tuple[int, ...], str]:
        """Return the rhs's group axes, its column axis, its tap and depth axes, and the letters of all axes."""

    def get_packed_format(self, panel: int | None, chunk: int | None = None, is_depth_outer: bool = False) -> Format:
        """Return a weight format with the columns innermost: all of them, or `panel` at a time.

        With `chunk`, blocks of that size along the last summed axis are inside the columns. That axis is the depth,
        or with `is_depth_outer` the last axis of the window.
        """
        groups, column, summed, letters = self.get_weight_axes()
        summed = (summed[-1], *summed[:-1]) if is_depth_outer else summed
        if panel is None:
            return Format((*groups, *summed, column), (), letters)
        depth_blocks = [(summed[-1], chunk)] if chunk else []
        return Format((*groups, column, *summed), ((column, panel), *depth_blocks), letters)

    def emit_lhs_row(self, row: str) -> str:
        """Return the row that `get_lhs_index` and `emit_row_start` take for the valid result row `row`."""
        return row

    def emit_row_start(self, group: str, row: str, tap: str) -> tuple[str, str]:
        """Return the lhs address without its depth term, and the bounds condition."""
        index, test = self.get_lhs_index(group, row, tap, "0")
        return self.lhs.emit_address([None if axis == self.depth_axis else i for axis, i in enumerate(index)]), test

    def find_contiguous_rows(self, group: str, first: str, count: int) -> ContiguousRows | None:
        return None

    @property
    def term_type(self) -> str:
        """The C type of the factors and of their sum."""
        return get_c_type(self.writer.result_dtype)

    def emit_zero_point(self, side: int, group: str, row: str, column: str) -> str:
        """Return the zero point of the lhs (`side` 0) or the rhs (1) of an integer product, or "" if it has none."""
        if not self.writer.op.is_quantized or self.term_type != "int" or len(self.writer.operands) < 3 + side:
            return ""
        zero_points = self.writer.operands[2 + side].broadcast_to(self.writer.output.shape)
        return zero_points.emit_element(self.get_result_index(group, row, column))

    def emit_lhs_element(self, index: Sequence[str], group: str, row: str) -> str:
        """Return the lhs element at `index`, less its zero point."""
        element, zero_point = self.lhs.emit_element(index), self.emit_zero_point(0, group, row, "0")
        return f"({element} - {zero_point})" if zero_point else element

    def emit_rhs_element(self, group: str, step: str, tap: str, depth: str, column: str) -> str:
        """Return an rhs element, less its zero point.

        `step` is the flat index over taps and depth, which saves a division on packed weights.
        """
        if self.rhs.tensor.layout.format == self.get_packed_format(None) and self.rhs.tensor.is_constant:
            tap, depth = "0", step
        element = self.rhs.emit_element(self.get_rhs_index(group, tap, depth, column))
        return f"({element} - {zero_point})" if (zero_point := self.emit_zero_point(1, group, "0", column)) else element

    def emit_depth_offset(self, group: str, depth: str) -> str:
        return self.lhs.emit_axis_offset(
            self.depth_axis, self.get_lhs_index(group, "0", "0", depth)[0][self.depth_axis]
        )

    @property
    def max_depth_offset(self) -> Dim:
        """An upper bound on the magnitude of the depth term."""
        return self.lhs.compute_max_offset(self.depth_axis)

    @property
    def has_aligned_columns(self) -> bool:
        """Whether each group's first column is at a multiple of every vector width in the result."""
        return True


class _ConvContraction(Contraction):
    def __init__(self, writer: KernelWriter) -> None:
        super().__init__(writer)
        assert isinstance(writer.op, Conv)
        self.window = writer.op.window
        self.group_count, self.column_count, self.depth = writer.op.get_channel_counts(self.rhs.shape)
        self.is_grouped = self.rhs.rank > self.lhs.rank
        self.positions = (writer.output.shape[0], *writer.output.shape[2:])
        self.row_count, self.tap_count = dims.product(self.positions), math.prod(self.window)
        self.depth_axis, self.column_axis, self.result_axis = 1, int(self.is_grouped), 1

    def _emit_channel_index(self, group: str, name: str, count: Dim, within: str) -> str:
        return within if self.group_count == 1 else f"({group} * {self.writer.format_argument(name, count)} + {within})"

    @override
    def get_lhs_index(self, group: str, row: str, tap: Tap, depth: str) -> tuple[list[str], str]:
        batch, *position = self.writer.unravel_index(row, self.positions, "position_count")
        taps = self.writer.unravel_index(tap, self.window) if isinstance(tap, str) else tap
        spatial_indices, condition = emit_window_indices(self.writer, position, taps)
        return [batch, self._emit_channel_index(group, "depth_size", self.depth, depth), *spatial_indices], condition

    @override
    def find_contiguous_rows(self, group: str, first: str, count: int) -> ContiguousRows | None:
        assert isinstance(self.writer.op, Conv)
        if (stride := self.lhs.get_lane_stride(Lanes(2, self.lhs.rank - 1, is_aligned=False))) is None:
            return None
        line = self.writer.format_argument(f"position_count{len(self.positions) - 1}", self.positions[-1])
        column = self.get_result_index(group, first, "0")[-1]
        corners = (first, "0"), (f"({first} + {count - 1})", str(self.tap_count - 1))
        tests = [f"{column} + {count} <= {line}", *(self.get_lhs_index(group, *at, "0")[1] for at in corners)]
        return ContiguousRows(" && ".join(filter(None, tests)), stride * self.writer.op.strides[-1])

    @override
    def get_rhs_index(self, group: str, tap: str, depth: str, column: str) -> list[str]:
        group_index = [group] if self.is_grouped else []
        return [*group_index, column, depth, *self.writer.unravel_index(tap, self.window)]

    @override
    def get_result_index(self, group: str, row: str, column: str) -> list[str]:
        batch, *position = self.writer.unravel_index(row, self.positions, "position_count")
        return [batch, self._emit_channel_index(group, "column_count", self.column_count, column), *position]

    @override
    def split_result_index(self, index: Sequence[str]) -> tuple[str, str, str]:
        columns = self.writer.format_size(dims.maximum(self.column_count, 1))
        row = self.writer.ravel_index([index[0], *index[2:]], self.positions)
        return f"{index[1]} / {columns}", row, f"{index[1]} % {columns}"

    @override
    def get_weight_axes(self) -> tuple[tuple[int, ...], int, tuple[int, ...], str]:
        rank, out = self.rhs.rank, self.column_axis
        return tuple(range(out)), out, (*range(out + 2, rank), out + 1), get_weight_letters(rank, self.is_grouped)

    @property
    @override
    def has_aligned_columns(self) -> bool:
        return self.group_count == 1 or self.column_count % 16 == 0


class MatMulContraction(Contraction):
    group_shape: Shape
    row_shape: Shape

    def __init__(self, writer: KernelWriter) -> None:
        super().__init__(writer)
        *batch, rows, self.column_count = writer.output.shape
        self.depth = self.lhs.shape[-1]
        # If the whole batch shares one rhs, the batch axes are folded into the rows.
        is_rhs_shared = all(size == 1 for size in self.rhs.shape[:-2])
        self.group_shape, self.row_shape = ((), (*batch, rows)) if is_rhs_shared else (tuple(batch), (rows,))
        self.group_count, self.row_count = dims.product(self.group_shape), dims.product(self.row_shape)
        self.lhs = self.lhs.broadcast_to((*batch, rows, self.depth))
        self.rhs = self.rhs.broadcast_to((*batch, *self.rhs.shape[-2:]))
        self.depth_axis = self.column_axis = self.result_axis = len(batch) + 1

    @override
    def get_lhs_index(self, group: str, row: str, tap: Tap, depth: str) -> tuple[list[str], str]:
        return self.get_result_index(group, row, depth), ""

    @override
    def get_rhs_index(self, group: str, tap: str, depth: str, column: str) -> list[str]:
        return [*(self.writer.unravel_index(group, self.group_shape) or ["0"] * (self.column_axis - 1)), depth, column]

    @override
    def get_result_index(self, group: str, row: str, column: str) -> list[str]:
        return [
            *self.writer.unravel_index(group, self.group_shape),
            *self.writer.unravel_index(row, self.row_shape),
            column,
        ]

    @override
    def split_result_index(self, index: Sequence[str]) -> tuple[str, str, str]:
        group_rank, ravel = len(self.group_shape), self.writer.ravel_index
        return ravel(index[:group_rank], self.group_shape), ravel(index[group_rank:-1], self.row_shape), index[-1]

    @override
    def get_weight_axes(self) -> tuple[tuple[int, ...], int, tuple[int, ...], str]:
        batch = self.rhs.rank - 2
        return tuple(range(batch)), batch + 1, (batch,), "ghjklm"[:batch] + "io"


class _IndexedContraction(MatMulContraction):
    def __init__(self, writer: KernelWriter) -> None:
        super().__init__(writer)
        self.lhs, self.depth_axis = writer.inputs[0], 1

    @override
    def emit_lhs_row(self, row: str) -> str:
        return self.writer.inputs[2].emit_element(self.writer.unravel_index(row, self.row_shape))

    @override
    def get_lhs_index(self, group: str, row: str, tap: Tap, depth: str) -> tuple[list[str], str]:
        return [row, depth], ""
