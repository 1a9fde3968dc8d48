"""Window settings that persist between launches."""

import os

from psygnal import Signal
from PySide6.QtCore import QByteArray, QSettings

_MAX_RECENT_FILES = 9


class Preferences:
    """A cache over QSettings. If `settings` is None, values are held in memory only."""

    recent_changed = Signal()

    def __init__(self, settings: QSettings | None) -> None:
        self._settings = settings
        self._values = {key: settings.value(key) for key in settings.allKeys()} if settings else {}

    def set_value(self, key: str, value: object) -> None:
        self._values[key] = value
        if self._settings:
            self._settings.setValue(key, value)

    def get_text(self, key: str) -> str:
        return str(self._values.get(key, ""))

    def get_bytes(self, key: str) -> QByteArray:
        value = self._values.get(key)
        return value if isinstance(value, QByteArray) else QByteArray()

    @property
    def recent_files(self) -> list[str]:
        # QSettings returns a one-element list as that element, and an empty list as None.
        paths = self._values.get("recent")
        return [path for path in (paths if isinstance(paths, list) else [paths]) if isinstance(path, str) and path]

    def add_recent_file(self, path: str) -> None:
        path = os.path.abspath(path)
        if self._settings:
            # Another window may have added to the list.
            self._settings.sync()
            self._values["recent"] = self._settings.value("recent")
        other_paths = [recent_path for recent_path in self.recent_files if recent_path != path]
        self.set_value("recent", [path, *other_paths][:_MAX_RECENT_FILES])
        self.recent_changed.emit()

    def save_settings(self) -> str | None:
        """Write the settings to disk. Return an error message on failure, otherwise None."""
        if not self._settings:
            return None
        self._settings.sync()
        has_failed = self._settings.status() == QSettings.Status.AccessError
        return f"cannot save the window's settings in {self._settings.fileName()}" if has_failed else None
