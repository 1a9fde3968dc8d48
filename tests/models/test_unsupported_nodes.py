"""A node that cannot run blocks only the outputs that depend on it."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import stridescope
from models.model_factories import generate_floats, parse_model, run_onnxruntime
from stridescope import onnx_backend
from stridescope.errors import InputError, ModelError
from stridescope_inspector.cli.main import main
from support import assert_outputs_equal, get_device, import_onnxruntime

HEADER = '<ir_version: 10, opset_import: ["": 21, "custom": 1, "com.microsoft": 1]>\n'
TWO_HEADS = """
    model (float[N, 8] x) => (float[N, 8] independent, float[N, 8] dependent) {declarations} {{
        independent = Relu(x)
        before = Sin(x)
        sibling = Cos(x)
        unknown = custom.Mystery<gain = 0.8125>(before)
        after = Tanh(unknown)
        dependent = Add(after, sibling)
    }}"""
DECLARATION = "<float[N, 8] unknown>"
X = generate_floats(3, 8)


def save_model(directory, text):
    onnx.save(onnx.parser.parse_model(HEADER + text), path := directory / "model.onnx")
    return path


@pytest.fixture
def delegation(monkeypatch):
    import_onnxruntime()
    monkeypatch.delenv("STRIDESCOPE_NO_DELEGATION")


@pytest.mark.parametrize("declarations", ["", DECLARATION], ids=["undeclared", "declared"])
@pytest.mark.slow
def test_independent_nodes_run_and_dependent_outputs_are_missing(tmp_path, declarations):
    model = stridescope.compile(save_model(tmp_path, TWO_HEADS.format(declarations=declarations)), get_device())
    with pytest.warns(UserWarning, match="output 'dependent' is missing, because custom.Mystery node"):
        outputs = model.run({"x": X})
    assert_outputs_equal(outputs, {"independent": np.maximum(X, 0)})
    with pytest.raises(KeyError, match="this op is not supported"):
        outputs["dependent"]
    report = model.report()
    assert report["missing_outputs"] == model.missing_outputs and list(model.missing_outputs) == ["dependent"]
    timed_ids = {origin for node in report["nodes"] if node["time_us"] is not None for origin in node["origin"]}
    assert timed_ids >= {"relu_0", "sin_1", "cos_2"}
    assert ("tanh_4" in timed_ids) == bool(declarations)
    assert [node["id"] for node in report["nodes"] if node["problem"]] == ["mystery_3", "output_1"]


@pytest.mark.slow
def test_values_after_a_placeholder_cannot_be_read_or_verified(tmp_path):
    path = save_model(tmp_path, TWO_HEADS.format(declarations=DECLARATION))
    debugger = stridescope.compile(path, get_device()).debug({"x": X})
    np.testing.assert_allclose(debugger.value("before"), np.sin(X), atol=1e-6)
    for name in ("unknown", "dependent"):
        with pytest.raises(InputError, match=r"has no value, because custom\.Mystery"):
            debugger.value(name)
    verification = debugger.verify()
    assert (verification["ok"], verification["cause"]) == (False, "missing-outputs")
    assert [output["name"] for output in verification["outputs"]] == ["independent"]


@pytest.mark.slow
def test_model_without_computable_outputs_is_timed_and_does_not_run(tmp_path):
    path = save_model(tmp_path, "model (float[3, 8] x) => (float[3, 8] y) { a = Sin(x) \n y = custom.Mystery(a) }")
    model = stridescope.compile(path, get_device())
    assert model.report()["summary"]["kernel_launches"] == 1
    for run_model in (model.run, onnx_backend.prepare(onnx.load(path)).run):
        with pytest.raises(ModelError, match=r"custom\.Mystery node .* cannot run"):
            run_model({"x": X})


def test_dead_unsupported_node_has_no_effect(tmp_path):
    path = save_model(tmp_path, "model (float[3, 8] x) => (float[3, 8] y) { y = Neg(x) \n z = custom.Mystery(y) }")
    model = stridescope.compile(path, "reference")
    assert_outputs_equal(model.run({"x": X}), {"y": -X})
    assert [node["op"] for node in model.report(run=False)["nodes"]] == ["Input", "Neg", "Output"]


def test_loop_does_not_run_on_placeholder_values(tmp_path):
    text = """model (float[3, 8] x) => (float[3, 8] y, float[3, 8] z) <bool stop> {
        y = Neg(x)
        stop = custom.Mystery(x)
        proceed = Not(stop)
        z = Loop("", proceed, x) <body = body (int64 i, bool c, float[3, 8] v) => (bool d, float[3, 8] w) {
            d = Identity(c)
            w = Neg(v)
        }>
    }"""
    report = stridescope.compile(save_model(tmp_path, text), "reference").report(run=False)
    assert "Loop placeholder" in [node["op"] for node in report["nodes"]]


@pytest.mark.slow
def test_commands_name_missing_outputs_and_fail(tmp_path, capfd):
    path = str(save_model(tmp_path, TWO_HEADS.format(declarations=DECLARATION)))
    assert main(["run", path, "--device", "reference", "-o", str(tmp_path / "outputs.npz")]) == 1
    assert list(np.load(tmp_path / "outputs.npz")) == ["independent"]
    captured = capfd.readouterr()
    assert "output 'dependent' is missing" in captured.err and "incomplete: 1 missing output" in captured.out
    assert main(["report", path, "--device", "reference", "-o", str(report_path := tmp_path / "report.json")]) == 1
    assert list(json.loads(report_path.read_text())["missing_outputs"]) == ["dependent"]
    assert "0.8125" not in report_path.read_text()
    assert list(stridescope.reports.load(report_path).report()["missing_outputs"]) == ["dependent"]


@pytest.mark.parametrize(
    "body",
    [
        "b = com.microsoft.Inverse(a)",
        "b, indices, counts = com.microsoft.Unique(flat)",
        """b = If(condition) <
            then_branch = then () => (float[?, ?, ?] t) { t = com.microsoft.Inverse(a) },
            else_branch = else () => (float[?, ?, ?] e) { e = Neg(a) }>""",
    ],
    ids=["inferred shape", "data-dependent shape", "inside a branch"],
)
@pytest.mark.slow
def test_onnxruntime_runs_an_unsupported_node_on_the_host(tmp_path, delegation, body):
    text = f"""model (float[N, 3, 3] x) => (y) <int64[1] shape = {{-1}}, float zero = {{0}}> {{
        a = Abs(x)
        flat = Reshape(x, shape)
        total = ReduceSum<keepdims = 0>(a)
        condition = Greater(total, zero)
        {body}
        y = Neg(b)
    }}""".replace("=> (y)", "=> (float[] y)")
    model = stridescope.compile(path := save_model(tmp_path, text), get_device())
    for batch_size in (2, 5):
        inputs = {"x": generate_floats(batch_size, 3, 3)}
        assert_outputs_equal(model.run(inputs), run_onnxruntime(onnx.load(path), inputs))
    [finding] = [finding for finding in model.report(run=False)["findings"] if finding["kind"] == "host"]
    assert finding["cause"] == "ONNX Runtime computes it, because this op is not supported."


def test_node_that_loads_code_is_not_delegated(tmp_path, delegation, monkeypatch):
    from stridescope.backends.onnxruntime import sessions

    monkeypatch.setattr(sessions, "create_isolated_session", pytest.fail)
    model = onnx.parser.parse_model(HEADER + "model (float[3] x) => (float[3] y) { y = com.microsoft.EPContext(x) }")
    model.graph.node[0].attribute.append(helper.make_attribute("ep_cache_context", "context.bin"))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=r"EPContext node .* this op is not supported"):
        stridescope.compile(tmp_path / "model.onnx", "reference")


def test_unsupported_node_in_a_branch_blocks_only_the_runs_that_take_it(tmp_path):
    model = parse_model("""g (float[2] x, bool condition) => (float[2] y, float[2] z) {
        y = If(condition) <
            then_branch = then_body () => (float[2] u) { u = local.Unknown(x) },
            else_branch = else_body () => (float[2] v) { v = Abs(x) }>
        z = Neg(x)
    }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    compiled, x = stridescope.compile(path, "reference"), np.float32([1, -2])
    assert_outputs_equal(compiled.run({"x": x, "condition": False}), {"y": abs(x), "z": -x})
    with pytest.warns(UserWarning, match="the output 'y' is missing"):
        assert_outputs_equal(compiled.run({"x": x, "condition": True}), {"z": -x})


