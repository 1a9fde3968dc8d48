"""Immutable graphs. A pass builds a new graph that shares every node that it did not change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, final

import numpy as np

from stridescope.document import FileHeader, QuantizationRecord
from stridescope.ir.decisions import InPlaceVerdict
from stridescope.ir.dims import Dim, find_symbols
from stridescope.ir.formats import Format
from stridescope.ir.formula import Formula, promote_to_f32
from stridescope.ir.layout import Layout, PadAmounts
from stridescope.ir.op import Op
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array, Requirement, TensorType


@final
@dataclass(frozen=True)
class LayoutConstraint:
    """The storage that the graph's author requests for a value."""

    format: Format | None = None
    lower: PadAmounts = ()
    upper: PadAmounts = ()
    dynamic_padding_axes: frozenset[int] = frozenset()
    uses_onednn: bool = False
    """The `openvino-onednn` policy treats this node as a oneDNN kernel."""


@final
@dataclass(frozen=True)
class BufferAlias:
    """A value is stored in the buffer of node `base` if `condition` holds, and otherwise in its own buffer."""

    base: str
    condition: Dim = 1


@dataclass(frozen=True)
class Expansion:
    """The primitives that a composite op expands to."""

    nodes: tuple[Node, ...]
    results: tuple[str, ...]


@final
@dataclass(frozen=True, eq=False)
class Node:
    id: str
    op: Op
    inputs: tuple[str, ...] = ()
    """The op's operands, then the epilogue's."""
    types: tuple[TensorType, ...] = ()
    """One per output. Only composite ops have several."""
    name: str = ""
    tensor_names: tuple[str, ...] = ()
    """The outputs' names in the file."""
    ports: tuple[int, ...] = ()
    origin: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    error: str | None = None
    expansion: Expansion | None = None
    layout_constraint: LayoutConstraint | None = None
    epilogue: Formula | None = None
    """A formula that is applied to the op's result, its operand 0, before the store."""
    layout: Layout | None = None
    alias: BufferAlias | None = None
    in_place: InPlaceVerdict | None = None
    lifetime: tuple[int, int] | None = None
    """For a node that may own a buffer, the first and last position in execution order at which it is live."""
    kernel: str | None = None
    custom_source: str | None = None
    """OpenCL source that replaces its generated kernel."""
    quantization: QuantizationRecord | None = None
    """What the levels of a quantized tensor mean. It is only shown: the arithmetic is in the ops."""

    def copy_with(self, **changes: Any) -> Node:
        # Several times faster than dataclasses.replace, which matters on large graphs.
        node = object.__new__(Node)
        object.__setattr__(node, "__dict__", self.__dict__ | changes)
        return node

    @property
    def type(self) -> TensorType:
        return self.types[0]

    @property
    def assigned_layout(self) -> Layout:
        """The layout, for code that runs after the choose-formats pass."""
        assert self.layout is not None
        return self.layout

    @property
    def edges(self) -> list[tuple[str, int]]:
        """The id of each input node, with the index of the output that is read."""
        return list(zip(self.inputs, self.ports or (0,) * len(self.inputs), strict=True))

    @property
    def operands(self) -> tuple[str, ...]:
        return self.inputs[: len(self.inputs) - self.epilogue.arity + 1] if self.epilogue else self.inputs

    @property
    def is_free(self) -> bool:
        """Whether it launches no kernel for any input shapes."""
        if not self.op.needs_launch:
            return True
        return self.op.category == "movement" and self.in_place is not None and self.in_place.condition == 1

    def merge_origins(self, *others: Node) -> Node:
        """Return a copy whose origin includes the origins of `others`."""
        return self.copy_with(origin=tuple(dict.fromkeys(origin for node in (self, *others) for origin in node.origin)))

    def evaluate(self, inputs: Sequence[Array], sizes: SymbolBindings) -> Array:
        """Compute the op and its epilogue with the numpy reference."""
        count = len(self.operands)
        result = self.op.bind_symbols(sizes).evaluate(list(map(promote_to_f32, inputs[:count])))
        with np.errstate(all="ignore"):
            result = self.epilogue.evaluate([result, *inputs[count:]]) if self.epilogue else result
            return result.astype(DTYPES[self.type.dtype], copy=False)


