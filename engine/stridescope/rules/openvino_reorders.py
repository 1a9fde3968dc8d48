"""Rules by which OpenVINO's GPU plugin removes a reorder, or keeps it in the graph and optimizes it out."""

from stridescope.ir.formats import Format
from stridescope.ir.graph import Node
from stridescope.ir.layout import Layout
from stridescope.ops.base import Input
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.lookup import Gather
from stridescope.ops.movement import Broadcast, Concat, Permute, Reorder
from stridescope.ops.rows import Normalize
from stridescope.ops.windows import Conv, Pool
from stridescope.rules.evaluation import RuleMatch, match_if
from stridescope.rules.openvino_fusion import check_fused_ops, find_fused_consumer, is_activation
from stridescope.rules.openvino_primitives import (
    is_crop,
    is_fully_connected,
    is_in_shape_subgraph,
    is_mvn,
    is_optimized_out,
    is_select,
    is_strided_slice,
)
from stridescope.rules.openvino_skips import match_skip
from stridescope.rules.registry import OPENVINO, register_acceptance, register_rejection
from stridescope.rules.sites import RuleContext, RuleSite, is_onednn

_ELTWISE_FORMATS = {"bfyx", "byxf", "yxfb"}
_MVN_FORMATS = {"b_fs_yx_fsv16", "b_fs_yx_fsv32", "b_fs_zyx_fsv16", "b_fs_zyx_fsv32"}
_FULLY_CONNECTED_FORMATS = {"bfyx", "yxfb", "b_fs_yx_fsv16", "b_fs_yx_fsv32", "fs_b_yx_fsv32"}


def can_read_source_format(context: RuleContext, source: Node, reorder: Node, consumer: Node) -> bool:
    """Return whether the kernel of `consumer` can read `source` without `reorder`."""
    graph, source_format, is_data_input = (
        context.graph,
        source.assigned_layout.format.name,
        consumer.inputs[0] == reorder.id,
    )
    formats = {source_format, reorder.assigned_layout.format.name}
    if is_mvn(consumer):
        return formats <= _MVN_FORMATS
    if isinstance(consumer.op, Conv):
        feature_count = source.type.shape[1]
        has_few_features = isinstance(feature_count, int) and feature_count <= 4
        return is_data_input and (has_few_features or (is_onednn(consumer, context.config) and "byxf" in formats))
    if context.is_dynamic(source) or context.is_dynamic(consumer):
        return False
    if isinstance(consumer.op, Elementwise):
        steps = consumer.op.formula.steps
        is_eltwise = not (is_select(consumer) or all(is_activation(graph, consumer, step) for step in steps))
        return is_eltwise and formats <= _ELTWISE_FORMATS
    if isinstance(consumer.op, Pool):
        return formats <= _ELTWISE_FORMATS
    if is_fully_connected(graph, consumer):
        return is_data_input and source_format in _FULLY_CONNECTED_FORMATS
    return isinstance(consumer.op, Reorder) or is_strided_slice(context, consumer)


def can_write_target_layout(context: RuleContext, source: Node, reorder: Node) -> bool:
    """Return whether the kernel of `source` can write the layout and dtype of `reorder`, its only consumer."""
    graph, source_format, target_format = context.graph, source.assigned_layout.format, reorder.assigned_layout.format
    if source.type.dtype != reorder.type.dtype:
        is_onednn_matmul = is_fully_connected(graph, source) and is_onednn(source, context.config)
        can_convert = isinstance(source.op, Elementwise | Concat | Gather | Broadcast | Normalize) or is_onednn_matmul
        is_cast_only = source.layout == reorder.layout and not source_format.blocks
        return (
            can_convert and is_cast_only and not is_in_shape_subgraph(source) and source.id not in graph.body_node_ids
        )
    if source.layout_constraint or source.layout == reorder.layout:
        return False
    change = source_format.name, target_format.name
    if isinstance(source.op, Permute) and not graph.is_result(reorder.id):
        if context.is_dynamic(source):
            return change == ("bfyx", "b_fs_yx_fsv16")
        return not source_format.blocks or source.op.axes[-1] == 1
    is_plain_convolution = isinstance(source.op, Conv) and not is_onednn(source, context.config)
    # Padding from a concat on b or f would cost the convolution its blocked kernel.
    feeds_concat = any(graph[consumer].op in (Concat(0), Concat(1)) for consumer in graph.consumers[reorder.id])
    is_candidate = is_plain_convolution and not context.is_dynamic(source) and not feeds_concat
    return is_candidate and change == ("b_fs_yx_fsv16", "bfyx")


