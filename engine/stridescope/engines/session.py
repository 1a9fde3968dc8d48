"""One model on another engine, with one set of inputs."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

from stridescope.backends.engine import Engine, EngineModel
from stridescope.backends.graph import EngineGraph, EngineTensor
from stridescope.backends.node_records import build_node_records
from stridescope.backends.registry import BACKENDS
from stridescope.backends.source import SourceModel, assign_origins
from stridescope.compiler import Compiler
from stridescope.document import EngineRecord, NodeRecord, RunRecord, Size, StageRecord, apply_stage
from stridescope.engines.modeled_rules import add_modeled_rules
from stridescope.errors import InputError, ModelError, StridescopeError
from stridescope.files import create_scratch_directory, write_bytes
from stridescope.importers import ModelSource, find_format
from stridescope.importers.native_model import resolve_native_model
from stridescope.importers.onnx.nchwc_blocks import describe_block_size_conflict
from stridescope.ir import dims
from stridescope.ir.graph import Graph
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array
from stridescope.options import Options
from stridescope.runtime.input_generator import find_dynamic_dims, generate_inputs
from stridescope.runtime.inputs import SharedNameError, infer_dims_from_shapes
from stridescope.runtime.open_dims import resolve_open_dims
from stridescope.session.inputs import InputSource
from stridescope.session.session import Session
from stridescope.session.stage_records import StageRecorder


class FinalGraph(NamedTuple):
    graph: EngineGraph
    nodes: dict[str, NodeRecord]
    """A record for each node of `graph`, in the same order."""


class _ImportedModel:
    """The file as Stridescope imports it, and as the engine reads it. Sessions with other options share it."""

    def __init__(self, source: ModelSource, backend_name: str) -> None:
        backend = BACKENDS[backend_name]
        if isinstance(source, Graph):
            raise InputError(f"{backend.title} needs a model file, and cannot load a graph from Builder")
        self.format = find_format(source)
        self.compiler = Compiler(source, Options(device="reference"))
        if self.format.name not in backend.model_formats:
            raise InputError(f"{backend.title} cannot load {self.format.description}")
        self._path = Path(source)
        self._directory: TemporaryDirectory[str] | None = None

    @cached_property
    def stage(self) -> StageRecord:
        return StageRecorder().record_stage(self.compiler.import_stage)

    @cached_property
    def binary_path(self) -> Path:
        if isinstance(model := resolve_native_model(self._path), str):
            return Path(model)
        self._directory = create_scratch_directory()
        write_bytes(path := Path(self._directory.name, "model.onnx"), model)
        return path


class _LoadedModel:
    """The engine's model, which is loaded on first use. Sessions with other inputs share it."""

    def __init__(self) -> None:
        self.model: EngineModel | None = None
        self.load_seconds = 0.0


