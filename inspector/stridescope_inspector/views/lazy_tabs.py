"""Tabs that are created one at a time after the first load, unless they are shown or accessed earlier."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from PySide6.QtCore import QSignalBlocker
from PySide6.QtWidgets import QTabWidget, QWidget


class LazyModule:
    """A module of this package, which is imported when one of its attributes is read."""

    def __init__(self, name: str) -> None:
        self._name = f"{__package__}.{name}"

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


class LazyTabs(dict[str, Any]):
    """The panel in each tab, by title. Indexing creates a panel that does not exist yet."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: dict[str, tuple[QTabWidget, QWidget, Callable[[], QWidget]]] = {}

    def add_tab(self, tab_widget: QTabWidget, title: str, create_widget: Callable[[], QWidget]) -> None:
        """Add a placeholder. The first tab of `tab_widget` is visible, so it is created at once."""
        placeholder = QWidget()
        self._pending[title] = tab_widget, placeholder, create_widget
        if tab_widget.addTab(placeholder, title) == 0:
            self._create_tab(title)
            tab_widget.currentChanged.connect(lambda index: self[tab_widget.tabText(index)])

    def create_next_tab(self) -> bool:
        """Create one pending tab. Return False if there is none."""
        if (title := next(iter(self._pending), None)) is not None:
            self._create_tab(title)
        return title is not None

    def __missing__(self, title: str) -> QWidget:
        return self._create_tab(title)

    def _create_tab(self, title: str) -> QWidget:
        tab_widget, placeholder, create_widget = self._pending.pop(title)
        widget = self[title] = create_widget()
        index, current_index = tab_widget.indexOf(placeholder), tab_widget.currentIndex()
        with QSignalBlocker(tab_widget):
            tab_widget.insertTab(index, widget, title)
            tab_widget.removeTab(index + 1)
            tab_widget.setCurrentIndex(current_index)
        placeholder.deleteLater()
        return widget
