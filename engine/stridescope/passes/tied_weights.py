"""Stores an embedding table once, where a language model also multiplies by its transpose."""

from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ops.base import Constant
from stridescope.ops.lookup import Gather, GatherColumns
from stridescope.ops.movement import Permute
from stridescope.ops.products import MatMul
from stridescope.passes.base import PassConfig, PassResult


def share_tied_weights(graph: Graph, config: PassConfig) -> PassResult:
    """Lets a gather read its table from the transpose that a matmul needs, so that the table is stored once."""
    transposes = {node.inputs[0]: node for node in graph.find_nodes(Permute) if _is_tied_transpose(graph, node)}
    if config.policy != "best" or not transposes:
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if node.id in transposes:
            rewriter.add_nodes(transposes[node.id])
        elif isinstance(node.op, Gather) and (transpose := transposes.get(node.inputs[0])):
            if rejection := config.check_overrides("share-tied-weights", node.id):
                decisions.append(rejection)
                continue
            op = GatherColumns(node.op.fills_zeros)
            rewriter.add_nodes(node.copy_with(op=op, inputs=(transpose.id, *node.inputs[1:])))
            reason = f"It reads columns of {transpose.id}, which saves {transpose.type.byte_count:,} bytes."
            decisions.append(Decision.create_accepted(node.id, "tied-weights", reason, transpose.id))
    return rewriter.build_graph(), decisions


def _is_tied_transpose(graph: Graph, permute: Node) -> bool:
    table = graph[permute.inputs[0]]
    if permute.op != Permute((1, 0)) or not isinstance(table.op, Constant) or permute.epilogue:
        return False
    other_ops = [graph[consumer].op for consumer in graph.consumers[table.id] if consumer != permute.id]
    is_matmul_operand = any(isinstance(graph[consumer].op, MatMul) for consumer in graph.consumers[permute.id])
    return is_matmul_operand and bool(other_ops) and set(other_ops) <= {Gather(0), Gather(0, fills_zeros=True)}
