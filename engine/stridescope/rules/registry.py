"""The registry of in-place rules, and the decorators that add to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from stridescope.options import POLICIES

ALL_POLICIES = frozenset(POLICIES)
BEST = frozenset({"best"})
COPY = frozenset({"copy"})
ONEDNN = frozenset({"openvino-onednn"})
OPENVINO = ONEDNN | {"openvino"}
VIEW_TABLES = ("crop", "reshape", "permute", "broadcast", "reorder")

type RuleCategory = Literal["correctness", "padding-only views", "kernel limit", "cost", "choice"]
type RuleCheck = Callable[[Any], Any]
"""Takes a site, and returns a `RuleMatch` if the rule applies to it, else None."""


@dataclass(frozen=True)
class Rule:
    id: str
    """The released name, which reports and captures store."""
    tables: tuple[str, ...]
    """The rule tables that contain it, such as "crop" or "removal"."""
    policies: frozenset[str]
    is_acceptance: bool
    """Whether a match accepts the node. Otherwise a match rejects it."""
    category: RuleCategory
    description: str
    check: RuleCheck

    @property
    def is_waivable(self) -> bool:
        """Whether it is a rejection that only a limit of OpenVINO's GPU plugin requires."""
        is_plugin_limit = self.category in ("kernel limit", "padding-only views") and self.policies <= OPENVINO
        # The "output padding" table selects a formula, and has none for the case that it rejects.
        return is_plugin_limit and not self.is_acceptance and "output padding" not in self.tables


RULES: list[Rule] = []
"""In registration order, which is also the evaluation order."""


def register_rejection[Check: RuleCheck](
    rule_id: str, tables: str | tuple[str, ...], policies: frozenset[str], category: RuleCategory
) -> Callable[[Check], Check]:
    """Return a decorator that registers a rule whose match rejects the node.

    The docstring of the decorated function is the description that users see.

    Args:
        rule_id: The rule's id, unique within each policy.
        tables: The rule table, or several, to append the rule to.
        policies: The policies under which the rule is evaluated.
        category: The basis of the rule. An `in-place` override skips the rules of category "cost".
    """
    return _make_decorator(rule_id, tables, policies, category, is_acceptance=False)


def register_acceptance[Check: RuleCheck](
    rule_id: str, tables: str | tuple[str, ...], policies: frozenset[str], category: RuleCategory = "correctness"
) -> Callable[[Check], Check]:
    """Return a decorator that registers a rule whose match accepts the node. See `register_rejection`."""
    return _make_decorator(rule_id, tables, policies, category, is_acceptance=True)


def _make_decorator[Check: RuleCheck](
    rule_id: str, tables: str | tuple[str, ...], policies: frozenset[str], category: RuleCategory, is_acceptance: bool
) -> Callable[[Check], Check]:
    def register_check(check: Check) -> Check:
        table_names = (tables,) if isinstance(tables, str) else tables
        description = " ".join((check.__doc__ or "").split())
        RULES.append(Rule(rule_id, table_names, policies, is_acceptance, category, description, check))
        return check

    return register_check


@cache
def get_rules(table: str, policy: str) -> tuple[Rule, ...]:
    """Return the rules of `table` that are active under `policy`, in evaluation order."""
    return tuple(rule for rule in RULES if table in rule.tables and policy in rule.policies)
