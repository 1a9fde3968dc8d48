"""Rules by which OpenVINO's GPU plugin makes a crop a window on its input."""

from dataclasses import replace

from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Node
from stridescope.ops.base import Constant
from stridescope.ops.movement import Concat, Reshape
from stridescope.ops.products import Attention
from stridescope.ops.rows import Normalize
from stridescope.ops.windows import Conv
from stridescope.rules.evaluation import RuleMatch, describe_layout, match_if, match_nodes
from stridescope.rules.openvino_fusion import check_fused_ops
from stridescope.rules.openvino_primitives import (
    get_static_padded_axes,
    is_crop,
    is_gemm,
    is_in_shape_subgraph,
    is_mvn,
    is_strided_slice,
)
from stridescope.rules.openvino_propagation import evaluate_propagation, find_masked_output_axis
from stridescope.rules.registry import ONEDNN, OPENVINO, register_acceptance, register_rejection
from stridescope.rules.sites import RuleSite


def _is_treated_as_dynamic(site: RuleSite) -> bool:
    """Return whether the crop or its direct producer is a dynamic node."""
    return site.is_dynamic or site.context.is_dynamic(site.source)


def _compute_pads(site: RuleSite, axis: int) -> tuple[Dim, Dim]:
    """Return the number of input elements below and above the crop on `axis`."""
    start = site.op.starts[axis]
    return start, site.source.type.shape[axis] - start - site.op.sizes[axis]


def _has_remainder(pads: tuple[Dim, Dim], divisor: Dim) -> Dim:
    return 1 - dims.all_of(dims.equal(pad % divisor, 0) for pad in pads)


def _find_reshape_sites(site: RuleSite) -> list[RuleSite]:
    return [replace(site, node=consumer) for consumer in site.consumers if isinstance(consumer.op, Reshape)]


def _find_cropped_axes(site: RuleSite) -> list[int]:
    return [axis for axis, size in enumerate(site.source.type.shape) if size != site.op.sizes[axis]]


@register_acceptance("skip-strided-slice", "crop", OPENVINO)
def match_skippable_strided_slice(site: RuleSite) -> RuleMatch | None:
    """A strided slice that starts at 0 with steps of 1, and whose ends are the input's or are run-time values, is
    skipped in the runs in which it covers the whole input."""
    op, source = site.op, site.source.assigned_layout
    is_from_origin = all(start == 0 for start in op.starts) and all(step == 1 for step in op.steps)
    is_candidate = (
        is_strided_slice(site.context, site.node) and is_from_origin and not (op.constant and _find_cropped_axes(site))
    )
    if not is_candidate or site.is_output or check_fused_ops(site):
        return None
    if source.padded_axes or source.format != site.node.assigned_layout.format:
        return None
    condition = dims.all_of(map(dims.equal, op.sizes, source.shape))
    return RuleMatch(
        "It is skipped when it takes the whole input.",
        condition=condition,
        is_deferred=True,
        layout=site.node.assigned_layout,
    )


@register_rejection("crop-is-strided-slice", "crop", OPENVINO, "kernel limit")
def match_strided_slice(site: RuleSite) -> RuleMatch | None:
    """A slice is a separate kernel in the plugin, not a crop, if it has steps or the model has a dynamic shape."""
    has_steps = any(step != 1 for step in site.op.steps)
    kind = f"slice with steps {dims.format_shape(site.op.steps)}" if has_steps else "slice in a dynamic model"
    reason = f"It is a {kind}, which the plugin does not turn into a crop."
    return match_if(is_strided_slice(site.context, site.node), reason)


@register_rejection("crop-is-output", "crop", OPENVINO, "correctness")
def match_graph_output(site: RuleSite) -> RuleMatch | None:
    """A graph output needs a dense buffer that nothing else overwrites."""
    return match_if(site.is_output, "It is a graph output.")


@register_rejection("crop-fused-ops", "crop", OPENVINO, "correctness")
def match_fused_ops(site: RuleSite) -> RuleMatch | None:
    """A kernel must apply the crop's fused ops. The plugin fuses a following activation that is not an output."""
    return check_fused_ops(site)


