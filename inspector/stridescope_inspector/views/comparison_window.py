"""The comparison window: two linked graphs above a table of their differences."""

from pathlib import Path
from typing import override

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QCloseEvent, QKeySequence
from PySide6.QtWidgets import QComboBox, QFileDialog, QPushButton, QSplitter, QTabWidget, QWidget

from stridescope.options import ENGINE_FEATURES
from stridescope.reports import formatting
from stridescope.reports.comparison import formatting as comparison_formatting
from stridescope_inspector.models.comparison import ComparisonModel
from stridescope_inspector.views.canvas import Canvas
from stridescope_inspector.views.card_painter import MARK_LEGEND
from stridescope_inspector.views.comparison_tables import AlignmentTable, ComparisonTable
from stridescope_inspector.views.file_dialogs import PROFILE_FILTER
from stridescope_inspector.views.legend import Legend
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import ElidedLabel, build_column, build_row, create_label, wrap_layout
from stridescope_inspector.views.worker_poller import WorkerPoller

_LEVEL_TITLES = {"model": "Imported graphs", "plan": "Final plans"}


class SideHeader(QWidget):
    """A side's caption, with its engine if it is a model, and its profile if it may be a saved graph."""

    def __init__(self, comparison: ComparisonModel, side: int) -> None:
        super().__init__()
        self._comparison, self._side = comparison, side
        self.caption, self.engine_box = ElidedLabel("heading"), QComboBox()
        self.engine_box.setAccessibleName(f"Engine of {'AB'[side]}")
        for name, features in ENGINE_FEATURES.items():
            self.engine_box.addItem(features.title, name)
        self.engine_box.activated.connect(lambda: comparison.set_engine(side, self.engine_box.currentData()))
        self.profile_button = QPushButton("Profile…")
        self.profile_button.setToolTip("Take this side's times from a profile that TensorRT or ONNX Runtime saved")
        self.profile_button.clicked.connect(self._choose_profile)
        layout = build_row(self.caption, self.engine_box, self.profile_button, margins=(8, 4), spacing=6)
        layout.setStretch(0, 1)
        self.setLayout(layout)

    def update_content(self) -> None:
        comparison, key = self._comparison, "ab"[self._side]
        job = comparison.get_job(self._side)
        description = comparison_formatting.format_caption(comparison.record[key]) if comparison.record else job.path
        self.caption.show_text(f"{key.upper()}: {description or 'waiting'}")
        self.engine_box.setCurrentIndex(self.engine_box.findData(job.options.engine))
        self.engine_box.setVisible(not job.recording_kind)
        # An optimized model looks like any other until it has a profile, or fails to load.
        is_saved = job.recording_kind or comparison.inspections[self._side].error
        self.profile_button.setVisible(bool(is_saved) and job.takes_profile)
        for widget in (self.engine_box, self.profile_button):
            widget.setEnabled(not comparison.is_loading)

    def _choose_profile(self) -> None:
        directory = str(Path(self._comparison.get_job(self._side).path or "").parent)
        dialog = QFileDialog(self, "Add profile", directory, PROFILE_FILTER, fileMode=QFileDialog.FileMode.ExistingFile)
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.fileSelected.connect(lambda path: self._comparison.set_profile(self._side, path))
        dialog.open()


