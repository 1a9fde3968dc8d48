"""The part of the Python API that reads a model's file without compiling it."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from stridescope.debug.records import TensorStatistics
from stridescope.debug.slices import compute_statistics
from stridescope.document import FileRecord
from stridescope.errors import InputError, ModelError
from stridescope.extraction.records import ExtractionResult, SubgraphSpec
from stridescope.importers import load_graph
from stridescope.importers.lazy_weights import FileSignature
from stridescope.input_sources import ImageInput, TextInput
from stridescope.ir.graph import Node
from stridescope.ir.types import Array
from stridescope.messages import run_to_completion
from stridescope.ops.base import Constant
from stridescope.options import InputSpec
from stridescope.runtime.inputs import convert_inputs
from stridescope.session.file_records import build_file_record, iterate_nested_nodes
from stridescope.session.inputs import read_spec_arrays


class ModelFile:
    """A model as its file stores it. No method needs a device, and unknown ops do not matter.

    Args:
        path: An ONNX, OpenVINO IR or TFLite file. Its weights are read when they are requested.

    Raises:
        ModelError: The file is unreadable, has an unsupported format, or does not describe a valid graph.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._signature = FileSignature.from_path(self.path)
        self.graph = load_graph(path)

    @cached_property
    def record(self) -> FileRecord:
        """The format, producer, opsets, metadata, inputs, outputs and initializers, as JSON-compatible data."""
        record = build_file_record(self.graph)
        assert record is not None
        return record

    def read_initializer(self, name: str) -> Array:
        """Return the values of an initializer or of any other constant, as stored, before any pass.

        Args:
            name: The tensor's name or, since subgraphs may repeat a name, the `node` of its entry in `record`.

        Returns:
            A new array. A type that numpy lacks, such as bfloat16 or int4, is widened without loss.

        Raises:
            InputError: No constant has this name, or several have.
            ModelError: Its type is not supported, or its data cannot be read.
        """
        node = self._find_constant(name)
        if not isinstance(node.op, Constant):
            raise ModelError(f"cannot read tensor {node.name!r}: {node.error}")
        array = node.op.weight.load()
        return array.copy() if node.op.weight.is_in_memory else array

    def compute_statistics(self, name: str) -> TensorStatistics:
        """Return the range, moments, counts and histogram of `read_initializer(name)`."""
        return compute_statistics(self.read_initializer(name))

    def prepare_inputs(self, *sources: ImageInput | TextInput) -> dict[str, Array]:
        """Convert images and text to arrays by input name, for `Model.run`.

        Raises:
            InputError: A source cannot be read, or no input of the model fits it.
        """
        texts = [source for source in sources if isinstance(source, TextInput)]
        if len(texts) > 1:
            raise InputError(f"give one TextInput with all texts of the batch, not {len(texts)}")
        images = tuple(source for source in sources if not isinstance(source, TextInput))
        arrays = read_spec_arrays(InputSpec(images=images, text=next(iter(texts), None)), self.graph, str(self.path))
        return convert_inputs(self.graph.input_types, arrays)

    def extract(
        self,
        output_path: str | os.PathLike[str],
        from_tensors: Iterable[str] = (),
        to_tensors: Iterable[str] = (),
        nodes: Iterable[str] = (),
        inputs: Mapping[str, Any] | None = None,
        save_inputs: bool = True,
    ) -> ExtractionResult:
        """Write a subgraph in this file's format, and the values of its inputs as OUTPUT.inputs.npz.

        Args:
            output_path: The .onnx file to write, or the .xml file for an IR.
            from_tensors: The tensors that become inputs. Inputs of the model that the subgraph also needs are added.
            to_tensors: The tensors that become outputs. By default, the outputs that depend on `from_tensors`.
            nodes: Instead of tensors, the names or ids of layers. The layers between them are included.
            inputs: Arrays by name for the whole model. Omitted inputs are random.
            save_inputs: False omits OUTPUT.inputs.npz, so that nothing runs.

        Returns:
            The paths of the written files, and the subgraph's inputs and outputs.

        Raises:
            InputError: A name is unknown, the subgraph is empty, or `output_path` is invalid or is an input file.
            ModelError: The file has changed, or a weight cannot be read.
        """
        from stridescope.extraction.extractor import extract_subgraph  # Reading a file does not need the passes.

        if FileSignature.from_path(self.path) != self._signature:
            raise ModelError(f"{self.path} has changed since the model was opened; open it again")
        spec = SubgraphSpec(_as_tuple(from_tensors), _as_tuple(to_tensors), _as_tuple(nodes), save_inputs)
        return run_to_completion(extract_subgraph(self.path, self.graph, spec, Path(output_path), inputs or {}))

    @cached_property
    def _constants(self) -> dict[str, Node]:
        """By node path. An initializer of an unsupported type has an error, and no Constant op."""
        nodes = iterate_nested_nodes(self.graph)
        return {path: node for path, node in nodes if isinstance(node.op, Constant) or node.id.startswith("weight_")}

    @cached_property
    def _constant_paths_by_name(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path, node in self._constants.items():
            for name in node.tensor_names:
                paths.setdefault(name, []).append(path)
        return paths

    def _find_constant(self, name: str) -> Node:
        if name in self._constants:
            return self._constants[name]
        paths = self._constant_paths_by_name.get(name, [])
        if len(paths) > 1:
            raise InputError(f"{name!r} could be {' or '.join(paths[:4])}; give one of those")
        if not paths:
            raise InputError(f"the model has no initializer {name!r}; `stridescope info` lists them")
        return self._constants[paths[0]]


def _as_tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
