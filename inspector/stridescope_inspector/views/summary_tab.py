"""The Summary tab: costs by op, block or dtype as a table and a treemap, and memory by use."""

from collections.abc import Sequence
from typing import override

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QComboBox, QSplitter

from stridescope.reports.columns import Column
from stridescope.reports.summary.costs import CostItem, CostRow, Grouping, Metric
from stridescope.reports.summary.memory import format_memory_parts, list_memory_parts
from stridescope.reports.summary.text import COST_COLUMNS, METRIC_FORMATS, format_row_totals
from stridescope_inspector.models.coloring import build_category_legend
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.summary import SummaryModel
from stridescope_inspector.models.table import TableViewModel
from stridescope_inspector.views.legend import Legend
from stridescope_inspector.views.table_panel import TablePanel
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.treemap_view import StackedBar, TreemapView
from stridescope_inspector.views.widgets import build_column, build_row, create_label, wrap_layout

_GROUPINGS: dict[str, Grouping] = {"By op": "op", "By block": "block", "By dtype": "dtype"}
_METRIC_PRIORITIES: tuple[Metric, ...] = ("time_us", "flops", "parameter_count", "bytes_moved", "weight_bytes")
_POLL_INTERVAL_MS = 50
_MEMORY_COLORS = ("slate", "orange", "teal")
_COLUMNS = (Column[CostRow]("group", lambda row: row["name"]), *COST_COLUMNS)


class SummaryTab(TablePanel[CostRow]):
    has_totals = True

    def __init__(self, selection: SelectionModel, theme: Theme) -> None:
        self.summary = SummaryModel(selection)
        self._node_ids: dict[str, list[str]] = {}
        self.grouping_box, self.metric_box = QComboBox(), QComboBox()
        self.grouping_box.addItems(list(_GROUPINGS))
        self.grouping_box.setAccessibleName("Group the costs")
        self.metric_box.setAccessibleName("The treemap's metric")
        for metric, (title, _) in METRIC_FORMATS.items():
            self.metric_box.addItem(f"Map {title}", metric)
        table = TableViewModel(_COLUMNS, lambda row: next(iter(self.list_row_node_ids(row)), ""))
        super().__init__(table, selection, theme, self.grouping_box, self.metric_box)
        self._is_pending = False
        self._poll_timer = QTimer(self, singleShot=True, interval=_POLL_INTERVAL_MS)
        self._poll_timer.timeout.connect(self.invalidate_content)
        self.filter_field.setFixedWidth(120)
        self.treemap, self.category_legend = TreemapView(theme), Legend(theme)
        self.memory_bar, self.memory_legend = StackedBar(theme), Legend(theme)
        memory_row = build_row(create_label("Memory"), self.memory_bar, self.memory_legend, margins=(8, 0))
        memory_row.setStretch(2, 1)
        treemap_column = build_column(self.treemap, self.category_legend)
        treemap_column.setStretch(0, 1)
        self.content_layout.removeWidget(self.view)
        splitter = QSplitter(childrenCollapsible=False)
        splitter.addWidget(wrap_layout(build_column(self.view, memory_row)))
        splitter.addWidget(wrap_layout(treemap_column))
        splitter.setSizes([6000, 4000])
        splitter.splitterMoved.connect(self.fit_columns)
        self.content_layout.addWidget(splitter, 1)
        self.grouping_box.currentTextChanged.connect(self._set_grouping)
        self.metric_box.activated.connect(lambda: self.summary.set_metric(self.metric_box.currentData()))
        self.treemap.items_clicked.connect(self._select_items)
        self.summary.changed.connect(self.invalidate_content)
        table.changed.connect(self._show_treemap)
        selection.selection_changed.connect(self._show_selection)

    def _set_grouping(self, text: str) -> None:
        self.summary.set_grouping(_GROUPINGS[text])
        self.view.scrollToTop()

    @override
    def get_rows(self) -> list[CostRow]:
        self._node_ids = {name: self.summary.list_node_ids(items) for name, items in self.summary.groups.items()}
        return self.summary.build_rows()

    @override
    def list_optional_columns(self) -> list[str]:
        """Every metric but the treemap's is optional, and the unknown ones come last."""
        summary = self.summary
        metrics = sorted(_METRIC_PRIORITIES, key=lambda metric: metric not in summary.breakdown.known_metrics)
        titles = [METRIC_FORMATS[metric][0] for metric in metrics if metric != summary.metric]
        return ["share", *titles] if summary.metric == "time_us" else [*titles, "share"]

    @override
    def list_row_node_ids(self, entry: CostRow) -> list[str]:
        return self._node_ids.get(entry["name"], [])

    @override
    def select_row(self, entry: CostRow) -> None:
        self.select_plan_nodes(self.list_row_node_ids(entry))

    def _select_items(self, items: Sequence[CostItem]) -> None:
        self.select_plan_nodes(self.summary.list_node_ids(items))

    @override
    def format_summary(self) -> str:
        if not self.table.all_rows:
            return "Computing totals…" if self._is_pending else "The summary appears once a model is open"
        return format_row_totals(self.summary.sum_rows(self.table.rows))

    @override
    def refresh_content(self) -> None:
        self._is_pending = not self.summary.update_costs()
        if self._is_pending:
            self._poll_timer.start()
        super().refresh_content()
        known_metrics = self.summary.breakdown.known_metrics
        for index, metric in enumerate(METRIC_FORMATS):
            self.metric_box.model().item(index).setEnabled(metric in known_metrics)  # type: ignore[attr-defined]
        self.metric_box.setCurrentIndex(self.metric_box.findData(self.summary.metric))
        sizes = [size for _, size in list_memory_parts(self.summary.memory)]
        # A bar of only the known parts would show wrong proportions.
        self.memory_bar.setVisible(None not in sizes)
        self.memory_bar.show_segments(list(zip(_MEMORY_COLORS, (size or 0 for size in sizes), strict=False)))
        self.memory_legend.set_entries(
            list(zip(_MEMORY_COLORS, format_memory_parts(self.summary.memory), strict=False))
        )

    def _show_treemap(self) -> None:
        metric = self.summary.metric
        groups = {row["name"]: self.summary.groups.get(row["name"], []) for row in self.table.rows}
        self.treemap.show_groups(groups, metric)
        items = (item for items in groups.values() for item in items if metric and getattr(item, metric))
        self.category_legend.set_entries(build_category_legend({item.category for item in items}))
        self._show_selection()

    def _show_selection(self) -> None:
        self.treemap.show_selection(self.selection.selected_id)
