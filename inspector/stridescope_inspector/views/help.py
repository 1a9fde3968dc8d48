"""The dialog that lists keyboard shortcuts and mouse gestures."""

from collections.abc import Iterable

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QDialog, QMainWindow, QMenu

from stridescope import __version__
from stridescope_inspector.models.markup import render_properties, render_section, render_text
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import RichTextView, build_column

_GRAPH_CONTROLS = {
    "Drag, wheel": "Pan",
    "Ctrl+wheel, pinch": "Zoom",
    "Double-click": "Collapse or expand a group; follow a stub",
    "Click a block's cell": "Open that instance",
    "Ctrl+click, Shift+drag": "Select several nodes",
    "Up, Down": "Go to a producer or a consumer",
    "Left, Right": "Go to the previous or next producer or consumer",
    "Esc": "Clear the selection",
}


def _render_shortcuts(title: str, entries: Iterable[tuple[str, str]]) -> str:
    rows = ((shortcut, render_text(description)) for shortcut, description in entries if shortcut)
    return render_section(title, render_properties(rows))


class HelpDialog(QDialog):
    def __init__(self, window: QMainWindow, theme: Theme) -> None:
        super().__init__(window)
        self.setWindowTitle(f"Stridescope {__version__}: keyboard and mouse shortcuts")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        sections = [_render_shortcuts("Graph", _GRAPH_CONTROLS.items())]
        for menu in window.menuBar().findChildren(QMenu):
            entries = [
                (action.shortcut().toString(QKeySequence.SequenceFormat.NativeText), action.text())
                for action in menu.actions()
            ]
            sections.append(_render_shortcuts(menu.title().replace("&", ""), entries))
        self.page = RichTextView(theme, lambda kind, target: None)
        self.page.show_html(None, "".join(sections))
        self.setLayout(build_column(self.page))
        self.resize(480, 600)
