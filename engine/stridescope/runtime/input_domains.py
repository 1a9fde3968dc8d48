"""Choosing ranges for generated inputs that keep Log, Sqrt, Div and the like within their domains.

Each tensor is represented by a short vector of typical values, so the search costs nothing like a run.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.formula import Formula, FormulaStep
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import DTYPES, Array, is_float
from stridescope.ir.weights import MAX_IN_MEMORY_ELEMENTS
from stridescope.ops.base import Constant, Input
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Concat
from stridescope.ops.rows import Reduce, Softmax

ValueRange = tuple[float, float]

_DIVISIONS = frozenset(("div", "floor_div", "mod", "fmod", "reciprocal"))
_PARTIAL_FUNCTIONS = _DIVISIONS | {"log", "log1p", "sqrt", "pow", "asin", "acos", "acosh", "atanh"}
_POSITIVE_RANGES = ((0.1, 0.9), (1.1, 3.0), (10.0, 100.0), (0.001, 0.01), (1e3, 1e4))
_INTEGER_RANGES = ((1.0, 9.0),)
_PROBE_SIZE = 64
_DEFAULT_RANGE = (-5.0, 5.0)
"""Covers the tails of the standard normal distribution."""
_MAX_NODE_COUNT = 300
"""A range seldom decides the domain of an op that is further from the inputs than this many nodes."""
_MAX_EVALUATION_COUNT = 5_000
"""The search stops after evaluating this many nodes."""


def find_input_ranges(graph: Graph, arrays: Mapping[str, Array], names: Sequence[str]) -> dict[str, ValueRange]:
    """Return a range for each input in `names` whose default values would leave the domain of some op.

    `arrays` has the value of every input, and for those in `names` the default one.
    """
    search = _RangeSearch(graph, arrays, names)
    best: dict[str, ValueRange] = {}
    best_count = search.count_violations(best)
    for trial in search.list_trials() if best_count else ():
        if not best_count or search.evaluation_count > _MAX_EVALUATION_COUNT:
            break
        if (count := search.count_violations(best | trial)) < best_count:
            best, best_count = best | trial, count
    # An input keeps its default values unless a range is needed for it.
    for name in list(best) if search.evaluation_count <= _MAX_EVALUATION_COUNT else ():
        if search.count_violations(others := {k: v for k, v in best.items() if k != name}) <= best_count:
            best = others
    return best


def _list_formulas(node: Node) -> list[Formula]:
    return list(filter(None, (node.op.formula if isinstance(node.op, Elementwise) else None, node.epilogue)))


class _RangeSearch:
    def __init__(self, graph: Graph, arrays: Mapping[str, Array], names: Sequence[str]) -> None:
        self._graph, self._arrays, self._names = graph, arrays, set(names)
        self.evaluation_count = self._violation_count = 0
        self._constants: dict[str, Array | None] = {}
        needed: set[str] = set()
        for node in reversed(graph.nodes.values()):
            steps = (step for formula in _list_formulas(node) for step in formula.steps)
            if node.id in needed or any(step.function in _PARTIAL_FUNCTIONS for step in steps):
                needed.update((node.id, *node.inputs))
        self._nodes = [node for node in graph if node.id in needed and not isinstance(node.op, Constant)]

    def list_trials(self) -> Iterator[dict[str, ValueRange]]:
        """Yield one range for all float inputs, and then ranges for one input at a time."""
        inputs = [node.op for node in self._nodes if isinstance(node.op, Input) and node.op.name in self._names]
        probes = (probe for probe in self._constants.values() if probe is not None and np.isfinite(probe[0]))
        scalars = sorted({float(probe[0]) for probe in probes if (probe == probe[0]).all()}, key=abs)
        ranges = [*_POSITIVE_RANGES, *((center - 0.4, center + 0.4) for center in scalars[:8])]
        ranges = [signed for low, high in ranges for signed in ((low, high), (-high, -low))]
        for value_range in ranges:
            yield {op.name: value_range for op in inputs if is_float(op.type.dtype)}
        for op in inputs * 2:
            yield from (
                {op.name: value_range} for value_range in (ranges if is_float(op.type.dtype) else _INTEGER_RANGES)
            )

    def count_violations(self, ranges: Mapping[str, ValueRange]) -> int:
        """Return the number of probe values that leave a domain or overflow."""
        self._violation_count = 0
        probes: dict[str, Array] = {}
        count_limit = self.evaluation_count + _MAX_NODE_COUNT
        with np.errstate(all="ignore"):
            for node in self._nodes:
                if isinstance(node.op, Input):
                    probes[node.id] = self._create_input_probe(node.op, ranges.get(node.op.name), len(probes))
                elif self.evaluation_count >= count_limit:
                    break
                elif not probes.keys().isdisjoint(node.inputs) and (probe := self._evaluate(node, probes)) is not None:
                    probes[node.id] = probe
                    self.evaluation_count += 1
        return self._violation_count

    def _create_input_probe(self, op: Input, value_range: ValueRange | None, seed: int) -> Array:
        if op.name in self._names and is_float(op.type.dtype):
            value_range = value_range or _DEFAULT_RANGE
        if value_range is None:
            return _sample_array(self._arrays[op.name])
        values = np.random.default_rng(seed).permutation(np.linspace(*value_range, _PROBE_SIZE))
        return values.astype(DTYPES[op.type.dtype])

    def _get_constant_probe(self, node: Node) -> Array | None:
        if node.id not in self._constants and isinstance(node.op, Constant):
            is_small = (
                node.op.weight.is_in_memory or dims.estimate_size(node.type.element_count) <= MAX_IN_MEMORY_ELEMENTS
            )
            try:
                self._constants[node.id] = _sample_array(node.op.weight.load()) if is_small else None
            except ModelError:
                self._constants[node.id] = None
        return self._constants.get(node.id)

    def _evaluate(self, node: Node, probes: Mapping[str, Array]) -> Array | None:
        """Return None where the node's values do not follow from the ranges of the inputs in any simple way."""
        args = [probes.get(source, self._get_constant_probe(self._graph[source])) for source in node.inputs]
        operands, extras = args[: len(node.operands)], args[len(node.operands) :]
        result = self._evaluate_op(node, operands)
        return self._evaluate_formula(node.epilogue, [result, *extras]) if node.epilogue else result

    def _evaluate_op(self, node: Node, operands: Sequence[Array | None]) -> Array | None:
        op, known = node.op, [operand for operand in operands if operand is not None]
        if isinstance(op, Elementwise):
            return self._evaluate_formula(op.formula, operands)
        if isinstance(op, Softmax):
            return np.linspace(1e-6, 1, _PROBE_SIZE, dtype=np.float32)
        if isinstance(op, Concat):
            return _sample_array(np.concatenate(known)) if known else None
        if not operands or (first := operands[0]) is None:
            return None
        if op.category in ("convolution", "matrix"):
            return np.roll(first, 1) * known[1] if len(known) == len(operands) == 2 else None
        if op.category == "pool":
            # Each value moves to another position, so that `x - mean(x)` is not taken for 0.
            shape = self._graph[node.inputs[0]].type.shape
            axes = op.axes if isinstance(op, Reduce) and op.kind == "sum" else ()
            term_count = dims.estimate_size(dims.product(shape[axis] for axis in axes))
            return (np.roll(first, 1) * float(term_count)).astype(first.dtype)
        return first if op.category in ("movement", "lookup") and node.type.dtype[0] == first.dtype.kind else None

    def _evaluate_formula(self, formula: Formula, operands: Sequence[Array | None]) -> Array | None:
        def evaluate_step(step: FormulaStep, args: list[Array | None]) -> Array | None:
            known = [arg for arg in args if arg is not None]
            if step.function in _DIVISIONS and args[-1] is not None and not is_float(step.dtype):
                self._violation_count += int(np.count_nonzero(args[-1] == 0))
            if len(known) < len(args):
                return None
            result = Formula.from_function(step.function, len(args), step.dtype).evaluate(known)
            self._violation_count += int(np.count_nonzero(np.isfinite(known).all(0) & ~np.isfinite(result)))
            return result

        result: Array | None = formula.fold_steps(operands, evaluate_step)
        return result


def _sample_array(array: Array) -> Array:
    """Return _PROBE_SIZE elements, spread evenly over `array`."""
    if not array.size:
        return np.ones(_PROBE_SIZE, array.dtype)
    return array.flat[np.linspace(0, array.size - 1, _PROBE_SIZE).round().astype(int)]
