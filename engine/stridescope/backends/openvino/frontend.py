"""The model as OpenVINO's frontend converts it, and the source node and tensors of each of its operations."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stridescope.backends.openvino.config import get_core
from stridescope.backends.openvino.errors import translate_errors
from stridescope.backends.openvino.operations import Operation, read_model_operations
from stridescope.backends.openvino.quantization import Quantizer, read_quantizers
from stridescope.backends.openvino.runner import PortNames, find_port_names
from stridescope.backends.source import SourceModel
from stridescope.overrides import Override


@dataclass
class Frontend:
    source: SourceModel
    port_names: PortNames
    operations: list[Operation]
    """In topological order."""
    source_ids: dict[str, str]
    """The id of the source node that each operation is a part of, by operation name."""
    tensor_names: dict[str, list[tuple[str, ...]]]
    """The names of each output, by operation name."""
    dtypes: dict[str, str | None]
    """By tensor name."""
    output_names: dict[str, str]
    """The importer's name for each Result operation that is an output of the source model."""
    quantizers: dict[str, Quantizer]
    """By tensor name."""

    def select_source_name(self, tensor_names: Iterable[str]) -> str | None:
        """Return the latest source tensor, since a pass that removes a node adds its name to the node's input."""
        producer_ids, indices = self.source.producer_ids, self.source.node_indices
        known_names = [name for name in tensor_names if name in producer_ids]
        return max(known_names, key=lambda name: indices[producer_ids[name]], default=None)


def convert_model(source: SourceModel, overrides: Iterable[Override]) -> tuple[Any, Frontend]:
    """Return the `openvino.Model` of `source`, with an extra output for each tensor at a node that must not fuse."""
    with translate_errors(f"read {source.path.name}"):
        network = get_core().read_model(source.path)
    input_names, output_names = (
        [node["name"] for node in source.nodes.values() if node["op"] == op] for op in ("Input", "Output")
    )
    port_names = find_port_names(network, input_names, output_names)
    ordered_nodes = network.get_ordered_ops()
    if source.format_name == "openvino":
        _name_tensors(ordered_nodes, source)
    operations = read_model_operations(ordered_nodes)
    result_names = [result.get_friendly_name() for result in network.get_results()]
    frontend = Frontend(
        source=source,
        port_names=port_names,
        operations=operations,
        source_ids={},
        tensor_names={operation.name: [output.names for output in operation.outputs] for operation in operations},
        dtypes={
            name: output.dtype for operation in operations for output in operation.outputs for name in output.names
        },
        output_names=dict(zip(result_names, port_names.outputs, strict=True)),
        quantizers=read_quantizers(ordered_nodes),
    )
    frontend.source_ids = _find_source_ids(frontend)
    network.add_outputs([name for name in _list_boundary_tensors(source, overrides) if name in frontend.dtypes])
    return network, frontend


def _name_tensors(ordered_nodes: list[Any], source: SourceModel) -> None:
    """Give each unnamed tensor of an IR the importer's name for it, which the passes then carry along."""
    used_names = {name for node in ordered_nodes for port in node.outputs() for name in port.get_names()}
    source_nodes = {node["name"]: node for node in source.nodes.values() if node["op"] != "Output"}
    for node in ordered_nodes:
        if source_node := source_nodes.get(node.get_friendly_name()):
            for port, tensor in zip(node.outputs(), source_node["outputs"], strict=False):
                if tensor["name"] not in used_names:
                    port.get_tensor().add_names({tensor["name"]})
                    used_names.add(tensor["name"])


def _find_source_ids(frontend: Frontend) -> dict[str, str]:
    """The frontend names only the last operation of each source node, so the others belong to their consumer's."""
    source, operations = frontend.source, frontend.operations
    source_ids: dict[int, str] = {}
    for index in reversed(range(len(operations))):
        if (operation := operations[index]).type == "Result":
            continue
        names = [name for output in operation.outputs for name in output.names if name in source.producer_ids]
        if names:
            # Later names are those of nodes that convert to nothing, such as Identity.
            source_ids[index] = source.sort_ids(source.producer_ids[name] for name in names)[0]
        if index in source_ids:
            for port in operation.inputs:
                source_ids.setdefault(port.operation_index, source_ids[index])
    return {operations[index].name: source_id for index, source_id in source_ids.items()}


def _list_boundary_tensors(source: SourceModel, overrides: Iterable[Override]) -> list[str]:
    tensor_names = []
    for node in (source.nodes[override.node] for override in overrides):
        tensor_names += [tensor["name"] for tensor in node["outputs"]]
        for input_id, port in zip(node["inputs"], node["ports"] or [0] * len(node["inputs"]), strict=True):
            if input_id not in source.constant_ids and source.nodes[input_id]["op"] != "Input":
                tensor_names.append(source.nodes[input_id]["outputs"][port]["name"])
    return list(dict.fromkeys(tensor_names))
