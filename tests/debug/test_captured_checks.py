"""A capture keeps the debugger's results and the overrides."""

import numpy as np
import pytest

from debug.faults import DETECTOR, KERNEL_FAULTS, create_debugger
from stridescope import Override
from stridescope.overrides import read_overrides
from stridescope.reports.recording import CaptureOptions
from stridescope_inspector.models.export import export_document


@pytest.mark.slow
def test_capture_of_a_failed_verification(launch, tmp_path):
    overrides, path = (Override("concat_18", "no-in-place"),), tmp_path / "failed.stridescope"
    source = KERNEL_FAULTS["wrong arithmetic"](create_debugger(DETECTOR, overrides=overrides).kernel_source("conv_4"))
    driver = launch(DETECTOR, run=False, overrides=overrides, kernels=(("conv_4", source),)).wait_until_idle()
    window = driver.window
    driver.press_keys("F12")
    expected_errors = driver.inspection.verification["nodes"]
    capture_options = CaptureOptions(nodes=("conv_4",))
    export_document(driver.inspection, path, lambda: None, None, capture_options, window.debugger.check_results)
    driver.wait_until_idle()
    window.open_file(str(path))
    driver.wait_until_idle()

    assert (driver.inspection.is_recording, driver.selection.snapshot.node_errors) == (True, expected_errors)
    driver.explorer.expand_all()
    driver.selection.select_node("conv_4")
    driver.wait_until_idle()
    assert driver.canvas.scene_painter.appearance.get_card(driver.graph.find_box("conv_4")).badge == "wrong"
    assert "First bad node" in window.tabs["Checks"].page.toPlainText()
    window.show_tab("What if")
    assert "forbid in-place at" in window.tabs["What if"].page.toPlainText()
    assert "edited kernel at" in window.tabs["What if"].page.toPlainText()
    assert window.commands["save overrides"].isEnabled()
    window.experiments.save_overrides(str(tmp_path / "overrides.json"))
    assert read_overrides(tmp_path / "overrides.json") == overrides

    window.show_tab("Values")
    driver.wait_until_idle()
    assert window.commands["save value"].isEnabled()
    window.values.save_tensor(str(tmp_path / "value.npy"))
    driver.wait_until_idle()
    assert np.load(tmp_path / "value.npy").shape == tuple(window.values.tensor_slice["shape"])
