"""Rules by which OpenVINO's GPU plugin optimizes a reshape out, and derives the padding of its result.

The amounts come from the view's addresses. The plugin divides pitches instead, which can drop a remainder.
"""

from dataclasses import replace

from stridescope.ir import dims
from stridescope.ir.layout import Layout
from stridescope.rules.evaluation import RuleMatch, describe_layout, find_first_violation, match_if
from stridescope.rules.openvino_fusion import check_fused_ops
from stridescope.rules.openvino_propagation import evaluate_propagation, find_masked_output_axis
from stridescope.rules.registry import ONEDNN, OPENVINO, register_acceptance, register_rejection
from stridescope.rules.sites import RuleSite


@register_rejection("outer-spatial-pad", "outer padding", OPENVINO, "correctness")
def match_spatial_padding(site: RuleSite) -> RuleMatch | None:
    """Padding on a spatial axis leaves gaps between rows."""
    return match_if(any(axis > 1 for axis in site.source.assigned_layout.padded_axes), "A spatial axis is padded.")


@register_rejection("outer-feature-pad", "outer padding", OPENVINO, "correctness")
def match_feature_padding(site: RuleSite) -> RuleMatch | None:
    """Padding on features leaves gaps between batches."""
    return match_if(1 in site.source.assigned_layout.padded_axes, "The features are padded.")


@register_rejection("outer-batch-not-first", "outer padding", OPENVINO, "correctness")
def match_inner_batch_axis(site: RuleSite) -> RuleMatch | None:
    """Batch padding is a plain offset only if the batch is the outermost axis."""
    return match_if(site.source.assigned_layout.format.order[:1] != (0,), "The batch is not the outermost axis.")


@register_rejection("outer-multi-blocked", "outer padding", OPENVINO, "correctness")
def match_blocked_format(site: RuleSite) -> RuleMatch | None:
    """Blocks interleave the batches, or hide the true stride."""
    return match_if(site.source.assigned_layout.format.blocks, f"{site.source.assigned_layout.format} is blocked.")


@register_acceptance("adjust-static-batch", "output padding", OPENVINO)
def match_static_batch_padding(site: RuleSite) -> RuleMatch | None:
    """Static batch padding becomes padding on the output's first axes, on both sides."""
    return match_if(not site.source.assigned_layout.dynamic_padding_axes, "The batch offset becomes padding.")


@register_acceptance("adjust-dyn-base", "output padding", OPENVINO)
def match_dynamic_base_padding(site: RuleSite) -> RuleMatch | None:
    """A plain reshape converts a crop's dynamic padding to units of its output rows."""
    return match_if(site.op.mode == "base", "The crop's padding changes units.")


@register_acceptance("pad-unsqueeze-insert", "output padding", OPENVINO)
def match_unsqueeze(site: RuleSite) -> RuleMatch | None:
    """An unsqueeze gives each new axis no padding, static or dynamic."""
    return match_if(site.op.mode == "unsqueeze", "New axes get no padding.")


@register_rejection("pad-squeeze-padded-axis", "output padding", OPENVINO, "padding-only views")
def match_squeezed_padded_axis(site: RuleSite) -> RuleMatch | None:
    """Squeezing an axis would discard its padding, static or dynamic."""
    lost = sorted(
        (site.source.assigned_layout.padded_axes | site.source.assigned_layout.dynamic_padding_axes)
        & set(site.op.pattern)
    )
    return match_if(lost, f"It squeezes the padded axes {lost}.")


@register_acceptance("pad-squeeze-drop", "output padding", OPENVINO)
def match_squeeze(site: RuleSite) -> RuleMatch | None:
    """A squeeze deletes the entries of the unpadded axes that it removes."""
    return RuleMatch("The squeezed axes had no padding.")


