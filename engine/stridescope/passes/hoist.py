"""Hoists element-wise ops above a reshape or a permute, so that they can be fused as epilogues."""

from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import expand_rank
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Movement, Permute, Reshape
from stridescope.ops.products import MatMul
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.fusion import can_fuse_epilogue
from stridescope.passes.node_factory import NodeFactory

_MAX_EPILOGUE_LENGTH = 6


def hoist_elementwise(graph: Graph, config: PassConfig) -> PassResult:
    """Swaps an element-wise op with the preceding reshape or permute, if a kernel can then fuse it."""
    rewriter, decisions = GraphRewriter(graph), []
    use_counts = {node_id: len(consumers) for node_id, consumers in graph.consumers.items()}
    for node in rewriter:
        if not isinstance(node.op, Elementwise) or node.layout_constraint or node.epilogue:
            continue
        sources = [rewriter[source] for source in node.inputs]
        if config.policy == "best" and (permute := _find_permute_after_matmul(rewriter, use_counts, node)):
            rejection = config.check_overrides("hoist-elementwise", node.id, (node.id,))
            decisions.append(rejection or _hoist_over_permute(rewriter, use_counts, node, permute))
            continue
        reshape = next((source for source in sources if _follows_fusable_producer(rewriter, use_counts, source)), None)
        if reshape is None or reshape.type.shape != node.type.shape:
            continue
        producer = rewriter[reshape.inputs[0]]
        operands = [source for source in sources if source is not reshape and source.type.rank]
        # Reshaping a view could cost a copy, and a broadcast operand cannot take the producer's shape.
        if any(operand.type.shape != node.type.shape or not _is_dense(operand) for operand in operands):
            continue
        if rejection := config.check_overrides("hoist-elementwise", node.id, (node.id,)):
            decisions.append(rejection)
            continue
        replacement_ids = {reshape.id: producer.id}
        for operand in operands:
            if operand.id not in replacement_ids:
                replacement_ids[operand.id] = rewriter.generate_id(f"{node.id}.operand")
                operand_type = operand.type.with_shape(producer.type.shape)
                rewriter.add_nodes(
                    reshape.copy_with(
                        id=replacement_ids[operand.id],
                        op=Reshape(operand_type.shape),
                        inputs=(operand.id,),
                        types=(operand_type,),
                        tensor_names=(),
                    )
                )
        inputs = tuple(replacement_ids.get(source, source) for source in node.inputs)
        rewriter.bypass_node(node, reshape.id)
        rewriter.add_nodes(
            node.copy_with(inputs=inputs, types=(node.type.with_shape(producer.type.shape),), tensor_names=())
        )
        rewriter.add_nodes(reshape.copy_with(inputs=(node.id,), types=node.types, tensor_names=node.tensor_names))
        use_counts[reshape.id], use_counts[node.id] = use_counts[node.id], 1
        reason = f"It now runs before {reshape.id}, directly after {producer.id}."
        decisions.append(Decision.create_accepted(node.id, "hoist-over-reshape", reason, reshape.id, producer.id))
    return rewriter.build_graph(), decisions


def _find_permute_after_matmul(rewriter: GraphRewriter, use_counts: dict[str, int], node: Node) -> Node | None:
    """Return the input of `node` that is a permute of a matmul and its epilogue, if `node` alone consumes them."""
    for permute in map(rewriter.__getitem__, node.inputs):
        if not isinstance(permute.op, Permute) or permute.type.shape != node.type.shape or permute.epilogue:
            continue
        member, shape = permute, rewriter[permute.inputs[0]].type.shape
        for _ in range(_MAX_EPILOGUE_LENGTH):
            if use_counts[member.id] != 1 or member.layout_constraint:
                break
            if isinstance(member.op, MatMul):
                return permute
            if member is not permute and not isinstance(member.op, Elementwise):
                break
            member = next((rewriter[key] for key in member.inputs if rewriter[key].type.shape == shape), member)
    return None


def _hoist_over_permute(rewriter: GraphRewriter, use_counts: dict[str, int], node: Node, permute: Node) -> Decision:
    assert isinstance(permute.op, Permute)
    factory, producer = NodeFactory(rewriter, node), rewriter[permute.inputs[0]]
    inputs = []
    for source in map(rewriter.__getitem__, node.inputs):
        if source.id != permute.id and source.type.rank:
            expanded = factory.add_reshape(source, expand_rank(source.type.shape, node.type.rank))
            source = factory.add_node(Permute(permute.op.inverse), expanded)
        inputs.append(producer if source.id == permute.id else source)
    hoisted = factory.add_node(node.op, *inputs)
    use_counts |= {source.id: 1 for source in (*inputs, hoisted) if source.id not in use_counts}
    NodeFactory(rewriter, node.merge_origins(permute)).replace_root(permute.op, hoisted)
    reason = f"It now runs as {hoisted.id}, before the permute and directly after {producer.id}."
    return Decision.create_accepted(node.id, "hoist-over-permute", reason, hoisted.id, producer.id)


def _is_dense(node: Node) -> bool:
    return isinstance(node.op, Reshape) or not isinstance(node.op, Movement)


def _follows_fusable_producer(rewriter: GraphRewriter, use_counts: dict[str, int], reshape: Node) -> bool:
    if (
        not isinstance(reshape.op, Reshape)
        or reshape.layout_constraint
        or reshape.epilogue
        or use_counts[reshape.id] != 1
    ):
        return False
    producer = rewriter[reshape.inputs[0]]
    if use_counts[producer.id] != 1:
        return False
    candidates = (
        [rewriter[source] for source in producer.inputs] if isinstance(producer.op, Elementwise) else [producer]
    )
    return any(can_fuse_epilogue(candidate) and use_counts.get(candidate.id) == 1 for candidate in candidates)
