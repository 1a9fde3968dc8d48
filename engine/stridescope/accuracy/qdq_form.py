"""Rewrites integer ops as float ops between quantizers, so that the analysis sees every quantized format in one form.

A rewritten node keeps its id, so a tensor has the same port and the same value before and after.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stridescope.accuracy.tensor_graph import (
    VALUE_PRESERVING_KINDS,
    TensorGraph,
    collect_nodes,
    get_kind,
    make_constant_node,
    make_onnx_node,
    redirect_inputs,
)
from stridescope.importers.converter import pad_inputs
from stridescope.importers.graph_assembly import Port, link_nodes
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.ir import dims
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import Array, TensorType
from stridescope.ir.weights import Weight
from stridescope.ops.base import Input, Output

type OptionalPorts = list[Any]
"""A node's inputs by index, with None for an omitted one."""

_UNARY_KINDS = (
    "QLinearSigmoid",
    "QLinearLeakyRelu",
    "QLinearSoftmax",
    "QLinearGlobalAveragePool",
    "QLinearAveragePool",
)


def get_optional_inputs(node: Node, count: int) -> OptionalPorts:
    assert isinstance(node.op, OnnxOp)
    edges = iter(node.edges)
    ports: OptionalPorts = [next(edges) if is_present else None for is_present in node.op.present_inputs]
    return pad_inputs(ports[:count], count)


def convert_to_qdq_form(source: TensorGraph) -> Graph:
    """Return the graph in QDQ form, without the nodes that no output needs. Its new nodes have no types."""
    rewriter = _QdqRewriter(source)
    for node in source.graph:
        if rewriter.aliases:
            node = redirect_inputs(node, lambda port: rewriter.aliases.get(port, port))
        if not (isinstance(node.op, OnnxOp) and rewriter.rewrite_node(node, node.op)):
            rewriter.nodes[node.id] = node
    roots = [(node.id, 0) for node in source.graph if isinstance(node.op, Input | Output)]
    live_nodes, _ = collect_nodes(roots, rewriter.nodes.__getitem__, lambda port: False)
    nodes = [node for node in rewriter.nodes.values() if node.id in live_nodes]
    return replace(source.graph, nodes=link_nodes(nodes, {node.id: node.edges for node in nodes}))


