"""The records of one inspection, which are all that the window and the reports show.

Every record is JSON-serializable, and its keys are part of the stored formats. Lists are in logical axis order, and
strides and offsets count elements. A `Size` that depends on the inputs is an expression, such as "4*sequence".
"""

from typing import Literal, NotRequired, TypedDict

from stridescope.accuracy_records import AccuracyReport
from stridescope.check_records import CheckResults

Size = int | str
Verdict = Literal["yes", "no", "at-run-time"]
RunsOn = Literal["device", "host", "nothing"]
Category = Literal[
    "io", "constant", "shape", "convolution", "matrix", "pool", "normalise", "elementwise", "lookup", "movement",
    "host", "control", "unknown",
]  # fmt: skip
MISSING_OUTPUT_OP = "Missing output"
"""Replaces an output that depends on a node that cannot run."""


class QuantizationRecord(TypedDict):
    """A stored level means `(level - zero_point) * scale`. Each parameter is a number, or a phrase if it varies."""

    bit_count: int
    scale: str | None
    """None if the op that reads the tensor has no scale for it alone."""
    zero_point: str
    packed_shape: NotRequired[list[int]]
    """The shape of the levels, if each element of the tensor holds several."""


class TensorRecord(TypedDict):
    """One value. Shapes are None before shape inference, and layouts before formats are chosen.

    With B the block size of an axis (1 if unblocked), index i there adds `(phase + i) // B * stride` to `offset`, and
    `(phase + i) % B` times the product of the sizes of the later blocks.
    """

    name: str
    dtype: str | None
    shape: list[Size] | None
    format: str | None
    blocks: list[list[int]]
    """[axis, size] pairs, from outermost to innermost."""
    phase: list[Size] | None
    pad_lower: list[Size] | None
    """Halo plus window extent; None also where padding cannot describe the view."""
    pad_upper: list[Size] | None
    halo_lower: list[int] | None
    halo_upper: list[int] | None
    dynamic_padding: list[bool] | None
    strides: list[Size] | None
    offset: Size | None
    buffer: str | None
    """The id of the node that owns the memory."""
    bytes: int | None
    """The size of the logical elements; None if it depends on the inputs."""
    quantization: NotRequired[QuantizationRecord]
    halo_is_zero_point: NotRequired[bool]
    """Whether the halo holds the zero point. Absent if it holds zeros."""


class ObjectionRecord(TypedDict):
    rule: str
    reason: str
    blamed: list[str]


class InPlaceRecord(TypedDict):
    planned: Verdict | Literal["unknown"]
    """Unknown only in files from another engine."""
    actual: bool | None
    """The verdict at the run's shapes; None in a stage."""
    rule: str
    reason: str
    blamed: list[str]
    checked: list[str]
    """The id of every rule that was evaluated."""
    objections: list[ObjectionRecord]
    waived: NotRequired[list[str]]
    """The rules that would object without a waiver. Absent if there are none."""


class RuleRecord(TypedDict):
    description: str
    is_acceptance: bool
    waiver: str | None
    """The rule to waive in order to lift an objection by this one, usually itself. None if there is no such rule."""
    plugin_function: str | None
    """The function of OpenVINO's GPU plugin that it models, and that function's file."""


class NodeRecord(TypedDict):
    id: str
    name: str
    op: str
    category: Category
    origin: list[str]
    """Ids, in the import stage, of the nodes that this one was derived from."""
    scope: list[str]
    """Name scopes, outermost first; empty if the model has none."""
    inputs: list[str]
    ports: list[int]
    """The producer's output index for each input. Empty if all are 0."""
    attributes: dict[str, str]
    fused: list[str]
    """Names of the ops fused into this node's kernel."""
    runs_on: RunsOn | None
    """None until kernels are selected."""
    kernel: str | None
    in_place: InPlaceRecord | None
    outputs: list[TensorRecord]
    """Empty for an Output node. Its input is the result."""
    problem: str | None
    """Why this node cannot run, such as an unknown op."""


class DecisionRecord(TypedDict):
    node: str
    rule: str
    verdict: Verdict
    """Whether the pass acted. In the kernel pass, "no" is a skipped candidate, and `rule` is the kernel's name."""
    reason: str
    blamed: list[str]


