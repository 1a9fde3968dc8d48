"""A sortable, filterable table that fits its columns to the available width and tracks the selection."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from random import Random
from typing import Any, override

from PySide6.QtCore import (
    QAbstractTableModel,
    QItemSelection,
    QItemSelectionModel,
    QModelIndex,
    QPersistentModelIndex,
    Qt,
)
from PySide6.QtGui import QAction, QKeySequence, QResizeEvent
from PySide6.QtWidgets import (
    QApplication,
    QLineEdit,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableView,
    QWidget,
)

from stridescope_inspector.models import markup
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.table import TableViewModel
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import ElidedLabel, Panel, build_column, build_row, create_label

type AnyModelIndex = QModelIndex | QPersistentModelIndex

_DISPLAY, _TOOLTIP = Qt.ItemDataRole.DisplayRole.value, Qt.ItemDataRole.ToolTipRole.value
_ALIGNMENT, _FOREGROUND = Qt.ItemDataRole.TextAlignmentRole.value, Qt.ItemDataRole.ForegroundRole.value
_ALIGN_LEFT, _ALIGN_RIGHT = (
    side | Qt.AlignmentFlag.AlignVCenter for side in (Qt.AlignmentFlag.AlignLeft, Qt.AlignmentFlag.AlignRight)
)
_SPACER = "\u2002"
"""Separates a right-aligned number from the next column."""
_EXTENDING_MODIFIERS = Qt.KeyboardModifier.ControlModifier | Qt.KeyboardModifier.ShiftModifier
_REPLACE_ROWS = QItemSelectionModel.SelectionFlag.ClearAndSelect | QItemSelectionModel.SelectionFlag.Rows
_SAMPLE_ROW_COUNT = 150
_MAX_COLUMN_WIDTH = 340
_OPTIONAL_COLUMNS = ("node", "kernel")
"""The Node panel also shows these, so they get only the width that the other columns leave."""


class _TableAdapter(QAbstractTableModel):
    def __init__(self, panel: "TablePanel[Any]") -> None:
        super().__init__(panel)
        self._panel, self._table = panel, panel.table

    @override
    def rowCount(self, parent: AnyModelIndex | None = None) -> int:
        return len(self._table.rows)

    @override
    def columnCount(self, parent: AnyModelIndex | None = None) -> int:
        return len(self._table.columns)

    @override
    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _DISPLAY) -> object:
        if orientation == Qt.Orientation.Vertical:
            return None
        column = self._table.columns[section]
        if role == Qt.ItemDataRole.InitialSortOrderRole.value and column.is_numeric:
            return Qt.SortOrder.DescendingOrder.value
        if role == _DISPLAY:
            return column.title + _SPACER if column.is_numeric else column.title
        if role == _ALIGNMENT:
            return _ALIGN_RIGHT if column.is_numeric else _ALIGN_LEFT
        return None

    @override
    def data(self, index: AnyModelIndex, role: int = _DISPLAY) -> object:
        if role == _DISPLAY:
            text = self._table.format_cell(index.row(), index.column())
            return text + _SPACER if self._table.columns[index.column()].is_numeric else text
        if role == _TOOLTIP:
            text = self._table.format_cell(index.row(), index.column())
            return markup.render_tooltip(text) if text else None
        if role == _ALIGNMENT:
            return _ALIGN_RIGHT if self._table.columns[index.column()].is_numeric else _ALIGN_LEFT
        if role == _FOREGROUND:
            color = self._panel.get_cell_color(self._table.rows[index.row()], self._table.columns[index.column()].title)
            return self._panel.theme[color] if color else None
        return None


class _ElideLeftDelegate(QStyledItemDelegate):
    """Elides text on the left, because scoped names differ in their suffixes."""

    @override
    def initStyleOption(self, option: QStyleOptionViewItem, index: AnyModelIndex) -> None:
        super().initStyleOption(option, index)
        option.textElideMode = Qt.TextElideMode.ElideLeft


class TablePanel[Row](Panel):
    has_totals = False
    """Whether the summary has totals, which are never elided."""

    def __init__(
        self, table: TableViewModel[Row], selection: SelectionModel, theme: Theme, *extra_widgets: QWidget
    ) -> None:
        super().__init__(selection.stage_changed, theme.changed)
        self.table, self.selection, self.theme = table, selection, theme
        self.filter_field = QLineEdit(placeholderText="Filter", clearButtonEnabled=True)
        self.filter_field.setFixedWidth(200)
        self.filter_field.textChanged.connect(table.set_filter)
        self.caption = ElidedLabel("muted")
        self.model = _TableAdapter(self)
        self.view = view = QTableView(showGrid=False, wordWrap=False)
        view.setAlternatingRowColors(True)
        view.setTabKeyNavigation(False)
        view.setModel(self.model)
        for index, column in enumerate(table.columns):
            if column.title in ("node", "name", "layer", "costliest node"):
                view.setItemDelegateForColumn(index, _ElideLeftDelegate(view))
        view.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        view.setHorizontalScrollMode(QTableView.ScrollMode.ScrollPerPixel)
        view.verticalHeader().hide()
        view.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 7)
        header = view.horizontalHeader()
        # A stretched number would be far from the rest of its row.
        header.setStretchLastSection(not table.columns[-1].is_numeric)
        header.setHighlightSections(False)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        header.setSortIndicatorShown(True)
        header.setSortIndicatorClearable(True)
        header.sectionResized.connect(self._on_column_resized)
        header.sortIndicatorChanged.connect(self._sort_rows)
        view.selectionModel().currentRowChanged.connect(self._on_current_row_changed)
        view.selectionModel().selectionChanged.connect(self._on_selected_rows_changed)
        copy_action = QAction("Copy", view, shortcut=QKeySequence(QKeySequence.StandardKey.Copy))
        copy_action.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
        copy_action.triggered.connect(self._copy_rows)
        view.addAction(copy_action)
        view.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        filter_bar = build_row(self.filter_field, self.caption, *extra_widgets, margins=(6, 3), spacing=10)
        filter_bar.setStretch(1, 1)
        self.placeholder = create_label(role="muted")
        view.viewport().setLayout(build_row(None, self.placeholder, None))
        self.wide_caption = create_label(role="muted", wrap=True)
        """Replaces `caption` where that does not fit beside the filter."""
        self.wide_caption.setContentsMargins(8, 0, 8, 3)
        self.wide_caption.hide()
        self.content_layout = build_column(filter_bar, self.wide_caption, view)
        self.setLayout(self.content_layout)
        self._is_syncing = self._has_manual_widths = False
        table.changed.connect(self._reset_model)
        selection.selection_changed.connect(self._sync_selection)
        selection.model_opened.connect(self._reset_scroll_position)

    def get_rows(self) -> Sequence[Row]:
        raise NotImplementedError

    def format_summary(self) -> str:
        raise NotImplementedError

    def get_cell_color(self, entry: Row, column_title: str) -> str | None:
        return None

    def select_row(self, entry: Row) -> None:
        self.selection.select_node(self.table.get_node_id(entry))

    def list_optional_columns(self) -> Sequence[str]:
        """Return the titles of the columns that are hidden if they do not fit, the most important first."""
        return _OPTIONAL_COLUMNS

    def list_unelided_cells(self) -> Mapping[str, Iterable[str]]:
        """Return the distinct texts of each column that must never be narrower than its cells, by title."""
        return {}

    def list_row_node_ids(self, entry: Row) -> list[str]:
        """Return the nodes that a row stands for. The table's `get_node_id` gives the first."""
        return [self.table.get_node_id(entry)]

    def select_plan_nodes(self, node_ids: Sequence[str]) -> None:
        """Select nodes of the final plan, and reveal the first."""
        if node_ids:
            self.selection.set_stage(self.selection.last_index)
            self.selection.select_nodes(node_ids, node_ids[0])
            self.selection.reveal_requested.emit()

    def _reset_scroll_position(self) -> None:
        for scroll_bar in (self.view.verticalScrollBar(), self.view.horizontalScrollBar()):
            scroll_bar.setValue(0)

    @override
    def refresh_content(self) -> None:
        self.table.set_rows(self.get_rows())
        self.fit_columns()

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self.fit_columns()
        self._fit_caption()

    def _fit_caption(self) -> None:
        text = self.wide_caption.text()
        fits = self.fontMetrics().horizontalAdvance(text) <= self.caption.width() or not self.has_totals
        self.caption.show_text(text if fits else "")
        self.wide_caption.setVisible(not fits)

    def _reset_model(self) -> None:
        self.model.beginResetModel()
        self.model.endResetModel()
        hidden_count = len(self.table.all_rows) - len(self.table.rows)
        suffix = f"; {hidden_count:,} filtered out" if hidden_count else ""
        summary = self.format_summary()
        self.wide_caption.setText(summary + suffix if self.table.all_rows else "")
        self._fit_caption()
        self.placeholder.setText("No rows match the filter" if hidden_count else summary)
        self.placeholder.setVisible(not self.table.rows)
        self._sync_selection()

    def fit_columns(self) -> None:
        """Size each column from a sample of its cells. If the total is too wide, shrink the widest first."""
        if self._has_manual_widths:
            return
        rows, measure_width = self.table.all_rows, self.fontMetrics().horizontalAdvance
        # Sample randomly: in a model of repeated blocks, a fixed stride could hit the same op every time.
        sample = Random(0).sample(rows, min(len(rows), _SAMPLE_ROW_COUNT))
        widths, unelided_cells = {}, self.list_unelided_cells()
        for column in self.table.columns:
            cells = unelided_cells.get(column.title) or set(map(column.format_cell, sample))
            cell_width = max(map(measure_width, cells), default=0)
            padding = 20 if column.is_numeric else 12
            widths[column.title] = max(measure_width(column.title) + 6, cell_width) + padding
        available_width = (
            self.view.width() - self.view.verticalScrollBar().sizeHint().width() - 2 * self.view.frameWidth()
        )
        optional_titles = [title for title in self.list_optional_columns() if title in widths]
        available_width -= sum(widths[title] for title in unelided_cells)
        required_widths = [width for title, width in widths.items() if title not in (*optional_titles, *unelided_cells)]
        max_width = _MAX_COLUMN_WIDTH
        while (
            max_width > measure_width("0" * 7)
            and sum(min(width, max_width) for width in required_widths) > available_width
        ):
            max_width -= 1
        remaining_width = available_width - sum(min(width, max_width) for width in required_widths)
        indices = {column_title: index for index, column_title in enumerate(widths)}
        for column_title in dict.fromkeys([*optional_titles, *widths]):
            index, width, is_optional = indices[column_title], widths[column_title], column_title in optional_titles
            min_width = width if self.table.columns[index].is_numeric else min(width, measure_width("0" * 12))
            self.view.setColumnHidden(index, is_optional and remaining_width < min_width)
            limit = width if column_title in unelided_cells else remaining_width if is_optional else max_width
            self.view.setColumnWidth(index, min(width, limit))
            if is_optional:
                remaining_width -= width

    def _on_column_resized(self) -> None:
        is_dragging = bool(QApplication.mouseButtons() & Qt.MouseButton.LeftButton)
        self._has_manual_widths |= is_dragging and self.view.horizontalHeader().underMouse()

    def _sort_rows(self, section: int, order: Qt.SortOrder) -> None:
        self.table.sort_rows(section if section >= 0 else None, order == Qt.SortOrder.DescendingOrder)
        self.view.scrollToTop()

    def _on_current_row_changed(self, index: QModelIndex) -> None:
        is_extending = QApplication.keyboardModifiers() & _EXTENDING_MODIFIERS
        if index.isValid() and not (self._is_syncing or is_extending):
            self.select_row(self.table.rows[index.row()])

    def _on_selected_rows_changed(self) -> None:
        if self._is_syncing:
            return
        rows = [self.table.rows[index] for index in self._get_selected_row_indices()]
        node_ids = set(map(self.table.get_node_id, rows))
        self._is_syncing = True
        if len(node_ids) > 1:
            row_node_ids = (node_id for row in rows for node_id in self.list_row_node_ids(row))
            self.selection.select_nodes(row_node_ids, self._get_current_node_id())
            self.selection.reveal_requested.emit()
        self._is_syncing = False
        if len(node_ids) == 1 and (len(self.selection.selected_ids) > 1 or self.selection.requested_id not in node_ids):
            self.select_row(rows[0])

    def _get_selected_row_indices(self) -> list[int]:
        ranges = self.view.selectionModel().selection().toList()
        return sorted({index for row_range in ranges for index in range(row_range.top(), row_range.bottom() + 1)})

    def _get_current_node_id(self) -> str | None:
        current = self.view.currentIndex()
        return self.table.get_node_id(self.table.rows[current.row()]) if current.isValid() else None

    def _sync_selection(self) -> None:
        if self._is_syncing:
            return
        selected_id, selected_ids = self.selection.selected_id, self.selection.selected_ids
        current_id, row_indices = self._get_current_node_id(), self._get_selected_row_indices()
        is_current = current_id is not None and current_id in (selected_id, self.selection.requested_id)
        if is_current and len(selected_ids) <= 1 and len(row_indices) <= 1:
            return
        self._is_syncing = True
        index = self.table.find_row(selected_id)
        if index is None:
            self.view.selectionModel().clear()
        else:
            self.view.selectionModel().setCurrentIndex(self.model.index(index, 0), _REPLACE_ROWS)
        if len(selected_ids) > 1:
            self.view.selectionModel().select(self._build_item_selection(selected_ids), _REPLACE_ROWS)
        self._is_syncing = False

    def _build_item_selection(self, node_ids: frozenset[str]) -> QItemSelection:
        """Consecutive rows form one range, because Qt takes quadratic time in the number of ranges."""
        item_selection, start = QItemSelection(), 0
        for is_selected, rows in groupby(self.table.rows, lambda row: self.table.get_node_id(row) in node_ids):
            stop = start + len(list(rows))
            if is_selected:
                item_selection.select(self.model.index(start, 0), self.model.index(stop - 1, 0))
            start = stop
        return item_selection

    def _copy_rows(self) -> None:
        QApplication.clipboard().setText(self.table.format_tsv(self._get_selected_row_indices()))
