"""`precision='f16'`: which tensors are stored in f16, which stay in f32, and the resulting error."""
# ruff: noqa: E501

import numpy as np
import onnx
import pytest

import stridescope
from models.model_factories import ModelRunner, generate_floats, parse_model, run_onnxruntime
from stridescope.overrides import Override
from support import get_data_directory

ATTENTION_MODEL = parse_model("""
block (float[n, 32] x, int64[n] mask, int64[n] positions) => (y) <float one = {1}, float lowest = {-3.4e38}, int64[1] last = {1}> {
    [queries] q = MatMul(x, wq)
    [transpose] k = Transpose(q)
    scores = MatMul(q, k)
    visible = Cast <to = 1> (mask)
    hidden = Sub(one, visible)
    [bias] bias = Mul(hidden, lowest)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, q)
    position_values = Cast <to = 1> (positions)
    [column] column = Unsqueeze(position_values, last)
    angles = Mul(column, frequencies)
    waves = Sin(angles)
    sum = Add(mixed, waves)
    y = MatMul(sum, wq)
}""")
ATTENTION_MODEL.graph.initializer.extend(
    [
        onnx.numpy_helper.from_array(generate_floats(32, 32) / 9, "wq"),
        onnx.numpy_helper.from_array(generate_floats(32), "frequencies"),
    ]
)
INPUTS = {"x": generate_floats(6, 32), "mask": np.array([1, 1, 0, 1, 0, 0]), "positions": np.arange(6) + 70_001}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def get_precision_decisions(runner):
    stage = next(stage for stage in runner.plan.stages if stage.name == "narrow-precision")
    return {
        stage.graph[decision.node].name: (decision.rule, stage.graph[decision.node].type.dtype)
        for decision in stage.decisions
    }


@pytest.mark.parametrize("device_kind", ["reference", "cpu", "gpu"])
def test_masks_and_positions_stay_in_f32(device_kind):
    runner = ModelRunner(ATTENTION_MODEL, device_kind, precision="f16")
    y = runner.run(**INPUTS)["y"]
    assert (
        y.dtype == np.float32 and 1e-5 < compute_relative_error(y, run_onnxruntime(ATTENTION_MODEL, INPUTS)["y"]) < 2e-3
    )
    decisions = get_precision_decisions(runner)
    assert decisions["queries"] == decisions["transpose"] == decisions["wq"] == ("f16-stored", "f16")
    assert decisions["bias"] == ("f32-range", "f32") and decisions["column"][1] == "f32"


def test_an_override_keeps_a_node_its_weights_and_its_views_in_f32():
    runner = ModelRunner(ATTENTION_MODEL, "reference", precision="f16", overrides=(Override("matmul_0", "f32"),))
    runner.run(**INPUTS)
    decisions = get_precision_decisions(runner)
    assert (decisions["queries"], decisions["wq"], decisions["transpose"]) == (("override", "f32"),) * 2 + (
        ("f32-shared", "f32"),
    )


@pytest.mark.parametrize("device_kind", ["cpu", "gpu"])
def test_an_f16_model_accumulates_in_f32(device_kind):
    model = parse_model("g (float16[2, 5000] a, float16[5000, 3] b) => (y) { y = MatMul(a, b) }")
    y = ModelRunner(model, device_kind).run(a=np.ones((2, 5000), np.float16), b=np.ones((5000, 3), np.float16))["y"]
    # A sum kept in f16 would stop at 2048.
    assert y.dtype == np.float16 and (y == 5000).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squeezenet", "mobilenetv2", "minilm"])
def test_zoo_models_stay_close(name):
    path = get_data_directory("STRIDESCOPE_ZOO") / f"{name}.onnx"
    inputs = dict(np.load(path.with_suffix(".inputs.npz")))
    outputs = stridescope.compile(path, precision="f16").run(inputs)
    assert all(
        compute_relative_error(outputs[key], expected) < 1e-2
        for key, expected in run_onnxruntime(onnx.load(path), inputs).items()
    )
