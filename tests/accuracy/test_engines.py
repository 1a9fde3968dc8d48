"""The analysis on ONNX Runtime and OpenVINO."""

import numpy as np
import pytest

from accuracy import samples
from accuracy.samples import analyze, generate_images, index_by_name
from stridescope.errors import InputError
from support import import_onnxruntime, import_openvino

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_another_engine_agrees_with_the_reference_device(cnn_path, engine):
    inputs = generate_images(batch=64)
    candidate_path = samples.quantize_with_onnxruntime("qdq", cnn_path, inputs)
    expected = analyze(cnn_path, candidate_path, inputs, sensitivity=True)
    actual = analyze(cnn_path, candidate_path, inputs, device=None, engine=engine, sensitivity=True)
    for kind, key, metric in (("tensors", "name", "sqnr_db"), ("sensitivity", "node", "sqnr_gain_db")):
        expected_db, actual_db = ({row[key]: row[metric] for row in report[kind]} for report in (expected, actual))
        assert actual_db == pytest.approx(expected_db, abs=0.5)
    assert actual["runtime"]["unfused_quantizers"] and actual["runtime"]["reference_latency_ms"] > 0


def test_unfused_quantizers_and_float_layers_are_listed(cnn_path, quantize_cnn):
    import_onnxruntime()
    candidate_path = quantize_cnn(float_layers=["conv3"])
    runtime = analyze(cnn_path, candidate_path, generate_images(), device=None, engine="onnxruntime")["runtime"]
    layers = index_by_name(runtime["float_layers"])
    assert layers["conv1"]["reason"] == "The file quantizes only its weights."
    assert layers["conv3"]["reason"] == "The file leaves it in float."
    assert "It dequantizes a weight on every run." in {node["reason"] for node in runtime["unfused_quantizers"]}
    times = [node["time_us"] for node in runtime["float_layers"]]
    assert times == sorted(times, reverse=True) and 0 < sum(times) < runtime["kernel_time_us"]


def test_one_model_on_two_engines(cnn_path):
    import_onnxruntime()
    report = analyze(cnn_path, inputs=generate_images(), b_engine="onnxruntime")
    assert report["candidate"]["engine"] == "onnxruntime" and report["candidate"]["precision"] == "f32"
    assert len(report["tensors"]) == 9 and all(tensor["local"]["sqnr_db"] > 100 for tensor in report["tensors"])


def test_an_ir_is_matched_with_its_onnx_source(cnn_path, tmp_path):
    openvino, ir_path = import_openvino(), tmp_path / "cnn.xml"
    openvino.save_model(openvino.Core().read_model(cnn_path), ir_path, compress_to_fp16=True)
    report = analyze(cnn_path, ir_path, generate_images(), sensitivity=True, min_sqnr_db=100)
    assert {"c1", "c2", "c3", "y"} <= {tensor["name"] for tensor in report["tensors"] if 60 < tensor["sqnr_db"] < 90}
    assert {"w1", "w2", "w3", "w4"} <= {weight["name"] for weight in report["weights"] if weight["f16"]}
    assert sorted(report["fix"]["float_nodes"]) == ["conv1", "conv2", "conv3", "dense"]
    with pytest.raises(InputError, match="only if both models are ONNX files"):
        analyze(cnn_path, ir_path, min_sqnr_db=100, output_path=tmp_path / "fixed.onnx")


def test_the_form_that_nncf_writes(tmp_path):
    """A smoothing factor, a FakeQuantize, and a weight that is stored as integers with a scale."""
    openvino, rng = import_openvino(), np.random.default_rng(0)
    ops, factor = openvino.opset13, rng.uniform(0.5, 2, 16).astype(np.float32)
    weight = rng.standard_normal((16, 8), np.float32)
    scale = np.abs(weight / factor[:, None]).max(axis=0, keepdims=True) / 127
    integers = np.rint(weight / factor[:, None] / scale).astype(np.int8)
    for name in ("float", "int8"):
        x = ops.parameter([32, 16], np.float32, name="x")
        operands = x, ops.constant(weight, name="w")
        if name == "int8":
            smoothed = ops.fake_quantize(ops.multiply(x, factor), *np.float32([-8, 8, -8, 8]), 256)
            operands = smoothed, ops.multiply(ops.convert(ops.constant(integers), np.float32), scale)
        y = ops.matmul(*operands, False, False, name="dense")
        y = ops.fake_quantize(y, *np.float32([-2, 2, -2, 2]), 256) if name == "int8" else y
        y.output(0).set_names({"y"})
        openvino.save_model(openvino.Model([y], [x]), tmp_path / f"{name}.xml", compress_to_fp16=False)
    report = analyze(tmp_path / "float.xml", tmp_path / "int8.xml", sensitivity=True)
    [record], [finding] = report["weights"], report["findings"]
    assert record["sqnr_db"] == pytest.approx(
        samples.compute_sqnr_db(weight / factor[:, None], integers * scale), abs=0.01
    )
    assert (record["quantizer"]["dtype"], record["quantizer"]["granularity"]) == ("i8", "channel")
    assert (finding["kind"], finding["node"], report["sensitivity"][0]["node"]) == ("clipping", "dense", "dense")
