"""A runtime graph in OpenVINO's form for the detector example, with made-up times."""

from xml.etree.ElementTree import Element, ElementTree, SubElement

COPY = "generic_eltwise_ref__f32"
LAYERS = [
    # type, name, original names, kernel, time, features, inputs
    ("Input", "features", "features", "wait_for_events__f32", 500, 16, []),
    ("Convolution", "enter", "/c2f/enter/Conv/WithoutBiases,/c2f/enter/Conv", "convolution_gpu_ref__f32", 30, 32, [0]),
    ("Crop", "/c2f/Split.out1", "/c2f/Split", COPY, 6, 16, [1]),
    ("Crop", "/c2f/Split.out0", "/c2f/Split", COPY, 5, 16, [1]),
    ("Concat", "/c2f/Concat", "/c2f/Concat", "undef", "not_executed", 32, [3, 2]),
    ("Reorder", "its own", "", "reorder_data__f32", 2, 32, [4]),
    ("Result", "detections/sink_port_0_result", "detections", "reorder_data__f32", 2, None, [5]),
]


def write_runtime_graph(path, counters=True):
    net = Element("net", name="runtime_gpu_graph", version="11")
    layers, edges = SubElement(net, "layers"), SubElement(net, "edges")
    for index, (layer_type, name, originals, kernel, time, features, inputs) in enumerate(LAYERS):
        layer = SubElement(layers, "layer", id=str(index), name=name, type=layer_type)
        SubElement(
            layer, "data", execOrder=str(2 * index), execTimeMcs=str(time) if counters else "not_executed",
            originalLayersNames=originals, outputLayouts="b_fs_yx_fsv16", outputPrecisions="f32", primitiveType=kernel,
        )  # fmt: skip
        outputs = SubElement(layer, "output")
        for _ in (consumer for consumer in LAYERS if index in consumer[-1]):
            port = SubElement(outputs, "port")
            for size in (1, features, 40, 40):
                SubElement(port, "dim").text = str(size)
        for input_index, source in enumerate(inputs):
            SubElement(edges, "edge", {"from-layer": str(source), "to-layer": str(index), "to-port": str(input_index)})
    ElementTree(net).write(path)
    return path
