"""Merges data movement that only reorders rows, such as a shift and a partition into windows, into one gather."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.layout import Layout
from stridescope.ir.op import Op
from stridescope.ir.types import Array, TensorType
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.lookup import GatherRows
from stridescope.ops.movement import Concat, Crop, Permute, Reshape
from stridescope.ops.products import IndexedMatMul, MatMul
from stridescope.ops.rows import Normalize
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.node_factory import NodeFactory

_MAX_MEMBER_COUNT = 64
_MAX_EPILOGUE_LENGTH = 3
"""The element-wise ops, such as a scale and a bias, that may lie between a producer and a chain."""


def gather_rows(graph: Graph, config: PassConfig) -> PassResult:
    """Replaces a chain of crops, concats, reshapes and permutes that copies whole rows with one gather, which an
    adjacent matmul performs as it reads its rows."""
    if config.policy != "best":
        return graph, []
    sources = (graph[node.inputs[0]] for node in graph if isinstance(node.op, Crop | Permute | Reshape))
    chains = {
        chain[-1].id: chain
        for source in dict.fromkeys(sources)
        if _writes_rows(graph, source) and (chain := _find_chain(graph, source))
    }
    if not chains:
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if _is_projection(rewriter, node) and isinstance((gather := rewriter[node.inputs[0]]).op, GatherRows):
            is_blocked = config.check_overrides("gather-rows", node.id, (node.id,))
            if graph.consumers[gather.id] == [node.id] and not is_blocked:
                rows, indices = map(rewriter.__getitem__, gather.inputs)
                factory = NodeFactory(rewriter, node.merge_origins(gather))
                factory.replace_root(IndexedMatMul(), rows, rewriter[node.inputs[1]], indices)
                reason = f"It reads the rows that {gather.id} would copy."
                decisions.append(Decision.create_accepted(node.id, "indexed-rows", reason, gather.id))
        elif node.id in chains:
            decisions.append(_replace_chain(rewriter, node, chains[node.id], config))
    return rewriter.build_graph(), decisions


def _replace_chain(rewriter: GraphRewriter, node: Node, chain: list[Node], config: PassConfig) -> Decision:
    source, *members = chain
    member_ids = [member.id for member in members]
    if rejection := config.check_overrides("gather-rows", node.id, member_ids):
        return rejection
    producers = _find_projection(rewriter, source) if node.type.element_count == source.type.element_count else []
    if config.check_overrides("gather-rows", node.id, [producer.id for producer in producers]):
        producers = []
    factory = NodeFactory(rewriter, node.merge_origins(*members, *producers))
    weight = Weight(TensorType("i32", node.type.shape[:-1]), partial(_compute_row_indices, source, members))
    indices = factory.add_node(Constant(weight))
    operand = rewriter[producers[0].inputs[0]] if producers else source
    rows = factory.add_reshape(operand, (dims.product(operand.type.shape[:-1]), operand.type.shape[-1]))
    reason = f"These {len(members)} nodes only reorder the rows of {source.id}."
    if not producers:
        factory.replace_root(GatherRows(0), rows, indices)
        return Decision.create_accepted(node.id, "gather-rows", reason, *member_ids[:-1])
    op: Op = IndexedMatMul()
    inputs = [rows, rewriter[producers[0].inputs[1]], indices]
    for previous, producer in pairwise(producers):
        result = factory.add_node(op, *inputs)
        op, inputs = producer.op, [result if key == previous.id else rewriter[key] for key in producer.inputs]
    factory.replace_root(op, *inputs)
    reason += f" The matmul {producers[0].id} now reads its rows in the new order instead."
    return Decision.create_accepted(node.id, "indexed-rows", reason, producers[0].id, *member_ids[:-1])


def _is_projection(rewriter: GraphRewriter, node: Node) -> bool:
    """Return whether `node` multiplies each row by one constant matrix."""
    if node.op != MatMul() or node.epilogue or node.layout_constraint:
        return False
    weights = rewriter[node.inputs[1]]
    return isinstance(weights.op, Constant) and weights.type.rank == 2


def _find_projection(rewriter: GraphRewriter, source: Node) -> list[Node]:
    """Return the projection and the element-wise ops up to `source`, if they treat all rows alike and are unshared."""
    producers = [rewriter[source.id]]
    while isinstance((first := producers[0]).op, Elementwise) and len(producers) <= _MAX_EPILOGUE_LENGTH:
        keys = {key for key in first.inputs if rewriter[key].type.rank > 1}
        if len(keys) != 1 or first.epilogue or first.layout_constraint:
            return []
        previous = rewriter[keys.pop()]
        if rewriter.source.consumers.get(previous.id) != [first.id] or previous.type.shape != first.type.shape:
            return []
        producers.insert(0, previous)
    return producers if _is_projection(rewriter, producers[0]) else []


def _writes_rows(graph: Graph, node: Node) -> bool:
    """Return whether `node` is known to store its last axis contiguously, which a convolution may not."""
    if not node.types or not node.type.is_static or node.type.element_count == 0 or node.layout_constraint:
        return False
    for _ in range(_MAX_EPILOGUE_LENGTH):
        if isinstance(node.op, Elementwise):
            node = next((graph[key] for key in node.inputs if graph[key].type.shape == node.type.shape), node)
    return isinstance(node.op, MatMul) or (isinstance(node.op, Normalize) and node.op.axes == (node.type.rank - 1,))


def _drop_last_axis(node: Node, row_length: object) -> Op | None:
    """Return what `node` does to the row indices, or None if it does not move whole rows of `row_length`."""
    op, last = node.op, node.type.rank - 1 if node.types else 0
    if last < 1 or node.type.shape[-1] != row_length or not op.is_static or node.epilogue or node.layout_constraint:
        return None
    match op:
        case Reshape():
            return Reshape(op.shape[:-1])
        case Permute() if op.axes[-1] == last:
            return Permute(op.axes[:-1])
        case Crop() if op.steps[-1] == 1:
            return replace(op, starts=op.starts[:-1], sizes=op.sizes[:-1], steps=op.steps[:-1])
        case Concat() if op.axis != last:
            return op
    return None


def _find_chain(graph: Graph, source: Node) -> list[Node]:
    """Return `source` and the longest chain after it whose last node alone has other consumers, if that copies."""
    members, row_length = {source.id: source}, source.type.shape[-1]
    pending, chain = list(graph.consumers[source.id]), list[Node]()
    while pending and len(members) < _MAX_MEMBER_COUNT:
        node = next((graph[key] for key in pending if members.keys() >= set(graph[key].inputs)), None)
        if node is None or _drop_last_axis(node, row_length) is None:
            break
        pending.remove(node.id)
        members[node.id] = node
        if not pending:
            chain = list(members.values())
        pending += (consumer for consumer in graph.consumers[node.id] if consumer not in pending)
    return chain if chain and _needs_copy(chain) else []


def _needs_copy(chain: list[Node]) -> bool:
    source, *members = chain
    if any(isinstance(member.op, Concat) for member in members):
        return True
    # A producer can write in the order of a permute that directly follows it.
    is_absorbed = isinstance(members[0].op, Permute)
    layout = Layout.create_dense(members[0].type.shape if is_absorbed else source.type.shape)
    for member in members[is_absorbed:]:
        assert isinstance(member.op, Crop | Permute | Reshape)
        if (view := member.op.compute_view(layout)) is None or view[1] != 1:
            return True
        layout = view[0]
    return False


def _compute_row_indices(source: Node, members: list[Node]) -> Array:
    shape = np.array(source.type.shape[:-1])
    indices = {source.id: np.arange(shape.prod(), dtype=np.int32).reshape(shape)}
    for member in members:
        op = _drop_last_axis(member, source.type.shape[-1])
        assert op is not None
        indices[member.id] = op.compute_reference(*(indices[key] for key in member.inputs))
    return np.ascontiguousarray(indices[members[-1].id])