class StageRecord(TypedDict):
    """One pass, as a difference from the stage before. The first stage, "import", adds every node."""

    name: str
    purpose: str
    required: str | None
    """The reason that the pass cannot be disabled; None if it can."""
    disabled: bool
    seconds: float
    node_count: int
    added: list[NodeRecord]
    changed: list[NodeRecord]
    removed: list[str]
    order: list[str] | None
    """Execution order; None if it is the previous order without the removed nodes."""
    decisions: list[DecisionRecord]


class InputRecord(TypedDict):
    name: str
    dtype: str
    shape: list[Size]


class DeclaredTensor(TypedDict):
    """A tensor as the file declares it. What the file omits is None, and an unnamed dynamic size is "?"."""

    name: str
    dtype: str | None
    """The file's element type, even if the engine widens it (int4) or does not support it (string)."""
    shape: list[Size] | None


class InitializerRecord(DeclaredTensor):
    node: str
    """Its id in the import stage. Inside a subgraph it is a path, such as if_3/then_branch/weight_0."""
    bytes: int | None
    """The size in the file."""


class FileHeader(TypedDict):
    format: str
    """The format and its version, such as "ONNX IR 8"."""
    producer: str | None
    opsets: dict[str, int]
    """The version by domain."""
    metadata: dict[str, str]
    inputs: list[DeclaredTensor]
    outputs: list[DeclaredTensor]


class FileRecord(FileHeader):
    """What the model's file states, which needs no pass and no device."""

    initializers: list[InitializerRecord]
    """ONNX initializers, ONNX Constant nodes of more than 64 elements, and the Const layers of an IR."""
    parameter_count: int
    """The number of elements in `initializers`."""
    weight_bytes: int


class ModelRecord(TypedDict):
    name: str
    path: str | None
    inputs: list[InputRecord]
    outputs: list[str]
    dims: list[str]
    """The dynamic dims that a user may set."""
    file: NotRequired[FileRecord]
    """Absent if the graph was not imported from a model file."""


class DeviceRecord(TypedDict):
    id: str
    name: str
    kind: Literal["gpu", "cpu", "reference"]
    driver: str
    problem: str | None
    """The reason that the device cannot be used; None if it can."""


class EngineRecord(TypedDict):
    name: str
    """For Stridescope's own engine, "opencl"."""
    version: str | None


class OptionsRecord(TypedDict):
    precision: str
    policy: str
    disabled_passes: list[str]
    overrides: list[str]
    """The description of each override."""
    override_entries: NotRequired[list[dict[str, str]]]
    """The overrides as an overrides file has them. Absent if there are none."""
    edited_kernels: list[str]
    optimization_level: NotRequired[str]
    thread_count: NotRequired[int]
    """Each is present only if the user chose it for another engine."""


class NodeCost(TypedDict):
    launches: int
    copies: bool
    """Whether its launches only rearrange data."""
    flops: int | None
    """None if another engine does not expose it, as for `bytes_moved`."""
    bytes_moved: int | None
    start_us: float | None
    """Median start within a profiled run."""
    time_us: float | None
    """Median over the profiled runs."""
    spread_us: float | None
    """Interquartile range."""
    live_bytes: NotRequired[int]
    """The memory that another engine has in use at this node, if it reports that."""
    kernel_fallback: NotRequired[str]
    """Why the planned kernel did not fit the device once it was built, and what ran instead. Absent if it fit."""


class NodeRunRecord(NodeCost):
    """A node of the last stage, at the run's shapes: every `Size` is an int."""

    outputs: list[TensorRecord]
    in_place: InPlaceRecord | None
    runs_on: RunsOn
    kernel: str | None


class BufferRecord(TypedDict):
    owner: str
    kind: Literal["arena", "constant"]
    bytes: int
    elements: int
    offset: int | None
    """The byte offset in the arena, with the arena's allocations concatenated."""
    first: int
    """`first` and `last` are its live range, as inclusive indices into the execution order."""
    last: int
    members: list[str]
    """The id of every node whose output is stored in it."""


