"""OpenVINO's resampling ops: Interpolate, GridSample and ROIAlign."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.onnx.ops.sampling import scale_dim
from stridescope.importers.openvino.ops.arithmetic import promote_integers, require_float
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.importers.openvino.ops.signals import fit_axis
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.types import DTYPES, is_float, require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import pad_axes, slice_axis
from stridescope.ops.windows import STANDARD_COORDINATES, Pad, Resize

_PILLOW_MODES = {"bilinear_pillow": "linear", "bicubic_pillow": "cubic"}
_NEAREST_MODES = {
    "round_prefer_floor": "half_down",
    "round_prefer_ceil": "half_up",
    "floor": "floor",
    "ceil": "ceil",
    "simple": "floor",
}
_SCALE_EPSILON = np.float32(1e-6)


def compute_scaled_size(size: Dim, scale: float) -> Dim:
    """OpenVINO adds an epsilon to the f32 scale, so that 13 / 11 resizes 11 elements to 13."""
    # Below 250,000 elements the epsilon cannot change a multiple of 1/4, which has a simpler expression without it.
    is_exact = scale == 1 or (not isinstance(size, int) and (4 * scale).is_integer())
    return scale_dim(size, scale if is_exact else float(np.float32(scale) + _SCALE_EPSILON))


def _upgrade_interpolate(emit: Emitter, op: IrOp, x: Value, sizes: Value) -> tuple[IrOp, tuple[Value, ...]]:
    """Return the Interpolate-11 that OpenVINO runs for an Interpolate-1, and its inputs after `x`."""
    mode, axes = op.get_choice("mode", ("nearest", "linear", "linear_onnx", "cubic")), sorted(op.get_ints("axes"))
    is_padded = any(op.get_ints("pads_begin") + op.get_ints("pads_end"))
    is_centered = mode.startswith("linear") and not is_padded and (x.rank, axes) != (4, [2, 3])
    coordinates = (
        "align_corners" if op.get_bool("align_corners", True) else "half_pixel" if is_centered else "asymmetric"
    )
    attributes = {
        "mode": "linear_onnx" if mode == "linear" and x.rank < 5 else mode,
        "shape_calculation_mode": "sizes",
        "nearest_mode": "simple",
        "coordinate_transformation_mode": coordinates,
    }
    return replace(op, opset=11, raw_attributes=op.raw_attributes | attributes), (sizes, emit.constant(axes, "i64"))


@register_converter("Interpolate", category="lookup", note="antialiasing only in the Pillow modes")
def _convert_interpolate(emit: Emitter, op: IrOp, x: Value, *inputs: Value) -> Value:
    if op.opset < 4:
        op, inputs = _upgrade_interpolate(emit, op, x, *inputs)
    mode = op.get_choice("mode", ("nearest", "linear", "linear_onnx", "cubic", *_PILLOW_MODES))
    uses_sizes = op.get_choice("shape_calculation_mode", ("sizes", "scales")) == "sizes"
    if op.opset >= 11:
        target, axes_inputs = inputs[0], inputs[1:]
    else:
        sizes_input, scales_input, axes_inputs = inputs[0], inputs[1], inputs[2:]
        target, unused_input = (sizes_input, scales_input) if uses_sizes else (scales_input, sizes_input)
        op.ignore_inputs(unused_input, reason="shape_calculation_mode selects the other input")
    axes = list(map(x.type.normalize_axis, axes_inputs[0].read_ints("axes") if axes_inputs else range(x.rank)))
    lower, upper = ((*op.get_ints(name), *[0] * x.rank)[: x.rank] for name in ("pads_begin", "pads_end"))
    x = pad_axes(emit, x, dict(enumerate(zip(lower, upper, strict=True))))
    shape, scales = list(x.shape), [1.0] * x.rank
    if uses_sizes:
        for axis, size in zip(axes, target.read_dims("sizes"), strict=True):
            shape[axis] = size
    else:
        for axis, scale in zip(axes, target.read_array("scales").tolist(), strict=True):
            if not 0 < scale < 2**31:
                raise ModelError(f"its scale {scale} must be positive")
            shape[axis], scales[axis] = compute_scaled_size(x.shape[axis], scale), scale
    resample = partial(
        _resample_changed_axes, emit, op, shape=tuple(shape), scales=None if uses_sizes else tuple(scales)
    )
    if mode == "nearest" or is_float(x.dtype):
        return resample(x)
    result, limits = resample(promote_integers(emit, x)), np.iinfo(DTYPES[x.dtype])
    return emit.cast(emit.apply("clip", emit.apply("round", result), limits.min, limits.max), x.dtype)


def _resample_changed_axes(emit: Emitter, op: IrOp, x: Value, shape: Shape, scales: tuple[float, ...] | None) -> Value:
    """OpenVINO copies an axis whose size does not change, whatever its scale and coordinate mode."""
    is_shifted = op.get_text("coordinate_transformation_mode", "") == "tf_half_pixel_for_nn"
    for axis, (input_size, output_size) in enumerate(zip(x.shape, shape, strict=True)):
        # From a scale of 1.5, only an axis of one element keeps its size, and any coordinate gives that element.
        if not (1 < scales[axis] < 1.5 if scales else is_shifted and input_size != output_size):
            continue
        if (is_unchanged := dims.equal(input_size, output_size)) == 0:
            continue
        if is_unchanged != 1:
            axis_scales = scales and tuple(scale if index == axis else 1.0 for index, scale in enumerate(scales))
            resized = _resample(emit, op, x, (*x.shape[:axis], output_size, *x.shape[axis + 1 :]), axis_scales)
            x = emit.apply("where", emit.scalar(is_unchanged, "bool"), fit_axis(emit, x, axis, output_size), resized)
        scales = scales and (*scales[:axis], 1.0, *scales[axis + 1 :])
    return _resample(emit, op, x, shape, scales)


def _resample(emit: Emitter, op: IrOp, x: Value, shape: Shape, scales: tuple[float, ...] | None) -> Value:
    mode, antialias, cube_coeff = op.get_text("mode"), op.get_bool("antialias"), op.get_float("cube_coeff", -0.75)
    coordinates = op.get_choice("coordinate_transformation_mode", STANDARD_COORDINATES, "half_pixel")
    rounding = op.get_choice("nearest_mode", _NEAREST_MODES, "round_prefer_floor")
    is_downscaling = int(min(scales) < 1) if scales else dims.any_of(map(dims.less, shape, x.shape))
    if mode in _PILLOW_MODES:
        # OpenVINO's exporter leaves cube_coeff at its default, and the CPU plugin always uses Pillow's coefficient.
        attributes = {"mode": _PILLOW_MODES[mode], "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
        return _resize_to_shape(emit, x, shape, **attributes)
    if mode == "cubic":
        attributes = {"mode": mode, "cubic_coeff_a": cube_coeff, "coordinate_transformation_mode": coordinates}
        if scales is None or coordinates == "align_corners":
            return _resize_to_shape(emit, x, shape, **attributes)
        return _resize_by_scales(emit, x, shape, scales, **attributes)
    if mode == "linear" and antialias:
        require(1 - is_downscaling, "antialiasing from {} down to {} is not supported", x.shape, shape)
    if mode != "nearest":
        return emit(Resize(shape, scales, "linear", coordinates), x)
    if rounding == "simple" and is_downscaling != 0:
        # "simple" rounds up on the axes that shrink, and down on the others.
        if scales:
            reduced_shape = tuple(b if scale < 1 else a for a, b, scale in zip(x.shape, shape, scales, strict=True))
            x = emit(
                Resize(reduced_shape, tuple(min(scale, 1.0) for scale in scales), "nearest", coordinates, "ceil"), x
            )
            scales = tuple(max(scale, 1.0) for scale in scales)
        else:
            x = emit(Resize(tuple(map(dims.minimum, x.shape, shape)), None, "nearest", coordinates, "ceil"), x)
        if x.shape == shape:
            return x
    return emit(Resize(shape, scales, "nearest", coordinates, _NEAREST_MODES[rounding]), x)


def _resize_to_shape(emit: Emitter, x: Value, shape: Shape, **attributes: Any) -> Value:
    return emit_onnx_op(emit, "Resize", x, None, None, emit.shape_value(shape, (x.rank,)), **attributes)


def _resize_by_scales(emit: Emitter, x: Value, shape: Shape, scales: tuple[float, ...], **attributes: Any) -> Value:
    """Where ONNX's Resize would give one element fewer, edge-pad the input first, which equals clamped sampling."""
    is_short = [
        dims.less(scale_dim(input_size, scale), output_size)
        for input_size, scale, output_size in zip(x.shape, scales, shape, strict=True)
    ]
    if attributes["coordinate_transformation_mode"] == "pytorch_half_pixel":
        is_single = dims.any_of(
            short * dims.equal(output_size, 1) for short, output_size in zip(is_short, shape, strict=True)
        )
        require(1 - is_single, "scales that only just resize {} to {} are not supported", x.shape, shape)
    extents = tuple(short * math.ceil(1 / scale) for short, scale in zip(is_short, scales, strict=True))
    if any(extent != 0 for extent in extents):
        x = emit(Pad((0,) * x.rank, extents, "edge"), x, emit.constant(0, x.dtype))
    result = emit_onnx_op(emit, "Resize", x, None, emit.constant(scales, "f32"), **attributes)
    for axis, size in enumerate(shape):
        result = slice_axis(emit, result, axis, 0, size)
    return result


