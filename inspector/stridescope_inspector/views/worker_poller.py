"""Delivery of worker messages on the UI thread."""

from typing import Protocol

from psygnal import SignalInstance
from PySide6.QtCore import QObject, Qt, QTimer

_POLL_BUDGET_SECONDS = 0.008


class MessageSource(Protocol):
    @property
    def is_waiting(self) -> bool: ...

    def poll_messages(self, timeout_seconds: float) -> None: ...


class WorkerPoller(QTimer):
    """Polls `source` while it has pending requests, then stops until one of `request_signals` is emitted."""

    def __init__(self, window: QObject, source: MessageSource, *request_signals: SignalInstance) -> None:
        super().__init__(window, interval=4, timerType=Qt.TimerType.PreciseTimer)
        self._source = source
        self.timeout.connect(self._poll_once)
        for signal in request_signals:
            signal.connect(self.start, check_nargs=False)
        self.start()

    def _poll_once(self) -> None:
        self._source.poll_messages(_POLL_BUDGET_SECONDS)
        if not self._source.is_waiting:
            self.stop()
