"""A node is computed with the meaning that it has in its own opset, or is rejected."""

from contextlib import suppress

import numpy as np
import onnx
import pytest

from models.model_factories import ModelRunner, build_single_op_model, generate_floats, parse_model, run_onnxruntime
from models.opset_forms import FORMS, get_schema_versions
from stridescope.errors import ModelError
from stridescope.importers.onnx.ops import registry
from support import assert_outputs_equal

F = np.float32
# Every axis but the first has the same size, so that broadcasting along a wrong one still fits.
X = generate_floats(2, 3, 3, 3)
VECTOR = F([0.5, 2, 3])
PER_CHANNEL = VECTOR[:, None, None]
F16_NEAR_TIE = [np.float16([7.45]), np.float16(0.1)]  # The quotient is 74.51, and 74.5 in f16.
UNBOUNDED = F([-np.inf, -2, 2, np.inf])


def compute_softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def run_model(model, feed):
    return ModelRunner(model, "reference").run(**feed)


VERSIONED_CASES = {
    "PRelu-1 per channel": (build_single_op_model("PRelu", [X, VECTOR], opset=1), np.where(X < 0, X * PER_CHANNEL, X)),
    "PRelu-6 per channel": (build_single_op_model("PRelu", [X, VECTOR], opset=6), np.where(X < 0, X * PER_CHANNEL, X)),
    "PRelu-6 shared slope": (build_single_op_model("PRelu", [X, VECTOR[:1]], opset=6), np.where(X < 0, X / 2, X)),
    "PRelu-7 last axis": (build_single_op_model("PRelu", [X, VECTOR], opset=7), np.where(X < 0, X * VECTOR, X)),
    "Add-6 axis": (build_single_op_model("Add", [X, VECTOR], opset=6, broadcast=1, axis=1), X + PER_CHANNEL),
    "Sub-6 suffix": (build_single_op_model("Sub", [X, VECTOR], opset=6, broadcast=1), X - VECTOR),
    "Mul-1 two axes": (
        build_single_op_model("Mul", [X, X[0, 0]], opset=1, broadcast=1, axis=1),
        X * X[0, 0, :, :, None],
    ),
    "Less-1 axis": (build_single_op_model("Less", [X, VECTOR], opset=1, broadcast=1, axis=2), VECTOR[:, None] > X),
    "Pow-1 axis": (build_single_op_model("Pow", [abs(X), VECTOR], opset=6, broadcast=1, axis=1), abs(X) ** PER_CHANNEL),
    "Selu-1 defaults": (build_single_op_model("Selu", [F([-99])], opset=1, consumed_inputs=[0]), F([-1.6732 * 1.0507])),
    "Softmax-11 axes": (build_single_op_model("Softmax", [X], opset=11), compute_softmax(X, (1, 2, 3))),
    "Softmax-13 axis": (build_single_op_model("Softmax", [X], opset=13), compute_softmax(X, 3)),
    "Concat-1 default axis": (build_single_op_model("Concat", [X, -X], opset=1), np.concatenate([X, -X], 1)),
    "Reshape-1 attribute": (build_single_op_model("Reshape", [X], opset=1, shape=[0, -1]), X.reshape(2, -1)),
    "Cast-1 type name": (build_single_op_model("Cast", [VECTOR], opset=1, to="INT32"), np.int32([0, 2, 3])),
    "Tile-1": (build_single_op_model("Tile", [X, F(2), F(1)], opset=5), np.concatenate([X, X], 1)),
    "Pad-1": (build_single_op_model("Pad", [VECTOR], opset=1, paddings=[0, 1]), np.pad(VECTOR, (0, 1))),
    "Dropout-6 test mode": (build_single_op_model("Dropout", [X], opset=6, is_test=1, ratio=0.3), X),
    "OneHot-9 negative index": (build_single_op_model("OneHot", [np.int64([-1]), 2, F([0, 1])], opset=9), F([[0, 0]])),
    "OneHot-11 negative index": (
        build_single_op_model("OneHot", [np.int64([-1]), 2, F([0, 1])], opset=11),
        F([[0, 1]]),
    ),
    "QuantizeLinear-21 divides in f32": (
        build_single_op_model("QuantizeLinear", F16_NEAR_TIE, opset=21),
        np.uint8([75]),
    ),
    "QuantizeLinear-23 divides in f16": (
        build_single_op_model("QuantizeLinear", F16_NEAR_TIE, opset=23),
        np.uint8([74]),
    ),
    "Range-11 length": (
        build_single_op_model("Range", [np.array(0, F), F(0.3), F(0.1)], opset=11),
        F([0, 0.1, 0.2, 0.3]),
    ),
    "BatchNormalization-6 test mode": (
        build_single_op_model("BatchNormalization", [X, *[VECTOR] * 4], opset=6, is_test=1, epsilon=0.0),
        (X - PER_CHANNEL) * np.sqrt(PER_CHANNEL) + PER_CHANNEL,
    ),
    "BatchNormalization-7 per element": (
        build_single_op_model(
            "BatchNormalization", [X, X[0], X[1], X[0] * 0, X[0] * 0 + 4], opset=7, spatial=0, epsilon=0.0
        ),
        X * X[0] / 2 + X[1],
    ),
    "GroupNormalization-18 per group": (
        build_single_op_model(
            "GroupNormalization", [F([[[1], [3], [8], [4]]]), F([2, 3]), F([0, 1])], opset=18, num_groups=2
        ),
        F([[[-2], [2], [4], [-2]]]),
    ),
}
REJECTED_CASES = {
    "Dropout-6 training": (build_single_op_model("Dropout", [X], opset=6), "'is_test' = 0 selects training"),
    "BatchNormalization-6 training": (
        build_single_op_model("BatchNormalization", [X, *[VECTOR] * 4], outputs=5, opset=6),
        "training is not supported",
    ),
    "Add-7 axis": (build_single_op_model("Add", [X, VECTOR], opset=7, axis=1), "attribute 'axis' = 1 is not supported"),
    "unknown opset": (build_single_op_model("Relu", [X], opset=999), "its opset is 999"),
    "unknown opset of a function body": (build_single_op_model("Softsign", [X], opset=999), "its opset is 999"),
    "unknown mode": (
        build_single_op_model("Gelu", [X], approximate="sigmoid"),
        "'approximate' = 'sigmoid' is not one of",
    ),
}


