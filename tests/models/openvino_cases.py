"""Single-layer IR cases: every converter, at each of its versions, over its attribute values."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from models.model_factories import generate_floats, generate_integers
from models.networks import Network
from stridescope.ir.types import DTYPE_NAMES

F, I32 = np.float32, np.int32


@dataclass(frozen=True)
class LayerCase:
    """The first input is fed, and the others are constants."""

    type: str
    opset: int
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    output_count: int = 1
    oracle: str = "plugin"
    """"reference" selects OpenVINO's reference implementation, where the CPU plugin departs from the specification."""

    def __str__(self):
        inputs = [x.tolist() if x.size <= 6 else f"{x.dtype}{list(x.shape)}" for x in map(np.asarray, self.inputs)]
        return f"{self.type}-{self.opset} {inputs} {self.attributes}"

    def save(self, path, is_dynamic=False):
        net, x = Network(), np.asarray(self.inputs[0])
        net.weights += bytes(8)  # OpenVINO cannot read an empty constant from an empty file.
        shape = ",".join("?" if is_dynamic and axis != 1 else str(size) for axis, size in enumerate(x.shape))
        attributes = {
            name: ",".join(map(str, value)) if isinstance(value, tuple) else value
            for name, value in self.attributes.items()
        }
        inputs = [net.add_input("x", shape, DTYPE_NAMES[x.dtype].replace("bool", "boolean")), *self.inputs[1:]]
        outputs = net.add_layer(self.type, *inputs, outputs=self.output_count, opset=self.opset, **attributes)
        for output in outputs if self.output_count > 1 else [outputs]:
            net.add_result(output)
        return net.save(path)


CASES = defaultdict(list)
"""By op type."""


def add_cases(types, opsets, *input_lists, output_count=1, oracle="plugin", **attributes):
    """Add the product of the types, opsets and input lists, and of each attribute that is given as a list."""
    options = [value if isinstance(value, list) else [value] for value in attributes.values()]
    names = [name.replace("exclude_pad", "exclude-pad") for name in attributes]
    opsets = opsets if isinstance(opsets, list) else [opsets]
    for type, opset, inputs, *values in itertools.product(types.split(), opsets, input_lists, *options):
        chosen = dict(zip(names, values, strict=True))
        CASES[type].append(LayerCase(type, opset, tuple(inputs), chosen, output_count, oracle))


X, IMAGE, VOLUME = generate_floats(2, 3, 4), generate_floats(1, 2, 7, 11), generate_floats(1, 2, 4, 5, 6)
POSITIVE, UNIT, TIES = np.abs(X) + 1, np.tanh(X), np.rint(2 * generate_floats(2, 3, 7))
INTEGERS, BOOLEANS = generate_integers(-9, 10, 2, 3, 4, dtype=I32), X > 0
LARGE = I32([2**24 + 1, -(2**24) - 3, 2**31 - 1, 7])
SPECIAL = F([0, np.inf, -np.inf, np.nan, 1])
AUTO_PADS = ["explicit", "valid", "same_upper", "same_lower"]


