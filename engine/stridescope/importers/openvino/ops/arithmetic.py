"""OpenVINO's elementwise ops and reductions."""

import math

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.arithmetic import cast_to_type
from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.openvino.ops.registry import IrOp, parse_element_type, register_converter
from stridescope.ir import dims
from stridescope.ir.types import DTYPES, is_float, require
from stridescope.lowering.emit import Emitter, Value

_SAME_NAME_OPS = ("Add", "Equal", "Less", "Greater", "Relu", "Abs", "Sign", "Floor", "IsNaN", "Identity")
_ONNX_OP_TYPES = dict(zip(_SAME_NAME_OPS, _SAME_NAME_OPS, strict=True)) | {
    "Subtract": "Sub", "Multiply": "Mul", "Power": "Pow", "Maximum": "Max", "Minimum": "Min", "FloorMod": "Mod",
    "LessEqual": "LessOrEqual", "GreaterEqual": "GreaterOrEqual", "LogicalAnd": "And", "LogicalOr": "Or",
    "LogicalXor": "Xor", "LogicalNot": "Not", "Select": "Where", "Negative": "Neg", "Ceiling": "Ceil",
    "ConvertLike": "CastLike",
}  # fmt: skip
_ACTIVATIONS = {
    "Sigmoid": "Sigmoid", "Mish": "Mish", "SoftPlus": "Softplus", "SoftSign": "Softsign", "HSwish": "HardSwish",
}  # fmt: skip
# The specification says only that Sqrt rounds an integer result; the rest follows OpenVINO's reference.
_ROUNDING_FUNCTIONS = ("Sqrt", "Erf", "Cos", "Tan", "Tanh", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh")
_TRUNCATING_FUNCTIONS = ("Exp", "Log", "Sin", "Asin")


def _require_numpy_broadcast(op: IrOp) -> None:
    op.get_choice("auto_broadcast", ("numpy", "none", "explicit"), "numpy")


def require_float(x: Value) -> Value:
    if not is_float(x.dtype):
        raise ModelError(f"its input must have a float type, not {x.dtype}")
    return x


def promote_integers(emit: Emitter, x: Value) -> Value:
    """Cast to the narrowest float type that holds the integers of `x` exactly, or else to f64."""
    return emit.cast(x, "f32" if DTYPES[x.dtype].itemsize < 4 else "f64")


@register_converter(*_ONNX_OP_TYPES, category="elementwise")
def _convert_elementwise(emit: Emitter, op: IrOp, *operands: Value) -> Value:
    _require_numpy_broadcast(op)
    return emit_onnx_op(emit, _ONNX_OP_TYPES[op.canonical_name], *operands)


@register_converter(*_ACTIVATIONS, category="elementwise")
def _convert_activation(emit: Emitter, op: IrOp, x: Value) -> Value:
    return emit_onnx_op(emit, _ACTIVATIONS[op.name], require_float(x))


@register_converter(*_ROUNDING_FUNCTIONS, *_TRUNCATING_FUNCTIONS, "Atanh", category="elementwise")
def _convert_math_function(emit: Emitter, op: IrOp, x: Value) -> Value:
    if is_float(x.dtype):
        return emit_onnx_op(emit, op.name, x)
    if op.name == "Atanh":
        limits, zero = np.iinfo(DTYPES[x.dtype]), emit.constant(0, x.dtype)
        non_positive = emit.apply("where", emit.apply("less", x, 0), limits.min, zero)
        return emit.apply("where", emit.apply("greater", x, 0), limits.max, non_positive)
    result = emit_onnx_op(emit, op.name, emit.cast(x, "f64"))
    return emit.cast(emit.apply("round", result) if op.name in _ROUNDING_FUNCTIONS else result, x.dtype)


@register_converter("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", category="elementwise")
def _convert_bitwise(emit: Emitter, op: IrOp, *operands: Value) -> Value:
    _require_numpy_broadcast(op)
    return emit_onnx_op(emit, op.name.removeprefix("Bitwise") if operands[0].dtype == "bool" else op.name, *operands)


@register_converter("BitwiseLeftShift", "BitwiseRightShift", category="elementwise")
def _convert_shift(emit: Emitter, op: IrOp, *operands: Value) -> Value:
    _require_numpy_broadcast(op)
    return emit_onnx_op(emit, "BitShift", *operands, direction="LEFT" if "Left" in op.name else "RIGHT")


@register_converter("Divide", "Mod", "NotEqual", "SquaredDifference", category="elementwise")
def _convert_binary(emit: Emitter, op: IrOp, a: Value, b: Value) -> Value:
    _require_numpy_broadcast(op)
    if op.name == "Divide":
        is_floor_division = op.get_bool("m_pythondiv", True) and not is_float(a.dtype)
        return emit.apply("floor_div", a, b) if is_floor_division else a / b
    if op.name == "Mod":
        return emit.apply("fmod", a, b)
    return emit.apply("not", emit.apply("equal", a, b)) if op.name == "NotEqual" else emit.apply("square", a - b)


@register_converter("Convert", category="elementwise")
def _convert_cast(emit: Emitter, op: IrOp, x: Value) -> Value:
    return cast_to_type(emit, x, parse_element_type(op.get_text("destination_type")))


@register_converter("IsInf", "IsFinite", category="elementwise")
def _convert_infinity_check(emit: Emitter, op: IrOp, x: Value) -> Value:
    if op.name == "IsFinite":
        return emit.apply("less", emit.apply("abs", x), math.inf)
    return emit_onnx_op(
        emit, "IsInf", x, **{name: op.get_bool(name, True) for name in ("detect_negative", "detect_positive")}
    )


@register_converter("Clamp", category="elementwise")
def _convert_clamp(emit: Emitter, op: IrOp, x: Value) -> Value:
    low, high = op.get_float("min"), op.get_float("max")
    if is_float(x.dtype):
        with np.errstate(over="ignore"):
            return emit.apply("clip", x, low, high)
    limits = np.iinfo(DTYPES[x.dtype])
    return emit.apply("clip", x, math.ceil(max(low, limits.min)), math.floor(min(high, limits.max)))


@register_converter("Elu", category="elementwise")
def _convert_elu(emit: Emitter, op: IrOp, x: Value) -> Value:
    return emit_onnx_op(emit, "Elu", require_float(x), alpha=op.get_float("alpha"))


@register_converter("Selu", "HardSigmoid", category="elementwise")
def _convert_parameterized_activation(
    emit: Emitter, op: IrOp, x: Value, alpha: Value, second_parameter: Value
) -> Value:
    attributes = {"gamma" if op.name == "Selu" else "beta": second_parameter.read_array("parameter").item()}
    return emit_onnx_op(emit, op.name, require_float(x), alpha=alpha.read_array("alpha").item(), **attributes)


@register_converter("HSigmoid", category="elementwise")
def _convert_hsigmoid(emit: Emitter, op: IrOp, x: Value) -> Value:
    return emit.apply("clip", require_float(x) + 3, 0, 6) / 6


@register_converter("Swish", category="elementwise")
def _convert_swish(emit: Emitter, op: IrOp, x: Value, beta: Value | None = None) -> Value:
    require_float(x)
    return x * emit.apply("sigmoid", x * emit.reshape(beta, ())) if beta else emit.apply("silu", x)


@register_converter("Gelu", category="elementwise")
def _convert_gelu(emit: Emitter, op: IrOp, x: Value) -> Value:
    mode = op.get_choice("approximation_mode", ("erf", "tanh"), "erf")
    return emit.apply("gelu_tanh" if mode == "tanh" else "gelu", require_float(x))


@register_converter("PRelu", category="elementwise")
def _convert_prelu(emit: Emitter, op: IrOp, x: Value, slope: Value) -> Value:
    """A 1-D slope applies to the channels if it has their count, and otherwise to the last axis."""
    if slope.rank == 1 and x.rank > 2 and slope.shape[0] != 1:
        [size], is_per_channel = slope.shape, dims.equal(slope.shape[0], x.shape[1])
        if is_per_channel != 1 and dims.equal(size, x.shape[-1]) == 0 and isinstance(size, int):
            require(is_per_channel, "its slope of size {} does not match input shape {}", size, x.shape)
            is_per_channel = 1
        first, last = dims.select(is_per_channel, size, 1), dims.select(is_per_channel, 1, size)
        slope = emit.reshape(slope, (first, *[1] * (x.rank - 3), last))
    # Older f16 files store the slope in f32.
    return emit.apply("prelu", x, emit.cast(slope, x.dtype))


@register_converter("Round", category="elementwise")
def _convert_round(emit: Emitter, op: IrOp, x: Value) -> Value:
    mode = op.get_choice("mode", ("half_to_even", "half_away_from_zero"), "half_to_even")
    if not is_float(x.dtype):
        return x
    even = emit.apply("round", x)
    if mode == "half_to_even":
        return even
    is_tie = emit.apply("equal", emit.apply("abs", x - even), 0.5)
    return emit.apply("where", is_tie, x + emit.apply("sign", x) * 0.5, even)


@register_converter("FakeQuantize", category="elementwise")
def _convert_fake_quantize(
    emit: Emitter, op: IrOp, x: Value, input_low: Value, input_high: Value, output_low: Value, output_high: Value
) -> Value:
    _require_numpy_broadcast(op)
    require_float(x)
    step_count = op.get_int("levels") - 1
    level = emit.apply("round", (x - input_low) / (input_high - input_low) * step_count)
    result = level / step_count * (output_high - output_low) + output_low
    is_above = emit.apply("greater", x, emit.apply("max", input_low, input_high))
    result = emit.apply("where", is_above, output_high, result)
    is_below = emit.apply("less_equal", x, emit.apply("min", input_low, input_high))
    return emit.apply("where", is_below, output_low, result)


_REDUCTIONS = {"LogicalAnd": "Min", "LogicalOr": "Max"} | {
    kind: kind for kind in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2")
}


@register_converter(*(f"Reduce{kind}" for kind in _REDUCTIONS), category="pool")
def _convert_reduce(emit: Emitter, op: IrOp, x: Value, axes: Value) -> Value:
    name = f"Reduce{_REDUCTIONS[op.name.removeprefix('Reduce')]}"
    return emit_onnx_op(emit, name, x, axes, keepdims=op.get_bool("keep_dims"), noop_with_empty_axes=1)


@register_converter("CumSum", category="pool")
def _convert_cumsum(emit: Emitter, op: IrOp, x: Value, axis: Value | None = None) -> Value:
    return emit_onnx_op(
        emit,
        "CumSum",
        x,
        axis or emit.constant(0, "i64"),
        exclusive=op.get_bool("exclusive"),
        reverse=op.get_bool("reverse"),
    )
