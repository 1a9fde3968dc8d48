"""Reading what ONNX protos declare: names, opsets, inputs, types, constants and scopes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from stridescope.errors import ModelError
from stridescope.importers.lazy_weights import make_in_memory_weight, validate_tensor_type
from stridescope.importers.onnx.dtypes import parse_type_proto
from stridescope.ir import dims
from stridescope.ir.graph import Node
from stridescope.ir.host_values import MAP, STRING, encode_strings
from stridescope.ir.op import Op
from stridescope.ir.types import TensorType
from stridescope.ir.weights import Weight
from stridescope.lowering.control import UNKNOWN_DIM
from stridescope.ops.base import Input

_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def decode_text(value: str | bytes) -> str:
    """Protobuf returns bytes where a string is not valid UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def normalize_domain(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else decode_text(name)


def parse_opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {normalize_domain(entry.domain): entry.version for entry in entries}


def parse_constant_attribute(name: str, value: Any) -> Weight | None:
    if name in _CONSTANT_TYPES and all(
        isinstance(x, int | float) for x in (value if isinstance(value, tuple) else [value])
    ):
        with np.errstate(all="ignore"):
            return Weight.from_array(np.array(value).astype(_CONSTANT_TYPES[name]))
    if name in ("value_string", "value_strings") and all(isinstance(x, str) for x in np.array(value, object).flat):
        return make_in_memory_weight(encode_strings(value), STRING)
    return value if isinstance(value, Weight) else None


def build_input(value: onnx.ValueInfoProto) -> Op:
    name = decode_text(value.name)

    def make_symbol(axis: int, dim_param: str) -> dims.Dim:
        return dims.create_symbol(f"{name}:{axis}" if dim_param in ("", "?", "-1") else decode_text(dim_param))

    if value.type.HasField("map_type"):
        value_type = parse_type_proto(value.type.map_type.value_type, lambda *_: 1)
        if value_type.sequence_element or value_type.declared_dtype:
            raise ModelError(f"an input map with values of type {value_type} is not supported")
        return Input(name, TensorType("i64", (), declared_dtype=MAP, sequence_element=value_type.with_shape(())))
    type = validate_tensor_type(name, parse_type_proto(value.type, make_symbol))
    if type.sequence_element:
        type = parse_type_proto(value.type, lambda *_: UNKNOWN_DIM)
        if (element := type.sequence_element) and (element.sequence_element or element.declared_dtype):
            raise ModelError(f"an input of type {type} is not supported")
    return Input(name, type, is_optional=value.type.HasField("optional_type"))


def read_declared_type(declared_types: Mapping[str, bytes], node: Node, port: int) -> TensorType | None:
    try:
        proto = onnx.TypeProto.FromString(declared_types[node.tensor_names[port]])
        type = parse_type_proto(proto, lambda _, dim_param: dims.create_symbol(decode_text(dim_param) or "?"))
        return validate_tensor_type(node.name, type)
    except (LookupError, ModelError):
        return None


def parse_scope(proto: onnx.NodeProto) -> tuple[str, ...]:
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # A Python list of module paths, each a prefix of the next, followed by the op's name.
            paths = [path for path in re.findall(r"'([^']*)'", decode_text(entry.value))[:-1] if path]
            return tuple(path.removeprefix(f"{parent}.") for parent, path in zip(["", *paths], paths, strict=False))
    return tuple(component for component in decode_text(proto.name).split("/")[:-1] if component)
