"""Error metrics that accumulate over samples in constant memory."""

import math
from dataclasses import dataclass

import numpy as np

from stridescope.accuracy_records import MAX_SQNR_DB, ErrorMetrics
from stridescope.debug.error_metrics import MASK_MAGNITUDE
from stridescope.ir.types import Array

CHUNK_SIZE = 1 << 16
"""Temporary arrays of this size stay in the cache, and sums of this many f32 terms are accurate."""
_F32_SAFE_ENERGY_RANGE = 1e-20, 1e25
_MAX_ERROR = float(np.finfo(np.float32).max)


def compute_sqnr_db(signal_energy: float, noise_energy: float) -> float:
    if noise_energy == 0:
        return MAX_SQNR_DB
    ratio = signal_energy / noise_energy
    return round(min(max(10 * math.log10(ratio), -MAX_SQNR_DB), MAX_SQNR_DB), 3) if ratio > 0 else -MAX_SQNR_DB


def round_significant(value: float, digit_count: int = 6) -> float:
    """Shorten a stored number, and make it finite."""
    return float(f"{min(max(value, -_MAX_ERROR), _MAX_ERROR):.{digit_count}g}") if value == value else _MAX_ERROR


def find_regular_elements(array: Array) -> Array:
    """Return the mask of the elements that are neither NaN, infinite, nor the fill value of an attention mask."""
    return np.abs(array) < np.float64(MASK_MAGNITUDE)


@dataclass
class ErrorAccumulator:
    """Sums over the elements that are regular in the reference. Masks would hide the error of all other elements."""

    signal_energy: float = 0
    noise_energy: float = 0
    correlation: float = 0
    """The sum of the products of the reference and the error."""
    max_abs_error: float = 0

    def add_values(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self.noise_energy = self.max_abs_error = math.inf
            return
        expected, actual = expected.reshape(-1), actual.reshape(-1)
        dtype = np.result_type(expected, actual, np.float32)
        with np.errstate(all="ignore"):
            for start in range(0, expected.size, CHUNK_SIZE):
                self._add_chunk(*(x[start : start + CHUNK_SIZE].astype(dtype, copy=False) for x in (expected, actual)))

    def _add_chunk(self, expected: Array, actual: Array) -> None:
        errors = actual - expected
        signal_energy, noise_energy = float(expected @ expected), float(errors @ errors)
        low, high = _F32_SAFE_ENERGY_RANGE
        if not (low < signal_energy < high and noise_energy < high):
            is_regular = find_regular_elements(expected)
            expected = expected[is_regular].astype(np.float64)
            errors = np.nan_to_num(actual[is_regular] - expected, nan=np.inf, posinf=np.inf, neginf=np.inf)
            signal_energy, noise_energy = float(expected @ expected), float(errors @ errors)
        self.signal_energy += signal_energy
        self.noise_energy += noise_energy
        self.correlation += float(expected @ errors)
        self.max_abs_error = max(self.max_abs_error, float(errors.max(initial=0)), -float(errors.min(initial=0)))

    @property
    def sqnr_db(self) -> float:
        return compute_sqnr_db(self.signal_energy, self.noise_energy)

    @property
    def gain(self) -> float:
        is_defined = self.signal_energy > 0 and math.isfinite(self.noise_energy)
        return 1 + self.correlation / self.signal_energy if is_defined else 1

    def build_record(self) -> ErrorMetrics:
        actual_energy = self.signal_energy + 2 * self.correlation + self.noise_energy
        cosine = float(self.noise_energy == 0)
        if 0 < (energy_product := self.signal_energy * actual_energy) < math.inf:
            cosine = min(max((self.signal_energy + self.correlation) / math.sqrt(energy_product), -1), 1)
        return ErrorMetrics(
            sqnr_db=self.sqnr_db, cosine=round(cosine, 9), max_abs_error=round_significant(self.max_abs_error)
        )
