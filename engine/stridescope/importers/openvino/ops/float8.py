"""OpenVINO's FakeConvert, which rounds to an 8-bit float and keeps the input's type."""

from typing import Any

import ml_dtypes
import numpy as np

from stridescope.importers.openvino.ops.arithmetic import require_float
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.lowering.emit import Emitter, Value

_FLOAT8_TYPES = {"f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}
_F32_MANTISSA_BITS, _F32_EXPONENT_BIAS, _F32_EXPONENT_MASK = 23, 127, 0x7F800000


def _round_to_precision(emit: Emitter, x: Value, dtype: Any) -> Value:
    """Round the f32 `x`, which must be in the range of `dtype`, to its nearest value, with ties to even."""
    info = ml_dtypes.finfo(dtype)
    exponent = emit.apply("bit_and", emit.apply("to_bits", x, dtype="u32"), _F32_EXPONENT_MASK)
    exponent = emit.apply("max", exponent, (info.minexp + _F32_EXPONENT_BIAS) << _F32_MANTISSA_BITS)
    step_bits = exponent - (info.nmant << _F32_MANTISSA_BITS)
    # The reciprocal is built from bits too, because OpenCL's division need not be exact.
    reciprocal = emit.apply("from_bits", (2 * _F32_EXPONENT_BIAS << _F32_MANTISSA_BITS) - step_bits, dtype="f32")
    return emit.apply("round", x * reciprocal) * emit.apply("from_bits", step_bits, dtype="f32")


@register_converter("FakeConvert", category="elementwise")
def _convert_fake_convert(emit: Emitter, op: IrOp, x: Value, scale: Value, shift: Value | None = None) -> Value:
    dtype = _FLOAT8_TYPES[op.get_choice("destination_type", _FLOAT8_TYPES, "f8e4m3")]
    limit, scale, shift = float(ml_dtypes.finfo(dtype).max), emit.cast(scale, "f32"), shift and emit.cast(shift, "f32")
    scaled = emit.cast(require_float(x), "f32") * scale
    clipped = emit.apply("clip", scaled - shift if shift else scaled, -limit, limit)
    # OpenVINO rounds to f16 first.
    rounded = _round_to_precision(emit, _round_to_precision(emit, clipped, np.float16), dtype)
    return emit.cast((rounded + shift if shift else rounded) / scale, x.dtype)
