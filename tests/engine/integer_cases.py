"""8-bit products and packed weights with awkward sizes and extreme values, combined into one model per test."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

U8, I8 = np.uint8, np.int8


class Case(NamedTuple):
    op: str
    operands: list
    attributes: dict = {}  # noqa: RUF012
    input_count: int = 1
    """The first operands are inputs of the model, and the rest are constants."""
    is_dynamic: bool = False
    """Whether the first axis of the first input is symbolic."""
    is_channels_last: bool = False
    """Whether the model receives the first input with its channels last, and transposes it."""


def generate_levels(dtype, *shape, center=None, deviation=30):
    """Return uniform levels of which a third are the type's limits, or normal ones around `center`."""
    rng, limits = np.random.default_rng(shape), np.iinfo(dtype)
    if center is not None:
        return rng.normal(center, deviation, shape).clip(limits.min, limits.max).astype(dtype)
    extremes = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 1 / 3, extremes, rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def build_threshold_rows(center, limit, depth=64):
    """Rows that equal `center` except for two or four bytes, whose differences sum to about `limit`."""
    rows = []
    for total in (limit - 1, limit, limit + 1, limit + 2):
        for columns in ([0, 1], [8, 9, 12, 13], [18, 19, 22], [58, 63]):
            row = np.full(depth, center)
            row[columns] += np.diff(np.linspace(0, total, len(columns) + 1).astype(int))
            rows.append(row)
    return np.vstack([rows, np.full((400, depth), center)]).astype(U8)


def build_extreme_weights(depth, column_count):
    weights = generate_levels(I8, depth, column_count)
    weights[:, 0], weights[:, 1] = -128, 127
    return weights


def build_integer_cases():
    levels, extreme = generate_levels, build_extreme_weights(64, 160)
    return {
        "odd sizes": Case("MatMulInteger", [levels(U8, 13, 67), levels(I8, 67, 29), U8(7)], is_dynamic=True),
        "unsigned limit": Case("MatMulInteger", [build_threshold_rows(0, 256), extreme, U8(0)]),
        "positive limit": Case("MatMulInteger", [build_threshold_rows(120, 127), extreme, U8(120)]),
        "negative limit": Case("MatMulInteger", [build_threshold_rows(140, -129), extreme, U8(140)]),
        "all extreme": Case("MatMulInteger", [np.full((64, 64), 255, U8), extreme, U8(0)]),
        "all extreme and negative": Case("MatMulInteger", [np.zeros((64, 64), U8), extreme, U8(255)]),
        "padded convolution": Case(
            "ConvInteger",
            [levels(U8, 2, 3, 9, 11), levels(U8, 19, 3, 3, 3), U8(201), levels(U8, 19)],
            {"pads": [1, 2, 0, 1], "strides": [2, 1]},
        ),
        "depthwise": Case(
            "ConvInteger",
            [levels(I8, 1, 21, 9, 10), levels(I8, 21, 1, 3, 3), I8(-100), I8(3)],
            {"pads": [1, 1, 1, 1], "group": 21},
        ),
    }


