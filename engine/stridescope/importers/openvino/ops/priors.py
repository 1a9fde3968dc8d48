"""OpenVINO's prior boxes for SSD. They depend only on shapes, so they fold to constants if those are static."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir.dims import Shape
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, concat_values
from stridescope.ops.lookup import Range

type Box = tuple[float, float, float, float]
"""(xmin, ymin, xmax, ymax) in pixels, relative to the center of a grid cell."""

_RATIO_TOLERANCE = 1e-6
_MAX_BOXES_PER_CELL = 1 << 16


def _make_box(width: float, height: float, x: float = 0, y: float = 0) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _read_aspect_ratios(op: IrOp) -> list[float]:
    """Return the square roots of the distinct ratios, starting with 1."""
    ratios, is_flipped = [1.0], op.get_bool("flip")
    for ratio in op.get_floats("aspect_ratio"):
        if all(abs(ratio - other) >= _RATIO_TOLERANCE for other in ratios):
            ratios += [ratio, 1 / ratio] if is_flipped else [ratio]
    return list(map(math.sqrt, ratios))


def _iterate_dense_boxes(op: IrOp) -> Iterator[Box]:
    """Yield a square grid of boxes, with `density` rows, for each fixed size and ratio."""
    ratios = _read_aspect_ratios(op)
    ratios = list(map(math.sqrt, op.get_floats("fixed_ratio"))) or ratios
    for size, density in zip(op.get_floats("fixed_size"), map(int, op.get_floats("density")), strict=True):
        shift = int(size / density)
        first = (shift - int(size)) / 2
        for ratio in ratios:
            for index in range(density**2):
                row, column = divmod(index, density)
                yield _make_box(size * ratio, size / ratio, first + column * shift, first + row * shift)


def _iterate_sized_boxes(op: IrOp, scales_all_sizes: bool) -> Iterator[Box]:
    min_sizes, max_sizes, ratios = op.get_floats("min_size"), op.get_floats("max_size"), _read_aspect_ratios(op)[1:]
    is_max_first = op.get_bool("min_max_aspect_ratios_order", True)
    for index, size in enumerate(min_sizes):
        yield _make_box(size, size)
        if scales_all_sizes:
            large = [_make_box(*[math.sqrt(size * max_size)] * 2) for max_size in max_sizes[index : index + 1]]
            stretched = [_make_box(size * ratio, size / ratio) for ratio in ratios]
            yield from large + stretched if is_max_first else stretched + large
    if min_sizes and not scales_all_sizes:
        yield from (_make_box(min_sizes[0] * ratio, min_sizes[0] / ratio) for ratio in ratios)


def _emit_box_table(emit: Emitter, boxes: Iterator[Box]) -> Value:
    table = list(itertools.islice(boxes, _MAX_BOXES_PER_CELL + 1))
    if len(table) > _MAX_BOXES_PER_CELL:
        raise ModelError(f"it has more than the limit of {_MAX_BOXES_PER_CELL:,} boxes in each grid cell")
    return emit.constant(np.reshape(table, (-1, 4)), "f32")


def _emit_priors(
    emit: Emitter,
    op: IrOp,
    grid_shape: Shape,
    image_shape: Shape,
    boxes: Value,
    steps: Sequence[Value | float] | None,
    offset: float,
    clips_to_image: bool = False,
) -> Value:
    """Return [2, 4 * prior_count]: the normalized corners of `boxes` at each grid cell, and their variances.

    Args:
        steps: The distance between rows and between columns, in pixels. With None, the grid spans the image.
        offset: The position of a center within its cell, from 0 to 1.
        clips_to_image: Whether to clip the minimum corner at 0 and the maximum corner at 1.
    """
    height, width = (emit.scalar(size, "f32") for size in image_shape)
    row_count, column_count = grid_shape
    steps = steps or (height / emit.scalar(row_count, "f32"), width / emit.scalar(column_count, "f32"))
    y = emit.reshape((emit(Range(0, row_count, 1, "f32")) + offset) * steps[0], (row_count, 1, 1, 1))
    x = emit.reshape((emit(Range(0, column_count, 1, "f32")) + offset) * steps[1], (column_count, 1, 1))
    is_x = emit.constant([1, 0, 1, 0], "bool")
    corners = (emit.apply("where", is_x, x, y) + boxes) / emit.apply("where", is_x, width, height)
    if clips_to_image:
        low, high = emit.constant([0, 0, -np.inf, -np.inf], "f32"), emit.constant([np.inf, np.inf, 1, 1], "f32")
        corners = emit.apply("clip", corners, low, high)
    if op.get_bool("clip"):
        corners = emit.apply("clip", corners, 0, 1)
    variances = broadcast_to(emit, emit.constant(op.get_floats("variance") or [0.1], "f32"), corners.shape)
    return concat_values(emit, [emit.reshape(row, (1, corners.type.element_count)) for row in (corners, variances)], 0)


@register_converter("PriorBox", category="lookup", shape_input_indices=(0, 1))
def _convert_prior_box(emit: Emitter, op: IrOp, grid_size: Value, image_size: Value) -> Value:
    grid_shape, image_shape = grid_size.read_dims("output size"), image_size.read_dims("image size")
    scales_all_sizes, is_dense = op.get_bool("scale_all_sizes", True), bool(op.get_floats("fixed_size"))
    if is_dense and op.get_floats("min_size"):
        raise ModelError("fixed_size together with min_size is not supported")
    op.ignore_attributes(
        "density", "fixed_ratio", "max_size", "min_max_aspect_ratios_order", reason="each applies to one kind of size"
    )
    boxes = _emit_box_table(emit, _iterate_dense_boxes(op) if is_dense else _iterate_sized_boxes(op, scales_all_sizes))
    step, offset = op.get_float("step", 0), op.get_float("offset", 0)
    pixel_step: Value | float = step
    if not scales_all_sizes:
        # As in MXNet, min_size and step are fractions of the image height.
        height = emit.scalar(image_shape[0], "f32")
        boxes = boxes if is_dense else boxes * height
        pixel_step = height / emit.scalar(grid_shape[0], "f32") if step == -1 else height * step
    steps = (pixel_step, pixel_step) if step else None
    return _emit_priors(emit, op, grid_shape, image_shape, boxes, steps, offset if step else 0.5, is_dense)


@register_converter("PriorBoxClustered", category="lookup", shape_input_indices=(0, 1))
def _convert_clustered_prior_box(emit: Emitter, op: IrOp, grid_size: Value, image_size: Value) -> Value:
    sizes = zip(op.get_floats("width"), op.get_floats("height"), strict=True)
    boxes, step = _emit_box_table(emit, itertools.starmap(_make_box, sizes)), op.get_float("step", 0)
    steps = [op.get_float(name, 0) or step for name in ("step_h", "step_w")]
    shapes = grid_size.read_dims("output size"), image_size.read_dims("image size")
    return _emit_priors(emit, op, *shapes, boxes, steps if any(steps) else None, op.get_float("offset", 0))
