"""The source nodes that each node of two plans computes, in one namespace for ids and for names."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from stridescope.document import NodeRecord
from stridescope.reports.comparison.matching import NodesById
from stridescope.reports.layout import get_origin_ids, is_constant

type KeysByNode = dict[str, list[str]]


class PlanSource(NamedTuple):
    plan: NodesById
    model: NodesById
    """The imported graph. It is empty for a JSON report and for another engine's file."""
    has_named_origins: bool
    """Whether `origin` holds names from the model file, as in another engine's file, and not ids."""


class SourceKeys(NamedTuple):
    a: KeysByNode
    b: KeysByNode
    nodes: NodesById
    """The source node of each key, in topological order. Empty if neither side has the imported graph."""


def resolve_source_keys(a: PlanSource, b: PlanSource, b_to_a: Mapping[str, str]) -> SourceKeys:
    """Return the keys of each plan's nodes, other than constants.

    Args:
        a: The first side.
        b: The second side.
        b_to_a: The pairs of the imported graphs, if both sides have one.
    """
    if a.model and b.model:
        b_keys = {node_id: b_to_a.get(node_id, f"B {node_id}") for node_id in b.model}
        nodes = {**a.model, **{key: b.model[node_id] for node_id, key in b_keys.items() if node_id not in b_to_a}}
        keys = _map_ids(a.plan, {node_id: node_id for node_id in a.model}), _map_ids(b.plan, b_keys)
    elif nodes := dict(a.model or b.model):
        keys = _resolve_in_model(a, nodes), _resolve_in_model(b, nodes)
    else:
        keys = _collect_names(a, b), _collect_names(b, a)
    return SourceKeys(_inherit_keys(a.plan, keys[0]), _inherit_keys(b.plan, keys[1]), nodes)


def _map_ids(plan: NodesById, keys_by_id: Mapping[str, str]) -> KeysByNode:
    return {
        node_id: [keys_by_id[origin_id] for origin_id in get_origin_ids(node) if origin_id in keys_by_id]
        for node_id, node in plan.items()
        if not is_constant(node)
    }


def _resolve_in_model(side: PlanSource, model: NodesById) -> KeysByNode:
    keys = _map_ids(side.plan, {} if side.has_named_origins else {node_id: node_id for node_id in model})
    if side.model:
        return keys
    producer_ids = {tensor["name"]: node_id for node_id, node in model.items() for tensor in node["outputs"]}
    # An output's name is also that of its producer's tensor.
    ids_by_name = producer_ids | {node["name"]: node_id for node_id, node in model.items() if node["op"] != "Output"}
    output_ids = {node["name"]: node_id for node_id, node in model.items() if node["op"] == "Output"}
    for node_id, origin_ids in keys.items():
        node = side.plan[node_id]
        # A JSON report may be of another version of the model, in which the same ids are other nodes.
        if any(model[origin_id]["name"] == node["name"] for origin_id in origin_ids):
            continue
        if node["op"] == "Output":
            keys[node_id] = [output_ids[node["name"]]] if node["name"] in output_ids else []
            continue
        names = (*node["origin"], node["name"]) if side.has_named_origins else (node["name"],)
        keys[node_id] = list(dict.fromkeys(ids_by_name[name] for name in names if name and name in ids_by_name))
        if not keys[node_id] and not _is_reorder(node):
            keys[node_id] = [
                producer_ids[name] for tensor in node["outputs"] if (name := tensor["name"]) in producer_ids
            ]
    _add_enclosed_nodes(keys, model)
    return keys


def _is_reorder(node: NodeRecord) -> bool:
    return node["category"] == "movement" and bool(node["in_place"]) and len(node["inputs"]) == 1 and not node["origin"]


def _add_enclosed_nodes(keys: KeysByNode, model: NodesById) -> None:
    """Give a layer the unclaimed source nodes between its first and its last, which its name omits."""
    indices = {node_id: index for index, node_id in enumerate(model)}
    claimed_ids = {key for node_keys in keys.values() for key in node_keys}
    for node_keys in keys.values():
        first_index = min((indices[key] for key in node_keys if not is_constant(model[key])), default=len(model))
        pending_ids = list(node_keys)
        while pending_ids:
            for input_id in model[pending_ids.pop()]["inputs"]:
                if input_id not in claimed_ids and indices.get(input_id, -1) > first_index:
                    claimed_ids.add(input_id)
                    node_keys.append(input_id)
                    pending_ids.append(input_id)


def _collect_names(side: PlanSource, other: PlanSource) -> KeysByNode:
    """Without an imported graph, only equal names or ids show that two nodes have the same source."""
    if other.has_named_origins and not side.has_named_origins:
        names = {node_id: [node["name"]] if node["name"] else [] for node_id, node in side.plan.items()}
    else:
        names = {node_id: list(node["origin"]) for node_id, node in side.plan.items()}
    # ONNX Runtime names a blocked node after its tensor.
    other_names: Collection[str] = {name for node in other.plan.values() for name in node["origin"]}
    return {
        node_id: [node["op"] + " " + node["name"]]
        if node["category"] == "io"
        else [*names[node_id], *(tensor["name"] for tensor in node["outputs"] if tensor["name"] in other_names)]
        for node_id, node in side.plan.items()
        if not is_constant(node)
    }


def _inherit_keys(plan: NodesById, keys: KeysByNode) -> KeysByNode:
    """A data movement with no source node belongs with its producer."""
    for node_id, node_keys in keys.items():
        if not node_keys and plan[node_id]["category"] == "movement" and plan[node_id]["inputs"]:
            keys[node_id] = keys.get(plan[node_id]["inputs"][0], [])
    return keys
