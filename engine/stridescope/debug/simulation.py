"""Deciding whether rounding explains a difference that has accumulated over many nodes.

Worst-case bounds grow exponentially with depth, so the reference is rerun with random errors of the size that each
node can introduce (Monte Carlo arithmetic), and each element is compared with its own deviation over those samples.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import override

import numpy as np

from stridescope.debug.discontinuities import DiscontinuousTail, find_discontinuous_values, find_tail
from stridescope.debug.error_metrics import (
    F16_TOLERANCE,
    OUTPUT_TOLERANCE,
    CheckResult,
    compute_differences,
    compute_error,
    compute_errors,
    compute_scale,
    describe_mismatch,
    describe_shape_mismatch,
    is_mostly_wrong,
)
from stridescope.debug.provenance import Provenance
from stridescope.debug.rounding import F16_ROUNDOFF, compute_op_radius, compute_step_radius, estimate_opaque_radius
from stridescope.errors import StridescopeError
from stridescope.ir.formula import Formula, FormulaStep, promote_to_f32
from stridescope.ir.graph import Node
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.host import HostCall, Take
from stridescope.plan import Plan
from stridescope.runtime.binding import Binding
from stridescope.runtime.reference import ReferenceCursor, map_inputs_to_nodes

MAX_SAMPLE_COUNT = 24
_LATE_SAMPLE_COUNT = 2
_MARGIN = 6
"""The factor by which one element's difference may exceed its largest deviation in any sample."""
_MEAN_MARGIN = 2
"""The same for the mean error of a tensor."""
_MAX_MEDIAN_ERROR = 0.05
"""A continuous result with a larger median error is wrong even if rounding is the cause."""
_MAX_SCALE_PER_DEVIATION = 2**13
"""Limits an element's scale to the size of the terms that it is computed from, which its deviation reflects."""


@dataclass(frozen=True)
class RoundingNoise:
    """The rounding errors of one sample."""

    index: int
    node_ids: Collection[str] | None
    """The nodes that round. None stands for all."""
    f16_ids: Collection[str]
    """The values that are stored in f16."""
    is_antithetic: bool
    """Whether odd samples negate the errors of the sample before, so that one of the two crosses a near threshold."""

    def evaluate_node(self, node: Node, inputs: Sequence[Array], sizes: SymbolBindings) -> Array:
        if not self._is_included(node):
            return node.evaluate(inputs, sizes)

        def evaluate_step(step: FormulaStep, args: list[Array]) -> Array:
            result = Formula.from_function(step.function, len(args), step.dtype).evaluate(args)
            return self._perturb_value(node, result, compute_step_radius(step, args, result))

        with np.errstate(all="ignore"):
            if isinstance(node.op, Elementwise):
                result = node.op.formula.fold_steps(inputs, evaluate_step)
            else:
                op, operands = node.op.bind_symbols(sizes), list(map(promote_to_f32, inputs))
                result = op.evaluate(operands)
                if (radius := compute_op_radius(op, operands, result)) is not None:
                    # The bound of a sum is about 50 times its standard deviation.
                    result = self._perturb_value(node, result, radius / 4, by_position=True)
                    if node.type.dtype == "f16":
                        result = self._perturb_value(node, result, F16_ROUNDOFF * np.abs(result))
            return self.simulate_storage(node, np.asarray(result).astype(DTYPES[node.type.dtype], copy=False))

    def perturb_host_result(self, node: Node, result: Array) -> Array:
        if not self._is_included(node):
            return result
        with np.errstate(all="ignore"):
            return self._perturb_value(node, result, estimate_opaque_radius(result), by_position=True)

    def _is_included(self, node: Node) -> bool:
        return self.node_ids is None or node.id in self.node_ids

    def simulate_storage(self, node: Node, value: Array) -> Array:
        if node.id not in self.f16_ids or value.dtype != np.float32:
            return value
        with np.errstate(all="ignore"):
            magnitude = np.abs(value)
            radius = np.maximum(F16_ROUNDOFF * magnitude, np.minimum(magnitude, np.float32(2.0**-25)))
            return self._perturb_value(node, value, radius)

    def _perturb_value(self, node: Node, value: Array, radius: Array | None, by_position: bool = False) -> Array:
        """Equal values round equally, so the noise is a hash of the value, unless the error is that of a sum."""
        if radius is None:
            return value
        pair, is_odd = divmod(self.index, 2) if self.is_antithetic else (self.index, 0)
        keys = np.arange(value.size, dtype=np.uint32) if by_position else value.astype(np.float32).ravel().view("u4")
        keys ^= np.uint32(zlib.crc32(f"{node.id} {pair}".encode()))
        for multiplier in (0x9E3779B1, 0x85EBCA6B):
            keys *= np.uint32(multiplier)
            keys ^= keys >> 15
        factors = keys.view(np.int32).astype(np.float32).reshape(value.shape) * np.float32((1 - 2 * is_odd) / 2**31)
        return np.where(np.isfinite(value), value + factors * radius, value).astype(value.dtype, copy=False)


