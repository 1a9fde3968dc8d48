"""Forms of the standard ops, as inputs and attributes, to be compared with ONNX Runtime at each schema version."""
# ruff: noqa: E501

import itertools
from collections import defaultdict
from functools import partial

import numpy as np
import onnx

from models.model_factories import build_single_op_model, generate_floats, generate_integers
from stridescope.importers.onnx.ops.schemas import LAST_CHECKED_OPSET

F = np.float32
IMAGE = generate_floats(2, 4, 7, 6)
MATRIX = generate_floats(3, 5)
POSITIVE = np.abs(IMAGE) + F(0.1)
SPECIAL = F([-np.inf, -2.5, -0.5, 0, 0.5, 1.5, np.inf])
SIGNED = generate_integers(-9, 9, 3, 5, dtype=np.int32)
UNSIGNED = generate_integers(0, 7, 3, 5, dtype=np.uint32)
FLAGS = MATRIX > 0
BYTES = generate_integers(0, 100, 2, 4, 5, 6, dtype=np.uint8)
FORMS = defaultdict(list)


def add_forms(op_types, *inputs, outputs=1, **choices):
    """Adds each combination of the attribute values in `choices`. None leaves an attribute out."""
    for op_type, values in itertools.product(op_types.split(), itertools.product(*choices.values())):
        attributes = {name: value for name, value in zip(choices, values, strict=True) if value is not None}
        FORMS[op_type].append(partial(build_single_op_model, op_type, list(inputs), outputs, **attributes))


def get_schema_versions(op_type):
    opsets = [opset for opset in range(1, LAST_CHECKED_OPSET + 1) if onnx.defs.has(op_type, opset)]
    return sorted({onnx.defs.get_schema(op_type, opset).since_version for opset in opsets})


# fmt: off
add_forms("Abs Neg Relu Sign Exp Sin Cos Tan Tanh Erf Floor Ceil Round Sigmoid Softplus Atan Sinh Cosh Asinh HardSwish Identity Size NonZero", MATRIX)
add_forms("Sqrt Log Reciprocal Acosh", POSITIVE + 1)
add_forms("Asin Acos Atanh", np.tanh(MATRIX))
add_forms("Add Sub Mul Div Less Greater LessOrEqual GreaterOrEqual PRelu Sum Mean Max Min Pow", POSITIVE, generate_floats(6))
add_forms("PRelu", generate_floats(2, 4, 3, 4), generate_floats(4))
add_forms("Add Sub Mul Div Equal Max Min BitwiseAnd BitwiseOr BitwiseXor", SIGNED, np.int32([1, -2, 3, -4, 5]))
add_forms("Sum Mean Max Min", MATRIX, MATRIX * 2, -MATRIX)
add_forms("And Or Xor", FLAGS, FLAGS[1])
add_forms("Not", FLAGS)
add_forms("BitwiseNot", SIGNED)
add_forms("Where", FLAGS, MATRIX, generate_floats(5))
add_forms("BitShift", UNSIGNED, UNSIGNED[0], direction=["LEFT", "RIGHT"])
add_forms("Mod", SIGNED, np.int32([2, -3, 4, -5, 7]), fmod=[None, 1])
add_forms("Mod", MATRIX, generate_floats(5), fmod=[None, 1])
add_forms("IsNaN", F([np.nan, 1]))
add_forms("IsInf", SPECIAL, detect_positive=[None, 0], detect_negative=[None, 0])
add_forms("Elu LeakyRelu", MATRIX, alpha=[None, 0.3, 2.0])
add_forms("Selu", MATRIX, alpha=[None, 0.3], gamma=[None, 2.0])
add_forms("HardSigmoid", MATRIX, alpha=[None, 0.7], beta=[None, 0.1])
add_forms("Gelu", MATRIX, approximate=[None, "tanh"])
add_forms("Clip", MATRIX, min=[None, -1.0], max=[None, 1.0])
add_forms("Clip", MATRIX, None, F(1))
add_forms("Clip", SPECIAL, F(1), F(-1))
add_forms("Clip", SIGNED, np.int32(-2))
add_forms("Cast", MATRIX * 9, to=[3, 6, 7, 9, 10, 11], saturate=[None, 0])
add_forms("CastLike", MATRIX * 9, SIGNED)