@dataclass(frozen=True)
class Segment:
    """Consecutive nodes of which only the first runs on the host. Memory is planned for one segment at a time."""

    nodes: list[Node]
    requirements: list[tuple[str, Requirement]]
    """The requirements whose symbols are all known from this segment on, each with its node's id."""


def _read_no_declared_type(node: Node, port: int) -> None:
    """Not a lambda, because a graph from `Builder` is pickled for the worker."""


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: dict[str, Node]
    """In execution order."""
    name: str = "graph"
    requirements: tuple[tuple[str, Requirement], ...] = field(default=())
    """The conditions that each run must check, each with the id of the node that requires it."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The file's metadata."""
    specialization_keys: frozenset[str] = frozenset()
    """The inputs whose values, and the symbols whose sizes, would let more of the graph compile if they were
    constant.
    """
    state_initializers: Mapping[str, tuple[str, int] | None] = field(default_factory=dict)
    """For each state input of an imported graph, the node and port of its initial value, or None for zeros."""
    header: FileHeader | None = None
    """None unless the graph is the top level of a model file."""
    optional_inputs: Mapping[str, Node] = field(default_factory=dict)
    """By name, the input node that replaces the constant of the same id if a run provides that input."""
    read_declared_type: Callable[[Node, int], TensorType | None] = _read_no_declared_type
    """Returns the type that the file declares for an output of an imported node, with a symbol for each dynamic size.

    It is read only for a node that cannot be lowered.
    """
    missing_outputs: Mapping[str, str] = field(default_factory=dict)
    """From shape inference on, the reason for each output that depends on a node that cannot run."""

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, node_id: str) -> Node:
        return self.nodes[node_id]

    def find_nodes(self, op_type: type[Op]) -> list[Node]:
        return [node for node in self if isinstance(node.op, op_type)]

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        """The ids of each node's consumers, without duplicates."""
        consumers: dict[str, list[str]] = {node: [] for node in self.nodes}
        for node in self:
            for source in node.inputs:
                source_consumers = consumers[source]
                if not source_consumers or source_consumers[-1] != node.id:
                    source_consumers.append(node.id)
        return consumers

    @cached_property
    def input_types(self) -> Mapping[str, TensorType]:
        return dict(filter(None, (node.op.input_declaration for node in self)))

    @cached_property
    def assumptions(self) -> Mapping[Dim, frozenset[str]]:
        """The condition of each requirement that is an assumption, with its symbols."""
        conditions = (requirement.condition for _, requirement in self.requirements if requirement.is_assumption)
        return {condition: find_symbols(condition) for condition in conditions}

    @cached_property
    def segments(self) -> list[Segment]:
        """The nodes in execution order, split before each host node."""
        segments = [Segment([], [])]
        first_segment_indices: dict[str | None, int] = {}
        for node in self:
            if node.op.runs_on_host:
                for name in node.op.defined_names:
                    first_segment_indices.setdefault(name, len(segments))
                segments.append(Segment([], []))
            segments[-1].nodes.append(node)
        for node_id, requirement in self.requirements:
            dependencies = (
                (requirement.body_label, *find_symbols(requirement.condition)) if first_segment_indices else (None,)
            )
            segments[max(first_segment_indices.get(name, 0) for name in dependencies)].requirements.append(
                (node_id, requirement)
            )
        return segments

    @cached_property
    def highest_used_ports(self) -> dict[str, int]:
        """By node id, the highest output index that a consumer reads. It is 0 for a node that is absent."""
        ports: dict[str, int] = {}
        for node in self:
            for source, port in zip(node.inputs, node.ports, strict=False):
                ports[source] = max(port, ports.get(source, 0))
        return ports

    @cached_property
    def body_node_ids(self) -> frozenset[str]:
        """The nodes inside a branch or loop body, which may run many times or not at all."""
        depths = accumulate(node.op.nesting_change for node in self)
        return frozenset(node.id for node, depth in zip(self, depths, strict=True) if depth)

    def is_result(self, node_id: str) -> bool:
        return any(self[consumer].op.is_output for consumer in self.consumers[node_id])

    def replace_nodes(self, nodes: dict[str, Node]) -> Graph:
        """Return a copy with `nodes` replaced. Each replacement must have the same inputs as the original."""
        if not nodes:
            return self
        graph = replace(self, nodes=self.nodes | nodes)
        graph.__dict__["consumers"] = self.consumers
        return graph

    def compute_buffer_owners(
        self,
        sizes: SymbolBindings | None = None,
        nodes: Iterable[Node] | None = None,
        known_owners: Mapping[str, str] | None = None,
    ) -> dict[str, str]:
        """Return, by node id, the id of the node that owns its buffer.

        Args:
            sizes: Symbol values for run-time verdicts. Without them, those verdicts count as in place.
            nodes: The nodes to resolve; by default, all.
            known_owners: The result for other nodes, at which a chain of aliases ends early.
        """
        owners: dict[str, str] = {}
        for node in self if nodes is None else nodes:
            if not node.alias:
                owners[node.id] = node.id
                continue
            alias_chain = []
            while node.id not in owners and node.alias and (sizes is None or sizes(node.alias.condition)):
                alias_chain.append(node.id)
                node = self[known_owners.get(node.alias.base, node.alias.base) if known_owners else node.alias.base]
            owners.update(dict.fromkeys(alias_chain, owners.setdefault(node.id, node.id)))
        return owners


