"""OpenVINO's shape and data movement ops."""

from collections.abc import Sequence
from typing import Any

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import is_float
from stridescope.lowering.composite import BroadcastTo, ReshapeTo, Split, VariadicSplit, squeeze_axes, unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import concat_values, flip_axes, move_axis, pad_axes, slice_axis
from stridescope.ops.lookup import Gather, Range
from stridescope.ops.windows import Pad

_UNBOUNDED_INDEX = 2**62


@register_converter("ShapeOf", category="shape")
def _convert_shape_of(emit: Emitter, op: IrOp, x: Value) -> Value:
    op.ignore_inputs(x, reason="only its shape is read")
    return emit.cast(emit.shape_value(x.shape, (x.rank,)), op.get_dtype("output_type"))


@register_converter("Reshape", category="movement", shape_input_indices=(1,))
def _convert_reshape(emit: Emitter, op: IrOp, x: Value, shape: Value) -> Sequence[Value]:
    return ReshapeTo(zero_keeps=op.get_bool("special_zero")).expand(emit, x, shape)


@register_converter("Squeeze", category="movement")
def _convert_squeeze(emit: Emitter, op: IrOp, x: Value, axes: Value | None = None) -> Value:
    """A listed axis whose size is not 1 is kept."""
    allow_axis_skip = op.get_bool("allow_axis_skip")
    if not axes or not (axis_list := axes.read_ints("axes")):
        return emit_onnx_op(emit, "Squeeze", x)
    if allow_axis_skip and not dims.is_static(x.shape[axis] for axis in axis_list):
        emit.specialization_keys |= x.find_roots()
    unit_axes = {x.type.normalize_axis(axis) for axis in axis_list if dims.equal(x.shape[axis], 1) != 0}
    return squeeze_axes(emit, x, list(unit_axes)) if unit_axes else x


@register_converter("Unsqueeze", category="movement")
def _convert_unsqueeze(emit: Emitter, op: IrOp, x: Value, axes: Value) -> Value:
    return unsqueeze_axes(emit, x, axes.read_ints("axes"))


@register_converter("Transpose", category="movement")
def _convert_transpose(emit: Emitter, op: IrOp, x: Value, order: Value) -> Value:
    return emit_onnx_op(emit, "Transpose", x, perm=order.read_ints("order"))


@register_converter("Concat", category="movement")
def _convert_concat(emit: Emitter, op: IrOp, *parts: Value) -> Value:
    return emit_onnx_op(emit, "Concat", *parts, axis=op.get_int("axis"))


@register_converter("Split", category="movement")
def _convert_split(emit: Emitter, op: IrOp, x: Value, axis: Value) -> Sequence[Value]:
    if op.get_int("num_splits") != len(op.is_output_used):
        raise ModelError(f"it has {len(op.is_output_used)} outputs, but num_splits={op.get_int('num_splits')}")
    return Split(len(op.is_output_used)).expand(emit, x, emit.reshape(axis, ()))


@register_converter("VariadicSplit", category="movement", shape_input_indices=(1, 2))
def _convert_variadic_split(emit: Emitter, op: IrOp, *inputs: Value) -> Sequence[Value]:
    return VariadicSplit().expand(emit, *inputs)


@register_converter("Broadcast", category="movement", shape_input_indices=(1,))
def _convert_broadcast(emit: Emitter, op: IrOp, *inputs: Value) -> Sequence[Value]:
    mode: Any = op.get_choice("mode", ("numpy", "bidirectional", "explicit", "none"), "numpy")
    if mode in ("numpy", "bidirectional"):
        op.ignore_inputs(*inputs[2:3], reason="only the explicit mode has an axis mapping")
    return BroadcastTo(mode.replace("none", "explicit")).expand(emit, *inputs)


@register_converter("Tile", category="movement", shape_input_indices=(1,))
def _convert_tile(emit: Emitter, op: IrOp, x: Value, repeats: Value) -> Value:
    counts = repeats.read_dims("repeats")
    x = unsqueeze_axes(emit, x, range(len(counts) - x.rank))
    return emit_onnx_op(emit, "Tile", x, emit.shape_value((*[1] * (x.rank - len(counts)), *counts), (x.rank,)))


