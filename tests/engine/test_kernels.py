"""Each kernel against the reference. `None` is the device's own kernels; the others are run on it as well."""

import math

import numpy as np
import pytest

from stridescope import Builder
from stridescope.errors import ModelError
from stridescope.ops.lookup import GatherND
from stridescope.ops.windows import Conv, Pad, Pool
from support import CompiledModel, get_device

slow = pytest.mark.slow
TARGETS = [None, "gpu", pytest.param("cpu", marks=slow)]


def create_weights(*shape, dtype="f32"):
    values = np.random.default_rng(sum(shape)).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return values.astype({"f32": np.float32, "f16": np.float16, "f64": np.float64}[dtype])


def add_every_op(builder, x, **placement):
    """`x` is [2, 20, ..., 5, 6], and `placement` says how each result is stored."""
    rank = x.type.rank
    window, rest = (3,) * (rank - 2), x.shape[2:]
    transposed = builder.permute(x, (*range(rank - 2), rank - 1, rank - 2), **placement)
    return [
        builder.elementwise("mul", x, create_weights(20, *[1] * (rank - 2)), activation="relu", **placement),
        builder.conv(x, create_weights(24, 20, *window), pad=1, **placement),
        builder.conv(x, create_weights(20, 1, 1, *window), stride=2, pad=1, **placement),
        builder.conv(x, create_weights(2, 6, 10, *window), pad=2, dilation=2, **placement),
        builder.pool(x, "max", 3, 2, 1, **placement),
        builder.pool(x, "average", 2, 1, 1, **placement),
        builder.matmul(x, create_weights(6, 7), **placement),
        builder.matmul(x, transposed, **placement),
        builder.softmax(x, [1], **placement),
        builder.normalize(x, [-2, -1], **placement),
        builder.reduce(x, "mean", [0, -1], **placement),
        builder.resize(x, [2, 20, *rest[:-1], 9], "linear", **placement),
        builder.gather(x, [17, -1, 3], 1, **placement),
        builder.add(Pad((0, 1, *[0] * (rank - 3), 2), (0,) * rank, "reflect"), x, np.float32(0), **placement),
        builder.concat([x, x], 1, **placement),
        builder.crop(x, [1, 3, *[0] * (rank - 2)], [1, 8, *rest], [1, 2, *[1] * (rank - 2)], **placement),
        builder.reshape(x, [4, 10, *rest], **placement),
        builder.broadcast(builder.reduce(x, "max", [1], **placement), x.shape, **placement),
    ]


FORMATS = [
    "b_fs_yx_fsv16",
    *(
        pytest.param(name, marks=slow)
        for name in [
            *("bfyx", "byxf", "yxfb", "fxby", "b_fs_yx_fsv4", "b_fs_yx_fsv32", "fs_b_yx_fsv32"),
            *("bs_fs_yx_bsv16_fsv16", "bzyxf", "b_fs_zyx_fsv16", "bfwzyx"),
        ]
    ),
]


@pytest.mark.parametrize("kind", [None, pytest.param("gpu", marks=slow)])
@pytest.mark.parametrize("padded", [pytest.param(False, marks=slow), True], ids=["dense", "padded"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_op_on_every_format_and_padding(format, padded, kind):
    rank = 4 + ("z" in format) + ("w" in format)
    placement = {"format": format}
    if padded:
        placement |= {"lower": [1, 3, *[1] * (rank - 3), 0], "upper": [0, 2, *[1] * (rank - 3), 2]}
    builder = Builder()
    x = builder.input("x", [2, 20, *[3] * (rank - 4), 5, 6], **placement)
    graph = builder.graph(**{result.id: result for result in add_every_op(builder, x, **placement)})
    CompiledModel(graph, "copy", get_device(kind)).assert_outputs_match()


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=slow)])
def test_matmuls_of_irregular_sizes(dtype, kind):
    builder = Builder()
    results = {}
    for depth, columns in ((1, 1), (33, 17), (72, 100), (520, 40)):
        x = builder.input(f"x{depth}", ["batch", "rows", depth], dtype)
        results[f"y{depth}"] = builder.matmul(x, create_weights(columns, depth, dtype=dtype).T, activation="relu")
    results["batched"] = builder.matmul(x, builder.input("other", ["batch", 520, "columns"], dtype))
    results["one row"] = builder.matmul(builder.input("row", [1, 264], dtype), create_weights(75, 264, dtype=dtype).T)
    model = CompiledModel(builder.graph(**results), target_device=get_device(kind))
    for batch, rows, columns in ((1, 1, 1), (2, 67, 19), (1, 0, 3), (1, 16, 2), (1, 17, 2), (2, 128, 5), (1, 257, 5)):
        shapes = {f"x{depth}": (batch, rows, depth) for depth in (1, 33, 72, 520)}
        model.assert_outputs_match(shapes | {"other": (batch, 520, columns)})


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=slow)])
def test_windows_of_irregular_sizes(dtype, kind):
    builder = Builder()
    x = builder.input("x", ["n", 24, "h", "w"], dtype, format="byxf")
    uneven = ((2, 3), (2, 1), (1, 2), (1, 0), (0, 3))
    results = [
        builder.conv(x, create_weights(36, 24, 3, 3, dtype=dtype), pad=1),
        builder.conv(x, create_weights(3, 5, 8, 1, 1, dtype=dtype), stride=2),
        builder.conv(x, create_weights(24, 1, 1, 3, 3, dtype=dtype), pad=1),
        builder.conv(x, create_weights(24, 1, 1, 5, 5, dtype=dtype), stride=2, pad=2),
        builder.conv(
            builder.input("image", ["n", 3, "h", "w"], dtype), create_weights(20, 3, 7, 7, dtype=dtype), stride=2, pad=3
        ),
        builder.conv(x, create_weights(24, 1, 1, 9, 9, dtype=dtype), pad=4),
        builder.add(Conv((2, 4), (1, 3), (1, 2), (1, 2), (0, 4)), x, create_weights(24, 1, 1, 2, 4, dtype=dtype)),
        builder.add(Conv(*uneven), x, create_weights(7, 24, 2, 3, dtype=dtype)),
        builder.add(Pool((3, 3), (2, 2), (1, 1), (1, 1), (1, 1), "average", counts_padding=True, rounds_up=True), x),
    ]
    model = CompiledModel(builder.graph(**{result.id: result for result in results}), target_device=get_device(kind))
    for n, h, w in ((1, 1, 2), (2, 13, 10)):
        model.assert_outputs_match({"x": (n, 24, h, w), "image": (n, 3, h, w)})


