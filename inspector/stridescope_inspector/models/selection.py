"""The current stage and the selected node, which all panels share."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain

from psygnal import Signal

from stridescope.document import NodeRecord, RunRecord, StageRecord
from stridescope.reports.layout import ReportNode, get_origin_ids, is_constant
from stridescope_inspector.models.differences import StageDiff
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_inspector.models.topology import StageGraphs

_SNAPSHOT_CACHE_SIZE = 64
_MIN_PREPARED_NODE_COUNT = 4000


def has_changes(stage: StageRecord) -> bool:
    return bool(stage["added"] or stage["changed"] or stage["removed"])


class _MultiSelection:
    """Several nodes of one stage. In any other stage, it consists of the nodes that share an origin with them."""

    def __init__(self, stage_name: str, nodes: Mapping[str, NodeRecord]) -> None:
        self._stage_name, self._node_ids = stage_name, frozenset(nodes)
        self._origin_ids = {origin_id for node in nodes.values() for origin_id in get_origin_ids(node)}
        self._cached_ids: tuple[Snapshot, frozenset[str]] | None = None

    def resolve_ids(self, snapshot: Snapshot) -> frozenset[str]:
        if self._cached_ids is None or self._cached_ids[0] is not snapshot:
            nodes = snapshot.nodes
            if snapshot.stage["name"] == self._stage_name:
                node_ids = frozenset(filter(nodes.__contains__, self._node_ids))
            else:
                node_ids = frozenset(
                    node_id for node_id, node in nodes.items() if not self._origin_ids.isdisjoint(get_origin_ids(node))
                )
            self._cached_ids = snapshot, node_ids
        return self._cached_ids[1]


class SelectionModel:
    model_opened = Signal()
    """A different model was opened, which invalidates all state of the previous one."""
    stage_changed = Signal()
    """`snapshot`, `compared_index`, `stage_diff` and the selection may have changed."""
    stage_filter_changed = Signal()
    selection_changed = Signal()
    preparation_requested = Signal()
    """`run_preparation_step` should be called whenever the window is idle."""
    reveal_requested = Signal()
    """The selection should be scrolled into view."""

    def __init__(self, inspection: Inspection) -> None:
        self.inspection = inspection
        self.stage_index = 0
        self.compared_index: int | None = None
        """The index of the stage that is shown beside the current one."""
        self.hides_unchanged = False
        self.defers_large_updates = False
        """Set by an owner that calls `run_preparation_step`."""
        self.selected_id: str | None = None
        """The node that the panels describe."""
        self._multi_selection: _MultiSelection | None = None
        self.snapshot: Snapshot | None = None
        self.stage_diff = StageDiff({}, {})

        self._source: object = None
        self._follows_last_stage = True
        self._requested_node: NodeRecord | None = None
        """The node that the user selected. It is retained in stages that lack it, so that stepping back restores it."""
        self._graphs = StageGraphs(self.stages)
        self._preparation_steps: Iterator[object] = iter(())
        self._pending_run_record: RunRecord | None = None
        """The measurements that are shown once they are prepared."""
        self.get_snapshot = lru_cache(_SNAPSHOT_CACHE_SIZE)(self._build_snapshot)
        inspection.document_replaced.connect(self._on_document_replaced)
        inspection.measurements_changed.connect(self._on_measurements_changed)
        inspection.stage_added.connect(self._on_stage_added)
        inspection.load_finished.connect(self._on_load_finished)

    @property
    def stages(self) -> list[StageRecord]:
        return self.inspection.document["stages"]

    @property
    def last_index(self) -> int:
        return len(self.stages) - 1

    @property
    def is_incremental(self) -> bool:
        """Whether updates are prepared in steps, because doing them at once would stall the window."""
        node_counts = (stage["node_count"] for stage in self.stages)
        return self.defers_large_updates and max(node_counts, default=0) >= _MIN_PREPARED_NODE_COUNT

    @property
    def selected_node(self) -> ReportNode | None:
        return self.snapshot.nodes[self.selected_id] if self.snapshot and self.selected_id is not None else None

    @property
    def selected_ids(self) -> frozenset[str]:
        """Every selected node of the current stage, including `selected_id`."""
        if self._multi_selection and self.snapshot:
            return self._multi_selection.resolve_ids(self.snapshot)
        return frozenset(() if self.selected_id is None else (self.selected_id,))

    @property
    def selected_origin_ids(self) -> list[str]:
        """The ids, in the import stage, of the nodes that the selected nodes were derived from."""
        nodes = [self.snapshot.nodes[node_id] for node_id in self.selected_ids] if self.snapshot else []
        return sorted({origin_id for node in nodes for origin_id in get_origin_ids(node)})

    @property
    def requested_id(self) -> str | None:
        return self._requested_node["id"] if self._requested_node else None

    @property
    def base_index(self) -> int:
        """The index of the stage that `stage_diff` compares the current stage with."""
        return max(self.stage_index - 1, 0) if self.compared_index is None else self.compared_index

    def is_listed(self, index: int) -> bool:
        stage = self.stages[index]
        return (
            not self.hides_unchanged
            or index in (self.stage_index, self.last_index)
            or has_changes(stage)
            or stage["disabled"]
        )

    def toggle_unchanged_stages(self) -> None:
        self.hides_unchanged = not self.hides_unchanged
        self.stage_filter_changed.emit()

    def toggle_pass(self) -> None:
        """Disable or enable the current pass, or report why it is required."""
        stage = self.stages[self.stage_index]
        if stage["required"]:
            self.inspection.report_error(f"{stage['name']} cannot be turned off: {stage['required']}")
        else:
            self.inspection.set_pass_enabled(stage["name"], stage["disabled"])

    def get_graph(self, index: int) -> dict[str, NodeRecord]:
        return self._graphs.get_nodes(index)

    def find_creating_stage(self, node_id: str) -> int:
        """Return the index of the stage that added `node_id`."""
        return next(index for index in range(len(self.stages)) if node_id in self.get_graph(index))

    def find_expansion(self, node_id: str) -> tuple[int, list[str]] | None:
        """Return the later stage that expands source node `node_id` into several nodes, and their ids."""
        for index in range(self.stage_index + 1, len(self.stages)):
            parts = [node for node in self.stages[index]["added"] if node_id in node["origin"]]
            if len(part_ids := [node["id"] for node in parts if not is_constant(node)]) > 1:
                return index, part_ids
        return None

    def set_stage(self, index: int) -> None:
        if 0 <= index <= self.last_index:
            self._follows_last_stage = index == self.last_index
            if index != self.stage_index:
                self._show_stage(index)

    def step_stage(self, direction: int) -> None:
        candidates = range(self.stage_index + direction, -1 if direction < 0 else len(self.stages), direction)
        self.set_stage(next(filter(self.is_listed, candidates), self.stage_index))

    def set_compared_stage(self, index: int | None) -> None:
        if index != self.compared_index and self.stages:
            self.compared_index = index
            self._show_stage(self.stage_index)

    def toggle_comparison(self) -> None:
        self.set_compared_stage(max(self.stage_index - 1, 0) if self.compared_index is None else None)

    def select_node(self, node_id: str | None, reveal: bool = True) -> None:
        """Select a node of any stage. If no visible stage contains it, switch to the nearest stage that does."""
        visible_indices = [self.stage_index] if self.compared_index is None else [self.stage_index, self.compared_index]
        indices_by_distance = sorted(
            range(len(self.stages)), key=lambda index: (index not in visible_indices, abs(index - self.stage_index))
        )
        nearest_index = next((index for index in indices_by_distance if node_id in self.get_graph(index)), None)
        if node_id is None or nearest_index is None:
            self.select_successor(None)
            return
        if nearest_index not in visible_indices:
            self.set_stage(nearest_index)
        self.select_successor(self.get_graph(nearest_index)[node_id], reveal)

    def select_successor(self, node: NodeRecord | None, reveal: bool = True) -> None:
        """Select the counterpart of `node` in the current stage."""
        self._requested_node, self._multi_selection = node, None
        self.selected_id = self.resolve_selection(self.snapshot)
        self.selection_changed.emit()
        if reveal:
            self.reveal_requested.emit()

    def select_nodes(self, node_ids: Iterable[str], current_id: str | None = None) -> None:
        """Select several nodes of the current stage. The panels describe `current_id`, or else the last of them."""
        nodes = self.snapshot.nodes if self.snapshot else {}
        selected_nodes = {node_id: nodes[node_id] for node_id in node_ids if node_id in nodes}
        self.selected_id = current_id if current_id in selected_nodes else next(reversed(selected_nodes), None)
        self._requested_node = None if self.selected_id is None else selected_nodes[self.selected_id]
        self._multi_selection = (
            _MultiSelection(self.stages[self.stage_index]["name"], selected_nodes) if len(selected_nodes) > 1 else None
        )
        self.selection_changed.emit()

    def toggle_nodes(self, node_ids: Iterable[str]) -> None:
        """Add `node_ids` to the selection or, if all of them are selected, remove them."""
        toggled_ids, selected_ids = list(node_ids), self.selected_ids
        if selected_ids.issuperset(toggled_ids):
            self.select_nodes(sorted(selected_ids.difference(toggled_ids)), self.selected_id)
        else:
            self.select_nodes([*selected_ids.difference(toggled_ids), *toggled_ids])

    def select_in_plan(self, node_id: str) -> None:
        """Select a node in the final plan, which has its time and buffer."""
        self.set_stage(self.last_index)
        self.select_node(node_id)

    def resolve_selection(self, snapshot: Snapshot | None) -> str | None:
        return snapshot.find_counterpart(self._requested_node) if snapshot and self._requested_node else None

    def _build_snapshot(self, index: int) -> Snapshot:
        run_record = self.inspection.document["outcome"] if index == self.last_index else None
        verification = run_record and self.inspection.verification
        topology = self._graphs.get_topology(index)
        load_nodes = partial(self._graphs.get_report_nodes, index, run_record)
        snapshot = Snapshot(self.stages[index], self.get_graph(index), run_record, verification, topology, load_nodes)
        snapshot.accuracy = self.inspection.accuracy
        return snapshot

    def _on_document_replaced(self) -> None:
        self._graphs, self._preparation_steps = (
            StageGraphs(self.stages, self._graphs, self.inspection.group_trees),
            iter(()),
        )
        self._pending_run_record = None
        if len(self.stages) == 1:
            self._on_stage_added()
        source = self.inspection.job.source
        is_same_source = source is self._source or (isinstance(source, str) and source == self._source)
        if not is_same_source:
            self._source, self._requested_node, self._multi_selection = source, None, None
            self.stage_index, self.compared_index = 0, None
            self._follows_last_stage = True
            self.model_opened.emit()
        elif not self.inspection.document["outcome"]:
            # A reload restarts at the import stage, and advances to the last stage when it finishes.
            self._follows_last_stage, self.compared_index = True, None
        self._refresh_stage()

    def _refresh_stage(self) -> None:
        self.get_snapshot.cache_clear()
        if self.compared_index is not None:
            self.compared_index = min(self.compared_index, self.last_index)
        self._show_stage(self.last_index if self._follows_last_stage else min(self.stage_index, self.last_index))

    def _on_stage_added(self) -> None:
        if self.is_incremental:
            self._enqueue_steps(self._prepare_stage(self.last_index))

    def _prepare_stage(self, index: int) -> Iterator[object]:
        yield from self._graphs.prepare_stage(index)
        yield self.inspection.layer_names

    def _on_measurements_changed(self) -> None:
        run_record = self.inspection.document["outcome"]
        # Other changes, such as a verification, keep the run record, whose nodes are merged already.
        if self.is_incremental and run_record and not self._graphs.has_report_nodes(self.last_index, run_record):
            self._pending_run_record = run_record
            self._enqueue_steps(self._prepare_measurements(run_record))
        else:
            self._refresh_stage()

    def _prepare_measurements(self, run_record: RunRecord) -> Iterator[object]:
        yield from self._graphs.prepare_report_nodes(self.last_index, run_record)
        if self._pending_run_record is run_record:
            self._pending_run_record = None
            self._refresh_stage()
            yield run_record

    def _enqueue_steps(self, steps: Iterator[object]) -> None:
        self._preparation_steps = chain(self._preparation_steps, steps)
        self.preparation_requested.emit()

    def run_preparation_step(self) -> bool:
        """Do a short part of the work that shows a large model and its passes. Return False if none is left."""
        return next(self._preparation_steps, None) is not None

    def _on_load_finished(self) -> None:
        if self._follows_last_stage and self.stage_index < self.last_index and not self._pending_run_record:
            self._show_stage(self.last_index)

    def _show_stage(self, index: int) -> None:
        self.stage_index, self.snapshot = index, self.get_snapshot(index)
        self.stage_diff = StageDiff(*(self.get_graph(stage_index) for stage_index in sorted((self.base_index, index))))
        self.selected_id = self.resolve_selection(self.snapshot)
        self.stage_changed.emit()
