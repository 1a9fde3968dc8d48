"""One model of a comparison on its engine: the values of its real plan, and those of its subgraphs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import override

import numpy as np
import onnx

from stridescope.accuracy.subgraph_execution import EngineSubgraph, SubgraphFunction, Values, compile_on_own_engine
from stridescope.accuracy.subgraphs import Subgraph
from stridescope.accuracy.tensor_graph import TensorGraph
from stridescope.accuracy_records import ComparedModel
from stridescope.debug.oracle import is_onnx_file
from stridescope.debug.provenance import Provenance
from stridescope.engines.session import EngineSession
from stridescope.importers import ModelSource
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.file import read_model
from stridescope.ir.types import DTYPES, Array, is_float
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.options import OWN_ENGINE, Options
from stridescope.plan import Plan
from stridescope.runtime.device_selection import choose_device
from stridescope.runtime.inputs import convert_inputs
from stridescope.runtime.reference import ReferenceCursor
from stridescope.runtime.stepping import StepExecutor, has_value
from stridescope.session.session import Session

type Sample = Mapping[str, Array]


class ModelRunner(ABC):
    """A model under one set of options.

    Attributes:
        session: The model on Stridescope's engine, which resolves inputs and infers shapes for any engine.
    """

    def __init__(self, session: Session, options: Options) -> None:
        self.session, self.options = session, options

    @staticmethod
    def from_source(source: ModelSource, options: Options) -> "ModelRunner":
        if options.engine == OWN_ENGINE:
            return OwnRunner(Session.from_source(source, options, {}), options)
        return EngineRunner(EngineSession.from_source(source, options, {}))

    def convert_sample(self, sample: Sample) -> dict[str, Array]:
        return convert_inputs(self.session.compiler.input_types, sample)

    def get_plan(self, sample: Sample) -> Plan:
        inputs = self.convert_sample(sample)
        return self.session.compiler.get_plan({name: array.shape for name, array in inputs.items()}, inputs)

    def build_record(self) -> ComparedModel:
        name = Path(self.session.path).name if self.session.path else self.session.compiler.import_stage.graph.name
        options = self.options
        return ComparedModel(
            name=name, engine=options.engine, device=self.get_device_name(), precision=options.precision
        )

    @cached_property
    def onnx_template(self) -> onnx.ModelProto:
        """The ONNX file without its nodes and weights."""
        assert self.session.path is not None
        model = read_model(Path(self.session.path)).model
        for name in ("node", "initializer", "sparse_initializer", "value_info"):
            model.graph.ClearField(name)
        return model

    def list_limitations(self, sample: Sample) -> list[str]:
        """Return the reasons for which the plan's kernels may give wrong results on this device."""
        return []

    @abstractmethod
    def get_device_name(self) -> str: ...

    @abstractmethod
    def run_model(self, sample: Sample) -> dict[str, Array]: ...

    @abstractmethod
    def find_stored_tensors(self, graph: TensorGraph, sample: Sample) -> dict[Port, str]:
        """Return the plan's name for each computed tensor of the file's `graph` that the plan stores."""

    @abstractmethod
    def read_stored_values(self, names: Collection[str], sample: Sample) -> ProgressGenerator[dict[str, Array]]:
        """Run the plan, and return as many of its tensors `names` as the engine exposes."""

    @abstractmethod
    def compile_subgraphs(self, subgraphs: Sequence[Subgraph]) -> list[SubgraphFunction]: ...

    def read_tensors(
        self, graph: TensorGraph, names_by_port: Mapping[Port, str], sample: Sample
    ) -> ProgressGenerator[Values]:
        """Return the stored tensors in the dtypes of `graph`, except those that the plan holds in another encoding."""
        stored_values = yield from self.read_stored_values(set(names_by_port.values()), sample)
        values = {}
        for port, name in names_by_port.items():
            array, dtype = stored_values.get(name), graph.get_type(port).dtype
            if array is None:
                continue
            if array.dtype == DTYPES[dtype] or (is_float(dtype) and array.dtype.kind == "f"):
                values[port] = array
        return values


