"""Serves requests about a model, which it compiles and runs."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from stridescope import rules
from stridescope.document import Document, TuningResult, create_document
from stridescope.engines import dispatch
from stridescope.messages import (
    KnownStageMessage,
    NoticeMessage,
    ProgressGenerator,
    ProgressMessage,
    ResultMessage,
    RunMessage,
    StageMessage,
    apply_message,
)
from stridescope.options import OWN_ENGINE, create_own_engine_error
from stridescope.reports import formatting
from stridescope.reports.recording import CAPTURE_SUFFIX, Recording
from stridescope.reports.redaction import redact_message
from stridescope.session.session import Session
from stridescope.session.streaming import warm_up_kernels
from stridescope_inspector.exports.registry import validate_export, write_report
from stridescope_inspector.service.debug_handlers import handle_debug_request
from stridescope_inspector.service.first_view import ImportedModel
from stridescope_inspector.service.session_cache import SessionCache, create_session
from stridescope_inspector.worker import requests
from stridescope_inspector.worker.job import Job

if TYPE_CHECKING:
    from stridescope_inspector.service.accuracy_service import AccuracyService


class ModelService:
    def __init__(self, imported_model: ImportedModel | None = None) -> None:
        self._cache = SessionCache(imported_model)
        self._last_document: tuple[object, Document] | None = None
        """With its job's run key. An export reuses it, so that the file has the times that the user saw."""

    @cached_property
    def _accuracy_service(self) -> "AccuracyService":
        from stridescope_inspector.service.accuracy_service import AccuracyService  # Opening a model does not need it.

        return AccuracyService()

    def handle_request(self, request: requests.EngineRequest) -> ProgressGenerator[ResultMessage[Any]]:
        match request:
            case requests.ListDevicesRequest(engine):
                return request.create_result(dispatch.list_device_records(engine))
            case requests.ListRulesRequest():
                return request.create_result(rules.build_rule_records())
            case requests.InspectRequest():
                yield from self._stream_changes(request)
                return request.create_result(None)
            case requests.MeasureRequest(job):
                yield from self._stream_measurement(job)
                return request.create_result(None)
            case requests.MetadataRequest(job):
                yield from dispatch.stream_metadata(self._cache.get_session(job))
                return request.create_result(None)
            case requests.ExportRequest():
                return request.create_result((yield from self._export_file(request)))
            case requests.LayerNamesRequest(job):
                return request.create_result(dispatch.collect_layer_names(self._cache.get_session(job)))
            case requests.PeakPerformanceRequest(job):
                device = self._cache.get_own_session(job).compiler.device
                return request.create_result(device.measure_peak_performance())
            case requests.KernelSourceRequest(job, node_id):
                if job.options.engine != OWN_ENGINE:
                    return request.create_result(None)
                return request.create_result(self._cache.get_own_session(job).get_kernel_source(node_id))
            case requests.ComparePoliciesRequest(job, node_id):
                session = self._cache.get_own_session(job)
                return request.create_result(self._cache.policy_comparator.compare_verdicts(session, node_id))
            case requests.RunRequest(job):
                return request.create_result((yield from dispatch.compute_outputs(create_session(job))))
            case requests.BenchmarkRequest(job):
                return request.create_result((yield from dispatch.run_benchmark(create_session(job))))
            case requests.SweepRequest(job, spec):
                from stridescope.engines.sweep import run_sweep  # Opening a model does not need it.

                return request.create_result((yield from run_sweep(self._cache.load_inputs(job), spec, job.run)))
            case requests.AccuracyRequest():
                return request.create_result((yield from self._accuracy_service.handle_request(request)))
            case requests.TuneRequest(job, round_count):
                return request.create_result((yield from _tune_kernels(job, round_count)))
            case _:
                return (yield from handle_debug_request(self._cache, request))

    def _stream_changes(self, request: requests.InspectRequest) -> ProgressGenerator[None]:
        document = self._find_document(request.known_run_key)
        known_stages, index = document["stages"][: request.known_stage_count] if document else [], 0
        for message in self._stream_inspection(request.job):
            if isinstance(message, StageMessage) and index < len(known_stages) and message.stage is known_stages[index]:
                yield KnownStageMessage(index)
                index += 1
            else:
                yield message

    def _stream_inspection(self, job: Job) -> ProgressGenerator[None]:
        document = create_document()
        for message in self._cache.stream_inspection(job):
            apply_message(document, message)
            if isinstance(message, StageMessage):
                self._last_document = job.run_key, document
            yield message

    def _stream_measurement(self, job: Job) -> ProgressGenerator[None]:
        for message in dispatch.stream_measurement(self._cache.load_inputs(job)):
            if document := self._find_document(job.run_key):
                apply_message(document, message)
            yield message

    def _find_document(self, run_key: object) -> Document | None:
        return self._last_document[1] if self._last_document and self._last_document[0] == run_key else None

    def _export_file(self, request: requests.ExportRequest) -> ProgressGenerator[str]:
        job, output_path, capture_options = request.job, request.output_path, request.capture_options
        validate_export(output_path, job.iterate_all_input_paths(), request.report_filter, capture_options)
        if self._find_document(job.run_key) is None:
            for message in self._stream_inspection(job):
                is_incomplete_run = isinstance(message, RunMessage) and "missing_outputs" in message.run
                if is_incomplete_run or not isinstance(message, StageMessage | RunMessage):
                    yield message
        document = self._find_document(job.run_key)
        assert document is not None
        notices = request.notices if capture_options.weights else map(redact_message, request.notices)
        document = document | {"notices": [*document["notices"], *notices]}
        if request.accuracy:
            document["accuracy"] = request.accuracy
        if request.checks:
            document["checks"] = request.checks
        yield ProgressMessage(f"Writing {output_path.name}")
        if output_path.suffix.lower() == CAPTURE_SUFFIX:
            from stridescope.capture_builder import save_capture  # Opening a model does not need it.

            # A model that fails to compile has no session, but still has a graph to capture.
            session = None
            if any(capture_options):
                session = self._cache.load_inputs(job)
            elif document["outcome"]:
                session = self._cache.get_session(job)
            save_capture(session, document, output_path, capture_options)
        else:
            yield from map(NoticeMessage, write_report(Recording(document), output_path, request.report_filter))
        return formatting.format_run_conditions(document)


def _tune_kernels(job: Job, round_count: int | None) -> ProgressGenerator[TuningResult]:
    from stridescope import tuning  # Opening a model does not need it.

    if not isinstance(session := create_session(job), Session):
        raise create_own_engine_error("tune", job.options)
    yield from warm_up_kernels(session)
    return (yield from tuning.tune_tiles(session, round_count or tuning.DEFAULT_ROUND_COUNT))
