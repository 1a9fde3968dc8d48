"""The protos behind the nodes of an imported graph, from which a part of the model is written again."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper, inliner

from stridescope.errors import InputError
from stridescope.importers.graph_assembly import Port, make_node_id
from stridescope.ir.graph import Graph, Node
from stridescope.ops.base import Input


class NodeProtos:
    def __init__(self, graph: Graph, model: onnx.ModelProto) -> None:
        """`graph` has the nodes that were imported from `model`."""
        self.model = inliner.inline_local_functions(model) if model.functions else model
        """With its local functions inlined, as they are in `graph`."""
        self._graph, self._protos = graph, _map_protos_by_id(graph, model, self.model)

    def get_tensor_name(self, port: Port) -> str:
        node_id, index = port
        return (self._protos[node_id].output if node_id in self._protos else self._graph[node_id].tensor_names)[index]

    def copy_proto(self, node: Node) -> onnx.NodeProto:
        if (original := self._protos.get(node.id)) is None:
            raise InputError(f"cannot extract {node.id}: its function and the model have different opset versions")
        proto = onnx.NodeProto()
        proto.CopyFrom(original)
        return proto

    def build_model(self, graph: onnx.GraphProto, producer_name: str) -> onnx.ModelProto:
        return helper.make_model(
            graph,
            opset_imports=self.model.opset_import,
            functions=self.model.functions,
            # Before IR version 4, each initializer must also be a graph input.
            ir_version=max(self.model.ir_version, 4),
            producer_name=producer_name,
        )


def _map_protos_by_id(graph: Graph, model: onnx.ModelProto, inlined: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """Match nodes to protos by tensor name or, since tensor names repeat across function calls, by position."""
    if not model.functions:
        by_tensor = {name: proto for proto in model.graph.node for name in filter(None, proto.output)}
        computed = (node for node in graph if not isinstance(node.op, Input))
        return {node.id: by_tensor[name] for node in computed for name in node.tensor_names if name in by_tensor}
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    def iterate_ids(protos: Iterable[onnx.NodeProto], prefix: str) -> Iterator[str]:
        for index, proto in enumerate(protos):
            name, callee = prefix + make_node_id(proto.op_type, index), (proto.domain, proto.op_type, proto.overload)
            yield from iterate_ids(functions[callee].node, f"{name}_") if callee in functions else [name]

    node_ids = list(iterate_ids(model.graph.node, ""))
    return dict(zip(node_ids, inlined.graph.node, strict=True)) if len(node_ids) == len(inlined.graph.node) else {}
