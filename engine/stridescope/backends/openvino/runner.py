"""Running a model in OpenVINO."""

import sys
from collections.abc import Collection, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

_OPENVINO_TELEMETRY = "openvino_telemetry"
_ACCURATE_CONFIG = {
    "EXECUTION_MODE_HINT": "ACCURACY",
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}
"""By default, the CPU plugin may compute in bf16, and quantizes caches and activations."""


def import_openvino() -> ModuleType:
    """Import `openvino` with its telemetry, which is on by default, disabled.

    The import sends an event and writes a client id, unless `openvino_telemetry` cannot be imported, in which case it
    uses a stub. Older releases have no environment variable to opt out with.
    """
    previous = sys.modules.get(_OPENVINO_TELEMETRY)
    sys.modules[_OPENVINO_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[_OPENVINO_TELEMETRY]
        if previous is not None:
            sys.modules[_OPENVINO_TELEMETRY] = previous


def run_model(model: str | bytes, inputs: Mapping[str, Any], output_names: Collection[str]) -> dict[str, Any]:
    """Implements `BackendRunner.run_model`."""
    core = import_openvino().Core()
    network = core.read_model(model)
    port_names = find_port_names(network, inputs, output_names)
    return InferenceRequest(core.compile_model(network, "CPU", _ACCURATE_CONFIG), port_names).run(inputs)


def compile_network(xml: bytes, weights: bytes) -> Any:
    """Compile an IR in memory for the CPU. Raise RuntimeError if OpenVINO rejects it."""
    core = import_openvino().Core()
    return core.compile_model(core.read_model(xml, weights), "CPU", _ACCURATE_CONFIG)


class PortNames(NamedTuple):
    """The importer's names for the ports of a model, in which each variable is an input and a `.next` output."""

    inputs: list[str]
    outputs: list[str]
    states: dict[str, str]
    """The input name for each variable_id."""


def find_port_names(network: Any, input_names: Collection[str], output_names: Collection[str]) -> PortNames:
    parameter_names = [_find_port_name(port, input_names) for port in network.inputs]
    variable_ids = [variable.get_info().variable_id for variable in network.get_variables()]
    states = {variable_id: _find_state_name(variable_id, input_names, parameter_names) for variable_id in variable_ids}
    unused_names = set(output_names) - {f"{name}.next" for name in states.values()}
    result_names = []
    for port in network.outputs:
        result_names.append(_find_port_name(port, unused_names))
        unused_names.discard(result_names[-1])
    return PortNames(parameter_names, result_names, states)


class InferenceRequest:
    """Runs a compiled model without hidden state: each run starts from the values of its variables in `inputs`."""

    def __init__(self, compiled_model: Any, port_names: PortNames) -> None:
        self.compiled_model = compiled_model
        self.request = compiled_model.create_infer_request()
        self.run_count = 0
        self._port_names = port_names
        self._create_tensor = import_openvino().Tensor
        self._states = [(port_names.states.get(state.name, state.name), state) for state in self.request.query_state()]
        self._is_bf16 = [port.get_element_type().get_type_name() == "bf16" for port in compiled_model.outputs]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self.run_all_ports(inputs)[0]

    def run_all_ports(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """Return the outputs by name, and the value of every output port. Ports that were added have no name."""
        input_names, output_names, _ = self._port_names
        for name, state in self._states:
            state.reset()
            if name in inputs and name not in input_names and inputs[name].size:
                state.state = self._create_tensor(np.array(inputs[name], order="C"))
        results = self.request.infer({index: inputs[name] for index, name in enumerate(input_names)})
        self.run_count += 1
        values = [
            _widen_bf16(value) if is_bf16 else value
            for value, is_bf16 in zip(results.to_tuple(), self._is_bf16, strict=True)
        ]
        outputs = {f"{name}.next": np.array(state.state.data) for name, state in self._states}
        for name, value in zip(output_names, values, strict=False):
            outputs.setdefault(name, value)
        return outputs, values


def _widen_bf16(value: Any) -> Any:
    """OpenVINO returns the bits of a bf16 tensor as float16."""
    return (value.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _find_port_name(port: Any, names: Collection[str]) -> str:
    """Return the importer's name for an input or output: one of its tensor's names, or that of a layer."""
    node = port.get_node()
    layers = [node, *(source.get_node() for source in node.input_values())]
    candidates = [*sorted(port.get_names()), *(layer.get_friendly_name() for layer in layers)]
    candidates += [f"{source.get_node().get_friendly_name()}.{source.get_index()}" for source in node.input_values()]
    return next((name for name in candidates if name in names), candidates[0])


def _find_state_name(variable_id: str, input_names: Collection[str], parameter_names: list[str]) -> str:
    """The importer appends ".state" to a variable_id that is also the name of an unrelated Parameter."""
    name = variable_id
    while name in parameter_names and f"{name}.state" in input_names:
        name += ".state"
    return name
