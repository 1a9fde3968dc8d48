"""Captures, exports and comparisons, from the command line and in the window."""

import json
import os
import subprocess
import sys

import onnx
import pytest
from PySide6.QtWidgets import QDialogButtonBox, QFileDialog

from inspector.window_driver import ATTENTION, DETECTOR, wait_until
from reports.runtime_samples import write_runtime_graph
from reports.samples import CAPTURE, insert_relu, shuffle_node_names
from stridescope.reports import load
from stridescope_inspector.views.comparison_window import ComparisonWindow
from stridescope_inspector.views.export_dialog import ExportDialog


def save_as(driver, path):
    dialog = next(child for child in driver.window.findChildren(QFileDialog) if child.isVisible())
    dialog.fileSelected.emit(str(path))
    dialog.close()
    driver.wait_until_idle()
    assert driver.inspection.error is None


def test_a_capture_is_exported_with_neither_qt_nor_opencl(tmp_path):
    for name in ("PySide6", "pyopencl"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not on this machine')")
    argv = [sys.executable, "-m", "stridescope_inspector", "report", CAPTURE, "-o", tmp_path / "r.html"]
    subprocess.run([*argv, "--pass", "lower"], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True, timeout=60)
    assert "after the pass lower" in (tmp_path / "r.html").read_text()


def test_diff_fails_only_above_a_threshold(command, tmp_path):
    argv = "diff", DETECTOR, "--no-run", "--b-policy", "copy"
    status, stdout, _ = command(*argv, "--max-new-copies", "0", "--json", "-o", tmp_path / "diff.md")
    assert (status, "Crop" in [entry["op"] for entry in json.loads(stdout)["changed"]]) == (1, True)
    assert "FAILED" in (tmp_path / "diff.md").read_text()
    status, stdout, _ = command("diff", CAPTURE, CAPTURE, "--max-slowdown", "0%", "--max-memory-growth", "0")
    assert (status, stdout.splitlines()[-1]) == (0, "No change in structure.")


USAGE_ERRORS = {
    "running a capture": (["bench", CAPTURE], "needs the model itself"),
    "output overwrites input": (["report", CAPTURE, "-o", CAPTURE], "it is an input"),
    "partial capture": (["report", DETECTOR, "-o", "c.stridescope", "--pass", "lower"], "every pass"),
    "tensors in a table": (["report", DETECTOR, "-o", "c.csv", "--tensors"], "require a capture"),
    "no such pass": (["report", CAPTURE, "--pass", "nope"], "choose from import"),
    "no such capture": (["diff", "gone.stridescope", CAPTURE], "cannot read gone.stridescope"),
    "a negative limit": (["diff", CAPTURE, "--max-slowdown=-1"], "a non-negative percentage"),
}


@pytest.mark.parametrize(("argv", "expected_message"), USAGE_ERRORS.values(), ids=USAGE_ERRORS.keys())
def test_usage_error_prints_one_line(argv, expected_message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, stderr = command(*argv)
    assert (status, stderr.count("\n"), expected_message in stderr, list(tmp_path.iterdir())) == (2, 1, True, [])


@pytest.mark.slow
def test_capture_saved_from_window_matches_the_live_model(detector, launch, tmp_path):
    conv = detector.find_node("Conv")["id"]
    detector.click_node(conv)
    detector.press_keys("Ctrl+Alt+C")
    dialog = detector.window.findChild(ExportDialog)
    dialog.checkboxes["selected"].click()
    dialog.findChild(QDialogButtonBox).button(QDialogButtonBox.StandardButton.Ok).click()
    save_as(detector, tmp_path / "c.stridescope")

    capture_driver = launch(str(tmp_path / "c.stridescope")).wait_until_idle()
    assert capture_driver.inspection.document["outcome"] == detector.inspection.document["outcome"]
    capture_driver.click_node(conv)
    capture_driver.click_tab("Kernel")
    assert "kernel" in capture_driver.window.tabs["Kernel"].editor.toPlainText()
    capture_driver.click_tab("Values")
    assert capture_driver.window.values.tensor_slice["shape"] == [1, 32, 40, 40]
    assert not any(capture_driver.window.commands[name].isEnabled() for name in ("run", "step", "verify", "inputs"))
    capture_driver.click_tab("Details")
    for driver in (detector, capture_driver):
        driver.press_keys("{")
        driver.press_keys("]")
        driver.press_keys("]")
    assert capture_driver.details_text == detector.details_text
    assert capture_driver.selection.stage_diff.rows == detector.selection.stage_diff.rows

    capture_driver.window.tabs["Nodes"].filter_field.setText("^Crop")
    capture_driver.press_keys("Ctrl+Alt+S")
    save_as(capture_driver, tmp_path / "crops.json")
    report = load(tmp_path / "crops.json").report()
    assert ([node["op"] for node in report["nodes"]], report["passes"][-1]["name"]) == (["Crop"] * 2, "lower")

    capture_driver.inspection.open_source(str(write_runtime_graph(tmp_path / "run.xml")))
    capture_driver.wait_until_idle().click_node("crop_2")
    assert "unknown" in capture_driver.details_text
    for title in capture_driver.window.tabs:
        capture_driver.click_tab(title)
    (tmp_path / "bad.stridescope").write_bytes(CAPTURE.read_bytes()[:5000])
    capture_driver.inspection.open_source(str(tmp_path / "bad.stridescope"))
    assert ("corrupt" in capture_driver.wait_until_idle().inspection.error, capture_driver.selection.selected_id) == (
        True,
        "crop_2",
    )


@pytest.mark.slow
def test_comparison_window_links_both_models(launch, tmp_path):
    model = onnx.load(ATTENTION)
    insert_relu(model, 2)
    onnx.save(shuffle_node_names(model), tmp_path / "edited.onnx")
    driver = launch(ATTENTION, run=False).wait_until_idle()
    driver.window.export_actions.open_comparison(str(tmp_path / "edited.onnx"))
    comparison_window = driver.window.findChild(ComparisonWindow)
    comparison = comparison_window.comparison
    wait_until(lambda: comparison.record and not comparison.is_waiting)
    assert comparison_window.table.caption.text().startswith("Nodes: 1 added.")
    driver.click_cell(comparison_window.table, 0)
    assert comparison.selections[1].selected_id == "relu_3"
    assert (
        comparison_window.canvases[1].scene_painter.appearance.get_change(
            comparison.explorers[1].primary.find_box("relu_3")
        )
        == "added"
    )

    left, right = (explorer.primary for explorer in comparison.explorers)
    comparison.explorers[0].expand_all()
    wait_until(lambda: not comparison.is_waiting)
    left.center_on(*left.scene.get_center(left.find_box("softmax_12")))
    driver.click_widget(comparison_window.canvases[0], driver.locate_node("softmax_12", left))
    wait_until(lambda: not comparison.is_waiting)
    assert comparison.selections[1].selected_id == "softmax_13"
    assert driver.locate_node("softmax_13", right) == driver.locate_node("softmax_12", left)
    driver.window.close()
    assert [inspection.workers.engine.pid for inspection in comparison.inspections] == [None, None]
