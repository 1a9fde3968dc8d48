"""The host fallback and function bodies: each node has its own opset's meaning, or is rejected."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from models.model_factories import generate_floats, generate_integers
from models.single_node import assert_matches_onnxruntime, run_node
from stridescope.errors import ModelError
from stridescope.importers.onnx.fallback import FUNCTION_BODY_VERSIONS
from stridescope.importers.onnx.host_implementations import HOST_IMPLEMENTATIONS

TRAINING = "ai.onnx.preview.training."
DATA_DEPENDENT = {"is_data_dependent": True}


def test_unchecked_host_version_is_rejected(monkeypatch):
    monkeypatch.setitem(HOST_IMPLEMENTATIONS, "Det", replace(HOST_IMPLEMENTATIONS["Det"], versions=(22,)))
    assert_allclose(run_node("Det", [np.float32([[1, 2], [3, 4]])], opset=22), [-2])
    with pytest.raises(ModelError, match="version 11 of this op has no checked implementation"):
        run_node("Det", [generate_floats(2, 2)], opset=21)


def test_unchecked_function_body_is_rejected(monkeypatch):
    monkeypatch.delitem(FUNCTION_BODY_VERSIONS, "Softsign")
    with pytest.raises(ModelError, match="version 22 of this op has no checked implementation"):
        run_node("Softsign", [generate_floats(2)], opset=22)


def test_checked_versions_exist():
    defined = {
        (f"{schema.domain}.{schema.name}".lstrip("."), schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
    }
    host_versions = {title: implementation.versions or () for title, implementation in HOST_IMPLEMENTATIONS.items()}
    tables = (*host_versions.items(), *FUNCTION_BODY_VERSIONS.items())
    assert {(title, version) for title, versions in tables for version in versions} <= defined


def make_deformable_case(height, group, offset_group):
    inputs = [
        generate_floats(2, 4, height, 6),
        generate_floats(6, 4 // group, 1, 3),
        generate_floats(2, offset_group * 6, height + 1, 2),
    ]
    inputs += [generate_floats(6), generate_floats(2, offset_group * 3, height + 1, 2)]
    geometry = {"strides": [1, 2], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    return "DeformConv", inputs, {"group": group, "offset_group": offset_group} | geometry


HOST_CASES = {
    "deformable": make_deformable_case(5, 2, 1),
    "deformable height 1": make_deformable_case(1, 1, 2),
    "batch norm training": (
        "BatchNormalization",
        [
            generate_floats(4, 3, 2),
            generate_floats(3),
            generate_floats(3, seed=1),
            generate_floats(3, seed=2),
            np.abs(generate_floats(3)),
        ],
        {"outputs": 3, "training_mode": 1, "momentum": 0.7, "epsilon": 0.01},
    ),
    **{
        f"max pool indices {order}": (
            "MaxPool",
            [generate_integers(-90, 90, 2, 2, 19, 12, dtype=np.int8)],
            {"outputs": 2, "kernel_shape": [9, 8], "pads": [1, 2, 3, 0], "strides": [2, 3], "storage_order": order},
        )
        for order in (0, 1)
    },
    "DFT-17 default axis": ("DFT", [generate_floats(2, 6, 5, 1)], {"opset": 17, "onesided": 1}),
    "DFT-20 default axis": ("DFT", [generate_floats(2, 6, 5, 2), np.int64(9)], {"opset": 20, "inverse": 1}),
    "STFT": ("STFT", [generate_floats(2, 30, 1), np.int64(3), generate_floats(7)], DATA_DEPENDENT),
    "STFT complex": (
        "STFT",
        [generate_floats(2, 30, 2), np.int64(3), None, np.int64(8)],
        {"onesided": 0} | DATA_DEPENDENT,
    ),
    "unique": ("Unique", [generate_integers(0, 2, 6, 2) + 2**60], {"outputs": 4, "axis": -2, "sorted": 0}),
    "col2im": ("Col2Im", [generate_floats(2, 8, 20), np.int64([4, 5]), np.int64([2, 2])], {"pads": [1, 0, 0, 1]}),
    "mel": ("MelWeightMatrix", [np.int64(8), np.int64(64), np.int64(8192), np.float32(20), np.float32(3800)], {}),
    "reduce": ("ReduceL2", [generate_floats(2, 3, 4), np.int64([0, -1])], {"keepdims": 0} | DATA_DEPENDENT),
    "cumsum": (
        "CumSum",
        [generate_integers(0, 9, 3, 4) + 2**55, np.int64(1)],
        {"exclusive": 1, "reverse": 1} | DATA_DEPENDENT,
    ),
    "slice": ("Slice", [generate_floats(4, 5), *np.int64([[3], [0], [1], [-2]])], DATA_DEPENDENT),
    "squeeze": ("Squeeze", [generate_floats(1, 3, 1), np.int64([2])], DATA_DEPENDENT),
    "unsqueeze": ("Unsqueeze", [generate_floats(2, 3), np.int64([0, 3])], DATA_DEPENDENT),
    "Upsample-9": (
        "Upsample",
        [generate_floats(1, 2, 3, 4), np.float32([1, 1, 1.5, 2])],
        {"opset": 9, "mode": "linear"} | DATA_DEPENDENT,
    ),
    "celu negative alpha": ("Celu", [generate_floats(9)], {"alpha": -2.0}),
    "affine grid": ("AffineGrid", [generate_floats(2, 3, 4), np.int64([2, 1, 3, 49, 4])], {"align_corners": 1}),
    "affine grid half pixel": ("AffineGrid", [generate_floats(2, 2, 3), np.int64([2, 1, 1, 107])], {}),
}


@pytest.mark.parametrize(("op", "inputs", "options"), HOST_CASES.values(), ids=HOST_CASES.keys())
def test_node_matches_onnxruntime(op, inputs, options):
    assert_matches_onnxruntime(op, inputs, **options)


def test_resize_with_data_dependent_scales_has_its_own_opset():
    inputs = [np.float32([[0, 4]]), np.float32([1, 2])]
    assert_array_equal(run_node("Resize", inputs, opset=10, mode="linear", **DATA_DEPENDENT), [[[0, 2, 4, 4]]])
    inputs.insert(1, None)
    assert_array_equal(run_node("Resize", inputs, opset=13, mode="linear", **DATA_DEPENDENT), [[[0, 1, 3, 4]]])


@pytest.mark.parametrize(("opset", "expected"), [(23, [np.nan, 240]), (24, [240, 240])])
def test_infinity_saturates_in_fnuz_from_opset_24(opset, expected):
    [y] = run_node("Cast", [np.float32([np.inf, 1e6])], opset=opset, to=onnx.TensorProto.FLOAT8E4M3FNUZ)
    assert_array_equal(y, expected)


def test_cast_to_int4_rounds_to_nearest_even():
    [y] = run_node("Cast", [np.float32([0.9, -0.6, 1.5, 2.5, 9])], to=onnx.TensorProto.INT4)
    assert_array_equal(y, [1, -1, 2, 2, -7])


def test_qlinear_matmul_keeps_float8_fractions():
    a, b, zero = (np.array(x, ml_dtypes.float8_e4m3fn) for x in ([[0.5, 1.5]], [[0.5, 448], [1.5, 448]], 0))
    inputs = [a, np.float32(2), zero, b, np.float32(1), zero, np.float32(2), zero]
    assert_array_equal(run_node("QLinearMatMul", inputs), [[[2.5, 448]]])


def test_adam_keeps_f64_for_several_tensors():
    x, gradient, zeros = np.float64([1 + 1e-12]), np.float64([2]), np.zeros(1)
    inputs = [np.array(0.25), np.int64(0), x, x, gradient, gradient, *[zeros] * 4]
    outputs = run_node(f"{TRAINING}Adam", inputs, 6, alpha=0.5, beta=0.75, epsilon=0.0)
    assert_array_equal(outputs, [x - 0.25] * 2 + [[1]] * 4)


def test_unknown_momentum_mode_is_rejected():
    inputs = [np.array(0.1, np.float32), np.int64(0), *[generate_floats(2)] * 3]
    with pytest.raises(ModelError, match="'mode' = 'other'"):
        run_node(f"{TRAINING}Momentum", inputs, 2, alpha=0.5, beta=0.5, norm_coefficient=0.0, mode="other")


def test_dropout_has_a_default_ratio_in_training_mode():
    y, mask = run_node("Dropout", [np.ones(4000, np.float32), None, np.array(True)], 2, seed=1)
    assert_array_equal(y, 2 * mask)
    assert abs(mask.mean() - 0.5) < 0.03


def test_bernoulli_gives_one_with_the_input_probability():
    [y] = run_node("Bernoulli", [np.tile(np.float32([0, 0.2, 1]), (4000, 1))], seed=1.0, dtype=onnx.TensorProto.INT32)
    assert y.dtype == np.int32
    assert_allclose(y.mean(0), [0, 0.2, 1], atol=0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_shrink_follows_its_formula(dtype):
    x = np.arange(0 if dtype == np.uint8 else -5, 6).astype(dtype)
    for threshold, bias in itertools.product((0.0, 1.5, 2.0), (0.0, 0.5, 1.0, -1.5)):
        expected = np.select([x < -threshold, x > threshold], [x + bias, x - bias]).astype(dtype)
        assert_array_equal(run_node("Shrink", [x], lambd=threshold, bias=bias)[0], expected)


@pytest.mark.parametrize("opset", [9, 13, 29])
def test_mean_variance_normalization_does_not_cancel(opset):
    x = generate_floats(2, 3, 4, 5) + 1000
    centered = x - x.mean((0, 2, 3), np.float64, keepdims=True)
    [y] = run_node("MeanVarianceNormalization", [x], opset=opset)
    assert_allclose(y, centered / centered.std((0, 2, 3), keepdims=True), atol=5e-4)


def test_affine_grid_of_one_row_is_finite():
    [grid] = run_node("AffineGrid", [np.eye(2, 3, dtype=np.float32)[None], np.int64([1, 1, 1, 3])], align_corners=1)
    assert_array_equal(grid, [[[[-1, -1], [0, -1], [1, -1]]]])


@pytest.mark.slow
def test_function_bodies_match_onnxruntime():
    x = generate_floats(3, 4) * 3
    for op, opset in itertools.product(("Mish", "Softsign", "ThresholdedRelu"), (18, 22)):
        assert_matches_onnxruntime(op, [x], opset=opset)
    for name, periodic in itertools.product(("Hann", "Hamming", "Blackman"), (0, 1)):
        assert_matches_onnxruntime(f"{name}Window", [np.int64(400)], periodic=periodic)
    losses = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    for op, opset, reduction, ignored in itertools.product(losses, (12, 13, 22), ("none", "sum", "mean"), (None, 1)):
        for weights in ([], [np.abs(generate_floats(4))]):
            inputs = [generate_floats(5, 4, 3), generate_integers(0, 4, 5, 3), *weights]
            assert_matches_onnxruntime(op, inputs, opset=opset, reduction=reduction, ignore_index=ignored)