class EngineSession:
    """The counterpart of `Session` for another engine. Other inputs or options need a clone.

    Attributes:
        reference: The same model and inputs on the numpy reference, which resolves inputs and computes expected values.
        timed_run: The last measurement, if there is one.
    """

    def __init__(self, imported: _ImportedModel, options: Options, reference: Session, loaded: _LoadedModel) -> None:
        self.options, self.reference = options, reference
        self.backend = BACKENDS[options.engine]
        self._imported, self._loaded = imported, loaded
        self._final_graph: FinalGraph | None = None
        self.timed_run: RunRecord | None = None

    @classmethod
    def from_source(
        cls, source: ModelSource, options: Options, inputs: InputSource, option_files: tuple[str, ...] = ()
    ) -> Self:
        """Import `source`. The engine loads it on first use.

        Raises:
            DeviceError: The engine is not installed.
            InputError: The engine does not load this kind of source.
            ModelError: The file cannot be read.
        """
        imported = _ImportedModel(source, options.engine)
        BACKENDS[options.engine].require_installation()
        return cls(imported, options, Session(imported.compiler, inputs, option_files), _LoadedModel())

    def clone_with_inputs(self, inputs: InputSource) -> "EngineSession":
        """Return a session for `inputs` that shares this one's loaded model."""
        return EngineSession(self._imported, self.options, self.reference.clone_with_inputs(inputs), self._loaded)

    def clone_with_options(self, options: Options) -> "EngineSession":
        """Return a session that loads the model again with `options`, for the same engine and input values."""
        return EngineSession(self._imported, options, self.reference, _LoadedModel())

    def clone_without_plans(self) -> "EngineSession":
        """Return a session with the same options and inputs that loads the model again."""
        return self.clone_with_options(self.options)

    def iterate_input_files(self) -> Iterator[str | None]:
        return self.reference.iterate_input_files()

    def close(self) -> None:
        """Release the loaded model, which the next use loads again."""
        if model := self._loaded.model:
            self._loaded.model = None
            model.close()

    @cached_property
    def engine(self) -> Engine:
        return self.backend.import_engine()

    @property
    def engine_record(self) -> EngineRecord:
        return EngineRecord(name=self.backend.name, version=self.engine.get_version())

    @property
    def import_stage(self) -> StageRecord:
        return self._imported.stage

    @cached_property
    def source_model(self) -> SourceModel:
        # A bound method would form a cycle, which keeps the engine's memory allocated until the next collection.
        reference = self.reference
        nodes = apply_stage({}, self.import_stage)
        return SourceModel(
            self._imported.binary_path, self._imported.format.name, nodes, lambda: _infer_tensor_shapes(reference)
        )

    @property
    def model(self) -> EngineModel:
        return self.load_model()

    def load_model(self, expects_profile: bool = False) -> EngineModel:
        """Return the engine's model, and load it if that has not been done. See `Engine.load_model`."""
        if self._loaded.model is None:
            graph = self._imported.compiler.import_stage.graph
            if self.options.engine == "onnxruntime" and (conflict := describe_block_size_conflict(graph)):
                raise ModelError(f"{conflict}, so its results would be wrong")
            engine, source = self.engine, self.source_model
            overrides = tuple(
                replace(override, node=override.node.partition(".")[0]) for override in self.options.overrides
            )
            for override in overrides:
                if override.node not in source.nodes:
                    raise InputError(f"cannot {override}: the model has no such node")
            start = time.perf_counter()
            self._loaded.model = engine.load_model(source, replace(self.options, overrides=overrides), expects_profile)
            self._loaded.load_seconds = time.perf_counter() - start
        return self._loaded.model

    @property
    def load_seconds(self) -> float:
        return self._loaded.load_seconds

    @cached_property
    def inputs(self) -> dict[str, Array]:
        """The provided inputs, and the same generated ones as Stridescope's own engine gets."""
        provided = self.reference.read_provided_inputs()
        if provided.arrays.keys() >= self._imported.compiler.input_types.keys() and not provided.dims:
            return provided.arrays
        try:
            return self.reference.prepare_run().inputs
        except ModelError:
            # The engine may support an op that Stridescope does not, so the declared types have to suffice.
            graph, input_types = self._imported.compiler.import_stage.graph, self._imported.compiler.input_types
            if any(not type.is_ranked and name not in provided.arrays for name, type in input_types.items()):
                raise
            fixed_dims = {**provided.dims, **infer_dims_from_shapes(input_types, provided.shapes)}
            return generate_inputs(graph, resolve_open_dims(graph, fixed_dims), provided.arrays)

    @property
    def has_random_inputs(self) -> bool:
        omitted_names = self.inputs.keys() - self.reference.read_provided_inputs().arrays.keys()
        return bool(omitted_names - self._imported.compiler.import_stage.graph.state_initializers.keys())

    @property
    def dims(self) -> dict[str, int]:
        """The size of each dynamic dim. It is empty if dims that share a name have different sizes."""
        compiler = self._imported.compiler
        try:
            sizes = infer_dims_from_shapes(
                compiler.input_types, {name: array.shape for name, array in self.inputs.items()}
            )
        except SharedNameError:
            return {}
        return {name: sizes[name] for name in find_dynamic_dims(compiler.import_stage.graph) if name in sizes}

    def run_model(self) -> dict[str, Array]:
        return self.model.run(self.inputs)

    @property
    def final_graph(self) -> FinalGraph:
        return self._final_graph or self.read_final_graph(None)

    def read_final_graph(self, profile_seconds: float | None) -> FinalGraph:
        """Ask the engine for its graph again, with times unless `profile_seconds` is None."""
        graph = self.model.read_graph(self.inputs, profile_seconds)
        if graph.modeling_policy:
            add_modeled_rules(graph, list(self.build_records(graph)), self.source_model, self.reference)
        self._final_graph = FinalGraph(graph, self.build_records(graph))
        return self._final_graph

    def build_records(self, graph: EngineGraph) -> dict[str, NodeRecord]:
        assign_origins(graph, self.source_model)
        return build_node_records(graph, self.source_model)

    @cached_property
    def stored_tensors(self) -> dict[str, EngineTensor]:
        """By the name of a computed source tensor, the engine's first tensor that holds its value."""
        tensors: dict[str, EngineTensor] = {}
        for node in self.final_graph.graph.nodes:
            for tensor in node.outputs if node.kind in ("compute", "reorder") else ():
                if tensor.source_name:
                    tensors.setdefault(tensor.source_name, tensor)
        return tensors


def _infer_tensor_shapes(reference: Session) -> Mapping[str, tuple[Size, ...]]:
    try:
        plan, inputs = reference.prepare_run()
    except StridescopeError:
        return {}
    sizes: SymbolBindings = plan.bind_inputs(inputs).sizes
    return {
        name: sizes.evaluate_shape(type.shape)
        for node in plan.get_graph_after("infer-shapes")
        for name, type in zip(node.tensor_names, node.types, strict=False)
        if all(dims.find_symbols(size) <= sizes.values.keys() for size in type.shape)
    }
