"""CPU kernels take their sizes as arguments, so that nodes of different sizes share one."""

from dataclasses import replace

import numpy as np
import pytest

from stridescope import Builder
from stridescope.codegen.writer import render_prelude
from stridescope.runtime.opencl.executor import generate_node_steps
from support import CompiledModel, get_device

pytestmark = pytest.mark.skipif(get_device().target.is_gpu, reason="a GPU's kernels have their sizes compiled in")


def create_weights(*shape, dtype="f4"):
    return (np.random.default_rng(0).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(dtype)


LAYERS = {
    "conv_winograd_cpu": lambda b, x, count: b.conv(x, create_weights(count, count, 3, 3), pad=1, format="byxf"),
    "conv_blocked_cpu": lambda b, x, count: b.conv(x, create_weights(count, count, 1, 1), format="byxf"),
    "conv_depthwise_cpu": lambda b, x, count: b.conv(x, create_weights(count, 1, 1, 3, 3), pad=1, format="byxf"),
    "pool": lambda b, x, count: b.pool(x, "max", 3, 2, 1, format="byxf"),
}


@pytest.mark.parametrize("kernel", LAYERS)
def test_layers_of_different_sizes_share_a_kernel(kernel):
    builder, device = Builder(), get_device()
    device = replace(device, target=replace(device.target, lanes=8, units=2))
    results = [
        LAYERS[kernel](builder, builder.input(f"x{size}", [1, count, size, size], format="byxf"), count)
        for count, size in ((32, 84), (64, 42))
    ]
    graph = CompiledModel(builder.graph(**{result.id: result for result in results}), target_device=device).graph
    steps = [
        step for node in graph if node.kernel == kernel for step in generate_node_steps(graph, node, device.target)
    ]
    assert len({step.code.sizes for step in steps}) == 2
    assert len({step.code.name for step in steps}) == 1


@pytest.mark.slow
def test_reciprocal_gives_exact_quotients():
    source = """kernel void probe(global int* dividends, global int* divisors) {
        for (int i = 0; i < 4096; i++)
            divisors[i] = divide_by_reciprocal(dividends[i], compute_reciprocal(divisors[i]));
    }"""
    rng, device = np.random.default_rng(0), get_device()
    divisors = np.clip(2 ** rng.integers(0, 32, 4096) + rng.integers(-3, 4, 4096), 1, 2**31 - 1)
    dividends = (2**31 - 1) // divisors * divisors - rng.integers(0, 2, 4096)
    actual = divisors.astype(np.int32)
    device._run_probe(render_prelude(device.target) + source, 1, dividends.astype(np.int32), actual)
    np.testing.assert_array_equal(actual, dividends // divisors)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "dtype"), [(16, "f32"), (8, "f16")])
def test_partial_vectors_and_bands_at_each_vector_width(lanes, dtype):
    builder, weight_dtype = Builder(), {"f32": "f4", "f16": "f2"}[dtype]
    x = builder.input("x", [1, 27, 11, 13], dtype, format="byxf")
    rows = builder.input("rows", [13, 700], dtype)
    graph = builder.graph(
        winograd=builder.conv(x, create_weights(19, 27, 3, 3, dtype=weight_dtype), pad=1, format="byxf", name="conv"),
        grouped=builder.conv(x, create_weights(3, 14, 9, 1, 1, dtype=weight_dtype), format="byxf"),
        depthwise=builder.conv(x, create_weights(27, 1, 1, 3, 3, dtype=weight_dtype), pad=1, format="byxf"),
        banded=builder.matmul(rows, create_weights(380, 700, dtype=weight_dtype).T),
    )
    model = CompiledModel(graph, target_device=replace(get_device(), target=replace(get_device().target, lanes=lanes)))
    assert model.graph["conv"].kernel == "conv_winograd_cpu"
    model.assert_outputs_match()
