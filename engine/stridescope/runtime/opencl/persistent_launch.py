"""Launching consecutive kernels as one, through the table that `persistent.cl` reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
import pyopencl as cl

from stridescope.codegen.persistent_kernel import COUNTER_SPACING, PREFETCH_FIELDS, PersistentKernel
from stridescope.ir.types import Array
from stridescope.runtime.opencl.arguments import OFFSET_MASK, ArgumentTable, KernelLaunch, KernelStep
from stridescope.runtime.opencl.invoker_cache import create_kernel
from stridescope.runtime.opencl.memory import OpenclMemory
from stridescope.runtime.opencl.pocl_compilers import PERSISTENT_KERNEL_NAME

_TIMESTAMP_ARGUMENT_INDEX = 3
"""The index of the persistent kernel's buffer of timestamps. The next parameter enables them."""
_MAX_CONCURRENT_STEPS = 8
_WEIGHT_SPAN_INDEX, _WEIGHT_ARGUMENT_INDEX = 2, 2
_MAX_PREFETCH_BYTES = 12 << 20
_MAX_PREFETCH_SHARE = 128 << 10


class _StepRows(NamedTuple):
    """The parts of a persistent kernel's table that do not depend on sizes."""

    function_indices: Array
    first_concurrent_steps: Array
    buffer_slots: Array
    matmul_steps: Array

    def compute_table(self, code: PersistentKernel, table: ArgumentTable) -> tuple[Array, Array]:
        """Return the rows, and the number of chunks before each step and after the last."""
        arguments = table.arguments.copy()
        arguments[table.is_buffer] = self.buffer_slots
        groups = table.group_counts.prod(axis=1)
        chunk_offsets = np.concatenate([[0], np.cumsum(code.count_chunks(groups))])
        header = {
            "function": self.function_indices,
            "first": chunk_offsets[:-1],
            "end": chunk_offsets[1:],
            "dependency_count": chunk_offsets[self.first_concurrent_steps],
            "groups": groups,
            "group_count_x": table.group_counts[:, 0],
            "group_count_y": table.group_counts[:, 1],
        }
        if code.target.has_warpgroups:
            prefetches = _plan_prefetches(table, self.matmul_steps, arguments, np.diff(chunk_offsets))
            header |= zip(PREFETCH_FIELDS, prefetches, strict=True)
        columns = np.column_stack([*(header[field] for field in code.header_fields), arguments])[:, : code.row_width]
        rows = np.zeros((len(table), code.row_width), np.int64)
        rows[:, : columns.shape[1]] = columns
        return rows, chunk_offsets


