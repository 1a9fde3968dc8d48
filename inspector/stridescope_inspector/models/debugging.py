"""The debugger's state in the window: the execution position, the breakpoints and the results of checks."""

from pathlib import Path
from typing import Literal

from psygnal import Signal

from stridescope.check_records import CheckResults
from stridescope.debug.records import (
    INITIAL_STATE,
    BlameResult,
    ExecutionState,
    MemoryFault,
    ReductionResult,
    ShapeRunResult,
    Verification,
)
from stridescope.errors import InputError
from stridescope_inspector.input_parsing import parse_input_spec
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.worker.client import KernelFailure
from stridescope_inspector.worker.requests import (
    BlameRequest,
    CheckMemoryRequest,
    JobRequest,
    ReduceRequest,
    ResumeRequest,
    RunToNodeRequest,
    ShapeSequenceRequest,
    StepBackRequest,
    StepRequest,
    VerifyRequest,
)

type ResultName = Literal["verify", "blame", "reduce", "memory", "shapes"]

_HALT_DESCRIPTIONS = {
    "breakpoint": "at a breakpoint, after",
    "not-finite": "at NaN or infinity, after",
    "step": "after",
}


class DebuggerModel:
    execution_changed = Signal()
    """`execution_state` or `breakpoints` changed."""
    results_changed = Signal()
    verified = Signal()

    def __init__(self, selection: SelectionModel) -> None:
        self.selection, self.inspection = selection, selection.inspection
        self.breakpoints: set[str] = set()
        self.breaks_on_non_finite = False
        self.expected_path: str | None = None
        """The path of the expected outputs to verify against."""
        self._invalidate_state()
        selection.model_opened.connect(self._reset_settings)
        self.inspection.document_replaced.connect(self._invalidate_state)
        self._kernel_failure: KernelFailure | None = None
        self.inspection.requests.request_finished.connect(self._show_kernel_failure)

    def _show_kernel_failure(self) -> None:
        if (failure := self.inspection.workers.engine.kernel_failure) is not self._kernel_failure:
            self._kernel_failure = failure
            if failure and self.inspection.error:
                self._show_node(failure.node)

    def _reset_settings(self) -> None:
        self.breakpoints, self.expected_path = set(), None

    def _invalidate_state(self) -> None:
        self.execution_state: ExecutionState | None = None
        checks = self.inspection.document.get("checks")
        self.memory_faults: list[MemoryFault] | None = checks["memory_faults"] if checks else None
        self.blame_result: BlameResult | None = checks["blame"] if checks else None
        self.reduction: ReductionResult | None = None
        self.shape_runs: list[ShapeRunResult] = []
        self.latest_result_name: ResultName | None = None
        self.execution_changed.emit()
        self.results_changed.emit()

    @property
    def check_results(self) -> CheckResults | None:
        """The results for the current plan and inputs, or None if no check has run."""
        results = CheckResults(
            verification=self.inspection.verification, memory_faults=self.memory_faults, blame=self.blame_result
        )
        return results if any(result is not None for result in results.values()) else None

    @property
    def is_ready(self) -> bool:
        return self.inspection.can_run_checks

    @property
    def can_step(self) -> bool:
        """Another engine does not expose its kernels or its memory."""
        return self.is_ready and not self.inspection.uses_other_engine

    @property
    def plan_node_id(self) -> str | None:
        """The counterpart of the selected node in the final plan."""
        if not (self.inspection.document["outcome"] and self.selection.stages):
            return None
        return self.selection.resolve_selection(self.selection.get_snapshot(self.selection.last_index))

    @property
    def status_text(self) -> str:
        state = self.execution_state
        if not (state and state["node"]):
            return ""
        reason = state["why"]
        return "ran to the end" if reason == "end" else f"halted {_HALT_DESCRIPTIONS[reason]} {state['node']}"

    def toggle_breakpoint(self) -> None:
        self.breakpoints ^= {self.plan_node_id} if self.plan_node_id else set()
        self.execution_changed.emit()

    def clear_breakpoints(self) -> None:
        self.breakpoints = set()
        self.execution_changed.emit()

    def toggle_break_on_non_finite(self) -> None:
        self.breaks_on_non_finite = not self.breaks_on_non_finite

    def step_forward(self) -> None:
        self._request_execution(StepRequest(self.inspection.job, self._start_state))

    def step_back(self) -> None:
        self._request_execution(StepBackRequest(self.inspection.job, self.execution_state or INITIAL_STATE))

    def resume_execution(self) -> None:
        self._request_execution(
            ResumeRequest(
                self.inspection.job, self._start_state, frozenset(self.breakpoints), self.breaks_on_non_finite
            )
        )

    def run_to_selection(self) -> None:
        if node_id := self.plan_node_id:
            self._request_execution(RunToNodeRequest(self.inspection.job, self._start_state, node_id))

    def restart_execution(self) -> None:
        self._set_execution_state(INITIAL_STATE)

    @property
    def _start_state(self) -> ExecutionState:
        """Where forward execution starts. A run that has ended starts over."""
        state = self.execution_state
        return INITIAL_STATE if state is None or state["why"] == "end" else state

    def _request_execution(self, request: JobRequest[ExecutionState]) -> None:
        self.inspection.run_task(request, "Running", self._set_execution_state)

    def _set_execution_state(self, state: ExecutionState) -> None:
        self.execution_state = state if state["node"] else None
        if state["node"]:
            self.selection.select_in_plan(state["node"])
        self.execution_changed.emit()

    def run_verification(self, expected_path: str | None = None) -> None:
        def handle_result(verification: Verification) -> None:
            self.expected_path, self.latest_result_name = expected_path or self.expected_path, "verify"
            self.inspection.record_verification(self.inspection.job, verification)
            self._show_node(verification["first_bad_node"])
            self.verified.emit()

        request = VerifyRequest(self.inspection.job, expected_path or self.expected_path)
        self.inspection.run_task(request, "Verifying", handle_result)

    def check_memory(self) -> None:
        def handle_result(faults: list[MemoryFault]) -> None:
            self.memory_faults = faults
            self._publish_result("memory")
            self._show_node(faults[0]["node"] if faults else None)

        self.inspection.run_task(CheckMemoryRequest(self.inspection.job), "Checking memory", handle_result)

    def run_blame(self) -> None:
        def handle_result(blame_result: BlameResult) -> None:
            self.blame_result = blame_result
            self._publish_result("blame")

        self.inspection.run_task(BlameRequest(self.inspection.job), "Bisecting", handle_result)

    def run_reduction(self, output_path: str) -> None:
        def handle_result(reduction: ReductionResult | None) -> None:
            self.reduction = reduction
            self._publish_result("reduce")
            if reduction is None:
                self.inspection.report_error("every node verifies, so there is nothing to reduce")

        self.inspection.run_task(ReduceRequest(self.inspection.job, Path(output_path)), "Reducing", handle_result)

    def run_shapes(self, text: str) -> None:
        """Run the model once for each semicolon-separated input specification in `text`."""

        def handle_result(runs: list[ShapeRunResult]) -> None:
            self.shape_runs = runs
            self._publish_result("shapes")

        try:
            input_specs = [parse_input_spec(part) for part in text.strip("; ").split(";")]
        except InputError as error:
            self.inspection.report_error(str(error))
        else:
            self.inspection.extra_inputs.update(spec.file for spec in input_specs if spec.file)
            self.inspection.run_task(ShapeSequenceRequest(self.inspection.job, input_specs), "Running", handle_result)

    def _publish_result(self, name: ResultName) -> None:
        self.latest_result_name = name
        self.results_changed.emit()

    def _show_node(self, node: str | None) -> None:
        if node and self.selection.stages:
            self.selection.select_in_plan(node)
        self.results_changed.emit()
