"""The time of each layer, recovered from the CPU plugin's performance counters.

A counter is the mean over all runs so far, the first included, rounded down to 1 µs. The time of run n is the
difference of two sums, and is therefore accurate to n µs.
"""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from stridescope.backends.openvino.runner import InferenceRequest
from stridescope.ir.types import Array

_MAX_COUNTER_COST_MS = 2e-4
"""A counter reads the clock twice."""
_MAX_OVERHEAD_SHARE = 0.01
_MIN_SAMPLE_COUNT = 5
_MAX_RUN_COUNT = 64
_MAX_RELATIVE_ERROR = 0.04
_MICROSECOND = timedelta(microseconds=1)


class LayerTime(NamedTuple):
    time_us: float
    """The median if `spread_us` is known, and otherwise the mean."""
    spread_us: float | None


def estimate_layer_time(running_means_us: Array, warm_up_count: int) -> LayerTime:
    """Return the time after the warm-up, given the counter at its end and after each later run."""
    run_numbers = warm_up_count + np.arange(len(running_means_us))
    # The fraction that a counter drops is 0 to (n - 1) / n.
    times_us = np.diff(running_means_us * run_numbers + (run_numbers - 1) / 2)
    samples_us = times_us[run_numbers[1:] <= _MAX_RELATIVE_ERROR * np.median(times_us)]
    if len(samples_us) < _MIN_SAMPLE_COUNT:
        return LayerTime(max(0.0, float(np.floor(times_us.mean()))), None)
    lower, median, upper = map(float, np.percentile(samples_us, [25, 50, 75]))
    return LayerTime(median, upper - lower)


def measure_layers(
    request: InferenceRequest, inputs: Mapping[str, Array], duration_seconds: float, reads_counters: bool
) -> tuple[dict[str, LayerTime] | None, float]:
    """Run `request`, which must be its model's only one, for about `duration_seconds` after a warm-up.

    Returns:
        The time by layer name if `reads_counters` is set, and the median latency in ms.
    """

    def read_counters() -> dict[str, int]:
        counters = request.request.get_profiling_info() if reads_counters else ()
        # A fused operation has an entry of 0, which may share its layer's name.
        return {entry.node_name: entry.real_time // _MICROSECOND for entry in counters if entry.real_time}

    if not request.run_count:
        request.run(inputs)
    warm_up_count, running_means_us = request.run_count, [read_counters()]
    latencies_ms: list[float] = []
    while not _has_enough_runs(latencies_ms, duration_seconds):
        start = time.perf_counter()
        request.run(inputs)
        latencies_ms.append((time.perf_counter() - start) * 1e3)
        running_means_us.append(read_counters())
    times = {
        name: estimate_layer_time(np.array([means_us.get(name, 0) for means_us in running_means_us]), warm_up_count)
        for name in set().union(*running_means_us)
    }
    return times if reads_counters else None, float(np.median(latencies_ms))


def is_overhead_negligible(layer_count: int, latency_ms: float) -> bool:
    """Return whether the counters of `layer_count` layers add too little to `latency_ms` to matter."""
    return layer_count * _MAX_COUNTER_COST_MS <= _MAX_OVERHEAD_SHARE * latency_ms


def _has_enough_runs(latencies_ms: list[float], duration_seconds: float) -> bool:
    """The runs continue past `duration_seconds` if those that a median needs end within twice that."""
    run_count, seconds = len(latencies_ms), sum(latencies_ms) / 1e3
    if 0 < run_count < _MIN_SAMPLE_COUNT and seconds / run_count * _MIN_SAMPLE_COUNT < 2 * duration_seconds:
        return False
    return run_count >= _MAX_RUN_COUNT or seconds > duration_seconds
