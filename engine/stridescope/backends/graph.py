"""The graph that another engine runs, in terms that every engine shares. None means that it does not expose a fact."""

from dataclasses import dataclass, field
from typing import Literal

from stridescope.document import Category, InPlaceRecord, Size
from stridescope.ir.formats import Format

type NodeKind = Literal["input", "output", "constant", "compute", "reorder"]
"""A reorder is a node that the engine inserted to convert a tensor's format or dtype."""


@dataclass
class EngineTensor:
    name: str
    """Unique within its graph."""
    dtype: str | None = None
    """Stridescope's name, such as "f32"."""
    shape: tuple[Size, ...] | None = None
    """The logical shape: in the source model's axis order, and without the padding of a blocked axis."""
    format: Format | None = None
    source_name: str | None = None
    """The tensor of the source model whose value it holds. None if there is none, or if it is not known."""
    is_dense: bool = True
    """Whether the buffer has no padding, except that blocked axes are rounded up. If not, its strides are unknown."""
    format_name: str | None = None
    """The engine's own name for the format, which is shown if it is set."""


@dataclass
class EngineNode:
    name: str
    """The engine's name for it. Names may repeat."""
    op: str
    """The engine's op type. It is "Input", "Output" or "Constant" for a node of that kind."""
    kind: NodeKind
    inputs: list[str] = field(default_factory=list)
    """Tensor names."""
    outputs: list[EngineTensor] = field(default_factory=list)
    origin: list[str] = field(default_factory=list)
    """The ids of the source nodes that it computes or, if the source model is not available, their names."""
    category: Category | None = None
    """If None, it follows from `kind` and from the source nodes."""
    attributes: dict[str, str] = field(default_factory=dict)
    kernel: str | None = None
    runs: bool | None = None
    """Whether a run executes a kernel for it. Inputs, outputs and constants never do."""
    copies: bool = False
    """Whether it runs and only rearranges data."""
    in_place: InPlaceRecord | None = None
    start_us: float | None = None
    time_us: float | None = None
    spread_us: float | None = None
    """The interquartile range of `time_us`."""
    live_bytes: int | None = None
    """The bytes of activations that the engine holds while the node runs."""
    known_limitation: str | None = None
    """A sentence on why its kernel may give a wrong result on this device, which `verify` adds to a failure."""
    id: str | None = None
    """If None, it is derived from `op` and `origin`."""


@dataclass
class EngineGraph:
    nodes: list[EngineNode]
    """In execution order, with each producer before its consumers."""
    notices: list[str] = field(default_factory=list)
    arena_bytes: int | None = None
    profiled_ms: float | None = None
    """The latency of the runs in which the nodes were timed."""
    modeling_policy: str | None = None
    """Stridescope's policy whose rules model the engine's in-place decisions on this device."""


@dataclass
class EnginePass:
    """One of the engine's passes."""

    name: str
    """The engine's own name, by which `Options.disabled_passes` refers to it."""
    graph: EngineGraph | None
    """The graph after the pass. None if the pass is disabled."""
    purpose: str = ""
    required_reason: str | None = None
    """The reason that the pass cannot be disabled; None if it can."""
    seconds: float | None = None


def make_in_place_record(is_in_place: bool | None, rule: str, reason: str) -> InPlaceRecord:
    """`reason` starts with "Inferred: " and gives the evidence, unless the engine itself reports the verdict."""
    return InPlaceRecord(
        planned="unknown" if is_in_place is None else "yes" if is_in_place else "no",
        actual=is_in_place,
        rule=rule,
        reason=reason,
        blamed=[],
        checked=[],
        objections=[],
    )
