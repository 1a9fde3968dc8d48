"""Chooses the format of each tensor.

Every tensor is either planar or in the format that convolutions prefer. Costs count elements moved, and depend on one
tensor or on a producer and its consumer, so the cheapest choice for the whole graph is a minimum cut.
"""

from collections import Counter
from dataclasses import replace

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.formats import Format
from stridescope.ir.graph import Graph, LayoutConstraint, Node
from stridescope.ir.layout import Layout
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.group_norm import ChannelMoments, GroupNorm
from stridescope.ops.movement import Concat, Crop, Movement, Permute, Reshape
from stridescope.ops.products import MatMul
from stridescope.ops.rows import RowOp
from stridescope.ops.windows import Conv, Pad, Pool, Resize, SlidingWindowOp
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.layout_overrides import apply_format_overrides
from stridescope.rules.openvino_fusion import TO_CHANNELS_LAST, find_absorbing_convolution
from stridescope.rules.registry import ONEDNN
from stridescope.rules.reorders import has_few_channels
from stridescope.rules.sites import RuleContext

REORDER_COST = 2
"""A read and a write per element."""
_SCATTER_COST = 3
"""Convolutions are vectorized over features, so with a planar result each lane needs a separate store."""
_SCALAR_COST = 8
"""A pool or depthwise convolution on planar data is not vectorized."""
_PREFERRED, _PLANAR = ("preferred",), ("planar",)
"""The terminals of the flow network. They are tuples so that no node id equals them."""


def choose_formats(graph: Graph, config: PassConfig) -> PassResult:
    """Chooses each tensor's axis order and blocks, to minimize the estimated cost over the whole graph."""
    graph = apply_format_overrides(graph, config)
    preferred, planar_reason = _find_preferred_formats(graph, config)
    preferred_reasons = _solve_min_cut(graph, preferred, config) if preferred else {}
    permute_formats = _choose_onednn_permute_formats(graph, config)
    nodes, decisions, no_constraint = {}, [], LayoutConstraint()
    forced_formats = config.get_forced_values("format")
    for node in graph:
        if isinstance(node.op, Output):
            continue
        constraint = node.layout_constraint or no_constraint
        format = constraint.format or Format.create_planar(node.type.rank)
        if constraint.format:
            requester = "An override" if node.id in forced_formats else "The graph"
            decisions.append(Decision.create_accepted(node.id, "format-pinned", f"{requester} requires {format}."))
        elif node.id in permute_formats:
            format, reason = permute_formats[node.id]
            decisions.append(Decision.create_accepted(node.id, "format-onednn-permute", f"{format}: {reason}"))
        elif node.id in preferred_reasons:
            format = preferred[node.id]
            decisions.append(
                Decision.create_accepted(node.id, "format-cheapest", f"{format}: {preferred_reasons[node.id]}")
            )
        elif isinstance(node.op, SlidingWindowOp):
            reason = planar_reason or "reordering the adjacent tensors would cost more than its kernel gains."
            decisions.append(Decision.create_rejected(node.id, "format-cheapest", f"It stays {format}: {reason}"))
        if (
            config.policy == "best"
            and not constraint.format
            and (permute := _find_permute_to_absorb(graph, node, format, config))
        ):
            assert isinstance(permute.op, Permute)
            format = Format(permute.op.axes)
            reason = f"It writes in the order {format}, so that {permute.id} and its consumers need no copy."
            decisions.append(Decision.create_accepted(node.id, "format-anticipates-permute", reason, permute.id))
        layout = Layout.create_dense(node.type.shape, format, constraint.lower, constraint.upper)
        if constraint.dynamic_padding_axes:
            layout = replace(layout, dynamic_padding_axes=constraint.dynamic_padding_axes)
        nodes[node.id] = node.copy_with(layout=layout)
    return graph.replace_nodes(nodes), decisions


