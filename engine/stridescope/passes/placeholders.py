"""Continuing past a node that cannot run. The outputs that depend on it are removed from the plan."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from stridescope.document import MISSING_OUTPUT_OP
from stridescope.errors import InputError
from stridescope.ir.decisions import Decision
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import DTYPES, Array, TensorType, is_float
from stridescope.lowering.control import call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.host import COUNT, MissingOutput, Placeholder


def describe_failure(node: Node) -> str:
    return f"{node.op.title} node {node.name!r} ({node.id}) cannot run: {node.error}"


def map_input_dims(graph: Graph) -> dict[str, Dim]:
    """Return the size of each input dim by its name in the file. A specialized graph has other names, or numbers."""
    input_dims = {str(size): size for type in graph.input_types.values() for size in type.shape}
    for declared in graph.header["inputs"] if graph.header else ():
        if type := graph.input_types.get(declared["name"]):
            input_dims |= dict(zip(map(str, declared["shape"] or ()), type.shape, strict=False))
    return {name: size for name, size in input_dims.items() if name != "?"}


def find_placeholder_types(graph: Graph, node: Node, input_dims: Mapping[str, Dim]) -> tuple[TensorType, ...]:
    """Return the declared type of each output of `node`, or nothing unless each consumed one has a complete shape."""
    edges = (edge for consumer_id in graph.consumers[node.id] for edge in graph[consumer_id].edges)
    used_ports = {port for source, port in edges if source == node.id}
    types = []
    for port in range(max(used_ports, default=-1) + 1):
        type = graph.read_declared_type(node, port)
        sizes = [size if isinstance(size, int) else input_dims.get(str(size)) for size in type.shape] if type else []
        if type and type.is_ranked and not type.sequence_element and None not in sizes:
            types.append(replace(type, shape=tuple(size for size in sizes if size is not None)))
        elif port in used_ports:
            return ()
        else:
            types.append(COUNT)
    return tuple(types)


def emit_placeholder(emit: Emitter, node: Node, inputs: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    """Emit a host node that consumes `inputs`, so that their producers run, and returns arbitrary values of `types`."""
    sizes = [size for type in types for size in type.shape]

    @lru_cache(maxsize=1)
    def generate_values(size_values: tuple[int, ...]) -> list[Array]:
        remaining, rng = iter(size_values), np.random.default_rng(0)
        shapes = [[next(remaining) for _ in type.shape] for type in types]
        # An integer may be an index, for which only 0 is known to be valid.
        return [
            (rng.random(shape, np.float32) if is_float(type.dtype) else np.zeros(shape)).astype(DTYPES[type.dtype])
            for type, shape in zip(types, shapes, strict=True)
        ] or [np.zeros((), np.int64)]

    problem = f"cannot run: {node.error}" if node.error else "would run on the host with placeholder inputs"
    return call_host(
        emit,
        f"{node.op.title} placeholder",
        f"{node.op.title} {problem}. The time is that of its placeholder, and no value after it is a result.",
        lambda size_array, *_: generate_values(tuple(size_array.tolist())),
        [emit.shape_value([*sizes, 0], (len(sizes) + 1,)), *(value for value in inputs if not value.weight)],
        *(types or [COUNT]),
        op_class=Placeholder,
    )


def find_failure_causes(nodes: Iterable[Node]) -> dict[str, Node]:
    """Return, for the id of each node that cannot run or depends on one, the first such node on its paths."""
    causes: dict[str, Node] = {}
    for node in nodes:
        cause = next(filter(None, map(causes.get, node.inputs)), None) if causes else None
        if cause or node.error:
            causes[node.id] = cause or node
    return causes


def describe_missing_outputs(nodes: Collection[Node]) -> dict[str, str]:
    """Return the reason for each output that depends on a node that cannot run."""
    causes = find_failure_causes(nodes)
    outputs = (node for node in nodes if node.id in causes) if causes else ()
    return {node.op.name: describe_failure(causes[node.id]) for node in outputs if isinstance(node.op, Output)}


def require_computed_value(inferred: Graph, node: Node) -> None:
    """Raise InputError if `node`, of any stage after the graph `inferred`, holds values from a placeholder."""
    causes = find_failure_causes(inferred) if inferred.missing_outputs else {}
    if cause := next(filter(None, map(causes.get, node.origin)), None):
        raise InputError(f"{node.id} has no value, because {describe_failure(cause)}")


def remove_blocked_nodes(graph: Graph) -> tuple[Graph, list[Decision]]:
    """Remove the nodes that have no shape, and replace each missing output with a `MissingOutput`.

    That op consumes the last computed values on the paths to its output, so that they are not dead.
    """
    if not any(node.error for node in graph):
        return graph, []
    nodes, decisions, visited_ids = dict[str, Node](), [], set[str]()
    for node in graph:
        if isinstance(node.op, Output) and (reason := graph.missing_outputs.get(node.op.name)):
            sources, ports = _find_computed_sources(graph, node, visited_ids)
            op = MissingOutput(COUNT, (), MISSING_OUTPUT_OP, lambda *_: [0], f"It is missing, because {reason}.")
            error = f"this output is missing, because {reason}"
            nodes[node.id] = node.copy_with(op=op, inputs=sources, ports=ports, types=(COUNT,), error=error)
        elif isinstance(node.op, Output) or _is_computed(node):
            nodes[node.id] = node
        else:
            reason = "It has no shape, because it depends on a node that cannot run."
            decisions.append(Decision.create_accepted(node.id, "blocked", reason, *node.inputs))
    return replace(graph, nodes=nodes), decisions


def _is_computed(node: Node) -> bool:
    return bool(node.types or node.expansion)


def _find_computed_sources(
    graph: Graph, output: Node, visited_ids: set[str]
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the ids and ports of the computed ancestors that only blocked nodes separate from `output`."""
    edges, pending_edges = dict[tuple[str, int], None](), output.edges
    while pending_edges:
        source_id, port = pending_edges.pop()
        source = graph[source_id]
        if not _is_computed(source):
            pending_edges += [] if source_id in visited_ids else source.edges
            visited_ids.add(source_id)
        elif not isinstance(source.op, Input | Constant):
            edges[source_id, port if source.types else 0] = None
    return tuple(source_id for source_id, _ in edges), tuple(port for _, port in edges)
