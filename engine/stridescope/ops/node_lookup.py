"""Resolving a user's reference to a node."""

from stridescope.errors import InputError
from stridescope.ir.graph import Graph, Node
from stridescope.ops.base import Constant, Output


def find_node(graph: Graph, text: str) -> Node:
    """Return the node that `text` names.

    Args:
        graph: The graph to search.
        text: A node id, the name of a node or tensor in the file, or the id of a node that was fused into another.

    Raises:
        InputError: `text` matches no node, or several.
    """
    if text in graph.nodes:
        return graph[text]
    computed = [node for node in graph if not isinstance(node.op, Constant | Output)]
    for get_labels in (lambda node: node.tensor_names, lambda node: (node.name,), lambda node: node.origin):
        matches = [node for node in computed if text in get_labels(node)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{text!r} could be {' or '.join(node.id for node in matches[:4])}; give the id")
    raise InputError(f"the compiled model has no node {text!r}; `stridescope report` lists the ids")
