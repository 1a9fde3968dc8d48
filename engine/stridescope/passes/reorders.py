"""Inserts a reorder at each format mismatch, and then removes the unnecessary ones."""

from stridescope.ir.decisions import Decision
from stridescope.ir.formats import Format
from stridescope.ir.formula import Formula, FormulaStep
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.layout import Layout
from stridescope.ops.base import Constant, Output
from stridescope.ops.movement import Movement, Reorder, Reshape
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.formats import needs_same_format
from stridescope.rules.reorders import ReorderRemoval, ReorderSite, evaluate_removal
from stridescope.rules.sites import RuleContext


def add_reorder(rewriter: GraphRewriter, source: Node, layout: Layout, consumer: Node, cause: str) -> Node:
    """Add and return a reorder of `source` to `layout`, in the scope of `consumer`. `cause` is its reason."""
    reorder = Node(
        rewriter.generate_id(f"{source.id}.reorder"),
        Reorder(cause=cause),
        (source.id,),
        (source.type.with_shape(source.type.shape),),
        name=f"reorder of {source.name}",
        origin=source.origin,
        scope=consumer.scope,
        layout=layout,
        quantization=source.quantization,
    )
    rewriter.add_nodes(reorder)
    return reorder


def _get_required_format(consumer: Node, source: Node, config: PassConfig) -> tuple[Format, str] | None:
    """Return the format that `consumer` requires of `source` and the rule id, or None if any format is accepted."""
    planar = Format.create_planar(source.type.rank)
    if isinstance(consumer.op, Output):
        return planar, "output-needs-planar"
    if isinstance(consumer.op, Reshape) and (config.is_openvino_policy or source.assigned_layout.format.blocks):
        return planar, "reshape-needs-planar"
    if needs_same_format(consumer, source):
        return consumer.assigned_layout.format, "format-mismatch"
    prefers_planar = consumer.op.category in ("matrix", "lookup") and not isinstance(source.op, Constant | Movement)
    return (planar, "format-mismatch") if prefers_planar and config.is_openvino_policy else None


def insert_reorders(graph: Graph, config: PassConfig) -> PassResult:
    """Inserts a reorder on each edge whose producer writes a different format than its consumer requires."""
    rewriter, decisions = GraphRewriter(graph), []
    reorder_ids: dict[tuple[str, Format], str] = {}
    for node in rewriter:
        inputs = list(node.inputs)
        for input_index, source in enumerate(map(graph.__getitem__, node.inputs)):
            source_format = source.assigned_layout.format
            format, rule_id = _get_required_format(node, source, config) or (source_format, "")
            must_drop_halo = isinstance(node.op, Output) and source.assigned_layout.has_halo
            if format == source_format and not must_drop_halo:
                continue
            required_layout = Layout.create_dense(source.type.shape, format)
            dense_layout = Layout.create_dense(source.type.shape, source_format)
            if required_layout.has_same_addresses(dense_layout) == 1 and not must_drop_halo:
                continue
            description = f"padded {source_format}" if must_drop_halo else str(source_format)
            cause = f"{source.id} produces {description}, and {node.id} needs {format}."
            if (source.id, format) not in reorder_ids:
                reorder_ids[source.id, format] = add_reorder(rewriter, source, required_layout, node, cause).id
            inputs[input_index] = reorder_ids[source.id, format]
            decisions.append(Decision.create_accepted(inputs[input_index], rule_id, cause, source.id, node.id))
        if tuple(inputs) != node.inputs:
            rewriter.add_nodes(node.copy_with(inputs=tuple(inputs)))
    return rewriter.build_graph(), decisions


def _absorb_reorder(source: Node, reorder: Node) -> Node:
    """Return `source`, changed to write the layout and dtype of `reorder`."""
    source = source.copy_with(layout=reorder.layout, layout_constraint=reorder.layout_constraint)
    if source.type.dtype == reorder.type.dtype:
        return source
    # The first cast keeps the rounding of the store that no longer happens.
    epilogue = source.epilogue or Formula.from_function("identity", 1, source.type.dtype)
    for dtype in (source.type.dtype, reorder.type.dtype):
        epilogue = Formula(epilogue.arity, (*epilogue.steps, FormulaStep("cast", (len(epilogue.steps) - 1,), dtype)))
    return source.merge_origins(reorder).copy_with(
        epilogue=epilogue, types=reorder.types, tensor_names=reorder.tensor_names
    )


def remove_reorders(graph: Graph, config: PassConfig) -> PassResult:
    """Removes each reorder that can be fused into its producer or its consumers at no greater cost."""
    rewriter, decisions = GraphRewriter(graph), []
    retained_reorders: dict[str, list[Node]] = {}
    context = RuleContext(graph, config, "remove-reorders")
    # Producers that inherited several consumers from a removed reorder, and so must keep their dtype.
    shared_ids: set[str] = set()
    for node in rewriter:
        while isinstance(node.op, Reorder):
            source = rewriter[node.inputs[0]]
            is_shared = len(graph.consumers[source.id]) > 1 or len(graph.consumers[graph[node.id].inputs[0]]) > 1
            is_shared = is_shared or (config.is_openvino_policy and source.id in shared_ids)
            site = ReorderSite(context, node, source, is_shared, retained_reorders.setdefault(source.id, []))
            decision, removal = evaluate_removal(site)
            if removal and (rejection := config.check_overrides("remove-reorders", node.id)):
                decision, removal = rejection, None
            decisions.append(decision)
            if removal is ReorderRemoval.SKIP_SOURCE:
                node = node.merge_origins(source).copy_with(
                    inputs=source.inputs, op=Reorder(node.type.dtype, cause=node.op.cause)
                )
                rewriter.add_nodes(node)
                continue
            if removal is ReorderRemoval.INTO_SOURCE:
                rewriter.nodes[source.id] = _absorb_reorder(source, node)
            if removal is ReorderRemoval.INTO_SOURCE and source.type.dtype != node.type.dtype:
                # The debugger reads this decision to find which value the producer now holds.
                reason = f"{source.id} converts to {node.type.dtype} before it stores."
                decisions.append(Decision.create_accepted(node.id, "fuse-epilogue", reason, source.id))
            if (
                removal is ReorderRemoval.BYPASS
                and config.is_openvino_policy
                and (reorder_layout := node.assigned_layout).has_halo
            ):
                rewriter.nodes[source.id] = source.copy_with(
                    layout=source.assigned_layout.with_halo(reorder_layout.halo_lower, reorder_layout.halo_upper)
                )
            if removal is None:
                site.siblings.append(node)
            else:
                if is_shared:
                    shared_ids.add(source.id)
                rewriter.bypass_node(node, decision.blamed[0] if removal is ReorderRemoval.USE_SIBLING else source.id)
            break
    return rewriter.build_graph(), decisions
