"""Serves requests about a model's file, whether or not the model compiles."""

from typing import Any, assert_never

from stridescope.debug.records import TensorSlice, TensorStatistics
from stridescope.debug.slices import TensorSlicer, compute_statistics
from stridescope.errors import InputError, ModelError
from stridescope.files import check_output_path, write_arrays
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage, ResultMessage
from stridescope.model_file import ModelFile
from stridescope_inspector.worker import file_requests
from stridescope_inspector.worker.job import Job


class FileService:
    def __init__(self) -> None:
        self._cached_file: tuple[object, ModelFile] | None = None
        self._cached_tensor: tuple[str, Array, TensorStatistics] | None = None
        """The last initializer that was read, since each of its slices is a separate request."""

    def handle_request(self, request: file_requests.FileRequest) -> ProgressGenerator[ResultMessage[Any]]:
        # Reading weights needs neither the Markdown renderer nor the passes, so they are imported on demand.
        match request:
            case file_requests.OpDocumentationRequest(op_title, opsets):
                from stridescope_inspector.service.op_documentation import render_op_documentation

                return request.create_result(render_op_documentation(op_title, opsets))
            case file_requests.FileRecordRequest(job):
                return request.create_result(self._open_file(job).record)
            case file_requests.ReadInitializerRequest():
                return request.create_result(self._read_slice(request))
            case file_requests.SaveInitializerRequest(job, output_path, name):
                check_output_path(output_path, [".npy"], job.iterate_all_input_paths())
                write_arrays(output_path, {name: self._open_file(job).read_initializer(name)})
                return request.create_result(None)
            case file_requests.InitializerStatisticsRequest(job, node_paths):
                return request.create_result((yield from _compute_statistics(self._open_file(job), node_paths)))
            case file_requests.ExtractSubgraphRequest(job, output_path, spec):
                from stridescope.extraction.extractor import extract_subgraph

                job.check_file_unchanged()
                file = self._open_file(job)
                operation = extract_subgraph(file.path, file.graph, spec, output_path, job.input_spec, job.input_paths)
                return request.create_result((yield from operation))
            case _:
                assert_never(request)

    def _open_file(self, job: Job) -> ModelFile:
        if job.path is None:
            raise InputError("this graph is from the Builder, and has no file")
        if self._cached_file is None or self._cached_file[0] != (job.path, job.revision):
            job.check_file_unchanged()
            self._cached_file, self._cached_tensor = ((job.path, job.revision), ModelFile(job.path)), None
        return self._cached_file[1]

    def _read_slice(self, request: file_requests.ReadInitializerRequest) -> TensorSlice:
        file = self._open_file(request.job)
        if self._cached_tensor is None or self._cached_tensor[0] != request.name:
            array = file.read_initializer(request.name)
            self._cached_tensor = request.name, array, compute_statistics(array)
        name, array, statistics = self._cached_tensor
        slicer = TensorSlicer(array.shape, request.spec)
        # The letters of activation axes do not apply to weights.
        labels = [f"d{axis}" for axis in range(array.ndim)]
        return slicer.build_slice(name, array[slicer.region], statistics, "As stored in the file.", labels)


def _compute_statistics(
    file: ModelFile, node_paths: tuple[str, ...]
) -> ProgressGenerator[file_requests.StatisticsByPath]:
    statistics: file_requests.StatisticsByPath = {}
    for index, node_path in enumerate(node_paths):
        yield ProgressMessage("Reading initializers", index, len(node_paths))
        try:
            statistics[node_path] = file.compute_statistics(node_path)
        except ModelError as error:
            statistics[node_path] = str(error)
    return statistics
