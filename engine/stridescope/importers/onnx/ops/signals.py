"""The short-time Fourier transform, as a convolution with a DFT matrix."""

import numpy as np

from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import DTYPES, Array, TensorType, require
from stridescope.ir.weights import Weight
from stridescope.lowering.emit import Emitter, UnsupportedError, Value
from stridescope.lowering.tensor_ops import align_to_axis, move_axis, permute_axes
from stridescope.ops.base import Constant
from stridescope.ops.windows import Conv

_MAX_FRAME_LENGTH = 4096
_NOTE = f"lengths that are dynamic or above {_MAX_FRAME_LENGTH} on the host"


def _emit_dft_matrix(emit: Emitter, x: Value, length: Dim, is_one_sided: bool) -> Value:
    """Emit a constant of [sample, input component, frequency, output component]. Components are real, imaginary."""
    component_count = x.shape[-1]
    if not isinstance(length, int) or not 0 < length <= _MAX_FRAME_LENGTH or component_count not in (1, 2):
        raise UnsupportedError(f"its kernel needs a static frame_length of at most {_MAX_FRAME_LENGTH}")
    shape = (length, dims.estimate_size(component_count), length // 2 + 1 if is_one_sided else length, 2)

    def compute_matrix() -> Array:
        twiddles = np.exp(-2j * np.pi * (np.outer(np.arange(length), np.arange(shape[2])) % length / length))
        components = np.stack([twiddles, twiddles * 1j][: shape[1]], 1)
        return np.stack([components.real, components.imag], -1).astype(DTYPES[x.dtype])

    return emit(Constant(Weight(TensorType(x.dtype, shape), compute_matrix)))


@register_converter("STFT", category="convolution", note=_NOTE)
def _convert_stft(
    emit: Emitter, op: OnnxOp, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    signal = emit.promote_to_f32(x if x.rank == 3 else emit.reshape(x, (*x.shape, 1)))
    [frame_length] = length.read_ints("frame length") if length else window.shape if window else signal.shape[1:2]
    if window:
        is_valid = dims.equal(window.type.element_count, frame_length)
        require(is_valid, "window {} must have frame_length {}", window.shape, frame_length)
    matrix = _emit_dft_matrix(emit, signal, frame_length, bool(op.get("onesided", 1)))
    matrix = matrix * align_to_axis(emit, emit.promote_to_f32(window), 0, 4) if window else matrix
    _, component_count, bin_count, _ = matrix.shape
    weights = emit.reshape(permute_axes(emit, matrix, (2, 3, 1, 0)), (bin_count * 2, component_count, frame_length))
    conv = Conv((dims.estimate_size(frame_length),), step.read_ints("frame step"), (1,), (0,), (0,))
    frames = move_axis(emit, emit(conv, move_axis(emit, signal, 1, 2), weights), 1, 2)
    return emit.cast(emit.reshape(frames, (*frames.shape[:2], bin_count, 2)), x.dtype)
