"""End-to-end latency, from input arrays to output arrays in host memory."""

import time
from collections.abc import Callable
from typing import NamedTuple

from stridescope.document import BenchmarkResult
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.runtime.input_generator import find_dynamic_dims
from stridescope.runtime.timing import compute_median_iqr, iterate_runs, measure_milliseconds
from stridescope.session.session import Session
from stridescope.session.streaming import run_stepwise, stream_metadata

BENCHMARK_SECONDS = 2.0
_MAX_RUN_COUNT = 10_000


class Latency(NamedTuple):
    median_ms: float
    iqr_ms: float
    run_count: int


def run_benchmark(session: Session) -> ProgressGenerator[BenchmarkResult]:
    """Yield the messages of `stream_metadata`, and return the warm-up time and the latency after warm-up."""
    run = yield from stream_metadata(session)
    plan, inputs = run
    start = time.perf_counter()
    yield from run_stepwise(run)
    warm_up_ms = (time.perf_counter() - start) * 1e3
    yield ProgressMessage("Timing")
    plan.run(inputs)
    median_ms, iqr_ms, run_count = measure_latency(lambda: plan.run(inputs), BENCHMARK_SECONDS)
    dim_sizes = plan.bind_inputs(inputs).sizes.values
    return BenchmarkResult(
        median_ms=median_ms,
        spread_ms=iqr_ms,
        runs=run_count,
        warm_up_ms=warm_up_ms,
        device=plan.device.name,
        dims={name: dim_sizes[name] for name in find_dynamic_dims(plan.graph)},
    )


def measure_latency(run_inference: Callable[[], object], seconds: float) -> Latency:
    """Call `run_inference` repeatedly for `seconds`, and at least three times."""
    times_ms = [measure_milliseconds(lambda _: run_inference()) for _ in iterate_runs(seconds, _MAX_RUN_COUNT)]
    median_ms, iqr_ms = compute_median_iqr(times_ms)
    return Latency(float(median_ms), float(iqr_ms), len(times_ms))