class ComparisonWindow(QWidget):
    def __init__(self, comparison: ComparisonModel, theme_name: str, parent: QWidget | None = None) -> None:
        super().__init__(parent, Qt.WindowType.Window)
        self.setWindowTitle("Comparison – Stridescope")
        self.comparison, self.theme = comparison, Theme(self, theme_name)
        self.canvases = [Canvas(explorer.primary, explorer, self.theme) for explorer in comparison.explorers]
        self.headers = SideHeader(comparison, 0), SideHeader(comparison, 1)
        self.legend, self.status = Legend(self.theme), create_label(wrap=True)
        self.status.setMargin(6)
        self.level_box = QComboBox()
        self.level_box.setAccessibleName("Displayed graphs")
        self.level_box.activated.connect(lambda: comparison.show_level(self.level_box.currentData()))
        self.table = ComparisonTable(comparison, self.theme, self.level_box)
        self.alignment_table = AlignmentTable(comparison, self.theme)
        self.table_tabs = QTabWidget(documentMode=True)
        self.table_tabs.addTab(self.alignment_table, "Side by side")
        self.table_tabs.addTab(self.table, "Differences")
        self._shown_record: object = None
        graph_splitter = QSplitter(childrenCollapsible=False)
        for header, canvas in zip(self.headers, self.canvases, strict=True):
            side_layout = build_column(header, canvas)
            side_layout.setStretch(1, 1)
            graph_splitter.addWidget(wrap_layout(side_layout))
            canvas.appearance_changed.connect(self._update_legend)
        graph_splitter.setSizes([1 << 14] * 2)
        graphs_layout = build_column(graph_splitter, self.legend)
        graphs_layout.setStretch(0, 1)
        main_splitter = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False)
        main_splitter.addWidget(wrap_layout(graphs_layout))
        main_splitter.addWidget(self.table_tabs)
        main_splitter.setSizes([6000, 3500])
        main_layout = build_column(main_splitter, self.status)
        main_layout.setStretch(0, 1)
        self.setLayout(main_layout)
        close_action = QAction("Close", self, shortcut=QKeySequence("Ctrl+W"))
        close_action.triggered.connect(self.close)
        self.addAction(close_action)
        self._poller = WorkerPoller(
            self, comparison, *(inspection.requests.request_sent for inspection in comparison.inspections)
        )
        for inspection in comparison.inspections:
            inspection.status_changed.connect(self._update_status)
        comparison.changed.connect(self._update_levels)
        self.resize(self.screen().availableSize() * 0.85)
        self._update_levels()

    def _update_levels(self) -> None:
        self.level_box.clear()
        for level, pairing in self.comparison.pairings_by_level.items():
            self.level_box.addItem(_LEVEL_TITLES[level], level)
            if pairing is self.comparison.pairing:
                self.level_box.setCurrentText(_LEVEL_TITLES[level])
        self.level_box.setVisible(self.level_box.count() > 1)
        self._update_tabs()
        self._update_status()
        self._update_legend()

    def _update_tabs(self) -> None:
        comparison = self.comparison
        has_alignment = bool(comparison.aligned_rows)
        self.table_tabs.tabBar().setVisible(has_alignment and bool(comparison.rows))
        if comparison.record is not self._shown_record or comparison.record is None:
            self._shown_record = comparison.record
            self.table_tabs.setCurrentWidget(self.alignment_table if has_alignment else self.table)
        for table in (self.table, self.alignment_table):
            table.invalidate_content()

    def _update_status(self) -> None:
        record, parts = self.comparison.record, []
        for side, header, inspection in zip("ab", self.headers, self.comparison.inspections, strict=True):
            header.update_content()
            if progress := inspection.requests.progress:
                parts.append(f"{side.upper()}: {formatting.format_progress(progress)}")
        for metric, old, new, change in comparison_formatting.format_total_rows(record) if record else ():
            parts.append(f"{metric} {old}" if old == new else f"{metric} {old} → {new} {change}".strip())
        self.status.setText(formatting.escape_control_characters(self.comparison.error or "   ·   ".join(parts)))

    def _update_legend(self) -> None:
        appearances = (canvas.scene_painter.appearance for canvas in self.canvases if canvas.scene_painter)
        entries = dict.fromkeys(entry for appearance in appearances for entry in appearance.legend)
        self.legend.set_entries([*entries, *(MARK_LEGEND if self.comparison.marks_changes else ())])

    @override
    def closeEvent(self, event: QCloseEvent) -> None:
        self._poller.stop()
        self.comparison.close()
