"""The properties that an ONNX file declares, including the types that the engine does not support."""

import onnx

from stridescope.document import DeclaredTensor, FileHeader, Size
from stridescope.errors import ModelError
from stridescope.importers.onnx.declarations import decode_text, parse_opsets
from stridescope.importers.onnx.dtypes import make_tensor_type

DEFAULT_DOMAIN = "ai.onnx"


def read_header(model: onnx.ModelProto) -> FileHeader:
    graph = model.graph
    fields = {
        "graph name": graph.name,
        "domain": model.domain,
        "model version": str(model.model_version or ""),
        "description": model.doc_string,
        "graph description": graph.doc_string,
    }
    metadata = {key: decode_text(value) for key, value in fields.items() if value}
    metadata |= {decode_text(entry.key): decode_text(entry.value) for entry in graph.metadata_props}
    metadata |= {decode_text(entry.key): decode_text(entry.value) for entry in model.metadata_props}
    weight_names = {tensor.name for tensor in graph.initializer}
    weight_names.update(sparse.values.name for sparse in graph.sparse_initializer)
    return FileHeader(
        format=f"ONNX IR {model.ir_version}",
        producer=f"{decode_text(model.producer_name)} {decode_text(model.producer_version)}".strip() or None,
        opsets={domain or DEFAULT_DOMAIN: version for domain, version in parse_opsets(model.opset_import).items()},
        metadata=metadata,
        inputs=[_read_declaration(value) for value in graph.input if value.name not in weight_names],
        outputs=list(map(_read_declaration, graph.output)),
    )


def _read_declaration(value: onnx.ValueInfoProto) -> DeclaredTensor:
    tensor_type = value.type.sparse_tensor_type if value.type.HasField("sparse_tensor_type") else value.type.tensor_type
    shape = list(map(_read_size, tensor_type.shape.dim)) if tensor_type.HasField("shape") else None
    return DeclaredTensor(name=decode_text(value.name), dtype=_format_type(value.type), shape=shape)


def _read_size(size: onnx.TensorShapeProto.Dimension) -> Size:
    return size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else decode_text(size.dim_param) or "?"


def _format_type(proto: onnx.TypeProto) -> str | None:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return _format_element_type(proto.tensor_type.elem_type)
        case "sparse_tensor_type":
            return f"sparse {_format_element_type(proto.sparse_tensor_type.elem_type)}"
        case "sequence_type":
            return f"sequence<{_format_type(proto.sequence_type.elem_type)}>"
        case "optional_type":
            return f"optional<{_format_type(proto.optional_type.elem_type)}>"
        case "map_type":
            return f"map<{_format_element_type(proto.map_type.key_type)}, {_format_type(proto.map_type.value_type)}>"
        case _:
            return None


def _format_element_type(element_type: int) -> str:
    try:
        tensor_type = make_tensor_type(element_type)
    except ModelError:
        is_known = element_type in onnx.TensorProto.DataType.values()
        return onnx.TensorProto.DataType.Name(element_type).lower() if is_known else f"type {element_type}"
    return tensor_type.declared_dtype or tensor_type.dtype
