"""OpenVINO's GPU plugin, run on PoCL, and the agreement of the policy `openvino` with it."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import stridescope
from engines import openvino_models as models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run_on_gpu_plugin(tmp_path_factory):
    """Return a function that runs a command on the GPU plugin, and returns its standard output."""
    directory = tmp_path_factory.mktemp("gpu")
    libraries = Path(find_spec("pyopencl").origin).with_name(".libs")
    if not (shutil.which("cc") and any(libraries.glob("libpocl*.so"))):
        pytest.skip("it needs a C compiler, and PoCL from its Linux wheel")
    source_path = Path(__file__).with_name("gpu_device_type.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", directory / "gpu.so", source_path], check=True)
    (directory / "libOpenCL.so.1").symlink_to(next(libraries.glob("libOpenCL*")))
    environment = os.environ | {
        "LD_PRELOAD": str(directory / "gpu.so"),
        "LD_LIBRARY_PATH": f"{directory}:{libraries}",
        # The wheel's loader finds PoCL by itself.
        "OCL_ICD_VENDORS": str(directory),
    }

    def run_command(*arguments):
        argv = [sys.executable, "-m", "stridescope_inspector", *arguments, "--engine=openvino", "--device=gpu"]
        process = subprocess.run(argv, env=environment, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_command


def read_report(run_command, path, *arguments):
    run_command("report", path, "-o", report_path := path.with_suffix(".json"), "--no-passes", *arguments)
    return json.loads(report_path.read_text())


def list_crop_verdicts(report):
    return [(node["in_place"]["actual"], node["in_place"]["rule"]) for node in report["nodes"] if node["op"] == "Crop"]


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_dynamic_split_before_a_computed_reshape_is_in_place(suffix, run_on_gpu_plugin, tmp_path):
    path = models.save_attention_model(tmp_path, suffix)
    report = read_report(run_on_gpu_plugin, path, "--shape", "x=1,4,16")
    assert list_crop_verdicts(report) == [(True, "not-executed")] * 2
    assert [node["outputs"][0]["shape"] for node in report["nodes"] if node["op"] == "Crop"] == [[1, 4, 16]] * 2
    model = stridescope.compile(path, device="reference", policy="openvino")
    model.run({"x": models.make_weights(1, 4, 16)})
    assert list_crop_verdicts(model.report()) == [(True, "crop-dyn-deferred")] * 2


def test_static_split_is_a_copy_with_a_modeled_rule(run_on_gpu_plugin, tmp_path):
    path = models.save_attention_model(tmp_path, shape="1, 4")
    report = read_report(run_on_gpu_plugin, path)
    assert list_crop_verdicts(report) == [(False, "modeled:crop-yields-to-reshape")] * 2
    nodes = {node["id"]: node for node in report["nodes"]}
    for node in (node for node in nodes.values() if node["op"] == "Crop"):
        assert node["in_place"]["reason"].startswith("Modeled by the policy openvino: ")
        assert [nodes[node_id]["op"] for node_id in node["in_place"]["blamed"]] == ["Reshape"]
        assert node["outputs"][0]["shape"] == [1, 4, 16]
    assert run_on_gpu_plugin("verify", path).startswith("verified")
