"""The fields of the Inputs dialog for an image and for text."""

from collections.abc import Iterable
from dataclasses import replace

from PySide6.QtWidgets import QComboBox, QFormLayout, QLineEdit, QPlainTextEdit, QPushButton, QWidget

from stridescope.document import ModelRecord
from stridescope.input_sources import CHANNEL_ORDERS, NORMALIZATIONS, RESIZE_MODES, ImageInput, TextInput
from stridescope.reports import formatting
from stridescope.suffixes import IMAGE_FORMATS_BY_SUFFIX
from stridescope_inspector.input_parsing import parse_channel_values, parse_image_size
from stridescope_inspector.views.file_dialogs import FileDialogs, build_name_filter
from stridescope_inspector.views.widgets import build_row


class PathField(QWidget):
    def __init__(self, dialogs: FileDialogs, path: str | None, placeholder: str, name_filter: str) -> None:
        super().__init__()
        self.editor = QLineEdit(path or "", placeholderText=placeholder, clearButtonEnabled=True)
        browse_button = QPushButton("Browse…", autoDefault=False)
        browse_button.clicked.connect(lambda: dialogs.show_open_dialog("Open", name_filter, self.editor.setText))
        self.setLayout(build_row(self.editor, browse_button))

    def get_path(self) -> str | None:
        return self.editor.text() or None


class ImageFields(QWidget):
    def __init__(self, dialogs: FileDialogs, model: ModelRecord | None, images: tuple[ImageInput, ...]) -> None:
        """The fields show the first of `images`. The others, from the command line, stay while its path does."""
        super().__init__()
        self._images, image = images, images[0] if images else ImageInput("")
        self.path_field = PathField(dialogs, image.path, "None", build_name_filter("Images", IMAGE_FORMATS_BY_SUFFIX))
        names = [record["name"] for record in model["inputs"] if len(record["shape"]) in (0, 3, 4)] if model else []
        self.input_box = _create_box([("automatic", None), *zip(names, names, strict=True)], image.input_name)
        self.size_field = QLineEdit(
            "x".join(map(str, image.size or ())), placeholderText="HxW; by default the model's, or else the image's"
        )
        presets = ((f"{name}: {preset.description}", name) for name, preset in NORMALIZATIONS.items())
        self.normalization_box = _create_box(
            [("automatic: 0 to 1, or 0 to 255 for integers", None), *presets], image.normalization
        )
        self.mean_field, self.std_field = (
            QLineEdit(",".join(map(str, values or ())), placeholderText=f"{name} as R,G,B")
            for name, values in (("mean", image.mean), ("std", image.std))
        )
        self.resize_box = _create_box(zip(RESIZE_MODES, RESIZE_MODES, strict=True), image.resize_mode)
        self.order_box = _create_box(((name.upper(), name) for name in CHANNEL_ORDERS), image.channel_order)
        form = QFormLayout(self)
        form.addRow("Image file", self.path_field)
        form.addRow("Input", self.input_box)
        form.addRow("Size", self.size_field)
        form.addRow("Resize", self.resize_box)
        form.addRow("Normalization", self.normalization_box)
        form.addRow("Or custom", build_row(self.mean_field, self.std_field))
        form.addRow("Channel order", self.order_box)

    def get_images(self) -> tuple[ImageInput, ...]:
        """Raise InputError if a field is invalid."""
        if (path := self.path_field.get_path()) is None:
            return ()
        image = ImageInput(
            path,
            self.input_box.currentData(),
            parse_image_size(self.size_field.text()),
            self.normalization_box.currentData(),
            parse_channel_values("mean", self.mean_field.text()),
            parse_channel_values("std", self.std_field.text()),
            self.resize_box.currentData(),
            self.order_box.currentData(),
        )
        other_images = self._images[1:] if self._images and self._images[0].path == path else ()
        return image, *(replace(image, path=other.path, input_name=other.input_name) for other in other_images)


class TextFields(QWidget):
    def __init__(self, dialogs: FileDialogs, model_path: str | None, text: TextInput | None) -> None:
        super().__init__()
        self._text = text or TextInput(())
        self.editor = QPlainTextEdit(placeholderText="The text to tokenize", tabChangesFocus=True)
        self.editor.setPlainText("\n".join(self._text.texts))
        default_path = TextInput(()).find_tokenizer(model_path) or "There is no tokenizer.json beside the model"
        self.tokenizer_field = PathField(dialogs, self._text.tokenizer_path, default_path, "Tokenizers (*.json)")
        form = QFormLayout(self)
        form.addRow("Text", self.editor)
        form.addRow("Tokenizer", self.tokenizer_field)

    def get_text(self) -> TextInput | None:
        """A batch from the command line stays a batch until it is edited."""
        content = self.editor.toPlainText()
        texts = self._text.texts if content == "\n".join(self._text.texts) else (content,)
        return TextInput(texts, self.tokenizer_field.get_path()) if content else None


def _create_box(items: Iterable[tuple[str, str | None]], current_value: str | None) -> QComboBox:
    box = QComboBox()
    for label, value in items:
        box.addItem(formatting.escape_control_characters(label), value)
    box.setCurrentIndex(max(box.findData(current_value), 0))
    return box
