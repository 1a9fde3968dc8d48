"""Kernel arguments at one set of sizes, and the launch of one or more kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from stridescope.codegen.kernel_spec import KernelInvocation
from stridescope.codegen.writer import GeneratedKernel
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Node
from stridescope.ir.types import DTYPES, Array
from stridescope.runtime.binding import Binding
from stridescope.runtime.opencl.enqueue import Grid
from stridescope.runtime.opencl.memory import OpenclMemory
from stridescope.runtime.size_table import SizeTable

_OFFSET_BITS = 48
"""The low bits of an address in `ArgumentTable.spans` are a byte offset, and the high bits an allocation index."""
OFFSET_MASK = (1 << _OFFSET_BITS) - 1


@dataclass(frozen=True, eq=False)
class KernelStep:
    node: Node
    invocation: KernelInvocation
    code: GeneratedKernel


@dataclass(frozen=True)
class ArgumentTable:
    """A row for each kernel that runs. The columns are arrays for speed: decoding builds a table for every token."""

    steps: Array
    buffers: list[cl.Buffer]
    arguments: Array
    is_buffer: Array
    """Whether each argument is an index into `buffers`."""
    group_counts: Array
    spans: Array
    """The start and end address of the result's buffer, and then of each input's."""

    def __len__(self) -> int:
        return len(self.steps)

    def has_same_memory(self, other: "ArgumentTable") -> bool:
        """Return whether both tables run the same steps on the same buffers, and so differ only in sizes."""
        is_same_placement = self.spans is other.spans or (
            np.array_equal(self.steps, other.steps) and np.array_equal(self.spans, other.spans)
        )
        return is_same_placement and self.buffers == other.buffers

    def __getitem__(self, rows: slice | Array) -> "ArgumentTable":
        arrays = self.arguments, self.is_buffer, self.group_counts, self.spans
        return ArgumentTable(self.steps[rows], self.buffers, *(array[rows] for array in arrays))


class _Placement(NamedTuple):
    """The part of an argument table that only addresses determine. A decoder keeps it for many tokens."""

    extents: Array
    buffer_count: int
    is_active: Array
    rows: Array
    """The indices of the active steps. The remaining fields have a row for each."""
    arguments: SizeTable
    zeros_offset_indices: Array
    """Into the flattened arguments."""
    steps: Array
    addends: Array
    is_buffer: Array
    is_32_bit: Array
    spans: Array

    def is_valid(self, extents: Array, buffer_count: int, is_active: Array) -> bool:
        return (
            extents is self.extents and buffer_count == self.buffer_count and np.array_equal(is_active, self.is_active)
        )


class StepTable:
    """One segment's steps, with their symbolic arguments and grids."""

    def __init__(self, steps: Sequence[KernelStep], memory: OpenclMemory) -> None:
        self.steps, self._memory = np.array(steps, object), memory
        self._placement: _Placement | None = None
        width = max((len(step.code.parameters) for step in steps), default=0)
        max_tensor_count = max((len(step.invocation.locations) for step in steps), default=0)
        self._is_buffer, self._is_32_bit, self._takes_zeros, self._takes_fault = np.zeros((4, len(steps), width), bool)
        node_indices: dict[str, int] = {}
        rows, tensors = [], []
        for row, step in enumerate(steps):
            invocation, code = step.invocation, step.code
            arguments: list[Dim] = [
                *(value for _, offset in invocation.locations for value in (0, offset)),
                *code.sizes,
            ]
            if code.zero_padding_size is not None:
                self._takes_zeros[row, len(arguments)] = True
                arguments += [0, code.zero_padding_size]
            if code.can_fault:
                self._takes_fault[row, len(arguments)] = True
                arguments += [0, row + 1]
            rows.append(arguments)
            self._is_buffer[row, : len(arguments)] = ["*" in type for type, _ in code.parameters]
            self._is_32_bit[row, : len(arguments)] = ["long" not in type for type, _ in code.parameters]
            for index, ((node_id, _), tensor) in enumerate(
                zip(invocation.locations, invocation.spec.tensors, strict=True)
            ):
                # The result is the last tensor among the arguments, and the first in `spans`.
                span_index = (index + 1) % len(invocation.locations)
                node_index = node_indices.setdefault(node_id, len(node_indices))
                tensors.append((row, 2 * index, span_index, node_index, DTYPES[tensor.dtype].itemsize))
        self._node_ids, self._max_tensor_count = list(node_indices), max_tensor_count
        self._tensors = np.array(tensors, np.int64).reshape(-1, 5).T
        self._arguments = SizeTable(rows, width)
        grids = [(*step.code.group_counts, 1, 1)[:3] for step in steps]
        self._grids = SizeTable(
            [(step.invocation.launch_condition, *grid) for step, grid in zip(steps, grids, strict=True)], 4
        )

    def bind_arguments(self, binding: Binding) -> ArgumentTable:
        memory, grids = self._memory, self._grids.evaluate_sizes(binding.sizes)
        buffers, extents = memory.get_extents(binding, self._node_ids)
        is_active, placement = grids[:, 0] != 0, self._placement
        if not (placement and placement.is_valid(extents, len(buffers), is_active)):
            placement = self._placement = self._place_tensors(extents, len(buffers), is_active)
        arguments = placement.arguments.evaluate_sizes(binding.sizes)
        arguments += placement.addends
        zeros_offset = 0
        if len(indices := placement.zeros_offset_indices):
            arguments.flat[indices] = zeros_offset = arguments.take(indices).max()
        buffers += [memory.get_zero_buffer(2 * int(zeros_offset)), memory.fault]
        # A stride too large for 32 bits belongs to an axis of one element, where it is multiplied by 0.
        np.copyto(arguments, arguments.astype(np.int32), where=placement.is_32_bit)
        group_counts = grids.take(placement.rows, 0)[:, 1:]
        return ArgumentTable(placement.steps, buffers, arguments, placement.is_buffer, group_counts, placement.spans)

    def _place_tensors(self, extents: Array, buffer_count: int, is_active: Array) -> _Placement:
        row, column, span_index, node_index, itemsize = self._tensors
        allocation, start, length = extents[node_index].T
        addends = np.zeros(self._is_buffer.shape, np.int64)
        addends[row, column], addends[row, column + 1] = allocation, start // itemsize
        addends[self._takes_zeros], addends[self._takes_fault] = buffer_count, buffer_count + 1
        spans = np.zeros((len(addends), self._max_tensor_count, 2), np.int64)
        spans[row, span_index, 0] = (allocation << _OFFSET_BITS) + start
        spans[row, span_index, 1] = (allocation << _OFFSET_BITS) + start + length
        rows = np.flatnonzero(is_active)
        arrays = (array[rows] for array in (self.steps, addends, self._is_buffer, self._is_32_bit, spans))
        arguments, zeros_offset_indices = self._arguments.select_rows(rows), np.flatnonzero(self._takes_zeros[rows]) + 1
        return _Placement(extents, buffer_count, is_active, rows, arguments, zeros_offset_indices, *arrays)


@dataclass(frozen=True)
class KernelLaunch:
    steps: Sequence[KernelStep]
    kernel: cl.Kernel
    global_size: Grid
    local_size: Grid

    def enqueue(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self.kernel, self.global_size, self.local_size)

    def enqueue_profiled(self, queue: cl.CommandQueue) -> cl.Event:
        """Like `enqueue`, but `read_time_fractions` is valid afterward."""
        return self.enqueue(queue)

    def read_time_fractions(self, queue: cl.CommandQueue) -> Iterator[float]:
        """Yield each step's fraction of the duration of the last profiled launch."""
        yield 1
