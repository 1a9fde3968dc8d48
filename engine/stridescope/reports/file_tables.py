"""A file's header and initializers as text, shared by the terminal and the window."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from stridescope.document import DeclaredTensor, FileRecord, InitializerRecord
from stridescope.reports import formatting
from stridescope.reports.columns import Column

_STATISTIC_KEYS = {"min": "low", "max": "high", "mean": "mean", "std": "deviation"}


def list_file_properties(record: FileRecord) -> list[tuple[str, str]]:
    """Return (label, value) pairs."""
    initializers = formatting.format_count(len(record["initializers"]), "initializer")
    return [
        ("format", record["format"]),
        ("producer", record["producer"] or "not stated"),
        ("opsets", ", ".join(f"{domain} {version}" for domain, version in record["opsets"].items()) or "not stated"),
        ("parameters", f"{record['parameter_count']:,}"),
        ("weights", f"{formatting.format_bytes(record['weight_bytes'])} in {initializers}"),
    ]


def format_declared_type(tensor: DeclaredTensor) -> str:
    return f"{tensor['dtype'] or ''} {formatting.format_shape(tensor['shape'])}".strip() or "not declared"


def build_initializer_columns(statistics: Mapping[str, Any]) -> list[Column[InitializerRecord]]:
    """`statistics` has, by node path, a `TensorStatistics` or an error message. It may be filled in later."""

    def build_column(
        title: str, get_value: Callable[[Mapping[str, Any]], float | None], format_spec: str
    ) -> Column[InitializerRecord]:
        def find_value(row: InitializerRecord) -> float | None:
            entry = statistics.get(row["node"])
            return get_value(entry) if isinstance(entry, Mapping) else None

        def format_cell(row: InitializerRecord) -> str:
            return "" if (value := find_value(row)) is None else format(value, format_spec)

        return Column(title, format_cell, lambda row: -math.inf if (value := find_value(row)) is None else value, True)

    def build_moment_column(title: str, key: str) -> Column[InitializerRecord]:
        return build_column(
            title, lambda entry: entry[key] if entry["count"] > _count_non_finite(entry) else None, ".4g"
        )

    return [
        Column("name", lambda row: row["name"]),
        Column("dtype", lambda row: row["dtype"] or "unsupported"),
        Column("shape", lambda row: formatting.format_shape(row["shape"]), lambda row: math.prod(row["shape"] or ())),
        Column("size", lambda row: formatting.format_bytes(row["bytes"]), lambda row: row["bytes"] or 0, True),
        *(build_moment_column(title, key) for title, key in _STATISTIC_KEYS.items()),
        build_column("zeros", lambda entry: entry["zeros"] / entry["count"] if entry["count"] else None, ".1%"),
        build_column("NaN, ∞", _count_non_finite, ","),
    ]


def _count_non_finite(statistics: Mapping[str, Any]) -> int:
    return statistics["nan"] + statistics["infinite"]