@register_converter("Range", category="lookup", shape_input_indices=(0, 1, 2))
def _convert_range(emit: Emitter, op: IrOp, *operands: Value) -> Value:
    dtype = op.get_dtype("output_type", operands[0].dtype)
    # Integer bounds keep the length an expression over the input shapes.
    is_integral = not is_float(dtype) or all(_is_integral(x) for x in operands)
    if is_integral:
        return emit.cast(emit_onnx_op(emit, "Range", *(emit.cast(x, "i64") for x in operands)), dtype)
    # OpenVINO counts constant bounds in f64, where 0.3 / 0.1 in f32 is just above 3, and f32 inputs in f32.
    is_narrow = all(x.dtype in ("f16", "f32") for x in operands) and not all(x.weight for x in operands)
    start, stop, step = (emit.reshape(emit.cast(x, "f32" if is_narrow else "f64"), ()) for x in operands)
    [count] = emit.cast(emit.apply("ceil", (stop - start) / step), "i64").read_dims("length")
    compute_dtype = "f64" if dtype == "f64" else "f32"
    start, _, step = (emit.reshape(emit.cast(x, compute_dtype), ()) for x in operands)
    return emit.cast(emit(Range(0, dims.maximum(count, 0), 1, compute_dtype)) * step + start, dtype)


def _is_integral(x: Value) -> bool:
    return not is_float(x.dtype) or (x.weight is not None and float(x.read_array("bound").item()).is_integer())


@register_converter("Slice", category="movement", shape_input_indices=(1, 2, 3))
def _convert_slice(
    emit: Emitter, op: IrOp, x: Value, start: Value, stop: Value, step: Value, axes: Value | None = None
) -> Value:
    return emit_onnx_op(emit, "Slice", x, start, stop, axes, step)


@register_converter("StridedSlice", category="movement", shape_input_indices=(1, 2, 3))
def _convert_strided_slice(
    emit: Emitter, op: IrOp, x: Value, begin: Value, end: Value, stride: Value | None = None
) -> Value:
    begins, ends = begin.read_dims("begin"), end.read_dims("end")
    steps = stride.read_dims("stride") if stride else (1,) * len(begins)
    names = ("begin", "end", "new_axis", "shrink_axis", "ellipsis")
    masks = {name: (*op.get_ints(f"{name}_mask"), *[0] * len(begins))[: len(begins)] for name in names}
    sliced_axis_count = sum(
        not (is_new_axis or is_ellipsis)
        for is_new_axis, is_ellipsis in zip(masks["new_axis"], masks["ellipsis"], strict=True)
    )
    slices, new_axes, shrunk_axes, axis = [], list[int](), list[int](), 0
    for index, (first, last, step) in enumerate(zip(begins, ends, steps, strict=True)):
        if masks["ellipsis"][index]:
            axis += x.rank - sliced_axis_count
        elif masks["new_axis"][index]:
            new_axes.append(axis + len(new_axes) - len(shrunk_axes))
        else:
            is_forward = 1 if masks["shrink_axis"][index] else dims.less(0, step)
            first = dims.select(is_forward, 0, _UNBOUNDED_INDEX) if masks["begin"][index] else first
            last = dims.select(is_forward, _UNBOUNDED_INDEX, -_UNBOUNDED_INDEX) if masks["end"][index] else last
            if masks["shrink_axis"][index]:
                first += dims.less(first, 0) * x.shape[axis]
                x = slice_axis(emit, x, axis, first, 1)
                shrunk_axes.append(axis)
            else:
                slices.append((first, last, axis, step))
            axis += 1
    if slices:
        x = emit_onnx_op(
            emit, "Slice", x, *(emit.shape_value(column, (len(slices),)) for column in zip(*slices, strict=True))
        )
    return unsqueeze_axes(emit, squeeze_axes(emit, x, shrunk_axes) if shrunk_axes else x, new_axes)


@register_converter("Pad", category="lookup", shape_input_indices=(1, 2))
def _convert_pad(
    emit: Emitter, op: IrOp, x: Value, pads_begin: Value, pads_end: Value, fill: Value | None = None
) -> Value:
    pads = pads_begin.read_dims("pads") + pads_end.read_dims("pads")
    mode: Any = op.get_choice("pad_mode", ("constant", "edge", "reflect", "symmetric"))
    if mode == "constant":
        return emit_onnx_op(emit, "Pad", x, emit.shape_value(pads, (len(pads),)), fill)
    op.ignore_inputs(fill, reason="only the constant mode has a pad value")
    if mode != "symmetric":
        # Unlike in ONNX, the elements that a negative amount crops are still reflected.
        return emit(Pad(pads[: x.rank], pads[x.rank :], mode), x, emit.constant(0, x.dtype)) if x.rank else x
    for axis, size in enumerate(x.shape):
        if (lower := pads[axis], upper := pads[axis + x.rank]) != (0, 0):
            indices = emit(Range(-lower, lower + size + upper, 1, "i64"))
            indices = emit.apply("max", indices, -1 - indices)
            x = emit(Gather(axis), x, emit.apply("min", indices, emit.scalar(2 * size - 1, "i64") - indices))
    return x


