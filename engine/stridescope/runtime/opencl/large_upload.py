"""Uploading a large array to a GPU.

A driver copies pageable memory to pinned memory on one thread, which is slower than the bus. Helper threads can take
over parts of that copy, but whether they pay depends on the host, so the first uploads measure it.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise

import numpy as np
import pyopencl as cl

from stridescope.ir.types import Array
from stridescope.runtime.arena import align_size

MIN_LARGE_UPLOAD_BYTES = 3 << 20
"""Below this, waking a thread costs more than it saves."""
_HELPER_COUNTS = (0, 2, 5)
_SAMPLE_COUNT = 5
"""The timed uploads for each helper count."""


@cache
def _get_upload_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(_HELPER_COUNTS), "stridescope-upload")


class LargeUpload:
    """The repeated upload to one range of `allocation`, from byte offset `start`. `pinned_block` has its size."""

    def __init__(self, allocation: cl.Buffer, start: int, pinned_block: Array) -> None:
        self._allocation, self._start, self._block = allocation, start, pinned_block
        self._samples: dict[int, list[float]] = {count: [] for count in _HELPER_COUNTS}
        self.helper_count: int | None = None
        """The fastest count, once all are measured."""

    def enqueue_array(self, queue: cl.CommandQueue, array: Array) -> list[cl.Event]:
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self.helper_count is not None:
            return self._enqueue_parts(queue, source, self.helper_count)
        helper_count, samples = min(self._samples.items(), key=lambda item: len(item[1]))
        start_time = time.perf_counter()
        events = self._enqueue_parts(queue, source, helper_count)
        queue.finish()
        samples.append(time.perf_counter() - start_time)
        if min(map(len, self._samples.values())) == _SAMPLE_COUNT:
            self.helper_count = min(self._samples, key=lambda count: statistics.median(self._samples[count]))
        return events

    def _enqueue_parts(self, queue: cl.CommandQueue, source: Array, helper_count: int) -> list[cl.Event]:
        """The driver gets the first part as it is. Meanwhile, each helper copies another part to pinned memory."""
        starts = [align_size(len(source) * index // (helper_count + 1)) for index in range(helper_count + 1)]
        first_part, *parts = (slice(start, end) for start, end in pairwise([*starts, len(source)]))
        copies = [_get_upload_pool().submit(np.copyto, self._block[part], source[part]) for part in parts]
        try:
            events = [cl.enqueue_copy(queue, self._allocation, source[first_part], dst_offset=self._start)]
            for part, copy in zip(parts, copies, strict=True):
                copy.result()
                block, offset = self._block[part], self._start + part.start
                events.append(cl.enqueue_copy(queue, self._allocation, block, dst_offset=offset, is_blocking=False))
                queue.flush()
        except BaseException:
            # A helper that is still copying would corrupt the next upload.
            wait(copies)
            raise
        return events
