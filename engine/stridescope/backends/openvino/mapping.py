"""Mapping OpenVINO's layers and tensors to those of the source model."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from stridescope.backends.graph import EngineGraph, EngineNode, EngineTensor
from stridescope.backends.openvino.frontend import Frontend
from stridescope.backends.openvino.operations import Operation, Port, is_quantizer
from stridescope.backends.openvino.quantization import LEVEL_DTYPES
from stridescope.backends.source import assign_origins
from stridescope.ir.formats import Format

_STUB_NAME = re.compile(r"stub_\d+_")
_MAX_NAME_PART_COUNT = 16
_DTYPE_CLASSES = {"f16": "f32", "bf16": "f32", "f64": "f32", "i64": "i32", "u64": "i32", "u32": "i32", "bool": "u8"}
"""The plugins change a dtype within its class, which keeps the value. Any other change is quantization."""


def find_origin(operation: Operation, frontend: Frontend) -> list[str]:
    """Return source node ids. `fused_names` can list a whole matched pattern, so it serves only a new operation."""
    names = [operation.name]
    if operation.name not in frontend.source_ids or operation.type == "Subgraph":
        names += operation.fused_names
    return [frontend.source_ids[name] for name in names if name in frontend.source_ids]


def find_source_name(operation: Operation, output_index: int, frontend: Frontend) -> str | None:
    """A pass gives a replacement the tensor names of the operation that it replaces, or at least that one's name."""
    output = operation.outputs[output_index]
    source_name = frontend.select_source_name(output.names)
    replaced_outputs = frontend.tensor_names.get(operation.name, ())
    may_be_unscaled = operation.may_be_unscaled and output.dtype not in LEVEL_DTYPES
    if source_name is None and len(replaced_outputs) == len(operation.outputs) and not may_be_unscaled:
        source_name = frontend.select_source_name(replaced_outputs[output_index])
    return source_name if source_name and _keeps_value(frontend.dtypes.get(source_name), output.dtype) else None


def _keeps_value(source_dtype: str | None, dtype: str | None) -> bool:
    return _DTYPE_CLASSES.get(source_dtype or "", source_dtype) == _DTYPE_CLASSES.get(dtype or "", dtype)


def map_runtime_graph(graph: EngineGraph, operations: Sequence[Operation], frontend: Frontend) -> dict[str, Port]:
    """Replace the operation names in each `origin` of `graph` with source node ids, and set each `source_name`.

    Returns:
        The output of `operations` that each tensor holds, by tensor name, where it is known.
    """
    indices = {operation.name: index for index, operation in enumerate(operations)}
    ports: dict[str, Port] = {}
    tensors: dict[str, EngineTensor] = {}
    # The CPU plugin adds an output for each unused input.
    graph.nodes = [node for node in graph.nodes if node.name in indices or not _STUB_NAME.match(node.name)]
    merged_transposes = _find_merged_transposes(graph, operations)
    for node in graph.nodes:
        node.id, node.origin = None, _join_split_names(node.origin, indices)
        if node.op == "Reorder" and node.name.endswith("_fake"):
            node.origin += merged_transposes.get(ports.get(node.inputs[0]), [])
        # The GPU plugin lists fused operations last, and a pass may have created them.
        has_known_output = node.op == "Subgraph" or indices.keys() >= set(node.origin[-1:])
        member_indices = sorted({indices[name] for name in (node.name, *node.origin) if name in indices})
        node.origin = [frontend.source_ids[name] for name in node.origin if name in frontend.source_ids]
        node.origin += [source_id for index in member_indices for source_id in find_origin(operations[index], frontend)]
        if node.kind == "output":
            node.name = frontend.output_names.get(node.name.removesuffix("_result"), node.name)
        elif member_indices and has_known_output:
            ports |= _map_outputs(node, member_indices[-1], operations[member_indices[-1]], frontend)
            _unmap_intermediate_inputs(node, ports, tensors)
        if node.op in ("Reorder", "Convert") and node.kind != "constant":
            _map_conversion(node, ports, tensors)
        for tensor in node.outputs:
            tensors[tensor.name] = tensor
            # A format then has the same name in every engine.
            tensor.format_name = None if tensor.format else tensor.format_name
    complete_mapping(graph, frontend)
    return ports


def _join_split_names(parts: list[str], known_names: Container[str]) -> list[str]:
    """A runtime graph separates names with commas, and does not escape those within a name."""
    names: list[str] = []
    start = 0
    while start < len(parts):
        ends = range(start + 1, min(start + _MAX_NAME_PART_COUNT, len(parts)) + 1)
        end = next((end for end in ends if ",".join(parts[start:end]) in known_names), start + 1)
        names.append(",".join(parts[start:end]))
        start = end
    return names


