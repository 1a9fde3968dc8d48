"""The HTML report: one self-contained file. Its script displays the data computed here, and derives nothing."""

import base64
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jinja2
import msgspec

from stridescope.document import Document, Finding
from stridescope.reports import formatting
from stridescope.reports.columns import NODE_COLUMNS, Column
from stridescope.reports.exporters import markdown
from stridescope.reports.exporters.terminal import format_heading
from stridescope.reports.filtering import PADDING_PATTERN
from stridescope.reports.findings import FindingGroup, format_group_cost, group_findings
from stridescope.reports.layer_names import LayerNames
from stridescope.reports.layout import ReportNode, get_origin_ids, is_constant
from stridescope.reports.totals import get_total_time_us
from stridescope_inspector.exports.html_accuracy import build_accuracy_section, render_node_accuracy
from stridescope_inspector.exports.html_buffers import BufferMapPool
from stridescope_inspector.exports.html_links import NodeLinks, format_href
from stridescope_inspector.exports.image import GraphImage, build_graph_css, load_theme_colors
from stridescope_inspector.models import details, markup, passes, plots
from stridescope_inspector.models.buffer import USAGE_COLORS, USAGE_LABELS, AddressUsage
from stridescope_resources import ROOT

_TEMPLATE_DIRECTORY = ROOT / "report"
_SCRIPT_NAMES = ("common", "table", "graph", "canvases", "accuracy", "selection")
"""The files of report/scripts, in the order in which they are concatenated."""
_VERIFICATION_FAILURE_PREFIX = "verification failed: "
_CSS_CLASSES_BY_COLUMN = {"op": "wide", "in place": "wide", "shape": "wide"}


