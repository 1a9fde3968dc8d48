"""Verification, blame and reduction on OpenVINO, with a planted fault: it computes each Tanh as a Sigmoid."""

import subprocess
import sys

import numpy as np
import pytest

import stridescope
from engines import openvino_models as models
from stridescope.backends.openvino.model import OpenVinoModel
from stridescope.backends.openvino.variants import ReplayCompiler
from stridescope.engines.ir_subgraph import IrSubgraphExtractor
from stridescope.errors import InputError
from stridescope.options import InputSpec, Options
from stridescope.session.session import Session
from support import import_openvino

pytestmark = pytest.mark.slow


def plant_fault(monkeypatch, is_active=lambda properties: True):
    openvino, initialize = import_openvino(), ReplayCompiler.__init__

    def initialize_with_fault(compiler, network, properties, has_counters):
        for node in network.get_ordered_ops():
            if node.get_type_name() == "Tanh" and is_active(properties):
                replacement = openvino.opset13.sigmoid(node.input_value(0), name=node.get_friendly_name())
                openvino.utils.replace_node(node, replacement)
        initialize(compiler, network, properties, has_counters)

    monkeypatch.setattr(ReplayCompiler, "__init__", initialize_with_fault)


def plant_fault_in_saved_models(monkeypatch, is_faulty):
    save_model_after = OpenVinoModel.save_model_after

    def save_with_fault(model, pass_name, directory):
        path = save_model_after(model, pass_name, directory)
        if is_faulty(pass_name):
            path.write_text(path.read_text().replace('type="Tanh"', 'type="Sigmoid"'))
        return path

    monkeypatch.setattr(OpenVinoModel, "save_model_after", save_with_fault)


@pytest.fixture(params=[".onnx", ".xml"])
def model_path(request, tmp_path):
    return models.save_residual_model(tmp_path, request.param)


def create_debugger(model_path):
    return stridescope.compile(model_path, engine="openvino").debug()


def test_verify_finds_the_first_wrong_layer(model_path, monkeypatch):
    assert create_debugger(model_path).verify()["ok"]
    plant_fault(monkeypatch)
    verification = create_debugger(model_path).verify()
    assert verification["first_bad_node"].startswith("tanh_")
    assert [key for key, metrics in verification["nodes"].items() if not metrics["ok"]] == [
        verification["first_bad_node"]
    ]


def test_blame_names_the_optional_pass_and_its_property(model_path, monkeypatch):
    plant_fault(monkeypatch, lambda properties: "SNIPPETS_MODE" not in properties)
    result = create_debugger(model_path).blame()
    assert (result["kind"], result["stage"]) == ("pass", "SnippetsTokenization")
    assert "{'SNIPPETS_MODE': 'DISABLE'}" in result["code"]


@pytest.mark.parametrize("is_in_frontend", [True, False])
def test_blame_evaluates_the_model_after_required_passes(is_in_frontend, tmp_path, monkeypatch):
    plant_fault(monkeypatch)
    plant_fault_in_saved_models(monkeypatch, lambda pass_name: is_in_frontend)
    result = create_debugger(models.save_residual_model(tmp_path)).blame()
    assert result["stage"] == ("Frontend" if is_in_frontend else None)
    assert ("still right after" in result["reason"]) != is_in_frontend


def test_reduce_writes_one_layer_and_a_standalone_script(model_path, tmp_path, monkeypatch):
    plant_fault(monkeypatch)
    output_path = tmp_path / f"small{model_path.suffix}"
    result = create_debugger(model_path).reduce(output_path)
    assert result["nodes"] == 1
    assert create_debugger(output_path).verify()["first_bad_node"] == result["node"]
    # The fault exists only in this process.
    process = subprocess.run([sys.executable, result["script"]], capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout.count(": 0 of 1024 elements")) == (0, 2), process.stderr


def test_reduced_ir_keeps_the_layers_that_compute_shapes_and_weights(tmp_path):
    path = models.save_attention_model(tmp_path, ".xml")
    extractor = IrSubgraphExtractor(
        path, Session.from_source(path, Options(device="reference"), InputSpec()).prepare_run()
    )
    for node_id in extractor.nodes:
        files = extractor.extract_files([node_id])
        files.write_model(tmp_path / "small.xml")
        assert stridescope.compile(tmp_path / "small.xml", engine="openvino").debug(files.inputs).verify()["ok"]


def test_reduced_ir_cannot_overwrite_the_weights(tmp_path):
    debugger = create_debugger(models.save_residual_model(tmp_path, ".xml"))
    with pytest.raises(InputError, match=r"must end in \.xml"):
        debugger.reduce(tmp_path / "small.onnx")
    with pytest.raises(InputError, match="input"):
        debugger.reduce(tmp_path / "model.XML")


def test_blame_names_the_quantized_cache_of_a_stateful_model(tmp_path):
    inputs = {name: models.make_weights(1, 2, 1, 32) * 4 for name in "qkv"} | {"beam_idx": np.zeros(1, np.int32)}
    inputs |= {name: models.make_weights(1, 2, 5, 32) * 4 for name in ("past_k", "past_v")}
    result = stridescope.compile(models.save_cached_attention_model(tmp_path), engine="openvino").debug(inputs).blame()
    assert result["stage"] == "KVCacheQuantization"
    assert "stores the key-value cache as u8" in result["reason"]
