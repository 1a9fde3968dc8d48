"""The main window: opening files, toolbar options, exports, persistent settings and error recovery."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
from PySide6.QtCore import QMimeData, QPointF, QSettings, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QTextDocument
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QFileDialog, QLineEdit

from inspector.window_driver import ATTENTION, CNN, DETECTOR, LEFT_BUTTON, NO_MODIFIER, wait_until
from stridescope_inspector.models.export import export_document
from stridescope_inspector.views.help import HelpDialog
from stridescope_inspector.views.inputs_dialog import InputsDialog
from stridescope_inspector.worker.requests import ListDevicesRequest


def drop_file(driver, path):
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(path))])
    event_arguments = Qt.DropAction.CopyAction, data, LEFT_BUTTON, NO_MODIFIER
    QApplication.sendEvent(driver.window, QDragEnterEvent(QPointF(5, 5), *event_arguments))
    QApplication.sendEvent(driver.window, QDropEvent(QPointF(5, 5), *event_arguments))
    driver.wait_until_idle()


def find_visible_dialog(driver, dialog_class):
    [dialog] = [child for child in driver.window.findChildren(dialog_class) if child.isVisible()]
    return dialog


def enter_file_name(driver, path):
    field = find_visible_dialog(driver, QFileDialog).findChild(QLineEdit)
    field.setText(str(path))
    QTest.keyClick(field, Qt.Key.Key_Return)
    driver.wait_until_idle()


def test_example_opens_from_start_page_and_accepts_other_input_shapes(launch, tmp_path):
    driver = launch()
    driver.click_widget(driver.window.start_page.example_buttons[1])
    assert driver.inspection.job.source == ATTENTION
    assert (
        f"sequence={driver.inspection.document['outcome']['dims']['sequence']}"
        in driver.window.toolbar.info_label.text()
    )

    driver.press_keys("Ctrl+L")
    dialog = find_visible_dialog(driver, InputsDialog)
    QTest.keyClicks(dialog.dim_fields["sequence"], "seven\r")
    assert "must be a whole number" in dialog.message_label.text()
    dialog.dim_fields["sequence"].clear()
    QTest.keyClicks(dialog.dim_fields["sequence"], "7\r")
    driver.wait_until_idle()
    assert driver.find_node("Crop")["outputs"][0]["shape"][1] == 7

    np.savez(tmp_path / "in.npz", tokens=np.ones((2, 5, 64), np.float32))
    drop_file(driver, tmp_path / "in.npz")
    assert driver.window.toolbar.info_label.text() == "batch=2, sequence=5"
    np.savez(tmp_path / "wrong.npz", tokens=np.ones((2, 5), np.float32))
    drop_file(driver, tmp_path / "wrong.npz")
    assert "tokens" in driver.window.error_banner.message.text()
    assert driver.window.toolbar.info_label.text() == "batch=2, sequence=5"


def test_toolbar_options_recompile_and_keep_the_selection(launch):
    driver = launch(DETECTOR, run=False).wait_until_idle()
    crop = driver.find_node("Crop")["id"]
    driver.click_node(crop)
    driver.select_item(driver.window.toolbar.policy_box, "copy")
    assert (driver.selection.selected_id, driver.selection.selected_node["in_place"]["planned"]) == (crop, "no")
    reference = driver.inspection.requests.query_engine(ListDevicesRequest()).value[-1]
    driver.select_item(driver.window.toolbar.device_box, reference["name"])
    driver.press_keys("F5")
    assert driver.inspection.document["device"] == reference
    assert "on the host" in driver.window.status_bar.summary.text()


def test_invalid_file_keeps_the_current_model(launch, tmp_path):
    driver = launch(CNN, run=False).wait_until_idle()
    document = driver.inspection.document
    (tmp_path / "notes.onnx").write_text("not a model")
    driver.press_keys("Ctrl+O")
    enter_file_name(driver, tmp_path / "notes.onnx")
    assert driver.window.error_banner.isVisible()
    assert "notes.onnx" in driver.window.error_banner.message.text()
    assert driver.inspection.document is document
    driver.click_widget(driver.window.error_banner.dismiss_button)
    assert not driver.window.error_banner.isVisible()


def test_unsupported_model_is_displayed_with_escaped_names(launch, tmp_path):
    model, name = onnx.load(CNN), '<b>x</b> & "y"\n=1'
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.name, relu.op_type = name, "Mystery"
    onnx.save(model, tmp_path / "odd.onnx")
    driver = launch(str(tmp_path / "odd.onnx")).wait_until_idle()
    assert "is missing, because Mystery" in driver.window.notice_banner.message.text()
    node = next(node for node in driver.selection.snapshot.nodes.values() if node["problem"])
    driver.click_node(node["id"])
    appearance, box = driver.canvas.scene_painter.appearance, driver.graph.find_box(node["id"])
    tooltip = QTextDocument()
    tooltip.setHtml(appearance.format_tooltip(box))
    assert appearance.get_card(box).badge == "cannot run"
    assert all('<b>x</b> & "y"\\n=1' in text for text in (tooltip.toPlainText(), driver.details_text))


def test_worker_restarts_after_cancel_or_crash_and_exits_on_quit(launch):
    driver = launch(CNN, run=False)
    engine = driver.inspection.workers.engine
    canceled_process = engine.start().process
    QTest.mouseClick(driver.window.status_bar.cancel_button, LEFT_BUTTON)
    assert canceled_process.wait(10) != 0
    assert not driver.inspection.requests.is_busy

    drop_file(driver, CNN)
    driver.inspection.run_model()
    os.kill(engine.pid, signal.SIGTERM)
    driver.wait_until_idle()
    assert driver.window.error_banner.message.text().startswith("the worker process crashed")
    driver.press_keys("F5")
    assert driver.inspection.document["outcome"]["timing"]
    assert not driver.window.error_banner.isVisible()

    processes = [worker.start().process for worker in (engine, driver.inspection.workers.layout)]
    driver.press_keys("Ctrl+Q")
    assert None not in [process.poll() for process in processes]


def test_a_changed_file_is_reloaded(launch, tmp_path):
    path = shutil.copy(CNN, tmp_path / "model.onnx")
    driver = launch(str(path), run=False).wait_until_idle()
    for example, output in ((DETECTOR, "detections"), (CNN, "probabilities")):
        Path(shutil.copy(example, tmp_path / "draft")).replace(path)
        wait_until(lambda output=output: driver.inspection.document["model"]["outputs"] == [output])
        assert driver.wait_until_idle().inspection.error is None


def test_export_writes_report_but_never_overwrites_the_model(detector, tmp_path):
    for name in ("layout", "layout.json"):
        detector.press_keys("Ctrl+S")
        enter_file_name(detector, tmp_path / name)
    assert "<html" in (tmp_path / "layout.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "layout.json").read_text())["summary"]["latency_ms"] > 0
    export_document(detector.inspection, Path(DETECTOR), lambda: None)
    assert "it is an input" in detector.wait_until_idle().window.error_banner.message.text()


def test_theme_docks_and_recent_files_persist(launch, tmp_path):
    def open_settings():
        return QSettings(str(tmp_path / "settings.ini"), QSettings.Format.IniFormat)

    first = launch(CNN, open_settings(), run=False).wait_until_idle()
    light_lightness = first.canvas.grab().toImage().pixelColor(1, 1).lightness()
    first.press_keys("Alt+Shift+D")
    first.press_keys("F6")
    first.window.close()

    second = launch(None, open_settings(), run=False).wait_until_idle()
    second.click_widget(second.window.start_page.recent_buttons[0])
    assert second.inspection.job.source == CNN
    assert second.canvas.grab().toImage().pixelColor(1, 1).lightness() < 64 < 192 < light_lightness
    assert (second.window.pass_panel.isVisible(), second.window.node_panel.isVisible()) == (False, True)


def test_every_action_has_a_unique_shortcut_listed_in_help(detector):
    actions = detector.window.commands.values()
    keys = [shortcut.toString() for action in actions for shortcut in action.shortcuts()]
    assert all(action.shortcut().toString() for action in actions)
    assert len(keys) == len(set(keys))
    detector.press_keys("F1")
    dialog = find_visible_dialog(detector, HelpDialog)
    assert all(action.text() in dialog.page.toPlainText() for action in actions)
    dialog.close()


def test_the_window_fits_a_small_screen(detector):
    assert detector.window.size().toTuple() == (1366, 768)
    assert detector.window.minimumSizeHint().width() <= 1024
    assert detector.window.tabs["Nodes"].view.horizontalScrollBar().maximum() == 0
    toolbar = detector.window.toolbar
    QTest.keyClicks(toolbar.search_box, "^split$")
    detector.wait_until_idle()
    assert "after import" in toolbar.info_label.text()
    assert toolbar.search_box.isVisible()
