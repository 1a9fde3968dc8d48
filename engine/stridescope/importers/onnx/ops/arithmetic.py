"""ONNX's element-wise ops and reductions."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from stridescope.errors import ModelError
from stridescope.importers.onnx.dtypes import make_tensor_type
from stridescope.importers.onnx.ops.registry import OnnxOp, emit_onnx_op, register_converter
from stridescope.ir import dims
from stridescope.ir.formula import FUNCTIONS
from stridescope.ir.host_values import STRING
from stridescope.ir.types import DTYPES, TensorType, is_float, is_integer
from stridescope.lowering.composite import squeeze_axes
from stridescope.lowering.emit import Emitter, UnsupportedError, Value
from stridescope.lowering.integer_norm import compute_integer_norm
from stridescope.lowering.tensor_ops import reduce_axes

_DIRECT_FUNCTIONS = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "PRelu": "prelu", "Equal": "equal", "Less": "less",
    "Greater": "greater", "LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal", "And": "and", "Or": "or",
    "Xor": "xor", "Neg": "neg", "Abs": "abs", "Relu": "relu", "Not": "not", "Where": "where", "Sign": "sign",
}  # fmt: skip
_FLOAT_OPS = (
    "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Floor", "Ceil", "Sigmoid", "Tan", "Asin", "Acos",
    "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Log1p", "Expm1", "Round", "Softplus",
)  # fmt: skip
_BFLOAT16_MAX = float.fromhex("0x1.fep127")
_BITWISE_FUNCTIONS = {"BitwiseAnd": "bit_and", "BitwiseOr": "bit_or", "BitwiseXor": "bit_xor", "BitwiseNot": "bit_not"}


def _align_operand(emit: Emitter, op: OnnxOp, a: Value, b: Value) -> Value:
    """Reshape `b` so that numpy's broadcasting against `a` has the semantics of the op's opset."""
    if op.opset >= 7:
        return b
    if op.name == "PRelu":
        axis = 1 if b.rank == 1 and a.rank > 1 else None
    else:
        axis, broadcasts = op.get("axis"), op.get("broadcast")
        axis = axis if broadcasts else None
    if axis is None or b.type.element_count == 1:
        return b
    if (trailing_rank := a.rank - a.type.normalize_axis(axis) - b.rank) < 0:
        raise ModelError(f"its second input {b.type} does not fit its first input {a.type} at axis={axis}")
    return emit.reshape(b, (*b.shape, *[1] * trailing_rank))


@register_converter(*_DIRECT_FUNCTIONS, category="elementwise")
def _convert_direct_function(emit: Emitter, op: OnnxOp, *operands: Value) -> Value:
    function = _DIRECT_FUNCTIONS[op.name]
    if len(operands) != FUNCTIONS[function].arity or None in operands:
        raise ModelError(f"it takes {FUNCTIONS[function].arity} inputs")
    if len(operands) == 2:
        operands = operands[0], _align_operand(emit, op, *operands)
    if function == "where" and operands[0].dtype != "bool":
        raise ModelError(f"its condition must be bool, not {operands[0].dtype}")
    return emit.apply(function, *operands)


def _get_shift_function(op: OnnxOp) -> str:
    if (direction := op["direction"]) not in ("LEFT", "RIGHT"):
        raise ModelError(f"its attribute 'direction' = {direction!r:.80} is not one of [LEFT, RIGHT]")
    return f"shift_{direction.lower()}"


@register_converter(*_BITWISE_FUNCTIONS, "BitShift", category="elementwise")
def _convert_bitwise(emit: Emitter, op: OnnxOp, *operands: Value) -> Value:
    function = _BITWISE_FUNCTIONS.get(op.name) or _get_shift_function(op)
    if len(operands) != FUNCTIONS[function].arity or not is_integer(operands[0].dtype):
        raise ModelError(f"it takes {FUNCTIONS[function].arity} integer inputs")
    return emit.apply(function, *operands)


@register_converter("Mod", category="elementwise")
def _convert_mod(emit: Emitter, op: OnnxOp, a: Value, b: Value) -> Value:
    return emit.apply("fmod" if op.get("fmod") else "mod", a, b)


@register_converter("IsNaN", category="elementwise")
def _convert_is_nan(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit.apply("not", emit.apply("equal", x, x))


@register_converter("IsInf", category="elementwise")
def _convert_is_inf(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    infinities = (
        math.inf if op.get("detect_positive", 1) else math.nan,
        -math.inf if op.get("detect_negative", 1) else math.nan,
    )
    return emit.apply("or", *(emit.apply("equal", x, infinity) for infinity in infinities))


@register_converter("Elu", "Selu", category="elementwise")
def _convert_elu(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    negative_branch = emit.apply("expm1", x) * op["alpha"]
    result = emit.apply("where", emit.apply("less", x, 0), negative_branch, x)
    return result * op["gamma"] if op.name == "Selu" else result


@register_converter(*_FLOAT_OPS, category="elementwise")
def _convert_float_function(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    if is_float(x.dtype):
        return emit.apply(op.name.lower(), x)
    if op.name in ("Floor", "Ceil", "Round"):
        return x
    return emit.cast(emit.apply(op.name.lower(), emit.cast(x, "f64")), x.dtype)


@register_converter("Sum", "Mean", "Max", "Min", category="elementwise")
def _convert_variadic(emit: Emitter, op: OnnxOp, *operands: Value) -> Value:
    result = reduce(partial(emit.apply, {"Max": "max", "Min": "min"}.get(op.name, "add")), operands)
    return emit.apply("div", result, len(operands)) if op.name == "Mean" else result


@register_converter("Pow", category="elementwise")
def _convert_pow(emit: Emitter, op: OnnxOp, x: Value, exponent: Value) -> Value:
    exponent = _align_operand(emit, op, x, exponent)
    # The exponent takes part in broadcasting, so one of higher rank cannot be dropped.
    power = exponent.weight.scalar if exponent.weight and exponent.rank <= x.rank else None
    if power in (2, 3):
        exponent.mark_read()
        return emit.apply("square" if power == 2 else "cube", x)
    if x.dtype == exponent.dtype:
        return emit.apply("pow", x, exponent)
    compute_power = _compute_float_power if is_float(x.dtype) else _compute_integer_power
    return emit.cast(compute_power(emit, x, exponent, power), x.dtype)


def _compute_float_power(emit: Emitter, x: Value, exponent: Value, constant_exponent: float | None) -> Value:
    dtype = "f64" if "f64" in (x.dtype, exponent.dtype) else "f32"
    result = emit.apply("pow", emit.cast(x, dtype), emit.cast(exponent, dtype))
    if is_float(exponent.dtype) or (constant_exponent is not None and abs(constant_exponent) <= 2**24):
        return result
    # Rounding a large exponent to a float makes it even, so the sign is taken from the integer.
    is_odd = emit.cast(emit.apply("bit_and", exponent, 1), "bool")
    is_negative = emit.apply("and", is_odd, emit.apply("less", x, 0))
    return emit.apply("where", is_negative, emit.apply("neg", emit.apply("abs", result)), result)


def _compute_integer_power(emit: Emitter, x: Value, exponent: Value, constant_exponent: float | None) -> Value:
    """Compute exactly for an integral exponent, and in f64 for a fractional one."""
    exact = emit.apply("pow", emit.cast(x, "i64"), emit.cast(exponent, "i64"))
    if is_integer(exponent.dtype) or (constant_exponent is not None and constant_exponent % 1 == 0):
        return exact
    rounded = emit.cast(emit.apply("pow", emit.cast(x, "f64"), emit.cast(exponent, "f64")), "i64")
    return emit.apply("where", emit.apply("equal", emit.apply("floor", exponent), exponent), exact, rounded)


@register_converter("Clip", category="elementwise")
def _convert_clip(emit: Emitter, op: OnnxOp, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """The default bounds are the finite limits of the type, so an infinite element is clipped too."""
    lowest, highest = _get_finite_limits(x.type)

    def get_bound(name: str, limit: float) -> float:
        # The schema of opset 6 has f32's limits as the defaults for every type.
        return op[name] if name in op.attribute_values else limit

    return emit.apply("clip", x, low or get_bound("min", lowest), high or get_bound("max", highest))


def _get_finite_limits(type: TensorType) -> tuple[float, float]:
    if type.declared_dtype == "bfloat16":
        return -_BFLOAT16_MAX, _BFLOAT16_MAX
    limits: Any = (np.finfo if is_float(type.dtype) else np.iinfo)(DTYPES[type.dtype])
    return limits.min, limits.max


@register_converter("Gelu", category="elementwise")
def _convert_gelu(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit.apply("gelu_tanh" if op.get_choice("approximate", ("none", "tanh")) == "tanh" else "gelu", x)


@register_converter("LeakyRelu", category="elementwise")
def _convert_leaky_relu(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit.apply("prelu", x, op.get("alpha", 0.01))


@register_converter("HardSigmoid", "HardSwish", category="elementwise")
def _convert_hard_sigmoid(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    slope = op.get("alpha", 0.2 if op.name == "HardSigmoid" else 1 / 6)
    gate = emit.apply("clip", emit.apply("add", emit.apply("mul", x, slope), op.get("beta", 0.5)), 0, 1)
    return gate if op.name == "HardSigmoid" else emit.apply("mul", x, gate)


def cast_to_type(emit: Emitter, x: Value, type: TensorType) -> Value:
    if (type.declared_dtype == STRING) != (x.type.declared_dtype == STRING):
        raise ModelError("a cast between strings and numbers is not supported")
    if type.declared_dtype == "bfloat16" and x.dtype != "f64":
        x = emit.cast(x, "f32")
        bits = emit.apply("to_bits", x, dtype="u32")
        rounding_bias = emit.apply("bit_and", emit.apply("shift_right", bits, 16), 1) + 0x7FFF
        rounded = emit.apply("from_bits", emit.apply("bit_and", bits + rounding_bias, 0xFFFF0000), dtype="f32")
        return emit.apply("where", emit.apply("equal", x, x), rounded, x).with_declared_dtype(type.declared_dtype)
    if type.declared_dtype not in (None, x.type.declared_dtype):
        raise UnsupportedError(f"kernels do not round to {type.declared_dtype}")
    return emit.cast(x, type.dtype).with_declared_dtype(type.declared_dtype)


def ignore_float8_attributes(op: OnnxOp) -> None:
    op.ignore_attributes("saturate", "round_mode", reason="they apply only to rounding to 8-bit floats, on the host")


@register_converter("Cast", category="elementwise", note="to 8-bit floats and narrower types on the host")
def _convert_cast(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    ignore_float8_attributes(op)
    # Opset 1 gives the type by name.
    element_type = onnx.TensorProto.DataType.Value(op["to"]) if isinstance(op["to"], str) else op["to"]
    return cast_to_type(emit, x, make_tensor_type(element_type))


@register_converter("CastLike", category="elementwise", note="as Cast")
def _convert_cast_like(emit: Emitter, op: OnnxOp, x: Value, target: Value) -> Value:
    ignore_float8_attributes(op)
    op.ignore_inputs(target, reason="only its type is used")
    return cast_to_type(emit, x, target.type)


_REDUCTIONS = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


@register_converter(*(f"Reduce{kind}" for kind in _REDUCTIONS), category="pool")
def _convert_reduce(emit: Emitter, op: OnnxOp, x: Value, axes_input: Value | None = None) -> Value:
    default_axes = () if op.get("noop_with_empty_axes") else range(x.rank)
    axes = op.get_integers("axes", axes_input) or default_axes
    kind, keep_dims = op.name.removeprefix("Reduce"), bool(op.get("keepdims", 1))
    if kind == "Mean" and is_integer(x.dtype):
        # The sum has 64 bits, so that it does not wrap where the mean fits.
        total = reduce_axes(emit, emit.cast(x, f"{x.dtype[0]}64"), "sum", *axes, keep_dims=keep_dims)
        count = dims.product(x.shape[axis] for axis in x.type.normalize_axes(axes))
        return emit.cast(total / emit.scalar(dims.maximum(count, 1), total.dtype), x.dtype)
    if kind in _REDUCTIONS[:5]:
        return reduce_axes(emit, x, kind.lower(), *axes, keep_dims=keep_dims)
    if kind in ("L1", "SumSquare"):
        return reduce_axes(emit, emit.apply("abs" if kind == "L1" else "square", x), "sum", *axes, keep_dims=keep_dims)
    if kind == "L2" and is_integer(x.dtype):
        return compute_integer_norm(emit, x, axes, keep_dims)
    promoted = emit.promote_to_f32(x) if is_float(x.dtype) else emit.cast(x, "f64")
    if kind == "L2":
        result = emit.apply("sqrt", reduce_axes(emit, emit.apply("square", promoted), "sum", *axes))
    elif kind == "LogSum":
        result = emit.apply("log", reduce_axes(emit, promoted, "sum", *axes))
    else:
        maximum = reduce_axes(emit, promoted, "max", *axes)
        maximum = emit.apply("where", emit_onnx_op(emit, "IsInf", maximum), 0, maximum)
        result = emit.apply("log", reduce_axes(emit, emit.apply("exp", promoted - maximum), "sum", *axes)) + maximum
    return emit.cast(
        result if keep_dims or not axes else squeeze_axes(emit, result, x.type.normalize_axes(axes)), x.dtype
    )
