"""A 2D tensor slice as a heat map or a table, and the histogram of the whole tensor."""

import math
from collections.abc import Callable
from typing import Any, override

import numpy as np
from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPointF, QRectF, Qt
from PySide6.QtGui import QImage, QMouseEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from stridescope.debug.records import TensorSlice, TensorStatistics
from stridescope_inspector.models.values import normalize_values
from stridescope_inspector.views.table_panel import AnyModelIndex
from stridescope_inspector.views.theme import Theme

_NEIGHBOR_OPACITY = 0.45
_MAX_CELL_SIZE = 40
_TICK_LENGTH = 3
_Role = Qt.ItemDataRole
_ROOT_INDEX = QModelIndex()


class HeatMap(QWidget):
    def __init__(
        self, theme: Theme, on_hover: Callable[[int, int], None], on_double_click: Callable[[int, int], None]
    ) -> None:
        super().__init__(mouseTracking=True, accessibleName="Heat map")
        self.setMinimumSize(80, 40)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.theme, self._on_hover, self._on_double_click = theme, on_hover, on_double_click
        self.image = QImage()

    def show_slice(self, tensor_slice: TensorSlice) -> list[tuple[str, str]]:
        """Render `tensor_slice`, and return the legend entries."""
        levels, max_magnitude = normalize_values(tensor_slice["values"])
        base, negative_color, positive_color, non_finite_color, gray = (
            np.array([color.red(), color.green(), color.blue()], np.float64)
            for color in map(self.theme.__getitem__, ("base", "blue", "orange", "shared", "gray"))
        )
        # The square root keeps small values visible beside an outlier.
        strength = np.sqrt(np.abs(np.nan_to_num(levels)))[..., None]
        pixels = base + strength * (np.where((levels < 0)[..., None], negative_color, positive_color) - base)
        pixels[np.isnan(levels)] = non_finite_color
        legend = [("blue", f"{-max_magnitude:.3g}")] if (levels < 0).any() else []
        legend.append(("orange", f"{max_magnitude:.3g}"))
        if np.isnan(levels).any():
            legend.append(("shared", "NaN, ∞ or unwritten"))
        data_mask = tensor_slice["own"]
        if data_mask is not None and not data_mask.all():
            pixels[~data_mask] = gray + _NEIGHBOR_OPACITY * (pixels[~data_mask] - gray)
            legend.append(("gray", "padding, neighbors"))
        data = np.ascontiguousarray(pixels, np.uint8)
        height, width = levels.shape
        self.image = QImage(data.tobytes(), width, height, 3 * width, QImage.Format.Format_RGB888).copy()
        self.update()
        return legend

    def _compute_image_rect(self) -> QRectF:
        """Cells are square, unless the slice's aspect ratio exceeds 2:1."""
        column_count, row_count = max(self.image.width(), 1), max(self.image.height(), 1)
        cell_width, cell_height = (self.width() - 2) / column_count, (self.height() - 2) / row_count
        square_size = min(cell_width, cell_height)
        cell_width, cell_height = (
            min(max_size, max(3 * square_size, 24 / count), _MAX_CELL_SIZE)
            for max_size, count in ((cell_width, column_count), (cell_height, row_count))
        )
        if max(column_count, row_count) <= 2 * min(column_count, row_count):
            cell_width = cell_height = min(square_size, _MAX_CELL_SIZE)
        rect = QRectF(0, 0, cell_width * column_count, cell_height * row_count)
        rect.moveCenter(QRectF(self.rect()).center())
        return rect

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.drawImage(self._compute_image_rect(), self.image)
            painter.setPen(self.theme["border"])
            painter.drawRect(self._compute_image_rect())

    def _dispatch_cell(self, position: QPointF, callback: Callable[[int, int], None]) -> None:
        rect = self._compute_image_rect()
        row = (position.y() - rect.top()) / rect.height() * self.image.height()
        column = (position.x() - rect.left()) / rect.width() * self.image.width()
        if 0 <= row < self.image.height() and 0 <= column < self.image.width():
            callback(int(row), int(column))

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._dispatch_cell(event.position(), self._on_hover)

    @override
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._dispatch_cell(event.position(), self._on_double_click)


