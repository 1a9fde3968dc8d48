"""Which source tensor each tensor of an optimized graph holds. ONNX Runtime records no provenance.

Most tensors keep their names. The others follow from the node that computes them, or from a node that reads them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from stridescope.backends.onnxruntime.layouts import AxisOrder, is_blocked_reorder, is_channels_last_op, preserves_axes
from stridescope.backends.onnxruntime.protos import NCHWC_DOMAIN, StoredType, get_attribute
from stridescope.backends.onnxruntime.source_paths import SourceGraph, SourcePort, is_inlined
from stridescope.backends.source import SourceModel
from stridescope.document import NodeRecord
from stridescope.ir.formats import Format

_GENERATED_SUFFIX = re.compile(r"(_token_\d+)+$")
_COPY_SUFFIX = re.compile(r"/duplicated(_token_\d+)*$")
_BLOCKED_NODE_NAME = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_\d+)*")
_CAST_PREFIX = "InsertedPrecisionFreeCast_"
_INLINED_PREFIX = "_inlfunc_"
_FUSED_PREFIX = re.compile(r"^(Nhwc)?(Fused|QLinear|Q(?=Gemm))?")
_SOURCE_OPS = {"Upsample": ("Resize", "Upsample"), "Gemm": ("Gemm", "MatMul"), "Add": ("Add", "Sum")}
_FOLDED_OPS = ("BatchNormalization", "Mul", "Add")
"""With constant operands, these are folded into the weights of the Conv before them."""
_FUSED_PATTERNS = {
    "QuickGelu": (("Sigmoid", "Mul"), ("Mul", "Sigmoid", "Mul")),
    "Gelu": (("Div", "Erf", "Add", "Mul", "Mul"), ("Div", "Erf", "Add", "Mul")),
}
_QUANTIZED_DTYPES = ("u8", "i8", "u16", "i16")


class SourceValue(NamedTuple):
    port: SourcePort
    order: AxisOrder | None = None
    """None if the tensor has the source's axis order, or is blocked."""


def find_named_tensor(node: onnx.NodeProto) -> str | None:
    """Return the source tensor after which NchwcTransformer named `node`."""
    match = _BLOCKED_NODE_NAME.fullmatch(node.name) if node.domain == NCHWC_DOMAIN else None
    return match[1] if match else None


