"""Without --weights, no export holds a parameter. Each planted value is searched for in any spelling."""

import json
import re
import zipfile

import numpy as np
import onnx
import pytest

import stridescope
from stridescope import reports
from stridescope.capture_builder import save_capture
from stridescope.document import create_document
from stridescope.messages import apply_message
from stridescope.options import InputSpec, Options
from stridescope.reports.recording import CaptureOptions, Recording, ReportFilter
from stridescope.reports.storage.capture import copy_capture
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection
from stridescope_inspector.cli.main import main
from stridescope_inspector.exports.registry import write_report
from support import import_openvino

# Every planted value starts with the digits 7319, or is rounded to 7.32e+04.
PLANTED = re.compile(rb"(?<![0-9a-f.])(0\.0*)?7\.?319|7\.32e")
HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "custom": 1]>\n'
MODELS = {
    "constants": """g (float[2, 2] x, int32[2] n, bool c) => (y, m)
        <float[2] bias = {0.73191, 0.73192}, float gain = {7.3193}, float[2] large = {73194.0, 1.0},
         int32[2] integer_bias = {73195, 73196}, int64[2] target = {4, 1}, int64[1] flat = {2}> {
        a = Add(x, bias)
        b = Mul(a, gain)
        listed = Constant<value_floats = [0.73197, 0.73198]>()
        whole = Constant<value_float = 73199.0>()
        d = Add(b, listed)
        e = Div(d, whole)
        f = LeakyRelu<alpha = 0.73191>(e)
        g = Mul(f, large)
        h = If(c) <
            then_branch = t () => (p) { k = Constant<value_floats = [0.73192, 0.73193]>() p = Add(g, k) },
            else_branch = u () => (q) <float slope = {0.73194}> { q = PRelu(g, slope) }>
        y = Reshape(h, target)
        reshaped = Reshape(integer_bias, flat)
        m = Add(n, reshaped)
    }""",
    "attention": """g (float[1, 2, 4, 8] q, float[1, 2, 8, 4] k, float[1, 2, 4, 8] v) => (y)
        <float temperature = {0.73195}> {
        s = MatMul(q, k)
        t = Mul(s, temperature)
        p = Softmax<axis = -1>(t)
        y = MatMul(p, v)
    }""",
    "host ops": """g (float[1, 2] x) => (y, z, w) {
        s = ai.onnx.ml.Scaler<offset = [0.73191, 73192.0], scale = [7.3193, 0.73194]>(x)
        y = ai.onnx.ml.LinearRegressor<coefficients = [0.73195, 0.73196], intercepts = [73197.0]>(s)
        z = ai.onnx.ml.SVMRegressor<coefficients = [0.73191, 0.73192], rho = [0.73193], n_supports = 0,
            kernel_params = [0.73194, 0.0, 3.0], kernel_type = "LINEAR">(x)
        w = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
            nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
            nodes_values = [0.73191, 0.0, 0.0], nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
            target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0],
            target_weights = [73192.0, 0.73193]>(x)
    }""",
    "rejected ops": """g (float[2] x) => (y, z) {
        y = custom.Table<entries = [73191, 73192], blob = "73193">(x)
        z = Relu<gain = 0.73194, table = [73195, 73196]>(x)
    }""",
}


def save_model(directory, text):
    onnx.save(onnx.parser.parse_model(HEADER + text), directory / "model.onnx")
    return directory / "model.onnx"


def inspect_model(path, **options):
    session, document = Session.from_source(path, Options(**options), InputSpec()), create_document()
    try:
        for message in stream_inspection(session, run=False):
            apply_message(document, message)
    except stridescope.StridescopeError:
        assert any(node["problem"] for node in document["stages"][-1]["changed"])
    return session, document


def find_planted_values(path):
    if path.suffix == ".stridescope":
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
    else:
        content = path.read_bytes()
    # Measured durations have arbitrary digits.
    content = re.sub(rb'(seconds|_us|_ms|"ts|"dur)[^0-9]{1,12}[0-9.e-]+', b"", content)
    return [content[max(match.start() - 60, 0) : match.end() + 20] for match in PLANTED.finditer(content)]


