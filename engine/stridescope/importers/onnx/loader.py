"""The entry points of the ONNX format."""

from dataclasses import replace
from pathlib import Path

from stridescope.errors import ModelError
from stridescope.importers.onnx import delegation, fallback  # noqa: F401 (they register themselves)
from stridescope.importers.onnx.file import read_model
from stridescope.importers.onnx.graph import import_graph
from stridescope.importers.onnx.header import read_header
from stridescope.ir.graph import Graph
from stridescope.suffixes import MODEL_SUFFIXES

SUFFIXES = MODEL_SUFFIXES["onnx"]


def load_graph(path: Path) -> Graph:
    file = read_model(path)
    return replace(import_graph(file), header=read_header(file.model))


def find_files(path: Path) -> set[Path]:
    """Return the external data files. This parses the model without its weights."""
    try:
        return read_model(path).find_external_files()
    except ModelError:
        return set()  # `load_graph` reports it.
