"""ONNX's ops that interpolate between elements: Resize, GridSample and RoiAlign."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.types import DTYPES, is_float, is_integer, require
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.emit import Emitter, UnsupportedError, Value
from stridescope.lowering.tensor_ops import align_to_axis, broadcast_to, index_axis, move_axis, reduce_axes
from stridescope.ops.lookup import Gather, GatherElements, Range
from stridescope.ops.windows import ROUND_UP_THRESHOLDS, STANDARD_COORDINATES, Resize

_FILTER_RADII = {"linear": 1, "cubic": 2}
_COORDINATE_MODES = (*STANDARD_COORDINATES, "half_pixel_symmetric", "tf_crop_and_resize")


def scale_dim(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    # The static case rounds the product to f32, so that 10 * 0.7 gives 7. The factor 1 + 2**-25 reproduces that.
    numerator, denominator = scale.as_integer_ratio()
    if denominator > 1 << 10:
        return size * (numerator * (2**25 + 1)) // (denominator * 2**25)
    return size * numerator // denominator


def _get_scales_attribute(op: OnnxOp) -> Sequence[float]:
    return (1.0, 1.0, op["height_scale"], op["width_scale"]) if op.opset < 7 else op["scales"]


def _promote_losslessly(emit: Emitter, x: Value) -> Value:
    """Convert `x` to floats. f32 holds integers of up to 16 bits exactly, and wider ones need f64."""
    return emit.cast(x, "f64") if not is_float(x.dtype) and DTYPES[x.dtype].itemsize > 2 else emit.promote_to_f32(x)


def _cast_saturating(emit: Emitter, x: Value, dtype: str) -> Value:
    """Truncate toward zero, and clip to the range of an integer `dtype`."""
    if not is_integer(dtype):
        return emit.cast(x, dtype)
    limits = np.iinfo(DTYPES[dtype])
    # f64 rounds the largest 64-bit integers up, out of their range.
    high = limits.max if limits.bits < 64 else math.nextafter(limits.max, 0)
    return emit.cast(emit.apply("clip", x, limits.min, high), dtype)


def _compute_resize_shape(
    emit: Emitter, op: OnnxOp, x: Value, axes: list[int], inputs: Sequence[Any]
) -> tuple[Shape, Any]:
    """Return the output shape, and the scales, or None if they are the ratios of the sizes."""
    factors, sizes = (*(value if value and value.type.element_count != 0 else None for value in inputs), None, None)[:2]

    def assign_to_axes(values: Sequence[Any], defaults: Sequence[Any]) -> tuple[Any, ...]:
        if len(values) != len(axes):
            raise ModelError(f"it has {len(values)} scales or sizes for {len(axes)} axes")
        values_by_axis = dict(zip(axes, values, strict=True))
        return tuple(values_by_axis.get(axis, default) for axis, default in enumerate(defaults))

    if not sizes:
        op.ignore_attributes("keep_aspect_ratio_policy", reason="it applies only to sizes")
        scales = assign_to_axes(
            factors.read_array("scales").tolist() if factors else _get_scales_attribute(op), [1.0] * x.rank
        )
        if not all(0 < scale < 2**31 for scale in scales):
            raise ModelError(f"its scales {list(scales)} must be positive")
        return tuple(map(scale_dim, x.shape, scales)), scales
    policy = op.get_choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    if policy == "stretch":
        return assign_to_axes(sizes.read_dims("sizes"), x.shape), None
    input_sizes = [x.shape[axis] for axis in axes]
    if not dims.is_static(input_sizes):
        raise UnsupportedError("it keeps the aspect ratio of a dynamic shape")
    ratios = np.divide(sizes.read_ints("sizes"), np.array(input_sizes))
    scale = float({"not_larger": ratios.min, "not_smaller": ratios.max}[policy]())
    output_sizes = [int(scale * dims.estimate_size(size) + 0.5) for size in input_sizes]
    return assign_to_axes(output_sizes, x.shape), assign_to_axes([scale] * len(axes), [1.0] * x.rank)


@register_converter("Resize", "Upsample", category="lookup", shape_input_indices=(3,))
def _convert_resize(emit: Emitter, op: OnnxOp, x: Value, *inputs: Value | None) -> Value:
    has_roi_input = op.opset >= 11 and op.name == "Resize"
    axes = [x.type.normalize_axis(axis) for axis in op.get("axes") or range(x.rank)]
    shape, scales = _compute_resize_shape(emit, op, x, axes, inputs[has_roi_input:])
    mode = op.get_choice("mode", ("nearest", *_FILTER_RADII, "bilinear")).removeprefix("bi")
    coordinates = op.get_choice("coordinate_transformation_mode", _COORDINATE_MODES) if has_roi_input else "asymmetric"
    rounding = op.get_choice("nearest_mode", (*ROUND_UP_THRESHOLDS, "floor", "ceil")) if has_roi_input else "floor"
    op.ignore_attributes("cubic_coeff_a", "exclude_outside", reason="only cubic and antialiased filters depend on them")
    op.ignore_attributes("extrapolation_value", reason="it applies only outside the roi")
    roi = inputs[0] if has_roi_input and inputs[0] and inputs[0].type.element_count != 0 else None
    if coordinates != "tf_crop_and_resize":
        op.ignore_inputs(roi, reason="it applies only to tf_crop_and_resize")
        roi = None
    elif roi:
        require(
            dims.equal(roi.type.element_count, 2 * len(axes)), "roi {} must have {} elements", roi.shape, 2 * len(axes)
        )
    is_antialiased = bool(op.get("antialias")) and mode != "nearest"
    if mode == "nearest" and not has_roi_input and scales and min(scales) < 1:
        # Before opset 11, downscaling rounds coordinates up, and upscaling rounds them down.
        upscales = tuple(max(scale, 1.0) for scale in scales)
        x = emit(Resize(tuple(map(scale_dim, x.shape, upscales)), upscales), x)
        return emit(Resize(shape, tuple(min(scale, 1.0) for scale in scales), rounding="ceil"), x)
    # The Resize primitive computes its weights in f32.
    if coordinates in STANDARD_COORDINATES and (
        mode == "nearest" or (mode == "linear" and not is_antialiased and x.dtype in ("f16", "f32"))
    ):
        return emit(Resize(shape, scales, mode, coordinates, rounding), x)
    result = x if mode == "nearest" else _promote_losslessly(emit, x)
    dtype, outside_masks = "f32" if mode == "nearest" else result.dtype, []
    for index, axis in enumerate(axes):
        input_size, output_size, scale = x.shape[axis], shape[axis], scales[axis] if scales else None
        if input_size == output_size and scale in (1, None) and not roi:
            continue
        is_valid = dims.all_of([dims.less(0, input_size), dims.less(-1, output_size)])
        require(is_valid, "{} cannot be resized to {}", x.shape, shape)
        region = (
            [index_axis(emit, emit.cast(roi, dtype), 0, index + offset) for offset in (0, len(axes))] if roi else []
        )
        source = _compute_source_coordinates(emit, coordinates, input_size, output_size, scale, dtype, *region)
        last_index = emit.scalar(input_size - 1, dtype)
        if roi:
            is_outside = emit.apply("or", emit.apply("less", source, 0), emit.apply("greater", source, last_index))
            outside_masks.append(align_to_axis(emit, is_outside, axis, x.rank))
        if mode == "nearest":
            nearest = emit.apply("ceil" if rounding == "ceil" else "floor", source)
            if rounding in ROUND_UP_THRESHOLDS:
                nearest += emit.cast(emit.apply("greater", source - nearest, ROUND_UP_THRESHOLDS[rounding]), dtype)
            result = emit(Gather(axis), result, _clamp_index(emit, nearest, last_index))
            continue
        if is_antialiased and scale is None and not dims.is_static([input_size, output_size]):
            emit.specialization_keys |= dims.find_symbols(input_size) | dims.find_symbols(output_size)
            raise UnsupportedError("it antialiases with a dynamic scale")
        filter_scale = (
            min(scale or dims.estimate_size(output_size) / dims.estimate_size(input_size), 1) if is_antialiased else 1
        )
        result = _resample_axis(emit, op, result, axis, source, filter_scale)
    for is_outside in outside_masks:
        result = emit.apply("where", is_outside, op.get("extrapolation_value", 0), result)
    if result.dtype == x.dtype or is_float(x.dtype):
        return emit.cast(result, x.dtype)
    return _cast_saturating(emit, emit.apply("round", result), x.dtype)


def _compute_source_coordinates(
    emit: Emitter, mode: str, input_size: Dim, output_size: Dim, factor: float | None, dtype: str, *region: Value
) -> Value:
    """Return the input coordinate of each output index on one axis."""
    indices = emit(Range(0, output_size, 1, dtype))
    input_length, output_length = emit.scalar(input_size, dtype), emit.scalar(output_size, dtype)
    scale = emit.constant(factor, dtype) if factor else output_length / input_length
    half_pixel, is_single = (indices + 0.5) / scale - 0.5, emit.apply("equal", output_length, 1)
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = region or (emit.constant(0, dtype), emit.constant(1, dtype))
        single_coordinate = (end + start) * (input_length - 1) * (0.5 if mode != "align_corners" else 0)
        source = indices * (end - start) * (input_length - 1) / (output_length - 1) + start * (input_length - 1)
        return emit.apply("where", is_single, single_coordinate, source)
    if mode == "half_pixel_symmetric":
        return input_length / 2 * (1 - output_length / (scale * input_length)) + half_pixel
    if mode == "pytorch_half_pixel":
        return emit.apply("where", is_single, 0, half_pixel)
    sources = {"half_pixel": half_pixel, "asymmetric": indices / scale, "tf_half_pixel_for_nn": (indices + 0.5) / scale}
    return sources[mode]


def _clamp_index(emit: Emitter, coordinate: Value, last_index: Value) -> Value:
    """Clamp `coordinate` to a valid i32 index. NaN becomes 0."""
    non_negative = emit.apply("where", emit.apply("greater", coordinate, 0), coordinate, 0)
    return emit.cast(emit.apply("min", non_negative, last_index), "i32")


def _compute_filter_weight(emit: Emitter, mode: str, offset: Value, coefficient: float = -0.75) -> Value:
    distance = emit.apply("abs", offset)
    if mode == "linear":
        return emit.apply("max", 1 - distance, 0)
    near = (distance * (coefficient + 2) - (coefficient + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * coefficient
    return emit.apply(
        "where", emit.apply("less", distance, 1), near, emit.apply("where", emit.apply("less", distance, 2), far, 0)
    )


def _resample_axis(emit: Emitter, op: OnnxOp, x: Value, axis: int, source: Value, filter_scale: float) -> Value:
    """Resample one axis: gather the filter's taps around each `source` coordinate, and sum them with their weights."""
    mode = op["mode"].replace("bilinear", "linear")
    radius, last_index = math.ceil(_FILTER_RADII[mode] / filter_scale), emit.scalar(x.shape[axis] - 1, source.dtype)
    source = align_to_axis(emit, source, 0, 2)
    taps = emit.apply("floor", source) + emit(Range(1 - radius, 2 * radius, 1, source.dtype))
    weights = _compute_filter_weight(emit, mode, (taps - source) * filter_scale, op.get("cubic_coeff_a", -0.75))
    if op.get("exclude_outside"):
        weights = emit.apply("where", emit.apply("equal", emit.apply("clip", taps, 0, last_index), taps), weights, 0)
    if op.get("exclude_outside") or filter_scale < 1:
        weights = weights / reduce_axes(emit, weights, "sum", 1)
    weights = emit.reshape(emit.cast(weights, x.dtype), (*weights.shape, *[1] * (x.rank - 1 - axis)))
    return reduce_axes(
        emit, emit(Gather(axis), x, _clamp_index(emit, taps, last_index)) * weights, "sum", axis + 1, keep_dims=False
    )


