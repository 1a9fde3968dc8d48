"""A model file in the form that other engines load."""

from pathlib import Path

from stridescope.importers.onnx.file import ONNX_TEXT_SUFFIXES, PROTOBUF_TEXT_SUFFIXES, read_model
from stridescope.importers.openvino.loader import find_companion_file
from stridescope.importers.registry import find_format


def resolve_native_model(path: Path) -> str | bytes:
    """Return the path that another engine opens, or the serialized model if the file is in an ONNX text format."""
    if find_format(path).name == "openvino":
        return str(find_companion_file(path, ".xml"))
    if path.suffix.lower() in ONNX_TEXT_SUFFIXES + PROTOBUF_TEXT_SUFFIXES:
        return read_model(path).model.SerializeToString()
    return str(path)
