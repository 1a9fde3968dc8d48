"""Omitted inputs are generated, at sizes that are consistent with the provided ones."""

import json

import numpy as np
import onnx
import pytest

import stridescope
from stridescope.errors import InputError
from stridescope_inspector.cli.main import main

ADD = "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add(a, b) }"
DECODER = """g (float[1, sequence] tokens, float[1, total] mask, float[1, past] cache) => (y, z) {
    y = Concat<axis=1>(cache, tokens)
    z = Relu(mask)
}"""
CASES = {
    "shared name": (ADD, {"a": (5, 3)}, {"b": [5, 3]}),
    "broadcast": ("g (float[n] a, float[m] b) => (y) { y = Add(a, b) }", {"a": (5,)}, {"b": [5]}),
    "broadcast against 1": ("g (float[n] a, float[m] b) => (y) { y = Add(a, b) }", {"a": (1,)}, {"b": [128]}),
    "inner dim": ("g (float[2, k] a, float[j, 4] b) => (y) { y = MatMul(a, b) }", {"b": (7, 4)}, {"a": [2, 7]}),
    "chain": (
        "g (float[2, k] a, float[j, p] b, float[q, 3] c) => (y) { t = MatMul(a, b) u = Concat<axis=0>(c, c)"
        " y = MatMul(t, u) }",
        {"a": (2, 7), "c": (5, 3)},
        {"b": [7, 10]},
    ),
    "empty cache": (DECODER, {"tokens": (1, 5), "mask": (1, 5)}, {"cache": [1, 0]}),
    "filled cache": (DECODER, {"tokens": (1, 1), "mask": (1, 10)}, {"cache": [1, 9]}),
    "only the mask": (DECODER, {"mask": (1, 6)}, {"tokens": [1, 6], "cache": [1, 0]}),
    "no mask": (DECODER, {"tokens": (1, 2), "cache": (1, 3)}, {"mask": [1, 5]}),
}


def save_model(directory, text):
    path = directory / "model.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]>\n{text}'), path)
    return path


def get_input_shapes(report):
    return {record["name"]: record["shape"] for record in report["inputs"]}


@pytest.mark.parametrize(("text", "provided_shapes", "expected_shapes"), CASES.values(), ids=CASES.keys())
def test_generated_inputs_match_provided_dims(text, provided_shapes, expected_shapes, tmp_path):
    model = stridescope.compile(save_model(tmp_path, text), "reference")
    report = model.report({name: np.ones(shape, np.float32) for name, shape in provided_shapes.items()})
    assert report["seeded"]
    assert get_input_shapes(report) == {name: list(shape) for name, shape in provided_shapes.items()} | expected_shapes


def test_generated_input_matches_a_provided_target_shape(tmp_path):
    path = save_model(tmp_path, "g (float[n] x, int64[2] target) => (y) { y = Reshape(x, target) }")
    assert get_input_shapes(stridescope.compile(path, "reference").report({"target": [3, 5]}))["x"] == [15]


def test_debugger_generates_inputs_but_run_requires_them(tmp_path):
    model = stridescope.compile(save_model(tmp_path, ADD), "reference")
    provided_inputs = {"a": np.ones((5, 3), np.float32)}
    assert model.debug(provided_inputs).value("y").shape == (5, 3)
    with pytest.raises(InputError, match="input 'b' is missing"):
        model.run(provided_inputs)


@pytest.mark.slow
def test_shapes_command_combines_provided_inputs_with_each_run(tmp_path, capfd):
    path = save_model(tmp_path, "g (float[n] a, float[m] b) => (y) { y = Concat<axis=0>(a, b) }")
    np.savez(tmp_path / "in.npz", a=np.arange(5))
    arguments = ["shapes", path, "m=2", "m=3", "--json", "--device", "reference", "--inputs", tmp_path / "in.npz"]
    assert main(list(map(str, arguments))) == 0
    assert [run["dims"] for run in json.loads(capfd.readouterr().out)] == [{"n": 5, "m": 2}, {"n": 5, "m": 3}]


def test_run_command_uses_provided_values_and_generates_the_rest(tmp_path, capfd):
    path = save_model(tmp_path, "g (float[n] a, float[n] b) => (y, z) { y = Neg(a) z = Neg(b) }")
    np.savez(tmp_path / "in.npz", a=np.arange(5))
    arguments = ["run", path, "--device", "reference", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
    assert main(list(map(str, arguments))) == 0
    assert "random inputs" in capfd.readouterr().out
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_array_equal(outputs["y"], -np.arange(5))
        assert len(np.unique(outputs["z"])) == 5
