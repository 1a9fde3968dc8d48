"""Timing a queue's commands: with the device's timer, or with the host's clock if that timer is too coarse."""

import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyopencl as cl

from stridescope.runtime.executor import Trace
from stridescope.runtime.opencl.arguments import KernelLaunch
from stridescope.runtime.opencl.timer import read_event_times


class Profiler:
    """Records one segment's uploads, kernels and downloads, in that order."""

    def __init__(self, queue: cl.CommandQueue, uses_host_clock: bool) -> None:
        self._queue, self._uses_host_clock = queue, uses_host_clock
        self._host_times: list[int] = []
        self._read_host_clock()

    def enqueue_launches(self, launches: Sequence[KernelLaunch]) -> list[cl.Event]:
        events = []
        for launch in launches:
            self._read_host_clock()
            events.append(launch.enqueue_profiled(self._queue))
        self._read_host_clock()
        return events

    def record_trace(
        self,
        trace: Trace,
        launches: Sequence[KernelLaunch],
        uploads: list[cl.Event],
        kernels: list[cl.Event],
        downloads: list[cl.Event],
    ) -> None:
        """Add the times to `trace`, once the queue has finished."""
        self._read_host_clock()
        readback_start = time.perf_counter()
        if self._uses_host_clock:
            times, upload_count = np.array(list(pairwise(self._host_times))), 1
        else:
            times, upload_count = read_event_times((*uploads, *kernels, *downloads)), len(uploads)
        if not len(times):
            return
        starts = (trace.busy_us + (times[:, 0] - times[0, 0]) / 1e3).tolist()
        durations = ((times[:, 1] - times[:, 0]) / 1e3).tolist()
        trace.upload_us += sum(durations[:upload_count])
        trace.download_us += sum(durations[upload_count + len(kernels) :])
        trace.busy_us = starts[-1] + durations[-1]
        for position, launch in enumerate(launches, upload_count):
            start = starts[position]
            for step, fraction in zip(launch.steps, launch.read_time_fractions(self._queue), strict=True):
                trace.add_span(step.node.id, start, fraction * durations[position])
                start += fraction * durations[position]
        trace.readback_us += (time.perf_counter() - readback_start) * 1e6

    def _read_host_clock(self) -> None:
        if self._uses_host_clock:
            self._queue.finish()
            self._host_times.append(time.perf_counter_ns())
