"""Verification of each node of another engine's graph against the source model, computed with numpy."""

from collections.abc import Collection, Mapping

import numpy as np

from stridescope.backends.graph import EngineTensor
from stridescope.debug.error_metrics import (
    OUTPUT_TOLERANCE,
    compute_error,
    compute_errors,
    compute_scale,
    describe_mismatch,
    describe_shape_mismatch,
    has_no_finite_value,
)
from stridescope.debug.output_checks import OutputChecker
from stridescope.debug.provenance import get_output_sources
from stridescope.debug.records import FailureCause, NodeErrorMetrics, OutputErrorMetrics, Verification
from stridescope.engines.session import EngineSession
from stridescope.engines.source_values import SourceEvaluator, compute_tie_bounds, is_explained_by_rounding
from stridescope.engines.values import iterate_engine_values
from stridescope.errors import InputError
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.runtime.stepping import has_random_nodes

_TOLERANCES = {"f32": OUTPUT_TOLERANCE, "f16": 2.0**-5, "bf16": 2.0**-2}
"""For one node, which may be a fused pattern with approximate functions. In 16 bits, 32 units in the last place."""
_QUANTIZING_OPS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm", "FakeQuantize")
_APPROXIMATED_OPS = ("Sigmoid", "Tanh", "Erf", "Gelu", "Swish", "Mish", "Softplus", "SoftPlus")
_APPROXIMATION_ERROR = 2.0**-18
"""Engines compute those ops by rational functions, whose error is absolute: ONNX Runtime's Sigmoid(-18) is 1.2e-7."""


