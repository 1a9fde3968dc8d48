"""The mapping from the model's values to nodes of the final plan, and the reference values of the lowered graph."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from stridescope.errors import InputError
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import Array
from stridescope.ops.base import Constant, Output
from stridescope.ops.movement import Permute, Reorder, Reshape
from stridescope.ops.node_lookup import find_node
from stridescope.plan import Plan
from stridescope.runtime.binding import Binding
from stridescope.runtime.reference import ReferenceCache, ReferenceCursor, map_inputs_to_nodes


class Provenance:
    """Traces the model's values through the passes to the nodes of the final plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.lowered = plan, plan.get_graph_after("lower")

    @cached_property
    def lowered_ids(self) -> dict[str, str]:
        """By plan node id, the id of the lowered node with the same value. For a fused node, that of its last op."""
        lowered_ids: dict[str, str | None] = {node.id: node.id for node in self.lowered}
        for stage in self.plan.stages:
            for decision in stage.decisions:
                if decision.verdict != "yes":
                    continue
                if decision.rule in ("fuse-epilogue", "hoist-over-reshape"):
                    lowered_ids[decision.blamed[0]] = lowered_ids.get(decision.node)
                elif decision.rule in ("integer-product", "integer-pool"):
                    lowered_ids[decision.blamed[0]], lowered_ids[decision.node] = lowered_ids.get(decision.node), None
                elif decision.rule == "fold-per-channel":
                    # Before its bias is added, the scaled convolution has a value that the model never had.
                    last_id = decision.blamed[-1]
                    lowered_ids[decision.node] = None if last_id in stage.graph.nodes else lowered_ids.get(last_id)
        for node in self.plan.graph:
            if node.id not in lowered_ids and isinstance(node.op, Reorder) and not node.epilogue:
                lowered_ids[node.id] = lowered_ids.get(node.inputs[0])
        return {node.id: lowered_id for node in self.plan.graph if (lowered_id := lowered_ids.get(node.id))}

    def find_plan_node(self, name: str) -> Node:
        """Return the plan node with this id, name or tensor name, or else the one that stores its value."""
        try:
            return find_node(self.plan.graph, name)
        except InputError:
            return self.find_value_node(name)[0]

    def find_value_node(self, query: str) -> tuple[Node, str]:
        """Find the plan node that stores a value.

        Args:
            query: A node id of any stage, a node's name in the file, or a tensor name.

        Returns:
            The node, and a note for the user if fusion has moved the value. Otherwise the note is empty.

        Raises:
            InputError: No node matches `query`, or the plan never stores its value.
        """
        graph = self.plan.graph
        containing_graphs = (stage.graph for stage in reversed(self.plan.stages) if query in stage.graph.nodes)
        node = find_node(next(containing_graphs, None) or self._select_graph_by_name(query), query)
        if isinstance(node.op, Output):
            return graph[graph[node.id].inputs[0]], ""
        if node.id in graph.nodes:
            lowered_id = self.lowered_ids.get(node.id, node.id)
            is_fused = lowered_id != node.id and lowered_id in node.origin + graph[node.id].origin
            return graph[node.id], f"It holds the value after {lowered_id}, which is fused into it." if is_fused else ""
        if plan_id := next((key for key, lowered_id in self.lowered_ids.items() if lowered_id == node.id), None):
            return graph[plan_id], f"{node.id} is fused into {plan_id}, which holds its value."
        if source := self._find_channels_first_source(node):
            plan_node, note = self.find_value_node(source.id)
            return plan_node, f"Its axes are channels-first here, and channels-last in the file. {note}".rstrip()
        raise InputError(self._describe_removal(node))

    def _find_channels_first_source(self, node: Node) -> Node | None:
        """Return the input of `node`, if `node` only restores the file's channels-last axes for that op's result."""
        if not (isinstance(node.op, Permute | Reshape) and node.id in self.lowered.nodes and node.type.rank > 3):
            return None
        source = self.lowered[self.lowered[node.id].inputs[0]]
        is_channels_last = node.type.shape == (*source.type.shape[:1], *source.type.shape[2:], *source.type.shape[1:2])
        is_tflite = "tflite" in (self.lowered.header["opsets"] if self.lowered.header else ())
        return source if is_tflite and is_channels_last and node.id not in node.origin and node.tensor_names else None

    def _select_graph_by_name(self, name: str) -> Graph:
        """The lowered graph has every tensor of the file, whereas the plan has only those that are stored."""
        is_in_lowered = any(name in node.tensor_names or name == node.name for node in self.lowered)
        return self.lowered if is_in_lowered else self.plan.graph

    def _describe_removal(self, node: Node) -> str:
        last_index = max(index for index, stage in enumerate(self.plan.stages) if node.id in stage.graph.nodes)
        stage = self.plan.stages[last_index + 1]
        if stage.name == "lower" and (primitive_ids := [other.id for other in stage.graph if node.id in other.origin]):
            return f"{node.id} has become {', '.join(primitive_ids[:6])}; choose one of those"
        origin = set(node.origin)
        fused_ids = [other.id for other in self.plan.graph if not other.is_free and origin.intersection(other.origin)]
        if fused_ids and not isinstance(node.op, Constant | Reorder):
            fusion = f"{node.id} was fused into {fused_ids[0]} by {stage.name}"
            return f"{fusion}, so its value is never stored; forbid fusion to see it"
        reasons = (decision.reason for decision in stage.decisions if decision.node == node.id)
        return f"{node.id} was removed by {stage.name}: {next(reasons, 'It has no consumers.')}"