@register_converter("GridSample", category="lookup")
def _convert_grid_sample(emit: Emitter, op: IrOp, x: Value, grid: Value) -> Value:
    attributes = {
        "mode": op.get_choice("mode", ("bilinear", "bicubic", "nearest"), "bilinear").removeprefix("bi"),
        "padding_mode": op.get_choice("padding_mode", ("zeros", "border", "reflection"), "zeros"),
    }
    promoted = x if is_float(x.dtype) else promote_integers(emit, x)
    return emit.cast(
        emit_onnx_op(emit, "GridSample", promoted, grid, align_corners=op.get_bool("align_corners"), **attributes),
        x.dtype,
    )


@register_converter("ROIAlign", category="lookup", note="averaging, but for the mode half_pixel")
def _convert_roi_align(emit: Emitter, op: IrOp, x: Value, boxes: Value, batch_indices: Value) -> Value:
    modes = {"asymmetric": "output_half_pixel", "half_pixel_for_nn": "half_pixel"}
    op.get_choice("mode", ("avg",))
    mode = op.get_choice("aligned_mode", modes, "asymmetric")
    require_float(x)
    return emit_onnx_op(
        emit, "RoiAlign", x, boxes, emit.cast(batch_indices, "i64"), coordinate_transformation_mode=modes[mode],
        output_height=op.get_int("pooled_h"), output_width=op.get_int("pooled_w"),
        sampling_ratio=op.get_int("sampling_ratio"), spatial_scale=op.get_float("spatial_scale"),
    )  # fmt: skip
