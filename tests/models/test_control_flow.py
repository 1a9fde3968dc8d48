"""Branches, loops, functions, host ops and shapes that depend on data."""
# ruff: noqa: E501

import numpy as np
import onnx
import pytest

import stridescope
from models.model_factories import ModelRunner, generate_floats, parse_model
from stridescope.errors import InputError, ModelError
from stridescope.options import POLICIES

on_reference_and_device = pytest.mark.parametrize("device_kind", ["reference", None])

NESTED_MODEL = parse_model("""
nested (float[n, 4] x, int64 trip_count) => (y, sums) {
    outer = Tanh(x)
    y, sums = Loop(trip_count, "", x) <body = body (int64 i, bool go, float[m, 4] grown) => (on, longer, sum) {
        two = Constant <value_int = 2> ()
        rest = Mod(i, two)
        odd = Cast <to = 9> (rest)
        more = If(odd) <
            then_branch = odd () => (result) { result = Neg(outer) },
            else_branch = even () => (result) { a = Neg(outer)  b = Relu(grown)  result = Concat <axis = 0> (a, b) }
        >
        longer = Concat <axis = 0> (grown, more)
        sum = ReduceSum <keepdims = 0> (longer)
        on = Identity(go)
    }>
}""")

DATA_DEPENDENT_MODEL = parse_model("""
selecting (float[n] x) => (picked, counted, joined) {
    zero = Constant <value_float = 0.0> ()
    early = Exp(x)
    positive = Greater(x, zero)
    indices = NonZero(positive)
    rows = Transpose(indices)
    picked = GatherND(x, rows)
    late = Sqrt(picked)
    joined = Concat <axis = 0> (early, late)
    ones = Cast <to = 7> (positive)
    count = ReduceSum <keepdims = 0> (ones)
    first = Constant <value_int = 0> ()
    step = Constant <value_int = 1> ()
    counted = Range(first, count, step)
}""")


def save_model(model, directory):
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


@on_reference_and_device
def test_bodies_capture_outer_values_and_carried_shapes_may_grow(device_kind):
    runner = ModelRunner(NESTED_MODEL, device_kind)
    for row_count, trip_count in ((2, 3), (1, 1), (3, 4), (2, 3)):
        runner.assert_matches_oracle(x=generate_floats(row_count, 4), trip_count=trip_count)
    outputs = runner.run(x=generate_floats(2, 4), trip_count=0)
    assert (outputs["y"].shape, outputs["sums"].shape) == ((2, 4), (0,))
    assert len(runner.compiler.plans) == 1


def test_the_nodes_of_a_body_have_a_scope_a_layout_and_a_time(tmp_path):
    model = stridescope.compile(save_model(NESTED_MODEL, tmp_path))
    report = model.report({"x": generate_floats(2, 4), "trip_count": 1})
    [relu] = [node for node in report["nodes"] if node["op"] == "Relu"]
    assert relu["outputs"][0]["shape"] == [2, 4] and relu["outputs"][0]["strides"] == [4, 1] and relu["time_us"] > 0
    assert [node["time_us"] is None for node in report["nodes"] if node["op"] == "Neg"] == [True, False]
    assert report["summary"]["host_nodes"] == 0
    assert model.compiler.get_plan({}).graph[relu["id"]].scope == ("loop_1 body", "if_3 else")


@pytest.mark.parametrize(("device_kind", "policy"), [("reference", "best"), *((None, policy) for policy in POLICIES)])
def test_sizes_may_depend_on_data_and_be_zero(device_kind, policy):
    runner = ModelRunner(DATA_DEPENDENT_MODEL, device_kind, policy=policy)
    for x in (
        generate_floats(9),
        -np.abs(generate_floats(9)),
        generate_floats(40),
        generate_floats(0),
        np.abs(generate_floats(9)),
    ):
        runner.assert_matches_oracle(x=x)


