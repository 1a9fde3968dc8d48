"""The analysis through the command line, the reports and the window."""

import csv
import json
import shutil
from contextlib import closing
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from PySide6.QtCore import QPointF

from accuracy.samples import generate_images, save_model
from inspector.window_driver import wait_until
from reports.browser_driver import Browser
from reports.samples import HOSTILE
from stridescope import reports
from stridescope_inspector.models.appearance import build_appearance
from stridescope_inspector.views.accuracy_dialogs import AccuracyDialog, FixDialog

SCHEMA_PATH = Path(__file__).parents[2] / "docs" / "report.schema.json"


@pytest.fixture
def corrupt_path(quantize_cnn):
    return quantize_cnn(scale_factors={"c2": 0.1})


@pytest.fixture
def sample_directory(tmp_path):
    (directory := tmp_path / "samples").mkdir()
    for index in range(2):
        np.savez(directory / f"{index}.npz", **generate_images())
    return directory


@pytest.fixture
def run_accuracy(command, cnn_path, corrupt_path, sample_directory):
    def run_command(*arguments):
        return command(
            "accuracy", cnn_path, corrupt_path, "--inputs", sample_directory, "--device", "reference", *arguments
        )

    return run_command


@pytest.mark.slow
def test_the_command_writes_the_model_and_every_report(run_accuracy, tmp_path):
    paths = [tmp_path / f"out{suffix}" for suffix in (".onnx", ".json", ".csv", ".html", ".stridescope")]
    status, output, errors = run_accuracy("--min-sqnr", "25", *(item for path in paths for item in ("-o", path)))
    assert (status, errors) == (0, "")
    assert "of the values are clipped" in output and "nodes_to_exclude=['conv2']" in output
    assert f"Wrote {paths[0]}, with 1 of 4 layers in float." in " ".join(output.split())
    report = json.loads(paths[1].read_text())
    jsonschema.validate(report, json.loads(SCHEMA_PATH.read_text()))
    assert report["accuracy"]["sensitivity"][0]["node"] == "conv2"
    assert (
        reports.load(paths[1]).report()["accuracy"] == reports.load(paths[4]).report()["accuracy"] == report["accuracy"]
    )
    rows = {(row["kind"], row["name"]): row for row in csv.DictReader(paths[2].read_text("utf-8-sig").splitlines())}
    assert (
        rows["tensor", "c2"]["finding"].startswith("clipping")
        and float(rows["tensor", "c2"]["quantizer_clipped_share"]) > 0.3
    )
    assert (rows["layer", "conv2"]["is_in_float"], rows["layer", "conv1"]["is_in_float"]) == ("true", "false")
    assert 'id="sqnr-plot"' in paths[3].read_text("utf-8")


@pytest.mark.slow
def test_the_minimum_sqnr_is_a_gate(run_accuracy):
    status, output, _ = run_accuracy("--min-sqnr", "25", "--json")
    report = json.loads(output)
    assert (status, report["passed"], report["sensitivity"]) == (1, False, None)
    assert report["outputs"][0].keys() >= {"name", "sqnr_db", "cosine", "max_abs_error"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-o", "out.onnx"], "needs --min-sqnr"),
        (["--min-sqnr", "nan"], "expected a number of dB"),
        (["-o", "out.txt"], "must end in"),
    ],
)
def test_invalid_arguments_give_one_line(command, arguments, expected_message):
    status, output, errors = command("accuracy", "a.onnx", "b.onnx", *arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1) and expected_message in errors


def compare_in_window(driver, other_path, sample_directory):
    driver.click_tab("Accuracy")
    tab = driver.window.tabs["Accuracy"]
    driver.click_widget(tab.compare_button)
    dialog = driver.window.findChild(AccuracyDialog)
    dialog.model_field.setText(str(other_path))
    dialog.samples_field.setText(str(sample_directory))
    dialog.start_comparison()
    driver.wait_until_idle()
    assert driver.inspection.error is None
    return tab


