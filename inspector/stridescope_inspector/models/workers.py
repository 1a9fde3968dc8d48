"""The worker processes of one window. This module does not import psygnal, so that they can start before it loads."""

from stridescope_inspector.graph_layout.records import LAYOUT_SERVICE
from stridescope_inspector.worker.client import Worker
from stridescope_inspector.worker.spawn import ENGINE_SERVICE


class WindowWorkers:
    """The engine worker and the graph layout worker. Both start immediately, in parallel with the window."""

    def __init__(self, kernel_timeout_seconds: float) -> None:
        self.engine = Worker(ENGINE_SERVICE, kernel_timeout_seconds)
        self.layout = Worker(LAYOUT_SERVICE)
        self.file_reader = Worker(ENGINE_SERVICE)
        """Reads initializers and op schemas while the engine is busy. It starts with its first request."""
        self.engine.start()
        self.layout.start()

    @property
    def is_busy(self) -> bool:
        return self.engine.is_busy or self.layout.is_busy or self.file_reader.is_busy

    def poll_messages(self, timeout_seconds: float) -> None:
        self.layout.poll_messages(timeout_seconds)
        self.file_reader.poll_messages(timeout_seconds)
        self.engine.poll_messages(timeout_seconds)

    def close(self) -> None:
        self.engine.close()
        self.layout.close()
        self.file_reader.close()
