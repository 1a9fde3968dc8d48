"""`verify` passes no wrong value, and fails no value that rounding explains."""

import json
from dataclasses import replace

import numpy as np
import pytest

import stridescope
from debug.faults import save_onnx_text
from debug.mutations import mutate_node, scale_all
from stridescope.debug.discontinuities import DiscontinuousTail
from stridescope.debug.error_metrics import compute_error
from stridescope.debug.simulation import _Candidate
from stridescope.ir.formula import Formula
from stridescope.runtime.reference import ReferenceExecutor
from stridescope.runtime.stepping import needs_kernel
from stridescope.tuning import TuningTrial, is_correct
from support import get_device


def create_floats(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def compile_text(tmp_path, text, constants, device="reference", **options):
    return stridescope.compile(save_onnx_text(tmp_path / "model.onnx", f"model {text}", **constants), device, **options)


def get_last_node(debugger):
    return [node.id for node in debugger.plan.graph if needs_kernel(node)][-1]


def compile_masked_logits(tmp_path, mask):
    text = "(float[32, 16] x) => (float[32, 64] y) { a = MatMul(x, w) y = Add(a, mask) }"
    return compile_text(tmp_path, text, {"w": create_floats(16, 64, seed=1), "mask": mask})


LARGE_VALUES = {
    "-1e4": -1e4,
    "-1e9": -1e9,
    "lowest": np.finfo(np.float32).min,
    "-inf": -np.inf,
    "outliers of every magnitude": -np.logspace(2, 12, 2048).reshape(32, 64),
}


@pytest.mark.parametrize("unmasked_count", [1, 1024])
@pytest.mark.parametrize("large_value", LARGE_VALUES.values(), ids=LARGE_VALUES)
def test_large_values_hide_no_error(tmp_path, large_value, unmasked_count):
    is_unmasked = np.arange(2048).reshape(32, 64) < unmasked_count
    model = compile_masked_logits(tmp_path, np.where(is_unmasked, 0, large_value).astype(np.float32))
    logits = model.run({"x": create_floats(32, 16)})["y"]
    debugger = model.debug()
    assert debugger.verify({"y": logits + np.float32(1e-5)})["ok"]
    assert debugger.verify({"y": logits * np.where(is_unmasked, 1.02, 1)})["cause"] == "oracle"

    def negate_logits(values):
        values[is_unmasked] *= -1

    with mutate_node(node := get_last_node(debugger), negate_logits):
        assert debugger.verify(runtime=False)["first_bad_node"] == node


def test_reported_error_ignores_masks():
    expected = np.concatenate([np.full(10_000, -1e9), [1, 2, 3]]).astype(np.float32)
    assert compute_error(np.where(expected > 0, -expected, expected), expected) > 1


@pytest.mark.parametrize(
    ("output_type", "body"), [("float", "y = Log(x)"), ("bool", "a = Log(x) y = Greater(a, x)")], ids=["NaN", "bool"]
)
def test_comparison_without_finite_values_is_inconclusive(tmp_path, output_type, body):
    model = compile_text(tmp_path, f"(float[8] x) => ({output_type}[8] y) {{ {body} }}", {})
    assert model.debug().verify(runtime=False)["ok"]
    debugger = model.debug({"x": -np.ones(8, np.float32)})
    verification = debugger.verify(runtime=False)
    assert (verification["ok"], verification["first_bad_node"], verification["cause"]) == (False, None, "not-finite")
    assert debugger.blame()["kind"] == "unknown"
    with pytest.raises(stridescope.StridescopeError, match="is inconclusive"):
        debugger.reduce(tmp_path / "small.onnx")


def test_shape_sequence_without_finite_values_fails(tmp_path):
    model = compile_text(tmp_path, "(float[n] x) => (float[n] y) { y = Log(x) }", {})
    runs = model.debug().shape_sequence([{"n": 4}, {"x": -np.ones(8, np.float32)}])
    assert [run["ok"] for run in runs] == [True, False]


DISCRETE_OUTPUTS = {
    "integer arithmetic": ("int64", "a = Cast<to = 7>(x) y = Add(a, a)"),
    "cast": ("int32", "a = MatMul(x, w) y = Cast<to = 6>(a)"),
    "comparison": ("bool", "a = MatMul(x, w) y = Greater(a, x)"),
    "argmax": ("int64", "a = MatMul(x, w) y = ArgMax<axis = 1>(a)"),
    "quantizer": ("uint8", "a = MatMul(x, w) y = QuantizeLinear(a, step, zero)"),
    "two quantizers": (
        "uint8",
        "a = MatMul(x, w) b = QuantizeLinear(a, step, zero) c = DequantizeLinear(b, step, zero) d = MatMul(c, w) "
        "y = QuantizeLinear(d, step, zero)",
    ),
}


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize(("output_type", "body"), DISCRETE_OUTPUTS.values(), ids=DISCRETE_OUTPUTS)
def test_discrete_outputs_are_compared_exactly(tmp_path, output_type, body, precision):
    constants = {"w": create_floats(8, 8, seed=1), "step": np.float32(0.25), "zero": np.uint8(128)}
    text = f"(float[1000, 8] x) => ({output_type}[1000, ?] y) {{ {body} }}"
    inputs = {"x": create_floats(1000, 8)}
    expected = compile_text(tmp_path, text, constants).run(inputs)["y"]
    debugger = compile_text(tmp_path, text, constants, precision=precision).debug(inputs)
    assert debugger.verify({"y": expected})["ok"]
    expected[[3, 400, 700, 999], 0] ^= True
    verification = debugger.verify({"y": expected})
    assert verification["cause"] == "oracle"
    assert f"4 of {expected.size:,} elements differ" in verification["reason"]


THRESHOLD_OPS = {
    "Round": ("float", "y = Round(a)", 2.5, 2, 3),
    "Floor": ("float", "y = Floor(a)", 3, 2, 3),
    "Cast": ("int32", "y = Cast<to = 6>(a)", 3, 2, 3),
    "Greater": ("bool", "y = Greater(a, three)", 3, False, True),
    "QuantizeLinear": ("uint8", "y = QuantizeLinear(a, three)", 7.5, 2, 3),
}


@pytest.mark.parametrize(
    ("output_type", "body", "threshold", "below", "above"), THRESHOLD_OPS.values(), ids=THRESHOLD_OPS
)
def test_flip_is_accepted_only_at_the_threshold(tmp_path, output_type, body, threshold, below, above):
    text = f"(float[2, 2] x) => ({output_type}[2, 1] y) {{ a = MatMul(x, w) {body} }}"
    model = compile_text(tmp_path, text, {"w": np.float32([[0.3], [0.7]]), "three": np.float32(3)})
    inputs = {"x": np.float32([[threshold, threshold], [threshold - 0.001, threshold - 0.001]])}
    debugger = model.debug(inputs)

    def is_accepted(*values):
        return debugger.verify({"y": np.array(values)[:, None]})["ok"]

    assert is_accepted(below, below) and is_accepted(above, below)
    assert not is_accepted(below, above)
    assert output_type == "bool" or not (is_accepted(above + 1, below) or is_accepted(below - 1, below))


@pytest.mark.parametrize(("row", "value", "is_accepted"), [(0, 2, True), (0, 3, True), (0, 4, False), (1, 3, False)])
def test_fused_flip_is_accepted_only_at_the_threshold(tmp_path, row, value, is_accepted):
    text = "(float[2, 2] x) => (float[2, 1] y) { a = MatMul(x, w) y = Round(a) }"
    model = compile_text(tmp_path, text, {"w": np.float32([[0.3], [0.7]])})
    debugger = model.debug({"x": np.float32([[2.5, 2.5], [2.499, 2.499]])})
    node = get_last_node(debugger)
    assert debugger.plan.graph[node].epilogue
    with mutate_node(node, lambda values: values.put(row, value)):
        assert debugger.verify(runtime=False)["first_bad_node"] == (None if is_accepted else node)


def test_argmax_may_select_only_a_tied_index(tmp_path):
    text = "(float[1, 2] x) => (int64[1, 1] y) { a = MatMul(x, w) y = ArgMax<axis = 1>(a) }"
    model = compile_text(tmp_path, text, {"w": np.float32([[0.3, 0.1, 0.7], [0.7, 0.1, 0.3]])})
    debugger = model.debug({"x": np.float32([[1.1, 1.1]])})
    assert [debugger.verify({"y": np.array([[index]])})["ok"] for index in range(3)] == [True, False, True]


def test_convolution_before_a_quantizer_verifies(tmp_path):
    text = """(float[1, 32, 32, 32] x) => (float[1, 32, 30, 30] y, int8[1, 32, 30, 30] z) {
        a = Conv(x, w) y = Round(a) z = QuantizeLinear(a, step, zero) }"""
    weights, x = create_floats(32, 32, 3, 3, seed=1, scale=300), create_floats(1, 32, 32, 32)
    constants = {"w": weights, "step": np.float32(150), "zero": np.int8(0)}
    debugger = compile_text(tmp_path, text, constants, get_device()).debug({"x": x})
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (2, 3))
    sums = np.einsum("nchwij,ocij->nohw", windows, weights, optimize=True)
    verification = debugger.verify({"y": np.rint(sums), "z": np.rint(sums / 150).clip(-128, 127)})
    assert (debugger.value("y") != np.rint(sums)).any()
    assert verification["ok"], verification["reason"]


