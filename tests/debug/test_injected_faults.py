"""Each injected fault is traced to its node or decision. Crashes and hangs need a worker: see test_commands.py."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import stridescope
from debug import faults
from debug.faults import ATTENTION, CNN, DETECTOR, create_debugger, create_faulty_debugger
from stridescope import Override
from support import get_device

KERNEL_CASES = {
    "returns early": ("conv_4", "memory", "leaves-unwritten"),
    "wrong arithmetic": ("conv_4", "kernel", None),
    "writes out of bounds": ("conv_7", "memory", "writes-outside"),
    "reads unwritten memory": ("conv_4", "memory", "reads-unwritten"),
}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (DETECTOR, {}),
        (ATTENTION, {}),
        (CNN, {}),
        (CNN, {"policy": "openvino-onednn"}),
        (DETECTOR, {"policy": "openvino"}),
        (ATTENTION, {"precision": "f16"}),
    ],
)
def test_correct_model_verifies(model, options):
    correct = create_debugger(model, **options)
    verification = correct.verify()
    assert (verification["ok"], verification["first_bad_node"], verification["memory"]) == (True, None, []), (
        verification["reason"]
    )
    assert all(entry["ok"] and entry["own"] <= verification["tolerance"] for entry in verification["nodes"].values())
    assert correct.check_memory() == []


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("model", [DETECTOR, ATTENTION, CNN], ids=["detector", "attention", "cnn"])
def test_gpu_kernels_verify(model, precision):
    correct = stridescope.compile(model, device=get_device("gpu"), precision=precision).debug()
    verification = correct.verify()
    assert verification["ok"], verification["reason"]
    assert correct.check_memory() == []


@pytest.mark.parametrize("fault", KERNEL_CASES)
def test_faulty_kernel_is_identified(fault):
    node, cause, kind = KERNEL_CASES[fault]
    faulty = create_faulty_debugger(DETECTOR, node, fault)
    verification = faulty.verify()
    assert (verification["ok"], verification["first_bad_node"], verification["cause"]) == (False, node, cause)
    assert [name for name, entry in verification["nodes"].items() if not entry["ok"]] == [node]
    actual_faults = [(memory_fault["node"], memory_fault["kind"]) for memory_fault in faulty.check_memory()]
    assert actual_faults == ([(node, kind)] if kind else [])
    blame = faulty.blame()
    assert (blame["kind"], blame["node"]) == ("edit", node)


def test_downstream_nodes_have_only_accumulated_error():
    nodes = create_faulty_debugger(DETECTOR, "conv_4", "wrong arithmetic").verify()["nodes"]
    assert nodes["conv_0"]["accumulated"] < 1e-4
    assert nodes["conv_12"]["own"] < 1e-4 < 0.1 < nodes["conv_12"]["accumulated"]


def test_out_of_bounds_write_identifies_the_corrupted_value():
    # conv_7 writes channels 32 to 47 of the concat, so 31 belongs to the second half of the split.
    [fault] = create_faulty_debugger(DETECTOR, "conv_7", "writes out of bounds").check_memory()
    assert fault["blamed"] == ["split_3.1"]
    assert "element 31 of its buffer" in fault["reason"]


def test_write_into_weights_is_detected_and_reverted(tmp_path):
    model = faults.save_layers_model(tmp_path)
    faulty = create_faulty_debugger(model, "matmul_2", faults.prepend_statement("*(global float*)in1 = 7;"))
    [weight] = (name for name in faulty.plan.graph["matmul_2"].operands if name.startswith("weight"))
    [fault] = faulty.check_memory()
    assert (fault["node"], fault["blamed"]) == ("matmul_2", [weight])
    np.testing.assert_array_equal(faulty.value(weight), create_debugger(model).value(weight))


@pytest.mark.parametrize("element", [-40_000, 40_000])
def test_write_outside_the_arena_is_detected(tmp_path, element):
    faulty = create_faulty_debugger(
        faults.save_layers_model(tmp_path), "matmul_2", faults.prepend_statement(f"out[{element}] = 7;")
    )
    [fault] = faulty.check_memory()
    assert (fault["node"], fault["blamed"]) == ("matmul_2", [])
    assert f"1 element out of bounds, the first at element {element:,}" in fault["reason"]


def test_fault_inside_a_loop_is_identified(tmp_path):
    text = """looped (float[4, 16] x) => (float[4, 16] y) {
        y = Loop(turns, go, x) <body = turn (int64 i, bool on, float[4, 16] v) => (bool more, float[4, 16] w) {
            more = Identity(on) w = Tanh(v) }> }"""
    model = faults.save_onnx_text(tmp_path / "looped.onnx", text, turns=np.int64(3), go=np.True_)
    correct = create_debugger(model)
    verification = correct.verify()
    assert verification["ok"] and correct.check_memory() == []
    [node] = [plan_node.id for plan_node in correct.plan.graph if plan_node.op.title == "Tanh"]
    correct.breakpoints, expected = {node}, correct.value("x")
    for _ in range(3):
        assert correct.resume()["node"] == node
        np.testing.assert_allclose(correct.value(node), expected := np.tanh(expected), rtol=1e-5)
    faulty = create_faulty_debugger(model, node, faults.replace_in_source("tanh_", "sin_"))
    assert faulty.verify()["first_bad_node"] == node


def test_inputs_that_decide_shapes_can_be_debugged(tmp_path):
    text = "shaped (float[2, 6] x, int64[3] shape) => (float[?, ?, ?] y) { a = Reshape(x, shape) y = Softmax(a) }"
    inputs = {"x": np.arange(12).reshape(2, 6), "shape": np.array([3, -1, 2])}
    debugger = create_debugger(faults.save_onnx_text(tmp_path / "shaped.onnx", text), inputs)
    assert debugger.verify()["ok"] and debugger.value("y").shape == (3, 2, 2)


@pytest.mark.parametrize(("shift", "cause"), [(-1, "view"), (1600, "memory")])
def test_invalid_view_is_traced_to_its_decision(monkeypatch, tmp_path, shift, cause):
    text = """views (float[4, 16] x) => (float[4, 8] y) {
        a = Softmax(x) first, second = Split<axis = 1, num_outputs = 2>(a) y = Add(first, second) }"""
    model = faults.save_onnx_text(tmp_path / "views.onnx", text)
    faults.inject_view_offset_fault(monkeypatch, "split_1.1", shift)
    faulty = create_debugger(model)
    verification, blame = faulty.verify(), faulty.blame()
    assert (verification["first_bad_node"], verification["cause"]) == ("split_1.1", cause)
    assert (blame["stage"], blame["rule"], blame["node"]) == ("make-views", "crop-window", "split_1.1")
    assert create_debugger(model, overrides=[Override(**row) for row in blame["mend"]]).verify()["ok"]


@pytest.mark.slow
def test_a_wrong_fusion_is_traced_to_its_decision(monkeypatch, tmp_path):
    faults.inject_swapped_operands(monkeypatch)
    faulty = create_debugger(faults.save_layers_model(tmp_path))
    verification, blame = faulty.verify(), faulty.blame()
    assert (verification["first_bad_node"], verification["cause"]) == ("matmul_2", "rewrite")
    assert (blame["kind"], blame["stage"], blame["node"]) == ("decision", "fuse-epilogues", "sub_3")
    assert blame["mend"] == [{"node": "sub_3", "kind": "skip", "value": "fuse-epilogues"}]
    reduction = faulty.reduce(tmp_path / "small.onnx")
    assert [node.op_type for node in onnx.load(reduction["model"]).graph.node] == ["MatMul", "Sub"]


def test_premature_overwrite_is_attributed_to_the_writer(monkeypatch, tmp_path):
    faults.inject_premature_overwrite(monkeypatch)
    faulty = create_debugger(faults.save_reused_input_model(tmp_path))
    [fault] = faulty.check_memory()
    assert (fault["node"], fault["kind"], fault["blamed"]) == ("neg_1", "overwrites-live", ["matmul_0"])
    assert faulty.verify()["first_bad_node"] == "neg_1"
    blame = faulty.blame()
    assert (blame["stage"], blame["node"]) == ("overwrite-inputs", "neg_1")


def test_f16_overflow_is_identified_and_fixed(tmp_path):
    model = faults.save_overflow_model(tmp_path)
    assert create_debugger(model).verify()["ok"]
    f16_debugger = create_debugger(model, precision="f16")
    verification, blame = f16_debugger.verify(), f16_debugger.blame()
    assert (verification["first_bad_node"], verification["cause"]) == ("matmul_1", "overflow")
    assert (blame["kind"], blame["mend"]) == ("precision", [{"node": "matmul_1", "kind": "f32", "value": ""}])
    f16_debugger.break_on_not_finite = True
    assert (f16_debugger.resume()["node"], f16_debugger.stop["why"]) == ("matmul_1", "not-finite")
    assert f16_debugger.resume()["why"] == "end"
    before, after = f16_debugger.what_if(Override("matmul_1", "f32"))
    assert after["verification"]["ok"] and after["error"] < 0.05 < before["error"]


def test_faulty_generated_kernel_is_fixed_by_an_alternative(monkeypatch, tmp_path):
    model = faults.save_layers_model(tmp_path)
    faults.inject_codegen_fault(monkeypatch, "tanh_", "sin_")
    blame = create_debugger(model).blame()
    assert (blame["kind"], blame["node"]) == ("kernel", "matmul_4")
    assert [row["kind"] for row in blame["mend"]] == ["kernel"]


@pytest.mark.parametrize(
    ("model", "node", "fault", "max_node_count"),
    [
        (DETECTOR, "conv_4", "wrong arithmetic", 3),
        (DETECTOR, "conv_7", "writes out of bounds", 4),
        (ATTENTION, "matmul_1", "returns early", 2),
    ],
)
@pytest.mark.slow
def test_reduced_model_reproduces_the_failure(tmp_path, model, node, fault, max_node_count):
    faulty = create_faulty_debugger(model, node, fault)
    reduction = faulty.reduce(tmp_path / "small.onnx")
    reduced_model = onnx.load(reduction["model"])
    onnx.checker.check_model(reduced_model, full_check=True)
    assert len(reduced_model.graph.node) == reduction["nodes"] <= max_node_count
    inputs = dict(np.load(reduction["inputs"]))
    reduced_verification = create_debugger(
        reduction["model"], inputs, kernels={node: Path(reduction["kernels"][0]).read_text()}
    ).verify()
    assert (reduced_verification["first_bad_node"], reduced_verification["cause"]) == (node, faulty.verify()["cause"])
    assert create_debugger(reduction["model"], inputs).verify()["ok"]


def test_node_inside_a_local_function_can_be_extracted(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 18, "local": 1]>
        twice (float[16, 16] x) => (float[16, 16] y) { a = local.Block(x) y = local.Block(a) }
        <domain: "local", opset_import: ["": 18]> Block (p) => (r) { q = MatMul(p, p) r = Tanh(q) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "twice.onnx")
    node = [graph_node.id for graph_node in create_debugger(model).plan.graph if graph_node.op.category == "matrix"][-1]
    reduction = create_faulty_debugger(model, node, faults.prepend_statement("return;")).reduce(tmp_path / "small.onnx")
    assert reduction["node"] == node
    assert [graph_node.op_type for graph_node in onnx.load(reduction["model"]).graph.node] == ["MatMul", "Tanh"]


def test_random_ops_verify_and_hide_no_fault(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 18]> noisy (float[n, 16] x) => (float[n, 16] y) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = Sub(a, b)  y = Softmax(c)
    }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "noisy.onnx")
    model, inputs = stridescope.compile(path, device=get_device()), {"x": np.zeros((4, 16), np.float32)}
    assert not np.array_equal(model.run(inputs)["y"], model.run(inputs)["y"])
    debugger = model.debug()
    assert debugger.verify()["ok"] and debugger.shape_sequence([{"n": 2}])[0]["ok"]
    np.testing.assert_array_equal(debugger.value("c"), debugger.value("a") - debugger.value("b"))
    assert debugger.value("c").all()
    assert (
        create_faulty_debugger(path, "softmax_3", faults.prepend_statement("return;")).verify()["first_bad_node"]
        == "softmax_3"
    )


def test_correct_model_has_nothing_to_blame_or_reduce(tmp_path):
    correct = create_debugger(CNN)
    assert correct.blame()["kind"] == "nothing"
    assert correct.reduce(tmp_path / "small.onnx") is None
    assert not list(tmp_path.iterdir())


def test_an_oracle_can_fail_a_model_whose_nodes_all_agree():
    model = stridescope.compile(CNN, device=get_device())
    outputs = model.run({"image": np.ones((1, 3, 64, 64), np.float32)})
    assert model.debug().verify(outputs)["outputs"][0]["oracle_error"] == 0
    verification = model.debug().verify({"probabilities": outputs["probabilities"][:, ::-1]})
    assert (verification["ok"], verification["first_bad_node"], verification["cause"]) == (False, None, "oracle")
    with pytest.raises(stridescope.StridescopeError, match="no output 'logits'"):
        model.debug().verify({"logits": outputs["probabilities"]})


def test_cancellation_is_not_mistaken_for_a_fault(tmp_path):
    # The matmul's result is about 1e4, and the subtraction leaves little but its rounding error.
    x, u = (100 * np.random.default_rng(seed).random((16, 16), np.float32) for seed in (0, 1))
    text = "cancel (float[16, 16] x) => (float[16, 16] y) { a = MatMul(x, u) y = Sub(a, nearly) }"
    model = faults.save_onnx_text(tmp_path / "cancel.onnx", text, u=u, nearly=x @ u - 1)
    verification = create_debugger(model, {"x": x}).verify(runtime=False)
    assert all(entry["ok"] for entry in verification["nodes"].values()), verification["reason"]
