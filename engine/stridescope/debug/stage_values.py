"""Node values after an earlier pass, at which weights may not yet be folded or narrowed, nor ops fused."""

from collections.abc import Mapping

import numpy as np

from stridescope.errors import InputError
from stridescope.ir.graph import Graph
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.ops.base import Constant
from stridescope.passes.placeholders import require_computed_value
from stridescope.plan import Plan
from stridescope.runtime.binding import Binding
from stridescope.runtime.reference import ReferenceCursor, map_inputs_to_nodes


class StageValues:
    """Only the final plan can run on the device, so the numpy reference evaluates an earlier pass's graph."""

    def __init__(self, plan: Plan, inputs: Mapping[str, Array]) -> None:
        self.plan, self.inputs = plan, inputs
        self._cached: tuple[tuple[str, str], tuple[Array, str]] | None = None
        """The last result, since each slice of a value is a separate request."""

    def compute_value(self, stage_name: str, node_id: str) -> ProgressGenerator[tuple[Array, str]]:
        """Return the node's first output after the pass `stage_name`, and a note that says where it comes from."""
        key = stage_name, node_id
        if self._cached is None or self._cached[0] != key:
            graph, primitive_id = self._find_primitive(stage_name, node_id)
            if isinstance(op := graph[primitive_id].op, Constant):
                array, note = op.evaluate([]), f"The constant as it is after {stage_name}."
            else:
                yield ProgressMessage("Computing the reference")
                array = self._evaluate_until(graph, primitive_id)
                note = f"Computed on the host, from the graph after {stage_name}."
            self._cached = key, (np.asarray(array, order="C"), note)
        return self._cached[1]

    def _find_primitive(self, stage_name: str, node_id: str) -> tuple[Graph, str]:
        """Return a graph of primitives that is equivalent to the stage's, and the id that the value has in it."""
        names = [stage.name for stage in self.plan.stages]
        if stage_name not in names or node_id not in self.plan.get_graph_after(stage_name).nodes:
            raise InputError(f"there is no node {node_id} after the pass {stage_name}")
        require_computed_value(
            self.plan.get_graph_after("infer-shapes"), self.plan.get_graph_after(stage_name)[node_id]
        )
        if names.index(stage_name) >= names.index("lower"):
            return self.plan.get_graph_after(stage_name), node_id
        expansion = self.plan.get_graph_after("infer-shapes")[node_id].expansion
        return self.plan.get_graph_after("lower"), expansion.results[0] if expansion else node_id

    def _evaluate_until(self, graph: Graph, node_id: str) -> Array:
        binding = Binding(graph, self.plan.bind_inputs(self.inputs).sizes)
        cursor = ReferenceCursor(binding, map_inputs_to_nodes(graph, self.inputs)).seed_random_nodes()
        while node := cursor.next_node:
            cursor.step()
            if node.id == node_id:
                return cursor.read_value(node_id)
            cursor.release_inputs(node)
        raise InputError(f"{node_id} does not run with these inputs")
