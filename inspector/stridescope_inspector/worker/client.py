"""The client of a worker process. The process starts on demand, so a request after a crash or a cancel succeeds."""

import queue
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from stridescope.errors import StridescopeError
from stridescope.messages import ErrorMessage, KernelEndMessage, KernelStartMessage, Message, Request, ResultMessage
from stridescope_inspector.worker.job import DEFAULT_KERNEL_TIMEOUT_SECONDS
from stridescope_inspector.worker.process import WorkerProcess
from stridescope_inspector.worker.transport import Response

_POLL_INTERVAL_SECONDS = 0.1


class KernelFailure(NamedTuple):
    """A kernel that crashed the worker or timed out."""

    node: str
    cause: Literal["crash", "hang"]


class WorkerError(StridescopeError):
    """A request failed in the worker, or the worker crashed or timed out."""

    def __init__(self, error: ErrorMessage) -> None:
        super().__init__(error.text)
        self.kind, self.node_id, self.line = error.kind, error.node_id, error.line

    @property
    def kernel_failure(self) -> KernelFailure | None:
        match self.kind:
            case "crash" | "hang" if self.node_id:
                return KernelFailure(self.node_id, self.kind)
        return None


@dataclass(frozen=True)
class _PendingRequest[Result]:
    request: Request[Result]
    on_result: Callable[[Result], None]
    on_error: Callable[[WorkerError], None]
    on_message: Callable[[Message], None] | None


class _RunningKernel(NamedTuple):
    node_id: str
    start_time: float


class Worker:
    """Sends requests to one service, which handles them in order. `service_name` is `MODULE:CLASS`."""

    def __init__(self, service_name: str, kernel_timeout_seconds: float = DEFAULT_KERNEL_TIMEOUT_SECONDS) -> None:
        self._service_name, self.kernel_timeout_seconds = service_name, kernel_timeout_seconds
        self.kernel_failure: KernelFailure | None = None
        """Set if a kernel caused the most recently finished request to fail."""
        self._running_kernel: _RunningKernel | None = None
        self._process: WorkerProcess | None = None
        self._killed_processes: list[WorkerProcess] = []
        """Those that may not have exited yet."""
        self._pending_requests: deque[_PendingRequest[Any]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_busy(self) -> bool:
        return bool(self._pending_requests)

    @property
    def pid(self) -> int | None:
        return self._process.process.pid if self._process else None

    def start(self) -> WorkerProcess:
        """Start the process, unless it is running. Calling this early hides its start-up time."""
        if self._process and not self._pending_requests and self._process.process.poll() is not None:
            self.cancel()
        self._process = self._process or WorkerProcess(self._service_name)
        return self._process

    def send_request[Result](
        self,
        request: Request[Result],
        *,
        on_result: Callable[[Result], None],
        on_error: Callable[[WorkerError], None],
        on_message: Callable[[Message], None] | None = None,
    ) -> None:
        """Queue `request` without blocking. `poll_messages` calls the callbacks, unless `cancel` comes first.

        Args:
            request: The operation, which must be one that the service handles.
            on_result: Called once if the request succeeds.
            on_error: Called once if it fails.
            on_message: Called before those with each record, notice and progress message.
        """
        self._enqueue_request(_PendingRequest(request, on_result, on_error, on_message))

    def execute_request[Result](
        self, request: Request[Result], on_message: Callable[[Message], None] | None = None
    ) -> Result:
        """Send `request`, and block until it finishes.

        Args:
            request: The operation, which must be one that the service handles.
            on_message: Called with each record, notice and progress message.

        Returns:
            The request's result.

        Raises:
            WorkerError: The request failed, the worker crashed, or a kernel timed out.
        """
        results: list[Result] = []
        errors: list[WorkerError] = []
        self.send_request(request, on_result=results.append, on_error=errors.append, on_message=on_message)
        while not (results or errors):
            self.poll_messages(_POLL_INTERVAL_SECONDS, should_block=True)
        if errors:
            raise errors[0]
        return results[0]

    def poll_messages(self, timeout_seconds: float, should_block: bool = False) -> None:
        """Dispatch received frames for about `timeout_seconds` at most, or with `should_block`, wait for one frame."""
        deadline = time.perf_counter() + timeout_seconds
        while self._process and self._pending_requests and time.perf_counter() < deadline:
            try:
                frame = self._process.response_frames.get(should_block, timeout_seconds)
            except queue.Empty:
                self._check_kernel_timeout()
                return
            if frame is None:
                if self._process.was_killed:
                    self._running_kernel = None
                self._recover_from_failure("crash", self._process.exit_description)
            elif (response := self._process.decoder.decode_frame(frame)) is not None:
                self._dispatch_response(response)
            if should_block:
                return

    def cancel(self) -> None:
        """Kill the process and drop the pending requests, without waiting for it to exit."""
        if self._process:
            self._process.kill()
            still_running = [killed for killed in self._killed_processes if killed.process.returncode is None]
            self._killed_processes = [*still_running, self._process]
        self._process = self._running_kernel = None
        self._pending_requests.clear()

    def close(self) -> None:
        self.cancel()
        while self._killed_processes:
            self._killed_processes.pop().join()

    def _enqueue_request(self, pending: _PendingRequest[Any]) -> None:
        self.start().send_request(pending.request)
        self._pending_requests.append(pending)

    def _dispatch_response(self, response: Response) -> None:
        match response:
            case KernelStartMessage(node_id):
                self._running_kernel = _RunningKernel(node_id, time.perf_counter())
            case KernelEndMessage():
                self._running_kernel = None
            case ResultMessage(value):
                self._running_kernel = self.kernel_failure = None
                self._pending_requests.popleft().on_result(value)
            case ErrorMessage():
                self._running_kernel = self.kernel_failure = None
                self._pending_requests.popleft().on_error(WorkerError(response))
            case _:
                if on_message := self._pending_requests[0].on_message:
                    on_message(response)

    def _check_kernel_timeout(self) -> None:
        timeout = self.kernel_timeout_seconds
        if self._running_kernel and time.perf_counter() - self._running_kernel.start_time > timeout:
            self._recover_from_failure("hang", f"did not return in {timeout:g} s, so its worker was stopped")

    def _recover_from_failure(self, kind: Literal["crash", "hang"], description: str) -> None:
        """Fail the current request, and resend the queued ones to a new process."""
        failed, *queued = self._pending_requests
        node_id = self._running_kernel.node_id if self._running_kernel else None
        subject = f"the kernel of {node_id}" if node_id else "the worker process"
        error = WorkerError(ErrorMessage(kind, f"{subject} {description}", node_id))
        self.kernel_failure = error.kernel_failure
        self.cancel()
        for pending in queued:
            self._enqueue_request(pending)
        failed.on_error(error)
