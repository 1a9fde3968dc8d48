"""Rules that make a crop, reshape, permute, broadcast or reorder a view, or reject that for correctness or cost."""

from dataclasses import replace

from stridescope.ir import dims
from stridescope.ir.layout import Layout
from stridescope.ops.movement import Reorder
from stridescope.ops.products import MatMul
from stridescope.rules.evaluation import RuleMatch, describe_layout, match_if, match_nodes
from stridescope.rules.openvino_reorders import has_compatible_blocks
from stridescope.rules.registry import (
    ALL_POLICIES,
    BEST,
    COPY,
    OPENVINO,
    VIEW_TABLES,
    register_acceptance,
    register_rejection,
)
from stridescope.rules.sites import RuleSite

_MIN_ROWS_FOR_COPY = 32
"""The row count of a matmul from which gathering its right operand for each tile costs more than one copy."""


@register_rejection("policy-copy", (*VIEW_TABLES, "concat"), COPY, "choice")
def match_copy_policy(site: RuleSite) -> RuleMatch | None:
    """The `copy` policy does nothing in place."""
    return RuleMatch("The policy is to copy everything.")


@register_rejection("view-computes", (*VIEW_TABLES, "concat"), ALL_POLICIES, "correctness")
def match_computing_view(site: RuleSite) -> RuleMatch | None:
    """Fused ops or a dtype conversion need a kernel."""
    if site.node.type.dtype != site.source.type.dtype:
        return RuleMatch(f"It converts {site.source.type.dtype} to {site.node.type.dtype}.")
    return match_if(site.node.epilogue, "It has fused ops, which a kernel must apply.")


@register_rejection("view-lands-in-concat", VIEW_TABLES, ALL_POLICIES, "correctness")
def match_concat_alias(site: RuleSite) -> RuleMatch | None:
    """A tensor that aliases a concat's buffer cannot also alias its input's."""
    alias = site.node.alias
    return alias and RuleMatch(f"Its data is in {site.source.id}, and must be copied into {alias.base}.", (alias.base,))


@register_rejection("view-not-strided", ("crop", "reshape", "permute", "broadcast"), ALL_POLICIES, "correctness")
def match_non_strided_view(site: RuleSite) -> RuleMatch | None:
    """No strides address the elements in the required order: merged axes are not contiguous, or a step or repeat
    crosses blocks."""
    if site.view and site.view[1] == 1:
        return None
    layout = site.source.assigned_layout
    reason = (
        f"{site.source.id} is {dims.format_shape(layout.shape)} in {layout.format} with strides "
        f"{dims.format_shape(layout.strides)}, which no strides can present as "
        f"{dims.format_shape(site.node.type.shape)}."
    )
    return RuleMatch(reason, (site.source.id,), 1 - site.view[1] if site.view else 1)


@register_rejection("view-lacks-halo", VIEW_TABLES, ALL_POLICIES, "correctness")
def match_missing_halo(site: RuleSite) -> RuleMatch | None:
    """A consumer expects zeros around the tensor, where the view would expose other data."""
    if not (layout := site.node.assigned_layout).has_halo:
        return None
    halo = f"{list(layout.halo_lower)} and {list(layout.halo_upper)}"
    reason = f"It needs a halo of {halo}, which {site.source.id} lacks there."
    return match_if(not (site.view and site.view[0].has_halo_of(layout)), reason, site.source)


@register_rejection("view-format-pinned", ("crop", "reshape", "permute", "broadcast"), ALL_POLICIES, "choice")
def match_format_constraint(site: RuleSite) -> RuleMatch | None:
    """The graph requires a format, or the plan requires blocks, that the view would not have."""
    required_format, constraint = site.node.assigned_layout.format, site.node.layout_constraint
    if site.view is None or (view_format := site.view[0].format) == required_format:
        return None
    return match_if(
        (constraint and constraint.format) or required_format.blocks,
        f"It must be {required_format}, and the view would be {view_format}.",
    )


@register_rejection(
    "view-is-scattered-output", ("crop", "reshape", "permute", "broadcast"), ALL_POLICIES, "correctness"
)
def match_non_contiguous_output(site: RuleSite) -> RuleMatch | None:
    """Each graph output must be contiguous."""
    if not site.is_output or site.view is None:
        return None
    view = site.view[0]
    return RuleMatch(
        f"It is a graph output, and the view would have {describe_layout(view)}.",
        (),
        1 - view.has_same_addresses(site.node.assigned_layout),
    )


