"""The commands that send one request to the engine and print its result. False means that outputs are missing."""

import json
from pathlib import Path

from stridescope import files
from stridescope.document import create_document
from stridescope.reports import formatting
from stridescope.reports.exporters.terminal import format_table, format_terminal_report
from stridescope.reports.layout import build_layout_report, get_missing_outputs
from stridescope.reports.recording import CaptureOptions, Recording, ReportFilter
from stridescope_inspector.cli.terminal import (
    PIPED_WIDTH,
    execute_in_new_worker,
    execute_request,
    get_terminal_width,
    print_line,
)
from stridescope_inspector.exports.registry import validate_export
from stridescope_inspector.worker import requests
from stridescope_inspector.worker.client import Worker, WorkerError
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.spawn import ENGINE_SERVICE


def print_report(job: Job, report_filter: ReportFilter) -> bool:
    document = create_document()
    try:
        execute_in_new_worker(requests.InspectRequest(job), document)
    except WorkerError:
        # A model that cannot run may still have a graph to print.
        if document["stages"]:
            print(format_terminal_report(build_layout_report(document), get_terminal_width()))
        raise
    print(format_terminal_report(Recording(document).report(*report_filter), get_terminal_width()))
    return not get_missing_outputs(document)


def write_report(job: Job, output_path: Path, report_filter: ReportFilter, capture_options: CaptureOptions) -> bool:
    validate_export(output_path, job.input_paths, report_filter, capture_options)
    document = create_document()
    request = requests.ExportRequest(job, output_path, report_filter, capture_options)
    print_line(f"wrote {output_path}{execute_in_new_worker(request, document)}")
    return not get_missing_outputs(document)


def run_model(job: Job, output_path: Path) -> bool:
    files.check_output_path(output_path, [".npz"], job.input_paths)
    document = create_document()
    outputs = execute_in_new_worker(requests.RunRequest(job), document)
    files.write_arrays(output_path, outputs)
    for name, array in outputs.items():
        print_line(f"{name}: {array.dtype} {formatting.format_shape(array.shape)}")
    print_line(f"wrote {output_path}{formatting.format_run_conditions(document)}")
    return not get_missing_outputs(document)


def benchmark_model(job: Job, as_json: bool) -> bool:
    document = create_document()
    result = execute_in_new_worker(requests.BenchmarkRequest(job), document)
    if as_json:
        print(json.dumps(result))
        return not get_missing_outputs(document)
    median = formatting.format_milliseconds(result["median_ms"])
    iqr = formatting.format_milliseconds(result["spread_ms"])
    warm_up = formatting.format_milliseconds(result["warm_up_ms"])
    runs = formatting.format_count(result["runs"], "run")
    print_line(f"median {median}, IQR {iqr} over {runs}, warm-up {warm_up}{formatting.format_run_conditions(document)}")
    return not get_missing_outputs(document)


def print_devices(engine: str) -> None:
    with Worker(ENGINE_SERVICE) as worker:
        devices = execute_request(worker, requests.ListDevicesRequest(engine))
    columns = {
        field: [formatting.escape_control_characters(device[field]) for device in devices]
        for field in ("id", "kind", "name", "driver")
    }
    print(*format_table(columns, PIPED_WIDTH), sep="\n")
    for device in devices:
        if device["problem"]:
            print_line(f"{device['id']} cannot be used: {device['problem']}")


def tune_kernels(job: Job, round_count: int | None) -> None:
    result = execute_in_new_worker(requests.TuneRequest(job, round_count))
    before, after = map(formatting.format_milliseconds, (result["before_ms"], result["after_ms"]))
    kernels = formatting.format_count(result["kernels"], "kernel")
    print_line(f"{result['improved']} of {kernels} improved on {result['device']}: {before} before, {after} after")
    if result["rejected_rounds"]:
        print(f"discarded {formatting.format_count(result['rejected_rounds'], 'round')} with incorrect outputs")
    print_line(f"saved to {result['file']}")
