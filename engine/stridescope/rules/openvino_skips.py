"""Rules by which OpenVINO's GPU plugin skips a permute or a broadcast, usually depending on the run's shapes."""

from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ops.movement import Concat, Permute, Reorder
from stridescope.rules.evaluation import RuleMatch
from stridescope.rules.openvino_fusion import find_absorbing_convolution, find_fused_consumer
from stridescope.rules.registry import ONEDNN, OPENVINO, register_acceptance, register_rejection
from stridescope.rules.sites import RuleSite


def match_skip(site: RuleSite, condition: Dim, reason: str) -> RuleMatch | None:
    """Return a match that skips the node under `condition`, unless its input is padded or it needs a halo."""
    if site.source.assigned_layout.padded_axes or site.node.assigned_layout.has_halo:
        return None
    return RuleMatch(
        reason, (site.source.id,), condition, is_deferred=site.is_dynamic, layout=site.node.assigned_layout
    )


def _is_sole_consumer(site: RuleSite, op_class: type) -> bool:
    return len(site.consumers) == 1 and isinstance(site.consumers[0].op, op_class)


def _get_skip_blockers(site: RuleSite) -> dict[str, object]:
    """Return each condition that prevents skipping a dynamic permute or broadcast, as text, and whether it holds."""
    source, target = site.source.assigned_layout, site.node.assigned_layout
    if isinstance(site.op, Permute):
        fused_consumer = find_fused_consumer(site.context, site.node)
        op_blockers: dict[str, object] = {
            f"it fuses {fused_consumer and fused_consumer.id} into the permute": fused_consumer,
            f"{site.source.id} has dynamic padding": source.dynamic_padding_axes,
            "its only consumer is a concat": _is_sole_consumer(site, Concat),
        }
    else:
        op_blockers = {
            f"the rank changes from {source.rank} to {target.rank}": source.rank != target.rank,
            f"the format changes from {source.format} to {target.format}": source.format != target.format,
            "its only consumer is a reorder": _is_sole_consumer(site, Reorder),
        }
    return {"it is a graph output": site.is_output, **op_blockers}


@register_acceptance("permute-already-ordered", "permute", OPENVINO)
def match_permute_after_inverse_reorder(site: RuleSite) -> RuleMatch | None:
    """For the permute of a `reorder-undone-by-permute` pair, the bytes are already in their final order."""
    verdict = site.source.in_place
    if verdict is None or verdict.rule != "reorder-undone-by-permute":
        return None
    return match_skip(site, 1, f"{site.source.id} keeps {site.source.assigned_layout.format} ({verdict.rule}).")


@register_acceptance("permute-onednn-conv", "permute", ONEDNN)
def match_permute_absorbed_by_convolution(site: RuleSite) -> RuleMatch | None:
    """A static 4-D permute to or from channels-last needs no kernel if an adjacent convolution writes or reads
    `byxf`."""
    convolution = find_absorbing_convolution(site.context, site.node)
    if convolution is None or site.view is None or site.view[0].format != site.node.assigned_layout.format:
        return None
    return match_skip(site, 1, f"The oneDNN convolution {convolution.id} uses byxf, which is this order.")


@register_acceptance("skip-permute", "permute", OPENVINO)
def match_skippable_permute(site: RuleSite) -> RuleMatch | None:
    """A dynamic permute is skipped in the runs in which the axes longer than 1 keep their order."""
    if not site.is_dynamic or any(_get_skip_blockers(site).values()) or not site.view:
        return None
    return match_skip(
        site,
        site.view[0].has_same_addresses(site.node.assigned_layout),
        "It is skipped when it moves only axes of size 1.",
    )


@register_acceptance("skip-broadcast", "broadcast", OPENVINO)
def match_skippable_broadcast(site: RuleSite) -> RuleMatch | None:
    """A dynamic broadcast that keeps its rank and format is skipped in the runs in which it expands no axis."""
    source, target = site.source.assigned_layout, site.node.assigned_layout
    if not site.is_dynamic or any(_get_skip_blockers(site).values()):
        return None
    condition = dims.all_of(map(dims.equal, source.shape, target.shape))
    return match_skip(site, condition, "It is skipped when the input has the target shape already.")


@register_rejection("has-own-kernel", ("permute", "broadcast"), OPENVINO, "kernel limit")
def match_required_kernel(site: RuleSite) -> RuleMatch | None:
    """Padding cannot describe a permuted or broadcast view, so the plugin launches a kernel."""
    source, target = site.source, site.node.assigned_layout
    transformation = f"{dims.format_shape(source.type.shape)} to {dims.format_shape(target.shape)}"
    transformation += f" by axes {list(site.op.axes)}" if isinstance(site.op, Permute) else ""
    return RuleMatch(
        f"The plugin runs a kernel to transform {source.id} from {transformation}: {_describe_skip_blocker(site)}.",
        (source.id,),
    )


def _describe_skip_blocker(site: RuleSite) -> str:
    source = site.source
    if isinstance(site.op, Permute):
        default_reason = f"in {source.assigned_layout.format}, axes longer than 1 change their order"
    else:
        default_reason = "it expands an axis"
    blockers = {
        "only a dynamic one can be skipped at run time, and its shapes are static": not site.is_dynamic,
        f"{source.id} is padded": source.assigned_layout.padded_axes,
        "its result needs a halo": site.node.assigned_layout.has_halo,
        **_get_skip_blockers(site),
    }
    return next((text for text, applies in blockers.items() if applies), default_reason)
