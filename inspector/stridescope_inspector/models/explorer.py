"""The graph panel's state: one or two synchronized graphs, folding, color mode and navigation."""

from collections.abc import Callable

from psygnal import Signal

from stridescope_inspector.graph_layout import folding as foldings
from stridescope_inspector.graph_layout.records import Folding, Group, LayoutRequest, Size
from stridescope_inspector.models.coloring import COLOR_MODES
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.differences import ChangeLookup
from stridescope_inspector.models.graph import GraphViewModel
from stridescope_inspector.models.scene import Rect, Scene
from stridescope_inspector.models.search import SearchModel
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.snapshot import Snapshot


class GraphExplorer:
    colors_changed = Signal()
    cameras_synced = Signal()
    """One camera was aligned to the other."""

    def __init__(self, selection: SelectionModel) -> None:
        self.selection = selection
        self.search, self.debugger = SearchModel(selection), DebuggerModel(selection)
        scenes: dict[LayoutRequest, Scene] = {}
        self.primary, self.secondary = GraphViewModel(selection, scenes), GraphViewModel(selection, scenes)
        self.color_mode = next(iter(COLOR_MODES))
        self.change_lookup: ChangeLookup | None = None
        """Each node's change relative to another model. If set, it replaces the changes of the current pass."""
        self.is_paused = False
        """No layout is requested, since the canvas does not have its size yet."""
        self._siblings: list[str] = []
        self._foldings: dict[tuple[Group, ...], Folding] = {}
        self._is_overview = True
        """The user has not folded anything, so the folding follows the viewport for as long as the graph is fitted."""
        self._column_viewport: Size | None = None
        """The size that the graph is wrapped to. It outlasts a pan or a zoom, but not the opening of a group."""
        self.debugger.verified.connect(lambda: self.set_color_mode("Own error"))
        selection.inspection.accuracy_recorded.connect(self._color_by_sqnr)
        selection.model_opened.connect(self._invalidate_state)
        selection.stage_changed.connect(self._update_graphs)
        selection.inspection.groups_received.connect(self._show_first_graph)
        selection.reveal_requested.connect(self.reveal_selection)
        self.primary.camera_moved.connect(lambda: self._sync_cameras(self.primary, self.secondary))
        self.secondary.camera_moved.connect(lambda: self._sync_cameras(self.secondary, self.primary))
        self.primary.changed.connect(self._adopt_folding)
        self.primary.changed.connect(lambda: self._sync_cameras(self.primary, self.secondary))
        self.secondary.changed.connect(lambda: self._sync_cameras(self.primary, self.secondary))

    @property
    def is_idle(self) -> bool:
        return self.primary.is_idle and self.secondary.is_idle

    def resize_graph(self, graph: GraphViewModel, width: float, height: float) -> None:
        graph.resize_viewport(width, height)
        if graph is self.primary and graph.is_fitted and graph.viewport != self._column_viewport:
            self._update_graphs()
        self._sync_cameras(self.primary, self.secondary)

    def _color_by_sqnr(self) -> None:
        if not self.color_mode.endswith("SQNR"):
            self.set_color_mode("Local SQNR")

    def resume_layouts(self) -> None:
        self.is_paused = False
        self._update_graphs()

    def _show_first_graph(self) -> None:
        if self.primary.snapshot is not self.selection.snapshot:
            self._update_graphs()

    def set_color_mode(self, name: str) -> None:
        self.color_mode = name
        self.colors_changed.emit()

    def click_box(self, graph: GraphViewModel, box: int | None) -> None:
        if box is None:
            self.selection.select_node(None)
        elif graph.scene and box not in graph.scene.groups:
            graph.is_fitted = False
            self.selection.select_node(graph.scene.nodes[box], reveal=False)
            self._sync_cameras(graph, self.secondary if graph is self.primary else self.primary)

    def toggle_box_selection(self, graph: GraphViewModel, box: int) -> None:
        if graph.scene:
            self.selection.toggle_nodes(graph.scene.get_members(box))

    def select_rect(self, graph: GraphViewModel, rect: Rect) -> None:
        """Select the nodes of every card that intersects `rect`, which is in scene coordinates."""
        if scene := graph.scene:
            boxes = [box for box in scene.find_boxes_in(rect).tolist() if scene.is_card[box]]
            self.selection.select_nodes(member for box in boxes for member in scene.get_members(box))

    def activate_box(self, graph: GraphViewModel, box: int) -> None:
        """Toggle a group, navigate to the other end of a stub, or navigate to the body of a branch or loop."""
        if not (graph.scene and graph.snapshot):
            return
        node = graph.scene.nodes[box]
        if box in graph.scene.groups:
            self.toggle_group(graph, box)
        elif graph.scene.kinds[box] == "stub-out":
            self._siblings = graph.snapshot.get_consumers(node)
            self.selection.select_node(self._siblings[-graph.scene.layout["consumer_counts"][box]])
        elif graph.snapshot.nodes[node]["category"] == "control" and (body := self.selection.find_expansion(node)):
            self.selection.set_stage(body[0])
            self.selection.select_node(body[1][0])
        else:
            self.selection.select_node(node)

    def toggle_group(self, graph: GraphViewModel, box: int) -> None:
        """Expand a card, or collapse a frame in place. A block opens to its first instance."""
        scene, camera = graph.scene, graph.camera
        if not scene:
            return
        index = scene.groups[box].indices[0]
        if not scene.is_frame[box]:
            self.open_group(graph, index)
            return
        x, y = camera.to_screen(*scene.get_top_center(box))
        self._set_folding(scene.tree, foldings.collapse_group(scene.layout["folding"], index))

        def restore_position() -> None:
            if graph.scene and not graph.scene.is_frame.any():
                self.fit_graph()
            elif graph.scene and (new_box := graph.scene.find_group_box(index)) is not None:
                camera.align_point(graph.scene.get_top_center(new_box), (min(max(x, 0), camera.width), max(y, 0)))
                graph.center_on(camera.x, camera.y)

        graph.call_when_idle(restore_position)

    def open_group(self, graph: GraphViewModel, index: int) -> None:
        """Expand the group at `index` in the scene's tree, and scroll to it."""
        if scene := graph.scene:
            self._set_folding(scene.tree, foldings.expand_group(scene.tree, scene.layout["folding"], index))

        def show_frame() -> None:
            if graph.scene and (box := graph.scene.find_group_box(index)) is not None:
                graph.show_frame(box)

        graph.call_when_idle(show_frame)

    def find_open_instance(self) -> int | None:
        """Return the group index of the open instance that is nearest to the center of the viewport."""
        if not (scene := self.primary.scene):
            return None
        frames = [box for box in scene.groups if scene.is_frame[box] and scene.get_group(box).kind == "instance"]
        box = scene.find_nearest_box(frames, self.primary.camera.x, self.primary.camera.y)
        return None if box is None else scene.groups[box].indices[0]

    def step_instance(self, direction: int) -> None:
        """Open the next or previous instance, or the model's first if none is open."""
        tree = self.primary.scene.tree if self.primary.scene else ()
        if instances := [index for index, group in enumerate(tree) if group.kind == "instance"]:
            current = self.find_open_instance()
            position = 0 if current is None else instances.index(current) + direction
            self.open_group(self.primary, instances[position % len(instances)])

    def toggle_selected_group(self) -> None:
        scene, box = self.primary.scene, self.primary.find_box(self.primary.selected_id)
        if scene and box is not None:
            group = box if box in scene.groups else scene.find_enclosing_frame(box)
            if group is not None:
                self.toggle_group(self.primary, group)

    def collapse_all(self) -> None:
        if snapshot := self.selection.snapshot:
            self._foldings = {snapshot.outline.groups: foldings.collapse_all(snapshot.outline.groups)}
            self._is_overview = False
            self.fit_graph()

    def expand_all(self) -> None:
        if not (snapshot := self.selection.snapshot):
            return
        trees = {*self._foldings, snapshot.outline.groups}
        self._foldings = {tree: foldings.expand_all(tree) for tree in trees}
        self._is_overview = False
        if self.primary.is_fitted:
            self._update_graphs()
        else:
            self._set_folding(snapshot.outline.groups, self._foldings[snapshot.outline.groups])

    def fit_graph(self) -> None:
        """Show the whole graph as it is folded, in as many columns as give the largest scale."""
        self.primary.is_fitted = self.secondary.is_fitted = True
        self._update_graphs()

    def show_overview(self) -> None:
        """Return to the first view: the whole model, folded until it is readable."""
        self._foldings, self._is_overview = {}, True
        self.fit_graph()

    def reveal_selection(self, should_center: bool = False) -> None:
        """Expand the groups that contain the selection, and scroll it into view."""
        is_secondary_only = self.selection.selected_id is None and self.selection.compared_index is not None
        graph = self.secondary if is_secondary_only else self.primary
        graph.call_when_idle(lambda: self._reveal_selection_in(graph, should_center))

    def _reveal_selection_in(self, graph: GraphViewModel, should_center: bool) -> None:
        if self.expand_around_selection(graph):
            # The previous position means nothing in the new layout.
            self.reveal_selection(should_center=True)
        elif (box := graph.find_box(graph.selected_id)) is not None:
            graph.ensure_visible(box, should_center)
            graph.camera_moved.emit()

    def expand_around_selection(self, graph: GraphViewModel) -> bool:
        """Expand the card that hides the selected node, and return whether there is one."""
        scene, node_id = graph.scene, graph.find_drawn_id(graph.selected_id)
        if not scene or node_id is None or (box := scene.box_by_node[node_id]) not in scene.groups:
            return False
        index = next(index for index, members in scene.split_members(box).items() if node_id in members)
        self._set_folding(scene.tree, foldings.expand_group(scene.tree, scene.layout["folding"], index))
        return True

    def select_producer(self) -> None:
        if self.selection.snapshot:
            self._select_neighbor(self.selection.snapshot.get_producers)

    def select_consumer(self) -> None:
        if self.selection.snapshot:
            self._select_neighbor(self.selection.snapshot.get_consumers)

    def select_sibling(self, direction: int) -> None:
        """Select the next or previous of the producers or consumers that the last navigation found."""
        if self.selection.selected_id in self._siblings:
            index = self._siblings.index(self.selection.selected_id) + direction
            self.selection.select_node(self._siblings[index % len(self._siblings)])

    def _select_neighbor(self, get_neighbors: Callable[[str], list[str]]) -> None:
        selected_id = self.selection.selected_id
        nearest = [node for _, node, _ in self.primary.find_anchors()[:1]]
        if candidates := nearest if selected_id is None else get_neighbors(selected_id):
            self._siblings = candidates
            self.selection.select_node(candidates[0])

    def _set_folding(self, tree: tuple[Group, ...], folding: Folding) -> None:
        self._foldings[tree], self._is_overview, self._column_viewport = folding, False, None
        self.primary.is_fitted = self.secondary.is_fitted = False
        self._update_graphs()

    def _adopt_folding(self) -> None:
        """Keep the folding that the layout process chose, for the other stages and the second graph."""
        if (scene := self.primary.scene) and self._foldings.get(scene.tree) != scene.layout["folding"]:
            self._foldings[scene.tree] = scene.layout["folding"]
            self._update_secondary()

    def _invalidate_state(self) -> None:
        self._foldings, self._is_overview = {}, True
        self.primary.clear_scene()

    def _update_graphs(self) -> None:
        selection = self.selection
        if self.is_paused or selection.inspection.is_awaiting_groups:
            return
        if self.primary.is_fitted:
            self._column_viewport = self.primary.viewport
        if selection.snapshot:
            # Earlier stages keep the last one's folding, so that stepping shows only what a pass changed.
            if self._is_overview and self.primary.is_fitted and selection.stage_index == selection.last_index:
                self._foldings = {}
            self._show_snapshot(self.primary, selection.snapshot)
        self._update_secondary()

    def _update_secondary(self) -> None:
        if self.selection.compared_index is not None:
            self._show_snapshot(self.secondary, self.selection.get_snapshot(self.selection.compared_index))
        elif self.secondary.scene or not self.secondary.is_idle:
            self.secondary.clear_scene()

    def _show_snapshot(self, graph: GraphViewModel, snapshot: Snapshot) -> None:
        tree = snapshot.outline.groups
        if tree not in self._foldings and not self._column_viewport:
            self._foldings[tree] = foldings.collapse_all(tree)
        graph.show_snapshot(snapshot, self._foldings.get(tree), self._column_viewport)

    def _sync_cameras(self, leader: GraphViewModel, follower: GraphViewModel) -> None:
        if leader.scene and follower.scene and not (leader.is_fitted and follower.is_fitted):
            follower.camera.scale, follower.is_fitted = leader.camera.scale, False
            follower.align_to_anchors(leader.find_anchors())
            self.cameras_synced.emit()
