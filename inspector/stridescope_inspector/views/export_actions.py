"""The File menu's export and comparison commands."""

from dataclasses import replace
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from stridescope.options import InputSpec
from stridescope.reports import formatting
from stridescope.reports.recording import CaptureOptions, ReportFilter
from stridescope_inspector.models.export import export_document
from stridescope_inspector.models.inspection import drop_model_specific_options
from stridescope_inspector.views.export_dialog import ExportDialog
from stridescope_inspector.views.file_dialogs import MODEL_FILTER, PROFILE_FILTER
from stridescope_inspector.views.window_context import WindowContext
from stridescope_inspector.worker.job import Job

_REPORT_FILTERS = (
    "HTML page (*.html);;JSON report (*.json);;CSV table (*.csv);;Markdown (*.md);;Graph as SVG (*.svg);;"
    "Graph as PNG (*.png);;Perfetto trace (*.trace)"
)


class ExportActions:
    def __init__(self, window: WindowContext) -> None:
        self._window, self._inspection = window, window.inspection

    def export_report(self) -> None:
        """Export the final plan, unfiltered."""
        self._choose_output_path("Export layout report", _REPORT_FILTERS, "-layout", ReportFilter(), CaptureOptions())

    def export_current_pass(self) -> None:
        """Export the current pass, with the node table's filter applied."""
        selection, filter_text = self._window.selection, self._window.tabs["Nodes"].filter_field.text()
        pass_name = (
            selection.stages[selection.stage_index]["name"] if selection.stage_index < selection.last_index else None
        )
        self._choose_output_path(
            "Export current pass",
            _REPORT_FILTERS,
            f"-{pass_name or 'layout'}",
            ReportFilter(pass_name, filter_text or None),
            CaptureOptions(),
        )

    def save_capture(self) -> None:
        def on_accepted(keys: set[str]) -> None:
            node_id = self._window.debugger.plan_node_id
            node_ids = (node_id,) if node_id and "selected" in keys else ()
            capture_options = CaptureOptions("tensors" in keys, "weights" in keys, node_ids)
            self._choose_output_path("Save capture", "Capture (*.stridescope)", "", ReportFilter(), capture_options)

        choices = {}
        if not self._inspection.job.recording_kind:
            choices = {"selected": "Include the selected node's tensor"} if self._window.debugger.plan_node_id else {}
            choices["tensors"] = "Include every node's tensor, and the inputs"
        choices["weights"] = "Include the weights"
        ExportDialog(self._window, "Save capture", choices, on_accepted).open()

    def choose_comparison_file(self) -> None:
        self._window.dialogs.show_open_dialog("Compare with", MODEL_FILTER, self.open_comparison)

    def choose_profile(self) -> None:
        def add_profile(path: str) -> None:
            self._inspection.load_job(replace(self._inspection.job, profile_path=path))

        self._window.dialogs.show_open_dialog("Add profile", PROFILE_FILTER, add_profile)

    def open_comparison(self, path: str) -> None:
        job = self._inspection.job
        input_spec = job.input_spec if path == job.path else InputSpec()
        options = drop_model_specific_options(job.options)
        self._show_comparison(replace(job, source=path, options=options, input_spec=input_spec, profile_path=None))

    def compare_engines(self) -> None:
        from stridescope_inspector.models.comparison import choose_other_engine

        job = self._inspection.job
        self._show_comparison(replace(job, options=job.options.with_engine(choose_other_engine(job))))

    def _show_comparison(self, other_job: Job) -> None:
        # Imported lazily to keep the main window's start-up fast.
        from stridescope_inspector.models.comparison import ComparisonModel, align_policies
        from stridescope_inspector.views.comparison_window import ComparisonWindow

        # The comparison shows no pass of another engine, and those are slow to load.
        jobs = (replace(job, loads_passes=False) for job in (self._inspection.job, other_job))
        comparison_window = ComparisonWindow(
            ComparisonModel(*align_policies(*jobs)), self._window.theme.name, self._window
        )
        comparison_window.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        comparison_window.show()

    def close_child_windows(self) -> None:
        """A comparison window owns worker processes, which must not outlive the main window."""
        for child in self._window.findChildren(QWidget, options=Qt.FindChildOption.FindDirectChildrenOnly):
            if child.isWindow():
                child.close()

    def _choose_output_path(
        self, title: str, filters: str, name_suffix: str, report_filter: ReportFilter, capture_options: CaptureOptions
    ) -> None:
        def export_to(name: str) -> None:
            message = f"Wrote {formatting.escape_control_characters(name)}"
            export_document(
                self._inspection,
                Path(name),
                lambda: self._window.statusBar().showMessage(message, 5000),
                report_filter,
                capture_options,
                self._window.debugger.check_results,
            )

        self._window.dialogs.show_save_dialog(
            title, filters, Path(self._inspection.job.path or "graph").stem + name_suffix, export_to
        )
