"""The Accuracy tab, with the tables and the plot of an analysis, and the Error tab, with the selected tensor."""

import math
from pathlib import Path
from typing import Any, override

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QComboBox, QDoubleSpinBox, QPushButton, QScrollArea, QSplitter, QWidget

from stridescope.accuracy_records import MAX_SQNR_DB, AccuracyReport, TensorError
from stridescope.reports.accuracy import tables
from stridescope.reports.formatting import escape_control_characters
from stridescope_inspector.models import accuracy_charts
from stridescope_inspector.models.accuracy import AccuracyTable, build_tables
from stridescope_inspector.models.table import TableViewModel
from stridescope_inspector.views.plot_tab import PlotTab
from stridescope_inspector.views.table_panel import TablePanel
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import ElidedComboBox, Panel, build_column, create_label, wrap_layout
from stridescope_inspector.views.window_context import WindowContext

_OPTIONAL_COLUMNS = (
    "stored as", "op", "node", "clipped", "levels", "headroom", "flushed", "cosine", "max error", "scale", "zero point",
)  # fmt: skip
_SUGGESTED_GAIN_DB = 6


class AccuracyTab(TablePanel[Any]):
    has_totals = True

    def __init__(self, window: WindowContext) -> None:
        self._window, self.accuracy = window, window.accuracy
        self._report: AccuracyReport | None = None
        self._tables: dict[str, AccuracyTable] = {}
        self.table_box = QComboBox(sizeAdjustPolicy=QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.table_box.setAccessibleName("The table to show")
        self.target_box = QDoubleSpinBox(suffix=" dB", decimals=1, minimum=-MAX_SQNR_DB, maximum=MAX_SQNR_DB)
        self.target_box.setAccessibleName("The SQNR that the fixed model must reach")
        self.target_box.setToolTip("The SQNR that the fixed model must reach")
        self.compare_button, self.rank_button, self.fix_button = map(QPushButton, ("Compare…", "Rank layers", "Fix…"))
        self.rank_button.setToolTip("Measure the gain at the output from keeping each layer in float")
        self.fix_button.setToolTip("Keep as few layers in float as reach this SQNR")
        controls = self.table_box, self.compare_button, self.rank_button, self.target_box, self.fix_button
        # The first column of every table has names, which the panel elides on the left.
        table: TableViewModel[Any] = TableViewModel(tables.OUTPUT_COLUMNS, self.accuracy.find_row_node_id)
        super().__init__(table, window.selection, window.theme, *controls)
        self.filter_field.setFixedWidth(120)
        self.plot_tab = PlotTab("SqnrPlot", window.debugger, window.theme, "accuracy_plot")
        self.content_layout.removeWidget(self.view)
        self._splitter = splitter = QSplitter(childrenCollapsible=False)
        splitter.addWidget(self.view)
        splitter.addWidget(self.plot_tab)
        splitter.setSizes([5500, 4500])
        splitter.splitterMoved.connect(self.fit_columns)
        self.content_layout.addWidget(splitter, 1)
        self.table_box.textActivated.connect(self._show_table)
        self.compare_button.clicked.connect(self._choose_models)
        self.rank_button.clicked.connect(self.accuracy.rank_layers)
        self.fix_button.clicked.connect(self._choose_output_path)
        window.inspection.status_changed.connect(self._update_controls)

    def _choose_models(self) -> None:
        from stridescope_inspector.views.accuracy_dialogs import AccuracyDialog  # Start-up does not need it.

        AccuracyDialog(self._window).open()

    def _choose_output_path(self) -> None:
        if not (self._report and self.accuracy.can_write_model):
            self.fix_model(None)
            return
        name = f"{Path(self._report['candidate']['name']).stem}-mixed"
        self._window.dialogs.show_save_dialog("Write a mixed-precision model", "ONNX (*.onnx)", name, self.fix_model)

    def fix_model(self, output_path: str | None) -> None:
        from stridescope_inspector.views.accuracy_dialogs import FixDialog

        def show_result() -> None:
            if report := self.accuracy.report:
                FixDialog(self._window, report).open()

        self.accuracy.fix_model(self.target_box.value(), Path(output_path) if output_path else None, show_result)

    def _update_controls(self) -> None:
        accuracy, report = self.accuracy, self.accuracy.report
        self.compare_button.setEnabled(accuracy.can_compare)
        self.rank_button.setEnabled(accuracy.can_rank and bool(report) and not (report and report["sensitivity"]))
        for widget in (self.target_box, self.fix_button):
            widget.setEnabled(accuracy.can_rank)

    def _show_table(self, title: str) -> None:
        self.table_box.setCurrentText(title)
        self.view.horizontalHeader().setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self.table.set_rows([])
        self.table.columns = self._tables[title].columns if title in self._tables else []
        self._has_manual_widths = False
        self.refresh_content()
        self.view.scrollToTop()

    @override
    def refresh_content(self) -> None:
        if (report := self.accuracy.report) is not self._report:
            self._report, self._tables = report, build_tables(report) if report else {}
            self.table_box.clear()
            self.table_box.addItems(list(self._tables))
            if report:
                self.target_box.setValue(
                    report["min_sqnr_db"] or math.ceil(report["output_sqnr_db"]) + _SUGGESTED_GAIN_DB
                )
            self._show_table(self.table_box.currentText())
            return
        for widget in (self.table_box, self.filter_field, self.plot_tab, self.view.horizontalHeader()):
            widget.setVisible(report is not None)
        self._splitter.refresh()
        self._update_controls()
        super().refresh_content()

    @override
    def get_rows(self) -> list[Any]:
        return self._tables[self.table_box.currentText()].rows if self._tables else []

    @override
    def list_optional_columns(self) -> tuple[str, ...]:
        titles = [column.title for column in self.table.columns]
        return ("kind", "cause") if "cause" in titles else _OPTIONAL_COLUMNS if len(titles) > 4 else ()

    @override
    def select_row(self, entry: Any) -> None:
        self.accuracy.select_row(entry)

    @override
    def format_summary(self) -> str:
        if (report := self._report) is None:
            if self.selection.inspection.is_recording:
                return "This file holds no accuracy analysis."
            return "Compare this model's values with those of its float or quantized form, or with itself in f16."
        if report["runtime"] and self.table_box.currentText() in ("Unfused quantizers", "Float layers"):
            return tables.format_runtime_summary(report["runtime"])
        return " ".join([tables.format_verdict(report), tables.format_subjects(report), *report["notices"]])


class _TensorCharts(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._theme = theme
        self._tensor: TensorError | None = None

    def _render_charts(self) -> list[str]:
        if self._tensor is None:
            return []
        return accuracy_charts.render_tensor_charts(self._tensor, self.width(), lambda name: self._theme[name].name())

    def show_tensor(self, tensor: TensorError | None) -> None:
        self._tensor = tensor
        self.setFixedHeight(accuracy_charts.CHART_HEIGHT * len(self._render_charts()))
        self.update()

    @override
    def paintEvent(self, event: QPaintEvent) -> None:
        from PySide6.QtSvg import QSvgRenderer

        height, font = accuracy_charts.CHART_HEIGHT, f'<svg font-family="{self.font().family()}" '
        with QPainter(self) as painter:
            for index, svg in enumerate(self._render_charts()):
                renderer = QSvgRenderer(svg.replace("<svg ", font, 1).encode())
                renderer.render(painter, QRectF(0, index * height, self.width(), height))


class ErrorTab(Panel):
    def __init__(self, window: WindowContext) -> None:
        self.accuracy, self._theme, selection = window.accuracy, window.theme, window.selection
        signals = selection.stage_changed, selection.selection_changed, self.accuracy.focus_changed
        super().__init__(*signals, window.theme.changed)
        self.tensor_box, self.charts, self.details = (
            ElidedComboBox(),
            _TensorCharts(window.theme),
            create_label(wrap=True),
        )
        self.tensor_box.setAccessibleName("The tensor to show")
        self.tensor_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.tensor_box.activated.connect(lambda: self.accuracy.focus_tensor(self.tensor_box.currentData()))
        self.details.setTextFormat(Qt.TextFormat.RichText)
        self.details.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.details.setMinimumWidth(1)
        scroll_area = QScrollArea(widgetResizable=True)
        scroll_area.setFrameShape(QScrollArea.Shape.NoFrame)
        scroll_area.setWidget(
            wrap_layout(build_column(self.tensor_box, self.charts, self.details, None, margins=(8, 8), spacing=6))
        )
        self.setLayout(build_column(scroll_area))

    @override
    def refresh_content(self) -> None:
        index, tensor = self.accuracy.index, self.accuracy.focused_tensor
        self.tensor_box.clear()
        for other in self.accuracy.list_selected_tensors():
            self.tensor_box.addItem(escape_control_characters(other["name"]), other["name"])
        self.tensor_box.setCurrentIndex(self.tensor_box.findData(tensor["name"]) if tensor else -1)
        self.tensor_box.setVisible(tensor is not None)
        self.charts.show_tensor(tensor)
        if index and tensor:
            html = accuracy_charts.render_tensor_details(index, tensor)
        elif index:
            hint = "This node has no tensor that both models compute." if self.accuracy.selection.selected_node else ""
            html = f'<p class="muted">{hint or "Select a node to see its error and its quantizer."}</p>'
        else:
            html = '<p class="muted">Compare values in the Accuracy tab, to see each tensor’s error and quantizer.</p>'
        self.details.setText(f"<style>{self._theme.text_style}</style>{html}")
