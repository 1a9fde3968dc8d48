"""The output tensors of a layer in an OpenVINO runtime graph."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from xml.etree.ElementTree import Element

from stridescope.backends.graph import EngineTensor
from stridescope.backends.openvino.runtime_execution import Plugin
from stridescope.document import Size
from stridescope.errors import ModelError
from stridescope.ir.formats import Format

_ONEDNN_TAG = re.compile(r"([a-lA-L]+)((?:\d+[a-l])*)")
_UNKNOWN_VALUES = ("", "undef", "undefined", "unspecified", "dynamic", "any")


@lru_cache(maxsize=256)
def parse_onednn_tag(tag: str) -> Format | None:
    """Return the format of a oneDNN tag, such as `acdb` or `aBcd8b`, or None if `tag` is not one."""
    if not (match := _ONEDNN_TAG.fullmatch(tag)):
        return None
    order = tuple(ord(letter) - ord("a") for letter in match[1].lower())
    blocks = tuple((ord(letter) - ord("a"), int(size)) for size, letter in re.findall(r"(\d+)([a-l])", match[2]))
    is_valid = sorted(order) == list(range(len(order))) and all(axis in order and size for axis, size in blocks)
    return Format(order, blocks) if is_valid and len(order) <= 8 else None


@lru_cache(maxsize=256)
def _parse_format(name: str, rank: int, plugin: Plugin | None) -> Format | None:
    if plugin != "GPU":
        return parse_onednn_tag(name)
    try:
        return Format.parse(name, rank)
    except ModelError:
        return None


def read_port_shape(port: Element) -> tuple[Size, ...]:
    sizes = [int(dim.text or "") for dim in port.iterfind("dim")]
    return tuple(size if size >= 0 else "?" for size in sizes)


def read_output_tensors(
    name: str, ports: Sequence[Element], data: Mapping[str, str], plugin: Plugin | None
) -> list[EngineTensor]:
    """Read one tensor per port. `data` has the attributes of the layer's `<data>` element."""
    precisions, formats = (data.get(field, "").split(",") for field in ("outputPrecisions", "outputLayouts"))
    tensors = []
    for index, port in enumerate(ports):
        # Each list has a single entry if all outputs agree.
        dtype, format_name = (values[min(index, len(values) - 1)] for values in (precisions, formats))
        shape = read_port_shape(port)
        tensor = EngineTensor(
            name=f"{name}.{index}" if len(ports) > 1 else name,
            dtype=None if dtype.lower() in _UNKNOWN_VALUES else dtype.lower().replace("boolean", "bool"),
            shape=shape,
            # The GPU plugin pads buffers, and its runtime graph omits the padding.
            is_dense=plugin == "CPU",
        )
        if format_name not in _UNKNOWN_VALUES:
            tensor.format, tensor.format_name = _parse_format(format_name, len(shape), plugin), format_name
        tensors.append(tensor)
    return tensors