@pytest.mark.parametrize(("case", "expected"), VERSIONED_CASES.values(), ids=VERSIONED_CASES)
def test_node_has_the_meaning_of_its_opset(case, expected):
    assert_outputs_equal(run_model(*case), {"y0": expected})


@pytest.mark.parametrize(("case", "message"), REJECTED_CASES.values(), ids=REJECTED_CASES)
def test_unimplemented_meaning_is_rejected(case, message):
    with pytest.raises(ModelError, match=message):
        run_model(*case)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("opset", [6, 13])
def test_clip_defaults_to_the_finite_limits_of_its_type(opset, dtype):
    limit = np.finfo(dtype).max
    clipped = run_model(*build_single_op_model("Clip", [UNBOUNDED.astype(dtype)], opset=opset))["y0"]
    np.testing.assert_array_equal(clipped, [-limit, -2, 2, limit])


def test_schema_version_after_the_checked_opset_is_rejected(monkeypatch):
    monkeypatch.setattr(registry, "LAST_CHECKED_OPSET", 20)
    # Sin has a version 22, and Exp does not.
    assert_outputs_equal(run_model(*build_single_op_model("Exp", [X], opset=22)), {"y0": np.exp(X)})
    with pytest.raises(ModelError, match="its definition changed in opset 22"):
        run_model(*build_single_op_model("Sin", [X], opset=22))


def test_function_and_its_subgraph_use_the_opset_of_the_function():
    model = parse_model("""
        g (float[2, 3, 3, 3] x, bool c) => (outer, direct, nested) {
            outer = Softmax(x)
            direct, nested = local.F(x, c)
        }
        <domain: "local", opset_import: ["": 11]>
        F (x, c) => (direct, nested) {
            direct = Softmax(x)
            nested = If(c) <then_branch = t () => (a) { a = Softmax(x) }, else_branch = e () => (b) { b = Neg(x) }>
        }""")
    flattened = compute_softmax(X, (1, 2, 3))
    expected = {"outer": compute_softmax(X, 3), "direct": flattened, "nested": flattened}
    assert_outputs_equal(run_model(model, {"x": X, "c": True}), expected)


def test_function_call_with_an_extra_input_is_rejected():
    model = parse_model("""
        g (float[3] x) => (y) { y = local.F(x, x) }
        <domain: "local", opset_import: ["": 21]> F (x) => (y) { y = Neg(x) }""")
    with pytest.raises(ModelError, match="passes 2 inputs to function 'F', which takes 1"):
        run_model(model, {"x": VECTOR})


@pytest.mark.parametrize(("ir_version", "axes"), [(2, (1, 2, 3)), (10, 3)])
def test_missing_opset_import(ir_version, axes):
    model, feed = build_single_op_model("Softmax", [X])
    model.ir_version = ir_version
    del model.opset_import[0]
    assert_outputs_equal(run_model(model, feed), {"y0": compute_softmax(X, axes)})


CHANGED_IN_NEXT_VERSION = {
    *("BatchNormalization-1", "BatchNormalization-6", "Cast-1", "Dropout-1", "Dropout-6", "Pad-1", "PRelu-1"),
    *("PRelu-6", "Reshape-1", "Selu-1", "Tile-1"),
}
"""ONNX Runtime has no kernel for these, and a later version is no oracle. The tables above cover them."""


def is_valid_node(model):
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, {"": model.opset_import[0].version}
    try:
        onnx.checker.check_node(model.graph.node[0], context)
    except onnx.checker.ValidationError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("op_type", FORMS)
def test_every_schema_version_agrees_with_onnx_runtime(op_type):
    """A version without a kernel in ONNX Runtime is compared with the nearest version that has one."""
    versions = [
        version for version in get_schema_versions(op_type) if f"{op_type}-{version}" not in CHANGED_IN_NEXT_VERSION
    ]
    compared_versions = set()
    for build_case in FORMS[op_type]:
        cases = {version: build_case(opset=version) for version in versions}
        expected = {}
        for version, case in cases.items():
            with suppress(Exception):  # ONNX Runtime's errors have no common base class.
                expected[version] = run_onnxruntime(*case)
        for version, (model, feed) in cases.items():
            if expected and is_valid_node(model):
                nearest_version = min(expected, key=lambda other, version=version: abs(other - version))
                assert_outputs_equal(run_model(model, feed), expected[nearest_version])
                compared_versions.add(version)
    assert compared_versions == {v for v in versions if not onnx.defs.get_schema(op_type, v).deprecated}
