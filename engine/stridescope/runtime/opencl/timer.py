"""Reading a device's timer, and measuring its resolution."""

import math
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from stridescope.ir.types import Array

MAX_RESOLUTION_US = 20.0
"""About the cost of waiting for a launch. With a coarser timer, the host's clock is the more accurate one."""
_PROBE_SIZES = [256 << index % 12 for index in range(36)]
"""The fills differ in size, so that their durations differ by multiples of a tick."""


def measure_timer_resolution(context: cl.Context) -> float:
    """Return the timer's resolution in microseconds, or infinity if it does not work.

    CL_DEVICE_PROFILING_TIMER_RESOLUTION alone is unreliable: drivers report a constant.
    """
    try:
        queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, max(_PROBE_SIZES))
        events = [cl.enqueue_fill_buffer(queue, buffer, np.zeros(1, np.int32), 0, size) for size in _PROBE_SIZES]
        queue.finish()
        return estimate_resolution(read_event_times(events), context.devices[0].profiling_timer_resolution) / 1e3
    except cl.Error:
        return math.inf


def estimate_resolution(times: Array, reported_ns: int) -> float:
    """Return a timer's resolution in nanoseconds, from the start and end `times` of consecutive commands."""
    if times[-1, 0] <= times[0, 0]:
        return math.inf
    durations = times[:, 1] - times[:, 0]
    steps = np.concatenate([np.diff(np.unique(times)), np.diff(np.unique(durations))])
    # A tick that is not a whole number of nanoseconds gives differences of 1 between equal durations.
    observed_ns = float(min(steps[steps > 1], default=math.inf))
    tick_counts = durations / observed_ns
    # Unless every duration is a multiple of it, the smallest step is only an upper bound.
    is_tick = np.allclose(tick_counts, tick_counts.round(), rtol=0, atol=0.05)
    return observed_ns if is_tick else min(observed_ns, max(reported_ns, 1))


def read_event_times(events: Sequence[cl.Event]) -> Array:
    """Return the start and end of each finished command, in nanoseconds."""
    return np.array([(event.profile.start, event.profile.end) for event in events], np.int64).reshape(-1, 2)
