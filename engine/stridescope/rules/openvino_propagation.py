"""Rules by which OpenVINO's GPU plugin propagates run-time padding through a reshape. The first match decides."""

from itertools import accumulate
from operator import mul
from typing import Any

from stridescope.ir import dims
from stridescope.ir.decisions import RuleViolation
from stridescope.ir.graph import Node
from stridescope.ops.movement import Crop
from stridescope.rules.evaluation import RuleMatch, check_rule, match_if, match_nodes
from stridescope.rules.openvino_primitives import is_mvn
from stridescope.rules.registry import ONEDNN, OPENVINO, get_rules, register_acceptance, register_rejection
from stridescope.rules.sites import RuleSite

_TABLE = "propagation"


def evaluate_propagation(site: RuleSite) -> tuple[bool, RuleViolation]:
    """Return whether padding propagates through the reshape at `site`, and the rule that decided it."""
    rules = get_rules(_TABLE, site.context.config.policy)
    # The result decides both the reshape and the crop before it, so a waiver at either node applies.
    rule, match = next((rule, match) for rule in rules if (match := check_rule(rule, site, site.source.id)))
    return rule.is_acceptance, RuleViolation(rule.id, match.reason, match.blamed)


def _get_crop_axis_and_length(site: RuleSite) -> tuple[Any, Any]:
    """Return the axis of the crop before the reshape and its cropped length, or None for both."""
    crop = site.source.op
    axis = crop.axis if isinstance(crop, Crop) else None
    return axis, None if axis is None else site.source.type.shape[axis]


