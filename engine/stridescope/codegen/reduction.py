"""Kernels that reduce rows: reductions, softmax and normalization. They share the macros in `reduction.cl`."""

from dataclasses import dataclass
from typing import Any, NamedTuple, override

from stridescope.codegen.accessor import Lanes, get_c_type
from stridescope.codegen.kernel import KernelGenerator, estimate_tile_size, select_lanes
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.writer import VECTOR_TYPES, KernelWriter
from stridescope.ir import dims
from stridescope.ir.types import is_integer
from stridescope.ops.rows import Reduce, RowOp
from stridescope.target import Target, floor_to_power_of_two

_MIN_SHUFFLE_WIDTH = 8
_MIN_WIDE_LENGTH = 1 << 15
_MIN_GROUP_SIZE = 128
_MAX_ADJACENT_VECTOR_COUNT = 4
"""In f16, these fill one 32-byte memory sector."""
_MAX_NARROW_GROUP_LENGTH = 1 << 12
"""If a work-group reads more vectors across rows, it is faster standalone with 1024 work-items."""


class _RowPlan(NamedTuple):
    lanes: Lanes
    thread_count: int
    """The work-items that share a row."""
    stride: int = 1
    """The distance between their local ids. Those in between take the adjacent rows."""


def _plan_across_rows(lanes: Lanes, length: int, row_count: int, target: Target) -> _RowPlan:
    """For rows that are interleaved in memory, as in a global pool with the channels innermost."""
    vector_count = max(row_count // lanes.width, 1)
    adjacent_count = min(floor_to_power_of_two(4 * vector_count // (3 * target.units)), _MAX_ADJACENT_VECTOR_COUNT)
    is_wide = target.has_tensor_cores and adjacent_count * length > _MAX_NARROW_GROUP_LENGTH
    max_group_size = min(1024 if is_wide else 256, target.group_size)
    # Each work-item takes about four vectors, unless fewer work-items already fill the device.
    limits = (length // 2, 1024 * target.units // vector_count, max_group_size // adjacent_count)
    thread_count = floor_to_power_of_two(min(limits))
    return _RowPlan(lanes, thread_count, max(adjacent_count, min(_MIN_GROUP_SIZE, target.group_size) // thread_count))


def _get_accumulator_type(spec: KernelSpec) -> str:
    """The mean of integers fits their type even where their sum does not."""
    dtype = spec.inputs[0].dtype
    is_integer_mean = isinstance(spec.op, Reduce) and spec.op.kind == "mean" and is_integer(dtype)
    return get_c_type(f"{dtype[0]}64" if is_integer_mean else dtype)


@dataclass(frozen=True)
class ReductionKernel(KernelGenerator):
    def _plan_row(self, spec: KernelSpec, target: Target) -> _RowPlan:
        assert isinstance(spec.op, RowOp)
        source = spec.inputs[0]
        axis, shape = source.layout.inner_axis, source.layout.shape
        if not target.is_gpu:
            is_vectorized = axis is not None and source.dtype in VECTOR_TYPES
            lanes = select_lanes(axis, shape[axis], target) if is_vectorized and axis is not None else Lanes(1, axis)
            return _RowPlan(lanes, 1)
        length = estimate_tile_size(dims.product(shape[a] for a in spec.op.axes))
        row_count = estimate_tile_size(dims.product(size for a, size in enumerate(shape) if a not in spec.op.axes))
        if axis is not None and axis not in spec.op.axes and source.dtype in VECTOR_TYPES:
            # Vectors would leave most compute units without a row.
            lanes = select_lanes(axis, shape[axis], target) if row_count > target.units else Lanes(1, axis)
            return _plan_across_rows(lanes, length, row_count, target)
        has_many_rows = row_count >= 64 * target.units
        # Each work-item takes about four elements, unless one work-item per row already fills the device.
        thread_count = 1 if has_many_rows and (axis not in spec.op.axes or length <= 32) else max(length // 4, 1)
        is_along_row = axis is not None and axis in spec.op.axes and source.dtype in VECTOR_TYPES
        lanes = select_lanes(axis, shape[axis], target) if is_along_row and axis is not None else Lanes(1, axis)
        if target.has_tensor_cores and lanes.width > 1 and thread_count > _MIN_SHUFFLE_WIDTH:
            # A warp sums without barriers, and fewer work-items per row let all rows run at once.
            concurrent_count = 1 << max((256 * target.units // max(row_count, 1)).bit_length() - 1, 0)
            thread_count = max(min(thread_count, concurrent_count, 32), -(-length // 32), _MIN_SHUFFLE_WIDTH)
        # A few very long rows, as in group normalization, occupy only a few compute units.
        is_wide = (
            target.has_tensor_cores and lanes.width > 1 and row_count <= target.units and length >= _MIN_WIDE_LENGTH
        )
        return _RowPlan(lanes, min(1 << (thread_count - 1).bit_length(), 1024 if is_wide else 256, target.group_size))

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        lanes, thread_count, _ = self._plan_row(spec, target)
        if thread_count > 1:
            return f"{thread_count} work-items share each row."
        return f"Vectors of {lanes.width} along axis {lanes.axis}." if lanes.width > 1 else "One work-item per row."

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        assert isinstance(writer.op, RowOp)
        lanes, thread_count, stride = self._plan_row(writer.spec, writer.target)
        min_group_size = min(_MIN_GROUP_SIZE, writer.target.group_size) if writer.target.is_gpu else 1
        layout = writer.inputs[0].tensor.layout
        nesting = sorted((a for a in layout.format.order if layout.shape[a] != 1), key=lambda a: a == lanes.axis)
        steps = [
            dims.ceil_divide(size, lanes.width) if a == lanes.axis else size for a, size in enumerate(layout.shape)
        ]
        return {
            "x": writer.inputs[0],
            "accumulator_type": _get_accumulator_type(writer.spec),
            "lanes": lanes,
            "is_along_row": lanes.axis in writer.op.axes,
            "thread_count": thread_count,
            "stride": stride,
            "group_size": max(thread_count * stride, min_group_size),
            "index": [f"i{axis}" if size != 1 else "0" for axis, size in enumerate(layout.shape)],
            "outer_axes": {axis: steps[axis] for axis in nesting if axis not in writer.op.axes},
            "reduced_axes": {axis: steps[axis] for axis in nesting if axis in writer.op.axes},
            "length": dims.product(layout.shape[axis] for axis in writer.op.axes),
        }
