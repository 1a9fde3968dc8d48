"""Verification of every node of a run against numpy, and of the outputs against an oracle."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from stridescope.debug.discontinuities import find_discontinuous_values
from stridescope.debug.error_metrics import (
    F16_TOLERANCE,
    F32_TOLERANCE,
    LARGEST_F16,
    MASK_MAGNITUDE,
    OUTPUT_TOLERANCE,
    compute_error,
    has_no_finite_value,
    is_mostly_wrong,
)
from stridescope.debug.intervals import check_node
from stridescope.debug.output_checks import OutputChecker
from stridescope.debug.provenance import Provenance, ReferenceEvaluator, get_output_sources
from stridescope.debug.records import FailureCause, NodeErrorMetrics, OutputErrorMetrics, Verification
from stridescope.debug.rewrites import RewriteChecker, reshape_like, widen_node
from stridescope.debug.shadow_memory import ShadowMemory
from stridescope.errors import StridescopeError
from stridescope.ir.graph import Node
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator
from stridescope.ops.base import Constant, Input
from stridescope.ops.host import HostOp
from stridescope.plan import Plan
from stridescope.runtime.reference import ReferenceCache
from stridescope.runtime.stepping import DeviceStepExecutor, StepExecutor, has_value

_PRECISION_LOSS_ERROR = 0.3
_MIN_PRECISION_LOSS_SIZE = 64
"""In a smaller tensor, one flip can change most elements."""


class Verifier:
    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[str, Array],
        label: str = "Verifying",
        node_ids: Collection[str] | None = None,
        cache: ReferenceCache | None = None,
    ) -> None:
        """`node_ids` are the only nodes whose reference values will be read. None stands for all."""
        self.executor, self.graph, self._label = StepExecutor.from_plan(plan, inputs), plan.graph, label
        self.shadow = ShadowMemory(self.executor) if isinstance(self.executor, DeviceStepExecutor) else None
        provenance = Provenance(plan)
        # The body of a loop or branch is checked on its own inputs, and end to end at its results.
        self._lowered_ids = {
            node_id: lowered_id
            for node_id, lowered_id in provenance.lowered_ids.items()
            if has_value(plan.graph[node_id]) and node_id not in plan.graph.body_node_ids
        }
        self._output_sources = get_output_sources(provenance.lowered)
        requested_ids = [
            lowered_id for node_id, lowered_id in self._lowered_ids.items() if node_ids is None or node_id in node_ids
        ]
        self._reference = ReferenceEvaluator(plan, inputs, [*requested_ids, *self._output_sources.values()], cache)
        self._rewrites = RewriteChecker(plan, inputs, self._lowered_ids)
        self._ideal_values = {node.id: inputs[node.op.name] for node in plan.graph if isinstance(node.op, Input)}
        """The error-free value of each live node."""
        self._precision_loss_sources: dict[str, str] = {}
        """For each value that depends on a tensor with catastrophic precision loss, the first such tensor."""
        self._discontinuities = find_discontinuous_values(provenance.lowered)
        self.outputs: dict[str, Array] = {}
        has_f16 = any(node.types and node.type.dtype == "f16" for node in plan.graph)
        self.record = Verification(
            ok=True,
            first_bad_node=None,
            cause=None,
            reason="",
            tolerance=F16_TOLERANCE if has_f16 else F32_TOLERANCE,
            output_tolerance=OUTPUT_TOLERANCE,
            nodes={},
            outputs=[],
            oracle=None,
            oracle_note="No independent oracle was used: none was requested.",
            memory=self.shadow.faults if self.shadow else [],
        )

    def verify_nodes(self, continue_on_failure: bool = True) -> ProgressGenerator[Verification]:
        """Execute the plan node by node, and check each result and then the outputs against numpy.

        Args:
            continue_on_failure: Whether to check the nodes after the first failure too.

        Returns:
            `self.record`, which `compare_with_oracle` may update later.

        Raises:
            StridescopeError: The run fails before any node has been found faulty.
        """
        executor, shadow, record = self.executor, self.shadow, self.record
        yield from shadow.start_run() if shadow else executor.restart()
        try:
            while node := executor.next_node:
                yield from executor.report_progress(self._label)
                yield from self._verify_next_node(node)
                if not (record["ok"] or continue_on_failure):
                    return record
            yield from self._report_rewrites()
            yield from self._check_outputs()
        except StridescopeError:
            # An earlier fault can put an index out of range.
            yield from self._report_rewrites()
            if record["ok"]:
                raise
        if record["ok"]:
            self._write_summary()
        return record

    def compare_with_oracle(
        self, oracle: str, expected: Mapping[str, Array], may_be_f16: bool = False
    ) -> ProgressGenerator[None]:
        """Compare the outputs of `verify_nodes` with `expected`. `may_be_f16` allows for f16 storage in the oracle."""
        record = self.record
        shared = {name: expected[name] for name in self.outputs if name in expected}
        omitted = ", ".join(repr(name) for name in self._output_sources if name not in expected)
        record["oracle"] = oracle
        note = f"No independent oracle was used for {omitted}: there is no value from {oracle}."
        record["oracle_note"] = note if omitted else None
        for output in record["outputs"]:
            if (name := output["name"]) in shared:
                output["oracle_error"] = compute_error(self.outputs[name], shared[name])
        if record["ok"]:
            mismatches = yield from self._output_checker.compare_with_oracle(self.outputs, shared, may_be_f16)
            for name, mismatch in mismatches.items():
                reason = f"Every node agrees with numpy, but {name!r} differs from {oracle}: {mismatch}."
                self._record_failure(None, "oracle", reason)
        if record["ok"]:
            self._write_summary()

    @cached_property
    def _output_checker(self) -> OutputChecker:
        expected = {name: self._reference.pop_value(source) for name, source in self._output_sources.items()}
        return OutputChecker(self.executor.plan, self.executor.inputs, expected)

    def _verify_next_node(self, node: Node) -> ProgressGenerator[None]:
        executor, shadow = self.executor, self.shadow
        known_fault_count = len(self.record["memory"])
        is_device_node = has_value(node) and not isinstance(node.op, HostOp)
        inputs = [self._read_value(self.graph[source]) for source in node.inputs] if is_device_node else []
        yield from shadow.run_next_node() if shadow else executor.step()
        if isinstance(node.op, HostOp):
            actual = self._read_value(node).copy()
            lowered_id = self._lowered_ids.get(node.id)
            ideal = self._reference.pop_value(lowered_id) if lowered_id else actual
            self._record_accumulated_error(node, actual, ideal)
        elif is_device_node:
            fault = self._check_node_result(node, inputs, self._read_value(node))
            if fault and shadow:
                yield from shadow.probe_node(node)
            if faults := self.record["memory"][known_fault_count:]:
                fault = "memory", faults[0]["reason"]
            if fault or self._rewrites.is_full:
                yield from self._report_rewrites()
            if fault:
                self.record["nodes"][node.id]["ok"] = False
                self._record_failure(node.id, *fault)
        if shadow:
            shadow.commit_node(node)
        for node_id in (node.id, *node.inputs):
            if executor.last_use_positions[node_id] <= executor.position:
                self._ideal_values.pop(node_id, None)

    def _read_value(self, node: Node) -> Array:
        return self.shadow.read_value(node) if self.shadow else self.executor.read_value(node)

    def _record_accumulated_error(self, node: Node, actual: Array, ideal: Array) -> tuple[NodeErrorMetrics, Array]:
        ideal = reshape_like(ideal, actual.shape)
        if ideal.shape == actual.shape:
            self._ideal_values[node.id] = ideal
        entry = self.record["nodes"].setdefault(node.id, NodeErrorMetrics(own=None, accumulated=0, ok=True))
        entry["accumulated"] = compute_error(actual, ideal)
        if source := next(filter(None, map(self._precision_loss_sources.get, node.inputs)), None):
            self._precision_loss_sources[node.id] = source
        elif entry["accumulated"] > _PRECISION_LOSS_ERROR and self._has_precision_loss(node, actual, ideal):
            self._precision_loss_sources[node.id] = node.id
        return entry, ideal

    def _has_precision_loss(self, node: Node, actual: Array, ideal: Array) -> bool:
        """Detect errors such as f16 underflow. After a discontinuity, this is the only limit on accumulated error."""
        if actual.dtype.kind != "f" or actual.shape != ideal.shape:
            return False
        is_after_discontinuity = self._lowered_ids.get(node.id) in self._discontinuities
        if is_after_discontinuity and actual.size < _MIN_PRECISION_LOSS_SIZE:
            return _has_finiteness_mismatch(actual, ideal)
        return is_mostly_wrong(actual, ideal, _PRECISION_LOSS_ERROR)

    def _get_ideal_value(self, source: str, actual: Array) -> Array:
        if isinstance(self.graph[source].op, Constant):
            return self._rewrites.restore_precision(self.graph[source], actual)
        return self._ideal_values.get(source, actual)

    def _check_node_result(self, node: Node, inputs: list[Array], actual: Array) -> tuple[FailureCause, str] | None:
        sizes, lowered_id = self.executor.binding.sizes, self._lowered_ids.get(node.id)
        ideals = list(map(self._get_ideal_value, node.inputs, inputs))
        reference = self._reference.pop_value(lowered_id) if lowered_id else widen_node(node).evaluate(ideals, sizes)
        entry, ideal = self._record_accumulated_error(node, actual, reference)
        if not self.record["ok"] and any(map(_has_finiteness_mismatch, inputs, ideals)):
            return None
        if actual.dtype == np.float16 and (magnitude := _find_overflow_magnitude(actual, ideal)):
            entry["own"] = entry["accumulated"]
            return "overflow", f"{node.id} overflows f16: its magnitude {magnitude:.6g} exceeds {LARGEST_F16:.0f}."
        own_error, mismatch = check_node(node, inputs, actual, sizes)
        entry["own"] = max(entry["own"] or 0, own_error)
        if mismatch:
            if node.alias and node.in_place and node.op.category == "movement" and sizes(node.in_place.condition):
                return "view", f"{node.id} is in place by {node.in_place.rule}, but aliases other elements: {mismatch}."
            kernel = "The edited kernel" if node.custom_source is not None else f"The kernel {node.kernel}"
            return "kernel", f"{kernel} of {node.id} is wrong for its actual inputs: {mismatch}."
        if lowered_id:
            self._rewrites.add_node(node, ideals, reference, actual.shape, sizes)
        return None

    def _report_rewrites(self) -> ProgressGenerator[None]:
        for node_id, (error, mismatch) in (yield from self._rewrites.find_faults()).items():
            entry = self.record["nodes"][node_id]
            entry["own"], entry["ok"] = max(entry["own"] or 0, error), False
            reason = f"The passes changed what {node_id} computes; its kernel is correct: {mismatch}."
            self._record_failure(node_id, "rewrite", reason)

    def _check_outputs(self) -> ProgressGenerator[None]:
        checker, sources = self._output_checker, get_output_sources(self.graph)
        for name, source in sources.items():
            self.outputs[name] = actual = self._read_value(self.graph[source])
            error = compute_error(actual, checker.expected[name])
            self.record["outputs"].append(OutputErrorMetrics(name=name, error=error, oracle_error=None))
        if not self.record["ok"]:
            return
        for name in sources:
            self._require_finite_values(name)
        for output in self.record["outputs"]:
            loss_source = self._precision_loss_sources.get(sources[output["name"]])
            if loss_source and output["error"] > OUTPUT_TOLERANCE and checker.find_discontinuity(output["name"]):
                reason = (
                    f"No single node is wrong, but rounding leaves most elements of {loss_source} without a correct "
                    f"digit, and {output['name']!r} depends on them."
                )
                self._record_failure(loss_source, "drift", reason)
        unexplained = {
            output_name: value
            for output_name, value in self.outputs.items()
            if not self._is_explained_by_nodes(output_name, sources[output_name])
        }
        for name, mismatch in (yield from checker.compare_with_reference(unexplained)).items():
            threshold = compute_error(self.outputs[name], checker.expected[name]) / 10
            drifted = (node for node, metrics in self.record["nodes"].items() if metrics["accumulated"] > threshold)
            first_id = next(drifted, sources[name])
            reason = f"No single node is wrong, but errors accumulate from {first_id} on. In {name!r}, {mismatch}."
            self._record_failure(first_id, "drift", reason)

    def _is_explained_by_nodes(self, name: str, source: str) -> bool:
        """Per-node checks explain every flip, unlike sampling, unless rewrites in a loop or branch go unchecked."""
        actual, expected = self.outputs[name], self._output_checker.expected[name]
        ideal = self._ideal_values.get(source)
        if self.graph.body_node_ids or ideal is None or not self._output_checker.find_discontinuity(name):
            return False
        has_new_nan = actual.shape == expected.shape and _has_finiteness_mismatch(actual, expected)
        return np.array_equal(ideal, expected, equal_nan=True) and not has_new_nan

    def _write_summary(self) -> None:
        record = self.record
        max_own_error = max((metrics["own"] or 0 for metrics in record["nodes"].values()), default=0)
        record["reason"] = (
            f"All {len(record['nodes'])} nodes agree with numpy; the largest own error is {max_own_error:.1e}."
        )
        for output in record["outputs"]:
            limit = OUTPUT_TOLERANCE if self.outputs[output["name"]].dtype.kind == "f" else 0
            if max(output["error"], output["oracle_error"] or 0) > limit:
                node_id = self._output_checker.find_discontinuity(output["name"])
                flips = f", with flips at thresholds from {node_id} on," if node_id else ""
                record["reason"] += f" Rounding{flips} explains the error of {output['name']!r}."
                break

    def _require_finite_values(self, name: str) -> None:
        expected = self._output_checker.expected[name]
        nan_source = self._reference.nan_sources.get(self._output_sources[name])
        if has_no_finite_value(expected):
            finding = f"The output {name!r} has no finite value"
            if nan_source:
                finding += f", as {nan_source} is all NaN"
        elif nan_source and expected.dtype.kind != "f" and expected.size and (expected == expected.flat[0]).all():
            finding = f"The output {name!r} is computed from {nan_source}, which is all NaN"
        else:
            return
        self._record_failure(None, "not-finite", f"{finding}, so the comparison is inconclusive. Use other inputs.")

    def _record_failure(self, node_id: str | None, cause: FailureCause, reason: str) -> None:
        if self.record["ok"]:
            self.record.update({"ok": False, "first_bad_node": node_id, "cause": cause, "reason": reason})


def verify_outputs(plan: Plan, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> ProgressGenerator[bool]:
    """Whether every node verifies, and `outputs`, from another run of the plan, agree with the verified ones."""
    verifier = Verifier(plan, inputs)
    yield from verifier.verify_nodes(continue_on_failure=False)
    yield from verifier.compare_with_oracle("the other run", outputs)
    return verifier.record["ok"]


def _has_finiteness_mismatch(actual: Array, ideal: Array) -> bool:
    return actual.dtype.kind == "f" and not np.array_equal(np.isfinite(actual), np.isfinite(ideal))


def _find_overflow_magnitude(actual: Array, ideal: Array) -> float | None:
    """Return the largest finite magnitude in `ideal` that overflows f16, or None if none does."""
    if actual.shape != ideal.shape:
        return None
    magnitude = np.abs(ideal.astype(np.float32, copy=False))
    is_large = (magnitude > LARGEST_F16) & (magnitude < MASK_MAGNITUDE)
    large = magnitude[is_large]
    overflowed = large[np.isinf(actual[is_large]) | (large > LARGEST_F16 * (1 + F16_TOLERANCE))]
    return float(overflowed.max()) if overflowed.size else None
