"""The decisions of passes, with their reasons, as data."""

from dataclasses import dataclass

from stridescope.document import Verdict
from stridescope.ir.dims import Dim


@dataclass(frozen=True)
class Decision:
    node: str
    rule: str
    verdict: Verdict
    reason: str
    blamed: tuple[str, ...] = ()

    @staticmethod
    def create_accepted(node: str, rule: str, reason: str, *blamed: str) -> "Decision":
        return Decision(node, rule, "yes", reason, blamed)

    @staticmethod
    def create_rejected(node: str, rule: str, reason: str, *blamed: str) -> "Decision":
        return Decision(node, rule, "no", reason, blamed)


@dataclass(frozen=True)
class RuleViolation:
    rule: str
    reason: str
    blamed: tuple[str, ...] = ()
    condition: Dim = 1
    """The condition under which the rule is violated."""


@dataclass(frozen=True)
class InPlaceVerdict:
    """Whether a node shares memory instead of copying, and why."""

    planned: Verdict
    condition: Dim
    """The condition under which it is in place."""
    rule: str
    reason: str
    blamed: tuple[str, ...] = ()
    checked_rules: tuple[str, ...] = ()
    violations: tuple[RuleViolation, ...] = ()
    waived_rules: tuple[str, ...] = ()
    """The rules that would reject the node without a waiver."""
    input_conditions: tuple[Dim, ...] = ()
    """For a concat, the condition under which each input is already stored in the output buffer."""

    def to_decision(self, node: str) -> Decision:
        return Decision(node, self.rule, self.planned, self.reason, self.blamed)
