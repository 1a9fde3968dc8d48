"""Loading the OpenCL drivers. This module imports little, so that they can load before the rest of the engine."""

import os
import sys
from collections.abc import Callable, Sequence

import pyopencl as cl

from stridescope.runtime.opencl import forking, pocl_cache

_INSTALL_ADVICE = "install your GPU's OpenCL driver, or PoCL for the CPU (Debian: pocl-opencl-icd)"
_EMULATOR_NAMES = ("llvmpipe", "swiftshader", "microsoft basic render", "oclgrind", "fpga emulation")


def list_device_handles() -> list[cl.Device]:
    """Return each device once. The loader lists a platform for every ICD file, even if several name one driver."""
    _pin_pocl_threads()
    with pocl_cache.use_private_directory():
        platforms = [_query_list(platform.get_devices) for platform in _query_list(cl.get_platforms)]
    unique_platforms = {tuple(map(_get_device_identity, handles)): handles for handles in platforms}
    handles = [handle for platform_handles in unique_platforms.values() for handle in platform_handles]
    if handles:
        forking.mark_driver_loaded()
    return handles


def _get_device_identity(handle: cl.Device) -> tuple[str, ...]:
    """Two copies of one driver library give different handles for one device."""
    return handle.platform.name, handle.platform.version, handle.name, handle.driver_version


def is_gpu_emulator(handle: cl.Device) -> bool:
    """Such a device may report any type and any number of compute units."""
    return any(name in handle.name.lower() for name in _EMULATOR_NAMES)


def get_setup_advice() -> str:
    """Return what the user can do when no OpenCL device works."""
    has_pocl = any(platform.name == pocl_cache.PLATFORM_NAME for platform in _query_list(cl.get_platforms))
    return (has_pocl and pocl_cache.get_error_message()) or _INSTALL_ADVICE


def is_pocl_on_x86_linux(handle: cl.Device) -> bool:
    return not handle.type & cl.device_type.GPU and all(
        token in handle.version for token in ("PoCL", "x86_64", "linux")
    )


def _pin_pocl_threads() -> None:
    """Linux often wakes two PoCL threads on one core, which doubles the times of a run's first kernels."""
    # PoCL pins thread n to core n, even if the process's affinity mask excludes that core.
    if sys.platform == "linux" and os.sched_getaffinity(0) == set(range(os.cpu_count() or 0)):
        os.environ.setdefault("POCL_AFFINITY", "1")


def _query_list[Item](query: Callable[[], Sequence[Item]]) -> list[Item]:
    # OpenCL reports an empty list as an error.
    try:
        return list(query())
    except cl.Error:
        return []
