"""Single-node test cases for ONNX Runtime's fused and quantized ops."""
# ruff: noqa: E501

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from models.model_factories import generate_floats, generate_integers

F32, I32, U8, I8 = np.float32, np.int32, np.uint8, np.int8


@dataclass
class NodeCase:
    """`inputs` are positional, and None is an omitted one. `outputs` is a count, or a name or "" for each output."""

    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int | list = 1
    domain: str = "com.microsoft"
    opset: int = 21

    @property
    def output_names(self):
        return [f"y{index}" for index in range(self.outputs)] if isinstance(self.outputs, int) else self.outputs

    def build_model(self, input_mode):
        """Return the model and its feed.

        In "constant" mode all inputs but the first are initializers. In "runtime" mode all are fed. "dynamic" mode also
        gives each axis of each input a symbol of its own.
        """
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self.inputs)]
        arrays = {name: np.asarray(x) for name, x in zip(names, self.inputs, strict=True) if name}
        # Types narrower than a byte cannot be fed to ONNX Runtime as numpy arrays.
        fed = {name: x for name, x in arrays.items() if x.dtype.type.__module__ != "ml_dtypes"}
        feed = dict([next(iter(fed.items()))]) if input_mode == "constant" else fed

        def declare_input(name, x):
            shape = [f"{name}_{axis}" for axis in range(x.ndim)] if input_mode == "dynamic" else x.shape
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

        def declare_output(index, name):
            # ONNX Runtime cannot infer the type of MultiHeadAttention's output `qk`.
            if (self.op_type, index) == ("MultiHeadAttention", 3):
                return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            return onnx.ValueInfoProto(name=name)

        graph = helper.make_graph(
            [helper.make_node(self.op_type, names, self.output_names, domain=self.domain, **self.attributes)],
            self.op_type,
            [declare_input(name, x) for name, x in feed.items()],
            [declare_output(index, name) for index, name in enumerate(self.output_names) if name],
            [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feed],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=11, opset_imports=opsets), feed


def make_case(op_type, inputs, outputs=1, **attributes):
    return NodeCase(op_type, list(inputs), attributes, outputs)


def sample_bytes(*shape, dtype=U8):
    """The range is halved because ONNX Runtime's products saturate 16-bit sums on some processors."""
    return generate_integers(*((0, 120) if dtype == U8 else (-60, 60)), *shape, dtype=dtype)


def sample_scales(*shape):
    return np.abs(generate_floats(*shape, seed=9)) / 50 + F32(0.01)


