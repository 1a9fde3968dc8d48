"""Reading a TFLite file into a graph of `TfliteOp` nodes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tflite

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
    validate_file_header,
)
from stridescope.importers.tflite.header import read_header
from stridescope.importers.tflite.ops import TfliteOp
from stridescope.importers.tflite.schema import (
    DECODING_ERRORS,
    decode_text,
    get_enum_name,
    read_builtin_options,
    read_tables,
    read_vector,
)
from stridescope.importers.tflite.tensors import TensorDeclaration, WeightReader
from stridescope.ir.graph import Graph, Node
from stridescope.ir.op import Op
from stridescope.ir.types import TensorType
from stridescope.ops.base import Constant, Input, Output

_FILE_IDENTIFIER = b"TFL3"
_SCHEMA_VERSION = 3
_OMITTED_INDEX = -1
_SUBGRAPH_SUFFIX = "_subgraph_index"


def read_model(path: Path) -> Graph:
    """Import the first subgraph, with those that it calls. An op that cannot run is reported later, by shape inference.

    Raises:
        ModelError: The file is not TFLite, is corrupt or truncated, or exceeds a size limit.
    """
    validate_file_header(path)
    if read_file(path, 8)[4:] != _FILE_IDENTIFIER:
        raise UnrecognizedFileError(f"{path} is not a TFLite model: it lacks the file identifier TFL3")
    try:
        return _ModelReader(path).read_main_graph()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except DECODING_ERRORS as error:
        raise ModelError(
            f"{path} is a corrupt or truncated TFLite model: an offset or index is out of range"
        ) from error


def _read_declared_type(node: Node, port: int) -> TensorType | None:
    if not isinstance(node.op, TfliteOp):
        return None
    try:
        return node.op.output_tensors[port].parse_type()
    except ModelError:
        return None


def _get_tensor(tensors: Sequence[TensorDeclaration], index: int) -> TensorDeclaration:
    if index < 0:
        raise IndexError(index)
    return tensors[index]


def _assign_unique_names(tensors: list[TensorDeclaration], indices: Sequence[int]) -> list[TensorDeclaration]:
    """Return the tensors at `indices`, with its position appended to each repeated name."""
    unique: dict[str, TensorDeclaration] = {}
    for position, index in enumerate(indices):
        tensor = _get_tensor(tensors, index)
        while tensor.name in unique:
            tensor = replace(tensor, name=f"{tensor.name}_{position}")
        unique[tensor.name] = tensor
    return list(unique.values())


def _build_input(tensor: TensorDeclaration) -> Op:
    return Input(tensor.name, tensor.parse_type())


def _parse_scope(name: str) -> tuple[str, ...]:
    """The converter names a tensor by the paths of the ops that it fused, separated by semicolons."""
    return tuple(filter(None, name.split(";")[0].split("/")[:-1]))


class _ModelReader:
    def __init__(self, path: Path) -> None:
        self._path, self._node_count = path, 0
        file = FileSignature.from_path(path.absolute())
        self._content = np.memmap(path, np.uint8, "r")
        self._model = tflite.Model.GetRootAs(self._content.base)
        self._weights = WeightReader(self._model, file, self._content)
        self._op_codes = [
            (get_enum_name("BuiltinOperator", code.BuiltinCode()), decode_text(code.CustomCode()))
            for code in read_tables(self._model, "OperatorCodes")
        ]

    def read_main_graph(self) -> Graph:
        if (version := self._model.Version()) != _SCHEMA_VERSION:
            raise ModelError(f"{self._path} has TFLite schema version {version}; version {_SCHEMA_VERSION} opens")
        graph, inputs, outputs = self._read_subgraph(0, 0)
        header = read_header(self._model, self._content, self._weights, inputs, outputs)
        return replace(graph, name=self._path.stem, header=header)

    def _read_subgraph(
        self, subgraph_index: int, depth: int
    ) -> tuple[Graph, list[TensorDeclaration], list[TensorDeclaration]]:
        """Return the graph, its inputs and its outputs. `depth` is the number of enclosing graphs."""
        if not 0 <= subgraph_index < self._model.SubgraphsLength():
            raise InvalidModelError(f"{self._path} has no subgraph {subgraph_index}")
        subgraph = self._model.Subgraphs(subgraph_index)
        tables, operators = read_tables(subgraph, "Tensors"), read_tables(subgraph, "Operators")
        self._node_count += len(operators)
        validate_graph_limits(self._node_count, depth)
        tensors = [TensorDeclaration.from_table(table, index) for index, table in enumerate(tables)]
        input_indices, output_indices = read_vector(subgraph, "Inputs"), read_vector(subgraph, "Outputs")
        inputs, outputs = _assign_unique_names(tensors, input_indices), _assign_unique_names(tensors, output_indices)

        leaf_nodes, nodes = list[Node](), list[Node]()
        producers: dict[int, Port] = {}
        consumed_indices: dict[str, Sequence[int]] = {}
        for position, (index, tensor) in enumerate(zip(input_indices, inputs, strict=True)):
            leaf_nodes.append(build_leaf_node(f"input_{position}", tensor.name, partial(_build_input, tensor)))
            producers[index] = leaf_nodes[-1].id, 0
        for position, operator in enumerate(operators):
            operand_indices, result_indices = read_vector(operator, "Inputs"), read_vector(operator, "Outputs")
            op = self._read_op(operator, tensors, operand_indices, result_indices, depth)
            node_id, names = make_node_id(op.name, position), tuple(tensor.name for tensor in op.output_tensors)
            name = names[0] if names else node_id
            nodes.append(Node(node_id, op, name=name, tensor_names=names, origin=(node_id,), scope=_parse_scope(name)))
            consumed_indices[node_id] = [index for index in operand_indices if index != _OMITTED_INDEX]
            for port, index in enumerate(result_indices):
                if producers.setdefault(index, (node_id, port)) != (node_id, port):
                    raise InvalidModelError(f"tensor {tensors[index].name!r} has two producers")
        for position, (index, tensor) in enumerate(zip(output_indices, outputs, strict=True)):
            node_id = f"output_{position}"
            nodes.append(Node(node_id, Output(tensor.name), name=tensor.name, origin=(node_id,)))
            consumed_indices[node_id] = [index]
        for index in sorted({index for indices in consumed_indices.values() for index in indices} - producers.keys()):
            build_op = partial(self._build_constant, tables[index], tensors[index])
            leaf_nodes.append(build_leaf_node(f"weight_{index}", tensors[index].name, build_op))
            producers[index] = leaf_nodes[-1].id, 0
        input_ports = {
            node_id: [producers[index] for index in indices] for node_id, indices in consumed_indices.items()
        }
        graph = Graph(link_nodes(leaf_nodes + nodes, input_ports), read_declared_type=_read_declared_type)
        return graph, inputs, outputs

    def _build_constant(self, table: tflite.Tensor, tensor: TensorDeclaration) -> Op:
        return Constant(self._weights.read_weight(table, tensor))

    def _read_op(
        self,
        operator: tflite.Operator,
        tensors: Sequence[TensorDeclaration],
        operand_indices: Sequence[int],
        result_indices: Sequence[int],
        depth: int,
    ) -> TfliteOp:
        builtin_name, custom_name = self._op_codes[operator.OpcodeIndex()]
        is_custom, options = builtin_name == "CUSTOM", read_builtin_options(operator)
        bodies = {
            name.removesuffix(_SUBGRAPH_SUFFIX): self._read_subgraph(index, depth + 1)[0]
            for name, index in options.items()
            if name.endswith(_SUBGRAPH_SUFFIX)
        }
        return TfliteOp(
            escape_op_type(custom_name or builtin_name) if is_custom else builtin_name,
            options,
            bytes(read_vector(operator, "CustomOptions")) if is_custom else None,
            tuple(None if index == _OMITTED_INDEX else _get_tensor(tensors, index) for index in operand_indices),
            tuple(_get_tensor(tensors, index) for index in result_indices),
            bodies,
        )
