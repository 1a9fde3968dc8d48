"""TFLite's element-wise ops and reductions."""

from functools import reduce

from stridescope.importers.onnx.dtypes import get_onnx_element_type
from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.tflite.ops.equivalents import emit_vector
from stridescope.importers.tflite.ops.registry import (
    ANY_ORDER,
    ANY_ORDER_COPY,
    CLIP_RANGES,
    COPY,
    ELEMENTWISE,
    OperandTraits,
    TfliteOp,
    emit_activation,
    register_converter,
)
from stridescope.ir.types import expand_rank, is_float
from stridescope.lowering.channels_last import reorder_axes
from stridescope.lowering.composite import squeeze_axes
from stridescope.lowering.emit import Emitter, Value

_UNARY_FUNCTIONS = {
    "ABS": "abs", "CEIL": "ceil", "COS": "cos", "EXP": "exp", "FLOOR": "floor", "LOG": "log", "LOGICAL_NOT": "not",
    "LOGISTIC": "sigmoid", "NEG": "neg", "ROUND": "round", "SIGN": "sign", "SIN": "sin", "SQRT": "sqrt",
    "SQUARE": "square", "TANH": "tanh",
}  # fmt: skip
_BINARY_FUNCTIONS = {
    "ADD": "add", "ATAN2": "atan2", "BITWISE_XOR": "bit_xor", "DIV": "div", "EQUAL": "equal",
    "FLOOR_DIV": "floor_div", "FLOOR_MOD": "mod", "GREATER": "greater", "GREATER_EQUAL": "greater_equal",
    "LESS": "less", "LESS_EQUAL": "less_equal", "LOGICAL_AND": "and", "LOGICAL_OR": "or", "MAXIMUM": "max",
    "MINIMUM": "min", "MUL": "mul", "POW": "pow", "PRELU": "prelu", "SUB": "sub",
}  # fmt: skip
_ONNX_ACTIVATIONS = {"ELU": "Elu", "HARD_SWISH": "HardSwish"}
_ONNX_REDUCTIONS = {
    "MEAN": "ReduceMean", "REDUCE_ALL": "ReduceMin", "REDUCE_ANY": "ReduceMax", "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin", "REDUCE_PROD": "ReduceProd", "SUM": "ReduceSum",
}  # fmt: skip


