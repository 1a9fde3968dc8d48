"""The rewrites that remove copies and launches around attention, on the forms that PyTorch exports."""

import numpy as np
import pytest

from engine.test_kernels import create_weights
from stridescope import Builder, compile
from stridescope.ops.windows import Pad
from support import CompiledModel, get_device


def roll(b, x, axis, shift):
    head, tail = b.split(x, axis, [shift, x.shape[axis] - shift])
    return b.concat([tail, head], axis)


def build_shifted_windows(b):
    """One Swin block on 2 images of 4 by 6 pixels, with windows of 2 by 2 and 2 heads."""
    x = b.input("x", [2, 4, 6, 16])
    shifted = b.add(Pad((0,) * 4, (0,) * 4), roll(b, roll(b, b.normalize(x, [-1]), 1, 1), 2, 1), np.float32(0))
    windows = b.reshape(b.permute(b.reshape(shifted, [2, 2, 2, 3, 2, 16]), (0, 1, 3, 2, 4, 5)), [12, 4, 16])
    heads = b.permute(b.reshape(b.matmul(windows, create_weights(16, 16)), [12, 4, 2, 8]), (0, 2, 1, 3))
    scores = b.matmul(b.elementwise("mul", heads, 0.1), b.permute(heads, (0, 1, 3, 2)))
    scores = b.reshape(b.elementwise("add", scores, create_weights(1, 2, 4, 4)), [2, 6, 2, 4, 4])
    scores = b.reshape(b.elementwise("add", scores, -100 * np.tril(abs(create_weights(6, 1, 4, 4)), -1)), [12, 2, 4, 4])
    merged = b.reshape(b.permute(b.matmul(b.softmax(scores, [-1]), heads), (0, 2, 1, 3)), [12, 4, 16])
    projected = b.elementwise("add", b.matmul(merged, create_weights(16, 16)), create_weights(16))
    projected = b.reshape(projected, [2, 2, 3, 2, 2, 16])
    pixels = b.reshape(b.permute(projected, (0, 1, 3, 2, 4, 5)), [2, 4, 6, 16])
    return b.elementwise("add", x, roll(b, roll(b, pixels, 1, 3), 2, 5))


def build_rotary(b, negated_half=1):
    x = b.input("x", [1, 3, "length", 8])
    halves = b.split(x, 3, 2)
    rotated = b.concat([b.elementwise("neg", halves[negated_half]), halves[1 - negated_half]], 3)
    sin, cos = (b.input(name, ["length", 8]) for name in ("sin", "cos"))
    return b.elementwise("add", b.elementwise("mul", x, cos), b.elementwise("mul", rotated, sin))


def build_grouped_queries(b):
    keys, values = (
        b.reshape(b.broadcast(b.unsqueeze(b.input(name, [2, 2, 7, 8]), [2]), [2, 2, 3, 7, 8]), [2, 6, 7, 8])
        for name in ("keys", "values")
    )
    queries, mask = b.input("x", [2, 6, "length", 8]), b.input("mask", ["length", 7])
    result = b.attention(queries, b.permute(keys, (0, 1, 3, 2)), values, mask, scale=0.05)
    return b.reshape(b.permute(result, (0, 2, 1, 3)), [0, 0, 48])


def build_layer_scale(b):
    x = b.input("x", [2, 8, 3, 5])
    projected = b.elementwise("add", b.matmul(b.permute(x, (0, 2, 3, 1)), create_weights(8, 8)), create_weights(8))
    scaled = b.elementwise("mul", b.permute(projected, (0, 3, 1, 2)), create_weights(8, 1, 1))
    return b.softmax(b.elementwise("add", scaled, x), [-1])


CASES = {
    "shifted windows": (
        build_shifted_windows,
        {"pad-identity", "merge-masks", "share-heads", "gather-rows", "indexed-rows"},
        ["LayerNorm", "IndexedMatMul", "Attention", "IndexedMatMul"],
    ),
    "rolled rows": (
        lambda b: b.elementwise("relu", roll(b, b.normalize(b.input("x", [2, 5, 12]), [-1]), 1, 2)),
        {"gather-rows"},
        ["LayerNorm", "GatherRows"],
    ),
    "merged patches": (
        lambda b: b.softmax(b.reshape(b.permute(b.input("x", ["n", 3, 2, 16]), (0, 2, 1, 3)), [0, 2, 48]), [-1]),
        set(),
        ["Reshape", "Softmax"],
    ),
    "rotary": (build_rotary, {"rotary"}, ["Mul"]),
    "grouped queries": (build_grouped_queries, {"share-heads"}, ["Attention"]),
    "layer scale": (build_layer_scale, {"hoist-over-permute"}, ["MatMul", "Softmax"]),
}


def compile_case(build, **options):
    builder = Builder()
    model = CompiledModel(builder.graph(y=build(builder)), **options)
    shapes = {
        name: tuple(size if isinstance(size, int) else 5 for size in type.shape)
        for name, type in model.plan.inputs.items()
    }
    return model, shapes


def list_applied_rules(plan):
    return {decision.rule for stage in plan.stages for decision in stage.decisions if decision.verdict == "yes"}


@pytest.mark.parametrize("device_kind", [None, pytest.param("gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("build", "expected_rules", "expected_ops"), CASES.values(), ids=CASES)
def test_rewrites_keep_the_result_and_remove_launches(build, expected_rules, expected_ops, device_kind):
    model, shapes = compile_case(build, target_device=get_device(device_kind))
    assert expected_rules <= list_applied_rules(model.plan)
    assert [node.op.title for node in model.graph if not node.is_free] == expected_ops
    assert not any("naive" in (node.kernel or "") for node in model.graph)
    model.assert_outputs_match(shapes)
    debugger = compile(model.plan.stages[0].graph, get_device(device_kind)).debug(model.generate_inputs(shapes))
    assert debugger.verify()["ok"]


@pytest.mark.slow
def test_values_are_written_into_the_cache_instead_of_being_merged_with_other_projections():
    def build_projections(b):
        x = b.input("x", [1, "length", 16])
        q, k, v = (
            b.permute(b.reshape(b.matmul(x, create_weights(16, 16) * scale), [0, 0, 2, 8]), (0, 2, 1, 3))
            for scale in (1, 2, 3)
        )
        return b.softmax(b.concat([b.elementwise("max", q, k), v], 2, format="ybfx"), [1])

    model, shapes = compile_case(build_projections, target_device=get_device("gpu"))
    assert "copy" not in {node.kernel for node in model.graph}
    model.assert_outputs_match(shapes)


def test_halves_in_another_order_are_not_a_rotary_embedding():
    model, _ = compile_case(lambda builder: build_rotary(builder, negated_half=0))
    assert "rotary" not in list_applied_rules(model.plan)


@pytest.mark.slow
def test_concats_of_a_growing_list_are_nested_and_in_place():
    builder = Builder()
    features = [builder.elementwise("neg", builder.input("x", [2, 4]))]
    for _ in range(4):
        joined = builder.concat(features, 1)
        features.append(builder.matmul(joined, create_weights(joined.type.shape[1], 4)))
    model = CompiledModel(
        builder.graph(y=builder.softmax(builder.concat(features, 1), [1])), target_device=get_device("gpu")
    )
    model.assert_outputs_match()
    assert [decision.rule for decision in model.get_decisions("nest-concats")] == ["nest-concats"] * 3
    assert all(node.is_free for node in model.graph if node.op.title == "Concat")
