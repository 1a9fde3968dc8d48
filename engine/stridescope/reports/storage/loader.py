"""Opening a capture, a JSON report or another engine's profile. None of them needs the model or a device."""

import json
import os
from pathlib import Path
from typing import Any, cast

import msgspec

from stridescope.backends.registry import detect_profile_format, is_timing_file
from stridescope.document import Document, NodeRecord, RunRecord, make_single_stage
from stridescope.errors import InputError
from stridescope.reports.layout import FORMAT_VERSION
from stridescope.reports.recording import Recording, detect_recording_kind, pause_gc
from stridescope.reports.storage.capture import read_capture
from stridescope.reports.storage.schema import Report
from stridescope.reports.storage.validation import validate_document, validate_format_version


def load_recording(path: str | Path, timing_path: str | Path | None = None) -> Recording:
    """Open a capture, a JSON report, or another engine's graph with the times in `timing_path`.

    Raises:
        InputError: A file is in none of these formats, is corrupt, or has a newer format version, or the two files do
            not belong together.
    """
    profile_format = detect_profile_format(path, timing_path is not None)
    if not os.path.exists(path):
        raise InputError(f"cannot read {path}: No such file or directory")
    if timing_path is not None:
        if not (profile_format and profile_format.timing_signature):
            raise InputError(
                f"{path} takes no profile: only TensorRT's layer information and ONNX Runtime's optimized .onnx do"
            )
        if is_timing_file(path, profile_format):
            raise InputError(f"{path} is a profile itself; open the engine's graph, and give this file as its profile")
    with pause_gc():
        if profile_format:
            return Recording(
                profile_format.read_document(Path(path), None if timing_path is None else Path(timing_path))
            )
        if (kind := detect_recording_kind(path)) is None:
            raise InputError(f"{path} is not a capture, a JSON report or another engine's saved graph")
        return read_capture(Path(path)) if kind == "capture" else _read_report(Path(path))


def _read_report(path: Path) -> Recording:
    try:
        content = json.loads(path.read_bytes())
        validate_format_version(path, content["format_version"], FORMAT_VERSION)
        report = cast(dict[str, Any], msgspec.convert(content, Report))
        document = _convert_report_to_document(report)
        validate_document(document)
    except KeyError as error:
        raise InputError(f"{path} is corrupt, or is not a layout report: the field {error} is missing") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is corrupt, or is not a layout report: {error}") from error
    return Recording(document, passes=report["passes"])


def _convert_report_to_document(report: dict[str, Any]) -> Document:
    nodes = [cast(NodeRecord, {name: node[name] for name in NodeRecord.__annotations__}) for node in report["nodes"]]
    name = report["passes"][-1]["name"] if report["passes"] else "report"
    stage = make_single_stage(name, "The one pass whose nodes the JSON report holds.", nodes)
    run_record = {key: report[key] for key in RunRecord.__annotations__ if key in report}
    run_record["nodes"] = {node["id"]: node for node in report["nodes"]}
    notices = report["notices"]
    if matching := report.get("selection", {}).get("matching"):
        # Buffer lifetimes are indices into the unfiltered plan.
        run_record["buffers"] = []
        notices = [*notices, f"this report holds only the nodes that match {matching}"]
    document = Document(
        model=report["model"],
        engine=report.get("engine"),
        device=report["device"],
        options=report["options"],
        stages=[stage],
        outcome=None if report["summary"]["kernel_launches"] is None else cast(RunRecord, run_record),
        ceilings=None,
        notices=notices,
    )
    return document | {"accuracy": report["accuracy"]} if "accuracy" in report else document
