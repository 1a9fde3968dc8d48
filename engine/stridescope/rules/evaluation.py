"""The result of one rule, and the evaluation of a rule table to a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from stridescope.document import Verdict
from stridescope.ir import dims
from stridescope.ir.decisions import InPlaceVerdict, RuleViolation
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Node
from stridescope.ir.layout import Layout
from stridescope.rules.registry import ALL_POLICIES, Rule, get_rules
from stridescope.rules.sites import RuleSite
from stridescope.rules.waivers import GENERAL_RULE_IDS

_MAX_LISTED_NODES = 3
_MAX_BLAMED_NODES = 16


@dataclass(frozen=True)
class RuleMatch:
    """The result of a rule that applies. `Rule.is_acceptance` tells whether it accepts or rejects the node."""

    reason: str
    blamed: tuple[str, ...] = ()
    condition: Dim = 1
    """An expression over the dims that is 1 in the runs in which the rule applies."""
    is_deferred: bool = False
    """Whether the plugin would confirm the verdict on each run."""
    layout: Layout | None = None
    """The result's layout, if it differs from `RuleSite.view`."""
    cause: RuleViolation | None = None
    """The match in another rule table from which this one follows."""


def match_nodes(nodes: Iterable[Node], reason: str, condition: Dim = 1) -> RuleMatch | None:
    """Return a match that blames `nodes`, or None if there are none. Their ids replace `{}` in `reason`."""
    node_ids = tuple(dict.fromkeys(node.id for node in nodes))
    if not node_ids:
        return None
    id_list = ", ".join(node_ids[:_MAX_LISTED_NODES])
    if len(node_ids) > _MAX_LISTED_NODES:
        id_list += f" and {len(node_ids) - _MAX_LISTED_NODES} more"
    return RuleMatch(reason.replace("{}", id_list), node_ids[:_MAX_BLAMED_NODES], condition)


def match_if(applies: object, reason: str, *blamed: Node) -> RuleMatch | None:
    """Return a match if `applies` is truthy."""
    return RuleMatch(reason, tuple(node.id for node in blamed)) if applies else None


def find_first_match(table: str, policy: str, site: object) -> tuple[Rule, RuleMatch] | None:
    """Return the first rule of `table` that applies to `site`, and its match."""
    return next(((rule, match) for rule in get_rules(table, policy) if (match := rule.check(site))), None)


def find_first_violation(table: str, site: RuleSite) -> RuleViolation | None:
    """Return the first match in `table`, in the form that a verdict records."""
    if (first_match := find_first_match(table, site.context.config.policy, site)) is None:
        return None
    rule, match = first_match
    return RuleViolation(rule.id, match.reason, match.blamed)


def check_rule(rule: Rule, site: RuleSite, *waiver_node_ids: str) -> RuleMatch | None:
    """Return the match of `rule`, unless a waiver disables it. A waived match is added to `site.waived_rule_ids`.

    Args:
        rule: The rule to check.
        site: The candidate node.
        *waiver_node_ids: Other nodes whose waivers apply to this check too.
    """
    match, config = rule.check(site), site.context.config
    if match is None or match.condition == 0:
        return None
    if not (config.has_any_override("waive") and (rule.is_waivable or rule.id in GENERAL_RULE_IDS)):
        return match
    if not config.has_waiver(GENERAL_RULE_IDS.get(rule.id, rule.id), site.node.id, *waiver_node_ids):
        return match
    if rule.is_waivable:
        site.waived_rule_ids.append(rule.id)
    return None


def evaluate_rules(table: str, site: RuleSite) -> tuple[InPlaceVerdict, RuleMatch | None]:
    """Evaluate a rule table in order, and record every violation.

    After the first acceptance, only the rejections that hold under all policies are still evaluated.

    Args:
        table: The name of the table. One of its rules must accept the node or reject it unconditionally.
        site: The candidate node.

    Returns:
        The verdict, and the accepting match. That is None if the node is rejected in every run.
    """
    config = site.context.config
    is_forced = config.has_override(site.node.id, "in-place")
    acceptance: tuple[Rule, RuleMatch] | None = None
    violations: list[RuleViolation] = []
    checked_ids = []
    for rule in get_rules(table, config.policy):
        if acceptance and (rule.is_acceptance or rule.policies != ALL_POLICIES):
            continue
        if is_forced and rule.category == "cost":
            continue
        checked_ids.append(rule.id)
        if (match := check_rule(rule, site)) is None:
            continue
        if rule.is_acceptance:
            acceptance = rule, match
            continue
        violations.append(RuleViolation(rule.id, match.reason, match.blamed, match.condition))
        if match.cause:
            violations.append(match.cause)

    checked, waived = tuple(checked_ids), tuple(dict.fromkeys(site.waived_rule_ids))
    if acceptance is None or any(violation.condition == 1 for violation in violations):
        first = next(violation for violation in violations if violation.condition == 1)
        return InPlaceVerdict("no", 0, first.rule, first.reason, first.blamed, checked, tuple(violations), waived), None
    rule, match = acceptance
    if match.condition != 1:
        violations.append(RuleViolation(rule.id, "At these shapes the two layouts differ.", (), 1 - match.condition))
    condition = 1 - dims.any_of(violation.condition for violation in violations)
    planned: Verdict = "at-run-time" if condition != 1 or match.is_deferred else "yes"
    verdict = InPlaceVerdict(
        planned, condition, rule.id, match.reason, match.blamed, checked, tuple(violations), waived
    )
    return verdict, match


@lru_cache(maxsize=1 << 12)
def describe_layout(layout: Layout) -> str:
    """Return the padding of `layout`, or else its strides and offset, as a phrase for a reason."""
    if layout.padding is None:
        return f"strides {dims.format_shape(layout.strides)} from element {layout.offset}"
    if not layout.padded_axes:
        return f"the same bytes as {layout.format}"
    return "padding {} below and {} above".format(*map(dims.format_shape, layout.padding))
