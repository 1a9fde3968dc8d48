"""Generated TensorRT files: a convolution block with an eliminated concatenation, in both schemas."""

import json

LINEAR = "Row major linear FP32", "Float", "(Linear) Row major linear format"
CHANNELS_LAST = "Channel major FP16 format where channel % 8 == 0", "Half", "Channel major format where C % 8 == 0"
STEM = "/stem/Conv + PWN(PWN(/stem/Sigmoid), /stem/Mul)"
INPUT_COPY = f"Reformatting CopyNode for Input Tensor 0 to {STEM}"
TIMES_MS = {INPUT_COPY: 0.01, STEM: 0.05, "/side/Conv": 0.03, "stem copy": 0.004, "/Flatten": 0.0, "/head/Gemm": 0.02}


def make_tensor(name, shape, description=CHANNELS_LAST, version=10):
    fields = (
        {"Format/Datatype": description[0]} if version < 11 else {"Datatype": description[1], "Format": description[2]}
    )
    return {"Name": name, "Location": "Device", "Dimensions": shape, **fields}


def make_layer(name, layer_type, inputs, outputs, source_names=(), **fields):
    metadata = "\x1f".join(f"[ONNX Layer: {source_name}]" for source_name in source_names)
    return {"Name": name, "LayerType": layer_type, "Inputs": inputs, "Outputs": outputs, "Metadata": metadata, **fields}


def build_layer_info(version=10):
    def tensor(name, channel_count, description=CHANNELS_LAST):
        return [make_tensor(name, [1, channel_count, 4, 4], description, version)]

    flat, scores = ([make_tensor(name, [1, size], LINEAR, version)] for name, size in (("flat", 384), ("y", 10)))
    stem_sources = ["/stem/Conv", "/stem/Sigmoid", "/stem/Mul"]
    stem_fields = {"TacticName": "sm80_xmma_fprop", "Weights": {"Type": "Half", "Count": 24}}
    layers = [
        make_layer(INPUT_COPY, "Reformat", tensor("x", 3, LINEAR), tensor("x copy", 3), Origin="REFORMAT"),
        make_layer(STEM, "CaskConvolution", tensor("x copy", 3), tensor("stem", 8), stem_sources, **stem_fields),
        make_layer("/side/Conv", "CaskConvolution", tensor("stem", 8), tensor("joined", 16), ["/side/Conv"]),
        make_layer("stem copy", "Reformat", tensor("stem", 8), tensor("joined", 8), ["/Concat"], Origin="CONCAT"),
        make_layer("/Flatten", "NoOp", tensor("joined", 24), flat),
        make_layer("/head/Gemm", "gemm", flat, scores, ["/head/Gemm"]),
    ]
    if version < 11:
        return {"Layers": layers, "Bindings": ["x", "y"]}
    io_tensors = [
        {"Name": "x", "IOMode": "Input", "DataType": "FP32", "Dimensions": [-1, 3, 4, 4]},
        {"Name": "y", "IOMode": "Output", "DataType": "FP32", "Dimensions": [-1, 10]},
    ]
    return {"Layers": layers, "I/O Tensors": io_tensors}


def write_layer_info(directory, content=None):
    path = directory / "layers.json"
    path.write_text(json.dumps(content or build_layer_info(), indent=1), "utf-8")
    return path


def write_profile(directory, times_ms=None):
    """Write (name, median) pairs as trtexec does, without escaping the names."""
    lines = [
        f', {{ "name" : "{name}", "timeMs" : {20 * time}, "averageMs" : {2 * time}, '
        f'"medianMs" : {time}, "percentage" : -nan }}'
        for name, time in times_ms or TIMES_MS.items()
    ]
    path = directory / "profile.json"
    path.write_text("\n".join(["[", '  { "count" : 10 }', *lines, "]\n"]), "utf-8")
    return path


SOURCE_MODEL = """<ir_version: 8, opset_import: ["": 17]> block (float[1, 3, 4, 4] x, float[8, 3, 1, 1] w0,
    float[16, 8, 1, 1] w1, float[384, 10] w2) => (float[1, 10] y) {
    ["/stem/Conv"] product = Conv(x, w0)
    ["/stem/Sigmoid"] gate = Sigmoid(product)
    ["/stem/Mul"] stem = Mul(product, gate)
    ["/side/Conv"] side = Conv(stem, w1)
    ["/Concat"] joined = Concat<axis=1>(side, stem)
    ["/Flatten"] flat = Flatten(joined)
    ["/head/Gemm"] y = Gemm(flat, w2)
}"""
