"""Byte-level access to OpenCL buffers, through a separate command queue."""

from typing import override

import numpy as np
import pyopencl as cl

from stridescope.ir.types import Array
from stridescope.runtime.binding import Binding
from stridescope.runtime.memory_accessor import GUARD_BYTES, POISON, MemoryAccessor
from stridescope.runtime.opencl import forking
from stridescope.runtime.opencl.memory import OpenclMemory


class OpenclMemoryAccessor(MemoryAccessor[cl.Buffer]):
    def __init__(self, memory: OpenclMemory) -> None:
        self._memory, self._device = memory, memory.device
        self._queue = cl.CommandQueue(memory.device.context)
        self._parent_buffers: dict[int, cl.Buffer] = {}
        """For each allocation that has a front guard, the buffer of which it is a sub-buffer."""
        forking.register_owner(self)

    @override
    def reserve_guarded_arena(self, binding: Binding, has_front_guards: bool) -> None:
        try:
            self._memory.reserve_arena(binding)
            for index, size in enumerate(binding.arena.allocation_sizes, binding.first_allocation):
                buffer = self._allocate_with_guards(index, size, has_front_guards)
                self._memory.allocations[index] = buffer
                self.fill_bytes(buffer, POISON, 0, buffer.size)
        except cl.Error as error:
            raise self._device.convert_error(error) from error

    def _allocate_with_guards(self, index: int, size: int, has_front_guard: bool) -> cl.Buffer:
        context, flags = self._device.context, cl.mem_flags.READ_WRITE
        available_bytes = self._device.max_allocation_bytes - size
        if has_front_guard and available_bytes >= 2 * GUARD_BYTES:
            parent = self._parent_buffers[index] = cl.Buffer(context, flags, size + 2 * GUARD_BYTES)
            self.fill_bytes(parent, POISON, 0, GUARD_BYTES)
            return parent.get_sub_region(GUARD_BYTES, size + GUARD_BYTES)
        guarded_size, current = size + min(available_bytes, GUARD_BYTES), self._memory.allocations[index]
        return current if current.size >= guarded_size else cl.Buffer(context, flags, guarded_size)

    @override
    def get_allocation(self, index: int) -> cl.Buffer:
        return self._memory.allocations[index]

    @override
    def get_front_guard(self, allocation_index: int) -> cl.Buffer | None:
        return self._parent_buffers.get(allocation_index)

    @override
    def locate_value(self, binding: Binding, node_id: str) -> tuple[cl.Buffer, int]:
        return self._memory.locate_value(binding, node_id)

    @override
    def read_bytes(self, buffer: cl.Buffer, span: range) -> Array:
        data = np.empty(len(span), np.uint8)
        if span:
            cl.enqueue_copy(self._queue, data, buffer, src_offset=span.start)
        return data

    @override
    def write_bytes(self, buffer: cl.Buffer, data: Array, offset: int = 0) -> None:
        cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset)

    @override
    def fill_bytes(self, buffer: cl.Buffer, byte: int, offset: int, size: int) -> None:
        self._memory.fill_buffer(self._queue, buffer, byte, offset, size)
        self._queue.finish()
