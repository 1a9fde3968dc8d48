"""The requests about a model's file, which need no compiled model and no device."""

from stridescope.debug.records import SliceSpec, TensorSlice, TensorStatistics
from stridescope.document import FileRecord
from stridescope.extraction.records import ExtractionResult, SubgraphSpec
from stridescope.messages import Request
from stridescope_inspector.worker.requests import JobRequest, WriteRequest

type StatisticsByPath = dict[str, TensorStatistics | str]
"""By node path, an initializer's statistics, or the reason that it cannot be read."""


class FileRecordRequest(JobRequest[FileRecord], frozen=True):
    """Get the file's header and the list of its initializers."""


class ReadInitializerRequest(JobRequest[TensorSlice], frozen=True):
    name: str
    spec: SliceSpec


class SaveInitializerRequest(WriteRequest[None], frozen=True):
    name: str


class InitializerStatisticsRequest(JobRequest[StatisticsByPath], frozen=True):
    node_paths: tuple[str, ...]


class ExtractSubgraphRequest(WriteRequest[ExtractionResult], frozen=True):
    spec: SubgraphSpec


class OpDocumentationRequest(Request[str], frozen=True):
    """Render the schema of an op as rich text."""

    op_title: str
    opsets: dict[str, int]


# Not a `type` statement, whose alias `isinstance` does not accept.
FileRequest = (
    FileRecordRequest
    | ReadInitializerRequest
    | SaveInitializerRequest
    | InitializerStatisticsRequest
    | ExtractSubgraphRequest
    | OpDocumentationRequest
)
