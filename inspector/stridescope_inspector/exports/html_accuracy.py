"""The accuracy section of the HTML report, and each node's part of it."""

import html
import math
from typing import Any

from stridescope.reports.accuracy import tables
from stridescope.reports.accuracy.node_errors import NodeErrorIndex
from stridescope.reports.layout import ReportNode
from stridescope_inspector.exports.html_links import format_href
from stridescope_inspector.models import accuracy_charts, markup
from stridescope_inspector.models.accuracy import build_tables, choose_main_tensor, find_node_id
from stridescope_inspector.models.snapshot import Snapshot

_PLOT_SIZE = 900, 240
_SIDEBAR_CHART_WIDTH = 340
_OPEN_TABLES = ("Sensitivity", "Causes", "Outputs")


def _get_css_color(name: str) -> str:
    return f"var(--{name})"


def render_node_accuracy(index: NodeErrorIndex | None, node: ReportNode) -> str:
    """Return a disclosure for each of the node's tensors. Only that of the noisiest quantizer is open."""
    if index is None or not (tensors := index.list_node_tensors(node)):
        return ""
    open_tensor, parts = choose_main_tensor(tensors), []
    for tensor in tensors:
        summary = markup.render_text(f"{tables.format_db(tensor['sqnr_db'])}: {tensor['name']}")
        charts = "".join(accuracy_charts.render_tensor_charts(tensor, _SIDEBAR_CHART_WIDTH, _get_css_color))
        content = f"<summary>{summary}</summary>{charts}{accuracy_charts.render_tensor_details(index, tensor)}"
        parts.append(f"<details{' open' if tensor is open_tensor else ''}>{content}</details>")
    return markup.render_section("Error", *parts)


def build_accuracy_section(snapshot: Snapshot, reported_ids: set[str]) -> dict[str, Any] | None:
    """Return the variables of accuracy.html."""
    if (index := snapshot.accuracy) is None:
        return None
    report = index.report

    def get_href(row: Any) -> str | None:
        node_id = find_node_id(index, index.find_row_tensor(row), snapshot)
        return format_href(node_id) if node_id and node_id in reported_ids else None

    return {
        "verdict": tables.format_verdict(report),
        "lines": [
            *tables.format_heading(report),
            *report["notices"],
            *(tables.format_fix(report["fix"], report["min_sqnr_db"]) if report["fix"] else ()),
            *([tables.format_runtime_summary(report["runtime"])] if report["runtime"] else ()),
        ],
        "exclusion_lists": tables.format_exclusion_lists(report),
        "plot": _render_sqnr_plot(index, snapshot),
        "tables": [
            (title, title in _OPEN_TABLES, table.columns, [(get_href(row), row) for row in table.rows])
            for title, table in build_tables(report).items()
        ],
    }


def _render_sqnr_plot(index: NodeErrorIndex, snapshot: Snapshot) -> str:
    accumulated, local = accuracy_charts.build_sqnr_marks(index, snapshot)
    if not accumulated:
        return ""
    heights = [mark.top for mark in (*accumulated, *local)]
    step = 10 if max(heights) - min(heights) < 80 else 20
    low, high = step * math.floor(min(heights) / step), step * (math.floor(max(heights) / step) + 1)
    last_position = len(index.report["tensors"]) - 1
    chart = accuracy_charts.SvgChart(_PLOT_SIZE, (0, last_position), (low, high), _get_css_color, left_margin=50)
    for tick in range(low, high + 1, step):
        chart.add_path([(0, tick), (last_position, tick)], "border")
        chart.add_text(chart.left - 6, chart.map_point(0, tick)[1] + 4, f"{tick} dB", "end")
    chart.add_path([(mark.left, mark.top) for mark in accumulated], accuracy_charts.ACCUMULATED_COLOR)
    for marks, shape in ((accumulated, "m-2.5 0a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0-5 0"), (local, "m-4 -3h8l-4 7z")):
        for mark in marks:
            x, y = chart.map_point(mark.left, mark.top)
            title = f"<title>{markup.render_text(mark.description)}</title>"
            attributes = f'fill="{_get_css_color(mark.color)}" data-node="{html.escape(mark.node)}"'
            chart.elements.append(f'<path d="M{x:g} {y:g}{shape}" {attributes}>{title}</path>')
    chart.add_legend(*accuracy_charts.SQNR_LEGEND)
    chart.add_axis("0", "tensors in execution order", str(last_position))
    return chart.render_svg("SQNR by execution order")
