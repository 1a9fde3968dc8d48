"""Folds per-channel scales and shifts into the preceding convolution."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.formula import Formula
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import Array, TensorType, expand_rank
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.windows import Conv
from stridescope.passes.base import PassConfig, PassResult


@dataclass(frozen=True)
class _AffineStep:
    node: Node
    is_scale: bool
    operand: Weight


def fold_batch_norm(graph: Graph, config: PassConfig) -> PassResult:
    """Folds the per-channel scales and shifts that follow a convolution into its weights and one bias."""
    chains = {conv.id: steps for conv in graph.find_nodes(Conv) if (steps := _find_affine_steps(graph, conv))}
    conv_id_by_last_step = {steps[-1].node.id: conv_id for conv_id, steps in chains.items()}
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if node.id not in conv_id_by_last_step:
            continue
        conv, steps = rewriter[conv_id_by_last_step[node.id]], chains[conv_id_by_last_step[node.id]]
        step_nodes = [step.node for step in steps]
        if rejection := config.check_overrides(
            "fold-batch-norm", conv.id, (member.id for member in (conv, *step_nodes))
        ):
            decisions.append(rejection)
            continue
        filters = graph[conv.inputs[1]]
        assert isinstance(filters.op, Constant) and isinstance(conv.op, Conv)
        scales = [step.operand for step in steps if step.is_scale]
        scaled_weight = Weight.from_sources(
            filters.type, partial(_scale_filters, len(conv.op.window)), filters.op.weight, *scales
        )
        weights = filters.copy_with(id=rewriter.generate_id(f"{conv.id}.weights"), op=Constant(scaled_weight))
        rewriter.add_nodes(weights, conv.merge_origins(*step_nodes).copy_with(inputs=(conv.inputs[0], weights.id)))
        if len(scales) == len(steps):
            rewriter.bypass_node(node, conv.id)
            rewriter.add_nodes(rewriter[conv.id].copy_with(tensor_names=node.tensor_names))
        else:
            bias_type = TensorType(node.type.dtype, (node.type.shape[1], *[1] * len(conv.op.window)))
            bias_weight = Weight.from_sources(
                bias_type, partial(_compute_bias, bias_type, steps), *(step.operand for step in steps)
            )
            bias = Node(
                rewriter.generate_id(f"{conv.id}.bias"),
                Constant(bias_weight),
                types=(bias_type,),
                name="bias",
                origin=node.origin,
            )
            add = Elementwise(Formula.from_function("add", 2, bias_type.dtype))
            rewriter.add_nodes(bias, node.copy_with(op=add, inputs=(conv.id, bias.id)))
        shift_count = len(steps) - len(scales)
        reason = f"Scales ({len(scales)}) are folded into its weights, and shifts ({shift_count}) into one bias."
        decisions.append(
            Decision.create_accepted(conv.id, "fold-per-channel", reason, *(member.id for member in step_nodes))
        )
    return rewriter.build_graph(), decisions


def _find_affine_steps(graph: Graph, conv: Node) -> list[_AffineStep]:
    """Return the chain of per-channel scales and shifts after `conv`, or nothing if it has no scale."""
    steps: list[_AffineStep] = []
    last = conv
    if conv.op.is_quantized:
        return steps
    while isinstance(graph[conv.inputs[1]].op, Constant) and len(graph.consumers[last.id]) == 1 and not last.epilogue:
        node = graph[graph.consumers[last.id][0]]
        if (
            not isinstance(node.op, Elementwise)
            or node.op.function not in ("add", "mul")
            or node.layout_constraint != conv.layout_constraint
        ):
            break
        operand = graph[node.inputs[1] if node.inputs[0] == last.id else node.inputs[0]]
        if not isinstance(operand.op, Constant) or node.type.shape != conv.type.shape or node.epilogue:
            break
        if any(size != 1 for axis, size in enumerate(expand_rank(operand.type.shape, conv.type.rank)) if axis != 1):
            break
        steps.append(_AffineStep(node, node.op.function == "mul", operand.op.weight))
        last = node
    return steps if any(step.is_scale for step in steps) else []


def _scale_filters(spatial_rank: int, filters: Array, *scales: Array) -> Array:
    rows = filters.reshape(-1, math.prod(filters.shape[-spatial_rank - 1 :]))
    for scale in scales:
        rows = rows * scale.reshape(-1, 1)
    return rows.reshape(filters.shape)


def _compute_bias(bias_type: TensorType, steps: list[_AffineStep], *operands: Array) -> Array:
    bias = np.zeros(list(map(dims.estimate_size, bias_type.shape)), operands[0].dtype)
    for step, operand in zip(steps, operands, strict=True):
        operand = operand.reshape(-1, *bias.shape[1:])
        bias = bias * operand if step.is_scale else bias + operand
    return bias
