"""The node table's columns, shared by the terminal and the window."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from stridescope.document import TensorRecord
from stridescope.reports import formatting
from stridescope.reports.filtering import make_natural_key
from stridescope.reports.layout import ReportNode, is_constant
from stridescope.reports.layout_text import format_format_name


@dataclass(frozen=True)
class Column[Row]:
    title: str
    format_cell: Callable[[Row], str]
    sort_key: Callable[[Row], Any] | None = None
    """None sorts by the cell's text."""
    is_numeric: bool = False

    def make_sort_key(self, row: Row) -> Any:
        return self.sort_key(row) if self.sort_key else make_natural_key(self.format_cell(row))


def create_numeric_column(title: str, key: str, format_value: Callable[[Any], str]) -> Column[Any]:
    """Return a column of the number `row[key]`. None is shown as "unknown", and a lower bound with "≥"."""

    def format_cell(row: dict[str, Any]) -> str:
        prefix = "≥" if key in row.get("lower_bounds", ()) else ""
        return "unknown" if row[key] is None else prefix + format_value(row[key]) if row[key] else "0"

    return Column(title, format_cell, lambda row: row[key] or 0, is_numeric=True)


def format_search_text[Row](row: Row, columns: Iterable[Column[Row]]) -> str:
    """Return the text that a filter searches: one line per cell."""
    return "\n".join(column.format_cell(row) for column in columns)


def make_output_formatter(format_tensor: Callable[[TensorRecord], str]) -> Callable[[ReportNode], str]:
    return lambda node: "; ".join(filter(None, map(format_tensor, node["outputs"])))


def make_layout_formatter(format_tensor: Callable[[TensorRecord], str]) -> Callable[[ReportNode], str]:
    """Like `make_output_formatter`, for a field that only another engine leaves empty in a final plan."""

    def format_cell(node: ReportNode) -> str:
        default = "unknown" if node["runs_on"] and not is_constant(node) else ""
        return "; ".join(filter(None, (format_tensor(tensor) or default for tensor in node["outputs"])))

    return format_cell


def sum_output_bytes(node: ReportNode) -> int:
    return sum(tensor["bytes"] or 0 for tensor in node["outputs"])


def _format_in_place_cell(node: ReportNode) -> str:
    record = node["in_place"]
    return f"{formatting.format_verdict(record)}  {record['rule']}" if record else ""


NODE_COLUMNS: tuple[Column[ReportNode], ...] = (
    Column("name", formatting.get_layer_name),
    Column("node", lambda node: node["id"]),
    Column("op", formatting.format_op),
    Column("dtype", formatting.format_dtypes),
    Column("shape", make_layout_formatter(lambda tensor: formatting.format_shape(tensor["shape"])), sum_output_bytes),
    Column("format", make_layout_formatter(format_format_name)),
    Column("padding", make_output_formatter(formatting.format_padding)),
    Column("in place", _format_in_place_cell),
    Column(
        "time",
        lambda node: formatting.format_microseconds(node["time_us"]),
        lambda node: node["time_us"] or 0.0,
        is_numeric=True,
    ),
    Column("kernel", formatting.format_kernel),
)
