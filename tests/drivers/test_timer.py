"""The resolution of a device's timer, and what a profile does when it is too coarse."""

import math

import numpy as np
import pytest

import stridescope
from drivers.samples import build_matmul_graph, create_device
from stridescope.runtime.opencl import profiling, timer
from support import get_device


def simulate_timer(tick_ns):
    """Return the times of commands that take 2 to 4 µs, as a timer with `tick_ns` reads them."""
    intervals = np.random.default_rng(0).uniform(2000, 4000, 72)
    return (np.cumsum(intervals) // tick_ns * tick_ns).astype(np.int64).reshape(-1, 2)


RESOLUTION_CASES = {
    "exact": (simulate_timer(1), 1, 1),
    "finer than reported": (simulate_timer(32), 1000, 32),
    "as reported": (simulate_timer(1000), 1000, 1000),
    "fractional tick": (simulate_timer(250 / 3), 83, 83),
    "coarser than reported": (simulate_timer(1024), 1, 1024),
    "coarser than the commands": (simulate_timer(50_000), 1, 50_000),
    "no tick during the probe": (simulate_timer(10_000_000), 1, math.inf),
    "constants": (np.tile([2, 3], (36, 1)), 0, math.inf),
}


@pytest.mark.parametrize(("times", "reported_ns", "expected_ns"), RESOLUTION_CASES.values(), ids=RESOLUTION_CASES)
def test_resolution_estimate(times, reported_ns, expected_ns):
    assert timer.estimate_resolution(times, reported_ns) == pytest.approx(expected_ns, abs=1)


def test_the_test_device_has_a_working_timer():
    assert not get_device().uses_host_clock


def create_device_with_timer(resolution_us):
    device = create_device()
    vars(device)["timer_resolution_us"] = resolution_us
    return device


@pytest.mark.parametrize(
    ("resolution_us", "times_us", "expected_text"),
    [(0.032, [0.1], None), (1, [4, 90], None), (1, [2, 90], "resolution of 1 µs, so node times below 4 µs")],
)
def test_times_of_a_few_ticks_get_a_notice(resolution_us, times_us, expected_text):
    notice = create_device_with_timer(resolution_us).describe_timer_limits(times_us)
    assert expected_text in notice if expected_text else notice is None


@pytest.mark.slow
@pytest.mark.parametrize(("resolution_us", "expected_text"), [(1000, "of 1,000 µs"), (math.inf, "no working timer")])
def test_the_host_clock_replaces_a_coarse_timer(monkeypatch, resolution_us, expected_text):
    monkeypatch.delattr(profiling, "read_event_times")
    report = stridescope.compile(build_matmul_graph(), create_device_with_timer(resolution_us)).report()
    [notice] = report["notices"]
    assert expected_text in notice
    assert "timed on the host" in notice
    assert all(node["time_us"] > 0 for node in report["nodes"] if node["launches"])
    assert min(report["timing"][phase] for phase in ("upload_ms", "kernels_ms", "download_ms")) > 0