def has_compatible_blocks(source: Layout, target: Layout) -> bool:
    """Return whether two static layouts with different blocks are the same bytes by the plugin's criteria."""
    if source.shape != target.shape or source.rank < 2 or source.padded_axes or target.padded_axes:
        return False
    feature_count = source.shape[1]
    if all(size == 1 for axis, size in enumerate(source.shape) if axis != 1):
        return source.buffer_size == target.buffer_size == feature_count
    formats = {source.format.name, target.format.name}
    return feature_count in (16, 32) and formats == {"byxf", f"b_fs_yx_fsv{feature_count}"}


@register_rejection("reorder-fused-ops", "reorder", OPENVINO, "correctness")
def match_fused_ops(site: RuleSite) -> RuleMatch | None:
    """A kernel must apply the reorder's fused ops. Without oneDNN, the plugin fuses a following activation."""
    return check_fused_ops(site)


@register_rejection("reorder-output-copied", "reorder", OPENVINO, "kernel limit")
def match_copied_output(site: RuleSite) -> RuleMatch | None:
    """An output reorder copies a graph input. A static one also copies a view, or a producer with another consumer."""
    source = site.source
    blockers = {
        "is a graph input": isinstance(source.op, Input),
        "is a view": not site.is_dynamic and is_optimized_out(source),
        "has another consumer": not site.is_dynamic and len(site.context.graph.consumers[source.id]) > 1,
    }
    blocker = next((text for text, applies in blockers.items() if applies), None)
    return match_if(site.is_output and blocker, f"It is a graph output, and {source.id} {blocker}.", source)


@register_rejection("reorder-padded-input", "reorder", OPENVINO, "kernel limit")
def match_padding_mismatch(site: RuleSite) -> RuleMatch | None:
    """Layouts with different padding, static or dynamic, are not compatible."""
    source, target = site.source.assigned_layout, site.node.assigned_layout
    differs = (
        source.padded_axes and source.padding != target.padding
    ) or source.dynamic_padding_axes != target.dynamic_padding_axes
    return match_if(differs, f"{site.source.id} is padded.", site.source)


@register_rejection("reorder-rank-after-crop", "reorder", OPENVINO, "kernel limit")
def match_rank_change_after_crop(site: RuleSite) -> RuleMatch | None:
    """A reorder that changes the rank directly after a crop is not relabeled, unless the crop copies."""
    source = site.source
    ranks = [max(node.type.rank, 4) for node in (source, site.node)]
    may_be_view = is_crop(site.context, source) and (source.in_place is None or is_optimized_out(source))
    reason = f"It changes the rank of the crop {source.id} from {source.type.rank} to {site.node.type.rank}."
    return match_if(may_be_view and ranks[0] != ranks[1], reason, source)


@register_acceptance("reorder-undone-by-permute", "reorder", OPENVINO)
def match_inverse_permute(site: RuleSite) -> RuleMatch | None:
    """A static reorder from an unblocked format and its only consumer, a permute with no fused ops, cancel each
    other."""
    source, target = site.source.assigned_layout, site.node.assigned_layout
    if (
        site.is_dynamic
        or site.is_output
        or len(site.consumers) != 1
        or source.shape != target.shape
        or source.padded_axes
    ):
        return None
    [permute] = site.consumers
    if not isinstance(permute.op, Permute) or permute.epilogue or find_fused_consumer(site.context, permute):
        return None
    is_dense = permute.alias is None and permute.assigned_layout == Layout.create_dense(permute.type.shape)
    if not is_dense or source.format != Format(permute.op.axes):
        return None
    return RuleMatch(f"{permute.id} would restore the byte order of {site.source.id}.", (permute.id,), layout=source)


@register_acceptance("skip-reorder", "reorder", OPENVINO)
def match_skippable_reorder(site: RuleSite) -> RuleMatch | None:
    """A dynamic reorder within one format, with one consumer or as an output, is skipped when the layouts are equal."""
    source, target = site.source.assigned_layout, site.node.assigned_layout
    if not site.is_dynamic or (source.format, source.shape) != (target.format, target.shape):
        return None
    if len(site.consumers) > 1 and not site.is_output:
        return None
    return match_skip(
        site, source.has_same_addresses(target), f"It is skipped while {site.source.id} has the same layout."
    )


@register_rejection("reorder-dynamic", "reorder", OPENVINO, "kernel limit")
def match_dynamic_reorder(site: RuleSite) -> RuleMatch | None:
    """Only static layouts can be compatible, so any other dynamic reorder copies."""
    change = f"from {site.source.assigned_layout.format} to {site.node.assigned_layout.format}"
    return match_if(site.is_dynamic, f"It is a dynamic reorder {change} that cannot be skipped.", site.source)
