"""Histograms, channel ranges, and how values fit a quantizer or f16. Each accumulates in constant memory."""

import math

import numpy as np

from stridescope.accuracy.metrics import CHUNK_SIZE, compute_sqnr_db, find_regular_elements, round_significant
from stridescope.accuracy.quantizers import Quantizer
from stridescope.accuracy_records import ChannelRanges, HalfRecord, Histogram, QuantizerRecord
from stridescope.debug.error_metrics import LARGEST_F16, MASK_MAGNITUDE
from stridescope.ir.types import Array

_MAX_BIN_COUNT, _FINE_BIN_COUNT = 64, 512
_MAX_HISTOGRAM_SAMPLE_SIZE = 1 << 16
_MAX_CHANNEL_GROUP_COUNT = 96
_MAX_LISTED_OUTLIER_COUNT = 8
OUTLIER_FACTOR = 4
"""An outlier channel's magnitude exceeds the median channel's by this factor, which costs the others two bits."""
_F16_OVERFLOW_LIMIT, _F16_FLUSH_LIMIT, _F16_SMALLEST_NORMAL = 65520.0, 2.0**-25, 2.0**-14


def clear_irregular_elements(array: Array) -> tuple[Array, float, float]:
    """Return `array` in f32 with 0 for masks, NaN and infinity, and its minimum and maximum."""
    with np.errstate(all="ignore"):
        array = array.astype(np.float32, copy=False)
    minimum, maximum = float(array.min()), float(array.max())
    if -MASK_MAGNITUDE < minimum <= maximum < MASK_MAGNITUDE:
        return array, minimum, maximum
    return clear_irregular_elements(np.where(find_regular_elements(array), array, np.float32(0)))


