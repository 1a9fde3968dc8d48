"""Rewrites around attention that remove its copies: rotary embeddings, window masks and grouped-query heads."""

import numpy as np

from stridescope.ir.decisions import Decision
from stridescope.ir.dims import Shape
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import DTYPES, expand_rank, is_float
from stridescope.ops.base import Constant
from stridescope.ops.movement import Broadcast, Concat, Crop, Permute, Reshape
from stridescope.ops.products import Attention, MatMul
from stridescope.ops.rows import Softmax
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.node_factory import NodeFactory
from stridescope.passes.pattern_fusion import PatternMatcher


def simplify_attention(graph: Graph, config: PassConfig) -> PassResult:
    """Turns a rotary embedding into one formula on views, and adds a window's bias and mask together in advance."""
    if config.policy != "best":
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    matcher = PatternMatcher(rewriter)
    for node in rewriter:
        if match := _match_rotary(matcher, node):
            rewrite, rule_id, reason = _rewrite_rotary, "rotary", "It reads the swapped halves through a view."
        elif match := _match_window_mask(matcher, node):
            rewrite, rule_id, reason = _rewrite_mask, "merge-masks", "Its constant bias and mask are one constant."
        else:
            continue
        operands, interior = match
        if not _is_private(graph, node, interior):
            continue
        interior_ids = [member.id for member in interior]
        if not (rejection := config.check_overrides("simplify-attention", node.id, (node.id, *interior_ids))):
            rewrite(NodeFactory(rewriter, node.merge_origins(*interior)), operands)
        decisions.append(rejection or Decision.create_accepted(node.id, rule_id, reason, *interior_ids))
    return rewriter.build_graph(), decisions


type _Match = tuple[list[Node], list[Node]]
"""The operands of a pattern, and its nodes other than the last."""


def _is_private(graph: Graph, root: Node, interior: list[Node]) -> bool:
    """Return whether no other node, layout constraint or epilogue depends on the form of the pattern."""
    member_ids = {root.id, *(member.id for member in interior)}
    return not any(member.epilogue or member.layout_constraint for member in (root, *interior)) and all(
        member.id in graph.nodes and member_ids.issuperset(graph.consumers[member.id]) for member in interior
    )


def _match_rotary(matcher: PatternMatcher, node: Node) -> _Match | None:
    """Match concat(-x[..., half:], x[..., :half]) * sin + x * cos."""
    for rotated_term, direct_term in matcher.match_commutative(node, "add"):
        for rotated, sin in matcher.match_commutative(rotated_term, "mul"):
            if rotated.op != Concat(node.type.rank - 1) or len(rotated.inputs) != 2:
                continue
            negated, lower = matcher.get_inputs(rotated)
            upper = matcher.match_call(negated, "neg")
            for x, cos in matcher.match_commutative(direct_term, "mul") if upper else ():
                if (
                    is_float(node.type.dtype)
                    and x.type.shape == node.type.shape
                    and sin.type.shape[-1:] == cos.type.shape[-1:] == x.type.shape[-1:]
                    and _is_half(lower, x, 0)
                    and _is_half(upper[0], x, 1)
                ):
                    return [x, sin, cos], [rotated_term, direct_term, rotated, negated, lower, upper[0]]
    return None


