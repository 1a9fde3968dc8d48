"""Selecting the nodes and the boundary tensors of a subgraph, on the imported graph of any format."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from stridescope.errors import InputError
from stridescope.extraction.records import SubgraphSpec
from stridescope.importers.graph_assembly import Port
from stridescope.ir.graph import Graph, Node
from stridescope.ops.base import Constant, Output


@dataclass(frozen=True)
class GraphCut:
    nodes: list[Node]
    """In execution order, with the constants, and without the graph's inputs and outputs."""
    inputs: list[Port]
    outputs: list[Port]


def is_graph_input(node: Node) -> bool:
    """An input of an unsupported type has a placeholder op, so the id identifies it."""
    return node.id.startswith("input_")


def find_ancestors(graph: Graph, ports: Iterable[Port], boundary: Collection[Port] = ()) -> tuple[set[str], set[Port]]:
    """Return the ids of the nodes that compute `ports` from `boundary`, and every port that they or `ports` read."""
    node_ids: set[str] = set()
    pending_ports = list(ports)
    read_ports = set(pending_ports)
    while pending_ports:
        port = pending_ports.pop()
        if port not in boundary and port[0] not in node_ids:
            node_ids.add(port[0])
            pending_ports += graph[port[0]].edges
            read_ports.update(graph[port[0]].edges)
    return node_ids, read_ports


class GraphCutter:
    def __init__(self, graph: Graph, tensor_names: Mapping[Port, str]) -> None:
        """`graph` is the imported graph, with the types that could be inferred."""
        self._graph, self._tensor_names = graph, tensor_names
        self._ports_by_name = {name: port for port, name in tensor_names.items()}
        self._ports_by_name |= {
            node.name: node.edges[0] for node in graph.find_nodes(Output) if node.name not in self._ports_by_name
        }

    def cut_graph(self, spec: SubgraphSpec) -> GraphCut:
        """Raise InputError if a name in `spec` is unknown, or if it selects no valid subgraph."""
        if bool(spec.nodes) == bool(spec.from_tensors or spec.to_tensors):
            raise InputError("give either the tensors at which the subgraph begins or ends, or its nodes")
        if spec.nodes:
            return self._cut_around_nodes({self._find_node(name, "layer").id for name in spec.nodes})
        from_ports, to_ports = self._find_ports(spec.from_tensors), self._find_ports(spec.to_tensors)
        if not to_ports:
            boundary = set(from_ports)
            consumer_ids = (node.id for node in self._graph if not boundary.isdisjoint(node.edges))
            descendant_ids = self._find_descendants(consumer_ids)
            to_ports = [node.edges[0] for node in self._graph.find_nodes(Output) if node.id in descendant_ids]
        return self._cut_between_ports(from_ports, list(dict.fromkeys(to_ports)))

    def _find_ports(self, names: Sequence[str]) -> list[Port]:
        """A layer's name or id stands for those of its outputs that are read."""
        ports = []
        for name in names:
            if name in self._ports_by_name:
                ports.append(self._ports_by_name[name])
            elif isinstance((node := self._find_node(name, "tensor or layer")).op, Output):
                ports += node.edges
            else:
                ports += self._list_read_ports(node, self._graph.consumers[node.id]) or [(node.id, 0)]
        return list(dict.fromkeys(ports))

    def _find_node(self, name: str, kind: str) -> Node:
        if name in self._graph.nodes:
            return self._graph[name]
        matches = [node for node in self._graph if node.name == name and not node.op.is_output]
        if len(matches) > 1:
            raise InputError(f"{name!r} could be {' or '.join(node.id for node in matches[:4])}; give the id")
        if not matches:
            raise InputError(f"the model's top-level graph has no {kind} {name!r}")
        return matches[0]

    def _list_read_ports(self, node: Node, consumer_ids: Iterable[str]) -> list[Port]:
        edges = (port for consumer_id in consumer_ids for port in self._graph[consumer_id].edges)
        return sorted({port for port in edges if port[0] == node.id})

    def _find_descendants(self, node_ids: Iterable[str]) -> set[str]:
        """The result includes `node_ids`."""
        descendant_ids = set(node_ids)
        for node in self._graph:
            if not descendant_ids.isdisjoint(node.inputs):
                descendant_ids.add(node.id)
        return descendant_ids

    def _cut_between_ports(self, from_ports: list[Port], to_ports: list[Port]) -> GraphCut:
        node_ids, read_ports = find_ancestors(self._graph, to_ports, set(from_ports))
        for port in from_ports:
            name = self._tensor_names[port]
            if port not in read_ports:
                raise InputError(f"no output of the subgraph depends on tensor {name!r}")
            if port[0] in node_ids:
                sibling = min(other for other in read_ports if other[0] == port[0] and other not in from_ports)
                raise InputError(
                    f"the subgraph cannot begin at {name!r} without also beginning at"
                    f" {self._tensor_names[sibling]!r}, which the same layer produces"
                )
        nodes = [node for node in self._graph if node.id in node_ids]
        graph_inputs = [(node.id, 0) for node in nodes if is_graph_input(node)]
        nodes = [node for node in nodes if not is_graph_input(node)]
        if all(isinstance(node.op, Constant) for node in nodes):
            raise InputError("the subgraph contains no op")
        return GraphCut(nodes, [*from_ports, *graph_inputs], to_ports)

    def _cut_around_nodes(self, selected_ids: set[str]) -> GraphCut:
        """Cut out the selected nodes, the nodes between them, and the constants and shape computations they read."""
        graph = self._graph
        variable_ids = self._find_descendants(node.id for node in graph if is_graph_input(node))
        # A selected weight may have other consumers, and would then become an output.
        seed_ids = selected_ids & variable_ids or {node_id for node_id in selected_ids if graph[node_id].inputs}
        ancestor_ids, _ = find_ancestors(graph, ((node_id, 0) for node_id in selected_ids))
        member_ids = ancestor_ids & self._find_descendants(seed_ids)
        members = [node for node in graph if node.id in member_ids and node.op.category != "io"]
        member_ids = {node.id for node in members}
        to_ports = []
        for node in members:
            consumer_ids = graph.consumers[node.id]
            external_ids = (consumer_id for consumer_id in consumer_ids if consumer_id not in member_ids)
            to_ports += self._list_read_ports(node, external_ids) if consumer_ids else [(node.id, 0)]
        data_ports = {
            port
            for port in self._tensor_names
            if port[0] in variable_ids and port[0] not in member_ids and not self._is_shape_value(port)
        }
        _, read_ports = find_ancestors(graph, to_ports, data_ports)
        from_ports = [port for port in self._tensor_names if port in data_ports and port in read_ports]
        return self._cut_between_ports(from_ports, to_ports)

    def _is_shape_value(self, port: Port) -> bool:
        types = self._graph[port[0]].types
        return port[1] < len(types) and types[port[1]].values is not None
