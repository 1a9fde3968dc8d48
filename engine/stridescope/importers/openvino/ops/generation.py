"""OpenVINO's RandomUniform, whose seeds select the sequence of TensorFlow or of PyTorch."""

import math
from functools import partial

import ml_dtypes
import numpy as np

from stridescope.errors import InputError, ModelError
from stridescope.importers.onnx.dtypes import get_numpy_dtype
from stridescope.importers.openvino.ops.registry import IrOp, parse_element_type, register_converter
from stridescope.ir import dims
from stridescope.ir.types import DTYPES, Array, TensorType, is_float, require
from stridescope.lowering.control import call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.host import RandomCall

_WORD_MASK = 0xFFFFFFFF
_PHILOX_ROUND_COUNT = 10
_PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def get_seeds(op: IrOp) -> tuple[int, int]:
    return op.get_int("global_seed", 0) % 2**64, op.get_int("op_seed", 0) % 2**64


def _generate_philox_words(key: int, stream: int, count: int) -> Array:
    """Philox4x32-10, whose counter is the block index followed by `stream`."""
    blocks = np.arange((count + 3) // 4, dtype=np.uint64)
    words = [blocks & _WORD_MASK, blocks >> 32, *(np.full_like(blocks, n) for n in (stream & _WORD_MASK, stream >> 32))]
    for index in range(_PHILOX_ROUND_COUNT):
        low_key, high_key = (((key >> 32 * half) + index * _PHILOX_KEY_STEPS[half]) & _WORD_MASK for half in range(2))
        first, second = words[0] * _PHILOX_MULTIPLIERS[0], words[2] * _PHILOX_MULTIPLIERS[1]
        words = [
            second >> 32 ^ words[1] ^ low_key,
            second & _WORD_MASK,
            first >> 32 ^ words[3] ^ high_key,
            first & _WORD_MASK,
        ]
    return np.stack(words, -1).ravel()[:count]


def _generate_uniform(
    type: TensorType,
    seeds: tuple[int, int],
    is_pytorch: bool,
    shape: Array,
    low: Array,
    high: Array,
    seed: int | None = None,
) -> list[Array]:
    """`seed` makes a layer without `seeds` repeatable, for the debugger."""
    is_integral, dtype = not is_float(type.dtype), DTYPES[type.dtype]
    if is_integral and low >= high:
        raise InputError(f"minval {low} must be below maxval {high}")
    fits_one_word = is_pytorch and is_integral and high <= _WORD_MASK
    width = 2 if dtype.itemsize == 8 and not fits_one_word else 1
    count = math.prod(shape.tolist()) * width
    if not any(seeds):
        bits = np.random.default_rng(seed).integers(2**32, size=count, dtype=np.uint64)
    elif is_pytorch:
        # RandomState seeds MT19937 as PyTorch does.
        generator = np.random.RandomState(seeds[0] & _WORD_MASK)
        bits = generator.randint(2**32, size=count, dtype=np.uint32).astype(np.uint64)
    else:
        bits = _generate_philox_words(*seeds, count)
    if width == 2:
        bits = bits[1::2] << 32 | bits[::2] if is_integral and not is_pytorch else bits[::2] << 32 | bits[1::2]
    if is_integral:
        return [((bits % (high.item() - low.item())).astype(dtype) + low).reshape(shape)]
    stored_dtype = get_numpy_dtype(type)
    digit_count = ml_dtypes.finfo(stored_dtype).nmant + (1 if is_pytorch else 0)
    # PyTorch scales 16-bit floats in f32.
    scaling_dtype = np.promote_types(dtype, np.float32) if is_pytorch else stored_dtype
    fractions = ((bits & 2**digit_count - 1) / 2**digit_count).astype(scaling_dtype)
    low, high = low.astype(scaling_dtype), high.astype(scaling_dtype)
    return [(fractions * (high - low) + low).astype(stored_dtype).astype(dtype).reshape(shape)]


@register_converter(
    "RandomUniform",
    category="host",
    shape_input_indices=(0,),
    note="with seeds, as in a first inference, and not in a loop",
)
def _convert_random_uniform(emit: Emitter, op: IrOp, shape: Value, low: Value, high: Value) -> Value:
    type, sizes = parse_element_type(op.get_text("output_type", low.dtype)), shape.read_dims("shape")
    if not (type.dtype == low.dtype == high.dtype and (is_float(type.dtype) or type.dtype in ("i32", "i64"))):
        raise ModelError(f"output_type {type.dtype} does not match minval {low.type} and maxval {high.type}")
    require(dims.all_of(dims.less(-1, size) for size in sizes), "its shape {} has a negative size", sizes)
    is_pytorch = op.get_choice("alignment", ("tensorflow", "pytorch"), "tensorflow") == "pytorch"
    function = partial(_generate_uniform, type, get_seeds(op), is_pytorch)
    inputs = [emit.reshape(shape, (len(sizes),)), emit.reshape(low, ()), emit.reshape(high, ())]
    reason = "numpy computes it, because it has no kernel."
    return call_host(emit, op.name, reason, function, inputs, type.with_shape(sizes), op_class=RandomCall)[0]
