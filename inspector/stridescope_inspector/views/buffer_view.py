"""A buffer's memory map: an overview strip of the whole buffer, above a grid of cells in address order."""

from typing import NamedTuple, override

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QEvent, QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QImage, QMouseEvent, QPainter, QPaintEvent, QPen, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QWidget

from stridescope_inspector.models.buffer import USAGE_COLORS, USAGE_LABELS, AddressUsage, BufferMap
from stridescope_inspector.views.legend import Legend
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import ElidedLabel, build_column, create_label

_STRIP_HEIGHT = 18
_GRID_TOP = _STRIP_HEIGHT + 8
_MIN_CELL_SIZE, _MAX_CELL_SIZE = 2, 12


class _CellGrid(NamedTuple):
    addresses: NDArray[np.int64]
    cell_width: int
    """In pixels, like `cell_height`."""
    cell_height: int
    elements_per_cell: int


class BufferView(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.caption, self.readout = ElidedLabel("heading"), ElidedLabel("muted")
        self.cells = BufferCells(theme, self.caption, self.readout)
        self.legend = Legend(theme)
        self.placeholder = create_label(role="muted", wrap=True)
        body = build_column(self.caption, self.placeholder, self.cells, self.readout, margins=(10, 4), spacing=4)
        self.setLayout(build_column(body, self.legend))

    def show_buffer(self, buffer_map: BufferMap | str) -> None:
        """Draw `buffer_map`. A string is shown instead, as the reason that there is no map."""
        visible_map = buffer_map if isinstance(buffer_map, BufferMap) else None
        self.caption.show_text("Buffer")
        self.placeholder.setText("" if visible_map else str(buffer_map))
        self.placeholder.setVisible(not visible_map)
        for widget in (self.cells, self.readout):
            widget.setVisible(bool(visible_map))
        entries = [(USAGE_COLORS[usage], USAGE_LABELS[usage]) for usage in AddressUsage if usage != AddressUsage.UNUSED]
        self.legend.set_entries(entries if visible_map else [])
        self.cells.show_buffer(visible_map)


class BufferCells(QWidget):
    def __init__(self, theme: Theme, caption: ElidedLabel, readout: ElidedLabel) -> None:
        super().__init__(mouseTracking=True, accessibleName="Buffer")
        self.setMinimumWidth(64)
        self.setFixedHeight(_GRID_TOP + 72)
        self.theme, self.caption, self.readout = theme, caption, readout
        self.buffer_map: BufferMap | None = None
        self._start_address, self._is_per_element = 0, False
        self._hovered_address: int | None = None
        self._strip_image: QImage | None = None

    def show_buffer(self, buffer_map: BufferMap | None) -> None:
        self.buffer_map, self._strip_image, self._is_per_element = buffer_map, None, False
        self._start_address = buffer_map.decoder.compute_data_start() if buffer_map else 0
        self._set_hovered_address(None)

    def _compute_grid(self, buffer_map: BufferMap) -> _CellGrid:
        pitch, elements_per_cell = buffer_map.compute_row_layout(self.width() // _MIN_CELL_SIZE, self._is_per_element)
        column_count, total_row_count = -(-pitch // elements_per_cell), -(-buffer_map.element_count // pitch)
        cell_width = min(self.width() // column_count, _MAX_CELL_SIZE)
        cell_height = max(cell_width, min((self.height() - _GRID_TOP) // min(total_row_count, 12), _MAX_CELL_SIZE))
        row_count = min((self.height() - _GRID_TOP) // cell_height, total_row_count)
        context_row_count = 1 if row_count > 3 else 0
        first_row = min(max(self._start_address // pitch - context_row_count, 0), total_row_count - row_count)
        addresses = (first_row + np.arange(row_count)[:, None]) * pitch + np.arange(column_count) * elements_per_cell
        return _CellGrid(addresses, cell_width, cell_height, elements_per_cell)

    def _render_image(self, usages: NDArray[np.int8]) -> QImage:
        # The extra, transparent entry is for cells past the end of the buffer.
        palette = np.array([self.theme[USAGE_COLORS[usage]].rgba() for usage in AddressUsage] + [0], np.uint32)
        pixels = np.ascontiguousarray(palette[usages])
        return QImage(pixels.data, usages.shape[1], usages.shape[0], QImage.Format.Format_ARGB32).copy()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        if not (buffer_map := self.buffer_map):
            return
        addresses, cell_width, cell_height, _ = self._compute_grid(buffer_map)
        usages = np.where(
            addresses < buffer_map.element_count, buffer_map.classify_addresses(addresses), len(AddressUsage)
        )
        self._strip_image = self._strip_image or self._render_image(
            buffer_map.sample_overview(min(buffer_map.element_count, 150), 8 * _STRIP_HEIGHT)
        )
        right, bottom = addresses.shape[1] * cell_width, _GRID_TOP + addresses.shape[0] * cell_height
        with QPainter(self) as painter:
            painter.drawImage(QRectF(0, 1, self.width(), _STRIP_HEIGHT), self._strip_image)
            painter.drawImage(QRectF(0, _GRID_TOP, right, bottom - _GRID_TOP), self._render_image(usages))
            painter.setPen(self.theme["window"])
            if cell_width > 3:
                painter.drawLines([QLineF(x, _GRID_TOP, x, bottom) for x in range(cell_width - 1, right, cell_width)])
            if cell_height > 4:
                painter.drawLines(
                    [QLineF(0, y, right, y) for y in range(_GRID_TOP + cell_height - 1, bottom, cell_height)]
                )
            painter.setPen(QPen(self.theme["text"], 1))
            scale = (self.width() - 1) / buffer_map.element_count
            start = int(addresses[0, 0]) * scale
            stop = min(int(addresses[-1, -1]) + 1, buffer_map.element_count) * scale
            painter.drawRect(QRectF(start, 0, max(stop - start, 3), _STRIP_HEIGHT + 1))
            for row, column in np.argwhere(addresses == self._hovered_address).tolist():
                painter.drawRect(
                    QRectF(column * cell_width - 1, _GRID_TOP + row * cell_height - 1, cell_width, cell_height)
                )

    def find_address(self, position: QPointF) -> int | None:
        if not self.buffer_map or position.y() < _GRID_TOP or position.x() < 0:
            return None
        addresses, cell_width, cell_height, _ = self._compute_grid(self.buffer_map)
        row, column = int((position.y() - _GRID_TOP) // cell_height), int(position.x() // cell_width)
        matches = addresses[row : row + 1, column : column + 1]
        return matches.item() if matches.size and matches.item() < self.buffer_map.element_count else None

    def _set_hovered_address(self, address: int | None) -> None:
        self._hovered_address = address
        if self.buffer_map:
            elements_per_cell = self._compute_grid(self.buffer_map).elements_per_cell
            self.readout.show_text(
                self.buffer_map.format_addressing() if address is None else self.buffer_map.describe_address(address)
            )
            suffix = f", {elements_per_cell:,} per cell" if elements_per_cell > 1 else ""
            self.caption.show_text(f"Buffer of {self.buffer_map.element_count:,} elements{suffix}")
        self.update()

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self._set_hovered_address(None)

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        """A click on a cell toggles between one element and several elements per cell."""
        address = self.find_address(event.position())
        if self.buffer_map and address is not None:
            _, elements_per_cell = self.buffer_map.compute_row_layout(self.width() // _MIN_CELL_SIZE, is_exact=False)
            if elements_per_cell > 1:
                self._start_address, self._is_per_element = address, not self._is_per_element
        self.mouseMoveEvent(event)

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.buffer_map and event.buttons() & Qt.MouseButton.LeftButton and event.position().y() < _GRID_TOP:
            self._start_address = int(event.position().x() / self.width() * self.buffer_map.element_count)
        self._set_hovered_address(self.find_address(event.position()))

    @override
    def leaveEvent(self, event: QEvent) -> None:
        self._set_hovered_address(None)

    @override
    def wheelEvent(self, event: QWheelEvent) -> None:
        if self.buffer_map:
            pitch, _ = self.buffer_map.compute_row_layout(self.width() // _MIN_CELL_SIZE, self._is_per_element)
            self._start_address = min(
                max(self._start_address - round(event.angleDelta().y() / 40) * pitch, 0), self.buffer_map.element_count
            )
            self._set_hovered_address(self.find_address(event.position()))
