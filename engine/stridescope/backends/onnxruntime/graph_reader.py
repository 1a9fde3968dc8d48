"""From an optimized model and its profile to an `EngineGraph`. It imports no onnxruntime, as saved files use it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from stridescope.backends.graph import EngineGraph, EngineNode, EngineTensor
from stridescope.backends.onnxruntime import layouts, protos
from stridescope.backends.onnxruntime.in_place import describe_memory_use
from stridescope.backends.onnxruntime.protos import StoredType
from stridescope.backends.onnxruntime.reorder_causes import explain_blocked_reorders
from stridescope.backends.onnxruntime.source_mapping import SourceMapping, find_named_tensor
from stridescope.backends.onnxruntime.trace import TraceRun, match_events, read_traced_types
from stridescope.backends.source import SourceModel, assign_origins
from stridescope.ir.formats import Format

_MAX_SUBGRAPH_OP_COUNT = 8
_GENERATED_CONVERSION = re.compile(r"Transpose(_token_\d+)*|InsertedPrecisionFreeCast_.*|Memcpy(_token_\d+)*")


def build_engine_graph(
    model: onnx.ModelProto,
    timed_runs: Sequence[TraceRun] = (),
    block_size: int | None = None,
    source: SourceModel | None = None,
    memory_run: TraceRun | None = None,
) -> EngineGraph:
    """Describe the graph that ONNX Runtime runs.

    Args:
        model: The optimized model. Its weights need not be loaded.
        timed_runs: Its profiled runs, from `trace.split_runs`. The first is a warm-up, unless it is the only one.
        block_size: The NCHWc block size. If None, it is inferred from the channel padding where that is possible.
        source: The model before optimization. Without it, `origin` has the names that ONNX Runtime kept.
        memory_run: A run without memory patterns and buffer reuse, which gives live bytes and in-place verdicts.
    """
    graph = model.graph
    node_protos = list(graph.node)
    types = protos.read_declared_types(graph)
    typed_run = memory_run or (timed_runs[-1] if timed_runs else None)
    events = match_events(node_protos, typed_run or TraceRun(0, []))
    constant_names = protos.list_constant_names(graph)
    constant_set = set(constant_names)
    types |= read_traced_types(node_protos, events)
    blocked_names = layouts.find_blocked_tensors(node_protos)
    block_size = block_size or layouts.infer_block_size(node_protos, types)
    mapping = SourceMapping(node_protos, types, blocked_names, constant_set, source) if source else None
    tensors = _describe_tensors(graph, types, blocked_names, block_size, mapping)

    nodes = [
        EngineNode(value.name, "Input", "input", outputs=[tensors[value.name]], runs=False)
        for value in graph.input
        if value.name not in constant_set
    ]
    for name in constant_names:
        # A pass may transpose or pad an initializer and keep its name, so its value is not known to be the source's.
        origin = [mapping.values[name].port.node_id] if mapping and name in mapping.values else []
        tensors[name].source_name = None
        nodes.append(EngineNode(name, "Constant", "constant", outputs=[tensors[name]], origin=origin, runs=False))
    compute_nodes = [_build_node(index, proto, tensors, mapping) for index, proto in enumerate(node_protos)]
    for node, event in zip(compute_nodes, events, strict=True):
        if event and event.provider:
            node.kernel = event.provider
    nodes += compute_nodes
    nodes += [EngineNode(value.name, "Output", "output", [value.name], runs=False) for value in graph.output]

    engine_graph = EngineGraph(nodes)
    describe_memory_use(compute_nodes, node_protos, events, is_reuse_disabled=memory_run is not None)
    explain_blocked_reorders(nodes, blocked_names)
    _assign_times(engine_graph, compute_nodes, node_protos, timed_runs)
    if source:
        _inherit_origins(compute_nodes, source)
        assign_origins(engine_graph, source)
    if blocked_names and not block_size:
        engine_graph.notices.append("The NCHWc block size is not in the file, so the blocked formats are unknown.")
    return engine_graph


def _describe_tensors(
    graph: onnx.GraphProto,
    types: Mapping[str, StoredType],
    blocked_names: set[str],
    block_size: int | None,
    mapping: SourceMapping | None,
) -> dict[str, EngineTensor]:
    orders = _infer_orders(graph.node, types)
    known_counts = _read_source_channel_counts(graph.node, mapping) if mapping else {}
    channel_counts = layouts.count_logical_channels(graph.node, types, blocked_names, known_counts)
    names = [value.name for value in graph.input] + protos.list_constant_names(graph)
    tensors = {}
    for name in (*names, *(name for node in graph.node for name in node.output if name)):
        stored = types.get(name, StoredType())
        if name in blocked_names:
            tensor = layouts.describe_blocked_tensor(name, stored, channel_counts.get(name), block_size)
        else:
            order = mapping.values[name].order if mapping and name in mapping.values else orders.get(name)
            tensor = layouts.describe_ordered_tensor(name, stored, order)
        tensor.source_name = mapping.get_source_name(name) if mapping else None
        tensors[name] = tensor
    for name, weight_format in layouts.find_weight_formats(graph.node, blocked_names, types, block_size or 1).items():
        if name in tensors:
            tensors[name].format = weight_format if block_size else None
    return tensors


def _infer_orders(nodes: Sequence[onnx.NodeProto], types: Mapping[str, StoredType]) -> dict[str, layouts.AxisOrder]:
    """Return the order of the tensors that channels-last ops write or read, as far as the graph alone shows it."""
    orders: dict[str, layouts.AxisOrder] = {}
    for node in nodes:
        if layouts.is_channels_last_op(node):
            rank = len(types.get(node.output[0], StoredType()).shape or range(4))
            orders[node.input[0]] = orders[node.output[0]] = Format.create_channels_last(rank).order
        elif layouts.preserves_axes(node) and (order := next(filter(None, map(orders.get, node.input)), None)):
            orders |= dict.fromkeys(node.output, order)
    return orders


def _read_source_channel_counts(nodes: Sequence[onnx.NodeProto], mapping: SourceMapping) -> dict[str, int]:
    """Return the output channel count of each blocked Conv, whose own weights are padded."""
    counts = {}
    for index, principal in mapping.principal_nodes.items():
        if nodes[index].domain == protos.NCHWC_DOMAIN and principal["op"] == "Conv":
            operand = mapping.graph.get_inputs(principal)[1]
            *_, weights = mapping.graph.iterate_bypassed_ancestors(operand)
            is_transposed = mapping.graph.translate_order((0, 1, 2, 3), weights, operand) != (0, 1, 2, 3)
            shape = None if is_transposed else mapping.graph.get_tensor(weights)["shape"]
            shape = shape or list(mapping.graph.source.infer_shapes().get(principal["outputs"][0]["name"], ())[1:])
            if shape and isinstance(shape[0], int):
                counts[nodes[index].output[0]] = shape[0]
    return counts


def _build_node(
    index: int, proto: onnx.NodeProto, tensors: Mapping[str, EngineTensor], mapping: SourceMapping | None
) -> EngineNode:
    output_names = list(filter(None, proto.output))
    if mapping:
        is_reorder = index in mapping.inserted_indices
        origin = [mapping.values[name].port.node_id for name in output_names if name in mapping.values]
        origin += [mapping.principal_nodes[index]["id"]] if index in mapping.principal_nodes else []
    else:
        is_reorder = layouts.is_blocked_reorder(proto) or bool(_GENERATED_CONVERSION.fullmatch(proto.name))
        origin = [] if is_reorder else list(filter(None, [find_named_tensor(proto) or proto.name]))
    node_name = proto.name or next((tensors[name].source_name or name for name in output_names), proto.op_type)
    if mapping and proto.op_type == "ReorderOutput":
        node_name = f"{output_names[0]}/ReorderOutput"  # Its own number differs between sessions.
    return EngineNode(
        node_name,
        proto.op_type,
        "reorder" if is_reorder else "compute",
        protos.list_input_names(proto),
        [tensors[name] for name in output_names],
        origin,
        "normalise" if proto.op_type.endswith("LayerNormalization") else None,
        attributes=({"domain": proto.domain} if proto.domain else {}) | protos.format_attributes(proto),
    )


def _inherit_origins(nodes: Sequence[EngineNode], source: SourceModel) -> None:
    """Give a node that a rewrite introduced, such as the Gemm between two new Reshapes, its consumer's origin."""
    consumer_origins: dict[str, list[str]] = {}
    for node in reversed(nodes):
        if not node.origin:
            node.origin = source.sort_ids(
                node_id for tensor in node.outputs for node_id in consumer_origins.get(tensor.name, ())
            )
        consumer_origins |= dict.fromkeys(node.inputs, node.origin)


