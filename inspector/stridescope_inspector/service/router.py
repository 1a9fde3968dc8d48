"""The engine worker's service, which routes each request by the kind of file that its job names."""

import gc
import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stridescope.messages import ProgressGenerator, ResultMessage
from stridescope.options import OWN_ENGINE
from stridescope.version import __version__
from stridescope_inspector.service import first_view
from stridescope_inspector.worker.file_requests import FileRequest
from stridescope_inspector.worker.job import Job, read_file_signature
from stridescope_inspector.worker.requests import (
    BenchmarkRequest,
    EngineRequest,
    ExportRequest,
    InspectRequest,
    JobRequest,
    RunRequest,
    VerifyRequest,
)

if TYPE_CHECKING:
    from stridescope_inspector.service.file_service import FileService
    from stridescope_inspector.service.model_service import ModelService
    from stridescope_inspector.service.recording_service import RecordingService


class ServiceRouter:
    def __init__(self) -> None:
        self._model_service: ModelService | None = None

    @cached_property
    def _recording_service(self) -> "RecordingService":
        from stridescope_inspector.service.recording_service import RecordingService

        return RecordingService()

    @cached_property
    def _file_service(self) -> "FileService":
        from stridescope_inspector.service.file_service import FileService

        return FileService()

    def handle_request(self, request: EngineRequest | FileRequest) -> ProgressGenerator[ResultMessage[Any]]:
        if not (isinstance(request, InspectRequest) and request.is_first_view):
            return self._route_request(request)
        is_importing = self._model_service is None and first_view.can_stream_import(request.job)
        return first_view.insert_groups(self._open_model(request) if is_importing else self._route_request(request))

    def _open_model(self, request: InspectRequest) -> ProgressGenerator[ResultMessage[Any]]:
        """Send the imported graph first, since importing the rest of the engine takes as long again."""
        imported_model = yield from first_view.stream_import(request.job)
        return (yield from first_view.skip_import(self._route_request(request, imported_model)))

    def _route_request(
        self, request: EngineRequest | FileRequest, imported_model: first_view.ImportedModel | None = None
    ) -> ProgressGenerator[ResultMessage[Any]]:
        if isinstance(request, JobRequest) and request.job.recording_kind:
            return self._recording_service.handle_request(request)
        if isinstance(request, FileRequest):
            return self._file_service.handle_request(request)
        if isinstance(request, InspectRequest | ExportRequest | RunRequest | BenchmarkRequest | VerifyRequest):
            _preload_compilers(request.job)
        if self._model_service is None:
            # Importing the engine takes longer than loading most captures.
            from stridescope_inspector.service.model_service import ModelService

            if imported_model is None:
                gc.freeze()  # Only modules are alive, and the first collection would take 0.1 s to scan them.
            self._model_service = ModelService(imported_model)
        return self._model_service.handle_request(request)


def _preload_compilers(job: Job) -> None:
    """Let the driver load its compiler while the engine is imported, if `job` will probably need it."""
    options = job.options
    if job.run and job.path and options.engine == OWN_ENGINE and options.device != "reference":
        from stridescope.runtime.opencl.pocl_compilers import preload_compilers

        preload_compilers(
            repr((__version__, os.path.abspath(job.path), read_file_signature(job.path), options.precision))
        )
