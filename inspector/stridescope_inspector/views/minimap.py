"""The minimap, which is shown over the right edge of the canvas while part of the graph is out of view."""

from typing import override

import numpy as np
from PySide6.QtCore import QRect, QRectF, Qt
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QPixmap, QResizeEvent
from PySide6.QtWidgets import QWidget

from stridescope_inspector.models.graph import MINIMAP_WIDTH
from stridescope_inspector.views.canvas import Canvas
from stridescope_inspector.views.widgets import build_row


class Minimap(QWidget):
    """Graphs are much taller than wide, so each axis is scaled separately."""

    _MARGIN = 5

    def __init__(self, canvas: Canvas) -> None:
        super().__init__(accessibleName="Minimap")
        self.setFixedWidth(MINIMAP_WIDTH)
        canvas.setLayout(build_row(None, self))
        self.hide()
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.canvas, self.graph = canvas, canvas.graph
        self._pixmap: QPixmap | None = None
        canvas.appearance_changed.connect(self._invalidate_pixmap)
        canvas.graph.camera_moved.connect(self._update_visibility)
        canvas.explorer.cameras_synced.connect(self._update_visibility)

    def _invalidate_pixmap(self) -> None:
        self._pixmap = None
        self._update_visibility()

    def _update_visibility(self) -> None:
        scene, camera = self.graph.scene, self.graph.camera
        self.setVisible(bool(scene and not camera.contains_rect((0, 0, scene.width, scene.height))))
        if scene:
            # A short graph leaves the rest of the canvas uncovered.
            self.setMask(QRect(0, 0, self.width(), round(scene.height * self._compute_scale()[1]) + 2 * self._MARGIN))
        self.update()

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self._invalidate_pixmap()

    def _compute_scale(self) -> tuple[float, float]:
        width, height = self.graph.scene.layout["size"] if self.graph.scene else (1, 1)
        scale_x = (self.width() - 2 * self._MARGIN) / max(width, 1)
        return scale_x, min((self.height() - 2 * self._MARGIN) / max(height, 1), scale_x * 4)

    def _render_pixmap(self) -> QPixmap:
        pixmap = QPixmap(self.size() * self.devicePixelRatio())
        pixmap.setDevicePixelRatio(self.devicePixelRatio())
        pixmap.fill(self.canvas.theme["window"])
        if scene_painter := self.canvas.scene_painter:
            with QPainter(pixmap) as painter:
                painter.translate(self._MARGIN, self._MARGIN)
                painter.setOpacity(0.75)
                scene_painter.draw_blocks(
                    painter,
                    np.arange(len(scene_painter.scene.boxes)),
                    (0, 0),
                    self._compute_scale(),
                    self.canvas.highlights,
                )
        return pixmap

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        self._pixmap = self._pixmap or self._render_pixmap()
        with QPainter(self) as painter:
            painter.drawPixmap(0, 0, self._pixmap)
            if self.graph.scene:
                scale_x, scale_y = self._compute_scale()
                left, top, right, bottom = self.graph.camera.visible_rect
                viewport = QRectF(
                    left * scale_x, top * scale_y, (right - left) * scale_x, max((bottom - top) * scale_y, 4)
                )
                color = self.canvas.theme["accent"]
                painter.setPen(color)
                color.setAlpha(36)
                painter.setBrush(color)
                painter.drawRect(
                    viewport.translated(self._MARGIN, self._MARGIN) & QRectF(self.rect().adjusted(0, 0, -1, -1))
                )

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        scale_x, scale_y = self._compute_scale()
        self.graph.center_on(
            (event.position().x() - self._MARGIN) / scale_x, (event.position().y() - self._MARGIN) / scale_y
        )

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons():
            self.mousePressEvent(event)
