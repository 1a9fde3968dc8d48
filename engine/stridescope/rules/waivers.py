"""Which rules a `waive` override can disable, and why the others cannot be waived."""

from collections.abc import Iterable
from difflib import get_close_matches

from stridescope.rules.registry import RULES, Rule

GENERAL_RULE_IDS = {
    "skip-permute": "has-own-kernel",
    "skip-broadcast": "has-own-kernel",
    "skip-strided-slice": "crop-is-strided-slice",
}
"""Each of these acceptances is an exception to a rejection, and is disabled when that rejection is waived."""


def find_waivable_rules(rule_ids: Iterable[str]) -> list[str]:
    """Return the rules to waive in order to lift the objections `rule_ids`. Those that must hold are omitted."""
    waivable_ids = {rule.id for rule in RULES if rule.is_waivable}
    general_ids = dict.fromkeys(GENERAL_RULE_IDS.get(rule_id, rule_id) for rule_id in rule_ids)
    return [rule_id for rule_id in general_ids if rule_id in waivable_ids]


def describe_invalid_waiver(rule_id: str, policy: str) -> str | None:
    """Return the reason that `rule_id` cannot be waived under `policy`, or None if it can."""
    rule = next((rule for rule in RULES if rule.id == rule_id), None)
    if rule is None:
        close_ids = get_close_matches(rule_id, [rule.id for rule in RULES if rule.is_waivable], n=1)
        return "there is no such rule" + "".join(f"; did you mean {close_id}?" for close_id in close_ids)
    if not rule.is_waivable:
        return _describe_required_rule(rule)
    if policy not in rule.policies:
        return f"it applies only under the policy {' or '.join(sorted(rule.policies))}, not {policy}"
    return None


def _describe_required_rule(rule: Rule) -> str:
    if rule.id in GENERAL_RULE_IDS:
        return f"it is an exception to {GENERAL_RULE_IDS[rule.id]}; waive that rule"
    if rule.is_acceptance:
        return "it accepts nodes, and only a rule that rejects them can be waived"
    if rule.category == "correctness":
        return f"correctness needs it. {rule.description}"
    return "only the rules that are specific to an OpenVINO policy can be waived"
