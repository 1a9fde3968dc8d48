"""The comparison window's tables: the differences, and two engines side by side."""

from typing import override

from PySide6.QtWidgets import QWidget

from stridescope.reports.columns import Column
from stridescope.reports.comparison import alignment_text
from stridescope.reports.comparison import formatting as comparison_formatting
from stridescope.reports.comparison.alignment import AlignedRow
from stridescope.reports.comparison.formatting import DiffRow
from stridescope_inspector.models.comparison import ComparisonModel
from stridescope_inspector.models.table import TableViewModel
from stridescope_inspector.views.card_painter import MARK_COLORS
from stridescope_inspector.views.table_panel import TablePanel
from stridescope_inspector.views.theme import Theme

_CHANGE_COLORS = MARK_COLORS | {"slower": "red", "faster": "green", "differs": "red", "agrees": "green"}
_COLUMNS: tuple[Column[DiffRow], ...] = (
    Column("in", lambda entry: entry.level),
    Column("name", lambda entry: entry.label),
    Column("op", lambda entry: entry.op),
    Column("change", lambda entry: entry.change),
    Column("field", lambda entry: entry.field),
    Column("A", lambda entry: entry.before),
    Column("B", lambda entry: entry.after),
    Column("note", lambda entry: entry.note),
)


class ComparisonTable(TablePanel[DiffRow]):
    def __init__(self, comparison: ComparisonModel, theme: Theme, level_box: QWidget) -> None:
        self.comparison = comparison
        super().__init__(
            TableViewModel(_COLUMNS, lambda entry: entry.a or ""), comparison.selections[0], theme, level_box
        )

    @override
    def get_rows(self) -> list[DiffRow]:
        return self.comparison.rows

    @override
    def refresh_content(self) -> None:
        # Selecting a row can switch the displayed graphs, which must not reset the table's scroll position.
        if self.table.all_rows is not self.comparison.rows:
            super().refresh_content()

    @override
    def format_summary(self) -> str:
        record = self.comparison.record
        return comparison_formatting.summarize_diff(record) if record else "Not compared yet"

    @override
    def get_cell_color(self, entry: DiffRow, column_title: str) -> str | None:
        return _CHANGE_COLORS.get(entry.change) if column_title == "change" else None

    @override
    def select_row(self, entry: DiffRow) -> None:
        self._is_syncing = True
        self.comparison.select_row(entry)
        self._is_syncing = False

    @override
    def _sync_selection(self) -> None:
        if not self._is_syncing:
            super()._sync_selection()


class AlignmentTable(TablePanel[AlignedRow]):
    """A row stands for nodes of both sides, so the comparison holds the selection, and not one side."""

    def __init__(self, comparison: ComparisonModel, theme: Theme) -> None:
        self.comparison = comparison
        table = TableViewModel(alignment_text.ALIGNMENT_COLUMNS, lambda row: row["name"])
        super().__init__(table, comparison.selections[0], theme)
        comparison.row_selected.connect(self._sync_selection)

    @override
    def get_rows(self) -> list[AlignedRow]:
        return self.comparison.aligned_rows

    @override
    def refresh_content(self) -> None:
        if self.table.all_rows is not self.comparison.aligned_rows:
            super().refresh_content()

    @override
    def format_summary(self) -> str:
        if not self.comparison.record:
            return "Not compared yet"
        if not alignment_text.has_shared_rows(self.table.all_rows):
            return alignment_text.UNRELATED_SIDES_MESSAGE
        return alignment_text.summarize_alignment(self.table.rows)

    @override
    def get_cell_color(self, entry: AlignedRow, column_title: str) -> str | None:
        if column_title != alignment_text.DIFFERENCE_TITLE:
            return None
        if alignment_text.is_within_spread(entry):
            return "muted"
        return "red" if (entry["difference_us"] or 0) > 0 else "green"

    @override
    def select_row(self, entry: AlignedRow) -> None:
        self._is_syncing = True
        self.comparison.select_aligned_row(entry)
        self._is_syncing = False

    @override
    def _on_selected_rows_changed(self) -> None:
        """Several rows are selected only for copying. The graphs follow the current one."""

    @override
    def _sync_selection(self) -> None:
        if self._is_syncing:
            return
        self._is_syncing = True
        index = next((index for index, row in enumerate(self.table.rows) if row is self.comparison.selected_row), -1)
        self.view.setCurrentIndex(self.model.index(index, 0))
        self._is_syncing = False
