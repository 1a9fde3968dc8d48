"""A model's graph of file ops, addressed by tensor, in terms that ONNX and OpenVINO IR share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.ir.dims import find_symbols
from stridescope.ir.graph import Graph, Node
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array, TensorType, is_float
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant, Input, Output
from stridescope.passes.base import PassConfig
from stridescope.passes.shapes import lower_composites
from stridescope.runtime.reference import evaluate_graph
from stridescope.target import Target

_KINDS_BY_TITLE = {
    "Convolution": "Conv", "GroupConvolution": "Conv", "FusedConv": "Conv", "Gemm": "MatMul", "FusedGemm": "MatMul",
    "ConvolutionBackpropData": "ConvTranspose", "Multiply": "Mul", "Subtract": "Sub", "Divide": "Div", "Power": "Pow",
    "Clamp": "Clip", "ReLU": "Relu", "SoftMax": "Softmax", "AvgPool": "AveragePool", "Convert": "Cast",
    "BatchNormInference": "BatchNormalization", "ShapeOf": "Shape", "Interpolate": "Resize", "Sum": "Add",
}  # fmt: skip
QUANTIZER_KINDS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "FakeQuantize"})
VALUE_PRESERVING_KINDS = frozenset({
    "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "MaxPool", "Slice", "Gather", "Expand", "Tile", "Split",
    "Identity", "Dropout", "DepthToSpace", "SpaceToDepth",
})  # fmt: skip
"""Ops whose every output element is an element of their first input."""


def get_kind(node: Node) -> str:
    """Return the op type without its domain, with one name for the ops that compute the same."""
    title = node.op.title.rpartition(".")[2]
    return _KINDS_BY_TITLE.get(title, title)


def make_onnx_node(node_id: str, op: OnnxOp, inputs: Iterable[Port], tensor_name: str, template: Node) -> Node:
    """Return a node without types that has the origin of `template`."""
    input_ids, ports = zip(*inputs, strict=True)
    name = template.name if node_id == template.id else tensor_name
    return Node(node_id, op, input_ids, (), name, (tensor_name,), ports, template.origin)


def make_constant_node(node_id: str, weight: Weight, tensor_name: str) -> Node:
    return Node(node_id, Constant(weight), (), (weight.type,), tensor_name, (tensor_name,))


def redirect_inputs(node: Node, get_port: Callable[[Port], Port]) -> Node:
    edges = list(map(get_port, node.edges))
    return node.copy_with(inputs=tuple(node_id for node_id, _ in edges), ports=tuple(index for _, index in edges))


def collect_nodes(
    output_ports: Iterable[Port], get_node: Callable[[str], Node], is_boundary: Callable[[Port], bool]
) -> tuple[dict[str, Node], list[Port]]:
    """Return the nodes that compute `output_ports` in topological order, and the boundary ports that they read."""
    nodes: dict[str, Node] = {}
    boundary_ports: dict[Port, None] = {}
    stack = [(port, False) for port in reversed(list(output_ports))]
    while stack:
        port, is_expanded = stack.pop()
        if is_expanded:
            nodes[port[0]] = get_node(port[0])
        elif is_boundary(port):
            boundary_ports[port] = None
        elif port[0] not in nodes:
            stack.append((port, True))
            stack.extend((edge, False) for edge in reversed(get_node(port[0]).edges))
    return nodes, list(boundary_ports)


@dataclass(eq=False)
class TensorFamily:
    """A tensor, and the copies of it that static quantizers and casts derive."""

    root: Port
    members: list[Port] = field(default_factory=list)
    """The float tensors, starting with `root`, each after the one that it derives from."""
    conversions: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    """The other nodes that read the elements of a member."""

    @property
    def final(self) -> Port:
        """The member that has been through the most conversions."""
        return self.members[-1]

    @property
    def sole_reader(self) -> Node | None:
        return self.readers[0] if len(self.readers) == 1 else None


class TensorGraph:
    """Indexes a graph whose shapes are inferred.

    Args:
        graph: The graph to index.
        file_nodes: If `graph` was rewritten to QDQ form, the nodes before that, by id.
    """

    def __init__(self, graph: Graph, file_nodes: Mapping[str, Node] | None = None) -> None:
        self.graph, self.file_nodes = graph, file_nodes or graph.nodes
        self.input_ports = {node.op.name: (node.id, 0) for node in graph if isinstance(node.op, Input)}
        self.output_ports = {node.op.name: node.edges[0] for node in graph if isinstance(node.op, Output)}
        self.consumers = defaultdict[Port, list[Node]](list)
        self.constant_ids: set[str] = set()
        for node in graph:
            for port in dict.fromkeys(node.edges):
                self.consumers[port].append(node)
            if isinstance(node.op, Constant) or (node.inputs and self.constant_ids.issuperset(node.inputs)):
                self.constant_ids.add(node.id)

    @cached_property
    def input_symbols(self) -> frozenset[str]:
        """The symbols that the model's inputs determine. Any other depends on data."""
        sizes = (size for type in self.graph.input_types.values() for size in (*type.shape, *(type.values or ())))
        return frozenset().union(*map(find_symbols, sizes))

    def get_type(self, port: Port) -> TensorType:
        return self.graph[port[0]].types[port[1]]

    def get_name(self, port: Port) -> str:
        node = self.graph[port[0]]
        return (node.tensor_names[port[1]] if port[1] < len(node.tensor_names) else "") or node.name

    def is_constant(self, port: Port) -> bool:
        return port[0] in self.constant_ids

    def is_activation(self, port: Port) -> bool:
        return not self.is_constant(port) and is_float(self.get_type(port).dtype)

    def is_shape(self, port: Port) -> bool:
        return self.get_type(port).values is not None or get_kind(self.graph[port[0]]) in ("Shape", "Size")

    def get_data_inputs(self, node: Node) -> list[Port]:
        """Return the inputs that are neither constants nor shapes."""
        return [port for port in node.edges if not self.is_constant(port) and not self.is_shape(port)]

    def get_primitive_id(self, port: Port) -> str:
        expansion = self.graph[port[0]].expansion
        return expansion.results[port[1]] if expansion else port[0]

    @cached_property
    def _lowered(self) -> Graph:
        return lower_composites(self.graph, PassConfig(Target("reference"), "best"))[0]

    def load_constant(self, port: Port) -> Array:
        """Evaluate a constant tensor on the host."""
        if isinstance(op := self.graph[port[0]].op, Constant):
            return op.weight.load()
        primitive_id = self.get_primitive_id(port)
        nodes, _ = collect_nodes([(primitive_id, 0)], self._lowered.__getitem__, lambda port: False)
        graph = Graph(nodes | {"": Node("", Output("value"), (primitive_id,))})
        return evaluate_graph(graph, {}, SymbolBindings({}))["value"]

    @cached_property
    def families(self) -> dict[Port, TensorFamily]:
        """The family of each graph input, activation and statically quantized activation."""
        families: dict[Port, TensorFamily] = {}
        for node in self.graph:
            if node.inputs and node.edges[0] in families and self._is_conversion(node):
                family = families[node.id, 0] = families[node.edges[0]]
                family.conversions.append(node)
                if is_float(node.type.dtype):
                    family.members.append((node.id, 0))
                continue
            if get_kind(node) not in ("Shape", "Size"):
                for family in dict.fromkeys(filter(None, map(families.get, node.edges))):
                    family.readers.append(node)
            for port in ((node.id, index) for index in range(len(node.types))):
                is_used = port in self.consumers
                if isinstance(node.op, Input) or (is_used and self.is_activation(port)):
                    families[port] = TensorFamily(port, [port])
        return families

    def _is_conversion(self, node: Node) -> bool:
        kind, source = get_kind(node), node.edges[0]
        if not all(map(self.is_constant, node.edges[1:])):
            return False
        if kind == "DequantizeLinear":
            return get_kind(self.graph[source[0]]) == "QuantizeLinear"
        if kind == "FakeQuantize":
            # One that was converted from a QuantizeLinear outputs level indices, which a Convert makes integers.
            return all(not user.types or is_float(user.type.dtype) for user in self.consumers.get((node.id, 0), ()))
        if kind == "Cast":
            return self.is_activation(source) and is_float(node.type.dtype)
        return kind == "QuantizeLinear"
