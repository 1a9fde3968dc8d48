import numpy as np
import pytest

from stridescope import Builder
from stridescope.errors import InputError, ShapeError
from stridescope.ir import dims
from stridescope.options import POLICIES
from support import CompiledModel


def format_shape_bounds(tensor):
    return [dims.format_bounds(size) for size in tensor.shape]


SHAPE_CASES = {
    "34-constant axis": ([2, 3, 4], 1, 3, ["2", "1", "4"]),
    "35-interval": ([4, (3, 6), (3, 6), 5], 1, 2, ["4", "1..3", "3..6", "5"]),
    "negative axis": ([2, 6], -1, 2, ["2", "3"]),
    "open end": ([(4, None)], 0, 2, ["2.."]),
    "no bounds": ([None], 0, 2, ["?"]),
    "empty axis": ([0, 2], 0, 3, ["0", "2"]),
    "exact where a float reciprocal is not": ([(41, 82)], 0, 41, ["1..2"]),
}


@pytest.mark.parametrize(("shape", "axis", "parts", "expected"), SHAPE_CASES.values(), ids=SHAPE_CASES.keys())
def test_shapes(shape, axis, parts, expected):
    b = Builder()
    results = b.split(b.input("x", shape, "f16"), axis, parts)
    assert [(part.type.dtype, format_shape_bounds(part)) for part in results] == [("f16", expected)] * parts


ERROR_CASES = {
    "36-upper bound too low": ([4, (1, 2), 3, 5], 1, 3, "upper bound, 2, is below the number of parts"),
    "38-float axis": ([2, 6], np.float32(1), 2, "must be an integer, not f32"),
    "38-boolean axis": ([2, 6], np.bool_(True), 2, "must be an integer, not bool"),
    "38-two axes": ([2, 6], [0, 1], 2, "must be a scalar"),
    "38-axis out of range": ([2, 6], -5, 2, "axis -5 is out of range"),
    "39-no parts": ([2, 6], 1, 0, "must be positive"),
    "39-uneven": ([2, 6], 1, 4, "6 is not a multiple of 4"),
    "axis in a list": ([2, 6], [1], 2, "must be a scalar"),
    "type is checked first": ([2, 6], np.float32([9, 9]), 0, "must be an integer"),
    "then the parts": ([2, 6], [9, 9], 0, "must be positive"),
    "no valid length": ([(4, 5)], 0, 3, "no length in 4..5"),
    "unknown rank is still checked": (None, 0, 0, "must be positive"),
    "lengths too short": ([6], 0, [2, 3], "do not add up to 6"),
    "remainder of -1": ([6], 0, [7, -1], "do not add up to 6"),
    "remainder of -2": ([6], 0, [8, -1], "do not add up to 6"),
    "two remainders": ([6], 0, [-1, -1], "only one"),
    "length below -1": ([6], 0, [8, -2], "at least -1"),
    "lengths in a matrix": ([6], 0, [[3, 3]], "must be a list"),
}


@pytest.mark.parametrize(("shape", "axis", "parts", "message"), ERROR_CASES.values(), ids=ERROR_CASES.keys())
def test_errors(shape, axis, parts, message):
    b = Builder()
    with pytest.raises(ShapeError, match=message):
        b.split(b.input("x", shape), axis, parts)


def test_37_run_time_axis_keeps_only_the_rank():
    b = Builder()
    parts = b.split(b.input("x", [None] * 4), b.input("axis", [], "i64"), 3)
    assert [format_shape_bounds(part) for part in parts] == [["?"] * 4] * 3


def test_37_unknown_rank_stays_unknown():
    b = Builder()
    assert [str(part.type) for part in b.split(b.input("x", None), 2, 3)] == ["f32 [...]"] * 3


def test_40_only_the_split_axis_loses_its_symbol():
    b = Builder()
    x = b.input("x", [3, 6, (10, 20), (1, 3)])
    for part in b.split(x, 2, 2):
        assert format_shape_bounds(part) == ["3", "6", "5..10", "1..3"]
        assert [a == b for a, b in zip(part.shape, x.shape, strict=True)] == [True, True, False, True]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ([(2, 6), 2, 3, 4], [["2..6", "2"], ["3", "4"]]),
        ([(2, 6), None, (3, 9), (7, None)], [["2..6", "?"], ["3..9", "7.."]]),
    ],
)
def test_41_bounds_and_symbols_of_values_are_split_too(shape, expected):
    b = Builder()
    x = b.input("x", shape)
    results = [b.broadcast(b.constant(np.float32(1)), target) for target in b.split(b.shape_of(x), 0, 2)]
    assert list(map(format_shape_bounds, results)) == expected
    assert results[0].shape + results[1].shape == x.shape


@pytest.mark.parametrize("policy", POLICIES)
def test_axis_and_lengths_given_at_run_time(policy):
    b = Builder()
    x = b.elementwise("neg", b.input("x", [4, 6]))
    first, second = b.split(x, b.input("axis", [1], "i64"), b.input("lengths", [2], "i32"))
    model = CompiledModel(b.graph(first=b.elementwise("neg", first), second=b.elementwise("neg", second)), policy)
    data = np.arange(24, dtype=np.float32).reshape(4, 6)

    def run_split(axis, lengths):
        return model.plan.run({"x": data, "axis": np.array([axis]), "lengths": np.int32(lengths)})

    for axis, lengths, split_index in ((0, [1, 3], 1), (-1, [-1, 2], 4), (1, [0, 6], 0), (0, [3, -1], 3)):
        for actual, expected in zip(
            run_split(axis, lengths).values(), np.split(data, [split_index], axis), strict=True
        ):
            np.testing.assert_array_equal(actual, expected)
    with pytest.raises(InputError, match=r"the lengths \[5, -1\] do not add up to 4"):
        run_split(0, [5, -1])
    with pytest.raises(InputError, match="axis 2 is out of range"):
        run_split(2, [1, -1])
