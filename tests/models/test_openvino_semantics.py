"""IR layers whose meaning differs from that of the nearest ONNX op, with expected values from the specification."""

import numpy as np
import pytest

import stridescope
from models.model_factories import generate_floats
from models.networks import Network, build_running_sum_network
from models.openvino_cases import I32, F, LayerCase
from stridescope.errors import ModelError
from stridescope.importers.converter import Converter
from stridescope.importers.openvino.ops import CONVERTERS
from support import assert_outputs_equal

X = generate_floats(2, 3, 4)
# With stride 2, these give [1, 10, 102, 20, 203, 30, 300] before padding.
SIGNAL, KERNEL = F([[[1, 2, 3]]]), F([[[1, 10, 100]]])
RAMP = np.arange(11, dtype=F).reshape(1, 1, 11)
SCALES, SIZES = {"shape_calculation_mode": "scales"}, {"shape_calculation_mode": "sizes"}
POOL = {"kernel": 4, "strides": 4, "pads_begin": 0, "exclude-pad": False}


def create_transposed_case(auto_pad, size, type="ConvolutionBackpropData"):
    weights = KERNEL[None] if type.startswith("Group") else KERNEL
    return LayerCase(type, 1, (SIGNAL, weights, [size]), {"strides": 2, "auto_pad": auto_pad})


