"""Format-independent helpers that assemble a file's nodes into a graph."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, override

from stridescope.errors import ModelError
from stridescope.importers.lazy_weights import InvalidModelError
from stridescope.ir.graph import Node
from stridescope.ir.op import Op
from stridescope.ir.types import MAX_NESTING_DEPTH, MAX_NODE_COUNT
from stridescope.lowering.composite import Composite

type Port = tuple[str, int]
"""A node id and an output index."""


class UnsupportedTensor(Composite):
    """The placeholder op of an input or a weight that cannot be imported."""

    category = "unknown"

    @property
    @override
    def title(self) -> str:
        return "Tensor"


def make_node_id(op_type: str, index: int) -> str:
    stem = re.sub("[^a-z0-9]", "", op_type.lower())[:40]
    return f"{'op' if stem in ('input', 'weight', 'output', '') else stem}_{index}"


def escape_op_type(op_type: str) -> str:
    """Messages name an op without quotes, and must stay on one line."""
    return op_type if op_type.isprintable() else repr(op_type)


def validate_graph_limits(node_count: int, depth: int) -> None:
    if node_count > MAX_NODE_COUNT:
        raise InvalidModelError(f"the model has more than the limit of {MAX_NODE_COUNT:,} nodes")
    if depth > MAX_NESTING_DEPTH:
        raise InvalidModelError(f"the model nests bodies and functions deeper than the limit of {MAX_NESTING_DEPTH}")


def build_leaf_node(node_id: str, name: str, build_op: Callable[[], Op], **node_fields: Any) -> Node:
    """Build an input or a constant. If `build_op` fails, the node records the error, and the import continues."""
    node_fields = {"name": name, "tensor_names": (name,), "origin": (node_id,)} | node_fields
    try:
        op = build_op()
    except InvalidModelError:
        raise
    except ModelError as error:
        return Node(node_id, UnsupportedTensor(), error=str(error), **node_fields)
    return Node(node_id, op, types=(op.infer_type(),), **node_fields)


def link_nodes(nodes: Sequence[Node], input_ports: Mapping[str, Sequence[Port]]) -> dict[str, Node]:
    """Set each node's inputs, and return the nodes by id in the topological order closest to the file's order."""
    linked_nodes = {}
    for node in nodes:
        sources, ports = zip(*input_ports[node.id], strict=True) if input_ports.get(node.id) else ((), ())
        linked_nodes[node.id] = node.copy_with(inputs=sources, ports=ports if any(ports) else ()) if sources else node
    node_indices: dict[Hashable, int] = {node_id: index for index, node_id in enumerate(linked_nodes)}
    if all(node_indices[source] < node_indices[node.id] for node in linked_nodes.values() for source in node.inputs):
        return linked_nodes
    import networkx as nx  # Slow to import, and nearly every file is already sorted.

    edges = [(source, node.id) for node in linked_nodes.values() for source in node.inputs]
    dependencies: nx.DiGraph[str] = nx.DiGraph(edges)
    dependencies.add_nodes_from(linked_nodes)
    if not nx.is_directed_acyclic_graph(dependencies):
        names = ", ".join(repr(linked_nodes[edge[0]].name) for edge in nx.find_cycle(dependencies)[:8])
        raise ModelError(f"the graph has a cycle through {names}")
    sorted_ids = nx.lexicographical_topological_sort(dependencies, node_indices.__getitem__)
    return {node_id: linked_nodes[node_id] for node_id in sorted_ids}
