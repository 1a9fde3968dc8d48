"""The symbolic sizes of typical networks simplify to short expressions."""

import onnx
import pytest

from models.model_factories import ModelRunner, generate_floats, parse_model
from stridescope.errors import InputError
from stridescope.ir import dims
from stridescope.ir.symbol_bindings import SymbolBindings

N = dims.create_symbol("n")


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (lambda n: (((n + 1) // 2 + 1) // 2 + 1) // 2, "(n+7)//8"),
        (lambda n: (n // 3 - 5) // 4, "(n+9)//12-2"),
        (lambda n: (2 * (n // 3) + 1) // 4, "(2*(n//3)+1)//4"),
        (lambda n: (n // -3 + 1) // 2, "(n//-3+1)//2"),
    ],
)
def test_nested_floors_merge(size, text):
    assert str(size(N)) == text
    assert [SymbolBindings({"n": n})(size(N)) for n in range(60)] == [size(n) for n in range(60)]


def build_strided_conv_runner():
    """Two strided convolutions, with a reshape and a slice whose meaning would change for a length of -1 or 0."""
    model = parse_model(
        """g (float[1, 1, samples] x) => (y) <int64[1] last = {-1}, int64[1] zero = {0}> {
            a = Conv <strides = [5]> (x, w)  shape = Shape(a)  b = Reshape(a, shape)
            c = Conv <strides = [2]> (b, w)  y = Slice(c, zero, last, last)
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(generate_floats(1, 1, 10), "w"))
    return ModelRunner(model, "reference")


def test_size_expression_excludes_lengths_shorter_than_the_kernel():
    runner = build_strided_conv_runner()
    for samples in (55, 64, 65, 200):
        runner.assert_matches_oracle(x=generate_floats(1, 1, samples))
    assert str(runner.plan.graph["slice_4"].type.shape[2]) == "(samples+5)//10-6"


def test_length_shorter_than_the_kernel_is_rejected():
    with pytest.raises(InputError, match=r"'x' .*54.* samples in 55\.\."):
        build_strided_conv_runner().run(x=generate_floats(1, 1, 54))