BRANCHES = """
    then_branch = then_body () => (float[3, 8] u) { u = custom.Mystery(x) },
    else_branch = else_body () => (float[3, 8] v) { v = Abs(x) \n unused = custom.Mystery(x) }"""
DATA_DEPENDENT_BODIES = {
    "branch": f"y = If(condition) <{BRANCHES}>",
    "branch in a loop": f"""y = Loop(count, "", x) <
        body = body (int64 i, bool c, float[3, 8] carried) => (bool d, float[3, 8] w) {{
            d = Identity(c)
            w = If(condition) <{BRANCHES}>
        }}>""",
}


def save_data_dependent_model(directory, body):
    text = f"""model (float[3, 8] x) => (float[3, 8] y, float[3, 8] z) <int64 count = {{2}}, float zero = {{0}}> {{
        positive = Relu(x)
        rows = NonZero(positive)
        row_sum = ReduceSum<keepdims = 0>(rows)
        condition = Cast<to = 9>(row_sum)
        {body}
        z = Neg(x)
    }}"""
    return save_model(directory, text)


@pytest.mark.parametrize("body", DATA_DEPENDENT_BODIES.values(), ids=DATA_DEPENDENT_BODIES)
def test_branch_that_data_selects_blocks_only_its_dependent_outputs(tmp_path, body):
    model = stridescope.compile(save_data_dependent_model(tmp_path, body), "reference")
    with pytest.warns(UserWarning, match=r"the output 'y' is missing, because .* custom\.Mystery node"):
        assert_outputs_equal(model.run({"x": X}), {"z": -X})
    report = model.report(run=False)
    assert list(report["missing_outputs"]) == list(model.missing_outputs) == ["y"]
    assert any(node["op"].endswith(" placeholder") for node in report["nodes"])
    assert_outputs_equal(model.run({"x": -abs(X)}), {"y": abs(X), "z": abs(X)})
    assert not model.missing_outputs


@pytest.mark.slow
def test_run_command_writes_the_outputs_that_a_failing_branch_does_not_block(tmp_path):
    path = save_data_dependent_model(tmp_path, DATA_DEPENDENT_BODIES["branch"])
    assert main(["run", str(path), "--device", "reference", "-o", str(tmp_path / "outputs.npz")]) == 1
    assert list(np.load(tmp_path / "outputs.npz")) == ["z"]


def test_form_that_onnxruntime_loads_but_cannot_run_is_not_delegated(tmp_path, delegation):
    text = """model (float[1, 2, 32] x, float[32, 96] w, float[96] b) => (float[1, 2, 32] y, float[96] z)
        <int32[1, 1, 2, 2] mask = {1, 0, 1, 1}> {
        y = com.microsoft.Attention<num_heads = 1>(x, w, b, mask)
        z = Neg(b)
    }"""
    inputs = {"x": generate_floats(1, 2, 32), "w": generate_floats(32, 96), "b": generate_floats(96)}
    with pytest.warns(UserWarning, match=r"the output 'y' is missing, because .*of rank 4"):
        outputs = stridescope.compile(save_model(tmp_path, text), "reference").run(inputs)
    assert_outputs_equal(outputs, {"z": -inputs["b"]})