class OwnRunner(ModelRunner):
    @override
    def get_device_name(self) -> str:
        return self.session.compiler.device.name

    @override
    def run_model(self, sample: Sample) -> dict[str, Array]:
        return self.get_plan(sample).run(self.convert_sample(sample))

    @override
    def find_stored_tensors(self, graph: TensorGraph, sample: Sample) -> dict[Port, str]:
        plan = self.get_plan(sample)
        plan_ids = {
            lowered_id: plan_id
            for plan_id, lowered_id in reversed(Provenance(plan).lowered_ids.items())
            if has_value(plan.graph[plan_id]) and plan_id not in plan.graph.body_node_ids
        }
        ports = ((node.id, index) for node in graph.graph for index in range(len(node.types)))
        return {port: plan_ids[key] for port in ports if (key := graph.get_primitive_id(port)) in plan_ids}

    @override
    def read_stored_values(self, names: Collection[str], sample: Sample) -> ProgressGenerator[dict[str, Array]]:
        executor, values = StepExecutor.from_plan(self.get_plan(sample), self.convert_sample(sample)), {}
        yield from executor.restart()
        while executor.next_node:
            node = yield from executor.step()
            if node.id in names:
                values[node.id] = np.asarray(executor.read_value(node), order="C")
            if isinstance(executor.cursor, ReferenceCursor):
                executor.cursor.release_inputs(node)
        return values

    @override
    def compile_subgraphs(self, subgraphs: Sequence[Subgraph]) -> list[SubgraphFunction]:
        # Overrides and edited kernels name the nodes of the whole model's plan, and casts stand for its precision.
        device = self.session.compiler.device
        options = replace(self.options, device=device, precision="f32", overrides=(), kernels=())
        return compile_on_own_engine(subgraphs, options, device.has_kernels)


class EngineRunner(ModelRunner):
    def __init__(self, engine_session: EngineSession) -> None:
        super().__init__(engine_session.reference, engine_session.options)
        self.engine_session = engine_session
        self._inspected_session: EngineSession | None = None

    @property
    def can_load_subgraphs(self) -> bool:
        """A subgraph reaches the engine as an ONNX file, and the layers of an IR cannot be written as one."""
        return is_onnx_file(self.session.source)

    @override
    def list_limitations(self, sample: Sample) -> list[str]:
        nodes = self._get_inspected_session(sample).final_graph.graph.nodes
        return list(dict.fromkeys(node.known_limitation for node in nodes if node.known_limitation))

    def _get_inspected_session(self, sample: Sample) -> EngineSession:
        """The engine has one graph for all samples, so it is read once."""
        if self._inspected_session is None:
            self._inspected_session = self.engine_session.clone_with_inputs(self.convert_sample(sample))
        return self._inspected_session

    @override
    def get_device_name(self) -> str:
        return self.engine_session.model.device["name"]

    @override
    def run_model(self, sample: Sample) -> dict[str, Array]:
        return self.engine_session.model.run(self.convert_sample(sample))

    @override
    def find_stored_tensors(self, graph: TensorGraph, sample: Sample) -> dict[Port, str]:
        tensors = self._get_inspected_session(sample).stored_tensors
        ports = ((node.id, index) for node in graph.graph for index in range(len(node.types)))
        return {port: tensors[name].name for port in ports if (name := graph.get_name(port)) in tensors}

    @override
    def read_stored_values(self, names: Collection[str], sample: Sample) -> ProgressGenerator[dict[str, Array]]:
        yield ProgressMessage(f"Reading the tensors of {self.engine_session.backend.title}")
        values = self.engine_session.model.read_values(self.convert_sample(sample), names)
        return {name: value.logical for name, value in values.items()}

    @override
    def compile_subgraphs(self, subgraphs: Sequence[Subgraph]) -> list[SubgraphFunction]:
        if not self.can_load_subgraphs:
            device, _ = choose_device(None)
            return compile_on_own_engine(subgraphs, Options(device), device.has_kernels)
        # Each loaded model would otherwise have a pool of threads, which spin after its run.
        options = replace(self.options, overrides=(), thread_count=1 if subgraphs[1:] else self.options.thread_count)
        return [EngineSubgraph(subgraph, self.onnx_template, options) for subgraph in subgraphs]
