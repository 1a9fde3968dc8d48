"""Quantized networks, as ONNX Runtime's quantizer writes them."""

from importlib import import_module

import onnx
import pytest

from benchmarks.models_quantized import measure_quantization_error
from models.model_factories import ModelRunner, generate_floats, parse_model
from stridescope.ops.winograd import WinogradConv
from support import import_onnxruntime

pytestmark = pytest.mark.slow
INPUTS = {"x": generate_floats(1, 3, 24, 24)}


def build_conv_model():
    """The inner convolutions are large enough for Winograd's method."""
    model = parse_model(
        """g (float[1, 3, 24, 24] x) => (float[1, 4, 24, 24] y) {
            wide = Conv(x, w0)  a = Conv <pads = [1, 1, 1, 1]> (wide, w1)  gate = Sigmoid(a)  b = Mul(a, gate)
            c = Conv <pads = [1, 1, 1, 1]> (b, w2)  d = Add(b, c)  y = Conv(d, w3)
        }"""
    )
    for index, shape in enumerate([(48, 3, 1, 1), (16, 48, 3, 3), (16, 16, 3, 3), (4, 16, 1, 1)]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(generate_floats(*shape) / shape[1], f"w{index}"))
    return model


class CalibrationReader:
    def __init__(self):
        self.remaining_inputs = [INPUTS]

    def get_next(self):
        return self.remaining_inputs.pop() if self.remaining_inputs else None


def quantize_model(form, directory):
    import_onnxruntime()
    quantization = import_module("onnxruntime.quantization")
    # With signed weights, the oracle's sums saturate on some processors.
    path, unsigned = directory / "model.onnx", quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(build_conv_model(), path, weight_type=unsigned)
    else:
        format = quantization.QuantFormat[form]
        quantization.quantize_static(
            build_conv_model(), path, CalibrationReader(), format, activation_type=unsigned, weight_type=unsigned
        )
    return onnx.load(path)


@pytest.mark.parametrize("form", ["dynamic", "QOperator", "QDQ"])
def test_few_values_round_to_an_adjacent_level(form, tmp_path):
    metrics = measure_quantization_error(quantize_model(form, tmp_path), INPUTS, "cpu")
    assert metrics["error_with_oracle_tensors"] < 1e-6 and metrics["max_level_difference"] <= 1
    assert metrics["mismatch_count"] < 1e-3 * metrics["quantized_value_count"]


def test_integer_convolutions_are_exact_where_floats_would_use_winograd(tmp_path):
    float_runner, model = ModelRunner(build_conv_model(), "cpu"), quantize_model("QOperator", tmp_path)
    assert float_runner.compiler.get_plan({}).graph.find_nodes(WinogradConv)
    assert not ModelRunner(model, "cpu").compiler.get_plan({}).graph.find_nodes(WinogradConv)
    assert measure_quantization_error(model, INPUTS, "cpu")["error"] == 0
