"""The layout report as text that fits a terminal."""

import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from stridescope.reports import formatting
from stridescope.reports.columns import NODE_COLUMNS, Column
from stridescope.reports.findings import format_finding_lines, group_report_findings
from stridescope.reports.layout import is_constant
from stridescope.reports.totals import compute_totals, format_totals, get_total_time_us

_COLUMN_GAP = "  "
_MIN_COLUMN_WIDTHS = {
    "kernel": 24,
    "node": 20,
    "name": 20,
    "format": 13,
    "dtype": 13,
    "shape": 11,
    "padding": 9,
    "op": 9,
}
"""Each but the first column is dropped, in this order, if it would truncate cells to fewer characters than this."""
_MAX_CAUSE_COUNT = 5


def format_terminal_report(report: dict[str, Any], width: int) -> str:
    nodes = [node for node in report["nodes"] if not is_constant(node)]
    columns = {
        column.title: [formatting.escape_control_characters(column.format_cell(node)) for node in nodes]
        for column in NODE_COLUMNS
    }
    if columns["node"] == columns["name"]:
        del columns["node"]
    footer_lines = [f"{formatting.format_node_label(node)}: {node['problem']}" for node in nodes if node["problem"]]
    footer_lines += format_finding_lines(group_report_findings(report), _MAX_CAUSE_COUNT)
    footer_lines += format_matching_totals(report)
    if report["summary"]["kernel_launches"] is not None:
        footer_lines.append("   ".join(formatting.format_summary_items(report["summary"])))
    rows = format_table({title: cells for title, cells in columns.items() if any(cells)}, width, right_aligned={"time"})
    return "\n".join([*wrap_lines(format_heading(report), width), "", *rows, "", *wrap_lines(footer_lines, width)])


def format_heading(report: dict[str, Any]) -> list[str]:
    """Return lines that name the model, device, options and inputs, and the report's pass and filter."""
    device, options = report["device"], report["options"]
    engine = report.get("engine")
    lines = [report["model"]["name"] + (f" on {formatting.format_device(device, engine)}" if device else "")]
    if options:
        lines[0] += f", {formatting.format_options(options, engine)}"
        changes = [*options["overrides"], *(f"edited kernel at {node}" for node in options["edited_kernels"])]
        if changes:
            lines.append(f"overrides: {'; '.join(changes)}")
    if report["inputs"]:
        shapes = ", ".join(
            f"{model_input['name']} {formatting.format_shape(model_input['shape'])}" for model_input in report["inputs"]
        )
        lines.append(f"{'random inputs' if report['seeded'] else 'inputs'}: {shapes}")
    if report["dims"]:
        lines.append(f"dynamic dims: {formatting.format_dims(report['dims'])}")
    if after := report["selection"]["after"]:
        lines.append(f"after the pass {after}")
    if matching := report["selection"]["matching"]:
        lines.append(f"only nodes that match {matching}; the last totals are of the whole model")
    return lines


def format_matching_totals(report: dict[str, Any]) -> list[str]:
    """Return a line with the totals of the nodes that a filtered report keeps, or no line if it is not filtered."""
    if not report["selection"]["matching"]:
        return []
    nodes = [node for node in report["nodes"] if not is_constant(node)]
    totals = format_totals(compute_totals(nodes), get_total_time_us(report))
    return [": ".join(filter(None, (formatting.format_count(len(nodes), "matching node"), totals)))]


def wrap_lines(lines: Sequence[str], width: int) -> list[str]:
    return [
        part
        for line in lines
        for part in textwrap.wrap(formatting.escape_control_characters(line), width, subsequent_indent=_COLUMN_GAP)
    ]


def format_columns[Row](columns: Sequence[Column[Row]], rows: Sequence[Row], width: int) -> list[str]:
    """Return `rows` as a table in which numbers are right-aligned. Only the other columns are truncated to fit."""
    cells = {
        column.title: [formatting.escape_control_characters(column.format_cell(row)) for row in rows]
        for column in columns
    }
    numeric_titles = {column.title for column in columns if column.is_numeric}
    max_number_width = max(len(cell) for title in numeric_titles for cell in (title, *cells[title]))
    # A truncated number would be wrong, so a narrow terminal wraps the lines instead.
    min_width = sum(min(max(map(len, [title, *cells[title]])), max_number_width) + len(_COLUMN_GAP) for title in cells)
    return format_table(cells, max(width, min_width), numeric_titles)


def format_table(columns: dict[str, list[str]], width: int, right_aligned: Collection[str] = ()) -> list[str]:
    """Return lines of at most `width` cells. Wide columns are truncated first, then optional ones are dropped."""
    widths = {title: max(map(cell_len, [title, *cells])) for title, cells in columns.items()}

    def compute_table_width(limit: int) -> int:
        return sum(min(size, limit) for size in widths.values()) + len(_COLUMN_GAP) * (len(widths) - 1)

    for title, min_width in _MIN_COLUMN_WIDTHS.items():
        if title != next(iter(columns), None) and compute_table_width(min_width) > width:
            widths.pop(title, None)
    limit = next((limit for limit in range(width, 1, -1) if compute_table_width(limit) <= width), 1)
    fitted_columns = [
        [
            _fit_cell(cell, min(size, limit), title in right_aligned, title in ("node", "name", "layer"))
            for cell in (title, *columns[title])
        ]
        for title, size in widths.items()
    ]
    return [_COLUMN_GAP.join(row).rstrip() for row in zip(*fitted_columns, strict=True)]


def _fit_cell(cell: str, width: int, is_right_aligned: bool, truncates_start: bool) -> str:
    padding = width - cell_len(cell)
    if padding >= 0:
        return " " * padding + cell if is_right_aligned else cell + " " * padding
    # Ids and scoped names differ at their ends.
    return "…" + set_cell_size(cell[::-1], width - 1)[::-1] if truncates_start else set_cell_size(cell, width - 1) + "…"
