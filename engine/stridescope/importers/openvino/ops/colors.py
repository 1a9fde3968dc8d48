"""OpenVINO's conversions from NV12 and I420 to RGB and BGR, which embedded preprocessing adds. Images are NHWC."""

from stridescope.errors import ModelError
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import is_float, require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import slice_axis

# ITU-R BT.601 with limited range. The chroma weights are for red, green and blue.
_LUMA_WEIGHT, _U_WEIGHTS, _V_WEIGHTS = 1.164, (0, -0.391, 2.018), (1.596, -0.813, 0)


@register_converter("NV12toRGB", "NV12toBGR", "I420toRGB", "I420toBGR", category="elementwise")
def _convert_color(emit: Emitter, op: IrOp, luma: Value, *chroma_planes: Value) -> Value:
    is_interleaved, dtype = op.name.startswith("NV12"), luma.dtype
    batch, row_count, width, _ = luma.shape
    height = row_count if chroma_planes else row_count // 3 * 2
    is_even = [dims.equal(width % 2, 0), dims.equal(row_count % (2 if chroma_planes else 3), 0)]
    require(dims.all_of(is_even), "the image in {} must have an even height and width", luma.shape)
    # Each chroma sample broadcasts over a block of 2x2 pixels.
    rows, columns = batch * (height // 2), width // 2
    if not chroma_planes:
        chroma, luma = slice_axis(emit, luma, 1, height, height // 2), slice_axis(emit, luma, 1, 0, height)
        if not is_interleaved:
            chroma = emit.reshape(chroma, (batch, 2, height // 2, columns))
        chroma_planes = (chroma,) if is_interleaved else tuple(slice_axis(emit, chroma, 1, i, 1) for i in range(2))
    if len(chroma_planes) != (1 if is_interleaved else 2):
        raise ModelError(f"it needs 1 or {2 if is_interleaved else 3} planes, and has {1 + len(chroma_planes)}")
    if is_interleaved:
        pairs = emit.reshape(chroma_planes[0], (rows, 1, columns, 1, 2))
        chroma_planes = tuple(slice_axis(emit, pairs, -1, index, 1) for index in range(2))
    result = (emit.promote_to_f32(emit.reshape(luma, (rows, 2, columns, 2, 1))) - 16) * _LUMA_WEIGHT
    for plane, weights in zip(chroma_planes, (_U_WEIGHTS, _V_WEIGHTS), strict=True):
        centered = emit.promote_to_f32(emit.reshape(plane, (rows, 1, columns, 1, 1))) - 128
        result += centered * emit.constant(weights if op.name.endswith("RGB") else weights[::-1], result.dtype)
    result = emit.apply("clip", result if is_float(dtype) else emit.apply("round", result), 0, 255)
    return emit.reshape(emit.cast(result, dtype), (batch, height, width, 3))
