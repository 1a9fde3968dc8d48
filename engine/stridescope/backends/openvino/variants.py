"""Compiling variants of a model, with performance counters or extra outputs."""

import io
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, override
from xml.etree import ElementTree

import numpy as np

from stridescope.backends.openvino.config import get_core
from stridescope.backends.openvino.frontend import Frontend
from stridescope.backends.openvino.operations import Operation, Port, read_xml_operations
from stridescope.backends.openvino.runner import import_openvino

_CALLBACKS_PROPERTY = "CACHE_ENCRYPTION_CALLBACKS"
_RESULT_LAYER = b'<layer id="%d" name="extra_%d" type="Result" version="opset1"><input><port id="0"/></input></layer>'
_RESULT_EDGE = b'<edge from-layer="%d" from-port="%d" to-layer="%d" to-port="0"/>'
_RESULT_XML_BYTES = 256
"""An upper bound on the size of both."""


class Variant(NamedTuple):
    compiled_model: Any
    output_indices: Sequence[int]
    """The index of each extra output among the model's outputs."""


class VariantCompiler(Protocol):
    compiled_model: Any
    """The inspected model."""

    @property
    def operations(self) -> list[Operation]:
        """The latest graph that OpenVINO exposes before the plugin's own. A `Port` refers to it."""

    def compile_variant(self, extra_outputs: Sequence[Port] = (), has_counters: bool = False) -> Variant:
        """`extra_outputs` must be distinct."""


class SourceCompiler:
    """Compiles each variant from the source model, so an extra output can change what any pass does."""

    def __init__(self, network: Any, frontend: Frontend, device_id: str, properties: Mapping[str, str]) -> None:
        self.operations = frontend.operations
        self._network, self._device_id, self._properties = network, device_id, dict(properties)
        self.compiled_model = get_core().compile_model(network, device_id, self._properties)

    def compile_variant(self, extra_outputs: Sequence[Port] = (), has_counters: bool = False) -> Variant:
        network = self._network.clone()
        nodes = {node.get_friendly_name(): node for node in network.get_ops()}
        ports = [nodes[self.operations[index].name].output(output_index) for index, output_index in extra_outputs]
        # The GPU plugin rejects a second Result for a tensor, and `add_outputs` reuses the first.
        indices = list(map(network.get_result_index, network.add_outputs(ports)))
        properties = self._properties | {"PERF_COUNT": has_counters}
        return Variant(get_core().compile_model(network, self._device_id, properties), indices)


class _DiscardingStream(io.BytesIO):
    """Avoids a copy of the weights when only the exported text is needed. OpenVINO accepts no other base class."""

    @override
    def write(self, data: Any) -> int:
        return len(data)


class ReplayCompiler:
    """Compiles each variant from the CPU plugin's exported model, so that no pass runs again.

    The exported model is IR as the last pass left it. The plugin hands its text to the encryption callbacks, which
    here record it on export and replace it on import. A replacement must have the same length, so the text is padded.
    """

    def __init__(self, network: Any, properties: Mapping[str, str], has_counters: bool) -> None:
        self._properties = dict(properties)
        # The callback must not refer to `self`: Python cannot collect a cycle through the compiled model.
        texts = self._exported_texts = list[bytes]()

        def record_text(text: bytes) -> bytes:
            texts[:] = [text]
            return text.ljust(len(text) + _RESULT_XML_BYTES * text.count(b"<port "))

        extra_properties = {"PERF_COUNT": has_counters, _CALLBACKS_PROPERTY: [record_text, bytes]}
        self.compiled_model = get_core().compile_model(network, "CPU", self._properties | extra_properties)

    @cached_property
    def _blob(self) -> Any:
        stream = io.BytesIO()
        self.compiled_model.export_model(stream)
        return np.frombuffer(stream.getbuffer(), np.uint8)

    @property
    def _text(self) -> bytes:
        if not self._exported_texts:
            self.compiled_model.export_model(_DiscardingStream())
        return self._exported_texts[0]

    @cached_property
    def operations(self) -> list[Operation]:
        return read_xml_operations(ElementTree.fromstring(self._text))

    def compile_variant(self, extra_outputs: Sequence[Port] = (), has_counters: bool = False) -> Variant:
        blob = import_openvino().Tensor(self._blob, shared_memory=True)
        text = self._append_results(extra_outputs)
        properties = {"PERF_COUNT": has_counters, _CALLBACKS_PROPERTY: [bytes, lambda padded: text.ljust(len(padded))]}
        return Variant(
            get_core().import_model(blob, "CPU", self._properties | properties), range(-len(extra_outputs), 0)
        )

    def _append_results(self, ports: Sequence[Port]) -> bytes:
        """OpenVINO numbers the layers in order, and each layer's ports from its first input."""
        layers, edges = b"", b""
        for layer_id, (index, output_index) in enumerate(ports, len(self.operations)):
            layers += _RESULT_LAYER % (layer_id, layer_id)
            edges += _RESULT_EDGE % (index, len(self.operations[index].inputs) + output_index, layer_id)
        text = self._text
        # The bodies of layers have these tags too.
        for tag, addition in ((b"</layers>", layers), (b"</edges>", edges)):
            position = text.rindex(tag)
            text = text[:position] + addition + text[position:]
        return text
