"""The oracle is independent, is named when it is missing, and sends no telemetry."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import stridescope
from debug.faults import save_onnx_text
from stridescope.ir.formula import FUNCTIONS
from support import import_onnxruntime, import_openvino

STUB_ONNXRUNTIME = """
import os
events = [f"import with ORT_DISABLE_TELEMETRY={os.environ.get('ORT_DISABLE_TELEMETRY')}"]
def disable_telemetry_events(): events.append("disable_telemetry_events")
def SessionOptions():
    events.append("session")
    raise RuntimeError("stub")
"""
# As in the real package, `import openvino` sends an event unless openvino_telemetry cannot be imported.
STUB_OPENVINO = """
events = []
try:
    import openvino_telemetry
    events.append("event sent")
except ImportError:
    pass
def Core():
    events.append("core")
    raise RuntimeError("stub")
"""
SCRIPT = """
import json, sys
{before}
from stridescope.debug import oracle
from stridescope.ir.graph import Graph
try:
    oracle.run_oracle({file_name!r}, Graph({{}}), {{}}, {{}})
except oracle.OracleUnavailableError:
    import openvino_telemetry
    print(json.dumps(sys.modules[{package!r}].events))
"""
TELEMETRY_CASES = {
    "onnxruntime": (
        "onnxruntime", "m.onnx", "", ["import with ORT_DISABLE_TELEMETRY=1", "disable_telemetry_events", "session"]
    ),
    "onnxruntime imported first": (
        "onnxruntime", "m.onnx", "import onnxruntime",
        ["import with ORT_DISABLE_TELEMETRY=0", "disable_telemetry_events", "session"],
    ),
    "openvino": ("openvino", "m.xml", "", ["core"]),
    "openvino_telemetry imported first": ("openvino", "m.xml", "import openvino_telemetry", ["core"]),
}  # fmt: skip


@pytest.mark.parametrize(("package", "file_name", "before", "expected"), TELEMETRY_CASES.values(), ids=TELEMETRY_CASES)
def test_telemetry_is_disabled(tmp_path, package, file_name, before, expected):
    for name, source in (("onnxruntime", STUB_ONNXRUNTIME), ("openvino", STUB_OPENVINO), ("openvino_telemetry", "")):
        (tmp_path / f"{name}.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "ORT_DISABLE_TELEMETRY": "0"}
    script = SCRIPT.format(before=before, file_name=file_name, package=package)
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path, text=True)
    assert json.loads(output) == expected


@pytest.mark.slow
def test_real_openvino_does_not_load_its_telemetry(tmp_path):
    import_openvino()
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    (home_directory := tmp_path / "home").mkdir()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "HOME": str(home_directory)}
    script = "from stridescope.backends.openvino.runner import import_openvino; import_openvino().convert_model"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(home_directory.iterdir())


@pytest.fixture
def onnx_path(tmp_path):
    return save_onnx_text(
        tmp_path / "model.onnx", "model (float[8] x) => (float[8] y, float[8] z) { y = Sin(x) z = Neg(x) }"
    )


def test_missing_oracle_is_reported_with_the_reason(onnx_path, monkeypatch):
    debugger = stridescope.compile(onnx_path, "reference").debug()
    assert debugger.verify(runtime=False)["oracle_note"] == "No independent oracle was used: none was requested."
    assert "No independent oracle was used for 'y'" in debugger.verify({"z": -debugger.value("x")})["oracle_note"]
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    verification = debugger.verify()
    assert (verification["ok"], verification["oracle"]) == (True, None)
    assert verification["oracle_note"].startswith("No independent oracle was used: ONNX Runtime is not installed")


def test_command_reports_a_missing_oracle(command, onnx_path):
    status, output, _ = command("verify", onnx_path, "--device", "reference", "--no-oracle")
    assert status == 0 and "No independent oracle was used" in output


def check_oracle_detects_a_wrong_reference(path, engine, monkeypatch):
    verification = stridescope.compile(path, "reference").debug().verify()
    assert (verification["ok"], verification["oracle"], verification["oracle_note"]) == (True, engine, None), (
        verification["reason"]
    )
    monkeypatch.setitem(FUNCTIONS, "sin", replace(FUNCTIONS["sin"], reference=lambda x: 1.005 * np.sin(x)))
    for precision in ("f32", "f16"):
        assert stridescope.compile(path, "reference", precision=precision).debug().verify()["cause"] == "oracle"


def test_onnxruntime_is_the_oracle_for_onnx(onnx_path, monkeypatch):
    import_onnxruntime()
    check_oracle_detects_a_wrong_reference(onnx_path, "ONNX Runtime", monkeypatch)


@pytest.mark.slow
def test_openvino_is_the_oracle_for_a_stateful_ir(tmp_path, monkeypatch):
    openvino = import_openvino()
    ops = openvino.opset13
    x = ops.parameter([2, 4], np.float32, name="x")
    state = ops.read_value(ops.constant(np.full((2, 4), 3, np.float32)), "total", np.float32, [2, 4])
    total = ops.add(state, x)
    halves = ops.split(ops.sin(total), 1, 2).outputs()
    sinks = [openvino.opset6.assign(total, "total")]
    openvino.save_model(
        openvino.Model(list(map(ops.result, halves)), sinks, [x]), path := tmp_path / "model.xml", False
    )
    inputs = {"x": np.ones((2, 4), np.float32), "total": np.arange(8, dtype=np.float32).reshape(2, 4)}
    verification = stridescope.compile(path, "reference").debug(inputs).verify()
    assert verification["ok"] and [output["oracle_error"] < 1e-5 for output in verification["outputs"]] == [True] * 3
    check_oracle_detects_a_wrong_reference(path, "OpenVINO", monkeypatch)
