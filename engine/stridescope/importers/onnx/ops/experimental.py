"""The experimental ops that ONNX has removed, which old exports of Caffe, Core ML and CNTK models contain."""

from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.onnx.dtypes import make_tensor_type
from stridescope.importers.onnx.ops.registry import OnnxOp, emit_onnx_op, register_converter
from stridescope.ir import dims
from stridescope.ir.types import require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import align_to_axis, broadcast_to, slice_axis


@register_converter("ImageScaler", "Scale", category="elementwise")
def _convert_image_scaler(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    scaled = x * op.get("scale", 1.0)
    if op.name == "Scale" or not (bias := op.get("bias")):
        return scaled
    require(dims.equal(x.shape[1], len(bias)), "input shape {} does not match the {} biases", x.shape, len(bias))
    return scaled + align_to_axis(emit, emit.constant(bias, x.dtype), 1, x.rank)


@register_converter("Affine", category="elementwise")
def _convert_affine(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return x * op.get("alpha", 1.0) + op.get("beta", 0.0)


@register_converter("ScaledTanh", "ParametricSoftplus", category="elementwise")
def _convert_scaled_activation(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    return emit.apply("tanh" if op.name == "ScaledTanh" else "softplus", x * op["beta"]) * op["alpha"]


@register_converter("ThresholdedRelu", category="elementwise")
def _convert_thresholded_relu(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    """It is standard from opset 10."""
    return emit.apply("where", emit.apply("greater", x, op.get("alpha", 1.0)), x, 0)


@register_converter("Crop", category="movement")
def _convert_crop(emit: Emitter, op: OnnxOp, x: Value) -> Value:
    (left, top, right, bottom), (_, _, height, width) = op["border"], x.shape
    sizes = op.get("scale") or (height - top - bottom, width - left - right)
    for axis, start, size in zip((2, 3), (top, left), sizes, strict=True):
        is_inside = dims.all_of([int(start >= 0), dims.less(-1, size), dims.less(start + size, x.shape[axis] + 1)])
        require(is_inside, "its border and scale do not fit input shape {}", x.shape)
        x = slice_axis(emit, x, axis, start, size)
    return x


@register_converter("DynamicSlice", category="movement", shape_input_indices=(1, 2))
def _convert_dynamic_slice(emit: Emitter, op: OnnxOp, *inputs: Value) -> Value:
    return emit_onnx_op(emit, "Slice", *inputs)


@register_converter("ConstantFill", category="shape", shape_input_indices=(0,))
def _convert_constant_fill(emit: Emitter, op: OnnxOp, x: Value | None = None) -> Value:
    shape: Sequence[dims.Dim] = op.get("shape", ())
    if x and shape:
        raise ModelError("it has both an input and the attribute 'shape'")
    if x:
        shape = x.read_dims("shape") if op.get("input_as_shape") else x.shape
        op.ignore_inputs(x, reason="without input_as_shape, only its shape is used")
    value = emit.constant(op.get("value", 0.0), make_tensor_type(op.get("dtype", 1)).dtype)
    return broadcast_to(emit, value, (*shape, *op.get("extra_shape", ())))
