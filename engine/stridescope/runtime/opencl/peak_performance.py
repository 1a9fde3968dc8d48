"""Measuring a device's peak arithmetic throughput and memory bandwidth."""

import math
import time

import numpy as np
import pyopencl as cl

from stridescope.codegen.writer import render_prelude, render_template
from stridescope.document import PeakPerformance
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from stridescope.runtime.opencl.invoker_cache import create_kernel
from stridescope.target import Target

_ACCUMULATOR_COUNT, _ITERATION_COUNT, _COPIED_BYTES = 12, 4096, 1 << 27
_MIN_ESTIMATE_SECONDS, _MAX_ESTIMATE_ITEM_COUNT = 0.002, 1 << 22


def _get_launch_shape(target: Target) -> tuple[int, int, int]:
    """Return the vector width, the vectors that a work-item copies, and the work-group size."""
    return (1, 1, min(256, target.group_size)) if target.is_gpu else (target.lanes, 1024, 1)


def _build_program(device: OpenclDeviceBase) -> cl.Program:
    width, span, _ = _get_launch_shape(device.target)
    source = render_template(
        "peak_performance.cl", width=width, chains=_ACCUMULATOR_COUNT, rounds=_ITERATION_COUNT, span=span
    )
    return device.build_program(f"{render_prelude(device.target)}\n{source}")


def _count_flops(item_count: int, width: int) -> int:
    return item_count * _ACCUMULATOR_COUNT * _ITERATION_COUNT * width * 2


def estimate_gflops(device: OpenclDeviceBase) -> float:
    """Return the arithmetic speed by the host's clock. The launch grows only until it can be timed."""
    width, _, group_size = _get_launch_shape(device.target)
    kernel, queue = create_kernel(_build_program(device), "arithmetic"), cl.CommandQueue(device.context)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    operands = cl.Buffer(device.context, flags, hostbuf=np.full(_ACCUMULATOR_COUNT * width, 0.5, np.float32))
    item_count = device.target.units * group_size
    while True:
        results = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 4 * width * item_count)
        seconds = math.inf
        for _ in range(5):
            start = time.perf_counter()
            kernel(queue, (item_count,), (group_size,), operands, results).wait()
            seconds = min(seconds, time.perf_counter() - start)
        if seconds >= _MIN_ESTIMATE_SECONDS or item_count >= _MAX_ESTIMATE_ITEM_COUNT:
            return _count_flops(item_count, width) / seconds / 1e9
        item_count *= 4


def measure_peak_performance(device: OpenclDeviceBase) -> PeakPerformance:
    target, program = device.target, _build_program(device)
    width, span, group_size = _get_launch_shape(target)
    queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    size = min(_COPIED_BYTES * (4 if target.is_gpu else 1), device.max_allocation_bytes) >> 20 << 20
    buffers = [cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size) for _ in range(2)]
    cl.enqueue_fill_buffer(queue, buffers[0], np.array(0.5, np.float32), 0, size)

    def measure_nanoseconds(name: str, item_count: int) -> int:
        kernel = create_kernel(program, name)
        durations = []
        for _ in range(5):
            start = time.perf_counter_ns()
            event = kernel(queue, (item_count,), (group_size,), *buffers)
            queue.finish()
            host_duration = time.perf_counter_ns() - start
            durations.append(host_duration if device.uses_host_clock else event.profile.end - event.profile.start)
        return max(min(durations), 1)

    item_count = target.units * group_size * (32 if target.is_gpu else 256)
    return PeakPerformance(
        gflops=_count_flops(item_count, width) / measure_nanoseconds("arithmetic", item_count),
        gbytes_per_s=2 * size / measure_nanoseconds("traffic", size // 16 // span),
    )
