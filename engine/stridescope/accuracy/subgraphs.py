"""Parts of a model that can run alone, and the graph of Stridescope's engine that holds any number of them."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from stridescope.accuracy.tensor_graph import TensorGraph, collect_nodes, redirect_inputs
from stridescope.importers.graph_assembly import Port
from stridescope.ir import dims
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import TensorType
from stridescope.ops.base import Input, Output, ShapeValue

SIZES_INPUT = "sizes"
"""The input whose elements are the values of the model's symbols, which a subgraph's own inputs may not determine."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    graph: TensorGraph
    nodes: dict[str, Node]
    inputs: list[Port]
    shapes: list[Port]
    """The tensors that it reads whose values follow from the shapes of the model's inputs."""
    outputs: list[Port]

    def has_data_dependent_shape(self, port: Port) -> bool:
        symbols = self.graph.input_symbols
        return any(not dims.find_symbols(size) <= symbols for size in self.graph.get_type(port).shape)

    @property
    def needs_own_plan(self) -> bool:
        """Whether some size is known only while it runs."""
        primitives = (primitive for node in self.nodes.values() if node.expansion for primitive in node.expansion.nodes)
        return any(map(self.has_data_dependent_shape, self.inputs)) or any(node.op.runs_on_host for node in primitives)


def collect_file_nodes(
    graph: TensorGraph,
    output_ports: Collection[Port],
    is_boundary: Callable[[Port], bool],
    added_nodes: Mapping[str, Node] = {},
    get_port: Callable[[Port], Port] = lambda port: port,
) -> tuple[dict[str, Node], list[Port]]:
    """Like `collect_nodes`, but with each op that was rewritten to QDQ form restored, if its inputs are computed.

    Args:
        graph: The model.
        output_ports: The tensors to compute.
        is_boundary: Whether a tensor is given.
        added_nodes: Nodes that are not in `graph`. `get_port` may add to them.
        get_port: The tensor that the nodes of `graph` read in place of a given one.
    """
    nodes, boundary_ports = collect_nodes(
        output_ports, lambda key: added_nodes.get(key) or redirect_inputs(graph.graph[key], get_port), is_boundary
    )
    given_ports = set(boundary_ports)

    def get_file_node(node_id: str) -> Node:
        return redirect_inputs(graph.file_nodes[node_id], get_port)

    def is_in_qdq_form(port: Port) -> bool:
        return port[0] in added_nodes or (port[0] in graph.graph.nodes and not graph.is_constant(port))

    restored_nodes = dict(nodes)
    for node in nodes.values():
        if node.id in graph.file_nodes and graph.file_nodes[node.id].op is not node.op and node.inputs:
            file_node = get_file_node(node.id)
            ancestors, leaves = collect_nodes(file_node.edges, get_file_node, is_in_qdq_form)
            if all(port in given_ports or port[0] in nodes for port in leaves):
                restored_nodes |= ancestors | {node.id: file_node}
    return collect_nodes(output_ports, restored_nodes.__getitem__, given_ports.__contains__)


def extract_subgraph(graph: TensorGraph, output_ports: Iterable[Port], given_ports: Container[Port]) -> Subgraph:
    """Return the nodes that compute `output_ports` from `given_ports` and the model's inputs."""
    outputs = dict.fromkeys(output_ports)

    def is_known_shape(port: Port) -> bool:
        values = graph.get_type(port).values
        return values is not None and all(dims.find_symbols(value) <= graph.input_symbols for value in values)

    def is_boundary(port: Port) -> bool:
        if graph.is_constant(port):
            return False
        return (
            isinstance(graph.graph[port[0]].op, Input)
            or port in given_ports
            or (port not in outputs and is_known_shape(port))
        )

    nodes, boundary_ports = collect_file_nodes(graph, outputs, is_boundary)
    shapes = {port: None for port in boundary_ports if is_known_shape(port) and port not in outputs}
    return Subgraph(graph, nodes, [port for port in boundary_ports if port not in shapes], list(shapes), list(outputs))


def format_port(subgraph_index: int, port: Port) -> str:
    """Return the name of a subgraph's input or output in the result of `combine_subgraphs`."""
    return f"{subgraph_index}/{port[0]}:{port[1]}"


def combine_subgraphs(subgraphs: Mapping[int, Subgraph], symbols: Sequence[str]) -> Graph:
    """Return a graph with one connected component for each subgraph, by index, and the input `SIZES_INPUT`."""
    symbol_values = tuple(dims.create_symbol(name, -float("inf")) for name in symbols)
    nodes = [_make_input_node(SIZES_INPUT, TensorType("i64", (len(symbols),), symbol_values))] if symbols else []
    for index, subgraph in subgraphs.items():
        nodes += _list_component_nodes(index, subgraph)
    return Graph({node.id: node for node in nodes})


def _make_input_node(name: str, type: TensorType) -> Node:
    return Node(name, Input(name, type), types=(type,), name=name)


def _list_component_nodes(index: int, subgraph: Subgraph) -> list[Node]:
    boundary_ports = {*subgraph.inputs, *subgraph.shapes}

    def get_port(port: Port) -> Port:
        return (format_port(index, port), 0) if port in boundary_ports else (f"{index}/{port[0]}", port[1])

    nodes = []
    for port in subgraph.inputs:
        name, type = format_port(index, port), replace(subgraph.graph.get_type(port), values=None)
        if subgraph.has_data_dependent_shape(port):
            sizes = enumerate(type.shape)
            shape = (size if isinstance(size, int) else dims.create_symbol(f"{name}:{axis}") for axis, size in sizes)
            type = replace(type, shape=tuple(shape))
        nodes.append(_make_input_node(name, type))
    for port in subgraph.shapes:
        type = subgraph.graph.get_type(port)
        nodes.append(Node(format_port(index, port), ShapeValue(type), types=(type,)))
    nodes += (redirect_inputs(node, get_port).copy_with(id=f"{index}/{node.id}") for node in subgraph.nodes.values())
    for port in subgraph.outputs:
        (source_id, source_index), name = get_port(port), format_port(index, port)
        nodes.append(Node(f"output/{name}", Output(name), (source_id,), name=name, ports=(source_index,)))
    return nodes
