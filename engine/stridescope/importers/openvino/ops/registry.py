"""The op of an IR layer, and the table of converters."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import override

import onnx

from stridescope.errors import ModelError
from stridescope.importers.converter import Converter, ConverterTable, ConvertibleOp
from stridescope.importers.onnx.dtypes import make_tensor_type
from stridescope.importers.openvino.ops.specification import is_attribute_defined
from stridescope.ir.graph import Graph
from stridescope.ir.types import DTYPES, TensorType
from stridescope.lowering.emit import Emitter, Value

CONVERTERS = ConverterTable()
register_converter = CONVERTERS.register
LAST_CHECKED_OPSET = 17
"""A later opset may redefine any op, so its layers are rejected until each converter has been checked against it."""
_CANONICAL_NAMES = {"ReLU": "Relu", "PReLU": "PRelu", "SoftMax": "Softmax", "Xor": "LogicalXor"}
_ONNX_TYPE_NAMES = {
    "boolean": "BOOL", "bf16": "BFLOAT16", "i4": "INT4", "u4": "UINT4", "f8e4m3": "FLOAT8E4M3FN",
    "f8e5m2": "FLOAT8E5M2", "f8e8m0": "FLOAT8E8M0", "f4e2m1": "FLOAT4E2M1", "u2": "UINT2",
}  # fmt: skip


def parse_element_type(name: str) -> TensorType:
    name = name.strip().lower().replace("fp", "f")
    if name in _ONNX_TYPE_NAMES:
        return make_tensor_type(onnx.TensorProto.DataType.Value(_ONNX_TYPE_NAMES[name]))
    if name not in DTYPES:
        raise ModelError(f"element type {name!r} is not supported")
    return TensorType(name, ())


def format_element_type(type: TensorType) -> str:
    """The inverse of `parse_element_type`."""
    onnx_name = (type.declared_dtype or type.dtype).upper()
    return next((name for name, candidate in _ONNX_TYPE_NAMES.items() if candidate == onnx_name), type.dtype)


def _parse_ints(text: str) -> tuple[int, ...]:
    return tuple(int(item) for item in text.split(",") if item.strip())


def _parse_floats(text: str) -> tuple[float, ...]:
    return tuple(float(item) for item in text.split(",") if item.strip())


@dataclass(frozen=True, eq=False)
class LayerBody:
    graph: Graph
    inputs: tuple[dict[str, str], ...]
    """The attributes of each entry in the port map, with the id of the body's node under "node"."""
    outputs: tuple[dict[str, str], ...]
    back_edges: dict[str, str]
    """For an input of the body, the output that provides its value in the next iteration."""


@dataclass(frozen=True, eq=False)
class IrOp(ConvertibleOp):
    """A layer's op. As with `OnnxOp`, the layer is rejected if its converter leaves an attribute or an input unread.

    An attribute counts as read through the `get_` methods, but not through `raw_attributes`. The converter receives
    only the attributes that the op has in the layer's opset, because OpenVINO ignores all others.
    """

    name: str
    opset: int
    """0 for an extension's op."""
    raw_attributes: dict[str, str]
    is_output_used: tuple[bool, ...]
    """For each output, whether it has a consumer."""
    bodies: dict[str, LayerBody]

    @property
    @override
    def title(self) -> str:
        return self.name

    @property
    @override
    def subgraphs(self) -> Mapping[str, Graph]:
        return {f"{prefix}body": body.graph for prefix, body in self.bodies.items()}

    @property
    def canonical_name(self) -> str:
        return _CANONICAL_NAMES.get(self.name, self.name)

    @property
    @override
    def converter(self) -> Converter | None:
        return CONVERTERS.get(self.canonical_name) if self.opset else None

    @property
    @override
    def reads_only_shape(self) -> bool:
        return self.name == "ShapeOf"

    def get_raw_text(self, name: str, default: str | None = None) -> str:
        self.read_attributes.add(name)
        if name not in self.raw_attributes and default is None:
            raise ModelError(f"its attribute {name!r} is missing")
        return self.raw_attributes.get(name, default or "")

    def get_text(self, name: str, default: str | None = None) -> str:
        return self.get_raw_text(name, default).strip().lower()

    def get_choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if (value := self.get_text(name, default)) not in choices:
            raise ModelError(f"{self._describe_attribute(name)} is not one of {', '.join(choices)}")
        return value

    def get_bool(self, name: str, default: bool = False) -> bool:
        return self.get_choice(name, ("true", "false", "1", "0"), str(default)) in ("true", "1")

    def get_float(self, name: str, default: float | None = None) -> float:
        return self._parse_attribute(name, float, "a number", None if default is None else str(default))

    def get_int(self, name: str, default: int | None = None) -> int:
        return self._parse_attribute(name, int, "an integer", None if default is None else str(default))

    def get_ints(self, name: str) -> tuple[int, ...]:
        return self._parse_attribute(name, _parse_ints, "a list of integers", "")

    def get_floats(self, name: str) -> tuple[float, ...]:
        return self._parse_attribute(name, _parse_floats, "a list of numbers", "")

    def _parse_attribute[T](self, name: str, parse: Callable[[str], T], expected: str, default: str | None) -> T:
        try:
            return parse(self.get_text(name, default))
        except ValueError as error:
            raise ModelError(f"{self._describe_attribute(name)} is not {expected}") from error

    def get_dtype(self, name: str, default: str = "i64") -> str:
        return parse_element_type(self.get_text(name, default)).dtype

    @override
    def expand(self, emit: Emitter, *inputs: Value) -> Sequence[Value]:
        if self.converter is None:
            raise ModelError("this op is not supported")
        if self.opset > LAST_CHECKED_OPSET:
            raise ModelError(f"its opset is {self.opset}, and opsets up to {LAST_CHECKED_OPSET} are supported")
        defined_attributes = {
            name: value
            for name, value in self.raw_attributes.items()
            if is_attribute_defined(self.canonical_name, self.opset, name)
        }
        op = replace(self, raw_attributes=defined_attributes, read_attributes=set())
        tracked = [value.track_reads() for value in inputs]
        with self.translate_errors(inputs):
            results = self.converter.emit_results(emit, op, tracked)
        for name in defined_attributes:
            if name not in op.read_attributes:
                raise ModelError(f"{self._describe_attribute(name)} is not supported")
        self.require_inputs_read(tracked)
        return results

    def _describe_attribute(self, name: str) -> str:
        return f"its attribute {name[:80]!r} = {self.raw_attributes[name][:80]!r}"

    @override
    def format_attributes(self) -> dict[str, str]:
        return self.raw_attributes | {
            f"{name}body": f"a graph of {len(body.graph)} nodes" for name, body in self.bodies.items()
        }
