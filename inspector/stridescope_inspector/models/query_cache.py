"""A cache of the queries that panels send to the engine while they are drawn. Each query is sent once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import astuple
from psygnal import SignalInstance

from stridescope.messages import Request
from stridescope_inspector.worker.client import Worker, WorkerError
from stridescope_inspector.worker.job import Job

type QueryKey = tuple[type, str]
"""A request's class, and its fields as text."""


def create_query_key(request: Request[Any]) -> QueryKey:
    """The key omits the job, because the cache is cleared when the job changes."""
    return type(request), repr([value for value in astuple(request) if not isinstance(value, Job)])


@dataclass
class QueryResult[Value]:
    is_ready: bool = False
    value: Value | None = None
    error: str | None = None


class QueryCache(dict[QueryKey, QueryResult[Any]]):
    def __init__(self, worker: Worker, request_sent: SignalInstance, request_finished: SignalInstance) -> None:
        self._worker, self._request_sent, self._request_finished = worker, request_sent, request_finished

    @property
    def pending_keys(self) -> list[QueryKey]:
        return [key for key, result in self.items() if not result.is_ready]

    def fetch_result[Value](self, request: Request[Value]) -> QueryResult[Value]:
        """Return the cached result of `request`. On a miss, send it and return a result that is filled in later."""
        key = create_query_key(request)
        if key not in self:
            result = self[key] = QueryResult[Value]()

            def handle_result(value: Value) -> None:
                result.is_ready, result.value, result.error = True, value, None
                self._request_finished.emit()

            def handle_error(error: WorkerError) -> None:
                result.is_ready, result.error = True, str(error)
                self._request_finished.emit()

            self._worker.send_request(request, on_result=handle_result, on_error=handle_error)
            self._request_sent.emit()
        return self[key]

    def fetch_latest[Value](
        self, request: Request[Value], fetch: Callable[[], QueryResult[Value]]
    ) -> QueryResult[Value]:
        """Call `fetch` unless a request of the same type is pending, and evict the other results of that type."""
        if any(request_type is type(request) for request_type, _ in self.pending_keys):
            return QueryResult()
        result = fetch()
        self.evict_keys([key for key in self if key[0] is type(request) and self[key] is not result])
        return result

    def evict_keys(self, keys: list[QueryKey]) -> None:
        for key in keys:
            del self[key]

    def cancel_pending(self) -> None:
        for key in self.pending_keys:
            self[key].is_ready, self[key].error = True, "canceled"
