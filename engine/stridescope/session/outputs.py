"""A run's outputs as the user receives them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridescope.errors import ModelError
from stridescope.ir.graph import Graph
from stridescope.ir.host_values import STRING, decode_sequence, decode_strings
from stridescope.ir.types import Array
from stridescope.ops.base import Output
from stridescope.plan import Plan
from stridescope.reports.formatting import format_missing_outputs
from stridescope.runtime.control_flow import collect_host_values


class PartialOutputs(dict[str, Any]):
    """The outputs that could be computed. The KeyError for another output gives the reason."""

    def __init__(self, outputs: Mapping[str, Any], missing_outputs: Mapping[str, str]) -> None:
        super().__init__(outputs)
        self._missing_outputs = missing_outputs

    def __missing__(self, name: str) -> Any:
        reason = self._missing_outputs.get(name)
        raise KeyError(format_missing_outputs({name: reason})[0] if reason else name)


def run_plan(plan: Plan, inputs: Mapping[str, Array]) -> dict[str, Any]:
    """Like `Plan.run`, but with strings, sequences and maps decoded. Raise ModelError if every output is missing."""
    missing_outputs = plan.graph.missing_outputs
    if missing_outputs and not plan.graph.find_nodes(Output):
        raise ModelError(next(iter(missing_outputs.values())))
    with collect_host_values() as host_values:
        outputs: dict[str, Any] = plan.run(inputs)
    for name, type in plan.host_output_types.items():
        if type.sequence_element:
            outputs[name] = _read_host_value(plan.graph, name, outputs[name], host_values)
        elif type.declared_dtype == STRING:
            outputs[name] = decode_strings(outputs[name])
        else:
            outputs[name] = [dict(zip(type.map_keys, row, strict=True)) for row in outputs[name].tolist()]
    return PartialOutputs(outputs, missing_outputs) if missing_outputs else outputs


def _read_host_value(graph: Graph, name: str, tensor: Array, host_values: Mapping[str, Sequence[Any]]) -> Any:
    """Return a copy of the sequence, map or optional that the output `tensor` stands for."""
    node = next(node for node in graph if isinstance(node.op, Output) and node.op.name == name)
    while node.id not in host_values and node.inputs:
        node = graph[node.inputs[0]]
    value = host_values[node.id][0] if node.id in host_values else decode_sequence(tensor)
    if isinstance(value, list):
        return list(map(np.array, value))
    return value if value is None or isinstance(value, dict) else np.array(value)


def flatten_outputs(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """Return `outputs` as arrays that a .npz file holds without pickling. An empty optional is omitted."""
    arrays = {}
    for name, value in outputs.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            keys = list(value[0])
            arrays[name] = np.array([[row[key] for key in keys] for row in value], np.float32)
            arrays[f"{name}.keys"] = np.array(keys)
        elif isinstance(value, list) and value:
            arrays |= flatten_outputs({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif value is not None:
            array = np.asarray(value)
            arrays[name] = array.astype(str) if array.dtype == object else array
    return arrays