def _find_merged_transposes(graph: EngineGraph, operations: Sequence[Operation]) -> dict[Port | None, list[str]]:
    """Return, by its input, the only Transpose that has no layer. The CPU plugin has merged it with a Reorder."""
    layer_names = {name for node in graph.nodes for name in (node.name, *node.origin)}
    names = defaultdict[Port, list[str]](list)
    for operation in operations:
        if operation.type == "Transpose" and operation.name not in layer_names:
            names[operation.inputs[0]].append(operation.name)
    return {port: port_names for port, port_names in names.items() if len(port_names) == 1}


def _map_outputs(node: EngineNode, index: int, operation: Operation, frontend: Frontend) -> dict[str, Port]:
    ports = {}
    # The GPU plugin has one layer for each output of a Split.
    _, separator, suffix = node.name.rpartition(".out")
    first_index = int(suffix) if separator and suffix.isdecimal() and node.name != operation.name else 0
    for output_index, tensor in zip(range(first_index, len(operation.outputs)), node.outputs, strict=False):
        shape = operation.outputs[output_index].shape
        if shape and tensor.shape is not None and len(shape) != len(tensor.shape):
            continue
        ports[tensor.name] = Port(index, output_index)
        source_name = find_source_name(operation, output_index, frontend)
        if source_name and _keeps_value(frontend.dtypes[source_name], tensor.dtype):
            tensor.source_name = source_name
        elif tensor.dtype in LEVEL_DTYPES and len(node.outputs) == 1 and operation.name in frontend.tensor_names:
            names = frontend.tensor_names[operation.name][0]
            # The plugin stores signed levels as u8, offset by 128.
            signed_names = {name for name in names if is_quantizer(operation) and frontend.dtypes[name] == "i8"}
            tensor.source_name = frontend.select_source_name(frontend.quantizers.keys() & names or signed_names)
        if shape == ():
            # The CPU plugin stores a scalar as a vector.
            tensor.shape, tensor.format = (), Format.create_planar(0)
    return ports


def _unmap_intermediate_inputs(node: EngineNode, ports: dict[str, Port], tensors: Mapping[str, EngineTensor]) -> None:
    """The GPU plugin may run one operation as several layers, of which only the last has its value."""
    output_ports = [ports[tensor.name] for tensor in node.outputs if tensor.name in ports]
    for name in node.inputs if node.op != "Reorder" else ():
        if ports.get(name) in output_ports:
            del ports[name]
            tensors[name].source_name = None


def _map_conversion(node: EngineNode, ports: dict[str, Port], tensors: Mapping[str, EngineTensor]) -> None:
    """A conversion that has no source node is the plugin's own, and holds the value of its input."""
    node.kind = "compute" if node.origin else "reorder"
    if node.origin or not (node.inputs and node.outputs):
        return
    source, result = tensors[node.inputs[0]], node.outputs[0]
    if node.op == "Convert":
        node.category, node.copies = "movement", bool(node.runs)
    # A Reorder with this suffix replaces a Transpose.
    if source.shape == result.shape and not node.name.endswith("_fake"):
        result.source_name = source.source_name if _keeps_value(source.dtype, result.dtype) else None
        if source.name in ports:
            ports.setdefault(result.name, ports[source.name])
    # The plugin's name joins those of the producer and the consumer.
    node.attributes["engine name"] = node.name
    node.name = f"to {result.dtype if result.dtype != source.dtype else result.format or result.format_name}"


def complete_mapping(graph: EngineGraph, frontend: Frontend) -> None:
    """Clear the names that passes left on tensors whose values they changed, and give every node its origin."""
    _clear_stale_names(graph, frontend)
    assign_origins(graph, frontend.source)
    consumers = defaultdict[str, list[EngineNode]](list)
    for node in reversed(graph.nodes):
        if node.kind == "compute" and not node.origin:
            # A pass created it without recording a source, as a part of what its consumer computes.
            readers = (reader for tensor in node.outputs for reader in consumers[tensor.name])
            node.origin = next((list(reader.origin) for reader in readers if reader.kind == "compute"), [])
        for name in node.inputs:
            consumers[name].append(node)
    producers: dict[str, EngineNode] = {}
    for node in graph.nodes:
        if node.kind in ("compute", "reorder") and not node.origin and node.inputs:
            node.origin = list(producers[node.inputs[0]].origin)
        producers |= {tensor.name: node for tensor in node.outputs}


def _clear_stale_names(graph: EngineGraph, frontend: Frontend) -> None:
    """A pass that moves arithmetic across data movement keeps the names of the tensors in between."""
    source = frontend.source
    unnamed_tensors: set[str] = set()
    for node in graph.nodes:
        is_movement = node.kind == "reorder" or node.category == "movement"
        for tensor in node.outputs:
            if tensor.source_name and is_movement and unnamed_tensors.intersection(node.inputs[:1]):
                is_source_movement = source.nodes[source.producer_ids[tensor.source_name]]["category"] == "movement"
                if is_source_movement or node.kind == "reorder":
                    tensor.source_name = None
            is_float = _keeps_value("f32", tensor.dtype)
            is_inherited = not is_movement or unnamed_tensors.intersection(node.inputs[:1])
            if tensor.source_name is None and is_float and is_inherited:
                unnamed_tensors.add(tensor.name)
