"""What the open model's file holds. A worker of its own reads it, so that it never waits for a compilation."""

from functools import partial

from psygnal import Signal

from stridescope.debug.records import SliceSpec, TensorSlice
from stridescope.document import FileRecord, InitializerRecord
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.models.query_cache import QueryCache, QueryResult
from stridescope_inspector.worker.file_requests import (
    InitializerStatisticsRequest,
    OpDocumentationRequest,
    ReadInitializerRequest,
    StatisticsByPath,
)

_BATCH_BYTES = 32 << 20
_MAX_BATCH_SIZE = 1000


class FileContentsModel:
    query_finished = Signal()
    statistics_changed = Signal()

    def __init__(self, inspection: Inspection) -> None:
        self._inspection, self._worker = inspection, inspection.workers.file_reader
        self.statistics: StatisticsByPath = {}
        self._queries = QueryCache(self._worker, inspection.requests.request_sent, self.query_finished)
        self._file_key: object = None
        self._is_reading_statistics = False
        inspection.document_replaced.connect(self._invalidate_results)

    @property
    def record(self) -> FileRecord | None:
        model = self._inspection.document["model"]
        return model.get("file") if model else None

    @property
    def initializers(self) -> list[InitializerRecord]:
        return self.record["initializers"] if self.record else []

    @property
    def is_readable(self) -> bool:
        """False for a capture or a report, which lists the initializers but does not hold them."""
        return self.record is not None and not self._inspection.is_recording

    def query_documentation(self, op_title: str) -> QueryResult[str]:
        return self._queries.fetch_result(
            OpDocumentationRequest(op_title, self.record["opsets"] if self.record else {})
        )

    def query_slice(self, node_path: str, spec: SliceSpec) -> QueryResult[TensorSlice]:
        request = ReadInitializerRequest(self._inspection.job, node_path, spec)
        return self._queries.fetch_latest(request, partial(self._queries.fetch_result, request))

    def request_statistics(self) -> None:
        """Read the next batch of initializers, if any. Batches are small, so that other queries run between them."""
        if self._is_reading_statistics or not self.is_readable:
            return
        node_paths: list[str] = []
        byte_count = 0
        for row in self.initializers:
            if row["node"] not in self.statistics and byte_count < _BATCH_BYTES and len(node_paths) < _MAX_BATCH_SIZE:
                node_paths.append(row["node"])
                byte_count += row["bytes"] or 0
        if node_paths:
            self._is_reading_statistics = True
            self._worker.send_request(
                InitializerStatisticsRequest(self._inspection.job, tuple(node_paths)),
                on_result=self._store_statistics,
                on_error=lambda error: self._store_statistics(dict.fromkeys(node_paths, str(error))),
            )
            self._inspection.requests.request_sent.emit()

    def _store_statistics(self, statistics: StatisticsByPath) -> None:
        self.statistics.update(statistics)
        self._is_reading_statistics = False
        self.statistics_changed.emit()

    def _invalidate_results(self) -> None:
        job = self._inspection.job
        if self._file_key != (job.path, job.revision):
            self._file_key, self._is_reading_statistics = (job.path, job.revision), False
            if self._worker.is_busy:
                self._worker.cancel()
            self.statistics.clear()
            self._queries.clear()
