"""A graph layout with spatial queries, and the camera that maps it to the screen."""

from array import array
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stridescope_inspector.graph_layout.records import HEADER_HEIGHT, GraphLayout, Group, NodeGroup, compute_fit_scale

type Rect = tuple[float, float, float, float]
"""Left, top, right, bottom."""

MAX_SCALE = 3.0
_STRIP_WIDTH = 132


class Scene:
    def __init__(self, layout: GraphLayout, tree: tuple[Group, ...]) -> None:
        self.layout, self.tree = layout, tree
        self.width, self.height = layout["size"]
        self.kinds, self.nodes, self.groups = layout["kinds"], layout["nodes"], layout["groups"]
        self.boxes = np.array(layout["boxes"]).reshape(-1, 4)
        self.edges = np.array(layout["edges"]).reshape(-1, 4)
        self.edge_bounds = _compute_route_bounds(layout["routes"])
        self.is_frame = np.array([kind == "frame" for kind in self.kinds], bool)
        self.is_group = np.isin(np.arange(len(self.kinds)), list(self.groups))
        self.is_card = np.array([kind in ("node", "collapsed") for kind in self.kinds], bool)

    @cached_property
    def box_by_node(self) -> dict[str, int]:
        """Each node's card, or the card of the collapsed group that contains it."""
        boxes = {node: box for box, node in enumerate(self.nodes) if self.kinds[box] == "node"}
        for box in self.groups:
            if self.kinds[box] == "collapsed":
                boxes |= dict.fromkeys(self.get_members(box), box)
        return boxes

    @cached_property
    def frame_depths(self) -> dict[int, int]:
        """The number of frames around each frame."""
        depths, enclosing_groups = {}, list[NodeGroup]()
        for box in np.flatnonzero(self.is_frame).tolist():
            group = self.groups[box]
            while enclosing_groups and (
                enclosing_groups[-1] == group or enclosing_groups[-1].bounds[-1] <= group.bounds[0]
            ):
                enclosing_groups.pop()
            depths[box] = len(enclosing_groups)
            enclosing_groups.append(group)
        return depths

    def get_members(self, box: int) -> tuple[str, ...]:
        group = self.groups.get(box)
        return self.layout["order"][group.bounds[0] : group.bounds[-1]] if group else (self.nodes[box],)

    def get_group(self, box: int) -> Group:
        """Return the group of a frame or a collapsed card or, if it has several instances, the first."""
        return self.tree[self.groups[box].indices[0]]

    def split_members(self, box: int) -> dict[int, tuple[str, ...]]:
        """Return the members of a frame or a collapsed card, by group index."""
        indices, bounds = self.groups[box]
        return {
            index: self.layout["order"][slice(*pair)] for index, pair in zip(indices, pairwise(bounds), strict=True)
        }

    def find_group_box(self, index: int) -> int | None:
        return next((box for box, group in self.groups.items() if index in group.indices), None)

    def get_strip_rect(self, box: int) -> Rect:
        """Return the area of a block's card that has one cell for each instance."""
        left, _, _, bottom = self.get_rect(box)
        return left + 10, bottom - 18, left + 10 + min(_STRIP_WIDTH, 22 * len(self.groups[box].indices)), bottom - 6

    def find_instance_at(self, x: float, y: float) -> int | None:
        """Return the group index of the instance whose cell is at (`x`, `y`)."""
        box = self.find_box_at(x, y)
        if box is None or self.kinds[box] != "collapsed" or self.get_group(box).kind != "instance":
            return None
        left, top, right, bottom = self.get_strip_rect(box)
        indices = self.groups[box].indices
        is_inside = left <= x < right and top - 3 <= y <= bottom + 3
        return indices[int((x - left) / (right - left) * len(indices))] if is_inside else None

    def get_rect(self, box: int) -> Rect:
        left, top, right, bottom = self.boxes[box].tolist()
        return left, top, right, bottom

    def get_center(self, box: int) -> tuple[float, float]:
        left, top, right, bottom = self.get_rect(box)
        return (left + right) / 2, (top + bottom) / 2

    def get_top_center(self, box: int) -> tuple[float, float]:
        left, top, right, _ = self.get_rect(box)
        return (left + right) / 2, top

    def get_edge_points(self, edge: int) -> list[tuple[float, float]]:
        route = self.layout["routes"][edge]
        return list(zip(route[::2], route[1::2], strict=True))

    def find_boxes_in(self, rect: Rect) -> NDArray[np.intp]:
        return _find_intersecting(self.boxes, rect)

    def find_edges_in(self, rect: Rect) -> NDArray[np.intp]:
        return _find_intersecting(self.edge_bounds, rect)

    def find_box_at(self, x: float, y: float) -> int | None:
        """Return the card, stub or frame header at (`x`, `y`)."""
        hits = self.find_boxes_in((x, y, x, y))
        if not len(hits):
            return None
        box = int(hits[-1])
        is_in_header = y <= self.boxes[box, 1] + HEADER_HEIGHT and box not in self.layout["continued_frames"]
        return None if self.is_frame[box] and not is_in_header else box

    def find_enclosing_frame(self, box: int) -> int | None:
        frames = [
            other for other in self.find_boxes_in(self.get_rect(box)).tolist() if self.is_frame[other] and other < box
        ]
        return frames[-1] if frames else None

    def find_nearest_box(self, boxes: list[int], x: float, y: float) -> int | None:
        rects = self.boxes[boxes]
        distances = np.hypot(*(np.clip((x, y), rects[:, :2], rects[:, 2:]) - (x, y)).T)
        return boxes[int(distances.argmin())] if boxes else None

    def find_nearest_cards(self, x: float, y: float, count: int) -> list[int]:
        cards = np.flatnonzero(self.is_card)
        centers = (self.boxes[cards, :2] + self.boxes[cards, 2:]) / 2
        return cards[np.argsort(np.hypot(*(centers - (x, y)).T))[:count]].tolist()


