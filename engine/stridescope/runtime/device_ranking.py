"""Ordering devices by kind and then by measured speed. A device is measured only if another one of its kind works."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from stridescope.errors import InputError
from stridescope.files import write_bytes
from stridescope.runtime.device import Device, DeviceTier

_MIN_GPU_SPEEDUP, _MIN_CPU_SPEEDUP = 1.25, 3
"""A device overtakes an earlier one only by this factor. Other processes can halve the speed measured on a CPU."""


def rank_devices(devices: Iterable[Device]) -> Iterator[Device]:
    """Yield `devices`, which are sorted by tier, best first. A tier is measured only when it is reached."""
    for tier, group in groupby(devices, lambda device: device.tier):
        members = list(group)
        # Identical devices share their cache files.
        if len(members) == 1 or len({device.tuning_path for device in members}) == 1:
            yield from members
            continue
        working = [device for device in members if device.probe_error is None]
        min_speedup = _MIN_GPU_SPEEDUP if tier < DeviceTier.CPU else _MIN_CPU_SPEEDUP
        speeds = {device: _get_gflops(device) if len(working) > 1 else 0 for device in working}
        while speeds:
            max_speed = max(speeds.values())
            yield (best := next(device for device, speed in speeds.items() if speed * min_speedup >= max_speed))
            del speeds[best]
        yield from (device for device in members if device not in working)


def _get_gflops(device: Device) -> float:
    """Return the speed that is stored for the device and its driver, or else measure and store it."""
    path = device.tuning_path.with_suffix(".gflops")
    with suppress(OSError, ValueError):
        if (gflops := float(path.read_bytes())) > 0:
            return gflops
    gflops = device.measure_gflops()
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, str(gflops).encode())
    return gflops
