"""The real layouts of ONNX Runtime's tensors, which its graph declares as if they were all planar."""

import math
from collections.abc import Mapping, Sequence

import networkx as nx
import numpy as np
import onnx

from stridescope.backends.graph import EngineTensor
from stridescope.backends.onnxruntime.protos import NCHWC_DOMAIN, StoredType, get_attribute
from stridescope.document import Size
from stridescope.ir.formats import Format
from stridescope.ir.types import Array

type AxisOrder = tuple[int, ...]
"""The logical axis of each stored axis."""

_BLOCK_SIZES = (16, 8)
_AXIS_PRESERVING_OPS = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift Cast Ceil Celu Clip Concat Cos Cosh DequantizeLinear Div
    Elu Equal Erf Exp FastGelu Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu
    Less LessOrEqual Log LogSoftmax Max Mean Min Mish Mod Mul Neg Not Or PRelu Pad Pow QLinearAdd QLinearConcat
    QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu Reciprocal Relu
    Resize Round Selu Shrink Sigmoid Sign Sin Sinh Slice Softmax Softplus Softsign Split Sqrt Sub Sum Tan Tanh
    ThresholdedRelu Tile Where Xor""".split()  # noqa: SIM905
)


def is_channels_last_op(node: onnx.NodeProto) -> bool:
    if node.domain == NCHWC_DOMAIN:
        return False
    has_prefix = node.op_type.startswith("Nhwc") or node.domain == "com.ms.internal.nhwc"
    return has_prefix or bool(get_attribute(node, "channels_last"))


def preserves_axes(node: onnx.NodeProto) -> bool:
    """Whether the outputs have the axis order of the inputs, so that a Transpose can move through the node."""
    is_reduction = node.op_type.startswith(("Reduce", "ArgM"))
    return node.op_type in _AXIS_PRESERVING_OPS or (is_reduction and bool(get_attribute(node, "keepdims", 1)))


def is_blocked_reorder(node: onnx.NodeProto) -> bool:
    return node.domain == NCHWC_DOMAIN and node.op_type in ("ReorderInput", "ReorderOutput")


def find_blocked_tensors(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """Return the names of the NCHWc activations. Concat and elementwise ops pass them on under their usual op type."""
    blocked_names: set[str] = set()
    for node in nodes:
        if node.domain == NCHWC_DOMAIN:
            if node.op_type != "ReorderOutput":
                blocked_names.update(node.output)
        elif not blocked_names.isdisjoint(node.input):
            blocked_names.update(node.output)
    return blocked_names - {""}


def infer_block_size(nodes: Sequence[onnx.NodeProto], types: Mapping[str, StoredType]) -> int | None:
    """Return the NCHWc block size, which the file does not store, if only one size explains its shapes."""
    block_sizes = find_block_sizes(nodes, types)
    return block_sizes.pop() if len(block_sizes) == 1 else None


def find_block_sizes(nodes: Sequence[onnx.NodeProto], types: Mapping[str, StoredType]) -> set[int]:
    """Return the NCHWc block sizes with which ONNX Runtime could have written the shapes of `nodes`."""
    candidates, blocked_names = set(_BLOCK_SIZES), find_blocked_tensors(nodes)
    padded_counts = {name: _get_size(types, name, axis=1) for name in blocked_names}
    for node in (node for node in nodes if node.output and node.output[0] in blocked_names):
        if node.domain == NCHWC_DOMAIN and node.op_type == "Conv" and len(node.input) > 1:
            output_count, input_count = (_get_size(types, node.input[1], axis) or 0 for axis in (0, 1))
            group_count = get_attribute(node, "group") or 1
            padded_counts[node.output[0]] = output_count
            if node.input[0] not in blocked_names:
                # An input with fewer channels than a block stays planar.
                candidates = {size for size in candidates if input_count < size}
                continue
            padded_counts[node.input[0]] = input_count * group_count
            if input_count > 1:
                candidates = {x for x in candidates if math.gcd(input_count, output_count // group_count) % x == 0}
        elif node.op_type == "Reshape" and (size := _get_size(types, node.output[0], axis=4)):
            # For a broadcast, a Reshape exposes the block as a fifth axis.
            candidates &= {size}
    logical_counts = count_logical_channels(nodes, types, blocked_names, {})
    for name, padded_count in padded_counts.items():
        if padded_count and not _get_size(types, name, axis=4):
            count = logical_counts.get(name, padded_count)
            candidates = {size for size in candidates if math.ceil(count / size) * size == padded_count}
    return candidates


def _get_size(types: Mapping[str, StoredType], name: str, axis: int) -> int | None:
    shape = types.get(name, StoredType()).shape
    return size if shape and -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int) else None


def count_logical_channels(
    nodes: Sequence[onnx.NodeProto],
    types: Mapping[str, StoredType],
    blocked_names: set[str],
    known_counts: Mapping[str, int],
) -> dict[str, int]:
    """Return the channel count without padding of each blocked tensor for which the graph or `known_counts` has it."""
    counts = dict(known_counts)
    equal_counts: nx.Graph[str] = nx.Graph()
    equal_counts.add_nodes_from(blocked_names)
    for node in nodes:
        if not is_blocked_reorder(node):
            # Only a multiple of the block size is concatenated, and a Conv's fourth input is added to its output.
            operands = () if node.op_type == "Concat" else node.input[3:] if node.op_type == "Conv" else node.input
            equal_counts.add_edges_from((name, node.output[0]) for name in operands if name in blocked_names)
        elif node.op_type == "ReorderOutput":
            counts[node.input[0]] = get_attribute(node, "channels", 0)
        else:
            counts[node.output[0]] = (
                _get_size(types, node.input[0], -1 if get_attribute(node, "channels_last") else 1) or 0
            )
    return {
        name: count
        for component in nx.connected_components(equal_counts)
        if (count := max(counts.get(member, 0) for member in component))
        for name in component
    }


def describe_blocked_tensor(
    name: str, stored: StoredType, channel_count: int | None, block_size: int | None
) -> EngineTensor:
    shape = stored.shape
    if shape and len(shape) == 5:
        # For a broadcast, a Reshape exposes the block as an axis.
        has_sizes = isinstance(shape[1], int) and isinstance(shape[4], int)
        shape = (shape[0], int(shape[1]) * int(shape[4]) if has_sizes else "?", *shape[2:4])
    if shape and len(shape) == 4 and channel_count:
        shape = (shape[0], channel_count, *shape[2:])
    return EngineTensor(
        name, stored.dtype or "f32", shape, Format((0, 1, 2, 3), ((1, block_size),)) if block_size else None
    )


def describe_ordered_tensor(name: str, stored: StoredType, order: AxisOrder | None = None) -> EngineTensor:
    """Describe a tensor whose stored axes are the logical axes `order`. None means that it is planar."""
    if stored.shape is None:
        return EngineTensor(name, stored.dtype, None, Format(order) if order else None)
    if order is None or len(order) != len(stored.shape):
        return EngineTensor(name, stored.dtype, stored.shape, Format.create_planar(len(stored.shape)))
    shape: tuple[Size, ...] = tuple(stored.shape[order.index(axis)] for axis in range(len(order)))
    return EngineTensor(name, stored.dtype, shape, Format(order))


def find_weight_formats(
    nodes: Sequence[onnx.NodeProto], blocked_names: set[str], types: Mapping[str, StoredType], block_size: int
) -> dict[str, Format]:
    """Return the format of each NCHWc Conv's weights, which ONNX Runtime reorders when it optimizes the graph."""
    formats = {}
    for node in nodes:
        if node.domain == NCHWC_DOMAIN and node.op_type == "Conv" and len(node.input) > 1:
            input_count = _get_size(types, node.input[1], axis=1)
            has_input_blocks = node.input[0] in blocked_names and input_count != 1
            blocks = ((1, block_size), (0, block_size)) if has_input_blocks else ((0, block_size),)
            formats[node.input[1]] = Format((0, 1, 2, 3), blocks, "oiyx")
    return formats


def convert_to_logical(stored: Array, tensor: EngineTensor) -> Array:
    """Return the logical elements of `stored`, an array that ONNX Runtime returned for `tensor`."""
    if tensor.format is None or tensor.format.is_planar:
        return stored
    order, blocks = tensor.format.order, tensor.format.blocks
    if not blocks:
        return stored.transpose(np.argsort(order))
    shape = [int(size) for size in tensor.shape or stored.shape]
    block_counts = [math.ceil(size / tensor.format.get_block_size(axis)) for axis, size in enumerate(shape)]
    digits = stored.reshape(*block_counts, *(size for _, size in blocks))
    digit_axes = [*order, *(axis for axis, _ in blocks)]
    padded_shape = [count * tensor.format.get_block_size(axis) for axis, count in enumerate(block_counts)]
    return digits.transpose(np.argsort(digit_axes, kind="stable")).reshape(padded_shape)[tuple(map(slice, shape))]