def render_html_report(document: Document, report: dict[str, Any], image: GraphImage) -> str:
    snapshot, scene, nodes = image.snapshot, image.scene, report["nodes"]
    buffer_maps, memory_map = BufferMapPool(snapshot), plots.MemoryMapModel(snapshot)
    history, links = _HistoryIndex(document), NodeLinks(document, snapshot, nodes)
    reported_ids = {node["id"] for node in nodes}
    arena_bytes = max((mark.top for mark in memory_map.marks), default=0)
    table_data = {
        "columns": [{"title": column.title, "className": _get_css_class(column)} for column in NODE_COLUMNS],
        "nodes": [_build_node_row(node, links.layer_names) for node in nodes],
        "totalTimeUs": get_total_time_us(report),
        "paddingPattern": PADDING_PATTERN,
        "memory": {
            "marks": [mark for mark in memory_map.marks if mark.node in reported_ids],
            "liveBytes": memory_map.live_bytes,
            "arenaBytes": arena_bytes,
        },
    }
    graph_data = {
        "size": [scene.width, scene.height],
        "elements": list(image.iterate_elements()),
        "boxNodes": scene.nodes,
        "nodeRects": {node: scene.get_rect(box) for node, box in scene.box_by_node.items()},
    }
    source_nodes = {node["id"]: node for node in document["stages"][0]["added"]}
    details_data = {
        "nodes": [
            [
                render_node_accuracy(snapshot.accuracy, node)
                + links.convert_links(
                    details.render_details(node, snapshot, {}, None, source_nodes, has_policies=False)
                ),
                links.convert_links(history.render_history(node)),
                buffer_maps.get_index(node),
            ]
            for node in nodes
        ],
        "aliases": links.aliases,
        "bufferMaps": buffer_maps.encoded_maps,
        "usageColors": [USAGE_COLORS[usage] for usage in AddressUsage],
    }
    script = "\n".join(
        (_TEMPLATE_DIRECTORY / "scripts" / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPT_NAMES
    )
    light_colors = load_theme_colors("light")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: formatting.escape_control_characters(value) if type(value) is str else value,
    )
    verification = document["checks"]["verification"] if "checks" in document else None
    failures = [notice for notice in report["notices"] if notice.startswith(_VERIFICATION_FAILURE_PREFIX)]
    return environment.get_template("page.html").render(
        report=report,
        heading=format_heading(report),
        notices=[notice for notice in report["notices"] if notice not in failures],
        verification_failures=[failure.removeprefix(_VERIFICATION_FAILURE_PREFIX) for failure in failures],
        first_bad_node=verification and verification["first_bad_node"],
        formatting=formatting,
        accuracy=build_accuracy_section(snapshot, reported_ids),
        tiles=formatting.format_summary_items(report["summary"]) if document["outcome"] else [],
        time_breakdown=plots.format_time_breakdown(report["timing"]).splitlines() if report["timing"] else [],
        finding_groups=_build_finding_groups(report, snapshot.nodes),
        format_group_cost=format_group_cost,
        findings_caption=_format_findings_caption(report),
        problems=[node for node in nodes if node["problem"]],
        pass_titles=markdown.PASS_TITLES,
        passes=_build_pass_rows(document, report),
        legend=image.appearance.color_scheme.legend,
        usage_legend=[(USAGE_COLORS[usage], USAGE_LABELS[usage]) for usage in AddressUsage],
        arena_size=formatting.format_bytes(arena_bytes or None),
        render_node_link=links.render_link,
        expand_ids=links.layer_names.expand_ids,
        themes={"light": light_colors, "dark": load_theme_colors("dark")},
        graph_style=build_graph_css({name: f"var(--{name})" for name in light_colors}),
        # With "<" escaped, the data cannot close its script element.
        table_data=msgspec.json.encode(table_data).decode().replace("<", "\\u003c"),
        compressed_data={"graph": _compress_json(graph_data), "details": _compress_json(details_data)},
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _compress_json(content: object) -> str:
    return base64.b64encode(zlib.compress(msgspec.json.encode(content), 2)).decode()


def _get_css_class(column: Column[ReportNode]) -> str:
    return "number" if column.is_numeric else _CSS_CLASSES_BY_COLUMN.get(column.title, "")


def _build_node_row(node: ReportNode, layer_names: LayerNames) -> dict[str, Any]:
    reason = node["in_place"]["reason"] if node["in_place"] else ""
    cells = [column.format_cell(node) for column in NODE_COLUMNS]
    return {
        "id": node["id"],
        "href": format_href(node["id"]),
        "cells": list(map(formatting.escape_control_characters, cells)),
        "sortKeys": [column.sort_key and column.sort_key(node) for column in NODE_COLUMNS],
        "subtitle": formatting.escape_control_characters(f"{formatting.format_op(node)} · {node['id']}"),
        "reason": formatting.escape_control_characters(layer_names.expand_ids(node["problem"] or reason)),
        "timeUs": node["time_us"],
        "copies": node["copies"],
        "isConstant": is_constant(node),
    }


def _build_finding_groups(
    report: dict[str, Any], nodes: Mapping[str, ReportNode]
) -> list[tuple[FindingGroup, list[Finding]]]:
    findings = {(finding["kind"], finding["node"]): finding for finding in report["findings"]}
    return [
        (group, [findings[group["kind"], node_id] for node_id in group["nodes"]])
        for group in group_findings(nodes, report["findings"], get_total_time_us(report))
    ]


def _format_findings_caption(report: dict[str, Any]) -> str:
    """Relate the findings, which count nodes, to the summary's copies, which count kernel launches."""
    caption = f"{formatting.format_count(len(report['findings']), 'finding')}, grouped by cause."
    launch_counts = [node["launches"] for node in report["nodes"] if node["copies"]]
    if launch_counts:
        launches = formatting.format_count(sum(launch_counts), "copy kernel")
        caption += f" {formatting.format_count(len(launch_counts), 'node copies', 'nodes copy')} data, in {launches}"
        if multi_launch_count := sum(count > 1 for count in launch_counts):
            caption += f": {formatting.format_count(multi_launch_count, 'node launches', 'nodes launch')} one per input"
        caption += "."
    return caption


def _build_pass_rows(document: Document, report: dict[str, Any]) -> list[tuple[list[str], str]]:
    descriptions = {
        stage["name"]: f"{stage['purpose']} {passes.format_requirement(stage)}" for stage in document["stages"]
    }
    return [(markdown.format_pass_cells(entry), descriptions.get(entry["name"], "")) for entry in report["passes"]]


class _HistoryIndex:
    """The additions and decisions of each pass, indexed by node id."""

    def __init__(self, document: Document) -> None:
        self._names = [stage["name"] for stage in document["stages"]]
        self._events: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        rendered_decisions: dict[tuple[str, ...], str] = {}
        for index, stage in enumerate(document["stages"]):
            for record in stage["decisions"]:
                key = record["verdict"], record["rule"], record["reason"], *record["blamed"]
                rendered_decisions[key] = rendered_decisions.get(key) or details.render_decision(record)
                self._events[record["node"]].append((index, rendered_decisions[key]))
            for node in stage["added"]:
                label = f"{node['op']} {formatting.format_node_label(node)}"
                self._events[node["id"]].append((index, markup.render_paragraph(markup.render_text(label))))

    def render_history(self, node: ReportNode) -> str:
        by_stage = defaultdict(list)
        for node_id in dict.fromkeys([*get_origin_ids(node), node["id"]]):
            for index, entry in self._events.get(node_id, ()):
                by_stage[index].append(entry)
        return "".join(markup.render_section(self._names[index], *by_stage[index]) for index in sorted(by_stage))