@pytest.mark.parametrize("kind", [pytest.param(None), pytest.param("cpu", marks=slow)])
def test_static_convolutions_of_irregular_sizes(kind):
    builder = Builder()
    results = []
    for index, (batch, channels, height, width, filters) in enumerate([(1, 70, 21, 18, 83), (2, 48, 9, 30, 64)]):
        x = builder.input(f"x{index}", [batch, channels, height, width], format="byxf")
        results.append(builder.conv(x, create_weights(filters, channels, 3, 3), pad=1, activation="relu"))
        results.append(builder.conv(x, create_weights(channels, 1, 1, 3, 3), stride=index + 1, pad=1))
    CompiledModel(
        builder.graph(**{result.id: result for result in results}), target_device=get_device(kind)
    ).assert_outputs_match()


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize(
    ("depth", "width", "dtype"),
    [
        (32, 32, "f32"),
        *(pytest.param(*case, marks=slow) for case in [(5, 11, "f32"), (128, 96, "f32"), (64, 64, "f16")]),
    ],
)
def test_attention_of_irregular_sizes(depth, width, dtype, kind):
    builder = Builder()
    queries, values = builder.input("q", [2, 3, "m", depth], dtype), builder.input("v", [2, 1, "n", width], dtype)
    keys = builder.permute(builder.input("k", [2, 3, "n", depth], dtype), (0, 1, 3, 2))
    masked = builder.attention(queries, keys, values, builder.input("mask", ["m", "n"], dtype), scale=0.01)
    model = CompiledModel(
        builder.graph(masked=masked, plain=builder.attention(queries, keys, values, scale=0.02)),
        target_device=get_device(kind),
    )
    for m, n in ((1, 1), (1, 150), (35, 150), (7, 64)):
        # The first blocks of keys are fully masked, which an online softmax must survive.
        mask = np.where(np.arange(n) >= n - 1 - np.arange(m)[:, None], 0, -np.inf).astype(
            create_weights(1, dtype=dtype).dtype
        )
        model.assert_outputs_match({"q": (2, 3, m, depth), "k": (2, 3, n, depth), "v": (2, 1, n, width), "mask": mask})


