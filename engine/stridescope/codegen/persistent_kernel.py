"""Persistent kernels, which run a list of kernels in order with one launch."""

import math
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from stridescope.codegen.writer import GeneratedKernel, indent_source, render_template
from stridescope.ir.types import Array
from stridescope.target import Target

_GPU_GROUP_SIZE = 256
COUNTER_SPACING = 32
"""In 32-bit words, so that no two counters share a cache line."""
_MAX_LOCAL_BYTES = 45_000
"""What the persistent kernel's own tables leave of a work-group's 48 KB."""
MAX_WARPGROUP_LOCAL_BYTES = 126 << 10
"""The limit on Hopper, which leaves half of a compute unit's memory as its cache."""
LAUNCH_NANOSECONDS = 3000
"""The extra cost of a kernel that is not part of a persistent kernel."""
MAX_WAVE_COUNT = 4
"""A kernel with more waves is faster standalone, with as many work-groups per compute unit as fit."""
_MAX_POINTWISE_WAVE_COUNT = 12
"""The limit for a kernel without local memory, whose waves are short."""
_MIN_FUNCTION_COUNTS = {"gpu": 6, "cpu": 24}
"""Per persistent kernel.

A GPU's compiler inlines all functions, so small programs built in parallel are ready sooner.
"""
_MIN_ALTERNATION_COUNT = 6
"""Two persistent kernels that alternate this often are merged, up to `_MAX_MERGE_FACTOR` times the minimum size."""
_MAX_MERGE_FACTOR = 6
_MAX_COPIED_STEP_COUNT = 8
_KERNEL_BASE_COST = 1000
"""Compile time is estimated in characters of source, of which PoCL takes about 40,000 a second."""
_MIN_SPLIT_GAIN = 15_000
"""The compile time that another persistent kernel must save, to be worth its process and its launch."""
_MAX_SPLIT_COUNT = 3
_EXTRA_BUFFER_SLOTS = 4
_CHUNKS_PER_CORE = 48
HEADER_FIELDS = ("function", "first", "end", "dependency_count", "groups", "group_count_x", "group_count_y")
"""The fields of a table row that precede the arguments.

A step's chunks are numbered from `first` to `end`, and it starts when `dependency_count` chunks are finished.
"""
PREFETCH_FIELDS = ("prefetch_buffer", "prefetch_start", "prefetch_bytes", "prefetch_share")
"""Further fields on Hopper: the weights that the step fetches for a later one, and the bytes of each chunk."""


