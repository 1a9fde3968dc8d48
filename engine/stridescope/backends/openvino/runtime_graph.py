"""OpenVINO's runtime graph, live or as `benchmark_app -exec_graph_path` writes it.

It has each layer's format, kernel and time. It has no buffers or reasons, and those stay unknown.
"""

from collections import defaultdict
from collections.abc import Mapping
from graphlib import TopologicalSorter
from xml.etree.ElementTree import Element

from stridescope.backends.graph import EngineGraph, EngineNode, NodeKind
from stridescope.backends.openvino.runtime_execution import Plugin, RuntimeLayer, classify_execution
from stridescope.backends.openvino.runtime_tensors import parse_onednn_tag, read_output_tensors
from stridescope.document import Category

type LayerTimes = Mapping[str, tuple[float, float | None]]
"""The time and its interquartile range in µs, by layer name."""

GPU_NET_NAME = "runtime_gpu_graph"
_OPS = {
    "Result": "Output", "StridedSlice": "Crop", "Split": "Crop", "broadcast": "Broadcast", "Transpose": "Permute",
    "Concatenation": "Concat", "Const": "Constant",
}  # fmt: skip
_OPS_BY_CATEGORY: dict[Category, str] = {
    "io": "Input Output",
    "constant": "Constant",
    "shape": "ShapeOf shape_of",
    "movement": "Crop Concat Reshape Permute Broadcast Reorder",
    "convolution": "Convolution Deconvolution",
    "matrix": "Gemm FullyConnected MatMul scaled_dot_product_attention ScaledDotProductAttention",
    "pool": "Pooling Reduce",
    "normalise": "SoftMax Softmax MVN LRN rms RMS",
    "elementwise": "Eltwise Activation Subgraph select",
    "lookup": "Gather Resample Interpolate",
}
_CATEGORIES = {op: category for category, ops in _OPS_BY_CATEGORY.items() for op in ops.split()}
_KINDS: dict[str, NodeKind] = {"Input": "input", "Output": "output", "Constant": "constant", "Reorder": "reorder"}
_NEVER_CONSTANT = ("Output", "RandomUniform", "Multinomial", "MemoryInput", "MemoryOutput", "read_value", "assign")


def identify_plugin(net: Element) -> Plugin | None:
    """The GPU plugin has a fixed net name. The CPU plugin keeps the model's, and writes oneDNN format tags."""
    if net.get("name") == GPU_NET_NAME:
        return "GPU"
    formats = (data.get("outputLayouts", "") for data in net.iterfind("layers/layer/data"))
    return "CPU" if any(map(parse_onednn_tag, formats)) else None


def read_runtime_graph(net: Element, times: LayerTimes | None = None) -> EngineGraph:
    """Return the graph, with the names of OpenVINO's operations in each `origin`. `times` replace those in `net`.

    Raises:
        LookupError, ValueError: `net` is corrupt.
    """
    plugin = identify_plugin(net)
    layers = {layer.attrib["id"]: layer for layer in net.iterfind("layers/layer")}
    if not layers:
        raise ValueError("it has no layers")
    # A GPU layer repeats its single output once per consumer.
    ports = {
        layer_id: layer.findall("output/port")[: 1 if plugin == "GPU" else None] for layer_id, layer in layers.items()
    }
    edges = _read_edges(net, ports)
    data = {
        layer_id: next((element.attrib for element in layer.iterfind("data")), {}) for layer_id, layer in layers.items()
    }
    has_counters = any(fields.get("execTimeMcs", "").isdecimal() for fields in data.values())
    nodes: dict[str, EngineNode] = {}
    tensor_names: set[str] = set()
    for layer_id in _sort_layers(data, edges):
        node = nodes[layer_id] = _read_node(layers[layer_id], data[layer_id], times)
        node.outputs = read_output_tensors(node.name, ports[layer_id], data[layer_id], plugin)
        for tensor in node.outputs:
            # Layer names may repeat.
            while tensor.name in tensor_names:
                tensor.name += f"#{layer_id}"
            tensor_names.add(tensor.name)
        sources = [(nodes[source_id], port_index) for source_id, port_index in edges[layer_id]]
        _classify_node(node, layers[layer_id].attrib["type"], sources, plugin, has_counters)
    return EngineGraph(list(nodes.values()))


