"""Small models, each of which makes ONNX Runtime rename, fuse or transpose tensors in one way."""

import numpy as np
import onnx

_HEADER = '<ir_version: 9, opset_import: ["" : 19, "local" : 1]>'
_QUANTIZATION = "float s = {0.05}, float ws = {0.01}, int8 z = {3}, int8 wz = {0}"


def build_model(text, weights=None, has_node_names=False):
    """Parse `text`, and add random `weights`: arrays or f32 shapes, by name."""
    model = onnx.parser.parse_model(_HEADER + text)
    rng = np.random.default_rng(0)
    for name, value in (weights or {}).items():
        array = value if isinstance(value, np.ndarray) else (0.2 * rng.standard_normal(value)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for index, node in enumerate(model.graph.node if has_node_names else ()):
        node.name = f"layer{index}"
    return model


def generate_inputs(model):
    rng = np.random.default_rng(1)
    return {
        value.name: rng.standard_normal([dim.dim_value for dim in value.type.tensor_type.shape.dim]).astype(
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
        for value in model.graph.input
    }


def _make_int8_weights(*shape):
    # Sums of two products stay within 16 bits, where the AVX2 kernels saturate.
    return np.random.default_rng(shape).integers(-40, 40, shape, dtype=np.int8)


RESIDUAL = (
    """g (float[1,16,6,5] x) => (float[1,21,6,5] y) {
        a = Conv(x, w0)  b = BatchNormalization(a, scale, shift, shift, variance)  c = Relu(b)
        left = Conv(c, w1)  right = Conv(c, w2)  sum = Add(left, right)  active = Relu(sum)
        padded = Conv(active, w3)  gate = Sigmoid(padded)  y = Mul(padded, gate)
    }""",
    {
        "w0": (16, 16, 1, 1), "w1": (32, 16, 1, 1), "w2": (32, 16, 1, 1), "w3": (21, 32, 1, 1),
        "scale": (16,), "shift": (16,), "variance": np.ones(16, np.float32),
    },
)  # fmt: skip
SPLIT = (
    """g (float[1,16,4,4] x) => (float[1,16,4,4] y) {
        a = Conv(x, w0)  gate = Sigmoid(a)  silu = Mul(a, gate)
        low, high = Split<axis = 1, num_outputs = 2>(silu)
        b = Conv(high, w1)  sum = Add(low, b)  y = Conv(sum, w1)
    }""",
    {"w0": (32, 16, 1, 1), "w1": (16, 16, 1, 1)},
)
CASES = {
    "residual": RESIDUAL,
    "split": SPLIT,
    "blocked broadcast": (
        """g (float[1,16,4,6] x) => (float[1,32,4,6] y) {
            a = Conv(x, w0)  pooled = GlobalAveragePool(a)  b = Conv(pooled, w1)  gate = Sigmoid(b)
            scaled = Add(a, gate)  other = Conv(x, w1)  joined = Concat<axis = 1>(scaled, other)
            normalized = BatchNormalization(joined, scale, scale, scale, variance)  active = HardSwish(normalized)
            y = Conv(active, w2)
        }""",
        {
            "w0": (16, 16, 1, 1), "w1": (16, 16, 1, 1), "w2": (32, 32, 1, 1),
            "scale": (32,), "variance": np.ones(32, np.float32),
        },
    ),
    "channels-last input and output": (
        """g (float[1,4,6,16] x) => (float[1,2,3,16] y) {
            first = Transpose<perm = [0, 3, 1, 2]>(x)  a = Conv(first, w)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)  y = Transpose<perm = [0, 2, 3, 1]>(pooled)
        }""",
        {"w": (16, 16, 1, 1)},
    ),
    "transposes that cancel": (
        """g (float[3,3,3] x) => (float[3,3,3] y) {
            t = Transpose<perm = [2, 0, 1]>(x)  a = Tanh(t)  b = Softmax<axis = 1>(a)  c = Exp(b)
            y = Transpose<perm = [1, 2, 0]>(c)
        }""",
        {},
    ),
    "quantized": (
        f"""g (float[1,8,6,4] x) => (float[1,8,3,2] y) <{_QUANTIZATION}> {{
            xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
            w0d = DequantizeLinear(w0, ws, wz)  w1d = DequantizeLinear(w1, ws, wz)
            a = Conv(xd, w0d)  aq = QuantizeLinear(a, s, z)  ad = DequantizeLinear(aq, s, z)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(ad)
            pq = QuantizeLinear(p, s, z)  pd = DequantizeLinear(pq, s, z)
            b = Conv(pd, w1d)  bq = QuantizeLinear(b, s, z)  y = DequantizeLinear(bq, s, z)
        }}""",
        {"w0": _make_int8_weights(4, 8, 1, 1), "w1": _make_int8_weights(8, 4, 1, 1)},
    ),
    "f16": (
        """g (float16[1,16,4,4] x) => (float16[1,16,4,4] y) {
            a = Conv(x, w)  b = Tanh(a)  t = Transpose<perm = [0, 1, 3, 2]>(b)  y = Neg(t)
        }""",
        {"w": np.random.default_rng(0).standard_normal((16, 16, 1, 1)).astype(np.float16)},
    ),
    "control flow": (
        """g (float[2,3] x) => (float[2,3] y) <int64 count = {3}, bool yes = {1}> {
            outer = Exp(x)
            looped = Loop(count, yes, x) <body = body (int64 i, bool go, float[2,3] v) => (bool more, float[2,3] w) {
                more = Identity(go)  half = Sigmoid(v)  w = Add(half, outer)
            }>
            y = Sigmoid(looped)
        }""",
        {},
    ),
    "functions": (
        """g (float[1,16,4,4] x) => (float[1,16,4,4] y) {
            h = local.block(x, w0)  k = local.block(h, w1)  g = local.gated_unit(k)  y = Softmax(g)
        }
        <domain: "local", opset_import: ["" : 19]>
        block (v, w) => (out) { a = Conv(v, w)  b = Erf(a)  out = Tanh(b) }
        <domain: "local", opset_import: ["" : 19]>
        gated_unit (v) => (result) { gate = Sigmoid(v)  silu = Mul(v, gate)  result = Exp(silu) }""",
        {"w0": (16, 16, 1, 1), "w1": (16, 16, 1, 1)},
    ),
}  # fmt: skip
RESHAPED_GEMM = (
    "g (float[2,3,8] x) => (float[2,3,64] y) { product = MatMul(x, w)  sum = Add(product, bias)  y = Neg(sum) }",
    {"w": (8, 64), "bias": (64,)},
)
