"""ONNX's optionals. One that is known to have a value is lowered as that value."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from stridescope.errors import InputError, ModelError
from stridescope.importers.onnx.dtypes import parse_type_proto
from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir.types import TensorType
from stridescope.lowering.control import UNKNOWN_DIM, call_host, get_optional_element
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.host import create_empty_optional

_HOST_REASON = "The optional is kept on the host, because only a run shows whether it is empty."
_EMPTY_MESSAGE = "its input is an empty optional"
_register_optional_converter = partial(register_converter, takes_sequences=True, note="on the host if it may be empty")


@_register_optional_converter("Optional", category="movement")
def _convert_optional(emit: Emitter, op: OnnxOp, x: Value | None = None) -> Value:
    if x is None:
        return emit(create_empty_optional(parse_type_proto(op["type"], lambda *_: UNKNOWN_DIM)))
    op.ignore_attributes("type", reason="it gives the type only of an empty optional")
    return x


@_register_optional_converter("OptionalHasElement", category="shape")
def _convert_optional_has_element(emit: Emitter, op: OnnxOp, x: Value | None = None) -> Sequence[Value]:
    if x and x.type.optional_state == "unknown":
        return call_host(emit, op.name, _HOST_REASON, lambda value: [value is not None], [x], TensorType("bool", ()))
    op.ignore_inputs(x, reason="its type tells whether it is empty")
    return [emit.constant(x is not None and not x.type.optional_state, "bool")]


def _require_element(value: Any) -> list[Any]:
    if value is None:
        raise InputError(_EMPTY_MESSAGE)
    return [value]


@_register_optional_converter("OptionalGetElement", category="movement")
def _convert_optional_get_element(emit: Emitter, op: OnnxOp, x: Value) -> Sequence[Value]:
    if not x.type.optional_state:
        return [x]
    if x.type.optional_state == "empty":
        raise ModelError(_EMPTY_MESSAGE)
    return call_host(emit, op.name, _HOST_REASON, _require_element, [x], get_optional_element(x.type))