def _match_padded_view(site: RuleSite, reason_prefix: str) -> RuleMatch | None:
    padding_rule = find_first_violation("output padding", site)
    if padding_rule is None or padding_rule.rule == "pad-squeeze-padded-axis" or site.view is None:
        return None
    view, masked = site.view[0], site.source.assigned_layout.dynamic_padding_axes
    # If the crop's verdict depends on the sizes, the amounts can be derived only at run time.
    is_conditional = site.source.alias is not None and not dims.is_static([site.source.alias.condition])
    if view.padding is None and not is_conditional:
        return None
    if site.op.mode == "unsqueeze":
        input_axes = [axis for axis in range(view.rank) if axis not in site.op.pattern]
        masked = frozenset(input_axes[axis] for axis in masked)
    elif site.op.mode == "squeeze":
        masked = frozenset(axis - sum(removed_axis < axis for removed_axis in site.op.pattern) for axis in masked)
    elif masked:
        masked = frozenset({find_masked_output_axis(site)})
    reason = f"{reason_prefix} {padding_rule.reason[:-1]} ({padding_rule.rule}): {describe_layout(view)}."
    return RuleMatch(
        reason,
        (site.source.id,),
        is_deferred=bool(site.source.assigned_layout.dynamic_padding_axes),
        layout=replace(view, dynamic_padding_axes=masked),
    )


@register_rejection("reshape-fused-ops", "reshape", OPENVINO, "correctness")
def match_fused_ops(site: RuleSite) -> RuleMatch | None:
    """A kernel must apply the reshape's fused ops. Without oneDNN, the plugin fuses a following activation into a
    static reshape, unless it can move the activation above it."""
    return check_fused_ops(site)


@register_rejection("reshape-is-output", "reshape", OPENVINO, "correctness")
def match_graph_output(site: RuleSite) -> RuleMatch | None:
    """A graph output needs a dense buffer that nothing else overwrites."""
    return match_if(site.is_output, "It is a graph output.")


@register_rejection("reshape-dyn-pad-lost", "reshape", OPENVINO, "correctness")
def match_lost_dynamic_padding(site: RuleSite) -> RuleMatch | None:
    """If run-time padding cannot propagate, consumers would read a window as dense data."""
    if not site.source.assigned_layout.dynamic_padding_axes:
        return None
    can_propagate, cause = evaluate_propagation(site)
    if (
        can_propagate
        and (padding_rule := find_first_violation("output padding", site))
        and padding_rule.rule == "pad-squeeze-padded-axis"
    ):
        can_propagate, cause = False, padding_rule
    reason = f"The run-time padding of {site.source.id} cannot propagate ({cause.rule}). {cause.reason}"
    return None if can_propagate else RuleMatch(reason, (site.source.id,), cause=cause)


@register_acceptance("reshape-outer-pad-onednn", "reshape", ONEDNN, "kernel limit")
def match_onednn_batch_offset(site: RuleSite) -> RuleMatch | None:
    """Padding on the batch only is a start offset, which a oneDNN consumer supports."""
    has_outer_padding = site.source.assigned_layout.padded_axes and not find_first_violation("outer padding", site)
    if site.is_dynamic or not has_outer_padding or not site.filter_onednn(site.consumers[:1]):
        return None
    return _match_padded_view(site, f"Only the batch of {site.source.id} is padded.")


@register_acceptance("reshape-dyn-pad-propagates", "reshape", OPENVINO)
def match_propagated_dynamic_padding(site: RuleSite) -> RuleMatch | None:
    """The input's window propagates to an output axis."""
    if not site.source.assigned_layout.dynamic_padding_axes:
        return None
    can_propagate, cause = evaluate_propagation(site)
    return _match_padded_view(site, f"{cause.reason[:-1]} ({cause.rule}).") if can_propagate else None


@register_rejection("reshape-padded", "reshape", OPENVINO, "padding-only views")
def match_padded_layout(site: RuleSite) -> RuleMatch | None:
    """Merging or splitting axes across gaps changes addresses, and an output halo needs a separate buffer for its
    zeros."""
    if site.source.assigned_layout.padded_axes:
        reason = f"{site.source.id} has {describe_layout(site.source.assigned_layout)}."
        return RuleMatch(reason, (site.source.id,), cause=find_first_violation("outer padding", site))
    return match_if(site.node.assigned_layout.has_halo, f"It needs {describe_layout(site.node.assigned_layout)}.")


@register_acceptance("reshape-dense", "reshape", OPENVINO)
def match_dense_input(site: RuleSite) -> RuleMatch | None:
    """The same bytes are reinterpreted with a new shape."""
    if site.source.assigned_layout.padded_axes:
        return None
    # The view keeps the input's symbolic extent, which later rules would mistake for padding.
    layout = Layout.create_dense(site.node.type.shape) if site.source.assigned_layout.is_row_major == 1 else None
    return RuleMatch(
        f"{site.source.id} is dense, so its bytes are reinterpreted with the new shape.",
        (site.source.id,),
        layout=layout,
    )
