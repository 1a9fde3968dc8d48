"""Small float models, and their quantized forms."""

import logging
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper

import stridescope
from support import import_onnxruntime

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> graph '
CNN = """
<ir_version: 8, opset_import: ["": 17]>
cnn (float[batch, 4, 8, 8] x) => (float[batch, 10] y) {
    [conv1] c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    [relu1] r1 = Relu (c1)
    [pool] p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
    [conv2] c2 = Conv (p, w2, b2)
    [conv3] c3 = Conv (p, w3, b3)
    [add] s = Add (c2, c3)
    [relu2] r2 = Relu (s)
    [flatten] f = Flatten (r2)
    [dense] y = Gemm <transB = 1> (f, w4, b4)
}
"""
CNN_WEIGHTS = {
    "w1": (16, 4, 3, 3), "b1": (16,), "w2": (8, 16, 1, 1), "b2": (8,), "w3": (8, 16, 1, 1), "b3": (8,),
    "w4": (10, 128), "b4": (10,),
}  # fmt: skip
ENCODER = """
<ir_version: 8, opset_import: ["": 17]>
encoder (int64[1, sequence] ids) => (float[1, sequence, 32] y) <int64[1] last = {32}, int64[1] zero = {0}> {
    [embed] e = Gather (table, ids)
    [query] q = MatMul (e, wq)
    [key] k = MatMul (e, wk)
    [transpose] kt = Transpose <perm = [0, 2, 1]> (k)
    [scores] s = MatMul (q, kt)
    [softmax] p = Softmax (s)
    [value] v = MatMul (e, wv)
    [mix] m = MatMul (p, v)
    [shape] leading = Shape (ids)
    [pattern] pattern = Concat <axis = 0> (leading, last)
    [reshape] r = Reshape (m, pattern)
    [project] o = MatMul (r, wo)
    [bias] y = Add (o, bo)
}
"""
ENCODER_WEIGHTS = {"table": (50, 32), "wq": (32, 32), "wk": (32, 32), "wv": (32, 32), "wo": (32, 32), "bo": (32,)}


def build_model(text, weight_shapes, **weights):
    """Parse `text`, and add `weights` and a random weight for each of `weight_shapes`."""
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in weight_shapes.items():
        fan_in = np.prod(shape[1:]) if name != "table" else 1
        weights.setdefault(name, (rng.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def save_model(model, path):
    onnx.save(model, path)
    return path


def save_pair(directory, signature, reference_body, candidate_body, **weights):
    return [
        save_model(build_model(f"{HEADER}{signature} {{ {body} }}", {}, **weights), directory / f"{role}.onnx")
        for role, body in (("reference", reference_body), ("candidate", candidate_body))
    ]


def generate_images(seed=0, batch=4):
    return {"x": np.random.default_rng(seed).standard_normal((batch, 4, 8, 8), np.float32)}


def generate_tokens(seed=0, length=12):
    return {"ids": np.random.default_rng(seed).integers(0, 50, (1, length))}


def compute_tensors(model, inputs, names, directory):
    """Return the tensors `names` from a copy of `model` that has them as outputs."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    output_names = {output.name for output in model.graph.output}
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in output_names)
    return stridescope.compile(save_model(exposed, directory / "exposed.onnx"), "reference").run(inputs)


def compute_sqnr_db(expected, actual):
    noise = max(np.linalg.norm(actual.astype(np.float64) - expected), 1e-30)
    return 20 * np.log10(np.linalg.norm(expected) / noise)


def quantize_qdq(model, inputs, directory, float_layers=(), scale_factors=None):
    """Quantize each Conv, Gemm and MatMul not in `float_layers`: its weight to i8, and its output to u8.

    `scale_factors` corrupts the scales of tensors, by name. A weight's integers are those of the intact scale.
    """
    quantized, factors = onnx.ModelProto.FromString(model.SerializeToString()), scale_factors or {}
    graph, nodes = quantized.graph, []
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values = compute_tensors(model, inputs, [node.output[0] for node in graph.node], directory)

    def add_parameters(name, scale, zero_point):
        arrays = {f"{name}_scale": np.float32(scale * factors.get(name, 1)), f"{name}_zero": zero_point}
        graph.initializer.extend(numpy_helper.from_array(np.asarray(array), key) for key, array in arrays.items())
        return list(arrays)

    for node in model.graph.node:
        node = onnx.NodeProto.FromString(node.SerializeToString())
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[1] not in weights or node.name in float_layers:
            nodes.append(node)
            continue
        weight, output = node.input[1], node.output[0]
        scale = np.abs(weights[weight]).max() / 127
        [tensor] = (tensor for tensor in graph.initializer if tensor.name == weight)
        tensor.CopyFrom(numpy_helper.from_array(np.rint(weights[weight] / scale).astype(np.int8), f"{weight}_integers"))
        operands = [tensor.name, *add_parameters(weight, scale, np.int8(0))]
        scale = np.ptp(values[output]) / 255
        parameters = add_parameters(output, scale, np.uint8(np.rint(-values[output].min() / scale)))
        node.output[0] = f"{output}_raw"
        nodes += [
            helper.make_node("DequantizeLinear", operands, [weight]),
            node,
            helper.make_node("QuantizeLinear", [node.output[0], *parameters], [f"{output}_integers"]),
            helper.make_node("DequantizeLinear", [f"{output}_integers", *parameters], [output]),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
    return quantized


def quantize_with_onnxruntime(form, source_path, inputs):
    """Write the `form` of a model with ONNX Runtime's tools, and return its path."""
    import_onnxruntime()
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16

    class SampleReader(quantization.CalibrationDataReader):
        def __init__(self):
            self.samples = [inputs]

        def get_next(self):
            return self.samples.pop() if self.samples else None

    path, u8 = source_path.with_name(f"{source_path.stem}-{form}.onnx"), quantization.QuantType.QUInt8
    logging.disable(logging.WARNING)
    try:
        if form == "f16":
            onnx.save(convert_float_to_float16(onnx.load(source_path), keep_io_types=True), path)
        elif form == "dynamic":
            quantization.quantize_dynamic(source_path, path, weight_type=u8)
        else:
            file_format = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
            options = {"per_channel": True, "reduce_range": True, "activation_type": u8}
            quantization.quantize_static(source_path, path, SampleReader(), file_format, **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def rename_tensors(model):
    """Give every node and inner tensor a number as its name, as some converters do."""
    graph = model.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, str(len(names)))
    for index, node in enumerate(graph.node):
        node.name = f"node{index}"
        for field in (node.input, node.output):
            field[:] = [names.setdefault(name, str(len(names))) for name in field]
    del graph.value_info[:]
    return model


def analyze(reference, candidate=None, inputs=None, device="reference", **options):
    with warnings.catch_warnings(action="ignore"):
        return stridescope.analyze_accuracy(reference, candidate, inputs, device=device, **options)


def index_by_name(records, key="name"):
    return {record[key]: record for record in records}