def count_resident_groups(group_size: int, local_bytes: int, target: Target) -> int:
    """Return how many such work-groups fit into one work-group of a persistent kernel."""
    if not target.has_persistent_kernels:
        return 0
    if not target.is_gpu:
        return int(group_size == 1 and not local_bytes)
    max_local_bytes = MAX_WARPGROUP_LOCAL_BYTES if target.has_warpgroups else _MAX_LOCAL_BYTES
    return 0 if group_size % 32 else min(_GPU_GROUP_SIZE // group_size, max_local_bytes // max(local_bytes, 1))


def get_max_group_count(kernel: GeneratedKernel, target: Target) -> float:
    """Return the number of work-groups above which `kernel` is launched standalone."""
    resident_count = 0 if kernel.is_standalone else count_resident_groups(kernel.group_size, kernel.local_bytes, target)
    wave_count = MAX_WAVE_COUNT if kernel.local_bytes else _MAX_POINTWISE_WAVE_COUNT
    return resident_count * wave_count * target.units if target.is_gpu or not resident_count else math.inf


@dataclass(frozen=True)
class PersistentKernel:
    kernels: Sequence[GeneratedKernel]
    target: Target

    @cached_property
    def function_indices(self) -> dict[str, int]:
        return {code.name: number for number, code in enumerate(self.kernels)}

    @cached_property
    def buffer_slot_count(self) -> int:
        """The number of buffers that one launch can access."""
        return max(sum("*" in type for type, _ in code.parameters) for code in self.kernels) + _EXTRA_BUFFER_SLOTS

    @property
    def header_fields(self) -> tuple[str, ...]:
        return HEADER_FIELDS + PREFETCH_FIELDS * self.target.has_warpgroups

    @cached_property
    def row_width(self) -> int:
        return len(self.header_fields) + max(len(code.parameters) for code in self.kernels)

    @property
    def group_size(self) -> int:
        return _GPU_GROUP_SIZE if self.target.is_gpu else 1

    @property
    def group_count(self) -> int:
        # PoCL assigns several work-groups to a thread at once, so each thread gets one only if there is an excess.
        return self.target.units * (1 if self.target.is_gpu else 8)

    @property
    def max_step_count(self) -> int:
        return (512 if self.target.has_warpgroups else 256) if self.target.is_gpu else 1 << 16

    def count_chunks(self, groups: Array) -> Array:
        units = self.target.units
        if self.target.is_gpu:
            return np.minimum(groups, units)
        return units * np.minimum(-(-groups // units), _CHUNKS_PER_CORE)

    @property
    def source(self) -> str:
        counts = [count_resident_groups(code.group_size, code.local_bytes, self.target) for code in self.kernels]
        text = render_template(
            f"persistent_{self.target.kind}.cl",
            kernels=self.kernels,
            fields=self.header_fields,
            has_warpgroups=self.target.has_warpgroups,
            slots=self.buffer_slot_count,
            width=self.row_width,
            group_size=self.group_size,
            units=self.target.units,
            line=COUNTER_SPACING,
            max_step_count=self.max_step_count,
            resident_counts=counts,
            local_bytes=max(count * code.local_bytes for count, code in zip(counts, self.kernels, strict=True)),
        )
        return indent_source(text)


def build_persistent_kernels(kernels: Sequence[GeneratedKernel], target: Target) -> list[PersistentKernel]:
    """Partition `kernels` into persistent kernels, in order of first use.

    The boundaries depend only on the kernels' names, so after a change to one node most programs are still cached.
    """
    min_count, partitions = _MIN_FUNCTION_COUNTS[target.kind], list[list[GeneratedKernel]]()
    for name, kernel in {kernel.name: kernel for kernel in kernels}.items():
        if not partitions or len(partitions[-1]) >= min_count * (2 if zlib.crc32(name.encode()) % 4 else 1):
            partitions.append([])
        partitions[-1].append(kernel)
    if target.is_gpu and len(partitions) > 1 and len(partitions[-1]) <= min_count // 2:
        partitions[-2:] = [partitions[-2] + partitions[-1]]
    partition_indices = {kernel.name: index for index, partition in enumerate(partitions) for kernel in partition}
    # A boundary among the kernels of a repeated layer would cost launches in every layer.
    leaders = (partitions[partition_indices[kernel.name]][0].name for kernel in kernels)
    for pair, count in Counter(tuple(sorted(pair)) for pair in pairwise(leaders)).most_common():
        first, second = sorted(partition_indices[name] for name in pair)
        if (
            count >= _MIN_ALTERNATION_COUNT
            and first != second
            and len(partitions[first]) + len(partitions[second]) <= _MAX_MERGE_FACTOR * min_count
        ):
            partition_indices |= {kernel.name: first for kernel in partitions[second]}
            partitions[first], partitions[second] = partitions[first] + partitions[second], []
    if target.is_gpu:
        _copy_short_sequences(kernels, partitions, partition_indices)
    partitions = [partition for partition in partitions if partition]
    if len(partitions) == 1 and not target.is_gpu:
        partitions = _split_for_compilers(kernels, min(target.compiler_count, _MAX_SPLIT_COUNT))
    return [PersistentKernel(partition, target) for partition in partitions]


def _split_for_compilers(kernels: Sequence[GeneratedKernel], max_count: int) -> list[list[GeneratedKernel]]:
    """Split the run into up to `max_count` ranges that compile in parallel, and return each one's distinct kernels.

    A kernel is repeated in each range that uses it, so that a range costs only one launch.
    """

    def split_ranges(max_cost: int) -> list[list[GeneratedKernel]]:
        ranges, cost = [dict[str, GeneratedKernel]()], 0
        for kernel in kernels:
            if kernel.name not in ranges[-1]:
                if ranges[-1] and cost + costs[kernel.name] > max_cost:
                    ranges, cost = [*ranges, {}], 0
                ranges[-1][kernel.name], cost = kernel, cost + costs[kernel.name]
        return [list(kernels_by_name.values()) for kernels_by_name in ranges]

    costs = {kernel.name: _KERNEL_BASE_COST + len(kernel.body) for kernel in kernels}
    best_cost = sum(costs.values())
    for count in range(2, max_count + 1):
        limits = range(max(costs.values()), best_cost - _MIN_SPLIT_GAIN, _KERNEL_BASE_COST)
        index = bisect_left(limits, True, key=lambda limit, count=count: len(split_ranges(limit)) <= count)  # type: ignore[misc]
        best_cost = limits[index] if index < len(limits) else best_cost
    return split_ranges(best_cost)


def _copy_short_sequences(
    kernels: Sequence[GeneratedKernel], partitions: list[list[GeneratedKernel]], partition_indices: Mapping[str, int]
) -> None:
    """Add the kernels of a short return to an earlier partition to the current one, which saves two launches."""
    current_index, max_count = 0, _MAX_MERGE_FACTOR * _MIN_FUNCTION_COUNTS["gpu"]
    for index, group in groupby(kernels, lambda kernel: partition_indices[kernel.name]):
        sequence, current = list(group), partitions[current_index]
        if index < current_index and len(sequence) <= _MAX_COPIED_STEP_COUNT and len(current) < max_count:
            current[:] = {kernel.name: kernel for kernel in (*current, *sequence)}.values()
        else:
            current_index = index