def _compute_route_bounds(routes: list["array[float]"]) -> NDArray[np.float64]:
    if not routes:
        return np.empty((0, 4))
    points = np.frombuffer(b"".join(routes)).reshape(-1, 2)
    starts = np.cumsum([0, *map(len, routes[:-1])]) // 2
    return np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)])


def _find_intersecting(rects: NDArray[np.float64], rect: Rect) -> NDArray[np.intp]:
    left, top, right, bottom = rect
    rows = np.flatnonzero((rects[:, 1] <= bottom) & (rects[:, 3] >= top))
    return rows[(rects[rows, 0] <= right) & (rects[rows, 2] >= left)]


@dataclass
class Camera:
    x: float = 0
    """With `y`, the scene coordinates of the viewport's center."""
    y: float = 0
    scale: float = 1
    width: float = 800
    height: float = 600

    @property
    def visible_rect(self) -> Rect:
        return *self.to_scene(0, 0), *self.to_scene(self.width, self.height)

    def to_scene(self, x: float, y: float) -> tuple[float, float]:
        return self.x + (x - self.width / 2) / self.scale, self.y + (y - self.height / 2) / self.scale

    def to_screen(self, x: float, y: float) -> tuple[float, float]:
        return (x - self.x) * self.scale + self.width / 2, (y - self.y) * self.scale + self.height / 2

    def align_point(self, point: tuple[float, float], screen_point: tuple[float, float]) -> None:
        """Move the camera so that `point`, in scene coordinates, is shown at `screen_point`."""
        x, y = self.to_scene(*screen_point)
        self.x, self.y = self.x + point[0] - x, self.y + point[1] - y

    def contains_rect(self, rect: Rect, margin: float = 0) -> bool:
        left, top, right, bottom = self.visible_rect
        return min(rect[0] - left, rect[1] - top, right - rect[2], bottom - rect[3]) >= margin

    def scroll_to_rect(self, rect: Rect, margin: float) -> None:
        """Move the camera by the least distance that shows `rect` with `margin` around it."""
        left, top, right, bottom = self.visible_rect
        self.x += min(max(rect[2] + margin - right, 0), rect[0] - margin - left)
        self.y += min(max(rect[3] + margin - bottom, 0), rect[1] - margin - top)

    def extend_rect(self, rect: Rect, other: Rect, margin: float) -> Rect:
        """Return the union of `rect` and `other` if it fits the viewport with `margin`, and otherwise `rect`."""
        left, top = map(min, rect[:2], other[:2])
        right, bottom = map(max, rect[2:], other[2:])
        slack = min(self.width / self.scale - (right - left), self.height / self.scale - (bottom - top))
        return (left, top, right, bottom) if slack >= 2 * margin else rect

    def compute_fit_scale(self, scene: Scene) -> float:
        return compute_fit_scale((scene.width, scene.height), (self.width, self.height))
