"""Reading OpenVINO IR, versions 10 and 11, into a graph of `IrOp` nodes. Weights are read from the .bin lazily."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from stridescope.errors import ModelError
from stridescope.importers.graph_assembly import (
    Port,
    build_leaf_node,
    escape_op_type,
    link_nodes,
    make_node_id,
    validate_graph_limits,
)
from stridescope.importers.lazy_weights import (
    FileSignature,
    InvalidModelError,
    UnrecognizedFileError,
    read_file,
)
from stridescope.importers.openvino import delegation  # noqa: F401
from stridescope.importers.openvino.header import read_header
from stridescope.importers.openvino.loader import find_companion_file
from stridescope.importers.openvino.ops import IrOp
from stridescope.importers.openvino.ops.registry import LayerBody
from stridescope.importers.openvino.tensors import (
    build_constant,
    build_input,
    mark_unknown_bit_orders,
    read_declared_type,
    read_port_declaration,
)
from stridescope.ir.graph import Graph, Node
from stridescope.ops.base import Output

INDEX_ATTRIBUTE = "stridescope_index"
"""The number in a layer's node id, which a reduced model keeps from its original. OpenVINO ignores it."""
_FORMER_EXTENSIONS = ("GRUCell", "RNNCell", "Proposal")
"""Model Optimizer wrote these without an opset, and OpenVINO reads them as opset 6."""
_IS_STATE = "is state"
"""Marks a Parameter that replaces a ReadValue. No XML attribute can have this name."""


def read_network(path: Path) -> Graph:
    """Import the IR whose .xml file is `path`. A layer that cannot run is reported later, by shape inference.

    Raises:
        ModelError: The file is not IR of version 10 or 11, exceeds a size limit, or has inconsistent layers or edges.
    """
    net = parse_network(path)
    graph, node_ids = _read_graph(net, FileSignature.from_path(find_companion_file(path, ".bin").absolute()), 0)
    return replace(graph, name=path.stem, header=read_header(net, graph, node_ids))


def parse_network(path: Path) -> Element:
    """Return the validated root element, with each variable rewritten as an input and an output."""
    try:
        net = ElementTree.fromstring(read_file(path))
    except ElementTree.ParseError as error:
        line, column = error.position
        raise UnrecognizedFileError(
            f"{path} is not XML, or is truncated: parsing failed at line {line}, column {column + 1}"
        ) from error
    except (ValueError, LookupError) as error:
        raise UnrecognizedFileError(f"{path} is not XML in a supported encoding") from error
    if net.tag != "net" or net.find("layers") is None:
        raise UnrecognizedFileError(f"{path} is XML, but not OpenVINO IR")
    if (version := net.get("version", "").strip()) not in ("10", "11"):
        raise ModelError(f"{path} is OpenVINO IR version {version!r}; versions 10 and 11 open")
    validate_graph_limits(sum(1 for _ in net.iter("layer")), 0)
    _expose_state(net)
    return net


def map_layers_by_node_id(net: Element) -> dict[str, Element]:
    layers = _list_layers(net)
    return dict(zip(_assign_node_ids(layers).values(), layers, strict=True))


def _list_layers(net: Element) -> list[Element]:
    return sorted(net.iterfind("layers/layer"), key=lambda layer: layer.get("type") != "Parameter")


def _assign_state_names(net: Element) -> dict[str, str | None]:
    """Return the input name for each variable_id, or None for a variable that shares the Parameter of that name."""
    parameters = {
        name: layer.get("id")
        for layer in net.iterfind("layers/layer[@type='Parameter']")
        for name in _get_tensor_names(layer)
    }
    consumers = defaultdict[str | None, list[str | None]](list)
    for edge in net.iterfind("edges/edge"):
        consumers[edge.get("from-layer")].append(edge.get("to-layer"))
    names: dict[str, str | None] = {}
    for layer in net.iterfind("layers/layer[@type='ReadValue']"):
        variable_id = name = _get_variable_id(layer)
        while name in parameters:
            name += ".state"
        # optimum-intel names a variable after the Parameter that only initializes it, so one input serves as both.
        is_shared = variable_id in parameters and consumers[parameters[variable_id]] == [layer.get("id")]
        names[variable_id] = None if is_shared else name
    return names


def _get_variable_id(layer: Element) -> str:
    return next((data.get("variable_id", "") for data in layer.iterfind("data")), "")


