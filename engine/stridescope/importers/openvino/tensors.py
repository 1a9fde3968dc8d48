"""The tensors of an IR: their declared types, and weights that stay in the .bin file."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.lazy_weights import (
    FileSignature,
    validate_tensor_type,
)
from stridescope.importers.onnx.dtypes import NF4_VALUES, count_stored_bytes, get_weight_decoder
from stridescope.importers.openvino.ops.registry import parse_element_type
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Node
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant, Input

_INTERVAL = re.compile(r"(\d{0,18})\.\.(\d{0,18})|(\d{1,18})|\?|-1", re.ASCII)
_UNSIGNED_BIT_COUNTS = {"u1": 1, "bin": 1, "u2": 2, "u3": 3, "u6": 6}
_OLDER_RELEASE = "older release"
_BIT_ORDER_RELEASE = (2026, 5)


def mark_unknown_bit_orders(net: Element) -> None:
    """Releases differ in how they pack u2, u3 and u6, so the weights of an older one could be read wrongly."""
    record = net.find("rt_info/Runtime_version")
    match = re.match(r"([0-9]{4})\.([0-9]{1,3})", "" if record is None else record.get("value", ""))
    if match and (int(match[1]), int(match[2])) < _BIT_ORDER_RELEASE:
        for data in net.iter("data"):
            if data.get("element_type", "").lower() in ("u2", "u3", "u6"):
                data.set(_OLDER_RELEASE, match[0])


def _read_shape_text(element: Element, path: str) -> str:
    return ",".join(size.text or "" for size in element.iterfind(path))


def read_port_declaration(port: Element) -> tuple[str, str]:
    """Return the element type and the shape, as text."""
    return port.get("precision", ""), _read_shape_text(port, "dim")


def read_declared_type(
    declarations: Mapping[str, Sequence[tuple[str, str]]], node: Node, port: int
) -> TensorType | None:
    try:
        element_type, shape_text = declarations[node.id][port]
        type = _parse_tensor_type(node.name, {"element_type": element_type}, shape_text)
    except (LookupError, ModelError):
        return None
    # A port does not name its dynamic sizes, and without dims it is a scalar or has an unknown rank.
    shape = tuple(size if isinstance(size, int) else dims.create_symbol("?") for size in type.shape)
    return replace(type, shape=shape, is_ranked=bool(shape))


def _parse_dim(text: str, name: str) -> Dim:
    if not (match := _INTERVAL.fullmatch(text.strip())):
        raise ModelError(f"{text!r} is not a size")
    low, high = int(match[1] or 0), int(match[2]) if match[2] else math.inf
    if low > high:
        raise ModelError(f"{text!r} is an empty interval")
    return int(match[3]) if match[3] else dims.create_symbol(name, low, high)


def _parse_tensor_type(name: str, attributes: dict[str, str], shape_text: str) -> TensorType:
    shape_text = shape_text.strip().strip("[]")
    sizes = shape_text.split(",") if shape_text not in ("", "...") else []
    shape = tuple(_parse_dim(size, f"{name}:{axis}") for axis, size in enumerate(sizes))
    return validate_tensor_type(
        name,
        replace(parse_element_type(attributes.get("element_type", "")), shape=shape, is_ranked=shape_text != "..."),
    )


def build_input(name: str, layer: Element, attributes: dict[str, str]) -> Op:
    port_shape = _read_shape_text(layer, "output/port/dim")
    return Input(name, _parse_tensor_type(name, attributes, attributes.get("shape", port_shape)))


def build_constant(name: str, attributes: dict[str, str], weights_file: FileSignature) -> Op:
    return Constant(_read_weight(name, attributes, weights_file))


def _read_weight(name: str, attributes: dict[str, str], weights_file: FileSignature) -> Weight:
    element_type = attributes.get("element_type", "").lower()
    if element_type == "nf4":
        codes = _read_weight(name, attributes | {"element_type": "u4"}, weights_file)
        weight = Weight.from_sources(TensorType("f32", codes.type.shape), NF4_VALUES.take, codes)
        return replace(weight, encoding=("nf4", count_stored_bytes(codes.type)))
    if release := attributes.get(_OLDER_RELEASE):
        raise ModelError(
            f"tensor {name!r} is {element_type} from OpenVINO {release}, whose bit order may differ; "
            f"convert the model again with {'.'.join(map(str, _BIT_ORDER_RELEASE))} or later"
        )
    bit_count = _UNSIGNED_BIT_COUNTS.get(element_type)
    if bit_count:
        attributes = attributes | {"element_type": "u2" if bit_count == 2 else "u8"}
    type = _parse_tensor_type(name, attributes, attributes.get("shape", ""))
    offset, size = (_parse_dim(attributes.get(key, ""), key) for key in ("offset", "size"))
    if not (isinstance(offset, int) and isinstance(size, int) and type.is_static and type.is_ranked):
        raise ModelError(f"the shape, offset and size of tensor {name!r} must be numbers")
    element_count = dims.estimate_size(type.element_count)
    byte_count = (element_count * bit_count + 7) // 8 if bit_count else count_stored_bytes(type)
    if size < byte_count:
        raise ModelError(f"tensor {name!r} has {size} bytes, but {type} needs {byte_count}")
    byte_range = range(offset, offset + byte_count)
    if bit_count:
        weight = weights_file.make_weight(name, type, byte_range, partial(_unpack_bits, bit_count, element_count))
        return replace(weight, encoding=(f"uint{bit_count}", byte_count))
    return weights_file.make_weight(name, type, byte_range, get_weight_decoder(type))


def _unpack_bits(bit_count: int, element_count: int, data: Array) -> Array:
    """The elements are a stream of bits, which starts at the high bit of each byte for u1, and else at the low bit."""
    bits = np.unpackbits(data, count=element_count * bit_count, bitorder="big" if bit_count == 1 else "little")
    return bits.reshape(element_count, bit_count) @ (1 << np.arange(bit_count, dtype=np.uint8))
