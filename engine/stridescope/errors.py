"""Expected failures, which the user can fix. Each message is one line that names the cause."""

from typing import Literal

type ErrorKind = Literal["model", "input", "device", "kernel", "other", "memory", "internal", "crash", "hang"]
"""Identifies a failure across processes. The last four have no exception class, and only a worker reports them."""


class StridescopeError(Exception):
    """The base class of every expected failure."""

    kind: ErrorKind = "other"
    node_id: str | None = None
    """The node at fault, if known."""
    line: int | None = None
    """The line of an edited kernel's source at which the build failed."""


class ModelError(StridescopeError):
    """The model cannot be read, or contains something unsupported."""

    kind: ErrorKind = "model"


class ShapeError(ModelError):
    """The shapes or dtypes of an op's operands are invalid."""


class BranchError(ModelError):
    """A run has entered a branch that could not be lowered.

    Args:
        message: The complete description.
        source_id: The id of the imported node that contains the branch.
        reason: Why the branch cannot run.
    """

    def __init__(self, message: str, source_id: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.source_id, self.reason = source_id, reason


class InputError(StridescopeError):
    """The inputs or options are invalid for the model."""

    kind: ErrorKind = "input"


class DeviceError(StridescopeError):
    """The device is unavailable, or cannot perform the operation."""

    kind: ErrorKind = "device"


class KernelError(InputError):
    """An edited kernel does not build, or its signature does not match its node."""

    kind: ErrorKind = "kernel"

    def __init__(self, message: str, node_id: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.node_id, self.line = node_id, line