def _reflect_coordinates(emit: Emitter, coordinates: Value, low: float, span: Value) -> Value:
    wrapped = emit.apply("fmod", emit.apply("abs", coordinates - low), emit.apply("max", span * 2, 1e-30))
    return emit.apply("min", wrapped, emit.apply("abs", span * 2 - wrapped)) + low


@register_converter("GridSample", category="lookup")
def _convert_grid_sample(emit: Emitter, op: OnnxOp, x: Value, grid: Value) -> Value:
    mode = op.get_choice("mode", ("linear", "nearest", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    padding_mode = op.get_choice("padding_mode", ("zeros", "border", "reflection"))
    (batch, channels, *spatial_sizes), aligns_corners = x.shape, bool(op.get("align_corners"))
    if grid.rank != x.rank or grid.shape[-1] != len(spatial_sizes):
        raise ModelError(f"a grid of {grid.type} does not fit {x.type}")
    point_count = dims.product(grid.shape[1:-1])
    points = emit.reshape(emit.promote_to_f32(grid), (batch, 1, point_count, len(spatial_sizes)))
    taps = []
    for axis, length in enumerate(spatial_sizes):
        size, normalized = emit.scalar(length, points.dtype), index_axis(emit, points, 3, len(spatial_sizes) - 1 - axis)
        last_index = size - 1
        source = (normalized + 1) / 2 * last_index if aligns_corners else ((normalized + 1) * size - 1) / 2
        reflection_range = (0, last_index) if aligns_corners else (-0.5, size)
        if mode != "cubic" and padding_mode != "zeros":
            if padding_mode == "reflection":
                source = _reflect_coordinates(emit, source, *reflection_range)
            source = emit.apply("clip", source, 0, last_index)
        axis_taps = []
        for step in [0] if mode == "nearest" else range(1 - _FILTER_RADII[mode], 1 + _FILTER_RADII[mode]):
            if mode == "nearest":
                tap, weight = emit.apply("round", source), emit.constant(1, source.dtype)
            else:
                tap = emit.apply("floor", source) + step
                weight = _compute_filter_weight(emit, mode, tap - source)
            tap = _reflect_coordinates(emit, tap, *reflection_range) if padding_mode == "reflection" else tap
            offset = _clamp_index(emit, tap, last_index) * emit.scalar(dims.product(spatial_sizes[axis + 1 :]), "i32")
            axis_taps.append((offset, weight, emit.apply("equal", emit.apply("clip", tap, 0, last_index), tap)))
        taps.append(axis_taps)
    flat, terms = emit.reshape(x, (batch, channels, dims.product(spatial_sizes))), []
    for corner in itertools.product(*taps):
        indices, weights, is_inside = zip(*corner, strict=True)
        term = emit(
            GatherElements(2), flat, broadcast_to(emit, reduce(Value.__add__, indices), (batch, channels, point_count))
        )
        if mode != "nearest":
            term = _promote_losslessly(emit, term)
            term = term * emit.cast(reduce(Value.__mul__, weights), term.dtype)
        if padding_mode == "zeros":
            # A zero weight would turn an infinite edge pixel into NaN.
            term = emit.apply("where", reduce(partial(emit.apply, "and"), is_inside), term, 0)
        terms.append(term)
    result = terms[0] if mode == "nearest" else _cast_saturating(emit, reduce(Value.__add__, terms), x.dtype)
    return emit.reshape(result, (batch, channels, *grid.shape[1:-1]))


@register_converter("RoiAlign", category="lookup")
def _convert_roi_align(emit: Emitter, op: OnnxOp, x: Value, boxes: Value, batch_indices: Value) -> Value:
    """Every region is sampled on the finest grid that any needs, and the points that it does not need are masked."""
    is_max = op.get_choice("mode", ("avg", "max")) == "max"
    is_half_pixel = op.get_choice("coordinate_transformation_mode", ("output_half_pixel", "half_pixel")) == "half_pixel"
    (image_count, channels, *spatial_sizes), promoted = x.shape, emit.promote_to_f32(x)
    if x.rank != 4 or boxes.rank != 2 or batch_indices.rank != 1:
        raise ModelError(
            f"X {x.type}, rois {boxes.type} and batch_indices {batch_indices.type} must have ranks 4, 2 and 1"
        )
    expected_shape = (batch_indices.shape[0], 4)
    require(
        dims.all_of(map(dims.equal, boxes.shape, expected_shape)), "rois {} must be {}", boxes.shape, expected_shape
    )
    dtype = promoted.dtype
    corners = emit.cast(boxes, dtype) * op["spatial_scale"] - (0.5 if is_half_pixel else 0.0)
    taps, needed_masks, inside_masks = [], [], []
    for axis, name in enumerate(("output_height", "output_width")):
        start, end = (align_to_axis(emit, index_axis(emit, corners, 1, column - axis), 0, 5) for column in (1, 3))
        bin_size = (end - start if is_half_pixel else emit.apply("max", end - start, 1)) / op[name]
        sample_count = (
            emit.constant(op["sampling_ratio"], dtype) if op["sampling_ratio"] > 0 else emit.apply("ceil", bin_size)
        )
        largest_count = reduce_axes(emit, sample_count, "max", *range(sample_count.rank))
        [max_sample_count] = emit.cast(emit.apply("max", largest_count, 1), "i64").read_dims("grid")
        bins, points = (
            align_to_axis(emit, emit(Range(0, size, 1, dtype)), grid_axis + 2 * axis, 5)
            for grid_axis, size in ((1, op[name]), (2, max_sample_count))
        )
        source = start + bins * bin_size + (points + 0.5) * bin_size / sample_count
        last_index = emit.scalar(spatial_sizes[axis] - 1, dtype)
        # A region without points has one that is outside, so that its maximum is 0.
        needed_masks.append(emit.apply("less", points, emit.apply("max", sample_count, 1)))
        inside_masks += [
            emit.apply("equal", emit.apply("clip", source, -1, last_index + 1), source),
            emit.apply("less", points, sample_count),
        ]
        source, divisor = emit.apply("clip", source, 0, last_index), 1 if is_max else sample_count
        axis_taps = []
        for step in (0, 1):
            tap = emit.apply("floor", source) + step
            index = _clamp_index(emit, tap, last_index)
            axis_taps.append((index, _compute_filter_weight(emit, "linear", tap - source) / divisor))
        taps.append(axis_taps)
    pixels = emit.reshape(
        move_axis(emit, promoted, 1, 3), (image_count * spatial_sizes[0] * spatial_sizes[1], channels)
    )
    height, width = (emit.scalar(size, "i64") for size in spatial_sizes)
    image_offsets, terms = align_to_axis(emit, emit.cast(batch_indices, "i64"), 0, 5) * height, []
    for (row, row_weight), (column, column_weight) in itertools.product(*taps):
        corner_values = emit(
            Gather(0), pixels, (image_offsets + emit.cast(row, "i64")) * width + emit.cast(column, "i64")
        )
        terms.append(corner_values * unsqueeze_axes(emit, row_weight * column_weight, [5]))

    def apply_masks(masks: Sequence[Value], values: Value, fill: float) -> Value:
        return emit.apply("where", unsqueeze_axes(emit, reduce(partial(emit.apply, "and"), masks), [-1]), values, fill)

    # The mode max takes the largest weighted corner, as ONNX Runtime and the standard's node test do.
    samples = apply_masks(inside_masks, reduce(partial(emit.apply, "max" if is_max else "add"), terms), 0)
    samples = apply_masks(needed_masks, samples, -np.inf) if is_max else samples
    pooled = reduce_axes(emit, samples, "max" if is_max else "sum", 2, 4, keep_dims=False)
    return emit.cast(move_axis(emit, pooled, 3, 1), x.dtype)
