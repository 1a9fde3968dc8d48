"""Reads a quantizer's parameters from the nodes that each format expresses it with."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stridescope.accuracy.qdq_form import get_optional_inputs
from stridescope.accuracy.tensor_graph import TensorFamily, TensorGraph, get_kind
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.dtypes import NARROW_TYPES
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.importers.openvino.ops import IrOp
from stridescope.ir import dims
from stridescope.ir.graph import Node
from stridescope.ir.types import DTYPES, Array, TensorType, is_integer

_MAX_BIT_COUNT = 16
"""Wider integers, such as those of a bias, have too many levels for their statistics to say anything."""


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Maps x to the level `clip(round(x / scale + zero_point), low, high)`."""

    name: str
    dtype: str
    low: int
    high: int
    scale: Array
    """It broadcasts against the tensor, as does `zero_point`."""
    zero_point: Array
    granularity: Literal["tensor", "channel", "block"] = "tensor"
    is_dynamic: bool = False
    """If so, `calibrate` gives the parameters."""
    shape: tuple[int, ...] | None = None
    """For a weight, the shape in which it is quantized."""

    def calibrate(self, minimum: float, maximum: float) -> "Quantizer":
        """Return the parameters that DynamicQuantizeLinear computes for this range, or `self` if they are static."""
        if not self.is_dynamic:
            return self
        scale = np.array((max(maximum, 0) - min(minimum, 0)) / 255 or 1, np.float32)
        return Quantizer(self.name, "u8", 0, 255, scale, np.rint(-min(minimum, 0) / scale), is_dynamic=True)

    def has_equal_parameters(self, other: "Quantizer") -> bool:
        return (
            (self.low, self.high, self.is_dynamic) == (other.low, other.high, other.is_dynamic)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )


def find_activation_quantizer(graph: TensorGraph, family: TensorFamily) -> Quantizer | None:
    """Return the last static quantizer of a tensor, or else a dynamic one that reads it."""
    for node in reversed(family.conversions):
        if get_kind(node) in ("DequantizeLinear", "FakeQuantize"):
            return _read_quantizer(graph, node)
    for node in family.readers:
        if get_kind(node) == "DynamicQuantizeLinear":
            return Quantizer(node.name, "u8", 0, 255, np.ones(()), np.zeros(()), is_dynamic=True)
    return None


def find_weight_quantizer(graph: TensorGraph, port: Port) -> Quantizer | None:
    node = _skip_kinds(graph, port, "Reshape", "Cast", "Identity")
    return _read_decompression(graph, node) if get_kind(node) == "Mul" else _read_quantizer(graph, node)


def _skip_kinds(graph: TensorGraph, port: Port, *kinds: str) -> Node:
    node = graph.graph[port[0]]
    while get_kind(node) in kinds:
        node = graph.graph[node.inputs[0]]
    return node


def _load_parameter(graph: TensorGraph, port: Port | None) -> Array:
    return graph.load_constant(port).astype(np.float32) if port else np.zeros((), np.float32)


def _get_static_shape(graph: TensorGraph, node: Node) -> tuple[int, ...] | None:
    return tuple(map(dims.estimate_size, node.type.shape)) if node.id in graph.constant_ids else None


def _get_granularity(scale: Array) -> Literal["tensor", "channel", "block"]:
    varying_axis_count = sum(size > 1 for size in scale.shape)
    return "block" if varying_axis_count > 1 else "channel" if varying_axis_count else "tensor"


def _create_integer_quantizer(
    graph: TensorGraph, node: Node, type: TensorType, scale: Array, zero_point: Array
) -> Quantizer | None:
    bit_count = NARROW_TYPES[type.declared_dtype][1] if type.declared_dtype else 8 * DTYPES[type.dtype].itemsize
    if not is_integer(type.dtype) or bit_count > _MAX_BIT_COUNT:
        return None
    low, dtype = -(2 ** (bit_count - 1)) if type.dtype[0] == "i" else 0, f"{type.dtype[0]}{bit_count}"
    high, shape = low + 2**bit_count - 1, _get_static_shape(graph, node)
    return Quantizer(node.name, dtype, low, high, scale, zero_point, _get_granularity(scale), shape=shape)


def _read_quantizer(graph: TensorGraph, node: Node) -> Quantizer | None:
    if isinstance(node.op, IrOp) and get_kind(node) == "FakeQuantize":
        low, high = (_load_parameter(graph, port) for port in node.edges[1:3])
        level_count = node.op.get_int("levels")
        scale, shape = np.asarray((high - low) / (level_count - 1)), _get_static_shape(graph, node)
        zero_point = np.divide(-low, scale, out=np.zeros_like(scale), where=scale != 0)
        dtype = f"u{(level_count - 1).bit_length()}"
        return Quantizer(node.name, dtype, 0, level_count - 1, scale, zero_point, _get_granularity(scale), shape=shape)
    if not isinstance(node.op, OnnxOp) or get_kind(node) != "DequantizeLinear":
        return None
    integers, *parameter_ports = get_optional_inputs(node, 3)
    type, op = graph.get_type(integers), node.op

    def align_parameter(parameter: Array) -> Array:
        if parameter.size == 1:
            return parameter.reshape(())
        axis = type.normalize_axis(op.get("axis", 1))
        if block_size := op.get("block_size", 0):
            return parameter.take(np.arange(dims.estimate_size(type.shape[axis])) // block_size, axis)
        return parameter.reshape(-1, *[1] * (type.rank - axis - 1))

    scale, zero_point = (align_parameter(_load_parameter(graph, port)) for port in parameter_ports)
    return _create_integer_quantizer(graph, node, type, scale, zero_point)


def _read_decompression(graph: TensorGraph, node: Node) -> Quantizer | None:
    """Match `(Convert(integers) - zero_point) * scale`, in which NNCF stores a weight."""
    source, zero_point_port = graph.graph[node.inputs[0]], None
    if get_kind(source) == "Sub":
        source, zero_point_port = graph.graph[source.inputs[0]], source.edges[1]
    type = _skip_kinds(graph, (source.id, 0), "Cast").type
    scale, zero_point = (_load_parameter(graph, port) for port in (node.edges[1], zero_point_port))
    return _create_integer_quantizer(graph, node, type, scale, zero_point)
