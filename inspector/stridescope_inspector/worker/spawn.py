"""Creates worker processes. This module imports little, so that a worker can start while its parent is importing."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

ENGINE_SERVICE = "stridescope_inspector.service.router:ServiceRouter"

_prestarted_processes: dict[str, subprocess.Popen[bytes]] = {}


def spawn_worker(service_name: str) -> subprocess.Popen[bytes]:
    """Return a process that serves `service_name` on its standard streams: the prestarted one, or else a new one."""
    if process := _prestarted_processes.pop(service_name, None):
        return process
    # multiprocessing would run the user's script again. -P keeps the working directory off the import path.
    argv = [sys.executable, "-P", "-m", "stridescope_inspector.worker.server", service_name]
    # In a new session the worker never receives Ctrl+C, even during start-up. The client decides when it ends.
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)


@contextmanager
def prestart_worker(service_name: str) -> Iterator[None]:
    """Start the process that the next `spawn_worker(service_name)` returns. If unused, it is killed on exit."""
    _prestarted_processes[service_name] = spawn_worker(service_name)
    try:
        yield
    finally:
        if process := _prestarted_processes.pop(service_name, None):
            with process:
                process.kill()
