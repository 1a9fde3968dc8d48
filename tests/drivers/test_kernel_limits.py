"""Kernels within a device's work-group and local memory limits, before the build and after it."""

from dataclasses import replace

import numpy as np
import pytest

import stridescope
from drivers.samples import build_matmul_graph, build_recurrent_graph, build_tiled_graph, create_device
from stridescope.errors import KernelError
from stridescope.ops.host import ReferenceCall
from stridescope.runtime.opencl import kernel_limits
from stridescope.runtime.opencl.executor import generate_node_steps
from stridescope_inspector.models.details import render_kernel_choice
from support import CompiledModel, get_device

slow = pytest.mark.slow


def patch_driver_limits(monkeypatch, max_group_size=1024, extra_local_bytes=0):
    """Make the driver report these figures for every built kernel."""
    query_original = kernel_limits.query_kernel_resources

    def query_patched(kernel, handle):
        resources = query_original(kernel, handle)
        return kernel_limits.KernelResources(max_group_size, resources.local_bytes + extra_local_bytes)

    monkeypatch.setattr(kernel_limits, "query_kernel_resources", query_patched)


@pytest.mark.parametrize(("group_size", "local_bytes"), [(256, 32768), (128, 32768), (64, 16384), (8, 4096)])
def test_generated_kernels_stay_within_the_declared_limits(group_size, local_bytes):
    device = create_device("gpu", group_size=group_size, local_bytes=local_bytes)
    graph = CompiledModel(build_tiled_graph(), target_device=device).graph
    codes = [step.code for node in graph for step in generate_node_steps(graph, node, device.target)]
    assert max(code.group_size for code in codes) == group_size
    assert max(code.local_bytes for code in codes) <= local_bytes


@slow
@pytest.mark.parametrize(("group_size", "local_bytes"), [(128, 32768), (64, 16384), (8, 4096)])
def test_smaller_tiles_give_the_same_results(group_size, local_bytes):
    device = create_device("gpu", group_size=group_size, local_bytes=local_bytes)
    model = CompiledModel(build_tiled_graph(), target_device=device)
    model.assert_outputs_match()
    assert not model.plan.executor.kernel_fallbacks


def test_a_kernel_with_no_fitting_tile_is_skipped_with_the_limits():
    model = CompiledModel(build_matmul_graph(), target_device=create_device("gpu", group_size=16))
    reasons = {decision.rule: decision.reason for decision in model.get_decisions("select-kernels")}
    assert model.graph["product"].kernel == "matmul_naive"
    assert "work-groups of 16 and 32,768 bytes" in reasons["matmul_tiled_gpu"]


@slow
def test_the_driver_reports_the_declared_local_memory():
    """The limit leaves room for the 16 bytes that NVIDIA's driver adds."""
    device = replace(get_device("gpu"), target=replace(get_device("gpu").target, local_bytes=33 << 10))
    model = CompiledModel(build_matmul_graph(), target_device=device)
    [step] = generate_node_steps(model.graph, model.graph["product"], device.target)
    resources = model.plan.prepare_executor()._launch_builder.query_kernel_resources(step.code.name)
    assert resources.local_bytes >= step.code.local_bytes > 0
    assert resources.max_group_size >= step.code.group_size


def test_a_fallback_is_run_reported_and_editable(monkeypatch):
    patch_driver_limits(monkeypatch, max_group_size=24)
    device, x = get_device("gpu"), np.ones((70, 96), np.float32)
    model = stridescope.compile(build_matmul_graph(), device)
    source = model.compiler.get_plan({}).generate_kernel_source("product")
    assert "reqd_work_group_size(16, 1, 1)" in source
    with pytest.warns(UserWarning, match="a fallback kernel runs product"):
        y = model.run({"x": x})["y"]
    np.testing.assert_allclose(y, stridescope.compile(build_matmul_graph(), "reference").run({"x": x})["y"], atol=1e-4)

    recording = model.record()
    report = recording.report()
    [node] = [node for node in report["nodes"] if node["id"] == "product"]
    reason = "matmul_tiled_gpu needs work-groups of 256, and the driver allows it 24"
    assert node["kernel"] == "matmul_naive"
    assert reason in node["kernel_fallback"]
    assert [reason in notice for notice in report["notices"]] == [True]
    assert "the driver allows it 24" in render_kernel_choice(node, recording.document["stages"])

    edited = stridescope.compile(build_matmul_graph(), device, kernels={"product": source})
    with pytest.warns(UserWarning, match="a fallback kernel runs product"):
        np.testing.assert_array_equal(edited.run({"x": x})["y"], y)


@slow
@pytest.mark.parametrize(
    ("limits", "expected_reason"),
    [
        ({"max_group_size": 192}, "the driver allows it 192"),
        ({"max_group_size": 32}, "the driver allows it 32"),
        ({"extra_local_bytes": 20_000}, "bytes of local memory, and the device has 32,768"),
    ],
)
def test_every_tiled_kernel_has_a_fallback(monkeypatch, limits, expected_reason):
    patch_driver_limits(monkeypatch, **limits)
    model = CompiledModel(build_tiled_graph(), target_device=get_device("gpu"))
    model.assert_outputs_match()
    fallbacks = model.plan.executor.kernel_fallbacks
    assert len(fallbacks) >= 3
    assert all(expected_reason in fallback.reason for fallback in fallbacks.values())


@slow
def test_an_edited_kernel_that_exceeds_local_memory_is_rejected():
    device = get_device("gpu")
    source = CompiledModel(build_matmul_graph(), target_device=device).plan.generate_kernel_source("product")
    source = source.replace("local float4 scratch_tile[", "local float4 scratch_tile[2048 + ")
    model = stridescope.compile(build_matmul_graph(), device, kernels={"product": source})
    with pytest.raises(KernelError, match=r"kernel for product uses [\d,]+ bytes of local memory, and the device has"):
        model.run({"x": np.ones((70, 96), np.float32)})


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_that_exceeds_local_memory_runs_on_the_host(cell):
    device = get_device("gpu")
    graph = CompiledModel(build_recurrent_graph(cell), target_device=device).graph
    [step] = generate_node_steps(graph, graph["cell"], device.target)
    for local_bytes, is_on_host in ((step.code.local_bytes, False), (step.code.local_bytes - 1, True)):
        limited_device = replace(device, target=replace(device.target, local_bytes=local_bytes))
        model = CompiledModel(build_recurrent_graph(cell), target_device=limited_device)
        assert isinstance(model.graph["cell"].op, ReferenceCall) is is_on_host
    assert [decision.rule for decision in model.get_decisions("move-to-host")] == ["local-memory"]
    model.assert_outputs_match({"lengths": np.int32([3, 2])})
