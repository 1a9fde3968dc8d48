"""The `summary` and `sweep` commands."""

import json

from stridescope.document import create_document
from stridescope.reports.recording import Recording
from stridescope.reports.summary.text import format_summary
from stridescope.reports.sweep_records import SweepSpec
from stridescope.reports.sweep_text import format_sweep, parse_sweep_sizes
from stridescope_inspector.cli.escaping import print_notice
from stridescope_inspector.cli.terminal import execute_in_new_worker, get_terminal_width
from stridescope_inspector.worker import requests
from stridescope_inspector.worker.client import WorkerError
from stridescope_inspector.worker.job import Job


def print_summary(job: Job, as_json: bool) -> None:
    document = create_document()
    try:
        execute_in_new_worker(requests.InspectRequest(job), document)
    except WorkerError as error:
        # A model that cannot run still has ops and weights to summarize.
        if error.kind != "model" or not document["stages"]:
            raise
        print_notice(f"nothing was measured: {error}")
    summary = Recording(document).summarize()
    print(json.dumps(summary) if as_json else format_summary(summary, get_terminal_width()))


def print_sweep(job: Job, dims: list[str], sizes_text: str | None, as_json: bool) -> None:
    spec = SweepSpec(tuple(dims), () if sizes_text is None else parse_sweep_sizes(sizes_text))
    result = execute_in_new_worker(requests.SweepRequest(job, spec))
    print(json.dumps(result) if as_json else format_sweep(result, get_terminal_width()))
