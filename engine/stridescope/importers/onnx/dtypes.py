"""ONNX's element types. One that OpenCL lacks is stored in a wider dtype, with its name as `declared_dtype`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.dims import Shape
from stridescope.ir.host_values import STRING
from stridescope.ir.types import DTYPE_NAMES, DTYPES, Array, TensorType

NARROW_TYPES = {
    "bfloat16": ("f32", 16), "float8e4m3fn": ("f32", 8), "float8e4m3fnuz": ("f32", 8), "float8e5m2": ("f32", 8),
    "float8e5m2fnuz": ("f32", 8), "float8e8m0": ("f32", 8), "float4e2m1": ("f32", 4),
    "int4": ("i8", 4), "uint4": ("u8", 4), "int2": ("i8", 2), "uint2": ("u8", 2),
}  # fmt: skip
"""The storage dtype of each type, and its bit width in a file."""
NF4_VALUES = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
], np.float32)  # fmt: skip
"""The value of each code of the nf4 type."""


def make_tensor_type(element_type: int, shape: Shape = ()) -> TensorType:
    is_known = element_type in onnx.helper.get_all_tensor_dtypes()
    onnx_name = onnx.TensorProto.DataType.Name(element_type) if is_known else str(element_type)
    if element_type == onnx.TensorProto.STRING:
        return TensorType("i64", shape, declared_dtype=STRING)
    if onnx_name.lower() in NARROW_TYPES:
        return TensorType(NARROW_TYPES[onnx_name.lower()][0], shape, declared_dtype=onnx_name.lower())
    if not is_known or (name := DTYPE_NAMES.get(onnx.helper.tensor_dtype_to_np_dtype(element_type))) is None:
        raise ModelError(f"element type {onnx_name} is not supported")
    return TensorType(name, shape)


def get_onnx_element_type(type: TensorType) -> int:
    if type.declared_dtype:
        return int(onnx.TensorProto.DataType.Value(type.declared_dtype.upper()))
    return onnx.helper.np_dtype_to_tensor_dtype(DTYPES[type.dtype])


def get_numpy_dtype(type: TensorType) -> np.dtype[Any]:
    """Return the dtype of the elements in the file, which differs from `type.dtype` for a narrow type."""
    return onnx.helper.tensor_dtype_to_np_dtype(get_onnx_element_type(type))


def count_stored_bytes(type: TensorType) -> int:
    if type.declared_dtype not in NARROW_TYPES:
        return dims.estimate_size(type.byte_count)
    _, bit_width = NARROW_TYPES[type.declared_dtype]
    return dims.estimate_size(dims.ceil_divide(type.element_count * bit_width, 8))


def get_weight_decoder(type: TensorType) -> Callable[[Array], Array] | None:
    """Return the function from a weight's bytes to its elements, or None if they are stored as `type.dtype`."""
    if type.dtype == "bool":
        return partial(np.not_equal, 0)
    return partial(_decode_narrow_elements, type) if type.declared_dtype else None


def _decode_narrow_elements(type: TensorType, data: Array) -> Array:
    """ONNX, OpenVINO and TFLite all pack the first element into the low bits of a byte."""
    shape = list(map(dims.estimate_size, type.shape))
    tensor = onnx.TensorProto(data_type=get_onnx_element_type(type), dims=shape, raw_data=data.tobytes())
    return onnx.numpy_helper.to_array(tensor)


def build_type_proto(type: TensorType, dim_names: dict[dims.Dim, str]) -> onnx.TypeProto:
    """Convert `type`, adding a generated name for each symbolic size to `dim_names`."""
    if type.sequence_element:
        return onnx.helper.make_sequence_type_proto(build_type_proto(type.sequence_element, dim_names))
    shape = [
        size if isinstance(size, int) else dim_names.setdefault(size, f"size{len(dim_names)}") for size in type.shape
    ]
    return onnx.helper.make_tensor_type_proto(get_onnx_element_type(type), shape if type.is_ranked else None)


def parse_type_proto(proto: onnx.TypeProto, resolve_dim: Callable[[int, str], dims.Dim]) -> TensorType:
    """Convert `proto`. `resolve_dim(axis, dim_param)` supplies each size that is not static."""
    if proto.HasField("sequence_type"):
        return TensorType("i64", (), sequence_element=parse_type_proto(proto.sequence_type.elem_type, resolve_dim))
    if proto.HasField("optional_type"):
        return parse_type_proto(proto.optional_type.elem_type, resolve_dim)
    if not proto.HasField("tensor_type"):
        raise ModelError(f"values of {(proto.WhichOneof('value') or 'no type').replace('_', ' ')} are not supported")
    declared = proto.tensor_type
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else resolve_dim(axis, size.dim_param)
        for axis, size in enumerate(declared.shape.dim)
    )
    return replace(make_tensor_type(declared.elem_type, shape), is_ranked=declared.HasField("shape"))