class EngineVerifier:
    """Checks each tensor that the engine stores against the source nodes that it stands for, on the engine's inputs.

    Attributes:
        record: The result, which `verify_nodes` fills.
        outputs: The outputs of a plain run.
    """

    def __init__(self, session: EngineSession, label: str = "Verifying") -> None:
        self._session, self._label = session, label
        self._run = session.reference.prepare_run()
        self._evaluator = SourceEvaluator(self._run)
        if has_random_nodes(self._evaluator.graph):
            raise InputError(f"cannot verify: numpy cannot repeat the random numbers of {session.backend.title}")
        self._tensors = {
            name: session.stored_tensors[name] for name in self._evaluator.lowered_ids if name in session.stored_tensors
        }
        graph, nodes = session.final_graph
        self._node_ids = {
            tensor.name: node_id for node, node_id in zip(graph.nodes, nodes, strict=True) for tensor in node.outputs
        }
        self._limitations = {node_id: node.known_limitation for node, node_id in zip(graph.nodes, nodes, strict=True)}
        dtypes = {session.options.precision, *(tensor.dtype for tensor in self._tensors.values())}
        self._precision = next(dtype for dtype in ("bf16", "f16", "f32") if dtype in dtypes)
        self._quantization_steps: dict[str | None, Array | None] = {}
        self.outputs: dict[str, Array] = {}
        self._checked_outputs: dict[str, Array] = {}
        self.record = Verification(
            ok=True,
            first_bad_node=None,
            cause=None,
            reason="",
            tolerance=_TOLERANCES[self._precision],
            output_tolerance=_TOLERANCES[self._precision],
            nodes={},
            outputs=[],
            oracle=None,
            oracle_note=None,
            memory=[],
        )

    def verify_nodes(self, continue_on_failure: bool = True) -> ProgressGenerator[Verification]:
        """Check the nodes in the source model's order, and then the outputs of a plain run.

        Args:
            continue_on_failure: Whether to check the nodes after the first failure too.
        """
        yield ProgressMessage(self._label)
        self.outputs = {
            name: value for name, value in self._session.run_model().items() if isinstance(value, np.ndarray)
        }
        yield from self.check_tensors(self._tensors, continue_on_failure)
        if self.record["ok"] or continue_on_failure:
            yield from self._check_outputs()
        if self.record["ok"]:
            self._write_summary()
        return self.record

    def check_tensors(self, names: Collection[str], continue_on_failure: bool = True) -> ProgressGenerator[None]:
        """Check the stored source tensors `names`, each on the engine's values of the nearest others among them."""
        tensors = [tensor for name, tensor in self._tensors.items() if name in names]
        engine_values = iterate_engine_values(self._session, tensors)
        actual_values: dict[str | None, Array] = {}
        last_uses = self._find_last_uses(names)
        ideal_values = self._evaluator.iterate_values(names)
        for index, (name, expected) in enumerate(self._evaluator.iterate_values(names, actual_values.get)):
            yield ProgressMessage(self._label, index, len(tensors))
            _, ideal = next(ideal_values)
            while name not in actual_values and (entry := next(engine_values, None)):
                actual_values[entry[0].source_name] = entry[1].logical
                self._quantization_steps[entry[0].source_name] = entry[1].quantization_step
            if name in actual_values:
                yield from self._check_tensor(name, expected, ideal, actual_values)
            if not (self.record["ok"] or continue_on_failure):
                return
            for unused_name in last_uses.get(name, ()):
                actual_values.pop(unused_name, None)

    def _find_last_uses(self, names: Collection[str]) -> dict[str, list[str]]:
        """By tensor name, the stored tensors that no check after that tensor's reads."""
        graph, names_by_id = self._evaluator.graph, {self._evaluator.lowered_ids[name]: name for name in names}
        indices = {node_id: index for index, node_id in enumerate(graph.nodes)}
        last_reader_ids: dict[str, str] = {}
        for node in reversed(graph.nodes.values()):
            reader_id = node.id if node.id in names_by_id else last_reader_ids.get(node.id)
            for input_id in node.inputs if reader_id else ():
                last_reader_ids[input_id] = max(
                    str(reader_id), last_reader_ids.get(input_id, input_id), key=indices.__getitem__
                )
        last_uses: dict[str, list[str]] = {}
        for node_id, name in names_by_id.items():
            if node_id in last_reader_ids:
                last_uses.setdefault(names_by_id[last_reader_ids[node_id]], []).append(name)
        return last_uses

    def _check_tensor(
        self, name: str, expected: Array, ideal: Array, actual_values: Mapping[str | None, Array]
    ) -> ProgressGenerator[None]:
        tensor, actual = self._tensors[name], actual_values[name]
        node_id = self._node_ids[tensor.name]
        if _has_same_extents(actual, expected):
            # An engine may widen a dtype, as from bool to u8, or add axes of size 1.
            actual = actual.reshape(expected.shape).astype(expected.dtype, copy=False)
        if name in self.outputs:
            self._checked_outputs[name] = actual
        entry = self.record["nodes"].setdefault(node_id, NodeErrorMetrics(own=0, accumulated=0, ok=True))
        if actual.shape == expected.shape and actual.dtype.kind == "f" and self._is_approximated(node_id):
            # Raising the scale of small elements turns the absolute allowance into the relative tolerance.
            scale = np.maximum(compute_scale(expected), _APPROXIMATION_ERROR / OUTPUT_TOLERANCE)
        else:
            scale = None
        own_error = (
            compute_error(actual, expected)
            if scale is None
            else float(compute_errors(actual, expected, scale).max(initial=0))
        )
        entry["own"] = max(entry["own"] or 0, own_error)
        entry["accumulated"] = max(entry["accumulated"], compute_error(actual, ideal))
        if actual.shape != expected.shape:
            mismatch: str | None = describe_shape_mismatch(actual, expected)
        elif own_error <= (self.record["tolerance"] if actual.dtype.kind == "f" else 0):
            return
        else:
            mismatch = describe_mismatch(actual, expected, self._compute_excess(name, actual, expected, scale))
            # A kernel with a known limitation may fail at every node, where simulating rounding would take minutes.
            is_repeated = self._limitations[node_id] and not self.record["ok"]
            if mismatch and not is_repeated and (yield from self._is_rounding_error(name, actual, actual_values)):
                return
        if mismatch:
            entry["ok"] = False
            self._record_node_failure(node_id, tensor, mismatch)

    def _is_approximated(self, node_id: str) -> bool:
        source_nodes, origin = self._session.source_model.nodes, self._session.final_graph.nodes[node_id]["origin"]
        return any(source_nodes[source_id]["op"] in _APPROXIMATED_OPS for source_id in origin)

    def _compute_excess(self, name: str, actual: Array, expected: Array, scale: Array | None) -> Array:
        if (step := self._quantization_steps.get(name)) is not None:
            distances = np.abs(actual - expected)
            return np.where(distances < 1.5 * np.abs(step), 0, distances)
        if actual.dtype.kind == "f":
            errors = compute_errors(actual, expected, compute_scale(expected) if scale is None else scale)
            return np.where(errors > self.record["tolerance"], errors, 0)
        source = self._session.source_model
        op_type = source.nodes[source.producer_ids[name]]["op"].rpartition(".")[2]
        if op_type.startswith(_QUANTIZING_OPS):
            # Integer kernels requantize in fixed point, which may round to the adjacent level.
            distances = np.abs(actual.astype(np.int64) - expected)
            return np.where(distances > 1, distances, 0)
        return np.asarray(actual != expected)

    def _is_rounding_error(
        self, name: str, actual: Array, actual_values: Mapping[str | None, Array]
    ) -> ProgressGenerator[bool]:
        nodes, boundary_names = self._evaluator.find_boundary(name, [other for other in actual_values if other])
        local_run = self._evaluator.create_local_run(nodes, {other: actual_values[other] for other in boundary_names})
        if local_run is None:
            return False
        source_ops = {key: node["op"].rpartition(".")[2] for key, node in self._session.source_model.nodes.items()}
        quantizer_ids = [
            node.id for node in nodes if any(source_ops.get(key, "").startswith(_QUANTIZING_OPS) for key in node.origin)
        ]
        if bounds := compute_tie_bounds(local_run, quantizer_ids):
            nearest = np.clip(actual, *(bound.reshape(actual.shape) for bound in bounds))
            if not self._compute_excess(name, actual, nearest, None).any():
                return True
        return (yield from is_explained_by_rounding(local_run, actual))

    def _record_node_failure(self, node_id: str, tensor: EngineTensor, mismatch: str) -> None:
        node, source_nodes = self._session.final_graph.nodes[node_id], self._session.source_model.nodes
        source_ops = [source_nodes[source_id]["op"] for source_id in node["origin"]]
        subject = f"{self._session.backend.title}'s {node['op']} {node_id}"
        reason = f"{subject} differs from the source model's {' + '.join(source_ops)} on the same inputs"
        cause: FailureCause = "kernel" if source_ops == [node["op"]] else "rewrite"
        reason = f"{reason}. In {tensor.source_name!r}, {mismatch}. {self._limitations[node_id] or ''}"
        self._record_failure(node_id, cause, reason.rstrip())

    def _check_outputs(self) -> ProgressGenerator[None]:
        """Reading the tensors changes the engine's buffer reuse, so a plain run can still be wrong."""
        checker = OutputChecker(*self._run)
        outputs = {
            name: self.outputs[name] for name in get_output_sources(self._evaluator.graph) if name in self.outputs
        }
        for name, actual in outputs.items():
            error = compute_error(actual, checker.expected[name])
            self.record["outputs"].append(OutputErrorMetrics(name=name, error=error, oracle_error=None))
            if has_no_finite_value(checker.expected[name]):
                reason = (
                    f"The output {name!r} has no finite value, so the comparison is inconclusive. Use other inputs."
                )
                self._record_failure(None, "not-finite", reason)
        if not self.record["ok"]:
            return
        unexplained = {name: actual for name, actual in outputs.items() if not self._was_checked(name, actual)}
        for name, mismatch in (yield from checker.compare_with_oracle(checker.expected, unexplained, False)).items():
            reason = f"No stored tensor is wrong, but in a plain run {name!r} differs from numpy: {mismatch}."
            self._record_failure(None, "drift", reason)

    def _was_checked(self, name: str, actual: Array) -> bool:
        """Whether the output has the value that passed as a stored tensor, so that every step to it was checked."""
        checked = self._checked_outputs.get(name)
        return checked is not None and compute_error(actual, checked) <= self.record["tolerance"]

    def compare_with_expected(self, label: str, expected: Mapping[str, Array]) -> None:
        """Compare the outputs of `verify_nodes` with the user's."""
        self.record["oracle"] = label
        for output in self.record["outputs"]:
            if (name := output["name"]) in expected:
                output["oracle_error"] = error = compute_error(self.outputs[name], expected[name])
                if error > (self.record["output_tolerance"] if self.outputs[name].dtype.kind == "f" else 0):
                    reason = f"Every node agrees with numpy, but {name!r} differs from {label} by {error:.1e}."
                    self._record_failure(None, "oracle", reason)

    def _write_summary(self) -> None:
        record, (graph, nodes) = self.record, self._session.final_graph
        max_error = max((metrics["own"] or 0 for metrics in record["nodes"].values()), default=0)
        record["reason"] = (
            f"{len(record['nodes'])} nodes of {self._session.backend.title}'s graph agree with the source model in "
            f"numpy; the largest own error is {max_error:.1e}."
        )
        if max_error > record["tolerance"]:
            record["reason"] += " Rounding explains it."
        pairs = zip(graph.nodes, nodes, strict=True)
        if count := sum(node.kind == "compute" and node_id not in record["nodes"] for node, node_id in pairs):
            record["reason"] += f" {count} more hold no source tensor, and are checked through their consumers."

    def _record_failure(self, node_id: str | None, cause: FailureCause, reason: str) -> None:
        if self.record["ok"]:
            self.record.update({"ok": False, "first_bad_node": node_id, "cause": cause, "reason": reason})


def _has_same_extents(actual: Array, expected: Array) -> bool:
    return [size for size in actual.shape if size != 1] == [size for size in expected.shape if size != 1]
