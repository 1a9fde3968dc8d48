import numpy as np
import pytest

import stridescope
from debug import faults
from debug.faults import ATTENTION, CNN, DETECTOR, create_debugger
from stridescope import Override, StridescopeError
from stridescope.debug.provenance import get_output_sources
from stridescope.debug.records import SliceSpec
from stridescope.debug.slices import MAX_SLICE_SIZE, compute_statistics
from stridescope.debug.values import ValueReader
from stridescope.messages import run_to_completion
from stridescope.runtime.stepping import StepExecutor
from support import CompiledModel, get_device


def test_steps_breakpoints_and_replay():
    debugger = create_debugger(DETECTOR)
    assert [debugger.step()["node"] for _ in range(3)] == ["input_0.reorder", "conv_0", "split_3.0"]
    assert debugger.step_back()["node"] == "conv_0"
    debugger.breakpoints = {"conv_7", "/c2f/leave/Conv"}
    assert (debugger.resume()["node"], debugger.stop["why"]) == ("conv_7", "breakpoint")
    # Reading an earlier value and verifying both overwrite device memory, which must not affect the halted run.
    earlier = debugger.value("conv_0")
    assert debugger.verify()["ok"]
    assert debugger.step()["node"] == "concat_11"
    np.testing.assert_array_equal(debugger.value("concat_11")[:, :32], earlier)
    assert debugger.resume()["node"] == "conv_12"
    assert debugger.run_to("conv_4")["node"] == "conv_4"
    debugger.breakpoints.clear()
    assert debugger.resume()["why"] == "end"
    assert debugger.step_back()["node"] == "reshape_19"
    debugger.restart(), debugger.step()
    assert debugger.step_back() == {"node": None, "position": -1, "steps": 0, "why": "start"}


def test_value_equals_that_of_a_normal_run():
    model = stridescope.compile(CNN, device=get_device())
    outputs = model.run({"image": np.random.default_rng(0).random((1, 3, 64, 64))})
    debugger = model.debug()
    np.testing.assert_array_equal(debugger.value("probabilities"), outputs["probabilities"])
    value, reference, difference = (debugger.value("conv_0", view) for view in ("logical", "reference", "difference"))
    np.testing.assert_allclose(value, reference, atol=1e-5)
    np.testing.assert_array_equal(difference, value - reference)


def test_raw_buffer_shows_neighbors_at_the_current_step():
    debugger = create_debugger(DETECTOR)
    raw = debugger.value("conv_7", "raw")
    assert raw.shape == (1, 40, 40, 48)
    np.testing.assert_array_equal(raw.transpose(0, 3, 1, 2), debugger.value("concat_11"))
    debugger.run_to("conv_0")
    assert np.isnan(debugger.value("conv_7", "raw")).all(axis=(0, 1, 2)).tolist() == [False] * 32 + [True] * 16


def test_a_raw_buffer_shows_halos_and_blocks():
    builder = stridescope.Builder()
    x = builder.input("x", [1, 3, 4, 5], format="b_fs_yx_fsv16", lower=[0, 0, 1, 1], upper=[0, 0, 1, 0])
    debugger = create_debugger(builder.graph(y=builder.elementwise("relu", x)))
    raw = debugger.value("x", "raw")
    assert raw.shape == (1, 1, 6, 6, 16)
    assert np.count_nonzero(raw) == 3 * 4 * 5
    np.testing.assert_array_equal(raw[:, 0, 1:-1, 1:, :3].transpose(0, 3, 1, 2), debugger.value("x"))