class GraphRewriter:
    """Builds a new graph in one sweep. Iterating copies each node, with its inputs redirected, into the new graph."""

    def __init__(self, graph: Graph) -> None:
        self.source = graph
        self.nodes: dict[str, Node] = {}
        self._replacements: dict[str, str] = {}

    def __iter__(self) -> Iterator[Node]:
        replacements = self._replacements
        for node in self.source:
            if replacements and not replacements.keys().isdisjoint(node.inputs):
                node = node.copy_with(inputs=tuple(replacements.get(source, source) for source in node.inputs))
            self.nodes[node.id] = node
            yield node

    def __getitem__(self, node_id: str) -> Node:
        return self.nodes[node_id]

    def add_nodes(self, *nodes: Node) -> None:
        """Add or replace `nodes`, and move them to the end of the execution order."""
        for node in nodes:
            self.nodes.pop(node.id, None)
            self.nodes[node.id] = node

    def bypass_node(self, node: Node, replacement_id: str) -> None:
        """Remove `node`, and redirect its consumers to `replacement_id`."""
        del self.nodes[node.id]
        self._replacements[node.id] = replacement_id

    def generate_id(self, preferred_id: str) -> str:
        node_id, suffix = preferred_id, 1
        while node_id in self.nodes or node_id in self.source.nodes:
            suffix += 1
            node_id = f"{preferred_id}{suffix}"
        return node_id

    def build_graph(self, prune: bool = True) -> Graph:
        """Return the new graph. With `prune`, remove the nodes that this rewrite left without consumers."""
        if self.nodes == self.source.nodes and list(self.nodes) == list(self.source.nodes):
            return self.source  # It keeps its cached properties.
        if prune:
            live_ids: set[str] = set()
            consumers = self.source.consumers
            for node in reversed(list(self.nodes.values())):
                if node.id in live_ids or node.op.input_declaration or consumers.get(node.id) == []:
                    live_ids.update(node.inputs)
                else:
                    del self.nodes[node.id]
        return replace(self.source, nodes=self.nodes)
