"""2-D slices and statistics of a tensor, for display."""

import numpy as np

from stridescope.debug.records import SliceSpec, TensorSlice, TensorStatistics
from stridescope.ir.types import Array
from stridescope.reports.formatting import get_axis_name

MAX_SLICE_SIZE = 512
_BIN_COUNT = 64
_CHUNK_SIZE = 1 << 22


class TensorSlicer:
    """Resolves a SliceSpec for one tensor shape. Axes and positions that are out of range are replaced or clamped."""

    def __init__(self, shape: tuple[int, ...], spec: SliceSpec) -> None:
        self._rank = len(shape)
        self._shape = shape = (1,) * (2 - len(shape)) + shape
        axes = spec.axes
        if axes is None or axes[0] == axes[1] or not all(0 <= axis < len(shape) for axis in axes):
            row_axis, column_axis = sorted(sorted(range(len(shape)), key=lambda axis: shape[axis] > 1)[-2:])
            axes = row_axis, column_axis
        self._axes = axes
        self._sizes = [min(size, MAX_SLICE_SIZE if axis in axes else 1) for axis, size in enumerate(shape)]
        index = spec.position if len(spec.position) == len(shape) else (0,) * len(shape)
        self._index = [
            max(min(start, end - length), 0) for start, end, length in zip(index, shape, self._sizes, strict=True)
        ]

    @property
    def region(self) -> tuple[slice, ...]:
        """The slice along each axis of the tensor."""
        slices = [slice(start, start + size) for start, size in zip(self._index, self._sizes, strict=True)]
        return tuple(slices[len(slices) - self._rank :])

    def reshape_to_2d(self, region_values: Array) -> Array:
        """Return a copy of `region_values`, which is `tensor[self.region]`, as rows and columns."""
        if not region_values.size:
            return region_values.reshape(0, 0)
        row_count, column_count = (self._sizes[axis] for axis in self._axes)
        return (
            np.moveaxis(region_values.reshape(self._sizes), self._axes, (0, 1)).reshape(row_count, column_count).copy()
        )

    def build_slice(
        self,
        node_id: str,
        region_values: Array,
        statistics: TensorStatistics,
        note: str,
        labels: list[str] | None = None,
    ) -> TensorSlice:
        labels = labels or [get_axis_name(axis, self._rank) for axis in range(self._rank)]
        return TensorSlice(
            node=node_id,
            dtype=str(region_values.dtype),
            shape=list(self._shape),
            labels=[""] * (len(self._shape) - self._rank) + labels,
            axes=self._axes,
            index=self._index,
            values=self.reshape_to_2d(region_values),
            own=None,
            statistics=statistics,
            note=note,
        )


def slice_host_array(node_id: str, array: Array, spec: SliceSpec, note: str = "As captured.") -> TensorSlice:
    """Return a slice of an array that is already in host memory."""
    slicer = TensorSlicer(array.shape, spec)
    return slicer.build_slice(node_id, array[slicer.region], compute_statistics(array), note)


def label_final_plan(tensor_slice: TensorSlice) -> TensorSlice:
    """Add a note that the value comes from the final plan, for display while an earlier pass is selected."""
    return tensor_slice | {"note": f"From the final plan, not from this pass. {tensor_slice['note']}".strip()}


def compute_statistics(array: Array) -> TensorStatistics:
    flat = array.reshape(-1)
    finite = flat[np.isfinite(flat)] if array.dtype.kind == "f" else flat
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    # Values are scaled to a magnitude of at most 1, so that neither the range nor the squares overflow.
    scale, counts, total, squares = max(abs(low), abs(high)) or 1, np.zeros(_BIN_COUNT, np.int64), 0.0, 0.0
    for start in range(0, finite.size, _CHUNK_SIZE):
        chunk = finite[start : start + _CHUNK_SIZE].astype(np.float64) / scale - low / scale
        counts += np.histogram(chunk, _BIN_COUNT, (0, high / scale - low / scale or 1))[0]
        total, squares = total + chunk.sum(), squares + float(chunk @ chunk)
    mean, nan_count = total / max(finite.size, 1), int(np.count_nonzero(flat != flat))
    return TensorStatistics(
        count=flat.size,
        nan=nan_count,
        infinite=flat.size - finite.size - nan_count,
        zeros=flat.size - int(np.count_nonzero(flat)),
        low=low,
        high=high,
        mean=float((mean + low / scale) * scale),
        deviation=float(max(squares / max(finite.size, 1) - mean**2, 0) ** 0.5 * scale),
        histogram=counts.tolist(),
    )