CASES = {
    "same_upper crops the start": (create_transposed_case("same_upper", 6), F([[[10, 102, 20, 203, 30, 300]]])),
    "same_lower crops the end": (create_transposed_case("same_lower", 6), F([[[1, 10, 102, 20, 203, 30]]])),
    "grouped same_upper": (
        create_transposed_case("same_upper", 4, "GroupConvolutionBackpropData"),
        F([[[102, 20, 203, 30]]]),
    ),
    "scale just below 13 / 11": (
        LayerCase("Interpolate", 11, (RAMP, F([13 / 11]), [2]), SCALES | {"mode": "linear_onnx"}),
        ((np.arange(13, dtype=F) + 0.5) * 11 / 13 - 0.5).clip(0, 10)[None, None],
    ),
    "scale that keeps the size": (
        LayerCase("Interpolate", 11, (RAMP, F([1.05]), [2]), SCALES | {"mode": "cubic"}),
        RAMP,
    ),
    "coordinate just below a tie": (
        LayerCase(
            "Interpolate", 11, (RAMP[..., :7], F([1 / 7]), [2]),
            SCALES | {"mode": "nearest", "nearest_mode": "round_prefer_ceil"}
            | {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        ),
        F([[[3]]]),
    ),
    "interpolated integers": (
        LayerCase(
            "Interpolate", 11, (I32([[[2**24 + 1, 2**24 + 5]]]), [3], [2]),
            SIZES | {"mode": "linear_onnx", "coordinate_transformation_mode": "align_corners"},
        ),
        I32([[[1, 3, 5]]]) + 2**24,
    ),
    "f32 slope for f16 data": (
        LayerCase("PReLU", 1, (np.float16([[-2, 4]]), F([0.5])), {}),
        np.float16([[-1, 4]]),
    ),
    "an infinity stays in its adaptive window": (
        LayerCase("AdaptiveAvgPool", 8, (F([[[1, 2, 6, 4, np.inf]]]), [3]), {}),
        F([[[1.5, 4, np.inf]]]),
    ),
    "reflection of cropped elements": (
        LayerCase("Pad", 12, (F([1, 2, 3, 4]), [-1], [3]), {"pad_mode": "reflect"}),
        F([2, 3, 4, 3, 2, 1]),
    ),
    "ceil_torch counts the whole window": (
        LayerCase("AvgPool", 14, (RAMP[..., :9],), POOL | {"pads_end": 1, "rounding_type": "ceil_torch"}),
        F([[[1.5, 5.5, 2]]]),
    ),
    "dilated average without padding": (
        LayerCase("AvgPool", 16, (RAMP[..., :9],), POOL | {"pads_end": 0, "rounding_type": "ceil", "dilations": 2}),
        F([[[3, 6]]]),
    ),
    "integer square root rounds": (
        LayerCase("Sqrt", 1, (I32([3, 4097 * 4098, 4097 * 4098 + 1]),)),
        I32([2, 4097, 4098]),
    ),
    "slope for dynamic channels": (
        LayerCase("PReLU", 1, (-np.ones((1, 2, 2), F), F([1, 2]))),
        F([[[-1, -1], [-2, -2]]]),
    ),
    "boolean sub is xor": (
        LayerCase("ScatterNDUpdate", 15, (X[0, 0] < 9, [[0], [1], [1]], np.ones(3, bool)), {"reduction": "sub"}),
        np.array([False, True, True, True]),
    ),
    "shrunk axis ignores its stride": (
        LayerCase("StridedSlice", 1, (X, [1], [0], [-1]), {"begin_mask": 1, "end_mask": 0, "shrink_axis_mask": 1}),
        X[0],
    ),
    "attention sink": (
        LayerCase("ScaledDotProductAttention", 13, (F([[[1]]]), F([[[0]]]), F([[[6]]]), F(0), F(1), F([[[0]]]))),
        F([[[3]]]),
    ),
    "seeded random numbers": (
        LayerCase("RandomUniform", 8, (I32([2, 3]), I32(50), I32(100)), {"global_seed": 80, "op_seed": 100}),
        I32([[65, 70, 56], [59, 82, 92]]),
    ),
    # The CPU plugin ignores reduction_axes, and truncates bias.
    "reduction_axes": (
        LayerCase("MVN", 2, (X,), {"reduction_axes": 1, "normalize_variance": False, "eps": 1e-9}),
        X - X.mean(1, keepdims=True),
    ),
    "fractional bias": (
        LayerCase("LRN", 1, (X, [1]), {"alpha": 1, "beta": 1, "bias": 2.5, "size": 1}),
        X / (2.5 + X * X),
    ),
}  # fmt: skip


def run_case(case, path, is_dynamic=False, device="reference"):
    [output] = stridescope.compile(case.save(path, is_dynamic), device).run({"x": case.inputs[0]}).values()
    return output


@pytest.mark.parametrize("device", ["reference", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("case", "expected"), CASES.values(), ids=CASES)
def test_layer_follows_the_specification(case, expected, is_dynamic, device, tmp_path):
    assert_outputs_equal({"y": run_case(case, tmp_path / "net.xml", is_dynamic, device)}, {"y": expected})


def test_slope_applies_to_channels_that_match_at_run_time(tmp_path):
    net = Network()
    net.add_result(net.add_layer("PReLU", net.add_input("x", "?,?,?"), F([1, 2]), name="y"))
    model = stridescope.compile(net.save(tmp_path / "net.xml"), "reference")
    assert model.run({"x": -np.ones((1, 2, 2))})["y"].tolist() == [[[-1, -1], [-2, -2]]]
    assert model.run({"x": -np.ones((1, 1, 2))})["y"].tolist() == [[[-1, -2]]]


def test_constant_range_is_counted_in_f64(tmp_path):
    net = Network()
    steps = net.add_layer("Range", F(0), F(0.3), F(0.1), output_type="f32")
    net.add_result(net.add_layer("Add", net.add_input("x", ""), steps, name="y"))
    outputs = stridescope.compile(net.save(tmp_path / "net.xml"), "reference").run({"x": 0})
    assert_outputs_equal(outputs, {"y": F([0, 0.1, 0.2, 0.3])})


def test_random_integers_keep_their_low_bits(tmp_path):
    case = LayerCase("RandomUniform", 8, ([200], np.int64(0), np.int64(2**60)), {"output_type": "i64"})
    assert set(run_case(case, tmp_path / "net.xml") % 2) == {0, 1}


REJECTED = {
    "unread input": (LayerCase("Round", 5, (X, F(2))), "its input 1 of type f32"),
    "unread variadic input": (LayerCase("Broadcast", 3, (X, [2, 3, 4], [0], [1])), "its input 3 of type i64"),
    "unknown value": (LayerCase("Gelu", 7, (X,), {"approximation_mode": "sigmoid"}), "is not one of erf, tanh"),
    "unchecked opset": (LayerCase("ReLU", 18, (X,)), "its opset is 18"),
    "integer activation": (LayerCase("HSwish", 4, (I32([1]),)), "must have a float type, not i32"),
}


@pytest.mark.parametrize(("case", "message"), REJECTED.values(), ids=REJECTED)
def test_layer_is_rejected(case, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        run_case(case, tmp_path / "net.xml")


UNDEFINED_ATTRIBUTE_CASES = {
    "no version has it": (LayerCase("ReLU", 1, (X,), {"negative_slope": 0.1}), np.maximum(X, 0)),
    "Model Optimizer's pad_value": (
        LayerCase("Pad", 1, (F([1]), [1], [0], F(5)), {"pad_mode": "constant", "pad_value": 0.0}),
        F([5, 1]),
    ),
    "Model Optimizer's output_padding": (
        LayerCase("Convolution", 1, (SIGNAL, KERNEL), {"strides": 1, "output_padding": 1}),
        F([[[321]]]),
    ),
    "added in a later opset": (
        LayerCase("MaxPool", 1, (RAMP[..., :3],), {"kernel": 2, "strides": 1, "dilations": 2}),
        F([[[1, 2]]]),
    ),
    "removed in an earlier opset": (
        LayerCase("MVN", 6, (X, [2]), {"across_channels": True, "normalize_variance": False, "eps": 1e-9}),
        X - X.mean(2, keepdims=True),
    ),
    "misspelled, so the default excludes padding": (
        LayerCase(
            "AvgPool", 1, (SIGNAL,), {"kernel": 2, "strides": 2, "pads_begin": 1, "pads_end": 0, "exclude_pad": False}
        ),
        F([[[1, 2.5]]]),
    ),
}


@pytest.mark.parametrize(("case", "expected"), UNDEFINED_ATTRIBUTE_CASES.values(), ids=UNDEFINED_ATTRIBUTE_CASES)
def test_attribute_that_the_opset_does_not_define_is_ignored(case, expected, tmp_path):
    assert_outputs_equal({"y": run_case(case, tmp_path / "net.xml")}, {"y": expected})


def test_unread_attribute_rejects_the_layer_only_where_it_is_defined(monkeypatch, tmp_path):
    monkeypatch.setitem(CONVERTERS, "Gelu", Converter(lambda emit, op, x: emit.apply("neg", x), "elementwise", ()))
    attributes = {"approximation_mode": "tanh"}
    np.testing.assert_array_equal(run_case(LayerCase("Gelu", 6, (X,), attributes), tmp_path / "opset6.xml"), -X)
    with pytest.raises(ModelError, match="attribute 'approximation_mode' = 'tanh' is not supported"):
        run_case(LayerCase("Gelu", 7, (X,), attributes), tmp_path / "opset7.xml")


def test_seeded_generator_in_a_loop_is_rejected(tmp_path):
    net = build_running_sum_network()
    branch = net.root.find(".//then_body/layers/layer[@type='Identity']")
    branch.set("type", "RandomUniform")
    branch.find("data").set("op_seed", "1")
    with pytest.raises(ModelError, match="RandomUniform with seeds"):
        stridescope.compile(net.save(tmp_path / "net.xml"), "reference")
