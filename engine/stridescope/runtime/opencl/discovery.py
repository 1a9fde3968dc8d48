"""Finding the OpenCL devices and detecting their capabilities."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import pyopencl as cl

from stridescope.codegen.warpgroups import MAX_LOCAL_BYTES
from stridescope.runtime.opencl import drivers, pocl_compilers
from stridescope.runtime.opencl.device import OpenclDevice, get_device_tier, get_device_tuning_path
from stridescope.runtime.tuning_cache import load_tuning
from stridescope.target import IntegerInstructions, Target, floor_to_power_of_two


def find_opencl_devices() -> list[OpenclDevice]:
    """Load the drivers, and return their devices, sorted by tier. An id does not depend on any measurement."""
    devices = []
    counts_by_kind: Counter[str] = Counter()
    for handle in sorted(drivers.list_device_handles(), key=_get_sort_key):
        target = replace(detect_target(handle), tuning=load_tuning(get_device_tuning_path(handle)))
        devices.append(OpenclDevice(f"{target.kind}:{counts_by_kind[target.kind]}", target, handle))
        counts_by_kind[target.kind] += 1
    return devices


def detect_target(handle: cl.Device) -> Target:
    target = Target(
        "cpu",
        units=handle.max_compute_units,
        group_size=floor_to_power_of_two(min(handle.max_work_group_size, handle.max_work_item_sizes[0])),
        local_bytes=handle.local_mem_size,
        has_fp64="cl_khr_fp64" in handle.extensions.split(),
    )
    if handle.type & cl.device_type.GPU:
        is_nvidia = "cl_nv_device_attribute_query" in handle.extensions
        capability = (handle.compute_capability_major_nv, handle.compute_capability_minor_nv) if is_nvidia else (0, 0)
        return replace(
            target,
            kind="gpu",
            has_tensor_cores=capability >= (8, 0),
            has_persistent_kernels=capability >= (8, 0),
            has_warpgroups=capability == (9, 0),
            local_bytes=MAX_LOCAL_BYTES if capability == (9, 0) else target.local_bytes,
            integer_instructions="mma.sync" if capability >= (8, 0) else "portable",
        )
    lanes = min(max(handle.native_vector_width_float, 4), 16)
    # persistent_cpu.cl uses Clang built-ins, x86 assembly and a Linux system call.
    if not drivers.is_pocl_on_x86_linux(handle):
        return replace(target, lanes=lanes)
    return replace(
        target,
        lanes=lanes,
        has_persistent_kernels=True,
        integer_instructions=select_integer_instructions(_read_cpu_flags(), lanes),
        compiler_count=pocl_compilers.get_compiler_count(),
    )


def select_integer_instructions(cpu_flags: Collection[str], lanes: int) -> IntegerInstructions:
    """Return the fastest 8-bit multiplication that an x86 processor with `cpu_flags` has for vectors of `lanes`."""
    flag_names = {8: ("avx_vnni", "avx2"), 16: ("avx512_vnni", "avx512bw")}.get(lanes, ("", ""))
    return "vpdpbusd" if flag_names[0] in cpu_flags else "vpmaddubsw" if flag_names[1] in cpu_flags else "portable"


def _read_cpu_flags() -> list[str]:
    """OpenCL does not report a processor's extensions, and an instruction that it lacks would end the process."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        return next((line.split() for line in file if line.startswith("flags")), [])
    return []


def _get_sort_key(handle: cl.Device) -> tuple[int, bool, int]:
    """PoCL precedes other CPU drivers, since only it has the persistent kernels and the 8-bit instructions."""
    return get_device_tier(handle), not drivers.is_pocl_on_x86_linux(handle), -handle.max_compute_units