class _QdqRewriter:
    def __init__(self, source: TensorGraph) -> None:
        self.source = source
        self.nodes: dict[str, Node] = {}
        self.aliases: dict[Port, Port] = {}
        """The new port of each output of a rewritten node that has several."""
        self._dequantized_ports: dict[tuple[Port | None, ...], Port] = {}
        opsets = (node.op.opset for node in source.graph if isinstance(node.op, OnnxOp) and not node.op.domain)
        self._opset = next(opsets, 13)

    def rewrite_node(self, node: Node, op: OnnxOp) -> bool:
        """Add the nodes that replace `node`, and return True, or return False if it stays as it is."""
        kind, attributes = get_kind(node), dict(op.attribute_values)
        if attributes.pop("channels_last", 0):
            return False
        match kind:
            case "QLinearConv" | "QLinearMatMul":
                inputs = get_optional_inputs(node, 9)
                return self._rewrite_product(node, kind[7:], attributes, inputs[:6], inputs[8], inputs[6:8])
            case "QGemm":
                inputs = get_optional_inputs(node, 9)
                return self._rewrite_product(node, "Gemm", attributes, inputs[:6], inputs[6], inputs[7:])
            case "QLinearAdd" | "QLinearMul":
                inputs = get_optional_inputs(node, 8)
                return self._rewrite_operator(node, kind[7:], attributes, inputs[:6], inputs[6:])
            case "QLinearConcat":
                inputs = get_optional_inputs(node, len(op.present_inputs))
                return self._rewrite_operator(node, "Concat", attributes, inputs[2:], inputs[:2])
            case _ if kind in _UNARY_KINDS:
                # Softmax flattens its input before opset 13.
                if (attributes.pop("opset", self._opset) < 13) != (self._opset < 13):
                    return False
                inputs = get_optional_inputs(node, 5)
                attributes |= {"axis": op.get("axis", -1)} if kind == "QLinearSoftmax" else {}
                return self._rewrite_operator(node, kind[7:], attributes, inputs[:3], inputs[3:])
            case "Mul":
                return self._rewrite_rescaled_product(node)
            case "MatMulIntegerToFloat" | "DynamicQuantizeMatMul":
                return self._rewrite_fused_product(node)
            case "MatMulNBits":
                return self._rewrite_packed_product(node, op)
            case "DequantizeLinear":
                return self._rewrite_lookup(node)
        return kind in (*VALUE_PRESERVING_KINDS, "Resize", "Split") and self._rewrite_integer_movement(node)

    def _add_op(self, node: Node, suffix: str, name: str, inputs: Sequence[Port | None], **attributes: Any) -> Port:
        """Add an op. With an empty `suffix` it replaces `node`."""
        present_inputs = list(filter(None, inputs))
        op = OnnxOp(name, "", self._opset, attributes, (True,) * len(present_inputs))
        tensor_name = self.source.get_name((node.id, 0)) + suffix.replace(".", "_")
        self.nodes[node.id + suffix] = make_onnx_node(node.id + suffix, op, present_inputs, tensor_name, node)
        return node.id + suffix, 0

    def _add_constant(self, node: Node, suffix: str, weight: Weight) -> Port:
        tensor_name = self.source.get_name((node.id, 0)) + suffix.replace(".", "_")
        self.nodes[node.id + suffix] = make_constant_node(node.id + suffix, weight, tensor_name)
        return node.id + suffix, 0

    def _dequantize_port(self, node: Node, operands: OptionalPorts, **attributes: Any) -> Port:
        """`operands` are the integers, the scale and the zero point. All readers of a tensor share one dequantizer."""
        key = tuple(operands)
        if key not in self._dequantized_ports:
            self._expose_lookup(*pad_inputs(operands, 3))
            suffix = f".dequantized{len(self._dequantized_ports)}"
            node_id, _ = self._dequantized_ports[key] = self._add_op(
                node, suffix, "DequantizeLinear", key, **attributes
            )
            # Reports show the name of the integers, since the file has no such tensor.
            name = self.nodes[key[0][0]].tensor_names[key[0][1]]
            self.nodes[node_id] = self.nodes[node_id].copy_with(name=name, tensor_names=(name,), origin=())
        return self._dequantized_ports[key]

    def _expose_lookup(self, rows: Port, scale: Port, zero_point: Port | None) -> None:
        """Rewrite a Gather of a table's integers that an integer op reads, whose parameters only that op names."""
        gather = self.nodes[rows[0]]
        is_lookup = get_kind(gather) == "Gather" and self.source.is_constant(gather.edges[0])
        if is_lookup and not self.source.is_constant(rows) and self._is_scalar(scale):
            assert isinstance(gather.op, OnnxOp)
            table = self._dequantize_port(gather, [gather.edges[0], scale, zero_point])
            parameters, attributes = [scale, zero_point], gather.op.attribute_values
            self._add_quantized_op(gather, "Gather", [table, gather.edges[1]], parameters, **attributes)

    def _add_quantized_op(
        self, node: Node, name: str, inputs: Sequence[Port | None], parameters: OptionalPorts, **attributes: Any
    ) -> bool:
        if parameters[0] is None:
            self._add_op(node, "", name, inputs, **attributes)
            return True
        zero_point = parameters[1] or self._add_constant(
            node, ".zero_point", Weight.from_array(np.zeros((), np.int8 if node.type.dtype == "i8" else np.uint8))
        )
        result = self._add_op(node, ".float", name, inputs, **attributes)
        self._add_op(node, "", "QuantizeLinear", [result, parameters[0], zero_point])
        return True

    def _rewrite_operator(
        self, node: Node, name: str, attributes: dict[str, Any], triples: OptionalPorts, parameters: OptionalPorts
    ) -> bool:
        inputs = [self._dequantize_port(node, triples[index : index + 3]) for index in range(0, len(triples), 3)]
        return self._add_quantized_op(node, name, inputs, parameters, **attributes)

    def _is_scalar(self, port: Port) -> bool:
        return (port[0] in self.source.graph.nodes and self.source.get_type(port).element_count == 1) or (
            get_kind(self.nodes[port[0]]) == "DynamicQuantizeLinear"
        )

    def _dequantize_factors(self, node: Node, operands: OptionalPorts, weight_axis: int) -> list[Port] | None:
        """`operands` has the integers, the scale and the zero point of the input, and then those of the weight."""
        if not self._is_scalar(operands[1]):
            return None
        if self._is_scalar(operands[4]):
            return [self._dequantize_port(node, operands[:3]), self._dequantize_port(node, operands[3:])]
        if self.source.get_type(operands[4]).rank != 1:
            return None
        axis = self.source.get_type(operands[3]).normalize_axis(weight_axis)
        return [self._dequantize_port(node, operands[:3]), self._dequantize_port(node, operands[3:], axis=axis)]

    def _rewrite_product(
        self,
        node: Node,
        name: str,
        attributes: dict[str, Any],
        operands: OptionalPorts,
        bias: Port | None,
        parameters: OptionalPorts,
    ) -> bool:
        scale_ports = operands[1], operands[4]
        weight_axis = 0 if name == "Conv" or attributes.get("transB") else -1
        if not all(map(self.source.is_constant, scale_ports)):
            return False
        if not (inputs := self._dequantize_factors(node, operands, weight_axis)):
            return False
        if bias:
            input_scale, weight_scale = (self.source.load_constant(port).squeeze() for port in scale_ports)
            scale = np.asarray(input_scale * weight_scale * attributes.get("alpha", 1), np.float32)
            scale_port = self._add_constant(node, ".bias_scale", Weight.from_array(scale))
            axis = {"axis": self.source.get_type(bias).rank - 1} if scale.ndim else {}
            inputs.append(self._dequantize_port(node, [bias, scale_port], **axis))
        return self._add_quantized_op(node, name, inputs, parameters, **attributes)

    def _rewrite_rescaled_product(self, node: Node) -> bool:
        """Match `Cast(MatMulInteger(a, b)) * (a_scale * b_scale)`, and the same for ConvInteger."""
        graph = self.nodes
        scales, cast = sorted(map(graph.__getitem__, node.inputs), key=lambda source: get_kind(source) == "Cast")
        if get_kind(cast) != "Cast" or get_kind(scales) != "Mul":
            return False
        product = graph[cast.inputs[0]]
        if get_kind(product) not in ("MatMulInteger", "ConvInteger") or not isinstance(product.op, OnnxOp):
            return False
        name = get_kind(product).removesuffix("Integer")
        a, b, a_zero, b_zero = get_optional_inputs(product, 4)
        a_scale, b_scale = sorted(scales.edges, key=lambda port: (not self._is_scalar(port), port[0] != a[0]))
        operands = [a, a_scale, a_zero, b, b_scale, b_zero]
        if not (inputs := self._dequantize_factors(node, operands, 0 if name == "Conv" else -1)):
            return False
        self._add_op(node, "", name, inputs, **product.op.attribute_values)
        origin = (*product.origin, *cast.origin, *scales.origin, *node.origin)
        self.nodes[node.id] = self.nodes[node.id].copy_with(name=product.name, origin=origin)
        return True

    def _rewrite_fused_product(self, node: Node) -> bool:
        if get_kind(node) == "DynamicQuantizeMatMul":
            a, b, b_scale, b_zero, bias = get_optional_inputs(node, 5)
            quantizer_id, _ = self._add_op(node, ".quantized", "DynamicQuantizeLinear", [a])
            quantizer = self.nodes[quantizer_id]
            self.nodes[quantizer_id] = quantizer.copy_with(
                op=replace(quantizer.op, requested_outputs=(True,) * 3),  # type: ignore[call-arg]
                tensor_names=tuple(f"{quantizer.name}_{index}" for index in range(3)),
            )
            a, a_scale, a_zero = ((quantizer_id, index) for index in range(3))
        else:
            a, b, a_scale, b_scale, a_zero, b_zero, bias = get_optional_inputs(node, 7)
        inputs = self._dequantize_factors(node, [a, a_scale, a_zero, b, b_scale, b_zero], -1)
        return bool(inputs and self._add_biased_product(node, inputs, bias))

    def _add_biased_product(self, node: Node, inputs: Sequence[Port], bias: Port | None) -> Port:
        product = self._add_op(node, ".product" if bias else "", "MatMul", inputs)
        return self._add_op(node, "", "Add", [product, bias]) if bias else product

    def _rewrite_packed_product(self, node: Node, op: OnnxOp) -> bool:
        a, packed, scales, zero_points, group_indices, bias = get_optional_inputs(node, 6)
        depth, column_count, bit_count, block_size = (op.get(name) for name in ("K", "N", "bits", "block_size"))
        has_float_zero_points = zero_points and self.source.get_type(zero_points).dtype != "u8"
        constants = filter(None, (packed, scales, zero_points))
        if group_indices or has_float_zero_points or not all(map(self.source.is_constant, constants)):
            return False
        block_count, declared_dtype = dims.ceil_divide(depth, block_size), {2: "uint2", 4: "uint4"}.get(bit_count)

        def add_transposed(suffix: str, dtype: str, row_count: Any, load: Callable[[], Array]) -> Port:
            type = TensorType(
                dtype, (row_count, column_count), declared_dtype=declared_dtype if dtype == "u8" else None
            )
            return self._add_constant(
                node, suffix, Weight(type, lambda: load().reshape(column_count, -1).T[:row_count])
            )

        def unpack_bytes(port: Port | None) -> Array:
            if port is None:
                return np.full((column_count, dims.estimate_size(block_count)), 1 << (bit_count - 1), np.uint8)
            shifts = np.arange(0, 8, bit_count, dtype=np.uint8)
            return self.source.load_constant(port)[..., None] >> shifts & np.uint8(2**bit_count - 1)

        load_scales = partial(self.source.load_constant, scales)
        operands = [
            add_transposed(".weight", "u8", depth, partial(unpack_bytes, packed)),
            add_transposed(".scale", self.source.get_type(scales).dtype, block_count, load_scales),
            add_transposed(".zero_point", "u8", block_count, partial(unpack_bytes, zero_points)),
        ]
        self._add_biased_product(node, [a, self._dequantize_port(node, operands, axis=0, block_size=block_size)], bias)
        return True

    def _rewrite_lookup(self, node: Node) -> bool:
        """Match `DequantizeLinear(Gather(table, indices))`."""
        rows, scale, zero_point = get_optional_inputs(node, 3)
        gather = self.nodes[rows[0]]
        if get_kind(gather) != "Gather" or not self.source.is_constant(gather.edges[0]) or not self._is_scalar(scale):
            return False
        assert isinstance(gather.op, OnnxOp)
        table = self._dequantize_port(node, [gather.edges[0], scale, zero_point])
        self._add_op(node, "", "Gather", [table, gather.edges[1]], **gather.op.attribute_values)
        self.nodes[node.id] = self.nodes[node.id].copy_with(name=gather.name, origin=gather.origin + node.origin)
        return True

    def _rewrite_integer_movement(self, node: Node) -> bool:
        """Match an op that moves the integers of a per-tensor quantizer."""
        quantizer, is_split = self.nodes[node.inputs[0]], get_kind(node) == "Split"
        if get_kind(quantizer) != "QuantizeLinear" or node.id in self.source.constant_ids:
            return False
        _, scale, zero_point = get_optional_inputs(quantizer, 3)
        if not self._is_scalar(scale) or (len(node.tensor_names) > 1 and not is_split):
            return False
        assert isinstance(node.op, OnnxOp)
        inputs = [self._dequantize_port(node, [node.edges[0], scale, zero_point]), *node.edges[1:]]
        moved = make_onnx_node(f"{node.id}.float", node.op, inputs, f"{node.name}_float", node)
        self.nodes[moved.id] = moved.copy_with(tensor_names=tuple(f"{name}_float" for name in node.tensor_names))
        for index, name in enumerate(node.tensor_names):
            suffix = f".quantized{index}" if is_split else ""
            port = self._add_op(node, suffix, "QuantizeLinear", [(moved.id, index), scale, zero_point])
            self.nodes[port[0]] = self.nodes[port[0]].copy_with(tensor_names=(name,))
            self.aliases |= {(node.id, index): port} if is_split else {}
        return True
