"""Writing a cut of an OpenVINO IR, with its layers and constants as the file has them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from stridescope.errors import InputError, ModelError
from stridescope.extraction.cut import GraphCut
from stridescope.files import open_atomic, write_bytes
from stridescope.importers.graph_assembly import Port
from stridescope.importers.lazy_weights import FileSignature
from stridescope.importers.openvino.graph import INDEX_ATTRIBUTE, map_layers_by_node_id, parse_network
from stridescope.importers.openvino.loader import find_companion_file
from stridescope.importers.openvino.ops.registry import format_element_type, parse_element_type
from stridescope.ir.graph import Graph
from stridescope.ir.types import TensorType

_DATA_ALIGNMENT = 64


class OpenVinoWriter:
    suffix, data_suffix = ".xml", ".bin"

    def __init__(self, path: Path, graph: Graph) -> None:
        self._graph, self._net = graph, parse_network(find_companion_file(path, ".xml"))
        self._weights_file = FileSignature.from_path(find_companion_file(path, ".bin"))
        self._layers = map_layers_by_node_id(self._net)
        self.tensor_names = {(node.id, index): name for node in graph for index, name in enumerate(node.tensor_names)}

    def keep_node_ids(self) -> None:
        """Make each layer have the same node id in the written model."""
        for node_id, layer in self._layers.items():
            layer.set(INDEX_ATTRIBUTE, node_id.rpartition("_")[2])

    def write_cut(self, cut: GraphCut, types: Mapping[Port, TensorType], output_path: Path) -> list[str]:
        """Write the .xml and .bin files. `types` has the inferred type of each port for which it is known."""
        net = Element("net", name=f"{self._graph.name} (extracted)", version=self._net.get("version", "11"))
        layers, edges = SubElement(net, "layers"), SubElement(net, "edges")
        sources: dict[Port, dict[str, str]] = {}

        def add_layer(layer: Element, input_ports: list[Port], output_ports: list[Port]) -> None:
            layer.set("id", str(len(layers)))
            layers.append(layer)
            for port, element in zip(input_ports, layer.iterfind("input/port"), strict=False):
                SubElement(
                    edges, "edge", sources[port] | {"to-layer": layer.attrib["id"], "to-port": element.get("id", "")}
                )
            for port, element in zip(output_ports, layer.iterfind("output/port"), strict=False):
                sources[port] = {"from-layer": layer.attrib["id"], "from-port": element.get("id", "")}
                if not element.get("names") and (port in cut.inputs or port in cut.outputs):
                    element.set("names", self.tensor_names[port].replace(",", "\\,"))

        for port in cut.inputs:
            add_layer(self._build_parameter(port, types.get(port)), [], [port])
        for node in cut.nodes:
            add_layer(self._layers[node.id], node.edges, [(node.id, index) for index in range(len(node.tensor_names))])
        for port in cut.outputs:
            result = Element("layer", name=f"{self.tensor_names[port]}/sink", type="Result", version="opset1")
            producer_port = self._get_port_element(port)
            SubElement(
                SubElement(result, "input"), "port", id="0", precision=producer_port.get("precision", "")
            ).extend(producer_port.iterfind("dim"))
            add_layer(result, [port], [])
        self._write_weights(net, output_path.with_suffix(self.data_suffix))
        write_bytes(output_path, ElementTree.tostring(net, "utf-8", xml_declaration=True))
        return []

    def _get_port_element(self, port: Port) -> Element:
        return self._layers[port[0]].findall("output/port")[port[1]]

    def _build_parameter(self, port: Port, type: TensorType | None) -> Element:
        name, producer_port = self.tensor_names[port], self._get_port_element(port)
        sizes = [size.text or "-1" for size in producer_port.iterfind("dim")]
        if type and type.is_ranked:
            sizes = [str(size) if isinstance(size, int) else "-1" for size in type.shape]
        with suppress(ModelError):
            type = type or parse_element_type(producer_port.get("precision", ""))
        if type is None:
            raise InputError(f"the subgraph cannot begin at {name!r}, because its type is unknown")
        layer = Element("layer", name=name, type="Parameter", version="opset1")
        shape = ",".join(sizes).replace("-1", "?") if sizes or type.is_ranked else "..."
        SubElement(layer, "data", shape=shape, element_type=format_element_type(type))
        output_port = SubElement(
            SubElement(layer, "output"), "port", id="0", precision=producer_port.get("precision", "")
        )
        for size in sizes:
            SubElement(output_port, "dim").text = size
        return layer

    def _write_weights(self, net: Element, path: Path) -> None:
        """Constants that share their bytes in the source share them in the copy."""
        offsets: dict[range, int] = {}
        with open_atomic(path) as file:
            for layer in net.iterfind(".//layer[@type='Const']"):
                name, data = layer.get("name", ""), layer.find("data")
                if data is None or not all(data.get(key, "").strip().isdecimal() for key in ("offset", "size")):
                    raise ModelError(f"the offset and size of tensor {name!r} must be numbers")
                byte_range = range(start := int(data.attrib["offset"]), start + int(data.attrib["size"]))
                if byte_range not in offsets:
                    file.write(bytes(-file.tell() % _DATA_ALIGNMENT))
                    offsets[byte_range] = file.tell()
                    file.write(self._weights_file.make_raw_weight(name, byte_range).load().data)
                data.set("offset", str(offsets[byte_range]))