def build_more_integer_cases():
    levels = generate_levels
    return {
        "one element": Case("MatMulInteger", [levels(I8, 1, 1), levels(I8, 1, 1), I8(-128), I8(127)]),
        "vectors": Case("MatMulInteger", [levels(U8, 33), levels(U8, 33), U8(255), U8(255)]),
        "no rows": Case("MatMulInteger", [levels(U8, 0, 8), levels(I8, 8, 8)], is_dynamic=True),
        "no depth": Case("MatMulInteger", [levels(U8, 3, 0), levels(I8, 0, 8)]),
        "sum above 2^24": Case("MatMulInteger", [np.full((5, 4099), 255, U8), build_extreme_weights(4099, 3)]),
        "sum wraps": Case("MatMulInteger", [np.full((1, 40000), 255, U8), np.full((40000, 2), 255, U8)]),
        "many blocks": Case("MatMulInteger", [levels(U8, 301, 520, center=0), levels(I8, 520, 264), U8(9)]),
        "centered": Case("MatMulInteger", [levels(I8, 70, 256, center=4), levels(I8, 256, 96), I8(4)]),
        "zero points by row and column": Case(
            "MatMulInteger", [levels(U8, 9, 22), levels(U8, 22, 35), levels(U8, 9), levels(U8, 35)]
        ),
        "first zero point is small": Case(
            "MatMulInteger", [levels(U8, 3, 20), levels(I8, 20, 16), np.array([0, 255, 128], U8)]
        ),
        "computed operands": Case(
            "MatMulInteger", [levels(I8, 2, 3, 7, 18), levels(U8, 3, 18, 21), I8(5), U8(250)], input_count=4
        ),
        "groups and dilations": Case(
            "ConvInteger",
            [levels(I8, 1, 40, 8, 7), levels(I8, 36, 20, 2, 3), I8(77)],
            {"pads": [2, 2, 1, 0], "dilations": [2, 1], "group": 2},
        ),
        "whole vectors of channels": Case(
            "ConvInteger",
            [levels(I8, 1, 48, 5, 6, center=-120), levels(I8, 40, 48, 3, 3), I8(-120)],
            {"pads": [1] * 4},
            is_channels_last=True,
        ),
        "few outliers by row": Case(
            "MatMulInteger",
            [levels(U8, 9, 250, center=125, deviation=40), levels(I8, 250, 70), levels(U8, 9, center=125, deviation=9)],
        ),
        "interleaved image": Case(
            "ConvInteger",
            [levels(I8, 2, 3, 11, 13), levels(U8, 8, 3, 3, 5), I8(-7), U8(3)],
            {"pads": [1, 2, 1, 2], "strides": [2, 2]},
            is_channels_last=True,
        ),
        "planar image": Case(
            "ConvInteger", [levels(U8, 1, 3, 12, 23), levels(I8, 8, 3, 7, 7), U8(9)], {"pads": [3] * 4}
        ),
        "interleaved channels": Case(
            "ConvInteger",
            [levels(U8, 1, 70, 5, 6), levels(I8, 17, 70, 3, 3), U8(60)],
            {"pads": [1] * 4},
            is_channels_last=True,
        ),
        "strided depthwise": Case(
            "ConvInteger",
            [levels(U8, 2, 72, 23, 90), levels(U8, 72, 1, 5, 3), U8(99), levels(U8, 72)],
            {"pads": [2, 1, 0, 3], "strides": [2, 1], "dilations": [1, 2], "group": 72},
            is_dynamic=True,
        ),
        "depthwise on one axis": Case("ConvInteger", [levels(U8, 1, 8, 50), levels(I8, 8, 1, 31), U8(1)], {"group": 8}),
        "one axis": Case("ConvInteger", [levels(U8, 3, 70, 30), levels(I8, 9, 70, 5), U8(3)], {"pads": [4, 4]}),
        "three axes": Case("ConvInteger", [levels(U8, 1, 5, 4, 5, 6), levels(I8, 8, 5, 2, 3, 2), U8(128)]),
        "depth multiplier": Case("ConvInteger", [levels(U8, 1, 4, 6, 6), levels(I8, 8, 1, 3, 3), U8(1)], {"group": 4}),
        "wide depthwise": Case(
            "ConvInteger",
            [np.full((1, 16, 19, 19), 255, U8), np.zeros((16, 1, 17, 17), U8), U8(0), U8(255)],
            {"group": 16, "strides": [2, 2]},
        ),
    }


def build_chunk_cases():
    """Equal terms make the bound on 16-bit sums tight: 16 * 100 * 20 fits, and 16 * 100 * 21 does not."""

    def build_rows(*magnitudes):
        differences = np.resize([*range(1, 11), *magnitudes], (11, 9)).repeat(12, 0).repeat(32, 1)
        return (differences * np.resize([1, -1], (132, 1)) + 90).astype(U8)

    levels, weights = generate_levels, np.resize(np.array([100, -100], I8), (288, 136))
    return {
        "limit": Case("MatMulInteger", [build_rows(20, 21, 22), weights, U8(90)]),
        "extreme weights": Case("MatMulInteger", [build_rows(14, 16, 17), build_extreme_weights(288, 136), U8(90)]),
        "outliers": Case(
            "MatMulInteger", [levels(U8, 67, 544, center=128, deviation=33), levels(I8, 544, 200, center=0), U8(128)]
        ),
        "zero points by row": Case(
            "MatMulInteger",
            [levels(U8, 67, 128, center=90), levels(I8, 128, 144, center=0), levels(U8, 67, center=90, deviation=5)],
        ),
    }


def build_winograd_cases():
    def build_case(image, weights, zero_point, pads, is_dynamic=False):
        return Case("ConvInteger", [image, weights, zero_point], {"pads": pads}, 1, is_dynamic, is_channels_last=True)

    levels = generate_levels
    extreme_weights = np.resize(np.array([-128, 127], I8), (3, 3, 1024, 18)).T
    return {
        "odd sizes": build_case(levels(U8, 2, 48, 7, 9), levels(I8, 21, 48, 3, 3), U8(201), [1] * 4, is_dynamic=True),
        "uneven padding": build_case(levels(I8, 1, 16, 30, 27), levels(I8, 40, 16, 3, 3), I8(-128), [0, 4, 2, 0]),
        "largest sums": build_case(np.full((1, 1024, 8, 10), 255, U8), extreme_weights, U8(0), [1] * 4),
        "most negative inputs": build_case(np.zeros((1, 1024, 8, 10), U8), extreme_weights, U8(255), [1] * 4),
        "parts of columns": build_case(levels(U8, 1, 80, 11, 12), levels(I8, 264, 80, 3, 3), U8(3), [0] * 4),
    }


