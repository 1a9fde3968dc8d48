"""`stridescope accuracy`."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from stridescope.accuracy.roles import choose_default_options
from stridescope.accuracy.sample_files import split_samples
from stridescope.errors import InputError
from stridescope.files import check_output_path, write_bytes
from stridescope.reports.accuracy.text import format_accuracy, format_accuracy_csv
from stridescope.reports.recording import CAPTURE_SUFFIX, CaptureOptions, ReportFilter
from stridescope_inspector.cli import terminal
from stridescope_inspector.cli.arguments import create_job, derive_b_options
from stridescope_inspector.cli.escaping import print_notice
from stridescope_inspector.worker.client import Worker
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.requests import AccuracyRequest, AccuracySpec, ExportRequest
from stridescope_inspector.worker.spawn import ENGINE_SERVICE

_MODEL_SUFFIX = ".onnx"
_OUTPUT_SUFFIXES = (_MODEL_SUFFIX, ".html", ".json", ".csv", CAPTURE_SUFFIX)


def run_accuracy(args: Namespace) -> bool:
    """Print the analysis and write its files. Return whether the minimum SQNR, if there is one, is reached."""
    job = create_job(args)
    options, b_options = job.options, derive_b_options(job.options, args)
    if args.candidate is None:
        options, b_options = choose_default_options(options, b_options)
    else:
        # These name the reference's nodes.
        b_options = replace(b_options, overrides=(), kernels=())
    spec = AccuracySpec(args.candidate or job.source, b_options, job.input_spec)
    samples = split_samples(job.input_spec)
    sample_paths = (name for sample in samples for name in sample.list_files(job.path))
    # The reports show the reference's graph, on the first sample.
    sidecar_paths = (*job.sidecar_paths, spec.other_source, *sample_paths)
    job = replace(job, options=options, input_spec=samples[0], sidecar_paths=sidecar_paths)
    model_path, report_paths = _sort_output_paths(args, job)
    with Worker(ENGINE_SERVICE, job.kernel_timeout_seconds) as worker:
        request = AccuracyRequest(job, spec, args.sensitivity, args.min_sqnr, model_path, tuple(report_paths))
        report = terminal.execute_request(worker, request)
        for notice in report["notices"]:
            print_notice(notice)
        for path in report_paths:
            if path.suffix.lower() == ".csv":
                write_bytes(path, format_accuracy_csv(report).encode("utf-8-sig", "backslashreplace"))
            else:
                export_request = ExportRequest(job, path, ReportFilter(), CaptureOptions(), accuracy=report)
                terminal.execute_request(worker, export_request)
    print(json.dumps(report) if args.json else format_accuracy(report, terminal.get_terminal_width()))
    for path in () if args.json else report_paths:
        terminal.print_line(f"wrote {path}")
    return report["passed"] is not False


def _sort_output_paths(args: Namespace, job: Job) -> tuple[Path | None, list[Path]]:
    """Return the path of the mixed-precision model, and those of the reports."""
    for path in args.output:
        check_output_path(path, _OUTPUT_SUFFIXES, job.input_paths)
    model_paths = [path for path in args.output if path.suffix.lower() == _MODEL_SUFFIX]
    if len(model_paths) > 1:
        raise InputError(f"only one model can be written, but -o names {model_paths[0]} and {model_paths[1]}")
    if model_paths and args.min_sqnr is None:
        raise InputError(f"-o {model_paths[0]} needs --min-sqnr DB, the SQNR that the written model must reach")
    return next(iter(model_paths), None), [path for path in args.output if path not in model_paths]
