"""Integer arithmetic wraps at the width of its tensor, whether the host, a kernel or constant folding computes it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from models.model_factories import ModelRunner, parse_model
from stridescope import Builder
from stridescope.errors import InputError
from stridescope.ops.base import ShapeValue
from stridescope.runtime.device import REFERENCE
from support import CompiledModel, get_device


def wrap_integer(value, bit_count):
    return (value + 2 ** (bit_count - 1)) % 2**bit_count - 2 ** (bit_count - 1)


# The nodes that compute `y` from the length `n`, an int32 or int64 tensor, and the value of `y`.
SHAPE_CASES = {
    "hash": (
        32,
        "c = Constant <value = int32[1] {1103515245}> () p = Mul(n, c) y = Mod(p, k)",
        lambda n: wrap_integer(n * 1103515245, 32) % 1000,
    ),
    "square": (32, "p = Mul(n, n) y = Max(p, k)", lambda n: max(wrap_integer(n * n, 32), 1000)),
    "sum": (
        32,
        "c = Constant <value = int32[1] {2147483000}> () p = Add(n, c) y = Min(p, k)",
        lambda n: min(wrap_integer(n + 2147483000, 32), 1000),
    ),
    "product": (
        32,
        "all = Concat <axis = 0> (n, n, n) p = ReduceProd(all) y = Mod(p, k)",
        lambda n: wrap_integer(n**3, 32) % 1000,
    ),
    "narrowing cast": (
        64,
        "p = Mul(n, n) q = Cast <to = 6> (p) y = Cast <to = 7> (q)",
        lambda n: wrap_integer(n * n, 32),
    ),
    "fourth power": (64, "p = Mul(n, n) q = Mul(p, p) y = Mod(q, k)", lambda n: wrap_integer(n**4, 64) % 1000),
    "as a size": (
        32,
        "p = Mul(n, n) q = Mod(p, k) r = Cast <to = 7> (q) z = ConstantOfShape(r) s = Shape(z) y = Cast <to = 6> (s)",
        lambda n: wrap_integer(n * n, 32) % 1000,
    ),
}


def build_shape_model(bit_count, nodes, length):
    return parse_model(
        f"""g (float[{length}] x) => (int{bit_count}[1] y) <int{bit_count}[1] k = {{1000}}> {{
            shape = Shape(x)  n = Cast <to = {6 if bit_count == 32 else 7}> (shape)  {nodes}
        }}"""
    )


@pytest.mark.parametrize("kind", ["reference", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("bit_count", "nodes", "compute_expected"), SHAPE_CASES.values(), ids=SHAPE_CASES)
def test_shape_arithmetic_wraps(bit_count, nodes, compute_expected, kind):
    dynamic = ModelRunner(build_shape_model(bit_count, nodes, "N"), kind)
    for length in (3, 70001, 128, 50000):
        for runner in (dynamic, ModelRunner(build_shape_model(bit_count, nodes, length), "reference")):
            assert runner.run(x=np.zeros(length, np.float32))["y"].tolist() == [compute_expected(length)]


def test_lengths_that_do_not_overflow_share_one_symbolic_plan():
    runner = ModelRunner(build_shape_model(*SHAPE_CASES["square"][:2], "N"), "reference")
    for length in (3, 128, 46340):
        runner.run(x=np.zeros(length, np.float32))
    assert len(runner.compiler.plans) == 1 and runner.plan.graph.find_nodes(ShapeValue)


def test_overflow_of_an_input_that_decides_a_shape_wraps():
    model = parse_model(
        """g (int32[1] n) => (float[?] y) <int32[1] k = {1000}> {
            p = Mul(n, n)  q = Mod(p, k)  size = Cast <to = 7> (q)  y = ConstantOfShape(size)
        }"""
    )
    runner = ModelRunner(model, "reference")
    for value in (7, 70001):
        assert runner.run(n=np.array([value], np.int32))["y"].shape == (wrap_integer(value * value, 32) % 1000,)


def test_overflow_of_a_data_dependent_count_is_reported():
    model = parse_model(
        """g (float[N] x) => (int32[2] y) {
            indices = NonZero(x)  shape = Shape(indices)  n = Cast <to = 6> (shape)  y = Mul(n, n)
        }"""
    )
    runner = ModelRunner(model, "reference")
    assert runner.run(x=np.ones(5, np.float32))["y"].tolist() == [1, 25]
    with pytest.raises(InputError, match="the value 4900000000 overflows i32"):
        runner.run(x=np.ones(70000, np.float32))


@pytest.mark.parametrize("kind", ["reference", None])
@pytest.mark.parametrize("bit_count", [32, 64])
def test_integer_kernels_are_exact_at_the_limits(bit_count, kind):
    limit = 2 ** (bit_count - 1)
    values = [limit - 1, -limit, limit // 3, -(limit // 5), 3, -1]
    builder = Builder()
    x = builder.input("x", [len(values)], f"i{bit_count}")
    outputs = {
        "remainder": builder.elementwise("mod", builder.elementwise("mul", x, 6), 1000),
        "is_increasing": builder.elementwise("greater", builder.elementwise("add", x, 1), x),
        "power": builder.elementwise("pow", x, 3),
        "mean": builder.reduce(builder.gather(x, [2, 2, 3] if bit_count == 64 else [0, 0, 2]), "mean", [0]),
    }
    plan = CompiledModel(builder.graph(**outputs), target_device=REFERENCE if kind else get_device()).plan
    actual = plan.run({"x": np.array(values, f"i{bit_count // 8}")})
    assert_array_equal(actual["remainder"], [wrap_integer(6 * value, bit_count) % 1000 for value in values])
    assert_array_equal(actual["is_increasing"], [value != limit - 1 for value in values])
    assert_array_equal(actual["power"], [wrap_integer(value**3, bit_count) for value in values])
    assert actual["mean"].tolist() == [
        (2 * values[2] + values[3] if bit_count == 64 else 2 * values[0] + values[2]) // 3
    ]
