"""The state of the Summary tab: the final plan's costs, grouped and measured as the user chooses."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

from psygnal import Signal

from stridescope.document import Document, create_document
from stridescope.reports.blocks.detection import BlockStructure
from stridescope.reports.summary.costs import CostBreakdown, CostItem, CostRow, Grouping, Metric
from stridescope.reports.summary.memory import MemorySummary, summarize_memory
from stridescope_inspector.models.selection import SelectionModel

_MAX_SYNCHRONOUS_NODE_COUNT = 2500
"""Totaling a larger graph would block the UI thread for more than about 0.1 s, so a thread does it."""


def _compute_costs(document: Document, structure: BlockStructure | None) -> tuple[CostBreakdown, MemorySummary]:
    return CostBreakdown(document, structure), summarize_memory(document)


class SummaryModel:
    """`breakdown` and `memory` are those of an empty document until `update_costs` returns True."""

    changed = Signal()

    def __init__(self, selection: SelectionModel) -> None:
        self.inspection = selection.inspection
        self.grouping: Grouping = "op"
        self.breakdown, self.memory = _compute_costs(create_document(), None)
        self._requested_metric: Metric = "time_us"
        self._structure: BlockStructure | None = None
        self._executor = ThreadPoolExecutor(1)
        self._future: Future[tuple[CostBreakdown, MemorySummary]] | None = None
        self.inspection.document_replaced.connect(self._invalidate_structure)
        self.inspection.measurements_changed.connect(self._invalidate_costs)
        self.inspection.load_finished.connect(self._invalidate_costs)

    def _invalidate_structure(self) -> None:
        self._structure = None
        self._invalidate_costs()

    def _invalidate_costs(self) -> None:
        if self._future:
            self._future.cancel()
        self._future = None
        self._set_costs(*_compute_costs(create_document(), None))
        self.changed.emit()

    def _set_costs(self, breakdown: CostBreakdown, memory: MemorySummary) -> None:
        self.breakdown, self.memory = breakdown, memory
        vars(self).pop("groups", None)

    def update_costs(self) -> bool:
        """Start totaling the current document if that is needed, and return whether the result is there."""
        document = self.inspection.document
        stages = list(document["stages"])
        if self._future is None:
            self._future = self._executor.submit(_compute_costs, document | {"stages": stages}, self._structure)
        if not self._future.done() and any(stage["node_count"] > _MAX_SYNCHRONOUS_NODE_COUNT for stage in stages):
            return False
        breakdown, memory = self._future.result()
        if breakdown is not self.breakdown:
            self._set_costs(breakdown, memory)
            self._structure = breakdown.structure
        return True

    @cached_property
    def groups(self) -> dict[str, list[CostItem]]:
        """The items of each row, by the row's name. A block's name includes its repeat count."""
        groups = self.breakdown.group_items(self.grouping)
        blocks = self.breakdown.structure.blocks if self.grouping == "block" else ()
        labels = {block.name: f"{block.name} ×{block.repeat_count}" for block in blocks}
        return {labels.get(name, name): items for name, items in groups.items()}

    @property
    def metric(self) -> Metric | None:
        """The metric that the user chose or, while that is unknown, the first known one."""
        known_metrics = self.breakdown.known_metrics
        return self._requested_metric if self._requested_metric in known_metrics else next(iter(known_metrics), None)

    def set_grouping(self, grouping: Grouping) -> None:
        self.grouping = grouping
        vars(self).pop("groups", None)
        self.changed.emit()

    def set_metric(self, metric: Metric) -> None:
        self._requested_metric = metric
        self.changed.emit()

    def build_rows(self) -> list[CostRow]:
        """Return a row for each group, in descending order of `metric`."""
        rows: list[Any] = [self.breakdown.sum_items(name, items) for name, items in self.groups.items()]
        metric = self.metric or "node_count"
        return sorted(rows, key=lambda row: (-(row[metric] or 0), -row["node_count"]))

    def sum_rows(self, rows: Iterable[CostRow]) -> CostRow:
        return self.breakdown.sum_items("total", [item for row in rows for item in self.groups.get(row["name"], ())])

    def list_node_ids(self, items: Sequence[CostItem]) -> list[str]:
        """Return the nodes of `items`, in descending order of `metric`."""
        metric = self.metric or "is_node"
        ordered_items = sorted(items, key=lambda item: -(getattr(item, metric) or 0))
        return list(dict.fromkeys(item.node_id for item in ordered_items if item.node_id))
