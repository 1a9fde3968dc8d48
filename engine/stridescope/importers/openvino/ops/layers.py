"""OpenVINO's convolution, matmul, pooling and normalization ops."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import emit_onnx_op, emit_onnx_outputs
from stridescope.importers.openvino.ops.arithmetic import promote_integers, require_float
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import is_float, require
from stridescope.lowering.composite import squeeze_axes, unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import (
    align_to_axis,
    broadcast_to,
    concat_values,
    move_axis,
    pad_axes,
    reduce_axes,
    slice_axis,
)
from stridescope.ops.lookup import Gather, GatherElements, Range
from stridescope.ops.rows import LogSoftmax, Normalize, Softmax
from stridescope.ops.windows import Pool

_AUTO_PADS = {
    "explicit": "NOTSET", "notset": "NOTSET", "valid": "VALID", "same_upper": "SAME_UPPER", "same_lower": "SAME_LOWER",
}  # fmt: skip


def _read_window_attributes(op: IrOp) -> dict[str, Any]:
    auto_pad = _AUTO_PADS[op.get_choice("auto_pad", _AUTO_PADS, "explicit")]
    pads = op.get_ints("pads_begin") + op.get_ints("pads_end")
    return {
        "strides": op.get_ints("strides"),
        "dilations": op.get_ints("dilations") or None,
        "pads": pads if pads and auto_pad == "NOTSET" else None,
        "auto_pad": auto_pad,
    }


def _flatten_groups(emit: Emitter, op: IrOp, weights: Value) -> tuple[Value, dims.Dim]:
    if not op.name.startswith("Group"):
        return weights, 1
    group_count, channels_per_group, *trailing_dims = weights.shape
    return emit.reshape(weights, (group_count * channels_per_group, *trailing_dims)), group_count


@register_converter("Convolution", "GroupConvolution", category="convolution")
def _convert_conv(emit: Emitter, op: IrOp, x: Value, weights: Value) -> Value:
    weights, group_count = _flatten_groups(emit, op, weights)
    return emit_onnx_op(emit, "Conv", x, weights, group=group_count, **_read_window_attributes(op))


@register_converter("ConvolutionBackpropData", "GroupConvolutionBackpropData", category="convolution")
def _convert_transposed_conv(emit: Emitter, op: IrOp, x: Value, weights: Value, shape: Value | None = None) -> Value:
    (weights, group_count), attributes = _flatten_groups(emit, op, weights), _read_window_attributes(op)
    auto_pad = attributes.pop("auto_pad")
    attributes["output_padding"] = op.get_ints("output_padding") or None
    if shape is None:
        # Every auto_pad but "explicit" then means no padding.
        return emit_onnx_op(emit, "ConvTranspose", x, weights, group=group_count, **attributes)
    pads = attributes.pop("pads") or (0,) * x.rank
    result = emit_onnx_op(emit, "ConvTranspose", x, weights, group=group_count, **attributes)
    for axis, size in zip(range(2, x.rank), shape.read_dims("output shape"), strict=True):
        # same_upper crops the odd element from the start, which is the opposite of ONNX's SAME_UPPER.
        excess = dims.maximum(result.shape[axis] - size, 0)
        start = {"SAME_UPPER": excess - excess // 2, "SAME_LOWER": excess // 2}.get(auto_pad, pads[axis - 2])
        missing = dims.maximum(start + size - result.shape[axis], 0)
        result = slice_axis(emit, pad_axes(emit, result, {axis: (0, missing)}), axis, start, size)
    return result


def _compute_average(emit: Emitter, op: IrOp, x: Value, attributes: dict[str, Any], rounding: str) -> Value:
    """If a layer has padding and counts it, the part of the last window beyond the padding is counted too."""
    is_explicit, pads, rank = attributes["auto_pad"] == "NOTSET", attributes["pads"] or (), x.rank - 2
    counts_padding = not op.get_bool("exclude-pad", True) and (any(pads) or not is_explicit)
    if counts_padding and is_explicit and rounding != "floor":
        strides, dilations = attributes["strides"], attributes["dilations"] or (1,) * rank
        pool = Pool(attributes["kernel_shape"], strides, dilations, pads[:rank], pads[rank:], "average", True, True)
        if rounding == "ceil":
            upper = tuple(amount + stride - 1 for amount, stride in zip(pool.upper, strides, strict=True))
        else:
            upper = pool.compute_overhang(x.shape)
        return emit(replace(pool, upper=upper, rounds_up=False), x)
    return emit_onnx_op(emit, "AveragePool", x, count_include_pad=counts_padding, **attributes)


@register_converter("MaxPool", "AvgPool", category="pool")
def _convert_pool(emit: Emitter, op: IrOp, x: Value) -> Sequence[Value]:
    rounding = op.get_choice("rounding_type", ("floor", "ceil", "ceil_torch"), "floor")
    has_indices = any(op.is_output_used[1:])
    if op.name == "MaxPool" and not has_indices:
        op.ignore_attributes("axis", "index_element_type", reason="they describe the indices, which no layer reads")
    attributes: dict[str, Any] = _read_window_attributes(op) | {
        "kernel_shape": op.get_ints("kernel"),
        "ceil_mode": int(rounding != "floor"),
    }
    if attributes["auto_pad"] == "VALID":
        attributes |= {"auto_pad": "NOTSET", "pads": None}
    if op.name == "MaxPool":
        result, *indices = emit_onnx_outputs(emit, "MaxPool", x, output_count=1 + has_indices, **attributes)
    elif is_float(x.dtype):
        result, indices = _compute_average(emit, op, x, attributes, rounding), []
    else:
        average = _compute_average(emit, op, promote_integers(emit, x), attributes, rounding)
        result, indices = emit.cast(emit.apply("round", average), x.dtype), []
    if rounding == "ceil" and attributes["auto_pad"] == "NOTSET":
        pads, spatial_rank = attributes["pads"] or (0,) * 2 * x.rank, x.rank - 2
        for axis, (size, stride) in enumerate(zip(attributes["kernel_shape"], attributes["strides"], strict=True)):
            dilated_size = (size - 1) * (attributes["dilations"] or [1] * spatial_rank)[axis] + 1
            padded_size = x.shape[axis + 2] + pads[axis] + pads[axis + spatial_rank]
            window_count = dims.ceil_divide(padded_size - dilated_size, stride) + 1
            require(
                dims.equal(window_count, result.shape[axis + 2]),
                "its last window lies outside {}, which is not supported",
                x.shape,
            )
    if indices:
        index_modulus = emit.scalar(dims.product(x.shape[x.type.normalize_axis(op.get_int("axis", 0)) :]), "i64")
        indices = [emit.cast(emit.apply("mod", indices[0], index_modulus), op.get_dtype("index_element_type"))]
    return [result, *indices]


def _emit_window_bounds(emit: Emitter, input_size: dims.Dim, output_size: dims.Dim) -> tuple[Value, Value]:
    """Return the start and the exclusive end of each window of an adaptive pool."""
    size, count = emit.scalar(input_size, "i64"), emit.scalar(output_size, "i64")
    bins = emit(Range(0, output_size, 1, "i64"))
    return bins * size / count, ((bins + 1) * size + count - 1) / count


def _emit_window_indices(emit: Emitter, input_size: dims.Dim, output_size: dims.Dim) -> tuple[Value, Value]:
    """Return a row of input indices for each adaptive window, as long as the longest, and a column of their ends."""
    starts, ends = (align_to_axis(emit, bounds, 0, 2) for bounds in _emit_window_bounds(emit, input_size, output_size))
    return starts + emit(Range(0, dims.ceil_divide(input_size, output_size) + 1, 1, "i64")), ends


@register_converter("AdaptiveAvgPool", category="pool")
def _convert_adaptive_avg_pool(emit: Emitter, op: IrOp, x: Value, shape: Value) -> Value:
    require_float(x)
    for axis, output_size in enumerate(shape.read_dims("output shape"), 2):
        if output_size == 1:
            x = reduce_axes(emit, x, "mean", axis)
            continue
        indices, ends = _emit_window_indices(emit, x.shape[axis], output_size)
        # Selecting, not multiplying by a mask, keeps an infinity inside its own window.
        trailing_shape = (1,) * (x.rank - axis - 1)
        is_inside = emit.reshape(emit.apply("less", indices, ends), (*indices.shape, *trailing_shape))
        windows = emit(Gather(axis), emit.promote_to_f32(x), emit.apply("min", indices, ends - 1))
        sums = reduce_axes(emit, emit.apply("where", is_inside, windows, 0), "sum", axis + 1, keep_dims=False)
        counts = reduce_axes(emit, emit.cast(is_inside, sums.dtype), "sum", 1, keep_dims=False)
        x = emit.cast(sums / counts, x.dtype)
    return x


@register_converter("AdaptiveMaxPool", category="pool")
def _convert_adaptive_max_pool(emit: Emitter, op: IrOp, x: Value, shape: Value) -> Sequence[Value]:
    """A short window repeats its last element. Reducing the last axis first selects the lowest index among ties."""
    spatial_shape = x.shape[2:]
    indices = emit.reshape(
        emit(Range(0, dims.product(spatial_shape), 1, op.get_dtype("index_element_type"))), spatial_shape
    )
    results = [x, broadcast_to(emit, indices, x.shape)] if any(op.is_output_used[1:]) else [x]
    for axis, output_size in reversed(list(enumerate(shape.read_dims("output shape"), 2))):
        window_indices, ends = _emit_window_indices(emit, x.shape[axis], output_size)
        clamped_indices = emit.apply("min", window_indices, ends - 1)
        windows = [emit(Gather(axis), value, clamped_indices) for value in results]
        argmax = emit_onnx_op(emit, "ArgMax", windows[0], axis=axis + 1)
        results = [squeeze_axes(emit, emit(GatherElements(axis + 1), value, argmax), [axis + 1]) for value in windows]
    return results


@register_converter("DeformableConvolution", category="host", note="with explicit pads and zeros outside")
def _convert_deformable_conv(
    emit: Emitter, op: IrOp, x: Value, offsets: Value, weights: Value, mask: Value | None = None
) -> Value:
    attributes = _read_window_attributes(op)
    if attributes.pop("auto_pad") != "NOTSET" or not op.get_bool("bilinear_interpolation_pad"):
        raise ModelError("only explicit pads, with bilinear_interpolation_pad, are supported")
    groups = {"group": op.get_int("group", 1), "offset_group": op.get_int("deformable_group", 1)}
    return emit_onnx_op(emit, "DeformConv", x, weights, offsets, None, mask, **attributes, **groups)


@register_converter("Col2Im", category="host", shape_input_indices=(1,), note="by `onnx.reference`")
def _convert_col2im(emit: Emitter, op: IrOp, x: Value, shape: Value, kernel_size: Value) -> Value:
    sizes, kernel_shape = shape.read_dims("output size"), kernel_size.read_ints("kernel size")
    batched = unsqueeze_axes(emit, x, [0] if x.rank == 2 else [])
    result = emit_onnx_op(
        emit,
        "Col2Im",
        batched,
        emit.cast(shape, "i64"),
        emit.cast(kernel_size, "i64"),
        **_read_window_attributes(op) | {"auto_pad": None},
    )
    return emit.reshape(result, (*x.shape[:-2], x.shape[-2] // math.prod(kernel_shape), *sizes))


@register_converter("MatMul", category="matrix")
def _convert_matmul(emit: Emitter, op: IrOp, *operands: Value) -> Value:
    a, b = (
        move_axis(emit, x, -1, -2) if op.get_bool(attribute) and x.rank > 1 else x
        for x, attribute in zip(operands, ("transpose_a", "transpose_b"), strict=True)
    )
    return emit_onnx_op(emit, "MatMul", a, b)


@register_converter("Einsum", category="matrix")
def _convert_einsum(emit: Emitter, op: IrOp, *operands: Value) -> Value:
    return emit_onnx_op(emit, "Einsum", *operands, equation=op.get_raw_text("equation"))


@register_converter("ScaledDotProductAttention", category="matrix")
def _convert_attention(
    emit: Emitter,
    op: IrOp,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    scale: Value | None = None,
    sink: Value | None = None,
) -> Value:
    scores = emit_onnx_op(emit, "MatMul", queries, move_axis(emit, keys, -1, -2))
    scores *= emit.reshape(scale, ()) if scale else emit.apply("pow", emit.scalar(keys.shape[-1], keys.dtype), -0.5)
    if op.get_bool("causal"):
        op.ignore_inputs(mask, reason="the specification ignores the mask of a causal layer")
        rows, columns = (emit(Range(0, size, 1, "i32")) for size in scores.shape[-2:])
        mask = emit.apply("less_equal", columns, align_to_axis(emit, rows, 0, 2))
    if mask and mask.dtype == "bool":
        mask = emit.apply("where", mask, 0, emit.constant(-math.inf, scores.dtype))
    scores = scores + mask if mask else scores
    key_count = scores.shape[-1]
    if sink:
        scores = concat_values(emit, [scores, broadcast_to(emit, sink, (*scores.shape[:-1], 1))], -1)
    probabilities = slice_axis(emit, emit(Softmax((scores.rank - 1,)), scores), -1, 0, key_count)
    return emit_onnx_op(emit, "MatMul", probabilities, values)


@register_converter("Softmax", "LogSoftmax", category="normalise")
def _convert_softmax(emit: Emitter, op: IrOp, x: Value) -> Value:
    op_class = LogSoftmax if op.name == "LogSoftmax" else Softmax
    return emit(op_class((x.type.normalize_axis(op.get_int("axis", 1)),)), x)


@register_converter("MVN", category="normalise")
def _convert_mvn(emit: Emitter, op: IrOp, x: Value, axes_input: Value | None = None) -> Value:
    if axes_input is None:
        first_axis = 1 if op.get_bool("across_channels") else 2
        axes = x.type.normalize_axes(op.get_ints("reduction_axes") or range(first_axis, x.rank))
    else:
        axes = x.type.normalize_axes(axes_input.read_ints("axes"))
    normalizes_variance = op.get_bool("normalize_variance", True)
    eps_mode = op.get_choice("eps_mode", ("inside_sqrt", "outside_sqrt"), "inside_sqrt")
    if eps_mode == "inside_sqrt" or not normalizes_variance:
        return emit(Normalize(axes, op.get_float("eps"), scales=normalizes_variance), x)
    centered = x - reduce_axes(emit, x, "mean", *axes)
    return centered / (emit.apply("sqrt", reduce_axes(emit, centered * centered, "mean", *axes)) + op.get_float("eps"))


@register_converter("NormalizeL2", category="normalise")
def _convert_normalize_l2(emit: Emitter, op: IrOp, x: Value, axes: Value) -> Value:
    eps, eps_mode = op.get_float("eps"), op.get_choice("eps_mode", ("add", "max"))
    if not (axis_list := axes.read_ints("axes")):
        return emit.cast(emit.cast(x, "bool"), x.dtype)
    return _normalize_l2(emit, x, axis_list, eps, eps_mode)


def _normalize_l2(emit: Emitter, x: Value, axes: Sequence[int], eps: float, eps_mode: str) -> Value:
    promoted = emit.promote_to_f32(require_float(x))
    squares = reduce_axes(emit, emit.apply("square", promoted), "sum", *axes)
    return emit.cast(promoted / emit.apply("sqrt", emit.apply(eps_mode, squares, eps)), x.dtype)


@register_converter("GRN", category="normalise")
def _convert_global_response_normalization(emit: Emitter, op: IrOp, x: Value) -> Value:
    return _normalize_l2(emit, x, (1,), op.get_float("bias"), "add")


@register_converter("LRN", category="normalise", note="across channels")
def _convert_lrn(emit: Emitter, op: IrOp, x: Value, axes: Value) -> Value:
    axis_list, size = axes.read_ints("axes"), op.get_int("size")
    if axis_list != (1,) or size % 2 == 0:
        raise ModelError(f"axes={list(axis_list)} with size={size} is not supported; only axes=[1] with an odd size is")
    attributes = {name: op.get_float(name) for name in ("alpha", "beta", "bias")}
    return emit_onnx_op(emit, "LRN", require_float(x), size=size, **attributes)


@register_converter("BatchNormInference", category="normalise")
def _convert_batch_norm(emit: Emitter, op: IrOp, *inputs: Value) -> Value:
    x, scale, bias = inputs[:3] if inputs[0].rank > 1 else (inputs[2], *inputs[:2])
    return emit_onnx_op(
        emit, "BatchNormalization", require_float(x), scale, bias, *inputs[3:], epsilon=op.get_float("epsilon")
    )


@register_converter("GroupNormalization", category="normalise")
def _convert_group_norm(emit: Emitter, op: IrOp, *inputs: Value) -> Value:
    return emit_onnx_op(
        emit, "GroupNormalization", *inputs, num_groups=op.get_int("num_groups"), epsilon=op.get_float("epsilon")
    )
