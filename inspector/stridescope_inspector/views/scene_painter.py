"""Painting of the graph, with viewport culling and a level of detail that depends on the zoom."""

from collections import defaultdict
from functools import cache, partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QLineF, QPointF, QRect, QRectF, Qt
from PySide6.QtGui import QPainter, QPainterPath, QPen, QPolygonF

from stridescope_inspector.graph_layout.records import CARD_SIZE, ROW_GAP
from stridescope_inspector.models.appearance import Highlights, SceneAppearance
from stridescope_inspector.models.labels import EdgeLabelLayout
from stridescope_inspector.models.scene import Camera, Rect, Scene
from stridescope_inspector.views.card_painter import MIN_DETAIL_SCALE, CardPainter

_MIN_HEADER_SCALE = 0.36
_MIN_TITLE_SCALE = 0.16
_MIN_EDGE_SCALE = 0.04
_MAX_CARD_COUNT = 320
_MAX_GROUP_LABEL_COUNT = 400
_GROUP_LABEL_SIZE = (170, 17)
_TURN_RADIUS = 9
_MAX_EDGE_COUNT = 1500
_RING_GEOMETRY = {
    "green": (3.0, 7.0),
    "match": (2.0, 6.0),
    "shared": (1.3, 3.0),
    "red": (2.0, 6.0),
    "accent": (3.0, 2.5),
}
"""By color: the ring's line width and its distance from the card."""


