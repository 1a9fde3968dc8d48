"""TFLite's shape and data movement ops."""

from collections.abc import Sequence

from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.tflite.ops.equivalents import emit_ir_op, emit_vector
from stridescope.importers.tflite.ops.registry import (
    ANY_ORDER_COPY,
    COPY,
    ELEMENTWISE,
    OperandTraits,
    TfliteOp,
    register_converter,
)
from stridescope.ir import dims
from stridescope.ir.types import broadcast_shapes
from stridescope.lowering.composite import ReshapeTo, Split, VariadicSplit, squeeze_axes, unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, concat_values, flip_axes, index_axis, permute_axes, slice_axis

_RANK_CHANGING_MASKS = ("new_axis_mask", "shrink_axis_mask", "ellipsis_mask")


@register_converter("SHAPE", "RANK", category="shape", traits=COPY)
def _convert_shape(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    op.ignore_inputs(x, reason="only its shape is read")
    return (
        emit.cast(emit_vector(emit, x.shape), op.get_output_dtype())
        if op.name == "SHAPE"
        else emit.scalar(x.rank, "i32")
    )


@register_converter("BROADCAST_ARGS", category="movement", traits=COPY, shape_input_indices=(0, 1))
def _convert_broadcast_args(emit: Emitter, op: TfliteOp, a: Value, b: Value) -> Value:
    return emit.cast(emit_vector(emit, broadcast_shapes(a.read_dims("shape"), b.read_dims("shape"))), a.dtype)


@register_converter("RESHAPE", category="movement", traits=COPY, shape_input_indices=(1,))
def _convert_reshape(emit: Emitter, op: TfliteOp, x: Value, shape: Value | None = None) -> Sequence[Value]:
    new_shape = op.get_option("new_shape", ())
    if not (shape and shape.rank == 1):
        op.ignore_inputs(shape, reason="LiteRT reads the option unless this input is a vector")
        # Old files encode a scalar as [0].
        shape = emit_vector(emit, () if new_shape == (0,) else new_shape)
    return ReshapeTo(zero_keeps=False).expand(emit, x, shape)


@register_converter("SQUEEZE", category="movement", traits=COPY)
def _convert_squeeze(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    return squeeze_axes(emit, x, x.type.normalize_axes(op.get_option("squeeze_dims", ())) or None)


@register_converter("EXPAND_DIMS", category="movement", traits=COPY)
def _convert_expand_dims(emit: Emitter, op: TfliteOp, x: Value, axis: Value) -> Value:
    return unsqueeze_axes(emit, x, axis.read_ints("axis"))


@register_converter("TRANSPOSE", category="movement", traits=COPY)
def _convert_transpose(emit: Emitter, op: TfliteOp, x: Value, order: Value) -> Value:
    return permute_axes(emit, x, list(map(x.type.normalize_axis, order.read_ints("permutation"))))


@register_converter("CONCATENATION", category="movement", traits=ELEMENTWISE)
def _convert_concatenation(emit: Emitter, op: TfliteOp, *parts: Value) -> Value:
    return concat_values(emit, parts, op.map_axis(parts[0], op.get_option("axis")))


@register_converter("PACK", category="movement", traits=COPY)
def _convert_pack(emit: Emitter, op: TfliteOp, *parts: Value) -> Value:
    axis = op.get_option("axis")
    return concat_values(emit, [unsqueeze_axes(emit, part, [axis]) for part in parts], axis)


@register_converter("UNPACK", category="movement", traits=COPY)
def _convert_unpack(emit: Emitter, op: TfliteOp, x: Value) -> Sequence[Value]:
    return [index_axis(emit, x, op.get_option("axis"), index) for index in range(len(op.output_tensors))]


def _emit_mapped_axis(emit: Emitter, op: TfliteOp, x: Value, axis: Value) -> Value:
    op.ignore_attributes("num_splits", reason="it is the number of outputs")
    return emit.constant(op.map_axis(x, *axis.read_ints("axis")), "i64")


@register_converter("SPLIT", category="movement", traits=OperandTraits("any", (1,), copies_levels=True))
def _convert_split(emit: Emitter, op: TfliteOp, axis: Value, x: Value) -> Sequence[Value]:
    return Split(len(op.output_tensors)).expand(emit, x, _emit_mapped_axis(emit, op, x, axis))


@register_converter("SPLIT_V", category="movement", traits=ANY_ORDER_COPY, shape_input_indices=(1,))
def _convert_split_v(emit: Emitter, op: TfliteOp, x: Value, lengths: Value, axis: Value) -> Sequence[Value]:
    return VariadicSplit().expand(emit, x, _emit_mapped_axis(emit, op, x, axis), lengths)


@register_converter("SLICE", category="movement", traits=ANY_ORDER_COPY, shape_input_indices=(1, 2))
def _convert_slice(emit: Emitter, op: TfliteOp, x: Value, begin: Value, size: Value) -> Value:
    starts, sizes = op.permute_by_axis(begin.read_dims("begin")), op.permute_by_axis(size.read_dims("size"))
    for axis, (start, length, input_size) in enumerate(zip(starts, sizes, x.shape, strict=True)):
        x = slice_axis(emit, x, axis, start, dims.select(dims.equal(length, -1), input_size - start, length))
    return x


@register_converter(
    "STRIDED_SLICE",
    category="movement",
    traits=OperandTraits("any", file_order_options=_RANK_CHANGING_MASKS, copies_levels=True),
    shape_input_indices=(1, 2, 3),
)
def _convert_strided_slice(emit: Emitter, op: TfliteOp, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    starts, ends, steps = begin.read_dims("begin"), end.read_dims("end"), strides.read_dims("strides")
    if op.get_option("offset"):
        ends = tuple(start + length for start, length in zip(starts, ends, strict=True))
    masks = {name: op.get_option(name) for name in ("begin_mask", "end_mask", *_RANK_CHANGING_MASKS)}
    # The axes after those that have parameters are taken whole.
    extra_count = max(op.channels_first_rank - len(starts), 0)
    for name in ("begin_mask", "end_mask"):
        masks[name] |= -1 << len(starts)
    bit_indices = op.permute_by_axis(range(len(starts) + extra_count))
    bits = {name: [mask >> index & 1 for index in bit_indices] for name, mask in masks.items()}
    vectors = (emit_vector(emit, op.permute_by_axis(values + (1,) * extra_count)) for values in (starts, ends, steps))
    return emit_ir_op(emit, "StridedSlice", 1, x, *vectors, **bits)


def _read_pads(op: TfliteOp, paddings: Value) -> tuple[dims.Shape, dims.Shape]:
    amounts = paddings.read_dims("paddings")
    return op.permute_by_axis(amounts[::2]), op.permute_by_axis(amounts[1::2])


@register_converter("PAD", "PADV2", category="lookup", traits=ANY_ORDER_COPY, shape_input_indices=(1,))
def _convert_pad(emit: Emitter, op: TfliteOp, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    lower, upper = _read_pads(op, paddings)
    if not fill and (quantization := op.output_tensors[0].quantization):
        fill = emit.constant(quantization.zero_points[0], x.dtype)
    return emit_onnx_op(emit, "Pad", x, emit_vector(emit, lower + upper), fill and emit.reshape(fill, ()))


@register_converter("MIRROR_PAD", category="lookup", traits=ANY_ORDER_COPY, shape_input_indices=(1,))
def _convert_mirror_pad(emit: Emitter, op: TfliteOp, x: Value, paddings: Value) -> Value:
    pads = (emit_vector(emit, amounts) for amounts in _read_pads(op, paddings))
    return emit_ir_op(emit, "Pad", 1, x, *pads, pad_mode=op.get_option("mode"))


@register_converter("TILE", category="movement", traits=ANY_ORDER_COPY, shape_input_indices=(1,))
def _convert_tile(emit: Emitter, op: TfliteOp, x: Value, multiples: Value) -> Value:
    return emit_onnx_op(emit, "Tile", x, emit_vector(emit, op.permute_by_axis(multiples.read_dims("multiples"))))


@register_converter("REVERSE_V2", category="movement", traits=ANY_ORDER_COPY)
def _convert_reverse(emit: Emitter, op: TfliteOp, x: Value, axes: Value) -> Value:
    return flip_axes(emit, x, *(op.map_axis(x, axis) for axis in axes.read_ints("axes")))


@register_converter("BROADCAST_TO", category="movement", traits=COPY, shape_input_indices=(1,))
def _convert_broadcast_to(emit: Emitter, op: TfliteOp, x: Value, shape: Value) -> Value:
    return broadcast_to(emit, x, shape.read_dims("shape"))


@register_converter("FILL", category="movement", traits=COPY, shape_input_indices=(0,))
def _convert_fill(emit: Emitter, op: TfliteOp, shape: Value, value: Value) -> Value:
    return broadcast_to(emit, value, shape.read_dims("shape"))


@register_converter("ZEROS_LIKE", category="shape", traits=COPY)
def _convert_zeros_like(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    op.ignore_inputs(x, reason="only its type is read")
    return broadcast_to(emit, emit.constant(0, x.dtype), x.shape)


@register_converter(
    "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", category="movement", traits=OperandTraits("channels-first", copies_levels=True)
)
def _convert_depth_space(emit: Emitter, op: TfliteOp, x: Value) -> Value:
    title = "DepthToSpace" if op.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return emit_onnx_op(emit, title, x, blocksize=op.get_option("block_size"))


@register_converter(
    "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", category="movement", traits=OperandTraits("any"), shape_input_indices=(2,)
)
def _convert_space_batch(emit: Emitter, op: TfliteOp, x: Value, block_shape: Value, margins: Value) -> Value:
    """Quantized data is dequantized, so that the padding becomes the zero point."""
    blocks, amounts = block_shape.read_ints("block shape"), margins.read_dims("paddings")
    vectors = (
        emit_vector(emit, op.permute_by_axis((default, *values, *[default] * (x.rank - 1 - len(blocks)))))
        for values, default in ((blocks, 1), (amounts[::2], 0), (amounts[1::2], 0))
    )
    return emit_ir_op(emit, "SpaceToBatch" if op.name == "SPACE_TO_BATCH_ND" else "BatchToSpace", 2, x, *vectors)
