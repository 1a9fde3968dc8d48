"""Verification of a large plan by its difference from a baseline."""

from collections.abc import Collection, Hashable

from stridescope.debug.error_metrics import compute_error
from stridescope.debug.provenance import get_output_sources
from stridescope.debug.records import OutputErrorMetrics, Verification
from stridescope.debug.rewrites import reshape_like
from stridescope.debug.verify import Verifier
from stridescope.ir.graph import Graph, Node
from stridescope.messages import ProgressGenerator
from stridescope.ops.base import Constant
from stridescope.reports.formatting import format_count
from stridescope.runtime.reference import ReferenceCache
from stridescope.runtime.stepping import has_value
from stridescope.session.inputs import PreparedRun

MIN_NODE_COUNT = 4000
"""A smaller plan is verified whole, which takes no longer than compiling it."""
_MAX_CHANGED_COUNT = 200


def verify_changes(
    run: PreparedRun, baseline_graph: Graph, cache: ReferenceCache
) -> ProgressGenerator[Verification | None]:
    """Check the nodes that differ from `baseline_graph`, and then the outputs.

    Returns:
        The result, or None if only checking every node can decide.
    """
    graph = run.plan.graph
    if len(graph) < MIN_NODE_COUNT or len(graph.segments) > 1 or not run.plan.device.has_kernels:
        return None
    changed_ids = _find_changed_nodes(graph, baseline_graph)
    if len(changed_ids) > _MAX_CHANGED_COUNT:
        return None
    return (yield from _ChangeVerifier(run, changed_ids, cache).verify_changed_nodes())


def _find_changed_nodes(graph: Graph, baseline_graph: Graph) -> set[str]:
    """A node has changed if it, or the storage of one of its inputs, has."""

    if graph is baseline_graph:
        return set()

    def describe_node(node: Node) -> tuple[Hashable, ...]:
        # Each compilation folds its own weights, so those are compared by what they were made from.
        op = node.origin if isinstance(node.op, Constant) else node.op
        return op, node.inputs, node.types, node.epilogue, node.layout, node.alias, node.kernel, node.custom_source

    node_ids = {
        node.id
        for node in graph
        if node.id not in baseline_graph.nodes or describe_node(node) != describe_node(baseline_graph[node.id])
    }
    return {node.id for node in graph if has_value(node) and not node_ids.isdisjoint((node.id, *node.inputs))}


class _ChangeVerifier(Verifier):
    def __init__(self, run: PreparedRun, changed_ids: Collection[str], cache: ReferenceCache) -> None:
        self._run, self._changed_ids = run, changed_ids
        graph = run.plan.graph
        self._operand_ids = {source for node_id in changed_ids for source in graph[node_id].inputs}
        super().__init__(*run, "Verifying the change", {*changed_ids, *self._operand_ids}, cache)

    def verify_changed_nodes(self) -> ProgressGenerator[Verification | None]:
        executor, shadow, record = self.executor, self.shadow, self.record
        assert shadow is not None
        yield from shadow.start_run()
        for node in (node for node in self.graph if node.id in self._changed_ids):
            yield from executor.report_progress(self._label)
            if skipped_nodes := executor.run_unchecked_until(node):
                shadow.resume_tracking()
            for operand in skipped_nodes:
                if operand.id in self._operand_ids and (lowered_id := self._lowered_ids.get(operand.id)):
                    shape = executor.binding.sizes.evaluate_shape(operand.type.shape)
                    self._ideal_values[operand.id] = reshape_like(self._reference.pop_value(lowered_id), shape)
            yield from self._verify_next_node(node)
        yield from self._report_rewrites()
        if record["cause"] == "rewrite":
            return None  # An operand that a pass created has no reference value here.
        executor.invalidate_state()
        outputs, checker = self._run.plan.run(self._run.inputs), self._output_checker
        for name in get_output_sources(self.graph):
            error = compute_error(outputs[name], checker.expected[name])
            record["outputs"].append(OutputErrorMetrics(name=name, error=error, oracle_error=None))
        if record["ok"]:
            if (yield from checker.compare_with_reference(outputs)):
                return None
            changed_nodes = f", and the {format_count(len(self._changed_ids), 'node')} that the change affects,"
            record["reason"] = (
                f"The outputs{changed_nodes if self._changed_ids else ''} agree with numpy. "
                "No other node was checked individually."
            )
        return record
