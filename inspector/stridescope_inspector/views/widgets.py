"""Layout helpers and small widgets shared by the panels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, override

from psygnal import SignalInstance
from PySide6.QtCore import QSize, Qt, QUrl
from PySide6.QtGui import QAction, QPainter, QPaintEvent, QShowEvent, QTextOption
from PySide6.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QHBoxLayout,
    QLabel,
    QStyle,
    QStyleOptionComboBox,
    QStylePainter,
    QTextBrowser,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from stridescope.reports.formatting import escape_control_characters
from stridescope_inspector.models import markup
from stridescope_inspector.views.theme import Theme

type LayoutItem = QWidget | QBoxLayout | None
"""None adds a stretchable spacer."""


def build_row(*items: LayoutItem, margins: tuple[int, int] = (0, 0), spacing: int = 6) -> QHBoxLayout:
    return _populate_layout(QHBoxLayout(), items, margins, spacing)


def build_column(*items: LayoutItem, margins: tuple[int, int] = (0, 0), spacing: int = 0) -> QVBoxLayout:
    return _populate_layout(QVBoxLayout(), items, margins, spacing)


def _populate_layout[Layout: QBoxLayout](
    layout: Layout, items: tuple[LayoutItem, ...], margins: tuple[int, int], spacing: int
) -> Layout:
    layout.setContentsMargins(*margins, *margins)
    layout.setSpacing(spacing)
    for item in items:
        if item is None:
            layout.addStretch()
        elif isinstance(item, QWidget):
            layout.addWidget(item)
        else:
            layout.addLayout(item)
    return layout


def wrap_layout(layout: QBoxLayout) -> QWidget:
    widget = QWidget()
    widget.setLayout(layout)
    return widget


def create_label(text: str = "", role: str = "", wrap: bool = False) -> QLabel:
    """Create a label that never interprets its text as rich text."""
    label = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    label.setProperty("role", role)
    return label


def create_tool_button(action: QAction, with_text: bool = False) -> QToolButton:
    button = QToolButton()
    button.setIconSize(QSize(16, 16))
    button.setDefaultAction(action)
    if with_text:
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
    return button


def escape_mnemonics(text: str) -> str:
    return escape_control_characters(text).replace("&", "&&")


class ElidedLabel(QLabel):
    """One line of plain text, elided to the available width. The tooltip has the full text."""

    def __init__(self, role: str = "", elide_mode: Qt.TextElideMode = Qt.TextElideMode.ElideRight) -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText)
        self.setProperty("role", role)
        self._elide_mode = elide_mode
        self._is_optional = False

    @property
    def displayed_text(self) -> str:
        elided_text = self.fontMetrics().elidedText(self.text(), self._elide_mode, self.width() + 1)
        return "" if self._is_optional and elided_text != self.text() else elided_text

    def show_text(self, text: str, is_optional: bool = False) -> None:
        """With `is_optional`, a text that does not fit is omitted instead of elided."""
        self._is_optional = is_optional
        self.setText(escape_control_characters(text))
        self.setToolTip(markup.render_tooltip(text) if text else "")

    @override
    def minimumSizeHint(self) -> QSize:
        return QSize(0, super().minimumSizeHint().height())

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment(), self.displayed_text)


class ElidedComboBox(QComboBox):
    """A combo box that elides its text in the middle, where Qt would clip it."""

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        option, control = QStyleOptionComboBox(), QStyle.ComplexControl.CC_ComboBox
        self.initStyleOption(option)
        available_width = (
            self.style().subControlRect(control, option, QStyle.SubControl.SC_ComboBoxEditField, self).width()
        )
        option.currentText = self.fontMetrics().elidedText(
            option.currentText or self.placeholderText(), Qt.TextElideMode.ElideMiddle, available_width - 2
        )
        painter = QStylePainter(self)
        with painter:
            painter.drawComplexControl(control, option)
            painter.drawControl(QStyle.ControlElement.CE_ComboBoxLabel, option)


class Panel(QWidget):
    """Refreshes its content when one of its signals is emitted. While it is hidden, the refresh is deferred."""

    def __init__(self, *signals: SignalInstance) -> None:
        super().__init__()
        self._is_stale = True
        for signal in signals:
            signal.connect(self.invalidate_content)

    def refresh_content(self) -> None:
        raise NotImplementedError

    def invalidate_content(self) -> None:
        self._is_stale = not self.isVisible() or RefreshQueue.defer_refresh(self)
        if not self._is_stale:
            self.refresh_content()

    @override
    def showEvent(self, event: QShowEvent) -> None:
        self.refresh_if_stale()

    def refresh_if_stale(self) -> None:
        if self._is_stale:
            self.invalidate_content()


class RefreshQueue:
    """Collects the panels that are invalidated while it is active, so that they can be refreshed one at a time."""

    _active: ClassVar["RefreshQueue | None"] = None

    def __init__(self, should_defer: Callable[[], bool]) -> None:
        self._should_defer = should_defer
        self._panels: list[Panel] = []

    @classmethod
    def defer_refresh(cls, panel: Panel) -> bool:
        """Return whether the active queue has taken `panel`."""
        if cls._active is None or not cls._active._should_defer():
            return False
        if panel not in cls._active._panels:
            cls._active._panels.append(panel)
        return True

    @contextmanager
    def activate(self) -> Iterator[None]:
        previous_queue, RefreshQueue._active = RefreshQueue._active, self
        try:
            yield
        finally:
            RefreshQueue._active = previous_queue

    def refresh_next_panel(self) -> bool:
        """Return False if there is none."""
        if not self._panels:
            return False
        self._panels.pop(0).refresh_if_stale()
        return True


class RichTextView(QTextBrowser):
    """Rich text from `markup`, whose links are handled in the application and never opened as URLs."""

    def __init__(self, theme: Theme, on_link: Callable[[str, str], None]) -> None:
        super().__init__(openLinks=False)
        self._theme = theme
        self._displayed: tuple[object, str, str] = (None, "", "")
        self.document().setDocumentMargin(10)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.anchorClicked.connect(lambda url: on_link(*markup.parse_link(QUrl(url).toString())))

    def show_html(self, subject: object, html: str) -> None:
        """Show `html`. The scroll position is preserved if `subject` is unchanged."""
        if (subject, html, self._theme.text_style) != self._displayed:
            scroll_position = self.verticalScrollBar().value() if subject == self._displayed[0] else 0
            self._displayed = subject, html, self._theme.text_style
            self.document().setDefaultStyleSheet(self._theme.text_style)
            self.setHtml(html)
            self.verticalScrollBar().setValue(scroll_position)
