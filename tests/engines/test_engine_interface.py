"""The API and the commands on another engine, with ONNX Runtime as that engine."""

import json
import tempfile
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import stridescope
from stridescope import Override, reports
from stridescope.backends.onnxruntime.model import OnnxRuntimeModel
from stridescope.errors import DeviceError, InputError
from stridescope.options import Options
from stridescope_inspector.cli.main import main
from stridescope_inspector.worker import requests
from stridescope_inspector.worker.client import Worker
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.spawn import ENGINE_SERVICE
from support import import_onnxruntime

SCHEMA_PATH = Path(__file__).parents[2] / "docs" / "report.schema.json"
MODEL_TEXT = """
<ir_version: 9, opset_import: ["" : 18]>
block (float[batch, 16, 6, 6] x) => (float[batch, 5, 6, 6] y) {
    gate = Sigmoid(x)
    gated = Mul(x, gate)
    features = Conv(gated, weights)
    activated = Relu(features)
    y = Neg(activated)
}
"""
WEIGHTS = np.random.default_rng(1).standard_normal((5, 16, 1, 1), np.float32)
INPUTS = {"x": np.random.default_rng(0).standard_normal((2, 16, 6, 6), np.float32)}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    model = onnx.parser.parse_model(MODEL_TEXT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    path = tmp_path_factory.mktemp("engines") / "block.onnx"
    onnx.save(model, path)
    return path


@pytest.fixture
def model(model_path):
    import_onnxruntime()
    return stridescope.compile(model_path, engine="onnxruntime")


def test_outputs_match_the_reference(model, model_path):
    expected = stridescope.compile(model_path, device="reference").run(INPUTS)
    assert_allclose(model.run(INPUTS)["y"], expected["y"], atol=1e-5)


def test_report_maps_nodes_to_the_source_and_survives_a_capture(model, tmp_path):
    model.run(INPUTS)
    model.capture(tmp_path / "run.stridescope", tensors=True)
    recording = reports.load(tmp_path / "run.stridescope")
    report = recording.report()
    jsonschema.validate(report, json.loads(SCHEMA_PATH.read_text()))
    assert report["engine"] == {"name": "onnxruntime", "version": import_onnxruntime().__version__}
    assert report["dims"] == {"batch": 2}
    assert "QuickGeluFusion" in [entry["name"] for entry in report["passes"]]
    origins = {node["op"]: node["origin"] for node in report["nodes"] if node["time_us"] is not None}
    assert origins["QuickGelu"] == ["sigmoid_0", "mul_1"]
    assert origins.get("Conv", origins.get("FusedConv")) == ["conv_2", "relu_3"]
    assert_allclose(recording.tensors["neg_4"], model.run(INPUTS)["y"])
    nodes = {node["id"]: node for node in report["nodes"]}
    for finding in report["findings"]:
        if finding["kind"] == "reorder":
            producer = nodes[nodes[finding["node"]]["inputs"][0]]
            assert f"{producer['id']} produces {producer['outputs'][0]['format']};" in finding["cause"]
            assert nodes[finding["node"]]["origin"] == producer["origin"]


def test_own_engine_is_named_in_its_report(model_path):
    report = stridescope.compile(model_path, device="reference").report(run=False)
    assert report["engine"] == {"name": "opencl", "version": stridescope.__version__}


def test_every_source_tensor_has_a_value(model):
    gate = 1 / (1 + np.exp(-INPUTS["x"]))
    features = np.einsum("bchw,oc->bohw", INPUTS["x"] * gate, WEIGHTS[..., 0, 0])
    expected = {"gate": gate, "gated": INPUTS["x"] * gate, "features": features, "activated": features.clip(0)}
    debugger = model.debug(INPUTS)
    for name, value in expected.items():
        assert_allclose(debugger.value(name), value, atol=1e-5)
        assert_allclose(debugger.value(name, "difference"), 0, atol=1e-5)


def test_verify_names_the_first_wrong_node_and_not_its_consumers(model, monkeypatch):
    read_values = OnnxRuntimeModel.read_values

    def read_faulty_values(self, inputs, tensor_names):
        """Return the values that a wrong first node gives: every later node is correct on its actual inputs."""
        return read_values(self, {"x": inputs["x"] * 1.5}, tensor_names)

    assert model.debug(INPUTS).verify()["ok"]
    monkeypatch.setattr(OnnxRuntimeModel, "read_values", read_faulty_values)
    verification = model.debug(INPUTS).verify()
    assert (verification["first_bad_node"], verification["cause"]) == ("sigmoid_0.quickgelu", "rewrite")
    assert [node_id for node_id, metrics in verification["nodes"].items() if not metrics["ok"]] == [
        "sigmoid_0.quickgelu"
    ]
    assert verification["nodes"]["neg_4"]["accumulated"] > 0.1


def test_verify_detects_a_fault_that_only_a_plain_run_has(model, monkeypatch):
    run = OnnxRuntimeModel.run
    monkeypatch.setattr(OnnxRuntimeModel, "run", lambda self, inputs: {"y": run(self, inputs)["y"] + 1})
    verification = model.debug(INPUTS).verify()
    assert not verification["ok"]
    assert "in a plain run 'y' differs" in verification["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"disable_passes": ["QuickGeluFusion"]}, {"overrides": [Override("sigmoid_0", "no-fusion")]}],
    ids=["pass", "fusion"],
)
def test_what_if_measures_both_graphs(model, change):
    before, after = model.debug(INPUTS).what_if(*change.pop("overrides", ()), **change)
    assert after["kernel_launches"] > before["kernel_launches"]
    assert after["latency_ms"] > 0
    assert after["verification"]["ok"]


def test_operations_of_the_own_engine_are_refused_by_name(model):
    with pytest.raises(InputError, match="stepping through kernels needs Stridescope's own engine"):
        model.debug(INPUTS).step()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"engine": "tensorrt"}, "unknown engine 'tensorrt'"),
        ({"engine": "onnxruntime", "policy": "copy"}, "does not support the policy 'copy'"),
        ({"engine": "onnxruntime", "precision": "f16"}, "does not support the precision 'f16'"),
        ({"engine": "openvino", "optimization_level": "basic"}, "does not support an optimization level"),
        ({"engine": "openvino", "overrides": [Override("neg_4", "f32")]}, "does not support the override 'f32'"),
        ({"engine": "openvino", "thread_count": 0}, "from 1 to 1024, not 0"),
        ({"precision": "bf16"}, "the engine opencl does not support the precision 'bf16'"),
        ({"thread_count": 2}, "the engine opencl does not support a thread count"),
    ],
)
def test_unsupported_options_are_rejected(model_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        stridescope.compile(model_path, **options)


def test_a_missing_engine_gives_its_install_command(model_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(DeviceError, match=r"^OpenVINO is not installed \(pip install openvino\)$"):
        stridescope.compile(model_path, engine="openvino")


def test_an_op_that_only_the_engine_supports_is_inspected(tmp_path):
    import_onnxruntime()
    path = tmp_path / "inverse.onnxtxt"
    path.write_text("""
        <ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
        inverse (float[batch, 3, 3] x) => (float[batch, 3, 3] y) { y = com.microsoft.Inverse(x) }
    """)
    [node] = [node for node in stridescope.compile(path, engine="onnxruntime").report()["nodes"] if node["launches"]]
    assert (node["origin"], node["outputs"][0]["shape"]) == (["inverse_0"], [1, 3, 3])


@pytest.mark.slow
def test_commands(model_path, tmp_path, capfd):
    import_onnxruntime()

    def run_command(command, *argv):
        assert main([command, str(model_path), *map(str, argv), "--engine", "onnxruntime"]) == 0
        return capfd.readouterr().out

    assert "QuickGelu" in run_command("report")
    assert (
        "QuickGelu" not in run_command("report", "--optimization-level", "basic", "--threads", 1).partition("\n\n")[2]
    )
    assert "QuickGelu" in run_command("report", "--pass", "QuickGeluFusion")
    assert json.loads(run_command("bench", "--json"))["median_ms"] > 0
    assert json.loads(run_command("verify", "--json"))["ok"]
    assert "computed on the host" in run_command("value", "gate")
    run_command("run", "-o", tmp_path / "outputs.npz")
    assert np.load(tmp_path / "outputs.npz")["y"].shape == (1, 5, 6, 6)
    for argv in (["--skip", "QuickGeluFusion"], ["gated", "--no-fusion"]):
        result = json.loads(run_command("what-if", *argv, "--json"))
        assert result["after"]["kernel_launches"] > result["before"]["kernel_launches"]
    for suffix in ("html", "csv", "md", "svg", "json"):
        run_command("report", "-o", tmp_path / f"report.{suffix}", "--no-passes")
        assert "QuickGelu" in (tmp_path / f"report.{suffix}").read_text("utf-8")


def test_a_killed_worker_leaves_no_copy_of_the_model(model_path, tmp_path, monkeypatch):
    import_onnxruntime()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with Worker(ENGINE_SERVICE) as worker:
        worker.execute_request(requests.MetadataRequest(Job(str(model_path), Options(engine="onnxruntime"))))
        assert list(tmp_path.rglob("*.onnx"))
    assert not list(tmp_path.iterdir())