@pytest.mark.parametrize("text", MODELS.values(), ids=MODELS.keys())
def test_exports_hold_no_parameters(text, tmp_path):
    session, document = inspect_model(save_model(tmp_path, text), precision="f16")
    save_capture(
        session,
        document,
        full := tmp_path / "full.stridescope",
        CaptureOptions(weights=True) if document["outcome"] else CaptureOptions(),
    )
    assert PLANTED.search(json.dumps(document).encode()), "the window shows them"
    assert bool(find_planted_values(full)) == bool(document["outcome"])
    save_capture(session, document, tmp_path / "out.stridescope", CaptureOptions())
    copy_capture(reports.load(full), tmp_path / "copy.stridescope", include_weights=False)
    assert find_planted_values(tmp_path / "out.stridescope") == find_planted_values(tmp_path / "copy.stridescope") == []
    recording = Recording(document)
    for stage in (None, "import"):
        for suffix in (".json", ".csv", ".md", ".html", ".svg"):
            write_report(recording, path := tmp_path / f"out{suffix}", ReportFilter(stage))
            assert find_planted_values(path) == [], (stage, suffix)
        assert not PLANTED.search(repr(reports.to_networkx(recording.report(stage)).nodes(data="attributes")).encode())


@pytest.mark.slow
def test_capture_of_ir_holds_no_parameters(tmp_path):
    openvino = import_openvino()
    ops = openvino.opset13
    x, counts = ops.parameter([1, 2], np.float32), ops.parameter([-1], np.int64)
    scaled = ops.add(ops.multiply(x, np.float32(0.73191)), np.array([0.73192, 73193], np.float32))
    clamped = ops.clamp(ops.elu(scaled, 0.73194), -7.3195, 73196.0)
    quantized = ops.fake_quantize(clamped, *np.array([-0.73191, 0.73192, -7.3191, 7.3192], np.float32), 256)
    model = openvino.Model([quantized, ops.multiply(counts, np.int64(73191))], [x, counts])
    openvino.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    for weights in (False, True):
        save_capture(
            *inspect_model(tmp_path / "model.xml"), tmp_path / "out.stridescope", CaptureOptions(weights=weights)
        )
        assert bool(find_planted_values(tmp_path / "out.stridescope")) == weights


@pytest.mark.slow
def test_commands_hold_no_parameters(tmp_path, capfd):
    model_path, full = save_model(tmp_path, MODELS["constants"]), tmp_path / "full.stridescope"
    assert main(["report", str(model_path), "--device", "reference", "--weights", "-o", str(full)]) == 0
    assert find_planted_values(full)
    for path in (tmp_path / "copy.stridescope", tmp_path / "out.json", tmp_path / "out.trace"):
        assert main(["report", str(full), "-o", str(path)]) == 0
        assert find_planted_values(path) == []


def test_structure_is_kept(tmp_path):
    text = """g (float[2, 6] x) => (y) <int64[2] target = {3, 4}, float[4] gain = {0.5, 0.5, 0.5, 0.5}> {
        r = Reshape(x, target)
        y = LayerNormalization<axis = 1, epsilon = 0.001>(r, gain)
    }"""
    nodes = stridescope.compile(save_model(tmp_path, text), "reference").record(run=False).report("import")["nodes"]
    attributes = {node["name"] if node["op"] == "Constant" else node["op"]: node["attributes"] for node in nodes}
    assert attributes["target"] == {"value": "[3 4]"}
    assert attributes["LayerNormalization"] == {"axis": "1", "epsilon": "0.001"}
    assert attributes["gain"] == {}


def test_tensors_exclude_values_computed_from_weights_alone(tmp_path):
    text = """g (float[2] x) => (y) <float[2] w = {0.73191, 0.73192}> { n = Neg(w) y = Mul(x, n) }"""
    passes = ["fold-constants", "merge-elementwise"]
    model = stridescope.compile(save_model(tmp_path, text), "reference", disable_passes=passes)
    model.capture(tmp_path / "out.stridescope", tensors=True)
    tensors = reports.load(tmp_path / "out.stridescope").tensors
    assert len(tensors) == 2
    assert not any(np.isclose(abs(array[0]), 0.73191) for array in tensors.values())


def test_diff_detects_changed_parameters_without_quoting_them(tmp_path):
    text = "g (float[2] x) => (y) <float gain = {0.73191}> { t = Mul(x, gain) y = Elu<alpha = 0.73192>(t) }"
    recordings = [
        stridescope.compile(save_model(tmp_path, variant), "reference").record(run=False)
        for variant in (text, text.replace("7319", "5"))
    ]
    difference = reports.diff(*recordings)
    assert not PLANTED.search(json.dumps(difference).encode())
    assert [list(entry["fields"]) for entry in difference["changed"]] == [["weights"], ["attr alpha"]]
    against_redacted = reports.diff(recordings[0], Recording(recordings[0].redacted_document))
    assert against_redacted["changed"] == against_redacted["consequences"] == []
