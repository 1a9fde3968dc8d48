"""Element-wise arithmetic: each function defined once, and formulas that compose them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.hashing import cache_hash
from stridescope.ir.types import BYTE_DTYPES, DTYPES, Array, is_float


@dataclass(frozen=True)
class ElementwiseFunction:
    title: str
    reference: Callable[..., Any]
    code: str
    """OpenCL C over `{0}`, `{1}`, ...; `{T}` is the scalar or vector result type. math.cl defines each `NAME_{T}`."""
    integer_code: str | None = None
    symbolic: Callable[..., Dim] | None = None
    """The function on size expressions, for shape arithmetic."""
    is_predicate: bool = False

    @property
    def arity(self) -> int:
        return sum(f"{{{index}}}" in self.code for index in range(3))


def compute_erf(x: Array) -> Array:
    values = np.ascontiguousarray(x, np.float64).reshape(-1)
    return np.fromiter(map(math.erf, values.data), np.float64, values.size).reshape(np.shape(x))


def _compute_power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return np.float_power(base, exponent)
    truncated_reciprocal = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, truncated_reciprocal, base ** np.maximum(exponent, 0))


def _compute_quotient(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_dims(a: Dim, b: Dim) -> Dim:
    # Integer division truncates, where // floors.
    signs = [1 - 2 * dims.less(size, 0) for size in (a, b)]
    return 0 if b == 0 else (a * signs[0]) // (b * signs[1]) * signs[0] * signs[1]


def _compute_sigmoid(x: Array) -> Array:
    power = np.exp(-np.abs(x))
    return np.where(x < 0, power, 1) / (1 + power)


def _compute_gelu_tanh(x: Array) -> Array:
    return x * _compute_sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def _quantize_values(dtype: str, x: Array, zero_point: Array) -> Array:
    """`zero_point` must be an integer within the range of `dtype`. NaN gives the lowest value."""
    limits = np.iinfo(DTYPES[dtype])
    return np.fmin(np.fmax(np.rint(x) + zero_point, limits.min), limits.max)


def _apply_to_python_integers(function: Callable[..., int]) -> Callable[..., Array]:
    """Return `function` for arrays of u64, with intermediate values that may exceed 64 bits."""
    return lambda *arrays: np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), np.uint64)


def _create_predicate(
    title: str, reference: Callable[..., Any], code: str, symbolic: Callable[..., Dim]
) -> ElementwiseFunction:
    return ElementwiseFunction(title, reference, code, symbolic=symbolic, is_predicate=True)


# Selections are written so that a NaN propagates, which fmax and fmin would prevent. An integer division by 0 or of
# the lowest value by -1 would trap on a CPU.
_WOULD_TRAP = "({1} == 0 || {1} + 1 == 0 && {1} < 0)"
_FLOORED_REMAINDER = "R == 0 ? nil : (R < 0) != ({1} < 0) ? R + {1} : R"
_IS_SHIFT_TOO_LARGE = "(ulong){1} >= 8 * sizeof({T})"
_BUILT_IN_NAMES = ("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "log1p", "expm1")
# Signed overflow is undefined in OpenCL C, so integer arithmetic is unsigned, and wraps at the width of the result.
FUNCTIONS: dict[str, ElementwiseFunction] = {
    "add": ElementwiseFunction("Add", np.add, "{0} + {1}", "(ulong){0} + {1}", operator.add),
    "sub": ElementwiseFunction("Sub", np.subtract, "{0} - {1}", "(ulong){0} - {1}", operator.sub),
    "mul": ElementwiseFunction("Mul", np.multiply, "{0} * {1}", "(ulong){0} * {1}", operator.mul),
    "div": ElementwiseFunction(
        "Div", _compute_quotient, "{0} / {1}", _WOULD_TRAP + " ? ({T})((ulong){0} * {1}) : {0} / {1}", _divide_dims
    ),
    "floor_div": ElementwiseFunction(
        "Div",
        np.floor_divide,
        "floor({0} / {1})",
        _WOULD_TRAP + " ? ({T})((ulong){0} * {1}) : {0} / {1} - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0))",
        lambda a, b: 0 if b == 0 else a // b,
    ),
    "pow": ElementwiseFunction("Pow", _compute_power, "pow({0}, {1})", "integer_power({0}, {1})"),
    "max": ElementwiseFunction(
        "Max", np.maximum, "{0} > {1} || {0} != {0} ? {0} : {1}", "{0} > {1} ? {0} : {1}", dims.maximum
    ),
    "min": ElementwiseFunction(
        "Min", np.minimum, "{0} < {1} || {0} != {0} ? {0} : {1}", "{0} < {1} ? {0} : {1}", dims.minimum
    ),
    "clip": ElementwiseFunction("Clip", np.clip, "({0} < {1} ? {1} : {0}) > {2} ? {2} : {0} < {1} ? {1} : {0}"),
    "neg": ElementwiseFunction("Neg", np.negative, "-{0}", "-(ulong){0}", operator.neg),
    "abs": ElementwiseFunction("Abs", np.abs, "fabs({0})", "abs({0})", lambda a: dims.maximum(a, -a)),
    "square": ElementwiseFunction("Square", np.square, "{0} * {0}", "(ulong){0} * {0}", lambda a: a * a),
    "cube": ElementwiseFunction("Cube", lambda x: x * x * x, "{0} * {0} * {0}", "(ulong){0} * {0} * {0}"),
    "square_high": ElementwiseFunction(
        "SquareHigh", _apply_to_python_integers(lambda x: x * x >> 64), "mul_hi({0}, {0})"
    ),
    "wide_sqrt": ElementwiseFunction(
        "Sqrt", _apply_to_python_integers(lambda low, high: math.isqrt(high << 64 | low)), "wide_sqrt({0}, {1})"
    ),
    "sqrt": ElementwiseFunction("Sqrt", np.sqrt, "sqrt({0})"),
    "reciprocal": ElementwiseFunction("Reciprocal", np.reciprocal, "1 / {0}"),
    "exp": ElementwiseFunction("Exp", np.exp, "exp_{T}({0})"),
    "log": ElementwiseFunction("Log", np.log, "log({0})"),
    "sin": ElementwiseFunction("Sin", np.sin, "sin_{T}({0})"),
    "cos": ElementwiseFunction("Cos", np.cos, "cos_{T}({0})"),
    "tan": ElementwiseFunction("Tan", np.tan, "tan_{T}({0})"),
    "tanh": ElementwiseFunction("Tanh", np.tanh, "tanh_{T}({0})"),
    "erf": ElementwiseFunction("Erf", compute_erf, "erf_{T}({0})"),
    "floor": ElementwiseFunction("Floor", np.floor, "floor({0})"),
    "ceil": ElementwiseFunction("Ceil", np.ceil, "ceil({0})"),
    "round": ElementwiseFunction("Round", np.rint, "rint({0})"),
    "sign": ElementwiseFunction("Sign", np.sign, "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}"),
    "fmod": ElementwiseFunction(
        "Mod", np.fmod, "fmod({0}, {1})", _WOULD_TRAP + " ? 0 : {0} % {1}", lambda a, b: a - _divide_dims(a, b) * b
    ),
    "mod": ElementwiseFunction(
        "Mod",
        np.mod,
        _FLOORED_REMAINDER.replace("R", "fmod({0}, {1})").replace("nil", "copysign(({T})0, {1})"),
        _WOULD_TRAP + " ? 0 : " + _FLOORED_REMAINDER.replace("nil", "0").replace("R", "{0} % {1}"),
        lambda a, b: 0 if b == 0 else a % b,
    ),
    **{name: ElementwiseFunction(name.title(), getattr(np, name), name + "({0})") for name in _BUILT_IN_NAMES},
    "atan2": ElementwiseFunction("Atan2", np.arctan2, "atan2({0}, {1})"),
    "softplus": ElementwiseFunction(
        "Softplus", lambda x: np.logaddexp(x, 0), "fmax({0}, ({T})0) + log1p(nonpositive_exp_{T}(-fabs({0})))"
    ),
    "hard_sigmoid": ElementwiseFunction(
        "HardSigmoid",
        lambda x: np.clip(0.2 * x + 0.5, 0, 1),
        "{0} < -2.5f ? ({T})0 : {0} > 2.5f ? ({T})1 : {0} / 5 + 0.5f",
    ),
    "affine": ElementwiseFunction("Affine", lambda x, alpha, beta: alpha * x + beta, "{1} * {0} + {2}"),
    "clipped_affine": ElementwiseFunction(
        "HardSigmoid",
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        "{1} * {0} + {2} < 0 ? ({T})0 : {1} * {0} + {2} > 1 ? ({T})1 : {1} * {0} + {2}",
    ),
    "scaled_tanh": ElementwiseFunction(
        "ScaledTanh", lambda x, alpha, beta: alpha * np.tanh(beta * x), "{1} * tanh_{T}({2} * {0})"
    ),
    "elu": ElementwiseFunction(
        "Elu", lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), "{0} < 0 ? {1} * expm1({0}) : {0}"
    ),
    "thresholded_relu": ElementwiseFunction(
        "ThresholdedRelu", lambda x, alpha: np.where(x > alpha, x, 0), "{0} > {1} ? {0} : ({T})0"
    ),
    "softsign": ElementwiseFunction("Softsign", lambda x: x / (1 + np.abs(x)), "{0} / (1 + fabs({0}))"),
    "bit_and": ElementwiseFunction("BitwiseAnd", np.bitwise_and, "{0} & {1}"),
    "bit_or": ElementwiseFunction("BitwiseOr", np.bitwise_or, "{0} | {1}"),
    "bit_xor": ElementwiseFunction("BitwiseXor", np.bitwise_xor, "{0} ^ {1}"),
    "bit_not": ElementwiseFunction("BitwiseNot", np.invert, "~{0}"),
    # OpenCL takes a shift modulo the width, where ONNX shifts everything out.
    "shift_left": ElementwiseFunction("BitShift", np.left_shift, _IS_SHIFT_TOO_LARGE + " ? 0 : (ulong){0} << {1}"),
    "shift_right": ElementwiseFunction(
        "BitShift", np.right_shift, _IS_SHIFT_TOO_LARGE + " ? ({0} < 0 ? -1 : 0) : {0} >> {1}"
    ),
    "to_bits": ElementwiseFunction("BitCast", lambda x: x.view(np.uint32), "as_uint({0})"),
    "from_bits": ElementwiseFunction("BitCast", lambda x: x.view(np.float32), "as_float({0})"),
    "relu": ElementwiseFunction("Relu", lambda x: np.maximum(x, 0), "{0} < 0 ? ({T})0 : {0}"),
    "prelu": ElementwiseFunction("PRelu", lambda x, slope: np.where(x < 0, x * slope, x), "{0} < 0 ? {0} * {1} : {0}"),
    "sigmoid": ElementwiseFunction("Sigmoid", _compute_sigmoid, "sigmoid_{T}({0})"),
    "silu": ElementwiseFunction("SiLU", lambda x: x * _compute_sigmoid(x), "{0} * sigmoid_{T}({0})"),
    "gelu": ElementwiseFunction("GELU", lambda x: 0.5 * x * (1 + compute_erf(x * 0.5**0.5)), "gelu_{T}({0})"),
    "gelu_tanh": ElementwiseFunction("GELU", _compute_gelu_tanh, "gelu_tanh_{T}({0})"),
    **{
        f"quantize_{dtype}": ElementwiseFunction("Quantize", partial(_quantize_values, dtype), "quantize_{T}({0}, {1})")
        for dtype in BYTE_DTYPES
    },
    "identity": ElementwiseFunction("Identity", np.asarray, "{0}", symbolic=lambda a: a),
    "cast": ElementwiseFunction("Cast", np.asarray, "({T}){0}", symbolic=lambda a: a),
    "where": ElementwiseFunction("Where", np.where, "{0} ? {1} : {2}", symbolic=dims.select),
    "nonzero": _create_predicate("Cast", lambda x: x != 0, "{0} != 0", lambda a: 1 - dims.equal(a, 0)),
    "equal": _create_predicate("Equal", np.equal, "{0} == {1}", dims.equal),
    "less": _create_predicate("Less", np.less, "{0} < {1}", dims.less),
    "greater": _create_predicate("Greater", np.greater, "{0} > {1}", lambda a, b: dims.less(b, a)),
    "less_equal": _create_predicate("LessOrEqual", np.less_equal, "{0} <= {1}", lambda a, b: 1 - dims.less(b, a)),
    "greater_equal": _create_predicate(
        "GreaterOrEqual", np.greater_equal, "{0} >= {1}", lambda a, b: 1 - dims.less(a, b)
    ),
    "and": _create_predicate("And", np.logical_and, "{0} && {1}", lambda a, b: dims.all_of([a, b])),
    "or": _create_predicate("Or", np.logical_or, "{0} || {1}", lambda a, b: dims.any_of([a, b])),
    "xor": _create_predicate("Xor", np.logical_xor, "!{0} != !{1}", lambda a, b: 1 - dims.equal(a, b)),
    "not": _create_predicate("Not", np.logical_not, "!{0}", lambda a: 1 - a),
}


@dataclass(frozen=True)
class FormulaStep:
    function: str
    args: tuple[int, ...]
    """`~k` is operand k; any other number is the result of that step."""
    dtype: str

    def emit_expression(self, args: Sequence[str], result_type: str) -> str:
        function = FUNCTIONS[self.function]
        text = function.code if is_float(self.dtype) else function.integer_code or function.code
        return text.format(*args, T=result_type)


@cache_hash
@dataclass(frozen=True)
class Formula:
    """Steps over `arity` operands. The last step is the result."""

    arity: int
    steps: tuple[FormulaStep, ...]

    @staticmethod
    def from_function(function: str, arity: int, dtype: str) -> "Formula":
        return Formula(arity, (FormulaStep(function, tuple(~index for index in range(arity)), dtype),))

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype

    @property
    def titles(self) -> list[str]:
        return [FUNCTIONS[step.function].title for step in self.steps]

    def evaluate(self, operands: Sequence[Array]) -> Array:
        def evaluate_step(step: FormulaStep, args: list[Array]) -> Array:
            result = FUNCTIONS[step.function].reference(*map(promote_to_f32, args))
            return np.asarray(result).astype(DTYPES[step.dtype], copy=False)

        return self.fold_steps(operands, evaluate_step)

    def fold_steps(self, operands: Sequence[Any], compute: Callable[[FormulaStep, list[Any]], Any]) -> Any:
        results: list[Any] = []
        for step in self.steps:
            results.append(compute(step, [operands[~arg] if arg < 0 else results[arg] for arg in step.args]))
        return results[-1]

    def remap_operands(self, names: Sequence[str], operand_names: Sequence[str]) -> "Formula":
        """Return the same formula, reading its operands `names` from their positions in `operand_names`."""
        return self._splice_steps((), [~operand_names.index(name) for name in names], len(operand_names))

    def inline_producer(
        self, names: Sequence[str], name: str, producer: "Formula", producer_operand_names: Sequence[str]
    ) -> tuple["Formula", list[str]]:
        """Return a formula in which `producer` computes the operand `name`, and the names of its operands."""
        operand_names = list(dict.fromkeys([*producer_operand_names, *(other for other in names if other != name)]))
        slots = [len(producer.steps) - 1 if other == name else ~operand_names.index(other) for other in names]
        return self._splice_steps(
            producer.remap_operands(producer_operand_names, operand_names).steps, slots, len(operand_names)
        ), operand_names

    def _splice_steps(self, prefix_steps: tuple[FormulaStep, ...], slots: Sequence[int], arity: int) -> "Formula":
        shifted_steps = (
            FormulaStep(
                step.function,
                tuple(slots[~arg] if arg < 0 else arg + len(prefix_steps) for arg in step.args),
                step.dtype,
            )
            for step in self.steps
        )
        return Formula(arity, (*prefix_steps, *shifted_steps))

    def __str__(self) -> str:
        lines: list[str] = []

        def format_step(step: FormulaStep, args: list[str]) -> str:
            lines.append(f"t{len(lines)} = {step.function}({', '.join(args)})")
            return f"t{len(lines) - 1}"

        self.fold_steps([f"x{index}" for index in range(self.arity)], format_step)
        return "; ".join(lines)


def promote_to_f32(array: Array) -> Array:
    """Convert f16 to f32, because f16 is only a storage type. Other dtypes are unchanged."""
    return array.astype(np.float32) if array.dtype == np.float16 else array