@register_rejection("dynamic-needs-plain", ("crop", "reshape"), OPENVINO, "kernel limit")
def match_non_plain_dynamic_layout(site: RuleSite) -> RuleMatch | None:
    """A dynamic crop or reshape is considered only in a default format, with no static padding on it or its input."""
    layout = site.node.assigned_layout
    blockers = {
        "needs a halo": layout.has_halo,
        f"is in {layout.format}": not layout.format.is_planar,
        f"{site.source.id} has static padding": get_static_padded_axes(site.source),
    }
    blocker = next((text for text, applies in blockers.items() if applies), None)
    return match_if(site.is_dynamic and blocker, f"It is dynamic, and {blocker}.")


@register_rejection("crop-shape-subgraph", "crop", OPENVINO, "kernel limit")
def match_shape_subgraph(site: RuleSite) -> RuleMatch | None:
    """The plugin computes shapes on the host, on dense data."""
    return match_if(is_in_shape_subgraph(site.node), "It computes a shape.")


@register_rejection("crop-constant", "crop", OPENVINO, "kernel limit")
def match_constant_input(site: RuleSite) -> RuleMatch | None:
    """Constant folding expects dense data."""
    return match_if(isinstance(site.source.op, Constant), f"{site.source.id} is a constant.", site.source)


@register_rejection("crop-static-user", "crop", OPENVINO, "kernel limit")
def match_static_consumer(site: RuleSite) -> RuleMatch | None:
    """A consumer with a static output never updates the padding of a crop that is treated as dynamic."""
    consumers = (
        [consumer for consumer in site.consumers if consumer.type.is_static] if _is_treated_as_dynamic(site) else []
    )
    return match_nodes(consumers, "It is treated as dynamic, and {} has a static shape.")


@register_rejection("crop-concat-user", "crop", OPENVINO, "kernel limit")
def match_concat_consumer(site: RuleSite) -> RuleMatch | None:
    """A crop cannot alias both its input's buffer and a concat's."""
    concats = [
        consumer
        for consumer in site.consumers
        if isinstance(consumer.op, Concat) and not site.context.graph.is_result(consumer.id)
    ]
    return match_nodes(concats, "It feeds the concat {}.")


@register_rejection("crop-dense-only-user", "crop", OPENVINO, "kernel limit")
def match_dense_only_consumer(site: RuleSite) -> RuleMatch | None:
    """Loops, non-max suppression and LSTMs ignore padding."""
    origins = site.context.dense_only_origins
    # A crop that one of these ops was lowered to is internal to the plugin's primitive.
    consumers = [
        consumer for consumer in site.consumers if origins.intersection(consumer.origin).difference(site.node.origin)
    ]
    return match_nodes(consumers, "{} belongs to an op that ignores padding.")


@register_rejection("crop-mvn-user", "crop", OPENVINO, "kernel limit")
def match_mvn_consumer(site: RuleSite) -> RuleMatch | None:
    """A mean-variance normalization that leaves an axis from 2 upward unreduced, unless of size 1, merges axes as if
    they were dense."""
    shape = site.node.type.shape
    spatial_axes = {axis for axis in range(2, len(shape)) if dims.get_bounds(shape[axis])[1] != 1}

    def is_axis_merging_mvn(consumer: Node) -> bool:
        return isinstance(consumer.op, Normalize) and is_mvn(consumer) and not spatial_axes.issubset(consumer.op.axes)

    consumers = [
        consumer for consumer in site.consumers if is_axis_merging_mvn(consumer) and consumer.inputs[0] == site.node.id
    ]
    return match_nodes(consumers, f"{{}} does not reduce all of axes {sorted(spatial_axes)}.")


@register_rejection("crop-dyn-conv-gemm", "crop", OPENVINO, "kernel limit")
def match_dynamic_conv_or_gemm_consumer(site: RuleSite) -> RuleMatch | None:
    """Convolution and gemm kernels do not support run-time padding."""
    consumers = [
        consumer
        for consumer in site.consumers
        if isinstance(consumer.op, Conv) or is_gemm(site.context.graph, consumer)
    ]
    return match_nodes(consumers if _is_treated_as_dynamic(site) else [], "It is treated as dynamic, and feeds {}.")


@register_rejection("crop-gemm-offset", "crop", OPENVINO, "kernel limit")
def match_padded_gemm_operand(site: RuleSite) -> RuleMatch | None:
    """Lower or upper padding on f, y or x would force gemm's slow reference kernel."""
    consumers = [
        consumer
        for consumer in site.consumers
        if is_gemm(site.context.graph, consumer) and site.node.id in consumer.operands
    ]
    axes = [axis for axis in _find_cropped_axes(site) if axis == 1 or axis >= max(site.node.type.rank - 2, 2)]
    return match_nodes(consumers if axes else [], f"It would be padded on axes {axes}, and feeds the gemm {{}}.")


