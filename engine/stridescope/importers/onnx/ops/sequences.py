"""ONNX's sequences."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from stridescope.errors import InputError, ModelError
from stridescope.importers.converter import format_value
from stridescope.importers.onnx.dtypes import make_tensor_type
from stridescope.importers.onnx.ops.registry import OnnxOp, emit_onnx_op, register_converter
from stridescope.ir.types import Array, TensorType, normalize_axis
from stridescope.lowering.composite import resolve_lengths, split_axis, squeeze_axes, unsqueeze_axes
from stridescope.lowering.control import UNKNOWN_DIM, call_host, unify_types
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.host import COUNT

_MAX_STATIC_SPLIT_COUNT = 1 << 10
_HOST_REASON = "numpy computes it, because sequences are kept on the host."
_register_sequence_converter = partial(
    register_converter, category="host", takes_sequences=True, note="on the device if the length is static"
)


def _emit_host_sequence(
    emit: Emitter, op: OnnxOp, function: Any, inputs: Sequence[Value], element: TensorType
) -> Value:
    type = replace(COUNT, sequence_element=replace(element, values=None))
    return call_host(emit, op.name, _HOST_REASON, lambda *arrays: [function(*arrays)], inputs, type)[0]


def _unify_item_types(types: Sequence[TensorType]) -> TensorType:
    """The tensors of a sequence share their dtype, but not always their rank."""
    ranks = {type.rank for type in types if type.is_ranked}
    if len(ranks) > 1 and len({type.dtype for type in types}) == 1:
        return replace(types[0], shape=(), is_ranked=False)
    return reduce(unify_types, types)


def _emit_static_sequence(emit: Emitter, op: OnnxOp, items: Sequence[Value]) -> Value:
    """Emit a sequence whose items are known. Its host node is dead unless a consumer needs the sequence itself."""
    element = _unify_item_types([item.type for item in items])
    return replace(_emit_host_sequence(emit, op, lambda *arrays: list(arrays), items, element), items=tuple(items))


def _get_static_items(sequence: Value) -> tuple[Value, ...] | None:
    sequence.mark_read()
    return sequence.items


def _get_element_type(sequence: Value) -> TensorType:
    if sequence.type.sequence_element is None or sequence.type.optional_state:
        raise ModelError(f"it takes a sequence, not {sequence.type}")
    return sequence.type.sequence_element


def _validate_position(items: Sequence[Any], position: Array, allows_end: bool = False) -> int:
    if position.size != 1:
        raise InputError(f"position must have one element, and has shape {list(position.shape)}")
    if not -len(items) <= position.item() < len(items) + (1 if allows_end else 0):
        raise InputError(f"position {position.item()} is outside a sequence of {len(items)}")
    return int(position.item())


@_register_sequence_converter("SequenceEmpty")
def _convert_sequence_empty(emit: Emitter, op: OnnxOp) -> Value:
    element = replace(make_tensor_type(op.get("dtype", 1)), is_ranked=False)
    return replace(_emit_host_sequence(emit, op, list, [], element), items=())


@_register_sequence_converter("SequenceConstruct")
def _convert_sequence_construct(emit: Emitter, op: OnnxOp, *items: Value) -> Value:
    return _emit_static_sequence(emit, op, items)


def _insert_item(items: Sequence[Any], item: Any, position: Array | None = None) -> list[Any]:
    index = len(items) if position is None else _validate_position(items, position, allows_end=True)
    return [*items[:index], item, *items[index:]]


@_register_sequence_converter("SequenceInsert")
def _convert_sequence_insert(emit: Emitter, op: OnnxOp, sequence: Value, item: Value, *position: Value) -> Value:
    if (items := _get_static_items(sequence)) is not None and all(value.weight for value in position):
        return _emit_static_sequence(
            emit, op, _insert_item(items, item, *(value.read_array("position") for value in position))
        )
    element = _unify_item_types([_get_element_type(sequence), item.type])
    return _emit_host_sequence(emit, op, _insert_item, [sequence, item, *position], element)


def _erase_item(items: Sequence[Any], position: Array | None = None) -> list[Any]:
    index = _validate_position(items, np.array(-1) if position is None else position) % len(items)
    return [*items[:index], *items[index + 1 :]]


@register_converter("SequenceErase", category="host", takes_sequences=True)
def _convert_sequence_erase(emit: Emitter, op: OnnxOp, sequence: Value, *position: Value) -> Value:
    return _emit_host_sequence(emit, op, _erase_item, [sequence, *position], _get_element_type(sequence))


@_register_sequence_converter("SequenceAt")
def _convert_sequence_at(emit: Emitter, op: OnnxOp, sequence: Value, position: Value) -> Sequence[Value]:
    items = _get_static_items(sequence)
    # Among items of several ranks, the position must be constant, or an input that the plan is specialized for.
    if items is not None and (position.weight or (items and not _get_element_type(sequence).is_ranked)):
        return [items[_validate_position(items, position.read_array("position"))]]

    def get_item(items: Sequence[Array], index: Array) -> list[Array]:
        return [items[_validate_position(items, index)]]

    return call_host(emit, op.name, _HOST_REASON, get_item, [sequence, position], _get_element_type(sequence))


@_register_sequence_converter("SequenceLength")
def _convert_sequence_length(emit: Emitter, op: OnnxOp, sequence: Value) -> Sequence[Value]:
    if (items := _get_static_items(sequence)) is not None:
        return [emit.constant(len(items), "i64")]
    return call_host(emit, op.name, _HOST_REASON, lambda items: [np.int64(len(items))], [sequence], COUNT)


def _split_array(axis: int, keep_dims: bool, x: Array, lengths: Array | None = None) -> list[Array]:
    if lengths is None:
        return [np.expand_dims(item, axis) if keep_dims else item for item in np.moveaxis(x, axis, 0)]
    is_valid = (lengths.min(initial=0) >= 0 and lengths.sum() == x.shape[axis]) if lengths.ndim else lengths >= 1
    if not is_valid or lengths.dtype.kind not in "iu":
        raise InputError(f"the lengths {lengths.tolist()} do not divide {x.shape[axis]}")
    return np.split(x, lengths.cumsum()[:-1] if lengths.ndim else range(lengths, x.shape[axis], lengths), axis)


@_register_sequence_converter("SplitToSequence")
def _convert_split_to_sequence(emit: Emitter, op: OnnxOp, x: Value, *lengths: Value) -> Value:
    axis, keep_dims = x.type.normalize_axis(op.get("axis", 0)), bool(op.get("keepdims", 1) or lengths)
    size, static_lengths = x.shape[axis], None
    if lengths and lengths[0].rank and lengths[0].type.is_small:
        static_lengths = resolve_lengths(lengths[0].read_dims("lengths"), size)
    elif isinstance(size, int) and all(value.weight and not value.rank for value in lengths):
        [chunk_length] = lengths[0].read_ints("length") if lengths else [1]
        starts = range(0, size, chunk_length)
        if len(starts) <= _MAX_STATIC_SPLIT_COUNT:
            static_lengths = tuple(min(chunk_length, size - start) for start in starts)
    if static_lengths:
        items = split_axis(emit, x, axis, static_lengths, is_constant=True)
        return _emit_static_sequence(
            emit, op, [item if keep_dims else squeeze_axes(emit, item, [axis]) for item in items]
        )
    # TorchScript's repeat_interleave splits by a list of ones, and later ranks depend on the items' size.
    item_length = (lengths[0].fill_value if lengths[0].rank else None) if lengths else 1
    split_dims = [UNKNOWN_DIM if item_length is None else int(item_length)] if keep_dims else []
    element = x.type.with_shape((*x.shape[:axis], *split_dims, *x.shape[axis + 1 :]))
    return _emit_host_sequence(emit, op, partial(_split_array, axis, keep_dims), [x, *lengths], element)


def _concat_items(axis: int, has_new_axis: bool, items: Sequence[Array]) -> list[Array]:
    try:
        return [np.stack(items, axis) if has_new_axis else np.concatenate(items, axis)]
    except ValueError as error:
        if not items:
            raise InputError("its sequence is empty") from error
        shapes = format_value(tuple(dict.fromkeys(item.shape for item in items)))
        raise InputError(f"its sequence has the shapes {shapes}, which cannot be joined at axis={axis}") from error


@_register_sequence_converter("ConcatFromSequence")
def _convert_concat_from_sequence(emit: Emitter, op: OnnxOp, sequence: Value) -> Sequence[Value]:
    element, has_new_axis = _get_element_type(sequence), bool(op.get("new_axis"))
    if not element.is_ranked:
        raise ModelError("the rank of the tensors in its sequence is unknown; provide a sequence of one rank as input")
    axis = normalize_axis(op["axis"], element.rank + has_new_axis)
    if items := _get_static_items(sequence):
        operands = [unsqueeze_axes(emit, x, [axis] if has_new_axis else []) for x in items]
        return [emit_onnx_op(emit, "Concat", *operands, axis=axis)]
    trailing_dims = element.shape[axis if has_new_axis else axis + 1 :]
    type = element.with_shape((*element.shape[:axis], UNKNOWN_DIM, *trailing_dims))
    return call_host(emit, op.name, _HOST_REASON, partial(_concat_items, axis, has_new_axis), [sequence], type)
