from pathlib import Path

import pytest

import stridescope
from debug.faults import DETECTOR, create_debugger, create_faulty_debugger, prepend_statement
from stridescope import Override, StridescopeError
from stridescope.debug.what_if import list_override_options
from stridescope.overrides import read_overrides, write_overrides
from support import get_device

VERSION_1_PATH = Path(__file__).with_name("overrides-v1.json")


def test_every_override_of_a_version_1_file_takes_effect():
    model = stridescope.compile(DETECTOR, device=get_device(), overrides=VERSION_1_PATH)
    nodes = {node["id"]: node for node in model.report(run=False)["nodes"]}
    assert (nodes["split_3.1"]["in_place"]["actual"], nodes["split_3.1"]["in_place"]["rule"]) == (False, "override")
    assert nodes["conv_16"]["fused"] == []
    assert nodes["conv_12"]["outputs"][0]["format"] == "bfyx"
    assert nodes["conv_4"]["kernel"] == "conv_naive"
    assert "SiLU" not in nodes["conv_12"]["fused"] and "SiLU" in nodes["conv_4"]["fused"]
    assert model.debug().verify()["ok"]


def test_overrides_round_trip_with_windows_encodings(tmp_path):
    overrides, path = read_overrides(VERSION_1_PATH), tmp_path / "again.json"
    write_overrides(path, overrides)
    text = path.read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert read_overrides(path) == overrides


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("{", "not an overrides file"),
        ("[]", "no list"),
        ('{"format_version": 2, "overrides": []}', "format_version 2"),
        ('{"format_version": 1, "overrides": [{"node": "a"}]}', "override 1"),
        ('{"format_version": 1, "overrides": [{"node": "a", "kind": "source", "value": "x"}]}', "unknown kind"),
        ('{"format_version": 1, "overrides": [{"node": "a", "kind": "format"}]}', "needs a value"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, expected_message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(StridescopeError, match=expected_message):
        read_overrides(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        (Override("conv_4", "kernel", "conv_depthwise"), "one input and one output channel per group"),
        (Override("conv_4", "kernel", "softmax"), "the kernels for Conv are"),
        (Override("split_3.0", "kernel", "copy"), "launches nothing"),
        (Override("conv_4", "format", "bfzyx"), "not a format for rank 4"),
        (Override("weight_0", "format", "byxf"), "its consumer determines"),
        (Override("sigmoid_5", "format", "byxf"), "fuses or removes"),
        (Override("input_0.reorder", "in-place"), "cannot force in-place at input_0.reorder"),
        (Override("conv_4", "in-place"), "no in-place rule applies to it"),
        (Override("conv_99", "no-fusion"), "no such node"),
        (Override("conv_4", "skip", "plan-memory"), "can be skipped are"),
    ],
)
def test_invalid_override_is_rejected_with_the_reason(override, reason):
    with pytest.raises(StridescopeError, match=reason):
        stridescope.compile(DETECTOR, device=get_device(), overrides=[override])


def test_what_if_returns_both_metrics_without_modifying_the_debugger():
    debugger = create_debugger(DETECTOR)
    before, after = debugger.what_if(Override("concat_18", "no-in-place"))
    assert after["copy_kernels"] == before["copy_kernels"] + 2
    assert after["bytes_copied"] == before["bytes_copied"] + 4 * 12 * 1600
    assert before["node_us"] is None and after["node_us"] > 0
    assert after["verification"]["ok"] and after["error"] < 1e-4
    assert debugger.value("conv_15", "raw").shape == (1, 12, 40, 40)


def test_a_copy_made_for_speed_can_be_forced_in_place():
    builder = stridescope.Builder()
    transposed = builder.permute(builder.input("b", [48, 64]), [1, 0])
    debugger = create_debugger(builder.graph(y=builder.matmul(builder.input("a", [128, 64]), transposed)))
    if debugger.plan.device.target.kind != "cpu":
        pytest.skip("only a CPU prefers the copy")
    assert debugger.plan.graph[transposed.id].in_place.rule == "view-slows-reader"
    assert list_override_options(debugger.plan, debugger.plan.graph[transposed.id])["costly_view"]
    before, after = debugger.what_if(Override(transposed.id, "in-place"))
    assert (before["copy_kernels"], after["copy_kernels"], after["verification"]["ok"]) == (1, 0, True)


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda source: "// one\n// two\nconstant int x = nonsense;\n" + source, "does not build: line 3: .*nonsense"),
        (lambda source: "kernel void mine(global float* x) {}", "has 1 parameters; it is launched with"),
        (lambda source: create_debugger(DETECTOR).kernel_source("conv_12"), "written for another node"),
        (lambda source: "", "has no kernel"),
    ],
)
def test_invalid_kernel_edit_is_rejected_with_the_reason(edit, expected_message):
    with pytest.raises(StridescopeError, match=expected_message):
        create_faulty_debugger(DETECTOR, "conv_4", edit).verify()


def test_kernel_edit_applies_to_one_node_of_a_shared_kernel(tmp_path):
    builder = stridescope.Builder()
    first = builder.softmax(builder.input("x", [4, 16]), [1])
    second = builder.softmax(first, [1])
    graph = builder.graph(y=second)
    assert create_debugger(graph).kernel_source(first.id) == create_debugger(graph).kernel_source(second.id)
    nodes = create_faulty_debugger(graph, second.id, prepend_statement("return;")).verify()["nodes"]
    assert (nodes[first.id]["ok"], nodes[second.id]["ok"]) == (True, False)