def compile_layers(tmp_path, **options):
    text = "(float[n, 32] x) => (float[n, 32] y) { a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) y = MatMul(c, u) }"
    return compile_text(
        tmp_path, text, {"u": create_floats(32, 32, seed=1, scale=0.2), "v": create_floats(32, 32)}, **options
    )


def test_f16_output_tolerance_follows_from_rounding(tmp_path):
    inputs = {"x": create_floats(16, 32, seed=2)}
    expected = compile_layers(tmp_path).run(inputs)["y"]
    debugger = compile_layers(tmp_path, precision="f16").debug(inputs)
    assert debugger.verify({"y": expected})["ok"]
    assert debugger.verify({"y": expected * 1.01})["cause"] == "oracle"
    expected[3, 5] *= 1.1
    assert debugger.verify({"y": expected})["cause"] == "oracle"


def test_shape_sequence_detects_a_small_fault_in_f16(tmp_path, monkeypatch):
    debugger = compile_layers(tmp_path, precision="f16").debug()
    assert debugger.shape_sequence([{"n": 8}])[0]["ok"]
    run = ReferenceExecutor.run
    monkeypatch.setattr(ReferenceExecutor, "run", lambda *args: {"y": run(*args)["y"] * np.float32(1.01)})
    assert not debugger.shape_sequence([{"n": 8}])[0]["ok"]


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_small_rewrite_fault_is_identified(tmp_path, monkeypatch, precision):
    remap_operands = Formula.remap_operands
    monkeypatch.setattr(
        Formula, "remap_operands", lambda self, names, operands: remap_operands(self, names[:1] * len(names), operands)
    )
    text = "(float[8, 8] x) => (float[8, 8] y) { a = MatMul(x, w) b = Min(a, limit) y = MatMul(b, w) }"
    weights, x = create_floats(8, 8, seed=1), create_floats(8, 8)
    constants = {"w": weights, "limit": (x @ weights).max() * np.float32(0.997)}
    verification = compile_text(tmp_path, text, constants, precision=precision).debug({"x": x}).verify(runtime=False)
    assert (verification["first_bad_node"], verification["cause"]) == ("matmul_0", "rewrite")


