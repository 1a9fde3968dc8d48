"""Findings grouped by cause, with each group's total cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from stridescope.document import Finding
from stridescope.reports import formatting
from stridescope.reports.columns import Column, create_numeric_column
from stridescope.reports.layer_names import expand_node_ids
from stridescope.reports.layout import ReportNode
from stridescope.reports.totals import compute_share, format_share, get_total_time_us, sum_known


class FindingGroup(TypedDict):
    title: str
    kind: str
    op: str
    rule: str | None
    """The in-place rule that made these nodes copy."""
    cause: str
    """The cause of the costliest finding. The others differ in their nodes and sizes."""
    count: int
    time_us: float | None
    bytes: int | None
    latency_share: float | None
    """From 0 to 1."""
    nodes: list[str]
    """In descending order of cost."""
    first_name: str
    """The name in the file of the first of `nodes`."""


FINDING_GROUP_COLUMNS: tuple[Column[FindingGroup], ...] = (
    Column("cause", lambda group: group["title"]),
    create_numeric_column("count", "count", "{:,}".format),
    create_numeric_column("time", "time_us", formatting.format_microseconds),
    create_numeric_column("share", "latency_share", format_share),
    create_numeric_column("bytes", "bytes", formatting.format_bytes),
    Column("costliest node", lambda group: group["first_name"]),
    Column("reason", lambda group: group["cause"]),
)


class _GroupKey(NamedTuple):
    kind: str
    op: str
    rule: str | None
    title: str


def group_findings(
    nodes: Mapping[str, ReportNode], findings: Iterable[Finding], total_time_us: float | None
) -> list[FindingGroup]:
    """Return a group for each cause, in descending order of cost.

    Args:
        nodes: The final plan by node id. It may be filtered, if `findings` is too.
        findings: The findings, in descending order of cost.
        total_time_us: The result of `get_total_time_us`.
    """
    findings_by_key: defaultdict[_GroupKey, list[Finding]] = defaultdict(list)
    for finding in findings:
        findings_by_key[_get_group_key(finding, nodes)].append(finding)
    groups = []
    for key, members in findings_by_key.items():
        time_us, first_id = sum_known(finding["time_us"] for finding in members), members[0]["node"]
        group = FindingGroup(
            title=key.title,
            kind=key.kind,
            op=key.op,
            rule=key.rule,
            cause=expand_node_ids(members[0]["cause"], nodes),
            count=len(members),
            time_us=time_us,
            bytes=sum_known(finding["bytes"] for finding in members),
            latency_share=compute_share(time_us, total_time_us),
            nodes=[finding["node"] for finding in members],
            first_name=formatting.get_layer_name(nodes[first_id]) if first_id in nodes else first_id,
        )
        groups.append(group)
    return sorted(groups, key=lambda group: (-(group["time_us"] or 0), -(group["bytes"] or 0), -group["count"]))


def group_report_findings(report: Mapping[str, Any]) -> list[FindingGroup]:
    """Group the findings of a layout report."""
    nodes = {node["id"]: node for node in report["nodes"]}
    return group_findings(nodes, report["findings"], get_total_time_us(report))


def _get_group_key(finding: Finding, nodes: Mapping[str, ReportNode]) -> _GroupKey:
    kind, node = finding["kind"], nodes.get(finding["node"])
    if node is None:
        return _GroupKey(kind, "", None, kind)
    op, rule = node["op"], node["in_place"]["rule"] or None if node["in_place"] else None
    if kind == "host":
        return _GroupKey(kind, op, None, f"{op} runs on the host")
    if kind == "block-lanes":
        return _GroupKey(kind, "", None, f"unused lanes in {_get_output_field(node, 'format')}")
    if kind == "reorder" and (change := _describe_conversion(node, nodes)):
        return _GroupKey(kind, op, rule, f"{op} {change}: {rule}" if rule else f"{op} {change}")
    return _GroupKey(kind, op, rule, f"{op} copies: {rule}" if rule else f"{op} copies")


def _describe_conversion(reorder: ReportNode, nodes: Mapping[str, ReportNode]) -> str:
    source = nodes.get(reorder["inputs"][0]) if reorder["inputs"] else None
    if source is None:
        return ""
    for field in ("format", "dtype"):
        before, after = _get_output_field(source, field), _get_output_field(reorder, field)
        if before and after and before != after:
            return f"from {before} to {after}"
    return ""


def _get_output_field(node: ReportNode, field: str) -> str:
    return str(node["outputs"][0].get(field) or "") if node["outputs"] else ""


def format_group_cost(group: FindingGroup) -> str:
    """Return the group's known costs, as in "1.20 ms, 3.4% of the run, 2.21 MB"."""
    share = format_share(group["latency_share"])
    items = (
        formatting.format_microseconds(group["time_us"]),
        share and f"{share} of the run",
        formatting.format_bytes(group["bytes"]),
    )
    return ", ".join(filter(None, items)) or "cost unknown"


def format_groups_total(groups: Sequence[FindingGroup]) -> str:
    """Return the number of findings and of causes in `groups`, and their total cost."""
    if not groups:
        return "0 findings"
    total = groups[0] | {
        "time_us": sum_known(group["time_us"] for group in groups),
        "latency_share": sum_known(group["latency_share"] for group in groups),
        "bytes": sum_known(group["bytes"] for group in groups),
    }
    findings = formatting.format_count(sum(group["count"] for group in groups), "finding")
    causes = formatting.format_count(len({group["title"] for group in groups}), "cause")
    return f"{findings} with {causes}: {format_group_cost(total)}"


def format_finding_lines(groups: Sequence[FindingGroup], max_count: int | None = None) -> list[str]:
    """Return the total, and a line for each of the first `max_count` groups."""
    lines = [
        f"{group['count']:,} × {group['title']} ({format_group_cost(group)})."
        f" At {group['first_name']}: {group['cause']}"
        for group in groups[:max_count]
    ]
    return [format_groups_total(groups), *lines] if groups else []
