"""Computes group and instance normalization on the image's own shape, and so in the format of its convolutions."""

from functools import partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from stridescope.codegen.group_norm import GROUP_SIZE, select_part_count
from stridescope.codegen.writer import VECTOR_TYPES
from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.dims import Shape
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.op import Op
from stridescope.ir.types import Array, expand_rank
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.group_norm import ChannelMoments, GroupNorm
from stridescope.ops.movement import Reshape
from stridescope.ops.rows import Normalize
from stridescope.ops.windows import Conv
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.node_factory import NodeFactory

_MIN_INSTANCE_SIZE = 2048
"""An instance normalization over fewer positions is faster as one kernel."""


class _GroupNormMatch(NamedTuple):
    image_id: str
    normalization: Node
    steps: list[Node]
    """The element-wise ops on the grouped shape, such as a scale and a bias."""
    root: Node


def split_group_norms(graph: Graph, config: PassConfig) -> PassResult:
    """On a GPU, computes a group normalization as moments of parts of each channel, and a kernel that applies them."""
    target = config.target
    if config.policy != "best" or not target.is_gpu or target.group_size < GROUP_SIZE or not graph.find_nodes(Conv):
        return graph, []
    matches = {
        match.root.id: match for node in graph.find_nodes(Normalize) if (match := _match_group_norm(graph, node))
    }
    if not matches:
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if (match := matches.get(node.id)) is None:
            continue
        members = [match.normalization, *match.steps]
        if rejection := config.check_overrides("split-group-norms", node.id, (member.id for member in members)):
            decisions.append(rejection)
            continue
        part_count = select_part_count(node.type.shape, target)
        # The node takes the name of the normalization, not that of a reshape after it.
        root = node.merge_origins(*members).copy_with(name=match.normalization.name)
        moments = _replace_match(NodeFactory(rewriter, root), match, part_count)
        reason = f"{moments.id} sums each channel in {part_count} parts, so that many work-groups share a group."
        decisions.append(Decision.create_accepted(node.id, "split-group-norms", reason, moments.id))
    return rewriter.build_graph(), decisions


def _match_group_norm(graph: Graph, node: Node) -> _GroupNormMatch | None:
    op, shape = node.op, node.type.shape
    assert isinstance(op, Normalize)
    is_per_group = op.centres and op.scales and op.axes == tuple(range(2, len(shape))) and node.type.rank > 2
    if not (is_per_group and node.type.dtype in VECTOR_TYPES and isinstance(shape[1], int) and shape[1]):
        return None
    if node.epilogue or node.layout_constraint:
        return None
    source = graph[node.inputs[0]]
    if isinstance(source.op, Reshape) and not source.epilogue:
        return _match_reshapes(graph, graph[source.inputs[0]], node)
    is_large_image = len(shape) > 3 and dims.get_bounds(dims.product(shape[2:]))[1] >= _MIN_INSTANCE_SIZE
    return _GroupNormMatch(source.id, node, [], node) if is_large_image else None


def _match_reshapes(graph: Graph, image: Node, normalization: Node) -> _GroupNormMatch | None:
    """Match a normalization between a reshape of `image` into groups, and a reshape back."""
    shape, grouped_shape = image.type.shape, normalization.type.shape
    if len(shape) < 3 or shape[0] != grouped_shape[0] or not isinstance(shape[1], int):
        return None
    if not shape[1] or shape[1] % grouped_shape[1] != 0:
        return None
    steps, last = list[Node](), normalization
    while len(graph.consumers[last.id]) == 1:
        step = graph[graph.consumers[last.id][0]]
        if step.epilogue or step.layout_constraint or step.type.dtype != image.type.dtype:
            return None
        if isinstance(step.op, Reshape) and step.type.shape == shape:
            return _GroupNormMatch(image.id, normalization, steps, step)
        operands = [graph[input_id] for input_id in step.inputs if input_id != last.id]
        is_per_channel = all(
            isinstance(operand.op, Constant) and _find_channel_axes(operand.type.shape, grouped_shape, shape[1])
            for operand in operands
        )
        if not (isinstance(step.op, Elementwise) and step.type.shape == grouped_shape and is_per_channel):
            return None
        steps, last = [*steps, step], step
    return None


def _find_channel_axes(operand_shape: Shape, grouped_shape: Shape, channel_count: int) -> Shape | None:
    """Return the sizes of the grouped axes that the operand varies over, if they only divide the channels."""
    if len(operand_shape) > len(grouped_shape):
        return None
    batch_size, *sizes = expand_rank(operand_shape, len(grouped_shape))
    for end, count in enumerate(accumulate(grouped_shape[1:], mul), 1):
        if batch_size == 1 and isinstance(count, int) and count and dims.product(sizes[end:]) == 1:
            return grouped_shape[1 : end + 1] if channel_count % count == 0 else None
    return None


def _expand_to_channels(rank: int, axis_sizes: list[int], shape: list[int], operand: Array) -> Array:
    leading_shape = ((1,) * (rank - operand.ndim) + operand.shape)[1 : len(axis_sizes) + 1]
    values = np.broadcast_to(operand.reshape(leading_shape), axis_sizes).ravel()
    return values.repeat(shape[0] // len(values)).reshape(shape)


def _replace_match(factory: NodeFactory, match: _GroupNormMatch, part_count: int) -> Node:
    """Compute the root of `match` on the image's shape, and return the node of the moments."""
    rewriter, normalization = factory.rewriter, match.normalization
    assert isinstance(normalization.op, Normalize)
    image, grouped_shape = rewriter[match.image_id], normalization.type.shape
    channel_count = dims.estimate_size(image.type.shape[1])

    def add_channel_constant(operand: Node) -> Node:
        assert isinstance(operand.op, Constant)
        shape = [channel_count, *[1] * (image.type.rank - 2)]
        axis_sizes = _find_channel_axes(operand.type.shape, grouped_shape, channel_count) or ()
        expand = partial(_expand_to_channels, len(grouped_shape), list(map(dims.estimate_size, axis_sizes)), shape)
        weight = Weight.from_sources(operand.type.with_shape(shape), expand, operand.op.weight)
        return factory.add_node(Constant(weight))

    moments = factory.add_node(ChannelMoments(part_count), image)
    op: Op = GroupNorm(dims.estimate_size(grouped_shape[1]), normalization.op.epsilon)
    inputs = [image, moments]
    for previous, step in zip([normalization, *match.steps], match.steps, strict=False):
        result = factory.add_node(op, *inputs)
        op = step.op
        inputs = [result if key == previous.id else add_channel_constant(rewriter[key]) for key in step.inputs]
    factory.replace_root(op, *inputs)
    return moments
