"""The results of the debugger's checks, which a capture stores. Their keys are part of its format."""

from typing import Literal, NotRequired, TypedDict

FailureCause = Literal[
    "kernel", "view", "rewrite", "overflow", "memory", "drift", "oracle", "not-finite", "crash", "hang",
    "missing-outputs",
]  # fmt: skip
BlameKind = Literal["nothing", "edit", "override", "decision", "pass", "kernel", "precision", "unknown"]


class MemoryFault(TypedDict):
    node: str
    kind: Literal["writes-outside", "overwrites-live", "reads-unwritten", "leaves-unwritten"]
    reason: str
    blamed: list[str]


class NodeErrorMetrics(TypedDict):
    own: float | None
    """The error on the node's actual inputs. None for a host op, or if an earlier fault invalidated them."""
    accumulated: float
    ok: bool


class OutputErrorMetrics(TypedDict):
    name: str
    error: float
    oracle_error: float | None


class Verification(TypedDict):
    ok: bool
    first_bad_node: str | None
    cause: FailureCause | None
    reason: str
    tolerance: float
    output_tolerance: float
    nodes: dict[str, NodeErrorMetrics]
    outputs: list[OutputErrorMetrics]
    oracle: str | None
    oracle_note: str | None
    """Why no independent oracle checked the outputs, or which of them it omitted. None if it checked them all."""
    memory: list[MemoryFault]


class BlameResult(TypedDict):
    kind: BlameKind
    node: str | None
    stage: str | None
    rule: str | None
    reason: str
    mend: list[dict[str, str]]
    """Overrides with which the model verifies."""
    trials: int
    disabled_passes: NotRequired[list[str]]
    """The passes of another engine that must be disabled to remove the fault."""
    code: NotRequired[str]
    """The line with which a user's own script disables them."""


class CheckResults(TypedDict):
    """Each is None if that check was not run."""

    verification: Verification | None
    memory_faults: list[MemoryFault] | None
    blame: BlameResult | None
