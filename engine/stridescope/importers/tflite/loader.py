"""The entry points of the TFLite format."""

from pathlib import Path

from stridescope.ir.graph import Graph
from stridescope.suffixes import MODEL_SUFFIXES

SUFFIXES = MODEL_SUFFIXES["tflite"]


def load_graph(path: Path) -> Graph:
    from stridescope.importers.tflite.graph import read_model  # Lazy, so that other formats start faster.

    return read_model(path)


def find_files(path: Path) -> list[Path]:
    return []
