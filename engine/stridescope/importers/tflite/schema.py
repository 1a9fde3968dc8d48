"""Names for the enums of the TFLite schema, and the options of an operator as plain values."""

import re
import struct
from functools import cache
from importlib import import_module
from inspect import isfunction
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

_ENUMS_BY_OPTION = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "combiner": "CombinerType",
    **dict.fromkeys(
        ("output_type", "out_type", "idx_out_type", "in_data_type", "out_data_type", "quantized_bias_type"),
        "TensorType",
    ),
}
_MAX_CUSTOM_OPTION_BYTES = 1 << 12
DECODING_ERRORS = (struct.error, IndexError, TypeError, ValueError, OverflowError)
"""What `flatbuffers` raises for an offset or a length that is out of range. It has no verifier."""


def _import_schema_class(name: str) -> Any:
    return getattr(import_module(f"tflite.{name}"), name)


@cache
def _map_enum_names(enum_name: str) -> dict[int, str]:
    return {value: name for name, value in vars(_import_schema_class(enum_name)).items() if name[0] != "_"}


def get_enum_name(enum_name: str, value: int) -> str:
    """Return the name of `value`, or one such as `BuiltinOperator_300` if it is newer than the schema."""
    return _map_enum_names(enum_name).get(value, f"{enum_name}_{value}")


def decode_text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def format_float(value: float) -> str:
    """The text never reads as an integer, so reports withhold it as a parameter."""
    return str(np.float32(value))


def read_vector(table: Any, field: str) -> tuple[Any, ...]:
    """Return a vector of scalars, which is empty if the field is absent."""
    return () if getattr(table, f"{field}IsNone")() else tuple(getattr(table, f"{field}AsNumpy")().tolist())


def read_tables(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def read_union(enum_name: str, type_code: int, table: Any) -> Any:
    """Return the member of a union, or None if it is absent or newer than the schema."""
    if table is None or not type_code or type_code not in _map_enum_names(enum_name):
        return None
    member = _import_schema_class(get_enum_name(enum_name, type_code))()
    member.Init(table.Bytes, table.Pos)
    return member


@cache
def _list_fields(table_name: str) -> list[tuple[str, str, bool]]:
    """Return the name in the schema, the accessor, and whether it is a vector, for each field."""
    members = vars(_import_schema_class(table_name))
    methods = [name for name, member in members.items() if isfunction(member) and name != "Init"]
    helpers = {name + suffix for name in methods for suffix in ("AsNumpy", "Length", "IsNone")}
    return [
        (re.sub("(?<!^)(?=[A-Z])", "_", name).lower(), name, f"{name}Length" in methods)
        for name in methods
        if name not in helpers
    ]


def read_builtin_options(operator: tflite.Operator) -> dict[str, Any]:
    table = read_union("BuiltinOptions", operator.BuiltinOptionsType(), operator.BuiltinOptions()) or read_union(
        "BuiltinOptions2", operator.BuiltinOptions2Type(), operator.BuiltinOptions2()
    )
    options = {}
    for name, accessor, is_vector in _list_fields(type(table).__name__) if table else ():
        value = read_vector(table, accessor) if is_vector else getattr(table, accessor)()
        if value is not None:
            options[name] = decode_text(value) if isinstance(value, bytes) else value
    return options


def format_option(name: str, value: Any) -> Any:
    """Return the name of `value` if the option is an enum, and otherwise `value`."""
    is_enum = name in _ENUMS_BY_OPTION and isinstance(value, int)
    return get_enum_name(_ENUMS_BY_OPTION[name], value) if is_enum else value


def decode_custom_options(data: bytes) -> dict[str, Any]:
    """Return the entries of a FlexBuffers map. An op may define any other encoding, of which only the size is known."""
    if 0 < len(data) <= _MAX_CUSTOM_OPTION_BYTES:
        try:
            entries = flexbuffers.GetRoot(data).AsMap
            values = {key.AsKey: entries[index] for index, key in enumerate(entries.Keys)}
            return {
                name: tuple(value.Value) if value.IsTypedVector else "…" if value.IsVector else value.Value
                for name, value in values.items()
            }
        except DECODING_ERRORS:
            pass
    return {"custom_options": f"{len(data)} bytes"} if data else {}