class ScenePainter:
    def __init__(self, appearance: SceneAppearance, card_painter: CardPainter) -> None:
        self.appearance, self.scene, self.card_painter = appearance, appearance.scene, card_painter
        self._label_placer = EdgeLabelLayout(appearance.scene)
        self._get_rect = cache(partial(_build_rect, appearance.scene))
        self._get_edge_path = cache(partial(_build_edge_path, appearance.scene))
        self._get_edge_lines = cache(partial(_build_edge_lines, appearance.scene))

    def paint_scene(self, painter: QPainter, camera: Camera, highlights: Highlights) -> None:
        left, top, right, bottom = camera.visible_rect
        view = left - ROW_GAP, top - ROW_GAP, right + ROW_GAP, bottom + ROW_GAP
        boxes = self.scene.find_boxes_in(view)
        frames, non_frames = boxes[self.scene.is_frame[boxes]], boxes[~self.scene.is_frame[boxes]]
        is_zoomed_in = camera.scale >= _MIN_TITLE_SCALE and len(non_frames) <= _MAX_CARD_COUNT
        painter.save()
        painter.scale(camera.scale, camera.scale)
        painter.translate(-left, -top)
        if is_zoomed_in:
            self._draw_cards(
                painter, frames.tolist(), non_frames.tolist(), self.scene.find_edges_in(view), camera, highlights
            )
        elif camera.scale >= _MIN_EDGE_SCALE:
            self._draw_wireframe(painter, frames.tolist(), self.scene.find_edges_in(view))
        painter.restore()
        if not is_zoomed_in:
            self.draw_blocks(painter, non_frames, (left, top), (camera.scale, camera.scale), highlights)
        if not is_zoomed_in or camera.scale < _MIN_HEADER_SCALE:
            self._draw_group_labels(painter, frames if is_zoomed_in else boxes, camera)

    def _draw_cards(
        self,
        painter: QPainter,
        frames: list[int],
        boxes: list[int],
        edges: NDArray[np.intp],
        camera: Camera,
        highlights: Highlights,
    ) -> None:
        card_painter, is_detailed = self.card_painter, camera.scale >= MIN_DETAIL_SCALE
        self._draw_frames(painter, frames)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        selected = -1 if highlights.selected_box is None else highlights.selected_box
        is_highlighted = (self.scene.edges[edges, :2] == selected).any(axis=1)
        for group, color in ((edges[~is_highlighted], "edge"), (edges[is_highlighted], "accent")):
            self._draw_edges(painter, group.tolist(), color, camera.scale)
        for frame in frames if camera.scale >= _MIN_HEADER_SCALE else ():
            if frame not in self.scene.layout["continued_frames"]:
                card, depth = self.appearance.get_card(frame), self.scene.frame_depths[frame]
                card_painter.draw_header(painter, self._get_rect(frame), card, depth, camera.scale)
        if is_detailed:
            self._draw_edge_labels(painter, edges.tolist())
        for box in boxes:
            rect, card = self._get_rect(box), self.appearance.get_card(box)
            if self.scene.is_card[box]:
                card_painter.draw_card(painter, rect, card, box in self.scene.groups, camera.scale)
            else:
                card_painter.draw_stub(painter, rect, card, camera.scale)
            if card.cell_colors and is_detailed:
                card_painter.draw_strip(painter, _convert_rect(self.scene.get_strip_rect(box)), card)
            for color, outlined_boxes in highlights.outlines.items():
                if box in outlined_boxes:
                    width, gap = _RING_GEOMETRY[color]
                    card_painter.draw_ring(painter, rect, color, width / min(camera.scale, 1), gap)
            if box in highlights.breakpoint_boxes:
                card_painter.draw_breakpoint(painter, rect)
            if mark := self.appearance.get_change(box):
                card_painter.draw_mark(painter, rect, mark)

    def _draw_frames(self, painter: QPainter, frames: list[int]) -> None:
        for frame in frames:
            painter.fillRect(self._get_rect(frame), self.card_painter.get_frame_color(self.scene.frame_depths[frame]))

    def _draw_edges(self, painter: QPainter, edges: list[int], color: str, scale: float) -> None:
        pen_color = self.card_painter.get_color(color)
        # One-pixel cosmetic pens take Qt's fast path.
        solid = QPen(pen_color, 1.6 / min(scale, 1) if color == "accent" else 0)
        dashed = QPen(solid)
        dashed.setDashPattern([4, 3])
        for edge in edges:
            painter.strokePath(self._get_edge_path(edge), dashed if self.appearance.describe_edge(edge)[1] else solid)
        if scale >= MIN_DETAIL_SCALE:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(pen_color)
            for edge in edges:
                x, y = self.scene.layout["routes"][edge][-2:]
                painter.drawConvexPolygon(QPolygonF([QPointF(x, y), QPointF(x - 3.5, y - 6), QPointF(x + 3.5, y - 6)]))

    def _draw_edge_labels(self, painter: QPainter, edges: list[int]) -> None:
        for edge in edges:
            text, _ = self.appearance.describe_edge(edge)
            width = self.card_painter.small_font.measure_width(text)
            if text and (label_rect := self._label_placer.find_rect(edge, width)):
                self.card_painter.small_font.draw_text(
                    painter, label_rect[0], label_rect[3] - 2, text, width, self.card_painter.get_color("muted")
                )

    def _draw_wireframe(self, painter: QPainter, frames: list[int], edges: NDArray[np.intp]) -> None:
        self._draw_frames(painter, frames)
        if len(edges) <= _MAX_EDGE_COUNT:
            painter.setPen(QPen(self.card_painter.get_color("edge"), 0))
            painter.drawLines([line for edge in edges.tolist() for line in self._get_edge_lines(edge)])

    def draw_blocks(
        self,
        painter: QPainter,
        boxes: NDArray[np.intp],
        origin: tuple[float, float],
        scale: tuple[float, float],
        highlights: Highlights,
    ) -> None:
        """Draw cards as pixel-aligned rectangles, only one for each distinct top-left pixel."""
        color_names, color_indices = self.appearance.palette
        card_boxes = boxes[self.scene.is_card[boxes]]
        # Enlarge highlights so that they stay visible when cards are under 4 pixels high.
        highlight_margin = 2 if CARD_SIZE[1] * scale[1] < 4 else 0
        layers = [(name, card_boxes[color_indices[card_boxes] == index], 0) for index, name in enumerate(color_names)]
        layers += [
            (color, np.fromiter(outlined_boxes, np.intp), highlight_margin)
            for color, outlined_boxes in highlights.outlines.items()
            if outlined_boxes
        ]
        covered_pixels = np.empty(0, np.int64)
        batches = []
        for color, members, margin in reversed(layers):
            corners = ((self.scene.boxes[members] - origin * 2) * (scale * 2)).astype(np.int64)
            pixels, first_indices = np.unique(corners[:, 1] * 2**20 + corners[:, 0], return_index=True)
            corners = corners[first_indices[~np.isin(pixels, covered_pixels, assume_unique=True)]]
            covered_pixels = np.union1d(covered_pixels, pixels)
            sizes = np.maximum(corners[:, 2:] - corners[:, :2], (3, 1)) + 2 * margin
            batches.append((color, np.hstack([corners[:, :2] - margin, sizes]).tolist()))
        for color, rects in reversed(batches):
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(self.card_painter.get_color(color))
            painter.drawRects([QRect(*rect) for rect in rects])

    def _draw_group_labels(self, painter: QPainter, boxes: NDArray[np.intp], camera: Camera) -> None:
        """When zoomed out, name the groups in a fixed font size, largest first, unless a name would overlap another."""
        scene, font, get_color = self.scene, self.card_painter.small_font, self.card_painter.get_color
        max_width, height = _GROUP_LABEL_SIZE
        groups = boxes[scene.is_group[boxes]]
        areas = (scene.boxes[groups, 2:] - scene.boxes[groups, :2]).prod(axis=1)
        labels_by_row: defaultdict[int, list[QRectF]] = defaultdict(list)
        for box in groups[np.argsort(-areas, kind="stable")[:_MAX_GROUP_LABEL_COUNT]].tolist():
            left, top = camera.to_screen(*scene.get_rect(box)[:2])
            is_card = scene.is_card[box]
            name = self.appearance.get_card(box).title if is_card else self.appearance.get_group_name(box)
            width = min(font.measure_width(name), max_width)
            label = QRectF(max(left, 0), max(top - height / 2, 0), width + 8, height)
            row, padded_label = int(label.top() // (2 * height)), label.adjusted(-6, -height / 2, 6, height / 2)
            if name and not any(padded_label.intersects(other) for i in (-1, 0, 1) for other in labels_by_row[row + i]):
                labels_by_row[row].append(label)
                painter.fillRect(label, get_color("base"))
                font.draw_text(painter, label.left() + 4, label.bottom() - 4, name, width, get_color("text"))


def _build_rect(scene: Scene, box: int) -> QRectF:
    return _convert_rect(scene.get_rect(box))


def _convert_rect(rect: Rect) -> QRectF:
    left, top, right, bottom = rect
    return QRectF(left, top, right - left, bottom - top)


def _build_edge_lines(scene: Scene, edge: int) -> list[QLineF]:
    return [QLineF(*start, *end) for start, end in pairwise(scene.get_edge_points(edge))]


def _build_edge_path(scene: Scene, edge: int) -> QPainterPath:
    points = scene.get_edge_points(edge)
    path = QPainterPath(QPointF(*points[0]))
    for index, ((x0, y0), (x1, y1)) in enumerate(pairwise(points)):
        next_x, next_y = points[min(index + 2, len(points) - 1)]
        if (y0 == y1 and x0 != x1 and next_y != y1) or (y0 != y1 == next_y and next_x != x1):
            # A right-angle turn on the way to the next column.
            corner = QPointF(x1, y1)
            path.lineTo(_move_toward(corner, QPointF(x0, y0)))
            path.quadTo(corner, _move_toward(corner, QPointF(next_x, next_y)))
            continue
        if abs(x1 - x0) >= 0.5:
            # End the curve early, so that the arrowhead lies on a straight segment.
            curve_end_y = y1 - min(5, (y1 - y0) / 4)
            path.cubicTo(x0, (y0 + curve_end_y) / 2, x1, (y0 + curve_end_y) / 2, x1, curve_end_y)
        path.lineTo(x1, y1)
    return path


def _move_toward(corner: QPointF, target: QPointF) -> QPointF:
    line = QLineF(corner, target)
    return line.pointAt(min(_TURN_RADIUS / line.length(), 0.5))
