"""What the `onnx` package defines for an op at an opset: its schema, and its attributes' default values."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx

from stridescope.importers.onnx.dtypes import get_onnx_element_type
from stridescope.ir.types import TensorType
from stridescope.ir.weights import Weight

LAST_CHECKED_OPSET = 29
"""The converters implement the schema versions up to this one. A node of a later version is rejected."""
NEWEST_OPSETS = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
"""By domain. The installed `onnx` would answer for a later opset with these opsets' schemas."""
_ATTRIBUTE_CLASSES: dict[str, type] = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": Weight}


@cache
def find_schema(name: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


@cache
def get_attribute_defaults(name: str, domain: str, opset: int) -> Mapping[str, Any]:
    """Return the schema's default values, in the Python types that the importer uses for attributes."""
    schema = find_schema(name, domain, opset)
    return {
        attribute_name: _decode_value(onnx.helper.get_attribute_value(attribute.default_value))
        for attribute_name, attribute in (schema.attributes if schema else {}).items()
        if attribute.default_value.name
    }


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode_value, value))
    return value.decode() if isinstance(value, bytes) else value


def is_default_value(value: Any, default: Any) -> bool:
    """A file stores a float attribute in f32, so floats are compared at that precision."""
    if isinstance(value, float) and isinstance(default, float):
        return math.isclose(value, default, rel_tol=2**-24)
    return bool(value == default)


def has_function_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def find_schema_violation(
    schema: Any, input_types: Sequence[TensorType | None], attributes: Mapping[str, Any]
) -> str | None:
    """Describe the first input or attribute that is missing, or has a type that `schema` does not allow."""
    allowed_types = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    for index, parameter in enumerate(schema.inputs):
        input_type = input_types[index] if index < len(input_types) else None
        if input_type is None:
            if parameter.option == parameter.option.Single or len(input_types) <= index < schema.min_input:
                return f"its input {index} ({parameter.name}) is missing"
        elif not input_type.sequence_element:
            type_name = onnx.TensorProto.DataType.Name(get_onnx_element_type(input_type)).lower()
            if f"tensor({type_name})" not in allowed_types.get(parameter.type_str, [parameter.type_str]):
                return f"its input {index} ({parameter.name}) has type {input_type}, which this op does not take"
    for name, attribute in schema.attributes.items():
        if name not in attributes:
            if attribute.required:
                return f"its attribute {name!r} is missing"
        elif not _has_attribute_type(attributes[name], attribute.type.name):
            return f"its attribute {name!r} must have type {attribute.type.name}"
    return None


def _has_attribute_type(value: Any, type_name: str) -> bool:
    if type_name.endswith("S"):
        return isinstance(value, tuple) and all(_has_attribute_type(item, type_name[:-1]) for item in value)
    return isinstance(value, _ATTRIBUTE_CLASSES.get(type_name, object))
