"""Real models against ONNX Runtime. STRIDESCOPE_ZOO is a directory of NAME.onnx and NAME.inputs.npz."""

import numpy as np
import pytest

import stridescope
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from support import get_data_directory, get_device, import_onnxruntime

pytestmark = pytest.mark.slow
MODELS_WITH_FEW_COPIES = ["yolo", "minilm", "bert-base", "gpt2", "vit-base", "densenet121"]
OTHER_MODELS = ["resnet50", "mobilenetv2", "shufflenet", "squeezenet", "smollm2-135m"]


def load_model(name, **options):
    path = get_data_directory("STRIDESCOPE_ZOO") / f"{name}.onnx"
    onnxruntime = import_onnxruntime()
    session_options = onnxruntime.SessionOptions()
    session_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    oracle = onnxruntime.InferenceSession(path, session_options, providers=["CPUExecutionProvider"])
    model = stridescope.compile(path, device=get_device().id, **options)

    def assert_outputs_match(inputs):
        outputs = model.run(inputs)
        assert list(outputs) == [output.name for output in oracle.get_outputs()]
        for (output_name, actual), expected in zip(outputs.items(), oracle.run(None, inputs), strict=True):
            assert actual.shape == expected.shape
            assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected), output_name

    return model, assert_outputs_match, dict(np.load(path.with_suffix(".inputs.npz")))


@pytest.mark.parametrize("name", MODELS_WITH_FEW_COPIES + OTHER_MODELS)
def test_matches_with_few_copies_in_a_tight_arena(name):
    model, assert_outputs_match, inputs = load_model(name)
    assert_outputs_match(inputs)
    summary = model.report(run=False)["summary"]
    assert summary["host_nodes"] == 0
    assert summary["arena_bytes"] <= 1.05 * summary["live_bytes_peak"]
    assert name in OTHER_MODELS or summary["copy_kernels"] <= 4


@pytest.mark.parametrize("policy", ["openvino", "openvino-onednn", "copy"])
@pytest.mark.parametrize("name", ["yolo", "minilm"])
def test_matches_under_the_other_policies(name, policy):
    _, assert_outputs_match, inputs = load_model(name, policy=policy)
    assert_outputs_match(inputs)


@pytest.mark.parametrize("name", ["minilm", "gpt2"])
def test_new_shapes_build_no_program(name, monkeypatch):
    _, assert_outputs_match, inputs = load_model(name)
    assert_outputs_match(inputs)
    monkeypatch.delattr(OpenclDeviceBase, "build_program")
    for batch, length in ((1, 1), (3, 7), (2, 61), (1, 200), (3, 7)):
        assert_outputs_match({key: np.resize(array, (batch, length)) for key, array in inputs.items()})


def test_decoding_with_an_empty_and_a_growing_cache():
    _, assert_outputs_match, inputs = load_model("smollm2-135m")
    for past_length, new_length in ((0, 5), (5, 1), (6, 1)):
        step = {
            key: array[:, :, :past_length] if array.ndim == 4 else array[:, :new_length]
            for key, array in inputs.items()
        }
        assert_outputs_match(step | {"attention_mask": np.ones((1, past_length + new_length), np.int64)})


@pytest.mark.parametrize("name", ["minilm", "gpt2", "smollm2-135m"])
def test_random_inputs_are_valid(name):
    path = get_data_directory("STRIDESCOPE_ZOO") / f"{name}.onnx"
    report = stridescope.compile(path, device=get_device().id).report()
    assert report["summary"]["latency_ms"] > 0
