"""Kernel edits and overrides are never discarded without a prompt."""

import shutil
from dataclasses import replace

import pytest
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QFileDialog, QMessageBox

from inspector.window_driver import CNN, DETECTOR, LEFT_BUTTON, NO_MODIFIER, wait_until
from stridescope import Override
from stridescope.overrides import read_overrides
from stridescope_inspector.models.export import export_document

Button = QMessageBox.StandardButton
OVERRIDES = (Override("concat_18", "no-in-place"),)


@pytest.fixture
def driver(launch, tmp_path):
    """A window with an unsaved override and an unsaved kernel edit."""
    driver = launch(
        str(shutil.copy(DETECTOR, tmp_path / "model.onnx")), run=False, device="reference"
    ).wait_until_idle()
    driver.inspection.set_options(replace(driver.inspection.job.options, overrides=OVERRIDES))
    driver.window.experiments.editor_sources["conv_4"] = "// edited"
    return driver.wait_until_idle()


def click_prompt_button(driver, button):
    driver.click_widget(driver.window.unsaved_changes.prompt.button(button))


def choose_file(driver, path):
    def find_dialog():
        return next((dialog for dialog in driver.window.findChildren(QFileDialog) if dialog.isVisible()), None)

    wait_until(find_dialog)
    dialog = find_dialog()
    if path:
        dialog.fileSelected.emit(str(path))
    dialog.reject()
    driver.wait_until_idle()


def drop_file(driver, path):
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(path)])
    driver.window.dropEvent(QDropEvent(QPointF(), Qt.DropAction.CopyAction, data, LEFT_BUTTON, NO_MODIFIER))


def assert_changes_preserved(driver):
    assert driver.wait_until_idle().window.isVisible()
    assert driver.inspection.job.options.overrides == OVERRIDES
    assert driver.window.experiments.editor_sources == {"conv_4": "// edited"}


def test_every_discarding_action_prompts_and_cancel_keeps_the_changes(driver):
    window = driver.window

    def open_from_menu():
        window.commands["open"].trigger()
        choose_file(driver, CNN)

    def open_recent():
        window.recent_menu.aboutToShow.emit()
        window.recent_menu.actions()[0].trigger()

    open_actions = [
        open_from_menu,
        open_recent,
        window.start_page.example_buttons[1].click,
        lambda: drop_file(driver, CNN),
    ]
    for action in (*open_actions, window.close, window.commands["quit"].trigger):
        action()
        assert "conv_4" in window.unsaved_changes.prompt.text()
        click_prompt_button(driver, Button.Cancel)
        assert_changes_preserved(driver)
    window.commands["reload"].trigger()
    assert_changes_preserved(driver)

    drop_file(driver, CNN)
    click_prompt_button(driver, Button.Discard)
    wait_until(lambda: driver.inspection.job.source == CNN)
    assert window.close()


@pytest.mark.slow
def test_save_writes_every_change_before_closing(driver, tmp_path):
    (tmp_path / "link.cl").symlink_to(tmp_path / "model.onnx")
    for canceled_or_rejected_path in (None, tmp_path / "link.cl"):
        driver.window.close()
        click_prompt_button(driver, Button.Save)
        choose_file(driver, canceled_or_rejected_path)
        assert_changes_preserved(driver)
    assert "it is an input" in driver.inspection.error

    driver.window.close()
    click_prompt_button(driver, Button.Save)
    choose_file(driver, tmp_path / "edit.cl")
    choose_file(driver, tmp_path / "overrides.json")
    wait_until(lambda: not driver.window.isVisible())
    assert (tmp_path / "edit.cl").read_text() == "// edited"
    assert read_overrides(tmp_path / "overrides.json") == OVERRIDES


@pytest.mark.slow
def test_export_does_not_overwrite_saved_overrides(driver, tmp_path):
    assert driver.window.experiments.save_overrides(str(tmp_path / "overrides.json"))
    assert driver.window.experiments.save_overrides(str(tmp_path / "overrides.json"))
    export_document(driver.inspection, tmp_path / "overrides.json", lambda: None)
    assert "it is an input" in driver.wait_until_idle().inspection.error
    assert read_overrides(tmp_path / "overrides.json") == OVERRIDES
