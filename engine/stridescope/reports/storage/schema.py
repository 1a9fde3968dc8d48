"""The JSON report's type, which validates a report on reading and generates the published schema."""

import json
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from stridescope import accuracy_records
from stridescope.document import (
    BufferRecord,
    DeclaredTensor,
    DeviceRecord,
    EngineRecord,
    FileRecord,
    Finding,
    InitializerRecord,
    InPlaceRecord,
    InputRecord,
    ModelRecord,
    ObjectionRecord,
    OptionsRecord,
    QuantizationRecord,
    TensorRecord,
    Timing,
)
from stridescope.reports.layout import ReportNode


class ReportSummary(TypedDict):
    """Null where nothing was planned, run or recorded."""

    kernel_launches: int | None
    copy_kernels: int | None
    bytes_copied: int | None
    host_nodes: int | None
    arena_bytes: int | None
    live_bytes_peak: int | None
    latency_ms: float | None
    kernel_time_ms: float | None


class ReportPass(TypedDict):
    name: str
    disabled: bool
    seconds: float
    node_count: int
    added: list[str]
    removed: list[str]
    changed: list[str]


class ReportSelection(TypedDict):
    after: str | None
    matching: str | None


class Report(TypedDict):
    """Stridescope's layout report. Lists are in logical axis order; strides and offsets count elements."""

    format_version: Literal[1]
    model: ModelRecord
    engine: NotRequired[EngineRecord | None]
    device: DeviceRecord | None
    options: OptionsRecord | None
    selection: NotRequired[ReportSelection]
    dims: dict[str, int]
    inputs: list[InputRecord]
    seeded: bool
    summary: ReportSummary
    timing: Timing | None
    passes: list[ReportPass]
    nodes: list[ReportNode]
    buffers: list[BufferRecord]
    findings: list[Finding]
    notices: list[str]
    missing_outputs: NotRequired[dict[str, str]]
    accuracy: NotRequired[accuracy_records.AccuracyReport]


PUBLISHED_NAMES: dict[type, str] = {
    Report: "Report",
    ReportNode: "ReportNode",
    ReportPass: "ReportPass",
    ReportSelection: "ReportSelection",
    ReportSummary: "ReportSummary",
    BufferRecord: "BufferRecord",
    DeviceRecord: "DeviceRecord",
    DeclaredTensor: "DeclaredTensor",
    FileRecord: "FileRecord",
    EngineRecord: "EngineRecord",
    Finding: "Finding",
    InitializerRecord: "InitializerRecord",
    InPlaceRecord: "InPlaceRecord",
    InputRecord: "InputRecord",
    ModelRecord: "ModelRecord",
    ObjectionRecord: "ObjectionRecord",
    OptionsRecord: "OptionsRecord",
    QuantizationRecord: "QuantizationRecord",
    TensorRecord: "TensorRecord",
    Timing: "Timing",
    accuracy_records.AccuracyFinding: "AccuracyFinding",
    accuracy_records.AccuracyReport: "AccuracyReport",
    accuracy_records.ChannelRanges: "ChannelRanges",
    accuracy_records.ComparedModel: "ComparedModel",
    accuracy_records.ErrorMetrics: "ErrorMetrics",
    accuracy_records.FixRecord: "FixRecord",
    accuracy_records.HalfRecord: "HalfRecord",
    accuracy_records.Histogram: "Histogram",
    accuracy_records.LayerSensitivity: "LayerSensitivity",
    accuracy_records.ModelCost: "ModelCost",
    accuracy_records.OutputError: "OutputError",
    accuracy_records.QuantizerRecord: "QuantizerRecord",
    accuracy_records.RuntimeNode: "RuntimeNode",
    accuracy_records.RuntimePrecision: "RuntimePrecision",
    accuracy_records.TensorError: "TensorError",
}
"""Each record's name in the schema's `$defs`. These names are released; the classes may be renamed."""


def generate_schema_json() -> str:
    """Return the content of docs/report.schema.json."""
    names = {record_type.__name__: name for record_type, name in PUBLISHED_NAMES.items()}

    def rename_reference(subschema: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in subschema:
            subschema["$ref"] = f"#/$defs/{names[subschema['$ref']]}"
        return subschema

    generated = json.loads(json.dumps(msgspec.json.schema(Report, ref_template="{name}")), object_hook=rename_reference)
    definitions = {names[key]: value | {"title": names[key]} for key, value in generated["$defs"].items()}
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **generated, "$defs": definitions}
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    print(generate_schema_json(), end="")
