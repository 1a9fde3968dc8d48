"""The Euclidean norm of integers, computed exactly and without floats, which for 32 bits or more would need f64."""

from collections.abc import Sequence

import numpy as np

from stridescope.ir.types import DTYPES
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import reduce_axes

_DIGIT_BITS = 32
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1


def compute_integer_norm(emit: Emitter, x: Value, axes: Sequence[int], keep_dims: bool) -> Value:
    """Return the norm along `axes`, rounded down, and saturated to the dtype of `x`.

    The squares have up to 128 bits. They are summed as 32-bit digits, so that no sum overflows.
    """
    magnitude = emit.cast(x if x.dtype[0] == "u" else emit.apply("abs", emit.cast(x, "i64")), "u64")
    is_64_bit = DTYPES[x.dtype].itemsize == 8
    words, carry = [], emit.constant(0, "u64")
    for function in ("square", "square_high")[: 1 + is_64_bit]:
        word, digits = emit.apply(function, magnitude), []
        for digit in (emit.apply("bit_and", word, _DIGIT_MASK), emit.apply("shift_right", word, _DIGIT_BITS)):
            digits.append(reduce_axes(emit, digit, "sum", *axes, keep_dims=keep_dims) + carry)
            carry = emit.apply("shift_right", digits[-1], _DIGIT_BITS)
        words.append(emit.apply("bit_and", digits[0], _DIGIT_MASK) + emit.apply("shift_left", digits[1], _DIGIT_BITS))
    root = emit.apply("wide_sqrt", words[0], words[1] if is_64_bit else emit.constant(0, "u64"))
    highest = int(np.iinfo(DTYPES[x.dtype]).max)
    return emit.cast(emit.apply("where", emit.cast(carry, "bool"), highest, emit.apply("min", root, highest)), x.dtype)
