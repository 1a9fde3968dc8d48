"""Kernels that share a launch, tensors that share a transfer, and sizes that share an arena search."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from stridescope import Builder
from stridescope.codegen import persistent_kernel
from stridescope.codegen.persistent_kernel import build_persistent_kernels
from stridescope.runtime.executor import Trace
from stridescope.runtime.opencl import large_upload, persistent_launch, pocl_compilers
from stridescope.runtime.opencl.executor import generate_node_steps
from support import CompiledModel, get_device

requires_persistent_kernels = pytest.mark.skipif(
    not get_device().target.has_persistent_kernels, reason="the device launches each kernel separately"
)


def build_branching_graph():
    """It has independent and dependent adjacent kernels, and more buffers than one launch can bind."""
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", ["rows", 32])
    for _ in range(6):
        branches = [
            builder.matmul(builder.softmax(x, [axis]), rng.standard_normal((32, 16)).astype("f4")) for axis in (0, 1)
        ]
        x = builder.elementwise("add", x, builder.concat(branches, 1))
    return builder.graph(y=x)


@requires_persistent_kernels
@pytest.mark.parametrize(("core_count", "isolate_buffers"), [(1, False), (2, True), (33, False), (999, False)])
def test_persistent_kernel_matches_single_launches_bitwise(core_count, isolate_buffers):
    device = replace(get_device(), target=replace(get_device().target, units=core_count))
    model = CompiledModel(build_branching_graph(), target_device=device, isolate_buffers=isolate_buffers)
    for seed, row_count in enumerate([300, 1, 0, *[67] * 10]):
        inputs = model.generate_inputs({"x": (row_count, 32)}, seed)
        actual, cursor = model.plan.run(inputs)["y"], model.plan.create_cursor(inputs)
        while cursor.next_node:
            cursor.step()
        np.testing.assert_array_equal(actual, cursor.read_value("output:y"))


@requires_persistent_kernels
def test_changing_one_kernel_leaves_most_persistent_kernels_unchanged():
    builder, target = Builder(), get_device().target
    outputs = {f"y{size}": builder.softmax(builder.input(f"x{size}", [2, size]), [1]) for size in range(2, 202)}
    graph = CompiledModel(builder.graph(**outputs)).graph
    codes = [step.code for node in graph for step in generate_node_steps(graph, node, target)]
    before = {kernel.source for kernel in build_persistent_kernels(codes, target)}
    after = {kernel.source for kernel in build_persistent_kernels(codes[1:], target)}
    assert len(before & after) > len(before) / 2


@pytest.mark.slow
@requires_persistent_kernels
@pytest.mark.skipif(get_device().target.is_gpu, reason="only PoCL has compiler processes")
def test_kernels_split_for_compilers_take_one_launch_each(monkeypatch):
    monkeypatch.setattr(persistent_kernel, "_MIN_SPLIT_GAIN", 1)
    monkeypatch.setattr(pocl_compilers, "distribute_sources", lambda handle, sources, compiler_count: sources)
    builder = Builder()
    x = builder.input("x", [4, 16])
    for function in ("abs", "neg", "abs", "exp", "tanh", "sigmoid", "neg"):
        x = builder.softmax(builder.elementwise(function, x), [1])
    device = replace(get_device(), target=replace(get_device().target, compiler_count=2))
    model = CompiledModel(builder.graph(y=x), target_device=device)
    model.assert_outputs_match()
    launches = model.plan.executor._bound_segments[0].launches
    assert len(launches) == len({id(launch.code) for launch in launches}) == 2
    assert launches[0].code.function_indices.keys() & launches[1].code.function_indices.keys()


def test_kernel_spans_are_positive_and_sequential():
    model, trace = CompiledModel(build_branching_graph()), Trace()
    model.plan.run(model.generate_inputs({"x": (64, 32)}), trace)
    assert list(trace.spans) == [node.id for node in model.graph if not node.is_free]
    starts, durations = np.array(list(trace.spans.values())).T
    assert (durations > 0).all() and (starts[1:] >= (starts + durations)[:-1] - 1e-6).all()


def test_outputs_of_a_batched_transfer_are_independent_and_outlive_later_runs():
    builder = Builder()
    inputs = [builder.input(f"x{index}", ["n", index + 1]) for index in range(5)]
    outputs = {f"y{index}": builder.elementwise("neg", x) for index, x in enumerate(inputs)}
    graph = builder.graph(**outputs, duplicate=outputs["y4"], passthrough=inputs[0])
    model = CompiledModel(graph, poison_unused_memory=False)
    shapes = {f"x{index}": (3, index + 1) for index in range(5)}
    first_outputs = model.assert_outputs_match(shapes)
    for index, array in enumerate(first_outputs.values()):
        array[...] = index
    for seed in range(1, 20):
        model.assert_outputs_match(shapes, seed)
    assert [set(array.flat) for array in first_outputs.values()] == [{index} for index in range(len(first_outputs))]


def test_arena_does_not_depend_on_earlier_shapes():
    fresh_model, used_model = CompiledModel(build_branching_graph()), CompiledModel(build_branching_graph())
    for row_count in (70, 5, 128):
        used_model.create_run_record({"x": (row_count, 32)})
    expected, actual = (model.create_run_record({"x": (99, 32)}) for model in (fresh_model, used_model))
    assert actual["buffers"] == expected["buffers"]
    assert expected["summary"]["arena_bytes"] <= 1.05 * expected["summary"]["live_bytes_peak"]


@pytest.mark.slow
def test_a_large_input_is_uploaded_with_each_helper_count_on_a_gpu(monkeypatch):
    monkeypatch.setattr(large_upload, "_SAMPLE_COUNT", 1)
    builder = Builder()
    graph = builder.graph(y=builder.elementwise("neg", builder.input("x", ["n", 3])))
    model = CompiledModel(graph, target_device=get_device("gpu"))
    for seed, row_count in enumerate((300_001, *[400_003] * 4)):
        model.assert_outputs_match({"x": (row_count, 3)}, seed)
    [upload] = model.plan.executor._bound_segments[0].inputs._large_uploads.values()
    assert upload.helper_count is not None


def test_a_graph_without_matmuls_prefetches_nothing():
    table = Mock(spans=np.zeros((3, 2, 2), np.int64), __len__=lambda _: 3)
    assert not persistent_launch._plan_prefetches(table, np.zeros(0, int), np.zeros((3, 4), int), np.ones(3, int)).any()
