"""The properties that a TFLite file declares."""

from collections.abc import Sequence

import tflite

from stridescope.document import DeclaredTensor, FileHeader
from stridescope.errors import ModelError
from stridescope.importers.tflite.schema import decode_text, read_tables
from stridescope.importers.tflite.tensors import TensorDeclaration, WeightReader
from stridescope.ir.types import Array

_MAX_TEXT_BYTES = 1 << 10


def read_header(
    model: tflite.Model,
    content: Array,
    weights: WeightReader,
    inputs: Sequence[TensorDeclaration],
    outputs: Sequence[TensorDeclaration],
) -> FileHeader:
    """`content` has the bytes of the file, and `inputs` and `outputs` are those of its first subgraph."""
    metadata = {"subgraphs": str(model.SubgraphsLength())}
    for entry in read_tables(model, "Metadata"):
        byte_range = weights.find_buffer_range(entry.Buffer())
        metadata[decode_text(entry.Name())] = _format_buffer(content[byte_range.start : byte_range.stop])
    for signature in read_tables(model, "SignatureDefs"):
        input_names, output_names = (
            ", ".join(decode_text(tensor.Name()) for tensor in read_tables(signature, field))
            for field in ("Inputs", "Outputs")
        )
        description = f"subgraph {signature.SubgraphIndex()}: ({input_names}) -> ({output_names})"
        metadata[f"signature {decode_text(signature.SignatureKey())}"] = description
    for tensor in (*inputs, *outputs):
        if tensor.quantization:
            metadata[f"quantization of {tensor.name}"] = str(tensor.quantization)
    return FileHeader(
        format=f"TFLite {model.Version()}",
        producer=decode_text(model.Description()) or None,
        opsets={"tflite": model.Version()},
        metadata=metadata,
        inputs=list(map(_build_declaration, inputs)),
        outputs=list(map(_build_declaration, outputs)),
    )


def _format_buffer(data: Array) -> str:
    text = decode_text(data.tobytes().rstrip(b"\0")) if data.size <= _MAX_TEXT_BYTES else ""
    return text if text and text.isprintable() else f"{data.size:,} bytes"


def _build_declaration(tensor: TensorDeclaration) -> DeclaredTensor:
    try:
        type = tensor.parse_element_type()
        dtype = type.declared_dtype or type.dtype
    except ModelError:
        dtype = tensor.element_type.lower()
    return DeclaredTensor(name=tensor.name, dtype=dtype, shape=["?" if size == -1 else size for size in tensor.shape])
