"""Conversion of another engine's nodes to the document's node records."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import cast

from stridescope.backends.graph import EngineGraph, EngineNode, EngineTensor, make_in_place_record
from stridescope.backends.source import SourceModel
from stridescope.document import Category, InPlaceRecord, NodeRecord, RunsOn, Size, TensorRecord
from stridescope.ir.formats import Format

_CATEGORIES_BY_KIND: dict[str, Category] = {
    "input": "io",
    "output": "io",
    "constant": "constant",
    "reorder": "movement",
}
_DOMINANT_CATEGORIES = ("convolution", "matrix", "normalise", "pool", "lookup")
"""A fused node is named after its source node with the earliest of these categories."""
_MAX_LISTED_COUNT = 3


def build_node_records(graph: EngineGraph, source: SourceModel | None = None) -> dict[str, NodeRecord]:
    """Return a record for each node of `graph` by id, in the same order.

    An id depends only on the node's op and origin, so a node has the same id after each of the engine's passes.
    """
    source_nodes = source.nodes if source else {}
    records: dict[str, NodeRecord] = {}
    ports: dict[str, tuple[str, int]] = {}
    id_counts: Counter[str] = Counter()
    for index, node in enumerate(graph.nodes):
        origin = [source_nodes[node_id] for node_id in node.origin if node_id in source_nodes]
        primary = _choose_primary_source(node, origin)
        edges = [ports[name] for name in node.inputs if name in ports]
        node_id = stem = node.id or _propose_id(node, index, primary, source is not None)
        while node_id in records:
            id_counts[stem] += 1
            node_id = f"{stem}.{id_counts[stem]}"
        records[node_id] = _build_record(node, node_id, edges, origin, primary)
        ports |= {tensor.name: (node_id, port) for port, tensor in enumerate(node.outputs)}
    _explain_reorders(graph, records)
    return records


def _get_op_type(op: str) -> str:
    return op.rpartition(".")[2].lower()


def _choose_primary_source(node: EngineNode, origin: Sequence[NodeRecord]) -> NodeRecord | None:
    def rank_source(source_node: NodeRecord) -> tuple[bool, int]:
        has_other_op = _get_op_type(source_node["op"]) != _get_op_type(node.op)
        return has_other_op, (*_DOMINANT_CATEGORIES, source_node["category"]).index(source_node["category"])

    return min(origin, key=rank_source, default=None)


def _propose_id(node: EngineNode, index: int, primary: NodeRecord | None, has_source: bool) -> str:
    op_type = re.sub("[^a-z0-9]", "", _get_op_type(node.op)) or "node"
    if primary:
        is_same_op = _get_op_type(primary["op"]) == _get_op_type(node.op)
        return primary["id"] if is_same_op and node.kind != "reorder" else f"{primary['id']}.{op_type}"
    # The suffix counts such nodes alone, since indices shift with every pass and could match a source node's.
    return f"engine.{op_type}" if has_source else f"{op_type}_{index}"


def _build_record(
    node: EngineNode,
    node_id: str,
    edges: list[tuple[str, int]],
    origin: Sequence[NodeRecord],
    primary: NodeRecord | None,
) -> NodeRecord:
    attributes, fused, name = dict(node.attributes), list[str](), node.name
    if primary and node.kind == "compute":
        name = primary["name"]
        if node.name not in (name, ""):
            attributes["engine name"] = node.name
        if _is_extension_of(node, primary, origin):
            fused = [source_node["op"] for source_node in origin if source_node is not primary]
        elif len(origin) > 1:
            attributes["replaces"] = ", ".join(source_node["op"] for source_node in origin)
    port_indices = [port for _, port in edges]
    return NodeRecord(
        id=node_id,
        name=name,
        op=node.op,
        category=node.category or _CATEGORIES_BY_KIND.get(node.kind) or (primary["category"] if primary else "unknown"),
        origin=list(node.origin),
        scope=list(primary["scope"]) if primary else _parse_scope(node),
        inputs=[producer_id for producer_id, _ in edges],
        ports=port_indices if any(port_indices) else [],
        attributes=attributes,
        fused=fused,
        runs_on=_get_execution_target(node),
        kernel=node.kernel,
        in_place=node.in_place,
        outputs=[build_tensor_record(tensor) for tensor in node.outputs],
        problem=None,
    )


def _parse_scope(node: EngineNode) -> list[str]:
    """A fused node's own name may join several paths, so those of its source nodes come first."""
    path = next((name for name in (*reversed(node.origin), node.name) if name.startswith("/")), "")
    return path.split("/")[1:-1]


