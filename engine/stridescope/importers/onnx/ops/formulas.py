"""ONNX's ops whose function body contradicts the formula in their specification, or is numerically unstable."""

import math

import numpy as np

from stridescope.importers.onnx.dtypes import make_tensor_type
from stridescope.importers.onnx.ops.arithmetic import cast_to_type
from stridescope.importers.onnx.ops.registry import OnnxOp, emit_onnx_op, register_converter
from stridescope.ir import dims
from stridescope.ir.types import DTYPES, is_float, require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import align_to_axis, index_axis, reduce_axes
from stridescope.ops.lookup import Range


@register_converter("AffineGrid", category="lookup", shape_input_indices=(1,))
def _convert_affine_grid(emit: Emitter, op: OnnxOp, theta: Value, size: Value) -> Value:
    """The function body gives NaN for an axis of size 1, and counts its coordinates with a rounded step."""
    _, _, *space = size.read_dims("size")
    rank, matrices = len(space), emit.promote_to_f32(theta)
    is_valid = dims.all_of([int(theta.rank == 3), *map(dims.equal, theta.shape[1:], (rank, rank + 1))])
    require(is_valid, "theta of shape {} does not match {} spatial axes", theta.shape, rank)
    matrices = emit.reshape(matrices, (theta.shape[0], *[1] * rank, rank, rank + 1))
    grid = index_axis(emit, matrices, -1, rank)
    for axis, length in enumerate(space):
        indices, count = emit(Range(0, length, 1, grid.dtype)), emit.scalar(length, grid.dtype)
        if op["align_corners"]:
            coordinates = indices * 2 / emit.apply("max", count - 1, 1) - 1
        else:
            coordinates = (indices * 2 + 1) / count - 1
        grid = grid + index_axis(emit, matrices, -1, rank - 1 - axis) * align_to_axis(emit, coordinates, axis, rank + 1)
    return emit.cast(grid, theta.dtype)


@register_converter("Bernoulli", category="host")
def _convert_bernoulli(emit: Emitter, op: OnnxOp, probabilities: Value) -> Value:
    """The function body gives 1 with the probability 1 - p."""
    widened = emit.promote_to_f32(probabilities).with_declared_dtype(None)
    samples = emit_onnx_op(emit, "RandomUniformLike", widened, seed=op.get("seed"))
    type = make_tensor_type(op["dtype"]) if op.get("dtype") else probabilities.type
    return cast_to_type(emit, emit.apply("less", samples, widened), type)


@register_converter("Celu", category="elementwise")
def _convert_celu(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    """The function body of opset 12 gives a scalar the shape [1], and takes the wrong branch for `alpha` < 0."""
    widened, alpha = emit.promote_to_f32(x), op["alpha"]
    negative_part = emit.apply("expm1", widened / alpha) * alpha
    return emit.cast(emit.apply("where", emit.apply("greater", widened, 0), widened, negative_part), x.dtype)


@register_converter("MeanVarianceNormalization", category="normalise")
def _convert_mean_variance_normalization(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    """Before opset 29 the function body computes E[x²] - E[x]², which cancels, and takes only f32."""
    widened = emit.promote_to_f32(x)
    # Before opset 9 it was an experimental op with other attributes, whose default axes ONNX Runtime defines.
    old_axes = (0, 1, 2, 3) if op.opset < 9 and op.get("across_channels") else (0, 2, 3)
    axes = op.get("axes", old_axes) or range(x.rank)
    centered = widened - reduce_axes(emit, widened, "mean", *axes)
    if op.opset < 9 and not op.get("normalize_variance", 1):
        return emit.cast(centered, x.dtype)
    deviation = emit.apply("sqrt", reduce_axes(emit, emit.apply("square", centered), "mean", *axes))
    return emit.cast(centered / (deviation + op.get("epsilon", 1e-9)), x.dtype)


@register_converter("Shrink", category="elementwise")
def _convert_shrink(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    """For integers, the function body truncates `bias` before it is applied, and negates an unsigned `lambd`."""
    threshold, bias = op["lambd"], op["bias"]
    if is_float(x.dtype):
        widened = emit.promote_to_f32(x)
        upper = emit.apply("where", emit.apply("greater", widened, threshold), widened - bias, 0)
        return emit.cast(emit.apply("where", emit.apply("less", widened, -threshold), widened + bias, upper), x.dtype)
    limits = np.iinfo(DTYPES[x.dtype])

    def compare_greater(bound: float) -> Value:
        if not limits.min <= bound < limits.max:
            return emit.constant(bound < limits.min, "bool")
        return emit.apply("greater", x, math.floor(bound))

    def add_truncated(offset: float) -> Value:
        """x + offset, rounded toward zero."""
        wrapped = np.array(math.floor(offset) % 2**64, np.uint64).astype(DTYPES[x.dtype])
        total = x + emit.constant(wrapped, x.dtype)
        return emit.apply("where", compare_greater(-offset), total, total + 1) if offset % 1 else total

    upper = emit.apply("where", compare_greater(threshold), add_truncated(-bias), emit.constant(0, x.dtype))
    return emit.apply("where", compare_greater(math.ceil(-threshold) - 1), upper, add_truncated(bias))
