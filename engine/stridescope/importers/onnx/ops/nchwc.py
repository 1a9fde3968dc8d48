"""The ops of `com.microsoft.nchwc`, in models that ONNX Runtime has saved after its layout optimization.

A tensor is represented by its logical elements, with the channels padded to whole blocks, and weights are restored to
their logical order. The passes then choose formats as for any other model. `nchwc_blocks` adds the block size.
"""

from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import MICROSOFT_PREFIX, OnnxOp, emit_onnx_op, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import move_axis, pad_axes, permute_axes, slice_axis

NCHWC_PREFIX = "com.microsoft.nchwc."
BLOCK_SIZES_ATTRIBUTE = "__block_sizes"
"""The block sizes that fit the file, in increasing order. There are two if it does not determine one."""
BLOCK_SIZE_VARIABLE = "STRIDESCOPE_NCHWC_BLOCK_SIZE"
LOGICAL_WEIGHT_ORDER = (0, 5, 1, 4, 2, 3)
"""The permutation from the axes of `compute_blocked_weight_shape` to the order OIHW."""


def compute_blocked_weight_shape(shape: Sequence[Dim], block_size: int) -> tuple[int, ...]:
    """Return the shape in which a convolution's weights of the declared `shape` are stored."""
    output_count, input_count, *kernel_shape = map(dims.estimate_size, shape)
    # A depthwise convolution, or one of a planar input, has blocks only along its output channels.
    input_block_size = 1 if input_count < block_size else block_size
    return output_count // block_size, input_count // input_block_size, *kernel_shape, input_block_size, block_size


@register_converter(f"{NCHWC_PREFIX}ReorderInput", category="movement")
def _convert_reorder_input(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    x = move_axis(emit, x, -1, 1) if op.get("channels_last") else x
    return pad_axes(emit, x, {1: (0, -x.shape[1] % op[BLOCK_SIZES_ATTRIBUTE][0])})


@register_converter(f"{NCHWC_PREFIX}ReorderOutput", category="movement")
def _convert_reorder_output(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    channel_count = op["channels"]
    is_valid = dims.all_of([int(channel_count > 0), dims.less(channel_count - 1, x.shape[1])])
    require(is_valid, "channels={} does not fit input shape {}", channel_count, x.shape)
    x = slice_axis(emit, x, 1, 0, channel_count)
    return move_axis(emit, x, 1, -1) if op.get("channels_last") else x


@register_converter(f"{NCHWC_PREFIX}Conv", category="convolution")
def _convert_conv(emit: Emitter, op: OnnxOp, x: Value, weights: Value, *bias_and_addend: Value | None) -> Value:
    block_size, *other_sizes = op[BLOCK_SIZES_ATTRIBUTE]
    # A per-channel scale has one order for all block sizes.
    if weights.shape[1:] != (1, 1, 1):
        if other_sizes:
            raise ModelError(
                "the file does not determine the NCHWc block size of its weights;"
                f" set {BLOCK_SIZE_VARIABLE} to 16 if it was saved on an AVX-512 or Arm CPU, and otherwise to 8"
            )
        blocks = emit.reshape(weights, compute_blocked_weight_shape(weights.shape, block_size))
        weights = emit.reshape(permute_axes(emit, blocks, LOGICAL_WEIGHT_ORDER), weights.shape)
    attributes = op.forward_attributes(BLOCK_SIZES_ATTRIBUTE)
    return emit_onnx_op(emit, f"{MICROSOFT_PREFIX}FusedConv", x, weights, *bias_and_addend, **attributes)


@register_converter(
    *(NCHWC_PREFIX + name for name in ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")), category="pool"
)
def _convert_pool(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit_onnx_op(emit, op.name, x, **op.forward_attributes(BLOCK_SIZES_ATTRIBUTE))


@register_converter(f"{NCHWC_PREFIX}Upsample", category="lookup")
def _convert_upsample(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    mode = op.get_choice("mode", ("nearest", "linear"))
    coordinates = op.get_choice("coordinate_transformation_mode", ("asymmetric", "half_pixel", "align_corners"))
    attributes = {"coordinate_transformation_mode": coordinates if mode == "linear" else "asymmetric"}
    scales = emit.constant(op["scales"], "f32")
    return emit_onnx_op(emit, "Resize", x, None, scales, mode=mode, nearest_mode="floor", **attributes)
