"""Copying tensors between host and device. A transfer has a high fixed cost, so adjacent small tensors share one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from stridescope.ir.graph import Node
from stridescope.ir.layout import Layout, pack_array
from stridescope.ir.types import DTYPES, Array
from stridescope.runtime.binding import Binding
from stridescope.runtime.opencl.large_upload import MIN_LARGE_UPLOAD_BYTES, LargeUpload
from stridescope.runtime.opencl.memory import OpenclMemory

_MAX_BATCHED_TENSOR_BYTES = 1 << 17
_MAX_GAP_BYTES = 1 << 15
_BYTE = np.dtype(np.uint8)


class BufferRange(NamedTuple):
    allocation: cl.Buffer
    start: int
    end: int

    @property
    def byte_count(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class _TensorTransfer:
    name: str
    layout: Layout
    dtype: np.dtype
    extent: BufferRange
    """The tensor's own bytes if `is_contiguous`, and otherwise its entire buffer."""
    shape: tuple[int, ...]
    is_contiguous: bool

    def view_block(self, block: Array, start: int) -> Array:
        """Return this tensor's part of `block`, which mirrors the allocation from byte offset `start`."""
        shape = self.shape if self.is_contiguous else (self.extent.byte_count // self.dtype.itemsize,)
        return np.ndarray(shape, self.dtype, block, self.extent.start - start)

    def pack_array(self, array: Array) -> Array:
        return array if self.is_contiguous else pack_array(array, self.layout)


class Transfers:
    """The uploads or downloads of some nodes' values, for one binding."""

    def __init__(
        self, memory: OpenclMemory, binding: Binding, nodes: Mapping[str, Node], is_batched: bool = False
    ) -> None:
        """With `is_batched`, an upload may also zero unused bytes between the tensors."""
        self._memory = memory
        self._transfers = [_create_transfer(memory, binding, name, node) for name, node in nodes.items()]
        self._batches = list(_group_transfers(self._transfers, is_batched))
        self._large_uploads: dict[BufferRange, LargeUpload] = {}

    @cached_property
    def _staging(self) -> list[tuple[Array, list[Array]] | None]:
        """For each batch of several tensors, a staging block and each tensor's view of it."""
        blocks: list[tuple[Array, list[Array]] | None] = []
        for span, transfers in self._batches:
            if len(transfers) == 1:
                blocks.append(None)
                continue
            block = self._memory.allocate_host_array((span.byte_count,), _BYTE)
            # A gap may hold another tensor's halo.
            block[:] = 0
            blocks.append((block, [transfer.view_block(block, span.start) for transfer in transfers]))
        return blocks

    def prepare_staging(self) -> None:
        _ = self._staging

    def upload(self, queue: cl.CommandQueue, arrays: Mapping[str, Array]) -> list[cl.Event]:
        """Enqueue the uploads. Every node must own its buffer."""
        events = []
        for (span, transfers), staging in zip(self._batches, self._staging, strict=True):
            packed = [transfer.pack_array(arrays[transfer.name]) for transfer in transfers]
            if not staging and span.byte_count >= MIN_LARGE_UPLOAD_BYTES and self._memory.device.target.is_gpu:
                events += self._get_large_upload(span).enqueue_array(queue, packed[0])
                continue
            block, views = staging or (np.ascontiguousarray(packed[0]), [])
            for view, array in zip(views, packed, strict=False):
                view[...] = array
            # NVIDIA's driver uploads an image from pageable memory about 60 microseconds sooner if the call blocks.
            is_blocking = (
                self._memory.device.target.is_gpu and not staging and span.byte_count > _MAX_BATCHED_TENSOR_BYTES
            )
            events.append(
                cl.enqueue_copy(queue, span.allocation, block, dst_offset=span.start, is_blocking=is_blocking)
            )
        return events

    def _get_large_upload(self, span: BufferRange) -> LargeUpload:
        if span not in self._large_uploads:
            block = self._memory.allocate_host_array((span.byte_count,), _BYTE)
            self._large_uploads[span] = LargeUpload(span.allocation, span.start, block)
        return self._large_uploads[span]

    def download(self, queue: cl.CommandQueue) -> tuple[dict[str, Array], list[cl.Event]]:
        """Enqueue the downloads. The arrays are valid once the events are complete."""
        arrays, events = {}, []
        for span, transfers in self._batches:
            block = self._memory.allocate_host_array((span.byte_count,), _BYTE)
            events.append(cl.enqueue_copy(queue, block, span.allocation, src_offset=span.start, is_blocking=False))
            for transfer in transfers:
                arrays[transfer.name] = transfer.view_block(block, span.start)
                if not transfer.is_contiguous:
                    events[-1].wait()
                    arrays[transfer.name] = np.asarray(arrays[transfer.name][transfer.layout.compute_addresses()])
        return {
            transfer.name: arrays[transfer.name]
            if transfer.extent.byte_count
            else np.empty(transfer.shape, transfer.dtype)
            for transfer in self._transfers
        }, events


def _create_transfer(memory: OpenclMemory, binding: Binding, name: str, node: Node) -> _TensorTransfer:
    layout, dtype, sizes = node.assigned_layout, DTYPES[node.type.dtype], binding.sizes
    if layout.is_row_major != 1 or layout.has_halo:
        layout = binding.get_layout(node)
    allocation, start = memory.locate_value(binding, node.id)
    count = sizes(node.type.element_count)
    is_contiguous = not count or (layout.is_row_major == 1 and not layout.has_halo)
    first, count = (sizes(layout.offset), count) if is_contiguous else (0, sizes(layout.buffer_size))
    extent = BufferRange(allocation, start + first * dtype.itemsize, start + (first + count) * dtype.itemsize)
    return _TensorTransfer(name, layout, dtype, extent, sizes.evaluate_shape(layout.shape), is_contiguous)


def _group_transfers(
    transfers: list[_TensorTransfer], is_batched: bool
) -> Iterator[tuple[BufferRange, list[_TensorTransfer]]]:
    batches: list[list[_TensorTransfer]] = []
    for transfer in sorted(transfers, key=lambda transfer: (transfer.extent.allocation.int_ptr, transfer.extent.start)):
        if not transfer.extent.byte_count:
            continue
        if not (is_batched and batches and _can_share_transfer(batches[-1][-1].extent, transfer.extent)):
            batches.append([])
        batches[-1].append(transfer)
    for batch in batches:
        yield BufferRange(batch[0].extent.allocation, batch[0].extent.start, batch[-1].extent.end), batch


def _can_share_transfer(first: BufferRange, second: BufferRange) -> bool:
    """Overlapping outputs get separate transfers, so that the caller can modify them independently."""
    is_adjacent = first.allocation is second.allocation and 0 <= second.start - first.end <= _MAX_GAP_BYTES
    return is_adjacent and max(first.byte_count, second.byte_count) <= _MAX_BATCHED_TENSOR_BYTES