class Histogram(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            accessibleName="Histogram", toolTip="Finite values of the whole tensor, with counts on a log scale."
        )
        self.setMinimumHeight(3 * self.fontMetrics().height())
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self.theme = theme
        self.counts: list[int] = []
        self.value_ticks: list[tuple[float, str]] = []
        """The labels of the horizontal axis, each with its position from 0 to 1. `count_ticks` likewise."""
        self.count_ticks: list[tuple[float, str]] = []

    def show_statistics(self, statistics: TensorStatistics) -> None:
        low, high, max_count = statistics["low"], statistics["high"], max(statistics["histogram"])
        self.counts = statistics["histogram"] if max_count else []
        self.value_ticks = [(0.0, f"{low:.3g}"), (1.0, f"{high:.3g}")][: 1 + (high > low)] if max_count else []
        if low < 0 < high:
            self.value_ticks.append((1 / (1 - high / low), "0"))
        counts = [max_count, 0, *(10**power for power in reversed(range(len(str(max_count)))))] if max_count else []
        self.count_ticks = [(math.log1p(count) / math.log1p(max_count), f"{count:,}") for count in counts]
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setPen(self.theme["muted"])
            if not self.counts:
                painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, "No finite values")
                return
            line_height = self.fontMetrics().height()
            left_margin = self.fontMetrics().horizontalAdvance(self.count_ticks[0][1]) + 2 * _TICK_LENGTH
            plot = QRectF(self.rect()).adjusted(left_margin, line_height / 2, -1, -line_height - _TICK_LENGTH)
            heights = np.log1p(self.counts) * plot.height() / math.log1p(max(self.counts))
            bar_width, color = plot.width() / len(heights), self.theme.blend_color("blue", 0.7)
            for index, height in enumerate(heights.tolist()):
                painter.fillRect(
                    QRectF(plot.left() + index * bar_width, plot.bottom() - height, bar_width, height), color
                )
            self._draw_axes(painter, plot)

    def _draw_axes(self, painter: QPainter, plot: QRectF) -> None:
        """A label that would overlap an earlier one is omitted."""
        painter.drawPolyline([plot.topLeft(), plot.bottomLeft(), plot.bottomRight()])
        metrics, drawn_rects = self.fontMetrics(), list[QRectF]()

        def draw_tick(start: QPointF, direction: QPointF, label: str, left: float, top: float) -> None:
            rect = QRectF(left, top, metrics.horizontalAdvance(label) + 1, metrics.height())
            if not any(rect.adjusted(-2, 2, 2, -2).intersects(other) for other in drawn_rects):
                drawn_rects.append(rect)
                painter.drawLine(start, start + direction * _TICK_LENGTH)
                painter.drawText(rect, Qt.AlignmentFlag.AlignCenter, label)

        for position, label in self.value_ticks:
            x, width = plot.left() + position * plot.width(), metrics.horizontalAdvance(label)
            left = min(max(x - width / 2, plot.left()), plot.right() - width)
            draw_tick(QPointF(x, plot.bottom()), QPointF(0, 1), label, left, plot.bottom() + _TICK_LENGTH)
        for position, label in self.count_ticks:
            y, left = (
                plot.bottom() - position * plot.height(),
                plot.left() - 2 * _TICK_LENGTH - metrics.horizontalAdvance(label),
            )
            draw_tick(QPointF(plot.left(), y), QPointF(-1, 0), label, left, y - metrics.height() / 2)


class SliceTableModel(QAbstractTableModel):
    def __init__(self, theme: Theme, parent: QWidget) -> None:
        super().__init__(parent)
        self.theme = theme
        self.tensor_slice: TensorSlice | None = None

    def show_slice(self, tensor_slice: TensorSlice) -> None:
        self.beginResetModel()
        self.tensor_slice = tensor_slice
        self.endResetModel()

    @override
    def rowCount(self, parent: AnyModelIndex = _ROOT_INDEX) -> int:
        return self.tensor_slice["values"].shape[0] if self.tensor_slice else 0

    @override
    def columnCount(self, parent: AnyModelIndex = _ROOT_INDEX) -> int:
        return self.tensor_slice["values"].shape[1] if self.tensor_slice else 0

    @override
    def data(self, index: AnyModelIndex, role: int = _Role.DisplayRole) -> Any:
        assert self.tensor_slice is not None
        cell, data_mask = (index.row(), index.column()), self.tensor_slice["own"]
        if role == _Role.DisplayRole:
            # numpy prints the shortest representation that round-trips.
            return str(self.tensor_slice["values"][cell])
        if role == _Role.ForegroundRole and data_mask is not None and not data_mask[cell]:
            return self.theme["faint"]
        return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter if role == _Role.TextAlignmentRole else None

    @override
    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:
        if not self.tensor_slice or role != _Role.DisplayRole:
            return None
        axis = self.tensor_slice["axes"][orientation == Qt.Orientation.Horizontal]
        return f"{self.tensor_slice['labels'][axis]} {self.tensor_slice['index'][axis] + section}"
