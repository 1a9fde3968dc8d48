"""A model that OpenVINO has compiled."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from stridescope.backends.engine import Arrays, EngineValue, convert_to_signed
from stridescope.backends.graph import EngineGraph, EnginePass
from stridescope.backends.openvino import config, counters
from stridescope.backends.openvino.errors import translate_errors
from stridescope.backends.openvino.frontend import convert_model
from stridescope.backends.openvino.gpu import complete_gpu_graph
from stridescope.backends.openvino.limitations import mark_known_limitations
from stridescope.backends.openvino.mapping import map_runtime_graph
from stridescope.backends.openvino.operations import Port
from stridescope.backends.openvino.pass_tracer import TraceRequest
from stridescope.backends.openvino.passes import PassStepper
from stridescope.backends.openvino.runner import InferenceRequest, import_openvino
from stridescope.backends.openvino.runtime_graph import read_runtime_graph
from stridescope.backends.openvino.values import PlanComparison, VariantResult, read_tensors
from stridescope.backends.openvino.variants import ReplayCompiler, SourceCompiler, VariantCompiler
from stridescope.backends.source import SourceModel
from stridescope.errors import InputError
from stridescope.files import create_scratch_directory
from stridescope.ir.types import Array
from stridescope.options import Options

_MEAN_NOTICE = "a time without an IQR is a mean, because OpenVINO's counters do not resolve single runs there"


class _Plan(NamedTuple):
    """What `read_values` needs of the graph that `read_graph` last returned."""

    comparison: PlanComparison
    ports: dict[str, Port]
    source_names: dict[str, str | None]


class OpenVinoModel:
    """Implements `EngineModel` and `PassModelSaver`."""

    def __init__(self, source: SourceModel, options: Options, expects_profile: bool) -> None:
        self.device = config.select_device(options)
        self.reads_values_in_one_run = self._is_cpu = self.device["kind"] == "cpu"
        self._options = options
        self._properties = config.build_properties(options, self.device)
        # A second copy of a large model, for its counters, would double the time and the memory of loading it.
        self._has_counters = self._can_profile_request = expects_profile and self._is_cpu
        network, self._frontend = convert_model(source, options.overrides)
        with translate_errors(f"compile {source.path.name} for {self.device['id']}"):
            self._compiler: VariantCompiler = (
                ReplayCompiler(network, self._properties, self._has_counters)
                if self._is_cpu
                else SourceCompiler(network, self._frontend, self.device["id"], self._properties)
            )
            self._request = InferenceRequest(self._compiler.compiled_model, self._frontend.port_names)
        # The plugin falls back to f32 silently.
        if self._compiler.compiled_model.get_property(config.PRECISION_HINT).get_type_name() != options.precision:
            raise InputError(f"OpenVINO does not support the precision {options.precision!r} on {self.device['name']}")
        self._stepper = PassStepper(TraceRequest(source, options.overrides, self.device["id"], self._properties))
        self._plan: _Plan | None = None

    def run(self, inputs: Arrays) -> dict[str, Array]:
        with translate_errors("run the model on these inputs", InputError):
            return self._request.run(inputs)

    def read_graph(self, inputs: Arrays, profile_seconds: float | None) -> EngineGraph:
        if profile_seconds is None:
            self._remove_counters()
            # A dynamic layer has no shape or kernel until it has run.
            self.run(inputs)
            graph = read_runtime_graph(_serialize_runtime_model(self._request.compiled_model))
        else:
            graph = self._profile_graph(inputs, profile_seconds)
        with translate_errors("export the compiled model"):
            operations = self._compiler.operations
        comparison = PlanComparison(graph, {operation.name for operation in operations})
        ports = map_runtime_graph(graph, operations, self._frontend)
        if self._is_cpu:
            mark_known_limitations(graph, self._options.disabled_passes)
        else:
            complete_gpu_graph(graph, self._frontend.source)
        source_names = {tensor.name: tensor.source_name for node in graph.nodes for tensor in node.outputs}
        self._plan = _Plan(comparison, ports, source_names)
        graph.notices += config.list_precision_notices(self._options, self.device)
        return graph

    def _create_request(
        self, extra_outputs: Sequence[Port] = (), has_counters: bool = False
    ) -> tuple[InferenceRequest, Sequence[int]]:
        """Return a request for a variant of the model, and the index of each of `extra_outputs`."""
        with translate_errors(f"compile the model with {'counters' if has_counters else 'extra outputs'}"):
            compiled_model, output_indices = self._compiler.compile_variant(extra_outputs, has_counters)
            return InferenceRequest(compiled_model, self._frontend.port_names), output_indices

    def _profile_graph(self, inputs: Arrays, profile_seconds: float) -> EngineGraph:
        # A counter loses precision with each run, so later profiles start a new one.
        request = self._request if self._can_profile_request else self._create_request(has_counters=True)[0]
        self._can_profile_request = False
        with translate_errors("run the model on these inputs", InputError):
            times, latency_ms = counters.measure_layers(request, inputs, profile_seconds, self._is_cpu)
        graph = read_runtime_graph(_serialize_runtime_model(request.compiled_model), times)
        graph.profiled_ms = latency_ms
        graph.notices.append(_MEAN_NOTICE)
        if self._has_counters and not counters.is_overhead_negligible(
            sum(node.kind != "constant" for node in graph.nodes), latency_ms
        ):
            self._remove_counters()
            self.run(inputs)
        return graph

    def _remove_counters(self) -> None:
        if self._has_counters:
            self._request, _ = self._create_request()
            self._has_counters = self._can_profile_request = False

    def iterate_passes(self, inputs: Arrays) -> Iterator[EnginePass]:
        yield from self._stepper.iterate_passes()
        for name in self._options.disabled_passes:
            yield EnginePass(name, None, config.OPTIONAL_PASSES[name].purpose)

    def save_model_after(self, pass_name: str, directory: Path) -> Path | None:
        return self._stepper.save_model_after(pass_name, directory)

    def list_optional_passes(self) -> list[str]:
        return [name for name in config.list_pass_names(self.device) if name not in self._options.disabled_passes]

    def read_values(self, inputs: Arrays, tensor_names: Collection[str]) -> dict[str, EngineValue]:
        """A tensor that is internal to the plugin is missing from the result."""
        if self._plan is None:
            self.read_graph(inputs, None)
        assert self._plan is not None

        def run_variant(ports: Sequence[Port]) -> VariantResult:
            request, output_indices = self._create_request(ports)
            with translate_errors("run the model on these inputs", InputError):
                outputs, port_values = request.run_all_ports(inputs)
            values = {port: port_values[index] for port, index in zip(ports, output_indices, strict=True)}
            return VariantResult(outputs, values, read_runtime_graph(_serialize_runtime_model(request.compiled_model)))

        requested_names = set(tensor_names)
        ports = {name: port for name, port in self._plan.ports.items() if name in requested_names}
        values = read_tensors(ports, self._plan.comparison, run_variant)
        for name, value in values.items():
            source_name = self._plan.source_names[name] or ""
            if value.logical.dtype == np.uint8 and self._frontend.dtypes.get(source_name) == "i8":
                values[name] = value._replace(logical=convert_to_signed(value.logical))
            elif quantizer := self._frontend.quantizers.get(source_name):
                logical = quantizer.dequantize_levels(value.logical) if value.logical.itemsize == 1 else value.logical
                values[name] = value._replace(logical=logical, quantization_step=quantizer.step)
        return values

    def close(self) -> None:
        vars(self).pop("_request", None)
        vars(self).pop("_compiler", None)


def _serialize_runtime_model(compiled_model: Any) -> ElementTree.Element:
    with create_scratch_directory() as directory, translate_errors("save its runtime graph"):
        path = Path(directory, "runtime.xml")
        import_openvino().serialize(compiled_model.get_runtime_model(), os.fspath(path))
        return ElementTree.parse(path).getroot()
