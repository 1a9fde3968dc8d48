"""Adds halos: the zeros around a tensor that let a sliding window run without bounds checks."""

from dataclasses import replace

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ops.base import Constant, Input
from stridescope.ops.quantized import IntegerConv
from stridescope.ops.windows import Conv, Pool, SlidingWindowOp
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.reorders import add_reorder
from stridescope.rules.sites import is_onednn


def add_padding(graph: Graph, config: PassConfig) -> PassResult:
    """Chooses between a halo and a bounds check for each sliding window that extends past its input. A halo holds
    zeros, or the zero point of a quantized tensor."""
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if not isinstance(node.op, SlidingWindowOp):
            continue
        source = rewriter[node.inputs[0]]
        lower, upper = (0, 0, *node.op.lower), (0, 0, *node.op.compute_overhang(source.type.shape))
        if all(amount == 0 for amount in lower + upper):
            continue
        halo_value = _get_halo_value(graph, node)
        if reason := _get_bounds_check_reason(node, source, halo_value, config):
            decisions.append(
                Decision.create_rejected(node.id, "halo-not-used", f"Its kernel checks bounds: {reason}", source.id)
            )
            continue
        assert halo_value is not None
        if isinstance(node.op, IntegerConv):
            rewriter.add_nodes(node := node.copy_with(op=replace(node.op, halo_value=halo_value)))
        padded = replace(source.assigned_layout, halo_value=halo_value).with_halo(
            list(map(dims.estimate_size, lower)), list(map(dims.estimate_size, upper))
        )
        requirement = f"{node.id} reads {dims.format_shape(lower)} below and {dims.format_shape(upper)} above its input"
        requirement += f", as its zero point {halo_value}" if halo_value else ""
        if source.assigned_layout.has_halo_of(padded):
            decisions.append(
                Decision.create_accepted(source.id, "halo", f"{requirement}; the halo covers that.", node.id)
            )
        elif isinstance(source.op, Input | Constant) or graph.is_result(source.id):
            cause = f"{requirement}, and {source.id} must stay dense."
            reorder = add_reorder(rewriter, source, padded, node, cause)
            rewriter.add_nodes(node.copy_with(inputs=(reorder.id, *node.inputs[1:])))
            decisions.append(Decision.create_accepted(reorder.id, "halo-by-reorder", cause, source.id, node.id))
        else:
            rewriter.nodes[source.id] = source.copy_with(layout=padded)
            decisions.append(
                Decision.create_accepted(source.id, "halo", f"{requirement}, so it gets that halo.", node.id)
            )
    return rewriter.build_graph(), decisions


def _get_halo_value(graph: Graph, node: Node) -> int | None:
    """Return the value that `node` pads its input with, or None if that is not one constant."""
    if not node.op.is_quantized:
        return 0
    zero_point = graph[node.inputs[2]].op if isinstance(node.op, IntegerConv) else None
    value = zero_point.weight.scalar if isinstance(zero_point, Constant) else None
    return None if value is None else int(value)


def _get_bounds_check_reason(node: Node, source: Node, halo_value: int | None, config: PassConfig) -> str | None:
    if config.has_override(source.id, "skip", "add-padding"):
        return f"an override forbids a halo on {source.id}."
    if not config.is_openvino_policy:
        return f"a halo would prevent the buffer of {source.id} from being shared."
    if halo_value is None:
        return "its padding is a zero point that a halo cannot hold."
    if source.assigned_layout.has_halo and source.assigned_layout.halo_value != halo_value:
        return f"the halo of {source.id} holds another value than its padding."
    if isinstance(node.op, Pool) and not node.op.counts_padding:
        return "zeros would change the result."
    if isinstance(node.op, Conv) and is_onednn(node, config):
        return "oneDNN kernels do not support a halo."
    return None if source.type.is_static else "the input's shape is dynamic."
