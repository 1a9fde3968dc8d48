"""Bounds on the rounding error of a correct implementation, for each element of each op's result.

A bound depends only on the operands that the element is computed from, so other elements cannot loosen it.
"""

import math
from collections.abc import Sequence

import numpy as np

from stridescope.ir.formula import FUNCTIONS, FormulaStep, promote_to_f32
from stridescope.ir.op import Op
from stridescope.ir.types import Array, is_float
from stridescope.ops.group_norm import ChannelMoments, GroupNorm
from stridescope.ops.lines import Accumulate, Recurrent, Scatter
from stridescope.ops.products import Attention, MatMul, NormalizedMatMul
from stridescope.ops.quantized import IntegerAveragePool, PackedMatMul
from stridescope.ops.rows import LogSoftmax, Normalize, Reduce, Softmax
from stridescope.ops.windows import Pool, Resize
from stridescope.ops.winograd import WinogradConv

F32_ROUNDOFF, F16_ROUNDOFF = 2.0**-24, 2.0**-11
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_ULP_COUNT = 32
"""The allowance for a library function or a short sum, in units of roundoff."""
_MAX_PEAK = 2.0**9
"""Keeps masks and outliers from adding more than 2.5e-4 to the bound of other elements."""
_EXACT_FUNCTIONS = frozenset(
    ("max", "min", "clip", "neg", "abs", "floor", "ceil", "round", "sign", "relu", "identity", "where", "from_bits")
)
_ARITHMETIC_FUNCTIONS = frozenset(
    ("add", "sub", "mul", "div", "square", "cube", "sqrt", "reciprocal", "cast", "prelu", "fmod", "mod", "floor_div")
)
_CANCELING_FUNCTIONS = frozenset(("sigmoid", "hard_sigmoid", "softplus", "expm1", "silu", "gelu", "gelu_tanh"))
"""Commonly computed by adding or subtracting 1, which makes their error absolute."""


def evaluate_step(step: FormulaStep, args: Sequence[Array]) -> Array:
    function = FUNCTIONS[step.function].reference
    return np.asarray(function(*(arg.astype(np.float64) if arg.dtype.kind == "f" else arg for arg in args)))


def compute_step_radius(step: FormulaStep, args: Sequence[Array], result: Array) -> Array | None:
    """Return the error bound of `result`, which `step` computed from exact `args`. None if the step is exact."""
    if not is_float(step.dtype) or step.function in _EXACT_FUNCTIONS:
        return None
    magnitude = np.abs(result, dtype=np.promote_types(result.dtype, np.float32))
    roundoff = 2.0**-53 if step.dtype == "f64" else F32_ROUNDOFF
    storage_error = 2 * F16_ROUNDOFF * magnitude + 2.0**-24 if step.dtype == "f16" else 0
    if step.function in _ARITHMETIC_FUNCTIONS:
        radius = 4 * roundoff * magnitude + storage_error
        if step.function in ("add", "sub"):
            # A mask absorbs its addend, and the error is then that addend.
            radius = np.minimum(radius, 2 * np.minimum(np.abs(args[0]), np.abs(args[1])))
        return _replace_non_finite(np.where(evaluate_step(step, args) == result, 0, radius))
    ulp_count: Array | int = _ULP_COUNT
    if step.function in ("exp", "pow", "sinh", "cosh"):
        ulp_count = _ULP_COUNT + 2 * np.abs(np.log(magnitude + _SMALLEST_NORMAL))
    radius = ulp_count * roundoff * magnitude + storage_error
    if step.function in _CANCELING_FUNCTIONS:
        radius = radius + 8 * roundoff * np.minimum(np.abs(args[0]), 16)
    return _replace_non_finite(radius)


def is_exact(op: Op) -> bool:
    """Whether the op only selects among its operands' elements. For Elementwise, see `compute_step_radius`."""
    match op:
        case Reduce() | Pool():
            return op.kind in ("max", "min")
        case Resize():
            return op.mode == "nearest"
        case Scatter():
            return op.function not in ("add", "mul")
    return op.category not in ("convolution", "matrix", "normalise", "pool")


