"""Searches for a small set of layers that reaches a target SQNR when it is kept in float."""

from collections.abc import Sequence

from stridescope.accuracy.layers import Layer
from stridescope.accuracy.sensitivity import LayerSet, MixedPrecisionEvaluator
from stridescope.messages import ProgressGenerator

_LABEL = "Choosing layers"


def select_float_layers(
    evaluator: MixedPrecisionEvaluator, ranked_layers: Sequence[Layer], target_db: float
) -> ProgressGenerator[LayerSet]:
    """Return layers that reach `target_db`, and of which none can be left quantized.

    Args:
        evaluator: Measures each set that is tried.
        ranked_layers: All layers, by descending gain. Together they must reach the target.
        target_db: The SQNR to reach at the output.
    """
    selected = yield from _find_shortest_prefix(evaluator, ranked_layers, target_db)
    if len(selected) > 1:
        # A gain is small while a worse layer hides it, and is blurred by the rounding of later layers. The noise of a
        # layer that is quantized alone has neither problem.
        _, *sqnrs_db = yield from evaluator.measure_variants(
            frozenset(ranked_layers), ranked_layers, "Isolating layers"
        )
        by_noise = sorted(ranked_layers, key=dict(zip(ranked_layers, sqnrs_db, strict=True)).__getitem__)
        selected = min((yield from _find_shortest_prefix(evaluator, by_noise, target_db)), selected, key=len)
    while selected[1:]:
        _, *sqnrs_db = yield from evaluator.measure_variants(frozenset(selected), selected, _LABEL)
        removable = sorted((-sqnr_db, index) for index, sqnr_db in enumerate(sqnrs_db) if sqnr_db >= target_db)
        if not removable:
            break
        remaining = frozenset(selected)
        for _, index in removable:
            if (yield from evaluator.measure_sqnr(remaining - {selected[index]}, _LABEL)) >= target_db:
                remaining -= {selected[index]}
        selected = [layer for layer in selected if layer in remaining]
    return frozenset(selected)


def _find_shortest_prefix(
    evaluator: MixedPrecisionEvaluator, layers: Sequence[Layer], target_db: float
) -> ProgressGenerator[list[Layer]]:
    """An exponential search, since the answer is usually short."""
    failing_count, passing_count = -1, len(layers)
    while passing_count - failing_count > 1:
        count = min(max(2 * failing_count, failing_count + 1), (failing_count + passing_count) // 2)
        if (yield from evaluator.measure_sqnr(frozenset(layers[:count]), _LABEL)) >= target_db:
            passing_count = count
        else:
            failing_count = count
    return list(layers[:passing_count])
