"""Placement of edge labels: beside the edge, without overlapping cards, other edges or other labels."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from stridescope_inspector.graph_layout.records import HEADER_HEIGHT
from stridescope_inspector.models.scene import Rect, Scene

_HEIGHT = 12
_CLEARANCE = 6


class EdgeLabelLayout:
    """Positions are computed when an edge is first drawn and then cached, so that labels do not move."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._rects: dict[int, Rect | None] = {}
        self._rects_by_row: defaultdict[int, list[Rect]] = defaultdict(list)

    def find_rect(self, edge: int, width: float) -> Rect | None:
        if edge not in self._rects:
            rect = self._rects[edge] = next(filter(self._is_free, self._iterate_candidates(edge, width)), None)
            if rect:
                self._rects_by_row[int(rect[1] // _HEIGHT)].append(rect)
        return self._rects[edge]

    def _iterate_candidates(self, edge: int, width: float) -> Iterator[Rect]:
        segments = [
            (start, end) for start, end in pairwise(self._scene.get_edge_points(edge)) if end[1] - start[1] > _HEIGHT
        ]
        # Prefer vertical segments, nearest the consumer first. Otherwise use the outside of a bend.
        for (x0, y0), (x1, y1) in sorted(
            segments, key=lambda segment: (abs(segment[0][0] - segment[1][0]) > 1, -segment[1][1])
        )[:3]:
            right_x, left_x = x1 + _CLEARANCE, x1 - _CLEARANCE - width
            sides = [right_x, left_x] if abs(x1 - x0) <= 1 else [right_x if x1 > x0 else left_x]
            for top in (y1 - 20 if y1 - y0 < 120 else y1 - 60, y0 + 9):
                for left in sides:
                    yield left, top, left + width, top + _HEIGHT

    def _is_free(self, rect: Rect) -> bool:
        scene, row = self._scene, int(rect[1] // _HEIGHT)
        if rect[0] < 0 or rect[2] > scene.width or rect[3] > scene.height + _CLEARANCE:
            return False
        padded = rect[0] - 3, rect[1], rect[2] + 3, rect[3]
        occupied_rects = [label for nearby_row in (row - 1, row, row + 1) for label in self._rects_by_row[nearby_row]]
        # A collapsed card has a shadow below and to its right.
        for box in scene.find_boxes_in((rect[0] - _CLEARANCE, rect[1] - _CLEARANCE, *padded[2:])).tolist():
            left, top, right, bottom = scene.get_rect(box)
            if scene.is_frame[box]:
                sides = (left, top, left, bottom), (right, top, right, bottom), (left, bottom, right, bottom)
                occupied_rects += [(left, top, right, top + HEADER_HEIGHT - 4), *sides]
            else:
                return False
        for edge in scene.find_edges_in(padded).tolist():
            occupied_rects += [
                (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))
                for (x0, y0), (x1, y1) in pairwise(scene.get_edge_points(edge))
            ]
        return not any(_has_overlap(padded, occupied_rect) for occupied_rect in occupied_rects)


def _has_overlap(first: Rect, second: Rect) -> bool:
    return first[0] <= second[2] and second[0] <= first[2] and first[1] <= second[3] and second[1] <= first[3]
