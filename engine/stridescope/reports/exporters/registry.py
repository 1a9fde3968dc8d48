"""Writing reports, in the format that the file's suffix selects."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stridescope.files import check_output_path, write_bytes
from stridescope.reports.exporters.csv import format_csv_report
from stridescope.reports.exporters.markdown import format_markdown_report
from stridescope.reports.exporters.trace import build_trace_events

FORMATS: dict[str, Callable[[dict[str, Any]], bytes]] = {
    ".json": lambda report: json.dumps(report).encode() + b"\n",
    # Excel reads UTF-8 only after a byte-order mark.
    ".csv": lambda report: format_csv_report(report).encode("utf-8-sig", "backslashreplace"),
    ".md": lambda report: format_markdown_report(report).encode(),
    ".trace": lambda report: json.dumps(build_trace_events(report)).encode(),
}


def export_report(report: dict[str, Any], path: Path, inputs: Iterable[str | None] = ()) -> None:
    """Write `report` to `path` atomically, in the format that the suffix selects.

    Raises:
        InputError: The suffix is not in `FORMATS`, or `path` is one of the files in `inputs` or cannot be written.
    """
    check_output_path(path, FORMATS, inputs)
    suffix = ".trace" if path.name.lower().endswith(".trace.json") else path.suffix.lower()
    write_bytes(path, FORMATS[suffix](report))
