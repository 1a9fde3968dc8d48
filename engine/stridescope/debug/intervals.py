"""Verification of one node's result by interval arithmetic.

Each rounding error widens an interval. A discontinuous function maps an interval to more than one value only if the
interval contains a threshold, so a flip is accepted exactly where rounding can cause it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stridescope.debug.error_metrics import (
    F16_TOLERANCE,
    F32_TOLERANCE,
    CheckResult,
    compute_differences,
    compute_errors,
    describe_mismatch,
    describe_shape_mismatch,
)
from stridescope.debug.records import NON_FINITE_ERROR
from stridescope.debug.rounding import F16_ROUNDOFF, compute_op_radius, compute_step_radius, is_exact
from stridescope.ir.formula import Formula, FormulaStep, promote_to_f32
from stridescope.ir.graph import Node
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array
from stridescope.ops.elementwise import Elementwise

_NEGLIGIBLE_ERROR = 2e-6
"""Elements with a smaller relative error pass without an interval, which saves most of the work."""
_F16_SUBNORMAL_SPACING = 2.0**-24


class Interval(NamedTuple):
    value: Array
    """The reference's result."""
    low: Array
    high: Array

    @staticmethod
    def from_radius(value: Array, radius: Array | None = None) -> "Interval":
        if radius is None:
            return Interval(value, value, value)
        wide = promote_to_f32(value)
        return Interval(wide, (wide - radius).astype(wide.dtype), (wide + radius).astype(wide.dtype))


def check_node(node: Node, inputs: Sequence[Array], actual: Array, sizes: SymbolBindings) -> CheckResult:
    """Compare `actual` with the node's numpy reference on `inputs`.

    The error of an element is `|actual - expected| / (|expected| + radius / tolerance)`, where `radius` bounds its
    rounding error. It passes if that is at most the tolerance of its dtype. Where the radius is 0, it must be exact.
    """
    op, operand_count = node.op.bind_symbols(sizes), len(node.operands)
    operands, extras = list(map(promote_to_f32, inputs[:operand_count])), inputs[operand_count:]
    with np.errstate(all="ignore"):
        result = op.evaluate(operands)
        expected = (node.epilogue.evaluate([result, *extras]) if node.epilogue else result).astype(actual.dtype)
        if expected.shape != actual.shape:
            return CheckResult(NON_FINITE_ERROR, describe_shape_mismatch(actual, expected))
        is_float = actual.dtype.kind == "f"
        errors = compute_errors(actual, expected, np.zeros((), np.float32)) if is_float else actual != expected
        is_selection = is_exact(op) and not node.epilogue and not isinstance(op, Elementwise)
        is_suspect = errors > (0 if is_selection else _NEGLIGIBLE_ERROR)
        if not is_suspect.any():
            return CheckResult(float(errors.max(initial=0)))

        def select_suspects(array: Array) -> Array:
            return np.broadcast_to(array, actual.shape)[is_suspect]

        if isinstance(op, Elementwise):
            interval = _evaluate_formula(
                op.formula, [Interval.from_radius(select_suspects(operand)) for operand in operands]
            )
        else:
            radius = compute_op_radius(op, operands, result)
            has_f16_epilogue = node.epilogue and node.epilogue.steps[0].dtype == "f16"
            if radius is not None and node.type.dtype == "f16" and has_f16_epilogue:
                # A model that is itself in f16 may round here, where a fused kernel does not.
                radius = radius + F16_ROUNDOFF * np.abs(result)
            interval = Interval.from_radius(
                select_suspects(result), None if radius is None else select_suspects(radius)
            )
        if node.epilogue:
            interval = _evaluate_formula(
                node.epilogue, [interval, *(Interval.from_radius(select_suspects(x)) for x in extras)]
            )
        excess = np.zeros(actual.shape, np.float32)
        if is_float:
            errors[is_suspect], excess[is_suspect] = _compare_floats(
                select_suspects(actual), select_suspects(expected), interval
            )
            return CheckResult(float(errors.max()), describe_mismatch(actual, expected, excess))
        excess[is_suspect] = (select_suspects(actual) < interval.low) | (select_suspects(actual) > interval.high)
        return CheckResult(float(excess.mean()), describe_mismatch(actual, expected, excess))


