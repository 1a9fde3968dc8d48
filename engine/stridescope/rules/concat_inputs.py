"""Rules for writing one input of a concat directly into the concat's buffer."""

from dataclasses import dataclass

from stridescope.ir.layout import Layout
from stridescope.ops.base import Constant, Input
from stridescope.ops.host import HostOp
from stridescope.rules.evaluation import RuleMatch, describe_layout, match_if
from stridescope.rules.registry import ALL_POLICIES, BEST, register_acceptance, register_rejection
from stridescope.rules.sites import RuleSite


@dataclass(frozen=True)
class ConcatInputSite(RuleSite):
    window: Layout
    """The layout that the node would have in the concat's buffer."""
    concat_id: str


@register_acceptance("concat-windows", "concat", BEST)
def match_concat_windows(site: RuleSite) -> RuleMatch | None:
    """Each input is written through a window on the result, also through permutes, reshapes and a complete split."""
    input_count = len(site.sources)
    return RuleMatch(f"Its {input_count} inputs are written directly into its buffer, along axis {site.op.axis}.")


@register_rejection("part-not-computed", "part", ALL_POLICIES, "correctness")
def match_input_without_kernel(site: ConcatInputSite) -> RuleMatch | None:
    """No kernel writes a graph input or a constant, so its writes cannot be redirected."""
    kind = "graph input" if isinstance(site.op, Input) else "constant"
    return match_if(isinstance(site.op, Input | Constant), f"{site.node.id} is a {kind}.", site.node)


@register_rejection("concat-crosses-host", "part", ALL_POLICIES, "correctness")
def match_intervening_host_node(site: ConcatInputSite) -> RuleMatch | None:
    """Memory is planned again after each node that runs on the host."""
    segment_indices = site.context.segment_indices
    if segment_indices[site.node.id] == segment_indices[site.concat_id] and not isinstance(site.op, HostOp):
        return None
    host_node = site.context.graph.segments[segment_indices[site.concat_id]].nodes[0]
    return RuleMatch(f"The host runs {host_node.id} in between, and memory is planned again after it.", (host_node.id,))


@register_rejection("part-placed-already", "part", ALL_POLICIES, "correctness")
def match_already_aliased_input(site: ConcatInputSite) -> RuleMatch | None:
    """A tensor can alias only one buffer."""
    alias = site.node.alias
    return alias and RuleMatch(f"{site.node.id} already aliases {alias.base}.", (site.node.id, alias.base))


@register_rejection("part-is-scattered-output", "part", ALL_POLICIES, "correctness")
def match_non_contiguous_output(site: ConcatInputSite) -> RuleMatch | None:
    """Each graph output must be contiguous."""
    reason = f"{site.node.id} is a graph output, and its window would have {describe_layout(site.window)}."
    return match_if(
        site.is_output and site.window.has_same_addresses(site.node.assigned_layout) != 1, reason, site.node
    )


@register_rejection("part-lacks-halo", "part", ALL_POLICIES, "correctness")
def match_overlapping_halo(site: ConcatInputSite) -> RuleMatch | None:
    """The input's halo would overlap an adjacent input."""
    reason = f"{site.node.id} needs a halo where the adjacent inputs are stored."
    return match_if(not site.window.has_halo_of(site.node.assigned_layout), reason, site.node)


@register_rejection("part-format-pinned", "part", ALL_POLICIES, "choice")
def match_format_constraint(site: ConcatInputSite) -> RuleMatch | None:
    """The graph constrains the input to a format other than the concat's."""
    format = site.node.layout_constraint and site.node.layout_constraint.format
    reason = f"{site.node.id} must be {format}, and its window would be {site.window.format}."
    return match_if(format and format != site.window.format, reason, site.node)