@register_rejection("crop-reshape-not-sole", "crop", OPENVINO, "kernel limit")
def match_reshape_among_consumers(site: RuleSite) -> RuleMatch | None:
    """At run time the plugin propagates a crop's padding to one consumer only, so a reshape must be the only one."""
    reshapes = [reshape.node for reshape in _find_reshape_sites(site)] if _is_treated_as_dynamic(site) else []
    consumer_count = len(site.consumers)
    reason = f"The reshape {{}} is one of its {consumer_count} consumers."
    return match_nodes(reshapes, reason) if consumer_count > 1 else None


@register_rejection("crop-yields-to-reshape", "crop", OPENVINO, "padding-only views")
def match_competing_reshape(site: RuleSite) -> RuleMatch | None:
    """If padding cannot propagate through a reshape, only one of the two can be in place, and the reshape has
    priority."""
    for reshape in _find_reshape_sites(site):
        node = reshape.node
        if check_fused_ops(reshape) or reshape.is_output or node.assigned_layout.has_halo:
            continue
        if not _is_treated_as_dynamic(site):
            return RuleMatch(f"It is static, so {node.id} is in place instead.", (node.id,))
        can_propagate, cause = evaluate_propagation(reshape)
        if not can_propagate:
            return RuleMatch(
                f"Padding cannot propagate through {node.id} ({cause.rule}). {cause.reason}", (node.id,), cause=cause
            )
    return None


@register_rejection("crop-runtime-lengths", "crop", OPENVINO, "kernel limit")
def match_run_time_lengths(site: RuleSite) -> RuleMatch | None:
    """A variadic split's axis and lengths may not be computed yet when the crop is decided."""
    return match_if(site.op.is_variadic and not site.op.constant, "Its axis or lengths are computed at run time.")


@register_rejection("crop-variadic-chain", "crop", OPENVINO, "kernel limit")
def match_crop_of_variadic_split(site: RuleSite) -> RuleMatch | None:
    """The run-time paddings of nested windows are not added, so a dynamic output of a variadic split is copied if a
    crop consumes it."""
    applies = site.op.is_variadic and _is_treated_as_dynamic(site)
    crops = [consumer for consumer in site.consumers if applies and is_crop(site.context, consumer)]
    return match_nodes(crops, "It is a dynamic part of a variadic split, and feeds the crop {}.")


@register_rejection("crop-input-padded", "crop", OPENVINO, "kernel limit")
def match_padded_input(site: RuleSite) -> RuleMatch | None:
    """The plugin adds two paddings only on the feature axis."""
    axes = sorted(site.source.assigned_layout.padded_axes - {1})
    return match_if(axes, f"{site.source.id} is padded on axes {axes}.", site.source)


@register_rejection("crop-block-misaligned", "crop", OPENVINO, "kernel limit")
def match_block_misalignment(site: RuleSite) -> RuleMatch | None:
    """A kernel that writes blocks of 16 features uses aligned loads."""
    consumers = [consumer for consumer in site.consumers if consumer.assigned_layout.format.name == "b_fs_yx_fsv16"]
    if not consumers or site.node.type.rank < 2:
        return None
    lower, upper = _compute_pads(site, 1)
    reason = f"Its features are padded by {lower} and {upper}, and {{}} works in blocks of 16."
    return match_nodes(consumers, reason, _has_remainder((lower, upper), 16))


@register_rejection("crop-onednn-user", "crop", ONEDNN, "kernel limit")
def match_onednn_consumer(site: RuleSite) -> RuleMatch | None:
    """A oneDNN kernel cannot skip the gaps of a window."""
    return match_nodes(site.filter_onednn(site.consumers), "{} is a oneDNN kernel.")


@register_rejection("crop-own-padding", "crop", OPENVINO, "correctness")
def match_required_halo(site: RuleSite) -> RuleMatch | None:
    """A consumer expects zeros around the crop, and would read the adjacent elements instead."""
    layout = site.node.assigned_layout
    return match_if(layout.has_halo, f"It needs a halo of {list(layout.halo_lower)} and {list(layout.halo_upper)}.")


