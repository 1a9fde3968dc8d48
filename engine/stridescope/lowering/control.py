"""Lowers branches, loops and host calls to host nodes that enclose ordinary nodes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any, Literal

from stridescope.errors import ModelError, ShapeError, StridescopeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import TensorType
from stridescope.lowering.composite import Composite
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.base import Constant, Input, Output, ShapeValue
from stridescope.ops.host import COUNT, Begin, End, HostCall, Take

UNKNOWN_DIM = dims.create_symbol("?")
"""A data-dependent size in the result type of a host node."""
MAX_TRIP_COUNT = 2**63 - 1
_NO_DELEGATION_VARIABLE = "STRIDESCOPE_NO_DELEGATION"
type BodyFunction = Callable[..., Sequence[Value]]


def expand_node(emit: Emitter, graph: Graph, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """Expand the composite `node` of `graph`. If it is not supported, delegate it to another engine, or raise."""
    assert isinstance(node.op, Composite)
    previous_keys = emit.specialization_keys | emit.condition_keys
    try:
        with emit.revert_on_error():
            return node.op.expand(emit, *inputs)
    except ModelError as error:
        # With new keys, a specialized plan may lower the node.
        has_new_keys = previous_keys != emit.specialization_keys | emit.condition_keys
        if isinstance(error, ShapeError) or has_new_keys or os.environ.get(_NO_DELEGATION_VARIABLE):
            raise
        declared_types = [graph.read_declared_type(node, port) for port in range(len(node.tensor_names))]
        if (results := node.op.delegate(emit, inputs, declared_types, str(error))) is None:
            raise
        return results


def _list_live_nodes(graph: Graph) -> list[Node]:
    """Return the inputs, the outputs, and the nodes that an output depends on."""
    live_ids = {node.id for node in graph if isinstance(node.op, Input | Output)}
    for node in reversed(graph.nodes.values()):
        live_ids.update(node.inputs if node.id in live_ids else ())
    return [node for node in graph if node.id in live_ids]


def inline_graph(emit: Emitter, graph: Graph, arguments: Sequence[Value], keep_names: bool = True) -> list[Value]:
    """Expand the nodes of `graph` into `emit`.

    Args:
        arguments: One value per input of `graph`.
        keep_names: Whether the nodes keep their names and scopes. Otherwise they take those of the calling node.

    Returns:
        One value per output of `graph`.

    Raises:
        ModelError: The argument count is wrong, or a node that an output depends on cannot be expanded.
    """
    if len(graph.find_nodes(Input)) != len(arguments):
        raise ModelError(f"its body takes {len(graph.find_nodes(Input))} values, and is given {len(arguments)}")
    values: dict[str, Sequence[Value]] = {}
    remaining_arguments, results, label = iter(arguments), [], emit.label
    for node in _list_live_nodes(graph):
        emit.label = (node.name, label[1] + node.scope) if keep_names else label
        try:
            if node.error:
                raise ModelError(node.error)
            if any(port >= len(values[source]) for source, port in node.edges):
                raise ModelError("it reads an output that is not supported")
            inputs = [values[source][port] for source, port in node.edges]
            if isinstance(node.op, Output):
                results += inputs
            elif isinstance(node.op, Composite):
                values[node.id] = expand_node(emit, graph, node, inputs)
            else:
                values[node.id] = [next(remaining_arguments) if isinstance(node.op, Input) else emit(node.op, *inputs)]
        except StridescopeError as error:
            location = f"{node.op.title} node {node.name!r} of its body" if keep_names else f"the {node.op.title} in it"
            raise ModelError(f"{location} cannot run: {error}") from error
        finally:
            emit.label = label
    return results


def _replace_unknown_dims(emit: Emitter, type: TensorType) -> tuple[TensorType, tuple[Dim, ...]]:
    """Return `type` with a new symbol for each `UNKNOWN_DIM`, and those symbols."""
    shape = tuple(emit.create_symbol() if size == UNKNOWN_DIM else size for size in type.shape)
    symbols = tuple(size for size, declared_size in zip(shape, type.shape, strict=True) if declared_size == UNKNOWN_DIM)
    return replace(type, shape=shape, values=None), symbols


def emit_take(emit: Emitter, type: TensorType, item: int, *sources: Value, per_iteration: bool = False) -> Value:
    """Emit a node that reads result number `item` of the host nodes `sources`."""
    return emit(Take(*_replace_unknown_dims(emit, type), item, per_iteration), *sources)


def call_host(
    emit: Emitter,
    name: str,
    reason: str,
    function: Callable[..., Any],
    inputs: Sequence[Value],
    *types: TensorType,
    op_class: type[HostCall] = HostCall,
) -> list[Value]:
    """Emit a call to a Python function on the host.

    Args:
        name: The op's title.
        reason: Why the op has no kernel, as shown to users.
        function: Takes `inputs` as arrays, and returns one array per type.
        types: The result types, with `UNKNOWN_DIM` for each data-dependent size.
        op_class: `HostCall` or a subclass.

    Returns:
        One value per type.
    """
    first = emit(op_class(*_replace_unknown_dims(emit, types[0]), name, function, reason), *inputs)
    return [first, *(emit_take(emit, type, item, first) for item, type in enumerate(types[1:], 1))]


def get_optional_element(type: TensorType) -> TensorType:
    """Return the type of the value in an optional, or `type` if it is not one that may be empty."""
    return type.sequence_element if type.optional_state and type.sequence_element else type


def unify_types(a: TensorType, b: TensorType) -> TensorType:
    """Return the most specific type that covers `a` and `b`. Raise `ModelError` if their dtypes or ranks differ."""
    if a.optional_state or b.optional_state:
        # The type that an empty optional declares need not fit the values that replace it.
        element = reduce(
            unify_types,
            [get_optional_element(x) for x in (a, b) if x.optional_state != "empty"] or [get_optional_element(a)],
        )
        state: Literal["empty", "unknown"] = "empty" if a.optional_state == b.optional_state == "empty" else "unknown"
        return replace(COUNT, sequence_element=replace(element, values=None), optional_state=state)
    if a.sequence_element and b.sequence_element:
        return replace(a, sequence_element=unify_types(a.sequence_element, b.sequence_element))
    if not (a.is_ranked and b.is_ranked):
        return a if a.is_ranked else b
    if a.dtype != b.dtype or a.rank != b.rank or a.sequence_element or b.sequence_element:
        raise ModelError(f"one value may be {a} or {b}, and its type and rank must not depend on data")
    return replace(
        a, shape=tuple(x if x == y else UNKNOWN_DIM for x, y in zip(a.shape, b.shape, strict=True)), values=None
    )


def _erase_local_dims(type: TensorType, body: Sequence[Any]) -> TensorType:
    """Return `type` with `UNKNOWN_DIM` for each size that uses a symbol defined in `body`."""
    local_symbols = {str(symbol) for node in body for symbol in getattr(node.op, "defined_symbols", ())}
    shape = tuple(size if local_symbols.isdisjoint(dims.find_symbols(size)) else UNKNOWN_DIM for size in type.shape)
    return replace(
        type,
        shape=shape,
        values=None,
        sequence_element=type.sequence_element and _erase_local_dims(type.sequence_element, body),
    )


@contextmanager
def _enter_scope(emit: Emitter, scope_name: str) -> Iterator[None]:
    label = emit.label
    emit.label = label[0], (*label[1], f"{label[0] or emit.prefix} {scope_name}")
    try:
        yield
    finally:
        emit.label = label


def _is_passed_at_run_time(value: Value) -> bool:
    return value.weight is None and value.type.values is None


def _emit_captures(emit: Emitter, begin: Value, values: Sequence[Value], first_item: int) -> list[Value]:
    """Return the body's copies of the outer `values`. Constants and shape values are emitted again, not passed."""
    captures, item = [], first_item
    for value in values:
        if _is_passed_at_run_time(value):
            captures.append(emit_take(emit, value.type, item, begin))
            item += 1
        else:
            copy = emit(Constant(value.weight) if value.weight else ShapeValue(value.type))
            captures.append(copy.with_declared_dtype(value.type.declared_dtype))
    return captures


