"""A completed inspection, from a model, a capture, a JSON report or another engine's profile."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from stridescope.backends.registry import BACKENDS, detect_profile_format, read_file_header
from stridescope.document import Document
from stridescope.errors import InputError
from stridescope.messages import (
    AccuracyMessage,
    ChecksMessage,
    DeviceMessage,
    EngineMessage,
    Message,
    ModelMessage,
    NoticeMessage,
    OptionsMessage,
    PeakPerformanceMessage,
    RunMessage,
    StageMessage,
)
from stridescope.reports.columns import NODE_COLUMNS, format_search_text
from stridescope.reports.filtering import filter_rows
from stridescope.reports.layout import build_layout_report
from stridescope.reports.redaction import redact_document

if TYPE_CHECKING:
    from stridescope.reports.summary.builder import ModelSummary

CAPTURE_SUFFIX = ".stridescope"
_REPORT_SUFFIX = ".json"
RECORDING_SUFFIXES = (
    CAPTURE_SUFFIX,
    _REPORT_SUFFIX,
    *(backend.profile_format.suffix for backend in BACKENDS.values() if backend.profile_format),
)


class ReportFilter(NamedTuple):
    after: str | None = None
    """The name of a pass, or None for the final plan."""
    matching: str | None = None
    """Text or a regular expression, searched for in each cell of the node table."""


class CaptureOptions(NamedTuple):
    """The values to include in a capture."""

    tensors: bool = False
    weights: bool = False
    nodes: tuple[str, ...] = ()


@dataclass
class Recording:
    document: Document
    kernels: Mapping[str, str] = field(default_factory=dict)
    """OpenCL source by node id."""
    tensors: Mapping[str, Any] = field(default_factory=dict)
    """Arrays by node id."""
    passes: list[Any] | None = None
    """A JSON report lists its passes, but has the nodes of only one."""

    def iter_messages(self) -> Iterator[Message]:
        """Yield the document's messages in the order of a live inspection."""
        document = self.document
        yield ModelMessage(document["model"])
        yield EngineMessage(document.get("engine"))
        yield OptionsMessage(document["options"])
        yield DeviceMessage(document["device"])
        yield PeakPerformanceMessage(document["ceilings"])
        yield from map(NoticeMessage, document["notices"])
        if "accuracy" in document:
            yield AccuracyMessage(document["accuracy"])
        if "checks" in document:
            yield ChecksMessage(document["checks"])
        yield from map(StageMessage, document["stages"])
        if document["outcome"]:
            yield RunMessage(document["outcome"])

    @cached_property
    def redacted_document(self) -> Document:
        """The document without the model's parameters, from which every export is made."""
        with pause_gc():
            return redact_document(self.document)

    def get_document_after(self, after: str | None) -> Document:
        """Return the redacted document up to the pass `after`. Only the last pass has the run's sizes and times."""
        document = self.redacted_document
        names = [stage["name"] for stage in document["stages"]]
        if after is None or after == names[-1]:
            return document
        if after not in names:
            raise InputError(f"there is no pass {after!r}; choose from {', '.join(names)}")
        return document | {"stages": document["stages"][: names.index(after) + 1], "outcome": None}

    def summarize(self) -> "ModelSummary":
        """Return the object that `stridescope summary --json` prints, as described in docs/summary.md."""
        from stridescope.reports.summary.builder import build_summary  # Opening a model does not need it.

        return build_summary(self.redacted_document)

    def report(self, after: str | None = None, matching: str | None = None) -> dict[str, Any]:
        """Return the layout report, as described in docs/reports.md. It contains no parameters of the model.

        Args:
            after: The pass after which the graph is reported. The default is the final plan.
            matching: Text or a regular expression, in any case. Only nodes with a match in a table column are kept.

        Raises:
            InputError: `after` names no pass, or `matching` matches no node.
        """
        report = build_layout_report(self.get_document_after(after))
        report["selection"] = ReportFilter(after, matching)._asdict()
        report["passes"] = self.passes or report["passes"]
        if matching:
            texts = (format_search_text(node, NODE_COLUMNS) for node in report["nodes"])
            report["nodes"] = filter_rows(matching, report["nodes"], texts)
            matching_ids = {node["id"] for node in report["nodes"]}
            if not matching_ids:
                raise InputError(f"no node matches {matching!r}")
            report["findings"] = [finding for finding in report["findings"] if finding["node"] in matching_ids]
            report["buffers"] = [
                buffer for buffer in report["buffers"] if not matching_ids.isdisjoint(buffer["members"])
            ]
        return report


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the cyclic collector while a document is built: scanning its records costs more than creating them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def detect_recording_kind(path: str | os.PathLike[str] | None) -> str | None:
    """Return the term for the file's format, such as "capture", or None if the file is not a recording."""
    if path is None:
        return None
    suffix = os.path.splitext(path)[1].lower()
    if suffix == CAPTURE_SUFFIX:
        return "capture"
    if profile_format := detect_profile_format(path):
        return profile_format.kind
    header = read_file_header(path) if suffix == _REPORT_SUFFIX else b""
    # ONNX has a JSON form too.
    return "JSON report" if b'"format_version"' in header or b'"buffers"' in header else None
