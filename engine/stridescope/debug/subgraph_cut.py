"""The boundary of a subset of a model's nodes, with the values that cross it in the full model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stridescope.debug.provenance import compute_reference_values
from stridescope.files import write_bytes
from stridescope.importers.graph_assembly import Port
from stridescope.ir.graph import Node
from stridescope.ir.types import Array, TensorType
from stridescope.ops.base import Constant, Input, Output
from stridescope.session.inputs import PreparedRun


class SubgraphCut(NamedTuple):
    nodes: list[Node]
    input_ports: list[Port]
    constant_ports: list[Port]
    output_ports: list[Port]


class SubgraphFiles(NamedTuple):
    contents: dict[str, bytes]
    """By file suffix. The last file is the one to open."""
    inputs: dict[str, Array]
    node_count: int

    def write_model(self, path: Path) -> None:
        for suffix, content in self.contents.items():
            write_bytes(path if path.suffix.lower() == suffix else path.with_suffix(suffix), content)


class SubgraphCutter(ABC):
    """The base class of the extractor of each file format."""

    file_node_count: int

    def __init__(self, run: PreparedRun, folds_constants: bool) -> None:
        """With `folds_constants`, a node that depends on no graph input becomes a constant in a subgraph."""
        self._folds_constants = folds_constants
        self.run = run
        self.graph, self._lowered = run.plan.get_graph_after("infer-shapes"), run.plan.get_graph_after("lower")
        self._values: dict[str, Array] = {}

    @abstractmethod
    def extract_files(self, member_ids: Collection[str]) -> SubgraphFiles:
        """Return a standalone model in which the members have the same ids."""

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """The file's nodes that a subgraph can have."""
        return {
            node.id: node
            for node in self.graph
            if not isinstance(node.op, Input | Output | Constant)
            and (not self._folds_constants or self._depends_on_inputs(node))
        }

    def _depends_on_inputs(self, node: Node) -> bool:
        primitive_ids = (self._get_primitive_id((node.id, port)) for port in range(len(node.types)))
        return not self._input_dependent_ids.isdisjoint(primitive_ids)

    @cached_property
    def _input_dependent_ids(self) -> set[str]:
        dependent_ids: set[str] = set()
        for node in self._lowered:
            if isinstance(node.op, Input) or dependent_ids.intersection(node.inputs) or not _is_fixed(node):
                dependent_ids.add(node.id)
        return dependent_ids

    def prefetch_values(self, member_ids: Iterable[str]) -> None:
        """Compute in one reference run the inputs of every subgraph of `member_ids`."""
        self._compute_values(
            [self._get_primitive_id(port) for node_id in member_ids for port in self.graph[node_id].edges]
        )

    def cut_subgraph(self, member_ids: Collection[str]) -> SubgraphCut:
        nodes = [node for node in self.nodes.values() if node.id in member_ids]
        consumed_ports = dict.fromkeys(port for node in nodes for port in node.edges)
        external_ports = [port for port in consumed_ports if port[0] not in member_ids]
        input_ports = [port for port in external_ports if self._is_graph_input(port)]
        produced_ports = [
            (node.id, index)
            for node in nodes
            for index, name in enumerate(node.tensor_names[: len(node.types)])
            if name
        ]
        output_ports = [
            port
            for port in produced_ports
            if port not in consumed_ports or self._has_external_consumer(port, member_ids)
        ]
        constant_ports = [port for port in external_ports if port not in input_ports]
        return SubgraphCut(nodes, input_ports, constant_ports, output_ports)

    def compute_port_values(self, ports: Collection[Port]) -> dict[Port, Array]:
        values = self._compute_values([self._get_primitive_id(port) for port in ports])
        return {port: values[self._get_primitive_id(port)] for port in ports}

    def _compute_values(self, node_ids: list[str]) -> Mapping[str, Array]:
        missing_ids = [node_id for node_id in node_ids if node_id not in self._values]
        self._values |= compute_reference_values(self.run.plan, self.run.inputs, missing_ids)
        return self._values

    def _is_graph_input(self, port: Port) -> bool:
        """Values that are computed from shapes become constants, so that the subgraph's shapes can be inferred."""
        return self._get_primitive_id(port) in self._input_dependent_ids and self._get_type(port).values is None

    def _has_external_consumer(self, port: Port, member_ids: Collection[str]) -> bool:
        """Such a value is stored in the full model, so it must not be eliminated by fusion in the subgraph."""
        return any(
            consumer_id not in member_ids and port in self.graph[consumer_id].edges
            for consumer_id in self.graph.consumers[port[0]]
        )

    def _get_primitive_id(self, port: Port) -> str:
        expansion = self.graph[port[0]].expansion
        return expansion.results[port[1]] if expansion else port[0]

    def _get_type(self, port: Port) -> TensorType:
        return self.graph[port[0]].types[port[1]]


def _is_fixed(node: Node) -> bool:
    return isinstance(node.op, Output) or (node.op.is_static and node.type.is_static)
