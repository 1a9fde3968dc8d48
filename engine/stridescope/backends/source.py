"""The model that another engine loads, and the mapping of that engine's nodes to the model's."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stridescope.backends.graph import EngineGraph, EngineNode
from stridescope.document import NodeRecord, Size


@dataclass(frozen=True)
class SourceModel:
    path: Path
    """A binary ONNX file, or an IR's .xml file."""
    format_name: str
    """The name of the file format: onnx or openvino."""
    nodes: Mapping[str, NodeRecord]
    """The import stage by id, in topological order."""
    infer_shapes: Callable[[], Mapping[str, tuple[Size, ...]]] = dict
    """Returns shapes by tensor name at the session's inputs, for the tensors whose shapes Stridescope can infer."""

    @cached_property
    def producer_ids(self) -> dict[str, str]:
        """The id of each tensor's producer, by tensor name."""
        return {tensor["name"]: node["id"] for node in self.nodes.values() for tensor in node["outputs"]}

    @cached_property
    def node_indices(self) -> dict[str, int]:
        return {node_id: index for index, node_id in enumerate(self.nodes)}

    @cached_property
    def constant_ids(self) -> set[str]:
        """The nodes that depend on no input of the model."""
        constant_ids: set[str] = set()
        for node_id, node in self.nodes.items():
            if node["category"] == "constant" or (node["inputs"] and constant_ids.issuperset(node["inputs"])):
                constant_ids.add(node_id)
        return constant_ids

    def sort_ids(self, node_ids: Iterable[str]) -> list[str]:
        return sorted(set(node_ids), key=self.node_indices.__getitem__)


def assign_origins(graph: EngineGraph, source: SourceModel) -> None:
    """Complete the `origin` of every node of `graph` from the `source_name` of its tensors.

    A node stands for the producers of its outputs, and for their ancestors up to the tensors that the engine stores.
    A reorder stands for the same source nodes as its producer.
    """
    stored_ids = {node_id for node in graph.nodes for node_id in _find_output_producers(node, source)}
    claimed_ids = {node_id for node in graph.nodes if node.kind == "compute" for node_id in node.origin}
    output_ids = {node["name"]: node["id"] for node in source.nodes.values() if node["op"] == "Output"}
    producers: dict[str, EngineNode] = {}
    for node in graph.nodes:
        if node.kind == "reorder" and node.inputs and node.inputs[0] in producers:
            node.origin = list(producers[node.inputs[0]].origin)
        elif node.kind == "output":
            node.origin = [output_ids[node.name]] if node.name in output_ids else node.origin
        else:
            node_ids = {*node.origin, *_find_output_producers(node, source)}
            if node.kind == "compute":
                node_ids |= _find_fused_ancestors(node_ids, source, stored_ids, claimed_ids)
            node.origin = source.sort_ids(node_ids)
        producers |= {tensor.name: node for tensor in node.outputs}


def _find_output_producers(node: EngineNode, source: SourceModel) -> list[str]:
    return [source.producer_ids[name] for tensor in node.outputs if (name := tensor.source_name) in source.producer_ids]


def _find_fused_ancestors(
    node_ids: Iterable[str], source: SourceModel, stored_ids: Collection[str], claimed_ids: Collection[str]
) -> set[str]:
    ancestor_ids: set[str] = set()
    pending_ids = list(node_ids)
    while pending_ids:
        for input_id in source.nodes[pending_ids.pop()]["inputs"]:
            if input_id in ancestor_ids or input_id in stored_ids or input_id in claimed_ids:
                continue
            if input_id not in source.constant_ids and source.nodes[input_id]["category"] != "io":
                ancestor_ids.add(input_id)
                # A shape subgraph reads tensors that it does not compute.
                if source.nodes[input_id]["op"] not in ("Shape", "ShapeOf", "Size"):
                    pending_ids.append(input_id)
    return ancestor_ids
