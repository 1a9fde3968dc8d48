"""An image as the input of a run in the window."""

import numpy as np
import pytest
from PIL import Image
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QDialogButtonBox

from inspector.window_driver import CNN, LEFT_BUTTON, NO_MODIFIER
from stridescope_inspector.views.inputs_dialog import InputsDialog


@pytest.mark.slow
def test_dropped_image_becomes_the_input(launch, tmp_path):
    Image.new("RGB", (9, 7), (51, 51, 51)).save(tmp_path / "gray.png")
    driver, mime_data = launch(CNN, run=False, device="reference").wait_until_idle(), QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(tmp_path / "gray.png")])
    driver.window.dropEvent(QDropEvent(QPointF(), Qt.DropAction.CopyAction, mime_data, LEFT_BUTTON, NO_MODIFIER))
    dialog = driver.window.findChild(InputsDialog)
    dialog.image_fields.mean_field.setText("gray")
    dialog.findChild(QDialogButtonBox).accepted.emit()
    assert "must be numbers" in dialog.message_label.text()
    dialog.image_fields.mean_field.setText("0.7")
    dialog.findChild(QDialogButtonBox).accepted.emit()
    driver.wait_until_idle()
    assert not driver.inspection.document["outcome"]["seeded"]
    driver.selection.select_node("input_0")
    driver.window.show_tab("Values")
    driver.wait_until_idle()
    np.testing.assert_allclose(driver.window.values.tensor_slice["values"], -0.5)
