"""Comparing a run's outputs with the numpy reference and with an oracle."""

from collections.abc import Mapping

import numpy as np

from stridescope.debug.error_metrics import OUTPUT_TOLERANCE, compute_errors, has_no_finite_value
from stridescope.debug.provenance import compute_reference_values, get_output_sources
from stridescope.debug.simulation import RoundingSimulation
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator
from stridescope.plan import Plan


class OutputChecker:
    """Arrays are keyed by output name. A comparison returns a description for each output that fails it."""

    def __init__(self, plan: Plan, inputs: Mapping[str, Array], expected: Mapping[str, Array] | None = None) -> None:
        """`expected` has the outputs of the numpy reference, if the caller has computed them."""
        self._sources = get_output_sources(plan.get_graph_after("lower"))
        if expected is None:
            values = compute_reference_values(plan, inputs, self._sources.values())
            expected = {name: values[source] for name, source in self._sources.items()}
        self.expected = expected
        self._simulation = RoundingSimulation(
            plan, inputs, {self._sources[output_name]: value for output_name, value in expected.items()}
        )

    def find_discontinuity(self, name: str) -> str | None:
        """Return the first node at which a rounding error can change this output by a step."""
        return self._simulation.discontinuities.get(self._sources[name])

    def compare_with_reference(self, outputs: Mapping[str, Array]) -> ProgressGenerator[dict[str, str]]:
        if vacuous := [name for name in outputs if has_no_finite_value(self.expected[name])]:
            return dict.fromkeys(vacuous, "no element is finite")
        return (yield from self._find_mismatches(outputs, with_f16=True))

    def compare_with_oracle(
        self, outputs: Mapping[str, Array], oracle_outputs: Mapping[str, Array], may_be_f16: bool
    ) -> ProgressGenerator[dict[str, str]]:
        """`outputs` are known to agree with the reference, so the oracle has to agree with either.

        The reference stores nothing in f16, so a plan in f16 has the same tolerance against the oracle as one in f32.
        """
        differing = {name: value for name, value in oracle_outputs.items() if not _is_close(outputs[name], value)}
        mismatches = yield from self._find_mismatches(differing, with_f16=False, is_oracle=True)
        if may_be_f16 and self._simulation.has_f16:
            # f16 rounding errors cross too many thresholds to distinguish a flip from a fault.
            retried = {name: differing[name] for name in mismatches if not self.find_discontinuity(name)}
            for name in retried.keys() - (yield from self._find_mismatches(retried, with_f16=True)).keys():
                del mismatches[name]
        return mismatches

    def _find_mismatches(
        self, outputs: Mapping[str, Array], with_f16: bool, is_oracle: bool = False
    ) -> ProgressGenerator[dict[str, str]]:
        candidates = {name: (self._sources[name], value) for name, value in outputs.items()}
        check_results = yield from self._simulation.compare_values(candidates, with_f16, is_oracle=is_oracle)
        return {name: mismatch for name, (_, mismatch) in check_results.items() if mismatch}


def _is_close(actual: Array, expected: Array) -> bool:
    """Whether integers are equal, and each float agrees to within its own relative tolerance."""
    if actual.shape != expected.shape or actual.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return bool((compute_errors(actual, expected, np.zeros((), np.float32)) <= OUTPUT_TOLERANCE).all())