@register_rejection("crop-reshape-indivisible", "crop", OPENVINO, "padding-only views")
def match_indivisible_padding(site: RuleSite) -> RuleMatch | None:
    """The padding must be a whole number of the following reshape's rows."""
    for reshape in _find_reshape_sites(site) if _is_treated_as_dynamic(site) and site.view else []:
        assert site.view is not None
        reshaped_view = reshape.op.compute_view(site.view[0])
        is_strided = reshaped_view is not None and reshaped_view[1] == 1
        if not evaluate_propagation(reshape)[0] or (
            reshaped_view and is_strided and reshaped_view[0].padding is not None
        ):
            continue
        shape = reshape.node.type.shape
        condition: Dim = 1
        if is_strided and reshape.op.mode == "base" and site.op.axis is not None:
            row_size = dims.product(shape[find_masked_output_axis(reshape) + 1 :])
            remainder = _has_remainder(_compute_pads(site, site.op.axis), row_size)
            condition = 1 if isinstance(remainder, int) else remainder
        reason = f"Its {describe_layout(site.view[0])} cannot be expressed as padding of {dims.format_shape(shape)}."
        return RuleMatch(reason, (reshape.node.id,), condition)
    return None


@register_rejection("crop-feature-reshape-dense-user", "crop", OPENVINO, "kernel limit")
def match_dense_consumer_behind_reshape(site: RuleSite) -> RuleMatch | None:
    """Gemm and attention assume contiguous input, so a dynamic feature crop cannot reach them through a reshape."""
    if not (_is_treated_as_dynamic(site) and _is_along_feature(site) and len(site.consumers) == 1):
        return None
    consumers = [consumer for reshape in _find_reshape_sites(site) for consumer in reshape.consumers]
    dense_consumers = [
        consumer
        for consumer in consumers
        if is_gemm(site.context.graph, consumer) or isinstance(consumer.op, Attention)
    ]
    return match_nodes(
        dense_consumers, f"It crops features, and its padding would reach {{}} through {site.consumers[0].id}."
    )


def _match_window(site: RuleSite) -> RuleMatch | None:
    return site.view and RuleMatch(f"A window on {site.source.id}: {describe_layout(site.view[0])}.", (site.source.id,))


def _is_along_feature(site: RuleSite) -> bool:
    return site.source.assigned_layout.format.name == "bfyx" and set(_find_cropped_axes(site)) <= {1}


def _has_simple_input(site: RuleSite) -> bool:
    return not site.source.assigned_layout.format.blocks and not site.source.assigned_layout.padded_axes


@register_acceptance("crop-dyn-deferred", "crop", OPENVINO)
def match_dynamic_window(site: RuleSite) -> RuleMatch | None:
    """A crop that is treated as dynamic gets dynamic padding on its axis, whose amounts are computed for each run."""
    window = _match_window(site)
    if not (_is_treated_as_dynamic(site) and window and site.view) or get_static_padded_axes(site.source):
        return None
    if not (_is_along_feature(site) or _has_simple_input(site)):
        return None
    masked = site.view[0].dynamic_padding_axes | {
        *([site.op.axis] if site.op.axis is not None else _find_cropped_axes(site))
    }
    return replace(window, is_deferred=True, layout=replace(site.view[0], dynamic_padding_axes=masked))


@register_acceptance("crop-along-feature", "crop", OPENVINO)
def match_feature_window(site: RuleSite) -> RuleMatch | None:
    """In `bfyx`, so up to rank 4, a crop on features only is feature padding, added to the input's."""
    return _match_window(site) if _is_along_feature(site) and not _is_treated_as_dynamic(site) else None


@register_acceptance("crop-simple-format", "crop", OPENVINO)
def match_simple_format_window(site: RuleSite) -> RuleMatch | None:
    """On an unblocked, unpadded input, any crop is padding."""
    return _match_window(site) if _has_simple_input(site) else None


@register_rejection("crop-blocked-format", "crop", OPENVINO, "kernel limit")
def match_blocked_or_padded_input(site: RuleSite) -> RuleMatch | None:
    """A blocked or padded input allows no window, except for a crop on features only in `bfyx`."""
    layout = site.source.assigned_layout
    description = f"padded {layout.format.name}" if layout.padded_axes else layout.format.name
    return RuleMatch(
        f"It crops axes {_find_cropped_axes(site)} of {site.source.id}, which is {description}.", (site.source.id,)
    )
