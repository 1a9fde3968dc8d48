"""How GroupQueryAttention stores keys and values in its cache: as floats, or as 8-bit or 4-bit integers."""

from dataclasses import dataclass

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.fused_quantized import unpack_bits
from stridescope.importers.onnx.ops.quantized import round_and_saturate
from stridescope.importers.onnx.ops.registry import OnnxOp
from stridescope.ir import dims
from stridescope.ir.types import TensorType, require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import slice_axis

_INT4_OFFSET = 8
_DTYPE_BY_BIT_WIDTH = {8: "i8", 4: "u8"}


@dataclass(frozen=True)
class CacheFormat:
    dtype: str
    """The type of the decoded rows."""
    scale: Value | None = None
    """None for a cache of floats."""
    bit_width: int = 0

    def encode_rows(self, emit: Emitter, rows: Value) -> Value:
        if not self.scale:
            return rows
        inverse_scale = emit.apply("where", emit.apply("equal", self.scale, 0), 1, emit.apply("div", 1, self.scale))
        steps = emit.cast(rows, "f32") * inverse_scale
        if self.bit_width == 8:
            return round_and_saturate(emit, steps, None, TensorType("i8", ()))
        nibbles = round_and_saturate(
            emit, steps, emit.constant(_INT4_OFFSET, "u8"), TensorType("u8", (), declared_dtype="uint4")
        )
        low, high = (
            slice_axis(emit, nibbles.with_declared_dtype(None), 3, start, rows.shape[3] // 2, 2) for start in (0, 1)
        )
        return low + high * 16

    def decode_rows(self, emit: Emitter, rows: Value) -> Value:
        if not self.scale:
            return rows
        if self.bit_width == 8:
            return emit.cast(emit.cast(rows, "f32") * self.scale, self.dtype)
        return emit.cast((emit.cast(unpack_bits(emit, rows, 4), "f32") - _INT4_OFFSET) * self.scale, self.dtype)


def read_cache_format(
    emit: Emitter, op: OnnxOp, prefix: str, scale: Value | None, past: Value | None, new: Value
) -> CacheFormat:
    """`prefix` is "k" or "v", and `new` is [batch, head, sequence, head_size]."""
    quant_type = op.get_choice(f"{prefix}_quant_type", ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    bit_width = op.get("kv_cache_bit_width", 0)
    setting = f"{prefix}_quant_type={quant_type} with kv_cache_bit_width={bit_width}"
    if quant_type == "NONE" and not bit_width:
        op.ignore_inputs(scale, reason="it applies only to a quantized cache")
        return CacheFormat(new.dtype)
    if quant_type == "NONE" or bit_width not in _DTYPE_BY_BIT_WIDTH:
        raise ModelError(f"{setting} is not supported")
    if not (scale and past) or past.dtype != _DTYPE_BY_BIT_WIDTH[bit_width]:
        raise ModelError(f"{setting} needs {prefix}_scale, and a past cache of type {_DTYPE_BY_BIT_WIDTH[bit_width]}")
    _, head_count, _, head_size = new.shape
    require(dims.equal(head_size * bit_width % 8, 0), "a 4-bit cache needs an even head_size, not {}", head_size)
    shape = () if quant_type == "PER_TENSOR" else (head_count, 1, head_size)
    return CacheFormat(new.dtype, emit.reshape(scale, shape), bit_width)
