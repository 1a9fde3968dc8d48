"""Small models for the tests of OpenVINO, as ONNX and as IR."""

import numpy as np
import onnx

from support import import_openvino

_HEADER = '<ir_version: 9, opset_import: ["": 18]>'


def make_weights(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) / 4


def save_model(directory, text, suffix=".onnx", **initializers):
    model = onnx.parser.parse_model(_HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in initializers.items())
    onnx.save(model, path := directory / "model.onnx")
    if suffix == ".xml":
        openvino = import_openvino()
        openvino.save_model(openvino.convert_model(path), path := path.with_suffix(suffix), compress_to_fp16=False)
    return path


def save_residual_model(directory, suffix=".onnx"):
    """Each Add is fused into a convolution, in place, only while nothing else reads its other operand."""
    text = """g (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
        stem = Conv(x, w) first = Relu(stem)
        inner_a = Conv(first, w) a = Conv(inner_a, w) sum_a = Add(a, first) second = Relu(sum_a)
        inner_b = Conv(second, w) b = Conv(inner_b, w) sum_b = Add(b, second) third = Relu(sum_b)
        pooled = Softmax<axis=1>(third) squashed = Tanh(pooled) y = Softmax<axis=2>(squashed)
    }"""
    return save_model(directory, text, suffix, w=make_weights(16, 16, 1, 1))


def save_attention_model(directory, suffix=".onnx", shape="batch, sequence"):
    """GPT-2's projection: a Split, whose parts are reshaped to a target that is computed from their own shapes."""
    parts = "".join(
        f"""{name}_sizes = Shape<end=2>({name}) {name}_target = Concat<axis=0>({name}_sizes, head_sizes)
        {name}_heads = Reshape({name}, {name}_target) """
        for name in "qk"
    )
    text = f"""g (float[{shape}, 16] x) => (float[?, 2, ?, ?] y)
        <int64[2] head_sizes = {{2, 8}}, float scale = {{0.25}}> {{
        qk = MatMul(x, w) q, k = Split<axis=2, num_outputs=2>(qk) {parts}
        q_t = Transpose<perm=[0, 2, 1, 3]>(q_heads) k_t = Transpose<perm=[0, 2, 3, 1]>(k_heads)
        scores = MatMul(q_t, k_t) scaled = Mul(scores, scale) probabilities = Softmax(scaled) y = Tanh(probabilities)
    }}"""
    return save_model(directory, text, suffix, w=make_weights(16, 32))


def save_quantized_model(directory, weight_limit):
    text = """g (float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y) <float scale = {0.01}, uint8 zero = {0}> {
        levels = QuantizeLinear(x, scale, zero) activations = DequantizeLinear(levels, scale, zero)
        weights = DequantizeLinear(w, scale) y = Conv(activations, weights)
    }"""
    return save_model(directory, text, w=np.full((16, 16, 1, 1), weight_limit, np.int8))


def create_variable(name, shape):
    openvino = import_openvino()
    info = openvino.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = openvino.PartialShape(shape), openvino.Type.f32, name
    return openvino.op.util.Variable(info)


def save_stateful_model(directory):
    """The variable `total` accumulates the input."""
    openvino = import_openvino()
    ops, x = openvino.opset13, openvino.opset13.parameter([2, 4], np.float32, name="x")
    x.output(0).set_names({"x"})
    variable = create_variable("total", [2, 4])
    total = ops.add(ops.read_value(ops.constant(np.zeros((2, 4), np.float32)), variable), x, name="sum")
    result = ops.result(ops.softmax(total, 1, name="y"))
    openvino.save_model(openvino.Model([result], [ops.assign(total, variable)], [x]), directory / "model.xml", False)
    return directory / "model.xml"


def save_cached_attention_model(directory):
    """Attention over a key-value cache in the variables `past_k` and `past_v`, in the form that the plugin fuses."""
    openvino = import_openvino()
    ops = openvino.opset13
    q, k, v = (ops.parameter([-1, 2, -1, 32], np.float32, name=name) for name in "qkv")
    beam_indices = ops.parameter([-1], np.int32, name="beam_idx")
    empty_shape = ops.concat([ops.gather(ops.shape_of(q), [0], 0), ops.constant(np.array([2, 0, 32]))], 0)
    caches, sinks = [], []
    for current in (k, v):
        variable = create_variable(f"past_{current.get_friendly_name()}", [-1, 2, -1, 32])
        past = ops.read_value(ops.broadcast(np.float32(0), empty_shape), variable)
        caches.append(ops.concat([ops.gather(past, beam_indices, 0), current], 2))
        sinks.append(ops.assign(caches[-1], variable))
    result = ops.result(ops.scaled_dot_product_attention(q, *caches, name="y"))
    openvino.save_model(openvino.Model([result], sinks, [q, k, v, beam_indices]), directory / "model.xml", False)
    return directory / "model.xml"


def save_fake_quantized_model(directory, low):
    """Two convolutions in the form that NNCF writes, with 7-bit weights. Activations span `low` to 2."""
    openvino = import_openvino()
    ops = openvino.opset13
    value = x = ops.parameter([1, 16, 8, 8], np.float32, name="x")
    weights = np.rint(make_weights(16, 16, 1, 1) * 60).clip(-63, 63).astype(np.int8)
    for name in ("first", "second"):
        value = ops.fake_quantize(value, *map(np.float32, (low, 2, low, 2)), 256, name=name)
        scaled_weights = ops.multiply(ops.convert(ops.constant(weights), np.float32), np.float32(0.01))
        value = ops.convolution(value, scaled_weights, (1, 1), (0, 0), (0, 0), (1, 1))
    openvino.save_model(openvino.Model([value], [x]), directory / "model.xml", False)
    return directory / "model.xml"