def _expose_state(net: Element) -> None:
    """Rewrite each variable as an input and its next value as an output, so that a run has no hidden state."""
    sources, state_names = {edge.get("from-layer") for edge in net.iterfind("edges/edge")}, _assign_state_names(net)
    for layer in net.iterfind("layers/layer"):
        if (data := layer.find("data")) is None or not (variable_id := data.get("variable_id")):
            continue
        name = state_names.get(variable_id) or variable_id
        if layer.get("type") == "Assign" and layer.get("id") not in sources:
            layer.attrib |= {"type": "Result", "output_names": f"{name}.next"}
        elif layer.get("type") == "ReadValue" and (port := layer.find("output/port")) is not None:
            layer.attrib |= {"type": "Parameter", "name": name}
            if state_names[variable_id]:
                layer.set(_IS_STATE, "true")
            port.set("names", "")
            # Old files give the type and shape only on the port.
            declared = data.get("variable_type", "dynamic")
            data.set("element_type", port.get("precision", "") if declared == "dynamic" else declared)
            if data.get("variable_shape", "...") != "...":
                data.set("shape", data.attrib["variable_shape"])


def _get_port_ids(layer: Element, direction: str) -> list[str]:
    return [port.get("id", "") for port in layer.iterfind(f"{direction}/port")]


def _get_tensor_names(layer: Element) -> tuple[str, ...]:
    name, ports = layer.get("name", ""), layer.findall("output/port")
    tensor_names = []
    for index, port in enumerate(ports):
        names = [escaped.replace("\\,", ",") for escaped in re.split(r"(?<!\\),", port.get("names", "")) if escaped]
        if names:
            tensor_names.append(name if name in names else names[0])
        else:
            tensor_names.append(f"{name}.{index}" if len(ports) > 1 else name)
    return tuple(tensor_names)


def _assign_node_ids(layers: list[Element]) -> dict[str, str]:
    """Return the node id for each layer id."""
    node_ids: dict[str, str] = {}
    counts = {"Parameter": 0, "Result": 0}
    kept_indices = [layer.get(INDEX_ATTRIBUTE, "") for layer in layers if layer.get("type") not in (*counts, "Const")]
    keeps_indices = len({int(text) for text in kept_indices if re.fullmatch("[0-9]{1,9}", text)}) == len(kept_indices)
    for index, layer in enumerate(layers):
        layer_type, layer_id = layer.get("type", ""), layer.get("id", "")
        if layer_id in node_ids:
            raise InvalidModelError(f"two layers have the id {layer_id!r}")
        if layer_type in counts:
            node_ids[layer_id] = f"{'input' if layer_type == 'Parameter' else 'output'}_{counts[layer_type]}"
            counts[layer_type] += 1
        elif layer_type == "Const":
            node_ids[layer_id] = f"weight_{index}"
        else:
            number = int(layer.attrib[INDEX_ATTRIBUTE]) if keeps_indices else index
            node_ids[layer_id] = make_node_id(layer_type, number)
    return node_ids


def _read_graph(net: Element, weights_file: FileSignature, depth: int) -> tuple[Graph, dict[str, str]]:
    """Return the graph, and the node id for each layer id. `depth` is the number of enclosing graphs."""
    validate_graph_limits(0, depth)
    if not depth:
        mark_unknown_bit_orders(net)
    layers = _list_layers(net)
    node_ids = _assign_node_ids(layers)
    output_ports: dict[tuple[str, str], Port] = {
        (layer_id, port_id): (node_id, output_index)
        for layer, (layer_id, node_id) in zip(layers, node_ids.items(), strict=True)
        for output_index, port_id in enumerate(_get_port_ids(layer, "output"))
    }
    edges: dict[tuple[str | None, str | None], Port | None] = {}
    for edge in net.iterfind("edges/edge"):
        producer = edge.get("from-layer", ""), edge.get("from-port", "")
        edges[edge.get("to-layer"), edge.get("to-port")] = output_ports.get(producer)
    consumed_ports = set(edges.values())
    nodes: dict[str, Node] = {}
    input_ports: dict[str, list[Port]] = {}
    state_initializers: dict[str, Port | None] = {}
    for layer, (layer_id, node_id) in zip(layers, node_ids.items(), strict=True):
        sources = [edges.get((layer_id, port_id)) for port_id in _get_port_ids(layer, "input")]
        if None in sources or (layer.get("type") == "Result" and len(sources) != 1):
            raise InvalidModelError(f"an input of layer {layer.get('name', layer_id)!r} is not connected")
        output_count = len(_get_port_ids(layer, "output"))
        is_output_used = tuple((node_id, index) in consumed_ports for index in range(output_count))
        nodes[node_id] = _read_node(layer, node_id, is_output_used, weights_file, depth)
        input_ports[node_id] = [] if layer.get("type") in ("Parameter", "Const") else list(filter(None, sources))
        if layer.get(_IS_STATE):
            state_initializers[nodes[node_id].name] = next(iter(sources), None)
    _assign_output_names(nodes, input_ports)
    declarations = {
        node_id: tuple(map(read_port_declaration, layer.iterfind("output/port")))
        for layer, node_id in zip(layers, node_ids.values(), strict=True)
        if isinstance(nodes[node_id].op, IrOp)
    }
    graph = Graph(
        link_nodes(list(nodes.values()), input_ports),
        state_initializers=state_initializers,
        read_declared_type=partial(read_declared_type, declarations),
    )
    return graph, node_ids


