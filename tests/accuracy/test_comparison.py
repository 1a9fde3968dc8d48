"""Matching tensors, their errors, and the causes that are named for them."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest

import stridescope
from accuracy import samples
from accuracy.samples import (
    HEADER,
    analyze,
    build_model,
    compute_sqnr_db,
    compute_tensors,
    generate_images,
    index_by_name,
    save_model,
    save_pair,
)
from stridescope import ImageInput, TextInput
from stridescope.accuracy.distributions import HistogramAccumulator
from stridescope.accuracy.metrics import ErrorAccumulator
from stridescope.accuracy.sample_files import split_samples
from stridescope.errors import InputError
from stridescope.options import InputSpec


def test_errors_equal_those_of_exposed_tensors(cnn_path, quantize_cnn, tmp_path):
    candidate_path, inputs = quantize_cnn(), generate_images()
    report = analyze(cnn_path, candidate_path, inputs)
    tensors = index_by_name(report["tensors"])
    assert list(tensors) == ["c1", "r1", "p", "c2", "c3", "s", "r2", "f", "y"]
    expected, actual = (
        compute_tensors(onnx.load(path), inputs, tensors, tmp_path) for path in (cnn_path, candidate_path)
    )
    for name, tensor in tensors.items():
        cosine = np.vdot(expected[name], actual[name]) / np.linalg.norm(expected[name]) / np.linalg.norm(actual[name])
        assert tensor["sqnr_db"] == pytest.approx(compute_sqnr_db(expected[name], actual[name]), abs=0.05), name
        assert tensor["cosine"] == pytest.approx(cosine, abs=1e-5), name
        assert tensor["max_abs_error"] == pytest.approx(np.abs(expected[name] - actual[name]).max(), rel=1e-3), name
    assert report["outputs"][0]["sqnr_db"] == report["output_sqnr_db"] == tensors["y"]["sqnr_db"]
    assert [weight["name"] for weight in report["weights"]] == ["w1", "w2", "w3", "w4"]
    assert (report["findings"], report["notices"]) == ([], [])
    json.dumps(report, allow_nan=False)


def test_a_local_error_excludes_earlier_layers(cnn_path, quantize_cnn):
    tensors = index_by_name(analyze(cnn_path, quantize_cnn(), generate_images())["tensors"])
    alone_path = quantize_cnn("alone", float_layers=("conv1", "conv3", "dense"))
    alone = index_by_name(analyze(cnn_path, alone_path, generate_images())["tensors"])
    assert tensors["c2"]["local"]["sqnr_db"] == pytest.approx(alone["c2"]["sqnr_db"], abs=0.01)
    assert tensors["c2"]["local"]["sqnr_db"] > tensors["c2"]["sqnr_db"] + 1
    assert tensors["s"]["local"] is None


@pytest.mark.parametrize(
    ("scale_factors", "expected_kind"),
    [({"c2": 0.2}, "clipping"), ({"c2": 16}, "coarse-scale"), ({"w2": 3}, "scale-mismatch")],
)
def test_a_corrupted_scale_has_its_cause_named(cnn_path, quantize_cnn, scale_factors, expected_kind):
    report = analyze(cnn_path, quantize_cnn(scale_factors=scale_factors), generate_images())
    [finding] = report["findings"]
    assert (finding["kind"], finding["node"], [finding["tensor"]]) == (expected_kind, "conv2", list(scale_factors))


def test_quantizer_statistics(tmp_path):
    paths = save_pair(
        tmp_path,
        "(float[2, 4] x) => (float[2, 4] y)",
        "y = Abs (x)",
        "a = Abs (x) q = QuantizeLinear (a, scale, zero) y = DequantizeLinear (q, scale, zero)",
        scale=np.float32(0.5),
        zero=np.uint8(5),
    )
    x = np.array([[0, 1, 1, 200], [0, 1, 2, 300]], np.float32)
    [tensor] = analyze(*paths, {"x": x})["tensors"]
    quantizer = tensor["quantizer"]
    expected = {
        "scale": 0.5,
        "zero_point": 5,
        "range_low": -2.5,
        "range_high": 125,
        "clipped_share": 0.25,
        "levels_used": 4,
    }
    assert {key: quantizer[key] for key in expected} == expected
    assert (quantizer["channels"]["high"], quantizer["channels"]["outliers"]) == ([0, 1, 2, 300], [3])
    assert sum(tensor["histogram"]["reference"]) == sum(tensor["histogram"]["candidate"]) == 8


def test_outlier_channels_under_a_per_tensor_scale(tmp_path):
    weight = np.random.default_rng(0).standard_normal((16, 64)).astype(np.float32)
    weight[:, 7] *= 40
    text = f"{HEADER}(float[32, 16] x) => (float[32, 64] y) {{ [dense] y = MatMul (x, w) }}"
    model, inputs = build_model(text, {}, w=weight), {"x": weight[:, 8:40].T}
    candidate_path = save_model(samples.quantize_qdq(model, inputs, tmp_path), tmp_path / "int8.onnx")
    findings = analyze(save_model(model, tmp_path / "float.onnx"), candidate_path, inputs)["findings"]
    assert {(finding["tensor"], finding["kind"]) for finding in findings} == {
        ("w", "outlier-channels"),
        ("y", "outlier-channels"),
    }
    assert all("1 of 64 channels (7)" in finding["cause"] for finding in findings)


@pytest.mark.parametrize(
    ("value", "expected_kind", "field"), [(300, "overflow", "overflow_share"), (1e-4, "underflow", "flushed_share")]
)
def test_f16_overflow_and_underflow(tmp_path, value, expected_kind, field):
    paths = save_pair(
        tmp_path,
        "(float[8] x) => (float[8] y)",
        "[square] s = Mul (x, x) [root] y = Sqrt (s)",
        "h = Cast <to = 10> (x) s = Mul (h, h) r = Sqrt (s) y = Cast <to = 1> (r)",
    )
    inputs, output_path = {"x": np.full(8, value, np.float32)}, tmp_path / "fixed.onnx"
    report = analyze(*paths, inputs, min_sqnr_db=50, output_path=output_path)
    assert (report["findings"][0]["kind"], report["findings"][0]["tensor"]) == (expected_kind, "s")
    assert index_by_name(report["tensors"])["s"]["f16"][field] == 1
    assert sorted(report["fix"]["float_nodes"]) == ["root", "square"]
    np.testing.assert_allclose(stridescope.compile(output_path, "reference").run(inputs)["y"], inputs["x"], rtol=1e-3)
    json.dumps(report, allow_nan=False)


@pytest.mark.slow
def test_one_model_in_two_precisions(cnn_path, tmp_path):
    inputs = generate_images()
    report = analyze(cnn_path, inputs=inputs, sensitivity=True)
    expected, actual = (stridescope.compile(cnn_path, "reference", dtype).run(inputs)["y"] for dtype in ("f32", "f16"))
    assert report["output_sqnr_db"] == pytest.approx(compute_sqnr_db(expected, actual), abs=0.01)
    assert (report["reference"]["precision"], report["candidate"]["precision"]) == ("f32", "f16")
    assert all(weight["f16"] and 70 < weight["sqnr_db"] < 80 for weight in report["weights"]) and report["weights"]
    assert {"conv1", "conv2", "conv3", "dense"} <= {layer["node"] for layer in report["sensitivity"]}
    fix = analyze(cnn_path, inputs=inputs, min_sqnr_db=report["output_sqnr_db"] + 1, output_path=tmp_path / "f16.onnx")[
        "fix"
    ]
    assert fix["before"]["sqnr_db"] == pytest.approx(report["output_sqnr_db"], abs=1)
    assert fix["before"]["bytes"] <= fix["after"]["bytes"] < cnn_path.stat().st_size


def test_int4_weights_are_unpacked(tmp_path):
    rng = np.random.default_rng(0)
    levels, scales = rng.integers(0, 16, (6, 2, 16), np.uint8), rng.uniform(0.1, 1, (6, 2, 1)).astype(np.float32)
    stored = ((levels - np.float32(8)) * scales).reshape(6, 32).T
    weight = stored + rng.normal(0, 0.01, stored.shape).astype(np.float32)
    paths = save_pair(
        tmp_path,
        "(float[3, 32] x) => (float[3, 6] y)",
        "[dense] y = MatMul (x, w)",
        "y = com.microsoft.MatMulNBits <K = 32, N = 6, bits = 4, block_size = 16> (x, packed, scales)",
        w=weight,
        packed=levels[..., ::2] | levels[..., 1::2] << 4,
        scales=scales.ravel(),
    )
    [record] = analyze(*paths)["weights"]
    assert record["sqnr_db"] == pytest.approx(compute_sqnr_db(weight, stored), abs=0.01)
    assert [record["quantizer"][key] for key in ("dtype", "granularity", "level_count")] == ["u4", "block", 16]


def test_a_folded_batch_norm_matches_its_result(tmp_path):
    weight, gamma = np.random.default_rng(0).standard_normal((2, 2, 1, 1), np.float32), np.float32([2, 3])
    paths = save_pair(
        tmp_path,
        "(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y)",
        "c = Conv (x, w) n = BatchNormalization <epsilon = 0.0> (c, gamma, beta, zeros, ones) y = Tanh (n)",
        "other = Conv (x, folded, beta) y = Tanh (other)",
        w=weight,
        folded=weight * gamma[:, None, None, None],
        gamma=gamma,
        beta=np.float32([1, -1]),
        zeros=np.zeros(2, np.float32),
        ones=np.ones(2, np.float32),
    )
    tensors = analyze(*paths)["tensors"]
    assert [(tensor["name"], tensor["candidate_name"]) for tensor in tensors] == [("n", "other"), ("y", "y")]
    assert tensors[0]["sqnr_db"] > 100


@pytest.mark.slow
def test_samples_are_aggregated_in_constant_memory(cnn_path, quantize_cnn, tmp_path):
    candidate_path, peak_bytes = quantize_cnn(float_layers=("conv1", "conv2", "conv3")), []
    for sample_count in (2, 12):
        (directory := tmp_path / f"samples{sample_count}").mkdir()
        (directory / "._0.npz").write_bytes(b"not a sample")
        for index in range(sample_count):
            np.savez(directory / f"{index}.npz", **generate_images(index, batch=64))
        tracemalloc.start()
        report = analyze(cnn_path, candidate_path, directory)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    inputs = {"x": np.concatenate([generate_images(index, batch=64)["x"] for index in range(12)])}
    expected, actual = (stridescope.compile(path, "reference").run(inputs)["y"] for path in (cnn_path, candidate_path))
    assert report["sample_count"] == 12
    assert report["output_sqnr_db"] == pytest.approx(compute_sqnr_db(expected, actual), abs=0.05)
    assert peak_bytes[1] - peak_bytes[0] < inputs["x"].nbytes / 2


def test_random_inputs_give_a_warning(cnn_path, quantize_cnn):
    with pytest.warns(UserWarning, match="random, which says little about quantization"):
        assert stridescope.analyze_accuracy(cnn_path, quantize_cnn(), device="reference")["has_random_inputs"]


MISMATCH_CASES = {
    "input name": (
        "(float[4] z) => (float[4] y) { y = Abs (z) }",
        "only the reference has 'x'; only the candidate has 'z'",
    ),
    "input shape": (
        "(float[5] x) => (float[5] y) { y = Abs (x) }",
        r"input 'x' is f32 \[4\] in the reference, but f32 \[5\]",
    ),
    "output name": (
        "(float[4] x) => (float[4] z) { z = Abs (x) }",
        "outputs do not correspond: only the reference has 'y'",
    ),
    "output shape": (
        "(float[4] x) => (float[1] y) { y = ReduceSum (x) }",
        r"output 'y' is f32 \[4\] in the reference, but",
    ),
}


@pytest.mark.parametrize(("text", "expected_message"), MISMATCH_CASES.values(), ids=MISMATCH_CASES.keys())
def test_models_that_do_not_correspond(tmp_path, text, expected_message):
    reference = build_model(f"{HEADER}(float[4] x) => (float[4] y) {{ y = Abs (x) }}", {})
    with pytest.raises(InputError, match=expected_message):
        analyze(
            save_model(reference, tmp_path / "a.onnx"), save_model(build_model(HEADER + text, {}), tmp_path / "b.onnx")
        )


def test_an_invalid_sample_is_named(cnn_path, tmp_path):
    (directory := tmp_path / "samples").mkdir()
    with pytest.raises(InputError, match=r"has no \.npz or \.npy file"):
        analyze(cnn_path, inputs=directory)
    np.savez(directory / "a.npz", **generate_images())
    np.savez(directory / "b.npz", x=np.ones((1, 3)))
    with pytest.raises(InputError, match=r"b\.npz: input 'x' has shape"):
        analyze(cnn_path, inputs=directory)


def test_masks_do_not_hide_the_error():
    accumulator, lowest = ErrorAccumulator(), np.finfo(np.float32).min
    accumulator.add_values(np.float32([10, lowest, -np.inf]), np.float32([11, -65504, -np.inf]))
    assert accumulator.build_record() == {"sqnr_db": 20, "cosine": 1, "max_abs_error": 1}


def test_a_histogram_grows_with_later_samples():
    accumulator, arrays = HistogramAccumulator(), [np.float32([0, 1]), np.float32([-2.9, 0.5, 3.9])]
    for array in arrays:
        accumulator.add_values(array, array, float(array.min()), float(array.max()))
    histogram = accumulator.build_record()
    indices = np.repeat(np.arange(bin_count := len(histogram["reference"])), histogram["reference"]) + 0.5
    centers = histogram["low"] + indices * (histogram["high"] - histogram["low"]) / bin_count
    np.testing.assert_allclose(centers, np.sort(np.concatenate(arrays)), atol=0.09)


def test_each_text_and_image_is_a_sample(tmp_path):
    for name in ("b.JPG", "a.png", "labels.txt"):
        (tmp_path / name).touch()
    images = (ImageInput(str(tmp_path), normalization="imagenet"),)
    expected = [(ImageInput(str(tmp_path / name), normalization="imagenet"),) for name in ("a.png", "b.JPG")]
    assert [spec.images for spec in split_samples(InputSpec(images=images))] == expected
    texts = [spec.text for spec in split_samples(InputSpec(text=TextInput(("a", "b"))))]
    assert texts == [TextInput((text,), uses_tokenizer_length=False) for text in "ab"]
