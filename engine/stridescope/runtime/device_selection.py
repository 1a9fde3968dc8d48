"""Listing the devices, and choosing the best one that works."""

from functools import cache

from stridescope.errors import DeviceError
from stridescope.options import DeviceLike
from stridescope.runtime.device import REFERENCE, Device
from stridescope.runtime.device_ranking import rank_devices
from stridescope.runtime.opencl import forking
from stridescope.runtime.opencl.discovery import find_opencl_devices
from stridescope.runtime.opencl.drivers import get_setup_advice


@cache
def list_devices() -> tuple[Device, ...]:
    """Return every device, sorted by tier. `rank_devices` orders those of one tier."""
    return (*find_opencl_devices(), REFERENCE)


def choose_device(requested: str | DeviceLike | None) -> tuple[Device, list[str]]:
    """Choose the best working device that matches `requested`.

    Args:
        requested: A device, an id, a kind ("cpu" or "gpu"), part of a name, or None for any device.

    Returns:
        The device, and a notice for each device or feature that was skipped.

    Raises:
        DeviceError: No device matches, or no matching device works.
    """
    if isinstance(requested, Device):
        return requested, []
    if not isinstance(requested, str | None):
        raise DeviceError(f"device must be an id or part of a name, not {requested!r}")
    if requested == REFERENCE.id:
        return REFERENCE, []
    forking.check_not_forked()
    matches = _find_matching_devices(requested or "")
    notices: list[str] = []
    for device in rank_devices(matches):
        if device.probe_error is not None:
            notices.append(f"{device.name} was skipped: {device.probe_error}")
            continue
        if device is REFERENCE and not requested:
            notices.append(f"No OpenCL device works, so numpy runs the model on the host; {get_setup_advice()}.")
        usable_device, feature_notices = device.disable_failing_features()
        return usable_device, notices + feature_notices
    raise DeviceError(f"{matches[0].name} does not work: {matches[0].probe_error}")


def _find_matching_devices(requested: str) -> list[Device]:
    devices, text = list_devices(), requested.lower()
    exact_matches = [device for device in devices if text in (device.id, device.target.kind)]
    if matches := exact_matches or [device for device in devices if device.matches_text(text)]:
        return matches
    available = ", ".join(f"{device.id} ({device.name})" for device in devices)
    raise DeviceError(f"no device matches {requested!r}; the devices are {available}")
