"""The file's header, initializers, op schemas and subgraphs, in the window and on the command line."""

import json
import math

import numpy as np
import onnx
import pytest
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QFileDialog

from inspector.window_driver import CNN, LEFT_BUTTON, NO_MODIFIER
from stridescope.debug.slices import compute_statistics
from stridescope.model_file import ModelFile
from stridescope_inspector.service.op_documentation import render_op_documentation
from stridescope_inspector.views.tensor_plots import Histogram
from support import import_onnxruntime

UNKNOWN_OP_MODEL = """
<ir_version: 10, opset_import: ["": 11, "custom": 3], producer_name: "maker", metadata_props: ["note": "<b>raw</b>"]>
g (float[batch, 2] x, bool c) => (y, float[3] z, a) <float[2] bias = {-1, 3}> {
    [shift] a = Add(x, bias)
    [normalize] b = Softmax(a)
    y = custom.Mystery(b)
    z = If(c) <
        then_branch = t () => (p) <float[3] inner = {5, 6, 7}> { p = Identity(inner) },
        else_branch = e () => (q) { q = Constant<value = float[3] {0, 0, 0}>() }>
}"""


@pytest.fixture
def model_path(tmp_path):
    onnx.save(onnx.parser.parse_model(UNKNOWN_OP_MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_window_shows_a_model_with_an_unknown_op(launch, model_path, tmp_path):
    driver = launch(str(model_path), device="reference").wait_until_idle()
    window, selection = driver.window, driver.selection
    assert "Mystery" in window.notice_banner.message.text()
    selection.select_node("add_0")
    for keys in ("Ctrl+Shift+I", "Ctrl+Alt+W"):
        driver.press_keys(keys)
    header_text, table = driver.details_text, window.tabs["Weights"]
    for expected in (
        "maker",
        "ai.onnx 11, custom 3",
        "x f32 batch×2",
        "z f32 3",
        "a f32 batch×2, inferred",
        "<b>raw</b>",
    ):
        assert expected in header_text
    assert table.table.format_tsv([0, 1]).splitlines()[1:] == [
        "bias\tf32\t2\t8 B\t'-1\t3\t1\t2\t0.0%\t0",
        "inner\tf32\t3\t12 B\t5\t7\t6\t0.8165\t0.0%\t0",
    ]
    driver.click_cell(table, 1)
    position = table.view.visualRect(table.model.index(1, 0)).center()
    QTest.mouseDClick(table.view.viewport(), LEFT_BUTTON, NO_MODIFIER, position)
    driver.wait_until_idle()
    assert window.values.tensor_slice["values"].tolist() == [[5, 6, 7]]
    assert window.commands["save value"].isEnabled()
    window.values.save_tensor(str(tmp_path / "inner.npy"))
    driver.wait_until_idle()
    assert np.load(tmp_path / "inner.npy").tolist() == [5, 6, 7]

    selection.select_node("softmax_1")
    driver.press_keys("Shift+F1")
    assert "ai.onnx version 11" in window.tabs["Docs"].page.toPlainText()
    assert "axis int, default 1" in window.tabs["Docs"].page.toPlainText()

    selection.select_nodes(["add_0", "softmax_1"])
    driver.press_keys("Ctrl+Shift+X")
    window.findChild(QFileDialog).fileSelected.emit(str(tmp_path / "part.onnx"))
    driver.wait_until_idle()
    assert [node.name for node in onnx.load(tmp_path / "part.onnx").graph.node] == ["shift", "normalize"]
    assert "part.inputs.npz: 2 nodes, 1 input, 2 outputs" in window.statusBar().currentMessage()


@pytest.mark.slow
def test_folded_weight_is_read_as_stored(launch, command, tmp_path):
    file = ModelFile(CNN)
    name = next(node.input[1] for node in onnx.load(CNN).graph.node if node.op_type == "BatchNormalization")
    expected = file.read_initializer(name)
    driver = launch(CNN, run=False, device="reference").wait_until_idle()
    assert name not in {node["name"] for node in driver.selection.snapshot.nodes.values()}
    driver.selection.select_node(driver.find_node("Conv")["id"])
    driver.click_link(driver.window.tabs["Details"].page, name)
    np.testing.assert_array_equal(driver.window.values.tensor_slice["values"], [expected])
    assert command("value", CNN, name, "--device", "reference", "-o", tmp_path / "scale.npy")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "scale.npy"), expected)


@pytest.mark.slow
def test_commands_need_no_compilation(command, model_path, tmp_path):
    status, stdout, _ = command("info", model_path, "--json", "--statistics")
    record = json.loads(stdout)
    assert (status, record["producer"], record["initializers"][0]["statistics"]["high"]) == (0, "maker", 3)
    assert "y: not declared" in command("info", model_path)[1]
    command("report", CNN, "--device", "reference", "--no-run", "-o", tmp_path / "cnn.stridescope")
    assert "graph name: withheld" in command("info", tmp_path / "cnn.stridescope")[1]
    assert "min -1, max 3" in command("value", model_path, "bias")[1]
    arguments = ("--from", "a", "--to", "b", "--dim", "batch=5", "-o", tmp_path / "part.onnx")
    status, stdout, stderr = command("extract", model_path, *arguments)
    assert (status, "a: f32 batch×2" in stdout, "from random inputs" in stdout, stderr) == (0, True, True, "")
    assert np.load(tmp_path / "part.inputs.npz")["a"].shape == (5, 2)


@pytest.mark.parametrize(
    ("op_title", "opsets", "expected"),
    [
        ("Softmax", {"ai.onnx": 13}, "default -1"),
        ("ai.onnx.ml.Scaler", {"ai.onnx.ml": 1}, "offset"),
        ("custom.Mystery", {"custom": 1}, "schema for this op"),
        ("MaxPool", {"openvino": 8}, "dilations"),
    ],
)
def test_op_documentation(op_title, opsets, expected):
    assert expected in render_op_documentation(op_title, opsets)


def test_contrib_op_documentation_comes_from_onnxruntime():
    import_onnxruntime()
    assert "block_size" in render_op_documentation("com.microsoft.MatMulNBits", {"com.microsoft": 1})


def test_histogram_has_axes_unless_it_is_empty(detector):
    histogram = Histogram(detector.window.theme)
    histogram.show_statistics(compute_statistics(np.float32([-1] + [3] * 20)))
    assert histogram.value_ticks == [(0, "-1"), (1, "3"), (0.25, "0")]
    assert histogram.count_ticks[:3] == [(1, "20"), (0, "0"), (math.log(11) / math.log(21), "10")]
    assert not histogram.grab().isNull()
    histogram.show_statistics(compute_statistics(np.float32([np.nan])))
    assert histogram.value_ticks == histogram.count_ticks == []