def _choose_onednn_permute_formats(graph: Graph, config: PassConfig) -> dict[str, tuple[Format, str]]:
    """Return the formats, with reasons, that let oneDNN convolutions absorb adjacent permutes."""
    context, formats = RuleContext(graph, config, "choose-formats"), {}
    for permute in graph.find_nodes(Permute) if config.policy in ONEDNN else ():
        if convolution := find_absorbing_convolution(context, permute):
            reason = f"the oneDNN convolution {convolution.id} uses byxf, so that {permute.id} needs no kernel."
            if permute.op == Permute(TO_CHANNELS_LAST):
                formats[convolution.id] = Format.create_channels_last(4), reason
                formats[permute.id] = Format.create_planar(4), reason
            else:
                formats[permute.id] = Format.create_channels_last(4), reason
    return formats


def _find_preferred_formats(graph: Graph, config: PassConfig) -> tuple[dict[str, Format], str]:
    """Return the non-planar candidate format of each unconstrained tensor, and the reason if the policy allows none."""
    conv_count, crop_count = len(graph.find_nodes(Conv)), len(graph.find_nodes(Crop))
    if config.policy == "openvino" and (conv_count <= 11 or crop_count >= 2 * conv_count):
        return (
            {},
            f"blocks need over 11 convolutions and under twice as many crops; there are {conv_count} and {crop_count}.",
        )
    unconstrained = [
        node
        for node in graph
        if not isinstance(node.op, Input | Output | Constant)
        and not (node.layout_constraint and node.layout_constraint.format)
    ]
    if not graph.find_nodes(SlidingWindowOp):
        return {}, ""
    if config.is_openvino_policy:
        return {
            node.id: Format(tuple(range(node.type.rank)), ((1, 16),))
            for node in unconstrained
            if node.type.rank in (4, 5)
        }, ""
    return {node.id: Format.create_channels_last(node.type.rank) for node in unconstrained if node.type.rank >= 3}, ""


def needs_same_format(consumer: Node, source: Node) -> bool:
    """Return whether the kernel of `consumer` iterates over `source` and its output together, and so needs one format
    for both."""
    if isinstance(source.op, Constant) or isinstance(consumer.op, Output) or source.type.rank != consumer.type.rank:
        return False
    if source.id not in consumer.operands or isinstance(consumer.op, Elementwise):
        return source.type.shape == consumer.type.shape
    if isinstance(consumer.op, SlidingWindowOp | Resize | Pad | RowOp | GroupNorm | Crop):
        return source.id == consumer.inputs[0]
    return isinstance(consumer.op, Concat)


def _solve_min_cut(graph: Graph, preferred: dict[str, Format], config: PassConfig) -> dict[str, str]:
    """Return the tensors that take their preferred format, as a reason by node id."""
    costs: Counter[tuple[object, object]] = Counter()

    def get_vertex(node: Node) -> object:
        if node.id in preferred:
            return node.id
        required_format = node.layout_constraint and node.layout_constraint.format
        return _PREFERRED if required_format and not required_format.is_planar else _PLANAR

    for node in graph:
        if isinstance(node.op, SlidingWindowOp):
            element_cost = _SCALAR_COST if _is_per_channel(graph, node) else _SCATTER_COST
            costs[_PREFERRED, get_vertex(node)] += element_cost * _estimate_affected_elements(node, preferred)
        for source in map(graph.__getitem__, node.inputs):
            cost = REORDER_COST * _estimate_affected_elements(source, preferred)
            if (has_few_channels(node, graph) and source.id == node.inputs[0]) or isinstance(node.op, ChannelMoments):
                continue
            if needs_same_format(node, source) or (
                not config.is_openvino_policy and _is_channel_preserving_reshape(node, source)
            ):
                costs[get_vertex(source), get_vertex(node)] += cost
                costs[get_vertex(node), get_vertex(source)] += cost
            elif source.id in preferred and not _is_free_view(
                node, Layout.create_dense(source.type.shape, preferred[source.id])
            ):
                costs[source.id, _PLANAR] += cost
    import networkx as nx  # Importing it takes 0.1 s, which would delay the first stage.

    # networkx assigns ties to the source side, so the planar terminal is the source, and the edges are reversed.
    network: nx.DiGraph[object] = nx.DiGraph()
    network.add_nodes_from([_PLANAR, _PREFERRED])
    network.add_weighted_edges_from(((b, a, cost) for (a, b), cost in costs.items() if cost and a != b), "capacity")
    _, (_, preferred_ids) = nx.minimum_cut(network, _PLANAR, _PREFERRED, flow_func=nx.flow.preflow_push)
    return {
        node_id: f"with a planar format, its kernel would move an estimated {gain:,} more elements."
        if (gain := costs[_PREFERRED, node_id])
        else "the adjacent tensors use it, and a change would cost a reorder."
        for node_id in preferred
        if node_id in preferred_ids
    }