@register_converter(*_UNARY_FUNCTIONS, category="elementwise", traits=ELEMENTWISE)
def _convert_unary(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return emit.apply(_UNARY_FUNCTIONS[op.name], x)


@register_converter(*_BINARY_FUNCTIONS, category="elementwise", traits=ELEMENTWISE)
def _convert_binary(emit: Emitter, op: TfliteOp, a: Value, b: Value) -> Value:
    return emit.apply(_BINARY_FUNCTIONS[op.name], a, b)


@register_converter("RELU", *CLIP_RANGES, category="elementwise", traits=ELEMENTWISE)
def _convert_relu(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return emit_activation(emit, op.name, x)


@register_converter(*_ONNX_ACTIVATIONS, category="elementwise", traits=ELEMENTWISE)
def _convert_activation(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return emit_onnx_op(emit, _ONNX_ACTIVATIONS[op.name], x)


@register_converter("LEAKY_RELU", category="elementwise", traits=ELEMENTWISE)
def _convert_leaky_relu(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return emit.apply("prelu", x, op.get_option("alpha"))


@register_converter("GELU", category="elementwise", traits=ELEMENTWISE)
def _convert_gelu(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return emit.apply("gelu_tanh" if op.get_option("approximate") else "gelu", x)


@register_converter("RSQRT", category="elementwise", traits=ELEMENTWISE)
def _convert_rsqrt(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return emit.apply("reciprocal", emit.apply("sqrt", x))


@register_converter("SQUARED_DIFFERENCE", category="elementwise", traits=ELEMENTWISE)
def _convert_squared_difference(emit: Emitter, op: TfliteOp, a: Value, b: Value) -> Value:
    return emit.apply("square", a - b)


@register_converter("NOT_EQUAL", category="elementwise", traits=ELEMENTWISE)
def _convert_not_equal(emit: Emitter, op: TfliteOp, a: Value, b: Value) -> Value:
    return emit.apply("not", emit.apply("equal", a, b))


@register_converter("ADD_N", category="elementwise", traits=ELEMENTWISE)
def _convert_add_n(emit: Emitter, op: TfliteOp, *terms: Value) -> Value:
    return reduce(Value.__add__, terms)


@register_converter("SELECT_V2", category="elementwise", traits=OperandTraits("any", None, copies_levels=True))
def _convert_select_v2(emit: Emitter, op: TfliteOp, condition: Value, a: Value, b: Value) -> Value:
    return emit.apply("where", condition, a, b)


@register_converter("SELECT", category="elementwise", traits=COPY)
def _convert_select(emit: Emitter, op: TfliteOp, condition: Value, a: Value, b: Value) -> Value:
    """A vector as the condition selects along the first axis."""
    if condition.rank == 1:
        condition = emit.reshape(condition, expand_rank(condition.shape, a.rank)[::-1])
    return emit.apply("where", condition, a, b)


@register_converter("CAST", category="elementwise", traits=ANY_ORDER_COPY)
def _convert_cast(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    type = op.output_tensors[0].parse_element_type()
    return emit_onnx_op(emit, "Cast", x, to=get_onnx_element_type(type))


@register_converter("QUANTIZE", "DEQUANTIZE", "DENSIFY", category="elementwise", traits=ELEMENTWISE)
def _convert_representation(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    """`TfliteOp.expand` quantizes and dequantizes, and a sparse weight is dense once it is loaded."""
    return emit.cast(x, dtype) if is_float(x.dtype) and is_float(dtype := op.get_output_dtype()) else x


def _remove_reduced_axes(emit: Emitter, op: TfliteOp, x: Value, axes: list[int]) -> Value:
    """Remove `axes`, which have size 1, and return the other axes in the file's order."""
    file_axes = [file_axis for axis, file_axis in enumerate(op.permute_by_axis(range(x.rank))) if axis not in axes]
    return reorder_axes(emit, squeeze_axes(emit, x, axes), [file_axes.index(axis) for axis in sorted(file_axes)])


@register_converter(*_ONNX_REDUCTIONS, category="normalise", traits=ANY_ORDER)
def _convert_reduction(emit: Emitter, op: TfliteOp, x: Value, axes: Value) -> Value:
    keeps_dims, file_axes = op.get_option("keep_dims"), axes.read_ints("axes")
    if not (file_axes and x.rank):
        return x
    reduced_axes = sorted({op.map_axis(x, axis) for axis in file_axes})
    result = emit_onnx_op(emit, _ONNX_REDUCTIONS[op.name], x, emit_vector(emit, reduced_axes), keepdims=1)
    return result if keeps_dims else _remove_reduced_axes(emit, op, result, reduced_axes)


@register_converter("ARG_MAX", "ARG_MIN", category="normalise", traits=ANY_ORDER_COPY)
def _convert_arg_extremum(emit: Emitter, op: TfliteOp, x: Value, axis: Value) -> Value:
    reduced_axis = op.map_axis(x, *axis.read_ints("axis"))
    indices = emit_onnx_op(emit, "ArgMax" if op.name == "ARG_MAX" else "ArgMin", x, axis=reduced_axis, keepdims=1)
    return _remove_reduced_axes(emit, op, emit.cast(indices, op.get_output_dtype()), [reduced_axis])


@register_converter("CUMSUM", category="normalise", traits=ANY_ORDER)
def _convert_cumsum(emit: Emitter, op: TfliteOp, x: Value, axis: Value) -> Value:
    summed_axis = emit.constant(op.map_axis(x, *axis.read_ints("axis")), "i64")
    flags = {name: int(op.get_option(name)) for name in ("exclusive", "reverse")}
    return emit_onnx_op(emit, "CumSum", x, summed_axis, **flags)
