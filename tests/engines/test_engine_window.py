"""Another engine in the window."""

import pytest

from inspector.window_driver import DETECTOR, WindowDriver, wait_until
from stridescope.overrides import Override
from support import import_onnxruntime


@pytest.fixture
def driver(qtbot):
    import_onnxruntime()
    window_driver = WindowDriver(DETECTOR, engine="onnxruntime").wait_until_idle()
    assert window_driver.inspection.error is None
    yield window_driver
    window_driver.close()


def list_stage_names(driver):
    return [stage["name"] for stage in driver.selection.stages]


def find_fused_node(driver):
    return next(node for node in driver.selection.snapshot.nodes.values() if node["op"] == "QuickGelu")


def test_passes_follow_the_timed_graph_and_can_be_disabled(driver):
    inspection, fused_node = driver.inspection, find_fused_node(driver)
    assert inspection.document["engine"]["name"] == "onnxruntime"
    assert inspection.document["outcome"]["timing"]["latency_ms"] > 0
    stage_index = list_stage_names(driver).index("QuickGeluFusion")
    driver.selection.set_stage(stage_index)
    assert fused_node["id"] in [node["id"] for node in driver.selection.stages[stage_index]["added"]]

    driver.press_keys("Ctrl+T")
    assert inspection.job.options.disabled_passes == ("QuickGeluFusion",)
    final_nodes = driver.selection.get_graph(driver.selection.last_index)
    assert "QuickGelu" not in {node["op"] for node in final_nodes.values()}


@pytest.mark.slow
def test_panels_show_what_the_engine_exposes(driver):
    window = driver.window
    driver.selection.select_node(find_fused_node(driver)["id"])
    driver.wait_until_idle()
    assert "Sigmoid" in driver.details_text.partition("source nodes")[2]
    driver.click_tab("Values")
    assert window.values.tensor_slice["statistics"]["count"] > 0
    driver.click_tab("Memory")
    wait_until(lambda: window.tabs["Memory"].plot and window.tabs["Memory"].plot.marks)
    assert "as the engine reports it" in window.tabs["Memory"].plot.caption.text()
    assert not window.commands["step"].isEnabled()
    assert window.toolbar.level_box.isVisible()
    assert not window.toolbar.policy_box.isVisible()


@pytest.mark.slow
def test_what_if_measures_a_level_and_a_forbidden_fusion(driver):
    experiments, page = driver.window.experiments, driver.window.tabs["What if"].page
    fused_node = find_fused_node(driver)
    driver.selection.select_node(fused_node["id"])
    driver.click_tab("What if")
    driver.click_link(page, "fusion")
    assert experiments.current_edits.overrides == (Override(fused_node["origin"][0], "no-fusion"),)
    assert fused_node["id"] not in driver.selection.snapshot.nodes

    driver.click_link(page, "disabled")
    assert driver.inspection.job.options.optimization_level == "disabled"
    assert experiments.result.after["kernel_launches"] > 0
    assert experiments.result.after["verification"]["ok"]
    driver.press_keys("Ctrl+Z")
    assert driver.inspection.job.options.optimization_level == "all"

    driver.select_item(driver.window.toolbar.engine_box, "Stridescope")
    assert driver.window.unsaved_changes.prompt is not None
    assert driver.window.toolbar.engine_box.currentText() == "ONNX Runtime"


@pytest.mark.slow
def test_the_chooser_switches_engines(driver):
    driver.select_item(driver.window.toolbar.engine_box, "Stridescope")
    assert driver.inspection.document["engine"]["name"] == "opencl"
    assert "select-kernels" in list_stage_names(driver)
    assert driver.window.commands["step"].isEnabled()
