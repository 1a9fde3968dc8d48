"""The three docks around the graph."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDockWidget, QMainWindow, QWidget

from stridescope_inspector.views.widgets import create_label

PASSES_DOCK, NODE_DOCK, BOTTOM_DOCK = "Passes", "Node", "Tables and plots"
_PASSES_CHARACTER_COUNT, _NODE_CHARACTER_COUNT, _BOTTOM_LINE_COUNT = 37, 55, 12
_Area = Qt.DockWidgetArea
_DEFAULT_AREAS = {
    PASSES_DOCK: _Area.LeftDockWidgetArea,
    NODE_DOCK: _Area.RightDockWidgetArea,
    BOTTOM_DOCK: _Area.BottomDockWidgetArea,
}


class Docks(dict[str, QDockWidget]):
    """The dock widgets by title, hidden until a model is open. Saved window state identifies them by title."""

    def __init__(self, window: QMainWindow) -> None:
        self._window, self._enlarged_titles = window, set[str]()
        window.setCorner(Qt.Corner.BottomRightCorner, _Area.RightDockWidgetArea)
        # The tables need the width more than the pass list needs the height.
        window.setCorner(Qt.Corner.BottomLeftCorner, _Area.BottomDockWidgetArea)
        for title, area in _DEFAULT_AREAS.items():
            dock = self[title] = QDockWidget(title, window)
            dock.setObjectName(title)
            window.addDockWidget(area, dock)
            dock.hide()
        # To save vertical space, the bottom dock has a drag handle at its side instead of a title bar.
        self[BOTTOM_DOCK].setFeatures(
            self[BOTTOM_DOCK].features() | QDockWidget.DockWidgetFeature.DockWidgetVerticalTitleBar
        )
        self[BOTTOM_DOCK].setTitleBarWidget(create_label("⋮", "muted"))

    def set_panels(self, panels: dict[str, QWidget]) -> None:
        for title, panel in panels.items():
            self[title].setWidget(panel)

    def reset_layout(self) -> None:
        window = self._window
        for title, area in _DEFAULT_AREAS.items():
            self[title].setFloating(False)
            window.addDockWidget(area, self[title])
            self[title].show()
        character_width = window.fontMetrics().averageCharWidth()
        widths = [character_width * _PASSES_CHARACTER_COUNT, character_width * _NODE_CHARACTER_COUNT]
        window.resizeDocks([self[PASSES_DOCK], self[NODE_DOCK]], widths, Qt.Orientation.Horizontal)
        window.resizeDocks(
            [self[BOTTOM_DOCK]], [_BOTTOM_LINE_COUNT * window.fontMetrics().height()], Qt.Orientation.Vertical
        )
        self._enlarged_titles.clear()

    def enlarge_dock(self, title: str) -> None:
        """Give the dock a third of the window. It happens once, so that a later resize by the user stands."""
        dock, window = self[title], self._window
        is_vertical = window.dockWidgetArea(dock) in (_Area.BottomDockWidgetArea, _Area.TopDockWidgetArea)
        size, limit = (dock.height(), window.height()) if is_vertical else (dock.width(), window.width())
        if title not in self._enlarged_titles and size < limit // 3:
            window.resizeDocks(
                [dock], [limit // 3], Qt.Orientation.Vertical if is_vertical else Qt.Orientation.Horizontal
            )
        self._enlarged_titles.add(title)

    def is_dock_visible(self, title: str) -> bool:
        return not self[title].isHidden()

    def toggle_dock(self, title: str) -> None:
        self[title].setVisible(not self.is_dock_visible(title))