class ReferenceEvaluator:
    """Evaluates the lowered graph lazily in numpy. A value can be popped once per occurrence in `requested_ids`."""

    def __init__(
        self, plan: Plan, inputs: Mapping[str, Array], requested_ids: Iterable[str], cache: ReferenceCache | None = None
    ) -> None:
        """With `cache`, values are read from it and added to it, and `nan_sources` stays empty."""
        lowered, self._cache = plan.get_graph_after("lower"), cache
        binding = Binding(lowered, plan.bind_inputs(inputs).sizes)
        known_values = map_inputs_to_nodes(lowered, inputs) | (cache.values if cache else {})
        self._cursor = ReferenceCursor(binding, known_values).seed_random_nodes()
        self._request_counts, self._pending_values = Counter(requested_ids), dict[str, Array]()
        self.nan_sources: dict[str, str] = {}
        """For each evaluated node that depends on an all-NaN tensor (fill values excepted), the first such tensor."""

    def pop_value(self, node_id: str) -> Array:
        if self._cache and node_id in self._cache.values:
            return self._cache.values[node_id]
        while node_id not in self._pending_values:
            if (node := self._cursor.next_node) is None:
                raise InputError(f"{node_id} does not run with these inputs")
            self._cursor.step()
            if not self._cache:
                self._track_nan(node)
            elif not isinstance(node.op, Constant):
                self._cache.store_value(node, self._cursor.read_value(node.id))
            if self._request_counts.get(node.id):
                self._pending_values[node.id] = self._cursor.read_value(node.id)
            self._cursor.release_inputs(node)
        self._request_counts[node_id] -= 1
        return self._pending_values[node_id] if self._request_counts[node_id] else self._pending_values.pop(node_id)

    def _track_nan(self, node: Node) -> None:
        if source := next(filter(None, map(self.nan_sources.get, node.inputs)), None):
            self.nan_sources[node.id] = source
        elif node.op.category not in ("constant", "movement"):
            value = self._cursor.read_value(node.id)
            if value.size and np.isnan(value.flat[0]) and np.isnan(value).all():
                self.nan_sources[node.id] = node.id


def compute_reference_values(plan: Plan, inputs: Mapping[str, Array], requested_ids: Iterable[str]) -> dict[str, Array]:
    """Return the numpy values of the lowered nodes `requested_ids`, by id."""
    node_ids = list(dict.fromkeys(requested_ids))
    reference = ReferenceEvaluator(plan, inputs, node_ids)
    return {node_id: reference.pop_value(node_id) for node_id in node_ids}


def get_output_sources(graph: Graph) -> dict[str, str]:
    """Return the id of each output's producer, by output name."""
    return {node.op.name: node.inputs[0] for node in graph if isinstance(node.op, Output)}
