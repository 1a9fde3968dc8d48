"""Assigning offsets to buffers, so that buffers with disjoint lifetimes share memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stridescope.ir.types import Array

ALIGNMENT = 128
_TARGET_PEAK_RATIO = 1.02
"""The search stops once the arena is within this factor of the live peak."""
_MAX_PEAK_RATIO = 1.05
"""Within this factor of the live peak, an order found for rounded sizes is reused, and a stalled search stops."""
_UNLIMITED_BYTES = 1 << 60
_MAX_PLACEMENT_COUNT = 15_000
"""The search stops after about this many buffer placements."""
_MAX_UNMERGED_RANGES = 128
_MAX_IDLE_ITERATIONS = 8


class BufferRequest(NamedTuple):
    byte_count: int
    first_use: int
    last_use: int
    has_priority: bool = False
    """Such buffers are placed first, which makes them adjacent."""


@dataclass(frozen=True)
class Arena:
    locations: list[tuple[int, int]]
    """For each request, an allocation index and a byte offset in that allocation."""
    allocation_sizes: list[int]

    @property
    def total_bytes(self) -> int:
        return sum(self.allocation_sizes)

    def compute_global_offsets(self) -> list[int]:
        """Return each buffer's byte offset in the concatenation of all allocations."""
        starts = [0, *accumulate(self.allocation_sizes)]
        return [starts[allocation] + offset for allocation, offset in self.locations]


def align_size[Size: (int, Array)](size: Size) -> Size:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(
    requests: Sequence[BufferRequest] | Array,
    max_allocation_bytes: int | None = None,
    isolate_buffers: bool = False,
    rounded_requests: Array | None = None,
) -> Arena:
    """Assign an allocation and an offset to each buffer.

    Args:
        requests: Each buffer's size and lifetime.
        max_allocation_bytes: The size limit of one allocation, if there is one.
        isolate_buffers: Give each buffer a separate allocation of its exact size.
        rounded_requests: The same buffers at sizes that many runs round to, so that those runs share one search.

    Returns:
        An arena in which buffers with overlapping lifetimes are disjoint.
    """
    exact_table = _to_request_table(requests)
    table = _align_request_sizes(exact_table)
    size, peak = table[:, 0], compute_live_peak(table)
    if isolate_buffers:
        return Arena([(index, 0) for index in range(len(table))], exact_table[:, 0].tolist())
    limit = max_allocation_bytes // ALIGNMENT * ALIGNMENT if max_allocation_bytes else _UNLIMITED_BYTES
    offsets = None
    if rounded_requests is not None and peak * _MAX_PEAK_RATIO <= limit:
        rounded_offsets = _search_offsets(_align_request_sizes(rounded_requests).tobytes(), _UNLIMITED_BYTES)
        offsets = _assign_stacked_offsets(table, np.argsort(rounded_offsets, kind="stable"))
    if offsets is None or (offsets + size).max(initial=0) > peak * _MAX_PEAK_RATIO:
        offsets = _search_offsets(table.tobytes(), limit)
    allocation, offset = np.divmod(offsets, limit)
    allocations = np.zeros(allocation.max(initial=0) + 1, np.int64)
    np.maximum.at(allocations, allocation, offset + size)
    return Arena(list(zip(allocation.tolist(), offset.tolist(), strict=True)), allocations.tolist())


def _to_request_table(requests: Sequence[BufferRequest] | Array) -> Array:
    return np.asarray(requests, np.int64).reshape(-1, len(BufferRequest._fields))


def _align_request_sizes(table: Array) -> Array:
    return np.column_stack([align_size(table[:, 0]), table[:, 1:]])


def compute_live_peak(requests: Sequence[BufferRequest] | Array) -> int:
    """Return the maximum number of simultaneously live bytes, a lower bound on the size of any arena."""
    size, first, last, _ = _align_request_sizes(_to_request_table(requests)).T
    change = np.zeros(last.max(initial=0) + 2, np.int64)
    np.add.at(change, first, size)
    np.add.at(change, last + 1, -size)
    return int(change.cumsum().max())


@lru_cache(maxsize=16)
def _search_offsets(requests: bytes, limit: int) -> Array:
    table = _to_request_table(np.frombuffer(requests, np.int64))
    (size, first, _, has_priority), peak = table.T, compute_live_peak(table)
    order = np.lexsort((first, -size, -has_priority))
    best_offsets, min_height, idle_count = size, np.inf, 0
    for _ in range(min(max(_MAX_PLACEMENT_COUNT // max(len(table), 1), 1), 64)):
        offsets = _assign_first_fit_offsets(table, order, limit)
        ends = offsets + size
        height = ends.max(initial=0)
        if height < min_height:
            best_offsets, min_height, idle_count = offsets, height, 0
        else:
            idle_count += 1
        is_stalled = idle_count >= _MAX_IDLE_ITERATIONS and min_height <= peak * _MAX_PEAK_RATIO
        if min_height <= peak * _TARGET_PEAK_RATIO or peak > limit or is_stalled:
            break
        # The buffers that end highest are placed first in the next iteration.
        order = order[np.argsort(ends[order] < height, kind="stable")]
    return best_offsets


def _assign_first_fit_offsets(table: Array, order: Array, limit: int) -> Array:
    """In `order`, give each buffer the lowest offset that is free for its lifetime and within one allocation."""
    size, first, last, _ = table[order].T.copy()
    offsets = np.zeros(len(order), np.int64)
    for index, length in enumerate(size.tolist()):
        (conflicts,) = ((first[:index] <= last[index]) & (last[:index] >= first[index])).nonzero()
        offset = 0
        for start, end in _sort_ranges(offsets[conflicts], size[conflicts]):
            if offset + length <= start:
                break
            if offset < end:
                offset = end
                if offset % limit + length > limit:
                    offset += -offset % limit
        offsets[index] = offset
    return offsets[np.argsort(order)]


def _sort_ranges(starts: Array, sizes: Array) -> list[tuple[int, int]]:
    """Return (start, end) pairs by start. If there are many, those that adjoin are merged, to keep loops short."""
    ends = starts + sizes
    if len(starts) > _MAX_UNMERGED_RANGES:
        order = np.argsort(starts, kind="stable")
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        has_gap = starts[1:] > ends[:-1]
        starts, ends = starts[np.r_[True, has_gap]], ends[np.r_[has_gap, True]]
    return sorted(zip(starts.tolist(), ends.tolist(), strict=True))


def _assign_stacked_offsets(table: Array, order: Array) -> Array:
    """In `order`, place each buffer above all earlier ones whose lifetimes overlap its own."""
    size, first, last, _ = table[order].T
    # Two lifetimes can begin to overlap only at the start of one of them.
    start_times = np.unique(first)
    spans = np.searchsorted(start_times, first).tolist(), np.searchsorted(start_times, last, "right").tolist()
    heights, offsets = [0] * len(start_times), []
    for length, start, end in zip(size.tolist(), *spans, strict=True):
        offsets.append(max(heights[start:end]))
        heights[start:end] = [offsets[-1] + length] * (end - start)
    return np.array(offsets, np.int64)[np.argsort(order)]
