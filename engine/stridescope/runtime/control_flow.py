"""The host's part of a run: evaluating host nodes, resolving data-dependent sizes, and choosing the next segment."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stridescope.errors import BranchError, InputError, ModelError
from stridescope.ir.graph import Graph, Node
from stridescope.ir.host_values import decode_sequence
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array
from stridescope.ops.host import Begin, End, HostOp, RandomCall, ReferenceCall, Take

type ResolvedSizes = tuple[tuple[str, int], ...]
_shared_host_values: ContextVar[dict[str, Sequence[Any]] | None] = ContextVar("host_values", default=None)


@contextmanager
def collect_host_values() -> Iterator[dict[str, Sequence[Any]]]:
    """Yield a dict that receives the results of each host node in one run. A sequence exists only there."""
    host_values: dict[str, Sequence[Any]] = {}
    token = _shared_host_values.set(host_values)
    try:
        yield host_values
    finally:
        _shared_host_values.reset(token)


@dataclass
class _LoopState:
    max_iteration_count: int
    variables: list[Any]
    """The iteration count, the condition, and then the loop-carried values."""
    scan_outputs: list[Sequence[Array]] = field(default_factory=list)


class ControlFlow:
    """The state of one run. `read_value` returns the value of a node that the host did not compute."""

    def __init__(self, graph: Graph, sizes: SymbolBindings, read_value: Callable[[str], Array]) -> None:
        self._graph, self._input_symbol_values, self._read_value = graph, sizes.values, read_value
        shared_values = _shared_host_values.get()
        self._host_values: dict[str, Sequence[Any]] = {} if shared_values is None else shared_values
        self._loop_states: dict[str, _LoopState] = {}
        self._draw_counts: dict[str, int] = {}
        self.execution_history: list[tuple[int, ResolvedSizes]] = []
        """The segments executed so far, except the first, with only the last iteration of each loop."""
        self.is_deterministic = False
        """Whether random nodes are seeded, and so draw the same numbers in every deterministic run."""

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        """Yield the index of each segment after the first, in execution order, with the value of its host node."""
        heads = {index: segment.nodes[0] for index, segment in enumerate(self._graph.segments) if index}
        starts = {head.id: index for index, head in heads.items()}
        ends = {head.inputs[0]: index for index, head in heads.items() if isinstance(head.op, End)}
        index = 1
        while index in heads:
            node = heads[index]
            if isinstance(node.op, Begin):
                if not self._begin_loop(node, node.op):
                    index = ends[node.id]
                    node = heads[index]
                    self._finish_loop(node)
            elif isinstance(node.op, End):
                if self._end_iteration(node, node.op):
                    index = starts[node.inputs[0]]
                    node = heads[index]
                    self.execution_history = [step for step in self.execution_history if step[0] < index]
                else:
                    self._finish_loop(node)
            else:
                self._compute_host_node(node)
            yield self._record_segment(index, node)
            index += 1

    @property
    def symbol_values(self) -> dict[str, int]:
        """The value of every symbol that is resolved so far."""
        resolved = {name: size for _, resolved_sizes in self.execution_history for name, size in resolved_sizes}
        return self._input_symbol_values | resolved

    def _record_segment(self, index: int, node: Node) -> tuple[int, Array]:
        assert isinstance(node.op, HostOp)
        tensor = node.op.convert_item(self._host_values[node.id][0])
        self.execution_history.append((index, tuple(node.op.read_symbol_values(tensor).items())))
        return index, tensor

    def _read_values(self, sources: Sequence[str]) -> list[Any]:
        return [
            self._host_values[source][0] if source in self._host_values else self._read_device_value(source)
            for source in sources
        ]

    def _read_device_value(self, node_id: str) -> Any:
        value = self._read_value(node_id)
        return decode_sequence(value) if self._graph[node_id].type.sequence_element else value

    def _compute_host_node(self, node: Node) -> None:
        assert isinstance(node.op, HostOp)
        inputs = (
            [self._host_values[source] for source in node.inputs]
            if isinstance(node.op, Take)
            else self._read_values(node.inputs)
        )
        try:
            if isinstance(node.op, RandomCall) and self.is_deterministic:
                draw_count = self._draw_counts[node.id] = self._draw_counts.get(node.id, 0) + 1
                # ONNX stores a seed as a float, which has 24 significant bits.
                seed = zlib.crc32(node.id.encode(), draw_count) >> 8
                self._host_values[node.id] = node.op.compute(*inputs, seed=seed)
            elif isinstance(node.op, ReferenceCall) and not node.op.is_static:
                self._host_values[node.id] = node.op.bind_symbols(SymbolBindings(self.symbol_values)).compute(*inputs)
            else:
                self._host_values[node.id] = node.op.compute(*inputs)
        except (InputError, ModelError) as error:
            raise type(error)(f"{node.op.title} node {node.name!r} ({node.id}) failed: {error}") from error

    @staticmethod
    def _should_iterate(loop: _LoopState, op: Begin) -> bool:
        iteration_count, condition = loop.variables[:2]
        if iteration_count >= loop.max_iteration_count:
            return False
        return bool(np.asarray(condition).all()) != (op.kind == "else")

    def _begin_loop(self, node: Node, op: Begin) -> bool:
        max_iteration_count, *rest = self._read_values(node.inputs)
        loop = self._loop_states[node.id] = _LoopState(int(max_iteration_count.item()), [np.int64(0), *rest])
        self._host_values[node.id] = loop.variables
        if (should_iterate := self._should_iterate(loop, op)) and op.error:
            message = f"these inputs reach the body of node {node.name!r} ({node.id}), where {op.error}"
            raise BranchError(message, node.origin[0], op.error)
        return should_iterate

    def _end_iteration(self, node: Node, op: End) -> bool:
        """Store one iteration's results, and return whether another iteration follows."""
        begin, loop = self._graph[node.inputs[0]].op, self._loop_states[node.inputs[0]]
        assert isinstance(begin, Begin)
        condition, *results = self._read_values(node.inputs[1:])
        loop.scan_outputs.append(results[op.carried_count :])
        loop.variables[: 2 + op.carried_count] = [loop.variables[0] + 1, condition, *results[: op.carried_count]]
        return self._should_iterate(loop, begin)

    def _finish_loop(self, node: Node) -> None:
        begin, loop = self._graph[node.inputs[0]].op, self._loop_states[node.inputs[0]]
        assert isinstance(begin, Begin) and isinstance(node.op, End)
        iteration_count, carried = loop.variables[0], loop.variables[2 : 2 + node.op.carried_count]
        if not iteration_count:
            sizes = SymbolBindings(self.symbol_values, default=0)
            empty_outputs = [
                np.zeros(sizes.evaluate_shape(type.shape), DTYPES[type.dtype]) for type in node.op.empty_output_types
            ]
            self._host_values[node.id] = (
                (iteration_count, *carried, *empty_outputs) if begin.kind == "loop" else (iteration_count,)
            )
            return
        columns = list(zip(*loop.scan_outputs, strict=True))
        if any(len({array.shape for array in column}) > 1 for column in columns):
            raise ModelError(f"node {node.name!r} ({node.id}) has a scan output whose shape differs between iterations")
        self._host_values[node.id] = (iteration_count, *carried, *map(np.stack, columns))