def emit_branch(
    emit: Emitter, condition: Value, captured: Sequence[Value], then_body: BodyFunction, else_body: BodyFunction
) -> Sequence[Value]:
    """Emit an if-else. A constant `condition` emits only the selected body.

    Args:
        condition: A tensor with one element.
        captured: The outer values, with which each body is called.

    Returns:
        The results of the body that runs, with the unified types of both.

    Raises:
        ModelError: The condition is invalid, both bodies fail to expand, or their results are incompatible.
    """
    if dims.get_bounds(condition.type.element_count)[0] > 1 or condition.type.element_count == 0:
        raise ShapeError(f"its condition must have one element, and is {condition.type}")
    if condition.weight:
        is_true = condition.read_array("condition").all()
        with _enter_scope(emit, "then" if is_true else "else"):
            return (then_body if is_true else else_body)(*captured)
    emit.condition_keys |= condition.find_roots()
    ends, types, failure = [], [], None
    inputs = [emit.constant(1, "i64"), condition, *filter(_is_passed_at_run_time, captured)]
    for kind, body in (("then", then_body), ("else", else_body)):
        op, first_node_index = Begin(COUNT, (), emit.allocate_name(), kind), len(emit.nodes)  # type: ignore[arg-type]
        with _enter_scope(emit, kind):
            try:
                with emit.revert_on_error(op.label):
                    begin = emit(op, *inputs)
                    results = body(*_emit_captures(emit, begin, captured, 2))
                types.append([_erase_local_dims(value.type, emit.nodes[first_node_index:]) for value in results])
            except ModelError as error:
                # One branch may be invalid for these input shapes. That is an error only in a run that takes it.
                if failure:
                    raise failure from error
                begin, results, failure = emit(replace(op, error=str(error)), *inputs), [], error
                emit.specialization_keys |= emit.condition_keys
            ends.append(emit(End(COUNT, (), len(results)), begin, inputs[0], *results))
    if len(types[0]) != len(types[-1]):
        raise ModelError(f"one of its branches has {len(types[0])} results, and the other {len(types[-1])}")
    merged = map(unify_types, types[0], types[-1])
    return [emit_take(emit, type, item, *ends) for item, type in enumerate(merged, 1)]


