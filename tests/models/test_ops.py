"""Lowerings and kernels against ONNX Runtime, in forms that the standard's node tests leave out."""
# ruff: noqa: E501

import numpy as np
import pytest

from models.model_factories import ModelRunner, build_single_op_model, generate_floats, generate_integers, parse_model
from stridescope.errors import InputError, ModelError
from stridescope.ops.host import HostCall

F, MS = np.float32, "com.microsoft."
IMAGE = generate_floats(2, 4, 7, 6)


def generate_bytes(*shape, dtype=np.uint8):
    # With larger values, ONNX Runtime's intermediate sums saturate on some processors.
    return generate_integers(0 if dtype == np.uint8 else -60, 120 if dtype == np.uint8 else 60, *shape, dtype=dtype)


def build_recurrent_case(op, gate_count, *extra_inputs, **attributes):
    parameters = [
        generate_floats(2, gate_count * 9, 5) / 3,
        generate_floats(2, gate_count * 9, 9) / 3,
        generate_floats(2, gate_count * 18),
    ]
    inputs = [generate_floats(6, 3, 5), *parameters, np.int32([6, 2, 4]), generate_floats(2, 3, 9), *extra_inputs]
    return build_single_op_model(
        op, inputs, 3 if op == "LSTM" else 2, dynamic=[0], hidden_size=9, direction="bidirectional", **attributes
    )


def build_resize_case(scales, opset=19, **attributes):
    return build_single_op_model("Resize", [IMAGE, None, F([1, 1, *scales])], opset=opset, dynamic=[2, 3], **attributes)


