"""The debugger's results as plain data. Importing this module loads no numpy."""

from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from stridescope.check_records import BlameKind as BlameKind
from stridescope.check_records import BlameResult as BlameResult
from stridescope.check_records import FailureCause as FailureCause
from stridescope.check_records import MemoryFault as MemoryFault
from stridescope.check_records import NodeErrorMetrics as NodeErrorMetrics
from stridescope.check_records import OutputErrorMetrics as OutputErrorMetrics
from stridescope.check_records import Verification as Verification

NON_FINITE_ERROR = 1e9
"""The error of a value that is unexpectedly NaN or infinite. JSON cannot represent infinity."""

StopReason = Literal["start", "step", "breakpoint", "not-finite", "end"]
ValueView = Literal["logical", "raw", "reference", "difference"]


class ExecutionState(TypedDict):
    node: str | None
    """The node that has just run; None before the first."""
    position: int
    """That node's index in the execution order; -1 before the first."""
    steps: int
    """The number of nodes executed, counting each loop iteration."""
    why: StopReason


INITIAL_STATE = ExecutionState(node=None, position=-1, steps=0, why="start")


class TensorStatistics(TypedDict):
    """`low`, `high`, `mean`, `deviation` and the histogram cover only the finite elements."""

    count: int
    nan: int
    infinite: int
    zeros: int
    low: float
    high: float
    mean: float
    deviation: float
    histogram: list[int]
    """Element counts in bins of equal width from `low` to `high`."""


class SliceSpec(NamedTuple):
    """Selects a 2-D slice of a tensor."""

    view: ValueView = "logical"
    axes: tuple[int, int] | None = None
    """The row and column axes. None selects the last two axes whose size is greater than 1."""
    position: tuple[int, ...] = ()
    """For each axis, the index at which the slice starts."""


class TensorSlice(TypedDict):
    node: str
    dtype: str
    shape: list[int]
    labels: list[str]
    axes: tuple[int, int]
    index: list[int]
    values: Any
    """A 2-D array."""
    own: Any
    """For a raw buffer, a mask of the elements of `values` that belong to the node; otherwise None."""
    statistics: TensorStatistics
    note: str


class ReductionResult(TypedDict):
    model: str
    inputs: str
    overrides: str | None
    nodes: int
    original_nodes: int
    node: str
    cause: FailureCause
    edited: list[str]
    """The nodes whose edited kernels the reduced model needs."""
    kernels: list[str]
    """The path of each of those kernels' source files."""
    script: NotRequired[str]
    """For another engine, the path of a script that shows the fault without Stridescope."""
    expected: NotRequired[str]
    """The path of the outputs that the script compares with."""


class RunMetrics(TypedDict):
    latency_ms: float
    latency_spread_ms: float
    node_us: float | None
    kernel_launches: int
    copy_kernels: int | None
    """None if another engine does not expose it, as for `bytes_copied` and `arena_bytes`."""
    bytes_copied: int | None
    arena_bytes: int | None
    copy_time_us: float | None
    """The time of the nodes that only copy; None if it is not known."""
    waived_node_count: int
    """The number of nodes that a waived rule would have rejected."""
    error: float
    verification: Verification


class LayoutChange(TypedDict):
    node: str
    what: Literal["verdict", "padding"]
    before: str
    after: str
    reason: str


class ShapeRunResult(TypedDict):
    shapes: dict[str, list[int]]
    dims: dict[str, int]
    copy_kernels: int
    arena_bytes: int
    error: float
    ok: bool
    changes: list[LayoutChange]
    """The differences from the previous run."""


class OverrideOptions(TypedDict):
    """What can be overridden at one node."""

    node: str
    in_place: bool
    costly_view: bool
    """Whether only cost rules prevent the node from being in place."""
    fusion: bool
    f32: bool
    formats: list[str]
    """The alternatives to the current format. `kernels` likewise excludes the current kernel."""
    kernels: list[str]
    waivable_rules: list[str]
    """The rules that reject the node, and can be waived."""
