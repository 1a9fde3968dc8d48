import numpy as np
import pytest

import stridescope
from debug.faults import save_onnx_text

CONSTANTS = {"five": np.float32(5), "root": np.float32(0.3), "one": np.float32(1), "weights": np.ones((64, 4), "f")}
BODIES = {
    "log": "y = Log(x)",
    "sqrt": "y = Sqrt(x)",
    "fractional power": "y = Pow(x, root)",
    "acos": "y = Acos(x)",
    "acosh": "y = Acosh(x)",
    "atanh": "y = Atanh(x)",
    "negated": "a = Neg(x) y = Log(a)",
    "shifted": "a = Sub(x, five) y = Log(a)",
    "shifted acos": "a = Sub(x, five) y = Acos(a)",
    "logit": "a = Sub(one, x) b = Div(x, a) y = Log(b)",
    "behind relu": "a = Relu(x) y = Log(a)",
    "behind a view": "a = Transpose(x) y = Sqrt(a)",
    "behind a sum": "a = ReduceSum(x) y = Log(a)",
    "behind a product": "a = MatMul(x, weights) y = Log(a)",
    "two domains": "a = Acosh(x) b = Asin(z) y = Add(a, b)",
    "difference": "a = Sub(x, z) y = Sqrt(a)",
    "cast integers": "a = Cast<to = 1>(n) y = Div(x, a)",
}


def create_debugger(tmp_path, body):
    text = f"domains (float[16, 64] x, float[16, 64] z, int32[16, 64] n) => (float[?, ?] y) {{ {body} }}"
    return stridescope.compile(save_onnx_text(tmp_path / "model.onnx", text, **CONSTANTS), "reference").debug()


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_generated_inputs_are_in_the_domain(tmp_path, body):
    assert np.isfinite(create_debugger(tmp_path, body).value("y")).all()


def test_integer_divisor_is_not_zero(tmp_path):
    assert create_debugger(tmp_path, "a = Cast<to = 6>(x) b = Div(a, n) y = Cast<to = 1>(b)").value("n").all()


def test_input_without_a_domain_keeps_both_signs(tmp_path):
    debugger = create_debugger(tmp_path, "a = Log(x) b = Abs(z) c = Sqrt(b) y = Add(a, c)")
    assert debugger.value("x").min() > 0 > debugger.value("z").min()
