"""The worker process: `python -m stridescope_inspector.worker.server MODULE:CLASS` serves requests in order."""

import gc
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn, Protocol

from stridescope.errors import StridescopeError
from stridescope.files import remove_temporary_files
from stridescope.messages import ErrorMessage, ProgressGenerator, Request, ResultMessage, StageMessage
from stridescope_inspector.worker import transport

_PIPE_BYTES = 1 << 20
_LARGE_NODE_COUNT = 4000
_output_paths: set[Path] = set()


class Service(Protocol):
    def handle_request(self, request: Any) -> ProgressGenerator[ResultMessage[Any]]:
        """Each service narrows `request` to the types that it serves."""


def serve_requests(service_name: str) -> None:
    # Move the pipes off the standard streams, to which drivers print.
    request_pipe, response_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform == "linux":
        import fcntl

        # The client reads only between its other work, and the default 64 kB would stall a large record.
        with suppress(OSError):
            fcntl.fcntl(response_pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    # On Windows, Ctrl+C reaches every process of the console.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    transport.raise_gc_thresholds()
    request_frames: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(request_pipe, request_frames), daemon=True).start()
    service: Service = pkgutil.resolve_name(service_name)()
    try:
        transport.write_frame(response_pipe, b"%d" % os.getpid())
        while True:
            for response in _execute_request(service, request_frames.get()):
                if isinstance(response, StageMessage) and response.stage["node_count"] >= _LARGE_NODE_COUNT:
                    # Stages and records stay alive. This moves them to the oldest generation without a scan.
                    gc.freeze()
                    gc.unfreeze()
                for frame in transport.encode_response(response):
                    transport.write_frame(response_pipe, frame)
    except OSError:
        _exit_process()


def _read_requests(pipe: IO[bytes], request_frames: queue.SimpleQueue[bytes]) -> None:
    for frame in transport.read_frames(pipe):
        request_frames.put(frame)
    _exit_process()


def _exit_process() -> NoReturn:
    """Exit immediately, even during a kernel, because the parent process has gone."""
    remove_temporary_files(tuple(_output_paths), os.getpid())
    os._exit(0)


def _execute_request(service: Service, frame: bytes) -> Iterator[transport.Response]:
    try:
        request: Request[Any] = pickle.loads(frame)
        _output_paths.update(request.output_paths)
        result = yield from service.handle_request(request)
    except StridescopeError as error:
        yield ErrorMessage(error.kind, str(error), error.node_id, error.line)
    except MemoryError:
        yield ErrorMessage("memory", "out of memory")
    except Exception as error:
        if os.environ.get("STRIDESCOPE_TRACEBACK"):
            traceback.print_exc()
        cause = f"{type(error).__name__}: {error}"
        yield ErrorMessage("internal", f"internal error ({cause}); set STRIDESCOPE_TRACEBACK=1 for a traceback")
    else:
        yield result


if __name__ == "__main__":
    serve_requests(sys.argv[1])
