"""Descriptions and change counts of passes."""

from stridescope.document import StageRecord
from stridescope.reports.formatting import format_microseconds
from stridescope_inspector.models.markup import render_paragraph, render_text
from stridescope_inspector.models.selection import has_changes


def format_node_delta(stages: list[StageRecord], index: int) -> str:
    """Format the node count of the import stage, or a pass's change of it, or else its number of changed nodes."""
    stage = stages[index]
    if not index:
        return f"{stage['node_count']:,}"
    if delta := stage["node_count"] - stages[index - 1]["node_count"]:
        return f"{delta:+,}".replace("-", "−")
    changed_count = len(stage["changed"]) + len(stage["added"])
    return f"Δ{changed_count:,}" if changed_count else "off" if stage["disabled"] else "–"


def format_change_counts(stage: StageRecord) -> str:
    if not has_changes(stage):
        return "Disabled." if stage["disabled"] else "Changed no node."
    counts = {"added": len(stage["added"]), "removed": len(stage["removed"]), "changed": len(stage["changed"])}
    summary = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
    return f"{summary}; {stage['node_count']:,} in total."


def format_duration(stage: StageRecord) -> str:
    return f"Took {format_microseconds(stage['seconds'] * 1e6)}." if stage["seconds"] else ""


def format_requirement(stage: StageRecord) -> str:
    return f"Required: {stage['required']}" if stage["required"] else ""


def render_description(stage: StageRecord) -> str:
    requirement = render_paragraph(render_text(format_requirement(stage), "muted")) if stage["required"] else ""
    return (
        render_paragraph(render_text(stage["purpose"]), render_text(format_duration(stage), "muted"))
        + render_paragraph(f"<b>{render_text(format_change_counts(stage))}</b>")
        + requirement
    )
