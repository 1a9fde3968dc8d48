"""Side-by-side comparison of two models or recordings, with a synchronized selection and camera."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from psygnal import Signal

from stridescope.backends.registry import BACKENDS, find_modeling_policy
from stridescope.document import Document
from stridescope.options import OWN_ENGINE
from stridescope.reports.comparison import formatting
from stridescope.reports.comparison.alignment import AlignedRow
from stridescope.reports.comparison.alignment_text import SIDE_KEYS
from stridescope.reports.comparison.differences import DocumentComparison
from stridescope.reports.comparison.formatting import DiffRow
from stridescope.reports.comparison.pairing import GraphPairing
from stridescope.suffixes import MODEL_SUFFIXES
from stridescope_inspector.models.differences import NodeChangeKind
from stridescope_inspector.models.explorer import GraphExplorer
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.worker.job import Job


def align_policies(first: Job, second: Job) -> tuple[Job, Job]:
    """If either job is another engine's profile, select the policy that models that engine's rules, if any."""
    if (policy := find_modeling_policy([first.path, second.path])) is None:
        return first, second
    a, b = (
        job
        if job.options.policy.startswith(policy) or job.options.engine != OWN_ENGINE
        else replace(job, options=replace(job.options, policy=policy))
        for job in (first, second)
    )
    return a, b


def _compare_documents(first: Document, second: Document) -> tuple[DocumentComparison, dict[str, Any], list[DiffRow]]:
    comparison = DocumentComparison(first, second, show_parameters=True)
    record = comparison.build_diff()
    return comparison, record, [row for section in formatting.build_sections(record) for row in section.rows]


def choose_other_engine(job: Job) -> str:
    """Return the engine that `job` is first compared with: an installed one that loads the model, if there is any."""
    if job.options.engine != OWN_ENGINE:
        return OWN_ENGINE
    model_format = "openvino" if (job.path or "").lower().endswith(MODEL_SUFFIXES["openvino"]) else "onnx"
    names = [name for name, backend in BACKENDS.items() if model_format in backend.model_formats]
    return next(filter(find_spec, names), names[0])


class ComparisonModel:
    changed = Signal()
    row_selected = Signal()

    def __init__(self, first: Job, second: Job) -> None:
        self.inspections = Inspection(first), Inspection(replace(second, source=None))
        self.selections = tuple(map(SelectionModel, self.inspections))
        self.explorers = tuple(map(GraphExplorer, self.selections))
        self.record: dict[str, Any] | None = None
        self.rows: list[DiffRow] = []
        self.aligned_rows: list[AlignedRow] = []
        self.selected_row: AlignedRow | None = None
        """The aligned row of the selected nodes."""
        self.pairing: GraphPairing | None = None
        """The displayed pairing: of the source models or of the compiled plans."""
        self._jobs = [first, second]
        self._pending_sides = [1]
        """The jobs run sequentially, so that neither affects the other's timings."""
        self._rows_by_node: tuple[dict[str, AlignedRow], ...] = ({}, {})
        self._comparison: DocumentComparison | None = None
        self._executor = ThreadPoolExecutor(1)
        self._future: Future[tuple[DocumentComparison, dict[str, Any], list[DiffRow]]] | None = None
        self._is_syncing_selection = False
        for side, explorer in enumerate(self.explorers):
            # Loading one side's passes would disturb the other side's timings.
            self.inspections[side].loads_passes_automatically = False
            self.inspections[side].load_finished.connect(self._on_load_finished)
            explorer.primary.camera_moved.connect(partial(self._sync_camera, side))
            explorer.primary.changed.connect(partial(self._sync_camera, 0))
            explorer.selection.selection_changed.connect(partial(self._select_counterpart, side))

    @property
    def is_loading(self) -> bool:
        return self._future is not None or any(inspection.requests.is_busy for inspection in self.inspections)

    @property
    def marks_changes(self) -> bool:
        """Between two engines nearly every node differs, so marks would say nothing."""
        is_plan = self.pairing is not None and self.pairing.level == "plan"
        return not (self.record and is_plan and formatting.is_cross_engine(self.record))

    def get_job(self, side: int) -> Job:
        """Return the job that is shown or being loaded. If there is none, return the last one that was requested."""
        job = self.inspections[side].requested_job
        return self._jobs[side] if job.source is None else job

    def set_engine(self, side: int, engine: str) -> None:
        job = self.get_job(side)
        self._reload_side(side, replace(job, options=job.options.with_engine(engine)))

    def set_profile(self, side: int, profile_path: str) -> None:
        self._reload_side(side, replace(self.get_job(side), profile_path=profile_path))

    def _reload_side(self, side: int, job: Job) -> None:
        self._jobs[side], self._future = job, None
        self._set_result(None, None, [])
        for inspection in self.inspections:
            inspection.report_error(None)
        other_side = 1 - side
        self._pending_sides = [] if self.inspections[other_side].document["stages"] else [other_side]
        self.inspections[side].load_job(job)
        self.changed.emit()

    @property
    def error(self) -> str | None:
        return self.inspections[0].error or self.inspections[1].error

    @property
    def is_waiting(self) -> bool:
        return any(inspection.is_waiting for inspection in self.inspections) or self._future is not None

    @property
    def pairings_by_level(self) -> dict[str, GraphPairing]:
        pairings = (self._comparison.model, self._comparison.plan) if self._comparison else ()
        return {pairing.level: pairing for pairing in pairings if pairing}

    def poll_messages(self, timeout_seconds: float) -> None:
        for inspection in self.inspections:
            inspection.poll_messages(timeout_seconds)
        if self._future and self._future.done():
            future, self._future = self._future, None
            self._set_result(*future.result())
            self.show_level("model" if any(row.level == "model" for row in self.rows) else "plan")

    def _set_result(
        self, comparison: DocumentComparison | None, record: dict[str, Any] | None, rows: list[DiffRow]
    ) -> None:
        self._comparison, self.record, self.rows = comparison, record, rows
        self.aligned_rows = comparison.alignment if comparison else []
        self.pairing = self.selected_row = None
        self._rows_by_node = tuple(
            {node["id"]: row for row in self.aligned_rows for node in row[key]["nodes"]} for key in SIDE_KEYS
        )

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        for inspection in self.inspections:
            inspection.close()

    def show_level(self, level: str) -> None:
        pairing = self.pairings_by_level[level]
        if pairing is self.pairing:
            return
        self.pairing = pairing
        for side, explorer in zip("ab", self.explorers, strict=True):
            entries = pairing.entries if self.marks_changes else []
            changes: Mapping[str, NodeChangeKind] = {entry[side]: entry["change"] for entry in entries}
            explorer.change_lookup = changes.get
            explorer.selection.set_stage(0 if level == "model" else explorer.selection.last_index)
            explorer.colors_changed.emit()
        self._sync_camera(0)
        self.changed.emit()

    def select_row(self, row: DiffRow) -> None:
        self.show_level(row.level)
        self.selections[row.a is None].select_node(row.a or row.b)

    def select_aligned_row(self, row: AlignedRow) -> None:
        """Select the row's nodes in both plans, and reveal them."""
        self.show_level("plan")
        self._is_syncing_selection, self.selected_row = True, row
        for side in (0, 1):
            self._select_row_nodes(side, row)
        self._is_syncing_selection = False
        for side in (1, 0):
            self.selections[side].reveal_requested.emit()
        self._sync_camera(0 if row["a"]["nodes"] else 1)

    def _select_row_nodes(self, side: int, row: AlignedRow) -> None:
        node_ids = [node["id"] for node in row[SIDE_KEYS[side]]["nodes"]]
        self.selections[side].select_nodes(node_ids, next(iter(node_ids), None))

    def _on_load_finished(self) -> None:
        if self._pending_sides and not self.error:
            side = self._pending_sides.pop()
            self.inspections[side].load_job(self._jobs[side])
        # A failed reload leaves the previous plan, which can still be compared.
        elif not self.error or all(inspection.document["outcome"] for inspection in self.inspections):
            self._future = self._executor.submit(
                _compare_documents, *(inspection.document for inspection in self.inspections)
            )
        self.changed.emit()

    def _find_row(self, side: int, node_id: str | None) -> AlignedRow | None:
        return self._rows_by_node[side].get(node_id or "") if self.pairing and self.pairing.level == "plan" else None

    def _find_counterpart(self, side: int, node_id: str | None) -> str | None:
        if row := self._find_row(side, node_id):
            return next((node["id"] for node in row[SIDE_KEYS[1 - side]]["nodes"]), None)
        return (self.pairing.b_to_a if side else self.pairing.a_to_b).get(node_id or "") if self.pairing else None

    def _select_counterpart(self, side: int) -> None:
        if self._is_syncing_selection:
            return
        self._is_syncing_selection, selected_id = True, self.selections[side].selected_id
        self.selected_row = self._find_row(side, selected_id)
        if self.selected_row:
            self._select_row_nodes(1 - side, self.selected_row)
        else:
            self.selections[1 - side].select_node(self._find_counterpart(side, selected_id), reveal=False)
        self._is_syncing_selection = False
        if (explorer := self.explorers[1 - side]).expand_around_selection(explorer.primary):
            explorer.reveal_selection()
        self._sync_camera(side)
        self.row_selected.emit()

    def _sync_camera(self, side: int) -> None:
        """Align the other side's camera, so that the nearest paired node has the same screen position on both."""
        leader, follower = self.explorers[side].primary, self.explorers[1 - side].primary
        if leader.is_fitted and follower.is_fitted:
            return
        for _, node, screen_point in leader.find_anchors():
            if follower.scene and (box := follower.find_box(self._find_counterpart(side, node))) is not None:
                follower.camera.scale, follower.is_fitted = leader.camera.scale, False
                follower.camera.align_point(follower.scene.get_center(box), screen_point)
                self.explorers[1 - side].cameras_synced.emit()
                return
