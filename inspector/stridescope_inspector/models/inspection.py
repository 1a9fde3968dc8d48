"""The document state of a window: the open model's document, the job that produced it, and loading the next one."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import msgspec
from psygnal import Signal

from stridescope.accuracy_records import AccuracyReport
from stridescope.debug.records import Verification
from stridescope.document import StageRecord, create_document
from stridescope.messages import (
    DeviceMessage,
    GroupsMessage,
    KnownStageMessage,
    Message,
    NoticeMessage,
    ProgressMessage,
    RecordingEndMessage,
    RunMessage,
    StageMessage,
    apply_message,
)
from stridescope.options import InputSpec, Options
from stridescope.reports import formatting
from stridescope.reports.accuracy.node_errors import NodeErrorIndex
from stridescope.reports.layer_names import LayerNames
from stridescope_inspector.graph_layout.group_tree import GroupTree
from stridescope_inspector.models.request_queue import RequestQueue
from stridescope_inspector.models.workers import WindowWorkers
from stridescope_inspector.worker.client import WorkerError
from stridescope_inspector.worker.job import Job, JobSource, read_file_signature
from stridescope_inspector.worker.requests import InspectRequest, JobRequest, MeasureRequest

_MAX_AUTOMATIC_LOAD_SECONDS = 0.5
"""If another engine loads the model within this time, its passes are loaded without being asked for."""


def drop_model_specific_options(options: Options) -> Options:
    return replace(options, disabled_passes=(), overrides=(), kernels=())


class Inspection:
    """A load fills a new document, which replaces the current one only when it can be shown, so a failure is safe."""

    document_replaced = Signal()
    stage_added = Signal()
    groups_received = Signal()
    measurements_changed = Signal()
    accuracy_recorded = Signal()
    status_changed = Signal()
    """`requests.progress`, `error` or the document's notices changed."""
    load_finished = Signal()

    def __init__(self, job: Job, workers: WindowWorkers | None = None) -> None:
        """Start loading `job`, unless it has no source. New workers are started if `workers` is None."""
        self.job = replace(job, source=None)
        """The job that produced `document`."""
        self.requested_job = self.job
        """The job that is being loaded, or `job` if there is none."""
        self.document = create_document()
        self.group_trees: dict[int, GroupTree] = {}
        """The groups that the worker has detected in `document`, by stage index."""
        self.is_recording = False
        """Whether `document` is from a capture, report or profile, which cannot be compiled or run."""
        self.is_loading_recording = False
        """The same for the document of `requested_job`."""
        self.loads_passes_automatically = True
        self.has_pending_updates = False
        """Set by the window while its panels lag behind `document`."""
        self.error: str | None = None
        self.extra_inputs: set[str] = set()
        """Files that were read or saved for the model after it was opened. No export may overwrite them."""
        self.workers = workers or WindowWorkers(job.kernel_timeout_seconds)
        self.requests = RequestQueue(self.workers, has_plan=lambda: bool(self.document["outcome"]))

        self._incoming_document = self.document
        self._incoming_trees = self.group_trees
        self._expects_groups = False
        self._revisions = count(1)
        self._layer_names_entry = self.document, 0, LayerNames()
        self._accuracy_entry: tuple[object, NodeErrorIndex] | None = None
        self._verification_entry: tuple[object, Verification] | None = None
        self._defers_loads = False
        self._deferred_job: Job | None = None
        self._deferred_error: str | None = None
        """The error of an uninterruptible task, which is shown again when the deferred load finishes."""
        if job.source is not None:
            self.load_job(job)

    @property
    def accuracy(self) -> NodeErrorIndex | None:
        """The accuracy analysis of the open file, if there is one. It names its own options and samples."""
        key = self.job.path, self.job.revision
        if self._accuracy_entry and self._accuracy_entry[0] == key:
            return self._accuracy_entry[1]
        self._accuracy_entry = (key, NodeErrorIndex(self.document["accuracy"])) if "accuracy" in self.document else None
        return self._accuracy_entry and self._accuracy_entry[1]

    @property
    def verification(self) -> Verification | None:
        """The verification result for the current plan and inputs, if there is one."""
        if checks := self.document.get("checks"):
            return checks["verification"]
        run_key, verification = self._verification_entry or (None, None)
        return verification if run_key == self.job.run_key else None

    @property
    def layer_names(self) -> LayerNames:
        document, stage_count, names = self._layer_names_entry
        if document is not self.document:
            stage_count, names = 0, LayerNames()
        names.update(LayerNames.from_stages(self.document["stages"][stage_count:]))
        self._layer_names_entry = self.document, len(self.document["stages"]), names
        return names

    @property
    def uses_other_engine(self) -> bool:
        return formatting.is_other_engine(self.document.get("engine"))

    @property
    def can_load_passes(self) -> bool:
        """Whether the document has another engine's final graph, but not yet its passes."""
        is_live = self.uses_other_engine and not self.is_recording and bool(self.document["outcome"])
        return is_live and not (self.job.loads_passes or self.requests.is_busy)

    @property
    def can_run_checks(self) -> bool:
        """Whether the model has run, and its worker is idle."""
        return bool(self.document["outcome"]) and not (self.requests.is_busy or self.is_recording)

    @property
    def is_awaiting_groups(self) -> bool:
        """Whether the worker is still detecting the groups of `document`, which would block the UI thread."""
        return self._expects_groups and self._incoming_document is self.document and not self.group_trees

    @property
    def is_waiting(self) -> bool:
        """Whether any request or update is pending, so that the window must keep polling."""
        return self.workers.is_busy or self.has_pending_updates

    def poll_messages(self, timeout_seconds: float) -> None:
        self.workers.poll_messages(timeout_seconds)

    def record_accuracy(self, job: Job, report: AccuracyReport) -> None:
        self._accuracy_entry = (job.path, job.revision), NodeErrorIndex(report)
        self.measurements_changed.emit()
        self.accuracy_recorded.emit()

    def record_verification(self, job: Job, verification: Verification) -> None:
        self._verification_entry = job.run_key, verification
        self.measurements_changed.emit()

    def report_error(self, error: str | None) -> None:
        self.error = error
        self.status_changed.emit()

    def close(self) -> None:
        self.workers.close()
        gc.unfreeze()

    def open_source(self, source: JobSource) -> None:
        self.load_job(replace(self.create_job(source), revision=next(self._revisions)))

    def create_sibling(self) -> "Inspection":
        """Return an empty inspection with its own workers, for another tab."""
        return Inspection(self.create_job(None))

    def create_job(self, source: JobSource) -> Job:
        """Return a job for another model, with the options that apply to any model."""
        options = drop_model_specific_options(self.requested_job.options)
        return Job(source, options, run=self.job.run, kernel_timeout_seconds=self.job.kernel_timeout_seconds)

    def reload_source(self) -> None:
        if self.requested_job.source is not None:
            self.load_job(replace(self.requested_job, revision=next(self._revisions)))

    def set_options(self, options: Options) -> None:
        if self.is_recording and not self.requests.is_busy:
            self.report_error("this file was recorded earlier; open the model itself to compile it with other options")
        elif self.requested_job.source is None:
            self.job = self.requested_job = replace(self.job, options=options)
        else:
            self.load_job(replace(self.requested_job, options=options))

    def select_engine(self, engine: str) -> None:
        """Switch to `engine` with its default options. The inputs are kept."""
        options = self.requested_job.options
        if engine != options.engine and self.requested_job.source is not None and not self.is_recording:
            self.load_job(replace(self.requested_job, options=options.with_engine(engine), loads_passes=False))
        elif engine != options.engine:
            self.set_options(options.with_engine(engine))

    def load_passes(self) -> None:
        if self.can_load_passes:
            self.load_job(replace(self.job, loads_passes=True))

    def set_pass_enabled(self, name: str, is_enabled: bool) -> None:
        options = self.requested_job.options
        disabled_passes = tuple(other for other in options.disabled_passes if other != name)
        if not is_enabled:
            disabled_passes += (name,)
        self.set_options(replace(options, disabled_passes=disabled_passes))

    def run_model(self, input_spec: InputSpec | None = None) -> None:
        """Measure the model again, on `input_spec` or, if that is None, on the current inputs."""
        job = replace(self.requested_job, input_spec=input_spec or self.requested_job.input_spec, run=True)
        # Different inputs can require a different plan, so they are compiled again.
        if self.document["outcome"] and not self.requests.is_busy and input_spec is None:
            self._start_job(MeasureRequest(job), "running")
        elif job.source is not None:
            self.load_job(job)

    def load_job(self, job: Job) -> None:
        """Load `job` into a new document, canceling the running task unless that is uninterruptible."""
        if self._defers_loads:
            self.requested_job = self._deferred_job = job
            return
        if self.requests.is_busy:
            self._interrupt_worker()
        signature = read_file_signature(job.path)
        revision = job.revision if job.file_signature in (None, signature) else next(self._revisions)
        self._incoming_document, self.is_loading_recording = create_document(), bool(job.recording_kind)
        job = replace(job, file_signature=signature, revision=revision)
        known_stage_count = len(self.document["stages"]) if revision == self.job.revision else 0
        self._incoming_trees, self._expects_groups = {}, not self._is_recompiling(job)
        request = InspectRequest(job, self.job.run_key, known_stage_count, is_first_view=self._expects_groups)
        self._start_job(request, "reading the model")

    def run_task[Result](
        self,
        request: JobRequest[Result],
        label: str,
        on_success: Callable[[Result], None],
        on_error: Callable[[WorkerError], None] | None = None,
    ) -> None:
        """Send a long request that does not replace the document. Without `on_error`, a failure sets `error`."""

        def handle_message(message: Message) -> None:
            if isinstance(message, NoticeMessage) and message.text not in self.document["notices"]:
                apply_message(self.document, message)
            self.status_changed.emit()

        def handle_result(result: Result) -> None:
            self.error = None
            on_success(result)
            self.status_changed.emit()

        def handle_error(error: WorkerError) -> None:
            self.error = None if on_error else str(error)
            if on_error:
                on_error(error)
            self.status_changed.emit()

        self.error = None
        job = replace(request.job, sidecar_paths=(*request.job.sidecar_paths, *self.extra_inputs))
        request = msgspec.structs.replace(request, job=job)
        self.requests.start_task(
            request, label, on_result=handle_result, on_error=handle_error, on_message=handle_message
        )
        self.status_changed.emit()

    def run_uninterruptible_task[Result](
        self, request: JobRequest[Result], label: str, on_success: Callable[[Result], None]
    ) -> None:
        """Like `run_task`, but loads are deferred until it finishes. `cancel_requests` still cancels it."""

        def finish_task(error: str | None) -> None:
            deferred_job, self._deferred_job, self._defers_loads = self._deferred_job, None, False
            if deferred_job:
                self.load_job(deferred_job)
                self._deferred_error = error
            self.report_error(error)

        def handle_result(result: Result) -> None:
            on_success(result)
            finish_task(None)

        self._defers_loads = True
        self.run_task(request, label, handle_result, lambda error: finish_task(str(error)))

    def cancel_requests(self) -> None:
        self._interrupt_worker()
        self._finish_job(None)
        self.requests.request_finished.emit()

    def _interrupt_worker(self) -> None:
        self.requests.cancel_engine_requests()
        self._defers_loads, self._deferred_job, self._deferred_error = False, None, None

    def _start_job(self, request: InspectRequest | MeasureRequest, label: str) -> None:
        self.requested_job, self.error = request.job, None
        self.requests.clear_model_queries()
        self.requests.start_task(
            request,
            label,
            on_result=lambda _: self._handle_success(request),
            on_error=lambda error: self._finish_job(str(error)),
            on_message=partial(self._handle_message, request.job, self.document["stages"]),
        )
        self.status_changed.emit()

    def _handle_success(self, request: InspectRequest | MeasureRequest) -> None:
        self._finish_job(None)
        is_fast = self.can_load_passes and self.document["stages"][-1]["seconds"] < _MAX_AUTOMATIC_LOAD_SECONDS
        if is_fast and self.loads_passes_automatically and isinstance(request, InspectRequest) and not self.error:
            self.load_passes()

    def _handle_message(self, job: Job, known_stages: list[StageRecord], message: Message) -> None:
        if isinstance(message, KnownStageMessage):
            message = StageMessage(known_stages[message.index])
        apply_message(self._incoming_document, message)
        if isinstance(message, StageMessage | RunMessage):
            # Records stay alive, and one full collection over a large model would block the UI thread.
            gc.freeze()
        match message:
            case ProgressMessage() | NoticeMessage() | DeviceMessage():
                self.status_changed.emit()
            case GroupsMessage(stage_index, tree):
                self._incoming_trees[stage_index] = tree
                if self._incoming_document is self.document:
                    self.groups_received.emit()
            case _ if self._incoming_document is not self.document:
                if self._is_incoming_document_ready(job, message):
                    self.job, self.document = job, self._incoming_document
                    self.is_recording, self.group_trees = self.is_loading_recording, self._incoming_trees
                    self.document_replaced.emit()
            case StageMessage():
                self.stage_added.emit()
            case RunMessage():
                self.job = job
                self.measurements_changed.emit()

    def _is_incoming_document_ready(self, job: Job, message: Message) -> bool:
        """Return whether the incoming document should replace the current one after `message`."""
        if self.is_loading_recording:
            # A recording arrives all at once, so drawing its first stage would be wasted work.
            return isinstance(message, RecordingEndMessage)
        return isinstance(message, RunMessage if self._is_recompiling(job) else StageMessage)

    def _is_recompiling(self, job: Job) -> bool:
        return job.revision == self.job.revision and bool(self.document["outcome"])

    def _finish_job(self, error: str | None) -> None:
        self.requested_job, self._incoming_document = self.job, self.document
        self.is_loading_recording = self.is_recording
        if self._expects_groups:
            # A load that fails or is canceled may end without them.
            self._expects_groups = False
            self.groups_received.emit()
        deferred_error, self._deferred_error = self._deferred_error, None
        self.report_error(deferred_error or error)
        self.load_finished.emit()
