"""The rule for user overrides, which is evaluated before any other."""

from stridescope.rules.evaluation import RuleMatch, match_if
from stridescope.rules.registry import ALL_POLICIES, VIEW_TABLES, register_rejection
from stridescope.rules.sites import RuleSite


@register_rejection("override", (*VIEW_TABLES, "concat", "part", "overwrite"), ALL_POLICIES, "choice")
def match_node_override(site: RuleSite) -> RuleMatch | None:
    """An override can forbid a node to be in place."""
    config, node_id = site.context.config, site.node.id
    is_forbidden = config.has_override(node_id, "no-in-place") or config.has_override(
        node_id, "skip", site.context.pass_name
    )
    return match_if(is_forbidden, f"An override prevents {node_id} from being in place.")
