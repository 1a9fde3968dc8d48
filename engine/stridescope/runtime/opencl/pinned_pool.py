"""Pinned (page-locked) host memory, to which a GPU transfers several times faster than to pageable memory."""

import math
import weakref
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyopencl as cl

from stridescope.ir.types import Array

_MAX_PINNED_BYTES = 1 << 29
_MIN_BLOCK_BYTES = 1 << 12


class _BufferLease:
    """Stays alive for as long as any view of the leased block does."""

    def __init__(self, block: Array) -> None:
        self.block = block
        self.__array_interface__ = block.__array_interface__


class PinnedPool:
    """Allocates arrays that the caller owns. A block returns to the pool when its last view is released."""

    def __init__(self, context: cl.Context, max_blocks_per_size: int) -> None:
        self._queue = cl.CommandQueue(context)
        self._max_blocks_per_size = max_blocks_per_size
        self._free_blocks: defaultdict[int, list[Array]] = defaultdict(list)
        self._block_counts: Counter[int] = Counter()

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        byte_count = math.prod(shape) * dtype.itemsize
        block_size = max(1 << (byte_count - 1).bit_length(), _MIN_BLOCK_BYTES)
        if not self._free_blocks[block_size]:
            # Pinning is slow, so a caller that keeps every output gets pageable memory.
            pinned_bytes = sum(size * count for size, count in self._block_counts.items())
            if (
                self._block_counts[block_size] >= self._max_blocks_per_size
                or pinned_bytes + block_size > _MAX_PINNED_BYTES
            ):
                return np.empty(shape, dtype)
            buffer = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, block_size)
            flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
            self._free_blocks[block_size].append(
                cl.enqueue_map_buffer(self._queue, buffer, flags, 0, (block_size,), np.dtype("u1"))[0]
            )
            self._block_counts[block_size] += 1
        lease = _BufferLease(self._free_blocks[block_size].pop())
        weakref.finalize(lease, self._free_blocks[block_size].append, lease.block).atexit = False
        return np.asarray(lease)[:byte_count].view(dtype).reshape(shape)
