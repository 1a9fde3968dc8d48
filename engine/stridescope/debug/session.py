"""The debugger's operations on one session, as generators that report their progress."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, override

from stridescope.debug import oracle
from stridescope.debug.blame import FaultBisector
from stridescope.debug.change_verification import verify_changes
from stridescope.debug.operations import DebugOperations, ExpectedOutputs
from stridescope.debug.provenance import get_output_sources
from stridescope.debug.records import (
    BlameResult,
    FailureCause,
    MemoryFault,
    OverrideOptions,
    ReductionResult,
    RunMetrics,
    ShapeRunResult,
    Verification,
)
from stridescope.debug.sequences import run_sequence
from stridescope.debug.shadow_memory import check_memory
from stridescope.debug.stepping import Stepper
from stridescope.debug.values import ValueReader
from stridescope.debug.verify import Verifier
from stridescope.debug.what_if import list_override_options, measure_run_metrics
from stridescope.errors import InputError
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.options import Options
from stridescope.reports.formatting import format_missing_outputs
from stridescope.runtime.stepping import DeviceStepExecutor, StepExecutor, has_random_nodes
from stridescope.session.inputs import InputSource, PreparedRun
from stridescope.session.session import Session

if TYPE_CHECKING:
    from stridescope.debug.reduce import ModelReducer


class DebugSession(DebugOperations):
    """The operations on Stridescope's own engine."""

    def __init__(self, session: Session) -> None:
        self.session, self.run = session, session.prepare_run()
        self.executor = StepExecutor.from_plan(self.run.plan, self.run.inputs)
        self._last_verification: Verification | None = None
        """The last verification, without the oracle's result."""

    @property
    @override
    def options(self) -> Options:
        return self.session.options

    @override
    def clone_with_options(self, options: Options) -> "DebugSession":
        return DebugSession(self.session.clone_with_options(options))

    @cached_property
    @override
    def stepper(self) -> Stepper:
        return Stepper(self.executor)

    @cached_property
    @override
    def value_reader(self) -> ValueReader:
        return ValueReader(self.executor)

    def acquire_plan(self) -> PreparedRun:
        """Return the plan for a separate run. That overwrites the halted run's memory, so it will be replayed."""
        self.executor.invalidate_state()
        return self.run

    @override
    def verify_run(self, expected: ExpectedOutputs = None, use_oracle: bool = True) -> ProgressGenerator[Verification]:
        """The oracle is `expected` if given, and otherwise, with `use_oracle`, the engine of the file's format."""
        plan, inputs = self.acquire_plan()
        output_names = [*get_output_sources(plan.graph), *plan.graph.missing_outputs]
        oracle_result = None if expected is None else oracle.read_expected_outputs(expected, output_names)
        verifier = Verifier(plan, inputs)
        verification = yield from verifier.verify_nodes()
        self._store_verification(verification | {"outputs": [output.copy() for output in verification["outputs"]]})
        if oracle_result:
            yield from verifier.compare_with_oracle(*oracle_result, may_be_f16=True)
        elif use_oracle:
            yield ProgressMessage("Running the oracle")
            try:
                if has_random_nodes(plan.graph):
                    raise oracle.OracleUnavailableError("no other engine can repeat the model's random numbers")
                source, graph = self.session.source, self.session.compiler.import_stage.graph
                oracle_result = oracle.run_oracle(source, graph, inputs, verifier.outputs, plan.host_output_types)
            except oracle.OracleUnavailableError as error:
                verification["oracle_note"] = f"No independent oracle was used: {error}."
            else:
                yield from verifier.compare_with_oracle(*oracle_result)
        if verification["ok"] and (lines := format_missing_outputs(plan.graph.missing_outputs)):
            reason = f"{verification['reason']} However, {'; '.join(lines)}."
            verification.update({"ok": False, "cause": "missing-outputs", "reason": reason})
        return verification

    def _store_verification(self, verification: Verification | None) -> None:
        self._last_verification = verification
        if verification and verification["ok"]:
            self.session.mark_verified()

    @override
    def check_memory(self) -> ProgressGenerator[list[MemoryFault]]:
        plan, inputs = self.acquire_plan()
        if not plan.device.has_kernels:
            raise InputError("the reference device has no buffers to check")
        return check_memory(DeviceStepExecutor(plan, inputs))

    @override
    def find_fault(self) -> ProgressGenerator[BlameResult]:
        self.acquire_plan()
        return FaultBisector(self.session).find_fault()

    @override
    def reduce_model(
        self, output_path: Path, protected_files: Iterable[str | None] = ()
    ) -> ProgressGenerator[ReductionResult | None]:
        return self._create_reducer(output_path, protected_files).reduce_model()

    @override
    def extract_node(
        self, node_id: str, cause: FailureCause, output_path: Path, protected_files: Iterable[str | None]
    ) -> ReductionResult:
        return self._create_reducer(output_path, protected_files).extract_node(node_id, cause)

    def _create_reducer(self, output_path: Path, protected_files: Iterable[str | None]) -> "ModelReducer":
        from stridescope.debug.reduce import ModelReducer  # No other operation needs it.

        self.acquire_plan()
        return ModelReducer(self.session, output_path, protected_files)

    @override
    def measure_metrics(self, name: str | None) -> ProgressGenerator[RunMetrics]:
        """Verification precedes timing: it runs one kernel at a time, so a crash can be attributed to its node."""
        # A plan that the user has not changed is its own baseline, so only its outputs are checked.
        is_changed = self.options.kernels or self.options.overrides
        baseline_graph = self.session.find_verified_graph() or (None if is_changed else self.run.plan.graph)
        if self._last_verification is None and baseline_graph:
            cache = self.session.get_reference_cache()
            self._store_verification((yield from verify_changes(self.acquire_plan(), baseline_graph, cache)))
        if self._last_verification is None:
            yield from self.verify_run(use_oracle=False)
        verification = self._last_verification
        assert verification is not None
        node_id = name and self._find_optional_node_id(name)
        self.acquire_plan()
        return (yield from measure_run_metrics(self.session, node_id, verification))

    @override
    def resolve_node_id(self, name: str) -> str:
        """An id from any stage is returned unchanged, since fusion overrides refer to nodes that the plan lacks."""
        is_stage_id = any(name in stage.graph.nodes for stage in self.run.plan.stages)
        return name if is_stage_id else self.value_reader.provenance.find_plan_node(name).id

    @override
    def find_plan_node_id(self, name: str) -> str:
        return self.value_reader.provenance.find_plan_node(name).id

    @override
    def list_override_options(self, name: str) -> OverrideOptions:
        return list_override_options(self.run.plan, self.value_reader.provenance.find_plan_node(name))

    @override
    def get_kernel_source(self, name: str) -> str:
        node = self.value_reader.provenance.find_plan_node(name)
        if source := node.custom_source or self.run.plan.generate_kernel_source(node.id):
            return source
        reason = "runs on the host" if node.kernel else "launches nothing"
        raise InputError(f"{node.id} {reason}, so it has no OpenCL source")

    @override
    def run_shape_sequence(self, sequence: Iterable[InputSource]) -> ProgressGenerator[list[ShapeRunResult]]:
        self.acquire_plan()
        return run_sequence(self.session.clone_with_inputs(inputs).prepare_run() for inputs in sequence)
