"""The part of an OpenCL device that its executor depends on: the context, program builds and error messages."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, override

import pyopencl as cl

from stridescope.errors import DeviceError
from stridescope.runtime.device import Device
from stridescope.runtime.opencl import forking, pocl_cache, program_cache, timer


@dataclass(frozen=True, eq=False)
class OpenclDeviceBase(Device):
    handle: cl.Device
    has_kernels: ClassVar[bool] = True

    @property
    @override
    def name(self) -> str:
        return self.handle.name.strip()

    @property
    @override
    def max_allocation_bytes(self) -> int:
        return self.handle.max_mem_alloc_size

    @override
    def check_available(self) -> None:
        forking.check_not_forked()

    @property
    def context(self) -> cl.Context:
        forking.check_not_forked()
        return self._context

    @cached_property
    def _context(self) -> cl.Context:
        forking.register_owner(self)
        return cl.Context([self.handle])

    @cached_property
    def timer_resolution_us(self) -> float:
        return timer.measure_timer_resolution(self.context)

    @property
    def uses_host_clock(self) -> bool:
        """Whether the device's timer is too coarse to time kernels with."""
        return self.timer_resolution_us > timer.MAX_RESOLUTION_US

    def build_program(self, source: str) -> cl.Program:
        try:
            return program_cache.build_program(self.context, source)
        except cl.Error as error:
            lines = str(error).splitlines()
            cause = next((line for line in lines if "error" in line), lines[0])
            raise DeviceError(f"{self.name} cannot build a kernel: {cause.strip()}") from error

    def convert_error(self, error: cl.Error) -> DeviceError:
        """Return the user-facing error for a failed driver call."""
        cause = str(error).splitlines()[0]
        if self.handle.platform.name == pocl_cache.PLATFORM_NAME and "EXEC_STATUS_ERROR" in cause:
            # PoCL finishes compiling a kernel at its first launch, and writes the result to its cache.
            directory = pocl_cache.get_cache_directory()
            cause = pocl_cache.get_error_message() or f"PoCL could not compile a kernel into {directory}"
        return DeviceError(f"{self.name} failed: {cause}")
