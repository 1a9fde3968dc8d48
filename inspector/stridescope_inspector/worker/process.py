"""One worker process, as its parent sees it."""

import io
import os
import pickle
import queue
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from stridescope.files import remove_temporary_files
from stridescope.messages import Request
from stridescope.reports.formatting import escape_multiline_text
from stridescope_inspector.worker import transport
from stridescope_inspector.worker.spawn import spawn_worker

_SIGKILL = 9
"""Windows does not define `signal.SIGKILL`."""
_RELAY_TIMEOUT_SECONDS = 1.0
"""A compiler that the driver started can keep the worker's standard error open."""


class WorkerProcess:
    """Background threads move the bytes, so the caller never blocks on a pipe."""

    def __init__(self, service_name: str) -> None:
        self.process = spawn_worker(service_name)
        self._stderr_thread = threading.Thread(target=relay_to_stderr, args=(self.process.stderr,), daemon=True)
        self._stderr_thread.start()
        self._output_paths: set[Path] = set()
        self._worker_pid = self.process.pid
        """Replaced by the pid that the worker reports. In a virtual environment on Windows, `process` is a launcher."""
        self._request_frames: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.response_frames: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        """None follows the last frame, once the process has exited."""
        self.decoder = transport.ResponseDecoder()
        threading.Thread(target=self._write_frames, args=(self.process.stdin,), daemon=True).start()
        threading.Thread(target=self._read_frames, args=(self.process.stdout,), daemon=True).start()

    def send_request(self, request: Request[Any]) -> None:
        self._output_paths.update(request.output_paths)
        self._request_frames.put(pickle.dumps(request))

    def _write_frames(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            while (frame := self._request_frames.get()) is not None:
                transport.write_frame(pipe, frame)

    def _read_frames(self, pipe: IO[bytes]) -> None:
        with pipe:
            frames = transport.read_frames(pipe)
            self._worker_pid = int(next(frames, self._worker_pid))
            for frame in frames:
                self.response_frames.put(frame)
        self.join()
        self.response_frames.put(None)

    def join(self) -> None:
        self.process.wait()
        remove_temporary_files(tuple(self._output_paths), self._worker_pid)
        self._stderr_thread.join(_RELAY_TIMEOUT_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self._request_frames.put(None)

    @property
    def exit_description(self) -> str:
        status = self.process.returncode
        if status == -_SIGKILL:
            return "was killed, possibly because the system ran out of memory"
        return f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"

    @property
    def was_killed(self) -> bool:
        """Whether another program or the OOM killer ended it, in which case the running kernel is not at fault."""
        return -self.process.returncode in (signal.SIGTERM, _SIGKILL)


def relay_to_stderr(pipe: IO[bytes]) -> None:
    """Copy a worker's output to standard error, escaped: drivers and other engines log names from the model."""
    with io.TextIOWrapper(pipe, "utf-8", "backslashreplace") as lines:
        for line in lines:
            # Not sys.stderr, whose lock a daemon thread must not hold at interpreter shutdown.
            with suppress(OSError):
                os.write(2, escape_multiline_text(line).encode())
