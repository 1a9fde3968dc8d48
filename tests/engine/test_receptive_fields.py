"""An output of a convolution depends on its receptive field only, whatever values lie outside it."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from models.model_factories import ModelRunner, build_single_op_model, generate_floats
from stridescope import Builder
from stridescope.ops.winograd import WinogradConv
from support import CompiledModel, get_device

slow = pytest.mark.slow
OUTLIERS = (1e3, 1e9, -3e38, np.inf, np.nan)


@pytest.mark.parametrize("kind", [None, pytest.param("gpu", marks=slow)])
def test_an_outlier_changes_no_bit_outside_its_receptive_field(kind):
    builder, image = Builder(), generate_floats(1, 32, 21, 22)
    y = builder.conv(builder.input("x", image.shape, format="byxf"), generate_floats(20, 32, 3, 3) / 17, pad=1)
    model = CompiledModel(builder.graph(y=y), target_device=get_device(kind))
    assert bool(model.graph.find_nodes(WinogradConv)) == (get_device(kind).target.kind == "cpu")
    baseline = model.assert_outputs_match({"x": image})["y"]
    for outlier, (row, column) in itertools.product(OUTLIERS, [(0, 0), (12, 13), (13, 14), (20, 19)]):
        changed = image.copy()
        changed[0, 5, row, column] = outlier
        is_outside = np.maximum.outer(abs(np.arange(21) - row), abs(np.arange(22) - column)) > 1
        assert_array_equal(model.plan.run({"x": changed})["y"][..., is_outside], baseline[..., is_outside])


def compute_transposed_conv(x, weights, strides, dilations, group_count):
    """Scatter each product to its output, in float64."""
    kernel_shape, sizes = weights.shape[2:], x.shape[2:]
    shape = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(sizes, strides, kernel_shape, dilations, strict=True)]
    result = np.zeros((len(x), group_count, weights.shape[1], *shape))
    grouped_x = x.reshape(len(x), group_count, -1, *sizes).astype(np.float64)
    grouped_weights = weights.reshape(group_count, -1, *weights.shape[1:])
    for tap in np.ndindex(kernel_shape):
        region = (
            slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilations, sizes, strides, strict=True)
        )
        result[..., *region] += np.einsum("ngi...,gio->ngo...", grouped_x, grouped_weights[..., *tap])
    return result.reshape(len(x), -1, *shape)


def assert_transposed_conv_matches(kind, kernel_shape, strides, dilations, group_count=1):
    x, weights = generate_floats(2, 4, *(5, 4, 3)[: len(strides)]), generate_floats(4, 3, *kernel_shape)
    x[0, 1].flat[x[0, 1].size // 2] = np.inf
    model, _ = build_single_op_model(
        "ConvTranspose", [x, weights], dynamic=[2], strides=strides, dilations=dilations, group=group_count
    )
    expected = compute_transposed_conv(x, weights, strides, dilations, group_count)
    assert np.isinf(expected).any() and not np.isnan(expected).any()
    assert_allclose(ModelRunner(model, kind).run(x0=x)["y0"], expected, rtol=1e-5, atol=1e-5)


def test_transposed_conv_for_every_small_kernel_stride_and_dilation():
    for kernel_size, stride, dilation in itertools.product(range(1, 6), range(1, 5), range(1, 5)):
        assert_transposed_conv_matches("reference", [kernel_size], [stride], [dilation])


@pytest.mark.parametrize(
    ("kind", "kernel_shape", "strides", "dilations", "group_count"),
    [
        (None, [3, 3], [2, 2], [1, 1], 1),
        ("reference", [3, 2, 1], [2, 2, 3], [1, 3, 1], 2),
        *(
            pytest.param(kind, *case, marks=slow)
            for kind in (None, "gpu")
            for case in [([4, 5], [2, 3], [1, 2], 2), ([3, 1], [4, 2], [2, 1], 4), ([3, 2, 3], [2, 2, 1], [1, 1, 2], 1)]
        ),
    ],
)
def test_an_infinity_stays_inside_the_window_of_a_transposed_conv(kind, kernel_shape, strides, dilations, group_count):
    assert_transposed_conv_matches(kind, kernel_shape, strides, dilations, group_count)
