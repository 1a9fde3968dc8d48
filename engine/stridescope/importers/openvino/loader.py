"""The entry points of the OpenVINO IR format."""

import os
from pathlib import Path

from stridescope.importers.lazy_weights import UnrecognizedFileError, validate_file_header
from stridescope.ir.graph import Graph
from stridescope.suffixes import MODEL_SUFFIXES

SUFFIXES = MODEL_SUFFIXES["openvino"]


def find_companion_file(path: Path, suffix: str) -> Path:
    """Return the IR's file with `suffix`, which may be in lowercase or uppercase on disk."""
    if path.suffix.lower() == suffix:
        return path
    lowercase, uppercase = path.with_suffix(suffix), path.with_suffix(suffix.upper())
    return uppercase if os.path.isfile(uppercase) and not os.path.isfile(lowercase) else lowercase


def load_graph(path: Path) -> Graph:
    from stridescope.importers.openvino.graph import read_network  # Lazy, so that other formats start faster.

    xml_path = find_companion_file(path, ".xml")
    if xml_path != path and not os.path.isfile(xml_path):
        validate_file_header(path)
        raise UnrecognizedFileError(f"{path} has no {xml_path.name} in its directory")
    return read_network(xml_path)


def find_files(path: Path) -> list[Path]:
    return [find_companion_file(path, suffix) for suffix in SUFFIXES]
