"""Serves accuracy requests, and keeps the last analysis so that ranking and fixing continue from it."""

import gc
import os

from stridescope.accuracy.analysis import AccuracyAnalysis
from stridescope.accuracy.layers import is_narrow
from stridescope.accuracy.sample_files import split_samples
from stridescope.accuracy.tensor_graph import QUANTIZER_KINDS, get_kind
from stridescope.accuracy_records import AccuracyReport
from stridescope.errors import InputError
from stridescope.files import check_not_input
from stridescope.importers import ModelSource, load_graph
from stridescope.ir import dims
from stridescope.messages import ProgressGenerator
from stridescope.ops.base import Constant
from stridescope.options import Options
from stridescope.reports.recording import detect_recording_kind
from stridescope_inspector.worker.job import read_file_signature
from stridescope_inspector.worker.requests import AccuracyRequest


class AccuracyService:
    def __init__(self) -> None:
        self._cached: tuple[object, AccuracyAnalysis, bool] | None = None
        """The key, the analysis, and whether the job's model is its candidate."""

    def handle_request(self, request: AccuracyRequest) -> ProgressGenerator[AccuracyReport]:
        analysis, is_job_candidate = self._get_analysis(request)
        for path in filter(os.path.exists, (*request.output_paths, *request.report_paths)):
            check_not_input(path, [*request.job.input_paths, *analysis.list_input_files()])
        report = yield from analysis.build_report(request.ranks_layers, request.min_sqnr_db, request.output_path)
        return report | {"subject": "candidate"} if is_job_candidate else report

    def _get_analysis(self, request: AccuracyRequest) -> tuple[AccuracyAnalysis, bool]:
        job, spec = request.job, request.spec
        job.check_file_unchanged()
        other_path = spec.other_source if isinstance(spec.other_source, str) else None
        if kind := detect_recording_kind(other_path):
            raise InputError(f"{other_path} is a {kind}, and this needs the model itself")
        paths = [other_path, *(path for sample in split_samples(spec.samples) for path in sample.list_files(job.path))]
        key = (
            job.path,
            job.revision,
            job.options,
            spec.other_options,
            spec.samples,
            paths,
            [*map(read_file_signature, paths)],
        )
        if self._cached is None or self._cached[0] != key:
            self._cached = None
            gc.collect()  # Frees the device memory of the last analysis first.
            sides = [(job.source, job.options), (spec.other_source, spec.other_options)]
            is_job_candidate = spec.detects_roles and _rank_narrowness(*sides[0]) > _rank_narrowness(*sides[1])
            reference, candidate = reversed(sides) if is_job_candidate else sides
            self._cached = key, AccuracyAnalysis(*reference, *candidate, spec.samples), is_job_candidate
        return self._cached[1:]


def _rank_narrowness(source: ModelSource, options: Options) -> tuple[int, int, bool]:
    """Return a key that is greater for the model with more quantizers and narrow weights."""
    graph = load_graph(source)
    constants = (node.type for node in graph if isinstance(node.op, Constant))
    return (
        sum(get_kind(node) in QUANTIZER_KINDS for node in graph),
        sum(dims.estimate_size(type.element_count) for type in constants if is_narrow(type)),
        options.precision != "f32",
    )