def build_gqa_case(row_count, past_length, **attributes):
    cache = [generate_floats(1, 2, past_length, 16, seed=seed) for seed in (1, 2)]
    lengths = [np.int32([past_length + row_count - 1]), np.int32(past_length + row_count)]
    inputs = [
        generate_floats(1, row_count, 64),
        generate_floats(1, row_count, 32),
        generate_floats(1, row_count, 32, seed=1),
        *cache,
        *lengths,
    ]
    if attributes.get("do_rotary"):
        inputs += [generate_floats(16, 8), generate_floats(16, 8, seed=1)]
    return build_single_op_model(MS + "GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **attributes)


KERNEL_CASES = {
    "cumsum": build_single_op_model("CumSum", [IMAGE, np.int64(2)], dynamic=[2], exclusive=1, reverse=1),
    "exact cumsum": build_single_op_model("CumSum", [generate_integers(2**55, 2**56, 3, 9), np.int64(1)]),
    "top-k with ties": build_single_op_model("TopK", [generate_integers(0, 9, 3, 70, 2).astype(F), [23]], 2, dynamic=[1], axis=1),
    "smallest k": build_single_op_model("TopK", [generate_integers(-(2**60), 2**60, 70, 40), [40]], 2, largest=0),
    "argmax of the last index": build_single_op_model("ArgMax", [generate_integers(0, 3, 5, 33).astype(F)], axis=1, select_last_index=1),
    "gather elements": build_single_op_model("GatherElements", [IMAGE, generate_integers(-7, 7, 2, 3, 9, 6)], axis=2),
    "scatter sums": build_single_op_model("ScatterElements", [IMAGE, generate_integers(-7, 7, 2, 3, 20, 6), generate_floats(2, 3, 20, 6)], axis=2, reduction="add"),
    "scatter slices": build_single_op_model("ScatterND", [IMAGE, [[1, -1], [0, 2]], generate_floats(2, 7, 6)], dynamic=[1]),
    "scatter nothing": build_single_op_model("ScatterND", [IMAGE, np.zeros((0, 2), np.int64), generate_floats(0, 7, 6)]),
    "log softmax": build_single_op_model("LogSoftmax", [generate_floats(3, 37) * 9], dynamic=[1]),
    "lstm": build_recurrent_case("LSTM", 4, generate_floats(2, 3, 9, seed=1), generate_floats(2, 27)),
    "gru": build_recurrent_case("GRU", 3),
    "gru with linear_before_reset": build_recurrent_case("GRU", 3, linear_before_reset=1, clip=0.9),
    "rnn": build_recurrent_case("RNN", 1, activations=["Relu", "Tanh"]),
    "floored remainder": build_single_op_model("Mod", [generate_integers(-50, 50, 4, 9), generate_integers(1, 9, 9) * [1, -1, 1, -1, 1, -1, 1, -1, 1]]),
    "rounding": build_single_op_model("Round", [np.arange(-9, 9, dtype=F) / 2]),
    "long integer matmul": build_single_op_model("MatMulInteger", [np.full((3, 1200), 255, np.uint8), 255 - generate_bytes(1200, 5) % 3]),
}  # fmt: skip

LOWERING_CASES = {
    "lstm without peepholes": build_recurrent_case("LSTM", 4, generate_floats(2, 3, 9, seed=1)),
    "transposed conv": build_single_op_model("ConvTranspose", [IMAGE, generate_floats(4, 3, 3, 4), generate_floats(6)], dynamic=[0, 2], group=2, strides=[2, 3], pads=[1, 0, 1, 2], output_padding=[1, 0]),
    "transposed conv, dilated": build_single_op_model("ConvTranspose", [generate_floats(1, 2, 9), generate_floats(2, 3, 3)], strides=[2], dilations=[3]),
    "transposed conv, 3-D": build_single_op_model("ConvTranspose", [generate_floats(1, 2, 3, 4, 2), generate_floats(2, 3, 2, 3, 1)], strides=[2, 2, 2]),
    "transposed conv, same": build_single_op_model("ConvTranspose", [IMAGE, generate_floats(4, 2, 3, 3)], strides=[2, 2], auto_pad="SAME_LOWER"),
    "average past the edge": build_single_op_model("AveragePool", [IMAGE], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1),
    "indices of maxima": build_single_op_model("MaxPool", [np.rint(IMAGE) - 2], 2, dynamic=[2], kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], ceil_mode=1),
    "indices of maxima, by columns": build_single_op_model("MaxPool", [IMAGE], 2, kernel_shape=[2, 2], dilations=[2, 1], storage_order=1),
    "unpooling": build_single_op_model("MaxUnpool", [generate_floats(1, 2, 2), [[[1, 2], [4, 7]]]], kernel_shape=[2], strides=[2]),
    "cubic": build_resize_case([1.5, 2], mode="cubic"),
    "antialiased": build_resize_case([0.4, 0.5], mode="linear", antialias=1),
    "scale that f32 rounds": build_single_op_model("Resize", [generate_floats(1, 1, 10, 20), None, F([1, 1, 0.7, 0.35])], dynamic=[2, 3]),
    "old downscaling": build_single_op_model("Resize", [IMAGE, F([1, 1, 0.6, 1.5])], opset=10),
    "cropping pad": build_single_op_model("Pad", [IMAGE, [0, 0, -2, 1, 0, 0, 3, -1]], mode="reflect"),
    "grid": build_single_op_model("GridSample", [IMAGE, generate_floats(2, 5, 3, 2)], dynamic=[2], padding_mode="reflection"),
    "cubic grid": build_single_op_model("GridSample", [IMAGE, generate_floats(2, 5, 3, 2)], mode="cubic", align_corners=1),
    "roi align": build_single_op_model("RoiAlign", [IMAGE, F([[0, 1, 9, 12], [3, 3, 3.5, 4], [-4, 2, 20, 19]]), [1, 0, 1]], dynamic=[2], output_height=2, output_width=3, spatial_scale=0.5),
    "old roi align": build_single_op_model("RoiAlign", [IMAGE, F([[0, 1, 5, 4], [3, 3, 3.5, 4]]), [1, 0]], opset=10, output_height=2, output_width=2, sampling_ratio=2),
    "squeeze of dynamic sizes": build_single_op_model("Squeeze", [generate_floats(1, 3, 1)], dynamic=[0, 1]),
    "einsum": build_single_op_model("Einsum", [IMAGE, generate_floats(6, 4, 3), generate_floats(3, 5)], dynamic=[0, 2], equation="bhqd,dhk,kz->zbq"),
    "spectrogram": build_single_op_model("STFT", [generate_floats(2, 90, 1), np.int64(7), generate_floats(16)], dynamic=[1]),
    "old softmax": build_single_op_model("Softmax", [IMAGE], opset=7, axis=2),
    "old hardmax": build_single_op_model("Hardmax", [IMAGE], opset=11),
    "old reduction": build_single_op_model("ReduceL2", [IMAGE], opset=11, axes=[1, -1], keepdims=0),
    "old clip": build_single_op_model("Clip", [IMAGE], opset=7, min=-0.5),
    "old activation": build_single_op_model("Softsign", [IMAGE], opset=7),
    "old split": build_single_op_model("Split", [IMAGE], 2, opset=7, axis=2, split=[3, 4]),
    "group norm": build_single_op_model("GroupNormalization", [IMAGE, generate_floats(4), generate_floats(4, seed=1)], dynamic=[2], num_groups=2),
    "layer norm with statistics": build_single_op_model("LayerNormalization", [IMAGE, generate_floats(6)], 3),
    "attention": build_single_op_model("Attention", [generate_floats(1, 4, 5, 8), generate_floats(1, 2, 5, 8), generate_floats(1, 2, 5, 8, seed=1)], opset=23, dynamic=[0], is_causal=1),
    "integer conv in chunks": build_single_op_model("ConvInteger", [generate_bytes(1, 70, 5, 5), generate_bytes(3, 70, 3, 3), np.uint8(7), np.uint8(9)], pads=[1] * 4),
    "one scale for an axis": build_single_op_model("QuantizeLinear", [IMAGE, F([0.02]), np.int8([3])], axis=1),
    "quantized conv": build_single_op_model("QLinearConv", [generate_bytes(1, 4, 6, 6), F(0.02), np.uint8(50), generate_bytes(3, 4, 3, 3, dtype=np.int8), F([0.01, 0.02, 0.03]), np.int8([0] * 3), F(0.1), np.uint8(128), np.int32([5, -70, 9])]),
    "quantized add": build_single_op_model(MS + "QLinearAdd", [generate_bytes(3, 5), F(0.021), np.uint8(5), generate_bytes(5), F(0.033), np.uint8(9), F(0.047), np.uint8(3)]),
    "quantized add with ties": build_single_op_model(MS + "QLinearAdd", [generate_bytes(9, 16), F(2 / 255), np.uint8(8), generate_bytes(16), F(1 / 255), np.uint8(0), F(2 / 255), np.uint8(3)]),
    "quantized where": build_single_op_model(MS + "QLinearWhere", [generate_floats(3, 5) > 0, generate_bytes(3, 5), F(0.021), np.uint8(5), generate_bytes(5), F(0.033), np.uint8(9), F(0.047), np.uint8(3)]),
    "quantized attention": build_single_op_model(MS + "QAttention", [generate_bytes(2, 5, 8), generate_bytes(8, 24, dtype=np.int8), generate_floats(24), F(0.02), F(0.01), np.int32([5, 3]), np.uint8(60), np.int8(0)], num_heads=2),
    "quantized embedding": build_single_op_model(MS + "QEmbedLayerNormalization", [np.int32([[1, 4, 2]]), np.int32([[0, 1, 1]]), generate_bytes(5, 8), generate_bytes(4, 8), generate_bytes(2, 8), *generate_bytes(2, 8), np.int32([[1, 1, 0]]), *F([0.1, 0.2, 0.3, 0.02, 0.01]), *np.uint8([60, 50, 40, 30, 20])], 2),
    "four-bit table": build_single_op_model(MS + "GatherBlockQuantized", [generate_bytes(5, 24) * 2, [[4, 0], [-1, 2]], generate_floats(5, 3), generate_bytes(5, 2)], block_size=16),
    "eight-bit table": build_single_op_model(MS + "GatherBlockQuantized", [generate_bytes(5, 32), [3, 1], generate_floats(5, 2)], block_size=16, bits=8),
    "quantized pool": build_single_op_model(MS + "QLinearGlobalAveragePool", [generate_bytes(1, 3, 5, 4), F(0.021), np.uint8(5), F(0.017), np.uint8(3)], channels_last=1),
    "quantized concat": build_single_op_model(MS + "QLinearConcat", [np.array(F(0.047)), np.uint8(3), generate_bytes(2, 3), F(0.021), np.uint8(5), generate_bytes(2, 4), F(0.033), np.uint8(9)], axis=1),
    "quantized gemm": build_single_op_model(MS + "QGemm", [generate_bytes(3, 9), F(0.02), np.uint8(5), generate_bytes(4, 9, dtype=np.int8), F(0.03), np.int8(0), np.int32([1, 2, 3, 4]), F(0.3), np.uint8(99)], transB=1),
    "dynamic matmul": build_single_op_model(MS + "DynamicQuantizeMatMul", [generate_floats(2, 3, 9), generate_bytes(9, 4, dtype=np.int8), F([0.1, 0.2, 0.3, 0.4]), None, generate_floats(4)]),
    "dynamic lstm": build_single_op_model(MS + "DynamicQuantizeLSTM", [generate_floats(4, 1, 5), generate_bytes(2, 5, 12, dtype=np.int8), generate_bytes(2, 3, 12, dtype=np.int8), generate_floats(2, 24), *[None] * 4, *[F([0.01, 0.02]), np.int8([0, 0])] * 2], 3, hidden_size=3, direction="bidirectional"),
    "four-bit weights": build_single_op_model(MS + "MatMulNBits", [generate_floats(3, 40), generate_bytes(5, 3, 8) * 2, generate_floats(15), generate_bytes(10)], K=40, N=5, bits=4, block_size=16),
    "fused gelu": build_single_op_model(MS + "FastGelu", [IMAGE, generate_floats(6)]),
    "fused matmul": build_single_op_model(MS + "FusedMatMul", [IMAGE, generate_floats(2, 4, 3, 6)], transB=1, alpha=0.5),
    "fused conv": build_single_op_model(MS + "FusedConv", [IMAGE, generate_floats(3, 4, 1, 1)], activation="Clip", activation_params=[0.0, 1.0]),
    "skip norm": build_single_op_model(MS + "SkipLayerNormalization", [generate_floats(2, 3, 8), generate_floats(2, 3, 8, seed=1), *generate_floats(3, 8)], ["y", "", "", "sum"]),
    "skip rms norm": build_single_op_model(MS + "SkipSimplifiedLayerNormalization", [generate_floats(2, 3, 8), generate_floats(2, 3, 8, seed=1), generate_floats(8)], epsilon=1e-5),
    "embedding norm": build_single_op_model(MS + "EmbedLayerNormalization", [np.int32([[1, 4, 2]]), np.int32([[0, 1, 1]]), generate_floats(5, 8), generate_floats(4, 8), generate_floats(2, 8), *generate_floats(2, 8, seed=1), np.int32([[1, 1, 0]])], 2),
    "packed attention": build_single_op_model(MS + "Attention", [generate_floats(2, 5, 8), generate_floats(8, 24) / 3, generate_floats(24), np.int32([5, 3])], num_heads=2),
    "cached attention": build_single_op_model(MS + "Attention", [generate_floats(1, 2, 8), generate_floats(8, 24) / 3, generate_floats(24), np.int32([[0, 1, 1, 1, 1]]), generate_floats(2, 1, 2, 3, 4)], 2, num_heads=2, unidirectional=1),
    "multi-head attention": build_single_op_model(MS + "MultiHeadAttention", [generate_floats(2, 3, 8), *generate_floats(2, 2, 5, 8), generate_floats(24), generate_integers(0, 2, 2, 5, dtype=np.int32), generate_floats(1, 2, 3, 5)], num_heads=2),
    "rotary": build_single_op_model(MS + "RotaryEmbedding", [generate_floats(2, 3, 16), generate_integers(0, 9, 2, 3), *generate_floats(2, 9, 4)], interleaved=1),
    "grouped queries, prompt": build_gqa_case(5, 0, do_rotary=1),
    "grouped queries, next token": build_gqa_case(1, 6, do_rotary=1, local_window_size=4),
}  # fmt: skip


