"""The graph canvas, with its mouse and keyboard handling."""

from typing import override

from psygnal import Signal
from PySide6.QtCore import QEvent, QPointF, QRect, Qt
from PySide6.QtGui import (
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QNativeGestureEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QApplication, QRubberBand, QSizePolicy, QToolTip, QWidget

from stridescope_inspector.models.appearance import Highlights, build_appearance
from stridescope_inspector.models.explorer import GraphExplorer
from stridescope_inspector.models.graph import GraphViewModel
from stridescope_inspector.views.card_painter import MIN_DETAIL_SCALE, CardPainter
from stridescope_inspector.views.scene_painter import ScenePainter
from stridescope_inspector.views.theme import Theme

_ZOOM_PER_NOTCH = 1.2
_ANGLE_PER_NOTCH = 120


class Canvas(QWidget):
    appearance_changed = Signal()

    def __init__(self, graph: GraphViewModel, explorer: GraphExplorer, theme: Theme) -> None:
        super().__init__(focusPolicy=Qt.FocusPolicy.StrongFocus, accessibleName="Graph")
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setMinimumSize(160, 100)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.graph, self.explorer, self.theme = graph, explorer, theme
        self.card_painter = CardPainter(theme)
        self.scene_painter: ScenePainter | None = None
        self.highlights = Highlights(graph, explorer)
        self._press_position: QPointF | None = None
        self._is_dragging = self._is_selecting = self._has_opened_instance = False
        self._rubber_band: QRubberBand | None = None
        self.setMouseTracking(True)
        graph.changed.connect(self._update_appearance)
        explorer.colors_changed.connect(self._update_appearance)
        theme.changed.connect(self._apply_theme)
        explorer.selection.selection_changed.connect(self._update_highlights)
        explorer.search.changed.connect(self._update_highlights)
        explorer.debugger.execution_changed.connect(self._update_highlights)
        graph.camera_moved.connect(self.update, check_nargs=False)
        explorer.cameras_synced.connect(self.update, check_nargs=False)

    def _apply_theme(self) -> None:
        self.card_painter = CardPainter(self.theme)
        self._update_appearance()

    def _update_appearance(self) -> None:
        appearance = build_appearance(self.graph, self.explorer)
        self.scene_painter = ScenePainter(appearance, self.card_painter) if appearance else None
        self._update_highlights()

    def _update_highlights(self) -> None:
        self.highlights = Highlights(self.graph, self.explorer)
        self.appearance_changed.emit()
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), self.theme["canvas"])
            if self.scene_painter:
                self.scene_painter.paint_scene(painter, self.graph.camera, self.highlights)
            else:
                painter.setPen(self.theme["muted"])
                painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, "Laying out the graph…")

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self.explorer.resize_graph(self.graph, self.width(), self.height())

    def _find_box(self, position: QPointF) -> int | None:
        scene = self.graph.scene
        return scene.find_box_at(*self.graph.camera.to_scene(position.x(), position.y())) if scene else None

    def _find_instance(self, position: QPointF) -> int | None:
        scene, camera = self.graph.scene, self.graph.camera
        has_cells = scene and camera.scale >= MIN_DETAIL_SCALE
        return scene.find_instance_at(*camera.to_scene(position.x(), position.y())) if scene and has_cells else None

    @override
    def mousePressEvent(self, event: QMouseEvent) -> None:
        box, self._has_opened_instance = self._find_box(event.position()), False
        if event.button() != Qt.MouseButton.RightButton:
            self._press_position, self._is_dragging = event.position(), False
            self._is_selecting = bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier)
        elif box not in self.highlights.outlines["accent"]:
            # The context menu acts on the selection.
            self.explorer.click_box(self.graph, box)

    @override
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._press_position is None:
            is_link = self._find_instance(event.position()) is not None
            self.setCursor(Qt.CursorShape.PointingHandCursor if is_link else Qt.CursorShape.ArrowCursor)
            return
        delta = self._press_position - event.position()
        if not self._is_dragging and delta.manhattanLength() >= QApplication.startDragDistance():
            self._is_dragging = True
            if self._is_selecting:
                self._rubber_band = QRubberBand(QRubberBand.Shape.Rectangle, self)
                self._rubber_band.show()
        if self._rubber_band:
            self._rubber_band.setGeometry(QRect.span(self._press_position.toPoint(), event.position().toPoint()))
        elif self._is_dragging:
            self._press_position = event.position()
            self.setCursor(Qt.CursorShape.ClosedHandCursor)
            self.graph.pan_by(delta.x(), delta.y())

    @override
    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        is_click = (
            self._press_position is not None and not self._is_dragging and event.button() == Qt.MouseButton.LeftButton
        )
        rubber_band, self._rubber_band, self._press_position = self._rubber_band, None, None
        self.unsetCursor()
        if rubber_band:
            band, to_scene = rubber_band.geometry(), self.graph.camera.to_scene
            rubber_band.hide()
            rubber_band.deleteLater()
            self.explorer.select_rect(
                self.graph, (*to_scene(band.x(), band.y()), *to_scene(band.right(), band.bottom()))
            )
        elif is_click:
            self._handle_click(event)

    def _handle_click(self, event: QMouseEvent) -> None:
        box = self._find_box(event.position())
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            if box is not None:
                self.explorer.toggle_box_selection(self.graph, box)
        elif (instance := self._find_instance(event.position())) is not None:
            self._has_opened_instance = True
            self.explorer.open_group(self.graph, instance)
        else:
            self.explorer.click_box(self.graph, box)

    @override
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        # If the first click opened an instance, another box is under the pointer by now.
        if not self._has_opened_instance and (box := self._find_box(event.position())) is not None:
            self.explorer.activate_box(self.graph, box)

    @override
    def wheelEvent(self, event: QWheelEvent) -> None:
        angle_delta = event.angleDelta()
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.graph.zoom_by(
                _ZOOM_PER_NOTCH ** (angle_delta.y() / _ANGLE_PER_NOTCH), (event.position().x(), event.position().y())
            )
            return
        delta = angle_delta if event.pixelDelta().isNull() else event.pixelDelta()
        is_horizontal = event.modifiers() & Qt.KeyboardModifier.ShiftModifier and not delta.x()
        if is_horizontal:
            self.graph.pan_by(-delta.y(), 0)
        else:
            self.graph.pan_by(-delta.x(), -delta.y())

    @override
    def keyPressEvent(self, event: QKeyEvent) -> None:
        explorer, page_height = self.explorer, self.height() * 0.8
        match event.key():
            case Qt.Key.Key_Up:
                explorer.select_producer()
            case Qt.Key.Key_Down:
                explorer.select_consumer()
            case Qt.Key.Key_Left | Qt.Key.Key_Right as key:
                explorer.select_sibling(1 if key == Qt.Key.Key_Right else -1)
            case Qt.Key.Key_PageUp | Qt.Key.Key_PageDown as key:
                self.graph.pan_by(0, page_height if key == Qt.Key.Key_PageDown else -page_height)
            case Qt.Key.Key_Escape:
                explorer.selection.select_node(None)
            case _:
                super().keyPressEvent(event)

    @override
    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            box = self._find_box(QPointF(event.pos()))
            tooltip = ""
            if self.scene_painter and box is not None:
                tooltip = self.scene_painter.appearance.format_tooltip(box, self._find_instance(QPointF(event.pos())))
            QToolTip.showText(event.globalPos(), tooltip, self)
        elif isinstance(event, QNativeGestureEvent) and event.gestureType() == Qt.NativeGestureType.ZoomNativeGesture:
            self.graph.zoom_by(1 + event.value(), (event.position().x(), event.position().y()))
        else:
            return super().event(event)
        return True
