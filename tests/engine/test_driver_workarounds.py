"""The assumptions of the code that goes beyond the public APIs of OpenCL and pyopencl."""

import ctypes
import platform
import re
import sys
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from stridescope.errors import DeviceError
from stridescope.runtime.opencl import invoker_cache
from stridescope.runtime.opencl.discovery import detect_target
from stridescope.runtime.opencl.enqueue import create_eventless_enqueue
from support import get_device

COUNT_SOURCE = "kernel void count(global int* x) { x[get_global_id(0)]++; }"


def test_eventless_enqueue_launches_kernels_and_reports_errors():
    device, counts = get_device(), np.zeros(4, np.int32)
    queue = cl.CommandQueue(device.context)
    kernel = invoker_cache.create_kernel(device.build_program(COUNT_SOURCE), "count")
    with pytest.raises(DeviceError, match="cannot launch count: INVALID_KERNEL_ARGS"):
        create_eventless_enqueue(queue, [(kernel, (4,), (1,))])()
    buffer = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=counts)
    kernel.set_args(buffer)
    create_eventless_enqueue(queue, [(kernel, (4,), (2,)), (kernel, (3, 1, 1), (1, 1, 1))])()
    cl.enqueue_copy(queue, counts, buffer)
    assert counts.tolist() == [2, 2, 2, 1]


@pytest.mark.parametrize("is_imported", [False, True])
def test_private_invoker_cache_is_used_and_pyopencl_is_left_unchanged(monkeypatch, is_imported):
    public_module, cache = SimpleNamespace(), invoker_cache._InMemoryInvokerCache()
    monkeypatch.setitem(sys.modules, "pyopencl.invoker", public_module)
    if not is_imported:
        monkeypatch.delitem(sys.modules, "pyopencl.invoker")
    monkeypatch.setattr(invoker_cache._private_module, "invoker_cache", cache)
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", False)
    source = "kernel void first(global int* x, int y) {} kernel void second(global int* x, int y) {}"
    program = get_device().build_program(source)
    for name in ("first", "second"):
        invoker_cache.set_scalar_dtypes(invoker_cache.create_kernel(program, name), [None, np.int32])
    # One invoker without dtypes and one with them, which both kernels share.
    assert len(cache) == 2
    assert sys.modules.get("pyopencl.invoker") is (public_module if is_imported else None)


def test_loading_the_private_invoker_module_restores_the_flag(monkeypatch):
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", False)
    assert invoker_cache._load_private_module() is not sys.modules.get("pyopencl.invoker")
    assert cl._PYOPENCL_NO_CACHE is False


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("OpenCL 3.0 PoCL HSTR: cpu-x86_64-unknown-linux-gnu-znver3", True),
        ("OpenCL 3.0 PoCL HSTR: cpu-aarch64-unknown-linux-gnu-generic", False),
        ("OpenCL 3.0 PoCL HSTR: cpu-x86_64-apple-darwin-haswell", False),
        ("OpenCL 3.0 PoCL HSTR: cpu-x86_64-pc-windows-msvc-haswell", False),
        ("OpenCL 3.0 (Build 0)", False),
    ],
)
def test_persistent_cpu_kernels_are_limited_to_pocl_on_x86_64_linux(version, expected):
    handle = SimpleNamespace(
        type=cl.device_type.CPU,
        version=version,
        max_compute_units=2,
        max_work_group_size=256,
        max_work_item_sizes=[256] * 3,
        local_mem_size=32 << 10,
        extensions="",
        native_vector_width_float=8,
    )
    assert detect_target(handle).has_persistent_kernels is expected


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="needs glibc on x86-64 Linux"
)
def test_persistent_cpu_kernel_makes_the_system_call_of_sched_yield():
    template = (files("stridescope_kernels") / "persistent_cpu.cl").read_text()
    [number] = re.findall(r"sched_yield\w* = (\d+);", template, re.IGNORECASE)
    # mov eax, NUMBER; syscall
    instructions = b"\xb8" + int(number).to_bytes(4, "little") + b"\x0f\x05"
    assert instructions in ctypes.string_at(ctypes.CDLL(None).sched_yield, 16)
