"""Running any graph of primitives on the host, with each op's numpy reference. Layouts are ignored."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import override

import numpy as np

from stridescope.errors import InputError
from stridescope.ir.graph import Graph, Node
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array
from stridescope.messages import ProgressMessage
from stridescope.ops.base import Constant, Input, Output
from stridescope.runtime.binding import Binding
from stridescope.runtime.executor import ExecutionCursor, Executor, Trace

_MAX_CACHED_BYTES = 1 << 27


def evaluate_graph(
    graph: Graph, known_values: Mapping[str, Array], sizes: SymbolBindings, trace: Trace | None = None
) -> dict[str, Array]:
    """Evaluate a graph of primitives with numpy.

    Args:
        graph: A lowered graph.
        known_values: Values by node id: every input's, and any others that need not be computed.
        sizes: The values of the input symbols.
        trace: If given, each node's time is recorded in it.

    Returns:
        Arrays by output name.

    Raises:
        InputError: An index is out of range, or a size that depends on the data violates a requirement.
    """
    return _run_cursor(ReferenceCursor(Binding(graph, sizes), known_values), trace)


def _run_cursor(cursor: "ReferenceCursor", trace: Trace | None) -> dict[str, Array]:
    outputs = {}
    run_start = start = time.perf_counter()
    while node := cursor.next_node:
        cursor.step()
        if isinstance(node.op, Output):
            outputs[node.op.name] = np.array(cursor.read_value(node.id), order="C")
        elif trace and not node.is_free:
            trace.add_span(node.id, (start - run_start) * 1e6, (time.perf_counter() - start) * 1e6)
        cursor.release_inputs(node)
        start = time.perf_counter()
    if trace:
        trace.busy_us = (time.perf_counter() - run_start) * 1e6
    return outputs


class ReferenceCursor(ExecutionCursor):
    def __init__(self, binding: Binding, known_values: Mapping[str, Array]) -> None:
        super().__init__(binding)
        self._known_values = known_values
        self.values = dict(known_values)
        self._last_consumers = {source: node.id for node in self.graph for source in node.inputs}

    @override
    def read_value(self, node_id: str) -> Array:
        # A constant may be defined in a branch that did not run.
        if node_id not in self.values and isinstance(self.graph[node_id].op, Constant):
            self.values[node_id] = self.graph[node_id].op.evaluate([])
        return self.values[node_id]

    @override
    def _run_node(self, node: Node, host_value: Array | None) -> None:
        if node.id in self._known_values or isinstance(node.op, Constant):
            return
        if host_value is not None or isinstance(node.op, Output):
            self.values[node.id] = self.read_value(node.inputs[0]) if host_value is None else host_value
            return
        try:
            self.values[node.id] = node.evaluate(list(map(self.read_value, node.inputs)), self.binding.sizes)
        except InputError as error:
            raise InputError(format_index_error(self.graph, node.id, self.binding.sizes)) from error

    def release_inputs(self, node: Node) -> None:
        """Free the values whose last consumer is `node`."""
        for source in node.inputs:
            if self._last_consumers[source] == node.id and source not in self._known_values:
                self.values.pop(source, None)


@dataclass
class ReferenceCache:
    """Values of the nodes of `graph` for `inputs`, by node id."""

    graph: Graph
    inputs: Mapping[str, Array]
    values: dict[str, Array] = field(default_factory=dict)
    _byte_count: int = 0

    def store_value(self, node: Node, value: Array) -> None:
        """Store an output's source always, and another value only within the size limit. A loop's values vary."""
        if node.id in self.values or node.id in self.graph.body_node_ids:
            return
        if self._byte_count + value.nbytes <= _MAX_CACHED_BYTES or self.graph.is_result(node.id):
            self.values[node.id] = value
            self._byte_count += value.nbytes


def map_inputs_to_nodes(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    return {node.id: inputs[node.op.name] for node in graph if isinstance(node.op, Input)}


def format_index_error(graph: Graph, node_id: str, sizes: SymbolBindings) -> str:
    node = graph[node_id]
    ancestors = {node.inputs[1]}
    for predecessor in reversed(graph.nodes.values()):
        ancestors.update(predecessor.inputs if predecessor.id in ancestors else ())
    names = ", ".join(repr(input_node.name) for input_node in graph.find_nodes(Input) if input_node.id in ancestors)
    shape = list(sizes.evaluate_shape(graph[node.inputs[0]].type.shape))
    source = f"input {names} gives" if names else "the input shapes give"
    return f"{source} an index out of range for node {node_id}, which looks up a table of shape {shape}"


class ReferenceExecutor(Executor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._weights: dict[str, Array] = {}

    @override
    def prepare(self) -> Iterator[ProgressMessage]:
        constants = self.graph.find_nodes(Constant)
        for node in constants[len(self._weights) :]:
            yield ProgressMessage("Loading weights", len(self._weights), len(constants))
            self._weights[node.id] = node.op.evaluate([])

    @override
    def run(self, binding: Binding, inputs: Mapping[str, Array], trace: Trace | None = None) -> dict[str, Array]:
        return _run_cursor(self.create_cursor(binding, inputs), trace)

    @override
    def create_cursor(self, binding: Binding, inputs: Mapping[str, Array]) -> ReferenceCursor:
        return ReferenceCursor(binding, self._weights | map_inputs_to_nodes(self.graph, inputs))
