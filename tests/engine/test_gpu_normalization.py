"""Normalizations and reductions on a GPU: across interleaved rows, in groups of channels, and inside matmuls."""

from dataclasses import replace

import numpy as np
import pytest

import stridescope
from engine.test_kernels import create_weights
from engine.test_tensor_cores import get_tensor_core_device
from stridescope import Builder
from stridescope.ops.movement import Reshape
from stridescope.ops.rows import Normalize, Reduce
from stridescope.overrides import Override
from support import CompiledModel, get_device, run_under_oclgrind

SLOW = pytest.mark.slow


def get_gpu_device(has_shuffles):
    device = get_tensor_core_device(has_warpgroups=False) if has_shuffles else get_device("gpu")
    return replace(device, target=replace(device.target, units=132))


def list_titles(model):
    return [node.op.title for node in model.graph if node.kernel]


def build_group_norm(shape, group_count, format="byxf", is_flat=True):
    """With `is_flat`, it has PyTorch's exported form, and otherwise that of ONNX's GroupNormalization."""
    builder, channel_count = Builder(), shape[1]
    source = builder.input("x", shape)
    x = builder.elementwise("add", source, np.float32(100), format=format)
    inner_shape = [-1] if is_flat else [channel_count // group_count, *shape[2:]]
    grouped = builder.reshape(x, [0, group_count, *inner_shape])
    y = builder.normalize(grouped, range(2, 2 + len(inner_shape)))
    y = builder.elementwise("mul", y, create_weights(group_count, *([1] if is_flat else [inner_shape[0], 1, 1])))
    y = builder.elementwise("add", builder.add(Reshape(x.type.shape), y), create_weights(channel_count, 1, 1))
    return builder.graph(y=y, z=builder.conv(source, create_weights(1, channel_count, 1, 1), stride=8))


GROUP_NORM_CASES = {
    "one group": ([1, 24, 9, 15], 1),
    "two channels per group": ([2, 20, 13, 11], 10),
    "groups across blocks": ([1, 40, 7, 10], 2, "byxf", False),
    "blocks within a group": ([1, 64, 3, 3], 2),
    "odd channels in planes": ([2, 21, 10, 9], 3, "bfyx"),
    "long parts": ([1, 4, 190, 180], 2),
}


def check_group_norm(name, has_shuffles):
    graph = build_group_norm(*GROUP_NORM_CASES[name])
    model = CompiledModel(graph, target_device=get_gpu_device(has_shuffles), isolate_buffers=True)
    assert {"ChannelMoments", "GroupNorm"} <= set(list_titles(model)) and "Reshape" not in list_titles(model)
    model.assert_outputs_match()


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW) for name in GROUP_NORM_CASES])
def test_group_norm_matches_the_reference(name):
    check_group_norm(name, has_shuffles=get_device().target.has_tensor_cores or name == "two channels per group")


@SLOW
def test_group_norm_verifies_at_dynamic_sizes_with_empty_parts():
    model = stridescope.compile(build_group_norm(["n", 8, "h", "w"], 2), get_device("gpu"), "f16")
    for shape in ((2, 8, 1, 3), (1, 8, 50, 41)):
        result = model.debug({"x": create_weights(*shape) * 9000}).verify(runtime=False)
        assert result["ok"], result["reason"]


def check_interleaved_rows(dtype, has_shuffles, shape):
    builder = Builder()
    x = builder.input("x", shape, dtype, format="byxf")
    results = {kind: builder.add(Reduce((2, 3), kind), x) for kind in ("mean", "max")}
    graph = builder.graph(**results, normalized=builder.normalize(x, [2, 3]))
    device = get_gpu_device(has_shuffles)
    device = replace(device, target=replace(device.target, units=2))
    CompiledModel(graph, target_device=device, isolate_buffers=True).assert_outputs_match()


@SLOW
@pytest.mark.parametrize(
    ("dtype", "has_shuffles", "shape"),
    [("f16", True, [3, 12, 9, 11]), ("f32", False, [2, 20, 13, 7]), ("f32", True, [1, 7, 5, 3])],
)
def test_reductions_across_interleaved_rows_match_the_reference(dtype, has_shuffles, shape):
    check_interleaved_rows(dtype, has_shuffles, shape)


def run_sample():
    check_group_norm("groups across blocks", has_shuffles=False)
    check_interleaved_rows("f32", False, [1, 12, 9, 5])


@SLOW
def test_kernels_are_clean_under_oclgrind(tmp_path):
    assert run_under_oclgrind("engine.test_gpu_normalization", tmp_path) == ""


def build_projection(depth=64, row_count=5, is_shared=False):
    builder = Builder()
    x = builder.elementwise("neg", builder.input("x", [row_count, depth]))
    y = builder.elementwise("mul", builder.add(Normalize((1,), 1e-5, centres=False), x), 1 + create_weights(depth))
    product = builder.softmax(builder.matmul(y, create_weights(depth, 16), name="projection"), [1])
    return builder.graph(y=product, **({"z": y} if is_shared else {}))


FUSION_CASES = {
    "few rows": (build_projection(), (), "RMSNormMatMul"),
    "many rows": (build_projection(row_count=300), (), "RMSNorm"),
    "other consumer": (build_projection(is_shared=True), (), "RMSNorm"),
    "unaligned depth": (build_projection(depth=63), (), "RMSNorm"),
    "forced kernel": (build_projection(), [Override("projection", "kernel", "matmul_naive")], "RMSNorm"),
}


@pytest.mark.parametrize(("graph", "overrides", "expected"), FUSION_CASES.values(), ids=FUSION_CASES)
def test_normalization_is_fused_only_if_the_kernel_can_apply_it(graph, overrides, expected):
    model = CompiledModel(graph, target_device=get_gpu_device(True), overrides=overrides)
    assert [title for title in list_titles(model) if "Norm" in title] == [expected]


@SLOW
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_fused_normalization_verifies(precision):
    graph, device = build_projection(), get_tensor_core_device(has_warpgroups=False)
    result = (
        stridescope.compile(graph, device, precision).debug({"x": 2 + 9 * create_weights(5, 64)}).verify(runtime=False)
    )
    assert result["ok"], result["reason"]