def test_blame_detects_a_small_fault_in_f16(tmp_path):
    debugger = compile_layers(tmp_path, precision="f16").debug()
    with mutate_node("matmul_2", scale_all(1.005)):
        assert debugger.blame()["node"] == "matmul_2"
        assert not debugger.what_if()[1]["verification"]["ok"]


@pytest.mark.parametrize(("output_type", "body"), [("float", "y = Neg(c)"), ("int64", "y = ArgMax(c)")])
def test_underflow_that_dominates_the_output_is_drift(tmp_path, output_type, body):
    text = f"(float[8, 8] x) => ({output_type}[?, 8] y) {{ a = MatMul(x, u) b = MatMul(a, u) c = MatMul(b, v) {body} }}"
    constants = {"u": create_floats(8, 8, scale=2e-5), "v": create_floats(8, 8, scale=1e4)}
    verification = compile_text(tmp_path, text, constants, precision="f16").debug().verify(runtime=False)
    assert verification["cause"] == "drift"
    json.dumps(verification, allow_nan=False)


def test_tuning_drops_a_round_with_a_fault_behind_a_mask(tmp_path):
    is_unmasked = np.arange(2048).reshape(32, 64) < 8
    model = compile_masked_logits(tmp_path, np.where(is_unmasked, 0, -1e9).astype(np.float32))
    inputs = {"x": create_floats(32, 16)}
    debugger, logits = model.debug(inputs), model.run(inputs)["y"]
    baseline = TuningTrial(debugger.plan, 1, {"y": logits}, {})
    assert is_correct(replace(baseline, outputs={"y": np.nextafter(logits, 0)}), baseline, inputs)
    wrong = replace(baseline, outputs={"y": np.where(is_unmasked, -logits, logits)})
    assert not is_correct(wrong, baseline, inputs)
    with mutate_node(get_last_node(debugger), lambda values: np.copyto(values, wrong.outputs["y"])):
        assert not is_correct(wrong, baseline, inputs)


