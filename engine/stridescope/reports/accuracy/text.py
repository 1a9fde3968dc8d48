"""An accuracy analysis as terminal text and as CSV."""

import csv
import io
from collections.abc import Iterator, Mapping
from typing import Any

from stridescope.accuracy_records import AccuracyReport
from stridescope.reports import formatting
from stridescope.reports.accuracy import tables
from stridescope.reports.columns import Column
from stridescope.reports.exporters.csv import format_cell
from stridescope.reports.exporters.terminal import format_columns, wrap_lines

_MAX_ROW_COUNT = 10
_MAX_SHORT_ROW_COUNT = 5


def format_accuracy(report: AccuracyReport, width: int) -> str:
    """Return the worst rows of each table. The verdict comes last, where it stays on the screen."""

    def format_section(title: str, columns: tuple[Column[Any], ...], rows: list[Any], limit: int) -> list[str]:
        if not rows:
            return []
        title += f" ({limit} of {len(rows):,})" if len(rows) > limit else ""
        return [
            *wrap_lines([f"{title}:"], width),
            *format_columns(tables.select_columns(columns, rows[:limit]), rows[:limit], width),
        ]

    layers = [tensor for tensor in report["tensors"] if tensor["local"]]
    layers.sort(key=lambda tensor: (tensor["local"] or tensor)["sqnr_db"])
    weights = sorted(report["weights"], key=lambda weight: weight["sqnr_db"])
    sections = [
        wrap_lines(tables.format_heading(report), width),
        format_section(
            "outputs", tables.OUTPUT_COLUMNS, sorted(report["outputs"], key=lambda row: row["sqnr_db"]), _MAX_ROW_COUNT
        ),
        format_section("tensors, by the error of their layer alone", tables.TENSOR_COLUMNS, layers, _MAX_ROW_COUNT),
        format_section("weights", tables.WEIGHT_COLUMNS, weights, _MAX_SHORT_ROW_COUNT),
        wrap_lines(list(_format_findings(report)), width),
        format_section("sensitivity", tables.SENSITIVITY_COLUMNS, report["sensitivity"] or [], _MAX_ROW_COUNT),
    ]
    if runtime := report["runtime"]:
        sections += [
            wrap_lines([tables.format_runtime_summary(runtime)], width),
            format_section(
                "unfused quantizers", tables.RUNTIME_COLUMNS, runtime["unfused_quantizers"], _MAX_SHORT_ROW_COUNT
            ),
            format_section("float layers", tables.RUNTIME_COLUMNS, runtime["float_layers"], _MAX_SHORT_ROW_COUNT),
        ]
    verdict = [tables.format_verdict(report)]
    if fix := report["fix"]:
        verdict += tables.format_fix(fix, report["min_sqnr_db"])
    # Not wrapped, so that the lists and the model's path can be copied.
    sections.append(tables.format_exclusion_lists(report))
    sections.append([formatting.escape_control_characters(line) for line in verdict])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_findings(report: AccuracyReport) -> Iterator[str]:
    findings = report["findings"]
    if findings:
        yield (
            f"findings ({_MAX_SHORT_ROW_COUNT} of {len(findings):,}):"
            if findings[_MAX_SHORT_ROW_COUNT:]
            else "findings:"
        )
    for finding in findings[:_MAX_SHORT_ROW_COUNT]:
        yield f"{finding['tensor']}, {tables.format_db(finding['sqnr_db'])}: {finding['cause']}"


def format_accuracy_csv(report: AccuracyReport) -> str:
    """Return a row for each output, tensor, weight, ranked layer and runtime node. Nested fields are flattened."""
    causes: dict[str, list[str]] = {}
    for finding in report["findings"]:
        causes.setdefault(finding["tensor"], []).append(f"{finding['kind']}: {finding['cause']}")
    float_nodes = set(report["fix"]["float_nodes"]) if report["fix"] else None
    runtime = report["runtime"]
    groups: dict[str, list[Any]] = {
        "output": report["outputs"],
        "tensor": [{**row, "finding": " ".join(causes.get(row["name"], ()))} for row in report["tensors"]],
        "weight": [{**row, "finding": " ".join(causes.get(row["name"], ()))} for row in report["weights"]],
        "layer": [
            {"name": row["node"], **row, "is_in_float": None if float_nodes is None else row["node"] in float_nodes}
            for row in report["sensitivity"] or ()
        ],
        "unfused quantizer": runtime["unfused_quantizers"] if runtime else [],
        "float layer": runtime["float_layers"] if runtime else [],
    }
    rows = [{"kind": kind, **dict(_flatten_record(record))} for kind, records in groups.items() for record in records]
    titles = list(dict.fromkeys(key for row in rows for key in row))
    buffer = io.StringIO()
    csv.writer(buffer).writerows([titles, *([format_cell(row.get(title)) for title in titles] for row in rows)])
    return buffer.getvalue()


def _flatten_record(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}_")
        elif value is not None:
            yield prefix + key, value
