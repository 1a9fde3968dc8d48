"""OpenVINO's Fourier transforms."""

from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import normalize_axis
from stridescope.lowering.composite import squeeze_axes, unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, concat_values, index_axis, move_axis, pad_axes, slice_axis


def fit_axis(emit: Emitter, x: Value, axis: int, size: Dim) -> Value:
    """Truncate or zero-pad the end of `axis` to `size`."""
    return slice_axis(emit, pad_axes(emit, x, {axis: (0, dims.maximum(size - x.shape[axis], 0))}), axis, 0, size)


def _emit_dft(emit: Emitter, x: Value, axis: int, is_inverse: bool) -> Value:
    """The last axis of `x` holds the real part and, if its size is 2, the imaginary part."""
    result = emit_onnx_op(emit, "DFT", x, None, emit.constant(axis, "i64"), inverse=int(is_inverse))
    return emit.reshape(result, (*x.shape[:-1], 2))


def _emit_inverse_real_dft(emit: Emitter, half_spectrum: Value, axis: int, size: Dim) -> Value:
    """Each omitted frequency contributes to the real part as its complex conjugate does, so those are doubled."""
    half_spectrum = fit_axis(emit, half_spectrum, axis, size // 2 + 1)
    mirrored_count = (size - 1) // 2
    parts = [
        slice_axis(emit, half_spectrum, axis, 0, 1),
        slice_axis(emit, half_spectrum, axis, 1, mirrored_count) * 2,
        slice_axis(emit, half_spectrum, axis, mirrored_count + 1, size // 2 - mirrored_count),
    ]
    spectrum = fit_axis(emit, concat_values(emit, parts, axis), axis, size)
    return index_axis(emit, _emit_dft(emit, spectrum, axis, is_inverse=True), -1, 0)


@register_converter(
    "DFT", "IDFT", "RDFT", "IRDFT", category="host", shape_input_indices=(2,), note="by `onnx.reference`"
)
def _convert_dft(emit: Emitter, op: IrOp, x: Value, axes_input: Value, signal_size: Value | None = None) -> Value:
    x = unsqueeze_axes(emit, x, [-1]) if op.name == "RDFT" else x
    axes = [normalize_axis(axis, x.rank - 1) for axis in axes_input.read_ints("axes")]
    sizes = signal_size.read_dims("signal size") if signal_size else (-1,) * len(axes)
    for axis, size in zip(axes, sizes, strict=True):
        is_halved = op.name == "IRDFT" and axis == axes[-1]
        size = dims.select(dims.equal(size, -1), 2 * (x.shape[axis] - 1) if is_halved else x.shape[axis], size)
        if is_halved:
            return _emit_inverse_real_dft(emit, x, axis, size)
        x = _emit_dft(emit, fit_axis(emit, x, axis, size), axis, op.name.startswith("I"))
    return slice_axis(emit, x, axes[-1], 0, x.shape[axes[-1]] // 2 + 1) if op.name == "RDFT" else x


def _center_window(emit: Emitter, window: Value, frame_size: Value) -> Value:
    padding = frame_size.read_ints("frame size")[0] - window.shape[0]
    return pad_axes(emit, window, {0: (padding // 2, padding - padding // 2)})


@register_converter("STFT", category="convolution", note="frames above 4096 on the host")
def _convert_stft(emit: Emitter, op: IrOp, x: Value, window: Value, frame: Value, step: Value) -> Value:
    signal = unsqueeze_axes(emit, x, [0, -1] if x.rank == 1 else [-1])
    result = emit_onnx_op(emit, "STFT", signal, emit.cast(step, "i64"), _center_window(emit, window, frame))
    result = move_axis(emit, result, 1, 2) if op.get_bool("transpose_frames") else result
    return squeeze_axes(emit, result, [0]) if x.rank == 1 else result


@register_converter("ISTFT", category="host", shape_input_indices=(4,), note="the device adds up the frames")
def _convert_istft(
    emit: Emitter, op: IrOp, x: Value, window: Value, frame: Value, step: Value, length: Value | None = None
) -> Value:
    window = unsqueeze_axes(emit, _center_window(emit, window, frame), [1])
    size, strides = dims.estimate_size(window.shape[0]), step.read_ints("frame step")
    frames = _emit_inverse_real_dft(emit, unsqueeze_axes(emit, x, [0] if x.rank == 3 else []), 1, size)
    frames = frames * size**0.5 if op.get_bool("normalized") else frames
    identity = unsqueeze_axes(emit, emit_onnx_op(emit, "EyeLike", broadcast_to(emit, window, (size, size))), [1])
    squares = broadcast_to(emit, window * window, (1, *frames.shape[1:]))
    sums, weights = (
        emit_onnx_op(emit, "ConvTranspose", y, identity, strides=strides) for y in (frames * window, squares)
    )
    result = emit.apply("where", emit.apply("equal", weights, 0), 0, sums / weights)
    margin = size // 2 if op.get_bool("center") else 0
    [signal_length] = length.read_dims("signal length") if length else [result.shape[2] - 2 * margin]
    result = fit_axis(emit, slice_axis(emit, result, 2, margin, result.shape[2] - margin), 2, signal_length)
    return squeeze_axes(emit, result, [0, 1] if x.rank == 3 else [1])
