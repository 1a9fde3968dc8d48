"""Placing one segment's buffers at given sizes. Whatever does not depend on the sizes is computed once."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stridescope.errors import DeviceError, InputError
from stridescope.ir.dims import Dim, find_symbols
from stridescope.ir.graph import Graph, Node
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array
from stridescope.ops.base import Input
from stridescope.runtime.arena import Arena, plan_arena
from stridescope.runtime.inputs import describe_unmet_requirement
from stridescope.runtime.size_table import SizeTable

MAX_ELEMENTS = 2**31 - 2**16
"""Kernels use 32-bit indices within a buffer."""
_SMALL_INPUT_BYTES = 1 << 13
"""Inputs up to this size are placed adjacently, so that one transfer uploads them."""
_MAX_CACHED_PATTERNS = 16
_MIN_HEADROOM_BYTES, _MAX_HEADROOM_BYTES = 1 << 12, 1 << 20


def _compute_symbolic_bytes(node: Node) -> Dim:
    return node.assigned_layout.buffer_size * DTYPES[node.type.dtype].itemsize


def compute_buffer_bytes(node: Node, sizes: SymbolBindings) -> int:
    """Return the size of the buffer that the node owns."""
    return sizes(_compute_symbolic_bytes(node))


@dataclass(frozen=True)
class BufferSharing:
    """The buffer owners for one outcome of the run-time in-place conditions."""

    owners: dict[str, str]
    buffers: list[Node]
    requests: SizeTable

    def evaluate_requests(self, sizes: SymbolBindings) -> Array:
        table = self.requests.evaluate_sizes(sizes)
        # Columns 0 and 3 are BufferRequest's byte_count and has_priority.
        table[:, 3] &= table[:, 0] <= _SMALL_INPUT_BYTES
        return table


class MemoryPlanner:
    def __init__(
        self, graph: Graph, segment_index: int, max_allocation_bytes: int | None, isolate_buffers: bool
    ) -> None:
        self._graph, self._segment_index = graph, segment_index
        self._max_allocation_bytes, self._isolate_buffers = max_allocation_bytes, isolate_buffers
        self._nodes = graph.segments[segment_index].nodes
        self._conditions = list({node.alias.condition: None for node in self._nodes if node.alias})
        self._requirements = {requirement.condition for _, requirement in graph.segments[segment_index].requirements}
        self._nodes_by_element_count: dict[Dim, Node] = {}
        for node in self._nodes:
            for count in (node.layout.buffer_size, node.type.element_count) if node.layout else ():
                self._nodes_by_element_count.setdefault(count, node)
        self._symbols = frozenset().union(*map(find_symbols, self._nodes_by_element_count))
        self._sharing_by_pattern: dict[tuple[int, ...], BufferSharing] = {}

    def validate_sizes(self, sizes: SymbolBindings, known_owners: Mapping[str, str] | None = None) -> BufferSharing:
        """Return the buffer owners at `sizes`. Raise InputError if the graph does not allow these sizes."""
        if not all(map(sizes, self._requirements)):
            raise InputError(describe_unmet_requirement(self._graph, sizes, self._segment_index))
        for count, node in self._nodes_by_element_count.items():
            if sizes(count) > MAX_ELEMENTS:
                raise InputError(f"node {node.id} would hold {sizes(count):,} elements; the limit is {MAX_ELEMENTS:,}")
        return self._get_sharing(sizes, known_owners)

    def plan_buffers(
        self, sizes: SymbolBindings, known_owners: Mapping[str, str], has_headroom: bool = False
    ) -> tuple[BufferSharing, list[int], Arena]:
        """Return the buffer owners, each buffer's size in bytes, and the arena.

        `known_owners` are those of the earlier segments. With `has_headroom`, small buffers get room to grow.
        """
        sharing = self.validate_sizes(sizes, known_owners)
        requests = sharing.evaluate_requests(sizes)
        if has_headroom:
            requests[:, 0] += np.clip(requests[:, 0], _MIN_HEADROOM_BYTES, _MAX_HEADROOM_BYTES)
        buffer_sizes = requests[:, 0].tolist()
        if self._max_allocation_bytes and (max_size := max(buffer_sizes, default=0)) > self._max_allocation_bytes:
            node = sharing.buffers[buffer_sizes.index(max_size)]
            raise DeviceError(
                f"node {node.id} needs {max_size:,} contiguous bytes; the device allows {self._max_allocation_bytes:,}"
            )
        values = {name: sizes.values[name] for name in self._symbols if name in sizes.values}
        rounded = SymbolBindings({name: _round_up_to_power_of_two(value) for name, value in values.items()})
        # Rounded sizes may violate the model's requirements, but any stacking order is safe.
        rounded_requests = np.clip(sharing.evaluate_requests(rounded), 0, 1 << 40) if rounded.values != values else None
        arena = plan_arena(requests, self._max_allocation_bytes, self._isolate_buffers, rounded_requests)
        return sharing, buffer_sizes, arena

    def _get_sharing(self, sizes: SymbolBindings, known_owners: Mapping[str, str] | None) -> BufferSharing:
        if (pattern := sizes.evaluate_shape(self._conditions)) not in self._sharing_by_pattern:
            if len(self._sharing_by_pattern) >= _MAX_CACHED_PATTERNS:
                self._sharing_by_pattern.clear()
            owners = self._graph.compute_buffer_owners(sizes, self._nodes, known_owners)
            lifetimes = [(node, node.lifetime) for node in self._nodes if node.lifetime and owners[node.id] == node.id]
            rows = [
                (_compute_symbolic_bytes(node), *lifetime, int(isinstance(node.op, Input)))
                for node, lifetime in lifetimes
            ]
            self._sharing_by_pattern[pattern] = BufferSharing(
                owners, [node for node, _ in lifetimes], SizeTable(rows, 4)
            )
        return self._sharing_by_pattern[pattern]


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length() if value > 0 else value