class SourceMapping:
    """The mapping of the optimized `nodes`, which are in topological order, to `source`."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        types: Mapping[str, StoredType],
        blocked_names: set[str],
        constant_names: set[str],
        source: SourceModel,
    ) -> None:
        self.graph = SourceGraph(source)
        self.values: dict[str, SourceValue] = {}
        """By optimized tensor name."""
        self.principal_nodes: dict[int, NodeRecord] = {}
        """By node index, the source node that has the same op: the Conv of a fused Conv."""
        self.inserted_indices: set[int] = set()
        """The nodes that only convert a layout or a dtype, and that the source model does not have."""
        self._types, self._blocked_names, self._constant_names = types, blocked_names, constant_names
        self._claimed_ids: set[str] = set()
        self._map_kept_names(nodes)
        for index, node in enumerate(nodes):
            if principal := self._find_principal_by_name(node):
                self._claim_principal(index, principal)
        for index, node in enumerate(nodes):
            self._map_outputs(index, node)
        for index, node in reversed(list(enumerate(nodes))):
            self._map_input(index, node)
        # A reorder that absorbed one of the source's Transposes computes that node.
        self.inserted_indices -= {
            index
            for index in self.inserted_indices
            if is_blocked_reorder(nodes[index]) and get_attribute(nodes[index], "channels_last")
        }

    def get_source_name(self, tensor_name: str) -> str | None:
        return self.graph.get_tensor(self.values[tensor_name].port)["name"] if tensor_name in self.values else None

    def _map_kept_names(self, nodes: Sequence[onnx.NodeProto]) -> None:
        # A layout pass names its outputs after nodes, and a node may have the name of a removed tensor.
        generated_names = self._blocked_names.union(*(node.output for node in nodes if is_channels_last_op(node)))
        for name in {name for node in nodes for name in (*node.input, *node.output)} - generated_names:
            if port := self._find_port(name):
                self.values[name] = SourceValue(port)

    def _find_port(self, name: str | None) -> SourcePort | None:
        """Return the source tensor that has `name`, or whose f32 form, second copy or inlined form has it."""
        if not name:
            return None
        ports, base_name = self.graph.ports_by_name, _COPY_SUFFIX.sub("", name.removeprefix(_CAST_PREFIX))
        if port := ports.get(name) or ports.get(base_name):
            return port
        # The function's name, which may contain underscores, lies between the prefix and the tensor's name.
        for separator in re.finditer("_", base_name if base_name.startswith(_INLINED_PREFIX) else ""):
            port = ports.get(base_name[separator.end() :])
            if port and is_inlined(port.node_id) and _is_call_of(port.node_id, base_name[: separator.start()]):
                return port
        return None

    def _claim_principal(self, index: int, principal: NodeRecord) -> None:
        self.principal_nodes[index] = principal
        self._claimed_ids.add(principal["id"])

    def _find_principal_by_name(self, node: onnx.NodeProto) -> NodeRecord | None:
        source_ops = _list_source_ops(node)
        if (tensor_name := find_named_tensor(node)) and (port := self._find_port(tensor_name)):
            candidate = self.graph.nodes[port.node_id]
            if not node.name.startswith(f"{tensor_name}_nchwc"):
                return candidate  # A BatchNormalization or a Mul that became a depthwise Conv.
            # The name is that of the last tensor that earlier passes fused into the node.
            while candidate["op"] not in source_ops and len(inputs := self.graph.get_variable_inputs(candidate)) == 1:
                candidate = self.graph.nodes[inputs[0].node_id]
            return candidate if candidate["op"] in source_ops else None
        if node.output and (value := self.values.get(node.output[0])):
            candidate = self.graph.nodes[value.port.node_id]
            if candidate["op"] in source_ops and not node.name.startswith(_CAST_PREFIX):
                return candidate
        for name in (node.name, _GENERATED_SUFFIX.sub("", node.name)):
            if (named_node := self.graph.nodes_by_name.get(name)) and named_node["op"] in source_ops:
                # Generated nodes are named after their op type, and so is the first such node of some exporters.
                return None if name == node.op_type and name != node.name else named_node
        return None

    def _map_outputs(self, index: int, node: onnx.NodeProto) -> None:
        if index not in self.principal_nodes and self._is_conversion(node):
            self.inserted_indices.add(index)
            if node.output[0] not in self.values and (value := self._convert_value(node)):
                self.values[node.output[0]] = value
            return
        if all(name in self.values for name in node.output if name):
            return
        if last_node := self._match_fused_pattern(node):
            if value := self._make_value(node, SourcePort(last_node["id"]), last_node):
                self.values[node.output[0]] = value
            return
        if index not in self.principal_nodes and (candidate := self._find_principal_by_inputs(node)):
            self._claim_principal(index, candidate)
        if (principal := self.principal_nodes.get(index)) is None:
            return
        for output_index, name in enumerate(node.output[: len(principal["outputs"])]):
            if name and name not in self.values:
                port = self._follow_absorbed_nodes(node, name, SourcePort(principal["id"], output_index))
                if port and (value := self._make_value(node, port, principal)):
                    self.values[name] = value

    def _is_conversion(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Reshape":
            return node.input[0] in self._blocked_names
        if node.op_type == "Transpose":
            return bool(re.fullmatch(r"Transpose(_token_\d+)*", node.name))
        if node.op_type == "Cast":
            return node.name.startswith(_CAST_PREFIX)
        return is_blocked_reorder(node) or node.op_type in ("MemcpyFromHost", "MemcpyToHost")

    def _convert_value(self, node: onnx.NodeProto) -> SourceValue | None:
        """Return the value of a conversion's output."""
        value = self.values.get(node.input[0])
        if value and node.op_type == "Transpose":
            permutation = get_attribute(node, "perm", ())
            order = tuple((value.order or range(len(permutation)))[axis] for axis in permutation)
            return SourceValue(value.port, order) if order else None
        if value and is_blocked_reorder(node) and get_attribute(node, "channels_last"):
            channels_last = Format.create_channels_last(4).order
            if node.op_type == "ReorderOutput":
                return SourceValue(value.port, channels_last)
            # The reorder absorbed the source's Transpose to channels first.
            for reader in self.graph.iterate_readers(value.port):
                port = SourcePort(reader["id"])
                if self.graph.translate_order(value.order or (0, 1, 2, 3), value.port, port) == channels_last:
                    return SourceValue(port)
            return None
        return value

    def _map_input(self, index: int, node: onnx.NodeProto) -> None:
        """Map the input of a conversion from its output, if its producer did not identify it."""
        value = self.values.get(node.output[0]) if index in self.inserted_indices else None
        if value is None or node.input[0] in self.values or get_attribute(node, "channels_last"):
            return
        if node.op_type == "Transpose" and (permutation := list(get_attribute(node, "perm", ()))):
            order = value.order or range(len(permutation))
            value = SourceValue(value.port, tuple(order[permutation.index(axis)] for axis in range(len(permutation))))
        self.values[node.input[0]] = value

    def _iterate_input_values(self, node: onnx.NodeProto) -> Iterator[tuple[str, SourceValue]]:
        return (
            (name, self.values[name]) for name in node.input if name in self.values and name not in self._constant_names
        )

    def _match_fused_pattern(self, node: onnx.NodeProto) -> NodeRecord | None:
        """Return the last source node of the activation pattern that `node` replaces."""
        value = self.values.get(node.input[0]) if node.op_type in _FUSED_PATTERNS else None
        for first_node in self.graph.iterate_readers(value.port) if value else ():
            for pattern in _FUSED_PATTERNS[node.op_type]:
                chain: list[NodeRecord] = [first_node]
                while len(chain) < len(pattern) and (
                    consumer := self.graph.find_sole_consumer(SourcePort(chain[-1]["id"]))
                ):
                    chain.append(consumer)
                chain_ids = {member["id"] for member in chain}
                if tuple(member["op"] for member in chain) == pattern and self._claimed_ids.isdisjoint(chain_ids):
                    self._claimed_ids |= chain_ids
                    return chain[-1]
        return None

    def _find_principal_by_inputs(self, node: onnx.NodeProto) -> NodeRecord | None:
        """Return the source node with the op and the inputs of `node`, if there is only one."""
        variable_ports = [value.port for _, value in self._iterate_input_values(node)]
        # An input that a fused Conv adds is read by the source's Add.
        required_ports = set(variable_ports[:1] if "Conv" in node.op_type else variable_ports)
        all_ports = [self.values[name].port for name in node.input if name in self.values]
        source_ops = _list_source_ops(node)
        scores: dict[str, tuple[int, bool]] = {}
        for candidate in self.graph.iterate_readers(variable_ports[0]) if variable_ports else ():
            if candidate["op"] in source_ops and candidate["id"] not in self._claimed_ids:
                operands = self.graph.get_inputs(candidate)
                read_ports = {port for operand in operands for port in self.graph.iterate_bypassed_ancestors(operand)}
                if required_ports <= read_ports:
                    scores[candidate["id"]] = (len(read_ports.intersection(all_ports)), operands == all_ports)
        best_score = max(scores.values(), default=None)
        best_ids = [node_id for node_id, score in scores.items() if score == best_score]
        return self.graph.nodes[best_ids[0]] if len(best_ids) == 1 else None

    def _follow_absorbed_nodes(self, node: onnx.NodeProto, output_name: str, port: SourcePort) -> SourcePort | None:
        """Return the tensor after the nodes that `node` absorbed behind `port`, or None if they are not found."""
        activation = get_attribute(node, "activation", b"").decode(errors="replace")
        remaining_ops = (
            [("Add", "Sum")]
            if node.op_type.endswith("Conv") and node.op_type != "QLinearConv" and any(node.input[3:])
            else []
        )
        named_port = self._find_port(find_named_tensor(node))
        if named_port:
            port = named_port
            if self.graph.nodes[port.node_id]["op"] == activation and not remaining_ops:
                activation = ""
        elif node.op_type in ("Conv", "FusedConv", "NhwcFusedConv"):
            while (consumer := self._find_unclaimed_consumer(port, _FOLDED_OPS)) and len(
                self.graph.get_variable_inputs(consumer)
            ) == 1:
                port = SourcePort(consumer["id"])
        for ops in [*remaining_ops, *[(activation,)] * bool(activation)]:
            if (consumer := self._find_unclaimed_consumer(port, ops)) is None:
                return None
            port = SourcePort(consumer["id"])
        return self._follow_quantization(node, output_name, port)

    def _find_unclaimed_consumer(self, port: SourcePort, ops: Sequence[str]) -> NodeRecord | None:
        consumer = self.graph.find_sole_consumer(port)
        return consumer if consumer and consumer["op"] in ops and consumer["id"] not in self._claimed_ids else None

    def _follow_quantization(self, node: onnx.NodeProto, output_name: str, port: SourcePort) -> SourcePort | None:
        """Return the QuantizeLinear's output if `node` computes in integers what the source computes in floats."""
        operands = self.graph.get_inputs(self.graph.nodes[port.node_id])
        reads_dequantized = any(self.graph.nodes[operand.node_id]["op"] == "DequantizeLinear" for operand in operands)
        is_quantized = self._types.get(output_name, StoredType()).dtype in _QUANTIZED_DTYPES
        if node.op_type == "QuantizeLinear" or not (is_quantized and reads_dequantized):
            return port
        while consumer := self._find_unclaimed_consumer(port, ("Relu", "Clip")):
            port = SourcePort(consumer["id"])
        consumer = self._find_unclaimed_consumer(port, ("QuantizeLinear",))
        return SourcePort(consumer["id"]) if consumer else None

    def _make_value(self, node: onnx.NodeProto, port: SourcePort, principal: NodeRecord) -> SourceValue | None:
        """Return `port` with the axis order in which `node` stores it, or None if that order is not known."""
        if node.output[0] in self._blocked_names:
            return SourceValue(port)
        rank = len(self._types.get(node.output[0], StoredType()).shape or ())
        if is_channels_last_op(node):
            return SourceValue(port, Format.create_channels_last(rank or 4).order)
        for name, value in self._iterate_input_values(node):
            input_rank = len(value.order or self._types.get(name, StoredType()).shape or ())
            if rank and input_rank != rank and preserves_axes(node):
                continue  # A broadcast operand does not determine the order.
            for operand in self.graph.get_inputs(principal):
                order = self.graph.translate_order(value.order or tuple(range(input_rank)), value.port, operand)
                if order is not None and order == tuple(sorted(order)):
                    return SourceValue(port)
                if order is not None:
                    return SourceValue(port, order) if preserves_axes(node) else None
        return None


def _is_call_of(node_id: str, inlined_prefix: str) -> bool:
    """Whether the innermost call in `node_id` is of the function that ONNX Runtime's `inlined_prefix` names."""
    function_name = _GENERATED_SUFFIX.sub("", inlined_prefix.removeprefix(_INLINED_PREFIX))
    return re.sub("[^a-z0-9]", "", function_name.lower()).startswith(node_id.split("_")[-4])


def _list_source_ops(node: onnx.NodeProto) -> tuple[str, ...]:
    """Return the ops of the source nodes that `node` may have been derived from."""
    op_type = _FUSED_PREFIX.sub("", node.op_type)
    return (node.op_type, f"{node.domain}.{node.op_type}", *_SOURCE_OPS.get(op_type, (op_type,)))
