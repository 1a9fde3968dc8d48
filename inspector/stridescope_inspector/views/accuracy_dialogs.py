"""The dialogs that set up an accuracy analysis, and that show the result of a fix."""

from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QFormLayout,
    QLineEdit,
    QPlainTextEdit,
    QPushButton,
)

from stridescope.accuracy_records import AccuracyReport
from stridescope.options import ENGINE_FEATURES
from stridescope.reports.accuracy import tables
from stridescope.reports.formatting import escape_control_characters
from stridescope.suffixes import MODEL_SUFFIXES
from stridescope_inspector.views.file_dialogs import build_name_filter
from stridescope_inspector.views.widgets import build_column, build_row, create_label
from stridescope_inspector.views.window_context import WindowContext

_MODEL_FILTER = build_name_filter("Models", (suffix for suffixes in MODEL_SUFFIXES.values() for suffix in suffixes))
_Button = QDialogButtonBox.StandardButton


class AccuracyDialog(QDialog):
    def __init__(self, window: WindowContext) -> None:
        super().__init__(window)
        self.setWindowTitle("Compare values")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._window, job, spec = window, window.inspection.job, window.accuracy.spec
        self.model_field = QLineEdit(placeholderText="The open model, in another precision or engine")
        self.samples_field = QLineEdit(placeholderText="The open model's current inputs")
        self.engine_box, self.precision_box = QComboBox(), QComboBox()
        for name, features in ENGINE_FEATURES.items():
            self.engine_box.addItem(features.title, name)
        self.engine_box.setCurrentIndex(self.engine_box.findData((spec.other_options if spec else job.options).engine))
        self.engine_box.currentIndexChanged.connect(self._list_precisions)
        self._list_precisions()
        if spec:
            self.model_field.setText("" if spec.other_source == job.source else spec.other_source)
            self.samples_field.setText("" if spec.samples == job.input_spec else spec.samples.file or "")
            self.precision_box.setCurrentText(spec.other_options.precision)
        self.setLayout(self._build_form())
        self.setMinimumWidth(self.fontMetrics().averageCharWidth() * 90)

    def _build_form(self) -> QFormLayout:
        dialogs = self._window.dialogs

        def create_button(text: str, on_click: Callable[[], None]) -> QPushButton:
            button = QPushButton(text, autoDefault=False)
            button.clicked.connect(lambda: on_click())
            return button

        def create_file_button(title: str, filters: str, field: QLineEdit) -> QPushButton:
            field.setAccessibleName(title)
            return create_button("File…", lambda: dialogs.show_open_dialog(title, filters, field.setText))

        buttons = QDialogButtonBox(_Button.Ok | _Button.Cancel)
        buttons.accepted.connect(self.start_comparison)
        buttons.rejected.connect(self.reject)
        form = QFormLayout()
        hint = "The model with more quantizers and narrower types is the candidate, and the other the reference."
        form.addRow(create_label(hint, "muted", wrap=True))
        model_button = create_file_button("The other model", _MODEL_FILTER, self.model_field)
        form.addRow("Other model", build_row(self.model_field, model_button))
        form.addRow("Its engine", self.engine_box)
        form.addRow("Its precision", self.precision_box)
        sample_button = create_file_button("Samples", "Arrays (*.npz *.npy)", self.samples_field)
        form.addRow(
            "Samples", build_row(self.samples_field, sample_button, create_button("Directory…", self._choose_directory))
        )
        form.addRow(buttons)
        return form

    def _list_precisions(self) -> None:
        self.precision_box.clear()
        self.precision_box.addItems(ENGINE_FEATURES[self.engine_box.currentData()].precisions)

    def _choose_directory(self) -> None:
        dialog = QFileDialog(self, "A directory of samples", self.samples_field.text())
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.setFileMode(QFileDialog.FileMode.Directory)
        dialog.fileSelected.connect(self.samples_field.setText)
        dialog.open()

    def start_comparison(self) -> None:
        other_path, sample_path = self.model_field.text().strip(), self.samples_field.text().strip()
        engine, precision = self.engine_box.currentData(), self.precision_box.currentText()
        self._window.accuracy.compare_models(other_path, engine, precision, sample_path)
        self.accept()


class FixDialog(QDialog):
    def __init__(self, window: WindowContext, report: AccuracyReport) -> None:
        super().__init__(window)
        self.setWindowTitle("Mixed precision")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        fix, lines = report["fix"], [tables.format_verdict(report)]
        lines += tables.format_fix(fix, report["min_sqnr_db"]) if fix else []
        self.summary = create_label("\n".join(map(escape_control_characters, lines)), wrap=True)
        self.summary.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.lists = QPlainTextEdit("\n\n".join(tables.format_exclusion_lists(report)), readOnly=True)
        self.lists.setAccessibleName("The layers to exclude when quantizing again")
        buttons = QDialogButtonBox(_Button.Close)
        buttons.rejected.connect(self.reject)
        if fix and (path := fix["path"]):
            buttons.addButton("Open the model", QDialogButtonBox.ButtonRole.AcceptRole)
            buttons.accepted.connect(self.accept)
            self.accepted.connect(lambda: window.open_in_tab(path))
        self.setLayout(build_column(self.summary, self.lists, buttons, margins=(12, 12), spacing=8))
        if not self.lists.toPlainText():
            self.lists.hide()
        self.setMinimumWidth(self.fontMetrics().averageCharWidth() * 90)