@register_rejection("view-slows-reader", ("crop", "reshape", "permute"), BEST, "cost")
def match_slower_consumer(site: RuleSite) -> RuleMatch | None:
    """A matmul on the CPU rereads its right operand for each tile of rows, so it is faster on a copy."""
    if site.context.config.target.kind != "cpu" or site.view is None or not site.node.type.rank:
        return None
    stride, column_count = site.view[0].strides[-1], site.node.type.shape[-1]
    matmuls = [
        consumer
        for consumer in site.consumers
        if isinstance(consumer.op, MatMul)
        and consumer.inputs[1] == site.node.id
        and dims.estimate_size(consumer.type.shape[-2]) >= _MIN_ROWS_FOR_COPY
    ]
    is_slower = stride != 1 and column_count != 1 and site.node.assigned_layout.strides[-1] == 1
    return match_nodes(
        matmuls if is_slower else [], f"A copy is faster: {{}} would gather columns {stride} apart for every tile."
    )


def _match_view(site: RuleSite, reason_prefix: str) -> RuleMatch | None:
    return site.view and RuleMatch(
        f"{reason_prefix} {site.source.id}: {describe_layout(site.view[0])}.", (site.source.id,)
    )


@register_acceptance("crop-window", "crop", BEST)
def match_crop_view(site: RuleSite) -> RuleMatch | None:
    """A crop is an offset and strides into its input."""
    return _match_view(site, "A window on")


@register_acceptance("reshape-strides", "reshape", BEST)
def match_reshape_view(site: RuleSite) -> RuleMatch | None:
    """Any axis can be split, and axes can be merged if they are contiguous in memory."""
    return _match_view(site, "New axes over")


@register_acceptance("permute-strides", "permute", BEST)
def match_permute_view(site: RuleSite) -> RuleMatch | None:
    """A permute reorders the strides, and moves no data."""
    return _match_view(site, "Reordered strides over")


@register_acceptance("broadcast-stride-zero", "broadcast", BEST)
def match_broadcast_view(site: RuleSite) -> RuleMatch | None:
    """A broadcast axis has stride 0."""
    return _match_view(site, "Stride 0 on each broadcast axis of")


@register_acceptance("waived-view", ("crop", "reshape", "permute", "broadcast"), OPENVINO, "choice")
def match_waived_view(site: RuleSite) -> RuleMatch | None:
    """After a waiver, a view for which the plugin has no case is an offset and strides into its input."""
    if not site.waived_rule_ids:
        return None
    return _match_view(site, f"With {' and '.join(dict.fromkeys(site.waived_rule_ids))} waived, a view of")


def relabel_layout(layout: Layout, view: Layout) -> Layout:
    """Return `layout` with the offset and buffer size of `view`, which must have the same addresses."""
    return replace(layout, offset=view.offset, buffer_size=view.buffer_size)


def _match_same_bytes(site: RuleSite) -> RuleMatch | None:
    if site.view is None:
        return None
    view, target = site.view[0], site.node.assigned_layout
    condition = dims.all_of([site.view[1], view.has_same_addresses(target)])
    reason = f"{site.source.id} already holds these bytes in this order."
    return RuleMatch(reason, (site.source.id,), condition, layout=relabel_layout(target, view))


@register_acceptance("reorder-fsv16-flat", "reorder", BEST | OPENVINO)
def match_single_pixel_blocks(site: RuleSite) -> RuleMatch | None:
    """With one pixel per feature, blocked and planar order differ only in padding. The plugin does this only for
    `b_fs_yx_fsv16`, and not for an output or a oneDNN consumer."""
    is_excluded = (
        site.source.assigned_layout.format.name != "b_fs_yx_fsv16"
        or site.is_output
        or site.filter_onednn(site.consumers)
    )
    if site.context.config.is_openvino_policy and is_excluded:
        return None
    unblocked, target = site.source.assigned_layout.remove_blocks(), site.node.assigned_layout
    if (
        unblocked is None
        or not target.format.is_planar
        or target.shape != unblocked.shape
        or (site.is_output and unblocked.is_row_major != 1)
    ):
        return None
    return RuleMatch(
        f"Each feature of {site.source.id} has one pixel: {describe_layout(unblocked)}.",
        (site.source.id,),
        layout=unblocked,
    )


@register_acceptance("reorder-compatible", "reorder", BEST | OPENVINO)
def match_compatible_layouts(site: RuleSite) -> RuleMatch | None:
    """Both layouts describe the same bytes, so the buffer is only relabeled."""
    source, target = site.source.assigned_layout, site.node.assigned_layout
    if site.context.config.is_openvino_policy and has_compatible_blocks(source, target):
        return RuleMatch(
            f"{source.format} and {target.format} are the same bytes here.", (site.source.id,), layout=target
        )
    return _match_same_bytes(site)


@register_rejection("reorder-moves-data", "reorder", BEST | OPENVINO, "correctness")
def match_incompatible_layouts(site: RuleSite) -> RuleMatch | None:
    """The two layouts store elements at different addresses."""
    assert isinstance(site.node.op, Reorder)
    source = site.source.assigned_layout
    target = site.node.assigned_layout
    change = f"{site.source.id} has {describe_layout(source)}, and the result has {describe_layout(target)}."
    return RuleMatch(site.node.op.cause or change, (site.source.id, *(consumer.id for consumer in site.consumers[:8])))
