"""The properties that an OpenVINO IR file declares."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from stridescope.document import DeclaredTensor, FileHeader, Size
from stridescope.errors import ModelError
from stridescope.importers.openvino.ops.registry import parse_element_type
from stridescope.ir.graph import Graph
from stridescope.ir.types import MAX_NESTING_DEPTH

_PRODUCERS_BY_KEY = {"MO_version": "Model Optimizer", "Runtime_version": "OpenVINO", "OpenVINO Runtime": "OpenVINO"}


def read_header(net: Element, graph: Graph, node_ids: Mapping[str, str]) -> FileHeader:
    """`graph` is the import of `net`, and `node_ids` has the node id for each layer id."""
    metadata = {"graph name": net.attrib["name"]} if net.get("name") else {}
    # IR version 10 has meta_data, and version 11 has rt_info.
    for section in (*net.iterfind("meta_data"), *net.iterfind("rt_info")):
        metadata.update(_iterate_metadata(section, ()))
    producers = (f"{name} {metadata[key]}" for key, name in _PRODUCERS_BY_KEY.items() if key in metadata)

    def read_declarations(layer_type: str, port_path: str) -> list[DeclaredTensor]:
        return [
            _read_declaration(graph[node_ids[layer.get("id", "")]].name, layer, port_path)
            for layer in net.iterfind(f"layers/layer[@type='{layer_type}']")
        ]

    return FileHeader(
        format=f"OpenVINO IR {net.get('version', '').strip()}",
        producer=next(producers, None),
        opsets=_find_newest_opset(net),
        metadata=metadata,
        inputs=read_declarations("Parameter", "output/port"),
        outputs=read_declarations("Result", "input/port"),
    )


def _iterate_metadata(element: Element, parent_keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for child in element if len(parent_keys) < MAX_NESTING_DEPTH else ():
        keys = (*parent_keys, child.get("name") or child.tag)
        if "value" in child.attrib:
            yield ".".join(keys), child.attrib["value"]
        yield from _iterate_metadata(child, keys)


def _find_newest_opset(net: Element) -> dict[str, int]:
    """An IR has no opset of its own: each layer names the opset that introduced its op's version."""
    suffixes = {layer.get("version", "").removeprefix("opset") for layer in net.iter("layer")}
    versions = [int(suffix) for suffix in suffixes if suffix.isdecimal() and len(suffix) <= 3]
    return {"openvino": max(versions)} if versions else {}


def _read_declaration(name: str, layer: Element, port_path: str) -> DeclaredTensor:
    data, port = layer.find("data"), layer.find(port_path)
    attributes = {} if data is None else data.attrib
    element_type = attributes.get("element_type") or ("" if port is None else port.get("precision", ""))
    if "shape" in attributes:
        sizes = [size for size in attributes["shape"].strip().strip("[]").split(",") if size]
    else:
        # A port without dims is a scalar or has an unknown rank.
        sizes = [size.text or "" for size in layer.iterfind(f"{port_path}/dim")] or ["..."]
    shape = None if sizes == ["..."] else list(map(_read_size, sizes))
    return DeclaredTensor(name=name, dtype=_format_element_type(element_type), shape=shape)


def _read_size(text: str) -> Size:
    text = text.strip()
    return int(text) if text.isdecimal() and len(text) <= 18 else "?" if text == "-1" else text


def _format_element_type(element_type: str) -> str | None:
    try:
        tensor_type = parse_element_type(element_type)
    except ModelError:
        return element_type.lower() or None
    return tensor_type.declared_dtype or tensor_type.dtype