def assert_case_runs_on_device(case, device_kind):
    runner = ModelRunner(case[0], device_kind)
    runner.assert_matches_oracle(**case[1])
    assert not runner.plan.graph.find_nodes(HostCall)


@pytest.mark.parametrize("device_kind", ["reference", "cpu", "gpu"])
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_kernel(name, device_kind):
    assert_case_runs_on_device(KERNEL_CASES[name], device_kind)


@pytest.mark.parametrize(
    "device_kind", ["reference", *(pytest.param(device_kind, marks=pytest.mark.slow) for device_kind in ("cpu", "gpu"))]
)
@pytest.mark.parametrize("name", LOWERING_CASES)
def test_lowering(name, device_kind):
    assert_case_runs_on_device(LOWERING_CASES[name], device_kind)


@pytest.mark.parametrize("device_kind", ["reference", None])
@pytest.mark.parametrize(
    "case",
    [
        build_single_op_model("GatherElements", [IMAGE, np.full((1, 1, 1, 1), 2**32)], axis=2),
        build_single_op_model(
            "ScatterElements", [IMAGE, np.full((1, 1, 1, 1), -8), generate_floats(1, 1, 1, 1)], axis=2
        ),
        # As a flat index, this would be in range.
        build_single_op_model("ScatterND", [IMAGE, [[0, 4]], generate_floats(1, 7, 6)]),
        build_single_op_model(
            "RNN",
            [generate_floats(2, 1, 3), generate_floats(1, 4, 3), generate_floats(1, 4, 4), None, np.int32([3])],
            hidden_size=4,
        ),
    ],
    ids=["gather", "scatter", "scatter slices", "length"],
)
def test_an_index_out_of_range_is_an_error(case, device_kind):
    with pytest.raises(InputError, match="out of range for node"):
        ModelRunner(case[0], device_kind).run(**case[1])


def test_a_host_op_takes_a_size_that_only_invalid_inputs_make_negative():
    model = parse_model(
        "g (float[n, 2, 2] x) => (y) <int64[6] cut = {-1, 0, 0, 0, 0, 0}> { a = Pad(x, cut)  y = Det(a) }"
    )
    ModelRunner(model, "reference").assert_matches_oracle(x=generate_floats(3, 2, 2))


def test_unknown_activation_is_rejected():
    model, inputs = build_recurrent_case("RNN", 1, activations=["Mish", "Mish"])
    with pytest.raises(ModelError, match="activation 'Mish' is not supported"):
        ModelRunner(model, "reference").run(**inputs)
