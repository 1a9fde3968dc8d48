"""The decisions of pass_ pass on small graphs. Each case also checks that the outputs are unchanged."""

import math

import numpy as np
import pytest

from stridescope import Builder
from stridescope.errors import ModelError
from stridescope.options import POLICIES
from stridescope.passes.pipeline import PASSES
from stridescope.runtime.device import REFERENCE
from support import CompiledModel, get_device


def make_weights(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) / 3


def build_layer_norm(b, x, centered=None, axis=-1):
    y = b.elementwise("sub", x, b.reduce(x, "mean", [axis])) if centered is None else centered
    variance = b.reduce(b.elementwise("square", y), "mean", [-1])
    return b.elementwise("div", y, b.elementwise("sqrt", b.elementwise("add", variance, 1e-5)))


def build_gelu(b, x, half=0.5):
    gate = b.elementwise("add", b.elementwise("erf", b.elementwise("div", x, math.sqrt(2))), 1)
    return b.elementwise("mul", b.elementwise("mul", x, gate), half)


def build_gelu_tanh(b, x):
    inner = b.elementwise("add", x, b.elementwise("mul", b.elementwise("cube", x), 0.044715))
    gate = b.elementwise("add", b.elementwise("tanh", b.elementwise("mul", inner, math.sqrt(2 / math.pi))), 1)
    return b.elementwise("mul", b.elementwise("mul", x, 0.5), gate)


def build_attention(b, x, exposes_weights=False):
    scores = b.elementwise("add", b.elementwise("div", b.matmul(x, b.permute(x, (0, 1, 3, 2))), 16), make_weights(5, 5))
    probabilities = b.softmax(scores, [-1])
    result = b.matmul(probabilities, x)
    return b.concat([result, probabilities], 3) if exposes_weights else result


def build_batch_norm(b, x):
    result = b.elementwise("add", b.conv(x, make_weights(4, 16, 3, 3), pad=1), make_weights(4, 1, 1))
    return b.elementwise("add", b.elementwise("mul", result, make_weights(1, 4, 1, 1)), make_weights(4, 1, 1))


def build_two_convolutions(b, x):
    return b.conv(b.conv(x, make_weights(40, 16, 3, 3), pad=1), make_weights(24, 40, 1, 1))


def build_shared_conv(b, x):
    y = b.conv(x, make_weights(16, 16, 1, 1))
    return b.concat([b.elementwise("relu", y), y], 0)


def build_three_matmuls(b, x):
    q, k, v = (b.elementwise("add", b.matmul(x, make_weights(8, 8) + n), make_weights(8) * n) for n in range(1, 4))
    return b.elementwise("mul", b.softmax(q, [-1]), b.elementwise("max", b.softmax(k, [-1]), b.softmax(v, [1])))


def build_transposed_matmul(b, x):
    rows = b.reshape(b.softmax(x, [-1]), [-1, 8])
    return b.matmul(rows, b.permute(rows, (1, 0)))


def build_input_with_later_use(b, x):
    y = b.softmax(x, [-1])
    return b.matmul(b.elementwise("neg", y), b.permute(y, (0, 1, 3, 2)))


DECISION_CASES = {
    "layer norm": (build_layer_norm, "layer-norm", "yes"),
    "rms norm": (lambda b, x: build_layer_norm(b, x, x), "rms-norm", "yes"),
    "mean over another axis": (lambda b, x: build_layer_norm(b, x, axis=1), "layer-norm", None),
    "gelu": (build_gelu, "gelu", "yes"),
    "gelu by tanh": (build_gelu_tanh, "gelu", "yes"),
    "nearly gelu": (lambda b, x: build_gelu(b, x, 0.501), "gelu", None),
    "silu": (lambda b, x: b.elementwise("mul", b.elementwise("sigmoid", x), x), "silu", "yes"),
    "attention": (build_attention, "attention", "yes"),
    "attention whose weights are read": (lambda b, x: build_attention(b, x, True), "attention", "no"),
    "batch norm": (build_batch_norm, "fold-per-channel", "yes"),
    "bias": (build_batch_norm, "fuse-epilogue", "yes"),
    "shared result": (build_shared_conv, "fuse-shared", "no"),
    "constants": (lambda b, x: b.matmul(x, b.permute(b.constant(make_weights(3, 8)), (1, 0))), "constant", "yes"),
    "shapes": (lambda b, x: b.reshape(x, b.crop(b.shape_of(x), [0], [4])), "shape-arithmetic", "yes"),
    "dead": (lambda b, x: [b.softmax(x, [1]), b.softmax(x, [2])][0], "dead", "yes"),
    "duplicate": (lambda b, x: b.elementwise("add", b.softmax(x, [1]), b.softmax(x, [1])), "duplicate", "yes"),
    "hoist": (lambda b, x: b.elementwise("relu", b.reshape(b.softmax(x, [1]), [0, -1])), "hoist-over-reshape", "yes"),
    "sibling matmuls": (build_three_matmuls, "merge-products", "yes"),
    "reorder kept": (build_two_convolutions, "reorder-needed", "no"),
    "format": (build_two_convolutions, "format-cheapest", "yes"),
    "winograd": (build_two_convolutions, "winograd", "yes"),
    "format of the following permute": (
        lambda b, x: b.permute(b.softmax(x, [3]), (0, 2, 1, 3)),
        "format-anticipates-permute",
        "yes",
    ),
    "no halo": (build_batch_norm, "halo-not-used", "no"),
    "overwrite": (lambda b, x: b.elementwise("add", *[b.softmax(x, [1])] * 2), "overwrite-dead-input", "yes"),
    "no overwrite": (build_input_with_later_use, "overwrite-still-needed", "no"),
    "faster on a copy": (build_transposed_matmul, "view-slows-reader", "no"),
}


