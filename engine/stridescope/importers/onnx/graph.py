"""Converting an ONNX model to a graph of ONNX ops. Tensor and node names are only labels; ids are generated here."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx

from stridescope.errors import ModelError
from stridescope.importers.graph_assembly import (
    Port,
    build_leaf_node,
    escape_op_type,
    link_nodes,
    make_node_id,
    validate_graph_limits,
)
from stridescope.importers.lazy_weights import InvalidModelError
from stridescope.importers.onnx.declarations import (
    build_input,
    decode_text,
    normalize_domain,
    parse_constant_attribute,
    parse_opsets,
    parse_scope,
    read_declared_type,
)
from stridescope.importers.onnx.file import OnnxFile
from stridescope.importers.onnx.nchwc_blocks import annotate_block_sizes
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.importers.onnx.ops.registry import OnnxSubgraph
from stridescope.importers.onnx.ops.schemas import NEWEST_OPSETS
from stridescope.ir.graph import Graph, Node
from stridescope.ir.op import Op
from stridescope.ir.types import TensorType
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant, Input, Output

_NODE_ID_PATTERN = re.compile(r"(?!input_|weight_|output_)[a-z0-9]*_[0-9]+(_[a-z0-9]+_[0-9]+)*")
_UNRANKED_TYPE = TensorType("f32", (), is_ranked=False)
type TensorKey = tuple[str, str]
"""The id of the enclosing function call, or an empty string, and the tensor's name."""


@dataclass(frozen=True)
class _CallFrame:
    """The name bindings of one function call, or of the top-level graph."""

    opsets: Mapping[str, int]
    call_id: str = ""
    arguments: Mapping[str, TensorKey | None] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    scope: tuple[str, ...] = ()
    depth: int = 0

    def resolve_tensor(self, name: str | bytes) -> TensorKey | None:
        return self.arguments.get(decode_text(name), (self.call_id, decode_text(name))) if name else None


