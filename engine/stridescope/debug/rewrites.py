"""Checking that each node of the plan computes what the lowered nodes that it replaces compute."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from stridescope.debug.error_metrics import F32_TOLERANCE, CheckResult
from stridescope.debug.intervals import check_node
from stridescope.debug.simulation import RoundingSimulation
from stridescope.ir.graph import Node
from stridescope.ir.op import Op
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array, TensorType
from stridescope.messages import ProgressGenerator
from stridescope.ops.base import Constant
from stridescope.plan import Plan

_MAX_PENDING_BYTES = 1 << 28


def widen_node(node: Node) -> Node:
    return node.copy_with(types=(TensorType("f32", node.type.shape),)) if node.type.dtype == "f16" else node


def reshape_like(value: Array, shape: tuple[int, ...]) -> Array:
    """An op that was hoisted over a reshape has the same elements in another shape."""
    return value.reshape(shape) if value.size == math.prod(shape) else value


class RewriteChecker:
    """Works on reference values only, so neither kernels nor storage in f16 affect it."""

    def __init__(self, plan: Plan, inputs: Mapping[str, Array], lowered_ids: Mapping[str, str]) -> None:
        self._plan, self._inputs, self._lowered_ids = plan, inputs, lowered_ids
        self._lowered = plan.get_graph_after("lower")
        self._pending: dict[str, tuple[Array, Array]] = {}
        """The plan's and the reference's values, where the plan node's own rounding does not explain the difference."""
        self._pending_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._pending_bytes > _MAX_PENDING_BYTES

    def restore_precision(self, node: Node, stored: Array) -> Array:
        """Return the f32 weights that `stored` is the rounding of, or `stored` itself if it is not that."""
        if (original := self._f32_constants.get(node.op)) is None:
            return stored
        weights = original.evaluate([])
        if weights.shape != stored.shape:
            return stored
        with np.errstate(over="ignore"):
            is_rounded = weights.astype(np.float16).view(np.uint16) == stored.view(np.uint16)
        return weights if is_rounded.all() else np.where(is_rounded, weights, stored)

    def add_node(
        self, node: Node, inputs: Sequence[Array], expected: Array, shape: tuple[int, ...], sizes: SymbolBindings
    ) -> None:
        """`inputs` and `expected` are the reference's values, and `shape` is that of the node's result."""
        if self._is_unchanged(node, inputs):
            return
        if check_node(node, inputs, reshape_like(expected, shape), sizes).mismatch:
            self._pending[node.id] = reshape_like(widen_node(node).evaluate(inputs, sizes), expected.shape), expected
            self._pending_bytes += expected.nbytes

    def find_faults(self) -> ProgressGenerator[dict[str, CheckResult]]:
        """Return the nodes added since the last call whose mismatch the lowered nodes' rounding does not explain."""
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        if not pending:
            return {}
        actual = {node_id: (self._lowered_ids[node_id], value) for node_id, (value, _) in pending.items()}
        expected = {self._lowered_ids[node_id]: value for node_id, (_, value) in pending.items()}
        simulation = RoundingSimulation(self._plan, self._inputs, expected, self._find_replaced_nodes(pending))
        results = yield from simulation.compare_values(actual, tolerance=F32_TOLERANCE)
        return {node_id: result for node_id, result in results.items() if result.mismatch}

    @cached_property
    def _f32_constants(self) -> dict[Op, Op]:
        """The original of each narrowed constant. Later passes copy a constant's node, but keep its op."""
        stages = self._plan.stages
        index = [stage.name for stage in stages].index("narrow-precision")
        pairs = ((node.op, stages[index - 1].graph[node.id].op) for node in stages[index].graph.find_nodes(Constant))
        return {narrowed: original for narrowed, original in pairs if narrowed is not original}

    def _is_unchanged(self, node: Node, inputs: Sequence[Array]) -> bool:
        lowered = self._lowered[self._lowered_ids[node.id]]
        if node.epilogue or node.op is not lowered.op or any(array.dtype == np.float16 for array in inputs):
            return False
        return tuple(map(self._lowered_ids.get, node.inputs)) == lowered.inputs

    def _find_replaced_nodes(self, node_ids: Iterable[str]) -> set[str]:
        """Return the lowered nodes between these nodes' values and the nearest values that the plan also holds."""
        stored_ids = set(self._lowered_ids.values())
        pending = [self._lowered_ids[node_id] for node_id in node_ids]
        replaced = set(pending)
        while pending:
            sources = set(self._lowered[pending.pop()].inputs) - stored_ids - replaced
            replaced |= sources
            pending += sources
        return replaced
