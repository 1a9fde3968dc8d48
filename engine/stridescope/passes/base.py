"""The signature and the metadata of a pass."""

from collections.abc import Callable
from dataclasses import dataclass

from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph
from stridescope.rules.context import PassConfig

__all__ = ["Pass", "PassConfig", "PassResult"]

type PassResult = tuple[Graph, list[Decision]]


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph, PassConfig], PassResult]
    required_reason: str | None = None
    """The reason that the pass cannot be disabled, or None if it is optional."""

    @property
    def purpose(self) -> str:
        """The description that users see: the docstring of `run`."""
        return " ".join((self.run.__doc__ or "").split())