@register_converter("DepthToSpace", "SpaceToDepth", category="movement")
def _convert_depth_space(emit: Emitter, op: IrOp, x: Value) -> Value:
    mode = "DCR" if op.get_choice("mode", ("blocks_first", "depth_first")) == "blocks_first" else "CRD"
    return emit_onnx_op(emit, op.name, x, blocksize=op.get_int("block_size", 1), mode=mode)


@register_converter("SpaceToBatch", category="movement", shape_input_indices=(2, 3))
def _convert_space_to_batch(
    emit: Emitter, op: IrOp, x: Value, block_shape: Value, pads_begin: Value, pads_end: Value
) -> Value:
    blocks = block_shape.read_ints("block shape")
    x = pad_axes(emit, x, dict(enumerate(zip(pads_begin.read_dims("pads"), pads_end.read_dims("pads"), strict=True))))
    for axis in reversed(range(1, x.rank)):
        size, block = x.shape[axis] // blocks[axis], blocks[axis]
        if block > 1:
            moved = move_axis(emit, emit.reshape(x, (*x.shape[:axis], size, block, *x.shape[axis + 1 :])), axis + 1, 0)
            x = emit.reshape(moved, (block * x.shape[0], *x.shape[1:axis], size, *x.shape[axis + 1 :]))
    return x


@register_converter("BatchToSpace", category="movement", shape_input_indices=(2, 3))
def _convert_batch_to_space(
    emit: Emitter, op: IrOp, x: Value, block_shape: Value, crops_begin: Value, crops_end: Value
) -> Value:
    steps = zip(
        block_shape.read_ints("block shape"), crops_begin.read_dims("crops"), crops_end.read_dims("crops"), strict=True
    )
    for axis, (block, start, end) in list(enumerate(steps))[1:]:
        batch, size = x.shape[0] // block, x.shape[axis] * block
        if block > 1:
            moved = move_axis(emit, emit.reshape(x, (block, batch, *x.shape[1:])), 0, axis + 1)
            x = emit.reshape(moved, (batch, *x.shape[1:axis], size, *x.shape[axis + 1 :]))
        x = slice_axis(emit, x, axis, start, size - start - end)
    return x


@register_converter("ShuffleChannels", category="movement")
def _convert_shuffle_channels(emit: Emitter, op: IrOp, x: Value) -> Value:
    axis, group_count = x.type.normalize_axis(op.get_int("axis", 1)), op.get_int("group", 1)
    split = emit.reshape(x, (*x.shape[:axis], group_count, x.shape[axis] // group_count, *x.shape[axis + 1 :]))
    return emit.reshape(move_axis(emit, split, axis, axis + 1), x.shape)


@register_converter("Roll", category="movement")
def _convert_roll(emit: Emitter, op: IrOp, x: Value, shift: Value, axes: Value) -> Value:
    axis_list, shifts = axes.read_ints("axes"), shift.read_dims("shift")
    for axis, amount in zip(axis_list, shifts * len(axis_list) if len(shifts) == 1 else shifts, strict=True):
        size, split_index = x.shape[axis], -amount % dims.maximum(x.shape[axis], 1)
        tail = slice_axis(emit, x, axis, split_index, size - split_index)
        x = concat_values(emit, [tail, slice_axis(emit, x, axis, 0, split_index)], axis)
    return x


@register_converter("Reverse", category="movement")
def _convert_reverse(emit: Emitter, op: IrOp, x: Value, axes: Value) -> Value:
    values, is_mask = axes.read_ints("axes"), op.get_choice("mode", ("index", "mask")) == "mask"
    reversed_axes = [axis for axis, is_set in enumerate(values) if is_set] if is_mask else values
    return flip_axes(emit, x, *map(x.type.normalize_axis, reversed_axes))
