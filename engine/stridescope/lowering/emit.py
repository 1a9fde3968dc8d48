"""Emits primitives one at a time, inferring types and folding constants and shape values as they are added."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stridescope.errors import ModelError, ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.formula import FUNCTIONS, Formula
from stridescope.ir.graph import Node
from stridescope.ir.op import Op
from stridescope.ir.overflow import wrap_values
from stridescope.ir.types import (
    DTYPES,
    MAX_NODE_COUNT,
    MAX_RANK,
    Array,
    TensorType,
    add_requirements,
    collect_requirements,
    is_float,
)
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant, Input, ShapeValue
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.host import HostOp, ReadSizes
from stridescope.ops.lookup import Gather
from stridescope.ops.movement import Broadcast, Movement, Reshape
from stridescope.ops.rows import Reduce

_MAX_TRACE_STEPS = 64
_MAX_PARAMETER_ELEMENTS = 1 << 16
_active_emitter: ContextVar["Emitter"] = ContextVar("emitter")


class UnsupportedError(ModelError):
    """A valid op that the primitives cannot express. The importer may have a fallback for it."""


@dataclass(frozen=True)
class ValueTrace:
    """The op and inputs that produced a small tensor or a fill, so that its elements can be traced to their sources."""

    op: Op
    inputs: tuple["Value", ...] = ()
    step_count: int = 1


class ReadFlag:
    """Records whether the elements of one input of one node were used. Its type and presence do not count."""

    is_set = False


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor during lowering. Its arithmetic operators add nodes to the active emitter."""

    id: str
    type: TensorType
    weight: Weight | None = None
    """The elements, if the value depends only on constants."""
    port: int = 0
    trace: ValueTrace | None = None
    items: tuple["Value", ...] | None = None
    """For a sequence, its tensors if they are known."""
    read_flag: ReadFlag | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def fill_value(self) -> float | None:
        """The value of all elements, if they are known to be equal. The shape may be dynamic."""
        if self.trace and isinstance(self.trace.op, Broadcast):
            return self.trace.inputs[0].fill_value
        if not self.weight or dims.estimate_size(self.type.element_count) > _MAX_PARAMETER_ELEMENTS:
            return None
        values = np.unique(self.weight.load())
        return values.item() if values.size == 1 else None

    def track_reads(self) -> "Value":
        """Return a copy with a new `read_flag`. The current flag is set, since the caller now tracks the reads."""
        self.mark_read()
        return Value(self.id, self.type, self.weight, self.port, self.trace, self.items, ReadFlag())

    def mark_read(self) -> None:
        if self.read_flag:
            self.read_flag.is_set = True

    def read_dims(self, role: str) -> Shape:
        """Return the elements as expressions. Data-dependent elements become symbols, which are read in each run.

        `role` and the errors are those of `read_array`.
        """
        self.mark_read()
        if self.type.values is not None:
            return self.type.values
        if self.weight is None and self.type.can_hold_values:
            return _active_emitter.get().read_elements(self)
        return tuple(map(int, self.read_array(role).flat))

    def read_ints(self, role: str) -> tuple[int, ...]:
        """Return the elements of a constant as integers. See `read_array`."""
        return tuple(map(int, self.read_array(role).flat))

    def read_array(self, role: str) -> Array:
        """Return the elements of a constant.

        Args:
            role: What the value is to its op, such as "axis", for error messages.

        Raises:
            UnsupportedError: The value is not a constant. Its roots are added to the active emitter's
                `specialization_keys`.
            ModelError: The value has too many elements for a parameter.
        """
        self.mark_read()
        if self.type.element_count == 0:
            return np.zeros(0, DTYPES[self.dtype])
        if self.weight is None:
            _active_emitter.get().specialization_keys |= self.find_roots()
            raise UnsupportedError(f"its {role} must be known when the model is compiled")
        if dims.estimate_size(self.type.element_count) > _MAX_PARAMETER_ELEMENTS:
            raise ModelError(
                f"its {role} has {self.type.element_count:,} elements; the limit is {_MAX_PARAMETER_ELEMENTS:,}"
            )
        return self.weight.load()

    def find_roots(self) -> frozenset[str]:
        """Return the small inputs and the symbols that determine the value, or nothing if other data does too."""
        roots, pending = set[str](), [self]
        while pending:
            value = pending.pop()
            if value.weight:
                continue
            if value.type.values is not None or not value.type.is_static:
                roots = roots.union(*map(dims.find_symbols, value.type.values or value.shape))
            elif value.trace is None:
                return frozenset()
            elif isinstance(value.trace.op, Input):
                roots.add(value.trace.op.name)
            else:
                pending += value.trace.inputs
        return frozenset(roots)

    def with_ids(self, new_ids: Mapping[str, str]) -> "Value":
        if self.id not in new_ids:
            return self
        trace = self.trace and replace(self.trace, inputs=tuple(x.with_ids(new_ids) for x in self.trace.inputs))
        items = self.items and tuple(item.with_ids(new_ids) for item in self.items)
        return Value(new_ids[self.id], self.type, self.weight, 0, trace, items)

    def with_declared_dtype(self, declared_dtype: str | None) -> "Value":
        if declared_dtype == self.type.declared_dtype:
            return self
        return replace(self, type=replace(self.type, declared_dtype=declared_dtype))

    def __add__(self, other: "Value | float") -> "Value":
        return _active_emitter.get().apply("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return _active_emitter.get().apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return _active_emitter.get().apply("sub", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return _active_emitter.get().apply("mul", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return _active_emitter.get().apply("div", self, other)


def create_value(node_id: str, op: Op, type: TensorType, inputs: Sequence[Value]) -> Value:
    """Return the value of a node that applies `op` to `inputs`, with its weight or trace if it has one."""
    if isinstance(op, Input) and op.fixed:
        return Value(node_id, replace(op.fixed.type, declared_dtype=type.declared_dtype), op.fixed)
    if (weight := fold_constant(op, type, [value.weight for value in inputs])) and weight.type.values is not None:
        type = replace(type, values=weight.type.values)
    is_fill = isinstance(op, Broadcast) and inputs[0].weight is not None
    if weight or type.values is not None or isinstance(op, HostOp) or not (type.is_small or is_fill):
        return Value(node_id, type, weight)
    step_count = 1 + sum(value.trace.step_count for value in inputs if value.trace)
    trace = ValueTrace(op, tuple(inputs), step_count) if step_count <= _MAX_TRACE_STEPS else None
    return Value(node_id, type, trace=trace)


def infer_type(op: Op, inputs: Sequence[TensorType]) -> TensorType:
    """Return the result type of `op`, with symbolic element values if all `inputs` have them."""
    result = op.infer_type(*inputs)
    if result.rank > MAX_RANK:
        raise ShapeError(f"rank {result.rank} is above the limit of {MAX_RANK}")
    if (
        result.values is None
        and op.is_foldable
        and result.can_hold_values
        and all(x.values is not None for x in inputs)
    ):
        arrays = [np.array(x.values, object).reshape(x.shape) for x in inputs]  # type: ignore[arg-type]
        values = op.compute_symbolic(*arrays) if op.is_static else None
        if values is not None and isinstance(op, Reduce):
            values = wrap_values(values, result.dtype)
        if values is not None:
            flat = np.asarray(values, object).flat
            return replace(result, values=tuple(item if isinstance(item, dims.Expr) else int(item) for item in flat))
    return result


def _wrap_to_dtype(values: Shape, dtype: str) -> Array:
    return np.array([value % 2**64 for value in values], np.uint64).astype(DTYPES[dtype])


def fold_constant(op: Op, result_type: TensorType, sources: Sequence[Weight | None]) -> Weight | None:
    """Return the result of `op` as a lazy constant, or None if it is not constant or is too costly to fold."""
    if isinstance(op, Constant):
        return op.weight
    if result_type.values is not None and dims.is_static(result_type.values):
        return Weight.from_array(_wrap_to_dtype(result_type.values, result_type.dtype).reshape(result_type.shape))  # type: ignore[arg-type]
    weights = [source for source in sources if source is not None]
    if len(weights) < len(sources) or not (op.is_foldable and op.is_static and result_type.is_static):
        return None
    if not Weight.can_fold(result_type, weights):
        return None
    return Weight.from_sources(result_type, lambda *arrays: op.evaluate(arrays), *weights)


def is_data_dependent(size: Dim) -> bool:
    """Return whether `size` has a symbol from `Emitter.create_symbol`, whose value no input shape determines."""
    return any("~" in name for name in dims.find_symbols(size))


class Emitter:
    """Collects the primitives of one composite op. Methods named after an op emit that op and return its result."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[Node] = []
        self.label: tuple[str, tuple[str, ...]] = "", ()
        """The name and scope for subsequent nodes, inside the body of a branch, loop or function."""
        self.specialization_keys: frozenset[str] = frozenset()
        """The inputs and symbols whose values, if known at compile time, would avoid work on the host."""
        self.condition_keys: frozenset[str] = frozenset()
        """The inputs and symbols of branch conditions. They are specialized only if a shape cannot be inferred."""
        self._name_count = 0

    @contextmanager
    def activate(self) -> Iterator["Emitter"]:
        """Make this the emitter that the operators and `read_` methods of `Value` use."""
        token = _active_emitter.set(self)
        try:
            yield self
        finally:
            _active_emitter.reset(token)

    @contextmanager
    def revert_on_error(self, body_label: str | None = None) -> Iterator[None]:
        """Discard the nodes and requirements of the block if it raises `ModelError`.

        With `body_label`, the block's requirements are checked only in the runs that enter that body.
        """
        node_count = len(self.nodes)
        try:
            with collect_requirements() as requirements:
                yield
        except ModelError:
            del self.nodes[node_count:]
            raise
        add_requirements(
            replace(requirement, body_label=requirement.body_label or body_label) if body_label else requirement
            for requirement in requirements
        )

    def allocate_name(self) -> str:
        self._name_count += 1
        if self._name_count > MAX_NODE_COUNT:
            raise ModelError(f"it expands to more than the limit of {MAX_NODE_COUNT:,} nodes")
        return f"{self.prefix}~{self._name_count}"

    def create_symbol(self) -> Dim:
        """Return a new symbol for a data-dependent size."""
        return dims.create_symbol(self.allocate_name())

    def __call__(self, op: Op, *inputs: Value) -> Value:
        """Append a node that applies `op` to `inputs`.

        Returns:
            The node's result.

        Raises:
            ShapeError: The types of `inputs` are invalid for `op`.
            ModelError: The emitter exceeds its node limit.
        """
        result = infer_type(op, [value.type for value in inputs])
        for value in inputs:
            value.mark_read()
        name, scope = self.label
        self.nodes.append(Node(self.allocate_name(), op, tuple(x.id for x in inputs), (result,), name, scope=scope))
        return create_value(self.nodes[-1].id, op, result, inputs)

    def read_elements(self, value: Value) -> Shape:
        """Return the elements of `value` as expressions, emitting `ReadSizes` for the data-dependent ones.

        The read is moved as far up the trace as possible, so that the known elements of a shape stay known.
        """
        if value.type.values is not None or value.weight:
            return value.read_dims("value")
        if (trace := value.trace) and all(x.type.can_hold_values for x in trace.inputs):
            is_constant_gather = isinstance(trace.op, Gather) and trace.inputs[1].weight
            if is_constant_gather or isinstance(trace.op, Movement | Elementwise):
                types = [replace(x.type, values=self.read_elements(x)) for x in trace.inputs]
                if (values := infer_type(trace.op, types).values) is not None:
                    return values
        low, high = (0, 1) if value.dtype == "bool" else (-np.inf, np.inf)
        symbols = tuple(
            dims.create_symbol(f"{value.id}[{index}]", low, high)
            for index in range(dims.estimate_size(value.type.element_count))
        )
        if symbols:
            self(ReadSizes(value.type.with_shape(value.shape), symbols), value)
        return symbols

    def constant(self, value: Any, dtype: str) -> Value:
        return self(Constant(Weight.from_array(np.asarray(value, DTYPES[dtype]))))

    def shape_value(self, values: Sequence[Dim], shape: tuple[int, ...]) -> Value:
        """Emit an i64 tensor of `shape` whose elements are the expressions `values`."""
        return self(ShapeValue(TensorType("i64", shape, tuple(values))))

    def scalar(self, size: Dim, dtype: str) -> Value:
        """Emit the static or symbolic `size` as a scalar of `dtype`."""
        return self.constant(size, dtype) if isinstance(size, int) else self.cast(self.shape_value([size], ()), dtype)

    def apply(self, function: str, *operands: Value | float, dtype: str | None = None) -> Value:
        """Emit an element-wise function.

        Args:
            function: A key of `FUNCTIONS`.
            operands: At least one tensor. Python numbers take the dtype of the last tensor.
            dtype: The result's dtype. By default bool for a predicate, else that of the operands.

        Raises:
            ShapeError: The operands have different dtypes, or do not broadcast.
        """
        operand_dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        values = [x if isinstance(x, Value) else self.constant(x, operand_dtype) for x in operands]
        data_operands = values[1:] if function == "where" else values
        if any(value.dtype != operand_dtype for value in data_operands):
            types = " and ".join(dict.fromkeys(value.dtype for value in values))
            raise ShapeError(f"its operands have different types, {types}")
        result_dtype = dtype or ("bool" if FUNCTIONS[function].is_predicate else operand_dtype)
        return self(Elementwise(Formula.from_function(function, len(values), result_dtype)), *values)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.apply("nonzero" if dtype == "bool" else "cast", x, dtype=dtype)

    def promote_to_f32(self, x: Value) -> Value:
        """Cast `x` to f32, unless it is f32 or f64, so that intermediate results keep their precision."""
        return x if is_float(x.dtype) and x.dtype != "f16" else self.cast(x, "f32")

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Emit a reshape that lowering introduces, as opposed to one in the model, unless `x` has `shape` already."""
        pattern = tuple(size if isinstance(size, int) else -1 for size in shape)
        return x if tuple(shape) == x.shape else self(Reshape(tuple(shape), "base", pattern), x)
