"""Ranking layers by sensitivity, and writing the mixed-precision model."""

from collections import Counter

import numpy as np
import onnx
import pytest

import stridescope
from accuracy import samples
from accuracy.samples import (
    analyze,
    build_model,
    compute_sqnr_db,
    generate_images,
    generate_tokens,
    index_by_name,
    save_model,
)
from stridescope.accuracy import subgraph_execution
from stridescope.errors import InputError
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from support import get_device, import_onnxruntime

CNN_LAYERS = ("conv1", "conv2", "conv3", "dense")


def measure_sqnr_db(reference_path, path, inputs):
    expected, actual = (stridescope.compile(source, "reference").run(inputs)["y"] for source in (reference_path, path))
    return compute_sqnr_db(expected, actual)


def count_ops(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.slow
def test_a_gain_equals_that_of_quantizing_without_the_layer(cnn_path, quantize_cnn):
    inputs = generate_images()
    report = analyze(cnn_path, quantize_cnn(), inputs, sensitivity=True)
    gains = {layer["node"]: layer["sqnr_gain_db"] for layer in report["sensitivity"]}
    assert list(gains.values()) == sorted(gains.values(), reverse=True)
    expected = {
        name: measure_sqnr_db(cnn_path, quantize_cnn("other", float_layers=[name]), inputs) - report["output_sqnr_db"]
        for name in CNN_LAYERS
    }
    assert gains == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "layer"), [("c1", "conv1"), ("w3", "conv3"), ("y", "dense")])
def test_a_corrupted_layer_is_ranked_first_and_repaired(cnn_path, quantize_cnn, tmp_path, tensor, layer):
    inputs, output_path = generate_images(), tmp_path / "fixed.onnx"
    target_db = measure_sqnr_db(cnn_path, quantize_cnn(), inputs) - 2
    candidate_path = quantize_cnn("corrupt", scale_factors={tensor: 8})
    report = analyze(cnn_path, candidate_path, inputs, min_sqnr_db=target_db, output_path=output_path)
    fix = report["fix"]
    assert (report["sensitivity"][0]["node"], fix["float_nodes"], fix["nodes_to_exclude"]) == (layer, [layer], [layer])
    onnx.checker.check_model(output_path, full_check=True)
    assert count_ops(output_path)["QuantizeLinear"] == 3
    assert measure_sqnr_db(cnn_path, output_path, inputs) == pytest.approx(fix["sqnr_db"], abs=0.02)
    assert report["passed"] and fix["after"]["sqnr_db"] >= target_db > fix["before"]["sqnr_db"]
    assert (fix["before"]["bytes"], fix["after"]["bytes"]) == (
        candidate_path.stat().st_size,
        output_path.stat().st_size,
    )


def test_no_selected_layer_is_unnecessary(cnn_path, quantize_cnn):
    inputs, candidate_path = generate_images(), quantize_cnn(scale_factors={"c2": 20, "c3": 20})
    report = analyze(cnn_path, candidate_path, inputs, sensitivity=True, min_sqnr_db=30)
    assert (sorted(report["fix"]["float_nodes"]), report["fix"]["path"], report["passed"]) == (
        ["conv2", "conv3"],
        None,
        False,
    )


def test_an_unreachable_target_writes_nothing(tmp_path):
    signature = '<ir_version: 8, opset_import: ["": 17]> graph ({0}[64] x) => ({0}[64] y) {{ [tanh] y = Tanh (x) }}'
    paths = [
        save_model(build_model(signature.format(dtype), {}), tmp_path / f"{dtype}.onnx")
        for dtype in ("float", "float16")
    ]
    report = analyze(*paths, min_sqnr_db=120, output_path=tmp_path / "fixed.onnx")
    assert 60 < report["fix"]["reachable_sqnr_db"] < 90
    assert (report["passed"], report["fix"]["path"], sorted(tmp_path.iterdir())) == (False, None, sorted(paths))


