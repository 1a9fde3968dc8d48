"""Writing small OpenVINO IR files without the openvino package."""

from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np

from stridescope.ir.types import DTYPE_NAMES


class Network:
    """Builds an IR network. An output is a (layer id, port id) pair. A body shares its parent's weights."""

    def __init__(self, parent=None, tag="net"):
        self.root = Element(tag, name="net", version="11")
        self.layers, self.edges = SubElement(self.root, "layers"), SubElement(self.root, "edges")
        self.weights = parent.weights if parent else bytearray()

    def add_layer(self, type, *inputs, outputs=1, name=None, opset=8, **data):
        inputs = [x if isinstance(x, tuple) else self.add_constant(x) for x in inputs]
        layer_id = str(len(self.layers))
        layer = SubElement(
            self.layers, "layer", id=layer_id, name=name or f"{type}_{layer_id}", type=type, version=f"opset{opset}"
        )
        SubElement(layer, "data", {key: str(value) for key, value in data.items()})
        input_ports, output_ports = SubElement(layer, "input"), SubElement(layer, "output")
        for index, (source_id, source_port) in enumerate(inputs):
            SubElement(input_ports, "port", id=str(index))
            edge = {"from-layer": source_id, "from-port": source_port, "to-layer": layer_id, "to-port": str(index)}
            SubElement(self.edges, "edge", edge)
        ports = [(layer_id, str(len(inputs) + index)) for index in range(outputs)]
        for _, port_id in ports:
            SubElement(output_ports, "port", id=port_id, precision="UNSPECIFIED")
        return ports[0] if outputs == 1 else ports

    def add_input(self, name, shape, dtype="f32"):
        return self.add_layer("Parameter", name=name, shape=shape, element_type=dtype)

    def add_constant(self, value, **attributes):
        array, offset = np.asarray(value), len(self.weights)
        self.weights += array.tobytes()
        default_attributes = {
            "element_type": DTYPE_NAMES[array.dtype].replace("bool", "boolean"),
            "shape": str(list(array.shape))[1:-1],
        }
        return self.add_layer("Const", offset=offset, size=array.nbytes, **default_attributes | attributes)

    def add_result(self, value):
        self.add_layer("Result", value, outputs=0)
        return str(len(self.layers) - 1)

    def attach_body(self, body, inputs, outputs, back_edges=()):
        """Attach `body` to the last layer. A port map entry is (external port, internal layer id, attributes)."""
        layer = self.layers[-1]
        port_map = SubElement(layer, body.root.tag.replace("body", "port_map"))
        for direction, entries in (("input", inputs), ("output", outputs)):
            for port, layer_id, attributes in entries:
                SubElement(
                    port_map,
                    direction,
                    {name: str(value) for name, value in attributes.items()},
                    external_port_id=str(port),
                    internal_layer_id=layer_id,
                )
        for source, target in back_edges:
            SubElement(SubElement(layer, "back_edges"), "edge", {"from-layer": source, "to-layer": target})
        layer.append(body.root)

    def save(self, path):
        ElementTree(self.root).write(path, "utf-8", xml_declaration=True)
        path.with_suffix(".bin").write_bytes(self.weights)
        return path


WEIGHTS = np.linspace(-1, 1, 4 * 80, dtype=np.float16).reshape(4, 80)


def build_dense_network():
    """Relu(x @ WEIGHTS), with the weights compressed."""
    net = Network()
    weights = net.add_layer("Convert", WEIGHTS, destination_type="f32")
    net.add_result(net.add_layer("ReLU", net.add_layer("MatMul", net.add_input("x", "1..8,4"), weights), name="y"))
    return net


def build_running_sum_network():
    """A loop over the columns of x, from the last, whose body branches on the sign of each column's sum."""
    net = Network()
    body = Network(net, "body")
    column, total = body.add_input("column", "2,1"), body.add_input("total", "2,1")
    positive = body.add_layer("Greater", body.add_layer("ReduceSum", column, [0, 1]), np.float32(0))
    size = body.add_layer("If", positive, column)
    for tag, op in (("then_body", "Identity"), ("else_body", "Negative")):
        branch = Network(net, tag)
        branch_input = branch.add_input("given", "2,1")
        body.attach_body(
            branch, [(1, branch_input[0], {})], [(0, branch.add_result(branch.add_layer(op, branch_input)), {})]
        )
    summed, condition = body.add_result(body.add_layer("Add", total, size)), body.add_result(body.add_constant(True))
    final_sum, all_sums = net.add_layer(
        "Loop", -1, True, net.add_input("x", "2,?"), np.zeros((2, 1), np.float32), outputs=2, name="sums"
    )
    backwards = {"axis": 1, "start": -1, "end": 0, "stride": -1, "part_size": 1}
    outputs = [(4, summed, {}), (5, summed, backwards), (-1, condition, {"purpose": "execution_condition"})]
    net.attach_body(body, [(2, column[0], backwards), (3, total[0], {})], outputs, [(summed, total[0])])
    net.add_result(final_sum)
    net.add_result(all_sums)
    return net
