"""Whether a layer of an OpenVINO runtime graph ran a kernel.

The graph has no in-place field, and each plugin gives `execTimeMcs` and `primitiveType` its own meaning.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from stridescope.backends.graph import EngineTensor, make_in_place_record
from stridescope.document import InPlaceRecord

Plugin = Literal["GPU", "CPU"]


@dataclass(frozen=True)
class RuntimeLayer:
    op: str
    name: str
    kernel: str
    time_us: float | None
    has_counters: bool
    """Whether any layer in the graph has a time."""
    is_movement: bool
    has_constant_data: bool
    """Whether input 0 is constant."""
    inputs: list[EngineTensor]
    outputs: list[EngineTensor]

    @property
    def has_kernel(self) -> bool:
        return not self.kernel.startswith(("undef", "unknown"))

    @property
    def is_dynamic(self) -> bool:
        return any("?" in (tensor.shape or ()) for tensor in (*self.inputs, *self.outputs))


class LayerExecution(NamedTuple):
    ran: bool | None
    """None if the runtime graph does not determine it."""
    rule: str
    reason: str

    def to_in_place_record(self) -> InPlaceRecord:
        return make_in_place_record(None if self.ran is None else not self.ran, self.rule, self.reason)


def classify_execution(layer: RuntimeLayer, plugin: Plugin | None) -> LayerExecution:
    """Classify a layer that is not an input, an output or a constant. `plugin` is None if it is not recognized."""
    if plugin == "GPU":
        return _classify_gpu_layer(layer)
    if plugin == "CPU":
        return _classify_cpu_layer(layer)
    if layer.time_us and (layer.has_kernel or not layer.is_movement):
        return _make_measured(layer)
    return _make_unknown("the plugin that wrote the file is not recognized")


def _make_measured(layer: RuntimeLayer) -> LayerExecution:
    kernel = layer.kernel if layer.has_kernel else "a kernel"
    return LayerExecution(True, "executed", f"OpenVINO ran {kernel} here; its runtime graph does not say why.")


def _make_inferred(ran: bool, evidence: str) -> LayerExecution:
    return LayerExecution(ran, "inferred-copy" if ran else "inferred-view", f"Inferred: {evidence}.")


def _make_unknown(cause: str) -> LayerExecution:
    return LayerExecution(None, "not-recorded", f"The runtime graph does not show whether this layer ran: {cause}.")


def _classify_gpu_layer(layer: RuntimeLayer) -> LayerExecution:
    if layer.time_us is None and layer.has_counters:
        return LayerExecution(False, "not-executed", "OpenVINO ran no kernel here.")
    if layer.op == "Reshape" and not layer.has_kernel:
        return _make_inferred(False, "this Reshape has no kernel")
    if layer.is_movement and layer.is_dynamic and not layer.time_us:
        return _make_unknown("a dynamic layer may be skipped at run time, and this one has no time")
    if layer.time_us is not None:
        return _make_measured(layer)
    ran = layer.has_kernel or layer.is_dynamic
    return _make_inferred(ran, f"performance counters were off, and its primitiveType is {layer.kernel}")


def _classify_cpu_layer(layer: RuntimeLayer) -> LayerExecution:
    """A time may be shape inference alone, and a mean below 1 µs reads `not_executed`, so the op type decides first."""
    if layer.op == "Reshape":
        if layer.has_constant_data:
            return _make_inferred(True, "the CPU plugin copies a constant that is reshaped at run time")
        note = "; its time is shape inference" * (layer.time_us is not None)
        return _make_inferred(False, f"the CPU plugin's Reshape shares its input's memory{note}")
    if layer.op in ("Split", "Concatenation", "Gather") and not layer.has_kernel:
        return _make_inferred(False, f"the CPU plugin gives an in-place {layer.op} no kernel")
    if layer.op == "Reorder" and layer.name.endswith("_fake"):
        return _make_inferred(False, "the CPU plugin gives the suffix _fake to a Reorder that only relabels memory")
    if layer.time_us is not None:
        return _make_measured(layer)
    # A Reorder keeps this generic name until the plugin builds a kernel for it.
    if layer.op == "Reorder" and (layer.kernel.startswith("reorder") or not layer.has_kernel):
        if len({_get_memory_order(tensor) for tensor in (*layer.inputs, *layer.outputs)}) == 1:
            return _make_inferred(False, "it has no kernel, and its input and output have the same bytes")
        return _make_unknown("it has neither a time nor a specific kernel")
    return _make_inferred(True, f"it has no time, but the CPU plugin runs any such {layer.op} ({layer.kernel})")


def _get_memory_order(tensor: EngineTensor) -> tuple[str | None, str]:
    """Return the dtype, and the oneDNN format tag without its unblocked axes of size 1."""
    unit_axes = {chr(ord("a") + axis) for axis, size in enumerate(tensor.shape or ()) if size == 1}
    return tensor.dtype, "".join(letter for letter in tensor.format_name or "" if letter not in unit_axes)
