"""Builds the ONNX model in which some of the candidate's layers are replaced by the reference's."""

from collections.abc import Collection

import onnx

from stridescope.accuracy.layers import Layer, ModelPartition, RegionPair
from stridescope.accuracy.onnx_writer import OnnxWriter
from stridescope.accuracy.subgraphs import collect_file_nodes
from stridescope.accuracy.tensor_graph import collect_nodes, make_onnx_node, redirect_inputs
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.dtypes import get_onnx_element_type
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.ir.graph import Node
from stridescope.ir.types import TensorType
from stridescope.ops.base import Input


def build_mixed_model(
    partition: ModelPartition, float_layers: Collection[Layer], template: onnx.ModelProto
) -> onnx.ModelProto:
    """Return the candidate, whose file without nodes is `template`, with `float_layers` from the reference."""
    graph, splicer = partition.candidate, _LayerSplicer(partition)
    for pair in partition.pairs:
        if pair.layer in float_layers:
            splicer.replace_region(pair)
    output_ports = {name: splicer.get_port(port) for name, port in graph.output_ports.items()}
    input_ports = set(graph.input_ports.values())
    nodes, _ = collect_file_nodes(
        graph, list(output_ports.values()), input_ports.__contains__, splicer.added_nodes, splicer.get_port
    )
    inputs = {graph.input_ports[value.name]: value for value in template.graph.input if value.name in graph.input_ports}
    writer = OnnxWriter(template, inputs, [(output_ports[value.name], value) for value in template.graph.output])
    return writer.build_model(nodes.values(), splicer.types)


class _LayerSplicer:
    def __init__(self, partition: ModelPartition) -> None:
        self._partition = partition
        self.added_nodes: dict[str, Node] = {}
        self.types: dict[Port, TensorType] = {}
        """Those of the tensors that the added nodes read and write."""
        self._replacements: dict[Port, Port] = {}
        self._added_ids: dict[tuple[object, ...], str] = {}
        self._positions = {pair: index for index, pair in enumerate(partition.pairs)}

    def get_port(self, port: Port) -> Port:
        """Return the tensor that the candidate's nodes read in place of `port`."""
        is_replaced = port in self._replacements
        return self._read_candidate(port, self._partition.candidate.get_type(port)) if is_replaced else port

    def _read_candidate(self, port: Port, type: TensorType) -> Port:
        """Return the candidate's tensor, or what replaces it, in the dtype of `type`."""
        source = self._replacements.get(port, port)
        if source == port:
            self.types[port] = self._partition.candidate.get_type(port)
        element_type = get_onnx_element_type(type)
        if get_onnx_element_type(self.types[source]) == element_type:
            return source
        cast_id, op = (
            f"{source[0]}:{source[1]}/cast{element_type}",
            OnnxOp("Cast", "", 13, {"to": element_type}, (True,)),
        )
        name = f"{self._partition.candidate.get_name(port)}_{type.declared_dtype or type.dtype}"
        self.added_nodes[cast_id] = make_onnx_node(
            cast_id, op, [source], name, self._partition.candidate.graph[port[0]]
        )
        self.types[cast_id, 0] = type
        return cast_id, 0

    def replace_region(self, pair: RegionPair) -> None:
        partition, position = self._partition, self._positions[pair]
        reference = partition.reference

        def is_boundary(port: Port) -> bool:
            source = partition.pairs_by_reference_port.get(port)
            return isinstance(reference.graph[port[0]].op, Input) or bool(source and self._positions[source] < position)

        def get_port(port: Port) -> Port:
            if is_boundary(port):
                return self._read_candidate(partition.find_candidate_port(pair, port), reference.get_type(port))
            self.types[added_ids[port[0]], port[1]] = reference.get_type(port)
            return added_ids[port[0]], port[1]

        final, added_ids = pair.reference.family.final, dict[str, str]()
        for node in collect_nodes([final], reference.graph.__getitem__, is_boundary)[0].values():
            node = redirect_inputs(node, get_port)
            # Regions share a node, such as a weight or a Split, where it reads the same tensors.
            node_id = added_ids[node.id] = self._added_ids.setdefault((node.id, *node.edges), f"{position}/{node.id}")
            self.added_nodes[node_id] = node.copy_with(id=node_id)
        members = [
            port for port in pair.candidate.family.members if port not in partition.candidate.input_ports.values()
        ]
        self._replacements |= dict.fromkeys(members, get_port(final))
