"""Timing a model: end-to-end latency, and each node's time within profiled runs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import final

import numpy as np

from stridescope.document import Timing
from stridescope.runtime.executor import Trace

type RunFunction = Callable[[Trace | None], object]
_MIN_RUN_COUNT = 3


@final
@dataclass(frozen=True)
class Measurement:
    timing: Timing
    nodes: dict[str, tuple[float, float, float]]
    """Each node's median start, median duration and IQR of the duration, in microseconds."""


def measure_milliseconds(run: RunFunction, trace: Trace | None = None) -> float:
    start = time.perf_counter()
    run(trace)
    return (time.perf_counter() - start) * 1e3


def iterate_runs(seconds: float, max_count: int) -> Iterator[int]:
    end = time.perf_counter() + seconds
    for count in range(max_count):
        if count >= _MIN_RUN_COUNT and time.perf_counter() > end:
            return
        yield count


def compute_median_iqr(values: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the median and the interquartile range along the first axis."""
    low, median, high = np.percentile(np.asarray(values), [25, 50, 75], axis=0)
    return median, high - low


def measure_runs(run: RunFunction, seconds: float = 0.6) -> Measurement:
    """Time a model. Unprofiled and profiled runs alternate, so that both see the same system load.

    Args:
        run: Runs the model once, profiling into the trace if it receives one.
        seconds: The time budget after one warm-up run. There are 3 to 25 runs of each kind.

    Returns:
        The medians over the runs.
    """
    warm_up = measure_milliseconds(run)
    latencies, profiled_latencies, traces = [], [], []
    for _ in iterate_runs(seconds, 25):
        latencies.append(measure_milliseconds(run))
        traces.append(Trace())
        profiled_latencies.append(measure_milliseconds(run, traces[-1]) - traces[-1].readback_us / 1e3)
    node_ids = list(traces[0].spans)
    spans, iqrs = compute_median_iqr(
        np.array([[trace.spans[node_id] for node_id in node_ids] for trace in traces]).reshape(len(traces), -1, 2)
    )
    upload, download, busy = (
        np.median([(trace.upload_us, trace.download_us, trace.busy_us) for trace in traces], axis=0) / 1e3
    ).tolist()
    latency, latency_iqr = compute_median_iqr(latencies)
    kernels = float(spans[:, 1].sum()) / 1e3
    gaps = max(busy - upload - download - kernels, 0)
    host = max(float(np.median(profiled_latencies)) - busy, 0)
    timing = Timing(
        runs=len(latencies),
        warm_up_ms=warm_up,
        latency_ms=float(latency),
        latency_spread_ms=float(latency_iqr),
        profiled_ms=upload + kernels + gaps + download + host,
        upload_ms=upload,
        kernels_ms=kernels,
        gaps_ms=gaps,
        download_ms=download,
        host_ms=host,
    )
    rows = np.column_stack([spans, iqrs[:, 1]]).round(3).tolist()
    return Measurement(timing, dict(zip(node_ids, map(tuple, rows), strict=True)))
