"""The tables of nodes and of changes."""

from operator import itemgetter
from typing import override

from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QCheckBox, QStyledItemDelegate, QStyleOptionViewItem

from stridescope.reports import formatting
from stridescope.reports.columns import NODE_COLUMNS
from stridescope.reports.layout import ReportNode, is_constant
from stridescope.reports.totals import compute_totals, format_totals, get_total_time_us
from stridescope_inspector.models.coloring import VERDICT_COLORS
from stridescope_inspector.models.differences import StageDiffRow
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.table import DIFFERENCE_COLUMNS, TableViewModel
from stridescope_inspector.views.card_painter import MARK_COLORS
from stridescope_inspector.views.table_panel import AnyModelIndex, TablePanel
from stridescope_inspector.views.theme import Theme


class _TimeBarDelegate(QStyledItemDelegate):
    def __init__(self, panel: "NodeTable") -> None:
        super().__init__(panel)
        self._panel = panel

    @override
    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyModelIndex) -> None:
        super().paint(painter, option, index)
        if time_us := self._panel.table.rows[index.row()]["time_us"]:
            bar_rect = option.rect.adjusted(3, option.rect.height() - 3, -9, -1)
            bar_rect.setLeft(bar_rect.right() - round(bar_rect.width() * time_us / self._panel.max_time_us))
            if bar_rect.width() > 2:
                painter.fillRect(bar_rect, self._panel.theme["heat2"])


class NodeTable(TablePanel[ReportNode]):
    has_totals = True

    def __init__(self, selection: SelectionModel, theme: Theme) -> None:
        self.constants_box = QCheckBox("Weights and constants")
        super().__init__(TableViewModel(NODE_COLUMNS, lambda node: node["id"]), selection, theme, self.constants_box)
        self.max_time_us = 1.0
        self.constants_box.toggled.connect(self.invalidate_content)
        self.view.setItemDelegateForColumn(
            [column.title for column in NODE_COLUMNS].index("time"), _TimeBarDelegate(self)
        )

    @override
    def get_rows(self) -> list[ReportNode]:
        nodes = self.selection.snapshot.nodes.values() if self.selection.snapshot else ()
        rows = list(nodes) if self.constants_box.isChecked() else [node for node in nodes if not is_constant(node)]
        timed_rows = rows if self.selection.snapshot and self.selection.snapshot.run_record else ()
        self.max_time_us = max(filter(None, map(itemgetter("time_us"), timed_rows)), default=0)
        return rows

    @override
    def list_unelided_cells(self) -> dict[str, list[str]]:
        """A rule's name is looked up and typed, so it is shown in full."""
        rows = {
            (verdict["planned"], verdict["actual"], verdict["rule"]): row
            for row in self.table.all_rows
            if (verdict := row["in_place"])
        }
        [column] = (column for column in NODE_COLUMNS if column.title == "in place")
        return {column.title: list(map(column.format_cell, rows.values()))}

    @override
    def format_summary(self) -> str:
        rows, snapshot = self.table.rows, self.selection.snapshot
        run_record = snapshot.run_record if snapshot else None
        totals = format_totals(compute_totals(rows), get_total_time_us(run_record)) if run_record else ""
        return ": ".join(filter(None, (formatting.format_count(len(rows), "node"), totals)))

    @override
    def get_cell_color(self, entry: ReportNode, column_title: str) -> str | None:
        if column_title == "in place" and entry["in_place"]:
            verdict = formatting.get_effective_verdict(entry["in_place"])
            return "muted" if verdict == "no" and entry["category"] != "movement" else VERDICT_COLORS[verdict]
        return "red" if entry["problem"] else None


class ChangeTable(TablePanel[StageDiffRow]):
    def __init__(self, selection: SelectionModel, theme: Theme) -> None:
        super().__init__(TableViewModel(DIFFERENCE_COLUMNS, lambda entry: entry.node), selection, theme)

    @override
    def get_rows(self) -> list[StageDiffRow]:
        return self.selection.stage_diff.rows

    @override
    def format_summary(self) -> str:
        selection = self.selection
        if selection.base_index == selection.stage_index:
            return "Select a later pass to see its changes"
        before, after = (
            selection.stages[index]["name"] for index in sorted((selection.base_index, selection.stage_index))
        )
        return f"{formatting.format_count(len(self.table.rows), 'difference')} between {before} and {after}"

    @override
    def get_cell_color(self, entry: StageDiffRow, column_title: str) -> str | None:
        return MARK_COLORS[entry.change] if column_title == "change" else None

    @override
    def select_row(self, entry: StageDiffRow) -> None:
        # Selecting a removed node would switch to its stage, and so replace this table's rows.
        if self.selection.compared_index is None and entry.change == "removed":
            self.selection.select_successor(self.selection.stage_diff.before[entry.node])
        else:
            super().select_row(entry)
