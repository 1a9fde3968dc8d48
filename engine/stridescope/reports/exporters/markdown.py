"""The layout report as Markdown, for a pull request."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from stridescope.reports import formatting
from stridescope.reports.columns import NODE_COLUMNS
from stridescope.reports.exporters.terminal import format_heading, format_matching_totals
from stridescope.reports.findings import FINDING_GROUP_COLUMNS, format_groups_total, group_report_findings
from stridescope.reports.layer_names import LayerNames
from stridescope.reports.layout import is_constant

# An underscore inside a word is not markup. The patterns for `#`, `@`, `:` and `www.` prevent GitHub's autolinks.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def escape_markup(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", formatting.escape_control_characters(text))


def format_table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *(map(escape_markup, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_collapsible_section(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def format_markdown_report(report: dict[str, Any]) -> str:
    title, *conditions = format_heading(report)
    conditions += format_matching_totals(report)
    if report["summary"]["kernel_launches"] is not None:
        conditions.append("; ".join(formatting.format_summary_items(report["summary"])))
    conditions += report["notices"]
    names = LayerNames.from_nodes(report["nodes"])
    nodes = [node for node in report["nodes"] if not is_constant(node)]
    conditions += [
        f"problem at {formatting.format_node_label(node)}: {node['problem']}" for node in nodes if node["problem"]
    ]
    parts = [f"## Layout of {escape_markup(title)}", "\n".join(f"- {escape_markup(line)}" for line in conditions)]
    if report["findings"]:
        finding_rows = (
            [
                names.format_label(finding["node"]),
                finding["kind"],
                formatting.format_cost(finding),
                names.expand_ids(finding["cause"]),
            ]
            for finding in report["findings"]
        )
        groups = group_report_findings(report)
        group_rows = ([column.format_cell(group) for column in FINDING_GROUP_COLUMNS] for group in groups)
        parts += [
            "### Findings",
            escape_markup(format_groups_total(groups)),
            format_table([column.title for column in FINDING_GROUP_COLUMNS], group_rows),
            format_collapsible_section("Every finding", format_table(("node", "kind", "cost", "cause"), finding_rows)),
        ]
    rows = (
        [
            *(column.format_cell(node) for column in NODE_COLUMNS),
            names.expand_ids(node["in_place"]["reason"]) if node["in_place"] else "",
        ]
        for node in nodes
    )
    titles = [*(column.title for column in NODE_COLUMNS), "reason"]
    parts.append(format_collapsible_section(formatting.format_count(len(nodes), "node"), format_table(titles, rows)))
    parts.append(
        format_collapsible_section("Passes", format_table(PASS_TITLES, map(format_pass_cells, report["passes"])))
    )
    return "\n\n".join(filter(None, parts)) + "\n"


PASS_TITLES = ("pass", "nodes", "added", "removed", "changed", "time")


def format_pass_cells(entry: dict[str, Any]) -> list[str]:
    counts = (f"{len(entry[change]):,}" if entry[change] else "" for change in PASS_TITLES[2:5])
    time = "off" if entry["disabled"] else formatting.format_microseconds(entry["seconds"] * 1e6 or None)
    return [entry["name"], f"{entry['node_count']:,}", *counts, time]
