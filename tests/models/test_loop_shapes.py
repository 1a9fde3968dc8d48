"""Iteration numbers, trip counts and conditions may be scalars or have shape [1]."""

import itertools

import numpy as np
import pytest

from models.model_factories import ModelRunner, generate_floats, parse_model
from support import assert_outputs_equal

SHAPES = {"": (), "[1]": (1,)}
X = generate_floats(4, 3)


@pytest.mark.parametrize(("iteration", "condition", "trip_count", "result"), list(itertools.product(SHAPES, repeat=4)))
def test_loop_body_inputs_have_their_declared_shapes(iteration, condition, trip_count, result):
    model = parse_model(f"""
        g (float[4, 3] x, int64{trip_count} n, bool{condition} c) => (rows, conditions) {{
            rows, conditions = Loop(n, c) <body = b (int64{iteration} i, bool{condition} k) => (next, row, seen) {{
                next = Constant<value = bool{result} {{1}}>()
                row = Gather(x, i)
                seen = Identity(k)
            }}>
        }}""")
    runner = ModelRunner(model, "reference")
    for count in (3, 0):
        expected = {
            "rows": X[:count].reshape(count, *SHAPES[iteration], 3),
            "conditions": np.full((count, *SHAPES[condition]), True),
        }
        feed = {"x": X, "n": np.full(SHAPES[trip_count], count), "c": np.full(SHAPES[condition], True)}
        assert_outputs_equal(runner.run(**feed), expected)


@pytest.mark.parametrize("device", ["reference", None])
def test_rank_1_iteration_number_drives_a_branch_and_the_loop_condition(device):
    model = parse_model("""
        g (float[4, 3] x, bool[1] c) => (rows) <int64 last = {2}, int64 one = {1}> {
            rows = Loop("", c) <body = b (int64[1] i, bool[] k) => (next, row) {
                below = Less(i, last)
                next = And(k, below)
                is_second = Equal(i, one)
                picked = Gather(x, i)
                row = If(is_second) <
                    then_branch = t () => (a) { a = Neg(picked) }, else_branch = e () => (b) { b = Identity(picked) }>
            }>
        }""")
    expected = X[:3, None] * np.float32([1, -1, 1])[:, None, None]
    assert_outputs_equal(ModelRunner(model, device).run(x=X, c=[True]), {"rows": expected})


def test_loop_without_a_condition_input_passes_the_declared_shape():
    model = parse_model("""
        g (int64 n) => (conditions) {
            conditions = Loop(n, "") <body = b (int64 i, bool[1] k) => (k, seen) { seen = Identity(k) }>
        }""")
    assert_outputs_equal(ModelRunner(model, "reference").run(n=2), {"conditions": np.full((2, 1), True)})


def test_scan_keeps_axes_of_size_1():
    model = parse_model("""
        g (float[1] first, float[4, 1] x) => (total, totals) {
            total, totals = Scan(first, x) <num_scan_inputs = 1, body = b (float[1] s, float[1] v) => (t, seen) {
                t = Add(s, v)
                seen = Identity(t)
            }>
        }""")
    expected = {"total": X[:, :1].sum(0), "totals": X[:, :1].cumsum(0)}
    assert_outputs_equal(ModelRunner(model, "reference").run(first=np.float32([0]), x=X[:, :1]), expected)


def test_scan_of_opset_8_has_a_batch_axis():
    model = parse_model("""
        g (float[2] first, float[2, 6] x) => (total, totals) {
            total, totals = Scan("", first, x) <num_scan_inputs = 1, directions = [1], body = b (s, v) => (t, seen) {
                t = Add(s, v)
                seen = Identity(t)
            }>
        }""")
    model.opset_import[0].version = 8
    first, x = np.float32([1, 2]), X.reshape(2, 6)
    totals = first[:, None] + x[:, ::-1].cumsum(1)
    outputs = ModelRunner(model, "reference").run(first=first, x=x)
    assert_outputs_equal(outputs, {"total": totals[:, -1], "totals": totals})
