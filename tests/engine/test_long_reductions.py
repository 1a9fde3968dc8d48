"""Sums of millions of terms with a common sign, against float64. One sequential f32 accumulator is off by over 1e-3."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stridescope import Builder
from stridescope.ops.lines import Accumulate
from stridescope.ops.rows import LogSoftmax
from stridescope.ops.windows import Conv, Pool
from stridescope.runtime.device import REFERENCE
from support import CompiledModel, get_device

slow = pytest.mark.slow
LENGTH = 1920 * 1080 + 3
ALL_TARGETS = [None, pytest.param("gpu", marks=slow), pytest.param("reference", marks=slow)]
SLOW_TARGETS = [pytest.param(kind, marks=slow) for kind in (None, "gpu", "reference")]


def sample_low_contrast(*shape, mean=0.8, deviation=0.02):
    return (mean + deviation * np.random.default_rng(0).standard_normal(shape, np.float32)).astype(np.float32)


def run_graph(builder, outputs, kind, **inputs):
    return CompiledModel(
        builder.graph(**outputs), target_device=REFERENCE if kind == "reference" else get_device(kind)
    ).plan.run(inputs)


@pytest.mark.parametrize("kind", ALL_TARGETS)
@pytest.mark.parametrize(
    ("shape", "axes", "is_dynamic"),
    [
        ((1, 4, 1080, 1920), (2, 3), False),
        pytest.param((2, LENGTH), (1,), True, marks=slow),
        pytest.param((LENGTH, 3), (0,), False, marks=slow),
        pytest.param((LENGTH // 2, 8), (0,), True, marks=slow),
        pytest.param((1200, 2, 1801), (0, 2), False, marks=slow),
    ],
)
def test_row_ops_are_accurate(shape, axes, is_dynamic, kind):
    builder, values = Builder(), sample_low_contrast(*shape)
    x = builder.input("x", ["length" if is_dynamic and axis in axes else size for axis, size in enumerate(shape)])
    outputs = {
        "sum": builder.reduce(x, "sum", axes),
        "mean": builder.reduce(x, "mean", axes),
        "softmax": builder.softmax(x, axes),
        "log_softmax": builder.add(LogSoftmax(axes), x),
        "normalize": builder.normalize(x, axes, 1e-5),
    }
    actual, exact = run_graph(builder, outputs, kind, x=values), values.astype(np.float64)
    mean, softmax = exact.mean(axes, keepdims=True), np.exp(exact) / np.exp(exact).sum(axes, keepdims=True)
    assert_allclose(actual["sum"], exact.sum(axes, keepdims=True), rtol=1e-6)
    assert_allclose(actual["mean"], mean, rtol=1e-6)
    assert np.abs(actual["softmax"] / softmax - 1).max() < 2e-6
    assert np.abs(actual["log_softmax"] - np.log(softmax)).max() < 3e-6
    assert np.abs(actual["normalize"] - (exact - mean) / np.sqrt(exact.var(axes, keepdims=True) + 1e-5)).max() < 3e-5


@pytest.mark.parametrize("kind", ALL_TARGETS)
def test_scans_and_products_are_accurate(kind):
    builder, values = Builder(), sample_low_contrast(2, LENGTH, mean=1 + 1e-6, deviation=1e-7)
    x = builder.input("x", values.shape)
    outputs = {
        "prod": builder.reduce(x, "prod", [1]),
        "cumsum": builder.add(Accumulate(1, "add"), x),
        "cumprod": builder.add(Accumulate(1, "mul"), x),
    }
    actual, exact = run_graph(builder, outputs, kind, x=values), values.astype(np.float64)
    assert_allclose(actual["prod"], exact.prod(1, keepdims=True), rtol=2e-5)
    assert np.abs(actual["cumsum"] / exact.cumsum(1) - 1).max() < 3e-7
    assert np.abs(actual["cumprod"] / exact.cumprod(1) - 1).max() < 3e-7


@pytest.mark.parametrize("kind", SLOW_TARGETS)
def test_compensation_keeps_infinities_and_nans(kind):
    builder, values = Builder(), np.ones((5, 5000), np.float32)
    values[0, 7], values[1, 7], values[2, [7, 4000]], values[3, 9], values[4] = (
        np.inf,
        np.nan,
        (np.inf, -np.inf),
        0,
        3e38,
    )
    x = builder.input("x", [5, "length"])
    outputs = {
        "sum": builder.reduce(x, "sum", [1]),
        "prod": builder.reduce(x, "prod", [1]),
        "cumsum": builder.add(Accumulate(1, "add"), x),
    }
    actual = run_graph(builder, outputs, kind, x=values)
    assert_array_equal(actual["sum"][:, 0], [np.inf, np.nan, np.nan, 4999, np.inf])
    assert_array_equal(actual["cumsum"][:, -1], [np.inf, np.nan, np.nan, 4999, np.inf])
    assert_array_equal(actual["prod"][:, 0], [np.inf, np.nan, -np.inf, 0, np.inf])


@pytest.mark.parametrize("kind", SLOW_TARGETS)
@pytest.mark.parametrize("channel_count", [1, 8])
def test_pools_with_large_windows_are_accurate(channel_count, kind):
    builder, values = Builder(), sample_low_contrast(1, channel_count, 1080, 1920)
    pool = Pool((1080, 960), (1, 960), (1, 1), (0, 0), (0, 0), "average")
    outputs = {"y": builder.add(pool, builder.input("x", values.shape, format="byxf"))}
    expected = values.reshape(1, channel_count, 1, 1080, 2, 960).mean((3, 5), np.float64)
    assert_allclose(run_graph(builder, outputs, kind, x=values)["y"], expected, rtol=1e-6)


@pytest.mark.parametrize("kind", SLOW_TARGETS)
@pytest.mark.parametrize("is_constant", [False, True])
def test_long_dot_products_are_accurate(is_constant, kind):
    builder, left, right = Builder(), sample_low_contrast(5, LENGTH - 3), sample_low_contrast(LENGTH - 3, 9)
    shape = left.shape if is_constant else [5, "depth"]
    y = builder.matmul(builder.input("left", shape), right if is_constant else builder.input("right", ["depth", 9]))
    actual = run_graph(builder, {"y": y}, kind, left=left, **({} if is_constant else {"right": right}))
    assert_allclose(actual["y"], left.astype(np.float64) @ right, rtol=2e-6)


@pytest.mark.parametrize("kind", SLOW_TARGETS[:2])
@pytest.mark.parametrize("is_depthwise", [False, True])
def test_convolutions_with_large_windows_are_accurate(is_depthwise, kind):
    builder, values = Builder(), sample_low_contrast(1, 8, 30000, 9)
    weights = sample_low_contrast(*((8, 1, 1) if is_depthwise else (3, 8)), 30000, 9)
    conv = Conv((30000, 9), (1, 1), (1, 1), (0, 0), (0, 0))
    y = builder.add(conv, builder.input("x", values.shape, format="byxf"), weights)
    products = values[0].astype(np.float64) * weights.reshape(-1, 8, 30000, 9)
    expected = products.sum((0, 2, 3) if is_depthwise else (1, 2, 3))
    assert_allclose(run_graph(builder, {"y": y}, kind, x=values)["y"].ravel(), expected, rtol=2e-6)


@pytest.mark.parametrize("kind", SLOW_TARGETS)
@pytest.mark.parametrize("query_count", [1, 3])
def test_attention_over_a_million_keys_is_accurate(query_count, kind):
    builder, key_count = Builder(), 1_000_003
    inputs = {
        "queries": sample_low_contrast(1, query_count, 16, deviation=0.2),
        "keys": sample_low_contrast(1, key_count, 16),
        "values": sample_low_contrast(1, key_count, 32),
    }
    # A rising maximum makes each block rescale the running sums.
    inputs["keys"][0, :, 0] += np.linspace(0, 2, key_count, dtype=np.float32)
    keys = builder.permute(builder.input("keys", [1, "count", 16]), (0, 2, 1))
    queries, values = builder.input("queries", [1, query_count, 16]), builder.input("values", [1, "count", 32])
    actual = run_graph(builder, {"y": builder.attention(queries, keys, values, scale=0.25)}, kind, **inputs)
    weights = np.exp(0.25 * inputs["queries"][0].astype(np.float64) @ inputs["keys"][0].T)
    assert_allclose(actual["y"][0], weights @ inputs["values"][0] / weights.sum(1, keepdims=True), rtol=5e-6)
