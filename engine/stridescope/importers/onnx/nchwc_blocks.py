"""Determining the channel block size of a model with `com.microsoft.nchwc` nodes, which the file does not store."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx

from stridescope.errors import InputError, ModelError
from stridescope.importers.onnx.file import OnnxFile, iterate_graphs
from stridescope.importers.onnx.ops.nchwc import (
    BLOCK_SIZE_VARIABLE,
    BLOCK_SIZES_ATTRIBUTE,
    LOGICAL_WEIGHT_ORDER,
    NCHWC_PREFIX,
    compute_blocked_weight_shape,
)
from stridescope.importers.onnx.ops.registry import OnnxOp
from stridescope.ir.graph import Graph
from stridescope.ir.types import Array

_DOMAIN = NCHWC_PREFIX.removesuffix(".")
_BLOCK_SIZES = (8, 16)


def annotate_block_sizes(file: OnnxFile) -> onnx.ModelProto:
    """Return the model, with an attribute on each NCHWc node that lists the block sizes that fit the file."""
    model = file.model
    if not any(entry.domain == _DOMAIN for entry in model.opset_import) or not any(
        node.domain == _DOMAIN for graph in iterate_graphs(model.graph) for node in graph.node
    ):
        return model
    from stridescope.backends.onnxruntime import layouts, protos  # Imports networkx.

    model = copy.deepcopy(model)
    graphs = list(iterate_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    types = {name: type for graph in graphs for name, type in protos.read_declared_types(graph).items()}
    blocked_names = layouts.find_blocked_tensors(nodes)
    block_sizes = layouts.find_block_sizes(nodes, types)
    if len(block_sizes) > 1:
        channel_counts = layouts.count_logical_channels(nodes, types, blocked_names, {})
        block_sizes = _match_constants(file, graphs, blocked_names, channel_counts)
    if len(block_sizes) != 1:
        block_sizes = _read_stated_block_sizes()
    for node in nodes:
        if node.domain == _DOMAIN or _is_blocked_reshape(node, blocked_names):
            node.attribute.append(onnx.helper.make_attribute(BLOCK_SIZES_ATTRIBUTE, sorted(block_sizes)))
    return model


def describe_block_size_conflict(graph: Graph) -> str | None:
    """Return why the installed ONNX Runtime would misread the weights of the imported `graph`, if it would."""
    for node in graph:
        if isinstance(node.op, OnnxOp) and node.op.title == f"{NCHWC_PREFIX}Conv":
            from stridescope.backends.onnxruntime.sessions import measure_block_size  # Imports onnxruntime.

            block_sizes, native_size = node.op.attribute_values.get(BLOCK_SIZES_ATTRIBUTE), measure_block_size()
            if not (block_sizes and native_size) or native_size in block_sizes:
                return None
            return f"the model's NCHWc block size is {block_sizes[0]}, and ONNX Runtime uses {native_size} on this CPU"
        if conflict := next(filter(None, map(describe_block_size_conflict, node.op.subgraphs.values())), None):
            return conflict
    return None


def _is_blocked_reshape(node: onnx.NodeProto, blocked_names: set[str]) -> bool:
    return node.op_type == "Reshape" and not blocked_names.isdisjoint(node.input[:1])


def _match_constants(
    file: OnnxFile, graphs: Sequence[onnx.GraphProto], blocked_names: set[str], channel_counts: Mapping[str, int]
) -> set[int]:
    """Return the block sizes that the values of the initializers allow. `graphs[0]` is the top-level graph."""
    initializers = {
        tensor.name: (tensor, -1 if graph_index else index)
        for graph_index, graph in enumerate(graphs)
        for index, tensor in enumerate(graph.initializer)
    }
    block_sizes = set(_BLOCK_SIZES)
    for node in (node for graph in graphs for node in graph.node if len(node.input) > 1 and node.output):
        if len(block_sizes) < 2 or node.input[1] not in initializers:
            continue
        tensor, index = initializers[node.input[1]]
        # An unreadable or malformed initializer is no evidence, and its node reports the error.
        with suppress(ModelError, ValueError):
            if _is_blocked_reshape(node, blocked_names) and tensor.dims == [5]:
                block_sizes &= {int(file.make_weight(tensor, index).load()[-1])}
            elif node.domain == _DOMAIN and len(tensor.dims) == 4:
                output_count = channel_counts.get(node.output[0], tensor.dims[0])
                input_count = channel_counts.get(node.input[0], tensor.dims[1])
                is_padded = output_count < tensor.dims[0] or input_count < tensor.dims[1]
                # A per-channel scale has one order for all block sizes, and its padding may be ones.
                if is_padded and tensor.dims[1:] != [1, 1, 1]:
                    weights = file.make_weight(tensor, index).load()
                    block_sizes = {x for x in block_sizes if _has_zero_padding(weights, x, output_count, input_count)}
    return block_sizes


def _has_zero_padding(weights: Array, block_size: int, output_count: int, input_count: int) -> bool:
    """Whether the channels past the logical counts are zero, as ONNX Runtime writes them, with this `block_size`."""
    blocks = weights.reshape(compute_blocked_weight_shape(weights.shape, block_size))
    logical = blocks.transpose(LOGICAL_WEIGHT_ORDER).reshape(weights.shape)
    return not (logical[output_count:].any() or logical[:, input_count:].any())


def _read_stated_block_sizes() -> set[int]:
    """Return the block size that the user states, or else all of them."""
    if (text := os.environ.get(BLOCK_SIZE_VARIABLE, "")) not in ("", *map(str, _BLOCK_SIZES)):
        raise InputError(f"{BLOCK_SIZE_VARIABLE} must be 8 or 16, not {text!r}")
    return {int(text)} if text else set(_BLOCK_SIZES)
