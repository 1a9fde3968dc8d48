"""A sortable, filterable table of rows that each belong to a node."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence

from psygnal import Signal

from stridescope.reports import formatting
from stridescope.reports.columns import Column, format_search_text
from stridescope.reports.exporters.csv import escape_formula
from stridescope.reports.filtering import filter_rows
from stridescope_inspector.models.differences import StageDiffRow

DIFFERENCE_COLUMNS: tuple[Column[StageDiffRow], ...] = (
    Column("name", lambda row: row.name),
    Column("node", lambda row: row.node),
    Column("op", lambda row: row.op),
    Column("change", lambda row: row.change),
    Column("field", lambda row: row.field),
    Column("before", lambda row: row.before),
    Column("after", lambda row: row.after),
)


class TableViewModel[Row]:
    changed = Signal()

    def __init__(self, columns: Sequence[Column[Row]], get_node_id: Callable[[Row], str]) -> None:
        self.columns = columns
        self.get_node_id = get_node_id
        self.all_rows: Sequence[Row] = []
        self.rows: Sequence[Row] = []
        self._filter_text = ""
        self._sort_order: tuple[int, bool] | None = None
        self._search_texts: list[str] | None = None

    def set_rows(self, rows: Sequence[Row]) -> None:
        self.all_rows, self._search_texts = rows, None
        self._update_rows()

    def set_filter(self, text: str) -> None:
        self._filter_text = text
        self._update_rows()

    def sort_rows(self, column: int | None, descending: bool = False) -> None:
        """Sort by `column`. None restores the original order."""
        self._sort_order = None if column is None else (column, descending)
        self._update_rows()

    def format_cell(self, row: int, column: int) -> str:
        return formatting.escape_control_characters(self.columns[column].format_cell(self.rows[row]))

    def find_row(self, node_id: str | None) -> int | None:
        return next((index for index, row in enumerate(self.rows) if self.get_node_id(row) == node_id), None)

    def format_tsv(self, rows: Iterable[int]) -> str:
        """Format `rows` as tab-separated values with a header row, for pasting into a spreadsheet."""
        stream = io.StringIO()
        writer = csv.writer(stream, delimiter="\t", lineterminator="\n")
        writer.writerow(column.title for column in self.columns)
        writer.writerows(
            [escape_formula(self.format_cell(row, column)) for column in range(len(self.columns))] for row in rows
        )
        return stream.getvalue()

    def _update_rows(self) -> None:
        rows = self.all_rows
        if self._filter_text:
            if self._search_texts is None:
                self._search_texts = [format_search_text(row, self.columns) for row in rows]
            rows = filter_rows(self._filter_text, rows, self._search_texts)
        if self._sort_order:
            column = self.columns[self._sort_order[0]]
            rows = sorted(rows, key=column.make_sort_key, reverse=self._sort_order[1])
        self.rows = rows
        self.changed.emit()
