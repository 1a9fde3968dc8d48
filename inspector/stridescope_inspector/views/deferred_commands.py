"""The shortcuts of disabled commands, which Qt would drop. One that is pressed during a task runs after it."""

from collections import deque
from collections.abc import Mapping
from functools import partial

from PySide6.QtCore import QObject, QTimer
from PySide6.QtGui import QAction, QShortcut
from PySide6.QtWidgets import QMainWindow

from stridescope_inspector.models.inspection import Inspection

_MESSAGE_TIMEOUT_MS = 4000


class DeferredCommands(QObject):
    def __init__(self, window: QMainWindow, inspection: Inspection, actions: Mapping[str, QAction]) -> None:
        super().__init__(window)
        self._window, self._inspection = window, inspection
        self._pending_actions: deque[QAction] = deque()
        self._source: object = None
        """The model that was open or loading when the pending shortcuts were pressed."""
        for action in actions.values():
            shortcut = QShortcut(window)
            shortcut.setEnabled(not action.isEnabled())
            # Without auto-repeat, a key that is held down queues its command once.
            shortcut.setAutoRepeat(False)
            shortcut.setKeys(action.shortcuts())
            shortcut.activated.connect(partial(self._handle_shortcut, action))
            action.enabledChanged.connect(partial(_set_disabled, shortcut))
        actions["cancel"].triggered.connect(self._discard_actions)
        inspection.requests.request_finished.connect(self._schedule_actions)

    def _handle_shortcut(self, action: QAction) -> None:
        if self._inspection.requests.is_busy:
            if self._source is not self._inspection.requested_job.source:
                self._pending_actions.clear()
            self._source = self._inspection.requested_job.source
            self._pending_actions.append(action)
            self._show_message(f"Queued until the engine is idle: {self._format_pending_actions()}")
        else:
            self._show_message(f"{_get_title(action)} is not available now")

    def _schedule_actions(self) -> None:
        """The actions are enabled by other slots of the same signal, so they are triggered from the event loop."""
        if self._pending_actions:
            QTimer.singleShot(0, self, self._trigger_actions)

    def _trigger_actions(self) -> None:
        if self._inspection.error or self._source is not self._inspection.requested_job.source:
            self._discard_actions()
        while self._pending_actions and not self._inspection.requests.is_busy:
            action = self._pending_actions.popleft()
            if action.isEnabled():
                self._window.statusBar().clearMessage()
                action.trigger()
            else:
                self._handle_shortcut(action)

    def _discard_actions(self) -> None:
        if self._pending_actions:
            self._show_message(f"Not run: {self._format_pending_actions()}")
            self._pending_actions.clear()

    def _format_pending_actions(self) -> str:
        return ", ".join(map(_get_title, self._pending_actions))

    def _show_message(self, message: str) -> None:
        self._window.statusBar().showMessage(message, _MESSAGE_TIMEOUT_MS)


def _get_title(action: QAction) -> str:
    return action.text().rstrip("…")


def _set_disabled(shortcut: QShortcut, is_disabled: bool) -> None:
    shortcut.setEnabled(not is_disabled)