class HistogramAccumulator:
    """When a sample exceeds the range, the range doubles and adjacent bins merge.

    The bins are finer than the record's, which then covers only the occupied part of the range.
    """

    def __init__(self) -> None:
        self._low, self._width = 0.0, 0.0
        self._counts = np.zeros((2, _FINE_BIN_COUNT), np.int64)

    def add_values(self, expected: Array, actual: Array, minimum: float, maximum: float) -> None:
        """The arrays are finite, and the range is that of `expected`."""
        stride = 1 + expected.size // _MAX_HISTOGRAM_SAMPLE_SIZE
        # A common factor with the shape would always sample the same channels.
        while math.gcd(stride, expected.size) > 1:
            stride += 1
        samples = expected.reshape(-1)[::stride], clear_irregular_elements(actual.reshape(-1)[::stride])[0]
        self._extend_range(min(minimum, float(samples[1].min())), max(maximum, float(samples[1].max())))
        for counts, sample in zip(self._counts, samples, strict=True):
            indices = ((sample - np.float64(self._low)) * (_FINE_BIN_COUNT / self._width)).astype(np.intp)
            counts += np.bincount(indices.clip(0, _FINE_BIN_COUNT - 1), minlength=_FINE_BIN_COUNT)

    def _extend_range(self, low: float, high: float) -> None:
        if not self._width:
            self._low, self._width = low, high - low or abs(low) or 1
        while low < self._low or high > self._low + self._width * (1 + 1e-9):
            merged = self._counts.reshape(2, -1, 2).sum(axis=2)
            is_extended_down = low < self._low
            self._counts = np.hstack([0 * merged, merged] if is_extended_down else [merged, 0 * merged])
            self._low, self._width = self._low - is_extended_down * self._width, 2 * self._width

    def build_record(self) -> Histogram:
        occupied = np.flatnonzero(self._counts.any(axis=0))
        start, stop = int(occupied[0]), int(occupied[-1]) + 1
        group_size, fine_width = -(-(stop - start) // _MAX_BIN_COUNT), self._width / _FINE_BIN_COUNT
        reference, candidate = np.add.reduceat(self._counts, range(start, stop, group_size), axis=1).tolist()
        low, high = (
            round_significant(self._low + index * fine_width) for index in (start, start + len(reference) * group_size)
        )
        return Histogram(low=low, high=high, reference=reference, candidate=candidate)


class ChannelAccumulator:
    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._ranges: tuple[Array, Array] | None = None
        self._is_valid = True

    def add_values(self, array: Array) -> None:
        self._is_valid &= array.ndim > 1
        if not self._is_valid:
            return
        self._axis %= array.ndim
        other_axes = tuple(axis for axis in range(array.ndim) if axis != self._axis)
        low, high = array.min(other_axes), array.max(other_axes)
        previous_low, previous_high = self._ranges or (low, high)
        # An axis whose size depends on the sample does not hold channels.
        self._is_valid = len(low) == len(previous_low) > 1
        if self._is_valid:
            self._ranges = np.minimum(low, previous_low), np.maximum(high, previous_high)

    def build_record(self) -> ChannelRanges | None:
        if not (self._is_valid and self._ranges):
            return None
        low, high = self._ranges
        magnitudes = np.maximum(-low, high)
        # After a ReLU, many channels may be 0 for every sample, and no scale affects those.
        median = float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else 0
        outliers = np.argsort(-magnitudes, kind="stable")[: np.count_nonzero(magnitudes > OUTLIER_FACTOR * median)]
        group_size = -(-len(low) // _MAX_CHANNEL_GROUP_COUNT)
        starts = np.arange(0, len(low), group_size)
        return ChannelRanges(
            axis=self._axis,
            count=len(low),
            group_size=group_size,
            low=[round_significant(value, 3) for value in np.minimum.reduceat(low, starts).tolist()],
            high=[round_significant(value, 3) for value in np.maximum.reduceat(high, starts).tolist()],
            outliers=outliers[:_MAX_LISTED_OUTLIER_COUNT].tolist(),
            outlier_count=len(outliers),
            max_to_median=round_significant(float(magnitudes.max()) / median, 3) if median else None,
        )


class QuantizerAccumulator:
    """Applies a quantizer to the reference's values, which separates its own noise from that of earlier layers."""

    def __init__(self, quantizer: Quantizer, channel_axis: int) -> None:
        self._quantizer = quantizer
        self._widest: Quantizer | None = None
        self._channels = ChannelAccumulator(channel_axis)
        self._is_level_used = np.zeros(quantizer.high - quantizer.low + 1, bool)
        self._element_count = self._clipped_count = 0
        self._signal_energy = self._noise_energy = self._clipping_energy = 0.0

    def add_values(self, array: Array, minimum: float, maximum: float) -> None:
        self._channels.add_values(array)
        quantizer = self._quantizer.calibrate(minimum, maximum)
        if self._widest is None or quantizer.scale.max() > self._widest.scale.max():
            self._widest = quantizer
        operands = [array.reshape(quantizer.shape or array.shape), quantizer.scale, quantizer.zero_point]
        flags: list = ["external_loop", "buffered"]
        chunks = np.nditer(operands, flags, op_dtypes=["f4"] * 3, casting="same_kind", buffersize=CHUNK_SIZE)
        with np.errstate(all="ignore"):
            for values, scale, zero_point in chunks:
                self._add_chunk(values, scale, zero_point)

    def _add_chunk(self, values: Array, scale: Array, zero_point: Array) -> None:
        low, high = self._quantizer.low, self._quantizer.high
        unclipped_levels = np.rint(values / scale + zero_point)
        # Unlike clip, these turn the NaN of a zero scale into a level.
        levels = np.fmin(np.fmax(unclipped_levels, low), high)
        errors = np.nan_to_num((levels - zero_point) * scale - values, copy=False)
        clipping_errors = errors[levels != unclipped_levels]
        self._is_level_used[(levels - low).astype(np.intp)] = True
        self._element_count += values.size
        self._clipped_count += int(np.count_nonzero(clipping_errors))
        self._signal_energy += float(values @ values)
        self._noise_energy += float(errors @ errors)
        self._clipping_energy += float(clipping_errors @ clipping_errors)

    def build_record(self) -> QuantizerRecord | None:
        if (quantizer := self._widest) is None:
            return None
        scale, zero_point = quantizer.scale, quantizer.zero_point
        limits = np.array([(level - zero_point) * scale for level in (quantizer.low, quantizer.high)])
        return QuantizerRecord(
            name=quantizer.name,
            dtype=quantizer.dtype,
            granularity=quantizer.granularity,
            is_dynamic=quantizer.is_dynamic,
            scale=round_significant(float(np.abs(scale).max())),
            min_scale=round_significant(float(np.abs(scale).min())),
            zero_point=round_significant(float(zero_point.min()) + 0, 5) if np.ptp(zero_point) < 1e-3 else None,
            range_low=round_significant(float(limits.min())),
            range_high=round_significant(float(limits.max())),
            level_count=len(self._is_level_used),
            levels_used=int(self._is_level_used.sum()),
            clipped_share=round_significant(self._clipped_count / self._element_count, 4),
            clipping_noise_share=round_significant(min(1, self._clipping_energy / (self._noise_energy or 1)), 4),
            sqnr_db=compute_sqnr_db(self._signal_energy, self._noise_energy),
            channels=self._channels.build_record(),
        )


class HalfAccumulator:
    def __init__(self) -> None:
        self._element_count = self._zero_count = self._overflow_count = self._flushed_count = self._subnormal_count = 0

    def add_values(self, array: Array) -> None:
        magnitudes = np.abs(array)
        self._element_count += array.size
        self._zero_count += int(np.count_nonzero(magnitudes == 0))
        self._overflow_count += int(np.count_nonzero(magnitudes >= _F16_OVERFLOW_LIMIT))
        self._flushed_count += int(np.count_nonzero(magnitudes <= _F16_FLUSH_LIMIT))
        self._subnormal_count += int(np.count_nonzero(magnitudes < _F16_SMALLEST_NORMAL))

    def build_record(self, max_magnitude: float) -> HalfRecord:
        nonzero_count = max(self._element_count - self._zero_count, 1)
        return HalfRecord(
            headroom=round_significant(LARGEST_F16 / max_magnitude, 4) if max_magnitude else None,
            overflow_share=round_significant(self._overflow_count / max(self._element_count, 1), 4),
            flushed_share=round_significant((self._flushed_count - self._zero_count) / nonzero_count, 4),
            subnormal_share=round_significant((self._subnormal_count - self._zero_count) / nonzero_count, 4),
        )
