"""The graph of a session that cannot save its model, because a provider compiled a part of it."""

from collections.abc import Sequence

import onnx

from stridescope.backends.graph import EngineGraph
from stridescope.backends.onnxruntime.graph_reader import build_engine_graph
from stridescope.backends.onnxruntime.trace import TraceRun
from stridescope.backends.source import SourceModel


def build_traced_graph(runs: Sequence[TraceRun], source: SourceModel) -> EngineGraph:
    """Return the nodes that the profile lists, without edges. Only a node that kept its name has an origin."""
    protos = [
        onnx.helper.make_node(
            event.op_type,
            [],
            [f"{event.name}:{index}" for index, _ in enumerate(event.get_types("output_type_shape"))],
            event.name,
        )
        for event in (runs[-1].events if runs else ())
    ]
    graph = build_engine_graph(onnx.ModelProto(graph=onnx.GraphProto(node=protos)), runs)
    source_ids = {node["name"]: node["id"] for node in source.nodes.values() if node["inputs"] and node["outputs"]}
    for node in graph.nodes:
        node.origin = [source_ids[name] for name in node.origin if name in source_ids]
        for tensor in node.outputs:
            tensor.format = None
    graph.notices.append(
        "The provider compiles a part of the model, so ONNX Runtime exposes only its profile: "
        "nodes and times, without edges, layouts, values or passes."
    )
    return graph