def add_elementwise_cases():
    add_cases("Abs Sign Floor Ceiling Negative Relu", 1, [3 * X], [INTEGERS])
    add_cases("Abs Sign Floor Ceiling Negative Relu", 1, [LARGE], oracle="reference")
    add_cases("Sigmoid Tanh Exp Erf Sin Cos Tan Atan Sinh Cosh", 1, [X])
    add_cases("Tanh Exp Erf Sin Cos Tan Atan Sinh Cosh", 1, [INTEGERS], oracle="reference")
    add_cases("Log Sqrt", 1, [POSITIVE])
    add_cases("Log Sqrt", 1, [I32([1, 2, 3, 7, 4097 * 4098, 4097 * 4098 + 1, 2**31 - 1])], oracle="reference")
    add_cases("Asin Acos", 1, [UNIT])
    add_cases("Asin Acos", 1, [I32([-1, 0, 1])], oracle="reference")
    add_cases("Asinh Atanh", 4, [UNIT])
    add_cases("Asinh Atanh", 4, [INTEGERS], oracle="reference")
    add_cases("Acosh", 4, [POSITIVE], [np.abs(INTEGERS) + 1], oracle="reference")
    add_cases("Mish SoftPlus HSwish Swish", 4, [4 * X])
    add_cases("Swish", 4, [X, F(0.3)])
    add_cases("HSigmoid", 5, [4 * X])
    add_cases("SoftSign", 9, [X])
    add_cases("Identity", 16, [X], [LARGE])
    add_cases("Elu", 1, [X], alpha=[0, 0.4, 2])
    add_cases("Selu", 1, [X, F([1.3]), F([0.7])])
    add_cases("HardSigmoid", 1, [4 * X, F(0.3), F(0.4)])
    add_cases("Gelu", 2, [3 * X])
    add_cases("Gelu", 7, [3 * X], approximation_mode=["ERF", "TANH"])
    add_cases("Clamp", 1, [3 * X], [INTEGERS], min=[-2.5, -1e30], max=[1.5, 1e30])
    add_cases("Clamp", 1, [LARGE], min=-(2**24) - 1, max=2**24 + 3, oracle="reference")
    add_cases("Round", 5, [TIES / 2], [X], mode=["half_to_even", "half_away_from_zero"])
    add_cases("Round", 5, [LARGE], mode="half_away_from_zero", oracle="reference")
    add_cases(
        "PReLU",
        1,
        *([X, generate_floats(*shape)] for shape in [(1,), (3,), (4,), (3, 1), (2, 1, 4)]),
        [generate_floats(2, 3, 3), generate_floats(3)],
    )
    add_cases("IsNaN IsFinite", 10, [SPECIAL])
    add_cases("IsInf", 10, [SPECIAL], detect_negative=[True, False], detect_positive=[True, False])
    divisors = I32([3, -2, 5, -7])
    arithmetic = "Add Subtract Multiply Maximum Minimum FloorMod"
    comparisons = "Equal NotEqual Less LessEqual Greater GreaterEqual"
    add_cases(
        f"{arithmetic} {comparisons}", 1, [3 * X, generate_floats(3, 1)], [INTEGERS, divisors], auto_broadcast="numpy"
    )
    add_cases(f"{arithmetic} {comparisons}", 1, [LARGE // 2, LARGE // 2 - 1], auto_broadcast="none", oracle="reference")
    add_cases("Mod SquaredDifference", 2, [3 * X, generate_floats(3, 1)], [INTEGERS, divisors], auto_broadcast="numpy")
    add_cases("Mod", 2, [LARGE, divisors], oracle="reference")
    add_cases("Divide", 1, [X, generate_floats(4)], m_pythondiv=[True, False])
    add_cases("Divide", 1, [INTEGERS, divisors], [LARGE, divisors], m_pythondiv=[True, False], oracle="reference")
    add_cases("Power", 1, [POSITIVE, generate_floats(4)], [X, F(2)], [X, F(3)], [POSITIVE, F(-0.5)])
    add_cases("Power", 1, [I32([3, -7, 11, 2]), I32([19, 11, 0, 30])], oracle="reference")
    add_cases("LogicalAnd LogicalOr", 1, [BOOLEANS, BOOLEANS[1]])
    add_cases("LogicalXor", 2, [BOOLEANS, BOOLEANS[1]])
    add_cases("LogicalNot", 1, [BOOLEANS])
    add_cases("BitwiseAnd BitwiseOr BitwiseXor", 13, [BOOLEANS, BOOLEANS[1]], [LARGE, divisors])
    add_cases("BitwiseNot", 13, [BOOLEANS], [LARGE], [np.uint8([0, 200])])
    add_cases("BitwiseLeftShift BitwiseRightShift", 15, [INTEGERS, I32([0, 1, 5, 26])], [np.uint8([201]), np.uint8(3)])
    add_cases("Select", 1, [BOOLEANS, X, F(2)], [BOOLEANS[0, 0], LARGE, divisors], auto_broadcast="numpy")
    add_cases(
        "Convert",
        1,
        [40 * POSITIVE],
        [np.abs(INTEGERS)],
        [BOOLEANS],
        destination_type=["f16", "f32", "i32", "u8", "boolean"],
    )
    add_cases("Convert", 1, [LARGE], destination_type=["i64", "u32", "f64", "i8"], oracle="reference")
    add_cases("ConvertLike", 1, [3 * X, I32(0)], [INTEGERS, F(0)])
    limits = [[F(-1), F(1), F(0), F(8)], [F(1), F(-1), F(-3), F(2)], [F(0), F(0), F(-1), F(1)]]
    limits.append([-POSITIVE[0, :, :1], POSITIVE[1, :, :1], F(-1), POSITIVE[0, :, 1:2]])
    add_cases("FakeQuantize", 1, *([X, *bounds] for bounds in limits), levels=[2, 16, 255], oracle="reference")
    add_cases("FakeQuantize", 1, [X, *limits[0]], levels=[2, 16, 255])


def add_reduction_cases():
    axes_lists = [[1], [-1, 0], np.int64(2), np.zeros(0, np.int64)]
    for x, types, opset in [
        (X, "ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin", 1),
        (BOOLEANS, "ReduceLogicalAnd ReduceLogicalOr", 1),
        (X, "ReduceL1 ReduceL2", 4),
    ]:
        add_cases(types, opset, *([x, axes] for axes in axes_lists), keep_dims=[True, False])
    add_cases(
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1",
        4,
        [INTEGERS, [1]],
        [LARGE // 2, [0]],
        keep_dims=False,
        oracle="reference",
    )
    add_cases("ReduceProd ReduceL2", 4, [INTEGERS, [1]], keep_dims=False)
    add_cases("CumSum", 3, [X, 0], [X, -1], [INTEGERS, 1], exclusive=[True, False], reverse=[True, False])


def add_convolution_cases():
    for x in (generate_floats(2, 2, 7), IMAGE, VOLUME):
        rank = x.ndim - 2
        kernel, ones = (3, 2, 1)[:rank], (1,) * rank
        window = {
            "strides": [ones, (2, 3, 2)[:rank]],
            "dilations": [ones, (1, 2, 1)[-rank:]],
            "pads_begin": (1, 0, 0)[:rank],
            "pads_end": (0, 1, 0)[:rank],
            "auto_pad": AUTO_PADS,
        }
        add_cases("Convolution", 1, [x, generate_floats(3, 2, *kernel)], **window)
        add_cases("GroupConvolution", 1, [x, generate_floats(2, 3, 1, *kernel)], **window)
        window["strides"] = strides = (2, 3, 2)[:rank]
        if rank > 1:
            window["dilations"] = (1, 2, 1)[-rank:]
        window["output_padding"] = [(0,) * rank, (1, 2, 0)[:rank]][rank == 3 :]
        sizes = (np.array(x.shape[2:]) - 1) * strides + kernel
        for type, weights in (("", generate_floats(2, 3, *kernel)), ("Group", generate_floats(2, 1, 3, *kernel))):
            input_lists = [[x, weights], *([x, weights, sizes + change] for change in (-3, 0, 1))]
            add_cases(f"{type}ConvolutionBackpropData", 1, *input_lists, **window)
    for strides, size in (((1, 1), (7, 9)), ((2, 3), (4, 3))):
        inputs = [IMAGE, generate_floats(1, 24, *size), generate_floats(4, 1, 2, 3)]
        window = {
            "strides": strides,
            "dilations": (1, 1),
            "pads_begin": (1, 0),
            "pads_end": (0, 0),
            "auto_pad": "explicit",
        }
        masked = [*inputs, generate_floats(1, 12, *size)]
        add_cases(
            "DeformableConvolution",
            8,
            inputs,
            masked,
            group=2,
            deformable_group=2,
            bilinear_interpolation_pad=True,
            **window,
        )
    window = {"strides": (2, 1), "dilations": (1, 2), "pads_begin": (1, 0), "pads_end": (1, 2)}
    add_cases(
        "Col2Im", 15, [generate_floats(2, 18, 12), [5, 4], [3, 2]], [generate_floats(18, 12), [5, 4], [3, 2]], **window
    )


def add_pooling_cases():
    windows = [
        {"kernel": (3, 2), "strides": (2, 2), "pads_begin": (1, 0), "pads_end": (0, 0)},
        {"kernel": (2, 3), "strides": (2, 3), "pads_begin": (0, 0), "pads_end": (0, 0)},
        {"kernel": (3, 4), "strides": (3, 3), "pads_begin": (0, 1), "pads_end": (1, 1)},
    ]
    for window in windows:
        window |= {"auto_pad": AUTO_PADS, "rounding_type": ["floor", "ceil"]}
        add_cases("MaxPool", 1, [IMAGE], **window)
        add_cases("AvgPool", 1, [IMAGE], exclude_pad=[True, False], **window)
        indexed = {"output_count": 2, "index_element_type": "i32"}
        add_cases("MaxPool", 8, [np.rint(IMAGE)], dilations=[(1, 1), (2, 1)], axis=2, **indexed, **window)
        add_cases("AvgPool", 16, [IMAGE], dilations=(2, 1), exclude_pad=[True, False], **window)
        window |= {"auto_pad": ["explicit", "valid"], "rounding_type": ["ceil", "ceil_torch"]}
        add_cases("MaxPool", 14, [IMAGE], dilations=[(1, 1), (2, 1)], axis=[0, -1], **indexed, **window)
        add_cases("AvgPool", 14, [IMAGE], exclude_pad=[True, False], **window)
    window = {
        "kernel": (2, 2),
        "strides": (2, 2),
        "pads_begin": (1, 1),
        "pads_end": (1, 1),
        "rounding_type": "ceil_torch",
    }
    add_cases("MaxPool", 14, [IMAGE], dilations=(1, 1), axis=1, output_count=2, index_element_type="i64", **window)
    add_cases("AvgPool", 14, [IMAGE], exclude_pad=[True, False], **window)
    for x in (X, VOLUME):
        ones = (1,) * (x.ndim - 2)
        window = {"kernel": (3,) * len(ones), "strides": (2,) * len(ones), "pads_begin": ones, "pads_end": ones}
        add_cases("MaxPool", 1, [x], [np.rint(5 * x).astype(I32)], rounding_type="floor", **window)
        add_cases(
            "AvgPool",
            1,
            [x],
            [np.rint(20 * x).astype(np.int8)],
            exclude_pad=[True, False],
            rounding_type="floor",
            **window,
        )
    sizes = [[X, I32([3])], [IMAGE, I32([3, 1])], [IMAGE, I32([9, 4])], [np.rint(VOLUME), I32([2, 3, 4])]]
    add_cases("AdaptiveAvgPool", 8, *sizes)
    add_cases("AdaptiveMaxPool", 8, *sizes, output_count=2, index_element_type="i32")


def add_matrix_cases():
    pairs = [
        [generate_floats(2, 1, 3, 3), generate_floats(4, 3, 3)],
        [generate_floats(3), generate_floats(2, 3, 3)],
        [generate_floats(3, 3), generate_floats(3)],
        [generate_floats(3), generate_floats(3)],
    ]
    add_cases("MatMul", 1, *pairs, transpose_a=[True, False], transpose_b=[True, False])
    add_cases(
        "MatMul", 1, [I32([[4097, 1]]), I32([[4099], [2]])], transpose_a=False, transpose_b=False, oracle="reference"
    )
    add_cases("Einsum", 7, [X, generate_floats(4, 3)], equation=["abc,cb->a", "aBc,cB", "...c,cd->d...", "Abc,cd"])
    add_cases("Einsum", 7, [generate_floats(2, 3, 2)], equation=["ijk->ki", "ijk", "bAa"])
    add_cases("Inverse", 14, [generate_floats(2, 3, 3)], adjoint=[True, False])
    operands, mask = (
        [generate_floats(2, 2, 3, 4), generate_floats(2, 2, 5, 4), generate_floats(2, 2, 5, 4, seed=1)],
        generate_floats(2, 1, 3, 5),
    )
    extras = [[], [mask], [mask > -0.5], [F(0), F(0.3)], [mask, F([0.3])], [mask, F(0.3), generate_floats(1, 2, 1, 1)]]
    add_cases("ScaledDotProductAttention", 13, *([*operands, *extra] for extra in extras), causal=[True, False])


def add_normalization_cases():
    add_cases("SoftMax", 1, [X], axis=[0, 1, 2])
    add_cases("SoftMax", 8, [X], axis=[-3, 1, -1])
    add_cases("LogSoftmax", 5, [X], axis=[-3, 1, -1])
    variance = {"normalize_variance": [True, False], "eps": 0.1}
    add_cases("MVN", 2, [IMAGE], [X], across_channels=[True, False], **variance)
    add_cases(
        "MVN",
        2,
        [IMAGE],
        across_channels=False,
        reduction_axes=[
            (2, 3),
        ],
        **variance,
    )
    add_cases(
        "MVN", 6, [IMAGE, [-1]], [IMAGE, [3, 2]], [X, [0, 2]], eps_mode=["INSIDE_SQRT", "OUTSIDE_SQRT"], **variance
    )
    add_cases("NormalizeL2", 1, [IMAGE, [1]], [X, [-1, 0]], [X, np.int64(2)], eps=[1e-6, 2], eps_mode=["add", "max"])
    add_cases("GRN", 1, [IMAGE], bias=[1e-6, 2])
    add_cases("NormalizeL2", 1, [TIES, np.zeros(0, np.int64)], eps=1e-6, eps_mode="add")
    add_cases("LRN", 1, [generate_floats(1, 6, 2, 3), [1]], alpha=0.3, beta=[0.75, 0.4], bias=[1, 2], size=[1, 3, 5])
    parameters = [generate_floats(3), generate_floats(3, seed=1), generate_floats(3, seed=2), POSITIVE[0, :, 0]]
    add_cases("BatchNormInference", 1, [*parameters[:2], X, *parameters[2:]], epsilon=0.1)
    add_cases("BatchNormInference", 5, [X, *parameters], [X[..., 0], *parameters], epsilon=[0, 0.1])
    add_cases(
        "GroupNormalization",
        12,
        [generate_floats(2, 6, 5), generate_floats(6), generate_floats(6, seed=1)],
        num_groups=[1, 2, 6],
        epsilon=0.1,
    )


def add_recurrent_cases():
    for cell, gate_count, opset, activations in [
        ("RNN", 1, 1, ["tanh", "relu"]),
        ("GRU", 3, 3, ["sigmoid,tanh", "tanh,relu"]),
        ("LSTM", 4, 4, ["sigmoid,tanh,tanh", "tanh,relu,sigmoid"]),
    ]:
        for is_linear in [False, True][: 1 + (cell == "GRU")]:
            attributes = {"hidden_size": 2, "activations": activations, "activations_alpha": "", "activations_beta": ""}
            attributes |= {"clip": [0, 0.5]} | ({"linear_before_reset": is_linear} if cell == "GRU" else {})
            state_count, width = 1 + (cell == "LSTM"), 2 * gate_count
            for count, direction in ((2, "bidirectional"), (1, ["forward", "reverse"])):
                states = [generate_floats(2, count, 2, seed=seed) for seed in range(state_count)]
                weights = [
                    generate_floats(count, width, 4),
                    generate_floats(count, width, 2),
                    generate_floats(count, width + 2 * is_linear),
                ]
                input_lists = ([X, *states, I32(lengths), *weights] for lengths in ([3, 3], [1, 2]))
                add_cases(
                    f"{cell}Sequence", 5, *input_lists, output_count=1 + state_count, direction=direction, **attributes
                )
            inputs = [X[:, 0], *(state[:, 0] for state in states), *(array[0] for array in weights)]
            add_cases(f"{cell}Cell", opset, inputs, output_count=state_count, **attributes)


def add_sampling_cases():
    coordinates = ["half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"]
    scale_lists = [F([2, 1.5]), F([13 / 7, 13 / 11]), F([0.7, 5 / 11]), F([1 / 7, 1.05])]
    for calculation, targets in (("scales", scale_lists), ("sizes", [[14, 11], [1, 5]])):
        input_lists = [[IMAGE, target, [2, 3]] for target in targets]
        common = {
            "shape_calculation_mode": calculation,
            "antialias": False,
            "pads_begin": (0,),
            "pads_end": (0,),
            "cube_coeff": -0.75,
        }
        modes = common | {"coordinate_transformation_mode": coordinates}
        roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        add_cases("Interpolate", 11, *input_lists, mode="nearest", nearest_mode=roundings, **modes)
        add_cases("Interpolate", 11, input_lists[0], mode="nearest", nearest_mode="simple", **modes)
        add_cases("Interpolate", 11, *input_lists, mode=["linear", "linear_onnx", "cubic"], **modes)
        add_cases(
            "Interpolate",
            11,
            *input_lists,
            mode=["bilinear_pillow", "bicubic_pillow"],
            **common | {"cube_coeff": [-0.5, -0.75]},
        )
        common |= {"pads_begin": (0, 0, 1, 0), "pads_end": (0, 0, 2, 1), "cube_coeff": -0.5, "antialias": True}
        input_lists = [[IMAGE, [15, 13], F([1.5, 1.7]), [2, 3]], [IMAGE, [1, 2, 15, 13], F([1, 1, 1.5, 1.7])]]
        add_cases("Interpolate", 4, *input_lists, mode=["nearest", "linear", "linear_onnx", "cubic"], **common)
    common = {
        "shape_calculation_mode": "sizes",
        "mode": ["nearest", "linear_onnx"],
        "cube_coeff": -0.75,
        "antialias": False,
    }
    add_cases("Interpolate", 11, [X, [7], [2]], [VOLUME, [3, 7, 4], [2, 3, 4]], [IMAGE, [4, 9], [3, 2]], **common)
    add_cases("Interpolate", 11, [generate_integers(0, 256, 1, 2, 3, 5, dtype=np.uint8), [7, 4], [2, 3]], **common)
    add_cases(
        "GridSample", 9, [IMAGE, 1.2 * generate_floats(1, 4, 5, 2)],
        mode=["bilinear", "bicubic", "nearest"], padding_mode=["zeros", "border", "reflection"],
        align_corners=[True, False],
    )  # fmt: skip
    regions = [generate_floats(2, 2, 7, 9), F([[1, 2, 9, 11], [-3, -1, 20, 6], [4, 4, 4.5, 4.2]]), I32([1, 0, 1])]
    common = {"pooled_h": 2, "pooled_w": 3, "sampling_ratio": [0, 2], "spatial_scale": [0.5, 1], "mode": "avg"}
    add_cases("ROIAlign", 3, regions, **common)
    add_cases("ROIAlign", 9, regions, aligned_mode=["asymmetric", "half_pixel_for_nn"], **common)


def add_movement_cases():
    no_axes, units, clear = np.zeros(0, np.int64), generate_floats(1, 3, 1, 2), (0, 0, 0)
    add_cases("ShapeOf", 1, [X])
    add_cases("ShapeOf", 3, [X], output_type=["i32", "i64"])
    add_cases("Reshape", 1, [X, [0, -1]], [X, [2, 0, 2, 2]], special_zero=True)
    add_cases("Reshape", 1, [X, [-1, 6]], [X[:0], [4, 0]], special_zero=False)
    add_cases("Squeeze", 1, [units], [units, [-2]], [units, [0, 1]], [units, no_axes])
    add_cases("Squeeze", 15, [units], [units, [-2]], [units, [0, 1]], allow_axis_skip=[True, False])
    add_cases("Unsqueeze", 1, [X, [-1, 1]], [X, np.int64(0)])
    add_cases("Transpose", 1, [X, [1, 2, 0]], [X, no_axes])
    add_cases("Concat", 1, [X, -X, X], axis=[0, 1, -1])
    add_cases("Split", 1, [X, -1], [X, 0], num_splits=2, output_count=2)
    add_cases("VariadicSplit", 1, [X, -1, [1, -1, 2]], [X, [1], [1, 1, 1]], output_count=3)
    add_cases("Broadcast", [1, 3], [units, [2, 4, 3, 5, 2]], mode="numpy")
    add_cases("Broadcast", 1, [units, [2, 4, 3, 5, 2], np.uint8(0)], mode="numpy")
    add_cases("Broadcast", [1, 3], [X, [2, 5, 3, 4, 2], [0, 2, 3]], mode="explicit")
    add_cases("Broadcast", 3, [units, [1, 4, 1]], mode="bidirectional")
    add_cases("Tile", 1, [X, [2]], [X, [2, 1, 3, 1]], [X, [1, 0, 2]])
    add_cases(
        "Slice", 8, [X, [1, -9], [9, -1], [1, 2]], [X, [-1, 9], [-9, 0], [-2, -1], [-1, 1]], [X, [2], [1], [1], [1]]
    )
    slices = [
        [X, [1, 0, -1], [2, -1, 0], [1, 1, -2]],
        [X, [-1, 1], [0, 9], [-1, 1]],
        [X, [0, 1, 2], [9, 3, -9], [2, 1, -1]],
    ]
    masks = {"end_mask": [clear, (1, 0, 1)], "ellipsis_mask": [clear, (0, 1, 0)], "new_axis_mask": [clear, (0, 0, 1)]}
    add_cases(
        "StridedSlice", 1, *slices, begin_mask=[clear, (1, 0, 1)], shrink_axis_mask=clear, oracle="reference", **masks
    )
    add_cases("StridedSlice", 1, *slices, begin_mask=clear, shrink_axis_mask=(1, 0, 0), oracle="reference", **masks)
    modes = ["constant", "edge", "reflect", "symmetric"]
    add_cases("Pad", 1, [X, [0, 2, 1], [1, 0, 3]], pad_mode=modes)
    add_cases("Pad", 1, [INTEGERS, [0, 2, 1], [1, 0, 3], I32(2**24 + 1)], pad_mode=modes, oracle="reference")
    add_cases("Pad", 12, [X, [0, 2, -1], [0, -1, 3], F(5)], [X, [-1, -1, 0], [0, -1, -2]], pad_mode=modes)
    blocks = {"mode": ["blocks_first", "depth_first"], "block_size": [1, 2]}
    add_cases(
        "DepthToSpace",
        1,
        [generate_floats(1, 4, 3)],
        [generate_floats(2, 8, 2, 3)],
        [generate_floats(1, 16, 2, 1, 3)],
        **blocks,
    )
    add_cases("SpaceToDepth", 1, [X], [generate_floats(2, 3, 2, 4)], [generate_floats(1, 2, 2, 4, 2)], **blocks)
    add_cases(
        "SpaceToBatch",
        2,
        [IMAGE, [1, 2, 2, 3], [0, 0, 1, 0], [0, 0, 0, 1]],
        [generate_floats(2, 5, 2, 3), [1, 3, 1, 1], [0, 1, 0, 0], [0] * 4],
    )
    add_cases("BatchToSpace", 2, [generate_floats(12, 3, 2, 4), [1, 2, 1, 3], [0, 0, 1, 0], [0, 1, 0, 2]])
    add_cases("ShuffleChannels", [1, 3], [generate_floats(6, 6, 6)], axis=[0, 1, -1], group=[1, 2, 3])
    add_cases("Roll", 7, [X, [1, -5], [1, 2]], [X, np.int64(2), np.int64(-1)], [X, [1, 2], [2, 2]])
    add_cases("Reverse", 1, [X, [0, 2]], [X, no_axes], mode="index", oracle="reference")
    add_cases("Reverse", 1, [X, np.array([True, False, True])], mode="mask", oracle="reference")
    add_cases("ReverseSequence", 1, [X, I32([1, 3])], [X, F([2, 3])], batch_axis=[0, -3], seq_axis=[1, -1])


def add_indexing_cases():
    indices, negative = generate_integers(0, 3, 2, 3, 2, dtype=I32), generate_integers(-3, 3, 2, 3, 2, dtype=I32)
    add_cases("Gather", 1, [X, indices, 1], [LARGE, I32(2), [-1]])
    add_cases("Gather", 7, [X, indices, 2], batch_dims=[0, 1, 2, -1])
    add_cases("Gather", 8, [X, negative, -1], batch_dims=[0, 1, 2, -2])
    add_cases("Gather", 8, [X, 3 * negative + 5, -1], [X, -3 * indices, 2], batch_dims=[0, 2])
    add_cases("GatherElements", 6, [X, indices], [X, negative], axis=[2, -1])
    add_cases("GatherND", [5, 8], [X, indices[..., :1] % 2], batch_dims=[0, 1, 2])
    add_cases("GatherND", 8, [X, negative], batch_dims=1)
    rows, reductions = I32([[1, 2], [-1, 0], [1, 2]]), ["sum", "prod", "min", "max"]
    add_cases(
        "ScatterNDUpdate", 4, [X, I32([[1, 2], [0, 0]]), generate_floats(2, 4)], [LARGE, I32([[1]]), I32([2**24 + 5])]
    )
    add_cases("ScatterNDUpdate", 15, [X, rows[:2], generate_floats(2, 4)], reduction="none")
    updates = [[X, rows, generate_floats(3, 4)], [INTEGERS, rows, INTEGERS[0]], [BOOLEANS, rows, BOOLEANS[0]]]
    add_cases("ScatterNDUpdate", 15, *updates, reduction=[*reductions, "sub"], oracle="reference")
    add_cases("ScatterElementsUpdate", 3, [X, I32([[[3, 0], [1, 2]]]), generate_floats(1, 2, 2), -1])
    updates = [[x, negative, x[..., :2], 1] for x in (X, INTEGERS)]
    add_cases(
        "ScatterElementsUpdate",
        12,
        *updates,
        reduction=[*reductions, "mean"],
        use_init_val=[True, False],
        oracle="reference",
    )
    add_cases(
        "ScatterElementsUpdate",
        12,
        [BOOLEANS, negative, BOOLEANS[..., 2:], 1],
        reduction=reductions,
        use_init_val=[True, False],
        oracle="reference",
    )
    add_cases(
        "ScatterUpdate",
        3,
        [X, I32([[3], [0]]), generate_floats(2, 3, 2, 1), -1],
        [X, I32(1), generate_floats(2, 4), [1]],
        oracle="reference",
    )
    add_cases(
        "SliceScatter",
        15,
        [X, generate_floats(2, 2, 2), [-1, 1], [-9, 9], [-2, 1], [2, 1]],
        [X, generate_floats(1, 3, 4), [1], [2], [1]],
    )
    bags, offsets = I32([1, 0, 0, 1, 1]), I32([0, 2, 2, 4])
    add_cases("EmbeddingBagPackedSum", 3, [X, indices[0] % 2], [X, indices[0] % 2, generate_floats(3, 2)])
    add_cases("EmbeddingBagPacked", 15, [X, indices[0] % 2], [INTEGERS, indices[0] % 2], reduction=["sum", "mean"])
    add_cases("EmbeddingBagOffsetsSum", 3, [X, bags, offsets], [X, bags, offsets, I32(1), generate_floats(5)])
    add_cases(
        "EmbeddingBagOffsets",
        15,
        [X, bags, offsets, I32(-1)],
        [X, bags, offsets[1:], I32(1)],
        [INTEGERS, bags, offsets],
        reduction=["sum", "mean"],
    )
    bounds = [[TIES, F([-1, 0, 2])], [INTEGERS, F([-1.5, 0, 2])], [LARGE, I32([2**24, 2**24 + 1])], [X, F([])]]
    add_cases("Bucketize", 3, *bounds, with_right_bound=[True, False], output_type=["i32", "i64"])
    add_cases("SearchSorted", 15, [np.sort(TIES), np.rint(X)], [F([-1, 0, 0, 2]), TIES], right_mode=[True, False])
    hot = [I32([[0, 3], [-1, 5]]), I32(4), I32(2**24 + 1), I32(-2)]
    add_cases("OneHot", 1, [np.abs(hot[0]), *hot[1:]], axis=[0, 1, -1])
    add_cases("OneHot", 16, hot, axis=-2, negative_indices_mode=["ignore_negative", "normalize"])
    ranking = {"axis": [1, -1], "mode": ["max", "min"], "sort": ["value", "index"], "output_count": 2}
    add_cases("TopK", 1, [X, 2], **ranking)
    add_cases("TopK", 3, [X, 3], index_element_type="i64", **ranking)
    add_cases("TopK", 11, [TIES, 2], [TIES.astype(I32) + 2**24, 2], stable=True, index_element_type="i32", **ranking)
    add_cases("NonZero", 3, [TIES], [BOOLEANS], output_type=["i32", "i64"])
    unique = {"sorted": [True, False], "index_element_type": "i32", "count_element_type": "i64", "output_count": 4}
    add_cases("Unique", 10, [TIES], [I32([[1, 0, 1, 0], [2, 5, 2, 3]]), -1], **unique)
    boxes, scores = np.abs(generate_floats(2, 6, 4)) + F([0, 0, 1, 1]), generate_floats(2, 2, 6)
    limits = [[3, F(0.2)], [[4], F([0.3]), F([-0.5]), F([0])], [9, F(1), scores[0, 0, 0]]]
    add_cases(
        "NonMaxSuppression", [5, 9], *([boxes, scores, *extra] for extra in limits), output_count=3,
        box_encoding=["corner", "center"], sort_result_descending=[True, False], output_type="i32",
    )  # fmt: skip


def add_generation_cases():
    add_cases("Range", 1, [I32(2), I32(-9), I32(-3)], [I32(2**24), I32(2**24 + 3), I32(1)], [F(0.5), F(3), F(0.5)])
    add_cases(
        "Range",
        4,
        [F(0), F(0.3), F(0.1)],
        [F(0), F(1), F(0.1)],
        [I32(1), F(3.5), F(0.7)],
        output_type="f32",
    )
    add_cases("Range", 4, [F(3), F(1), F(1)], output_type="f32", oracle="reference")
    add_cases(
        "Range",
        4,
        [F(-1.7), F(5.5), F(2.2)],
        [I32(1), 9, I32(3)],
        output_type=["i32", "i64", "f32"],
        oracle="reference",
    )
    add_cases(
        "Eye", 9, [I32(3), I32(4), I32(1)], [I32([3]), I32([2]), I32([-1]), I32([2, 1])], output_type=["f32", "i32"]
    )
    seeds = {
        "global_seed": [150, 2**40 + 1],
        "op_seed": [0, 10],
        "alignment": ["tensorflow", "pytorch"],
        "oracle": "reference",
    }
    for dtype, high in ((np.float16, 7), (F, 7), (np.float64, 7), (I32, 2**30), (np.int64, 7), (np.int64, 2**60)):
        add_cases(
            "RandomUniform", 8, [I32([3, 3]), dtype(2), dtype(high)], output_type=DTYPE_NAMES[np.dtype(dtype)], **seeds
        )


def add_signal_cases():
    spectrum, window = generate_floats(2, 5, 4, 2), np.hamming(6).astype(F)
    transforms = [[[2]], [[-1, 0]], [[1, 2], [-1, 7]], [[2, 1], [3, 4]]]
    add_cases("DFT IDFT", 7, *([spectrum, *rest] for rest in transforms))
    # The CPU plugin's real transforms fail where signal_size pads an axis.
    transforms = [[[2]], [[-1, 0]], [[2, 1], [3, 3]]]
    add_cases("IRDFT", 9, *([spectrum, *rest] for rest in transforms))
    add_cases("RDFT", 9, *([X, *rest] for rest in transforms))
    add_cases(
        "STFT",
        15,
        [generate_floats(2, 30), window, 9, 4],
        [generate_floats(20), window, 6, 5],
        transpose_frames=[True, False],
    )
    input_lists = [[spectrum, window, 8, 2], [spectrum[0], window, 9, 3, 11], [spectrum, window, 8, 3, [30]]]
    add_cases("ISTFT", 16, *input_lists, center=[True, False], normalized=[True, False])


def add_opset1_cases():
    pads = {"pads_begin": 0, "pads_end": 0, "antialias": False}
    modes = {"mode": ["nearest", "linear", "cubic"], "align_corners": [True, False]}
    add_cases("Interpolate", 1, [IMAGE, [9, 20]], [IMAGE, [3, 13]], axes=(2, 3), **modes, **pads)
    modes["mode"] = ["nearest", "linear"]
    add_cases("Interpolate", 1, [X, [7]], axes=2, **modes, **pads)
    add_cases("Interpolate", 1, [VOLUME, [5, 7, 9]], axes=(2, 3, 4), **modes, **pads)
    simple = {"mode": "nearest", "nearest_mode": "simple", "shape_calculation_mode": "scales"}
    add_cases("Interpolate", 11, [IMAGE, F([0.6, 1.7]), [2, 3]], coordinate_transformation_mode="half_pixel", **simple)
    low = np.abs(generate_floats(2, 9, 2))
    inputs = [np.concatenate([low, low + 1], -1), np.abs(generate_floats(2, 3, 9)), np.int64(4), F(0.2), F(0.5)]
    common = {"box_encoding": "corner", "sort_result_descending": False}
    add_cases("NonMaxSuppression", 1, inputs, **common)
    add_cases("NonMaxSuppression", [3, 4], inputs, output_type="i32", **common)
    inputs = [generate_floats(*shape) for shape in ((2, 5), (2, 3), (2, 3), (12, 5), (12, 3), (12,))]
    common = {"hidden_size": 3, "activations": ("sigmoid", "tanh", "tanh"), "clip": 0, "input_forget": False}
    add_cases("LSTMCell", 1, [*inputs, np.zeros(9, F)], output_count=2, weights_format="fico", **common)


def add_float8_cases():
    # Each positive finite f16 in steps that include every tie, and the f32 values next to them.
    values = np.arange(0, 0x7C00, 32, dtype=np.uint16).view(np.float16).astype(F)
    values = np.stack([values, -np.nextafter(values, F(np.inf)), np.nextafter(values, F(0))])
    input_lists = [values, F(1)], [X, F([[2], [0.3], [500]]), F([[1], [0], [-3]])]
    add_cases("FakeConvert", 13, *input_lists, destination_type=["f8e4m3", "f8e5m2"])


for add_family in (
    add_elementwise_cases, add_reduction_cases, add_convolution_cases, add_pooling_cases, add_matrix_cases,
    add_normalization_cases, add_recurrent_cases, add_sampling_cases, add_movement_cases, add_indexing_cases,
    add_generation_cases, add_signal_cases, add_opset1_cases, add_float8_cases,
):  # fmt: skip
    add_family()
