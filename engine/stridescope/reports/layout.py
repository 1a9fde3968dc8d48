"""The layout report: the last stage of a document, merged with the run's measurements."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, cast

from stridescope.document import Document, NodeCost, NodeRecord, RunRecord, RunSummary, StageRecord, apply_stage

FORMAT_VERSION = 1


class ReportNode(NodeRecord, NodeCost):
    """A node at the run's shapes. The measured fields are None or zero where nothing ran."""


_NOT_RUN_COST = {
    "launches": 0, "copies": False, "flops": 0, "bytes_moved": 0, "start_us": None, "time_us": None, "spread_us": None,
}  # fmt: skip


def merge_run_record(nodes: Mapping[str, NodeRecord], run_record: RunRecord | None) -> dict[str, ReportNode]:
    measurements: Mapping[str, Any] = run_record["nodes"] if run_record else {}
    return {
        node_id: cast(ReportNode, {**node, **measurements.get(node_id, _NOT_RUN_COST)})
        for node_id, node in nodes.items()
    }


def replay_stages(stages: Iterable[StageRecord]) -> dict[str, NodeRecord]:
    initial_nodes: dict[str, NodeRecord] = {}
    return reduce(apply_stage, stages, initial_nodes)


def build_layout_report(document: Document) -> dict[str, Any]:
    """Return the JSON report of `document`, as described in docs/reports.md."""
    run_record = document["outcome"]
    nodes = merge_run_record(replay_stages(document["stages"]), run_record)
    return {
        "format_version": FORMAT_VERSION,
        "model": document["model"],
        "engine": document.get("engine"),
        "device": document["device"],
        "options": document["options"],
        "selection": {"after": None, "matching": None},
        "dims": run_record["dims"] if run_record else {},
        "inputs": run_record["inputs"] if run_record else [],
        "seeded": run_record["seeded"] if run_record else False,
        "summary": run_record["summary"] if run_record else dict.fromkeys(RunSummary.__annotations__),
        "timing": run_record["timing"] if run_record else None,
        "passes": [_build_pass_entry(stage) for stage in document["stages"]],
        "nodes": list(nodes.values()),
        "buffers": run_record["buffers"] if run_record else [],
        "findings": run_record["findings"] if run_record else [],
        "notices": document["notices"],
        **({"missing_outputs": missing_outputs} if (missing_outputs := get_missing_outputs(document)) else {}),
        **({"accuracy": document["accuracy"]} if "accuracy" in document else {}),
    }


def get_missing_outputs(document: Document) -> dict[str, str]:
    """Return the reason for each output that the document's run could not compute."""
    return document["outcome"].get("missing_outputs", {}) if document["outcome"] else {}


def _build_pass_entry(stage: StageRecord) -> dict[str, Any]:
    return {
        "name": stage["name"],
        "disabled": stage["disabled"],
        "seconds": stage["seconds"],
        "node_count": stage["node_count"],
        "added": [node["id"] for node in stage["added"]],
        "removed": stage["removed"],
        "changed": [node["id"] for node in stage["changed"]],
    }


def get_input_ports(node: NodeRecord) -> list[tuple[str, int]]:
    """Return the producer's id and output index for each input."""
    return list(zip(node["inputs"], node["ports"] or [0] * len(node["inputs"]), strict=True))


def get_origin_ids(node: NodeRecord) -> list[str]:
    return node["origin"] or [node["id"]]


def is_constant(node: NodeRecord) -> bool:
    return node["category"] == "constant"


def strip_weight_values(node: NodeRecord) -> NodeRecord:
    """Drop the values of a small float tensor, since comparisons ignore the values of larger weights too."""
    if is_constant(node) and "value" in node["attributes"] and node["outputs"]:
        tensor = node["outputs"][0]
        if "f" in (tensor["dtype"] or "") and any(size != 1 for size in tensor["shape"] or ()):
            return node | {"attributes": {}}
    return node
