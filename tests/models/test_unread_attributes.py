"""A node is rejected if its converter leaves an attribute, an input or a requested output unaccounted for."""

import numpy as np
import pytest

from models.model_factories import ModelRunner, build_single_op_model
from stridescope.errors import ModelError
from stridescope.importers.converter import Converter
from stridescope.importers.onnx.ops.registry import CONVERTERS, MICROSOFT_PREFIX, emit_onnx_op

X = np.float32([[-1, 2]])
BIAS = np.float32([3, 4])


def run_converter(monkeypatch, convert, inputs=(X,), outputs=1, op_type=MICROSOFT_PREFIX + "Probe", **attributes):
    monkeypatch.setitem(CONVERTERS, op_type, Converter(convert, "elementwise", (), defaults={"gain": 0.1}))
    model, feed = build_single_op_model(op_type, list(inputs), outputs, **attributes)
    return ModelRunner(model, "reference").run(**feed)["y0"]


def negate_first(emit, op, x, *rest):
    return emit.apply("neg", x)


def check_presence(emit, op, x, bias=None):
    return emit.apply("neg", x) if "gain" in op.attribute_values or (bias and bias.shape) else x


def copy_attributes(emit, op, x):
    return x * dict(op.attribute_values)["gain"]


def forward_to_leaky_relu(emit, op, *inputs):
    return emit_onnx_op(emit, "LeakyRelu", *inputs, **op.forward_attributes())


def compute_outer_outputs(emit, op, x):
    return [x, None, emit.apply("neg", x)]


def ignore_explicitly(emit, op, x, bias):
    op.ignore_attributes("gain", reason="test")
    op.ignore_inputs(bias, reason="test")
    return emit.apply("neg", x)


REJECTED_CASES = {
    "unknown attribute": (negate_first, {"mode": "fast"}, "attribute 'mode' = 'fast' is not supported"),
    "attribute with a falsy value": (negate_first, {"causal": 0}, "attribute 'causal' = 0 is"),
    "attribute off its default": (negate_first, {"gain": 0.5}, "attribute 'gain' = 0.5 is"),
    "attribute tested for presence": (check_presence, {"gain": 0.5}, "attribute 'gain' = 0.5 is"),
    "copied attributes": (copy_attributes, {"gain": 0.5}, "attribute 'gain' = 0.5 is"),
    "forwarded attribute": (forward_to_leaky_relu, {"beta": 2.0}, "attribute 'beta' = 2 is"),
    "unread input": (negate_first, {"inputs": [X, None, BIAS]}, r"input 2 of type f32 \[2\] = \[3, 4\] is not"),
    "input tested for presence": (check_presence, {"inputs": [X, BIAS]}, "input 1 of"),
    "input past the parameters": (check_presence, {"inputs": [X, None, BIAS]}, "input 2 of"),
    "forwarded input": (forward_to_leaky_relu, {"inputs": [X, BIAS]}, "input 1 of"),
    "output past the results": (negate_first, {"outputs": 2}, "output 1 has no kernel"),
    "output that is not computed": (compute_outer_outputs, {"outputs": 3}, "output 1 has no kernel"),
}
ACCEPTED_CASES = {
    "attribute at its default": (negate_first, {"gain": 0.1}, -X),
    "annotation": (negate_first, {"__source": "exporter"}, -X),
    "empty input": (negate_first, {"inputs": [X, np.float32([])]}, -X),
    "ignored explicitly": (ignore_explicitly, {"inputs": [X, BIAS], "gain": 0.5}, -X),
    "forwarded attribute": (forward_to_leaky_relu, {"alpha": 0.5}, [[-0.5, 2]]),
    "output that is not requested": (compute_outer_outputs, {"outputs": ["y0", "", "y2"]}, X),
}


@pytest.mark.parametrize(("convert", "arguments", "message"), REJECTED_CASES.values(), ids=REJECTED_CASES)
def test_unread_attribute_or_input_rejects_the_node(monkeypatch, convert, arguments, message):
    with pytest.raises(ModelError, match=f"probe_0.*{message}"):
        run_converter(monkeypatch, convert, **arguments)


@pytest.mark.parametrize(("convert", "arguments", "expected"), ACCEPTED_CASES.values(), ids=ACCEPTED_CASES)
def test_node_without_unread_values_runs(monkeypatch, convert, arguments, expected):
    np.testing.assert_array_equal(run_converter(monkeypatch, convert, **arguments), expected)


def test_same_tensor_is_tracked_per_input_index():
    model, feed = build_single_op_model("Exp", [X])
    model.graph.node[0].input.append("x0")
    with pytest.raises(ModelError, match=r"input 1 of type f32 \[1, 2\] is not supported"):
        ModelRunner(model, "reference").run(**feed)


@pytest.mark.parametrize(("opset", "is_default"), [(11, True), (13, False)])
def test_default_comes_from_the_schema_of_the_model_opset(monkeypatch, opset, is_default):
    monkeypatch.setitem(CONVERTERS, "Softmax", Converter(negate_first, "elementwise", ()))
    model, feed = build_single_op_model("Softmax", [X], opset=opset, axis=1)
    if is_default:
        np.testing.assert_array_equal(ModelRunner(model, "reference").run(**feed)["y0"], -X)
    else:
        with pytest.raises(ModelError, match="attribute 'axis' = 1 is not supported"):
            ModelRunner(model, "reference").run(**feed)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"), [([X], {"gain": 2.0}, "attribute 'gain' = 2"), ([X, BIAS], {}, "input 1 of")]
)
def test_function_body_rejects_what_its_schema_lacks(inputs, attributes, message):
    model, feed = build_single_op_model("Softsign", inputs, **attributes)
    with pytest.raises(ModelError, match=f"{message}.* is not defined in opset 21"):
        ModelRunner(model, "reference").run(**feed)