class RunSummary(TypedDict):
    """A figure is None if it was not measured, or if another engine does not expose it."""

    kernel_launches: int
    copy_kernels: int | None
    bytes_copied: int | None
    host_nodes: int | None
    arena_bytes: int | None
    live_bytes_peak: int | None
    latency_ms: float | None
    kernel_time_ms: float | None


class Timing(TypedDict):
    """Medians. Upload, kernels, gaps, download and host add up to `profiled_ms`; `latency_ms` is without profiling.

    A phase that another engine does not expose is None.
    """

    runs: int
    warm_up_ms: float
    latency_ms: float
    latency_spread_ms: float
    profiled_ms: float | None
    upload_ms: float | None
    kernels_ms: float | None
    gaps_ms: float | None
    download_ms: float | None
    host_ms: float | None


class Finding(TypedDict):
    node: str
    kind: Literal["copy", "reorder", "host", "block-lanes"]
    time_us: float | None
    bytes: int | None
    """None if another engine's file does not give the size."""
    cause: str
    blamed: list[str]


class RunRecord(TypedDict):
    dims: dict[str, int]
    inputs: list[InputRecord]
    seeded: bool
    """Whether some inputs are random."""
    nodes: dict[str, NodeRunRecord]
    buffers: list[BufferRecord]
    summary: RunSummary
    timing: Timing | None
    findings: list[Finding]
    """In descending order of cost."""
    missing_outputs: NotRequired[dict[str, str]]
    """The reason for each output that depends on a node that cannot run. Absent if there are none."""


class PeakPerformance(TypedDict):
    gflops: float
    gbytes_per_s: float


class BenchmarkResult(TypedDict):
    """The output of `bench --json`."""

    median_ms: float
    spread_ms: float
    """The interquartile range."""
    runs: int
    warm_up_ms: float
    device: str
    dims: dict[str, int]


class TuningResult(TypedDict):
    device: str
    before_ms: float
    after_ms: float
    kernels: int
    improved: int
    rejected_rounds: int
    file: str


class Document(TypedDict):
    model: ModelRecord | None
    engine: NotRequired[EngineRecord | None]
    """Absent from files that were stored before other engines could be selected."""
    device: DeviceRecord | None
    options: OptionsRecord | None
    stages: list[StageRecord]
    outcome: RunRecord | None
    ceilings: PeakPerformance | None
    notices: list[str]
    checks: NotRequired[CheckResults]
    """Present in a capture that was saved from the window after a check."""
    accuracy: NotRequired[AccuracyReport]


def create_document() -> Document:
    return Document(model=None, device=None, options=None, stages=[], outcome=None, ceilings=None, notices=[])


def apply_stage(nodes: dict[str, NodeRecord], stage: StageRecord) -> dict[str, NodeRecord]:
    """Return the nodes after `stage` in execution order, given the `nodes` before it."""
    updated_nodes = nodes | {node["id"]: node for node in (*stage["added"], *stage["changed"])}
    for node_id in stage["removed"]:
        del updated_nodes[node_id]
    return updated_nodes if stage["order"] is None else {node_id: updated_nodes[node_id] for node_id in stage["order"]}


def make_unused_lanes_finding(
    node_id: str, format_name: str, axis: int, size: int, unused_lanes: int, buffer_bytes: int
) -> Finding:
    cause = f"In {format_name}, axis {axis} has size {size}, and {unused_lanes} of its lanes are unused."
    wasted_bytes = buffer_bytes * unused_lanes // (size + unused_lanes)
    return Finding(node=node_id, kind="block-lanes", time_us=None, bytes=wasted_bytes, cause=cause, blamed=[])


def sort_findings(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-(finding["time_us"] or 0), -(finding["bytes"] or 0)))


def make_single_stage(name: str, purpose: str, nodes: list[NodeRecord]) -> StageRecord:
    """Return the stage of a file that has a final graph but no pass history."""
    return StageRecord(
        name=name, purpose=purpose, required="It is the file's only stage.", disabled=False, seconds=0.0,
        node_count=len(nodes), added=nodes, changed=[], removed=[], order=None, decisions=[],
    )  # fmt: skip