def create_non_finite_input(*shape):
    """Mostly ordinary values, among which a few of the non-finite ones lie far apart."""
    values = create_weights(*shape)
    values.flat[values.size // 7 :: values.size // 4 + 5] = np.inf, -np.inf, np.nan, np.inf
    return values


@pytest.mark.parametrize("kind", TARGETS)
def test_infinities_and_nans_reach_only_the_results_that_use_them(kind):
    builder = Builder()
    image, rows = builder.input("image", [1, 32, 21, 22], format="byxf"), builder.input("rows", [2, 19, 32])
    queries, keys = (builder.input(name, [2, 19, 32]) for name in ("queries", "keys"))
    results = {
        "conv": builder.conv(image, create_weights(20, 32, 3, 3), pad=1, activation="relu"),
        "product": builder.matmul(rows, create_weights(32, 24)),
        "attention": builder.attention(queries, builder.permute(keys, (0, 2, 1)), rows, scale=0.01),
    }
    outputs = CompiledModel(builder.graph(**results), target_device=get_device(kind)).assert_outputs_match(
        {"image": create_non_finite_input(1, 32, 21, 22), "rows": create_non_finite_input(2, 19, 32)}
    )
    assert all(np.isinf(output).any() and np.isfinite(output).mean() > 0.5 for output in outputs.values())


@pytest.mark.parametrize("kind", TARGETS)
def test_f16_weights_beside_f32_inputs(kind):
    builder = Builder()
    y = builder.matmul(
        builder.softmax(builder.matmul(builder.input("x", [9, 64]), create_weights(64, 96)), [1]),
        create_weights(96, 40),
    )
    model = CompiledModel(builder.graph(y=y), target_device=get_device(kind), precision="f16")
    inputs = model.generate_inputs()
    actual, expected = model.plan.run(inputs)["y"], model.compute_expected_outputs(inputs)["y"]
    assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", TARGETS)
def test_rows_of_irregular_lengths(kind):
    builder = Builder()
    x = builder.input("x", [3, "n", "m"])
    shifted = builder.elementwise("add", x, 50)
    results = [
        builder.softmax(x, [2]),
        builder.softmax(x, [1]),
        builder.normalize(shifted, [2], 1.0),
        builder.reduce(x, "max", [1, 2]),
    ]
    model = CompiledModel(builder.graph(**{result.id: result for result in results}), target_device=get_device(kind))
    for shape in ((3, 1, 3), (3, 5, 37), (3, 2, 1031)):
        model.assert_outputs_match({"x": shape})


@pytest.mark.parametrize("function", ["exp", "erf"])
def test_fitted_functions_over_their_whole_range(function):
    edges = [0, 1e-30, -1e-5, 88.72, 88.73, -104, 1e30, -1e30, np.inf, -np.inf, np.nan]
    x = np.concatenate([np.linspace(-104, 88, 4000), np.linspace(-5, 5, 4181), edges]).astype(np.float32)
    builder = Builder()
    actual = CompiledModel(builder.graph(y=builder.elementwise(function, builder.input("x", x.shape)))).plan.run(
        {"x": x}
    )["y"]
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(float)) if function == "exp" else np.array(list(map(math.erf, x)))
        np.testing.assert_allclose(actual, expected.astype(np.float32), rtol=5e-7, atol=1e-44)


def test_other_types_fall_back_to_the_naive_kernels():
    builder = Builder()
    counts = builder.input("counts", [2, 3, 5], "i64")
    results = {
        "integers": builder.matmul(counts, np.arange(20).reshape(5, 4) + 2**40),
        "doubles": builder.conv(
            builder.input("x", [1, 4, 5, 5], "f64"), create_weights(2, 3, 2, 3, 3, dtype="f64"), pad=1
        ),
        "picked": builder.add(GatherND(1), counts, np.array([[[2], [-1]], [[0], [1]]])),
    }
    model = CompiledModel(builder.graph(**results))
    conv_kernel = "conv_naive" if get_device().target.has_fp64 else "numpy (host)"
    assert {"matmul_naive", conv_kernel} <= {node.kernel for node in model.graph}
    model.assert_outputs_match()


@pytest.mark.parametrize("shape", [(1, 20, 45), (1, 20, 3, 4, 14)])
def test_wide_depthwise_windows_in_one_and_three_dimensions(shape):
    builder = Builder()
    window = (31,) if len(shape) == 3 else (5, 5, 5)
    x = builder.input("x", shape, format="byxf" if len(shape) == 3 else "bzyxf")
    CompiledModel(
        builder.graph(y=builder.conv(x, create_weights(20, 1, 1, *window), pad=window[0] // 2))
    ).assert_outputs_match()


def test_a_convolution_with_f16_weights_between_f32_tensors_runs():
    builder = Builder()
    y = builder.conv(builder.input("x", [1, 16, 12, 12], format="byxf"), create_weights(16, 16, 3, 3), pad=1)
    model = CompiledModel(builder.graph(y=builder.elementwise("round", y), unrounded=y), precision="f16")
    inputs = model.generate_inputs()
    np.testing.assert_allclose(
        model.plan.run(inputs)["unrounded"], model.compute_expected_outputs(inputs)["unrounded"], atol=0.02
    )


@pytest.mark.parametrize(
    ("method", "arguments"), [("pool", ("min", 2)), ("reduce", ("avg", [1])), ("reorder", ("f8",))]
)
def test_an_unknown_kind_or_dtype_is_rejected(method, arguments):
    builder = Builder()
    with pytest.raises(ModelError, match=f"must be one of .*, not '{arguments[0]}'"):
        getattr(builder, method)(builder.input("x", [1, 2, 4, 4]), *arguments)


@slow
@pytest.mark.parametrize(("size", "stride", "dilation"), [(7, 1, 1), (3, 2, 2)])
def test_depthwise_blocks_of_columns_on_a_gpu(size, stride, dilation):
    builder = Builder()
    x = builder.input("x", [2, 40, 41, 37], format="byxf")
    y = builder.conv(x, create_weights(40, 1, 1, size, size), stride=stride, pad=3, dilation=dilation, format="byxf")
    model = CompiledModel(builder.graph(y=y), target_device=get_device("gpu"))
    assert "conv_depthwise_gpu" in {node.kernel for node in model.graph}
    model.assert_outputs_match()
