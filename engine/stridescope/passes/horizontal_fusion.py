"""Merges matmuls that share an input, such as attention's Q, K and V projections."""

from collections.abc import Hashable

import numpy as np

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import Array
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.movement import Concat, Crop, Permute, Reshape
from stridescope.ops.products import MatMul
from stridescope.passes.base import PassConfig, PassResult

_ALIGNMENT = 8
"""Each result must start on a vector boundary, or its consumers could not use vector loads."""


def merge_matmuls(graph: Graph, config: PassConfig) -> PassResult:
    """Merges matmuls of one input with different weights into one launch, and makes their results views of it."""
    decisions = []
    groups: dict[Hashable, list[Node]] = {}
    for node in graph.find_nodes(MatMul) if config.policy == "best" and config.target.is_gpu else ():
        if not _can_merge(graph, node):
            continue
        if rejection := config.check_overrides("merge-products", node.id, (node.id,)):
            decisions.append(rejection)
        else:
            weight_types = tuple(
                (graph[input_id].type.dtype, graph[input_id].type.shape[:-1]) for input_id in node.inputs[1:]
            )
            groups.setdefault((node.inputs[0], node.epilogue, node.type.dtype, weight_types), []).append(node)
    group_by_id = {node.id: group for group in groups.values() if len(group) > 1 for node in group}
    rewriter = GraphRewriter(graph)
    merged: dict[str, tuple[Node, dims.Dim]] = {}
    for node in rewriter:
        if (group := group_by_id.get(node.id)) is None:
            continue
        first_id = group[0].id
        merged_matmul, start = merged.get(first_id) or (_add_merged_matmul(rewriter, group), 0)
        crop = Crop.from_axis(merged_matmul.type.shape, merged_matmul.type.rank - 1, start, node.type.shape[-1])
        merged[first_id] = merged_matmul, start + node.type.shape[-1]
        rewriter.add_nodes(node.copy_with(op=crop, inputs=(merged_matmul.id,), epilogue=None))
        reason = (
            f"{len(group)} matmuls read {node.inputs[0]}; this one is now columns from {start} of {merged_matmul.id}."
        )
        decisions.append(Decision.create_accepted(node.id, "merge-products", reason, merged_matmul.id))
    return rewriter.build_graph(), decisions


def _can_merge(graph: Graph, node: Node) -> bool:
    column_count = node.type.shape[-1]
    constants = [graph[input_id] for input_id in node.inputs[1:]]
    has_column_weights = all(
        isinstance(constant.op, Constant) and constant.type.shape[-1:] == (column_count,) for constant in constants
    )
    # A graph output or a concat input would need a copy, which cancels the launch that the merge saves.
    can_be_view = not graph.is_result(node.id) and not _is_concat_input(graph, node)
    return (
        node.op == MatMul()
        and has_column_weights
        and can_be_view
        and column_count % _ALIGNMENT == 0
        and not node.layout_constraint
    )


def _is_concat_input(graph: Graph, node: Node) -> bool:
    """A decoder's cache, whose format is pinned to keep a token's heads adjacent, is also written through views."""
    view = node
    while len(graph.consumers[view.id]) == 1 and isinstance(graph[graph.consumers[view.id][0]].op, Reshape | Permute):
        view = graph[graph.consumers[view.id][0]]
    consumers = map(graph.__getitem__, graph.consumers[view.id])
    return any(
        isinstance(consumer.op, Concat) and (view is node or consumer.layout_constraint) for consumer in consumers
    )


def _concat_columns(*arrays: Array) -> Array:
    return np.concatenate(arrays, -1)


def _add_merged_matmul(rewriter: GraphRewriter, group: list[Node]) -> Node:
    merged_id = rewriter.generate_id(f"{group[0].id}.merged")
    column_count = dims.sum_dims(node.type.shape[-1] for node in group)
    inputs = [rewriter[group[0].id].inputs[0]]
    for input_index in range(1, len(group[0].inputs)):
        constants = [rewriter.source[node.inputs[input_index]] for node in group]
        merged_type = constants[0].type.with_shape((*constants[0].type.shape[:-1], column_count))
        weight = Weight.from_sources(
            merged_type,
            _concat_columns,
            *(constant.op.weight for constant in constants if isinstance(constant.op, Constant)),
        )
        inputs.append(f"{merged_id}.{input_index}")
        template = constants[0].merge_origins(*constants)
        rewriter.add_nodes(
            template.copy_with(id=inputs[-1], op=Constant(weight), types=(merged_type,), tensor_names=())
        )
    merged_type = group[0].type.with_shape((*group[0].type.shape[:-1], column_count))
    template = group[0].merge_origins(*group)
    merged_matmul = template.copy_with(id=merged_id, inputs=tuple(inputs), types=(merged_type,), tensor_names=())
    rewriter.add_nodes(merged_matmul)
    return merged_matmul
