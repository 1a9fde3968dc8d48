"""The layout report as CSV: a row for each output of each node."""

import csv
import io
import json
from typing import Any

from stridescope.reports.accuracy.node_errors import NodeErrorIndex, NodeErrors

_NODE_FIELDS = ("id", "name", "op", "fused", "origin", "runs_on", "kernel", "time_us", "spread_us")
_IN_PLACE_FIELDS = ("planned", "actual", "rule", "reason", "blamed")
_TENSOR_FIELDS = (
    "dtype", "shape", "format", "blocks", "pad_lower", "pad_upper", "halo_lower", "halo_upper", "dynamic_padding",
    "strides", "offset", "buffer", "bytes",
)  # fmt: skip
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def format_csv_report(report: dict[str, Any]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    titles = [*_NODE_FIELDS, *(f"in_place_{field}" for field in _IN_PLACE_FIELDS), "output", *_TENSOR_FIELDS]
    errors = NodeErrorIndex(report["accuracy"]) if "accuracy" in report else None
    writer.writerow([*titles, *(NodeErrors._fields if errors else ())])
    for node in report["nodes"]:
        node_cells = [*map(node.get, _NODE_FIELDS), *map((node["in_place"] or {}).get, _IN_PLACE_FIELDS)]
        for port, tensor in enumerate(node["outputs"] or [{}]):
            cells = [*node_cells, port if tensor else None, *map(tensor.get, _TENSOR_FIELDS)]
            writer.writerow(map(format_cell, [*cells, *(errors.get_errors(node) if errors else ())]))
    return buffer.getvalue()


def escape_formula(cell: str) -> str:
    """Prevent a spreadsheet from evaluating `cell` as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def format_cell(value: object) -> object:
    if isinstance(value, list | bool):
        return json.dumps(value, ensure_ascii=False)
    return escape_formula(value) if isinstance(value, str) else value
