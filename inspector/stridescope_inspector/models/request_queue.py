"""A window's requests to its workers: long tasks with progress, cached queries, and graph layouts."""

from collections.abc import Callable

from psygnal import Signal

from stridescope.messages import Message, ProgressMessage, Request
from stridescope_inspector.models.query_cache import QueryCache, QueryResult, create_query_key
from stridescope_inspector.models.workers import WindowWorkers
from stridescope_inspector.worker.client import WorkerError
from stridescope_inspector.worker.requests import JobRequest


class RequestQueue:
    """Sends requests without blocking. Their callbacks run in `workers.poll_messages`."""

    request_sent = Signal()
    """`workers` must be polled until they are idle."""
    request_finished = Signal()

    def __init__(self, workers: WindowWorkers, has_plan: Callable[[], bool]) -> None:
        """`has_plan` returns whether the open model is compiled, which queries about the model require."""
        self.workers = workers
        self.progress: ProgressMessage | None = None
        """The progress of the running task, or None if there is none."""
        self._has_plan = has_plan
        self._engine_queries = QueryCache(workers.engine, self.request_sent, self.request_finished)
        self._model_queries = QueryCache(workers.engine, self.request_sent, self.request_finished)

    @property
    def is_busy(self) -> bool:
        """Whether a task is running. Queries and layouts do not count."""
        return self.progress is not None

    @property
    def is_cancelable(self) -> bool:
        return self.is_busy or bool(self._model_queries.pending_keys)

    def start_task[Result](
        self,
        request: Request[Result],
        label: str,
        *,
        on_result: Callable[[Result], None],
        on_error: Callable[[WorkerError], None],
        on_message: Callable[[Message], None],
    ) -> None:
        """Send a long request to the engine, and track its progress.

        Args:
            request: The task.
            label: The progress text until the first progress message arrives.
            on_result: Called if the task succeeds, after `progress` is reset. It may start another task.
            on_error: Called likewise if the task fails.
            on_message: Called with each message, after `progress` is updated.
        """

        def handle_message(message: Message) -> None:
            if isinstance(message, ProgressMessage):
                self.progress = message
            on_message(message)

        def finish_task[Value](callback: Callable[[Value], None], value: Value) -> None:
            self.progress = None
            callback(value)
            self.request_finished.emit()

        self.progress = ProgressMessage(label)
        self.workers.engine.send_request(
            request,
            on_result=lambda result: finish_task(on_result, result),
            on_error=lambda error: finish_task(on_error, error),
            on_message=handle_message,
        )
        self.request_sent.emit()

    def request_layout[Result](
        self, request: Request[Result], *, on_result: Callable[[Result], None], on_error: Callable[[WorkerError], None]
    ) -> None:
        self.workers.layout.send_request(request, on_result=on_result, on_error=on_error)
        self.request_sent.emit()

    def query_engine[Value](self, request: Request[Value]) -> QueryResult[Value]:
        """Return the cached result of a query that does not depend on the open model."""
        return self._engine_queries.fetch_result(request)

    def query_model[Value](self, request: JobRequest[Value]) -> QueryResult[Value]:
        """Return the cached result for the current job. If it is not ready, query again on `request_finished`."""
        if self.is_busy:
            return self._model_queries.get(create_query_key(request), QueryResult())
        if not self._has_plan():
            return QueryResult(is_ready=True, error="the model was not compiled")
        return self._model_queries.fetch_result(request)

    def query_latest[Value](self, request: JobRequest[Value]) -> QueryResult[Value]:
        """Like `query_model`, for large results: one request of each type is pending, and one result is cached."""
        return self._model_queries.fetch_latest(request, lambda: self.query_model(request))

    def clear_model_queries(self) -> None:
        self._model_queries.clear()

    def cancel_engine_requests(self) -> None:
        """Kill the engine worker. The callbacks of its pending requests are never called."""
        self.workers.engine.cancel()
        self.progress = None
        self._model_queries.cancel_pending()
        # Evicted rather than failed, so that they are sent again to the next worker.
        self._engine_queries.evict_keys(self._engine_queries.pending_keys)
