"""A plan at one set of sizes, with its conditions evaluated and its buffers placed. Earlier runs do not affect it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import takewhile

from stridescope.ir.graph import Graph, Node
from stridescope.ir.layout import Layout
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ops.base import Constant
from stridescope.ops.host import HostCall, Take
from stridescope.runtime.arena import Arena, BufferRequest, compute_live_peak
from stridescope.runtime.control_flow import ResolvedSizes
from stridescope.runtime.memory_planner import MemoryPlanner
from stridescope.runtime.prefix_map import PrefixMap

_MAX_CACHED_SUCCESSORS = 4


class Binder:
    """Creates the bindings of one graph. `plan_arena` describes the constructor's options."""

    def __init__(self, graph: Graph, max_allocation_bytes: int | None, isolate_buffers: bool) -> None:
        self._graph = graph
        self._constant_owners = {node.id: node.id for node in graph.find_nodes(Constant)}
        self._get_memory_planner: Callable[[int], MemoryPlanner] = cache(
            lambda index: MemoryPlanner(graph, index, max_allocation_bytes, isolate_buffers)
        )

    def bind_first_segment(self, symbol_values: Mapping[str, int], has_headroom: bool = False) -> "Binding":
        empty_binding = Binding(self._graph, SymbolBindings(symbol_values), self._constant_owners, binder=self)
        return replace(self.bind_next_segment(empty_binding, empty_binding.sizes, 0, has_headroom), previous=None)

    def bind_growing_sizes(self, symbol_values: Mapping[str, int], last: "Binding | None") -> "Binding":
        """Like `bind_first_segment`, but keep the addresses of `last` while its buffers are large enough."""
        resized = last and self.resize_binding(last, symbol_values)
        return resized or self.bind_first_segment(symbol_values, has_headroom=True)

    def resize_binding(self, binding: "Binding", symbol_values: Mapping[str, int]) -> "Binding | None":
        """Return `binding` with other sizes and the same addresses, or None if its buffers do not suffice."""
        sizes = SymbolBindings(symbol_values)
        sharing = self._get_memory_planner(0).validate_sizes(sizes)
        if sharing.buffers is not binding.buffers:
            return None
        fits = (sharing.evaluate_requests(sizes)[:, 0] <= list(binding.buffer_sizes.values())).all()
        return replace(binding, sizes=sizes) if fits else None

    def bind_next_segment(
        self, previous: "Binding", sizes: SymbolBindings, segment_index: int, has_headroom: bool = False
    ) -> "Binding":
        planner = self._get_memory_planner(segment_index)
        sharing, buffer_sizes, arena = planner.plan_buffers(sizes, previous.owners, has_headroom)
        first_allocation, buffer_ids = previous.segment_allocations.stop, [node.id for node in sharing.buffers]
        locations = [(first_allocation + allocation, offset) for allocation, offset in arena.locations]

        def extend_mapping[Value](base: Mapping[str, Value], items: dict[str, Value]) -> Mapping[str, Value]:
            # A copy for each segment would take quadratic time and memory. Most graphs have one, and dicts are faster.
            return PrefixMap.extend_mapping(base, items) if segment_index else {**base, **items}

        return Binding(
            self._graph,
            sizes,
            extend_mapping(previous.owners, sharing.owners),
            sharing.buffers,
            arena,
            extend_mapping(previous.locations, dict(zip(buffer_ids, locations, strict=True))),
            extend_mapping(previous.buffer_sizes, dict(zip(buffer_ids, buffer_sizes, strict=True))),
            self,
            previous,
            segment_index,
            first_allocation,
            previous.total_bytes,
        )