def _is_per_channel(graph: Graph, node: Node) -> bool:
    """Return whether `node` is a pool or a depthwise convolution."""
    if isinstance(node.op, Conv):
        return node.op.get_channel_counts(graph[node.inputs[1]].type.shape)[2] == 1
    return isinstance(node.op, Pool)


def _estimate_affected_elements(node: Node, preferred: dict[str, Format]) -> int:
    """Return the tensor's element count, or 0 if both formats have the same memory order."""
    is_same_memory_order = (
        node.id in preferred and Layout.create_dense(node.type.shape, preferred[node.id]).is_row_major == 1
    )
    return 0 if is_same_memory_order else dims.estimate_size(node.type.element_count)


def _is_channel_preserving_reshape(reshape: Node, source: Node) -> bool:
    has_spatial_axes = isinstance(reshape.op, Reshape) and min(reshape.type.rank, source.type.rank) >= 3
    return has_spatial_axes and reshape.type.shape[:2] == source.type.shape[:2]


def _is_free_view(consumer: Node, layout: Layout) -> bool:
    view = consumer.op.compute_view(layout) if isinstance(consumer.op, Movement) else None
    return view is not None and view[1] == 1


def _find_permute_to_absorb(graph: Graph, node: Node, format: Format, config: PassConfig) -> Node | None:
    """Return the only consumer of `node`, if that is a permute whose view would be copied or read across its rows."""
    consumer_ids = graph.consumers[node.id]
    if len(consumer_ids) != 1 or isinstance(node.op, Movement | Input | Constant):
        return None
    permute = graph[consumer_ids[0]]
    if not isinstance(permute.op, Permute) or permute.layout_constraint:
        return None
    if config.target.has_tensor_cores and _can_store_transposed(graph, node, permute):
        return permute
    layout = Layout.create_dense(node.type.shape, format)
    view = layout.permute_view(permute.op.axes)
    keeps_inner_axis = Layout.create_dense(node.type.shape, Format(permute.op.axes)).inner_axis == layout.inner_axis
    can_absorb = keeps_inner_axis or isinstance(node.op, Elementwise)
    return permute if can_absorb and _is_copied_later(graph, permute, view) else None


def _can_store_transposed(graph: Graph, node: Node, permute: Node) -> bool:
    """Return whether `permute` transposes a tensor-core matmul's result for kernels that iterate over its rows."""
    rank, consumers = node.type.rank, map(graph.__getitem__, graph.consumers[permute.id])
    return (
        node.op == MatMul()
        and isinstance(graph[node.inputs[1]].op, Constant)
        and permute.op == Permute((*range(rank - 2), rank - 1, rank - 2))
        and node.type.shape[-2] % 4 == 0
        and all(consumer.op.is_output or needs_same_format(consumer, permute) for consumer in consumers)
    )


def _is_copied_later(graph: Graph, node: Node, layout: Layout) -> bool:
    """Return whether an output or a chain of reshapes would have to copy `node` if it had `layout`."""
    pending = [(node, layout)]
    while pending:
        node, layout = pending.pop()
        for consumer in map(graph.__getitem__, graph.consumers[node.id]):
            if isinstance(consumer.op, Output) and layout.is_row_major != 1:
                return True
            if isinstance(consumer.op, Reshape):
                if (view := consumer.op.compute_view(layout)) is None or view[1] != 1:
                    return True
                pending.append((consumer, view[0]))
    return False