@pytest.mark.parametrize(
    ("late_flip_count", "flip_count", "step", "is_accepted"),
    [(2, 2, 1, True), (2, 3, 1, False), (2, 1, 7, False), (0, 1, 1, False)],
)
def test_unsampled_flips_are_accepted_only_while_samples_find_new_ones(late_flip_count, flip_count, step, is_accepted):
    indices = np.arange(10_000)
    expected, tail = np.full(indices.shape, 100, np.float32), DiscontinuousTail([], [])
    actual = expected + np.float32(step) * (indices < flip_count)
    candidate = _Candidate(actual, expected, 1e-3, is_continuous=False, is_oracle=True)
    candidate.add_sample(expected + (indices >= 9000), tail, is_late=False)
    candidate.add_sample(expected + (indices >= 9000 - late_flip_count), tail, is_late=True)
    assert (candidate.find_mismatch() is None) == is_accepted


def test_flips_that_cascade_through_quantized_residual_layers_verify(tmp_path):
    layer = """q{0}, s{0}, z{0} = DynamicQuantizeLinear(h{0}) p{0} = MatMulInteger(q{0}, w, z{0})
        f{0} = Cast<to = 1>(p{0}) g{0} = Mul(f{0}, s{0}) k{0} = Mul(g{0}, step) r{0} = Add(k{0}, h{0})
        m{0} = ReduceMean(r{0}, last) c{0} = Sub(r{0}, m{0}) e{0} = Mul(c{0}, c{0}) v{0} = ReduceMean(e{0}, last)
        d{0} = Sqrt(v{0}) h{1} = Div(c{0}, d{0}) """
    body = "".join(layer.format(index, index + 1) for index in range(6))
    constants = {"w": create_floats(64, 64, scale=30).astype(np.int8), "step": np.float32(0.01), "last": [-1]}
    text = f"(float[512, 64] x) => (float[512, 64] h6) {{ h0 = MatMul(x, u) {body} }}"
    weights, x = create_floats(64, 64, seed=1), create_floats(512, 64, seed=2)
    model = compile_text(tmp_path, text, constants | {"u": weights})
    actual, debugger = model.run({"x": x})["h6"], model.debug({"x": x})

    def run_perturbed(seed):
        # A few ulps stand for another engine's rounding. Whether they flip a value depends on the CPU's BLAS.
        return model.run({"x": x * (1 + create_floats(*x.shape, seed=seed, scale=3e-7))})["h6"]

    expected = next(output for output in map(run_perturbed, range(32)) if np.abs(output - actual).max() > 0.02)
    verification = debugger.verify({"h6": expected})
    assert verification["ok"] and verification["outputs"][0]["oracle_error"] > 0.01, verification["reason"]
    assert debugger.verify({"h6": expected * 1.1})["cause"] == "oracle"


def test_fused_f16_model_verifies(tmp_path):
    text = """(float16[8, 128, 32] q, float16[8, 32, 128] k, float16[8, 128, 32] v) => (float16[8, 128, 32] y) {
        s = MatMul(q, k) t = Mul(s, scale) p = Softmax(t) a = MatMul(p, v) y = Tanh(a) }"""
    inputs = {name: create_floats(8, 128, 32, seed=seed).astype(np.float16) for seed, name in enumerate("qkv")}
    inputs |= {"k": inputs["k"].reshape(8, 32, 128), "v": inputs["v"] + 2}
    debugger = compile_text(tmp_path, text, {"scale": np.float16(0.05)}).debug(inputs)
    verification = debugger.verify(runtime=False)
    assert "Attention" in [node.op.title for node in debugger.plan.graph]
    assert verification["ok"], verification["reason"]
