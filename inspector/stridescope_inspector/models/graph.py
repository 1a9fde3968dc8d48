"""The view-model of one stage's graph: its scene, and a camera that keeps its position when the scene changes."""

from collections.abc import Callable

from psygnal import Signal

from stridescope.reports.layout import is_constant
from stridescope_inspector.graph_layout.records import READABLE_SCALE, Folding, GraphLayout, LayoutRequest, Size
from stridescope_inspector.models.scene import MAX_SCALE, Camera, Scene
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_inspector.worker.client import WorkerError

_SCENE_CACHE_SIZE = 16
_VIEWPORT_STEP = 8
_MAX_ANCHOR_COUNT = 40
_CLEARANCE = 12
MINIMAP_WIDTH = 56
"""The minimap covers this much of the viewport's right side."""


class GraphViewModel:
    changed = Signal()
    camera_moved = Signal()

    def __init__(self, selection: SelectionModel, scene_cache: dict[LayoutRequest, Scene]) -> None:
        self.selection = selection
        self.camera = Camera()
        self.snapshot: Snapshot | None = None
        """The drawn snapshot. It lags behind the selected stage while a layout request is pending."""
        self.scene: Scene | None = None
        self.is_fitted = True
        """The user has not moved the camera, so it keeps showing the whole scene."""
        self._scene_cache = scene_cache
        self._requested: tuple[Snapshot, LayoutRequest] | None = None
        self._is_layout_pending = False
        self._idle_callback: Callable[[], None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._requested is None

    @property
    def viewport(self) -> Size:
        """The camera's size, rounded down so that a small resize needs no new layout."""
        width, height = (size // _VIEWPORT_STEP * _VIEWPORT_STEP for size in (self.camera.width, self.camera.height))
        return width, height

    @property
    def selected_id(self) -> str | None:
        return self.selection.resolve_selection(self.snapshot)

    def find_drawn_id(self, node_id: str | None) -> str | None:
        """Return `node_id` or, for a constant, the id of the first consumer, whose card shows it."""
        if not (self.scene and self.snapshot) or node_id not in self.snapshot.nodes:
            return None
        candidate_ids = self.snapshot.get_consumers(node_id) if is_constant(self.snapshot.nodes[node_id]) else [node_id]
        return next((node_id for node_id in candidate_ids if node_id in self.scene.box_by_node), None)

    def find_box(self, node_id: str | None) -> int | None:
        drawn_id = self.find_drawn_id(node_id)
        return self.scene.box_by_node[drawn_id] if self.scene and drawn_id is not None else None

    def find_blamed_boxes(self) -> list[int]:
        """Return the boxes of the nodes that prevent the selected node from being in place."""
        blamed = (
            self.snapshot.get_blamed_nodes(self.selected_id) if self.snapshot and self.selected_id is not None else []
        )
        return [box for box in dict.fromkeys(map(self.find_box, blamed)) if box is not None]

    def format_breadcrumbs(self) -> str:
        """Format the stage name and the groups that enclose the center of the viewport."""
        if not (self.scene and self.snapshot):
            return ""
        enclosing_boxes = self.scene.find_boxes_in((self.camera.x, self.camera.y) * 2).tolist()
        groups = [self.scene.get_group(box).label for box in enclosing_boxes if self.scene.is_frame[box]]
        return "  ›  ".join([f"after {self.snapshot.stage['name']}", *filter(None, groups)])

    def clear_scene(self) -> None:
        self.snapshot = self.scene = self._requested = self._idle_callback = None
        self.is_fitted, self.camera.scale = True, 1
        self.changed.emit()

    def show_snapshot(self, snapshot: Snapshot, folding: Folding | None, viewport: Size | None) -> None:
        """Draw `snapshot` once it is laid out. `folding` and `viewport` are those of a `LayoutRequest`."""
        self._requested = snapshot, LayoutRequest(snapshot.outline, folding, viewport)
        self._update_scene()

    def call_when_idle(self, action: Callable[[], None]) -> None:
        if self.is_idle:
            action()
        else:
            self._idle_callback = action

    def _update_scene(self) -> None:
        """Keep at most one layout request pending, so that stages that the user skips are never laid out."""
        if not self._requested:
            return
        snapshot, key = self._requested
        if scene := self._scene_cache.pop(key, None):
            self._scene_cache[key] = scene
            self._requested = None
            self._set_scene(snapshot, scene)
        elif not self._is_layout_pending:
            self._request_layout(key)

    def _request_layout(self, key: LayoutRequest) -> None:
        inspection = self.selection.inspection

        def handle_result(layout: GraphLayout) -> None:
            self._is_layout_pending = False
            self._scene_cache[key] = Scene(layout, key.outline.groups)
            if len(self._scene_cache) > _SCENE_CACHE_SIZE:
                del self._scene_cache[next(iter(self._scene_cache))]
            self._update_scene()

        def handle_error(error: WorkerError) -> None:
            self._is_layout_pending, self._requested = False, None
            inspection.report_error(f"the graph could not be drawn: {error}")
            self._update_scene()

        self._is_layout_pending = True
        inspection.requests.request_layout(key, on_result=handle_result, on_error=handle_error)

    def _set_scene(self, snapshot: Snapshot, scene: Scene) -> None:
        anchors = [] if scene is self.scene else self.find_anchors()
        self.snapshot, self.scene = snapshot, scene
        if self.is_fitted:
            self._fit_camera()
        else:
            self.align_to_anchors(anchors)
        self.changed.emit()
        action, self._idle_callback = self._idle_callback, None
        if action:
            action()

    def find_anchors(self) -> list[tuple[Snapshot, str, tuple[float, float]]]:
        """Return nodes with their screen positions: the selection if visible, then those nearest the center."""
        if not (self.scene and self.snapshot):
            return []
        boxes = self.scene.find_nearest_cards(self.camera.x, self.camera.y, _MAX_ANCHOR_COUNT)
        node_boxes = [(self.scene.get_members(box)[0], box) for box in boxes]
        selected_id, box = self.selected_id, self.find_box(self.selected_id)
        if selected_id is not None and box is not None and box in self.scene.find_boxes_in(self.camera.visible_rect):
            node_boxes.insert(0, (selected_id, box))
        return [(self.snapshot, node, self.camera.to_screen(*self.scene.get_center(box))) for node, box in node_boxes]

    def align_to_anchors(self, anchors: list[tuple[Snapshot, str, tuple[float, float]]]) -> None:
        if not (self.scene and self.snapshot):
            return
        for snapshot, node, screen_point in anchors:
            box = self.find_box(self.snapshot.find_counterpart(snapshot.nodes[node]))
            if box is not None:
                self.camera.align_point(self.scene.get_center(box), screen_point)
                break
        self._clamp_camera()

    def resize_viewport(self, width: float, height: float) -> None:
        box = self.find_box(self.selected_id)
        rect = self.scene.get_rect(box) if self.scene and box is not None else None
        was_visible = rect and self.camera.contains_rect(rect)
        # The top edge is fixed, so that the graph does not shift when the legend gains a line.
        self.camera.y += (height - self.camera.height) / 2 / self.camera.scale
        self.camera.width, self.camera.height = width, height
        if self.is_fitted:
            self._fit_camera()
        elif rect and was_visible and not self.camera.contains_rect(rect):
            self.camera.scroll_to_rect(rect, _CLEARANCE)
            self.camera_moved.emit()

    def _fit_camera(self) -> None:
        if self.scene:
            self.camera.scale = self.camera.compute_fit_scale(self.scene)
            self.camera.x, self.camera.y = self.scene.width / 2, self.scene.height / 2

    def center_on(self, x: float, y: float) -> None:
        self.camera.x, self.camera.y, self.is_fitted = x, y, False
        self._clamp_camera()
        self.camera_moved.emit()

    def pan_by(self, delta_x: float, delta_y: float) -> None:
        self.center_on(self.camera.x + delta_x / self.camera.scale, self.camera.y + delta_y / self.camera.scale)

    def zoom_by(self, factor: float, screen_origin: tuple[float, float] | None = None) -> None:
        camera = self.camera
        if self.scene:
            screen_point = screen_origin or (camera.width / 2, camera.height / 2)
            point = camera.to_scene(*screen_point)
            camera.scale = min(max(camera.scale * factor, camera.compute_fit_scale(self.scene) / 2), MAX_SCALE)
            camera.align_point(point, screen_point)
            self.center_on(camera.x, camera.y)

    def ensure_visible(self, box: int, should_center: bool = False) -> None:
        """Scroll `box` into view, with the blamed nodes and the width of its frame if they fit.

        Without `should_center`, the camera stays if they are visible already.
        """
        self.is_fitted, camera, scene = False, self.camera, self.scene
        if not scene:
            return
        was_too_small, camera.scale = camera.scale < READABLE_SCALE, max(camera.scale, READABLE_SCALE)
        rect = scene.get_rect(box)
        for blamed_box in self.find_blamed_boxes():
            rect = camera.extend_rect(rect, scene.get_rect(blamed_box), _CLEARANCE)
        if should_center or was_too_small or not camera.contains_rect(rect, _CLEARANCE):
            if (frame := scene.find_enclosing_frame(box)) is not None:
                left, _, right, _ = scene.get_rect(frame)
                rect = camera.extend_rect(rect, (left, rect[1], right, rect[3]), 0)
            self.center_on((rect[0] + rect[2]) / 2, (rect[1] + rect[3]) / 2)

    def show_frame(self, box: int) -> None:
        """Show as much of `box` as fits at a readable scale, starting at its top left."""
        if not self.scene:
            return
        camera, (left, top, right, bottom) = self.camera, self.scene.get_rect(box)
        width_scale = (camera.width - MINIMAP_WIDTH - 2 * _CLEARANCE) / (right - left)
        camera.scale = max(min(camera.scale, width_scale), READABLE_SCALE)
        x = min((left + right + MINIMAP_WIDTH) / 2, left + camera.width / camera.scale / 2 - _CLEARANCE)
        self.center_on(x, min((top + bottom) / 2, top + camera.height / camera.scale / 2 - 3 * _CLEARANCE))

    def _clamp_camera(self) -> None:
        if self.scene:
            self.camera.x = min(max(self.camera.x, 0), self.scene.width)
            self.camera.y = min(max(self.camera.y, 0), self.scene.height)