class _OnnxGraphReader:
    """Reads one graph. Local functions are inlined, and each subgraph has its own reader."""

    def __init__(self, file: OnnxFile, functions: Mapping[Any, onnx.FunctionProto]) -> None:
        self.file, self.functions = file, functions
        self.nodes: dict[str, Node] = {}
        self._input_keys: dict[str, list[TensorKey]] = {}
        self._producers: dict[TensorKey, Port] = {}
        self._aliases: dict[TensorKey, TensorKey] = {}
        self._declared_types: dict[str, bytes] = {}
        """By tensor name. They are serialized, because a proto would keep the whole model in memory."""

    def add_node(
        self, node: Node, input_keys: Sequence[TensorKey] = (), output_keys: Sequence[TensorKey | None] = ()
    ) -> None:
        self.nodes[node.id], self._input_keys[node.id] = node, list(input_keys)
        for port, key in enumerate(output_keys):
            if key is None:
                continue
            if previous := self._producers.get(key):
                # Tools append a constant to replace another, and ONNX Runtime uses the last one.
                is_replacement = isinstance(node.op, Constant) and isinstance(self.nodes[previous[0]].op, Constant)
                if not is_replacement:
                    raise InvalidModelError(f"tensor {key[1]!r} is produced by both {previous[0]} and {node.id}")
            self._producers[key] = node.id, port

    def add_input(self, name: str, frame: _CallFrame, build_op: Callable[[], Op] | None = None) -> None:
        node = build_leaf_node(f"input_{len(self.nodes)}", name, build_op or partial(Input, name, _UNRANKED_TYPE))
        self.add_node(node, output_keys=[(frame.call_id, name)])

    def add_outputs(self, names: Iterable[str], frame: _CallFrame) -> None:
        for index, name in enumerate(map(decode_text, names)):
            node = Node(f"output_{index}", Output(name), name=name, origin=(f"output_{index}",))
            self.add_node(node, [frame.resolve_tensor(name) or (frame.call_id, "")])

    def read_graph(self, graph: onnx.GraphProto, frame: _CallFrame) -> None:
        is_top_level = frame.depth == 0
        weight_loaders = [
            (tensor.name, partial(self.file.make_weight, tensor, index if is_top_level else -1))
            for index, tensor in enumerate(graph.initializer)
        ]
        weight_loaders += [
            (sparse.values.name, partial(self.file.make_sparse_weight, sparse)) for sparse in graph.sparse_initializer
        ]
        weight_names = {name for name, _ in weight_loaders}
        for value in (value for value in graph.input if value.name not in weight_names):
            self.add_input(decode_text(value.name), frame, partial(build_input, value) if is_top_level else None)
        for index, (name, load) in enumerate(weight_loaders):
            self.add_node(
                build_leaf_node(f"weight_{index}", decode_text(name), partial(_build_constant, load)),
                output_keys=[(frame.call_id, decode_text(name))],
            )
        self._declared_types = {x.name: x.type.SerializeToString() for x in (*graph.output, *graph.value_info)}
        self.read_nodes(graph.node, frame)
        self.add_outputs((value.name for value in graph.output), frame)

    def read_nodes(self, protos: Sequence[onnx.NodeProto], frame: _CallFrame, prefix: str = "") -> None:
        # A reduced model keeps the ids that its nodes had in the original model.
        node_ids = [
            next((decode_text(entry.value) for entry in proto.metadata_props if entry.key == "stridescope.id"), "")
            for proto in protos
        ]
        # A stored id from inside a function could collide with that of a node inlined here.
        may_collide = prefix or (self.functions and any(node_id.count("_") > 1 for node_id in node_ids))
        if may_collide or len(set(node_ids)) < len(node_ids) or not all(map(_NODE_ID_PATTERN.fullmatch, node_ids)):
            node_ids = [prefix + make_node_id(decode_text(proto.op_type), index) for index, proto in enumerate(protos)]
        for node_id, proto in zip(node_ids, protos, strict=True):
            if function := self.functions.get(_get_function_key(proto)):
                self._inline_function(proto, node_id, function, frame)
            else:
                self._read_node(proto, node_id, frame)

    def _inline_function(
        self, proto: onnx.NodeProto, node_id: str, function: onnx.FunctionProto, frame: _CallFrame
    ) -> None:
        if any(proto.input[len(function.input) :]):
            raise InvalidModelError(
                f"node {decode_text(proto.name) or node_id!r} passes {len(proto.input)} inputs"
                f" to function {decode_text(function.name)!r}, which takes {len(function.input)}"
            )
        argument_keys = [*map(frame.resolve_tensor, proto.input), *[None] * len(function.input)]
        opsets = {**frame.opsets, **parse_opsets(function.opset_import)}
        defaults = self.read_attributes(function.attribute_proto, replace(frame, opsets=opsets))
        callee_frame = _CallFrame(
            opsets,
            f"{frame.call_id}/{node_id}/{frame.depth}",
            dict(zip(map(decode_text, function.input), argument_keys, strict=False)),
            defaults | self.read_attributes(proto.attribute, frame),
            (*frame.scope, *parse_scope(proto), decode_text(proto.name).rsplit("/", 1)[-1] or node_id),
            frame.depth + 1,
        )
        self.read_nodes(function.node, callee_frame, f"{node_id}_")
        for caller_name, callee_name in zip(proto.output, function.output, strict=False):
            caller_key, callee_key = frame.resolve_tensor(caller_name), callee_frame.resolve_tensor(callee_name)
            if caller_key and callee_key:
                self._aliases[caller_key] = callee_key

    def _read_node(self, proto: onnx.NodeProto, node_id: str, frame: _CallFrame) -> None:
        domain = normalize_domain(proto.domain)
        input_keys = list(map(frame.resolve_tensor, proto.input))
        output_names = tuple(map(decode_text, proto.output))
        attributes, error_message = {}, None
        try:
            attributes = self.read_attributes(proto.attribute, frame)
        except InvalidModelError:
            raise
        except ModelError as error:
            error_message = str(error)
        except ValueError:
            error_message = "one of its attributes has a type or a value that is not supported"
        bodies = [value for value in attributes.values() if isinstance(value, OnnxSubgraph)]
        captured_keys: tuple[Any, ...] = tuple(dict.fromkeys(key for body in bodies for key in body.captured_keys))
        present_inputs, requested_outputs = tuple(map(bool, input_keys)), tuple(map(bool, output_names))
        op_type, opset = escape_op_type(decode_text(proto.op_type)), frame.opsets.get(domain, 1)
        op = OnnxOp(
            op_type, escape_op_type(domain), opset, attributes, present_inputs, requested_outputs, captured_keys
        )
        scope = frame.scope or parse_scope(proto)
        node = Node(
            node_id, op, (), (), decode_text(proto.name) or node_id, output_names, (), (node_id,), scope, error_message
        )
        if (
            op.title == "Constant"
            and len(attributes) == 1
            and (weight := parse_constant_attribute(*next(iter(attributes.items()))))
        ):
            node, input_keys = node.copy_with(op=Constant(weight), types=(weight.type,)), []
        self.add_node(
            node,
            [*filter(None, input_keys), *captured_keys],
            [(frame.call_id, name) if name else None for name in output_names],
        )

    def read_attributes(self, attributes: Iterable[onnx.AttributeProto], frame: _CallFrame) -> dict[str, Any]:
        values = {}
        for attribute in attributes:
            if not attribute.ref_attr_name:
                values[decode_text(attribute.name)] = self._convert_attribute(
                    onnx.helper.get_attribute_value(attribute), frame
                )
            elif attribute.ref_attr_name in frame.attributes:
                values[decode_text(attribute.name)] = frame.attributes[attribute.ref_attr_name]
        return {name: value for name, value in values.items() if value is not None}

    def _convert_attribute(self, value: Any, frame: _CallFrame) -> Any:
        if isinstance(value, onnx.TensorProto):
            return self.file.make_weight(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self.file.make_sparse_weight(value)
        if isinstance(value, onnx.GraphProto):
            reader = _OnnxGraphReader(self.file, self.functions)
            local_names = {decode_text(proto.name) for proto in (*value.input, *value.initializer)}
            arguments = {name: key for name, key in frame.arguments.items() if name not in local_names}
            reader.read_graph(value, replace(frame, arguments=arguments, scope=(), depth=frame.depth + 1))
            return replace(reader.build_subgraph(is_closed=False), proto=value, opsets=frame.opsets)
        return tuple(map(decode_text, value)) if isinstance(value, list) else decode_text(value)

    def build_subgraph(self, is_closed: bool = True) -> OnnxSubgraph:
        """Link the nodes. Unless `is_closed`, each tensor without a producer becomes a captured input."""
        captured_keys: list[TensorKey] = []
        input_ports: dict[str, list[Port]] = {}
        for node_id, keys in list(self._input_keys.items()):
            for key in map(self._resolve_alias, keys):
                if key not in self._producers:
                    if is_closed:
                        name = self.nodes[node_id].name
                        raise InvalidModelError(f"node {name!r} reads tensor {key[1]!r}, which no node produces")
                    captured_keys.append(key)
                    self.add_input(key[1], _CallFrame({}, key[0]))
                input_ports.setdefault(node_id, []).append(self._producers[key])
        self._mark_unused_outputs({port for ports in input_ports.values() for port in ports})
        nodes = (
            sorted(self.nodes.values(), key=lambda node: not isinstance(node.op, Input))
            if captured_keys
            else self.nodes.values()
        )
        read_type = partial(read_declared_type, self._declared_types)
        graph = Graph(link_nodes(list(nodes), input_ports), read_declared_type=read_type)
        return OnnxSubgraph(graph, tuple(captured_keys))

    def _mark_unused_outputs(self, used_ports: set[Port]) -> None:
        for node in self.nodes.values():
            if len(node.tensor_names) > 1 and isinstance(node.op, OnnxOp):
                ports = [port for port in range(len(node.tensor_names)) if (node.id, port) in used_ports]
                self.nodes[node.id] = node.copy_with(op=replace(node.op, used_output_count=max(ports, default=0) + 1))

    def rename_repeated_tensors(self) -> None:
        """Make the names in function bodies unique: a result takes the caller's name, and others their node's id."""
        name_counts = Counter(name for node in self.nodes.values() for name in node.tensor_names)
        caller_names = {self._resolve_alias(key): key[1] for key in self._aliases if not key[0]}
        name_counts.update(name for key, name in caller_names.items() if name != key[1])
        for key, (node_id, port) in self._producers.items():
            if key[0] and name_counts[key[1]] > 1:
                names = list((node := self.nodes[node_id]).tensor_names)
                names[port] = caller_names.get(key, f"{node_id}/{key[1]}")
                self.nodes[node_id] = node.copy_with(tensor_names=tuple(names))

    def _resolve_alias(self, key: TensorKey) -> TensorKey:
        # The bound ends the loop if the aliases form a cycle.
        for _ in range(len(self._aliases) if key in self._aliases else 0):
            if key not in self._aliases:
                break
            key = self._aliases[key]
        return key


def import_graph(file: OnnxFile) -> Graph:
    """Convert a parsed model to a graph of `OnnxOp` nodes, with its local functions inlined.

    Args:
        file: The result of `read_model`, or an `OnnxFile` that wraps an in-memory model.

    Returns:
        The graph in topological order. A node that cannot be imported has an `error`.

    Raises:
        ModelError: The graph exceeds a limit or has a cycle, or a tensor has no producer or two.
    """
    model = file.model
    functions = {
        (normalize_domain(function.domain), decode_text(function.name), decode_text(function.overload)): function
        for function in model.functions
    }
    _count_inlined_nodes(model.graph.node, functions, {}, 0)
    model = annotate_block_sizes(file)
    reader = _OnnxGraphReader(file, functions)
    # Before IR version 3 there was only opset 1. Since then, ONNX Runtime reads a missing import as the newest.
    implied_opsets = {} if model.ir_version in (1, 2) else NEWEST_OPSETS
    reader.read_graph(model.graph, _CallFrame(implied_opsets | parse_opsets(model.opset_import)))
    if functions:
        reader.rename_repeated_tensors()
    metadata = {decode_text(entry.key): decode_text(entry.value) for entry in model.metadata_props}
    return replace(
        reader.build_subgraph().graph,
        name=file.signature.path.stem if file.signature else decode_text(model.graph.name),
        metadata=metadata,
        # Before IR version 4, every initializer had to be listed as an input, and was a constant.
        optional_inputs=_build_optional_inputs(model.graph, reader.nodes.values()) if model.ir_version >= 4 else {},
    )


def _build_optional_inputs(graph: onnx.GraphProto, nodes: Iterable[Node]) -> dict[str, Node]:
    """Return an input node for each graph input that has an initializer as its default value."""
    declarations = {decode_text(value.name): value for value in graph.input}
    weights = (node for node in nodes if node.id.startswith("weight_") and node.name in declarations)
    inputs = (build_leaf_node(node.id, node.name, partial(build_input, declarations[node.name])) for node in weights)
    return {node.name: node for node in inputs if not node.error}


def build_function_graph(function: onnx.FunctionProto, op: OnnxOp, defaults: Iterable[onnx.AttributeProto]) -> Graph:
    """Import the function body of `op`, with the inputs and outputs that its node has."""
    reader = _OnnxGraphReader(OnnxFile(onnx.ModelProto()), {})
    is_present = dict(zip(function.input, op.present_inputs, strict=False))
    absent_inputs = {name: None for name in function.input if not is_present.get(name)}
    frame = _CallFrame({op.domain: op.opset} | parse_opsets(function.opset_import), arguments=absent_inputs, depth=1)
    frame = replace(frame, attributes=reader.read_attributes(defaults, frame) | op.attribute_values)
    for name in (name for name in function.input if name not in absent_inputs):
        reader.add_input(name, frame)
    reader.read_nodes(function.node, frame)
    # A body may omit an output that is not requested, so the first output is its placeholder.
    names = (
        name if is_requested else function.output[0]
        for name, is_requested in zip(function.output, op.requested_outputs, strict=False)
    )
    reader.add_outputs(names, frame)
    return reader.build_subgraph().graph


def _get_function_key(proto: onnx.NodeProto) -> tuple[str, ...]:
    return normalize_domain(proto.domain), decode_text(proto.op_type), decode_text(proto.overload)


def _count_inlined_nodes(
    protos: Sequence[onnx.NodeProto],
    functions: Mapping[Any, onnx.FunctionProto],
    cached_counts: dict[Any, int],
    depth: int,
) -> int:
    """Count the nodes that inlining would give, and check the limits, without inlining."""
    node_count = len(protos)
    validate_graph_limits(node_count, depth)
    for proto in protos:
        if functions and (function_key := _get_function_key(proto)) in functions:
            if (function_key, depth) not in cached_counts:
                cached_counts[function_key, depth] = _count_inlined_nodes(
                    functions[function_key].node, functions, cached_counts, depth + 1
                )
            node_count += cached_counts[function_key, depth]
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                node_count += _count_inlined_nodes(attribute.g.node, functions, cached_counts, depth + 1)
    validate_graph_limits(node_count, depth)
    return node_count


def _build_constant(load: Callable[[], Weight]) -> Op:
    return Constant(load())
