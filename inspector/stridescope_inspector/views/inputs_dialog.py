"""The dialog that specifies a run's inputs: an array file, an image or text, and the sizes of dynamic dims."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QDialog,
    QDialogButtonBox,
    QFormLayout,
    QFrame,
    QLineEdit,
    QScrollArea,
    QTabWidget,
    QWidget,
)

from stridescope.errors import InputError
from stridescope.options import InputSpec
from stridescope.reports import formatting
from stridescope_inspector.input_parsing import parse_size, parse_sizes
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.file_dialogs import FileDialogs
from stridescope_inspector.views.media_fields import ImageFields, PathField, TextFields
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.widgets import build_column, create_label


class InputsDialog(QDialog):
    def __init__(self, inspection: Inspection, preferences: Preferences, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Inputs")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.inspection = inspection
        input_spec = inspection.requested_job.input_spec
        model, run_record = inspection.document["model"], inspection.document["outcome"]
        dialogs = FileDialogs(self, preferences)
        path_field = PathField(dialogs, input_spec.file, "None: random inputs", "Arrays (*.npz *.npy)")
        self.file_field = path_field.editor
        self.image_fields = ImageFields(dialogs, model, input_spec.images)
        self.text_fields = TextFields(dialogs, inspection.job.path, input_spec.text)
        fields = QWidget()
        self._form = QFormLayout(fields)
        self._form.addRow("Input file", path_field)
        current_dims = run_record["dims"] if run_record else {}
        self.dim_fields = self._add_section(
            "Dynamic dimensions",
            {
                name: (input_spec.dims.get(name, ""), current_dims.get(name, ""))
                for name in (model["dims"] if model else ())
            },
        )
        self.shape_fields = self._add_section(
            "Or input shapes",
            {
                model_input["name"]: (
                    ",".join(map(str, input_spec.shapes.get(model_input["name"], ()))),
                    formatting.format_shape(model_input["shape"]),
                )
                for model_input in (model["inputs"] if model else ())
                if not model_input["shape"] or any(isinstance(size, str) for size in model_input["shape"])
            },
        )
        scroll_area = QScrollArea(widgetResizable=True)
        scroll_area.setFrameShape(QFrame.Shape.NoFrame)
        scroll_area.setWidget(fields)
        self.pages = QTabWidget()
        pages = {"Arrays and sizes": scroll_area, "Image": self.image_fields, "Text": self.text_fields}
        for title, page in pages.items():
            self.pages.addTab(page, title)
        self.pages.setCurrentIndex(1 if input_spec.images else 2 if input_spec.text else 0)
        self.message_label = create_label(
            "The three pages apply together. Other inputs are random, and empty sizes have defaults.",
            "muted",
            wrap=True,
        )
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        buttons.addButton("Run", QDialogButtonBox.ButtonRole.AcceptRole).setDefault(True)
        buttons.accepted.connect(self._submit_inputs)
        buttons.rejected.connect(self.reject)
        self.setLayout(build_column(self.pages, self.message_label, buttons, margins=(14, 12), spacing=10))
        self.resize(540, min(fields.sizeHint().height() + 150, 560))

    def show_image(self, path: str) -> None:
        self.image_fields.path_field.editor.setText(path)
        self.pages.setCurrentWidget(self.image_fields)

    def _add_section(self, title: str, entries: dict[str, tuple[object, object]]) -> dict[str, QLineEdit]:
        """Add one field per entry. `entries` maps each name to its (initial text, placeholder)."""
        fields = {}
        if entries:
            self._form.addRow(create_label(title, "heading"))
        for name, (initial_text, placeholder) in entries.items():
            fields[name] = QLineEdit(str(initial_text), placeholderText=str(placeholder))
            self._form.addRow(create_label(formatting.escape_control_characters(name)), fields[name])
        return fields

    def _submit_inputs(self) -> None:
        try:
            dims = {name: parse_size(name, field.text()) for name, field in self.dim_fields.items() if field.text()}
            shapes = {
                name: parse_sizes(name, field.text()) for name, field in self.shape_fields.items() if field.text()
            }
            images = self.image_fields.get_images()
        except InputError as error:
            self.message_label.setText(str(error))
            return
        self.inspection.run_model(
            InputSpec(self.file_field.text() or None, shapes, dims, images, self.text_fields.get_text())
        )
        self.accept()
