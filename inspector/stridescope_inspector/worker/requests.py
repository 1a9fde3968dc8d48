"""The requests that the engine's worker serves. The type argument of each is the type of its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, override

from stridescope.accuracy_records import AccuracyReport
from stridescope.check_records import CheckResults
from stridescope.debug.records import (
    BlameResult,
    ExecutionState,
    FailureCause,
    MemoryFault,
    OverrideOptions,
    ReductionResult,
    RunMetrics,
    ShapeRunResult,
    SliceSpec,
    TensorSlice,
    ValueView,
    Verification,
)
from stridescope.document import BenchmarkResult, DeviceRecord, InPlaceRecord, PeakPerformance, RuleRecord, TuningResult
from stridescope.messages import Request
from stridescope.options import OWN_ENGINE, InputSpec, Options
from stridescope.reports.recording import CaptureOptions, ReportFilter
from stridescope.reports.sweep_records import SweepResult, SweepSpec
from stridescope_inspector.worker.job import Job, JobSource

if TYPE_CHECKING:
    from stridescope.ir.types import Array  # noqa: F401 (ruff does not see its use in a quoted base class)


class ListDevicesRequest(Request[list[DeviceRecord]], frozen=True):
    """List an engine's devices, best first."""

    engine: str = OWN_ENGINE


class ListRulesRequest(Request[dict[str, RuleRecord]], frozen=True):
    """List the in-place rules by id."""


class JobRequest[Result](Request[Result], frozen=True):
    """A request about one model. It carries its whole job, so that a restarted worker can serve it."""

    job: Job


class WriteRequest[Result](JobRequest[Result], frozen=True):
    """A request for which the worker writes a file."""

    output_path: Path

    @property
    @override
    def output_paths(self) -> tuple[Path, ...]:
        return (self.output_path,)


class InspectRequest(JobRequest[None], frozen=True):
    """Stream the job's document."""

    known_run_key: object = None
    known_stage_count: int = 0
    """The client has this many stages of the job with `known_run_key`. Those that are the same are not sent again."""
    is_first_view: bool = False
    """A window is waiting to draw this model: send its imported graph as early as possible, with its groups."""


class MeasureRequest(JobRequest[None], frozen=True):
    """Time the compiled model again, and stream the new run record."""


class MetadataRequest(JobRequest[None], frozen=True):
    """Stream the model, the device with its notices, and the run's shapes, without launching a kernel."""


class ExportRequest(WriteRequest[str], frozen=True):
    """Write a report or a capture. The result describes the device and the dims."""

    report_filter: ReportFilter
    capture_options: CaptureOptions
    notices: tuple[str, ...] = ()
    """Added to the file's own notices."""
    checks: CheckResults | None = None
    """Stored in a capture."""
    accuracy: AccuracyReport | None = None


class LayerNamesRequest(JobRequest[dict[str, str]], frozen=True):
    """Get the name in the file of each node, for a command that receives no stages."""


class PeakPerformanceRequest(JobRequest[PeakPerformance | None], frozen=True):
    """Measure the device's peak compute rate and bandwidth."""


class KernelSourceRequest(JobRequest[str | None], frozen=True):
    """Get the OpenCL source of a node, or None if it has none."""

    node_id: str


class ComparePoliciesRequest(JobRequest[dict[str, InPlaceRecord | None]], frozen=True):
    """Get a node's in-place verdict under each policy."""

    node_id: str


class RunRequest(JobRequest["dict[str, Array]"], frozen=True):
    """Run the model once. The result is its outputs by name."""


class BenchmarkRequest(JobRequest[BenchmarkResult], frozen=True):
    """Time warm runs, from host arrays in to host arrays out."""


class SweepRequest(JobRequest[SweepResult], frozen=True):
    """Plan the model at several sizes, and time it there unless the job has `run` off."""

    spec: SweepSpec


@dataclass(frozen=True)
class AccuracySpec:
    """What a job's model is compared with, and on which samples."""

    other_source: JobSource
    other_options: Options
    samples: InputSpec
    """Its file may be a directory."""
    detects_roles: bool = False
    """Whether the more quantized model is the candidate. Otherwise the job's model is the reference."""


