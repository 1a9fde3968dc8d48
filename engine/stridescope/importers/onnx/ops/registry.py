"""The op of an imported ONNX node, and the table of ONNX converters."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, override

import onnx

from stridescope.document import Category
from stridescope.errors import ModelError
from stridescope.importers.converter import (
    Converter,
    ConverterTable,
    ConvertibleOp,
    OptionalInputs,
    describe_input,
    format_value,
)
from stridescope.importers.onnx.ops.schemas import (
    LAST_CHECKED_OPSET,
    NEWEST_OPSETS,
    find_schema,
    find_schema_violation,
    get_attribute_defaults,
    has_function_body,
    is_default_value,
)
from stridescope.ir.graph import Graph
from stridescope.ir.host_values import MAP, STRING
from stridescope.lowering.emit import Emitter, UnsupportedError, Value

MICROSOFT_PREFIX = "com.microsoft."
_EMITTED_OPSET = 21
"""The opset whose semantics `emit_onnx_op` uses."""

_OPS_BY_HOST_TYPE: dict[str | None, frozenset[str]] = {
    MAP: frozenset({"CastMap", "DictVectorizer", "Identity"}),
    STRING: frozenset({
        "ArrayFeatureExtractor", "Cast", "CategoryMapper", "Compress", "Concat", "Equal", "Expand", "Flatten", "Gather",
        "GatherElements", "GatherND", "Identity", "If", "LabelEncoder", "Loop", "OneHotEncoder", "Reshape", "Shape",
        "Size", "Slice", "Split", "Squeeze", "TfIdfVectorizer", "Tile", "Transpose", "Unsqueeze", "Where",
    }),
}  # fmt: skip

CONVERTERS = ConverterTable()
register_converter = CONVERTERS.register


@dataclass(frozen=True, eq=False)
class OnnxSubgraph:
    graph: Graph
    captured_keys: tuple[Hashable, ...] = ()
    """The tensors that it captures from enclosing graphs, which are its last inputs."""
    proto: onnx.GraphProto | None = None
    opsets: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class OnnxOp(ConvertibleOp):
    """The op of an ONNX node. Its converter may leave an attribute unread only if that has its default value.

    `get`, `[]`, `get_choice`, `get_integers` and `forward_attributes` read an attribute; `attribute_values` does not.
    """

    name: str
    domain: str = ""
    opset: int = 1
    attribute_values: dict[str, Any] = field(default_factory=dict)
    present_inputs: tuple[bool, ...] = ()
    """For each input index, whether the node has that input."""
    requested_outputs: tuple[bool, ...] = (True,)
    """For each output index, whether the node names that output."""
    captured_keys: tuple[Hashable, ...] = ()
    """The tensors that its subgraphs capture, which are its last inputs."""
    used_output_count: int | None = None
    """If known, the index after that of the last output that has a consumer."""
    fallback: ClassVar[Callable[..., Sequence[Value]]]
    """Assigned by the `fallback` module, which depends on this one to import function bodies."""

    @property
    @override
    def title(self) -> str:
        return f"{self.domain}.{self.name}" if self.domain else self.name

    @property
    @override
    def converter(self) -> Converter | None:
        return None if "." in self.name else CONVERTERS.get(self.title)

    @property
    @override
    def subgraphs(self) -> Mapping[str, Graph]:
        return {name: value.graph for name, value in self.attribute_values.items() if isinstance(value, OnnxSubgraph)}

    @property
    def output_count(self) -> int:
        return len(self.requested_outputs)

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return find_schema(self.name, self.domain, self.opset)

    @property
    @override
    def category(self) -> Category:  # type: ignore[override]
        if self.converter:
            return self.converter.category
        if (schema := self.schema) is None:
            return "unknown"
        return "elementwise" if has_function_body(schema) else "host"

    @property
    @override
    def reads_only_shape(self) -> bool:
        return self.title in ("Shape", "Size")

    @override
    def get_shape_operands(self) -> tuple[int, ...]:
        indices, is_present = super().get_shape_operands(), self.present_inputs
        # Omitted inputs are not operands.
        return tuple(sum(is_present[:index]) for index in indices if index < len(is_present) and is_present[index])

    @property
    def _defaults(self) -> Mapping[str, Any]:
        converter = self.converter
        return (converter and converter.defaults) or get_attribute_defaults(self.name, self.domain, self.opset)

    def get(self, name: str, default: Any = None) -> Any:
        """Return the attribute's value, else the op's default value at this opset, else `default`."""
        self.read_attributes.add(name)
        return self.attribute_values[name] if name in self.attribute_values else self._defaults.get(name, default)

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise ModelError(f"its attribute {name!r} is missing")
        return value

    def get_choice(self, name: str, choices: Sequence[Any]) -> Any:
        """Return the value of an enumerated attribute. `choices[0]` is the default, if the op has no other."""
        if (value := self.get(name, choices[0])) not in choices:
            raise ModelError(f"{self._describe_attribute(name)} is not one of {_format_attribute(tuple(choices))}")
        return value

    def forward_attributes(self, *excluded_names: str) -> dict[str, Any]:
        """Return the attributes other than `excluded_names`, for `emit_onnx_op`, whose converter must read them."""
        return {name: self.get(name) for name in self.attribute_values if name not in excluded_names}

    def get_integers(self, name: str, input_value: Value | None) -> tuple[int, ...] | None:
        """Return a list that is an attribute in old opsets, and an input in new ones."""
        return self.get(name) if input_value is None else input_value.read_ints(name)

    @override
    def expand(self, emit: Emitter, *inputs: Value) -> Sequence[Value]:
        """Lower the op with its converter, or else with its function body or a host implementation."""
        remaining = iter(inputs)
        positional = [next(remaining).track_reads() if is_present else None for is_present in self.present_inputs]
        while positional and positional[-1] is None:
            positional.pop()
        if self.opset > (newest_opset := NEWEST_OPSETS.get(self.domain, self.opset)):
            raise ModelError(f"its opset is {self.opset}, and onnx {onnx.__version__} defines up to {newest_opset}")
        self._require_numeric_inputs(inputs)
        unsupported_reason = None
        with self.translate_errors(positional):
            if converter := self.converter:
                if not converter.takes_sequences and any(value.type.sequence_element for value in inputs):
                    raise ModelError("an input is a sequence, and this op takes only tensors")
                try:
                    with emit.revert_on_error():
                        op = replace(self, read_attributes=set()) if self.attribute_values else self
                        results = op._run_converter(emit, converter, positional, [*remaining])
                    return self._propagate_nominal_types(results, positional)
                except UnsupportedError as error:
                    unsupported_reason = str(error)
            self._require_schema_signature(positional)
            return OnnxOp.fallback(emit, self, positional, unsupported_reason)

    def _require_numeric_inputs(self, inputs: Sequence[Value]) -> None:
        """Most converters would compute on a string's id, or on a map's values, as if it were a tensor of numbers."""
        for value in inputs:
            if (kind := value.type.declared_dtype) in _OPS_BY_HOST_TYPE and self.name not in _OPS_BY_HOST_TYPE[kind]:
                raise ModelError(f"this op is not supported on a {kind}")

    def _run_converter(
        self, emit: Emitter, converter: Converter, inputs: OptionalInputs, captured: Sequence[Value]
    ) -> list[Value]:
        self._require_implemented_version(converter)
        results = converter.emit_results(emit, self, inputs, *captured)
        # The converter may omit trailing outputs that are named but not used.
        checked_count = self.used_output_count and max(self.used_output_count, len(results))
        for index, is_requested in enumerate(self.requested_outputs[:checked_count]):
            if is_requested and (index >= len(results) or results[index] is None):
                raise UnsupportedError(f"its output {index} has no kernel")
        self._require_attributes_read()
        self.require_inputs_read(inputs)
        # No node can consume an unnamed output, so any value serves as its placeholder.
        return [value or next(filter(None, results)) for value in results]

    def _require_implemented_version(self, converter: Converter) -> None:
        if self.opset < converter.first_opset:
            raise ModelError(f"it is supported from opset {converter.first_opset}, and its opset is {self.opset}")
        if self.opset > LAST_CHECKED_OPSET and (schema := self.schema) and schema.since_version > LAST_CHECKED_OPSET:
            raise ModelError(f"its definition changed in opset {schema.since_version}, which is not supported")

    def _require_attributes_read(self) -> None:
        for name, value in self.attribute_values.items():
            if not (
                name in self.read_attributes or _is_hint(name) or is_default_value(value, self._defaults.get(name))
            ):
                raise ModelError(f"{self._describe_attribute(name)} is not supported")

    def _require_schema_signature(self, inputs: OptionalInputs) -> None:
        """A function body and `onnx.reference` would ignore the attributes and inputs that the schema lacks."""
        if (schema := self.schema) is None:
            return
        for name in self.attribute_values:
            if name not in schema.attributes and not _is_hint(name):
                raise ModelError(f"{self._describe_attribute(name)} is not defined in opset {self.opset}")
        for index, value in enumerate(inputs):
            if value and index >= schema.max_input:
                raise ModelError(f"{describe_input(index, value)} is not defined in opset {self.opset}")

    def _describe_attribute(self, name: str) -> str:
        value = self.attribute_values[name]
        return f"its attribute {name!r} = {repr(value[:80]) if isinstance(value, str) else _format_attribute(value)}"

    @override
    def get_input_name(self, index: int) -> str | None:
        parameters = self.schema.inputs if self.schema else []
        return parameters[index].name if index < len(parameters) else None

    @override
    def describe_invalid_node(self, inputs: OptionalInputs) -> str:
        input_types = [value.type if value else None for value in inputs]
        violation = self.schema and find_schema_violation(self.schema, input_types, self.attribute_values)
        return violation or super().describe_invalid_node(inputs)

    def _propagate_nominal_types(self, results: Sequence[Value], inputs: OptionalInputs) -> Sequence[Value]:
        """Copy each input's nominal type, such as bfloat16, to the outputs that share its type constraint."""
        if (
            not any(value and value.type.declared_dtype for value in inputs)
            or not (schema := self.schema)
            or self.captured_keys
        ):
            return results
        pairs = zip(schema.inputs, inputs, strict=False)
        nominal = {formal.type_str: value.type.declared_dtype for formal, value in pairs if value}
        constraints = [schema.outputs[min(port, len(schema.outputs) - 1)].type_str for port in range(len(results))]
        return [
            x.with_declared_dtype(nominal[constraint]) if constraint in nominal else x
            for x, constraint in zip(results, constraints, strict=True)
        ]

    @override
    def format_attributes(self) -> dict[str, str]:
        return {name: _format_attribute(value) for name, value in self.attribute_values.items()}


