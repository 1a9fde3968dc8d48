"""The file's layer names precede node ids, in tables, panels, reasons and reports."""

import onnx
import pytest

from stridescope.reports.layer_names import LayerNames
from stridescope_inspector.models import markup

NAMES = LayerNames({"conv_1": "/stem/Conv", "split_2.1": "<b>", "add_3": "conv_1"})
MODEL = """<ir_version: 10, opset_import: ["": 21]> g (float[1, 4, 3, 3] x) => (y) {
    [activation] a = Relu(x)
    [halves] left, right = Split<axis = 1, num_outputs = 2>(a)
    [joined] y = Concat<axis = 1>(right, left)
}"""


@pytest.fixture
def model_path(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("conv_1 reads split_2.1.", "/stem/Conv (conv_1) reads <b> (split_2.1)."),
        ("add_3, then add_3", "conv_1 (add_3), then add_3"),
        ("tensor 'conv_1' in out/conv_1, conv_10, --kernel conv_1=a.cl", None),
        ("node '/stem/Conv' (conv_1) cannot run", None),
    ],
)
def test_ids_in_a_sentence_get_their_names(text, expected):
    assert NAMES.expand_ids(text) == (expected or text)


def test_names_stay_text_and_other_text_is_unchanged():
    html = markup.render_link("node", "split_2.1") + markup.render_reason("split_2.1 < 2") + markup.render_text("add_3")
    assert markup.insert_layer_names(html, NAMES).endswith(
        '&lt;b&gt;</a> <span class="muted">split_2.1</span>&lt;b&gt; (split_2.1) &lt; 2add_3'
    )


def test_window_shows_names_first(launch, model_path):
    driver = launch(model_path, run=False, device="reference").wait_until_idle()
    tabs = driver.window.tabs
    assert tabs["Nodes"].table.format_tsv([1]).splitlines()[1].startswith("activation\trelu_0\tRelu\tf32\t1×4×3×3")
    driver.selection.select_node("split_1.0")
    panel = driver.window.node_panel
    assert (panel.name_label.text(), panel.op_label.text()) == ("halves", "Crop · split_1.0")
    assert ("activation relu_0" in driver.details_text, "joined concat_2" in driver.details_text) == (True, True)


@pytest.mark.slow
def test_terminal_and_markdown_show_names_first(command, model_path, tmp_path):
    _, stdout, _ = command("report", model_path, "--device", "reference", "--no-run")
    assert ["activation", "relu_0", "Relu", "f32"] in [line.split()[:4] for line in stdout.splitlines()]
    assert command("value", model_path, "relu_0", "--device", "reference")[1].startswith("activation (relu_0): float32")
    command("report", model_path, "--device", "reference", "--no-run", "-o", tmp_path / "report.md")
    assert "| activation (relu_0) | host |" in (tmp_path / "report.md").read_text("utf-8")