def _is_extension_of(node: EngineNode, primary: NodeRecord, origin: Sequence[NodeRecord]) -> bool:
    """Whether the node is `primary` with other ops fused into it, as opposed to one op for a whole pattern."""
    dominant_count = sum(source_node["category"] in _DOMINANT_CATEGORIES for source_node in origin)
    is_product = primary["category"] in ("convolution", "matrix") and dominant_count == 1
    return is_product or _get_op_type(primary["op"]) == _get_op_type(node.op)


def _get_execution_target(node: EngineNode) -> RunsOn | None:
    if node.kind in ("input", "output", "constant") or node.runs is False:
        return "nothing"
    return "device" if node.runs else None


def get_bit_width(dtype: str | None) -> int | None:
    digits = re.search(r"\d+", dtype or "")
    return int(digits[0]) if digits else 8 if dtype in ("boolean", "bool") else None


def build_tensor_record(tensor: EngineTensor) -> TensorRecord:
    record = _build_tensor_template(tensor.dtype, tensor.shape, tensor.format, tensor.is_dense)
    return record | {"name": tensor.name, "format": tensor.format_name or record["format"]}


@lru_cache(maxsize=1 << 12)
def _build_tensor_template(
    dtype: str | None, shape: tuple[Size, ...] | None, format: Format | None, is_dense: bool
) -> TensorRecord:
    keys = [key for key in TensorRecord.__annotations__ if key in TensorRecord.__required_keys__]
    record = cast(TensorRecord, dict.fromkeys(keys))
    record |= {"dtype": dtype, "shape": None if shape is None else list(shape), "blocks": []}
    record["format"] = format.name if format else None
    if shape is None or not all(isinstance(size, int) for size in shape):
        return record
    sizes = cast(tuple[int, ...], shape)
    if bit_width := get_bit_width(dtype):
        record["bytes"] = (math.prod(sizes) * bit_width + 7) // 8
    if format and is_dense and len(format.order) == len(sizes):
        from stridescope.ir.layout import Layout  # It loads numpy, which most saved files do not need.

        layout = Layout.create_dense(sizes, format)
        record |= {"blocks": list(map(list, format.blocks)), "strides": cast(list[Size], list(layout.strides))}
        record |= {"offset": 0, "dynamic_padding": [False] * len(sizes)}
        record |= {"halo_lower": [0] * len(sizes), "halo_upper": [0] * len(sizes), "phase": [0] * len(sizes)}
        record |= {"pad_lower": [0] * len(sizes), "pad_upper": cast(list[Size], list(layout.unused_lanes))}
    return record


def _explain_reorders(graph: EngineGraph, records: Mapping[str, NodeRecord]) -> None:
    """Say at each reorder that runs which node produces which layout, and which nodes read the other."""
    consumers = defaultdict(list)
    for record in records.values():
        for producer_id in dict.fromkeys(record["inputs"]):
            consumers[producer_id].append(record)
    for node, record in zip(graph.nodes, records.values(), strict=True):
        if node.kind != "reorder" or node.runs is False or not (record["inputs"] and record["outputs"]):
            continue
        producer = records[record["inputs"][0]]
        source, result = producer["outputs"][(record["ports"] or [0])[0]], record["outputs"][0]
        readers = consumers[record["id"]]
        reason = _describe_conversion(producer, source, readers, result)
        blamed = [producer["id"], *(reader["id"] for reader in readers)]
        record["in_place"] = _extend_verdict(node.in_place, reason) | {"blamed": blamed}


def _extend_verdict(verdict: InPlaceRecord | None, reason: str) -> InPlaceRecord:
    if verdict is None or verdict["rule"] == "executed":
        return make_in_place_record(False, "engine-reorder", reason)
    return verdict | {"reason": f"{reason} {verdict['reason']}"}


def _describe_conversion(
    producer: NodeRecord, source: TensorRecord, readers: Sequence[NodeRecord], result: TensorRecord
) -> str:
    def describe_storage(tensor: TensorRecord) -> str:
        format_name = tensor["format"] or "an unknown format"
        return format_name if source["dtype"] == result["dtype"] else f"{tensor['dtype'] or ''} {format_name}".strip()

    labels = [f"{reader['op']} {reader['id']}" for reader in readers]
    if len(labels) > _MAX_LISTED_COUNT:
        labels[_MAX_LISTED_COUNT - 1 :] = [f"{len(labels) - _MAX_LISTED_COUNT + 1} more nodes"]
    production = f"{producer['op']} {producer['id']} produces {describe_storage(source)}"
    if not labels:
        return f"{production}, which the engine converts to {describe_storage(result)}."
    if describe_storage(source) == describe_storage(result):
        return f"{production}. The engine copies it for {', '.join(labels)} in the same format, and does not say why."
    return f"{production}; {', '.join(labels)} {'needs' if len(labels) == 1 else 'need'} {describe_storage(result)}."