def test_fused_value_names_the_node_that_it_was_fused_into():
    debugger = create_debugger(DETECTOR)
    np.testing.assert_array_equal(debugger.value("mul_6"), debugger.value("conv_4"))
    with pytest.raises(StridescopeError, match="sigmoid_5 was fused into conv_4 by recognise"):
        debugger.value("sigmoid_5")
    with pytest.raises(StridescopeError, match="was fused into conv_4"):
        debugger.value("/c2f/bottleneck/first/Conv_output")
    with pytest.raises(StridescopeError, match=r"split_3 has become split_3\.0, split_3\.1"):
        debugger.value("split_3")
    with pytest.raises(StridescopeError, match="no node 'nothing'"):
        debugger.value("nothing")
    unfused = create_debugger(DETECTOR, overrides=[Override("sigmoid_5", "no-fusion")])
    assert 0 < unfused.value("sigmoid_5").min() < unfused.value("sigmoid_5").max() < 1


def test_cache_respects_its_limit_and_larger_tensors_are_read_by_slice():
    builder = stridescope.Builder()
    x = builder.input("x", [3, 600, 20])
    compiled = CompiledModel(builder.graph(y=builder.softmax(x, [2]), z=builder.reduce(x, "sum", [1])))
    inputs = compiled.generate_inputs()
    expected = compiled.compute_expected_outputs(inputs)
    reader = ValueReader(StepExecutor.from_plan(compiled.plan, inputs), max_cache_bytes=300)
    for _ in range(2):
        tensor_slice = run_to_completion(
            reader.read_slice(get_output_sources(compiled.graph)["y"], SliceSpec(axes=(2, 1), position=(2, 999, 0)))
        )
        assert tensor_slice["index"] == [2, 600 - MAX_SLICE_SIZE, 0]
        np.testing.assert_allclose(tensor_slice["values"], expected["y"][2, -MAX_SLICE_SIZE:].T, rtol=1e-5)
        assert tensor_slice["statistics"]["count"] == 36_000
        assert reader.cached_bytes == 0
    for view in ("logical", "reference"):
        run_to_completion(reader.read_tensor(get_output_sources(compiled.graph)["z"], view))
        assert reader.cached_bytes == expected["z"].nbytes


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([1, 3, np.nan, -np.inf, 0], "f2"), {"nan": 1, "infinite": 1, "zeros": 1, "high": 3, "mean": 4 / 3}),
        (np.array([-1e308, 1e308]), {"mean": 0, "deviation": 1e308}),
        (np.array([True, False]), {"zeros": 1, "mean": 0.5}),
        (np.array(7), {"count": 1, "low": 7, "deviation": 0}),
        (np.zeros((0, 3), "f4"), {"count": 0}),
    ],
)
def test_statistics(array, expected):
    actual = compute_statistics(array)
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    assert sum(actual["histogram"]) == np.isfinite(array).sum()


def test_the_reference_device_can_be_stepped_and_verified():
    debugger = stridescope.compile(ATTENTION, device="reference").debug()
    node = debugger.step()["node"]
    assert debugger.value(node).shape == debugger.value("tokens").shape
    assert debugger.verify()["ok"]
    with pytest.raises(StridescopeError, match="no buffers"):
        debugger.value(node, "raw")


def test_shape_sequence_lists_layout_changes(tmp_path):
    text = """rows (float[rows, 8] x) => (float[?] y) {
        a = Relu(x) left, right = Split<axis = 1, num_outputs = 2>(a) flat = Reshape(left, shape) y = Softmax(flat) }"""
    debugger = create_debugger(faults.save_onnx_text(tmp_path / "rows.onnx", text, shape=np.array([-1])))
    runs = debugger.shape_sequence([{"rows": 1}, {"rows": 3}, {"x": np.ones((3, 8), np.float32)}])
    assert [run_result["ok"] for run_result in runs] == [True] * 3
    verdicts = [
        (layout_change["node"], layout_change["before"], layout_change["after"])
        for layout_change in runs[1]["changes"]
        if layout_change["what"] == "verdict"
    ]
    assert verdicts == [("reshape_2", "in place", "copy")]
    assert any(change["what"] == "padding" for change in runs[1]["changes"])
    assert runs[0]["changes"] == runs[2]["changes"] == []
