"""Models with f64 on a device that lacks it."""

import numpy as np
import pytest

import stridescope
from drivers.samples import create_device, create_weights
from models.model_factories import build_single_op_model
from stridescope.ops.host import ReferenceCall
from stridescope.ops.lookup import Range
from stridescope.runtime.opencl.executor import generate_node_steps
from support import CompiledModel


def build_mixed_graph():
    builder = stridescope.Builder()
    x = builder.input("x", ["n", 6])
    wide = builder.reorder(builder.matmul(x, create_weights(6, 8), name="narrow"), "f64", name="widen")
    product = builder.matmul(wide, create_weights(8, 4).astype(np.float64), activation="relu", name="wide")
    shifted = builder.elementwise("add", product, builder.add(Range(0, 4, x.shape[0], "f64")), activation="sigmoid")
    return builder.graph(
        transposed=builder.permute(builder.concat([product, shifted], 1), (1, 0)),
        narrowed=builder.softmax(builder.reorder(product, "f32"), [1], name="softmax"),
    )


def assert_no_kernel_uses_double(model):
    graph, target = model.graph, model.plan.device.target
    sources = [step.code.source for node in graph for step in generate_node_steps(graph, node, target)]
    assert not any("double" in source for source in sources)


@pytest.mark.parametrize("kind", [None, pytest.param("gpu", marks=pytest.mark.slow)])
def test_only_f64_arithmetic_moves_to_the_host(kind):
    model = CompiledModel(build_mixed_graph(), target_device=create_device(kind, has_fp64=False))
    assert_no_kernel_uses_double(model)
    for row_count in (1, 5):
        model.assert_outputs_match({"x": (row_count, 6)})
    record = model.create_run_record({"x": (5, 6)})
    runs_on = {node_id: record["nodes"][node_id]["runs_on"] for node_id in ("narrow", "widen", "wide", "softmax")}
    assert runs_on == {"narrow": "device", "widen": "host", "wide": "host", "softmax": "device"}
    causes = {finding["node"]: finding["cause"] for finding in record["findings"] if finding["kind"] == "host"}
    assert "f64, which the device does not support" in causes["wide"]
    assert {decision.rule for decision in model.get_decisions("move-to-host")} == {"no-fp64"}


@pytest.mark.slow
def test_host_nodes_are_timed_announced_and_verified():
    model = stridescope.compile(build_mixed_graph(), create_device(has_fp64=False))
    report = model.report({"x": np.ones((5, 6), np.float32)})
    assert any(notice.startswith("the host computes") and "f64" in notice for notice in report["notices"])
    assert all(node["time_us"] > 0 for node in report["nodes"] if node["runs_on"] == "host")
    assert any(node["fused"] for node in report["nodes"] if node["runs_on"] == "host")
    assert model.debug().verify()["ok"]


def test_a_device_with_fp64_keeps_every_node():
    model = CompiledModel(build_mixed_graph(), target_device=create_device(has_fp64=True))
    assert not model.graph.find_nodes(ReferenceCall)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_norm_stays_on_the_device(dtype, tmp_path):
    onnx_model, _ = build_single_op_model("ReduceL2", [np.array([3, 4], dtype)])
    (path := tmp_path / "norm.onnx").write_bytes(onnx_model.SerializeToString())
    model = CompiledModel(path, target_device=create_device(has_fp64=False))
    assert not model.graph.find_nodes(ReferenceCall)
    assert_no_kernel_uses_double(model)