def _assign_times(
    graph: EngineGraph, nodes: Sequence[EngineNode], node_protos: Sequence[onnx.NodeProto], runs: Sequence[TraceRun]
) -> None:
    runs = runs[1:] or runs
    if not runs:
        return
    graph.profiled_ms = float(np.median([run.duration_us for run in runs])) / 1e3
    matched_runs = [match_events(node_protos, run) for run in runs]
    spans = np.array(
        [
            [(event.start_us, event.duration_us) if event else (np.nan, np.nan) for event in events]
            for events in matched_runs
        ]
    ).reshape(len(runs), len(nodes), 2)
    for node, event in zip(nodes, matched_runs[-1], strict=True):
        if event and event.subgraph_times_us:
            ranked = event.subgraph_times_us.most_common(_MAX_SUBGRAPH_OP_COUNT)
            node.attributes["subgraph times, last run"] = ", ".join(f"{op} {time_us:,} µs" for op, time_us in ranked)
    low, median, high = np.percentile(spans, [25, 50, 75], axis=0)
    for node, (start_us, time_us), spread_us in zip(nodes, median.tolist(), (high - low)[:, 1].tolist(), strict=True):
        if not np.isnan(time_us):
            node.start_us, node.time_us, node.spread_us = start_us, time_us, spread_us if len(runs) > 1 else None
