"""A plan's memory on a device: the weights, a decoder's cache and the arena."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyopencl as cl

from stridescope.errors import DeviceError
from stridescope.ir.graph import Graph, Node
from stridescope.ir.layout import pack_array, transpose_to_storage_order
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array
from stridescope.ops.base import Constant, Input, Output
from stridescope.runtime.arena import align_size
from stridescope.runtime.binding import Binding
from stridescope.runtime.memory_planner import compute_buffer_bytes
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from stridescope.runtime.opencl.pinned_pool import PinnedPool

_NO_SIZES = SymbolBindings({})
type _Extent = tuple[int, int, int]
"""An allocation index, a byte offset and a size in bytes."""
_HUGE_PAGE_MIN_BYTES, _PAGE_BYTES = 1 << 22, 1 << 12
_BATCH_BYTES = 1 << 18
_MIN_CACHE_HEADROOM_BYTES = 1 << 18
"""Growing a decoder's cache takes as long as many tokens do."""


def _add_cache_headroom(byte_count: int) -> int:
    return byte_count + max(byte_count // 2, _MIN_CACHE_HEADROOM_BYTES)


class OpenclMemory:
    def __init__(self, device: OpenclDeviceBase, graph: Graph) -> None:
        self.device = device
        self.allocations: list[cl.Buffer] = []
        # Two sets of outputs: the one being downloaded, and the previous one, which the caller usually still holds.
        self._pinned_pool = (
            PinnedPool(device.context, 2 * len(graph.find_nodes(Output)) + 4) if device.target.is_gpu else None
        )
        self.queue = cl.CommandQueue(device.context)
        self._cache_nodes = [graph[node.alias.base] for node in graph.find_nodes(Input) if node.alias]
        self._cache_ids = {node.id for node in self._cache_nodes}
        self._cache_samples = {node.type: node for node in self._cache_nodes}
        nodes = (*(graph[source] for consumer in graph for source in consumer.inputs), *graph)
        self.weights = {node.id: node for node in nodes if isinstance(node.op, Constant)}
        self._extents, self._pool_sizes = self._plan_pools(
            {node_id: compute_buffer_bytes(node, _NO_SIZES) for node_id, node in self.weights.items()}
        )
        """Of the tensors outside the arena: the weights in order of use, and then a decoder's cache."""
        self._has_halos = any(node.layout and node.layout.has_halo for node in graph)
        self._weight_pool_count = len(self._pool_sizes)
        self._cached_extents: tuple[object, object, Array] | None = None
        self._pools: dict[int, cl.Buffer] = {}
        self._require_capacity(sum(self._pool_sizes))
        self._zeros = self.create_buffer(np.zeros(1, np.float32))
        self.fault = self.create_buffer(np.zeros(1, np.int32))
        """A kernel that reads an out-of-range index stores its 1-based step number here."""

    def _plan_pools(self, byte_counts: Mapping[str, int], first_pool: int = 0) -> tuple[dict[str, _Extent], list[int]]:
        """A persistent kernel binds only a few allocations, so with those the tensors share pools, in order."""
        max_bytes = self.device.max_allocation_bytes
        extents: dict[str, _Extent] = {}
        sizes: list[int] = []
        for node_id, size in byte_counts.items():
            if size > max_bytes:
                kind = "cache" if node_id in self._cache_ids else "weight"
                raise DeviceError(f"{kind} {node_id} needs {size:,} contiguous bytes; the device allows {max_bytes:,}")
            if not (sizes and self.device.target.has_persistent_kernels and align_size(sizes[-1]) + size <= max_bytes):
                sizes.append(0)
            extents[node_id] = first_pool + len(sizes) - 1, align_size(sizes[-1]), size
            sizes[-1] = align_size(sizes[-1]) + size
        return extents, sizes

    def _does_cache_fit(self, sizes: SymbolBindings) -> bool:
        return all(
            node.id in self._extents and compute_buffer_bytes(node, sizes) <= self._extents[node.id][2]
            for node in self._cache_samples.values()
        )

    def has_room(self, binding: Binding, current: Binding) -> bool:
        """Return whether `binding` needs no other memory than `current` has."""
        return binding.arena is current.arena and self._does_cache_fit(binding.sizes)

    def reserve_cache(self, sizes: SymbolBindings) -> None:
        """Grow the buffers of a decoder's cache, which keep their contents between runs, to hold it at `sizes`."""
        if self._does_cache_fit(sizes):
            return
        required = {node.id: compute_buffer_bytes(node, sizes) for node in self._cache_nodes}
        max_bytes, first_pool = self.device.max_allocation_bytes, self._weight_pool_count
        extents, pool_sizes = self._plan_pools(
            {node_id: max(size, min(_add_cache_headroom(size), max_bytes)) for node_id, size in required.items()},
            first_pool,
        )
        self._require_capacity(sum(self._pool_sizes) + sum(pool_sizes))
        pools = dict(enumerate(map(self._allocate_buffer, pool_sizes), first_pool))
        for node_id in extents.keys() & self._extents.keys():
            (old_pool, old_start, old_size), (pool, start, size) = self._extents[node_id], extents[node_id]
            if byte_count := min(old_size, size):
                source = self._pools[old_pool]
                cl.enqueue_copy(
                    self.queue, pools[pool], source, byte_count=byte_count, src_offset=old_start, dst_offset=start
                )
        self.queue.finish()
        self._pools |= pools
        self._extents |= extents
        self._pool_sizes[first_pool:] = pool_sizes
        self._cached_extents = None

    def _allocate_buffer(self, size: int) -> cl.Buffer:
        if self.device.target.is_gpu or size < _HUGE_PAGE_MIN_BYTES:
            return cl.Buffer(self.device.context, cl.mem_flags.READ_WRITE, max(size, 1))
        # numpy requests huge pages, and PoCL does not. Streaming the weights then causes far fewer TLB misses.
        storage = np.empty(size + _PAGE_BYTES, np.uint8)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self.device.context, flags, hostbuf=storage[-storage.ctypes.data % _PAGE_BYTES :][:size])

    def _require_capacity(self, required_bytes: int) -> None:
        if required_bytes > (available := self.device.handle.global_mem_size):
            raise DeviceError(
                f"the model needs {required_bytes / 1e6:,.0f} MB, and {self.device.name} has {available / 1e6:,.0f} MB"
            )

    def create_buffer(self, array: Array) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.device.context, flags, hostbuf=array)

    def allocate_host_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return an uninitialized array for transfers, in pinned memory on a GPU."""
        return self._pinned_pool.allocate_array(shape, dtype) if self._pinned_pool else np.empty(shape, dtype)

    def load_weights(self) -> Iterator[int]:
        """Upload the weights, and yield the number that are loaded before each transfer.

        Adjacent small weights share a transfer, which costs as much as copying `_BATCH_BYTES`.
        """
        loaded_count = 0
        for (pool, *_), group in groupby(self.weights.values(), self._get_batch_key):
            yield loaded_count
            nodes = list(group)
            if pool not in self._pools:
                self._pools[pool] = self._allocate_buffer(self._pool_sizes[pool])
            if self._extents[nodes[0].id][2] >= _BATCH_BYTES and not self.device.target.is_gpu:
                self._pack_in_place(nodes[0])
            elif (batch := self._pack_batch(nodes)).size:
                cl.enqueue_copy(self.queue, self._pools[pool], batch, dst_offset=self._extents[nodes[0].id][1])
            loaded_count += len(nodes)

    def _get_batch_key(self, node: Node) -> tuple[int, int, int]:
        pool, start, size = self._extents[node.id]
        return pool, start // _BATCH_BYTES, (start + size) // _BATCH_BYTES

    def _pack_in_place(self, node: Node) -> None:
        """A CPU's buffers are in host memory, so mapping one saves a copy."""
        pool, start, _ = self._extents[node.id]
        array = transpose_to_storage_order(node.op.evaluate([]), node.assigned_layout)
        mapped, _ = cl.enqueue_map_buffer(
            self.queue, self._pools[pool], cl.map_flags.WRITE, start, array.shape, array.dtype
        )
        mapped[...] = array
        mapped.base.release(self.queue).wait()

    def _pack_batch(self, nodes: Sequence[Node]) -> Array:
        """Return the bytes from the start of the first of the adjacent weights `nodes` to the end of the last."""
        arrays = [pack_array(node.op.evaluate([]), node.assigned_layout).view(np.uint8) for node in nodes]
        if len(arrays) == 1:
            return arrays[0]
        offsets = [self._extents[node.id][1] - self._extents[nodes[0].id][1] for node in nodes]
        batch = np.zeros(offsets[-1] + arrays[-1].size, np.uint8)
        for offset, array in zip(offsets, arrays, strict=True):
            batch[offset : offset + array.size] = array
        return batch

    def reserve_arena(self, binding: Binding, use_exact_sizes: bool = False) -> None:
        """Reserve the allocations of the binding's own segment. They only grow, unless `use_exact_sizes` is set."""
        self._require_capacity(sum(self._pool_sizes) + binding.total_bytes)
        if use_exact_sizes:
            self.allocations.clear()
        for index, size in enumerate(binding.arena.allocation_sizes, binding.first_allocation):
            if index == len(self.allocations):
                self.allocations.append(self._allocate_buffer(size))
            elif self.allocations[index].size < size:
                # An allocation that has grown once, as in decoding, is likely to grow again.
                grown_size = min(self.allocations[index].size * 5 // 4, self.device.max_allocation_bytes)
                self.allocations[index] = self._allocate_buffer(max(size, grown_size))

    def get_used_allocations(self, binding: Binding) -> list[cl.Buffer]:
        """Return those of `binding.used_allocations` that are reserved."""
        return [self.allocations[index] for index in binding.used_allocations if index < len(self.allocations)]

    def locate_value(self, binding: Binding, node_id: str) -> tuple[cl.Buffer, int]:
        """Return the allocation that holds the node's value, and the byte offset of the value's buffer in it."""
        owner = binding.owners[node_id]
        if owner in self._extents:
            pool, start, _ = self._extents[owner]
            return self._pools[pool], start
        allocation, offset = binding.locations[owner]
        return self.allocations[allocation], offset

    def get_extents(self, binding: Binding, node_ids: Sequence[str]) -> tuple[list[cl.Buffer], Array]:
        """Return the allocations in use, weights first, and for each node the extent of its value's buffer."""
        locations, sizes, pool_count = binding.locations, binding.buffer_sizes, len(self._pool_sizes)
        cached = self._cached_extents
        if cached is None or cached[0] is not locations or cached[1] is not node_ids:
            indices = {allocation: index for index, allocation in enumerate(binding.used_allocations, pool_count)}
            rows = [
                self._extents.get(owner) or (indices[locations[owner][0]], locations[owner][1], sizes[owner])
                for owner in map(binding.owners.__getitem__, node_ids)
            ]
            cached = self._cached_extents = locations, node_ids, np.array(rows, np.int64).reshape(-1, 3)
        return [*map(self._pools.__getitem__, range(pool_count)), *self.get_used_allocations(binding)], cached[2]

    def get_zero_buffer(self, count: int) -> cl.Buffer:
        """Return a buffer of at least `count` float zeros."""
        if self._zeros.size < 4 * count:
            self._zeros = self.create_buffer(np.zeros(count, np.float32))
        return self._zeros

    def fill_buffer(self, queue: cl.CommandQueue, buffer: cl.Buffer, byte: int, start: int, size: int) -> None:
        if size:
            cl.enqueue_fill_buffer(queue, buffer, np.array(byte, np.uint8), start, size)

    def zero_halos(self, queue: cl.CommandQueue, binding: Binding) -> None:
        for node in binding.buffers if self._has_halos else ():
            if node.assigned_layout.has_halo:
                buffer, start = self.locate_value(binding, node.id)
                self.fill_buffer(
                    queue, buffer, node.assigned_layout.halo_value % 256, start, binding.buffer_sizes[node.id]
                )