def build_tensor_core_cases():
    levels = generate_levels
    return {
        "unsigned": Case("MatMulInteger", [levels(U8, 35, 240), levels(I8, 240, 27), U8(131)]),
        "signed": Case("MatMulInteger", [levels(I8, 35, 240), levels(I8, 240, 27), I8(-3)]),
        "no zero point": Case("MatMulInteger", [np.full((35, 240), 255, U8), build_extreme_weights(240, 27)]),
        "convolution": Case(
            "ConvInteger",
            [levels(U8, 1, 32, 5, 4), levels(I8, 24, 16, 3, 3), U8(200)],
            {"pads": [1] * 4, "group": 2},
            is_channels_last=True,
        ),
    }


def build_packed_case(row_count, depth, column_count, bit_count, block_size, zero_points=None):
    """The operands are small multiples of powers of two, so that every sum is exact in any order."""
    rng, block_count = np.random.default_rng(depth), -(-depth // block_size)
    operands = [
        rng.integers(-4, 5, (row_count, depth)).astype(np.float32),
        rng.integers(0, 256, (column_count, block_count, block_size * bit_count // 8), U8),
        2 ** rng.integers(-2, 2, (column_count, block_count)).astype(np.float32),
    ]
    if zero_points == "packed":
        operands.append(rng.integers(0, 256, (column_count, -(-block_count * bit_count // 8)), U8))
    elif zero_points == "float":
        operands.append(rng.integers(0, 30, (column_count, block_count)).astype(np.float32) / 2)
    attributes = {"K": depth, "N": column_count, "bits": bit_count, "block_size": block_size}
    return Case("com.microsoft.MatMulNBits", operands, attributes, is_dynamic=True)


def build_packed_cases():
    return {
        "4 bits": build_packed_case(7, 150, 29, 4, 32, "packed"),
        "one row": build_packed_case(1, 64, 48, 4, 16),
        "8 bits": build_packed_case(101, 67, 5, 8, 16, "packed"),
        "2 bits": build_packed_case(3, 300, 70, 2, 64),
        "fractional zero points": build_packed_case(4, 32, 9, 4, 32, "float"),
    }


def build_model(cases):
    """Return a model with an output for each case, and its inputs."""
    nodes, declarations, initializers, inputs = [], [], [], {}
    for case_name, case in cases.items():
        names = [f"{case_name} {index}" for index in range(len(case.operands))]
        domain, _, op = case.op.rpartition(".")
        operands = list(map(np.asarray, case.operands))
        if case.is_channels_last:
            nodes.append(helper.make_node("Transpose", names[:1], [f"{case_name} planar"], perm=[0, 3, 1, 2]))
            operands[0] = np.ascontiguousarray(np.moveaxis(operands[0], 1, -1))
        input_names = [f"{case_name} planar", *names[1:]] if case.is_channels_last else names
        nodes.append(helper.make_node(op, input_names, [case_name], domain=domain, **case.attributes))
        for index, (name, array) in enumerate(zip(names, operands, strict=True)):
            if index >= case.input_count:
                initializers.append(numpy_helper.from_array(array, name))
                continue
            shape = [f"{case_name} rows", *array.shape[1:]] if case.is_dynamic else array.shape
            declarations.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
            )
            inputs[name] = array
    graph = helper.make_graph(nodes, "cases", declarations, [onnx.ValueInfoProto(name=x) for x in cases], initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), inputs


def compute_integer_product(case):
    """The definition of the op, term by term in 64 bits, independent of the engine's reference."""
    lhs, rhs, lhs_zero, rhs_zero = (np.asarray(x, np.int64) for x in [*case.operands, 0, 0][:4])
    if case.op == "MatMulInteger":
        return np.asarray((lhs - (lhs_zero[:, None] if lhs_zero.ndim else lhs_zero)) @ (rhs - rhs_zero)).astype(
            np.int32
        )
    rank, get_attribute = lhs.ndim - 2, case.attributes.get
    pads = np.reshape(get_attribute("pads", [0] * 2 * rank), (2, rank)).T
    strides, dilations = get_attribute("strides", [1] * rank), get_attribute("dilations", [1] * rank)
    window_shape = (np.array(rhs.shape[2:]) - 1) * dilations + 1
    padded = np.pad(lhs - lhs_zero, [(0, 0), (0, 0), *pads])
    windows = np.lib.stride_tricks.sliding_window_view(padded, window_shape, range(2, lhs.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    filters, group_count = rhs - rhs_zero.reshape(-1, *[1] * (rank + 1)), get_attribute("group", 1)
    parts = zip(np.split(windows, group_count, 1), np.split(filters, group_count), strict=True)
    summed_axes = [1, *range(lhs.ndim, windows.ndim)], list(range(1, rhs.ndim))
    sums = np.concatenate([np.tensordot(x, weights, summed_axes) for x, weights in parts], -1)
    return np.moveaxis(sums, -1, 1).astype(np.int32)
