"""Elementwise error metrics."""

from typing import NamedTuple

import numpy as np

from stridescope.debug.records import NON_FINITE_ERROR
from stridescope.ir.types import Array

MASK_MAGNITUDE = 1e30
"""Attention masks use the lowest finite value for minus infinity, and that value differs between dtypes."""
LARGEST_F16 = float(np.finfo(np.float16).max)
F32_TOLERANCE, F16_TOLERANCE, OUTPUT_TOLERANCE = 1e-4, 1e-3, 1e-3
"""Relative tolerances. F16_TOLERANCE is one unit in the last place."""
_CLUSTER_GAP = 7
"""The number of consecutive unused binary exponents that separates two clusters of magnitudes."""
_LOWEST_PROBABILITY = 2.0**-14
_EXPONENT_COUNT = 256


class CheckResult(NamedTuple):
    error: float
    mismatch: str | None = None
    """A description with the number of mismatched elements and the largest mismatch. None if the check passes."""


def compute_scale(expected: Array) -> Array:
    """Return, for each element, the median magnitude of its cluster, rounded down to a power of two.

    The scale keeps a sum that cancels from having a large relative error. Masks and outliers form clusters of their
    own, so they do not raise the scale of the other elements, whatever their proportion.
    """
    with np.errstate(over="ignore"):
        exponents = (expected.astype(np.float32, copy=False).view(np.uint32) >> 23).astype(np.uint8)
    counts = np.bincount(exponents.ravel(), minlength=_EXPONENT_COUNT)
    used = np.flatnonzero(counts[1:-1]) + 1
    scales = np.ones(_EXPONENT_COUNT, np.float32)
    clusters = np.split(used, np.flatnonzero(np.diff(used) > _CLUSTER_GAP) + 1) if used.size else []
    scale, size = 1.0, 0
    for cluster in reversed(clusters):
        totals = counts[cluster].cumsum()
        median = 2.0 ** (cluster[np.searchsorted(totals, totals[-1] / 2)] - 127)
        # Among many sums, one or two may cancel almost entirely by chance. They keep the scale of the cluster above.
        if totals[-1] > 2 or size * median / scale < _LOWEST_PROBABILITY:
            scale, size = median, totals[-1]
        scales[cluster] = scale
    # Zero belongs to no cluster.
    scales[0] = min(scales[used[counts[used].argmax()]], 1) if used.size else 1
    return np.asarray(scales[exponents])


def compute_differences(actual: Array, expected: Array) -> Array:
    """Return `|actual - expected|`: 0 where both are the same NaN, infinity or mask, and infinite where only one is."""
    dtype = np.result_type(actual, expected, np.float32)
    with np.errstate(all="ignore"):
        differences = np.asarray(np.abs(np.subtract(actual, expected, dtype=dtype)))
        if not differences.max(initial=0) < MASK_MAGNITUDE / 2:
            is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            if actual.dtype == np.float16:
                is_masked = np.abs(expected.astype(dtype)) >= MASK_MAGNITUDE
                is_same |= is_masked & (np.abs(actual) >= LARGEST_F16) & (np.sign(actual) == np.sign(expected))
            differences = np.where(is_same, 0, np.where(np.isnan(differences), np.inf, differences))
    return differences


def compute_errors(actual: Array, expected: Array, scale: Array) -> Array:
    """Return `|actual - expected| / (|expected| + scale)` for each element, at most HOPELESS."""
    differences = compute_differences(actual, expected)
    with np.errstate(all="ignore"):
        return np.where(differences == 0, 0, np.fmin(differences / (np.abs(expected) + scale), NON_FINITE_ERROR))


def compute_error(actual: Array, expected: Array) -> float:
    """Return the largest error of any element or, for integers and booleans, the fraction of elements that differ."""
    if actual.shape != expected.shape:
        return NON_FINITE_ERROR
    if not actual.size:
        return 0.0
    if actual.dtype.kind != "f":
        return float(np.mean(actual != expected))
    return float(compute_errors(actual, expected, compute_scale(expected)).max())


def is_mostly_wrong(actual: Array, expected: Array, tolerance: float) -> bool:
    """Whether more than half of the elements have an error above `tolerance`."""
    errors = compute_errors(actual, expected, compute_scale(expected))
    return bool(np.count_nonzero(errors > tolerance) > errors.size / 2)


def describe_mismatch(actual: Array, expected: Array, excess: Array) -> str | None:
    """`excess` is 0 at the elements that pass, and largest at the worst element. Return None if all pass."""
    if not (count := np.count_nonzero(excess)):
        return None
    index = np.unravel_index(excess.argmax(), excess.shape)
    actual_text, expected_text = (
        f"{array[index].item():.7g}" if array.dtype.kind == "f" else array[index].item() for array in (actual, expected)
    )
    return (
        f"{count:,} of {excess.size:,} elements differ; at {list(map(int, index))} "
        f"it has {actual_text}, not {expected_text}"
    )


def describe_shape_mismatch(actual: Array, expected: Array) -> str:
    return f"the shape is {list(actual.shape)}, not {list(expected.shape)}"


def has_no_finite_value(array: Array) -> bool:
    return array.size > 0 and not np.isfinite(array).any()
