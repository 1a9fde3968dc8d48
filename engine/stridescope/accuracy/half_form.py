"""Makes the rounding of an f16 plan explicit, as casts in the graph, so that it can be undone one layer at a time."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from stridescope.accuracy.tensor_graph import TensorGraph, make_constant_node, make_onnx_node
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import TensorType
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.passes.precision import F16_MAX

_CAST_TO_F16, _CAST_TO_F32 = (
    OnnxOp("Cast", "", 13, {"to": element_type}, (True,)) for element_type in (TensorProto.FLOAT16, TensorProto.FLOAT)
)


def insert_half_casts(source: TensorGraph, plan_graph: Graph, half_ports: Collection[Port]) -> Graph:
    """Return the graph with a pair of casts on each weight that `plan_graph` narrows, and on each of `half_ports`.

    The second cast of an activation takes over its node's id, so the tensor keeps its port.
    """
    ids_with_half_weights = {
        origin_id
        for node in plan_graph
        if any(isinstance(plan_graph[key].op, Constant) and plan_graph[key].type.dtype == "f16" for key in node.inputs)
        for origin_id in node.origin
    }
    nodes: dict[str, Node] = {}
    for node in source.graph:
        if node.id in ids_with_half_weights and node.op.category in ("convolution", "matrix", "lookup"):
            edges = [_narrow_weight(source, port, nodes) for port in node.edges[:2]] + node.edges[2:]
            node = node.copy_with(inputs=tuple(key for key, _ in edges), ports=tuple(index for _, index in edges))
        if (node.id, 0) not in half_ports or len(node.types) != 1 or node.type.dtype != "f32":
            nodes[node.id] = node
            continue
        name, wide_id, half_id = source.get_name((node.id, 0)), f"{node.id}.f32", f"{node.id}.f16"
        nodes[wide_id] = node.copy_with(id=wide_id, tensor_names=(f"{name}_f32",))
        nodes[half_id] = make_onnx_node(half_id, _CAST_TO_F16, [(wide_id, 0)], f"{name}_f16", node)
        nodes[node.id] = make_onnx_node(node.id, _CAST_TO_F32, [(half_id, 0)], name, node).copy_with(
            name=f"{name}_cast"
        )
    return replace(source.graph, nodes=nodes)


def _narrow_weight(source: TensorGraph, port: Port, nodes: dict[str, Node]) -> Port:
    """Add an f16 copy of the weight at `port` and a cast to f32, and return the cast's port."""
    type, name = source.get_type(port), source.get_name(port)
    if not source.is_constant(port) or type.dtype != "f32" or type.rank < 2:
        return port
    half_id, wide_id = f"{port[0]}.f16_{port[1]}", f"{port[0]}.f32_{port[1]}"
    weight = Weight(
        TensorType("f16", type.shape), lambda: source.load_constant(port).clip(-F16_MAX, F16_MAX).astype(np.float16)
    )
    nodes[half_id] = make_constant_node(half_id, weight, f"{name}_f16")
    nodes[wide_id] = make_onnx_node(wide_id, _CAST_TO_F32, [(half_id, 0)], f"{name}_f32", source.graph[port[0]])
    return wide_id, 0
