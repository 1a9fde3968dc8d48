"""Moves an RMS normalization into the matmuls that consume it, which saves its kernel on tensor cores.

Its scale is folded into the weights before those are narrowed. The rest waits until the layouts are known.
"""

import numpy as np

from stridescope.codegen.kernel_spec import build_invocations
from stridescope.codegen.tuned import NORMALIZING_KERNEL
from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import Array
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.products import MatMul, NormalizedMatMul
from stridescope.ops.rows import Normalize
from stridescope.ops.summation import is_long_dot_product
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.node_factory import NodeFactory, substitute_nodes

_MAX_F16_SCALE = 64
"""With a scale above this or below its reciprocal, typical weights could leave the normal range of f16."""
_MAX_ROW_COUNT = 256
"""Every column tile sums the squares again, which for more rows costs more than a kernel does."""


def fold_norm_scales(graph: Graph, config: PassConfig) -> PassResult:
    """On tensor cores, folds the scale of an RMS normalization into the weights of the matmuls that consume it."""
    matches = {
        matmul_id: (node, *match)
        for node in _find_normalizations(graph, config)
        if (match := _find_foldable_scale(graph, node, config))
        for matmul_id in graph.consumers[match[0].id]
    }
    if not matches:
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if node.id not in matches:
            continue
        normalization, product, scale = matches[node.id]
        if rejection := config.check_overrides("fold-norm-scales", node.id, (node.id, product.id)):
            decisions.append(rejection)
            continue
        factory, weight = NodeFactory(rewriter, node.merge_origins(product)), _get_weight(graph, node.inputs[1])
        assert weight is not None
        weights = factory.add_node(Constant(Weight.from_sources(weight.type, _scale_rows, weight, scale)))
        factory.replace_root(node.op, rewriter[normalization.id], weights)
        reason = f"Its weights now include the scale of {normalization.id}."
        decisions.append(Decision.create_accepted(node.id, "fold-norm-scales", reason, product.id))
    return rewriter.build_graph(), decisions


def fuse_normalizations(graph: Graph, config: PassConfig) -> PassResult:
    """On tensor cores, lets matmuls apply an RMS normalization as they read their rows, so that it needs no kernel."""
    fused_nodes, decisions = dict[str, Node](), []
    for node in _find_normalizations(graph, config):
        if node.alias or not (matmuls := _find_projections(graph, node)):
            continue
        assert isinstance(node.op, Normalize)
        op = NormalizedMatMul(node.op.epsilon)
        candidates = {
            matmul.id: matmul.merge_origins(node).copy_with(op=op, inputs=(node.inputs[0], *matmul.inputs[1:]))
            for matmul in matmuls
        }
        if rejection := config.check_overrides("fuse-normalizations", node.id, (node.id, *candidates)):
            decisions.append(rejection)
        elif reason := next(filter(None, (_get_rejection_reason(graph, x, config) for x in candidates.values())), None):
            decisions.append(Decision.create_rejected(node.id, "fuse-normalizations", reason, *candidates))
        else:
            fused_nodes |= candidates
            reason = f"{matmuls[0].id} sums the squares of each row as it loads it, and scales its products."
            decisions.append(Decision.create_accepted(node.id, "fuse-normalizations", reason, *candidates))
    return substitute_nodes(graph, fused_nodes), decisions


def _find_normalizations(graph: Graph, config: PassConfig) -> list[Node]:
    """Return the RMS normalizations over a static last axis that can have few rows."""
    if config.policy != "best" or not config.target.has_tensor_cores:
        return []
    return [
        node
        for node in graph
        if isinstance(node.op, Normalize)
        and node.op == Normalize((node.type.rank - 1,), node.op.epsilon, centres=False)
        and not (node.epilogue or node.layout_constraint)
        and isinstance(depth := node.type.shape[-1], int)
        and depth
        and not is_long_dot_product(depth)
        and dims.get_bounds(dims.product(node.type.shape[:-1]))[0] <= _MAX_ROW_COUNT
    ]


def _get_weight(graph: Graph, node_id: str) -> Weight | None:
    op = graph[node_id].op
    return op.weight if isinstance(op, Constant) else None


def _find_projections(graph: Graph, source: Node) -> list[Node]:
    """Return the consumers of `source`, if each multiplies it by a constant matrix, and else an empty list."""
    consumers = [graph[consumer_id] for consumer_id in graph.consumers[source.id]]
    is_match = all(
        consumer.op == MatMul()
        and source.id not in consumer.inputs[1:]
        and (weight := _get_weight(graph, consumer.inputs[1]))
        and weight.type.rank == 2
        for consumer in consumers
    )
    return consumers if is_match else []


def _find_foldable_scale(graph: Graph, normalization: Node, config: PassConfig) -> tuple[Node, Weight] | None:
    """Return the multiplication of `normalization` by a constant vector, and that vector, if only matmuls follow."""
    if len(consumer_ids := graph.consumers[normalization.id]) != 1:
        return None
    product = graph[consumer_ids[0]]
    if not isinstance(product.op, Elementwise) or product.op.function != "mul" or product.layout_constraint:
        return None
    scale = _get_weight(graph, product.inputs[product.inputs[0] == normalization.id])
    is_vector = scale and dims.product(scale.type.shape[:-1]) == 1 and product.type.shape == normalization.type.shape
    matmuls = _find_projections(graph, product)
    if not (scale and is_vector and matmuls and product.type.dtype == "f32"):
        return None
    # Weights that other nodes read would be stored twice.
    if product.epilogue or any(x.epilogue or graph.consumers[x.inputs[1]] != [x.id] for x in matmuls):
        return None
    if config.precision == "f16" and not (
        scale.is_in_memory and 1 / _MAX_F16_SCALE <= np.abs(scale.load()).max() <= _MAX_F16_SCALE
    ):
        return None
    return product, scale


def _scale_rows(weights: Array, scale: Array) -> Array:
    return np.asarray(weights * scale.reshape(-1, 1))


def _get_rejection_reason(graph: Graph, matmul: Node, config: PassConfig) -> str | None:
    name = NORMALIZING_KERNEL.name
    if config.get_forced_values("kernel").get(matmul.id, name) != name:
        return f"Only {name} can apply it, and an override selects another kernel for {matmul.id}."
    [invocation] = build_invocations(graph, matmul)
    reason = NORMALIZING_KERNEL.get_rejection_reason(invocation.spec, config.target)
    return reason and f"Only {name} can apply it, and {matmul.id} cannot use that kernel. {reason}"