class _NoisyCursor(ReferenceCursor):
    def __init__(self, binding: Binding, known_values: Mapping[str, Array], noise: RoundingNoise) -> None:
        super().__init__(binding, known_values)
        self._noise = noise

    @override
    def read_value(self, node_id: str) -> Array:
        if node_id not in self.values and isinstance(self.graph[node_id].op, Constant):
            self.values[node_id] = self._noise.simulate_storage(self.graph[node_id], super().read_value(node_id))
        return self.values[node_id]

    @override
    def _run_node(self, node: Node, host_value: Array | None) -> None:
        producer = self.graph[node.inputs[0]] if isinstance(node.op, Take) else node
        if host_value is not None and isinstance(producer.op, HostCall):
            super()._run_node(node, self._noise.perturb_host_result(node, host_value))
        elif host_value is not None or isinstance(node.op, Input | Constant | Output):
            super()._run_node(node, host_value)
        else:
            inputs = list(map(self.read_value, node.inputs))
            self.values[node.id] = self._noise.evaluate_node(node, inputs, self.binding.sizes)


@dataclass
class _Candidate:
    """A value under test, and what the samples so far explain of its difference from the reference."""

    actual: Array
    expected: Array
    tolerance: float
    is_continuous: bool
    is_oracle: bool
    """Whether `actual` is an oracle's value, which a mismatch description then reports as the expected one."""
    deviation: Array = field(init=False)
    oracle_radius: Array = field(init=False)
    is_reproduced: Array = field(init=False)
    sample_mean_error: float = 0
    late_flip_count: int = 0
    """The elements that only the last samples have moved."""

    def __post_init__(self) -> None:
        radius = estimate_opaque_radius(self.expected) if self.is_oracle else None
        self.deviation = np.zeros(self.expected.shape, np.float32)
        if self.expected.dtype == np.float16:
            # The samples are rounded to f16 too, so they cannot show a deviation below one unit in the last place.
            self.tolerance = max(self.tolerance, F16_TOLERANCE)
            self.deviation += np.finfo(np.float16).smallest_subnormal
        self.oracle_radius = np.zeros((), np.float32) if radius is None else radius
        self.is_reproduced = np.asarray(self.actual == self.expected)
        if self.is_oracle and self.expected.dtype.kind == "f":
            # Engines write a mask as either minus infinity or the lowest finite value.
            self.is_reproduced |= np.maximum(self.actual, self.expected) <= np.finfo(self.expected.dtype).min

    @cached_property
    def scale(self) -> Array:
        return compute_scale(self.expected)

    def add_sample(self, sample: Array, tail: DiscontinuousTail, is_late: bool) -> None:
        """With a tail, `sample` already includes the margin, and only shows a deviation in its own direction."""
        if sample.shape != self.expected.shape:
            return
        if self.expected.dtype.kind != "f":
            self.is_reproduced |= sample == self.actual
            if not tail.has_selection:
                low, high = np.minimum(sample, self.expected), np.maximum(sample, self.expected)
                self.is_reproduced |= (low <= self.actual) & (self.actual <= high)
            return
        self.is_reproduced |= (sample == self.actual) | (np.isnan(sample) & np.isnan(self.actual))
        deviation = compute_differences(sample, self.expected)
        is_usable = np.isfinite(deviation)
        if tail.nodes:
            is_usable &= (sample < self.expected) == (self.actual < self.expected)
        if is_late and not self.is_continuous:
            self.late_flip_count += int(np.count_nonzero(is_usable & (deviation > 0) & (self.deviation == 0)))
        self.deviation = np.maximum(self.deviation, np.where(is_usable, deviation, 0) * (1 if tail.nodes else _MARGIN))
        errors = compute_errors(sample, self.expected, self.scale)
        self.sample_mean_error = max(self.sample_mean_error, float(np.minimum(errors, 1).mean()))

    def find_mismatch(self) -> str | None:
        actual, expected = self.actual, self.expected
        if expected.dtype.kind != "f":
            return self._describe_excess(~self.is_reproduced)
        with np.errstate(all="ignore"):
            scale = np.minimum(self.scale, _MAX_SCALE_PER_DEVIATION * self.deviation)
            errors = compute_errors(actual, expected, scale + (self.deviation + self.oracle_radius) / self.tolerance)
        excess = np.where(self.is_reproduced | (errors <= self.tolerance), 0, errors)
        if not self._are_unsampled_flips(excess != 0) and (mismatch := self._describe_excess(excess)):
            return mismatch
        errors = compute_errors(actual, expected, self.scale + self.oracle_radius / self.tolerance)
        mean_error = float(np.minimum(errors, 1).mean()) if errors.size else 0
        if mean_error > (limit := self.tolerance + _MEAN_MARGIN * self.sample_mean_error):
            finding = f"the mean error is {mean_error:.1e}, where rounding explains {limit:.1e}"
        elif self.is_continuous and is_mostly_wrong(actual, expected, limit := _MAX_MEDIAN_ERROR):
            finding = f"most elements have an error above {limit:g}"
        else:
            return None
        return f"{finding}: {self._describe_excess(np.where(errors > limit, errors, 0))}"

    def _are_unsampled_flips(self, is_unexplained: Array) -> bool:
        """While the last samples still flip new elements, another run flips some that no sample has."""
        if not 0 < np.count_nonzero(is_unexplained) <= self.late_flip_count:
            return False
        return bool((compute_differences(self.actual, self.expected)[is_unexplained] <= self.deviation.max()).all())

    def _describe_excess(self, excess: Array) -> str | None:
        if self.is_oracle:
            return describe_mismatch(self.expected, self.actual, excess)
        return describe_mismatch(self.actual, self.expected, excess)


