"""Shape inference, which expands composite ops, and lowering, which splices their primitives into the graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from stridescope.errors import ModelError, StridescopeError
from stridescope.ir import dims
from stridescope.ir.constraints import tighten_lower_bound
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Expansion, Graph, Node
from stridescope.ir.types import MAX_NODE_COUNT, Requirement, TensorType, collect_requirements, is_integer
from stridescope.lowering.channels_last import get_stored_value
from stridescope.lowering.composite import Composite
from stridescope.lowering.control import expand_node
from stridescope.lowering.emit import Emitter, Value, create_value, infer_type
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.host import Placeholder
from stridescope.passes import placeholders
from stridescope.passes.base import PassConfig, PassResult

_AUXILIARY_CATEGORIES = ("constant", "shape", "movement", "elementwise")
_MAX_PRIMITIVES = 5 * MAX_NODE_COUNT
_MAX_LISTED_PRIMITIVES = 12


def infer_shapes(graph: Graph, config: PassConfig | None = None) -> PassResult:
    """Infers the dtype and shape of every tensor, as expressions over the dynamic dims."""
    inferred, decisions = _infer_graph(graph)
    # A sliding window implies a minimum input size. With that bound, later dims need no case for lengths below 1.
    tightened = _tighten_lower_bounds(inferred)
    if not tightened or not all(node.op.is_static for node in graph):
        return inferred, decisions
    inputs, input_id_by_dim = {}, dict[dims.Dim, str]()
    for node in graph.find_nodes(Input):
        assert isinstance(node.op, Input)
        input_type = replace(node.type, shape=tuple(tightened.get(size, size) for size in node.type.shape))
        inputs[node.id] = node.copy_with(op=replace(node.op, type=input_type), types=(input_type,))
        input_id_by_dim |= {size: node.id for size in node.type.shape if size in tightened}
    return _infer_graph(
        graph.replace_nodes(inputs),
        [(node_id, _make_lower_bound_requirement(size, tightened[size])) for size, node_id in input_id_by_dim.items()],
    )


def _tighten_lower_bounds(graph: Graph) -> dict[dims.Dim, dims.Dim]:
    conditions = [
        requirement.condition
        for _, requirement in graph.requirements
        if requirement.body_label is None and not requirement.is_assumption
    ]
    symbols = {size for node in graph.find_nodes(Input) for size in node.type.shape if dims.get_symbol_name(size)}
    return {size: tightened for size in symbols if (tightened := tighten_lower_bound(size, conditions)) != size}


def _make_lower_bound_requirement(size: dims.Dim, tightened: dims.Dim) -> Requirement:
    min_size = int(dims.get_bounds(tightened)[0])
    return Requirement(dims.less(min_size - 1, size), "the model needs a size of at least {}, not {}", (min_size, size))


def _make_run_time_decision(node_id: str, requirement: Requirement) -> Decision:
    reason = f"Each run checks for this error: {requirement.format_message()}."
    return Decision(node_id, "checked-at-run-time", "at-run-time", reason)


def _infer_graph(graph: Graph, input_requirements: Sequence[tuple[str, Requirement]] = ()) -> PassResult:
    shape_input_ids = _find_shape_inputs(graph)
    values: dict[str, list[Value]] = {}
    nodes: dict[str, Node] = {}
    requirements: dict[tuple[dims.Dim, str | None], tuple[str, Requirement]] = {}
    specialization_keys = condition_keys = frozenset[str]()
    decisions = [_make_run_time_decision(node_id, requirement) for node_id, requirement in input_requirements]
    primitive_count = 0
    placeholder_ids: set[str] = set()
    get_input_dims = cache(partial(placeholders.map_input_dims, graph))
    with collect_requirements() as collected:
        for node in graph:
            nodes[node.id] = node
            if isinstance(node.op, Output) or not all(source in values for source in node.inputs):
                continue
            emit, inputs = Emitter(node.id), [values[source][port] for source, port in node.edges]
            try:
                if node.error:
                    raise ModelError(node.error)
                inferred, results = infer_node(
                    _add_value_symbols(node) if node.id in shape_input_ids else node, inputs, emit, graph
                )
                _require_outputs(graph, node, len(results))
            except StridescopeError as error:
                specialization_keys |= frozenset() if node.error else condition_keys | emit.condition_keys
                inferred = node.copy_with(error=str(error))
            has_placeholder_inputs = not placeholder_ids.isdisjoint(node.inputs)
            if inferred.error or has_placeholder_inputs:
                placeholder_ids.add(node.id)
            # On arbitrary values, a host node could fail, allocate any size, or loop forever.
            if inferred.error or (has_placeholder_inputs and any(other.op.runs_on_host for other in emit.nodes)):
                collected.clear()
                types = placeholders.find_placeholder_types(graph, node, get_input_dims())
                inferred, results = _expand_placeholder(node.copy_with(error=inferred.error), inputs, types)
            nodes[node.id] = inferred
            if results:
                values[node.id] = results
            if (primitive_count := primitive_count + len(emit.nodes)) > _MAX_PRIMITIVES:
                raise ModelError(f"the model expands to more than the limit of {_MAX_PRIMITIVES:,} primitives")
            specialization_keys |= emit.specialization_keys
            condition_keys |= emit.condition_keys
            for requirement in collected:
                key = requirement.condition, requirement.body_label
                is_new = requirements.setdefault(key, (node.id, requirement))[1] is requirement
                if is_new and not requirement.is_assumption:
                    decisions.append(_make_run_time_decision(node.id, requirement))
            collected.clear()
    decisions += [
        Decision.create_rejected(node.id, "cannot-run", f"A placeholder replaces it: {node.error}.")
        for node in nodes.values()
        if node.error
    ]
    return replace(
        graph,
        nodes=nodes,
        requirements=(*input_requirements, *requirements.values()),
        specialization_keys=specialization_keys,
        missing_outputs=placeholders.describe_missing_outputs(nodes.values()),
    ), decisions


def _expand_placeholder(node: Node, inputs: list[Value], types: tuple[TensorType, ...]) -> tuple[Node, list[Value]]:
    """Return `node` with a placeholder as its expansion, and one value per type."""
    with Emitter(node.id).activate() as emit:
        results = placeholders.emit_placeholder(emit, node, inputs, types)
    primitives = [x.copy_with(error=node.error) if isinstance(x.op, Placeholder) else x for x in emit.nodes]
    expansion, results = _assign_primitive_ids(node, primitives, results)
    return node.copy_with(types=types, expansion=expansion), results[: len(types)]


def infer_node(
    node: Node, inputs: list[Value], emit: Emitter | None = None, graph: Graph | None = None
) -> tuple[Node, list[Value]]:
    """Infer the output types of one node, expanding it if its op is a composite.

    Args:
        node: The node to infer.
        inputs: One value per input of `node`.
        emit: The emitter that collects a composite's primitives. By default a new one.
        graph: The imported graph of `node`. Without it, an unsupported op is not delegated to another engine.

    Returns:
        The node with its types and expansion, and one value per output.

    Raises:
        ModelError: The inputs are invalid for the op.
    """
    op = node.op
    if not all(value.type.is_ranked for value in inputs):
        types = op.infer_unranked_types(*inputs) if isinstance(op, Composite) else ()
        types = types or [TensorType(inputs[0].dtype, (), is_ranked=False)] * max(len(node.tensor_names), 1)
        return node.copy_with(types=tuple(types)), [Value(node.id, type, port=port) for port, type in enumerate(types)]
    if isinstance(op, Composite):
        with (emit or Emitter(node.id)).activate() as emit:
            results = list(op.expand(emit, *inputs) if graph is None else expand_node(emit, graph, node, inputs))
        expansion, results = _assign_primitive_ids(node, emit.nodes, results)
        return node.copy_with(types=tuple(value.type for value in results), expansion=expansion), results
    type = infer_type(op, [value.type for value in inputs[: len(node.operands)]])
    value = Value(node.id, type.with_shape(type.shape)) if node.epilogue else create_value(node.id, op, type, inputs)
    type = value.type if node.epilogue else type
    return node if node.types == (type,) else node.copy_with(types=(type,)), [value]


def _require_outputs(graph: Graph, node: Node, output_count: int) -> None:
    if (port := graph.highest_used_ports.get(node.id, 0)) >= output_count:
        raise ModelError(f"its output {port} is not supported")


def _assign_primitive_ids(node: Node, primitives: list[Node], results: list[Value]) -> tuple[Expansion, list[Value]]:
    """Give the id of `node` to its main primitive, and numbered ids to the others."""
    primitives_by_id = {primitive.id: primitive for primitive in primitives}
    result_ids = [value.id for value in results if value.id in primitives_by_id]
    stored_ids = [get_stored_value(value).id for value in results]
    if len(results) > 1:
        new_ids = {old_id: f"{node.id}.{port}" for port, old_id in enumerate(stored_ids) if old_id in primitives_by_id}
    else:
        main_ids = [primitive.id for primitive in primitives if primitive.op.category not in _AUXILIARY_CATEGORIES] or [
            old_id for old_id in stored_ids if old_id in primitives_by_id
        ]
        new_ids = dict.fromkeys(main_ids[-1:], node.id)
    new_ids |= {
        old_id: f"{node.id}.{index}"
        for index, old_id in enumerate((old_id for old_id in primitives_by_id if old_id not in new_ids), len(results))
    }
    tensors = {value.id: (tensor,) for value, tensor in zip(results, node.tensor_names, strict=False) if tensor}
    nodes = tuple(
        primitive.copy_with(
            id=new_ids[old_id],
            inputs=tuple(new_ids.get(source, source) for source in primitive.inputs),
            name=primitive.name or node.name,
            tensor_names=tensors.get(old_id, ()),
            origin=node.origin,
            scope=node.scope + primitive.scope,
            layout_constraint=node.layout_constraint if old_id in result_ids else None,
            epilogue=node.epilogue if old_id in result_ids else None,
        )
        for old_id, primitive in primitives_by_id.items()
    )
    results = [value.with_ids(new_ids) for value in results]
    return Expansion(nodes, tuple(value.id for value in results)), results


def _find_shape_inputs(graph: Graph) -> set[str]:
    """Return the ids of the graph inputs whose values determine a shape."""
    needed_ids: set[str] = set()
    for node in reversed(graph.nodes.values()):
        composite = node.op if isinstance(node.op, Composite) else None
        if node.id in needed_ids and not (composite and composite.reads_only_shape):
            needed_ids.update(node.inputs)
        elif composite:
            needed_ids.update(
                node.inputs[index] for index in composite.get_shape_operands() if index < len(node.inputs)
            )
    return {node.id for node in graph.find_nodes(Input) if node.id in needed_ids}


def with_value_symbols(op: Input) -> Input:
    """Return `op` with a symbol for each element if it is a small integer input, so that shapes can refer to them."""
    if op.fixed or not (is_integer(op.type.dtype) and op.type.is_ranked and op.type.can_hold_values):
        return op
    values = tuple(
        dims.create_symbol(f"{op.name}[{index}]", -float("inf"))
        for index in range(dims.estimate_size(op.type.element_count))
    )
    return replace(op, type=replace(op.type, values=values))


def _add_value_symbols(node: Node) -> Node:
    assert isinstance(node.op, Input)
    return node.copy_with(op=with_value_symbols(node.op))


def lower_composites(graph: Graph, config: PassConfig) -> PassResult:
    """Replaces the model's ops with the engine's primitives. A Split becomes one crop per output."""
    nodes: dict[str, Node] = {}
    results: dict[str, tuple[str, ...]] = {}
    graph, decisions = placeholders.remove_blocked_nodes(graph)
    for node in graph:
        if node.expansion is None:
            inputs = tuple(results[source][port] if source in results else source for source, port in node.edges)
            nodes[node.id] = (
                node if inputs == node.inputs and not node.ports else node.copy_with(inputs=inputs, ports=())
            )
            continue
        nodes |= {primitive.id: primitive for primitive in node.expansion.nodes}
        results[node.id] = node.expansion.results
        primitives = [primitive for primitive in node.expansion.nodes if not isinstance(primitive.op, Constant)]
        titles = [primitive.op.title for primitive in primitives]
        if not node.expansion.nodes:
            decisions.append(
                Decision.create_accepted(node.id, "identity", f"{node.op.title} is an identity here.", *node.inputs)
            )
        elif primitives and titles != [node.op.title]:
            title_list = ", ".join(titles[:_MAX_LISTED_PRIMITIVES])
            if len(titles) > _MAX_LISTED_PRIMITIVES:
                title_list += f" and {len(titles) - _MAX_LISTED_PRIMITIVES} more"
            reason = f"{node.op.title} becomes {title_list}."
            other_ids = (primitive.id for primitive in primitives if primitive.id != node.id)
            decisions.append(Decision.create_accepted(node.id, "lowered", reason, *other_ids))
    return replace(graph, nodes=nodes), decisions
