"""The top-level window, which shows each open model in a tab. A tab is a whole `MainWindow` with its own workers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import override

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QCloseEvent, QKeySequence
from PySide6.QtWidgets import QDockWidget, QStackedWidget, QTabBar, QWidget

from stridescope_inspector.models import markup
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.widgets import build_column, create_tool_button, escape_mnemonics
from stridescope_inspector.views.window import MainWindow, restore_geometry


class Workspace(QWidget):
    def __init__(self, inspection: Inspection, preferences: Preferences) -> None:
        super().__init__()
        self._preferences = preferences
        self._is_close_confirmed = False
        self._hidden_docks: list[QDockWidget] = []
        self.windows: list[MainWindow] = []
        """In the order of the tabs."""
        self.tab_bar = QTabBar(autoHide=True, movable=True, expanding=False, drawBase=False)
        self.tab_bar.setElideMode(Qt.TextElideMode.ElideMiddle)
        self.tab_bar.setAccessibleName("Open models")
        self._stack = QStackedWidget()
        self.setLayout(build_column(self.tab_bar, self._stack))
        self.tab_bar.currentChanged.connect(self._show_current_tab)
        self.tab_bar.tabMoved.connect(lambda old, new: self.windows.insert(new, self.windows.pop(old)))
        self.setWindowIcon(self._add_tab(inspection).windowIcon())
        restore_geometry(self, preferences)

    @property
    def current_window(self) -> MainWindow:
        return self.windows[self.tab_bar.currentIndex()]

    @property
    def can_prompt(self) -> bool:
        """Whether closing would open a prompt about unsaved changes, and none is open yet."""
        guards = [window.unsaved_changes for window in self.windows]
        return any(guard.has_changes for guard in guards) and not any(guard.prompt for guard in guards)

    def open_model(self, path: str) -> None:
        """Show the tab of `path`. If there is none, open it in the current tab if that is empty, or in a new one."""
        for window in self.windows:
            if (open_path := window.inspection.requested_job.path) and Path(open_path).resolve() == Path(
                path
            ).resolve():
                self._select_tab(window)
                return
        window = self.current_window
        if window.inspection.requested_job.source is not None:
            window = self._add_tab(window.inspection.create_sibling())
        window.open_file(path)
        self._update_titles()

    def step_tab(self, direction: int) -> None:
        self.tab_bar.setCurrentIndex((self.tab_bar.currentIndex() + direction) % len(self.windows))

    def _select_tab(self, window: MainWindow) -> None:
        self.tab_bar.setCurrentIndex(self.windows.index(window))

    def _add_tab(self, inspection: Inspection) -> MainWindow:
        window = MainWindow(inspection, self._preferences)
        # A native menu bar belongs to a top-level window, and would keep the shortcuts of hidden tabs active.
        window.menuBar().setNativeMenuBar(False)
        window.open_in_tab = self.open_model
        self.windows.append(window)
        self._stack.addWidget(window)
        index = self.tab_bar.addTab("")
        close_action = self._add_menu_actions(window)
        self.tab_bar.setTabButton(index, QTabBar.ButtonPosition.RightSide, create_tool_button(close_action))
        window.closed.connect(self._remove_tab)
        window.windowTitleChanged.connect(self._update_titles)
        inspection.load_finished.connect(self._update_titles)
        window.theme.changed.connect(partial(self._share_theme, window, close_action))
        self._share_theme(window, close_action)
        self._select_tab(window)
        return window

    def _add_menu_actions(self, window: MainWindow) -> QAction:
        """Add the tab commands to the File menu of `window`, and return the one that closes it."""

        def add_action(title: str, shortcut: str, handler: Callable[[], object]) -> QAction:
            action = QAction(title, window, shortcut=QKeySequence(shortcut))
            action.triggered.connect(lambda: handler())
            window.commands.menus["&File"].insertAction(window.commands["quit"], action)
            return action

        add_action("Next tab", "Ctrl+Tab", partial(self.step_tab, 1))
        add_action("Previous tab", "Ctrl+Shift+Tab", partial(self.step_tab, -1))
        add_action("Close tab", "Ctrl+W", window.close)
        # The button is visible while its tab is not, so it must not carry the shortcut.
        button_action = QAction("Close tab", window)
        button_action.triggered.connect(lambda: self._close_tab(window))
        return button_action

    def _close_tab(self, window: MainWindow) -> None:
        if window.unsaved_changes.has_changes:
            self._select_tab(window)
        window.close()

    def _share_theme(self, source: MainWindow, close_action: QAction) -> None:
        """The palette belongs to the application, so every tab must use the same theme."""
        close_action.setIcon(source.theme.get_icon("close", "muted"))
        self.tab_bar.setStyleSheet(source.styleSheet() + "QToolButton { padding: 0; }")
        for window in self.windows:
            if window.theme.name != source.theme.name:
                window.theme.apply_theme(source.theme.name)

    def _show_current_tab(self) -> None:
        # While a tab is dragged, currentChanged may follow tabMoved without a change of tab.
        if not self.windows or self._stack.currentWidget() is self.current_window:
            return
        for window in self.windows:
            # Floating docks are top-level windows, which Qt does not hide with their parent.
            for dock in window.docks.values():
                if window is self.current_window and dock in self._hidden_docks:
                    self._hidden_docks.remove(dock)
                    dock.show()
                elif window is not self.current_window and dock.isFloating() and dock.isVisible():
                    self._hidden_docks.append(dock)
                    dock.hide()
        self._stack.setCurrentWidget(self.current_window)
        self._update_titles()

    def _update_titles(self) -> None:
        paths = [window.inspection.requested_job.path for window in self.windows]
        names = [Path(path).name for path in paths if path]
        for index, (window, path) in enumerate(zip(self.windows, paths, strict=True)):
            model = window.inspection.document["model"]
            title = Path(path).name if path else model["name"] if model else "No model"
            if path and names.count(title) > 1:
                title = f"{Path(path).absolute().parent.name}/{title}"
            self.tab_bar.setTabText(index, escape_mnemonics(title))
            self.tab_bar.setTabToolTip(index, markup.render_tooltip(path or title))
        if self.windows:
            self.setWindowTitle(self.current_window.windowTitle())

    def _remove_tab(self, window: MainWindow) -> None:
        index = self.windows.index(window)
        del self.windows[index]
        self._hidden_docks = [dock for dock in self._hidden_docks if dock.parent() is not window]
        self.tab_bar.removeTab(index)
        self._stack.removeWidget(window)
        window.deleteLater()
        self._update_titles()
        if not self.windows:
            self.close()

    def close_without_prompt(self) -> None:
        self._is_close_confirmed = True
        self.close()

    def _confirm_close(self, windows: Sequence[MainWindow]) -> None:
        """Prompt for each of `windows` in turn. No tab closes until every prompt is accepted."""
        if windows:
            self._select_tab(windows[0])
            windows[0].unsaved_changes.confirm_discard("closing", partial(self._confirm_close, windows[1:]))
        else:
            self.close_without_prompt()

    @override
    def closeEvent(self, event: QCloseEvent) -> None:
        unsaved_windows = [window for window in self.windows if window.unsaved_changes.has_changes]
        if unsaved_windows and not self._is_close_confirmed:
            event.ignore()
            self._confirm_close(unsaved_windows)
            return
        # Each tab saves its dock layout as it closes, and that of the current tab must be the last.
        for window in sorted(self.windows, key=lambda window: window is self.current_window):
            window.close_without_prompt()
