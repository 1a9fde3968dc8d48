"""Automatic reloading of the model when its file changes."""

import os

from PySide6.QtCore import QFileSystemWatcher, QObject, QTimer

from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.worker.job import FileSignature, read_file_signature

_DEBOUNCE_MS = 300


class ModelFileWatcher(QObject):
    def __init__(self, inspection: Inspection, parent: QObject) -> None:
        super().__init__(parent)
        self.is_enabled = True
        self._inspection = inspection
        self._last_signature: FileSignature = None
        self._watcher = QFileSystemWatcher(self)
        # Exporters write in bursts, so debounce the notifications.
        self._debounce_timer = QTimer(self, singleShot=True, interval=_DEBOUNCE_MS)
        self._debounce_timer.timeout.connect(self._reload_if_changed)
        self._watcher.fileChanged.connect(lambda: self._debounce_timer.start())
        self._watcher.directoryChanged.connect(lambda: self._debounce_timer.start())
        inspection.document_replaced.connect(self._track_current_file)
        # The file may have changed during loading, or during a failed attempt to open another file.
        inspection.load_finished.connect(lambda: self._debounce_timer.start())

    def _track_current_file(self) -> None:
        self._last_signature = self._inspection.job.file_signature
        self._update_watched_paths()

    def _update_watched_paths(self) -> None:
        if watched_paths := self._watcher.files() + self._watcher.directories():
            self._watcher.removePaths(watched_paths)
        if path := self._inspection.job.path:
            # Watch the directory too: Qt stops watching a file once it is replaced or deleted.
            self._watcher.addPaths([path, os.path.dirname(os.path.abspath(path))])

    def _reload_if_changed(self) -> None:
        inspection = self._inspection
        is_opening_other_file = inspection.requested_job.source is not inspection.job.source
        if not self.is_enabled or is_opening_other_file:
            return
        signature = read_file_signature(inspection.job.path)
        if signature not in (None, self._last_signature):
            self._last_signature = signature
            self._update_watched_paths()
            inspection.reload_source()
