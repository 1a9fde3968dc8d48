"""Integers above 2^24 and 2^53 keep every bit, because none is computed through a narrower float."""

import math

import numpy as np
import pytest

from models.model_factories import ModelRunner, build_single_op_model

F = np.float32
LARGE_VALUES = {np.int32: 2**24 + 1, np.int64: 2**53 + 1}
DEVICES = ["reference", pytest.param("cpu", marks=pytest.mark.slow)]


def build_exact_cases(dtype):
    """By name, the op, its inputs and attributes, and the expected result in Python's integers."""
    n = LARGE_VALUES[dtype]

    def make_tensor(values):
        return np.array(values, dtype)

    x, identity, highest = make_tensor([[n, n + 2]]), np.eye(2, dtype=dtype), np.iinfo(dtype).max
    return {
        "ReduceMean": ("ReduceMean", [make_tensor([[n, n + 5], [-n, -n - 5]]), [1]], {}, [[n + 2], [-n - 2]]),
        "Pow": ("Pow", [x, F([1, 1])], {}, [[n, n + 2]]),
        "ReduceSum": ("ReduceSum", [x, [1]], {}, [[2 * n + 2]]),
        "ReduceL1": ("ReduceL1", [-x, [1]], {}, [[2 * n + 2]]),
        "Range": ("Range", [make_tensor(n), make_tensor(n + 3), make_tensor(2)], {}, [n, n + 2]),
        "Clip": ("Clip", [make_tensor([0, highest]), make_tensor(n)], {}, [n, highest]),
        "Pad": ("Pad", [x[0], [1, 0], make_tensor(n + 4)], {}, [n + 4, n, n + 2]),
        "OneHot": ("OneHot", [np.int64([1]), 2, x[0]], {}, [[n, n + 2]]),
        "Einsum": ("Einsum", [x, identity, identity], {"equation": "ij,jk,kl"}, [[n, n + 2]]),
        "Gemm": ("Gemm", [x, identity, x], {"beta": 2.0}, [[3 * n, 3 * n + 6]]),
        "PRelu": ("PRelu", [-x, make_tensor(3)], {}, [[-3 * n, -3 * n - 6]]),
        "CumSum": ("CumSum", [x[0], 0], {}, [n, 2 * n + 2]),
        "Floor": ("Floor", [x], {}, [[n, n + 2]]),
    }


def run_op(device, op_type, inputs, **attributes):
    model, feed = build_single_op_model(op_type, inputs, **attributes)
    return ModelRunner(model, device).run(**feed)["y0"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", LARGE_VALUES)
@pytest.mark.parametrize("name", build_exact_cases(np.int32))
def test_large_integers_are_exact(name, dtype, device):
    op_type, inputs, attributes, expected = build_exact_cases(dtype)[name]
    result = run_op(device, op_type, inputs, **attributes)
    assert (result.dtype, result.tolist()) == (dtype, expected)


MIXED_TYPE_CASES = {
    "whole float exponents": ("Pow", [np.int32([2**24 + 1, 7, -3]), F([1, 11, 17])], [2**24 + 1, 7**11, -(3**17)]),
    "fractional exponent": ("Pow", [np.int64([(2**25 + 1) ** 2]), F(0.5)], [2**25 + 1]),
    "exponent wider than the base": ("Pow", [np.int32([0, -1]), np.int64([2**32, 2**32 + 1])], [0, -1]),
    "large odd exponent": ("Pow", [F([-1, -1, -1]), np.int64([2**24 + 1, 2**53 + 1, 2**53])], [-1, -1, 1]),
    "exponent above f16's integers": ("Pow", [np.float16([-1]), np.int32(2049)], [-1]),
    "mean whose sum exceeds int32": ("ReduceMean", [np.int32([2**31 - 1, 2**31 - 3])], [2**31 - 2]),
    "norm": ("ReduceL2", [np.int32([3, 4]) * (2**24 + 1)], [5 * (2**24 + 1)]),
    "integer scale": ("QuantizeLinear", [np.int32([5 * 2**24 + 1]), np.int32(2**25)], [3]),
}  # fmt: skip


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("op_type", "inputs", "expected"), MIXED_TYPE_CASES.values(), ids=MIXED_TYPE_CASES)
def test_intermediate_type_holds_the_integers(op_type, inputs, expected, device):
    assert run_op(device, op_type, inputs).tolist() == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_norm_is_exact_and_saturates(dtype, device):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    rows = [[limits.max] * 6, [limits.min, 0, 0, 0, 0, 0], [limits.max - 1, 1, 0, 0, 0, 0], [limits.max // 2 + 1] * 6]
    x = np.concatenate([np.array(rows, dtype), rng.integers(limits.min // 3, limits.max // 3, (20, 6), dtype)])
    expected = [min(math.isqrt(sum(value * value for value in row)), limits.max) for row in x.tolist()]
    result = run_op(device, "ReduceL2", [x, [1]], keepdims=0)
    assert (result.dtype, result.tolist()) == (dtype, expected)
