"""Forms that ONNX's specification leaves out and ONNX Runtime accepts."""

import numpy as np

from models.model_factories import ModelRunner, generate_floats, parse_model
from support import assert_outputs_equal

X = generate_floats(1, 4, 3)


def test_squeeze_accepts_repeated_axes():
    model = parse_model("g (float[1, 4, 3] x) => (y) <int64[2] axes = {0, -3}> { y = Squeeze(x, axes) }")
    assert_outputs_equal(ModelRunner(model, "reference").run(x=X), {"y": X[0]})


def test_gather_nd_shares_one_batch_of_data():
    model = parse_model("g (float[1, 4, 3] x, int64[2, 1] i) => (y) { y = GatherND<batch_dims = 1>(x, i) }")
    assert_outputs_equal(ModelRunner(model, "reference").run(x=X, i=np.int64([[3], [1]])), {"y": X[0, [3, 1]]})


def test_split_of_opset_1_takes_float_lengths():
    text = "g (float[1, 4, 3] x) => (y, z) <float[2] lengths = {1, 3}> { y, z = Split<axis = 1>(x, lengths) }"
    assert_outputs_equal(ModelRunner(parse_model(text, 1), "reference").run(x=X), {"y": X[:, :1], "z": X[:, 1:]})


def test_last_of_several_constants_with_one_name_applies():
    model = parse_model("""g (float[1, 4, 3] x) => (y) <float scale = {2}, float scale = {3}, float shift = {1}> {
        product = Mul(x, scale)
        y = Add(product, shift)
        shift = Constant<value_float = 5.0>()
    }""")
    assert_outputs_equal(ModelRunner(model, "reference").run(x=X), {"y": X * 3 + 5})
