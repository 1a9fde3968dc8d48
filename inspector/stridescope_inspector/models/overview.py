"""The model summary, shown while no node is selected."""

from collections.abc import Mapping

from stridescope.document import RunRecord
from stridescope.reports import formatting
from stridescope.reports.findings import group_findings
from stridescope.reports.layout import ReportNode
from stridescope_inspector.models.file_pages import render_file_declarations, render_file_properties
from stridescope_inspector.models.markup import (
    render_link,
    render_paragraph,
    render_properties,
    render_section,
    render_text,
)
from stridescope_inspector.models.selection import SelectionModel

_MAX_ROW_COUNT = 5


def render_overview(selection: SelectionModel) -> str:
    document = selection.inspection.document
    model, run_record, device = document["model"], document["outcome"], document["device"]
    if not model:
        return ""
    input_lines = []
    for record in run_record["inputs"] if run_record else model["inputs"]:
        tensor_type = f"{record['dtype']} {formatting.format_shape(record['shape'])}"
        input_lines.append(f"{render_text(record['name'])} {render_text(tensor_type, 'muted')}")
    dims = formatting.format_dims(run_record["dims"]) if run_record and run_record["dims"] else ""
    input_title = ("Random inputs" if run_record["seeded"] else "Given inputs") if run_record else "Inputs"
    file_record = model.get("file")
    sections = [render_file_properties(file_record)] if file_record else []
    if run_record or not file_record:
        sections.append(
            render_section(input_title, _render_truncated_list(input_lines), render_paragraph(render_text(dims)))
        )
    if not file_record:
        sections.append(render_section("Outputs", _render_truncated_list(list(map(render_text, model["outputs"])))))
    if device:
        description = render_paragraph(render_text(device["name"]), "<br>", render_text(device["driver"], "muted"))
        sections.append(render_section("Device", description))
    if run_record:
        plan_nodes = selection.get_snapshot(selection.last_index).nodes
        sections += [_render_slowest_nodes(run_record), _render_findings(run_record, plan_nodes)]
    if file_record:
        sections.append(render_file_declarations(file_record, selection))
    return "".join(sections)


def _render_truncated_list(lines: list[str]) -> str:
    if len(lines) > _MAX_ROW_COUNT:
        lines = [*lines[:_MAX_ROW_COUNT], render_text(f"and {len(lines) - _MAX_ROW_COUNT:,} more", "muted")]
    return render_paragraph("<br>".join(lines))


def _render_slowest_nodes(run_record: RunRecord) -> str:
    times = [(node["time_us"], node_id) for node_id, node in run_record["nodes"].items() if node["time_us"]]
    slowest = sorted(times, reverse=True)[:_MAX_ROW_COUNT]
    rows = [(formatting.format_microseconds(time), render_link("node", node_id)) for time, node_id in slowest]
    return render_section("Slowest nodes", render_properties(rows))


def _render_findings(run_record: RunRecord, plan_nodes: Mapping[str, ReportNode]) -> str:
    rows = [
        (
            formatting.format_cost(group),
            render_link("node", group["nodes"][0], f"{group['count']:,} × {group['title']}"),
        )
        for group in group_findings(plan_nodes, run_record["findings"], None)[:_MAX_ROW_COUNT]
    ]
    return render_section("Most expensive findings", render_properties(rows))