def test_a_host_op_is_labeled_with_its_reason(tmp_path):
    model = parse_model("g (float[n, 3, 3] x) => (y) { a = Relu(x)  d = Det(a)  y = Abs(d) }")
    ModelRunner(model).assert_matches_oracle(x=generate_floats(5, 3, 3) + 1)
    report = stridescope.compile(save_model(model, tmp_path)).report()
    assert [node["op"] for node in report["nodes"] if node["runs_on"] == "host"] == ["Det"]
    assert report["summary"]["host_nodes"] == 1
    [finding] = [finding for finding in report["findings"] if finding["kind"] == "host"]
    assert finding["cause"] == "onnx.reference computes it, because it has no kernel."


@on_reference_and_device
def test_non_max_suppression_feeds_a_gather(device_kind):
    runner = ModelRunner(
        parse_model("""g (float[1, n, 4] boxes, float[1, 2, n] scores) => (selected_boxes) <int64[1] max_count = {5}, float[1] iou_threshold = {0.2}, int64 two = {2}> {
            selected = NonMaxSuppression(boxes, scores, max_count, iou_threshold)
            box_indices = Gather <axis = 1> (selected, two)
            selected_boxes = Gather <axis = 1> (boxes, box_indices)
        }"""),
        device_kind,
    )
    for count in (30, 3):
        runner.assert_matches_oracle(boxes=generate_floats(1, count, 4), scores=generate_floats(1, 2, count))


@on_reference_and_device
def test_a_computed_shape_that_does_not_fit_is_an_error(device_kind):
    runner = ModelRunner(
        parse_model("g (float[6] x, float[2] s) => (y) { shape = Cast <to = 7> (s)  y = Reshape(x, shape) }"),
        device_kind,
    )
    assert runner.assert_matches_oracle(x=generate_floats(6), s=np.float32([-1, 2]))["y"].shape == (3, 2)
    with pytest.raises(InputError, match=r"shape \[6\] cannot be reshaped to \[4, 2\]"):
        runner.run(x=generate_floats(6), s=np.float32([4, 2]))


def test_branches_of_different_ranks_are_compiled_for_each_shape():
    runner = ModelRunner(
        parse_model("""g (float[n, 3] x) => (y) <int64[1] one = {1}, int64[1] axes = {0}> {
            rows = Shape <end = 1> (x)
            is_single = Equal(rows, one)
            y = If(is_single) <then_branch = a () => (z) { z = Squeeze(x, axes) }, else_branch = b () => (z) { z = Neg(x) }>
        }"""),
        "reference",
    )
    assert [runner.assert_matches_oracle(x=generate_floats(row_count, 3))["y"].shape for row_count in (1, 2)] == [
        (3,),
        (2, 3),
    ]


@on_reference_and_device
def test_branch_requirements_are_checked_only_when_it_runs(device_kind):
    runner = ModelRunner(
        parse_model("""g (float[n] x, bool pairs) => (y) <int64[2] shape = {2, 2}, int64[2] column = {-1, 1}> {
            y = If(pairs) <then_branch = a () => (z) { z = Reshape(x, shape) }, else_branch = b () => (z) { z = Reshape(x, column) }>
        }"""),
        device_kind,
    )
    runner.assert_matches_oracle(x=generate_floats(3), pairs=False)
    runner.assert_matches_oracle(x=generate_floats(4), pairs=True)
    with pytest.raises(InputError, match="cannot be reshaped"):
        runner.run(x=generate_floats(3), pairs=True)


def test_an_input_that_gives_axes_has_a_plan_for_each_value():
    runner = ModelRunner(
        parse_model("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }")
    )
    assert [runner.assert_matches_oracle(x=generate_floats(2, 3), axes=[axis])["y"].shape for axis in (0, 1, 0)] == [
        (3,),
        (2,),
        (3,),
    ]
    assert len(runner.compiler.plans) == 2


@on_reference_and_device
def test_scan_supports_any_axis_and_direction(device_kind):
    model = parse_model("""g (float[2] first, float[2, n] x) => (last, all) {
        last, all = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[2] state, float[2] item) => (float[2] next, float[2] out) { next = Add(state, item)  out = Neg(next) }> (first, x)
    }""")
    ModelRunner(model, device_kind).assert_matches_oracle(first=generate_floats(2), x=generate_floats(2, 5))


