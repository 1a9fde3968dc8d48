"""The table of model formats. A format is a package with a `loader` module, and a row in `FORMATS`."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stridescope.errors import ModelError
from stridescope.importers.lazy_weights import UnrecognizedFileError
from stridescope.importers.onnx import loader as onnx_loader
from stridescope.importers.openvino import loader as openvino_loader
from stridescope.importers.tflite import loader as tflite_loader
from stridescope.ir.graph import Graph

type ModelSource = str | os.PathLike[str] | Graph


@dataclass(frozen=True)
class ModelFormat:
    name: str
    description: str
    """For the error that lists the supported formats."""
    suffixes: tuple[str, ...]
    """In lowercase."""
    load_graph: Callable[[Path], Graph]
    """Raises UnrecognizedFileError if the file is not in this format."""
    find_files: Callable[[Path], Iterable[Path]]
    """Returns the other files that the model reads. It does not raise for an invalid model."""


ONNX_FORMAT = ModelFormat(
    "onnx", "ONNX (.onnx, or its text forms)", onnx_loader.SUFFIXES, onnx_loader.load_graph, onnx_loader.find_files
)
FORMATS = (
    ONNX_FORMAT,
    ModelFormat(
        "openvino",
        "OpenVINO IR (.xml with .bin)",
        openvino_loader.SUFFIXES,
        openvino_loader.load_graph,
        openvino_loader.find_files,
    ),
    ModelFormat(
        "tflite", "TFLite (.tflite)", tflite_loader.SUFFIXES, tflite_loader.load_graph, tflite_loader.find_files
    ),
)


def find_format(path: str | os.PathLike[str]) -> ModelFormat:
    """Return the format for the suffix of `path`. An unknown suffix selects ONNX, which has no magic number to test."""
    suffix = Path(path).suffix.lower()
    return next((model_format for model_format in FORMATS if suffix in model_format.suffixes), ONNX_FORMAT)


def load_graph(source: ModelSource) -> Graph:
    """Import a model, leaving its large weights on disk.

    Args:
        source: The path of a model file, or a graph, which is returned unchanged.

    Returns:
        The graph of the file's ops, without inferred shapes. A node that cannot be imported has an `error`.

    Raises:
        ModelError: The file is unreadable, has an unsupported format, or does not describe a valid graph.
    """
    if isinstance(source, Graph):
        return source
    try:
        return find_format(source).load_graph(Path(source))
    except UnrecognizedFileError as error:
        from stridescope.importers.foreign_files import describe_foreign_file  # Opening a model does not need it.

        cause = f"{source} is {description}" if (description := describe_foreign_file(Path(source))) else error
        *others, last = (model_format.description for model_format in FORMATS)
        raise ModelError(f"{cause}; Stridescope opens {', '.join(others)} and {last}") from error


def iterate_model_files(source: ModelSource) -> Iterator[str]:
    """Yield the path of every file that a model reads, starting with `source`. A graph has none."""
    if not isinstance(source, Graph):
        path = Path(source)
        yield str(path)
        yield from map(str, find_format(path).find_files(path))