@dataclass(frozen=True)
class PersistentLaunch(KernelLaunch):
    code: PersistentKernel
    memory: OpenclMemory
    step_rows: _StepRows
    row_buffer: cl.Buffer
    """Referenced here because setting a kernel argument does not keep the buffer alive."""
    rows: Array
    chunk_offsets: Array
    pending_write: cl.Event | None = None
    """Referenced here because releasing the event of an upload waits for it."""

    def write_sizes(self, table: ArgumentTable) -> "PersistentLaunch":
        """Return the launch for `table`, which has the same steps and buffers. This launch becomes invalid."""
        return self._write_rows(*self.step_rows.compute_table(self.code, table))

    def add_to_arguments(self, deltas: Array) -> "PersistentLaunch":
        """Like `write_sizes`, for a table that differs only by `deltas` in its arguments."""
        rows, start = self.rows.copy(), len(self.code.header_fields)
        rows[:, start : start + deltas.shape[1]] += deltas[:, : self.code.row_width - start]
        return self._write_rows(rows, self.chunk_offsets)

    def _write_rows(self, rows: Array, chunk_offsets: Array) -> "PersistentLaunch":
        """The write follows the commands that `memory.queue` already has, and is not awaited."""
        event = cl.enqueue_copy(self.memory.queue, self.row_buffer, rows, is_blocking=False)
        return replace(self, rows=rows, chunk_offsets=chunk_offsets, pending_write=event)

    @cached_property
    def _timestamps(self) -> cl.Buffer:
        """The device's clock at the start, and at the end of each chunk."""
        return self.memory.create_buffer(np.zeros(1 + self.chunk_offsets[-1], np.int64))

    @override
    def enqueue_profiled(self, queue: cl.CommandQueue) -> cl.Event:
        self._set_profiling(self._timestamps, True)
        event = self.enqueue(queue)
        self._set_profiling(self.row_buffer, False)
        return event

    def _set_profiling(self, timestamps: cl.Buffer, is_enabled: bool) -> None:
        self.kernel.set_arg(_TIMESTAMP_ARGUMENT_INDEX, timestamps)
        self.kernel.set_arg(_TIMESTAMP_ARGUMENT_INDEX + 1, np.int32(is_enabled))

    @override
    def read_time_fractions(self, queue: cl.CommandQueue) -> Iterator[float]:
        clock = np.empty(self._timestamps.size // 8, np.int64)
        cl.enqueue_copy(queue, clock, self._timestamps)
        ends = np.maximum.accumulate(np.maximum.reduceat(clock, [0, *(1 + self.chunk_offsets[:-1])]))
        ticks = np.maximum(np.diff(ends), 1)
        yield from (ticks / ticks.sum()).tolist()


class PersistentLauncher:
    def __init__(self, code: PersistentKernel, program: cl.Program, memory: OpenclMemory) -> None:
        self.code, self._program, self._memory = code, program, memory
        self._counters = memory.create_buffer(np.zeros((3 + code.target.units) * COUNTER_SPACING, np.int32))

    def build_launches(self, table: ArgumentTable) -> Iterator[KernelLaunch]:
        buffer_indices, slots = np.unique(table.arguments[table.is_buffer], return_inverse=True)
        if len(table) > self.code.max_step_count or len(buffer_indices) > self.code.buffer_slot_count:
            yield from self.build_launches(table[: len(table) // 2])
            yield from self.build_launches(table[len(table) // 2 :])
            return
        code, steps = self.code, table.steps.tolist()
        function_indices = np.array([code.function_indices[step.code.name] for step in steps])
        matmul_steps = np.flatnonzero(list(map(_has_weights_to_prefetch, steps)))
        step_rows = _StepRows(function_indices, np.array(list(_compute_dependency_counts(table))), slots, matmul_steps)
        rows, chunk_offsets = step_rows.compute_table(code, table)
        row_buffer = self._memory.create_buffer(rows)
        kernel = create_kernel(self._program, PERSISTENT_KERNEL_NAME)
        # `row_buffer` stands in for the timestamps and the unused slots.
        buffers = [table.buffers[index] for index in buffer_indices]
        buffers += [row_buffer] * (code.buffer_slot_count - len(buffers))
        kernel.set_args(row_buffer, np.int32(len(table)), self._counters, row_buffer, np.int32(0), *buffers)
        grid = (code.group_count * code.group_size,), (code.group_size,)
        yield PersistentLaunch(steps, kernel, *grid, code, self._memory, step_rows, row_buffer, rows, chunk_offsets)


def _has_weights_to_prefetch(step: KernelStep) -> bool:
    return step.code.waits_for_inputs and step.invocation.spec.inputs[1].is_constant


def _plan_prefetches(table: ArgumentTable, matmuls: Array, arguments: Array, chunk_counts: Array) -> Array:
    """Return the columns `PREFETCH_FIELDS`, with which each tensor-core matmul fetches the weights of the next one."""
    columns = np.zeros((len(PREFETCH_FIELDS), len(table)), np.int64)
    if len(matmuls) < 2:
        return columns
    current, following = matmuls[:-1], matmuls[1:]
    starts, ends = table.spans[following, _WEIGHT_SPAN_INDEX].T
    byte_counts = np.minimum(ends - starts, _MAX_PREFETCH_BYTES) // 16 * 16
    shares = np.minimum(-(-byte_counts // (128 * chunk_counts[current])) * 128, _MAX_PREFETCH_SHARE)
    columns[:, current] = arguments[following, _WEIGHT_ARGUMENT_INDEX], starts & OFFSET_MASK, byte_counts, shares
    return columns


def _compute_dependency_counts(table: ArgumentTable) -> Iterator[int]:
    """Yield how many steps must finish before each step starts. Adjacent steps that share no memory start together."""
    starts, ends = table.spans.transpose(2, 0, 1)

    def writes_to(writer: slice, other: slice) -> Array:
        return ((starts[writer, :1] < ends[other]) & (starts[other] < ends[writer, :1])).any(axis=1)

    conflict_distances = np.full(len(table), _MAX_CONCURRENT_STEPS)
    for distance in reversed(range(1, min(_MAX_CONCURRENT_STEPS, len(table)))):
        earlier, later = slice(-distance), slice(distance, None)
        conflict_distances[later][writes_to(earlier, later) | writes_to(later, earlier)] = distance
    start = 0
    for position, distance in enumerate(conflict_distances.tolist()):
        if position - distance >= start:
            start = position
        yield start
