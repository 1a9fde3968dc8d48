"""The page shown until a model is open."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import override

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QLabel, QPushButton

from stridescope_inspector.models import markup
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.theme import render_icon
from stridescope_inspector.views.widgets import (
    Panel,
    build_column,
    build_row,
    create_label,
    escape_mnemonics,
    wrap_layout,
)
from stridescope_resources import EXAMPLES, Example

_RECENT_BUTTON_COUNT = 5


def _create_button(role: str, text: str, on_clicked: Callable[[], object]) -> QPushButton:
    button = QPushButton(text)
    button.setProperty("role", role)
    button.setCursor(Qt.CursorShape.PointingHandCursor)
    button.clicked.connect(lambda: on_clicked())
    return button


class StartPage(Panel):
    def __init__(self, preferences: Preferences, open_path: Callable[[str], None], open_action: QAction) -> None:
        super().__init__(preferences.recent_changed)
        self._preferences, self._open_path = preferences, open_path
        logo = QLabel(scaledContents=True, pixmap=render_icon("stridescope", 192))
        logo.setFixedSize(64, 64)
        purpose = "See each node's layout, padding, in-place decision and time, with the reason behind each."
        self.example_buttons = [self._create_tile(example) for example in EXAMPLES]
        self.recent_buttons = [
            _create_button("link", "", partial(self._open_recent, index)) for index in range(_RECENT_BUTTON_COUNT)
        ]
        self._recent_title = create_label("Recent", "heading")
        body = build_column(
            build_row(
                logo,
                build_column(create_label("Stridescope", "title"), create_label(purpose, "muted")),
                None,
                spacing=16,
            ),
            build_row(
                _create_button("primary", "Open a model…", open_action.trigger),
                create_label("or drop an ONNX file here", "muted"),
                None,
                spacing=12,
            ),
            build_column(create_label("Examples", "heading"), build_row(*self.example_buttons, spacing=12), spacing=8),
            build_column(self._recent_title, *self.recent_buttons, spacing=2),
            spacing=26,
        )
        self.setLayout(build_column(None, build_row(None, wrap_layout(body), None), None))

    def _create_tile(self, example: Example) -> QPushButton:
        tile = _create_button("tile", "", partial(self._open_path, str(example.path)))
        tile.setAccessibleName(example.title)
        labels = create_label(example.title, "heading"), create_label(example.summary, "muted", wrap=True)
        tile.setLayout(build_column(*labels, None, margins=(14, 12), spacing=6))
        tile.setFixedSize(self.fontMetrics().averageCharWidth() * 38, self.fontMetrics().lineSpacing() * 6 + 30)
        return tile

    def _open_recent(self, index: int) -> None:
        self._open_path(self._preferences.recent_files[index])

    @override
    def refresh_content(self) -> None:
        paths = self._preferences.recent_files
        self._recent_title.setVisible(bool(paths))
        for index, button in enumerate(self.recent_buttons):
            button.setVisible(index < len(paths))
            if index < len(paths):
                button.setText(escape_mnemonics(Path(paths[index]).name))
                button.setToolTip(markup.render_tooltip(paths[index]))
