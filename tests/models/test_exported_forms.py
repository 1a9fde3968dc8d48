"""Forms that old exporters and ONNX Runtime's tools write, compared with ONNX Runtime on the OpenCL device."""

import numpy as np
import pytest

from models.exported_cases import CASES, IMAGE, MS, TOKENS, UNFUSED_FORMS, UNTRANSPOSED_BNB4_CASE, VECTOR, F
from models.model_factories import (
    ModelRunner,
    build_single_op_model,
    generate_floats,
    generate_integers,
    parse_model,
    run_onnxruntime,
)
from models.single_node import assert_matches_onnxruntime, run_node
from stridescope.errors import ModelError
from support import assert_outputs_equal


@pytest.mark.parametrize("device_kind", ["reference", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("op", "inputs", "options"), CASES.values(), ids=CASES)
def test_op_matches_onnxruntime(op, inputs, options, device_kind):
    assert_matches_onnxruntime(op, inputs, device_kind=device_kind, **options)


RECURRENT_CASES = {
    "LSTM": (4, {
        "activations": ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Elu", "LeakyRelu"],
        "activation_alpha": [0.3, 1.5, 0.7, 0.2], "activation_beta": [0.4, 0.6], "input_forget": 1,
    }),
    "GRU": (3, {
        "activations": ["HardSigmoid", "Affine", "Sigmoid", "ThresholdedRelu"],
        "activation_alpha": [0.1, 0.5, 0.25], "activation_beta": [0.6, -0.1],
    }),
    "RNN": (1, {"activations": ["LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.5], "activation_beta": [0.0, 0.0]}),
}  # fmt: skip


@pytest.mark.parametrize("device_kind", ["reference", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", RECURRENT_CASES)
def test_recurrent_activations_take_parameters(op, device_kind):
    gate_count, attributes = RECURRENT_CASES[op]
    inputs = [TOKENS, generate_floats(2, 4 * gate_count, 8) / 2, generate_floats(2, 4 * gate_count, 4) / 2]
    assert_matches_onnxruntime(op, inputs, 2, device_kind, hidden_size=4, direction="bidirectional", **attributes)


def test_packed_attention_operands_equal_separate_ones():
    operands = [generate_floats(2, 3, 8, seed=seed) for seed in range(3)]
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in operands], 3)
    expected = run_onnxruntime(*build_single_op_model(f"{MS}MultiHeadAttention", operands, num_heads=2))
    for inputs in ([packed], [operands[0], packed[:, :, :, 1:]]):
        [result] = run_node(f"{MS}MultiHeadAttention", inputs, num_heads=2)
        assert_outputs_equal({"y0": result}, expected)


@pytest.mark.parametrize("device_kind", ["reference", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("fused", "unfused"), UNFUSED_FORMS.items(), ids=range(len(UNFUSED_FORMS)))
def test_op_without_a_cpu_kernel_matches_its_unfused_form(fused, unfused, device_kind):
    signature = "g (float[2, 3, 6, 8] x, float[8] v, float[8, 8] m) => (float[] y)"
    inputs = {"x": IMAGE, "v": VECTOR, "m": generate_floats(8, 8)}
    expected = run_onnxruntime(parse_model(f"{signature} {{ {unfused} }}"), inputs)
    assert_outputs_equal(ModelRunner(parse_model(f"{signature} {{ {fused} }}"), device_kind).run(**inputs), expected)


def test_untransposed_bnb4_weights_are_rejected():
    op, inputs, attributes = UNTRANSPOSED_BNB4_CASE
    with pytest.raises(ModelError, match="'transB' = 0"):
        run_node(op, inputs, **attributes)


def test_unused_outputs_need_no_implementation():
    parameters = [F([1, 2, 3])] * 4
    model, feed = build_single_op_model("BatchNormalization", [IMAGE, *parameters], 5, opset=6, is_test=1)
    with pytest.raises(ModelError, match="its output 1 has no kernel"):
        ModelRunner(model, "reference").run(**feed)
    del model.graph.output[1:]
    expected = run_onnxruntime(*build_single_op_model("BatchNormalization", [IMAGE, *parameters]))
    assert_outputs_equal(ModelRunner(model, "reference").run(**feed), expected)


def test_multinomial_follows_its_distribution():
    [samples] = run_node("Multinomial", [np.log(F([[0.1, 0.9], [0.5, 0.5]]))], sample_size=4000, seed=1.0)
    assert samples.dtype == np.int32
    np.testing.assert_allclose(samples.mean(1), [0.9, 0.5], atol=0.03)


@pytest.mark.parametrize(
    "size", ["size = Shape(other)", "found = NonZero(other) size = Shape<start = 1>(found)"], ids=["shape", "data"]
)
def test_reshape_copies_a_size_that_is_zero_at_run_time(size):
    runner = ModelRunner(parse_model(f"""g (float[N, 6] x, float[M] other) => (float[] y) <int64[1] rest = {{-1}}> {{
        {size} shape = Concat<axis = 0>(size, rest) y = Reshape(x, shape) }}"""), "reference")  # fmt: skip
    for length, expected_shape in ((3, (3, 4)), (0, (2, 6)), (4, (4, 3))):
        outputs = runner.assert_matches_oracle(x=generate_floats(2, 6), other=np.ones(length, F))
        assert outputs["y"].shape == expected_shape


@pytest.mark.parametrize(("start", "end", "step"), [(1, -1, 1), (-2, 0, -1)])
@pytest.mark.slow
def test_chained_slices_of_a_dynamic_axis_do_not_recurse(start, end, step):
    nodes = " ".join(f"x{index + 1} = Slice(x{index}, start, end, axis, step)" for index in range(150))
    constants = (
        f"int64[1] start = {{{start}}}, int64[1] end = {{{end}}}, int64[1] axis = {{0}}, int64[1] step = {{{step}}}"
    )
    text = f"g (float[N] x0) => (float[] x150, int64[] size) <{constants}> {{ {nodes} size = Shape(x150) }}"
    runner = ModelRunner(parse_model(text), "reference")
    for length in (700, 3):
        runner.assert_matches_oracle(x0=generate_floats(length))


@pytest.mark.parametrize("length", ["N", 70])
def test_repeat_interleave_of_torchscript(length):
    runner = ModelRunner(parse_model(f"""g (float[{length}] x, int64[{length}] repeats) => (float[] y)
        <int64[1] one = {{1}}, int64[1] flat = {{-1}}, bool proceed = {{1}}> {{
        count = Shape(repeats)
        ones = ConstantOfShape<value = int64[1] {{1}}>(count)
        repeat_items = SplitToSequence(repeats, ones)
        x_items = SplitToSequence(x, ones)
        empty = SequenceEmpty()
        items = Loop(count, proceed, empty) <body = b (int64[1] i, c, s) => (d, t) {{
            repeat = SequenceAt(repeat_items, i)
            item = SequenceAt(x_items, i)
            column = Unsqueeze(item, one)
            shape = Concat<axis = 0>(one, repeat)
            expanded = Expand(column, shape)
            row = Reshape(expanded, flat)
            t = SequenceInsert(s, row)
            d = Identity(c)
        }}>
        y = ConcatFromSequence<axis = 0>(items)
    }}"""), "reference")  # fmt: skip
    x, repeats = generate_floats(70), generate_integers(0, 4, 70)
    assert_outputs_equal(runner.run(x=x, repeats=repeats), {"y": x.repeat(repeats)})


@pytest.mark.slow
def test_rank_above_eight():
    runner = ModelRunner(parse_model("""g (float[2, 1, 3, 2, 1, 2, 2, 1, 2, 2, N] x) => (float[] y) {
        reversed = Transpose(x) weights = Softmax<axis = 2>(reversed) y = Concat<axis = 1>(reversed, weights)
    }"""))  # fmt: skip
    runner.assert_matches_oracle(x=generate_floats(2, 1, 3, 2, 1, 2, 2, 1, 2, 2, 3))
