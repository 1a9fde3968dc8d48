"""Nests concats that start with the same inputs, as in the dense blocks of PyTorch's DenseNet."""

from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, Node
from stridescope.ops.movement import Concat
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.node_factory import substitute_nodes


def nest_concats(graph: Graph, config: PassConfig) -> PassResult:
    """On a GPU, lets a concat extend an earlier one that has all but its last input, so that both can be in place."""
    nested_nodes, decisions = dict[str, Node](), []
    concat_ids: dict[tuple[object, tuple[str, ...]], str] = {}
    for node in graph.find_nodes(Concat) if config.policy == "best" and config.target.is_gpu else ():
        if node.epilogue or node.layout_constraint or node.id in graph.body_node_ids:
            continue
        if len(node.inputs) > 1:
            concat_ids[node.op, node.inputs] = node.id
        if (prefix_id := concat_ids.get((node.op, node.inputs[:-1]))) is None:
            continue
        if rejection := config.check_overrides("nest-concats", node.id):
            decisions.append(rejection)
            continue
        nested_nodes[node.id] = node.copy_with(inputs=(prefix_id, node.inputs[-1]))
        reason = f"{prefix_id} already holds its first {len(node.inputs) - 1} inputs, which can be in only one buffer."
        decisions.append(Decision.create_accepted(node.id, "nest-concats", reason, prefix_id))
    return substitute_nodes(graph, nested_nodes), decisions
