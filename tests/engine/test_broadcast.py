import numpy as np
import pytest

from stridescope import Builder
from stridescope.errors import ShapeError
from support import CompiledModel

MODES = {
    "numpy": ([3, 1], [2, 3, 4], "numpy", None, (1, 3, 1), (2, 3, 4)),
    "bidirectional": ([3, 4], [2, 1, 1], "bidirectional", None, (1, 3, 4), (2, 3, 4)),
    "explicit": ([3], [2, 3, 4], "explicit", [1], (1, 3, 1), (2, 3, 4)),
}


@pytest.mark.parametrize("policy", ["best", "copy"])
@pytest.mark.parametrize(
    ("shape", "target", "mode", "axes", "aligned_shape", "expected_shape"), MODES.values(), ids=MODES.keys()
)
def test_modes(shape, target, mode, axes, aligned_shape, expected_shape, policy):
    b = Builder()
    broadcast = b.broadcast(b.input("x", shape), target, mode, axes, name="b")
    model = CompiledModel(b.graph(y=b.elementwise("neg", broadcast)), policy)
    data = model.generate_inputs()["x"]
    np.testing.assert_array_equal(
        model.plan.run({"x": data})["y"], -np.broadcast_to(data.reshape(aligned_shape), expected_shape)
    )
    assert (0 in model.graph["b"].layout.strides) == (policy == "best")


ERROR_CASES = {
    "only size 1 expands": ([3, 2], [3, 4], "numpy", None, "does not broadcast"),
    "the target does not expand": ([3, 4], [3, 1], "numpy", None, "does not broadcast"),
    "lower rank": ([3, 4], [4], "numpy", None, "more axes"),
    "neither expands": ([3, 4], [2, 4], "bidirectional", None, "do not broadcast"),
    "decreasing map": ([4, 3], [2, 3, 4], "explicit", [2, 1], "increasing order"),
    "no map": ([3], [2, 3], "explicit", None, "axis map"),
}


@pytest.mark.parametrize(("shape", "target", "mode", "axes", "message"), ERROR_CASES.values(), ids=ERROR_CASES.keys())
def test_errors(shape, target, mode, axes, message):
    b = Builder()
    with pytest.raises(ShapeError, match=message):
        b.broadcast(b.input("x", shape), target, mode, axes)


TILING_ERROR_CASES = {
    "the format comes first": ("b_fs_yx_fsv16", [0, 0, 0, 7], "the format must be one of"),
    "then the sizes": ("bfyx", [0, 0, 0, 7], "at least 1"),
    "45-not a multiple": ("yxfb", [2, 1, 1, 7], "7 is not a multiple of the input size 5"),
}


@pytest.mark.parametrize(("format", "sizes", "message"), TILING_ERROR_CASES.values(), ids=TILING_ERROR_CASES.keys())
def test_tiling_errors(format, sizes, message):
    b = Builder()
    with pytest.raises(ShapeError, match=message):
        b.tile_to(b.input("x", [2, 1, 1, 5], format=format), sizes)


@pytest.mark.parametrize("dtype", ["f16", "i8", "u8"])
def test_tiling_never_shrinks_and_keeps_the_type(dtype):
    b = Builder()
    model = CompiledModel(b.graph(y=b.tile_to(b.input("x", [2, 1, 1, 3], dtype, format="byxf"), [1, 2, 1, 6])))
    data = np.arange(6).reshape(2, 1, 1, 3).astype(model.generate_inputs()["x"].dtype)
    np.testing.assert_array_equal(model.assert_outputs_match({"x": data})["y"], np.tile(data, (1, 2, 1, 2)))
