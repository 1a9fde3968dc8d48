"""Other engines' saved files and the side-by-side comparison, through the command line and the window."""

import json

import onnx
import pytest
from PySide6.QtWidgets import QFileDialog

from inspector.window_driver import DETECTOR, wait_until
from reports.tensorrt_samples import SOURCE_MODEL, STEM, TIMES_MS, write_layer_info, write_profile
from stridescope.options import Options
from stridescope.reports import load
from stridescope_inspector.models.comparison import ComparisonModel
from stridescope_inspector.views.comparison_window import ComparisonWindow
from stridescope_inspector.worker.job import Job
from support import import_onnxruntime, import_openvino


def choose_file(window, path):
    dialog = next(dialog for dialog in window.findChildren(QFileDialog) if dialog.isVisible())
    dialog.fileSelected.emit(str(path))
    dialog.close()


def wait_for_comparison(window):
    wait_until(lambda: window.comparison.record and not window.comparison.is_waiting)
    return window.comparison


def test_report_takes_a_profile_and_never_overwrites_it(command, tmp_path):
    layers, profile = write_layer_info(tmp_path), write_profile(tmp_path)
    assert command("report", layers, "--profile", profile, "-o", tmp_path / "run.stridescope")[0] == 0
    assert load(tmp_path / "run.stridescope").report() == load(layers, profile).report()
    for arguments in (("--profile", profile, "-o", profile), ("--profile", tmp_path / "absent.json")):
        status, stdout, stderr = command("report", layers, *arguments)
        assert (status, stdout, stderr.count("\n")) == (2, "", 1)


@pytest.mark.slow
def test_diff_takes_an_engine_or_a_profile_for_each_side(command, tmp_path):
    import_onnxruntime()
    difference = json.loads(command("diff", DETECTOR, "--policy", "openvino", "--b-engine", "onnxruntime", "--json")[1])
    assert [difference[key]["engine"]["name"] for key in "ab"] == ["opencl", "onnxruntime"]
    assert difference["alignment"][0]["difference_us"]
    layers, profile = write_layer_info(tmp_path), write_profile(tmp_path)
    (tmp_path / "b").mkdir()
    slower_profile = write_profile(tmp_path / "b", (TIMES_MS | {STEM: 0.15}).items())
    _, stdout, _ = command("diff", layers, "--profile", profile, "--b-profile", slower_profile, "--json")
    assert [row["difference_us"] for row in json.loads(stdout)["alignment"][:2]] == [100, 0]
    assert "--b-engine needs a model" in command("diff", layers, "--b-engine", "openvino")[2]


@pytest.mark.slow
@pytest.mark.parametrize("has_details", [True, False])
def test_window_adds_a_profile_and_every_panel_accepts_unknown_fields(launch, has_details, tmp_path):
    layers = write_layer_info(tmp_path, None if has_details else {"Layers": list(TIMES_MS)})
    driver = launch(str(layers)).wait_until_idle()
    for times_ms, expected_time_us in (([("other", 1.0)], None), (None, 50)):
        driver.press_keys("Ctrl+Alt+J")
        choose_file(driver.window, write_profile(tmp_path, times_ms))
        driver.wait_until_idle()
        node = next(node for node in driver.selection.snapshot.nodes.values() if node["name"] == STEM)
        assert node["time_us"] == expected_time_us
        assert bool(driver.inspection.error) == (expected_time_us is None)
        driver.selection.select_node(node["id"])
        for title in driver.window.tabs:
            driver.click_tab(title)
            driver.window.grab()


@pytest.mark.slow
def test_comparison_window_aligns_a_model_with_a_saved_run(launch, tmp_path):
    onnx.save(onnx.parser.parse_model(SOURCE_MODEL), tmp_path / "block.onnx")
    driver = launch(str(tmp_path / "block.onnx"), run=False).wait_until_idle()
    driver.window.export_actions.open_comparison(str(write_layer_info(tmp_path)))
    window = driver.window.findChild(ComparisonWindow)
    wait_for_comparison(window)
    assert [header.profile_button.isVisible() for header in window.headers] == [False, True]
    driver.click_widget(window.headers[1].profile_button)
    choose_file(window, write_profile(tmp_path))
    rows = wait_for_comparison(window).aligned_rows
    assert [row["b"]["time_us"] for row in rows if row["name"] == "/stem/Conv"] == [50]
    assert not window.alignment_table.view.horizontalHeader().stretchLastSection()


@pytest.mark.slow
def test_comparison_window_switches_engines_and_links_rows_with_graphs(launch):
    import_onnxruntime()
    import_openvino()
    driver = launch(DETECTOR).wait_until_idle()
    driver.press_keys("Ctrl+Alt+E")
    window = driver.window.findChild(ComparisonWindow)
    table = window.alignment_table
    for side, title, expected_engines in (
        (None, "", ["opencl", "onnxruntime"]),
        (0, "OpenVINO", ["openvino", "onnxruntime"]),
    ):
        if title:
            driver.select_item(window.headers[side].engine_box, title)
        comparison = wait_for_comparison(window)
        assert [comparison.record[key]["engine"]["name"] for key in "ab"] == expected_engines
        assert table.isVisible()
        driver.click_cell(table, 1)
        expected_ids = [{node["id"] for node in table.table.rows[1][key]["nodes"]} for key in "ab"]
        assert [selection.selected_ids for selection in comparison.selections] == expected_ids
        comparison.selections[1].select_node(table.table.rows[2]["b"]["nodes"][-1]["id"])
        assert table.view.currentIndex().row() == 2
        assert comparison.selections[0].selected_ids == {node["id"] for node in table.table.rows[2]["a"]["nodes"]}


@pytest.mark.slow
def test_comparison_recovers_when_a_side_fails_to_load(qtbot):
    import_onnxruntime()
    failing_job = Job(DETECTOR, Options(engine="onnxruntime", device="absent"))
    comparison = ComparisonModel(failing_job, Job(DETECTOR, Options(engine="onnxruntime")))
    qtbot.addWidget(window := ComparisonWindow(comparison, "light"))
    window.show()
    wait_until(lambda: not comparison.is_waiting)
    assert "absent" in window.status.text()
    assert window.headers[0].engine_box.isEnabled()
    comparison.set_engine(0, "opencl")
    assert wait_for_comparison(window).aligned_rows
    assert comparison.error is None
