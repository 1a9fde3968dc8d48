"""Every math function over its whole range, against float64. Values are shuffled, so that each vector mixes ranges."""

import math

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

from stridescope import Builder
from stridescope.ir.types import DTYPES
from stridescope.runtime.device import REFERENCE
from support import CompiledModel, get_device

slow = pytest.mark.slow
compute_erfc = np.vectorize(math.erfc, otypes=[float])


def compute_sigmoid(x):
    return np.exp(-np.logaddexp(0, -x.astype(np.longdouble)))


# The exact function, and the allowed error in ulps. OpenCL allows built-ins from 3 (exp) to 16 (pow, erf).
UNARY_FUNCTIONS = {
    **{name: (getattr(np, name), 0.5) for name in ("floor", "ceil", "abs", "sign", "square")},
    **{name: (getattr(np, name), 4) for name in ("exp", "expm1", "log", "log1p", "sqrt", "reciprocal")},
    **{name: (getattr(np, name), 5) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: (getattr(np, name), 5) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "round": (np.rint, 0.5),
    "relu": (lambda x: np.maximum(x, 0), 0.5),
    "erf": (np.vectorize(math.erf, otypes=[float]), 8),
    "softplus": (lambda x: np.logaddexp(x, 0), 6),
    "sigmoid": (compute_sigmoid, 6),
}
BINARY_FUNCTIONS = {
    "pow": (np.power, 16),
    "div": (np.divide, 3),
    "fmod": (np.fmod, 0.5),
    "mod": (np.mod, 1),
    "atan2": (np.arctan2, 6),
    "max": (np.maximum, 0.5),
    "min": (np.minimum, 0.5),
}
# ONNX defines these as x times a gate in [0, 1], so the error is measured in ulps of x.
GATES = {
    "silu": compute_sigmoid,
    "gelu": lambda x: compute_erfc(-x * math.sqrt(0.5)) / 2,
    "gelu_tanh": lambda x: compute_sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}
SPECIAL_VALUES = [0, -0.0, 0.5, 1, -1, 2, -2, 3, -3, 88.72, 88.73, -88, -104, 1e-45, 2**23, np.inf, -np.inf, np.nan]


def sample_full_range(dtype, seed, count=4096):
    rng = np.random.default_rng(seed)
    parts = [
        np.frombuffer(rng.bytes(count * dtype.itemsize), dtype),
        rng.uniform(-110, 110, count),
        rng.uniform(-750, 750, count),
        rng.normal(0, 3, count),
        np.exp(rng.uniform(-20, 25, count)) * rng.choice([-1, 1], count),
        np.resize(SPECIAL_VALUES, count),
    ]
    return rng.permutation(np.concatenate(parts).astype(dtype))


def flushes_subnormals(kind, dtype):
    """OpenCL lets a device flush subnormal operands and results of f32 to zero."""
    return (
        kind != "reference" and dtype == "f32"
    ) and not get_device().handle.single_fp_config & cl.device_fp_config.DENORM


def assert_within_ulps(name, actual, exact, magnitude, max_ulps, is_exempt):
    rounded = exact.astype(actual.dtype)
    is_equal = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    ulps = np.abs(actual - exact) / np.spacing(np.abs(magnitude).astype(actual.dtype))
    failures = np.flatnonzero(~is_equal & ~(ulps <= max_ulps) & ~is_exempt(exact))
    assert not failures.size, f"{name}: {actual[failures[:3]]} at {failures[:3]}, expected {exact[failures[:3]]}"


@pytest.mark.parametrize(
    ("kind", "dtype", "row_length"),
    [
        pytest.param(None, "f32", 1024, id="widest vectors"),
        pytest.param(None, "f32", 4, id="vectors of 4", marks=slow),
        pytest.param(None, "f32", 3, id="scalars", marks=slow),
        pytest.param("gpu", "f32", 1024, marks=slow),
        pytest.param(None, "f64", 1024, marks=slow),
        ("reference", "f32", 1024),
        ("reference", "f64", 1024),
    ],
)
@np.errstate(all="ignore")
def test_functions_match_float64(kind, dtype, row_length):
    builder = Builder()
    inputs = {name: sample_full_range(DTYPES[dtype], seed).reshape(-1, row_length) for seed, name in enumerate("xy")}
    x, y = (builder.input(name, values.shape, dtype) for name, values in inputs.items())
    outputs = {name: builder.elementwise(name, x) for name in UNARY_FUNCTIONS | GATES}
    outputs |= {name: builder.elementwise(name, x, y) for name in BINARY_FUNCTIONS}
    plan = CompiledModel(
        builder.graph(**outputs), target_device=REFERENCE if kind == "reference" else get_device(kind)
    ).plan
    actual = {name: values.ravel() for name, values in plan.run(inputs).items()}
    x, y = (values.ravel().astype(np.float64) for values in inputs.values())

    def is_exempt(exact):
        magnitudes = np.abs([x, y, exact])
        is_subnormal = (magnitudes > 0) & (magnitudes < np.finfo(np.float32).tiny)
        return is_subnormal.any(axis=0) & flushes_subnormals(kind, dtype)

    for name, (function, max_ulps) in (UNARY_FUNCTIONS | BINARY_FUNCTIONS).items():
        exact = function(x) if name in UNARY_FUNCTIONS else function(x, y)
        assert_within_ulps(name, actual[name], exact, exact, max_ulps, is_exempt)
    for name, gate in GATES.items():
        assert_within_ulps(name, actual[name], x * gate(x), x, 5, is_exempt)
        assert not (actual[name][x < 0] > 0).any(), name
    for name in ("tanh", "erf", "sigmoid", "sin", "cos"):
        assert np.nanmax(np.abs(actual[name])) <= 1, name
    for name in ("tanh", "erf"):
        assert_array_equal(actual[name][np.abs(x) > 20], np.sign(x[np.abs(x) > 20]), name)


@pytest.mark.parametrize("kind", [None, pytest.param("gpu", marks=slow)])
def test_subnormal_results_keep_their_logarithm(kind):
    if flushes_subnormals(kind, "f32"):
        pytest.skip("the device has no subnormal numbers")
    builder, values = Builder(), np.linspace(-95, 0, 64, dtype=np.float32)
    x = builder.input("x", values.shape)
    results = {"exp": builder.elementwise("exp", x), "sigmoid": builder.elementwise("sigmoid", x)}
    results["softmax"] = builder.softmax(x, [0])
    graph = builder.graph(**{name: builder.elementwise("log", result) for name, result in results.items()})
    actual = CompiledModel(graph, target_device=get_device(kind)).plan.run({"x": values})
    exact = values.astype(np.float64)
    expected = {"exp": exact, "sigmoid": -np.logaddexp(0, -exact), "softmax": exact - np.log(np.exp(exact).sum())}
    for name in results:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3, err_msg=name)
