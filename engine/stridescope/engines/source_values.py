"""The source model's tensors in numpy, computed from the inputs alone or from another engine's stored values."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from stridescope.compiler import Compiler
from stridescope.debug.output_checks import OutputChecker
from stridescope.debug.provenance import get_output_sources
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import DTYPES, Array
from stridescope.messages import ProgressGenerator
from stridescope.ops.base import Input, Output
from stridescope.ops.elementwise import Elementwise
from stridescope.options import Options
from stridescope.runtime.binding import Binding
from stridescope.runtime.reference import ReferenceCursor, map_inputs_to_nodes
from stridescope.session.inputs import PreparedRun

_TIE_WIDTH = 2.0**-12
"""In quantization levels: 16 units in the last place of f32 at level 255."""


class SourceEvaluator:
    """Evaluates the lowered graph of a run on the reference device, and finds its nodes by source tensor name."""

    def __init__(self, run: PreparedRun) -> None:
        self._plan, self._inputs = run
        self.graph = self._plan.get_graph_after("lower")
        self._sizes = self._plan.bind_inputs(self._inputs).sizes

    @cached_property
    def lowered_ids(self) -> dict[str, str]:
        """The lowered node of each source tensor that has one value per run, in execution order."""
        ids_by_name = {
            name: lowered_id
            for node in self._plan.get_graph_after("infer-shapes")
            for name, lowered_id in zip(
                node.tensor_names, node.expansion.results if node.expansion else (node.id,), strict=False
            )
            if name and lowered_id in self.graph.nodes and lowered_id not in self.graph.body_node_ids
        }
        indices = {node_id: index for index, node_id in enumerate(self.graph.nodes)}
        return dict(sorted(ids_by_name.items(), key=lambda item: indices[item[1]]))

    def iterate_values(
        self, names: Collection[str], read_substitute: Callable[[str], Array | None] = lambda name: None
    ) -> Iterator[tuple[str, Array]]:
        """Yield the tensors `names` in execution order.

        After a tensor is yielded, later nodes read `read_substitute(name)` instead, unless that is None or misshapen.
        """
        names_by_id: dict[str, list[str]] = {}
        for name, lowered_id in self.lowered_ids.items():
            if name in names:
                names_by_id.setdefault(lowered_id, []).append(name)
        binding = Binding(self.graph, self._sizes)
        cursor = ReferenceCursor(binding, map_inputs_to_nodes(self.graph, self._inputs)).seed_random_nodes()
        while names_by_id and (node := cursor.next_node):
            cursor.step()
            for name in names_by_id.pop(node.id, ()):
                yield name, (value := cursor.read_value(node.id))
                if (substitute := read_substitute(name)) is not None and substitute.size == value.size:
                    cursor.values[node.id] = substitute.reshape(value.shape).astype(value.dtype, copy=False)
            cursor.release_inputs(node)

    def find_boundary(self, name: str, stored_names: Collection[str]) -> tuple[list[Node], list[str]]:
        """Return the nodes that compute `name` from stored tensors and inputs, and the names of those tensors."""
        target_id = self.lowered_ids[name]
        stored = {self.lowered_ids[other]: other for other in stored_names if other in self.lowered_ids}
        pending_ids, node_ids, boundary_names = [target_id], {target_id}, []
        while pending_ids:
            for input_id in self.graph[pending_ids.pop()].inputs:
                if input_id in stored:
                    boundary_names.append(stored[input_id])
                elif input_id not in node_ids:
                    node_ids.add(input_id)
                    pending_ids.append(input_id)
        return [node for node in self.graph if node.id in node_ids], list(dict.fromkeys(boundary_names))

    def create_local_run(self, nodes: list[Node], boundary_values: Mapping[str, Array]) -> PreparedRun | None:
        """Compile the result of `find_boundary` as a model of its own. Return None if it has host nodes."""
        if len(self.graph.segments) > 1 and any(node.op.runs_on_host or not node.type.is_static for node in nodes):
            return None
        local_nodes, inputs = {}, {}
        for name, value in boundary_values.items():
            node = self.graph[self.lowered_ids[name]]
            inputs[node.id] = value.astype(DTYPES[node.type.dtype], copy=False)
            if node.type.is_static or len(self.graph.segments) == 1:
                inputs[node.id] = inputs[node.id].reshape(self._sizes.evaluate_shape(node.type.shape))
        for node in nodes:
            if isinstance(node.op, Input):
                inputs[node.id] = self._inputs[node.op.name]
        for node_id, value in inputs.items():
            input_type = replace(self.graph[node_id].type, shape=value.shape, values=None)
            local_nodes[node_id] = Node(node_id, Input(node_id, input_type), types=(input_type,), name=node_id)
        for node in nodes:
            if node.id not in inputs:
                local_nodes[node.id] = Node(node.id, node.op.bind_symbols(self._sizes), node.inputs, name=node.id)
        local_nodes["result"] = Node("result", Output("result"), (nodes[-1].id,), name="result")
        compiler = Compiler(Graph(local_nodes), Options(device="reference"))
        return PreparedRun(compiler.get_plan({name: value.shape for name, value in inputs.items()}, inputs), inputs)


def compute_tie_bounds(run: PreparedRun, quantizer_ids: Collection[str]) -> tuple[Array, Array] | None:
    """Return the range of a `create_local_run` result if each quantizer may round a near-tie either way.

    An engine may fold a quantizer's scale and zero point into one multiply-add. Return None if none of the lowered
    nodes `quantizer_ids` rounds.
    """
    plan, inputs = run
    graph = plan.get_graph_after("lower")
    rounding_ids = {node.id for node in graph if isinstance(node.op, Elementwise) and node.op.function == "round"}
    if not (rounding_ids := rounding_ids.intersection(quantizer_ids)):
        return None
    results = []
    for direction in (-1, 0, 1):
        cursor = ReferenceCursor(Binding(graph, plan.bind_inputs(inputs).sizes), map_inputs_to_nodes(graph, inputs))
        while (node := cursor.next_node) and not isinstance(node.op, Output):
            cursor.step()
            if node.id in rounding_ids:
                levels = cursor.read_value(node.inputs[0])
                cursor.values[node.id] = np.rint(levels + direction * _TIE_WIDTH).astype(levels.dtype)
        results.append(cursor.read_value(get_output_sources(graph)["result"]))
    return np.min(results, axis=0), np.max(results, axis=0)


def is_explained_by_rounding(run: PreparedRun, actual: Array) -> ProgressGenerator[bool]:
    """Whether rounding errors explain how `actual` differs from the result of `create_local_run`."""
    checker = OutputChecker(*run)
    expected = checker.expected["result"]
    value = np.asarray(actual).reshape(expected.shape).astype(expected.dtype, copy=False)
    return not (yield from checker.compare_with_oracle({"result": expected}, {"result": value}, False))