def _is_hint(attribute_name: str) -> bool:
    """ONNX reserves the prefix `__` for annotations, and `consumed_inputs` only permitted in-place updates."""
    return attribute_name.startswith("__") or attribute_name == "consumed_inputs"


def qualify_microsoft_names(*names: str) -> list[str]:
    return [MICROSOFT_PREFIX + name for name in names]


def emit_onnx_outputs(
    emit: Emitter, title: str, *inputs: Value | None, output_count: int = 1, **attributes: Any
) -> Sequence[Value]:
    """Lower the ONNX op `title` as part of another op. An attribute that is None is omitted."""
    domain, _, name = title.rpartition(".")
    attributes = {key: tuple(x) if isinstance(x, list) else x for key, x in attributes.items() if x is not None}
    opsets = range(_EMITTED_OPSET, onnx.defs.onnx_opset_version() + 1)
    opset = next((opset for opset in opsets if find_schema(name, domain, opset)), 1)
    op = OnnxOp(name, domain, opset, attributes, tuple(map(bool, inputs)), (True,) * output_count)
    return op.expand(emit, *filter(None, inputs))


def emit_onnx_op(emit: Emitter, title: str, *inputs: Value | None, **attributes: Any) -> Value:
    return emit_onnx_outputs(emit, title, *inputs, **attributes)[0]


def _format_attribute(value: Any) -> str:
    return f"a graph of {len(value.graph)} nodes" if isinstance(value, OnnxSubgraph) else format_value(value)