def make_nbits_case(bits, depth, zero_type=None, g_idx=None, bias=None, block_size=16, **attributes):
    block_count = -(-depth // block_size)
    packed = generate_integers(0, 256, 5, block_count, block_size * bits // 8, dtype=U8)
    zero_points = {None: None, U8: generate_integers(0, 256, 5, -(-block_count * bits // 8), dtype=U8), F32: generate_floats(5, block_count) + 2}[zero_type]  # fmt: skip
    inputs = [generate_floats(2, 3, depth), packed, sample_scales(5, block_count), zero_points, g_idx, bias]
    return make_case("MatMulNBits", inputs, K=depth, N=5, bits=bits, block_size=block_size, **attributes)


def make_unary_case(op_type, x, x_scale=0.0213, y_scale=0.0171, zero_points=(5, 3), **attributes):
    x_zero, y_zero = (None if zero is None else x.dtype.type(zero) for zero in zero_points)
    return make_case(op_type, [x, F32(x_scale), x_zero, F32(y_scale), y_zero], **attributes)


def make_binary_case(op_type, dtype, scales, zero_points, b_shape=(16,)):
    a, b, c = ([F32(scale), dtype(zero)] for scale, zero in zip(scales, zero_points, strict=True))  # fmt: skip
    return make_case(op_type, [sample_bytes(9, 16, dtype=dtype), *a, sample_bytes(*b_shape, dtype=dtype), *b, *c])


def make_lstm_case(direction_count=1, optional_inputs=(None,) * 4, parameter_shape=(), **attributes):
    weights = [sample_bytes(direction_count, size, 12, dtype=I8) for size in (5, 3)]
    parameters = [sample_scales(direction_count, *parameter_shape), np.zeros((direction_count, *parameter_shape), I8)]
    inputs = [
        generate_floats(4, 2, 5),
        *weights,
        generate_floats(direction_count, 24),
        *optional_inputs,
        *parameters * 2,
    ]
    return make_case("DynamicQuantizeLSTM", inputs, 3, hidden_size=3, **attributes)


IMAGE, TOKENS, BYTE_IMAGE = generate_floats(2, 4, 7, 6), generate_floats(2, 3, 8), sample_bytes(2, 3, 7, 6)
CONV, GEMM = (
    [IMAGE, generate_floats(6, 4, 3, 3) / 3],
    [generate_floats(3, 5), generate_floats(5, 4), generate_floats(4)],
)
TOKEN_IDS, SEGMENT_IDS = I32([[1, 4, 2], [0, 3, 3]]), I32([[0, 1, 1], [0, 0, 1]])
EMBEDDINGS = [generate_floats(5, 8), generate_floats(4, 8), generate_floats(2, 8), *generate_floats(2, 8, seed=1)]
BYTE_EMBEDDINGS = [sample_bytes(5, 8), sample_bytes(4, 8), sample_bytes(2, 8), *sample_bytes(2, 8)]
QGEMM = [sample_bytes(3, 9), F32(0.02), U8(5), sample_bytes(9, 4, dtype=I8), F32(0.03), I8(0)]
INTEGER_OPERANDS = [sample_bytes(2, 4, 9), sample_bytes(9, 4, dtype=I8)]
GROUP_INDICES = np.random.default_rng(0).permutation(48).astype(I32) // 16
INT4_TABLE = generate_integers(-8, 8, 20, 3, 40).astype(ml_dtypes.int4)

FUSED_CASES = {
    "pad with a value": make_case("Pad", [generate_floats(3, 2), np.int64([[0, 2, 1, 0]]), F32([7])]),
    "reflecting pad": make_case("Pad", [generate_floats(3, 4), np.int64([0, 2, 1, 0])], mode="reflect"),
    "gelu": make_case("Gelu", [IMAGE]),
    "rms norm statistics": NodeCase("SimplifiedLayerNormalization", [TOKENS, generate_floats(8)], outputs=2, domain=""),
    "bias gelu": make_case("BiasGelu", [IMAGE, generate_floats(6)]),
    "fast gelu": make_case("FastGelu", [IMAGE]),
    "fast gelu with bias": make_case("FastGelu", [IMAGE, generate_floats(6)]),
    "quick gelu": make_case("QuickGelu", [IMAGE]),
    "quick gelu with alpha": make_case("QuickGelu", [IMAGE], alpha=-0.7),
    "matmul transposed": make_case("FusedMatMul", [generate_floats(2, 5, 3), generate_floats(4, 5)], transA=1, transB=1, alpha=0.5),
    "matmul transposed vectors": make_case("FusedMatMul", [generate_floats(5), generate_floats(2, 4, 5)], transA=1, transB=1),
    "matmul batch transposed": make_case("FusedMatMul", [generate_floats(4, 2, 3, 5), generate_floats(5, 2, 3, 6)], transBatchA=1, transBatchB=1),
    "matmul all transposed": make_case("FusedMatMul", [generate_floats(5, 2, 3, 4), generate_floats(6, 2, 3, 5)], transBatchA=1, transBatchB=1, transA=1, transB=1),
    "conv with addend": make_case("FusedConv", [*CONV, generate_floats(6), generate_floats(2, 6, 5, 4)], activation="Relu"),
    "conv with addend and no bias": make_case("FusedConv", [*CONV, None, generate_floats(2, 6, 5, 4)]),
    "conv geometry": make_case("FusedConv", [IMAGE, generate_floats(6, 2, 2, 3)], activation="Tanh", group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2], kernel_shape=[2, 3]),
    "conv auto_pad": make_case("FusedConv", CONV, activation="Sigmoid", auto_pad="SAME_LOWER", strides=[2, 2]),
    "conv HardSwish": make_case("FusedConv", CONV, activation="HardSwish"),
    **{
        f"conv {name}": make_case("FusedConv", CONV, activation=name, activation_params=parameters)
        for name, parameters in {"LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4], "Clip": [-0.5, 0.0]}.items()
    },
    "gemm transposed": make_case("FusedGemm", [generate_floats(5, 3), generate_floats(4, 5), generate_floats(3, 1)], activation="Relu", transA=1, transB=1, alpha=0.5, beta=2.0),
    **{f"gemm {name}": make_case("FusedGemm", GEMM[:2], activation=name) for name in ("Tanh", "Sigmoid", "Softplus", "Softsign")},
    **{f"gemm {name}": make_case("FusedGemm", GEMM, activation=name, activation_alpha=0.3) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")},
    **{f"gemm {name}": make_case("FusedGemm", GEMM, activation=name, activation_alpha=0.3, activation_beta=0.4) for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")},
    "gemm Selu": make_case("FusedGemm", GEMM, activation="Selu", activation_alpha=0.3, activation_gamma=1.4),
    "skip norm": make_case("SkipLayerNormalization", [TOKENS, generate_floats(2, 3, 8, seed=1), *generate_floats(3, 8)], 4, epsilon=0.1),
    "skip norm broadcast": make_case("SkipLayerNormalization", [TOKENS, generate_floats(3, 8), generate_floats(8), None, generate_floats(8, seed=1)], ["y", "", "", "sum"]),
    "skip norm rank 2": make_case("SkipLayerNormalization", [generate_floats(3, 8), generate_floats(3, 8, seed=1), generate_floats(8)], ["y", "", "inv_std_var"]),
    "skip rms norm": make_case("SkipSimplifiedLayerNormalization", [TOKENS, generate_floats(1, 3, 8), *generate_floats(2, 8)], 4, epsilon=0.1),
    "rms norm": NodeCase("SimplifiedLayerNormalization", [TOKENS, generate_floats(3, 8)], {"axis": 1, "epsilon": 0.1, "stash_type": 1}, domain=""),
    "rms norm with stash_type": NodeCase("SimplifiedLayerNormalization", [TOKENS, generate_floats(8)], {"stash_type": 11}, domain=""),
    "embedding": make_case("EmbedLayerNormalization", [TOKEN_IDS, SEGMENT_IDS, *EMBEDDINGS, I32([[1, 2, 0], [1, 0, 1]]), I32([[3, 0, 1]])], 3, epsilon=0.1, mask_index_type=1),
    "embedding without segments": make_case("EmbedLayerNormalization", [TOKEN_IDS, None, *EMBEDDINGS[:2], None, *EMBEDDINGS[3:]], 2, mask_index_type=0),
}  # fmt: skip

QUANTIZED_CASES = {
    "quantize": make_case("QuantizeLinear", [IMAGE, F32(0.02), I8(3)]),
    "quantize per axis": make_case("QuantizeLinear", [IMAGE, sample_scales(7) / 99, np.arange(7, dtype=np.uint16)], axis=-2),
    "dequantize": make_case("DequantizeLinear", [BYTE_IMAGE, F32(0.02)]),
    "dequantize per axis": make_case("DequantizeLinear", [BYTE_IMAGE, sample_scales(2), U8([1, 9])], axis=0),
    "qgemm": make_case("QGemm", [*QGEMM, I32([[1], [200], [3]]), F32(0.3), U8(99)], alpha=0.7),
    "qgemm to float": make_case("QGemm", [sample_bytes(9, 3), *QGEMM[1:3], sample_bytes(4, 9), sample_scales(4), U8([1, 2, 3, 4])], transA=1, transB=1),
    "qgemm without y_zero_point": make_case("QGemm", [*QGEMM, None, F32(0.3)]),
    "integer matmul": make_case("MatMulIntegerToFloat", [*INTEGER_OPERANDS, F32([0.02]), sample_scales(4), U8(7), I8([1, 2, 3, 4]), generate_floats(4)]),
    "integer matmul with swapped scales": make_case("MatMulIntegerToFloat", [*INTEGER_OPERANDS, sample_scales(4), F32(0.02)]),
    "integer matmul with row scales": make_case("MatMulIntegerToFloat", [*INTEGER_OPERANDS, sample_scales(2, 4, 1), sample_scales(4)]),
    "dynamic matmul": make_case("DynamicQuantizeMatMul", [generate_floats(2, 3, 9), sample_bytes(9, 4), sample_scales(4), U8([1, 2, 3, 4]), generate_floats(4)]),
    "dynamic matmul with batched weights": make_case("DynamicQuantizeMatMul", [generate_floats(2, 3, 9), sample_bytes(2, 9, 4), sample_scales(2, 1, 4), sample_bytes(2, 1, 4)]),
    "dynamic lstm": make_lstm_case(2, [None, generate_floats(2, 2, 3), generate_floats(2, 2, 3, seed=1), None], [12], direction="bidirectional"),
    "dynamic lstm activations": make_lstm_case(direction="reverse", activations=["HardSigmoid", "Relu", "Tanh"], activation_alpha=[0.2], activation_beta=[0.5]),
    "dynamic lstm lengths": make_lstm_case(optional_inputs=[I32([4, 2]), None, None, None]),
    "dynamic lstm peepholes": make_lstm_case(optional_inputs=[None, None, None, generate_floats(1, 9)]),
    "dynamic lstm clip": make_lstm_case(clip=0.5),
    "dynamic lstm coupled": make_lstm_case(input_forget=1),
    "dynamic lstm short sequences": make_lstm_case(2, [I32([3, 0]), generate_floats(2, 2, 3), generate_floats(2, 2, 3, seed=1), generate_floats(2, 9)], direction="bidirectional"),
    "dynamic lstm reversed lengths": make_lstm_case(optional_inputs=[I32([1, 3]), None, None, None], direction="reverse"),
    **{
        f"{op_type} {name}": make_binary_case(op_type, *arguments)
        for op_type in ("QLinearAdd", "QLinearMul")
        for name, arguments in {
            "unsigned": (U8, (0.0213, 0.0331, 0.0477), (5, 9, 3)),
            "signed with a scalar": (I8, (0.0213, 0.0331, 0.0477), (-5, 9, 3), (1,)),
            "with ties": (U8, (1 / 4, 1 / 8, 1 / 2), (58, 60, 101)),
        }.items()
    },
    "where": make_case("QLinearWhere", [generate_floats(3, 5) > 0, sample_bytes(3, 5), F32(0.021), U8(5), sample_bytes(5), F32(0.033), U8(9), F32(0.047), U8(3)]),
    "concat with ties": make_case("QLinearConcat", [F32(0.5), U8(3), sample_bytes(2, 9), F32(0.25), U8(5), sample_bytes(2, 4), F32(0.5), U8(3)], axis=-1),
    "sigmoid": make_unary_case("QLinearSigmoid", BYTE_IMAGE, y_scale=1 / 256),
    "sigmoid without zero points": make_unary_case("QLinearSigmoid", sample_bytes(9, 9, dtype=I8), zero_points=(None, None)),
    "leaky relu with ties": make_unary_case("QLinearLeakyRelu", sample_bytes(9, 9, dtype=I8), 0.25, 0.5, alpha=0.5),
    "softmax": make_unary_case("QLinearSoftmax", BYTE_IMAGE, y_scale=1 / 256, opset=13, axis=1),
    "softmax with a fractional level count": make_unary_case("QLinearSoftmax", BYTE_IMAGE, 0.1, 0.0093, opset=13),
    "softmax of opset 11": make_unary_case("QLinearSoftmax", sample_bytes(2, 3, 4, dtype=I8), 0.1, 1 / 256, (0, -128), opset=11, axis=1),
    "softmax of opset 11 without axis": make_unary_case("QLinearSoftmax", BYTE_IMAGE, y_scale=1 / 256, opset=11),
    "global pool with ties": make_unary_case("QLinearGlobalAveragePool", sample_bytes(3, 40, 1, 2), 0.3, 0.3),
    "global pool channels last": make_unary_case("QLinearGlobalAveragePool", BYTE_IMAGE, channels_last=1),
    "pool with ties": make_unary_case("QLinearAveragePool", BYTE_IMAGE, 0.5, 0.5, kernel_shape=[2, 2]),
    "pool channels last": make_unary_case("QLinearAveragePool", BYTE_IMAGE, kernel_shape=[2, 3], strides=[1, 2], auto_pad="SAME_UPPER", channels_last=1),
    "pool rank 3": make_unary_case("QLinearAveragePool", sample_bytes(2, 3, 9, dtype=I8), kernel_shape=[3], pads=[1, 2], count_include_pad=1),
    **{
        f"pool ceil_mode with count_include_pad={flag}": make_unary_case("QLinearAveragePool", BYTE_IMAGE, kernel_shape=[3, 3], strides=[3, 2], pads=[1, 1, 0, 1], ceil_mode=1, count_include_pad=flag)
        for flag in (0, 1)
    },
    "quantized embedding": make_case("QEmbedLayerNormalization", [TOKEN_IDS, SEGMENT_IDS, *BYTE_EMBEDDINGS, I32([[1, 1, 0], [1, 2, 1]]), *F32([0.1, 0.2, 0.3, 0.02, 0.01]), *U8([60, 50, 40, 30, 20])], 2, epsilon=0.1),
    "quantized embedding without segments": make_case("QEmbedLayerNormalization", [TOKEN_IDS, None, *BYTE_EMBEDDINGS[:2], None, *BYTE_EMBEDDINGS[3:], None, F32(0.1), F32(0.2), None, F32(0.02), F32(0.01), U8(60), U8(50), None, U8(30), U8(20)], 2),
    **{
        f"{bits}-bit matmul with a block tail and zero points of {name}": make_nbits_case(bits, 40, zero_type)
        for bits in (2, 4, 8)
        for name, zero_type in {"the default": None, "packed bytes": U8, "floats": F32}.items()
        if (bits, zero_type) != (8, F32)
    },
    "4-bit matmul with bias": make_nbits_case(4, 64, U8, bias=generate_floats(5), block_size=32, accuracy_level=1, weight_prepacked=0),
    "4-bit matmul with g_idx": make_nbits_case(4, 48, F32, GROUP_INDICES),
    "4-bit matmul with g_idx and a block tail": make_nbits_case(4, 40, F32, GROUP_INDICES[:40]),
    "4-bit matmul with padded g_idx": make_nbits_case(4, 40, None, GROUP_INDICES),
    **{
        f"{bits}-bit table {'with' if has_zero_points else 'without'} zero points": make_case("GatherBlockQuantized", [generate_integers(0, 256, 5, 5 * bits, dtype=U8), I32([[4, 0], [-1, 2]]), generate_floats(5, 3), generate_integers(0, 256, 5, -(-3 * bits // 8), dtype=U8) if has_zero_points else None], block_size=16, bits=bits)
        for bits in (2, 4, 8)
        for has_zero_points in (False, True)
    },
    "int4 table": make_case("GatherBlockQuantized", [INT4_TABLE, I32([[2, 0], [-1, 1]]), generate_floats(20, 3, 3), generate_integers(-8, 8, 20, 3, 3).astype(ml_dtypes.int4)], block_size=16, gather_axis=1, quantize_axis=-1),
    "int4 table quantized before the gather axis": make_case("GatherBlockQuantized", [INT4_TABLE, I32(7), generate_floats(2, 3, 40)], block_size=16, gather_axis=2, quantize_axis=0),
    "uint4 table quantized along the gather axis": make_case("GatherBlockQuantized", [generate_integers(0, 16, 20, 4).astype(ml_dtypes.uint4), I32([19, 3]), generate_floats(2, 4)], block_size=16, quantize_axis=0),
    "float8 table with one block per row": make_case("GatherBlockQuantized", [generate_floats(5, 20).astype(ml_dtypes.float8_e4m3fn), I32([4, 1]), generate_floats(5, 1)], block_size=0),
    "float8 table with broadcast scales": make_case("GatherBlockQuantized", [generate_floats(5, 20).astype(ml_dtypes.float8_e4m3fn), I32([4, 1]), generate_floats(1, 2)], block_size=16),
}  # fmt: skip

# Each key ends with a text that the error message must contain.
REJECTED_CASES = {
    "conv: activation_params": make_case("FusedConv", CONV, activation="LeakyRelu"),
    "integer matmul: bias": make_case("MatMulIntegerToFloat", [*INTEGER_OPERANDS, sample_scales(2, 4, 1), F32(0.02), None, None, generate_floats(4)]),
    "packed matmul: weight_prepacked": make_nbits_case(4, 32, weight_prepacked=1),
    "packed zero points: g_idx": make_nbits_case(4, 48, U8, GROUP_INDICES),
    "2-bit matmul: g_idx": make_nbits_case(2, 48, None, GROUP_INDICES),
    "packed matmul: bits": make_nbits_case(3, 32),
}  # fmt: skip
