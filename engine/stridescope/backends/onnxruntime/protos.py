"""Accessors for the ONNX protos of a graph that ONNX Runtime has optimized."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import onnx

from stridescope.document import Size
from stridescope.ir.types import DTYPE_NAMES

NCHWC_DOMAIN = "com.microsoft.nchwc"
_MAX_ATTRIBUTE_ITEM_COUNT = 16


class StoredType(NamedTuple):
    """A tensor's type as ONNX Runtime declares it, which for a blocked or transposed tensor is not the logical one."""

    dtype: str | None = None
    shape: tuple[Size, ...] | None = None


@lru_cache(maxsize=64)
def translate_dtype(onnx_name: str) -> str:
    """Return Stridescope's name for an element type such as "float". A type that it lacks keeps its name."""
    if onnx_name.upper() not in onnx.TensorProto.DataType.keys() or onnx_name.upper() == "UNDEFINED":  # noqa: SIM118
        return onnx_name.lower()
    numpy_dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(onnx_name.upper()))
    return DTYPE_NAMES.get(numpy_dtype, onnx_name.lower())


@lru_cache(maxsize=64)
def _translate_element_type(element_type: int) -> str | None:
    is_known = element_type in onnx.helper.get_all_tensor_dtypes()
    return translate_dtype(onnx.TensorProto.DataType.Name(element_type)) if is_known else None


def read_declared_types(graph: onnx.GraphProto) -> dict[str, StoredType]:
    """Return the types that `graph` declares, by tensor name."""
    types = {}
    for value in (*graph.value_info, *graph.input, *graph.output):
        if value.type.HasField("tensor_type"):
            declared = value.type.tensor_type
            shape = tuple(
                dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in declared.shape.dim
            )
            types[value.name] = StoredType(
                _translate_element_type(declared.elem_type), shape if declared.HasField("shape") else None
            )
    for tensor in graph.initializer:
        types[tensor.name] = StoredType(_translate_element_type(tensor.data_type), tuple(tensor.dims))
    for sparse in graph.sparse_initializer:
        types[sparse.values.name] = StoredType(_translate_element_type(sparse.values.data_type), tuple(sparse.dims))
    return types


def list_constant_names(graph: onnx.GraphProto) -> list[str]:
    return [tensor.name for tensor in graph.initializer] + [sparse.values.name for sparse in graph.sparse_initializer]


def get_attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def get_op_title(node: onnx.NodeProto) -> str:
    """Return the op type with its domain, as the importer writes it."""
    return f"{node.domain}.{node.op_type}" if node.domain not in ("", "ai.onnx") else node.op_type


def list_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for entry in node.attribute for graph in ([entry.g] if entry.HasField("g") else entry.graphs)]


def list_input_names(node: onnx.NodeProto) -> list[str]:
    """Return the inputs that are present, followed by the outer tensors that the node's subgraphs capture."""
    captured_names: dict[str, None] = {}
    for graph in list_subgraphs(node):
        local_names = {value.name for value in graph.input}.union(list_constant_names(graph))
        local_names.update(name for child in graph.node for name in child.output)
        read_names = [name for child in graph.node for name in list_input_names(child)]
        read_names += [value.name for value in graph.output]
        captured_names |= dict.fromkeys(name for name in read_names if name not in local_names)
    return [*filter(None, node.input), *captured_names]


def format_attributes(node: onnx.NodeProto) -> dict[str, str]:
    return {
        entry.name: _format_value(onnx.helper.get_attribute_value(entry))
        for entry in sorted(node.attribute, key=lambda entry: entry.name)
    }


def _format_value(value: Any) -> str:
    match value:
        case bytes():
            return value.decode(errors="replace")[:200]
        case float():
            return f"{value:.6g}"
        case int():
            return str(value)
        case onnx.GraphProto():
            return f"a graph of {len(value.node)} nodes"
        case Sequence():
            items = [_format_value(item) for item in value[:_MAX_ATTRIBUTE_ITEM_COUNT]]
            return f"[{', '.join(items + ['...'] * (len(value) > _MAX_ATTRIBUTE_ITEM_COUNT))}]"
    return type(value).__name__
