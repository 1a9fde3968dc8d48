"""ONNX's convolutions, matmuls, pooling and normalization ops."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import OnnxOp, emit_onnx_op, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import is_float
from stridescope.lowering.composite import squeeze_axes, unsqueeze_axes
from stridescope.lowering.emit import Emitter, UnsupportedError, Value
from stridescope.lowering.tensor_ops import (
    broadcast_to,
    make_iota,
    move_axis,
    pad_axes,
    permute_axes,
    reduce_axes,
    slice_axis,
)
from stridescope.lowering.transposed_conv import emit_transposed_conv
from stridescope.ops.lines import Scatter
from stridescope.ops.lookup import Range
from stridescope.ops.movement import Crop
from stridescope.ops.products import MatMul
from stridescope.ops.quantized import IntegerConv
from stridescope.ops.rows import LogSoftmax, Normalize, Reduce, Softmax
from stridescope.ops.windows import Conv, Pool

_MAX_INDEXED_TAP_COUNT = 64


def _get_auto_pad(op: OnnxOp) -> str:
    mode: str = op.get_choice("auto_pad", ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")) or "NOTSET"
    if mode != "NOTSET":
        op.ignore_attributes("pads", reason="auto_pad replaces it")
    return mode


def _require_kernel_shape(op: OnnxOp, weights: Value) -> None:
    if (kernel_shape := op.get("kernel_shape")) and kernel_shape != weights.shape[2:]:
        raise ModelError(f"its attribute 'kernel_shape' = {list(kernel_shape)} does not match weights {weights.type}")


def _get_window_fields(op: OnnxOp, x: Value, kernel_shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the kernel shape, strides, dilations, begin pads and end pads of a `SlidingWindowOp`."""
    spatial_rank = x.rank - 2
    strides, dilations = op.get("strides") or (1,) * spatial_rank, op.get("dilations") or (1,) * spatial_rank
    auto_pad = _get_auto_pad(op)
    pads = (op.get("pads") if auto_pad == "NOTSET" else None) or (0,) * 2 * spatial_rank
    if not auto_pad.startswith("SAME"):
        return kernel_shape, strides, dilations, pads[:spatial_rank], pads[spatial_rank:]
    total_pads = [
        dims.maximum((dims.ceil_divide(size, stride) - 1) * stride + (kernel_size - 1) * dilation + 1 - size, 0)
        for size, kernel_size, stride, dilation in zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
    ]
    halves = tuple(amount // 2 for amount in total_pads), tuple(amount - amount // 2 for amount in total_pads)
    return kernel_shape, strides, dilations, *(halves if auto_pad == "SAME_UPPER" else halves[::-1])


def broadcast_per_channel(emit: Emitter, values: Value, x: Value) -> Value:
    return emit.reshape(emit.cast(values, x.dtype), (*values.shape, *[1] * (x.rank - 1 - values.rank)))


def emit_conv(emit: Emitter, op: OnnxOp, x: Value, weights: Value, *zero_points: Value) -> Value:
    """With `zero_points`, the convolution is one of 8-bit integers."""
    if not dims.is_static(weights.shape):
        emit.specialization_keys |= weights.find_roots()
        raise ModelError("the shape of its weights must be static")
    _require_kernel_shape(op, weights)
    conv = (IntegerConv if zero_points else Conv)(*_get_window_fields(op, x, weights.shape[2:]))
    if (group_count := op.get("group", 1)) != 1:
        weights = emit.reshape(weights, (group_count, weights.shape[0] // group_count, *weights.shape[1:]))
    return emit(conv, x, weights, *zero_points)


@register_converter("Conv", category="convolution")
def _convert_conv(emit: Emitter, op: OnnxOp, x: Value, weights: Value, bias: Value | None = None) -> Value:
    result = emit_conv(emit, op, x, weights)
    return emit.apply("add", result, broadcast_per_channel(emit, bias, x)) if bias else result


@register_converter("ConvTranspose", category="convolution")
def _convert_conv_transpose(emit: Emitter, op: OnnxOp, x: Value, weights: Value, bias: Value | None = None) -> Value:
    spatial_rank, group_count = x.rank - 2, op.get("group", 1)
    strides, output_padding = op.get("strides") or (1,) * spatial_rank, op.get("output_padding") or (0,) * spatial_rank
    if (
        weights.rank != x.rank
        or spatial_rank < 1
        or not dims.is_static(weights.shape)
        or min(*strides, group_count) < 1
    ):
        raise ModelError(f"weights {weights.type}, strides {list(strides)} and input {x.type} do not fit")
    _require_kernel_shape(op, weights)
    dilations = op.get("dilations") or (1,) * spatial_rank
    if not len(strides) == len(dilations) == len(output_padding) == spatial_rank or min(dilations) < 1:
        raise ModelError(
            f"strides {list(strides)}, dilations {list(dilations)} and output_padding {list(output_padding)} "
            f"must each have {spatial_rank} values, and dilations must be positive"
        )
    result = emit_transposed_conv(emit, x, weights, group_count, strides, dilations)
    uncropped_sizes = [
        (x.shape[axis + 2] - 1) * strides[axis]
        + (weights.shape[axis + 2] - 1) * dilations[axis]
        + 1
        + output_padding[axis]
        for axis in range(spatial_rank)
    ]
    for axis, (start, size) in enumerate(_compute_output_ranges(op, x, uncropped_sizes, strides)):
        pads = (dims.maximum(-start, 0), dims.maximum(start + size - result.shape[axis + 2], 0))
        result = slice_axis(emit, pad_axes(emit, result, {axis + 2: pads}), axis + 2, start + pads[0], size)
    return result + broadcast_per_channel(emit, bias, x) if bias else result


def _compute_output_ranges(
    op: OnnxOp, x: Value, uncropped_sizes: Sequence[Dim], strides: Sequence[int]
) -> list[tuple[Dim, Dim]]:
    """Return the start and the size of a transposed convolution's cropped result on each spatial axis."""
    spatial_rank, auto_pad = len(uncropped_sizes), _get_auto_pad(op)
    output_sizes = op.get("output_shape", ())[-spatial_rank:]
    if not output_sizes and auto_pad.startswith("SAME"):
        output_sizes = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    if not output_sizes:
        pads = (op.get("pads") if auto_pad != "VALID" else None) or (0,) * 2 * spatial_rank
        return [
            (pads[axis], uncropped_sizes[axis] - pads[axis] - pads[axis + spatial_rank]) for axis in range(spatial_rank)
        ]
    op.ignore_attributes("pads", reason="output_shape determines the padding")
    total_pads = [
        dims.maximum(uncropped - size, 0) for uncropped, size in zip(uncropped_sizes, output_sizes, strict=True)
    ]
    return [
        (total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, size)
        for total, size in zip(total_pads, output_sizes, strict=True)
    ]


def build_pool(op: OnnxOp, x: Value, kind: Any, counts_padding: bool = False) -> Pool:
    rounds_up = bool(op.get("ceil_mode")) and _get_auto_pad(op) == "NOTSET"
    options = {"kind": kind, "counts_padding": counts_padding, "rounds_up": rounds_up}
    return Pool(*_get_window_fields(op, x, op["kernel_shape"]), **options)


@register_converter("AveragePool", category="pool")
def _convert_average_pool(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    if op.get("count_include_pad") and max(op.get("dilations") or [1]) > 1:
        # `onnx.reference` counts the taps of a last window beyond the padding, and the frameworks do not. They have
        # no dilated average pool, so the dilated form follows `onnx.reference`, and the undilated form follows them.
        sums = emit(build_pool(op, x, "sum"), emit.promote_to_f32(x))
        return emit.cast(sums / math.prod(op["kernel_shape"]), x.dtype)
    return emit(build_pool(op, x, "average", bool(op.get("count_include_pad"))), x)


@register_converter(
    "MaxPool", category="pool", note=f"indices on the host for a kernel of over {_MAX_INDEXED_TAP_COUNT} elements"
)
def _convert_max_pool(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    pool = build_pool(op, x, "max")
    result = emit(pool, x)
    if not any(op.requested_outputs[1:]) or math.prod(pool.window) > _MAX_INDEXED_TAP_COUNT:
        op.ignore_attributes("storage_order", reason="it orders only the indices, which are not computed here")
        return [result]
    spatial_axes = range(2, x.rank)
    order = (0, 1, *(reversed(spatial_axes) if op.get("storage_order") else spatial_axes))
    flat_indices = emit.reshape(emit(Range(0, x.type.element_count, 1, "i64")), [x.shape[axis] for axis in order])
    pads = dict(zip(spatial_axes, zip(pool.lower, pool.compute_overhang(x.shape), strict=True), strict=True))
    padded_operands = pad_axes(emit, x, pads), pad_axes(emit, permute_axes(emit, flat_indices, order), pads, -1)
    max_indices = emit.constant(-1, "i64")
    # Iterating in reverse selects the first of equal maxima.
    for tap in reversed(list(itertools.product(*map(range, pool.window)))):
        starts = (0, 0, *(offset * dilation for offset, dilation in zip(tap, pool.dilations, strict=True)))
        tap_values, tap_indices = (
            emit(Crop(starts, result.shape, (1, 1, *pool.strides), source="slice"), operand)
            for operand in padded_operands
        )
        is_equal = emit.apply("equal", tap_values, result)
        is_maximum = emit.apply("or", is_equal, emit.apply("not", emit.apply("equal", tap_values, tap_values)))
        is_selected = emit.apply("and", is_maximum, emit.apply("greater_equal", tap_indices, 0))
        max_indices = emit.apply("where", is_selected, tap_indices, max_indices)
    return [result, max_indices]


@register_converter("MaxUnpool", category="pool", shape_input_indices=(2,))
def _convert_max_unpool(
    emit: Emitter, op: OnnxOp, x: Value, indices: Value, output_shape: Value | None = None
) -> Value:
    kernel_shape, strides, _, pads_begin, pads_end = _get_window_fields(op, x, op["kernel_shape"])
    sizes = (
        (x.shape[axis + 2] - 1) * strides[axis] + kernel_shape[axis] - pads_begin[axis] - pads_end[axis]
        for axis in range(x.rank - 2)
    )
    shape = output_shape.read_dims("output shape") if output_shape else (*x.shape[:2], *sizes)
    zeros = broadcast_to(emit, emit.constant(0, x.dtype), [dims.product(shape)])
    flat_indices, flat_values = (emit.reshape(operand, [operand.type.element_count]) for operand in (indices, x))
    return emit.reshape(emit(Scatter(0), zeros, flat_indices, flat_values), shape)


@register_converter("LpPool", "GlobalLpPool", category="pool")
def _convert_lp_pool(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    magnitudes, power = emit.apply("abs", emit.promote_to_f32(x)), op.get("p", 2)
    if op.name == "LpPool":
        sums = emit(build_pool(op, x, "sum"), emit.apply("pow", magnitudes, power))
        return emit.cast(emit.apply("pow", sums, 1 / power), x.dtype)
    # Dividing by the largest magnitude keeps a high power from overflowing.
    maximum = emit.apply("clip", reduce_axes(emit, magnitudes, "max", *range(2, x.rank)), 1e-30, 1e30)
    sums = reduce_axes(emit, emit.apply("pow", magnitudes / maximum, power), "sum", *range(2, x.rank))
    return emit.cast(emit.apply("pow", sums, 1 / power) * maximum, x.dtype)


@register_converter("LRN", category="normalise")
def _convert_lrn(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    size, promoted = op["size"], emit.promote_to_f32(x)
    squares = emit.reshape(emit.apply("square", promoted), (x.shape[0], 1, x.shape[1], dims.product(x.shape[2:])))
    sums = emit(Pool((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0), "sum"), squares)
    scale = emit.reshape(sums, x.shape) * (op.get("alpha", 1e-4) / size) + op.get("bias", 1.0)
    return emit.cast(promoted / emit.apply("pow", scale, op.get("beta", 0.75)), x.dtype)


@register_converter("LpNormalization", category="normalise")
def _convert_lp_normalization(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    norm = emit_onnx_op(emit, f"ReduceL{op.get('p', 2)}", x, emit.constant([op.get("axis", -1)], "i64"))
    return x / emit.apply("where", emit.apply("equal", norm, 0), 1, norm)


def _ignore_stash_type(op: OnnxOp) -> None:
    op.ignore_attributes("stash_type", reason="statistics are accumulated in at least f32, and the input's precision")


@register_converter("GroupNormalization", category="normalise")
def _convert_group_norm(emit: Emitter, op: OnnxOp, x: Value, scale: Value, bias: Value) -> Value:
    group_count = op["num_groups"]
    _ignore_stash_type(op)
    grouped = emit.reshape(x, (x.shape[0], group_count, x.shape[1] // group_count, *x.shape[2:]))
    normalized = emit(Normalize(tuple(range(2, grouped.rank)), op.get("epsilon", 1e-5)), grouped)
    # Before opset 21 `scale` and `bias` have one element per group.
    scale, bias = (
        emit.reshape(parameter, (group_count, parameter.shape[0] // group_count, *[1] * (x.rank - 2)))
        for parameter in (scale, bias)
    )
    return emit.reshape(normalized * scale + bias, x.shape)


@register_converter("GlobalAveragePool", "GlobalMaxPool", category="pool")
def _convert_global_pool(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit(Reduce(tuple(range(2, x.rank)), "max" if "Max" in op.name else "mean"), x)


@register_converter("MatMul", category="matrix")
def _convert_matmul(emit: Emitter, op: OnnxOp, a: Value, b: Value) -> Value:
    lhs = unsqueeze_axes(emit, a, [0] if a.rank == 1 else [])
    rhs = unsqueeze_axes(emit, b, [1] if b.rank == 1 else [])
    result = emit(MatMul(), lhs, rhs)
    added_axes = [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1]
    return squeeze_axes(emit, result, added_axes) if added_axes else result


@register_converter("Gemm", category="matrix")
def _convert_gemm(emit: Emitter, op: OnnxOp, a: Value, b: Value, c: Value | None = None) -> Value:
    def apply_scale(x: Value, name: str) -> Value:
        if op.get(name, 1) % 1 and not is_float(x.dtype):
            raise UnsupportedError(f"{name}={op[name]:g} is fractional, and its operands are integers")
        return x if op.get(name, 1) == 1 else emit.apply("mul", x, op[name])

    a, b = (
        move_axis(emit, x, -1, -2) if op.get(f"trans{operand_name}") and x.rank > 1 else x
        for x, operand_name in ((a, "A"), (b, "B"))
    )
    result = apply_scale(emit_onnx_op(emit, "MatMul", a, b), "alpha")
    op.ignore_attributes("broadcast", reason="broadcasting C changes nothing where it has the result's shape")
    if op.get("beta", 1) == 0 or c is None:
        op.ignore_inputs(c, reason="beta is 0")
        return result
    return emit.apply("add", result, apply_scale(c, "beta"))


def require_test_mode(op: OnnxOp) -> None:
    """Before opset 7, Dropout is in training mode unless `is_test` is set."""
    if op.get("is_test") == 0:
        raise ModelError(f"its attribute 'is_test' = 0 selects training, which is not supported in opset {op.opset}")


@register_converter("BatchNormalization", category="normalise", note="training mode on the host")
def _convert_batch_norm(
    emit: Emitter, op: OnnxOp, x: Value, gain: Value, bias: Value, mean: Value, variance: Value
) -> Value:
    if op.get("training_mode"):
        raise UnsupportedError("kernels do not support training_mode=1")
    # A node with one output is in test mode by definition, and one with `is_test` does not fill the others.
    if not op.get("is_test") and any(op.requested_outputs[1:]):
        raise ModelError("training is not supported before opset 14")
    op.ignore_attributes("momentum", reason="it updates only the running statistics of training")
    op.ignore_attributes("spatial", reason="in inference, the parameters' shape says whether they are per channel")
    gain, bias, mean, variance = (emit.promote_to_f32(value) for value in (gain, bias, mean, variance))
    scale = emit.apply("div", gain, emit.apply("sqrt", emit.apply("add", variance, op.get("epsilon", 1e-5))))
    shift = emit.apply("sub", bias, emit.apply("mul", mean, scale))
    return x * broadcast_per_channel(emit, scale, x) + broadcast_per_channel(emit, shift, x)


@register_converter("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", category="normalise")
def _convert_layer_norm(emit: Emitter, op: OnnxOp, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axes = tuple(range(x.type.normalize_axis(op.get("axis", -1)), x.rank))
    _ignore_stash_type(op)
    if op.name == "LayerNormalization" and op.opset < 17:
        op.ignore_attributes(*op.attribute_values, reason="ONNX Runtime defines this version, and ignores all others")
    epsilon, is_centered = op.get("epsilon", 1e-5), op.name == "LayerNormalization"
    result = emit.apply("mul", emit.cast(emit(Normalize(axes, epsilon, centres=is_centered), x), scale.dtype), scale)
    result = emit.apply("add", result, bias) if bias else result
    if not any(op.requested_outputs[1:]) or op.name == "RMSNormalization" or op.get("stash_type", 1) != 1:
        return [result]
    statistics = compute_norm_statistics(emit, emit.promote_to_f32(x), axes, epsilon, is_centered)
    return [result, *(statistics if is_centered else statistics[1:])][: op.output_count]


def compute_norm_statistics(
    emit: Emitter, x: Value, axes: Sequence[int], epsilon: float, is_centered: bool
) -> tuple[Value, Value]:
    """Return the mean and the inverse standard deviation in f32. The mean is 0 unless `is_centered`."""
    zeros = broadcast_to(emit, emit.constant(0, x.dtype), [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    mean = reduce_axes(emit, x, "mean", *axes) if is_centered else zeros
    variance = reduce_axes(emit, emit.apply("square", x - mean), "mean", *axes)
    inverse_deviation = emit.apply("reciprocal", emit.apply("sqrt", variance + epsilon))
    return emit.cast(mean, "f32"), emit.cast(inverse_deviation, "f32")


@register_converter("InstanceNormalization", category="normalise")
def _convert_instance_norm(emit: Emitter, op: OnnxOp, x: Value, scale: Value, bias: Value) -> Value:
    normalized = emit(Normalize(tuple(range(2, x.rank)), op.get("epsilon", 1e-5)), x)
    return normalized * broadcast_per_channel(emit, scale, x) + broadcast_per_channel(emit, bias, x)


@register_converter("Softmax", category="normalise")
def _convert_softmax(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit(Softmax(_get_softmax_axes(op, x)), x)


def _get_softmax_axes(op: OnnxOp, x: Value) -> tuple[int, ...]:
    """Before opset 13, the op normalizes over all axes from `axis` on."""
    if op.opset >= 13:
        return (x.type.normalize_axis(op.get("axis", -1)),)
    return tuple(range(x.type.normalize_axis(op.get("axis", 1)), x.rank))


@register_converter("LogSoftmax", category="normalise")
def _convert_log_softmax(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit(LogSoftmax(_get_softmax_axes(op, x)), x)


@register_converter("Hardmax", category="normalise")
def _convert_hardmax(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    axes = _get_softmax_axes(op, x)
    rows = emit.reshape(
        x, (*x.shape[: axes[0]], dims.product(x.shape[axis] for axis in axes), *x.shape[axes[-1] + 1 :])
    )
    is_maximum = emit.apply(
        "equal", emit_onnx_op(emit, "ArgMax", rows, axis=axes[0]), make_iota(emit, rows.shape, axes[0])
    )
    return emit.reshape(emit.cast(is_maximum, x.dtype), x.shape)