REDUCTIONS = " ".join("Reduce" + kind for kind in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"))
add_forms(REDUCTIONS, POSITIVE[:, :2, :2, :3], axes=[None, [-1, 1]], keepdims=[None, 0])
add_forms(REDUCTIONS, POSITIVE, [2, 0], keepdims=[None, 0], noop_with_empty_axes=[None, 1])
add_forms(REDUCTIONS, POSITIVE[0, 0, :2], np.int64([]), noop_with_empty_axes=[None, 1])
add_forms("ReduceSum ReduceMean ReduceMax ReduceL1 ReduceL2", SIGNED, axes=[None, [1]])
add_forms("ArgMax ArgMin", SIGNED.astype(F), axis=[None, -1], keepdims=[None, 0], select_last_index=[None, 1])
add_forms("CumSum CumProd", MATRIX, np.int64(-1), exclusive=[None, 1], reverse=[None, 1])
add_forms("Softmax LogSoftmax Hardmax", IMAGE, axis=[None, 0, 2, -1])
add_forms("TopK", MATRIX, outputs=2, k=[2], axis=[None, 0])
add_forms("TopK", MATRIX, [2], outputs=2, axis=[None, 0], largest=[None, 0])

WINDOW = {"strides": [None, [2, 3]], "dilations": [None, [2, 1]]}
PADS, AUTO_PAD = [None, [1, 0, 2, 1]], ["VALID", "SAME_UPPER", "SAME_LOWER"]
add_forms("Conv", IMAGE, generate_floats(6, 2, 3, 2), generate_floats(6), group=[2], kernel_shape=[None, [3, 2]], pads=PADS, **WINDOW)
add_forms("Conv", IMAGE, generate_floats(6, 4, 3, 2), auto_pad=AUTO_PAD, strides=WINDOW["strides"])
add_forms("ConvTranspose", IMAGE, generate_floats(4, 3, 3, 2), generate_floats(6), group=[2], pads=PADS, **WINDOW)
add_forms("ConvTranspose", IMAGE, generate_floats(4, 3, 3, 4), auto_pad=[None, *AUTO_PAD], strides=[[2, 3]], output_padding=[None, [1, 2]], output_shape=[None, [14, 17]])
add_forms("MaxPool", IMAGE, kernel_shape=[[3, 2]], pads=PADS, ceil_mode=[None, 1], **WINDOW)
add_forms("MaxPool", IMAGE, outputs=2, kernel_shape=[[3, 2]], pads=PADS, storage_order=[None, 1])
add_forms("AveragePool", IMAGE, kernel_shape=[[3, 2]], pads=PADS, ceil_mode=[None, 1], count_include_pad=[None, 1], strides=WINDOW["strides"])
add_forms("AveragePool", IMAGE, kernel_shape=[[3, 2]], pads=PADS, count_include_pad=[None, 1], **WINDOW)
add_forms("LpPool", IMAGE, kernel_shape=[[3, 2]], pads=PADS, p=[None, 3], ceil_mode=[None, 1], **WINDOW)
add_forms("MaxPool AveragePool LpPool", IMAGE, kernel_shape=[[2, 3]], auto_pad=AUTO_PAD, strides=[None, [2, 2]])
add_forms("GlobalAveragePool GlobalMaxPool GlobalLpPool", IMAGE)
add_forms("GlobalLpPool", IMAGE, p=[1, 3])
add_forms("MaxUnpool", generate_floats(1, 1, 2, 2), [[[[5, 7], [13, 15]]]], kernel_shape=[[2, 2]], strides=[[2, 2]])
add_forms("MatMul", IMAGE, generate_floats(6, 3))
add_forms("Gemm", generate_floats(4, 4), generate_floats(4, 4, seed=1), generate_floats(4), alpha=[None, 0.5], beta=[None, 0.0, 2.0], transA=[None, 1], transB=[None, 1])
add_forms("Gemm", MATRIX, generate_floats(5, 2), beta=[None, 2.0])
add_forms("Einsum", IMAGE, generate_floats(6, 4), equation=["...ijk,ki->...j", "aijk,ki"])
add_forms("BatchNormalization", IMAGE, *generate_floats(3, 4), np.abs(generate_floats(4)), epsilon=[None, 0.1], momentum=[None, 0.5])
add_forms("BatchNormalization", IMAGE, *generate_floats(3, 4, 7, 6), POSITIVE[0], spatial=[0])
add_forms("InstanceNormalization", IMAGE, *generate_floats(2, 4), epsilon=[None, 0.1])
add_forms("GroupNormalization", IMAGE, *generate_floats(2, 4), num_groups=[2, 4], epsilon=[None, 0.1])
add_forms("LayerNormalization", IMAGE, *generate_floats(2, 6), axis=[None, 2], epsilon=[None, 0.1])
add_forms("RMSNormalization", IMAGE, generate_floats(6), axis=[None, 2], epsilon=[None, 0.1])
add_forms("LpNormalization", IMAGE, axis=[None, 1], p=[None, 1])
add_forms("LRN", IMAGE * 9, size=[3], alpha=[None, 0.1], beta=[None, 0.5], bias=[None, 2.0])
add_forms("Dropout", MATRIX, ratio=[None, 0.3])
add_forms("Dropout", MATRIX, F(0.3), np.False_, outputs=2, seed=[None, 1])

for op_type, gate_count in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    operands = [generate_floats(4, 3, 5), generate_floats(1, gate_count * 2, 5), generate_floats(1, gate_count * 2, 2), generate_floats(1, gate_count * 4), np.int32([4, 0, 2]), generate_floats(1, 3, 2)]
    add_forms(op_type, *operands, outputs=2, hidden_size=[2], direction=[None, "reverse"], clip=[None, 0.5], linear_before_reset=[None, 1])

add_forms("Shape", IMAGE, start=[None, 1, -9], end=[None, -1])
add_forms("ConstantOfShape", np.int64([2, 3]), value=[None, onnx.numpy_helper.from_array(np.int32([7]))])
add_forms("Range", np.array(9, np.int32), np.int32(-4), np.int32(-3))
add_forms("Range", np.array(1, F), F(3.1), F(0.5))
add_forms("Range", np.array(0, F), F(0.3), F(0.1))
add_forms("Reshape", IMAGE, [0, -1, 3], allowzero=[None, 0])
add_forms("Reshape", generate_floats(0, 3), [3, 0], allowzero=[1])
add_forms("Flatten", IMAGE, axis=[None, 0, 4, -1])
add_forms("Squeeze", generate_floats(1, 3, 1), axes=[None, [-1]])
add_forms("Squeeze", generate_floats(1, 3, 1), [0])
add_forms("Unsqueeze", MATRIX, axes=[[3, 0], [-1]])
add_forms("Unsqueeze", MATRIX, [-1, 1])
add_forms("Transpose", IMAGE, perm=[None, [1, 3, 0, 2]])
add_forms("Expand", generate_floats(3, 1), [2, 1, 4])
add_forms("Tile", MATRIX, [2, 3])
add_forms("Concat", MATRIX, -MATRIX, axis=[0, -1])
add_forms("Split", IMAGE, outputs=2, axis=[None, -1], num_outputs=[None, 2])
add_forms("Split", IMAGE, outputs=3, axis=[2], num_outputs=[3])
add_forms("Split", IMAGE, outputs=2, axis=[2], split=[[2, 5]])
add_forms("Split", IMAGE, [2, 5], outputs=2, axis=[2])
add_forms("Slice", IMAGE, starts=[[1, -3]], ends=[[99, -1]], axes=[None, [3, 2]])
add_forms("Slice", IMAGE, [-1, 1], [-99, 99], [-1, 2], [-2, 3])
add_forms("Pad", MATRIX, pads=[[1, 2, 0, 1], [0, -1, 1, 2]], mode=[None, "edge", "reflect"], value=[None, 1.5])
add_forms("Pad", MATRIX, [1, 2, 0, 1], F(1.5), mode=[None, "edge", "reflect", "wrap"])
add_forms("Pad", MATRIX, [1, 2], None, [-1])
add_forms("DepthToSpace", generate_floats(1, 8, 2, 3), blocksize=[2], mode=[None, "CRD"])
add_forms("SpaceToDepth", generate_floats(1, 3, 4, 6), blocksize=[2], mode=[None, "CRD"])
add_forms("Gather GatherElements", MATRIX, [[0, -1], [2, 1]], axis=[None, -1])
add_forms("GatherND", IMAGE, [[1, -1], [0, 2]], batch_dims=[None, 1])
add_forms("Scatter ScatterElements", MATRIX, [[0, -1], [2, 1]], generate_floats(2, 2), axis=[None, 1], reduction=[None, "add", "mul", "max"])
add_forms("ScatterND", MATRIX, [[0], [-1]], generate_floats(2, 5), reduction=[None, "add", "mul", "min"])
add_forms("TensorScatter", IMAGE, generate_floats(2, 4, 2, 6), [1, 4], mode=[None, "circular"])
add_forms("OneHot", np.int64([[0, 5], [2, 1]]), np.int64(3), F([2, 7]), axis=[None, 0])
add_forms("Trilu", IMAGE, np.int64(-1), upper=[None, 0])
add_forms("EyeLike", MATRIX, k=[None, 1], dtype=[None, 7])
add_forms("ReverseSequence", generate_floats(3, 3, 2), [3, 0, 2])
add_forms("ReverseSequence", generate_floats(3, 3, 2), [3, 0, 2], batch_axis=[0], time_axis=[1])
add_forms("Compress", MATRIX, [False, True, True], axis=[None, 0, -1])
add_forms("NonMaxSuppression", np.abs(generate_floats(1, 9, 4)), generate_floats(1, 2, 9), [4], F([0.1]), F([-0.5]), center_point_box=[None, 1])

add_forms("QuantizeLinear", IMAGE, F(0.03), np.int8(3), axis=[None, 2], saturate=[None, 0])
add_forms("QuantizeLinear", (IMAGE * 9).astype(np.float16), np.float16(0.113), np.int8(3))
add_forms("QuantizeLinear", IMAGE, F(0.03), output_dtype=[None, 3])
add_forms("QuantizeLinear", IMAGE, POSITIVE[0, :, 0, 0], np.uint8([9, 3, 5, 7]), axis=[None, -3])
add_forms("QuantizeLinear", MATRIX, POSITIVE[0, 0, :3, :3], np.full((3, 3), 9, np.uint8), block_size=[2])
add_forms("DequantizeLinear", BYTES, F(0.03), np.uint8(3), axis=[None, 2])
add_forms("DequantizeLinear", BYTES, POSITIVE[0, :, 0, 0], np.uint8([9, 3, 5, 7]), axis=[None, -3])
add_forms("DequantizeLinear", BYTES[0, 0], POSITIVE[0, 0, :5, :2], block_size=[4])
add_forms("DynamicQuantizeLinear", MATRIX, outputs=3)
add_forms("MatMulInteger", BYTES, BYTES[0, 0].T, np.uint8(3), np.uint8(7))
add_forms("ConvInteger", BYTES, BYTES[:, :, :2, :2], np.uint8(3), np.uint8(7), pads=PADS, **WINDOW)
QUANTIZATION = [F(0.021), np.uint8(41)]
add_forms("QLinearMatMul", BYTES, *QUANTIZATION, BYTES[0, 0].T, *QUANTIZATION, F(0.13), np.uint8(99))
add_forms("QLinearConv", BYTES, *QUANTIZATION, BYTES[:, :, :2, :2], *QUANTIZATION, F(0.13), np.uint8(99), np.int32([5, -900]), pads=PADS, **WINDOW)
