"""Constant folding, dead node elimination and common subexpression elimination."""

from collections.abc import Hashable

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.weights import MAX_IN_MEMORY_ELEMENTS
from stridescope.lowering.emit import fold_constant
from stridescope.ops.base import Constant, Input, Output, ShapeValue
from stridescope.ops.host import Begin, End, HostOp, MissingOutput
from stridescope.ops.lookup import Gather, Range
from stridescope.ops.movement import Concat, Reorder, Reshape
from stridescope.ops.windows import Pad
from stridescope.passes.base import PassConfig, PassResult

_MAX_ELEMENT_GROWTH = 1 << 20
"""The number of elements by which a folded constant may exceed its sources."""


def fold_constants(graph: Graph, config: PassConfig) -> PassResult:
    """Evaluates nodes that depend on no input, and turns shape arithmetic into expressions for the host."""
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if isinstance(node.op, Input | Output | Constant) or node.epilogue:
            continue
        sources = [rewriter[source] for source in node.inputs]
        weights = [source.op.weight if isinstance(source.op, Constant) else None for source in sources]
        source_element_count = sum(dims.estimate_size(source.type.element_count) for source in sources)
        growth = dims.estimate_size(node.type.element_count) - source_element_count
        if growth > _MAX_ELEMENT_GROWTH:
            if all(weights) and node.type.is_static:
                reason = f"As a constant, it would have {growth:,} more elements than its sources."
                decisions.append(Decision.create_rejected(node.id, "constant-too-large", reason))
            continue
        weight = fold_constant(node.op, node.type, weights)
        is_shape_arithmetic = node.type.values is not None and not isinstance(node.op, ShapeValue)
        if (weight or is_shape_arithmetic) and (rejection := config.check_overrides("fold-constants", node.id)):
            decisions.append(rejection)
        elif weight:
            rewriter.add_nodes(node.copy_with(op=Constant(weight), inputs=()))
            rule_id = "reshape-of-constant" if isinstance(node.op, Reshape) else "constant"
            decisions.append(
                Decision.create_accepted(node.id, rule_id, f"{node.op.title} depends on no input.", *node.inputs)
            )
        elif is_shape_arithmetic:
            rewriter.add_nodes(node.copy_with(op=ShapeValue(node.type), inputs=()))
            reason = f"{node.op.title} depends only on the input shapes: {dims.format_shape(node.type.values or ())}."
            decisions.append(Decision.create_accepted(node.id, "shape-arithmetic", reason, *node.inputs))
    return rewriter.build_graph(prune=False), decisions


def remove_dead_nodes(graph: Graph, config: PassConfig) -> PassResult:
    """Removes the nodes that no output depends on, and the reshapes, concats, pads and gathers that are identities."""
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        if (identity_decision := _find_identity_decision(rewriter, node)) is None:
            continue
        if not (rejection := config.check_overrides("remove-dead", node.id)):
            rewriter.bypass_node(node, node.inputs[0])
        decisions.append(rejection or identity_decision)
    live_ids: set[str] = set()
    for node in reversed(list(rewriter.nodes.values())):
        defines_symbols = isinstance(node.op, HostOp) and node.op.defined_symbols
        if node.id in live_ids or isinstance(node.op, Input | Output | MissingOutput | End) or defines_symbols:
            live_ids.update(node.inputs)
            continue
        del rewriter.nodes[node.id]
        if not isinstance(node.op, Constant):
            decisions.append(Decision.create_accepted(node.id, "dead", "No output depends on its values."))
    return rewriter.build_graph(prune=False), decisions


def _find_identity_decision(rewriter: GraphRewriter, node: Node) -> Decision | None:
    if _is_identity_gather(rewriter, node):
        return Decision.create_accepted(node.id, "skip-gather", "Its indices enumerate the whole axis.", *node.inputs)
    is_empty_pad = isinstance(node.op, Pad) and set(node.op.lower + node.op.upper) == {0}
    if is_empty_pad and not (node.epilogue or node.layout_constraint):
        return Decision.create_accepted(node.id, "pad-identity", "All its amounts are 0.", node.inputs[0])
    if isinstance(node.op, Reshape | Concat) and len(node.inputs) == 1 and not node.epilogue:
        source = rewriter[node.inputs[0]]
        if (
            node.type.is_static
            and source.type.shape == node.type.shape
            and node.layout_constraint in (None, source.layout_constraint)
        ):
            rule_id = "reshape-identity" if isinstance(node.op, Reshape) else "concat-single-input"
            return Decision.create_accepted(node.id, rule_id, f"It returns {source.id} unchanged.", source.id)
    return None


def _is_identity_gather(rewriter: GraphRewriter, node: Node) -> bool:
    if not isinstance(node.op, Gather) or node.epilogue or node.layout_constraint:
        return False
    data, indices = map(rewriter.__getitem__, node.inputs)
    return indices.op == Range(0, data.type.shape[node.op.axis], 1, indices.type.dtype) and not indices.epilogue


def merge_duplicates(graph: Graph, config: PassConfig) -> PassResult:
    """Merges nodes that apply the same op to the same inputs."""
    rewriter, decisions = GraphRewriter(graph), []
    id_by_key: dict[Hashable, str] = {}
    duplicates: dict[str, list[Node]] = {}
    body_stack: list[str | None] = [None]
    for node in rewriter:
        if isinstance(node.op, Begin | End):
            body_stack = [*body_stack, node.id] if isinstance(node.op, Begin) else body_stack[:-1]
        if isinstance(node.op, Input | Output | Reorder | Begin | End):
            continue
        # A branch or loop body may not run, or may overwrite its inputs, so only constants are merged across it.
        body = None if isinstance(node.op, Constant) else body_stack[-1]
        key = _get_computation_key(node), node.inputs, node.epilogue, node.layout_constraint, body
        first_id = id_by_key.setdefault(key, node.id)
        if first_id != node.id and (rejection := config.check_overrides("merge-duplicates", node.id)):
            decisions.append(rejection)
        elif first_id != node.id:
            rewriter.bypass_node(node, first_id)
            if not isinstance(node.op, Constant):
                duplicates.setdefault(first_id, []).append(node)
                decisions.append(
                    Decision.create_accepted(node.id, "duplicate", f"{first_id} computes the same value.", first_id)
                )
    for first_id, nodes in duplicates.items():
        rewriter.nodes[first_id] = rewriter[first_id].merge_origins(*nodes)
    return rewriter.build_graph(), decisions


def _get_computation_key(node: Node) -> Hashable:
    if (
        isinstance(node.op, Constant)
        and node.op.weight.is_in_memory
        and dims.estimate_size(node.type.element_count) <= MAX_IN_MEMORY_ELEMENTS
    ):
        return node.type, node.op.weight.load().tobytes()
    return node.op