def _is_half(node: Node, x: Node, index: int) -> bool:
    """Return whether `node` is the half `index` of the last axis of `x`."""
    size = x.type.shape[-1]
    if not isinstance(node.op, Crop) or node.inputs != (x.id,) or size % 2 != 0:
        return False
    half = Crop.from_axis(x.type.shape, x.type.rank - 1, index * (size // 2), size // 2)
    return (node.op.starts, node.op.sizes, node.op.steps) == (half.starts, half.sizes, half.steps)


def _rewrite_rotary(factory: NodeFactory, operands: list[Node]) -> None:
    x, sin, cos = (factory.add_reshape(node, (*node.type.shape[:-1], 2, node.type.shape[-1] // 2)) for node in operands)
    outer_rank = x.type.rank - 2
    swapped = factory.add_node(Crop((*[0] * outer_rank, 1, 0), x.type.shape, (*[1] * outer_rank, -1, 1)), x)
    rotated = factory.add_call("mul", swapped, factory.add_constant(np.array([[-1], [1]], DTYPES[x.type.dtype])))
    result = factory.add_call("add", factory.add_call("mul", rotated, sin), factory.add_call("mul", x, cos))
    factory.replace_root(Reshape(factory.root.type.shape), result)


def _match_window_mask(matcher: PatternMatcher, node: Node) -> _Match | None:
    """Match softmax(reshape(reshape(matmul + bias) + mask)), where the reshapes split and restore the first axis."""
    if not isinstance(node.op, Softmax) or not isinstance((restored := matcher.get_inputs(node)[0]).op, Reshape):
        return None
    masked, shape = matcher.get_inputs(restored)[0], node.type.shape
    for split, mask in matcher.match_commutative(masked, "add"):
        if not isinstance(split.op, Reshape) or split.type.shape != masked.type.shape:
            continue
        biased = matcher.get_inputs(split)[0]
        for scores, bias in matcher.match_commutative(biased, "add"):
            if (
                isinstance(scores.op, MatMul)
                and isinstance(bias.op, Constant)
                and isinstance(mask.op, Constant)
                and scores.type.shape == biased.type.shape == shape
                and split.type.shape[2:] == shape[1:]
                and expand_rank(bias.type.shape, len(shape))[0] == 1
            ):
                return [scores, bias, mask, split], [restored, masked, split, biased]
    return None


def _rewrite_mask(factory: NodeFactory, operands: list[Node]) -> None:
    scores, bias, mask, split = operands
    total = factory.add_call("add", bias, mask)
    if total.type.shape != split.type.shape:
        total = factory.add_node(Broadcast(split.type.shape), total)
    masked = factory.add_call("add", scores, factory.add_reshape(total, scores.type.shape))
    factory.replace_root(factory.root.op, masked)


def share_heads(graph: Graph, config: PassConfig) -> PassResult:
    """Splits a batch axis of attention, so that keys, values and masks that several heads share are not copied."""
    if config.policy != "best":
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    split_results: dict[str, tuple[Node, int]] = {}
    """By attention id, the new attention and the axis that it splits."""
    for node in rewriter:
        if node.layout_constraint:
            continue
        if isinstance(node.op, Permute) and node.inputs[0] in split_results and not node.epilogue:
            # With the permute directly after it, the attention can write in the permuted order.
            result, axis = split_results[node.inputs[0]]
            factory = NodeFactory(rewriter, node)
            factory.replace_root(Reshape(node.type.shape), factory.add_node(_split_permute(node.op, axis), result))
        elif isinstance(node.op, Attention) and (split := _find_shared_axis(rewriter, node)):
            if rejection := config.check_overrides("share-heads", node.id, (node.id,)):
                decisions.append(rejection)
                continue
            axis, sizes = split
            factory = NodeFactory(rewriter, node)
            inputs = [_split_operand(factory, rewriter[source], axis, sizes) for source in node.inputs]
            result = factory.add_node(node.op, *inputs[: len(node.operands)])
            result = result.copy_with(inputs=tuple(source.id for source in inputs), epilogue=node.epilogue)
            rewriter.add_nodes(result)
            factory.replace_root(Reshape(node.type.shape), result)
            split_results[node.id] = result, axis
            reason = f"{result.id} splits axis {axis} into {sizes[0]} by {sizes[1]}, and reads repeated data in place."
            decisions.append(Decision.create_accepted(node.id, "share-heads", reason, result.id))
    return rewriter.build_graph(), decisions


def _split_permute(permute: Permute, axis: int) -> Permute:
    """Return the same permutation, for a tensor whose `axis` is split in two."""
    parts = ((axis, axis + 1) if source == axis else (source + (source > axis),) for source in permute.axes)
    return Permute(tuple(source for part in parts for source in part))


def _is_transpose(node: Node) -> bool:
    rank = node.type.rank
    return node.op == Permute((*range(rank - 2), rank - 1, rank - 2)) and not (node.epilogue or node.layout_constraint)


def _find_broadcast(rewriter: GraphRewriter, operand: Node) -> Node | None:
    """Return the broadcast that `operand` is a reshape of, or the transpose of such a reshape."""
    reshape = rewriter[operand.inputs[0]] if _is_transpose(operand) else operand
    if not isinstance(reshape.op, Reshape) or reshape.epilogue or reshape.layout_constraint:
        return None
    source = rewriter[reshape.inputs[0]]
    is_match = isinstance(source.op, Broadcast) and source.type.shape[-2:] == reshape.type.shape[-2:]
    return source if is_match else None


def _find_shared_axis(rewriter: GraphRewriter, attention: Node) -> tuple[int, Shape] | None:
    """Return the batch axis into which an operand merges two axes of a broadcast, and the sizes of those two."""
    batch, inputs = attention.type.shape[:-2], [rewriter[source] for source in attention.inputs]
    for broadcast in filter(None, (_find_broadcast(rewriter, source) for source in inputs)):
        split = broadcast.type.shape[:-2]
        for axis in range(len(batch)) if len(split) == len(batch) + 1 else ():
            sizes = split[axis : axis + 2]
            if 1 not in sizes and (*split[:axis], sizes[0] * sizes[1], *split[axis + 2 :]) == batch:
                shapes = (expand_rank(source.type.shape, attention.type.rank) for source in inputs)
                return (axis, sizes) if all(shape[axis] in (1, batch[axis]) for shape in shapes) else None
    return None


def _split_operand(factory: NodeFactory, operand: Node, axis: int, sizes: Shape) -> Node:
    rewriter, shape = factory.rewriter, expand_rank(operand.type.shape, factory.root.type.rank)
    split_shape = (*shape[:axis], *((1, 1) if shape[axis] == 1 else sizes), *shape[axis + 1 :])
    broadcast = _find_broadcast(rewriter, operand)
    if broadcast is None or broadcast.type.shape[:-2] != split_shape[:-2]:
        return factory.add_reshape(operand, split_shape)
    rank = len(split_shape)
    transpose = Permute((*range(rank - 2), rank - 1, rank - 2))
    return factory.add_node(transpose, broadcast) if _is_transpose(operand) else broadcast
