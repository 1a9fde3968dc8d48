"""A treemap of costs, and a bar that divides memory into its parts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import override

from psygnal import Signal
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt
from PySide6.QtGui import QHelpEvent, QMouseEvent, QPainter, QPaintEvent, QPen, QResizeEvent
from PySide6.QtWidgets import QToolTip, QWidget

from stridescope.reports.formatting import escape_control_characters
from stridescope.reports.summary.costs import CostItem, Metric
from stridescope.reports.summary.text import METRIC_FORMATS
from stridescope.reports.totals import format_share
from stridescope_inspector.models.coloring import CATEGORY_COLORS
from stridescope_inspector.models.markup import render_tooltip
from stridescope_inspector.models.treemap import Frame, Tile, layout_treemap
from stridescope_inspector.views.theme import Theme

_TEXT_MARGIN = 4
_MIN_LABEL_WIDTH = 80


def _get_rect(tile: Tile) -> QRectF:
    return QRectF(QPointF(*tile.rect[:2]), QPointF(*tile.rect[2:]))


class TreemapView(QWidget):
    """A tile's color is the category of its op. The table beside it has the same data for keyboard users."""

    items_clicked = Signal(object)

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.theme = theme
        self.frames: list[Frame] = []
        self._groups: Mapping[str, Sequence[CostItem]] = {}
        self._metric: Metric | None = None
        self._selected_id: str | None = None
        self.setAccessibleName("Treemap of the table's rows")
        self.setMinimumSize(120, 40)

    def show_groups(self, groups: Mapping[str, Sequence[CostItem]], metric: Metric | None) -> None:
        self._groups, self._metric = groups, metric
        self._update_layout()

    def show_selection(self, node_id: str | None) -> None:
        self._selected_id = node_id
        self.update()

    @property
    def _header_height(self) -> int:
        return self.fontMetrics().height() + 2

    def _update_layout(self) -> None:
        rect = 0, 0, self.width(), self.height()
        self.frames = layout_treemap(self._groups, self._metric, rect, self._header_height) if self._metric else []
        self.update()

    def _get_header_rect(self, frame: Frame) -> QRectF:
        rect = _get_rect(frame.tile)
        width = self.fontMetrics().horizontalAdvance(self._format_header(frame)) + 2 * _TEXT_MARGIN + 1
        return QRectF(rect.x(), rect.y(), min(width, rect.width()), self._header_height if frame.has_header else 0)

    def _format_header(self, frame: Frame) -> str:
        label = escape_control_characters(frame.tile.label)
        text = f"{label}  {self._format_value(frame.tile)}"
        fits = self.fontMetrics().horizontalAdvance(text) + 2 * _TEXT_MARGIN < _get_rect(frame.tile).width()
        return text if fits else label

    def _format_value(self, tile: Tile) -> str:
        return METRIC_FORMATS[self._metric][1](tile.value) if self._metric else ""

    def find_tiles(self, position: QPointF) -> list[Tile]:
        """Return the frame at `position` and, unless that is in its header, the tile."""
        for frame in self.frames:
            if self._get_header_rect(frame).contains(position):
                return [frame.tile]
            if _get_rect(frame.tile).contains(position):
                return [frame.tile, *[tile for tile in frame.tiles if _get_rect(tile).contains(position)][:1]]
        return []

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self._update_layout()

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton and (tiles := self.find_tiles(event.position())):
            self.items_clicked.emit(tiles[-1].items)

    @override
    def event(self, event: QEvent) -> bool:
        if not (isinstance(event, QHelpEvent) and self._metric):
            return super().event(event)
        total = sum(frame.tile.value for frame in self.frames)
        lines = [
            f"{tile.label}: {self._format_value(tile)}, {format_share(tile.value / total)} of the map"
            for tile in self.find_tiles(QPointF(event.pos()))
        ]
        QToolTip.showText(event.globalPos(), render_tooltip(*lines) if lines else "", self)
        return True

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), self.theme["base"])
            if not self.frames:
                painter.setPen(self.theme["muted"])
                painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, "No costs to show")
            for frame in self.frames:
                self._paint_frame(painter, frame)
            painter.setPen(QPen(self.theme["accent"], 3))
            for tile in (tile for frame in self.frames for tile in frame.tiles if len(tile.items) == 1):
                if self._selected_id and tile.items[0].node_id == self._selected_id:
                    painter.drawRect(_get_rect(tile).adjusted(1.5, 1.5, -1.5, -1.5))

    def _paint_frame(self, painter: QPainter, frame: Frame) -> None:
        header_rect = self._get_header_rect(frame)
        for tile in frame.tiles:
            rect = _get_rect(tile)
            [(category, _)] = Counter(item.category for item in tile.items).most_common(1)
            painter.fillRect(rect, self.theme.blend_color(CATEGORY_COLORS[category], 0.4))
            painter.setPen(self.theme["base"])
            painter.drawRect(rect)
            if rect.intersects(header_rect):
                rect.setTop(header_rect.bottom())
            if rect.width() >= _MIN_LABEL_WIDTH and rect.height() >= self._header_height:
                self._paint_label(painter, rect, escape_control_characters(tile.label), Qt.TextElideMode.ElideLeft)
        if frame.has_header:
            painter.fillRect(header_rect, self.theme["window"])
            self._paint_label(painter, header_rect, self._format_header(frame), Qt.TextElideMode.ElideMiddle)
        painter.setPen(self.theme["muted"])
        painter.drawRect(_get_rect(frame.tile))

    def _paint_label(self, painter: QPainter, rect: QRectF, text: str, elide_mode: Qt.TextElideMode) -> None:
        text_rect = rect.adjusted(_TEXT_MARGIN, 0, -_TEXT_MARGIN, 0)
        painter.setPen(self.theme["text"])
        elided_text = self.fontMetrics().elidedText(text, elide_mode, int(text_rect.width()) + 1)
        painter.drawText(text_rect, Qt.AlignmentFlag.AlignVCenter, elided_text)


class StackedBar(QWidget):
    """Segments with widths in proportion to their sizes. A `Legend` beside it names them, in the same order."""

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.theme = theme
        self._segments: Sequence[tuple[str, int]] = ()
        self.setFixedSize(140, 10)

    def show_segments(self, segments: Sequence[tuple[str, int]]) -> None:
        """Each segment is a color name and a size."""
        self._segments = [(color, size) for color, size in segments if size]
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        min_width, left = 2, 0.0
        available_width = self.width() - min_width * len(self._segments)
        with QPainter(self) as painter:
            for color, size in self._segments:
                width = min_width + available_width * size / sum(size for _, size in self._segments)
                painter.fillRect(QRectF(left, 0, width, self.height()), self.theme[color])
                left += width