def test_an_input_is_never_overwritten(cnn_path, quantize_cnn):
    candidate_path = quantize_cnn()
    for path in (cnn_path, candidate_path):
        with pytest.raises(InputError, match="it is an input"):
            analyze(cnn_path, candidate_path, min_sqnr_db=50, output_path=path)


def test_a_float_layer_is_converted_to_the_opset_of_the_candidate(tmp_path):
    text = '<ir_version: 8, opset_import: ["": {}]> graph (float[n, 8] x) => (float[n, 1] y) {{ {} }}'
    reference = build_model(text.format(11, "[mean] y = ReduceMean <axes = [1]> (x)"), {})
    body = "m = ReduceMean (x, axes) q = QuantizeLinear (m, scale, zero) y = DequantizeLinear (q, scale, zero)"
    candidate = build_model(text.format(18, body), {}, axes=np.int64([1]), scale=np.float32(1), zero=np.int8(0))
    paths = [save_model(model, tmp_path / f"{index}.onnx") for index, model in enumerate((reference, candidate))]
    assert analyze(*paths, min_sqnr_db=80, output_path=tmp_path / "fixed.onnx")["passed"]
    onnx.checker.check_model(tmp_path / "fixed.onnx", full_check=True)
    assert measure_sqnr_db(paths[0], tmp_path / "fixed.onnx", {"x": np.float32([[1, 2] * 4] * 3) + 1e-3}) > 80


@pytest.mark.slow
def test_ranking_reruns_only_later_layers(cnn_path, quantize_cnn, monkeypatch):
    run_subgraph, output_names = subgraph_execution._SubgraphPlan.run_subgraph, []

    def record_run(plan, index, values, sizes):
        subgraph = plan._subgraphs[index]
        output_names.extend(map(subgraph.graph.get_name, subgraph.outputs))
        return run_subgraph(plan, index, values, sizes)

    candidate_path = quantize_cnn()
    monkeypatch.setattr(subgraph_execution._SubgraphPlan, "run_subgraph", record_run)
    analyze(cnn_path, candidate_path, generate_images())
    comparison_counts = Counter(output_names)
    analyze(cnn_path, candidate_path, generate_images(), sensitivity=True)
    counts = Counter(output_names) - comparison_counts - comparison_counts
    # Each runs once for the baseline, once for itself, and once for each layer that it depends on.
    assert [counts[name] for name in ("c1", "c2", "c3", "y")] == [2, 3, 3, 5]


@pytest.mark.slow
def test_kernels_are_built_once_for_all_layers_and_shapes(encoder_path, tmp_path, monkeypatch):
    model = samples.quantize_qdq(onnx.load(encoder_path), generate_tokens(), tmp_path, scale_factors={"wv": 8})
    candidate_path, inputs = save_model(model, tmp_path / "int8.onnx"), [generate_tokens(n, n) for n in (12, 5, 9)]
    expected = analyze(encoder_path, candidate_path, inputs, sensitivity=True)
    build_program, sources = OpenclDeviceBase.build_program, []
    monkeypatch.setattr(
        OpenclDeviceBase, "build_program", lambda self, text: sources.append(text) or build_program(self, text)
    )
    actual = analyze(encoder_path, candidate_path, inputs, device=get_device(), sensitivity=True)
    assert actual["sensitivity"][0]["node"] == "value"
    for kind, key, metric in (("tensors", "name", "sqnr_db"), ("sensitivity", "node", "sqnr_gain_db")):
        expected_db, actual_db = ({row[key]: row[metric] for row in report[kind]} for report in (expected, actual))
        assert actual_db == pytest.approx(expected_db, abs=0.3)
    # For each model: its plan, its recomputed tensors and its layers. And the candidate's layers alone.
    assert len(sources) <= 2 * 7


