"""OpenVINO's ops for the heads and the passthrough layer of YOLO v2 and v3."""

from stridescope.importers.openvino.ops.arithmetic import require_float
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import concat_values, make_iota, pad_axes, permute_axes, slice_axis
from stridescope.ops.lookup import Gather
from stridescope.ops.rows import Softmax


@register_converter("RegionYolo", category="elementwise")
def _convert_region_yolo(emit: Emitter, op: IrOp, x: Value) -> Value:
    """Each region has the channels x, y, further coordinates, objectness and class scores."""
    batch, _, height, width = require_float(x).shape
    coordinate_count, class_count, uses_softmax = op.get_int("coords"), op.get_int("classes"), op.get_bool("do_softmax")
    op.ignore_attributes("anchors", reason="the application decodes the boxes with them")
    op.ignore_attributes("num", "mask", "axis", "end_axis", reason="do_softmax selects which of them apply")
    region_count = op.get_int("num") if uses_softmax else len(op.get_ints("mask"))
    regions = emit.reshape(x, (batch, region_count, coordinate_count + 1 + class_count, height * width))
    channels = make_iota(emit, regions.shape, 2, "i32")
    is_size = emit.apply("and", emit.apply("greater", channels, 1), emit.apply("less", channels, coordinate_count))
    result = emit.apply("where", is_size, regions, emit.apply("sigmoid", regions))
    if not uses_softmax:
        return emit.reshape(result, x.shape)
    probabilities = emit(Softmax((2,)), slice_axis(emit, regions, 2, coordinate_count + 1, class_count))
    result = concat_values(emit, [slice_axis(emit, result, 2, 0, coordinate_count + 1), probabilities], 2)
    first, last = (x.type.normalize_axis(op.get_int(name)) for name in ("axis", "end_axis"))
    return emit.reshape(result, (*x.shape[:first], dims.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@register_converter("ReorgYolo", category="movement")
def _convert_reorg_yolo(emit: Emitter, op: IrOp, x: Value) -> Value:
    """Darknet's order: a SpaceToDepth of the input viewed as [N, C / stride², H * stride, W * stride]."""
    (batch, channel_count, height, width), stride = x.shape, op.get_ints("stride")[0]
    is_divisible = dims.all_of(dims.equal(size % stride, 0) for size in (height, width))
    require(is_divisible, "the size of {} is not a multiple of stride={}", x.shape, stride)
    blocks = emit.reshape(x, (batch, channel_count // stride**2, height, stride, width, stride))
    shape = batch, channel_count * stride**2, height // stride, width // stride
    return emit.reshape(permute_axes(emit, blocks, (0, 3, 5, 1, 2, 4)), shape)


@register_converter("ExtractImagePatches", category="lookup")
def _convert_image_patches(emit: Emitter, op: IrOp, x: Value) -> Value:
    """The output's channels are ordered by patch row, patch column and input channel."""
    auto_pad = op.get_choice("auto_pad", ("valid", "same_upper", "same_lower"))
    windows = zip((2, 3), op.get_ints("sizes"), op.get_ints("strides"), op.get_ints("rates"), strict=True)
    for axis, size, stride, rate in reversed(list(windows)):
        length, extent = x.shape[axis], (size - 1) * rate + 1
        if auto_pad == "valid":
            count = dims.maximum((length - extent) // stride + 1, 0)
        else:
            count = dims.ceil_divide(length, stride)
            padding = dims.maximum((count - 1) * stride + extent - length, 0)
            lower = (padding + int(auto_pad == "same_lower")) // 2
            x = pad_axes(emit, x, {axis: (lower, padding - lower)})
        indices = make_iota(emit, (size, count), 0) * rate + make_iota(emit, (size, count), 1) * stride
        x = emit(Gather(axis), x, indices)
    batch, channel_count, row_count, height, column_count, width = x.shape
    patches = permute_axes(emit, x, (0, 2, 4, 1, 3, 5))
    return emit.reshape(patches, (batch, row_count * column_count * channel_count, height, width))