def compute_op_radius(op: Op, operands: Sequence[Array], result: Array) -> Array | None:
    """Return the error bound of `result`, which `op` computed from exact `operands`. None if the op is exact."""
    if result.dtype.kind != "f" or not result.size or is_exact(op):
        return None
    roundoff = 2.0**-53 if result.dtype == np.float64 else F32_ROUNDOFF
    with np.errstate(all="ignore"):
        return _replace_non_finite(roundoff * _count_roundoffs(op, operands, np.abs(result)))


def estimate_opaque_radius(result: Array) -> Array | None:
    """For an algorithm that is not known, such as a host op's or an oracle's. An FFT errs relative to its peak."""
    if result.dtype.kind != "f" or not result.size:
        return None
    magnitude = _replace_non_finite(np.abs(promote_to_f32(result)))
    return 8 * F32_ROUNDOFF * (magnitude + min(float(magnitude.max()), _MAX_PEAK))


def _count_roundoffs(op: Op, operands: Sequence[Array], magnitude: Array) -> Array:
    x = operands[0]
    match op:
        case Softmax():
            exponent = np.abs(np.log(magnitude + _SMALLEST_NORMAL))
            count = _ULP_COUNT + _count_sum_roundoffs(_get_row_length(x, op.axes)) + 4 * exponent
            return count * magnitude + 4 * _SMALLEST_NORMAL / F32_ROUNDOFF * np.isfinite(x)
        case LogSoftmax():
            return 8 * magnitude + _ULP_COUNT + _count_sum_roundoffs(_get_row_length(x, op.axes))
        case Normalize():
            return _count_normalization_roundoffs(op, x, magnitude)
        case NormalizedMatMul():
            product_count = _count_roundoffs(MatMul(), [op.normalize_rows(promote_to_f32(x)), operands[1]], magnitude)
            return product_count + (8 + _count_sum_roundoffs(x.shape[-1])) * magnitude
        case ChannelMoments():
            count = _ULP_COUNT + _count_sum_roundoffs(math.prod(x.shape[2:]) // op.part_count)
            mean_error = count * op.evaluate([np.abs(x)])[:, 0]
            return np.stack([mean_error, count * magnitude[:, 1] + F32_ROUNDOFF * mean_error**2], 1)
        case GroupNorm():
            mean_magnitude, scale = op.merge_moments(x, np.abs(operands[1]))[0], op.merge_moments(x, operands[1])[1]
            count = _ULP_COUNT + _count_sum_roundoffs(operands[1][0, 0].size // op.group_count)
            return count * (magnitude + (mean_magnitude * scale).astype(magnitude.dtype))
        case Attention():
            return _count_attention_roundoffs(op, *operands)
        case IntegerAveragePool():
            return 4 * magnitude
        case PackedMatMul():
            return _count_roundoffs(MatMul(), [x, op.dequantize_weights(*operands[1:]).T], magnitude)
        case Recurrent():
            return _estimate_recurrent_roundoffs(op, operands)
        case WinogradConv():
            # Its transforms multiply each pixel of the receptive field by every tap of the filter.
            filters = np.abs(operands[2])
            largest_taps = np.broadcast_to(filters.max((2, 3), keepdims=True), filters.shape)
            absolute_sum = op.evaluate([np.abs(x), operands[1], largest_taps])
            return _ULP_COUNT * absolute_sum + _count_sum_roundoffs(filters[0].size) * magnitude
        case Resize():
            return (_ULP_COUNT + 4 * max(x.shape)) * op.evaluate(
                [_dilate_maximum(np.abs(x), op.find_resized_axes(x.shape))]
            )
        case Reduce(kind="prod") | Accumulate(function="mul") | Scatter(function="mul"):
            return (_ULP_COUNT + _count_terms(op, operands, magnitude.size)) * magnitude
    absolute_sum = op.evaluate([np.abs(operand) if operand.dtype.kind == "f" else operand for operand in operands])
    count = _ULP_COUNT * absolute_sum + _count_sum_roundoffs(_count_terms(op, operands, magnitude.size)) * magnitude
    is_average = isinstance(op, Reduce | Pool) and op.kind != "sum"
    if not is_average and all(map(_is_integral, operands)):
        # Quantized ops rely on these sums being exact.
        return np.where(absolute_sum <= 2**24, 0, count)
    return count


def _count_terms(op: Op, operands: Sequence[Array], result_size: int) -> int:
    """Return the number of terms that one element of the result combines."""
    match op:
        case MatMul():
            return int(operands[0].shape[-1])
        case Accumulate():
            return int(operands[0].shape[op.axis])
        case Scatter():
            return int(operands[2].shape[op.axis])
        case Pool():
            return math.prod(op.window)
    if op.category == "convolution":
        return math.prod(operands[1].shape[1 - operands[0].ndim :])
    return operands[0].size // result_size


def _count_sum_roundoffs(term_count: int) -> float:
    """The errors of a sequential sum add up as a random walk."""
    return 4 * math.sqrt(term_count)


def _get_row_length(x: Array, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _count_normalization_roundoffs(op: Normalize, x: Array, magnitude: Array) -> Array:
    count = 8 + _count_sum_roundoffs(_get_row_length(x, op.axes))
    if not op.centres:
        return count * magnitude
    mean_error = np.abs(x).mean(op.axes, np.float64, keepdims=True)
    if op.scales:
        mean_error = mean_error / np.sqrt(x.var(op.axes, np.float64, keepdims=True) + op.epsilon)
    return count * (magnitude + mean_error.astype(x.dtype))


def _count_attention_roundoffs(op: Attention, queries: Array, keys: Array, values: Array, *mask: Array) -> Array:
    products = queries @ keys * op.scale
    scores = products + sum(mask)
    weights = _replace_non_finite(Softmax((scores.ndim - 1,)).evaluate([scores]))
    # A score that the mask absorbs entirely is the same in every implementation.
    is_absorbed = np.abs(products) * 4 < F32_ROUNDOFF * np.abs(scores)
    score_errors = _ULP_COUNT * abs(op.scale) * (np.abs(queries) @ np.abs(keys)) + 4 * np.abs(scores)
    weighted = weights * _replace_non_finite(np.where(is_absorbed, 0, score_errors))
    row_errors = weighted.sum(-1, keepdims=True) + _ULP_COUNT + _count_sum_roundoffs(keys.shape[-1])
    return (weighted + weights * row_errors + 4 * _SMALLEST_NORMAL / F32_ROUNDOFF * (weights > 0)) @ np.abs(values)


def _estimate_recurrent_roundoffs(op: Recurrent, operands: Sequence[Array]) -> Array:
    """A recurrence can amplify an error without bound, so its sensitivity to errors in the gates is measured."""
    gates, weights, *rest = operands
    result = op.evaluate(operands)
    gate_errors = _ULP_COUNT * F32_ROUNDOFF * (np.abs(gates) + np.abs(weights).sum(0) + 1)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], gates.dtype), (4, *gates.shape))
    deviations = [np.abs(op.evaluate([gates + sign * gate_errors, weights, *rest]) - result) for sign in signs]
    largest = np.max(deviations, axis=(0, -1))[..., None]
    return 2 * largest / F32_ROUNDOFF + _ULP_COUNT * np.abs(result)


def _dilate_maximum(x: Array, axes: Sequence[int]) -> Array:
    """Return the maximum over each element's neighbors, which an error in a coordinate can give a weight."""
    for axis in axes:
        indices = np.arange(x.shape[axis])
        x = np.maximum.reduce([x.take(indices + shift, axis, mode="clip") for shift in (-1, 0, 1)])
    return x


def _is_integral(array: Array) -> bool:
    sample = array.flat[:64]
    return np.array_equal(sample, np.rint(sample)) and np.array_equal(array, np.rint(array))


def _replace_non_finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)