@pytest.mark.slow
@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic", "f16"])
@pytest.mark.parametrize("model_name", ["cnn", "encoder"])
def test_each_form_of_onnxruntime(request, tmp_path, model_name, form):
    reference_path, output_path = request.getfixturevalue(f"{model_name}_path"), tmp_path / "fixed.onnx"
    inputs = generate_images() if model_name == "cnn" else generate_tokens()
    candidate_path = samples.quantize_with_onnxruntime(form, reference_path, inputs)
    report = analyze(reference_path, candidate_path, inputs)
    layer_names = {"cnn": CNN_LAYERS, "encoder": ("embed", "query", "key", "value", "project")}[model_name]
    assert {weight["node"] for weight in report["weights"]} >= set(layer_names)
    assert min(record["sqnr_db"] for record in (*report["tensors"], *report["weights"])) > 15
    renamed_path = save_model(samples.rename_tensors(onnx.load(candidate_path)), tmp_path / "renamed.onnx")
    renamed = index_by_name(analyze(reference_path, renamed_path, inputs)["tensors"])
    assert {name: tensor["sqnr_db"] for name, tensor in renamed.items()} == {
        tensor["name"]: tensor["sqnr_db"] for tensor in report["tensors"]
    }
    target_db = report["output_sqnr_db"] + 2
    fix = analyze(reference_path, candidate_path, inputs, min_sqnr_db=target_db, output_path=output_path)["fix"]
    onnx.checker.check_model(output_path, full_check=True)
    assert fix["confirmed_on"] == "ONNX Runtime" and 0 < len(fix["float_nodes"]) < fix["layer_count"]
    other_inputs = generate_images(1, batch=2) if model_name == "cnn" else generate_tokens(1, length=7)
    session = import_onnxruntime().InferenceSession(output_path)
    expected = stridescope.compile(reference_path, "reference").run(inputs)["y"]
    assert compute_sqnr_db(expected, session.run(None, inputs)[0]) >= target_db
    assert np.isfinite(session.run(None, other_inputs)[0]).all()


def test_integers_are_followed_through_a_split(tmp_path):
    paths = samples.save_pair(
        tmp_path,
        "(float[2, 8] x) => (float[2, 4] y)",
        "a, b = Split <axis = 1, num_outputs = 2> (x) [first] s = Sigmoid (a) [product] y = Mul (s, b)",
        """q = QuantizeLinear (x, scale, zero) qa, qb = Split <axis = 1, num_outputs = 2> (q)
        qs = com.microsoft.QLinearSigmoid (qa, scale, zero, coarse, zero)
        qy = com.microsoft.QLinearMul (qs, coarse, zero, qb, scale, zero, scale, zero)
        y = DequantizeLinear (qy, scale, zero)""",
        scale=np.float32(0.02),
        coarse=np.float32(0.4),
        zero=np.uint8(128),
    )
    inputs = {"x": np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8)}
    report = analyze(*paths, inputs, min_sqnr_db=30, output_path=tmp_path / "fixed.onnx")
    assert [tensor["name"] for tensor in report["tensors"]] == ["x", "a", "b", "s", "y"]
    assert report["fix"]["float_nodes"] == ["first"]
    assert measure_sqnr_db(paths[0], tmp_path / "fixed.onnx", inputs) >= 30


def test_a_branch_counts_as_one_layer(tmp_path):
    template = """t = Tanh (x) positive = ReduceMax <keepdims = 0> (t) condition = Cast <to = 9> (positive)
    [branch] y = If (condition) <then_branch = a () => (float[8] r) {{ {} }},
        else_branch = b () => (float[8] e) {{ e = Neg (t) }}>"""
    bodies = "r = Abs (t)", "m = Abs (t) q = QuantizeLinear (m, scale) r = DequantizeLinear (q, scale)"
    paths = samples.save_pair(
        tmp_path, "(float[8] x) => (float[8] y)", *map(template.format, bodies), scale=np.float32(0.3)
    )
    inputs = {"x": np.linspace(0.1, 2, 8, dtype=np.float32)}
    report = analyze(*paths, inputs, min_sqnr_db=60, output_path=tmp_path / "fixed.onnx")
    assert report["fix"]["float_nodes"] == ["branch"] and "counts as one layer" in report["notices"][0]
    assert measure_sqnr_db(paths[0], tmp_path / "fixed.onnx", inputs) >= 60
