"""The snapshot after a pass. This module imports no pass, so that an imported graph can be shown before they load."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stridescope.importers import ModelSource, load_graph
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph

if TYPE_CHECKING:
    from stridescope.rules.context import PassConfig

REFERENCE_KERNEL = "numpy (host)"


@dataclass(frozen=True)
class Stage:
    """The graph after one pass, with that pass's decisions and duration."""

    name: str
    purpose: str
    graph: Graph
    seconds: float
    decisions: tuple[Decision, ...] = ()
    required_reason: str | None = None
    is_disabled: bool = False
    config: "PassConfig | None" = None
    """The pass's own copy, which has recorded its queries."""


def load_import_stage(source: ModelSource) -> Stage:
    """Import `source`, and return the first stage. Raises ModelError if the model cannot be read."""
    start_time = time.perf_counter()
    graph = load_graph(source)
    seconds = time.perf_counter() - start_time
    return Stage("import", "Reads the file's own ops.", graph, seconds, required_reason="It is the model.")