class _ShapesChangedError(ModelError):
    """A carried value changes its shape, so the body is expanded again with a more general one."""


def emit_loop(
    emit: Emitter,
    max_trip_count: Value,
    condition: Value,
    carried: Sequence[Value],
    sliced: Sequence[Value],
    captured: Sequence[Value],
    body: BodyFunction,
    trip_count: Dim = UNKNOWN_DIM,
) -> list[Value]:
    """Emit a loop that runs while its condition holds, for at most `max_trip_count` iterations.

    Args:
        max_trip_count: A tensor with one element.
        condition: The initial condition, a tensor with one element.
        carried: The initial loop-carried values.
        sliced: Tensors of which each iteration gets one slice along axis 0.
        captured: Outer values that the body reads.
        body: Called as `body(iteration, condition, *carried, *slices, *captured)`, the first two as scalars. It
            returns the next condition, the next carried values, and then any scan outputs.
        trip_count: The number of iterations, if it is known.

    Returns:
        The final carried values, and then each scan output stacked on a new first axis.
    """
    max_trip_count, condition = emit.reshape(max_trip_count, ()), emit.reshape(condition, ())
    types = [replace(value.type, values=None) for value in carried]
    inputs = [max_trip_count, condition, *carried, *sliced, *filter(_is_passed_at_run_time, captured)]
    while True:
        label, first_node_index = emit.allocate_name(), len(emit.nodes)
        try:
            with _enter_scope(emit, "body"), emit.revert_on_error(label):
                begin = emit(Begin(COUNT, (), label, "loop"), *inputs)
                arguments = [
                    emit_take(emit, type, item, begin) for item, type in enumerate([condition.type, *types], 1)
                ]
                slice_types = [x.type.with_shape(x.shape[1:]) for x in sliced]
                arguments += [
                    emit_take(emit, type, item, begin, per_iteration=True)
                    for item, type in enumerate(slice_types, len(arguments) + 1)
                ]
                next_condition, *results = body(
                    begin, *arguments, *_emit_captures(emit, begin, captured, len(arguments) + 1)
                )
                result_types = [_erase_local_dims(value.type, emit.nodes[first_node_index:]) for value in results]
                unified_types = [unify_types(a, b) for a, b in zip(types, result_types[: len(types)], strict=True)]
                if unified_types != types:
                    raise _ShapesChangedError
                stacked_types = [type.with_shape((trip_count, *type.shape)) for type in result_types[len(types) :]]
                end = emit(
                    End(COUNT, (), len(types), tuple(stacked_types)), begin, emit.reshape(next_condition, ()), *results
                )
        except _ShapesChangedError:
            types = unified_types
        else:
            return [emit_take(emit, type, item, end) for item, type in enumerate([*types, *stacked_types], 1)]
