"""Worker processes: large messages, typed errors, crashes, cancellation and cleanup."""

import os
import signal
import subprocess
import sys

import pytest

from stridescope.messages import ResultMessage, StageMessage
from stridescope_inspector.graph_layout.records import LAYOUT_SERVICE, GraphOutline, Group, LayoutRequest
from stridescope_inspector.worker import transport
from stridescope_inspector.worker.client import Worker, WorkerError
from stridescope_inspector.worker.spawn import prestart_worker

TWO_NODE_REQUEST = LayoutRequest(
    GraphOutline(("a", "b"), ((), ((0, 0),)), frozenset(), (0, 1), (Group("section", "", 0, 2, -1, ()),))
)


def fetch_layout_nodes(worker):
    return worker.execute_request(TWO_NODE_REQUEST)["nodes"]


@pytest.mark.parametrize("response_type", [StageMessage, ResultMessage])
def test_large_record_is_sent_in_chunks_and_reassembled(response_type):
    nodes = [{"id": index} for index in range(5000)]
    response = response_type({"name": "import", "added": nodes, "nodes": dict.fromkeys(range(900), 1)})
    frames = list(transport.encode_response(response))
    decoder = transport.ResponseDecoder()
    assert max(map(len, frames)) < sum(map(len, frames)) / 20
    assert list(filter(None, map(decoder.decode_frame, frames))) == [response]


@pytest.fixture
def spawned_processes(monkeypatch):
    processes = []

    class RecordingPopen(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            processes.append(self)

    monkeypatch.setattr(subprocess, "Popen", RecordingPopen)
    return processes


def test_prestarted_process_serves_only_the_first_worker(spawned_processes):
    with prestart_worker(LAYOUT_SERVICE), Worker(LAYOUT_SERVICE) as first, Worker(LAYOUT_SERVICE) as second:
        assert len(spawned_processes) == 1
        assert fetch_layout_nodes(first) == fetch_layout_nodes(second) == ("a", "b")
        assert [process.pid for process in spawned_processes] == [first.pid, second.pid]


def test_unused_prestarted_process_is_killed(spawned_processes):
    with prestart_worker(LAYOUT_SERVICE):
        [process] = spawned_processes
        assert process.poll() is None
    assert process.returncode is not None


def test_crash_fails_only_the_current_request():
    with Worker(LAYOUT_SERVICE) as worker:
        outcomes = []
        for _ in range(2):
            worker.send_request(TWO_NODE_REQUEST, on_result=outcomes.append, on_error=outcomes.append)
        os.kill(worker.pid, signal.SIGTERM)
        assert fetch_layout_nodes(worker) == ("a", "b")
    error, layout = outcomes
    assert str(error).startswith("the worker process crashed (")
    assert (error.kind, error.kernel_failure) == ("crash", None)
    assert layout["nodes"] == ("a", "b")


def test_unexpected_exception_is_one_line_and_worker_survives(capfd):
    with Worker(LAYOUT_SERVICE) as worker:
        with pytest.raises(WorkerError, match=r"^internal error \(AttributeError") as raised:
            worker.execute_request(LayoutRequest(None, None))
        assert raised.value.kind == "internal"
        pid = worker.pid
        assert fetch_layout_nodes(worker) == ("a", "b")
        assert worker.pid == pid
    assert "Traceback" not in capfd.readouterr().err


def test_cancel_kills_the_process_and_drops_pending_requests():
    with Worker(LAYOUT_SERVICE) as worker:
        responses = []
        store = responses.append
        worker.send_request(TWO_NODE_REQUEST, on_result=store, on_error=store, on_message=store)
        process = worker.start().process
        worker.cancel()
        assert process.wait(10) != 0
        assert fetch_layout_nodes(worker) == ("a", "b")
    assert responses == []


def test_worker_exits_when_its_parent_dies():
    imports = "import os; from stridescope_inspector.worker.client import Worker"
    script = f"{imports}; Worker({LAYOUT_SERVICE!r}).start(); os._exit(7)"
    # The worker shares the error pipe, so this returns only after both have exited.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30).returncode == 7