def _compare_floats(actual: Array, expected: Array, interval: Interval) -> tuple[Array, Array]:
    """Return each element's error, and the same with 0 where it passes."""
    is_f16 = actual.dtype == np.float16
    tolerance = F16_TOLERANCE if is_f16 else F32_TOLERANCE
    bound = np.where(actual < expected, interval.low, interval.high)
    is_inexact = interval.low < interval.high
    radius = compute_differences(bound, interval.value).astype(np.float64) + (_F16_SUBNORMAL_SPACING if is_f16 else 0)
    errors = compute_errors(actual, expected, np.where(np.isfinite(radius), radius / tolerance, 0))
    is_within = (interval.low.astype(actual.dtype) <= actual) & (actual <= interval.high.astype(actual.dtype))
    is_unbounded = np.isneginf(interval.low) & np.isposinf(interval.high)
    errors = np.where(is_unbounded | (is_within & (errors > tolerance)), 0, errors)
    return errors, np.where(errors > tolerance * (is_inexact | is_within), errors, 0)


def _evaluate_formula(formula: Formula, operands: Sequence[Interval]) -> Interval:
    interval: Interval = formula.fold_steps(operands, _evaluate_step)
    return interval


def _evaluate_step(step: FormulaStep, args: list[Interval]) -> Interval:
    """Every function is monotonic between its critical points, so the extremes are at those or at the bounds."""
    single_step = Formula.from_function(step.function, len(args), step.dtype)

    def evaluate_at(points: Sequence[Array]) -> Interval:
        result = single_step.evaluate(points)
        return Interval.from_radius(result, compute_step_radius(step, points, result))

    center = evaluate_at([arg.value for arg in args])
    # An argument that is repeated, as in `x == x`, takes the same value in both positions.
    inexact = {id(arg): arg for arg in args if arg.low is not arg.high}
    if not inexact:
        return center
    low, high, is_unbounded = center.low, center.high, np.zeros(center.value.shape, bool)
    for points in itertools.product(*(_list_points(step, arg, args) for arg in inexact.values())):
        chosen = dict(zip(inexact, points, strict=True))
        corner = evaluate_at([chosen.get(id(arg), arg.value) for arg in args])
        low, high = np.fmin(low, corner.low), np.fmax(high, corner.high)
        is_unbounded |= np.isnan(corner.value) != np.isnan(center.value)
    if low.dtype.kind != "f":
        return Interval(center.value, low, high)
    if step.function in ("div", "reciprocal"):
        is_unbounded |= (args[-1].low < 0) & (args[-1].high > 0)
    elif step.function == "tan":
        is_unbounded |= np.cos(args[0].low) * np.cos(args[0].high) < 0
    elif step.function in ("mod", "fmod"):
        modulus = np.abs(args[1].value)
        wraps = high - low > modulus / 2
        low, high = np.where(wraps, -modulus * (low < 0), low), np.where(wraps, modulus * (high > 0), high)
    return Interval(center.value, np.where(is_unbounded, -np.inf, low), np.where(is_unbounded, np.inf, high))


def _list_points(step: FormulaStep, arg: Interval, args: Sequence[Interval]) -> list[Array]:
    points = [arg.low, arg.high]
    if step.function == "equal":
        points += [np.clip(other.low, arg.low, arg.high) for other in args if other is not arg]
    elif step.function in ("abs", "square", "nonzero", "mul", "pow") and arg.low.dtype.kind != "b":
        points.append(np.clip(np.zeros_like(arg.low), arg.low, arg.high))
    return points
