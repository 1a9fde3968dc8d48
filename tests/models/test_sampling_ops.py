"""Resize, Upsample, GridSample, RoiAlign and STFT, over their opsets and attribute values."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from models.model_factories import generate_floats
from models.single_node import assert_matches_onnxruntime, run_node
from stridescope.errors import ModelError

COORDINATE_MODES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
BOXES = np.float32([[1.2, 0.7, 7.4, 8.1], [2.3, 3.1, 2.6, 3.2], [-3, -4, 14, 13], [4, 4, 4, 4], [20, 20, 30, 30]])
ROI_INPUTS = [generate_floats(2, 3, 9, 10) - 1, BOXES, np.int64([0, 1, 1, 0, 1])]


@pytest.mark.parametrize(("opset", "expected"), [(10, 10), (16, 2.5)])
def test_roi_align_max_has_the_offset_of_its_opset(opset, expected):
    """The sample is at (2, 2), or at (1.5, 1.5) with the half-pixel offset, where each corner has the weight 1/4."""
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    [y] = run_node(
        "RoiAlign", [x, np.float32([[1, 1, 3, 3]]), np.int64([0])], opset=opset, mode="max", sampling_ratio=1
    )
    assert y.item() == expected


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode):
    options = {"mode": mode, "output_height": 2, "output_width": 3}
    for opset, ratio, scale in itertools.product((10, 16), (0, 3), (1.0, 0.5)):
        assert_matches_onnxruntime(
            "RoiAlign", ROI_INPUTS, opset=opset, sampling_ratio=ratio, spatial_scale=scale, **options
        )


@pytest.mark.slow
@pytest.mark.parametrize("device_kind", ["cpu", "gpu"])
def test_kernels_match_onnxruntime(device_kind):
    assert_matches_onnxruntime(
        "RoiAlign", ROI_INPUTS, device_kind=device_kind, mode="max", output_height=2, output_width=3
    )
    assert_matches_onnxruntime(
        "GridSample", [generate_floats(2, 2, 4, 5), generate_floats(2, 3, 3, 2)], device_kind=device_kind
    )
    assert_matches_onnxruntime(
        "AffineGrid", [generate_floats(2, 2, 3), np.int64([2, 1, 3, 4])], device_kind=device_kind
    )
    assert_matches_onnxruntime(
        "Shrink", [np.arange(-5, 6, dtype=np.int8)], device_kind=device_kind, lambd=1.5, bias=0.5
    )


def test_roi_align_ignores_pixels_outside_its_samples():
    x = np.ones((1, 1, 8, 8), np.float32)
    x[..., 5, 5] = np.inf
    [y] = run_node("RoiAlign", [x, np.float32([[2, 2, 3, 3], [0, 0, 4, 4]]), np.int64([0, 0])])
    assert_allclose(y.ravel(), [1, 1])


def test_grid_sample_pads_with_zeros_beside_an_infinite_pixel():
    [y] = run_node("GridSample", [np.float32([[[[np.inf, 1], [1, 1]]]]), np.float32([[[[-3, -3]]]])])
    assert y.item() == 0


@pytest.mark.parametrize(("mode", "value"), [("nearest", 2**60 + 1), ("linear", 2**30 + 1)])
def test_integers_do_not_pass_through_f32(mode, value):
    x = np.full((1, 1, 2, 2), value)
    assert_array_equal(run_node("GridSample", [x, np.zeros((1, 1, 1, 2), np.float32)], mode=mode)[0], value)
    assert_array_equal(run_node("Resize", [x, None, np.float32([1, 1, 2, 3])], mode=mode)[0], value)


@pytest.mark.parametrize("device_kind", ["reference", None])
def test_resize_rounds_a_tie_that_f32_misses(device_kind):
    """The second coordinate is 1 / (2 / 7) = 3.5."""
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    [y] = run_node(
        "Resize", [np.arange(7, dtype=np.float32), None, None, np.int64([2])], device_kind=device_kind, **options
    )
    assert_array_equal(y, [0, 4])


def test_resize_of_f64_has_f64_weights():
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    [y] = run_node("Resize", [np.float64([0, 1]), None, None, np.int64([4])], **options)
    assert_allclose(y, np.arange(4) / 3, rtol=1e-14)


def test_upsample_of_opset_1():
    [y] = run_node("Upsample", [np.float32([[[[1, 2]]]])], opset=6, height_scale=2.0, width_scale=1.5)
    assert_array_equal(y, [[[[1, 1, 2]] * 2]])


def test_resize_accepts_attributes_that_its_mode_does_not_use():
    inputs = [generate_floats(1, 1, 3, 4), np.float32([0] * 4 + [1] * 4), np.float32([1, 1, 2, 2])]
    assert_matches_onnxruntime("Resize", inputs, cubic_coeff_a=-0.5, extrapolation_value=3.0)


REJECTED_CASES = {
    "coordinate mode": (
        "Resize",
        [generate_floats(3), None, np.float32([2])],
        {"coordinate_transformation_mode": "x"},
        "'x'",
    ),
    "attribute of a later opset": (
        "Resize",
        [generate_floats(3), np.float32([2])],
        {"opset": 10, "nearest_mode": "ceil"},
        "ceil",
    ),
    "pooling mode": ("RoiAlign", ROI_INPUTS, {"mode": "min"}, "'min'"),
    "batch index count": ("RoiAlign", [*ROI_INPUTS[:2], np.int64([0])], {}, "rois"),
    "window length": (
        "STFT",
        [generate_floats(1, 9, 1), np.int64(1), generate_floats(1), np.int64(4)],
        {},
        "frame_length 4",
    ),
}


@pytest.mark.parametrize(("op", "inputs", "options", "message"), REJECTED_CASES.values(), ids=REJECTED_CASES.keys())
def test_invalid_node_is_rejected(op, inputs, options, message):
    with pytest.raises(ModelError, match=message):
        run_node(op, inputs, **options)


@pytest.mark.slow
@pytest.mark.parametrize("coordinates", COORDINATE_MODES)
def test_resize_matches_onnxruntime(coordinates):
    roundings = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    filters = [{"nearest_mode": rounding} for rounding in roundings] + [
        {"mode": "linear", "antialias": k} for k in (0, 1)
    ]
    filters += [
        {"mode": "cubic", "antialias": antialias, "exclude_outside": excludes, "cubic_coeff_a": -0.5}
        for antialias, excludes in itertools.product((0, 1), repeat=2)
    ]
    targets = [([np.float32([0.6, 2.3])], "stretch")]
    targets += [([None, np.int64([3, 13])], policy) for policy in ("stretch", "not_larger", "not_smaller")]
    for options, (target, policy) in itertools.product(filters, targets):
        options |= {"coordinate_transformation_mode": coordinates, "keep_aspect_ratio_policy": policy}
        inputs = [generate_floats(1, 2, 7, 9), np.float32([-0.2, 0.1, 0.7, 0.9]), *target]
        assert_matches_onnxruntime("Resize", inputs, axes=[2, 3], extrapolation_value=7.0, **options)


@pytest.mark.slow
def test_old_resize_and_grid_sample_match_onnxruntime():
    x = generate_floats(1, 2, 5, 7)
    for mode in ("nearest", "linear"):
        assert_matches_onnxruntime("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 1.5, 2.6])
        assert_matches_onnxruntime("Resize", [x, np.float32([1, 1, 0.6, 1.7])], opset=10, mode=mode)
    modes = [(16, "bilinear"), (16, "bicubic"), (20, "linear"), (20, "nearest"), (22, "cubic")]
    for (opset, mode), padding, align in itertools.product(modes, ("zeros", "border", "reflection"), (0, 1)):
        options = {"opset": opset, "mode": mode, "padding_mode": padding, "align_corners": align}
        assert_matches_onnxruntime("GridSample", [x, generate_floats(1, 4, 4, 2) * 1.5], **options)
