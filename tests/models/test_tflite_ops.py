"""Each TFLite converter against LiteRT, on data in the file's axis order and on channels-first data from a pool."""

import struct

import numpy as np
import pytest

import stridescope
from models.tflite_builder import Table, TfliteBuilder, make_ints
from stridescope.backends.litert.runner import run_interpreter
from stridescope.importers import load_graph
from stridescope.importers.tflite.ops import CONVERTERS
from support import require_litert

pytestmark = pytest.mark.slow

SHAPE = (2, 6, 8, 4)
X = "x"
"""In a case's inputs, the data tensor of `SHAPE`."""
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
INT32 = 2


def make_floats(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def make_window_options(table_name, **fields):
    return Table(table_name, **{"stride_h": 2, "stride_w": 1} | fields)


def make_slice_case(begin, end, strides, **masks):
    inputs = [X, make_ints(*begin), make_ints(*end), make_ints(*strides)]
    return "STRIDED_SLICE", inputs, Table("StridedSliceOptions", **masks)


PADS = make_ints([0, 0], [1, 2], [2, 0], [0, 3])
MASK = make_floats(*SHAPE) > 0
UNARY_OPS = "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1"
UNARY_OPS += " ROUND SIGN SIN SQUARE TANH ZEROS_LIKE LOG SQRT"
# Each case has the op, its inputs, its options, and then the dtype of each output unless there is one of float32.
CASES = [
    *((name, [X], None) for name in UNARY_OPS.split()),
    *(
        (name, [X, make_floats(8, 4)], None)
        for name in ("MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
    ),
    *(
        (name, [X, make_floats(6, 1, 1)], Table(f"{name.title()}Options", fused_activation_function=RELU_N1_TO_1))
        for name in ("ADD", "SUB", "MUL", "DIV")
    ),
    *(
        (name, [X, make_floats(4)], None, "bool")
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    *((name, [MASK, MASK[::-1]], None, "bool") for name in ("LOGICAL_AND", "LOGICAL_OR")),
    *(
        (name, [X, make_ints(*axes)], Table("ReducerOptions", keep_dims=keeps_dims))
        for name, axes, keeps_dims in [
            ("MEAN", (1, 2), False), ("MEAN", (1, 2), True), ("SUM", (1,), False), ("REDUCE_MAX", (0, 0), False),
            ("REDUCE_MIN", (-1,), True), ("REDUCE_PROD", (-1, 0), False),
        ]
    ),
    *((name, [MASK, make_ints(0)], Table("ReducerOptions"), "bool") for name in ("REDUCE_ANY", "REDUCE_ALL")),
    *(
        (name, [X], make_window_options("Pool2DOptions", padding=padding, filter_height=3, filter_width=2))
        for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
        for padding in (SAME, VALID)
    ),
    *(
        (name, [X, make_ints(9, 5)], Table(table_name, **flags))
        for name, table_name in [
            ("RESIZE_BILINEAR", "ResizeBilinearOptions"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions"),
        ]
        for flags in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ),
    *(
        ("RESIZE_NEAREST_NEIGHBOR", [make_floats(1, 14, 14, 2), make_ints(2, 23)],
         Table("ResizeNearestNeighborOptions", half_pixel_centers=has_centers))
        for has_centers in (False, True)
    ),
    *(
        ("TRANSPOSE_CONV", [make_ints(2, *sizes, 3), make_floats(3, 3, 2, 4), X, make_floats(3)],
         make_window_options("TransposeConvOptions", padding=padding, fused_activation_function=RELU))
        for padding, sizes in [(SAME, (12, 8)), (SAME, (11, 8)), (VALID, (13, 9)), (VALID, (14, 9))]
    ),
    ("CONV_2D", [X, make_floats(5, 3, 2, 4), make_floats(5)],
     make_window_options("Conv2DOptions", dilation_w_factor=3)),
    ("CONV_2D", [X, make_floats(6, 1, 3, 2), make_floats(6)], make_window_options("Conv2DOptions", padding=VALID)),
    ("DEPTHWISE_CONV_2D", [X, make_floats(1, 3, 2, 8), make_floats(8)],
     make_window_options("DepthwiseConv2DOptions", depth_multiplier=2, fused_activation_function=RELU6)),
    ("CONV_3D", [make_floats(1, 3, 4, 5, 2), make_floats(2, 3, 1, 2, 3)],
     make_window_options("Conv3DOptions", stride_d=1)),
    ("FULLY_CONNECTED", [X, make_floats(3, 32), -1], Table("FullyConnectedOptions")),
    ("FULLY_CONNECTED", [X, make_floats(3, 4), make_floats(3)], Table("FullyConnectedOptions", keep_num_dims=True)),
    ("BATCH_MATMUL", [X, make_floats(6, 3, 8)], Table("BatchMatMulOptions", adj_x=True, adj_y=True)),
    ("SOFTMAX", [X], Table("SoftmaxOptions", beta=0.5)),
    ("L2_NORMALIZATION", [X], Table("L2NormOptions")),
    ("LOCAL_RESPONSE_NORMALIZATION", [X],
     Table("LocalResponseNormalizationOptions", radius=1, bias=2, alpha=0.3, beta=0.7)),
    ("LEAKY_RELU", [X], Table("LeakyReluOptions", alpha=1.5)),
    ("GELU", [X], Table("GeluOptions", approximate=True)),
    ("RSQRT", [np.abs(make_floats(3))], None),
    ("POW", [X, np.float32(2)], None),
    ("ATAN2", [X, make_floats(*SHAPE)], None),
    ("BITWISE_XOR", [make_ints(5, -3), make_ints(6, 9)], None, "int32"),
    ("LOGICAL_NOT", [MASK], None, "bool"),
    ("ADD_N", [X, X, make_floats(*SHAPE)], None),
    ("SELECT", [np.array([True, False]), X, make_floats(*SHAPE)], None),
    ("SELECT_V2", [MASK[0, 0], X, np.float32(3)], None),
    ("CAST", [X], None, "int32"),
    ("DEQUANTIZE", [make_floats(3).astype(np.float16)], None),
    ("ARG_MAX", [X, make_ints(3)], Table("ArgMaxOptions", output_type=INT32), "int32"),
    ("ARG_MIN", [X, make_ints(1)], Table("ArgMinOptions", output_type=INT32), "int32"),
    ("CUMSUM", [X, np.int32(2)], Table("CumsumOptions", exclusive=True, reverse=True)),
    ("SHAPE", [X], Table("ShapeOptions", out_type=INT32), "int32"),
    ("RANK", [X], None, "int32"),
    ("BROADCAST_ARGS", [make_ints(2, 1, 3), make_ints(4, 1)], None, "int32"),
    ("RESHAPE", [X, make_ints(2, -1, 16)], None),
    ("RESHAPE", [X], Table("ReshapeOptions", new_shape=make_ints(-1, 3))),
    ("SQUEEZE", [make_floats(1, 3, 1)], Table("SqueezeOptions", squeeze_dims=make_ints(-1))),
    ("SQUEEZE", [make_floats(1, 3, 1)], Table("SqueezeOptions")),
    ("EXPAND_DIMS", [X, np.int32(-2)], None),
    ("TRANSPOSE", [X, make_ints(0, 3, 1, 2)], None),
    ("CONCATENATION", [X, make_floats(2, 6, 8, 3)], Table("ConcatenationOptions", axis=-1)),
    ("CONCATENATION", [make_floats(2, 1, 8, 4), X], Table("ConcatenationOptions", axis=1)),
    ("PACK", [X, X], Table("PackOptions", values_count=2, axis=-2)),
    ("UNPACK", [X], Table("UnpackOptions", num=2), "float32", "float32"),
    ("SPLIT", [np.int32(3), X], Table("SplitOptions", num_splits=2), "float32", "float32"),
    ("SPLIT_V", [X, make_ints(-1, 2), np.int32(1)], Table("SplitVOptions", num_splits=2), "float32", "float32"),
    ("SLICE", [X, make_ints(0, 1, 2, 1), make_ints(-1, 3, -1, 2)], None),
    make_slice_case((0, 5, 1, 1), (1, 0, -1, 3), (1, -2, 3, 1), begin_mask=4, end_mask=2),
    make_slice_case((0, 1), (2, 4), (1, 2)),
    make_slice_case((0, -1, 0, 0), (2, 0, 8, 2), (1, 1, 1, 1), shrink_axis_mask=2),
    make_slice_case((0, 0, 1), (0, 0, 3), (1, 1, 1), ellipsis_mask=1, new_axis_mask=2),
    make_slice_case((1, 1, 2, 0), (1, 2, 3, 4), (1, 1, 1, 1), offset=True),
    ("PAD", [X, PADS], None),
    ("PADV2", [X, PADS, np.float32([7])], None),
    *(("MIRROR_PAD", [X, PADS], Table("MirrorPadOptions", mode=mode)) for mode in (0, 1)),
    ("TILE", [X, make_ints(1, 2, 1, 3)], None),
    ("REVERSE_V2", [X, make_ints(2)], None),
    ("BROADCAST_TO", [X, make_ints(3, *SHAPE)], None),
    ("FILL", [make_ints(2, 3), np.float32(1.5)], None),
    ("DEPTH_TO_SPACE", [make_floats(1, 2, 3, 12)], Table("DepthToSpaceOptions", block_size=2)),
    ("SPACE_TO_DEPTH", [X], Table("SpaceToDepthOptions", block_size=2)),
    ("SPACE_TO_BATCH_ND", [X, make_ints(2, 3), make_ints([1, 1], [0, 1])], None),
    ("BATCH_TO_SPACE_ND", [X, make_ints(1, 2), make_ints([1, 0], [2, 1])], None),
    ("GATHER", [X, make_ints([1, 0], [3, 3])], Table("GatherOptions", axis=-1)),
    ("GATHER", [X, make_ints([1, 0], [3, 3])], Table("GatherOptions", axis=2, batch_dims=1)),
    ("GATHER_ND", [X, make_ints([1, 0], [0, 5])], None),
    ("EMBEDDING_LOOKUP", [make_ints(1, 1, 0), X], None),
    ("SCATTER_ND", [make_ints([2], [2]), X, make_ints(3, 6, 8, 4)], None),
    ("ONE_HOT", [make_ints(2, -1, 0), np.int32(3), np.float32(5), np.float32(1)], Table("OneHotOptions", axis=-1)),
    ("RANGE", [np.int32(7), np.int32(0), np.int32(-2)], None, "int32"),
    ("TOPK_V2", [X, np.int32(2)], None, "float32", "int32"),
    ("WHERE", [MASK], None, "int64"),
]  # fmt: skip
QUANTIZED_OPS = {
    "ADD", "SUB", "MUL", "AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "PAD", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
    "HARD_SWISH", "LEAKY_RELU", "RELU6", "PRELU", "CONCATENATION", "SPACE_TO_BATCH_ND", "CONV_2D", "DEPTHWISE_CONV_2D",
    "TRANSPOSE_CONV", "FULLY_CONNECTED", "SOFTMAX", "LOGISTIC",
}  # fmt: skip


def generate_inputs(path):
    rng, inputs = np.random.default_rng(0), {}
    for name, type in load_graph(path).input_types.items():
        shape = [size if isinstance(size, int) else 3 for size in type.shape]
        inputs[name] = (3 * rng.normal(size=shape)).astype(np.float32)
    return inputs


def assert_matches_litert(path, device="reference", tolerance=2e-5, resolver_name="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    require_litert()
    inputs = generate_inputs(path)
    actual = stridescope.compile(path, device=device).run(inputs)
    expected = run_interpreter(str(path), inputs, resolver_name)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape)
        np.testing.assert_allclose(actual[name].astype(np.float64), value, rtol=2e-5, atol=tolerance)


def add_identity_pool(builder, x, **tensor_fields):
    options = Table("Pool2DOptions", stride_h=1, stride_w=1, filter_height=1, filter_width=1)
    return builder.add_op("MAX_POOL_2D", [x], options, shape=SHAPE, **tensor_fields)


def get_case_id(case):
    return case[0]


@pytest.mark.parametrize("case", CASES, ids=get_case_id)
def test_float_op_matches_litert(case, tmp_path):
    name, inputs, options, *dtypes = case
    builder, outputs = TfliteBuilder(), []
    x = builder.add_input(SHAPE)
    for data in (x, add_identity_pool(builder, x)):
        results = [builder.add_tensor((), dtype) for dtype in dtypes or ["float32"]]
        builder.add_op(name, [data if operand is X else operand for operand in inputs], options, results)
        outputs += results
    builder.outputs = outputs
    assert_matches_litert(builder.save(tmp_path / "model.tflite"))


def add_quantized_constant(builder, name, array, dtype, parameters):
    """Weights of int8 have a scale per output channel, and a bias has the product of the scales."""
    if name not in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"):
        levels = np.rint(array / parameters["scale"]) + parameters["zero_point"]
        return builder.add_constant(levels.astype(dtype), **parameters)
    axis = 3 if name == "DEPTHWISE_CONV_2D" and array.ndim > 1 else 0
    scales = np.linspace(0.004, 0.008, array.shape[axis] if dtype == "int8" else 1)
    if array.ndim == 1:
        return builder.add_constant((array * 999).astype(np.int32), scale=scales * parameters["scale"])
    zero_point = 0 if dtype == "int8" else 120
    return builder.add_constant((array * 30 + zero_point).astype(dtype), scale=scales, zero_point=zero_point, axis=axis)


def build_quantized_model(case, dtype):
    name, inputs, options = case
    builder, lowest = TfliteBuilder(), np.iinfo(dtype).min
    parameters = {"dtype": dtype, "scale": 0.07, "zero_point": lowest + 117}
    x = builder.add_op("QUANTIZE", [builder.add_input(SHAPE)], shape=SHAPE, **parameters)
    x = add_identity_pool(builder, x, **parameters)
    operands = [
        x
        if operand is X
        else add_quantized_constant(builder, name, operand, dtype, {"scale": 0.07, "zero_point": lowest + 117})
        if np.asarray(operand).dtype == np.float32
        else operand
        for operand in inputs
    ]
    is_probability = name in ("SOFTMAX", "LOGISTIC")
    builder.add_op(
        name, operands, options, **parameters | ({"scale": 1 / 256, "zero_point": lowest} if is_probability else {})
    )
    return builder


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("case", [case for case in CASES if case[0] in QUANTIZED_OPS], ids=get_case_id)
def test_quantized_op_is_within_one_level_of_litert(case, dtype, tmp_path):
    assert_matches_litert(build_quantized_model(case, dtype).save(tmp_path / "model.tflite"), tolerance=1)


def test_quantized_scatter_fills_with_the_zero_point(tmp_path):
    case = "SCATTER_ND", [make_ints([2], [0]), X, make_ints(3, 6, 8, 4)], None
    assert_matches_litert(build_quantized_model(case, "int8").save(tmp_path / "model.tflite"), tolerance=0)


@pytest.mark.parametrize("flags", [{}, {"align_corners": True}, {"half_pixel_centers": True}], ids=str)
def test_nearest_resize_selects_the_same_pixels_on_the_device(flags, tmp_path):
    builder = TfliteBuilder()
    operands = [builder.add_input((1, 14, 14, 2)), make_ints(2, 23)]
    builder.add_op("RESIZE_NEAREST_NEIGHBOR", operands, Table("ResizeNearestNeighborOptions", **flags))
    assert_matches_litert(builder.save(tmp_path / "model.tflite"), device=None)


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
def test_quantized_product_runs_in_integers_on_the_device(name, tmp_path):
    path = build_quantized_model(next(case for case in CASES if case[0] == name), "int8").save(
        tmp_path / "model.tflite"
    )
    assert_matches_litert(path, device=None, tolerance=1)
    assert any(node["op"].startswith("Integer") for node in stridescope.compile(path).report(run=False)["nodes"])


@pytest.mark.parametrize("padding", [1, 2], ids=["same", "valid"])
def test_mediapipe_transposed_convolution(padding, tmp_path):
    builder = TfliteBuilder()
    inputs = [builder.add_input((1, 4, 6, 2)), make_floats(3, 2, 2, 2), make_floats(3)]
    custom_options = struct.pack("<3i", padding, 2, 2)
    builder.add_op("Convolution2DTransposeBias", inputs, custom_options=custom_options, shape=(1, 8, 12, 3))
    assert_matches_litert(builder.save(tmp_path / "model.tflite"), resolver_name="BUILTIN")


def test_dynamic_sizes(tmp_path):
    builder = TfliteBuilder()
    inputs = [builder.add_input((-1, -1, 5, 2)), make_floats(4, 2, 2, 2), make_floats(4)]
    x = builder.add_op("CONV_2D", inputs, make_window_options("Conv2DOptions"))
    shape = builder.add_op("SHAPE", [x], Table("ShapeOptions", out_type=INT32), shape=(4,), dtype="int32")
    builder.add_op("RESHAPE", [x, builder.add_op("REVERSE_V2", [shape, make_ints(0)], shape=(4,), dtype="int32")])
    assert_matches_litert(builder.save(tmp_path / "model.tflite"))


def test_branch_and_loop(tmp_path):
    builder = TfliteBuilder()
    condition, body, other = (TfliteBuilder(builder) for _ in range(3))
    x = builder.add_input((1,))
    condition.add_op("LESS", [condition.add_input((1,)), np.float32([20])], shape=(1,), dtype="bool")
    body.add_op("ADD", [body.add_input((1,)), np.float32([3])], Table("AddOptions"), shape=(1,))
    other.add_op("NEG", [other.add_input((1,))], shape=(1,))
    options = Table("WhileOptions", cond_subgraph_index=condition.index, body_subgraph_index=body.index)
    total = builder.add_op("WHILE", [x], options, shape=(1,))
    is_less = builder.add_op("LESS", [total, x], shape=(1,), dtype="bool")
    options = Table("IfOptions", then_subgraph_index=body.index, else_subgraph_index=other.index)
    builder.add_op("IF", [is_less, total], options, shape=(1,))
    assert_matches_litert(builder.save(tmp_path / "model.tflite"))


@pytest.mark.parametrize("is_time_major", [False, True])
def test_lstm(is_time_major, tmp_path):
    builder, rng = TfliteBuilder(), np.random.default_rng(0)
    input_weights, recurrent_weights, biases = (rng.normal(size=(4, 5, *size)).astype("f4") for size in ([3], [5], []))
    states = [builder.add_tensor((6 if is_time_major else 2, 5), is_variable=True) for _ in range(2)]
    inputs = [builder.add_input((2, 6, 3)), *input_weights, *recurrent_weights, -1, -1, -1, *biases, -1, -1, *states]
    options = Table(
        "UnidirectionalSequenceLSTMOptions", fused_activation_function=TANH, cell_clip=0.8, time_major=is_time_major
    )
    builder.add_op("UNIDIRECTIONAL_SEQUENCE_LSTM", [*inputs, *[-1] * 4], options)
    assert_matches_litert(builder.save(tmp_path / "model.tflite"))


def test_every_converter_has_a_case():
    tested_elsewhere = {
        "IF",
        "WHILE",
        "STABLEHLO_COMPOSITE",
        "QUANTIZE",
        "DENSIFY",
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        "custom.Convolution2DTransposeBias",
    }
    assert CONVERTERS.keys() - tested_elsewhere == {case[0] for case in CASES}
