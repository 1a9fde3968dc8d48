"""The main window, which arranges the panels around the graph."""

from functools import partial
from pathlib import Path
from typing import override

from psygnal import Signal
from PySide6.QtCore import QEvent, QMargins, QSize
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent, QIcon
from PySide6.QtWidgets import QApplication, QStackedWidget, QWidget

from stridescope.options import InputSpec
from stridescope.reports import formatting
from stridescope.suffixes import IMAGE_FORMATS_BY_SUFFIX
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.actions import ActionRegistry
from stridescope_inspector.views.deferred_commands import DeferredCommands
from stridescope_inspector.views.docks import BOTTOM_DOCK, NODE_DOCK, PASSES_DOCK
from stridescope_inspector.views.export_actions import ExportActions
from stridescope_inspector.views.file_dialogs import RecentMenu
from stridescope_inspector.views.graph_panel import GraphPanel
from stridescope_inspector.views.node_panel import NodePanel
from stridescope_inspector.views.pass_panel import PassPanel
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.start_page import StartPage
from stridescope_inspector.views.status import Banner, StatusBar
from stridescope_inspector.views.tabs import TABS
from stridescope_inspector.views.theme import render_icon
from stridescope_inspector.views.toolbar import MainToolBar
from stridescope_inspector.views.update_scheduler import UpdateScheduler
from stridescope_inspector.views.widgets import build_column, wrap_layout
from stridescope_inspector.views.window_context import WindowContext
from stridescope_inspector.views.worker_poller import WorkerPoller

_DEFAULT_SIZE = QSize(1500, 940)
_DECORATION_MARGINS = QMargins(4, 36, 4, 8)
_DOCK_STATE_VERSION = 1
"""A saved arrangement of another version is replaced by the default one."""


def restore_geometry(window: QWidget, preferences: Preferences) -> None:
    if not window.restoreGeometry(preferences.get_bytes("geometry")):
        window.resize(_DEFAULT_SIZE.boundedTo(window.screen().availableSize().shrunkBy(_DECORATION_MARGINS)))


class MainWindow(WindowContext):
    closed = Signal(object)

    def __init__(self, inspection: Inspection, preferences: Preferences) -> None:
        super().__init__(inspection, preferences)
        self._is_close_confirmed = False
        self.setAcceptDrops(True)
        self.setWindowTitle("Stridescope")
        self.setWindowIcon(QIcon(render_icon("stridescope", 256)))
        selection, debugger, theme = self.selection, self.debugger, self.theme
        self.export_actions = ExportActions(self)
        actions = ActionRegistry(self, self.export_actions)
        self.commands: ActionRegistry = actions
        self.deferred_commands = DeferredCommands(self, inspection, actions)

        self.toolbar = MainToolBar(inspection, self.explorer.search, actions)
        self.addToolBar(self.toolbar)
        self.status_bar = StatusBar(debugger, actions["cancel"])
        self.setStatusBar(self.status_bar)
        self.start_page = StartPage(preferences, self.open_file, actions["open"])
        self.graph_panel = GraphPanel(self.explorer, theme, actions)
        self.pages = QStackedWidget()
        self.pages.addWidget(self.start_page)
        self.pages.addWidget(self.graph_panel)
        self.error_banner, self.notice_banner = Banner(inspection, "error"), Banner(inspection, "notice")
        central_layout = build_column(self.error_banner, self.notice_banner, self.pages)
        central_layout.setStretch(2, 1)
        self.setCentralWidget(wrap_layout(central_layout))

        self.pass_panel = PassPanel(selection, theme, actions)
        self.node_panel = NodePanel(selection, self.tab_widgets[NODE_DOCK])
        self.docks.set_panels(
            {PASSES_DOCK: self.pass_panel, NODE_DOCK: self.node_panel, BOTTOM_DOCK: self.tab_widgets[BOTTOM_DOCK]}
        )
        # Reparenting restyles every descendant, so the tabs are added after their docks have their final parents.
        for tab in TABS:
            self.tabs.add_tab(self.tab_widgets[tab.dock], tab.title, partial(tab.create_widget, self))
        self.recent_menu = RecentMenu(self, preferences, lambda path: self.open_in_tab(path))
        actions.menus["&File"].insertMenu(actions["reload"], self.recent_menu)

        self.tab_widgets[BOTTOM_DOCK].currentChanged.connect(lambda: self.docks.enlarge_dock(BOTTOM_DOCK))
        self.tab_widgets[NODE_DOCK].currentChanged.connect(self._enlarge_for_source)
        wake_signals = inspection.requests.request_sent, inspection.load_finished, selection.preparation_requested
        self._poller = WorkerPoller(self, UpdateScheduler(self), *wake_signals)
        inspection.document_replaced.connect(self._show_model)
        self.explorer.is_paused = True
        self.tabs["Details"].initializer_requested.connect(self.show_initializer)
        self.values.slice_changed.connect(actions.update_states)
        self.experiments.rejected.connect(lambda: self.show_tab("What if"))
        restore_geometry(self, preferences)
        actions.update_states()

    def _enlarge_for_source(self, index: int) -> None:
        if self.tab_widgets[NODE_DOCK].tabText(index) == "Kernel":
            self.docks.enlarge_dock(NODE_DOCK)

    def _show_model(self) -> None:
        model, path = self.inspection.document["model"], self.inspection.job.path
        model_name = model["name"] if model else ""
        title = Path(path).name if path else model_name
        self.setWindowTitle(f"{formatting.escape_control_characters(title)} – Stridescope")
        if path:
            self.preferences.add_recent_file(path)
        if self.pages.currentWidget() is self.start_page:
            # Remove the start page, so that its width no longer contributes to the window's minimum size.
            self.pages.removeWidget(self.start_page)
            if not self.restoreState(self.preferences.get_bytes("docks"), _DOCK_STATE_VERSION):
                self.docks.reset_layout()
            self.graph_panel.canvas.setFocus()
            # Otherwise the window is painted, and the graph laid out, at intermediate sizes.
            for _ in range(2):
                QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
            self.explorer.resume_layouts()

    @override
    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    @override
    def dropEvent(self, event: QDropEvent) -> None:
        for path in [url.toLocalFile() for url in event.mimeData().urls() if url.isLocalFile()]:
            if Path(path).suffix.lower() in (".npz", ".npy") and self.selection.stages:
                self.inspection.run_model(InputSpec(path))
            elif Path(path).suffix.lower() in IMAGE_FORMATS_BY_SUFFIX and self.commands["inputs"].isEnabled():
                self.choose_inputs(path)
            else:
                self.open_in_tab(path)

    def close_without_prompt(self) -> None:
        self._is_close_confirmed = True
        self.close()

    @override
    def closeEvent(self, event: QCloseEvent) -> None:
        if not self._is_close_confirmed and self.unsaved_changes.has_changes:
            event.ignore()
            self.unsaved_changes.confirm_discard("closing", self.close_without_prompt)
            return
        self.export_actions.close_child_windows()
        self.preferences.set_value("geometry", self.window().saveGeometry())
        if self.pages.currentWidget() is self.graph_panel:
            self.preferences.set_value("docks", self.saveState(_DOCK_STATE_VERSION))
        self._poller.stop()
        self.inspection.close()
        self.closed.emit(self)
