"""Shortcuts of disabled commands, and the text of legends, plots and file dialogs."""

from PySide6.QtGui import QKeySequence
from PySide6.QtTest import QTest

from inspector.window_driver import ATTENTION, wait_until
from stridescope.importers.registry import FORMATS
from stridescope_inspector.models.coloring import build_category_legend
from stridescope_inspector.views.file_dialogs import MODEL_FILTER


def test_shortcuts_during_a_task_run_after_it(detector):
    window = detector.window
    detector.press_keys("Shift+F10")
    assert window.statusBar().currentMessage() == "Step back is not available now"
    for _ in range(3):
        QTest.keySequence(detector.canvas, QKeySequence("F10"))
    assert window.statusBar().currentMessage() == "Queued until the engine is idle: Step, Step"
    positions = []
    window.debugger.execution_changed.connect(record := lambda: positions.append(window.debugger.execution_state))
    wait_until(lambda: len(positions) == 3)
    window.debugger.execution_changed.disconnect(record)
    assert positions[0]["steps"] < positions[1]["steps"] < positions[2]["steps"]
    window.debugger.restart_execution()


def test_cancel_discards_queued_shortcuts_and_empty_plots_have_no_axes(launch):
    driver = launch(ATTENTION, run=False, device="reference").wait_until_idle()
    driver.window.show_tab("Timeline")
    wait_until(lambda: driver.window.tabs["Timeline"].plot)
    driver.press_keys("Esc")
    plot = driver.window.tabs["Timeline"].plot.plot
    assert not (plot.getAxis("left").isVisible() or plot.getAxis("bottom").isVisible())
    for keys in ("F12", "F10", "Shift+F5"):
        QTest.keySequence(driver.canvas, QKeySequence(keys))
    driver.wait_until_idle()
    assert driver.window.statusBar().currentMessage() == "Not run: Step"
    assert driver.window.debugger.execution_state is None


def test_legend_uses_american_spelling():
    assert [label for _, label in build_category_legend({"normalise", "pool"})] == ["pool", "normalize"]


def test_open_dialog_lists_the_suffixes_of_every_format():
    expected = {f"*{suffix}" for model_format in FORMATS for suffix in model_format.suffixes} | {"*.stridescope"}
    assert expected <= set(MODEL_FILTER.partition("(")[2].rstrip(")").split())
