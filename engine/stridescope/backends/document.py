"""Conversion of another engine's graphs to stages, a run record or a whole document."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

from stridescope.backends.graph import EngineGraph, EngineNode
from stridescope.backends.node_records import build_node_records
from stridescope.document import (
    DeviceRecord,
    Document,
    EngineRecord,
    Finding,
    InputRecord,
    ModelRecord,
    NodeRecord,
    NodeRunRecord,
    RunRecord,
    RunSummary,
    StageRecord,
    TensorRecord,
    make_single_stage,
    make_unused_lanes_finding,
    sort_findings,
)


def build_stage(
    name: str, purpose: str, before: Mapping[str, NodeRecord], after: Mapping[str, NodeRecord]
) -> StageRecord:
    """Return the stage that turns the nodes `before` into `after`, as an optional pass of unknown duration."""
    kept_ids = [node_id for node_id in before if node_id in after]
    return StageRecord(
        name=name,
        purpose=purpose,
        required=None,
        disabled=False,
        seconds=0.0,
        node_count=len(after),
        added=[node for node_id, node in after.items() if node_id not in before],
        changed=[after[node_id] for node_id in kept_ids if after[node_id] != before[node_id]],
        removed=[node_id for node_id in before if node_id not in after],
        order=None if list(after) == kept_ids else list(after),
        decisions=[],
    )


def build_saved_document(
    graph: EngineGraph, path: Path, engine: EngineRecord, device: DeviceRecord, stage_name: str, purpose: str
) -> Document:
    """Return the document of a graph that an engine saved at `path`. Its only stage is `stage_name`."""
    nodes = build_node_records(graph)
    run_record = build_run_record(graph, nodes)
    outputs = [node.name for node in graph.nodes if node.kind == "output"]
    return Document(
        model=ModelRecord(name=path.stem, path=str(path), inputs=run_record["inputs"], outputs=outputs, dims=[]),
        engine=engine,
        device=device,
        options=None,
        stages=[make_single_stage(stage_name, purpose, list(nodes.values()))],
        outcome=run_record,
        ceilings=None,
        notices=list(graph.notices),
    )


def build_run_record(graph: EngineGraph, nodes: Mapping[str, NodeRecord]) -> RunRecord:
    """Return the run of `graph`, whose records are `nodes`, without a latency."""
    pairs = list(zip(graph.nodes, nodes.values(), strict=True))
    copies = [_build_copy_finding(node, record) for node, record in pairs if node.copies]
    lane_findings = [
        finding for node, record in pairs if node.runs and (finding := _build_unused_lanes_finding(record))
    ]
    times = [node.time_us for node in graph.nodes if node.time_us is not None]
    has_unknown_copies = any(_may_copy(node, record) for node, record in pairs)
    summary: RunSummary = {
        "kernel_launches": sum(bool(node.runs) for node in graph.nodes),
        "copy_kernels": None if has_unknown_copies else len(copies),
        "bytes_copied": None if has_unknown_copies else _sum_known_sizes(finding["bytes"] for finding in copies),
        "host_nodes": None,
        "arena_bytes": graph.arena_bytes,
        "live_bytes_peak": max((node.live_bytes for node in graph.nodes if node.live_bytes is not None), default=None),
        "latency_ms": None,
        "kernel_time_ms": sum(times) / 1e3 if times else None,
    }
    return RunRecord(
        dims={},
        inputs=[
            InputRecord(name=node.name, dtype=tensor.dtype or "", shape=list(tensor.shape or ()))
            for node in graph.nodes
            if node.kind == "input"
            for tensor in node.outputs
        ],
        seeded=False,
        nodes={record["id"]: _build_node_run_record(node, record, nodes) for node, record in pairs},
        buffers=[],
        summary=summary,
        timing=None,
        findings=sort_findings([*copies, *lane_findings]),
    )


def _may_copy(node: EngineNode, record: NodeRecord) -> bool:
    """Whether the node is a data movement with no verdict, or a layer of which a file has only the name."""
    if record["category"] == "movement":
        return node.runs is None
    return record["category"] == "unknown" and not (node.inputs or node.outputs) and node.runs is not False


def _sum_known_sizes(sizes: Iterable[int | None]) -> int | None:
    """Return None if any size is unknown."""
    size_list = list(sizes)
    return None if None in size_list else sum(filter(None, size_list))


def _build_node_run_record(node: EngineNode, record: NodeRecord, nodes: Mapping[str, NodeRecord]) -> NodeRunRecord:
    run_record = NodeRunRecord(
        outputs=record["outputs"],
        in_place=record["in_place"],
        runs_on=record["runs_on"] or "nothing",
        kernel=record["kernel"],
        launches=int(bool(node.runs)),
        copies=node.copies,
        flops=None if node.runs and not node.copies else 0,
        bytes_moved=_count_accessed_bytes(record, node.copies, nodes) if node.runs else 0,
        start_us=node.start_us,
        time_us=node.time_us,
        spread_us=node.spread_us,
    )
    if node.live_bytes is not None:
        run_record["live_bytes"] = node.live_bytes
    return run_record


def _count_accessed_bytes(record: NodeRecord, copies: bool, nodes: Mapping[str, NodeRecord]) -> int | None:
    """Return None for a view, and for an op that may read only a part of its input."""
    if record["category"] in ("lookup", "shape", "control") or (record["category"] == "movement" and not copies):
        return None
    written_bytes = _sum_known_sizes(tensor["bytes"] for tensor in record["outputs"])
    if record["category"] == "movement":
        return written_bytes and 2 * written_bytes
    ports = zip(record["inputs"], record["ports"] or [0] * len(record["inputs"]), strict=True)
    return _sum_known_sizes([written_bytes, *(nodes[node_id]["outputs"][port]["bytes"] for node_id, port in ports)])


def _build_copy_finding(node: EngineNode, record: NodeRecord) -> Finding:
    verdict = record["in_place"]
    return Finding(
        node=record["id"],
        kind="reorder" if node.kind == "reorder" else "copy",
        time_us=node.time_us,
        bytes=_sum_known_sizes(tensor["bytes"] for tensor in record["outputs"]) if record["outputs"] else None,
        cause=verdict["reason"] if verdict else "The engine runs a kernel here, and does not say why.",
        blamed=verdict["blamed"] if verdict else [],
    )


def _build_unused_lanes_finding(record: NodeRecord) -> Finding | None:
    tensor: TensorRecord | None = next(iter(record["outputs"]), None)
    if not (tensor and tensor["blocks"] and tensor["bytes"] and any(tensor["pad_upper"] or ())):
        return None
    shape, unused_lanes = cast(list[int], tensor["shape"]), cast(list[int], tensor["pad_upper"])
    axis = next(axis for axis, count in enumerate(unused_lanes) if count)
    padded_count = math.prod(size + count for size, count in zip(shape, unused_lanes, strict=True))
    return make_unused_lanes_finding(
        record["id"],
        tensor["format"] or "",
        axis,
        shape[axis],
        unused_lanes[axis],
        tensor["bytes"] * padded_count // math.prod(shape),
    )
