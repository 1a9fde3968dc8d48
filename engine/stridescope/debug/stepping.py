"""Breakpoints and single-stepping. A run halts after a node, when its value can be read."""

from collections.abc import Callable, Collection

import numpy as np

from stridescope.debug.records import INITIAL_STATE, ExecutionState, StopReason
from stridescope.ir.graph import Node
from stridescope.messages import ProgressGenerator
from stridescope.plan import Plan
from stridescope.runtime.stepping import StepExecutor, has_value


class Stepper:
    """Stateless: each operation starts from an ExecutionState, and replays to it if the executor is elsewhere."""

    def __init__(self, executor: StepExecutor[Plan]) -> None:
        self.executor = executor

    def step_forward(self, state: ExecutionState) -> ProgressGenerator[ExecutionState]:
        return self._run_until(state, lambda node: "step")

    def step_back(self, state: ExecutionState) -> ProgressGenerator[ExecutionState]:
        yield from self.executor.replay_steps(state["steps"])
        earlier_steps = [steps for steps, node in enumerate(self.executor.execution_history[:-1], 1) if has_value(node)]
        yield from self.executor.replay_steps(earlier_steps[-1] if earlier_steps else 0)
        return self._build_state("step") if earlier_steps else INITIAL_STATE

    def resume_run(
        self, state: ExecutionState, breakpoints: Collection[str], break_on_not_finite: bool
    ) -> ProgressGenerator[ExecutionState]:
        non_finite_ids = {state["node"]} if state["why"] == "not-finite" else set()

        def get_stop_reason(node: Node) -> StopReason | None:
            if break_on_not_finite and not self._is_finite(node):
                non_finite_ids.add(node.id)
                # A node that only propagates a non-finite input does not halt the run.
                if not non_finite_ids.intersection(node.inputs):
                    return "not-finite"
            return "breakpoint" if node.id in breakpoints else None

        return self._run_until(state, get_stop_reason)

    def run_to_node(self, state: ExecutionState, node_id: str) -> ProgressGenerator[ExecutionState]:
        is_ahead = self.executor.positions[node_id] > state["position"]
        return self._run_until(
            state if is_ahead else INITIAL_STATE, lambda node: "step" if node.id == node_id else None, node_id
        )

    def _run_until(
        self, state: ExecutionState, get_stop_reason: Callable[[Node], StopReason | None], target_id: str | None = None
    ) -> ProgressGenerator[ExecutionState]:
        executor = self.executor
        yield from executor.replay_steps(state["steps"])
        while executor.next_node:
            yield from executor.report_progress("Running")
            node = yield from executor.step()
            if (has_value(node) or node.id == target_id) and (reason := get_stop_reason(node)):
                return self._build_state(reason)
        return self._build_state("end")

    def _is_finite(self, node: Node) -> bool:
        return node.type.dtype[0] != "f" or bool(np.isfinite(self.executor.read_value(node)).all())

    def _build_state(self, reason: StopReason) -> ExecutionState:
        node_id = self.executor.execution_history[-1].id
        return ExecutionState(
            node=node_id,
            position=self.executor.positions[node_id],
            steps=len(self.executor.execution_history),
            why=reason,
        )
