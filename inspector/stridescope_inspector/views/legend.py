"""A row of labeled color swatches that wraps to the available width."""

from collections.abc import Iterator, Sequence
from typing import override

from PySide6.QtCore import QRectF, QSize, Qt
from PySide6.QtGui import QPainter, QPaintEvent, QPen, QResizeEvent
from PySide6.QtWidgets import QWidget

from stridescope_inspector.views.theme import Theme

_SWATCH_SIZE = 10
_MARGIN = 8


class Legend(QWidget):
    """Entries are (color, label) pairs. The color name may have the suffix " outline" or " dashed".

    An entry without a color is a note.
    """

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.theme = theme
        self.entries: Sequence[tuple[str, str]] = []

    def set_entries(self, entries: Sequence[tuple[str, str]]) -> None:
        self.entries = entries
        self._fit_height()
        self.update()

    def _iter_entry_rects(self) -> Iterator[tuple[str, str, QRectF]]:
        x, y, height = _MARGIN, 3, self.fontMetrics().height() + 2
        for color, text in self.entries:
            width = (_SWATCH_SIZE + 5 if color else 0) + self.fontMetrics().horizontalAdvance(text)
            if x > _MARGIN and x + width > self.width() - _MARGIN / 2:
                x, y = _MARGIN, y + height
            yield color, text, QRectF(x, y, width + 2, height)
            x += width + 11

    def _fit_height(self) -> None:
        self.setFixedHeight(int(max((rect.bottom() + 3 for *_, rect in self._iter_entry_rects()), default=0)))

    @override
    def sizeHint(self) -> QSize:
        return QSize(200, self.height())

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit_height()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for swatch, text, rect in self._iter_entry_rects():
                color, _, style = swatch.partition(" ")
                if color:
                    pen_style = Qt.PenStyle.DotLine if style == "dashed" else Qt.PenStyle.SolidLine
                    painter.setPen(QPen(self.theme[color], 1.5, pen_style))
                    painter.setBrush(Qt.BrushStyle.NoBrush if style else self.theme[color])
                    painter.drawRoundedRect(
                        QRectF(rect.left(), rect.center().y() - 4.5, _SWATCH_SIZE - 1, _SWATCH_SIZE - 1), 2, 2
                    )
                painter.setPen(self.theme["muted"])
                text_rect = rect.adjusted(_SWATCH_SIZE + 4 if color else 0, 0, 0, 0)
                painter.drawText(text_rect, Qt.AlignmentFlag.AlignVCenter, text)
