"""Extracting a subgraph as a model of its own, with the values of its inputs."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stridescope
from models.networks import WEIGHTS, build_dense_network, build_running_sum_network
from stridescope.errors import InputError
from stridescope.extraction import onnx_writer
from stridescope.model_file import ModelFile
from support import import_openvino

HEADER = '<ir_version: 10, opset_import: ["": 21, "custom": 1]>'
BRANCHED_MODEL = """g (float[batch, 4] x, float[batch, 2] z, bool c) => (y, other)
    <float[2] bias = {1, 2}, int64[1] last = {-1}> {
    [first] a = Relu(x)
    [halve] left, right = Split<axis = 1, num_outputs = 2>(a)
    [shift] b = Add(left, bias)
    d = If(c) <then_branch = t () => (p) { p = Mul(b, right) }, else_branch = e () => (q) { q = Neg(b) }>
    [scale] f = Mul(d, z)
    rows = Shape<end = 1>(f)
    target = Concat<axis = 0>(rows, last)
    [flatten] y = Reshape(f, target)
    other = Abs(z)
}"""
INPUTS = {"x": np.float32([[1, -2, 3, 4]] * 3), "z": np.float32([[2, 3]] * 3), "c": np.array(True)}


def open_model(directory, text):
    onnx.save(onnx.parser.parse_model(HEADER + text), directory / "model.onnx")
    return ModelFile(directory / "model.onnx")


def run_extracted(result):
    onnx.checker.check_model(result["model"], full_check=True)
    return ReferenceEvaluator(onnx.load(result["model"])).run(None, dict(np.load(result["inputs_file"])))


CUTS = {
    "between tensors": ({"from_tensors": "a", "to_tensors": "b"}, ["a"], ["b"], 2),
    "captured tensors and a further input": ({"from_tensors": ["a"], "to_tensors": ["d"]}, ["a", "c"], ["d"], 3),
    "to the dependent outputs": ({"from_tensors": ["d"]}, ["d", "z"], ["y"], 4),
    "from the inputs": ({"to_tensors": ["left", "other"]}, ["x", "z"], ["left", "other"], 3),
    "a layer for its outputs": ({"from_tensors": ["halve"], "to_tensors": ["d"]}, ["left", "right", "c"], ["d"], 2),
    "layers and those between": ({"nodes": ["shift", "scale"]}, ["z", "c", "left", "right"], ["f"], 3),
    "a layer with its shape computation": ({"nodes": ["flatten"]}, ["f"], ["y"], 3),
}


@pytest.mark.parametrize(("arguments", "input_names", "output_names", "node_count"), CUTS.values(), ids=CUTS.keys())
def test_subgraph_computes_the_values_of_the_model(arguments, input_names, output_names, node_count, tmp_path):
    file = open_model(tmp_path, BRANCHED_MODEL)
    result = file.extract(tmp_path / "part.onnx", inputs=INPUTS, **arguments)
    assert [tensor["name"] for tensor in result["inputs"]] == input_names
    assert [tensor["name"] for tensor in result["outputs"]] == output_names
    assert (result["node_count"], result["seeded"], result["inputs"][0]["shape"][0]) == (node_count, False, "batch")
    expected = ReferenceEvaluator(str(file.path)).run(output_names, INPUTS)
    np.testing.assert_equal(run_extracted(result), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "give either"),
        ({"to_tensors": "missing"}, "no tensor or layer 'missing'"),
        ({"from_tensors": "f", "to_tensors": "a"}, "depends on tensor 'f'"),
        ({"from_tensors": "left", "to_tensors": "d"}, "also beginning at 'right'"),
        ({"from_tensors": "a", "to_tensors": "a"}, "contains no op"),
        ({"to_tensors": "a", "output_path": "model.onnx"}, "it is an input"),
    ],
)
def test_invalid_cut_names_the_cause_and_writes_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        open_model(tmp_path, BRANCHED_MODEL).extract(**{"output_path": "part.onnx"} | arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_model_with_an_unknown_op(tmp_path):
    text = "g (float[2] x) => (float[2] y) <float[2] b> { a = Neg(x) b = custom.Mystery(a) y = Abs(b) }"
    file = open_model(tmp_path, text)
    around = file.extract(tmp_path / "around.onnx", "a", "b", inputs={"x": [1, 2]})
    onnx.checker.check_model(around["model"])
    assert np.load(around["inputs_file"])["a"].tolist() == [-1, -2]
    after = file.extract(tmp_path / "after.onnx", "b")
    onnx.checker.check_model(after["model"], full_check=True)
    assert (after["inputs_file"], "Mystery" in after["notices"][0]) == (None, True)


def test_model_is_written_without_input_values(tmp_path):
    file = open_model(tmp_path, "g (float[] x) => (y) <float[2] a> { a = Neg(x) y = Abs(a) }")
    assert file.extract(tmp_path / "part.onnx", "a", save_inputs=False)["notices"] == []
    assert "has no declared shape" in file.extract(tmp_path / "part.onnx", "a")["notices"][0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "part.onnx"]
    with pytest.raises(InputError, match="no input 'z'"):
        file.extract(tmp_path / "part.onnx", "a", inputs={"z": [1]})


def test_ops_on_constants_alone_can_be_extracted(tmp_path):
    file = open_model(tmp_path, "g (float[2] x) => (y) <float[2] w = {1, 2}> { [flip] a = Neg(w) y = Add(x, a) }")
    assert run_extracted(file.extract(tmp_path / "part.onnx", nodes="flip"))[0].tolist() == [-1, -2]


def test_local_functions_are_inlined(tmp_path):
    function = '<domain: "custom", opset_import: ["": 21]> Twice (p) => (q) { r = Identity(p) q = Add(p, r) }'
    file = open_model(tmp_path, f"g (float[2] x) => (y) {{ a = custom.Twice(x) y = custom.Twice(a) }} {function}")
    assert run_extracted(file.extract(tmp_path / "part.onnx", "a", inputs={"x": [1, 2]}))[0].tolist() == [4, 8]


@pytest.mark.parametrize("is_source_external", [False, True])
@pytest.mark.parametrize("max_embedded_bytes", [0, 1 << 30])
def test_weights_are_copied_as_stored(is_source_external, max_embedded_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_EMBEDDED_BYTES", max_embedded_bytes)
    text = "g (float[1, 256] x) => (y) <float s = {2}> { a = Neg(x) d = DequantizeLinear(w, s) y = MatMul(a, d) }"
    model = onnx.parser.parse_model(HEADER + text)
    packed = np.random.default_rng(0).bytes(256 * 128)
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [256, 256], packed, raw=True))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=is_source_external)
    (tmp_path / "output").mkdir()
    result = ModelFile(tmp_path / "model.onnx").extract(tmp_path / "output" / "part.onnx", "a")
    assert (tmp_path / "output" / "part.onnx.data").exists() == (max_embedded_bytes == 0)
    weight = onnx.load(result["model"]).graph.initializer[1]
    assert (weight.data_type, weight.raw_data == packed, result["seeded"]) == (onnx.TensorProto.INT4, True, True)


def test_ir_subgraph_is_an_ir(tmp_path):
    file, x = ModelFile(build_dense_network().save(tmp_path / "net.xml")), np.float32([[1, 2, 3, 4]])
    for arguments, expected in (({"to_tensors": "MatMul_3"}, x @ WEIGHTS), ({"nodes": "y"}, (x @ WEIGHTS).clip(0))):
        result = file.extract(tmp_path / "part.xml", inputs={"x": x}, **arguments)
        outputs = stridescope.compile(result["model"], device="reference").run(dict(np.load(result["inputs_file"])))
        np.testing.assert_allclose(outputs[result["outputs"][0]["name"]], expected, rtol=1e-6)


def test_constants_of_an_ir_body_are_copied(tmp_path):
    path, inputs = build_running_sum_network().save(tmp_path / "net.xml"), {"x": np.float32([[1, -5], [2, 1]])}
    result = ModelFile(path).extract(tmp_path / "part.xml", nodes="sums")
    actual, expected = (stridescope.compile(file, device="reference").run(inputs) for file in (result["model"], path))
    np.testing.assert_equal(actual, expected)


@pytest.mark.slow
def test_openvino_runs_an_extracted_ir(tmp_path):
    result = ModelFile(build_dense_network().save(tmp_path / "net.xml")).extract(tmp_path / "part.xml", "x", "y")
    model = stridescope.compile(result["model"], device="reference")
    inputs = dict(np.load(result["inputs_file"]))
    compiled = import_openvino().Core().compile_model(result["model"], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    outputs = compiled(inputs)
    for name, expected in model.run(inputs).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-5)
