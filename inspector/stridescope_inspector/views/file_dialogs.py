"""The open and save dialogs, and the recent files menu."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QMenu, QWidget

from stridescope.reports.recording import RECORDING_SUFFIXES
from stridescope.suffixes import MODEL_SUFFIXES
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.widgets import escape_mnemonics


def build_name_filter(title: str, suffixes: Iterable[str]) -> str:
    return f"{title} ({' '.join(f'*{suffix}' for suffix in dict.fromkeys(suffixes))})"


MODEL_FILTER = build_name_filter("Models, captures and reports", chain(*MODEL_SUFFIXES.values(), RECORDING_SUFFIXES))
OVERRIDES_FILTER = "Overrides (*.json)"
PROFILE_FILTER = "Profiles from TensorRT or ONNX Runtime (*.json)"
KERNEL_FILTER = "OpenCL (*.cl)"


class FileDialogs:
    def __init__(self, window: QWidget, preferences: Preferences) -> None:
        self._window, self.preferences = window, preferences

    def _create_dialog(
        self, title: str, directory: str, filters: str, on_selected: Callable[[str], None]
    ) -> QFileDialog:
        dialog = QFileDialog(self._window, title, directory, filters)
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.fileSelected.connect(lambda path: on_selected(path))
        return dialog

    def show_open_dialog(self, title: str, filters: str, on_selected: Callable[[str], None]) -> None:
        directory = str(Path(self.preferences.recent_files[0]).parent) if self.preferences.recent_files else ""
        dialog = self._create_dialog(title, directory, f"{filters};;All files (*)", on_selected)
        dialog.setFileMode(QFileDialog.FileMode.ExistingFile)
        dialog.open()

    def show_save_dialog(
        self, title: str, filters: str, default_name: str, on_selected: Callable[[str], object]
    ) -> None:
        def handle_selection(path: str) -> None:
            self.preferences.set_value("exports", str(Path(path).parent))
            on_selected(path)

        def set_default_suffix(name_filter: str) -> None:
            # The dialog must add the suffix itself, so that its overwrite confirmation checks the final path.
            dialog.setDefaultSuffix(name_filter.partition("*")[2].partition(")")[0])

        dialog = self._create_dialog(title, self.preferences.get_text("exports"), filters, handle_selection)
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        set_default_suffix(filters)
        dialog.filterSelected.connect(set_default_suffix)
        dialog.selectFile(default_name.replace(".", "-"))
        dialog.open()


class RecentMenu(QMenu):
    def __init__(self, window: QWidget, preferences: Preferences, on_selected: Callable[[str], None]) -> None:
        super().__init__("Open recent", window)
        self._preferences, self._on_selected = preferences, on_selected
        self.aboutToShow.connect(self._populate_menu)

    def _populate_menu(self) -> None:
        self.clear()
        for number, path in enumerate(self._preferences.recent_files, 1):
            self.addAction(f"&{number}  {escape_mnemonics(path)}", partial(self._on_selected, path))
        if not self._preferences.recent_files:
            self.addAction("No recent files").setEnabled(False)
