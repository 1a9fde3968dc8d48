"""Attribution of a file's initializers to the nodes of the final plan that use them."""

import math
from collections.abc import Iterable, Iterator, Mapping

from stridescope.document import Document, InitializerRecord, NodeRecord
from stridescope.reports.layout import get_origin_ids, is_constant


def list_initializers(document: Document) -> list[InitializerRecord] | None:
    """Return the file's initializers, else the constants of the imported graph, or None if the document has neither."""
    if document["model"] and (file_record := document["model"].get("file")):
        return file_record["initializers"]
    if not document["stages"] or (stage := document["stages"][0])["name"] != "import":
        return None
    return [
        InitializerRecord(
            name=tensor["name"], dtype=tensor["dtype"], shape=tensor["shape"], node=node["id"], bytes=tensor["bytes"]
        )
        for node in filter(is_constant, stage["added"])
        for tensor in node["outputs"]
    ]


def count_elements(initializer: InitializerRecord) -> int | None:
    shape = initializer["shape"]
    return None if shape is None or any(isinstance(size, str) for size in shape) else math.prod(map(int, shape))


def find_initializer_owners(
    initializers: Iterable[InitializerRecord],
    source_nodes: Mapping[str, NodeRecord],
    plan_nodes: Mapping[str, NodeRecord],
) -> list[str | None]:
    """Return, for each initializer, the id of the first plan node that uses it, or None if none is known to.

    Args:
        initializers: The file's initializers.
        source_nodes: The first stage, in execution order.
        plan_nodes: The last stage, in execution order.
    """
    owners = _find_source_owners(source_nodes, plan_nodes)
    # An initializer of a subgraph keeps its name in the plan, but has the origin of its If or Loop.
    owners_by_name = {constant["name"]: node_id for constant, node_id in reversed(_list_constant_uses(plan_nodes))}
    return [
        owners.get(record["node"]) or owners_by_name.get(record["name"]) or owners.get(record["node"].partition("/")[0])
        for record in initializers
    ]


def _find_source_owners(source_nodes: Mapping[str, NodeRecord], plan_nodes: Mapping[str, NodeRecord]) -> dict[str, str]:
    """Return, by source node id, the id of the first plan node that reads its value or computes it."""
    owners: dict[str, str] = {}
    for source_id, owner_id in _iterate_owner_candidates(plan_nodes):
        owners.setdefault(source_id, owner_id)
    # A weight that left no trace in the plan belongs to whatever its first consumer became.
    inherited: dict[str, str] = {}
    for node_id, node in reversed(list(source_nodes.items())):
        if owner := owners.get(node_id) or inherited.get(node_id):
            inherited |= dict.fromkeys(node["inputs"], owner)
    return inherited | owners


def _list_constant_uses(plan_nodes: Mapping[str, NodeRecord]) -> list[tuple[NodeRecord, str]]:
    """Return each constant with the id of each node that reads it, in execution order."""
    return [
        (plan_nodes[input_id], node_id)
        for node_id, node in plan_nodes.items()
        for input_id in node["inputs"]
        if input_id in plan_nodes and is_constant(plan_nodes[input_id]) and not is_constant(node)
    ]


def _iterate_owner_candidates(plan_nodes: Mapping[str, NodeRecord]) -> Iterator[tuple[str, str]]:
    """Yield pairs of a source node id and a plan node id, in descending order of preference."""
    for constant, node_id in _list_constant_uses(plan_nodes):
        yield from ((source_id, node_id) for source_id in get_origin_ids(constant))
    consumers = [node for node in plan_nodes.values() if not is_constant(node)]
    # An inserted reorder has the origin of a layer, but none of its weights.
    for node in sorted(consumers, key=lambda node: node["category"] == "movement"):
        yield from ((source_id, node["id"]) for source_id in get_origin_ids(node))