@dataclass(frozen=True, eq=False)
class Binding:
    """Covers a graph up to the end of one segment; most have only one. The reference needs only graph and sizes."""

    graph: Graph
    sizes: SymbolBindings
    owners: Mapping[str, str] = field(default_factory=dict)
    """The owner of each node's buffer, only for the segments that ran."""
    buffers: list[Node] = field(default_factory=list)
    """This segment's buffer owners, in the order of `arena.locations`."""
    arena: Arena = field(default_factory=lambda: Arena([], []))
    """Of this segment alone."""
    locations: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Each buffer's byte offset in an allocation, whose index counts those of the earlier segments."""
    buffer_sizes: Mapping[str, int] = field(default_factory=dict)
    """In bytes."""
    binder: Binder | None = None
    previous: "Binding | None" = None
    segment_index: int = 0
    first_allocation: int = 0
    earlier_bytes: int = 0
    """The count and the total size of the earlier segments' allocations."""
    execution_history: list[tuple[int, ResolvedSizes]] = field(default_factory=list)
    """Only in the first segment's binding: the later segments that the last run executed."""

    def get_successor(self, segment_index: int, resolved_sizes: ResolvedSizes) -> "Binding":
        """Return the binding of the segment that runs next, given the sizes that its host node resolved."""
        if segment_index <= self.segment_index:
            ancestor = self
            while ancestor.previous and segment_index <= ancestor.segment_index:
                ancestor = ancestor.previous
            return ancestor.get_successor(segment_index, resolved_sizes)
        if (segment_index, resolved_sizes) not in self._successors:
            if len(self._successors) >= _MAX_CACHED_SUCCESSORS:
                self._successors.clear()
            sizes = SymbolBindings(self.sizes.values | dict(resolved_sizes)) if resolved_sizes else self.sizes
            binder = self.binder or Binder(self.graph, None, False)
            self._successors[segment_index, resolved_sizes] = binder.bind_next_segment(self, sizes, segment_index)
        return self._successors[segment_index, resolved_sizes]

    @cached_property
    def _successors(self) -> dict[tuple[int, ResolvedSizes], "Binding"]:
        return {}

    def merge_segments(self) -> "Binding":
        """Return a binding with every segment of the last run or, before a run, those that the inputs determine."""
        heads = enumerate(segment.nodes[0].op for segment in self.graph.segments[1:])
        unconditional_heads = takewhile(
            lambda head: isinstance(head[1], HostCall | Take) and not head[1].defined_symbols, heads
        )
        last, buffers, allocation_sizes = self, list(self.buffers), list(self.arena.allocation_sizes)
        history = self.execution_history or [(index + 1, ()) for index, _ in unconditional_heads]
        for segment_index, resolved_sizes in history:
            last = last.get_successor(segment_index, resolved_sizes)
            buffers += last.buffers
            allocation_sizes += last.arena.allocation_sizes
        if last is self:
            return self
        arena = Arena(list(last.locations.values()), allocation_sizes)
        return replace(last, buffers=buffers, arena=arena, first_allocation=0, earlier_bytes=0)

    @property
    def segment_allocations(self) -> range:
        """The indices of the allocations that belong to this binding's own segment."""
        return range(self.first_allocation, self.first_allocation + len(self.arena.allocation_sizes))

    @cached_property
    def used_allocations(self) -> Sequence[int]:
        """The indices of the allocations that this segment accesses, in order. The last one downloads from any."""
        if self.segment_index in (0, len(self.graph.segments) - 1):
            return range(self.segment_allocations.stop)
        nodes = self.graph.segments[self.segment_index].nodes
        owner_ids = (self.owners.get(node_id, "") for node in nodes for node_id in (node.id, *node.inputs))
        indices = {self.locations[owner_id][0] for owner_id in owner_ids if owner_id in self.locations}
        return sorted(indices.union(self.segment_allocations))

    @property
    def total_bytes(self) -> int:
        """The size of the allocations of this segment and the earlier ones."""
        return self.earlier_bytes + self.arena.total_bytes

    @property
    def live_peak_bytes(self) -> int:
        return compute_live_peak(
            [BufferRequest(self.buffer_sizes[node.id], *node.lifetime) for node in self.buffers if node.lifetime]
        )

    @cached_property
    def _layouts(self) -> dict[Layout, Layout]:
        return {}

    def get_layout(self, node: Node) -> Layout:
        if node.assigned_layout not in self._layouts:
            self._layouts[node.assigned_layout] = node.assigned_layout.bind_symbols(self.sizes)
        return self._layouts[node.assigned_layout]
