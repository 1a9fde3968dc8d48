"""The object that `stridescope summary --json` prints, as described in docs/summary.md."""

from typing import TypedDict

from stridescope.document import MISSING_OUTPUT_OP, Document, EngineRecord, InputRecord
from stridescope.reports.findings import FindingGroup, group_findings
from stridescope.reports.summary.costs import OUTSIDE_BLOCKS, CostBreakdown, CostRow
from stridescope.reports.summary.memory import MemorySummary, summarize_memory


class BlockRow(CostRow):
    """The sums over all instances of one repeated block."""

    repeat_count: int
    differences: dict[str, str]
    """By instance label, how that instance differs from the others."""


class NodeProblem(TypedDict):
    node: str
    name: str
    op: str
    reason: str


class ModelSummary(TypedDict):
    """None means unknown."""

    name: str
    format: str | None
    producer: str | None
    opsets: dict[str, int] | None
    parameter_count: int | None
    weight_bytes: int | None
    engine: EngineRecord | None
    device: str | None
    precision: str | None
    inputs: list[InputRecord]
    dims: dict[str, int]
    latency_ms: float | None
    total: CostRow
    by_op: list[CostRow]
    by_dtype: list[CostRow]
    blocks: list[BlockRow]
    outside_blocks: CostRow
    memory: MemorySummary
    findings: list[FindingGroup] | None
    problems: list[NodeProblem]
    """The nodes that cannot run. If no node can, the rows describe the file's own ops."""


def build_summary(document: Document) -> ModelSummary:
    """Summarize a document that has at least the imported graph."""
    model, run, breakdown = document["model"], document["outcome"], CostBreakdown(document)
    assert model is not None
    file_record, total = model.get("file"), breakdown.sum_items("total", breakdown.items)
    items_by_block = breakdown.group_items("block")
    blocks = [
        BlockRow(
            **breakdown.sum_items(block.name, items_by_block.get(block.name, [])),
            repeat_count=block.repeat_count,
            differences={instance.label: instance.difference for instance in block.instances if instance.difference},
        )
        for block in breakdown.structure.blocks
    ]
    return ModelSummary(
        name=model["name"],
        format=file_record["format"] if file_record else None,
        producer=file_record["producer"] if file_record else None,
        opsets=file_record["opsets"] if file_record else None,
        parameter_count=total["parameter_count"],
        weight_bytes=total["weight_bytes"],
        engine=document.get("engine"),
        device=document["device"]["name"] if document["device"] else None,
        precision=document["options"]["precision"] if document["options"] else None,
        inputs=run["inputs"] if run else model["inputs"],
        dims=run["dims"] if run else {},
        latency_ms=run["summary"]["latency_ms"] if run else None,
        total=total,
        by_op=breakdown.build_rows("op"),
        by_dtype=breakdown.build_rows("dtype"),
        blocks=blocks,
        outside_blocks=breakdown.sum_items(OUTSIDE_BLOCKS, items_by_block.get(OUTSIDE_BLOCKS, [])),
        memory=summarize_memory(document),
        findings=group_findings(breakdown.nodes, run["findings"], breakdown.total_time_us) if run else None,
        problems=[
            NodeProblem(node=node_id, name=node["name"], op=node["op"], reason=node["problem"])
            for node_id, node in breakdown.nodes.items()
            if node["problem"] and node["op"] != MISSING_OUTPUT_OP
        ],
    )
