"""The debugger's Python API. It runs in the caller's process, which a crashing kernel therefore terminates."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stridescope.debug.operations import DebugOperations, ExpectedOutputs
from stridescope.debug.records import (
    INITIAL_STATE,
    BlameResult,
    ExecutionState,
    MemoryFault,
    ReductionResult,
    RunMetrics,
    ShapeRunResult,
    TensorStatistics,
    ValueView,
    Verification,
)
from stridescope.debug.slices import compute_statistics
from stridescope.debug.stepping import Stepper
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, run_to_completion
from stridescope.options import InputSpec
from stridescope.overrides import Override, merge_overrides
from stridescope.plan import Plan


class Debugger:
    """Steps through a model, reads its values and locates faults. `Model.debug` creates it.

    A `node` argument is a node's id, its name in the file, or the name of its output tensor. Every method that runs
    the model raises `DeviceError` if a kernel fails to build or launch, and `InputError` if an edited kernel is
    invalid. On another engine, stepping, `check_memory`, `kernel_source` and `shape_sequence` raise `InputError`.

    Attributes:
        stop: The current execution state: the last executed `node`, its `position` in the execution order, the number
            of executed `steps`, and `why` the run halted.
        breakpoints: The nodes after which `resume` halts.
        break_on_not_finite: Whether `resume` also halts after a node that produces a NaN or an infinity.
    """

    def __init__(self, debug_session: DebugOperations, input_names: Collection[str]) -> None:
        self._debug_session, self._input_names = debug_session, input_names
        self.stop = INITIAL_STATE
        self.breakpoints: set[str] = set()
        self.break_on_not_finite = False

    @property
    def plan(self) -> Plan:
        return self._stepper.executor.plan

    @property
    def _stepper(self) -> Stepper:
        return self._debug_session.stepper

    def step(self) -> ExecutionState:
        """Execute the next node that computes a value.

        Returns:
            The new execution state, which is also stored in `stop`.
        """
        return self._update_state(self._stepper.step_forward(self.stop))

    def step_back(self) -> ExecutionState:
        """Go back to the previous node that computes a value, by replaying from the start.

        Returns:
            The new execution state, which is also stored in `stop`.
        """
        return self._update_state(self._stepper.step_back(self.stop))

    def resume(self) -> ExecutionState:
        """Execute until a breakpoint, a non-finite value if `break_on_not_finite` is set, or the end.

        Returns:
            The new execution state, which is also stored in `stop`.

        Raises:
            InputError: An element of `breakpoints` matches no node of the plan.
        """
        breakpoints = {self._resolve_node_id(name) for name in self.breakpoints}
        return self._update_state(self._stepper.resume_run(self.stop, breakpoints, self.break_on_not_finite))

    def run_to(self, node: str) -> ExecutionState:
        """Execute until `node` has run, ignoring breakpoints. The run restarts if it is already past that node.

        Args:
            node: The node after which to halt.

        Returns:
            The new execution state, which is also stored in `stop`.

        Raises:
            InputError: `node` matches no node of the plan.
        """
        return self._update_state(self._stepper.run_to_node(self.stop, self._resolve_node_id(node)))

    def restart(self) -> ExecutionState:
        """Go back to the state before the first node. Breakpoints are kept.

        Returns:
            The initial execution state, which is also stored in `stop`.
        """
        self.stop = INITIAL_STATE
        return self.stop

    def value(self, node: str, showing: ValueView = "logical") -> Array:
        """Read a node's value, executing the model as far as needed. `stop` does not change.

        Args:
            node: The node to read.
            showing: "logical" for the tensor, "raw" for its entire buffer in memory order, "reference" for its value
                in the unoptimized model computed with numpy, or "difference" for the tensor minus that reference.

        Returns:
            A newly allocated array.

        Raises:
            InputError: `node` is unknown, is not executed for these inputs, or has no stored value because of fusion;
                or `showing` is not available for that node or device.
        """
        return run_to_completion(self._debug_session.value_reader.read_tensor(node, showing, self.stop)).copy()

    def statistics(self, node: str) -> TensorStatistics:
        """Summarize a node's value.

        Args:
            node: The node to read.

        Returns:
            The counts of all, NaN, infinite and zero elements, and the range, mean, standard deviation and histogram
            of the finite ones.

        Raises:
            InputError: As for `value`.
        """
        return compute_statistics(self.value(node))

    def verify(self, expected: ExpectedOutputs = None, runtime: bool = True) -> Verification:
        """Compare every node with numpy, and the outputs with an oracle.

        Args:
            expected: The oracle's outputs, as arrays by output name or as the path of an .npz file.
            runtime: Whether the engine of the file's format, if installed, is the oracle when `expected` is None.

        Returns:
            The errors of every node and output. If `ok` is False, `first_bad_node`, `cause` and `reason` describe the
            first failure.

        Raises:
            InputError: `expected` cannot be read, names an unknown output, or has no numeric arrays.
        """
        return run_to_completion(self._debug_session.verify_run(expected, runtime))

    def check_memory(self) -> list[MemoryFault]:
        """Detect out-of-bounds writes, overwritten live values, unwritten elements and uninitialized reads.

        Returns:
            The faults in execution order, or an empty list.

        Raises:
            InputError: The device is the numpy reference, which has no buffers.
        """
        return run_to_completion(self._debug_session.check_memory())

    def blame(self) -> BlameResult:
        """Find the cause of a verification failure by recompiling and verifying.

        Returns:
            The `kind` of cause, with its `node`, `stage` and `rule`, and in `mend` the overrides that fix it. `kind`
            is "nothing" if the model verifies. On another engine, `stage` is that engine's pass or rewrite rule,
            `disabled_passes` has the passes to disable, and `code` disables them in a script.
        """
        return run_to_completion(self._debug_session.find_fault())

    def reduce(self, target: str | Path) -> ReductionResult | None:
        """Write a small ONNX model that fails at the same node with the same cause.

        Args:
            target: The .onnx file to write. Its inputs, overrides and edited kernels go to files with the same stem.
                On another engine, so do its expected outputs and a script that shows the fault without Stridescope.

        Returns:
            The paths of the files and the node counts, or None if no node fails. Nothing is written in that case.

        Raises:
            InputError: The model is not an ONNX file, an output path is invalid or is an input file, verification is
                inconclusive, or no subgraph reproduces the failure.
        """
        return run_to_completion(self._debug_session.reduce_model(Path(target)))

    def kernel_source(self, node: str) -> str:
        """Get the OpenCL C source of a node's kernels.

        Args:
            node: The node whose kernels to get.

        Returns:
            The edited source if the node has one, and otherwise the generated source.

        Raises:
            InputError: `node` is unknown, or launches no OpenCL kernel.
        """
        return self._debug_session.get_kernel_source(node)

    def what_if(
        self,
        *overrides: Override,
        kernels: Mapping[str, str] | None = None,
        disable_passes: Iterable[str] = (),
        optimization_level: str | None = None,
        thread_count: int | None = None,
    ) -> tuple[RunMetrics, RunMetrics]:
        """Compile, verify and time the model with additional changes. This debugger's plan does not change.

        Args:
            *overrides: Overrides to add to the current ones.
            kernels: OpenCL C source by node, to replace those nodes' kernels.
            disable_passes: The names of further passes to disable.
            optimization_level: As for `compile`. None keeps the current level.
            thread_count: As for `compile`. None keeps the current count.

        Returns:
            The metrics without and with the changes. `node_us` is the time of the first changed node.

        Raises:
            InputError: A node is unknown, an override cannot be applied, or a kernel in `kernels` is invalid.
        """
        options, kernels = self._debug_session.options, kernels or {}
        kernels_by_id = {self._resolve_node_id(name): source for name, source in (*options.kernels, *kernels.items())}
        changed_options = replace(
            options.disable_passes([disable_passes] if isinstance(disable_passes, str) else disable_passes),
            overrides=merge_overrides(options.overrides, *overrides),
            kernels=tuple(kernels_by_id.items()),
            optimization_level=optimization_level or options.optimization_level,
            thread_count=options.thread_count if thread_count is None else thread_count,
        )
        changed_ids = [
            *(override.node for override in overrides if override.node_id),
            *map(self._resolve_node_id, kernels),
        ]
        node_id = changed_ids[0] if changed_ids else None
        before = run_to_completion(self._debug_session.measure_metrics(node_id))
        after = run_to_completion(self._debug_session.clone_with_options(changed_options).measure_metrics(node_id))
        return before, after

    def shape_sequence(self, runs: Iterable[Mapping[str, Any]]) -> list[ShapeRunResult]:
        """Run several input shapes in order on one compiled model, and check each run's outputs against numpy.

        Args:
            runs: For each run, either arrays by input name or sizes by dynamic dim name.

        Returns:
            For each run, its shapes, copy count, arena size and error, and its layout changes from the previous run.

        Raises:
            InputError: A run names an unknown input or dim, or has an invalid shape or dtype.
        """
        sequence = (run if not run.keys().isdisjoint(self._input_names) else InputSpec(dims=run) for run in runs)
        return run_to_completion(self._debug_session.run_shape_sequence(sequence))

    def _resolve_node_id(self, name: str) -> str:
        return self._debug_session.find_plan_node_id(name)

    def _update_state(self, operation: ProgressGenerator[ExecutionState]) -> ExecutionState:
        self.stop = run_to_completion(operation)
        return self.stop
