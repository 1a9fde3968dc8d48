"""Serves requests about a capture, a JSON report or another engine's saved graph from the file alone."""

from pathlib import Path
from typing import Any

from stridescope.debug.records import TensorSlice, ValueView
from stridescope.errors import InputError
from stridescope.files import write_arrays
from stridescope.messages import NoticeMessage, ProgressGenerator, RecordingEndMessage, ResultMessage
from stridescope.reports import formatting, load
from stridescope.reports.recording import CAPTURE_SUFFIX, Recording
from stridescope.reports.storage.capture import copy_capture
from stridescope_inspector.exports.registry import validate_export, write_report
from stridescope_inspector.worker import requests
from stridescope_inspector.worker.file_requests import FileRecordRequest
from stridescope_inspector.worker.job import Job


class RecordingService:
    def __init__(self) -> None:
        self._cached_recording: tuple[object, Recording] | None = None

    def handle_request(self, request: requests.JobRequest[Any]) -> ProgressGenerator[ResultMessage[Any]]:
        match request:
            case requests.InspectRequest(job):
                yield from self._load_recording(job).iter_messages()
                yield RecordingEndMessage()
                return request.create_result(None)
            case FileRecordRequest(job):
                if not ((model := self._load_recording(job).document["model"]) and "file" in model):
                    raise _create_model_required_error(job)
                return request.create_result(model["file"])
            case requests.ExportRequest():
                return request.create_result((yield from self._export_file(request)))
            case requests.PeakPerformanceRequest(job):
                return request.create_result(self._load_recording(job).document["ceilings"])
            case requests.KernelSourceRequest(job, node_id):
                return request.create_result(self._load_recording(job).kernels.get(node_id))
            case requests.ReadSliceRequest():
                return request.create_result(self._read_slice(request))
            case requests.SaveTensorRequest(job, output_path, node_name, view):
                write_arrays(output_path, {node_name: self._read_tensor(job, node_name, view)})
                return request.create_result(None)
            case _:
                raise _create_model_required_error(request.job)

    def _export_file(self, request: requests.ExportRequest) -> ProgressGenerator[str]:
        job, output_path, capture_options = request.job, request.output_path, request.capture_options
        validate_export(output_path, job.input_paths, request.report_filter, capture_options)
        recording = self._load_recording(job)
        if output_path.suffix.lower() != CAPTURE_SUFFIX:
            yield from map(NoticeMessage, write_report(recording, output_path, request.report_filter))
        elif job.recording_kind == "JSON report" or capture_options.tensors or capture_options.nodes:
            raise _create_model_required_error(job)
        else:
            job.check_file_unchanged()
            copy_capture(recording, output_path, capture_options.weights)
        return formatting.format_run_conditions(recording.document)

    def _read_slice(self, request: requests.ReadSliceRequest) -> TensorSlice:
        array = self._read_tensor(request.job, request.node_name, request.spec.view)
        # Imported here because it loads numpy, which opening a recording does not need.
        from stridescope.debug.slices import label_final_plan, slice_host_array

        tensor_slice = slice_host_array(request.node_name, array, request.spec)
        return label_final_plan(tensor_slice) if request.stage_name else tensor_slice

    def _read_tensor(self, job: Job, node_id: str, view: ValueView) -> Any:
        tensors = self._load_recording(job).tensors
        if view != "logical":
            raise _create_model_required_error(job)
        if node_id not in tensors:
            raise InputError(f"this file holds no value of {node_id}; make a capture with --tensors or --tensor NODE")
        return tensors[node_id]

    def _load_recording(self, job: Job) -> Recording:
        key = job.path, job.profile_path, job.revision
        if self._cached_recording is None or self._cached_recording[0] != key:
            job.check_file_unchanged()
            self._cached_recording = key, load(job.source, job.profile_path)
        return self._cached_recording[1]


def _create_model_required_error(job: Job) -> InputError:
    return InputError(f"{Path(job.source).name} is a {job.recording_kind}, and this needs the model itself")
