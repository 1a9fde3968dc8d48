"""A tab that creates its plot when first shown, so that start-up does not import pyqtgraph."""

from importlib import import_module
from threading import Thread
from typing import override

from PySide6.QtCore import QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import build_column


class PlotTab(QWidget):
    def __init__(self, class_name: str, debugger: DebuggerModel, theme: Theme, module_name: str = "plots") -> None:
        super().__init__()
        self.plot: QWidget | None = None
        self._module_name = f"{__package__}.{module_name}"
        self._class_name, self._debugger, self._theme = class_name, debugger, theme
        # The import takes about 0.3 s, too long to block the UI thread.
        self._import_thread = Thread(target=import_module, args=(self._module_name,))

    @override
    def showEvent(self, event: QShowEvent) -> None:
        if self._import_thread.ident is None:
            self._import_thread.start()
            self._create_plot_when_imported()

    def _create_plot_when_imported(self) -> None:
        if self._import_thread.is_alive():
            QTimer.singleShot(10, self, self._create_plot_when_imported)
            return
        plot = self.plot = getattr(import_module(self._module_name), self._class_name)(self._debugger, self._theme)
        self.setLayout(build_column(plot))