class RoundingSimulation:
    """Compares values of the lowered graph's nodes, named by `expected`, with those reference values."""

    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[str, Array],
        expected: Mapping[str, Array],
        rounding_ids: Collection[str] | None = None,
    ) -> None:
        self._plan, self._inputs, self.expected, self._rounding_ids = plan, inputs, expected, rounding_ids
        self._graph = plan.get_graph_after("lower")
        self.discontinuities = find_discontinuous_values(self._graph)
        self._first_samples: dict[bool, dict[str, list[Array]]] = {}
        self._step_limit = 0
        self._sizes = SymbolBindings({})

    @property
    def has_f16(self) -> bool:
        return bool(self._f16_ids)

    def compare_values(
        self,
        values: Mapping[str, tuple[str, Array]],
        with_f16: bool = False,
        tolerance: float = OUTPUT_TOLERANCE,
        is_oracle: bool = False,
    ) -> ProgressGenerator[dict[str, CheckResult]]:
        """Sample until rounding explains every difference, or for MAX_SAMPLE_COUNT samples.

        Args:
            values: By arbitrary key, a lowered node's id and the value to compare with its reference value.
            with_f16: Whether to simulate the plan's storage of tensors and weights in f16 too.
            tolerance: The relative error that needs no explanation.
            is_oracle: Whether `values` are the expected ones, and the reference is under test.
        """
        mismatches: dict[str, str | None] = {}
        pending: dict[str, _Candidate] = {}
        for key, (name, value) in values.items():
            if value.shape != (expected := self.expected[name]).shape:
                mismatches[key] = describe_shape_mismatch(*((expected, value) if is_oracle else (value, expected)))
            else:
                pending[key] = _Candidate(value, expected, tolerance, name not in self.discontinuities, is_oracle)
        for index in range(MAX_SAMPLE_COUNT + 1):
            mismatches |= {key: candidate.find_mismatch() for key, candidate in pending.items()}
            pending = {key: candidate for key, candidate in pending.items() if mismatches[key]}
            if not pending or index == MAX_SAMPLE_COUNT:
                break
            yield ProgressMessage("Simulating rounding errors", index, MAX_SAMPLE_COUNT)
            samples = self._get_samples(index, with_f16 and self.has_f16)
            for key, candidate in pending.items():
                name, _ = values[key]
                for sample in samples.get(name, ()):
                    candidate.add_sample(sample, self._tails[name], index >= MAX_SAMPLE_COUNT - _LATE_SAMPLE_COUNT)
        return {
            key: CheckResult(compute_error(value, self.expected[name]), mismatches[key])
            for key, (name, value) in values.items()
        }

    @cached_property
    def _tails(self) -> dict[str, DiscontinuousTail]:
        return {name: find_tail(self._graph, name) for name in self.expected}

    @cached_property
    def _f16_ids(self) -> set[str]:
        graph, holds = self._plan.graph, Provenance(self._plan).lowered_ids
        narrowed = [node for node in graph if node.types and node.type.dtype == "f16"]
        stored = {holds.get(node.id, node.id) for node in narrowed}
        # Passes fold and merge weights, so a weight is found by the origin of the node that reads it.
        readers = (
            graph[user] for node in narrowed if isinstance(node.op, Constant) for user in graph.consumers[node.id]
        )
        origins = {origin for reader in readers for origin in reader.origin}
        for node in self._graph:
            if node.op.category in ("convolution", "matrix", "lookup") and not origins.isdisjoint(node.origin):
                stored.update(source for source in node.inputs[:2] if not isinstance(self._graph[source].op, Input))
        return stored

    @cached_property
    def _exact_tail_inputs(self) -> dict[str, Array]:
        return self._run_reference(None)

    def _get_samples(self, index: int, with_f16: bool) -> dict[str, list[Array]]:
        """The first sample decides most comparisons, so it is cached for later ones."""
        if index == 0 and with_f16 in self._first_samples:
            return self._first_samples[with_f16]
        noise = RoundingNoise(index, self._rounding_ids, self._f16_ids if with_f16 else (), bool(self.discontinuities))
        exact = (
            self._exact_tail_inputs
            if self._graph.body_node_ids or any(tail.nodes for tail in self._tails.values())
            else {}
        )
        try:
            values = self._run_reference(noise)
            samples = {
                name: self._evaluate_tail(tail, exact, values, noise) if tail.nodes else [values[name]]
                for name, tail in self._tails.items()
            }
        except (StridescopeError, TimeoutError):
            # A flip can put an index out of range, or keep a loop from converging. Such a sample explains nothing.
            samples = {}
        if index == 0:
            self._first_samples[with_f16] = samples
        return samples

    def _run_reference(self, noise: RoundingNoise | None) -> dict[str, Array]:
        """Return the inputs of every tail."""
        binding = Binding(self._graph, self._plan.bind_inputs(self._inputs).sizes)
        known_values = map_inputs_to_nodes(self._graph, self._inputs)
        cursor = (
            _NoisyCursor(binding, known_values, noise) if noise else ReferenceCursor(binding, known_values)
        ).seed_random_nodes()
        names = {name for tail in self._tails.values() for name in tail.inputs}
        values, step_count = {}, 0
        while node := cursor.next_node:
            cursor.step()
            if node.id in names:
                values[node.id] = cursor.read_value(node.id)
            cursor.release_inputs(node)
            step_count += 1
            if noise and 0 < self._step_limit < step_count:
                raise TimeoutError
        if noise is None:
            self._step_limit, self._sizes = 4 * step_count, cursor.binding.sizes
        return values | {name: cursor.read_value(name) for name in names - values.keys()}

    def _evaluate_tail(
        self, tail: DiscontinuousTail, exact: Mapping[str, Array], sample: Mapping[str, Array], noise: RoundingNoise
    ) -> list[Array]:
        """The margin is applied before the last discontinuity: after it, a margin would accept a whole step."""
        # Which of several nearly equal elements an index selects depends on the margin, so samples vary it.
        margin = _MARGIN / (1 + noise.index % 3) ** 2 if tail.has_selection else float(_MARGIN)
        results = []
        for factor in (margin, -margin):
            values = {name: _extrapolate_sample(exact[name], sample[name], factor) for name in tail.inputs}
            if any(values[name].shape != exact[name].shape for name in tail.inputs):
                break
            for node in tail.nodes:
                values[node.id] = noise.evaluate_node(node, [values[source] for source in node.inputs], self._sizes)
            results.append(values[tail.nodes[-1].id])
        return results


def _extrapolate_sample(exact: Array, sample: Array, factor: float) -> Array:
    if exact.dtype.kind != "f" or exact.shape != sample.shape:
        return sample
    with np.errstate(all="ignore"):
        deviation = promote_to_f32(sample) - exact
        return np.where(np.isfinite(deviation), exact + factor * deviation, sample).astype(exact.dtype)