def _read_edges(net: Element, ports: Mapping[str, list[Element]]) -> dict[str, list[tuple[str, int]]]:
    """Return the producer's id and output index for each input, by layer id."""
    port_indices = {
        (layer_id, port.get("id")): index for layer_id in ports for index, port in enumerate(ports[layer_id])
    }
    edges: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for edge in sorted(net.iterfind("edges/edge"), key=lambda edge: int(edge.attrib["to-port"])):
        source_id = edge.attrib["from-layer"]
        port_index = port_indices[source_id, edge.get("from-port")] if len(ports[source_id]) > 1 else 0
        edges[edge.attrib["to-layer"]].append((source_id, port_index))
    return edges


def _sort_layers(data: Mapping[str, dict[str, str]], edges: Mapping[str, list[tuple[str, int]]]) -> list[str]:
    order = sorted(data, key=lambda layer_id: int(data[layer_id].get("execOrder", 0)))
    producers = {layer_id: [source_id for source_id, _ in edges[layer_id]] for layer_id in order}
    indices = {layer_id: index for index, layer_id in enumerate(order)}
    if any(indices[source_id] >= indices[layer_id] for layer_id in order for source_id in producers[layer_id]):
        return list(TopologicalSorter(producers).static_order())
    return order


def _read_node(layer: Element, data: Mapping[str, str], times: LayerTimes | None) -> EngineNode:
    layer_type, name, counter = layer.attrib["type"], layer.attrib["name"], data.get("execTimeMcs", "")
    op = _OPS.get(layer_type, layer_type)
    time_us, spread_us = float(counter) if counter.isdecimal() else None, None
    if times is not None:
        time_us, spread_us = times.get(name, (None, None))
    return EngineNode(
        id=f"{layer_type.lower()}_{layer.attrib['id']}",
        name=name,
        op=op,
        kind=_KINDS.get(op, "compute"),
        origin=list(filter(None, data.get("originalLayersNames", "").split(","))),
        category=_CATEGORIES.get(op),
        attributes={field: data[field] for field in ("runtimePrecision", "kv_cache_precision") if field in data},
        kernel=data.get("primitiveType", "undef"),
        time_us=time_us,
        spread_us=spread_us,
    )


def _classify_node(
    node: EngineNode, layer_type: str, sources: list[tuple[EngineNode, int]], plugin: Plugin | None, has_counters: bool
) -> None:
    """Connect `node` to `sources`, and decide whether it runs."""
    inputs = [tensor for source, index in sources for tensor in source.outputs[index : index + 1]]
    node.inputs = [tensor.name for tensor in inputs]
    is_input_constant = [source.kind == "constant" for source, _ in sources]
    # A constant subgraph runs once, at compile time.
    if sources and all(is_input_constant) and not node.time_us and node.op not in _NEVER_CONSTANT:
        node.kind = node.category = "constant"
    if node.kind in ("input", "output", "constant"):
        # A result repeats its producer's kernel and time, and an input's time is a wait.
        node.runs, node.kernel, node.time_us, node.spread_us = False, None, None, None
        return
    layer = RuntimeLayer(
        op=layer_type,
        name=node.name,
        kernel=node.kernel or "",
        time_us=node.time_us,
        has_counters=has_counters,
        is_movement=node.category == "movement",
        has_constant_data=bool(sources) and is_input_constant[0],
        inputs=inputs,
        outputs=node.outputs,
    )
    execution = classify_execution(layer, plugin)
    node.runs, node.copies = execution.ran, layer.is_movement and bool(execution.ran)
    node.kernel = node.kernel if execution.ran else None
    if layer.is_movement or execution.ran is None:
        node.in_place = execution.to_in_place_record()
