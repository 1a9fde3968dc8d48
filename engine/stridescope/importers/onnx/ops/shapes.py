"""ONNX's ops on shapes, and those that move or look up data."""

import math
from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.layers import require_test_mode
from stridescope.importers.onnx.ops.nchwc import BLOCK_SIZES_ATTRIBUTE
from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import is_integer, require
from stridescope.lowering.composite import (
    BroadcastTo,
    ReshapeTo,
    ShapeOf,
    Split,
    VariadicSplit,
    resolve_lengths,
    split_axis,
    squeeze_axes,
    unsqueeze_axes,
)
from stridescope.lowering.emit import Emitter, UnsupportedError, Value
from stridescope.ops.base import Constant
from stridescope.ops.lookup import Gather, GatherND, Range
from stridescope.ops.movement import Broadcast, Concat, Crop, Permute
from stridescope.ops.windows import Pad

_UNBOUNDED_INDEX = 2**31 - 1
"""No axis is this long, so a slice bound of at least this magnitude is unbounded."""


@register_converter("Identity", category="movement", takes_sequences=True)
def _convert_identity(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return x


@register_converter("Dropout", category="movement", note="training mode on the host")
def _convert_dropout(
    emit: Emitter, op: OnnxOp, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    if training and training.read_array("training mode").any() and not (ratio and ratio.read_array("ratio") == 0):
        raise UnsupportedError("it is in training mode")
    if op.get("ratio") != 0:
        require_test_mode(op)
    op.ignore_attributes("seed", "is_test", reason="inference drops no element")
    op.ignore_inputs(ratio, reason="inference drops no element")
    if op.output_count == 1:
        return [x]
    # Before opset 12 the specification leaves the mask of an inference unfilled, and ONNX Runtime gives zeros.
    return [x, emit(Broadcast(x.shape), emit.constant(op.opset >= 12, "bool" if op.opset >= 10 else x.dtype))]


@register_converter("Shape", category="shape")
def _convert_shape(emit: Emitter, op: OnnxOp, x: Value) -> Sequence[Value]:
    op.ignore_inputs(x, reason="only its shape is used")
    return ShapeOf(op.get("start", 0), op.get("end")).expand(emit, x)


@register_converter("Size", category="shape")
def _convert_size(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    op.ignore_inputs(x, reason="only its shape is used")
    return emit.shape_value([x.type.element_count], ())


@register_converter("ConstantOfShape", category="shape", shape_input_indices=(0,))
def _convert_constant_of_shape(emit: Emitter, op: OnnxOp, shape: Value) -> Value:
    value = emit(Constant(op["value"])) if "value" in op.attribute_values else emit.constant(0, "f32")
    result = emit(Broadcast(shape.read_dims("shape")), emit.reshape(value, ()))
    return result.with_declared_dtype(value.type.declared_dtype)


@register_converter("Range", category="lookup", shape_input_indices=(0, 1, 2))
def _convert_range(emit: Emitter, op: OnnxOp, *operands: Value) -> Value:
    dtype = operands[0].dtype
    op.ignore_attributes("stash_type", reason="the elements are computed in at least f32")
    if is_integer(dtype):
        [start], [limit], [step] = (value.read_dims("start, limit and step") for value in operands)
        require(1 - dims.equal(step, 0), "its step is 0")
        return emit(Range(start, dims.maximum(-((start - limit) // step), 0), step, dtype))
    first, last, delta = (emit.reshape(emit.promote_to_f32(value), ()) for value in operands)
    # A quotient just above an integer rounds down to it in f32, which would drop the last element.
    constant_step = operands[2].weight.scalar if operands[2].weight else None
    is_division_exact = constant_step is not None and abs(math.frexp(constant_step)[0]) == 0.5
    quotient_dtype = first.dtype if is_division_exact else "f64"
    quotient = emit.cast(last - first, quotient_dtype) / emit.cast(delta, quotient_dtype)
    [count] = emit.cast(emit.apply("ceil", quotient), "i64").read_dims("length")
    return emit.cast(emit(Range(0, dims.maximum(count, 0), 1, first.dtype)) * delta + first, dtype)


@register_converter("Reshape", category="movement", shape_input_indices=(1,))
def _convert_reshape(emit: Emitter, op: OnnxOp, x: Value, shape: Value | None = None) -> Sequence[Value]:
    if op.get(BLOCK_SIZES_ATTRIBUTE):
        op.ignore_inputs(shape, reason="it splits off or merges the NCHWc block, which the logical shape does not have")
        return [x]
    shape = shape or emit.constant(op["shape"], "i64")
    return ReshapeTo(zero_keeps=not op.get("allowzero")).expand(emit, x, shape)


@register_converter("Flatten", category="movement")
def _convert_flatten(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    axis = op.get("axis", 1)
    axis = axis if axis == x.rank else x.type.normalize_axis(axis)
    return emit.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@register_converter("Squeeze", category="movement")
def _convert_squeeze(emit: Emitter, op: OnnxOp, x: Value, axes: Value | None = None) -> Value:
    axis_indices = op.get_integers("axes", axes)
    if not axis_indices:
        # The rank depends on which sizes are 1.
        emit.specialization_keys = emit.specialization_keys.union(*map(dims.find_symbols, x.shape))
    return squeeze_axes(emit, x, x.type.normalize_axes(axis_indices or ()) or None)


@register_converter("Unsqueeze", category="movement")
def _convert_unsqueeze(emit: Emitter, op: OnnxOp, x: Value, axes: Value | None = None) -> Value:
    return unsqueeze_axes(emit, x, axes.read_ints("axes") if axes else op["axes"])


@register_converter("Transpose", category="movement")
def _convert_transpose(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit(Permute(tuple(map(x.type.normalize_axis, op.get("perm") or reversed(range(x.rank))))), x)


@register_converter("Expand", category="movement", shape_input_indices=(1,))
def _convert_expand(emit: Emitter, op: OnnxOp, x: Value, shape: Value) -> Sequence[Value]:
    return BroadcastTo("bidirectional").expand(emit, x, shape)


@register_converter("Tile", category="movement", shape_input_indices=(1,))
def _convert_tile(emit: Emitter, op: OnnxOp, x: Value, repeats: Value, axis: Value | None = None) -> Value:
    counts = repeats.read_dims("repeats")
    if op.opset < 6 and axis:
        [count], [tiled_axis] = counts, map(x.type.normalize_axis, axis.read_ints("axis"))
        counts = tuple(count if index == tiled_axis else 1 for index in range(x.rank))
    if len(counts) != x.rank:
        raise ModelError(f"it has {len(counts)} repeats for an input of rank {x.rank}")
    shape = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    return emit(Broadcast(shape, tiles=True), x)


@register_converter("Concat", category="movement")
def _convert_concat(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    nonempty = [value for value in inputs if 0 not in value.shape] or inputs
    axis = op.get("axis", 1) if op.opset < 4 else op["axis"]
    return emit(Concat(nonempty[0].type.normalize_axis(axis)), *nonempty)


@register_converter("Split", category="movement", shape_input_indices=(1,))
def _convert_split(emit: Emitter, op: OnnxOp, x: Value, lengths: Value | None = None) -> Sequence[Value]:
    axis = x.type.normalize_axis(op.get("axis", 0))
    if (output_count := op.get("num_outputs")) not in (None, op.output_count):
        raise ModelError(f"its attribute 'num_outputs' = {output_count} does not match its {op.output_count} outputs")
    if lengths is None and op.get("split"):
        lengths = emit.constant(op["split"], "i64")
    elif lengths and op.opset < 2:
        # In opset 1 the lengths have the type of the data.
        lengths = emit.cast(lengths, "i64")
    if lengths and lengths.type.element_count != 0:
        return VariadicSplit().expand(emit, x, emit.constant(axis, "i64"), lengths)
    if output_count is None:
        return Split(op.output_count).expand(emit, x, emit.constant(axis, "i64"))
    # From opset 18 the last output may be shorter.
    chunk_size = dims.ceil_divide(x.shape[axis], op.output_count)
    return split_axis(
        emit, x, axis, resolve_lengths((*[chunk_size] * (op.output_count - 1), -1), x.shape[axis]), is_constant=True
    )


def _compute_slice_range(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """Return the first index and the element count of a slice of one axis."""
    require(1 - dims.equal(step, 0), "a step is 0")
    is_reverse = dims.less(step, 0)

    def clamp_bound(bound: Dim, low: Dim, high: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= _UNBOUNDED_INDEX:
            return high if bound > 0 else low
        if isinstance(bound, int) and bound < 0 and is_reverse == 0:
            return dims.maximum(bound + size, low)
        return dims.minimum(dims.maximum(bound + dims.less(bound, 0) * size, low), high)

    first, stop = clamp_bound(start, 0, size - is_reverse), clamp_bound(end, -is_reverse, size - is_reverse)
    if isinstance(start, int) and start >= 0 and is_reverse == 0:
        # A start beyond the axis needs no clamp here, which keeps the sizes of chained slices simple.
        return first, dims.maximum(dims.ceil_divide(stop - start, step), 0)
    count = dims.select(is_reverse, dims.ceil_divide(first - stop, -step), dims.ceil_divide(stop - first, step))
    return first, dims.maximum(count, 0)


@register_converter("Slice", category="movement", shape_input_indices=(1, 2, 4))
def _convert_slice(emit: Emitter, op: OnnxOp, x: Value, *inputs: Value | None) -> Value:
    starts_input, ends_input, axes_input, steps_input = pad_inputs(inputs, 4)
    begins = starts_input.read_dims("starts") if starts_input else op["starts"]
    ends = ends_input.read_dims("ends") if ends_input else op["ends"]
    axes = [x.type.normalize_axis(axis) for axis in op.get_integers("axes", axes_input) or range(len(begins))]
    strides = steps_input.read_dims("steps") if steps_input else [1] * len(axes)
    if not len(begins) == len(ends) == len(axes) == len(strides):
        raise ModelError(f"it has {len(begins)} starts, {len(ends)} ends, {len(axes)} axes and {len(strides)} steps")
    starts: list[Dim] = [0] * x.rank
    steps: list[Dim] = [1] * x.rank
    sizes = list(x.shape)
    for axis, begin, end, step in zip(axes, begins, ends, strides, strict=True):
        starts[axis], sizes[axis] = _compute_slice_range(x.shape[axis], begin, end, step)
        steps[axis] = max(min(step, _UNBOUNDED_INDEX), -_UNBOUNDED_INDEX) if isinstance(step, int) else step
    is_constant = all(value.weight for value in inputs if value)
    single_axis = axes[0] if len(axes) == 1 else None
    return emit(Crop(tuple(starts), tuple(sizes), tuple(steps), single_axis, "slice", is_constant), x)


@register_converter("Gather", category="lookup")
def _convert_gather(emit: Emitter, op: OnnxOp, x: Value, indices: Value) -> Value:
    return emit(Gather(x.type.normalize_axis(op.get("axis", 0))), x, indices)


@register_converter("GatherND", category="lookup")
def _convert_gather_nd(emit: Emitter, op: OnnxOp, x: Value, indices: Value) -> Value:
    batch_rank = op.get("batch_dims", 0)
    if batch_rank == 1 and x.shape[:1] == (1,) and isinstance(indices.shape[0], int) and indices.shape[0] > 1:
        # ONNX Runtime shares one batch of data among all batches of indices.
        x, batch_rank = emit.reshape(x, x.shape[1:]), 0
    return emit(GatherND(batch_rank), x, indices)


@register_converter("Pad", category="lookup", shape_input_indices=(1,))
def _convert_pad(emit: Emitter, op: OnnxOp, x: Value, *inputs: Value | None) -> Value:
    pads, fill, axes_input = pad_inputs(inputs, 3)
    amounts = pads.read_dims("pads") if pads else op["pads" if op.opset >= 2 else "paddings"]
    axes = [x.type.normalize_axis(axis) for axis in op.get_integers("axes", axes_input) or range(x.rank)]
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"it has {len(amounts)} pads for {len(axes)} axes; expected {2 * len(axes)}")
    sides = [dict(zip(axes, side, strict=True)) for side in (amounts[: len(axes)], amounts[len(axes) :])]
    pads_begin, pads_end = (tuple(side.get(axis, 0) for axis in range(x.rank)) for side in sides)
    mode = op.get_choice("mode", ("constant", "edge", "reflect", "wrap"))
    if x.rank == 0:
        op.ignore_inputs(fill, reason="a scalar has no axis to pad")
        op.ignore_attributes("value", reason="a scalar has no axis to pad")
        return x
    value = (
        emit.reshape(fill, ()) if fill and fill.type.element_count != 0 else emit.constant(op.get("value", 0), x.dtype)
    )
    if mode != "constant" and any(dims.get_bounds(amount)[0] < 0 for amount in amounts):
        # Crop first: the elements that negative pads remove must not be replicated.
        crops = [
            (dims.maximum(-begin, 0), dims.maximum(-end, 0)) for begin, end in zip(pads_begin, pads_end, strict=True)
        ]
        sizes = tuple(size - begin - end for size, (begin, end) in zip(x.shape, crops, strict=True))
        x = emit(Crop(tuple(begin for begin, _ in crops), sizes, (1,) * x.rank), x)
        pads_begin, pads_end = (tuple(dims.maximum(amount, 0) for amount in side) for side in (pads_begin, pads_end))
    return emit(Pad(pads_begin, pads_end, mode), x, value)


def _is_depth_first(op: OnnxOp) -> bool:
    return bool(op.get_choice("mode", ("DCR", "CRD")) == "DCR")


@register_converter("DepthToSpace", category="movement")
def _convert_depth_to_space(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    (batch, channels, *space), block_size = x.shape, op["blocksize"]
    spatial_rank, is_depth_first = len(space), _is_depth_first(op)
    depth, blocks = channels // block_size**spatial_rank, [block_size] * spatial_rank
    split = emit.reshape(x, (batch, *blocks, depth, *space) if is_depth_first else (batch, depth, *blocks, *space))
    depth_axis, first_block_axis = (1 + spatial_rank, 1) if is_depth_first else (1, 2)
    pairs = (axis for index in range(spatial_rank) for axis in (2 + spatial_rank + index, first_block_axis + index))
    permuted_blocks = emit(Permute((0, depth_axis, *pairs)), split)
    return emit.reshape(permuted_blocks, (batch, depth, *(size * block_size for size in space)))


@register_converter("SpaceToDepth", category="movement")
def _convert_space_to_depth(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    (batch, channels, *space), block_size = x.shape, op["blocksize"]
    split = emit.reshape(x, (batch, channels, *(n for size in space for n in (size // block_size, block_size))))
    block_axes, spatial_axes = range(3, split.rank, 2), range(2, split.rank, 2)
    order = (0, *block_axes, 1, *spatial_axes) if _is_depth_first(op) else (0, 1, *block_axes, *spatial_axes)
    permuted_blocks = emit(Permute(order), split)
    return emit.reshape(
        permuted_blocks, (batch, channels * block_size ** len(space), *(size // block_size for size in space))
    )
