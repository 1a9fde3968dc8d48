"""Several models in the tabs of one window."""

import shutil

import pytest
from PySide6.QtGui import QKeySequence
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QMessageBox

from inspector.window_driver import CNN, DETECTOR, wait_until
from stridescope.options import Options
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.workspace import Workspace
from stridescope_inspector.worker.job import Job


@pytest.fixture
def workspace(qtbot):
    workspace = Workspace(Inspection(Job(DETECTOR, Options("reference", policy="copy"), run=False)), Preferences(None))
    workspace.show()
    yield workspace
    workspace.close_without_prompt()


def press_keys(workspace, keys):
    workspace.activateWindow()
    wait_until(workspace.isActiveWindow)
    QTest.keySequence(workspace, QKeySequence(keys))


def test_each_model_has_its_own_tab(workspace, tmp_path):
    same_name = shutil.copy(CNN, tmp_path / "detector-block.onnx")
    assert not workspace.tab_bar.isVisible()
    workspace.current_window.open_in_tab(str(same_name))
    first, second = workspace.windows
    wait_until(lambda: not (first.inspection.is_waiting or second.inspection.is_waiting))
    titles = [workspace.tab_bar.tabText(index) for index in range(2)]
    assert titles == ["examples/detector-block.onnx", f"{tmp_path.name}/detector-block.onnx"]
    assert second.inspection.document["options"]["policy"] == "copy"
    assert len(first.selection.snapshot.nodes) != len(second.selection.snapshot.nodes)

    press_keys(workspace, "Ctrl+Shift+PgUp")
    assert (first.selection.stage_index, second.selection.stage_index) == (first.selection.last_index, 0)
    second.set_theme("dark")
    assert first.theme.name == "dark"
    first.set_theme("light")
    press_keys(workspace, "Ctrl+Tab")
    assert (first.isVisible(), second.isVisible()) == (True, False)
    workspace.open_model(str(same_name))
    assert (workspace.windows, workspace.current_window) == ([first, second], second)

    # Canceling the prompt of one tab keeps every tab open.
    first.experiments.editor_sources["conv_0"] = "// edited"
    workspace.close()
    assert workspace.current_window is first
    first.unsaved_changes.prompt.button(QMessageBox.StandardButton.Cancel).click()
    assert (workspace.isVisible(), len(workspace.windows)) == (True, 2)

    workspace.tab_bar.moveTab(0, 1)
    assert (workspace.windows, workspace.current_window) == ([second, first], first)
    workspace.step_tab(1)
    press_keys(workspace, "Ctrl+W")
    assert (workspace.windows, first.isVisible(), workspace.tab_bar.isVisible()) == ([first], True, False)


def test_mistyped_command_opens_no_tabs(command):
    status, _, stderr = command("reprot", DETECTOR)
    assert (status, "reprot is not a file or a command" in stderr) == (2, True)
