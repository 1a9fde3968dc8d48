"""A dialog of checkboxes that select the optional contents of an export."""

from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QDialog, QDialogButtonBox, QWidget

from stridescope.reports import formatting
from stridescope_inspector.views.widgets import build_column, escape_mnemonics


class ExportDialog(QDialog):
    def __init__(
        self, parent: QWidget, title: str, choices: dict[str, str], on_accepted: Callable[[set[str]], None]
    ) -> None:
        """`choices` maps keys to labels. `on_accepted` receives the keys of the checked boxes."""
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.checkboxes = {
            key: QCheckBox(escape_mnemonics(formatting.escape_control_characters(text)))
            for key, text in choices.items()
        }
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Ok | QDialogButtonBox.StandardButton.Cancel)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        self.accepted.connect(lambda: on_accepted({key for key, box in self.checkboxes.items() if box.isChecked()}))
        self.setLayout(build_column(*self.checkboxes.values(), buttons, margins=(16, 14), spacing=10))
