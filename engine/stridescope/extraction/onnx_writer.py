"""Writing a cut of an ONNX model, with its nodes and initializers as the file has them."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import onnx
from onnx import helper

from stridescope.errors import InputError
from stridescope.extraction.cut import GraphCut, is_graph_input
from stridescope.files import open_atomic, write_bytes
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.dtypes import build_type_proto, count_stored_bytes
from stridescope.importers.onnx.file import iterate_tensors, read_model
from stridescope.importers.onnx.protos import NodeProtos
from stridescope.ir.graph import Graph
from stridescope.ir.types import TensorType

MAX_EMBEDDED_BYTES = 1 << 30
"""Larger weights go into a separate file, since a protobuf message is limited to 2 GiB."""
_DATA_ALIGNMENT = 1 << 12


class OnnxWriter:
    suffix, data_suffix = ".onnx", ".onnx.data"

    def __init__(self, path: Path, graph: Graph) -> None:
        self._file, self._graph = read_model(path), graph
        self._protos = NodeProtos(graph, self._file.model)
        self.tensor_names = {
            (node.id, index): self._protos.get_tensor_name((node.id, index))
            for node in graph
            for index, name in enumerate(node.tensor_names)
            if name
        }

    def write_cut(self, cut: GraphCut, types: Mapping[Port, TensorType], output_path: Path) -> list[str]:
        """Write the model, and return notices. `types` has the inferred type of each port for which it is known."""
        inputs = [self._build_value_info(port, types.get(port)) for port in cut.inputs]
        outputs = [self._build_value_info(port, types.get(port)) for port in cut.outputs]
        if untyped_names := [value.name for value in inputs if not value.type.WhichOneof("value")]:
            raise InputError(f"the subgraph cannot begin at {untyped_names[0]!r}, because its type is unknown")
        source = self._file.model.graph
        weight_names = {node.tensor_names[0] for node in cut.nodes if node.id.startswith("weight_")}
        nodes = [self._protos.copy_proto(node) for node in cut.nodes if not node.id.startswith("weight_")]
        inner_names = {name for node in nodes for name in node.output} - {value.name for value in outputs}
        graph = helper.make_graph(
            nodes,
            f"{self._graph.name} (extracted)",
            inputs,
            outputs,
            [tensor for tensor in source.initializer if tensor.name in weight_names],
            value_info=[value for value in source.value_info if value.name in inner_names],
            sparse_initializer=[sparse for sparse in source.sparse_initializer if sparse.values.name in weight_names],
        )
        model = self._protos.build_model(graph, "stridescope extract")
        self._write_model(model, output_path)
        return [
            f"the shape of {value.name!r} is neither declared nor inferable, and onnx.checker requires one"
            for value in (*inputs, *outputs)
            if not _has_shape(value)
        ]

    def _build_value_info(self, port: Port, inferred_type: TensorType | None) -> onnx.ValueInfoProto:
        name = self.tensor_names[port]
        candidates = []
        if is_graph_input(self._graph[port[0]]):
            candidates += [value for value in self._file.model.graph.input if value.name == name]
        if inferred_type:
            dim_names = {size: str(size) for size in (inferred_type.sequence_element or inferred_type).shape}
            candidates.append(helper.make_value_info(name, build_type_proto(inferred_type, dim_names)))
        if not any(map(_has_shape, candidates)):
            candidates.append(self._declared_values.get(name, onnx.ValueInfoProto(name=name)))
        return max(candidates, key=_has_shape)

    @cached_property
    def _declared_values(self) -> dict[str, onnx.ValueInfoProto]:
        """After an unknown op, only the file's declarations and what `onnx` infers from them are known."""
        model = self._protos.model
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model)
        return {value.name: value for value in (*model.graph.value_info, *model.graph.output)}

    def _write_model(self, model: onnx.ModelProto, output_path: Path) -> None:
        indices = {tensor.name: index for index, tensor in enumerate(self._file.model.graph.initializer)}
        tensor_indices = [(tensor, indices[tensor.name]) for tensor in model.graph.initializer]
        nested_messages = (*model.graph.node, *model.graph.sparse_initializer, *model.functions)
        tensor_indices += [(tensor, -1) for message in nested_messages for tensor in iterate_tensors(message)]
        stored_data = [
            (tensor, data) for tensor, index in tensor_indices if (data := self._file.find_stored_bytes(tensor, index))
        ]
        for tensor, _ in stored_data:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        if sum(count_stored_bytes(data.type) for _, data in stored_data) <= MAX_EMBEDDED_BYTES:
            for tensor, data in stored_data:
                tensor.raw_data = data.load().tobytes()
        else:
            data_path = output_path.with_suffix(self.data_suffix)
            with open_atomic(data_path) as file:
                for tensor, data in stored_data:
                    file.write(bytes(-file.tell() % _DATA_ALIGNMENT))
                    entries = {"location": data_path.name, "offset": file.tell(), "length": data.type.shape[0]}
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    for key, value in entries.items():
                        tensor.external_data.add(key=key, value=str(value))
                    file.write(data.load().data)
        write_bytes(output_path, model.SerializeToString())


def _has_shape(value: onnx.ValueInfoProto) -> bool:
    kind = value.type.WhichOneof("value")
    return value.type.tensor_type.HasField("shape") if kind == "tensor_type" else kind is not None
