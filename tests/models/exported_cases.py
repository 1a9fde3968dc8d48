"""Single-node cases for the ops that old exporters and ONNX Runtime's tools write."""
# ruff: noqa: E501

import numpy as np
import onnx

from models.contrib_cases import NodeCase
from models.model_factories import generate_floats, generate_integers, parse_model

F, MS = np.float32, "com.microsoft."
IMAGE, TOKENS, VECTOR = generate_floats(2, 3, 6, 8), generate_floats(2, 3, 8), generate_floats(8)
BYTES = generate_integers(0, 100, 1, 5, 5, 4, dtype=np.uint8)
ROIS = F([[0, 1, 1, 9, 7], [1, -3, 5, 40, 40], [0, 30, 30, 20, 20]])
FILTERS = generate_integers(-8, 8, 3, 4, 3, 3, dtype=np.int8)
PACKED, SCALES = generate_integers(0, 256, 20, dtype=np.uint8), F([0.5, 2, 3])
CASES = {
    "ImageScaler": ("ImageScaler", [IMAGE], {"opset": 7, "scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    "Scale": ("Scale", [IMAGE], {"opset": 7, "scale": 0.5}),
    "Affine": ("Affine", [IMAGE], {"opset": 7, "alpha": 2.0, "beta": 1.0}),
    "ScaledTanh": ("ScaledTanh", [IMAGE], {"opset": 7, "alpha": 2.0, "beta": 0.5}),
    "ParametricSoftplus": ("ParametricSoftplus", [IMAGE], {"opset": 7, "alpha": 2.0, "beta": 0.5}),
    "ThresholdedRelu-1": ("ThresholdedRelu", [IMAGE], {"opset": 7, "alpha": 0.5}),
    "Crop": ("Crop", [IMAGE], {"opset": 7, "border": [1, 2, 3, 1]}),
    "Crop to a size": ("Crop", [IMAGE], {"opset": 7, "border": [1, 2, 0, 0], "scale": [3, 2]}),
    "DynamicSlice": ("DynamicSlice", [IMAGE, [1], [-2], [3]], {"opset": 9}),
    "MeanVarianceNormalization-1": ("MeanVarianceNormalization", [IMAGE], {"opset": 7, "across_channels": 1}),
    "MaxRoiPool": ("MaxRoiPool", [IMAGE, ROIS], {"pooled_shape": [2, 3], "spatial_scale": 0.5}),
    "LayerNorm-1": ("LayerNormalization", [TOKENS, VECTOR, VECTOR], {"opset": 12, "outputs": 3, "epsion": 1.0}),
    "SimplifiedLayerNormalization": ("SimplifiedLayerNormalization", [TOKENS, VECTOR], {"outputs": 2}),
    "TransposeMatMul": (f"{MS}TransposeMatMul", [TOKENS, TOKENS], {"transB": 1, "alpha": 0.5}),
    "TransposeMatMul of A": (f"{MS}TransposeMatMul", [TOKENS, TOKENS], {"transA": 1}),
    "GatherND": (f"{MS}GatherND", [TOKENS, [[1, 2], [0, 0]]], {}),
    "Trilu": (f"{MS}Trilu", [TOKENS, 1], {"upper": 0}),
    "GridSample": (f"{MS}GridSample", [IMAGE, generate_floats(2, 2, 3, 2)], {"mode": "bicubic", "padding_mode": "border", "align_corners": 1}),
    "Range": (f"{MS}Range", [np.int32(2), np.int32(7)], {}),
    "Range with a step": (f"{MS}Range", [np.int32(2), np.int32(7), np.int32(2)], {}),
    "ExpandDims": (f"{MS}ExpandDims", [TOKENS, np.int32(-1)], {}),
    "CDist": (f"{MS}CDist", [TOKENS[0], TOKENS[1, :2]], {"metric": "euclidean"}),
    "Bnb4 fp4": (f"{MS}MatMulBnb4", [TOKENS, PACKED, SCALES], {"K": 8, "N": 5, "block_size": 16, "quant_type": 0}),
    "Bnb4 nf4": (f"{MS}MatMulBnb4", [TOKENS, PACKED, SCALES], {"K": 8, "N": 5, "block_size": 16, "quant_type": 1, "training_mode": 1}),
    "NhwcMaxPool": (f"{MS}NhwcMaxPool", [BYTES], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    "padded NhwcMaxPool": (f"{MS}NhwcMaxPool", [BYTES], {"kernel_shape": [2, 2], "pads": [1, 0, 1, 0], "dilations": [2, 1], "auto_pad": "NOTSET"}),
    "same-size NhwcMaxPool": (f"{MS}NhwcMaxPool", [BYTES], {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"}),
    "grouped QLinearConv": (f"{MS}QLinearConv", [BYTES, F(0.1), np.uint8(50), FILTERS[:2, :2], F(0.1), np.int8(0), F(0.73), np.uint8(128)], {"channels_last": 1, "group": 2, "auto_pad": "SAME_LOWER"}),
    "channels-last QLinearConv": (
        f"{MS}QLinearConv",
        [BYTES, F(0.1), np.uint8(50), FILTERS, F([0.1, 0.2, 0.3]), np.int8(0), F(0.7), np.uint8(128), np.int32([5, -9, 40])],
        {"channels_last": 1, "pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2], "kernel_shape": [3, 3], "group": 1, "auto_pad": "NOTSET"},
    ),
}  # fmt: skip
UNTRANSPOSED_BNB4_CASE = (*CASES["Bnb4 fp4"][:2], CASES["Bnb4 fp4"][2] | {"transB": 0})
_TO_NCHW, _TO_NHWC = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
_GROUPED = 'auto_pad = "SAME_UPPER", group = 2'
_WINDOW = "dilations = [1, 1], kernel_shape = [3, 6], pads = [1, 0, 1, 2], strides = [2, 1]"
UNFUSED_FORMS = {
    "y = com.microsoft.BiasAdd(x, v, x)": "a = Add(x, v) y = Add(a, x)",
    "y = com.microsoft.BiasSplitGelu(x, v)": "a = Add(x, v) l, r = Split<axis = -1, num_outputs = 2>(a) g = Gelu(r) y = Mul(l, g)",
    "y = com.microsoft.GemmFastGelu(x, m, v)": 'p = MatMul(x, m) a = Add(p, v) y = Gelu<approximate = "tanh">(a)',
    f"t = {_TO_NCHW}(x) y = com.microsoft.GroupNorm<groups = 4, activation = 0, channels_last = 0, epsilon = 0.5>(t, v, v)":
        f"t = {_TO_NCHW}(x) y = GroupNormalization<num_groups = 4, epsilon = 0.5>(t, v, v)",
    f"t = {_TO_NCHW}(x) y = com.microsoft.SkipGroupNorm<groups = 2, activation = 0, channels_last = 0>(t, v, v, t)":
        f"t = {_TO_NCHW}(x) s = Add(t, t) y = GroupNormalization<num_groups = 2>(s, v, v)",
    "n, s = com.microsoft.SkipGroupNorm<groups = 2, activation = 1, channels_last = 1, epsilon = 0.1>(x, v, v, x, v) y = Sub(n, s)":
        f"s = Sum(x, x, v) t = {_TO_NCHW}(s) n = GroupNormalization<num_groups = 2, epsilon = 0.1>(t, v, v) g = Sigmoid(n) a = Mul(n, g) b = {_TO_NHWC}(a) y = Sub(b, s)",
    f"b = Constant<value_floats = [1., 2.]>() y = com.microsoft.NhwcConv<{_WINDOW}>(x, x, b)":
        f"b = Constant<value_floats = [1., 2.]>() t = {_TO_NCHW}(x) c = Conv<{_WINDOW}>(t, t, b) y = {_TO_NHWC}(c)",
    f"w, r = Split<axis = 3, num_outputs = 2>(x) y = com.microsoft.NhwcConv<{_GROUPED}>(x, w)":
        f"t = {_TO_NCHW}(x) w, r = Split<axis = 1, num_outputs = 2>(t) c = Conv<{_GROUPED}>(t, w) y = {_TO_NHWC}(c)",
    f"t = {_TO_NCHW}(x) w, r = Split<axis = 1, num_outputs = 2>(t) y = com.microsoft.NhwcFusedConv<{_GROUPED}>(x, w)":
        f"t = {_TO_NCHW}(x) w, r = Split<axis = 1, num_outputs = 2>(t) c = Conv<{_GROUPED}>(t, w) y = {_TO_NHWC}(c)",
    f'b = Constant<value_floats = [1., 2.]>() t = {_TO_NCHW}(x) c = Conv<{_WINDOW}>(t, t) z = {_TO_NHWC}(c) y = com.microsoft.NhwcFusedConv<{_WINDOW}, activation = "LeakyRelu", activation_params = [0.5]>(x, t, b, z)':
        f"b = Constant<value_floats = [1., 2.]>() t = {_TO_NCHW}(x) c = Conv<{_WINDOW}>(t, t) d = Conv<{_WINDOW}>(t, t, b) s = Add(c, d) a = LeakyRelu<alpha = 0.5>(s) y = {_TO_NHWC}(a)",
}  # fmt: skip
"""For each op that ONNX Runtime has no f32 CPU kernel for, a graph with it and an equivalent one without it."""


def iterate_contrib_cases():
    """Yield a case for each `com.microsoft` node above. Only the presence of its parameters is meaningful."""
    for title, inputs, attributes in (*CASES.values(), UNTRANSPOSED_BNB4_CASE):
        if title.startswith(MS):
            yield NodeCase(title.removeprefix(MS), inputs, attributes)
    for body in UNFUSED_FORMS:
        for node in parse_model(f"g () => (y) {{ {body} }}").graph.node:
            attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
            yield NodeCase(node.op_type, list(node.input), attributes, list(node.output), node.domain)