class AccuracyRequest(JobRequest[AccuracyReport], frozen=True):
    """Run `AccuracyAnalysis.build_report`."""

    spec: AccuracySpec
    ranks_layers: bool = False
    min_sqnr_db: float | None = None
    output_path: Path | None = None
    report_paths: tuple[Path, ...] = ()
    """The files that later requests will write. The worker rejects one that holds some of either model's data."""

    @property
    @override
    def output_paths(self) -> tuple[Path, ...]:
        return (self.output_path,) if self.output_path else ()


class TuneRequest(JobRequest[TuningResult], frozen=True):
    round_count: int | None = None


class VerifyRequest(JobRequest[Verification], frozen=True):
    expected_path: str | None = None
    use_oracle: bool = True


class CheckMemoryRequest(JobRequest[list[MemoryFault]], frozen=True):
    """Run with shadow memory."""


class BlameRequest(JobRequest[BlameResult], frozen=True):
    """Bisect the decisions of a model that fails verification."""


class ReduceRequest(WriteRequest[ReductionResult | None], frozen=True):
    """Write a minimal failing model. The result is None if the model passes verification."""


class ExtractNodeRequest(WriteRequest[ReductionResult], frozen=True):
    """Write the subgraph of a node that crashed or hung the worker, without running its kernel."""

    node_id: str
    cause: FailureCause


class StepRequest(JobRequest[ExecutionState], frozen=True):
    state: ExecutionState


class StepBackRequest(JobRequest[ExecutionState], frozen=True):
    state: ExecutionState


class ResumeRequest(JobRequest[ExecutionState], frozen=True):
    state: ExecutionState
    breakpoints: frozenset[str]
    break_on_non_finite: bool


class RunToNodeRequest(JobRequest[ExecutionState], frozen=True):
    state: ExecutionState
    node_id: str


class ReadSliceRequest(JobRequest[TensorSlice], frozen=True):
    node_name: str
    spec: SliceSpec
    state: ExecutionState | None = None
    stage_name: str | None = None


class SaveTensorRequest(WriteRequest[None], frozen=True):
    node_name: str
    view: ValueView
    state: ExecutionState | None = None
    stage_name: str | None = None


class EditableSourceRequest(JobRequest[str], frozen=True):
    """Get the OpenCL source of a node by any of its names. A node without a kernel is an error."""

    node_name: str


class ResolveNodeRequest(JobRequest[str], frozen=True):
    """Get the id of a node, which may belong to any stage."""

    node_name: str


class OverrideOptionsRequest(JobRequest[OverrideOptions], frozen=True):
    node_name: str


class MetricsRequest(JobRequest[RunMetrics], frozen=True):
    """Verify and time the job's plan, for a what-if comparison."""

    node_name: str | None


class ShapeSequenceRequest(JobRequest[list[ShapeRunResult]], frozen=True):
    input_specs: list[InputSpec]


type SessionRequest = (
    InspectRequest
    | MeasureRequest
    | MetadataRequest
    | ExportRequest
    | LayerNamesRequest
    | PeakPerformanceRequest
    | KernelSourceRequest
    | ComparePoliciesRequest
    | RunRequest
    | BenchmarkRequest
    | SweepRequest
    | AccuracyRequest
    | TuneRequest
)
type DebugRequest = (
    VerifyRequest
    | CheckMemoryRequest
    | BlameRequest
    | ReduceRequest
    | ExtractNodeRequest
    | StepRequest
    | StepBackRequest
    | ResumeRequest
    | RunToNodeRequest
    | ReadSliceRequest
    | SaveTensorRequest
    | EditableSourceRequest
    | ResolveNodeRequest
    | OverrideOptionsRequest
    | MetricsRequest
    | ShapeSequenceRequest
)
type EngineRequest = ListDevicesRequest | ListRulesRequest | SessionRequest | DebugRequest
