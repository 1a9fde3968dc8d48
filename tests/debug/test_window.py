import numpy as np
import pytest
from PySide6.QtGui import QTextCursor
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QFileDialog

from debug.faults import ATTENTION, DETECTOR, KERNEL_FAULTS, create_debugger, save_overflow_model
from inspector.window_driver import wait_until
from stridescope import Override
from stridescope.overrides import read_overrides, write_overrides


def choose_file(driver, keys, path):
    driver.press_keys(keys)
    dialog = next(child for child in driver.window.findChildren(QFileDialog) if child.isVisible())
    dialog.fileSelected.emit(str(path))
    dialog.reject()
    driver.wait_until_idle()


def rebuild_with_source(driver, source):
    editor = driver.window.tabs["Kernel"].editor
    editor.selectAll()
    editor.insertPlainText(source)
    driver.press_keys("Ctrl+Return", editor)


def test_stepping_shows_execution_position_and_values(launch, tmp_path):
    driver = launch(DETECTOR).wait_until_idle()
    window, values = driver.window, driver.window.tabs["Values"]
    driver.click_tab("Values")
    driver.click_node("conv_7")
    for keys in ("F9", "F11"):
        driver.press_keys(keys)
    assert "halted at a breakpoint, after /c2f/bottleneck/second/Conv (conv_7)" in window.status_bar.summary.text()
    assert driver.canvas.highlights.outlines["green"] == driver.canvas.highlights.breakpoint_boxes != set()
    driver.press_keys("Shift+F10")
    assert driver.selection.selected_id == "conv_4"

    expected = create_debugger(DETECTOR).value("conv_4")
    values.sliders[1].slider.setValue(5)
    driver.wait_until_idle()
    np.testing.assert_array_equal(window.values.tensor_slice["values"], expected[0, 5])
    assert np.float32(values.table_model.index(2, 3).data()) == expected[0, 5, 2, 3]
    choose_file(driver, "Ctrl+Shift+N", tmp_path / "value.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "value.npy"), expected)

    driver.press_keys("F10")
    driver.select_item(values.mode_box, "Raw")
    assert window.values.tensor_slice["own"].any(axis=0).tolist() == [False] * 32 + [True] * 16
    driver.selection.select_node("sigmoid_5")
    driver.wait_until_idle()
    assert "(sigmoid_5) was fused into /c2f/bottleneck/first/Conv (conv_4)" in values.message.text()

    driver.click_tab("Memory")
    wait_until(lambda: window.tabs["Memory"].plot)
    driver.wait_until_idle()
    assert ("green outline", "current step") in window.tabs["Memory"].plot.legend.entries


@pytest.mark.slow
def test_overrides_are_compared_rejected_undone_and_saved(launch, tmp_path):
    driver = launch(DETECTOR).wait_until_idle()
    page = driver.window.tabs["What if"].page
    driver.click_tab("What if")
    driver.click_node("concat_18")
    driver.click_link(page, "in-place")
    assert driver.selection.selected_node["in_place"]["rule"] == "override"
    assert all(text in page.toPlainText() for text in ("before", "after", "latency", "copies", "arena", "error"))
    driver.click_node("conv_4")
    assert "conv_naive" in page.toPlainText() and "conv_depthwise" not in page.toPlainText()
    write_overrides(tmp_path / "unsound.json", [Override("conv_4", "kernel", "conv_depthwise")])
    choose_file(driver, "Ctrl+Shift+O", tmp_path / "unsound.json")
    assert "Not applied: cannot force conv_depthwise" in page.toPlainText()
    choose_file(driver, "Ctrl+Shift+S", tmp_path / "overrides.json")
    assert read_overrides(tmp_path / "overrides.json") == (Override("concat_18", "no-in-place"),)
    driver.press_keys("Ctrl+Z")
    assert driver.selection.snapshot.nodes["concat_18"]["in_place"]["actual"]


@pytest.mark.slow
def test_kernel_edit_is_built_verified_and_kept_after_a_crash(launch, tmp_path):
    driver = launch(DETECTOR).wait_until_idle()
    window, tab = driver.window, driver.window.tabs["Kernel"]
    driver.click_tab("Kernel")
    driver.click_node("conv_4")
    source = tab.editor.toPlainText()

    tab.editor.moveCursor(QTextCursor.MoveOperation.Down)
    QTest.keyClicks(tab.editor, "[{oops")
    driver.press_keys("Ctrl+Return", tab.editor)
    assert "does not build: line 2" in tab.page.toPlainText()
    assert [mark.cursor.blockNumber() for mark in tab.editor.extraSelections()] == [1]

    rebuild_with_source(driver, KERNEL_FAULTS["wrong arithmetic"](source))
    assert "The edited kernel of /c2f/bottleneck/first/Conv (conv_4) is wrong" in tab.page.toPlainText()

    rebuild_with_source(driver, crashing_source := KERNEL_FAULTS["crash"](source))
    assert "the kernel of conv_4 crashed" in tab.page.toPlainText()
    assert tab.editor.toPlainText() == crashing_source

    driver.press_keys("F12")
    assert driver.explorer.color_mode == "Own error"
    assert driver.canvas.scene_painter.appearance.get_card(driver.graph.find_box("conv_4")).badge == "wrong"
    driver.click_link(window.tabs["Checks"].page, "show the difference")
    assert window.values.tensor_slice["statistics"]["low"] < -1

    choose_file(driver, "Ctrl+S", tmp_path / "report.md")
    assert "verification failed: The edited kernel of conv_4" in (tmp_path / "report.md").read_text("utf-8")

    driver.press_keys("Ctrl+Shift+B")
    assert window.tabs["Checks"].page.toPlainText().startswith("Blame")
    driver.click_link(window.tabs["Checks"].page, "Revert the edit")
    assert tab.editor.toPlainText() == source
    assert window.status_bar.summary.text().endswith("verified")


@pytest.mark.slow
def test_kernel_timeout_names_the_node_and_keeps_overrides(launch):
    overrides = (Override("concat_18", "no-in-place"),)
    endless_source = KERNEL_FAULTS["endless loop"](
        create_debugger(DETECTOR, overrides=overrides).kernel_source("conv_4")
    )
    driver = launch(DETECTOR, overrides=overrides, kernels=(("conv_4", endless_source),))
    driver.inspection.workers.engine.kernel_timeout_seconds = 4
    driver.wait_until_idle()
    assert "first/Conv (conv_4) did not return in 4 s" in driver.window.error_banner.message.text()
    assert driver.selection.selected_id == "conv_4"
    driver.click_tab("Kernel")
    assert driver.window.tabs["Kernel"].editor.toPlainText() == endless_source
    driver.press_keys("Ctrl+U")
    assert driver.inspection.document["outcome"]["timing"] and not driver.inspection.error
    assert driver.inspection.job.options.overrides == overrides


@pytest.mark.slow
def test_blame_link_applies_fix_and_reduce_writes_a_model(launch, tmp_path):
    driver = launch(save_overflow_model(tmp_path), precision="f16").wait_until_idle()
    page = driver.window.tabs["Checks"].page
    for keys in ("Ctrl+M", "Ctrl+Shift+B"):
        driver.press_keys(keys)
    choose_file(driver, "Ctrl+Shift+M", tmp_path / "small.onnx")
    assert all(text in page.toPlainText() for text in ("No node misuses memory", "overflows f16", "2 of 4 nodes"))
    driver.click_link(page, "Apply the fix")
    assert driver.inspection.job.options.overrides == (Override("matmul_1", "f32"),)
    assert page.toPlainText().startswith("Verified.\nNo independent oracle was used")


def test_shapes_tab_runs_a_shape_sequence(launch):
    driver = launch(ATTENTION, run=False).wait_until_idle()
    driver.click_tab("Shapes")
    QTest.keyClicks(driver.window.tabs["Shapes"].runs_field, "sequence=1; batch=2 sequence=5\r")
    driver.wait_until_idle()
    assert "batch=2, sequence=5: " in driver.window.tabs["Shapes"].page.toPlainText()
