"""Element-wise and epilogue fusion. Views are never fused."""

from functools import cache

from stridescope.ir.decisions import Decision, RuleViolation
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import BYTE_DTYPES
from stridescope.ops.elementwise import Elementwise
from stridescope.passes.base import PassConfig, PassResult

MAX_FUSED_OPERANDS = 12
MAX_FUSED_STEPS = 24
_MAX_BLAMED_COUNT = 8
_EPILOGUE_CATEGORIES = ("convolution", "matrix", "pool", "normalise", "lookup")


def can_fuse_epilogue(node: Node) -> bool:
    return node.op.category in _EPILOGUE_CATEGORIES and node.op.supports_epilogue


def merge_elementwise(graph: Graph, config: PassConfig) -> PassResult:
    """Fuses connected element-wise ops into one formula, so that intermediate values stay in registers."""
    rewriter, decisions = GraphRewriter(graph), []
    consumer_ids = {node_id: set(consumers) for node_id, consumers in graph.consumers.items()}
    for node in rewriter:
        if not isinstance(node.op, Elementwise) or node.epilogue:
            continue
        formula, inputs = node.op.formula, list(node.inputs)
        merged: list[Node] = []
        # Merging one branch can leave this node as the only consumer of the value that the branches share.
        pending = inputs[::-1]
        while pending:
            source = rewriter[pending.pop()]
            if not isinstance(source.op, Elementwise) or source.epilogue or source.id not in inputs:
                continue
            if consumer_ids[source.id] != {node.id} or _find_fusion_violation(source, node):
                continue
            if _is_requantization(rewriter, source):
                reason = f"It stays the epilogue of its integer op, which then stores {source.type.dtype}."
                decisions.append(Decision.create_rejected(source.id, "fuse-requantized", reason, node.id))
                continue
            if rejection := config.check_overrides("merge-elementwise", source.id, (source.id, node.id)):
                decisions.append(rejection)
                continue
            fused_formula, operands = formula.inline_producer(inputs, source.id, source.op.formula, source.inputs)
            if len(operands) > MAX_FUSED_OPERANDS or len(fused_formula.steps) > MAX_FUSED_STEPS:
                reason = f"One kernel takes at most {MAX_FUSED_OPERANDS} operands and {MAX_FUSED_STEPS} steps."
                decisions.append(Decision.create_rejected(source.id, "fuse-too-long", reason, node.id))
                continue
            formula, inputs = fused_formula, operands
            merged.append(source)
            for operand in source.inputs:
                consumer_ids[operand].discard(source.id)
                consumer_ids[operand].add(node.id)
            pending += source.inputs
        if merged:
            rewriter.add_nodes(node.merge_origins(*merged).copy_with(op=Elementwise(formula), inputs=tuple(inputs)))
            reason = f"Its only consumer is {node.id}, so it is fused into that formula."
            decisions += [
                Decision.create_accepted(source.id, "merge-elementwise", reason, node.id) for source in merged
            ]
    return rewriter.build_graph(), decisions


def _is_requantization(rewriter: GraphRewriter, node: Node) -> bool:
    return node.type.dtype in BYTE_DTYPES and any(rewriter[source].op.accumulator_dtype for source in node.inputs)


def fuse_epilogues(graph: Graph, config: PassConfig) -> PassResult:
    """Fuses a following bias, activation or other element-wise op into a kernel, which applies it before storing."""
    rewriter, decisions = GraphRewriter(graph), []
    positions = {node_id: index for index, node_id in enumerate(graph.nodes)}
    sort_consumers = cache(lambda node_id: sorted(set(graph.consumers[node_id])))
    for node in rewriter:
        if not isinstance(node.op, Elementwise) or node.epilogue:
            continue
        # Prefer the producer that runs last, since the other inputs are already computed by then.
        for source_id in sorted(set(node.inputs), key=positions.__getitem__, reverse=True):
            producer = rewriter[source_id]
            if not can_fuse_epilogue(producer) or producer.epilogue:
                continue
            violation = _find_other_consumers(producer, node, sort_consumers(producer.id)) or _find_fusion_violation(
                producer, node
            )
            if violation is None and producer.type.dtype != node.type.dtype and not producer.op.accumulator_dtype:
                reason = f"It changes the dtype from {producer.type.dtype} to {node.type.dtype}."
                violation = RuleViolation("fuse-type", reason)
            if violation:
                decisions.append(
                    Decision.create_rejected(node.id, violation.rule, violation.reason, producer.id, *violation.blamed)
                )
                continue
            if rejection := config.check_overrides("fuse-epilogues", node.id, (node.id, producer.id)):
                decisions.append(rejection)
                continue
            extra_inputs = [input_id for input_id in dict.fromkeys(node.inputs) if input_id != producer.id]
            epilogue = node.op.formula.remap_operands(node.inputs, [producer.id, *extra_inputs])
            rewriter.bypass_node(node, producer.id)
            fused = producer.merge_origins(node).copy_with(inputs=(*producer.inputs, *extra_inputs), epilogue=epilogue)
            rewriter.add_nodes(
                fused.copy_with(
                    types=node.types if producer.op.accumulator_dtype else producer.types,
                    tensor_names=node.tensor_names,
                    quantization=node.quantization,
                    layout_constraint=node.layout_constraint or producer.layout_constraint,
                )
            )
            reason = f"{producer.id} applies {', '.join(epilogue.titles)} before it stores."
            decisions.append(Decision.create_accepted(node.id, "fuse-epilogue", reason, producer.id))
            break
    return rewriter.build_graph(), decisions


def _find_other_consumers(source: Node, consumer: Node, consumer_ids: list[str]) -> RuleViolation | None:
    if other_ids := [other_id for other_id in consumer_ids[: _MAX_BLAMED_COUNT + 1] if other_id != consumer.id]:
        reason = f"{other_ids[0]} also consumes the result of {source.id}."
        return RuleViolation("fuse-shared", reason, tuple(other_ids[:_MAX_BLAMED_COUNT]))
    return None


def _find_fusion_violation(source: Node, consumer: Node) -> RuleViolation | None:
    """Return why `source` must be stored before its only consumer runs, or None if the two can be fused."""
    if source.type.shape != consumer.type.shape:
        reason = f"The result of {source.id} is broadcast, so it would be computed many times."
        return RuleViolation("fuse-broadcast", reason)
    if source.layout_constraint not in (None, consumer.layout_constraint):
        return RuleViolation("fuse-pinned", f"The graph requires a specific layout for the result of {source.id}.")
    return None
