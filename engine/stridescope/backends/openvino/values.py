"""Reading intermediate values through extra outputs, and checking that these leave the plan unchanged."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridescope.backends.engine import EngineValue
from stridescope.backends.graph import EngineGraph, EngineNode
from stridescope.backends.openvino.operations import Port
from stridescope.ir.types import Array

_MAX_COMPILE_COUNT = 48
_GENERATED_NUMBER = re.compile(r"(?<=_)\d+")


class VariantResult(NamedTuple):
    """A run of the model with extra outputs."""

    outputs: dict[str, Array]
    extra_values: dict[Port, Array]
    graph: EngineGraph
    """The unmapped runtime graph."""


class PlanChange(NamedTuple):
    affected_tensors: dict[str, str]
    """By tensor name, the name of a changed layer that the tensor depends on."""
    input_names: set[str]
    """The inputs of the changed layers."""


class PlanComparison:
    """Finds the layers of a runtime graph that a variant of the model computes with other kernels."""

    def __init__(self, graph: EngineGraph, stable_names: Collection[str]) -> None:
        """`graph` must be unmapped. Operation names outside `stable_names` have numbers that vary between compiles."""
        self._stable_names = stable_names
        self._layers = [
            (node.name, self._build_signature(node), node.inputs, [tensor.name for tensor in node.outputs])
            for node in graph.nodes
        ]

    def _build_signature(self, node: EngineNode) -> Hashable:
        """Return None for a node that computes nothing, such as a copy."""
        if node.kind != "compute" or node.category == "movement" or not node.origin:
            return None
        # An imported model has no names for the body of a subgraph, which is fixed before the export.
        names = [node.name] if node.op == "Subgraph" else node.origin
        names = [name if name in self._stable_names else _GENERATED_NUMBER.sub("", name) for name in names]
        # An element-wise kernel computes the same values in any format.
        has_any_format = node.category == "elementwise" or node.op == "Convert"
        storage = tuple((tensor.dtype, None if has_any_format else tensor.format) for tensor in node.outputs)
        return node.op, node.kernel, node.attributes.get("runtimePrecision"), frozenset(names), storage

    def find_change(self, variant_graph: EngineGraph) -> PlanChange:
        signatures = {None, *map(self._build_signature, variant_graph.nodes)}
        change = PlanChange({}, set())
        for layer_name, signature, input_names, output_names in self._layers:
            causes = [change.affected_tensors[name] for name in input_names if name in change.affected_tensors]
            if signature not in signatures:
                causes.append(layer_name)
                change.input_names.update(input_names)
            if causes:
                change.affected_tensors.update(dict.fromkeys(output_names, causes[0]))
        return change


def read_tensors(
    ports: Mapping[str, Port], comparison: PlanComparison, run_variant: Callable[[Sequence[Port]], VariantResult]
) -> dict[str, EngineValue]:
    """Return a value for each tensor name in `ports`, which is in execution order.

    A value is accepted if no layer upstream of it changed. Each compile omits the accepted tensors, since their extra
    outputs may be what changed a layer.
    """
    values: dict[str, EngineValue] = {}

    def read_batch(names: Collection[str], is_final: bool = False) -> tuple[VariantResult, PlanChange]:
        result = run_variant(list(dict.fromkeys(ports[name] for name in names)))
        change = comparison.find_change(result.graph)
        for name in names:
            if (layer_name := change.affected_tensors.get(name)) is None:
                values[name] = EngineValue(result.extra_values[ports[name]])
            elif is_final or len(result.extra_values) == 1:
                caveat = f"Reading it changed how OpenVINO runs {layer_name}."
                values[name] = EngineValue(result.extra_values[ports[name]], caveat=caveat)
        return result, change

    def list_pending_names() -> list[str]:
        return [name for name in ports if name not in values]

    if not ports:
        return values
    full_result, change = read_batch(ports)
    # A convolution adds in place into a tensor only if nothing else reads it. In a residual network, that would take
    # one compile per block.
    suspect_ports = {ports[name] for name in change.input_names if name in ports}
    if pending_names := list_pending_names():
        result, change = read_batch([name for name in pending_names if ports[name] not in suspect_ports])
        if not change.affected_tensors and _are_results_identical(result, full_result):
            values |= {name: EngineValue(full_result.extra_values[ports[name]]) for name in list_pending_names()}
    batch = list_pending_names()
    for remaining_count in reversed(range(_MAX_COMPILE_COUNT)):
        if not batch:
            break
        accepted_count = len(values)
        read_batch(batch, is_final=remaining_count <= 1)
        batch = list_pending_names() if len(values) > accepted_count else batch[:1]
    return values


def _are_results_identical(result: VariantResult, full_result: VariantResult) -> bool:
    """Whether `full_result` has the same bits in every value of `result`."""
    pairs = [(value, full_result.outputs[name]) for name, value in result.outputs.items()]
    pairs += [(value, full_result.extra_values[port]) for port, value in result.extra_values.items()]
    return all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs)
