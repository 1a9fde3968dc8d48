"""Converters, which lower a file's ops to primitives, and the tracking of what each converter reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import CO_VARARGS
from typing import Any, override

from stridescope.document import Category
from stridescope.errors import ModelError
from stridescope.ir.weights import Weight
from stridescope.lowering.composite import Composite
from stridescope.lowering.emit import Emitter, Value

type ConvertFunction = Callable[..., Value | Sequence[Value | None]]
type OptionalInputs = Sequence[Value | None]
"""A node's inputs by index, with None for an omitted one."""

_MAX_FORMATTED_ITEM_COUNT = 32
_MAX_LIST_TEXT_LENGTH = 200


@dataclass(frozen=True)
class Converter:
    """A function `convert(emit, op, *inputs)` and its traits. `ConverterTable.register` documents the fields."""

    convert: Callable[..., Any]
    category: Category
    shape_input_indices: tuple[int, ...]
    note: str = ""
    takes_sequences: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    first_opset: int = 1

    @property
    def min_input_count(self) -> int:
        return self.convert.__code__.co_argcount - 2 - len(self.convert.__defaults__ or ())

    @property
    def max_input_count(self) -> int | None:
        code = self.convert.__code__
        return None if code.co_flags & CO_VARARGS else code.co_argcount - 2

    def emit_results(self, emit: Emitter, op: Composite, inputs: OptionalInputs, *captured: Value) -> list[Any]:
        """Return one value per output, or None for one that is not computed. A returned input counts as read."""
        converted = self.convert(emit, op, *inputs[: self.max_input_count], *captured)
        results = [converted] if isinstance(converted, Value) else list(converted)
        for value in filter(None, results):
            value.mark_read()
        return results


class ConverterTable(dict[str, Converter]):
    """The converters of one file format, by op title."""

    def register(
        self,
        *titles: str,
        category: Category,
        shape_input_indices: tuple[int, ...] = (),
        note: str = "",
        takes_sequences: bool = False,
        defaults: Mapping[str, Any] | None = None,
        first_opset: int = 1,
    ) -> Callable[[ConvertFunction], ConvertFunction]:
        """Return a decorator that registers `convert(emit, op, *inputs)` for each of `titles`.

        `convert` returns the op's outputs, with None for one that it does not compute. A node is rejected if `convert`
        leaves an attribute or an input unread: see `ConvertibleOp`.

        Args:
            titles: The op types, each with the prefix of its domain.
            category: The category of the unlowered node.
            shape_input_indices: The indices of the inputs whose values determine a shape.
            note: For the manual's op tables: the forms that run on the host, or are rejected.
            takes_sequences: Whether an input may be a sequence.
            defaults: The attributes' default values, for an op that has no schema in the `onnx` package.
            first_opset: The oldest opset whose semantics `convert` implements. A node of an older one is rejected.
        """

        def add_converter(convert: ConvertFunction) -> ConvertFunction:
            converter = Converter(
                convert, category, shape_input_indices, note, takes_sequences, defaults or {}, first_opset
            )
            self.update(dict.fromkeys(titles, converter))
            return convert

        return add_converter


@dataclass(frozen=True, eq=False)
class ConvertibleOp(Composite):
    """An op of a file. Its converter must read every input and attribute, or declare that it cannot affect the results.

    An input is read by emitting a node on it, by passing it to another converter, by returning it, or by accessing its
    elements, but not by testing its presence or its type. Each subclass records attribute reads in its accessors.
    """

    read_attributes: set[str] = field(default_factory=set, repr=False, kw_only=True)
    """The names that the converter has read so far. Each expansion works on a copy of the op with its own set."""

    @property
    def converter(self) -> Converter | None:
        raise NotImplementedError

    @property
    @override
    def category(self) -> Category:  # type: ignore[override]
        return self.converter.category if self.converter else "unknown"

    @override
    def get_shape_operands(self) -> tuple[int, ...]:
        return self.converter.shape_input_indices if self.converter else ()

    def ignore_attributes(self, *names: str, reason: str) -> None:
        """Declare that the attributes cannot affect this node's results. `reason` documents why."""
        self.read_attributes.update(names)

    def ignore_inputs(self, *inputs: Value | None, reason: str) -> None:
        """Declare that the elements of the inputs cannot affect this node's results. `reason` documents why."""
        for value in filter(None, inputs):
            value.mark_read()

    def get_input_name(self, index: int) -> str | None:
        """Return the name that the op's specification gives an input, if it is known."""
        return None

    def require_inputs_read(self, inputs: OptionalInputs) -> None:
        """`inputs` are the results of `Value.track_reads`."""
        for index, value in enumerate(inputs):
            # An empty tensor has no elements to ignore.
            if value and value.read_flag and not value.read_flag.is_set and value.type.element_count != 0:
                raise ModelError(f"{describe_input(index, value, self.get_input_name(index))} is not supported")

    @contextmanager
    def translate_errors(self, inputs: OptionalInputs) -> Iterator[None]:
        """Raise ModelError where an invalid node makes its converter raise a built-in exception.

        Nodes are diagnosed only then, because many files that run correctly violate their specification.
        """
        try:
            yield
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, StopIteration) as error:
            raise ModelError(self.describe_invalid_node(inputs)) from error

    def describe_invalid_node(self, inputs: OptionalInputs) -> str:
        """Return the most specific known cause of a failure to convert this node."""
        for index in range(self.converter.min_input_count if self.converter else 0):
            if index >= len(inputs) or inputs[index] is None:
                return f"its input {index} is missing"
        return self.describe_operands([str(value.type) if value else "omitted" for value in inputs])

    def describe_operands(self, input_types: Sequence[str]) -> str:
        """Return a message that lists all inputs and attributes, for a failure that no single one is known to cause."""
        attributes = [f"{name}={value}" for name, value in self.format_attributes().items()]
        suffix = f" with the attributes ({_format_list(attributes)})" if attributes else ""
        return f"its inputs ({_format_list(input_types)}) are not valid for this op{suffix}"


def _format_list(items: Sequence[str]) -> str:
    """Join `items` into one line of bounded length."""
    text = ", ".join(item if item.isprintable() else repr(item) for item in items)
    return text if len(text) <= _MAX_LIST_TEXT_LENGTH else f"{text[:_MAX_LIST_TEXT_LENGTH]}…"


def format_value(value: Any) -> str:
    """Format an attribute value or a constant's elements, truncating a long list."""
    if isinstance(value, Weight):
        return str(value.type)
    if isinstance(value, tuple):
        ellipsis = ", …" if len(value) > _MAX_FORMATTED_ITEM_COUNT else ""
        return f"[{', '.join(map(format_value, value[:_MAX_FORMATTED_ITEM_COUNT]))}{ellipsis}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    return str(value) if isinstance(value, int | str | bytes) else type(value).__name__


def describe_input(index: int, value: Value, name: str | None = None) -> str:
    description = f"its input {index}{f' ({name})' if name else ''} of type {value.type}"
    if (weight := value.weight) and weight.is_in_memory and weight.type.is_small:
        return f"{description} = {format_value(tuple(weight.load().ravel().tolist()))}"
    return description


def pad_inputs(inputs: OptionalInputs, count: int) -> list[Any]:
    """Return exactly `count` inputs, with None for the omitted ones. An input beyond `count` rejects the node."""
    for index, value in enumerate(inputs[count:], count):
        if value:
            raise ModelError(f"{describe_input(index, value)} is not supported")
    return [*inputs, *[None] * count][:count]
