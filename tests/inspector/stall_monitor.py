"""An engine service that blocks forever at a chosen stage, so that a test can act at exactly that point."""

import os
import threading
from pathlib import Path

from stridescope.files import open_atomic
from stridescope.messages import ProgressMessage, Request
from stridescope_inspector.service.router import ServiceRouter

SERVICE = f"{__name__}:StallingService"


class StallController:
    """Shared by the test and the worker, which communicate through files in one directory."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self._request_path, self._acknowledgment_path = self.directory / "request", self.directory / "acknowledgment"

    def set_stage(self, stage):
        """Stall once, after a message whose class name or progress label starts with `stage`."""
        self._acknowledgment_path.unlink(missing_ok=True)
        self._request_path.write_text(stage)

    def is_stalled(self):
        return self._acknowledgment_path.exists()

    def block_if_requested(self, stage):
        if self._request_path.exists() and stage.startswith(self._request_path.read_text()):
            self._request_path.replace(self._acknowledgment_path)
            threading.Event().wait()


class PartialWriteRequest(Request[None], frozen=True):
    """Reaches the stage "writing" while its file is half written."""

    output_path: Path

    @property
    def output_paths(self):
        return (self.output_path,)


class StallingService:
    def __init__(self):
        self._router, self._stall = ServiceRouter(), StallController(os.environ["STALL_DIRECTORY"])

    def handle_request(self, request):
        if isinstance(request, PartialWriteRequest):
            with open_atomic(request.output_path) as file:
                file.write(b"half")
                self._stall.block_if_requested("writing")
            return request.create_result(None)
        messages = self._router.handle_request(request)
        while True:
            try:
                message = next(messages)
            except StopIteration as stop:
                return stop.value
            yield message
            stage = message.label if isinstance(message, ProgressMessage) else type(message).__name__
            self._stall.block_if_requested(stage)
