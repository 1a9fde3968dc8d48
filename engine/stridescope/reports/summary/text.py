"""The summary's columns, which the window shares, and the summary as terminal text."""

from collections.abc import Callable, Sequence
from typing import Any

from stridescope.reports import formatting
from stridescope.reports.columns import Column, create_numeric_column
from stridescope.reports.exporters.terminal import format_columns, wrap_lines
from stridescope.reports.findings import format_finding_lines
from stridescope.reports.summary.builder import ModelSummary
from stridescope.reports.summary.costs import CostRow, Metric
from stridescope.reports.summary.memory import format_memory_parts
from stridescope.reports.totals import format_quantity, format_share

METRIC_FORMATS: dict[Metric, tuple[str, Callable[[Any], str]]] = {
    "time_us": ("time", formatting.format_microseconds),
    "flops": ("FLOPs", format_quantity),
    "bytes_moved": ("bytes moved", formatting.format_bytes),
    "parameter_count": ("parameters", format_quantity),
    "weight_bytes": ("weight bytes", formatting.format_bytes),
}
"""The title and the formatter of each metric."""
_MAX_PROBLEM_COUNT = 10
_METRIC_COLUMNS = [
    create_numeric_column(title, metric, format_value) for metric, (title, format_value) in METRIC_FORMATS.items()
]
COST_COLUMNS: tuple[Column[CostRow], ...] = (
    create_numeric_column("nodes", "node_count", "{:,}".format),
    _METRIC_COLUMNS[0],
    create_numeric_column("share", "latency_share", format_share),
    *_METRIC_COLUMNS[1:],
)


def format_file_facts(summary: ModelSummary) -> str:
    opsets = ", ".join(f"{domain} {version}" for domain, version in (summary["opsets"] or {}).items())
    producer = summary["producer"] or "unknown"
    return "; ".join(filter(None, (summary["format"], f"producer {producer}", f"opsets {opsets or 'unknown'}")))


def format_model_size(total: CostRow) -> str:
    """Return the parameter count and the stored size of the weights."""
    if total["parameter_count"] is None:
        return "parameters unknown"
    size = formatting.format_bytes(total["weight_bytes"]) or "size unknown"
    return f"{formatting.format_count(total['parameter_count'], 'parameter')} ({size} in the file)"


def format_row_totals(row: CostRow) -> str:
    """Return a row's node count and its known, nonzero costs as one line."""
    cells = {column.title: text for column in COST_COLUMNS if (text := column.format_cell(row)) not in ("0", "unknown")}
    if "time" in cells and "share" in cells:
        cells["time"] += f" ({cells['share']} of the run)"
    units = {"time": "", "FLOPs": " FLOPs", "bytes moved": " moved", "parameters": " parameters"}
    items = [cells[title] + unit for title, unit in units.items() if title in cells]
    return ": ".join(filter(None, (formatting.format_count(row["node_count"], "node"), ", ".join(items))))


def format_summary(summary: ModelSummary, width: int) -> str:
    """Return the summary as text whose lines have at most `width` cells."""
    engine = summary["engine"] and f"engine {summary['engine']['name']}"
    conditions = [engine, summary["device"], summary["precision"], formatting.format_dims(summary["dims"])]
    latency = summary["latency_ms"]
    heading = [
        f"{summary['name']}: {format_file_facts(summary)}",
        format_model_size(summary["total"]),
        f"memory: {', '.join(format_memory_parts(summary['memory']))}",
        f"latency {'unknown' if latency is None else formatting.format_milliseconds(latency)}"
        + (f" ({'; '.join(filter(None, conditions))})" if summary["findings"] is not None and any(conditions) else ""),
    ]
    sections = [wrap_lines(heading, width), _format_rows("op", [*summary["by_op"], summary["total"]], width)]
    if summary["blocks"]:
        block_rows: list[Any] = [row | {"name": f"{row['name']} ×{row['repeat_count']}"} for row in summary["blocks"]]
        sections.append(_format_rows("block (inferred)", [*block_rows, summary["outside_blocks"]], width))
    sections.append(_format_rows("dtype", summary["by_dtype"], width))
    sections.append(wrap_lines(format_finding_lines(summary["findings"] or []), width))
    sections.append(wrap_lines(_format_problems(summary), width))
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_rows(title: str, rows: Sequence[CostRow], width: int) -> list[str]:
    return format_columns([Column(title, lambda row: row["name"]), *COST_COLUMNS], rows, width)


def _format_problems(summary: ModelSummary) -> list[str]:
    problems = summary["problems"]
    lines = [
        f"{problem['op']} node {problem['name'] or problem['node']} cannot run: {problem['reason']}"
        for problem in problems[:_MAX_PROBLEM_COUNT]
    ]
    return lines + [f"and {len(problems) - len(lines):,} more"] * (len(problems) > len(lines))