@on_reference_and_device
def test_loop_with_a_data_dependent_condition_builds_a_sequence(device_kind):
    model = parse_model("""g (float[2] x) => (y) <float limit = {20}, bool go = {1}> {
        none = SequenceEmpty()
        last, items = Loop("", go, x, none) <body = b (int64 i, bool c, float[2] v, seq(float[2]) s) => (bool on, twice, longer) {
            twice = Add(v, v)
            longer = SequenceInsert(s, twice)
            top = ReduceMax <keepdims = 0> (twice)
            on = Less(top, limit)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (items)
    }""")
    assert ModelRunner(model, device_kind).assert_matches_oracle(x=np.float32([1, 3]))["y"].shape == (3, 2)


def test_a_sequence_of_known_length_stays_on_the_device():
    model = parse_model("""g (float[3, n] x) => (y) <int64 last = {-1}> {
        rows = SplitToSequence <keepdims = 0> (x)
        y = SequenceAt(rows, last)
    }""")
    runner = ModelRunner(model, "reference")
    runner.assert_matches_oracle(x=generate_floats(3, 2))
    assert len(runner.plan.graph.segments) == 1


def test_a_sequence_may_be_mapped():
    model = parse_model("""g (float[n, 2] x) => (y) {
        rows = SplitToSequence(x)
        mapped = SequenceMap <body = b (float[1, 2] row) => (float[1, 2] result) { result = Neg(row) }> (rows)
        y = ConcatFromSequence <axis = 1> (mapped)
    }""")
    ModelRunner(model, "reference").assert_matches_oracle(x=generate_floats(3, 2))


def test_nested_functions_are_inlined_as_groups():
    model = parse_model("""g (float[3] x) => (y) { a = local.Twice <slope = 0.5> (x)  y = local.Twice <slope = 0.1> (a) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (x) => (y) { a = local.Once <alpha: float = @slope> (x)  y = local.Once <alpha: float = @slope> (a) }
        <domain: "local", opset_import: ["": 21]>
        Once <alpha> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""")
    runner = ModelRunner(model, "reference")
    np.testing.assert_allclose(runner.run(x=np.float32([-400, 0, 2]))["y"], [-1, 0, 2], rtol=1e-6)
    scopes = [node.scope for node in runner.compiler.import_stage.graph if node.op.title == "LeakyRelu"]
    assert len(set(scopes)) == 4 and [scope[0] for scope in scopes] == ["twice_0", "twice_0", "twice_1", "twice_1"]


def test_an_unknown_op_in_a_branch_is_named_when_that_runs():
    model = parse_model("""g (float[2] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (z) { z = local.Magic(x) }, else_branch = b () => (z) { z = Neg(x) }>
    }""")
    runner = ModelRunner(model, "reference")
    np.testing.assert_array_equal(runner.run(x=np.float32([1, 2]), c=False)["y"], [-1, -2])
    with pytest.raises(ModelError, match=r"local\.Magic node .* this op is not supported"):
        runner.run(x=generate_floats(2), c=True)


def test_live_peak_counts_only_overlapping_lifetimes_across_host_nodes(tmp_path):
    onnx.save(DATA_DEPENDENT_MODEL, tmp_path / "selecting.onnx")
    report = stridescope.compile(tmp_path / "selecting.onnx").report({"x": generate_floats(4000)})
    buffers = [buffer for buffer in report["buffers"] if buffer["kind"] == "arena"]
    live_sets = (
        [buffer for buffer in buffers if buffer["first"] <= other["first"] <= buffer["last"]] for other in buffers
    )
    expected_peak = max(sum(-(-buffer["bytes"] // 128) * 128 for buffer in live_set) for live_set in live_sets)
    assert report["summary"]["live_bytes_peak"] == expected_peak < report["summary"]["arena_bytes"]
