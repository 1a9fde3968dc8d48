"""Decoding of TensorRT's tensor descriptions, such as "Channel major FP16 format where channel % 8 == 0"."""

import re
from collections.abc import Sequence
from functools import lru_cache

from stridescope.backends.graph import EngineTensor
from stridescope.backends.tensorrt.files import Tensor
from stridescope.ir.formats import Format

_DTYPES = {
    "fp32": "f32", "float": "f32", "fp16": "f16", "half": "f16", "double": "f64", "bfloat16": "bf16", "bf16": "bf16",
    "fp8": "f8e4m3", "fp4": "f4e2m1", "e8m0": "f8e8m0", "bool": "bool",
    **{f"{prefix}int{bits}": f"{prefix or 'i'}{bits}" for prefix in ("", "u") for bits in (4, 8, 16, 32, 64)},
}  # fmt: skip
_VECTOR_WIDTHS = {"two": 2, "four": 4, "eight": 8, "sixteen": 16, "thirty-two": 32, "sixty-four": 64}
_VECTORIZED = re.compile(r"([\w-]+)[ -]wide channel vectorized")
_CHANNEL_MULTIPLE = re.compile(r"\b(?:channel|c) (?:%|==) ([1-9]\d{0,3})\b")


def decode_tensor(tensor: Tensor, name: str) -> EngineTensor:
    """Return `tensor` under the unique `name`. What its description does not give is None."""
    sizes, description = tensor.dimensions, tensor.description.lower()
    result = EngineTensor(name, _decode_dtype(description))
    if sizes is None:
        return result
    result.shape = tuple(size if size >= 0 else "?" for size in sizes)
    result.format = _decode_format(description, len(sizes))
    # "column stride % 32 == 0" pads each row.
    result.is_dense = "stride" not in description
    if tensor.strides and len(tensor.strides) == len(sizes) and not (result.format and result.format.blocks):
        strides = tensor.strides
        if not (result.format and _is_dense(sizes, strides, result.format.order)):
            order = tuple(sorted(range(len(sizes)), key=lambda axis: -strides[axis]))
            result.is_dense = _is_dense(sizes, strides, order)
            result.format = Format(order) if result.is_dense else result.format
    return result


def _decode_dtype(description: str) -> str | None:
    return next((_DTYPES[word] for word in re.findall(r"\w+", description) if word in _DTYPES), None)


@lru_cache(maxsize=256)
def _decode_format(description: str, rank: int) -> Format | None:
    # The channel axis precedes the spatial axes, and any axes before it are batch axes.
    channel_axis = rank - (4 if "3 spatial" in description else 3)
    if "vectorized" in description:
        match = _VECTORIZED.search(description)
        width = _VECTOR_WIDTHS.get(match[1]) if match else None
        return Format(tuple(range(rank)), ((channel_axis, width),)) if width and channel_axis >= 0 else None
    if "row major" in description or "linear" in description:
        return Format.create_planar(rank)
    if "channel major" not in description or channel_axis < 0:
        return None
    order = (*range(channel_axis), *range(channel_axis + 1, rank), channel_axis)
    # Padding the innermost axis to a multiple gives the same addresses as splitting it into blocks of that size.
    multiple = int(match[1]) if (match := _CHANNEL_MULTIPLE.search(description)) else 1
    return Format(order, ((channel_axis, multiple),) if multiple > 1 else ())


def _is_dense(sizes: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    expected_stride = 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != expected_stride:
            return False
        expected_stride *= sizes[axis]
    return True
