"""`stridescope diff`."""

import json
from argparse import Namespace
from dataclasses import replace

from stridescope import files
from stridescope.document import Document, create_document
from stridescope.errors import InputError
from stridescope.reports.comparison.differences import DocumentComparison, RegressionLimits
from stridescope.reports.comparison.formatting import format_markdown_diff, format_terminal_diff
from stridescope_inspector.cli import terminal
from stridescope_inspector.cli.arguments import derive_b_options
from stridescope_inspector.cli.launch import open_comparison
from stridescope_inspector.input_parsing import merge_input_specs, parse_input_options
from stridescope_inspector.models.comparison import align_policies
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.requests import InspectRequest


def run_diff(job_a: Job, args: Namespace) -> bool:
    """Print or show the comparison, and return whether B is within the limits."""
    job_b = _create_job_b(job_a, args)
    if not (args.policy or args.b_policy):
        job_a, job_b = align_policies(job_a, job_b)
    limits = RegressionLimits(args.max_new_copies, args.max_memory_growth, args.max_slowdown)
    if args.window or args.screenshot:
        if args.json or args.output or limits != RegressionLimits():
            raise InputError("the comparison window takes neither --json, -o nor limits")
        open_comparison(job_a, job_b, args.screenshot)
        return True
    if args.output:
        files.check_output_path(args.output, [".json", ".md"], (*job_a.input_paths, *job_b.input_paths))
    # The jobs run sequentially, so that neither disturbs the other's timings.
    diff = DocumentComparison(_inspect_job(job_a), _inspect_job(job_b)).build_diff(limits)
    if args.output:
        content = format_markdown_diff(diff) if args.output.suffix.lower() == ".md" else json.dumps(diff) + "\n"
        files.write_bytes(args.output, content.encode())
    print(json.dumps(diff) if args.json else format_terminal_diff(diff, terminal.get_terminal_width()))
    return not diff["failures"]


def _create_job_b(job_a: Job, args: Namespace) -> Job:
    options = derive_b_options(job_a.options, args)
    input_spec = merge_input_specs(job_a.input_spec, parse_input_options(args.b_inputs, args.b_shape, args.b_dim))
    profile_path = args.b_profile or (None if args.other else job_a.profile_path)
    job_b = replace(
        job_a, source=args.other or job_a.source, options=options, input_spec=input_spec, profile_path=profile_path
    )
    if args.b_engine and job_b.recording_kind:
        raise InputError(f"--b-engine needs a model as B, but {job_b.path} is a {job_b.recording_kind}")
    return job_b


def _inspect_job(job: Job) -> Document:
    document = create_document()
    terminal.execute_in_new_worker(InspectRequest(job), document)
    return document