def _assign_output_names(nodes: dict[str, Node], input_ports: dict[str, list[Port]]) -> None:
    """Give each output a unique name: that of its Result layer, or else of its tensor, or else its node id."""
    output_names: set[str] = set()
    for node in nodes.values():
        if isinstance(node.op, Output):
            [(source, port)] = input_ports[node.id]
            tensors = nodes[source].tensor_names
            name = node.op.name or (tensors[port] if port < len(tensors) else "")
            name = name if name and name not in output_names else node.id
            nodes[node.id] = node.copy_with(op=Output(name), name=name)
            output_names.add(name)


def _read_node(
    layer: Element, node_id: str, is_output_used: tuple[bool, ...], weights_file: FileSignature, depth: int
) -> Node:
    layer_type, name, data = layer.get("type", ""), layer.get("name") or node_id, layer.find("data")
    attributes, tensors = {} if data is None else dict(data.attrib), _get_tensor_names(layer)
    label = next(iter(tensors), "") or name
    if layer_type == "Parameter":
        return build_leaf_node(node_id, label, partial(build_input, label, layer, attributes))
    if layer_type == "Const":
        return build_leaf_node(node_id, name, partial(build_constant, name, attributes, weights_file))
    if layer_type == "Result":
        names = layer.get("output_names", "")
        return Node(node_id, Output("" if "," in names else names), origin=(node_id,))
    bodies = {
        prefix: _read_body(layer, body_element, prefix, weights_file, depth + 1)
        for prefix in ("", "then_", "else_")
        if (body_element := layer.find(f"{prefix}body")) is not None
    }
    version = re.fullmatch(r"opset(\d{1,3})", layer.get("version", "opset1"), re.ASCII)
    opset = int(version[1]) if version else 0
    if layer_type in _FORMER_EXTENSIONS and layer.get("version") in ("experimental", "extension"):
        opset = 6
    op = IrOp(escape_op_type(layer_type), opset, attributes, is_output_used, bodies)
    return Node(node_id, op, name=name, tensor_names=tensors, origin=(node_id,), scope=_parse_scope(name))


def _parse_scope(name: str) -> tuple[str, ...]:
    """Names from PyTorch look like `__module.layer1.0.conv/aten::add/Add`, and those from ONNX like paths."""
    if name.startswith("__module."):
        return tuple(name.split("/")[0].split(".")[1:])
    return tuple(part for part in name.split("/")[:-1] if part) if name.startswith("/") else ()


def _read_body(layer: Element, net: Element, prefix: str, weights_file: FileSignature, depth: int) -> LayerBody:
    graph, node_ids = _read_graph(net, weights_file, depth)

    def read_port_map(direction: str) -> tuple[dict[str, str], ...]:
        entries = layer.iterfind(f"{prefix}port_map/{direction}")
        return tuple(entry.attrib | {"node": node_ids.get(entry.get("internal_layer_id", ""), "")} for entry in entries)

    edges = layer.iterfind("back_edges/edge")
    back_edges = {
        node_ids.get(edge.get("to-layer", ""), ""): node_ids.get(edge.get("from-layer", ""), "") for edge in edges
    }
    return LayerBody(graph, read_port_map("input"), read_port_map("output"), back_edges)