@pytest.mark.slow
@pytest.mark.parametrize("subject", ["candidate", "reference"])
def test_the_window_finds_and_fixes_the_layer(launch, cnn_path, corrupt_path, sample_directory, tmp_path, subject):
    paths = [corrupt_path, cnn_path] if subject == "candidate" else [cnn_path, corrupt_path]
    driver = launch(str(paths[0]), device="reference").wait_until_idle()
    tab, error_tab = compare_in_window(driver, paths[1], sample_directory), driver.window.tabs["Error"]
    assert (driver.window.accuracy.report["subject"], tab.table_box.currentText()) == (subject, "Causes")
    driver.click_cell(tab, 0)
    driver.click_tab("Error")
    assert error_tab.tensor_box.currentText() == "c2" and "are clipped" in error_tab.details.text()
    scheme, node = build_appearance(driver.graph, driver.explorer).color_scheme, driver.selection.selected_node
    assert (scheme.get_node_color(node), "< 10 dB") in scheme.legend and scheme.format_metric(node).endswith("dB")

    wait_until(lambda: tab.plot_tab.plot and tab.plot_tab.plot.marks)
    plot = tab.plot_tab.plot
    mark = next(mark for mark in reversed(plot.marks) if mark.description.endswith(": y"))
    driver.wait_until_idle()
    position = plot.widget.mapFromScene(plot.plot.getViewBox().mapViewToScene(QPointF(mark.left, mark.top)))
    driver.click_widget(plot.widget.viewport(), position)
    assert error_tab.tensor_box.findText("y") >= 0

    driver.click_widget(tab.rank_button)
    assert tab.table.format_cell(0, 0) == "conv2"
    tab.target_box.setValue(25)
    tab.fix_model(str(tmp_path / "fixed.onnx"))
    driver.wait_until_idle()
    assert "with 1 of 4 layers in float" in driver.window.findChild(FixDialog).summary.text()
    onnx.checker.check_model(tmp_path / "fixed.onnx")


@pytest.mark.slow
def test_a_capture_keeps_the_analysis(launch, run_accuracy, command, tmp_path):
    assert run_accuracy("--sensitivity", "-o", tmp_path / "out.stridescope")[0] == 0
    driver = launch(str(tmp_path / "out.stridescope")).wait_until_idle()
    driver.click_tab("Accuracy")
    tab = driver.window.tabs["Accuracy"]
    assert tab.table.format_cell(0, 0) == "conv2" and not tab.fix_button.isEnabled()
    assert command("report", tmp_path / "out.stridescope", "-o", tmp_path / "nodes.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "nodes.csv").read_text("utf-8-sig").splitlines()))
    assert max(rows, key=lambda row: float(row["sqnr_gain_db"] or 0))["name"] == "conv2"


@pytest.mark.slow
def test_the_html_plot_is_linked_and_names_stay_text(command, cnn_path, corrupt_path, tmp_path):
    for path in (cnn_path, corrupt_path):
        model = onnx.load(path)
        for node in model.graph.node:
            node.name = HOSTILE if node.name == "conv2" else node.name
            for names in (node.input, node.output):
                names[:] = [HOSTILE if name == "c2" else name for name in names]
        save_model(model, path)
    page_path = tmp_path / "out.html"
    assert (
        command("accuracy", cnn_path, corrupt_path, "--device", "reference", "--sensitivity", "-o", page_path)[0] == 0
    )
    assert shutil.which("chromium"), "install chromium"
    with closing(Browser(tmp_path / "profile")) as browser:
        browser.open_page(page_path)
        browser.click_element("#sqnr-plot [fill*=orange][data-node=conv_3]")
        assert browser.wait_until("document.querySelectorAll('#details svg.chart').length") >= 2
        assert "are clipped" in browser.evaluate_script("document.getElementById('details').textContent")
        assert browser.evaluate_script("document.querySelector('#sqnr-plot .selected').dataset.node") == "conv_3"
        assert browser.evaluate_script("document.getElementById('planted')") is None
        browser.open_page(page_path, width=420)
        assert browser.evaluate_script("document.documentElement.scrollWidth <= innerWidth")
        assert browser.get_events("Runtime.exceptionThrown") == []