def compile_case(build, policy="best", target_device=None, disabled_passes=()):
    b = Builder()
    return CompiledModel(b.graph(y=build(b, b.input("x", ["n", 16, 5, 8]))), policy, target_device, disabled_passes)


def collect_verdicts(model, rule_id):
    return {decision.verdict for stage in model.plan.stages for decision in stage.decisions if decision.rule == rule_id}


@pytest.mark.parametrize(("build", "rule_id", "expected_verdict"), DECISION_CASES.values(), ids=DECISION_CASES.keys())
def test_decisions(build, rule_id, expected_verdict):
    target_device = get_device({"merge-products": "gpu", "view-slows-reader": "cpu", "winograd": "cpu"}.get(rule_id))
    model = compile_case(
        build,
        target_device=target_device,
        disabled_passes=["fuse-epilogues"] if rule_id == "overwrite-dead-input" else [],
    )
    assert collect_verdicts(model, rule_id) == ({expected_verdict} - {None})
    model.assert_outputs_match({"x": (2, 16, 5, 8)})


@pytest.mark.parametrize("kernels", [None, "gpu"])
@pytest.mark.parametrize("by_mask", [False, True], ids=["as PyTorch", "as ONNX"])
def test_attention_that_zeroes_wholly_masked_rows_is_fused(by_mask, kernels):
    b = Builder()
    x, mask = b.input("x", [2, "n", 32]), b.input("mask", ["n", "n"])
    probabilities = b.softmax(b.elementwise("add", b.matmul(x, b.permute(x, (0, 2, 1))), mask), [-1])
    if by_mask:
        condition = b.elementwise("equal", b.reduce(mask, "max", [1]), -math.inf)
    else:
        condition = b.elementwise("not", b.elementwise("equal", probabilities, probabilities))
    model = CompiledModel(
        b.graph(y=b.matmul(b.elementwise("where", condition, 0, probabilities), x)), target_device=get_device(kernels)
    )
    assert collect_verdicts(model, "attention") == {"yes"}
    # Unscaled scores of larger inputs would be in the hundreds, where softmax magnifies their last bit.
    x = np.random.default_rng(0).standard_normal((2, 5, 32), np.float32)
    model.assert_outputs_match({"x": x, "mask": np.where(np.tri(5, k=-1), 0, -np.inf).astype(np.float32)})


def test_attention_is_matched_through_inverse_reshapes():
    b = Builder()
    x = b.input("x", [6, 5, 8])
    probabilities = b.softmax(b.elementwise("div", b.matmul(x, b.permute(x, (0, 2, 1))), 64), [-1])
    model = CompiledModel(b.graph(y=b.matmul(b.reshape(b.reshape(probabilities, [2, 3, 5, 5]), [6, 5, 5]), x)))
    assert collect_verdicts(model, "attention") == {"yes"}
    model.assert_outputs_match()


def build_mixed_graph(b, x):
    y = build_gelu(b, build_batch_norm(b, x))
    return build_attention(b, build_layer_norm(b, b.concat([*b.split(y, 1, 2), b.elementwise("neg", y)], 1)))


@pytest.mark.parametrize("name", [pass_.name for pass_ in PASSES if not pass_.required_reason])
@pytest.mark.slow
def test_any_optional_pass_can_be_disabled(name):
    model = compile_case(build_mixed_graph, disabled_passes=[name])
    assert model.get_decisions(name) == ()
    model.assert_outputs_match({"x": (2, 16, 5, 8)})


@pytest.mark.parametrize("policy", POLICIES)
def test_passes_run_and_host_nodes_are_reported_without_a_device(policy):
    model = compile_case(build_mixed_graph, policy, REFERENCE)
    model.assert_outputs_match({"x": (1, 16, 5, 8)})
    run_record = model.create_run_record({"x": (1, 16, 5, 8)})
    assert run_record["summary"]["host_nodes"] > 0 == run_record["summary"]["kernel_launches"]


def test_openvino_policy_halos_are_zero_at_every_shape():
    b = Builder()
    y = b.conv(b.input("x", [1, 4, 5, 5]), make_weights(4, 4, 3, 3), pad=1, name="first")
    other = b.elementwise("exp", b.input("other", ["n"]), lower=[2], name="haloed")
    model = CompiledModel(
        b.graph(y=b.conv(y, make_weights(4, 4, 3, 3), pad=1), z=b.softmax(other, [0])),
        "openvino",
        poison_unused_memory=False,
    )
    assert (model.graph["first"].layout.halo_lower, model.graph["x.reorder"].layout.halo_upper) == ((0, 0, 1, 1),) * 2
    for n in (3000, 1, 700):
        model.assert_outputs_match({"other": (n,)}, seed=n)


def test_builder_rejects_an_op_without_tensor_operands():
    with pytest.raises(ModelError, match="operands must include a Tensor"):
        Builder().elementwise("add", 1, 2)
    with pytest.raises(ModelError, match="parts is empty"):
        Builder().concat([], 0)


def test_snapshots_share_unchanged_nodes_and_plans_are_deterministic():
    first, second = compile_case(build_mixed_graph), compile_case(build_mixed_graph)
    assert first.plan.get_graph_after("lower")["x"] is first.plan.get_graph_after("fuse-epilogues")["x"]
    assert [stage.decisions for stage in first.plan.stages] == [stage.decisions for stage in second.plan.stages]
