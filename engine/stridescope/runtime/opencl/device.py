"""An OpenCL device, and the probe kernels that test whether it works."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import override

import numpy as np
import pyopencl as cl

from stridescope.codegen.warpgroups import MAX_LOCAL_BYTES
from stridescope.codegen.writer import render_prelude, render_template
from stridescope.document import PeakPerformance
from stridescope.errors import DeviceError
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import Array
from stridescope.runtime.device import Device, DeviceTier
from stridescope.runtime.executor import KernelFallback
from stridescope.runtime.opencl import drivers, forking, peak_performance, pocl_compilers
from stridescope.runtime.opencl.custom_kernels import format_editable_source
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from stridescope.runtime.opencl.executor import OpenclExecutor, generate_node_steps
from stridescope.runtime.opencl.integer_probes import build_integer_probe
from stridescope.runtime.opencl.invoker_cache import create_kernel
from stridescope.runtime.tuning_cache import get_tuning_path

_PROBE_SOURCE = "kernel void probe(global int* x) { x[0] = 7; }"
_MAX_MESSAGE_LENGTH = 200
_MIN_TICK_COUNT = 4
_NEGLIGIBLE_RESOLUTION_US = 0.2
"""A tenth of the time of a GPU's shortest kernels."""


class OpenclDevice(OpenclDeviceBase):
    @property
    @override
    def driver_description(self) -> str:
        return f"{self.handle.platform.name} {self.handle.driver_version}"

    @property
    @override
    def tier(self) -> DeviceTier:
        return get_device_tier(self.handle)

    @property
    @override
    def tuning_path(self) -> Path:
        return get_device_tuning_path(self.handle)

    @override
    def create_executor(self, graph: Graph, poison_unused_memory: bool = False) -> OpenclExecutor:
        executor = OpenclExecutor(graph, self, poison_unused_memory)
        forking.register_owner(executor)
        return executor

    @override
    def matches_text(self, text: str) -> bool:
        return any(text in part.lower() for part in (self.name, self.handle.version, self.handle.platform.name))

    @override
    def disable_failing_features(self) -> tuple[Device, list[str]]:
        reported_local_bytes = min(self.target.local_bytes, self.handle.local_mem_size)
        if self.target.has_tensor_cores and (error := self.tensor_core_error):
            # The persistent GPU kernel uses inline PTX too.
            target = replace(self.target, has_tensor_cores=False, has_persistent_kernels=False, has_warpgroups=False)
            target = replace(target, integer_instructions="portable", local_bytes=reported_local_bytes)
            return replace(self, target=target), [f"The tensor cores of {self.name} are not used: {error}"]
        target, notices = self.target, []
        if target.has_warpgroups and (error := self.warpgroup_error):
            notices.append(f"The warpgroup instructions of {self.name} are not used: {error}")
            target = replace(target, has_warpgroups=False, local_bytes=reported_local_bytes)
        if error := self.integer_instruction_error:
            notices.append(f"{self.name} does not use {target.integer_instructions}: {error}")
            target = replace(target, integer_instructions="portable")
        return replace(self, target=target) if notices else self, notices

    @override
    def generate_kernel_source(self, graph: Graph, node: Node, fallback: KernelFallback | None = None) -> str | None:
        return format_editable_source(generate_node_steps(graph, node, self.target, fallback)) or None

    @override
    def describe_timer_limits(self, node_times_us: Collection[float]) -> str | None:
        resolution_us = self.timer_resolution_us
        timer = f"The timer of {self.name} has a resolution of {round(resolution_us, 2):,g} µs"
        if self.uses_host_clock:
            cause = timer if math.isfinite(resolution_us) else f"{self.name} has no working timer"
            return f"{cause}, so each launch is timed on the host, and its time includes the wait for it."
        min_time_us = _MIN_TICK_COUNT * resolution_us
        if resolution_us < _NEGLIGIBLE_RESOLUTION_US or min(node_times_us, default=math.inf) >= min_time_us:
            return None
        return f"{timer}, so node times below {round(min_time_us, 2):g} µs are approximate."

    @override
    def measure_peak_performance(self) -> PeakPerformance:
        return peak_performance.measure_peak_performance(self)

    @override
    def measure_gflops(self) -> float:
        try:
            return peak_performance.estimate_gflops(self)
        except (cl.Error, DeviceError):
            return 0

    @cached_property
    @override
    def probe_error(self) -> str | None:
        if self.handle.profile == "EMBEDDED_PROFILE" and "cles_khr_int64" not in self.handle.extensions:
            return "it has no 64-bit integers, which every kernel uses"
        # The probe of a CPU's 8-bit instructions also shows that it works, so start-up builds only one program.
        if self.target.has_x86_assembly and self.integer_instruction_error is None:
            return None
        result = np.zeros(1, np.int32)
        try:
            self._run_probe(_PROBE_SOURCE, 1, result)
        except (cl.Error, DeviceError, OSError) as error:
            return _format_single_line(error)
        return None if result[0] == 7 else "a test kernel gave a wrong result"

    @cached_property
    def tensor_core_error(self) -> str | None:
        """Why the tensor cores cannot be used. Inline PTX is outside the OpenCL standard, so it is probed first."""
        rng = np.random.default_rng(0)
        operands = [rng.standard_normal((24, depth)).astype(dtype) for depth, dtype in ((8, "f4"), (16, "f2"))]
        expected = np.array([operand[:16].astype(float) @ operand[16:].T for operand in operands])
        packed_operands = np.concatenate([operand.view("u4") for operand in operands])
        source = render_prelude(replace(self.target, has_warpgroups=False)) + render_template("tensor_core_probe.cl")
        return self._check_matmul(source, 32, packed_operands, expected)

    @cached_property
    def warpgroup_error(self) -> str | None:
        """Why Hopper's warpgroup instructions cannot be used."""
        operands = np.random.default_rng(0).standard_normal((72, 64)).astype(np.float16)
        source = render_prelude(self.target) + render_template("warpgroup_probe.cl", local_bytes=MAX_LOCAL_BYTES)
        return self._check_matmul(source, 128, operands, operands[:64].astype(float) @ operands[64:].T)

    def _check_matmul(self, source: str, item_count: int, operands: Array, expected: Array) -> str | None:
        actual = np.zeros(expected.shape, np.float32)
        try:
            self._run_probe(source, item_count, operands, actual)
        except (cl.Error, DeviceError) as error:
            return _format_single_line(error)
        return None if np.allclose(actual, expected, atol=1e-4) else "a test matmul gave a wrong result"

    @cached_property
    def integer_instruction_error(self) -> str | None:
        """Why the 8-bit instructions cannot be used. Inline assembly is outside the OpenCL standard too."""
        if self.target.integer_instructions == "portable":
            return None
        probe = build_integer_probe(self.target)
        actual = np.zeros(probe.expected.shape, np.int32)
        try:
            self._run_probe(probe.source, probe.item_count, probe.operands, actual)
        except (cl.Error, DeviceError, OSError) as error:
            return _format_single_line(error)
        return None if np.array_equal(actual, probe.expected) else "a test product gave a wrong result"

    def _run_probe(self, source: str, item_count: int, *arrays: Array) -> None:
        """Run the kernel `probe` on `arrays` as one work-group, and download the last array."""
        # The build waits for the library that PoCL may be preloading.
        pocl_compilers.start_idle_processes()
        queue, flags = cl.CommandQueue(self.context), cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(self.context, flags, hostbuf=array) for array in arrays]
        create_kernel(self.build_program(source), "probe")(queue, (item_count,), (item_count,), *buffers)
        cl.enqueue_copy(queue, arrays[-1], buffers[-1])


def get_device_tier(handle: cl.Device) -> DeviceTier:
    if drivers.is_gpu_emulator(handle):
        return DeviceTier.EMULATOR
    if not handle.type & cl.device_type.GPU:
        return DeviceTier.CPU
    return DeviceTier.INTEGRATED_GPU if handle.host_unified_memory else DeviceTier.DISCRETE_GPU


def get_device_tuning_path(handle: cl.Device) -> Path:
    identity = (handle.platform.name, handle.name, handle.driver_version, str(handle.max_compute_units))
    return get_tuning_path("\n".join(identity))


def _format_single_line(error: Exception) -> str:
    return " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
