"""Serializes imported ONNX nodes, which may come from models of different opsets, as one ONNX model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper, numpy_helper, version_converter

from stridescope.errors import ModelError
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.dtypes import build_type_proto, get_numpy_dtype
from stridescope.importers.onnx.host_implementations import build_attribute_proto
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.importers.onnx.ops.schemas import find_schema
from stridescope.ir import dims
from stridescope.ir.graph import Node
from stridescope.ir.types import TensorType
from stridescope.ops.base import Constant

_MICROSOFT_DOMAIN = "com.microsoft"
_PER_AXIS_OPSET = 13
_UNVERSIONED_OPS = ("Cast", "QuantizeLinear", "DequantizeLinear")
"""Their later versions only add types and attributes."""
_MAX_EMBEDDED_BYTES = 2_000_000_000


class _NameAllocator(set[str]):
    def allocate_name(self, preferred_name: str) -> str:
        name, suffix = preferred_name, 1
        while name in self or not name:
            suffix += 1
            name = f"{preferred_name}_{suffix}"
        self.add(name)
        return name


class OnnxWriter:
    """Fills a copy of `template`, a model whose graph is ignored.

    Args:
        template: Provides the opsets, the IR version and the metadata.
        inputs: The declaration of each tensor that is a graph input.
        outputs: Each graph output, with its tensor.
    """

    def __init__(
        self,
        template: onnx.ModelProto,
        inputs: Mapping[Port, onnx.ValueInfoProto],
        outputs: Iterable[tuple[Port, onnx.ValueInfoProto]],
    ) -> None:
        self._model, self._outputs = onnx.ModelProto(), list(outputs)
        self._model.CopyFrom(template)
        # Before IR version 4, each initializer must also be a graph input.
        self._model.ir_version = max(template.ir_version, 4)
        declarations = [declaration for _, declaration in self._outputs]
        self._model.graph.CopyFrom(
            helper.make_graph([], template.graph.name or "graph", [*inputs.values()], declarations)
        )
        self._opsets = {
            entry.domain.removeprefix("ai.onnx") and entry.domain: entry.version for entry in template.opset_import
        }
        self._names = {port: declaration.name for port, declaration in (*self._outputs, *inputs.items())}
        self._tensor_names = _NameAllocator(declaration.name for declaration in (*declarations, *inputs.values()))
        self._node_names = _NameAllocator()

    def build_model(self, nodes: Iterable[Node], types: Mapping[Port, TensorType]) -> onnx.ModelProto:
        """`nodes` are in topological order. `types` has those of the inputs of any node of another opset."""
        graph = self._model.graph
        for node in nodes:
            for index, name in enumerate(node.tensor_names):
                if name and (node.id, index) not in self._names:
                    self._names[node.id, index] = self._tensor_names.allocate_name(name)
            if isinstance(node.op, Constant):
                array = node.op.weight.load().astype(get_numpy_dtype(node.type), copy=False)
                graph.initializer.append(numpy_helper.from_array(array, self._names[node.id, 0]))
            else:
                self._add_operator(node, types)
        for port, declaration in self._outputs:
            if self._names[port] != declaration.name:
                graph.node.append(helper.make_node("Identity", [self._names[port]], [declaration.name]))
        return self._model

    def _add_operator(self, node: Node, types: Mapping[Port, TensorType]) -> None:
        op = node.op
        assert isinstance(op, OnnxOp)
        names = iter(self._names[port] for port in node.edges)
        inputs = [next(names) if is_present else "" for is_present in op.present_inputs]
        outputs = [self._names.get((node.id, index), "") for index in range(op.output_count)]
        if op.name == "DequantizeLinear" and "axis" in op.attribute_values and self._opsets[""] < _PER_AXIS_OPSET:
            # QLinearConv has had scales per channel for longer than the standard DequantizeLinear.
            op = replace(op, domain=_MICROSOFT_DOMAIN, opset=1)
        name = self._node_names.allocate_name(node.name)
        proto = helper.make_node(op.name, inputs, outputs, name, domain=op.domain or None)
        proto.attribute.extend(build_attribute_proto(op, *item) for item in op.attribute_values.items())
        captured_names = {key[1]: next(names) for key in op.captured_keys}  # type: ignore[index]
        _rename_captured_tensors(proto, captured_names)
        if op.domain not in self._opsets:
            self._opsets[op.domain] = op.opset
            self._model.opset_import.append(helper.make_opsetid(op.domain, op.opset))
        schemas = op.schema, find_schema(op.name, op.domain, self._opsets[op.domain])
        versions = {schema and schema.since_version for schema in schemas}
        if op.name in _UNVERSIONED_OPS or len(versions) == 1:
            self._model.graph.node.append(proto)
        else:
            self._convert_version(proto, node, op, types)

    def _convert_version(self, proto: onnx.NodeProto, node: Node, op: OnnxOp, types: Mapping[Port, TensorType]) -> None:
        inputs = [declare_tensor(self._names[port], types[port]) for port in dict.fromkeys(node.edges)]
        outputs = [declare_tensor(name, type) for name, type in zip(proto.output, node.types, strict=False) if name]
        model = helper.make_model(
            helper.make_graph([proto], "node", inputs, outputs), opset_imports=[helper.make_opsetid("", op.opset)]
        )
        try:
            converted = version_converter.convert_version(model, self._opsets[op.domain]).graph
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(
                f"cannot convert {op.title} node {node.name!r} from opset {op.opset} to the candidate's opset,"
                f" {self._opsets[op.domain]}; export both models with the same opset"
            ) from error
        names = {value.name: value.name for value in (*inputs, *outputs)} | {"": ""}

        def rename_tensor(name: str) -> str:
            return names[name] if name in names else names.setdefault(name, self._tensor_names.allocate_name(name))

        for tensor in converted.initializer:
            tensor.name = rename_tensor(tensor.name)
        for other in converted.node:
            other.input[:], other.output[:] = map(rename_tensor, [*other.input]), map(rename_tensor, [*other.output])
        self._model.graph.initializer.extend(converted.initializer)
        self._model.graph.node.extend(converted.node)


def declare_tensor(name: str, type: TensorType) -> onnx.ValueInfoProto:
    """Each dynamic size has a name of its own."""
    dim_names: dict[dims.Dim, str] = {size: f"{name}:{axis}" for axis, size in enumerate(type.shape)}
    return helper.make_value_info(name, build_type_proto(type, dim_names))


def _rename_captured_tensors(proto: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for attribute in proto.attribute if names else ():
        for value in attribute.g.output:
            value.name = names.get(value.name, value.name)
        for node in attribute.g.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            _rename_captured_tensors(node, names)


def save_model(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Write `model` at `path`, and its weights beside it if protobuf cannot hold them. Return the files."""
    byte_count = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    data_path, is_external = get_data_path(path), byte_count > _MAX_EMBEDDED_BYTES
    onnx.save_model(model, path, "protobuf", save_as_external_data=is_external, location=data_path.name)
    return [data_path, path] if is_external else [path]


def get_data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