def _find_constant_target(site: RuleSite) -> tuple[int, ...]:
    """Return the target shape of a base-mode reshape if it is a constant in the plugin, and otherwise an empty tuple.

    OpenVINO's ReshapeOptimizations replaces a computed target if at most one size is neither static nor that of the
    input on the same axis.
    """
    if site.op.pattern:
        return tuple(site.op.pattern)
    input_shape = site.source.type.shape
    target = tuple(
        size if isinstance(size, int) else 0 if input_shape[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(site.node.type.shape)
    )
    # The pass stops at the first dynamic axis that the input lacks, and leaves -1 from there on.
    has_unresolved_tail = -1 in target[len(input_shape) : -1]
    return () if target.count(-1) > 1 or has_unresolved_tail or 0 in site.node.type.shape else target


def _is_batch_crop(site: RuleSite) -> bool:
    axis, length = _get_crop_axis_and_length(site)
    return axis == 0 and isinstance(length, int)


def _get_sole_consumers(site: RuleSite) -> list[Node]:
    """Return the reshape's consumers if there is exactly one, which is the only case that the plugin checks."""
    return site.consumers if len(site.context.graph.consumers[site.node.id]) == 1 else []


def find_masked_output_axis(site: RuleSite) -> int:
    """Return the output axis of a base-mode reshape that takes the padding of the crop before it."""
    if _is_batch_crop(site) or match_squeezed_feature_axis(site):
        return int(_get_crop_axis_and_length(site)[0])
    shape, length = site.node.type.shape, _get_crop_axis_and_length(site)[1]
    axes = (axis for axis in reversed(range(len(shape))) if dims.product(shape[axis:]) == length)
    return next(axes, len(shape) - 1)


@register_rejection("prop-axes-unknown", _TABLE, OPENVINO, "kernel limit")
def match_non_constant_axes(site: RuleSite) -> RuleMatch | None:
    """The dynamically padded axis is fixed at compile time, so a squeeze or unsqueeze needs constant axes."""
    return match_if(site.op.mode != "base" and not site.op.pattern, "Its axes are not constant.")


@register_rejection("prop-squeeze-crop-axis", _TABLE, OPENVINO, "padding-only views")
def match_squeezed_crop_axis(site: RuleSite) -> RuleMatch | None:
    """Squeezing the cropped axis leaves no axis to hold the offset."""
    axis = _get_crop_axis_and_length(site)[0]
    return match_if(site.op.mode == "squeeze" and axis in site.op.pattern, f"It squeezes the cropped axis, {axis}.")


@register_acceptance("prop-axes-ok", _TABLE, OPENVINO)
def match_unit_axis_change(site: RuleSite) -> RuleMatch | None:
    """Adding or removing other unit axes moves no data."""
    return match_if(site.op.mode != "base", f"The {site.op.mode} only shifts the padded axis.")


@register_rejection("prop-not-crop", _TABLE, OPENVINO, "kernel limit")
def match_non_crop_producer(site: RuleSite) -> RuleMatch | None:
    """A plain reshape propagates only the padding of a crop."""
    return match_if(not isinstance(site.source.op, Crop), f"{site.source.id} is not a crop.", site.source)


@register_rejection("prop-onednn-user", _TABLE, ONEDNN, "kernel limit")
def match_onednn_consumer(site: RuleSite) -> RuleMatch | None:
    """A oneDNN kernel that is the only consumer supports no run-time padding, on any axis."""
    return match_nodes(site.filter_onednn(_get_sole_consumers(site)), "Its only consumer, {}, is a oneDNN kernel.")


@register_rejection("prop-mvn-user", _TABLE, OPENVINO, "kernel limit")
def match_mvn_consumer(site: RuleSite) -> RuleMatch | None:
    """A mean-variance normalization that is the only consumer merges axes as if they were dense."""
    return match_nodes(
        filter(is_mvn, _get_sole_consumers(site)), "Its only consumer, {}, is a mean-variance normalization."
    )


@register_rejection("prop-batch-no-pattern", _TABLE, OPENVINO, "kernel limit")
def match_batch_crop_without_pattern(site: RuleSite) -> RuleMatch | None:
    """After a crop on the batch axis, the target shape must be constant."""
    return match_if(
        _is_batch_crop(site) and not _find_constant_target(site),
        "The crop is on axis 0, and the target is not constant.",
    )


@register_rejection("prop-batch-not-one", _TABLE, OPENVINO, "kernel limit")
def match_multi_batch_crop(site: RuleSite) -> RuleMatch | None:
    """If the crop keeps several batches, the offset may not be a whole number of output rows."""
    return match_if(
        _is_batch_crop(site) and _get_crop_axis_and_length(site)[1] != 1,
        f"The crop on axis 0 leaves {_get_crop_axis_and_length(site)[1]}, not 1.",
    )


@register_rejection("prop-batch-kept", _TABLE, OPENVINO, "kernel limit")
def match_preserved_batch_axis(site: RuleSite) -> RuleMatch | None:
    """The plugin's remapping assumes that the reshape removes the cropped batch axis."""
    target = _find_constant_target(site)
    return match_if(_is_batch_crop(site) and target[:1] in ((0,), (1,)), f"The target {list(target)} keeps axis 0.")


@register_acceptance("prop-batch-absorbed", _TABLE, OPENVINO)
def match_merged_batch_axis(site: RuleSite) -> RuleMatch | None:
    """A single batch is contiguous."""
    return match_if(_is_batch_crop(site), "The single batch merges into the first output axis.")


@register_acceptance("prop-axis1-squeeze", _TABLE, OPENVINO)
def match_squeezed_feature_axis(site: RuleSite) -> RuleMatch | None:
    """A slice of size 1 on axis 1 that the reshape drops becomes padding on the next axis."""
    drops_axis = _get_crop_axis_and_length(site) == (1, 1) and site.node.type.rank == site.source.type.rank - 1 > 1
    return match_if(drops_axis, "The unit slice of axis 1 becomes padding on the axis after it.")


@register_rejection("prop-not-last-axis", _TABLE, OPENVINO, "kernel limit")
def match_unsupported_crop_axis(site: RuleSite) -> RuleMatch | None:
    """Otherwise the crop must be on the last axis, with a static length."""
    axis, length = _get_crop_axis_and_length(site)
    is_supported = axis == site.source.type.rank - 1 and isinstance(length, int)
    return match_if(not is_supported, f"The crop is on axis {axis}, to length {length}.")


@register_rejection("prop-no-pattern", _TABLE, OPENVINO, "kernel limit")
def match_non_constant_pattern(site: RuleSite) -> RuleMatch | None:
    """A computed target shape may not be available when the crop is decided. OpenVINO makes it constant if at most one
    size is neither static nor the input's on the same axis."""
    return match_if(not _find_constant_target(site), "The target shape is not constant.")


@register_rejection("prop-tail-mismatch", _TABLE, OPENVINO, "padding-only views")
def match_trailing_axes_mismatch(site: RuleSite) -> RuleMatch | None:
    """The trailing output axes must multiply to the cropped length, or a row would span a gap."""
    shape, length = site.node.type.shape, _get_crop_axis_and_length(site)[1]
    reason = f"No trailing axes of {dims.format_shape(shape)} multiply to {length}."
    return match_if(length not in accumulate(shape[:0:-1], mul, initial=1), reason)


@register_rejection("prop-axis-dropped", _TABLE, OPENVINO, "padding-only views")
def match_dropped_crop_axis(site: RuleSite) -> RuleMatch | None:
    """Dropping a cropped axis of length 1 leaves no axis that distinguishes sibling slices."""
    return match_if(
        _get_crop_axis_and_length(site)[1] == 1 and site.node.type.rank < site.source.type.rank,
        "It drops the cropped axis.",
    )


@register_acceptance("prop-tail-split", _TABLE, OPENVINO)
def match_factored_last_axis(site: RuleSite) -> RuleMatch | None:
    """The cropped last axis is only split into factors."""
    return RuleMatch(f"The cropped length, {_get_crop_axis_and_length(site)[1]}, is split into factors.")
