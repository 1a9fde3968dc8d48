"""Stores tensors in f16. Kernels convert on load and store, and always compute in f32."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.formula import FormulaStep
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import Array, TensorType, is_float
from stridescope.ir.weights import MAX_IN_MEMORY_ELEMENTS, Weight
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.group_norm import ChannelMoments, GroupNorm
from stridescope.ops.host import HostOp
from stridescope.ops.lines import Accumulate
from stridescope.ops.lookup import Range
from stridescope.ops.movement import Movement
from stridescope.ops.products import MatMul
from stridescope.ops.rows import Normalize, Reduce, Softmax
from stridescope.passes.base import PassConfig, PassResult

F16_MAX = float(np.finfo(np.float16).max)
_GEMM_CATEGORIES = ("convolution", "matrix")
_BOUNDED_FUNCTIONS = ("sin", "cos", "tanh", "sigmoid")
_OVERFLOW_PRONE_FUNCTIONS = ("exp", "square", "cube", "pow", "reciprocal")
_ROUNDING_SENSITIVE_FUNCTIONS = ("sin", "cos", "floor", "ceil", "round", "fmod", "mod")
type RuleReason = tuple[str, str]
"""A rule id and a reason."""


def narrow_precision(graph: Graph, config: PassConfig) -> PassResult:
    """Under f16 precision, stores weights and intermediate tensors in f16, if their values allow it."""
    if config.precision != "f16":
        return graph, []
    alias_roots = _find_alias_sets(graph)
    f32_causes: dict[str, tuple[str, RuleReason]] = {}
    for node_id, rule_reason in (
        *_find_overridden_tensors(graph, config),
        *_find_out_of_range_tensors(graph),
        *_find_precision_critical_tensors(graph),
    ):
        if node_id in alias_roots:
            f32_causes.setdefault(alias_roots[node_id], (node_id, rule_reason))
    nodes, decisions = {}, []
    for node in map(graph.__getitem__, alias_roots):
        if alias_roots[node.id] not in f32_causes:
            nodes[node.id] = _narrow_node(node)
            decisions.append(
                Decision.create_accepted(node.id, "f16-stored", "It is stored in f16, and computed in f32.")
            )
            continue
        cause_id, (rule_id, reason) = f32_causes[alias_roots[node.id]]
        if rule_id == "f32-parameter" and dims.estimate_size(node.type.element_count) <= MAX_IN_MEMORY_ELEMENTS:
            continue
        if cause_id == node.id:
            decisions.append(Decision.create_rejected(node.id, rule_id, reason))
        else:
            reason = f"It may share memory with {cause_id}."
            decisions.append(Decision.create_rejected(node.id, "f32-shared", reason, cause_id))
    return graph.replace_nodes(nodes), decisions


def _narrow_node(node: Node) -> Node:
    f16_type = TensorType("f16", node.type.shape)
    if isinstance(node.op, Constant):
        return node.copy_with(
            op=Constant(Weight(f16_type, partial(_saturate_to_f16, node.op.weight))), types=(f16_type,)
        )
    return node.copy_with(types=(f16_type,))


def _saturate_to_f16(weight: Weight) -> Array:
    array = weight.load()
    if array.size and max(array.max(), -array.min()) > F16_MAX:
        array = np.where(np.isinf(array), array, array.clip(-F16_MAX, F16_MAX))
    return array.astype(np.float16)


def _find_alias_sets(graph: Graph) -> dict[str, str]:
    """Map each f32 tensor to the root of the set that data movement connects it to, by union-find.

    All tensors of a set get one dtype, so that views stay views.
    """
    parents = {node.id: node.id for node in graph if node.types and node.type.dtype == "f32"}

    def find_root(node_id: str) -> str:
        while parents[node_id] != node_id:
            parents[node_id] = parents[parents[node_id]]
            node_id = parents[node_id]
        return node_id

    for node in graph.find_nodes(Movement):
        for source in node.operands if node.id in parents else ():
            if source in parents:
                parents[find_root(source)] = find_root(node.id)
    return {node_id: find_root(node_id) for node_id in parents}


def _list_functions(node: Node) -> list[str]:
    formulas = (node.op.formula if isinstance(node.op, Elementwise) else None, node.epilogue)
    return [step.function for formula in formulas if formula for step in formula.steps]


def _find_overridden_tensors(graph: Graph, config: PassConfig) -> Iterator[tuple[str, RuleReason]]:
    for node in graph if config.has_any_override("f32") else ():
        if any(config.has_override(name, "f32") for name in (node.id, *node.origin)):
            yield node.id, ("override", "An override keeps it in f32.")
            weights = (source for source in node.inputs if isinstance(graph[source].op, Constant))
            yield from ((source, ("override", f"An override keeps {node.id} in f32.")) for source in weights)


def _find_out_of_range_tensors(graph: Graph) -> Iterator[tuple[str, RuleReason]]:
    """Yield masks, positions and the tensors computed from them, up to an op that bounds their range."""
    causes: dict[str, str] = {}
    for node in graph:
        if not node.types or not is_float(node.type.dtype):
            continue
        functions = _list_functions(node)
        bounds_range = isinstance(node.op, Softmax | Normalize | GroupNorm) or node.op.category in _GEMM_CATEGORIES
        if isinstance(node.op, MatMul) and dims.get_bounds(graph[node.inputs[0]].type.shape[-1])[1] <= 4:
            bounds_range = False  # An outer product, such as that of positions and frequencies.
        sources = node.inputs[len(node.operands) :] if bounds_range else node.inputs
        cause = next((causes[source] for source in sources if source in causes), None)
        if isinstance(node.op, Constant):
            cause = _describe_overflow(graph, node, node.op.weight)
        elif isinstance(node.op, Range) or (
            "cast" in functions and any(graph[source].type.dtype in ("i32", "i64") for source in node.inputs)
        ):
            cause = cause or f"the integers of {node.id}, which f16 represents exactly only up to 2048"
        if cause and not (functions and functions[-1] in _BOUNDED_FUNCTIONS):
            causes[node.id] = cause
            yield node.id, ("f32-range", f"Its values come from {cause}.")


def _describe_overflow(graph: Graph, node: Node, weight: Weight) -> str | None:
    # Reading every layer's weights would make the pass slow; they are saturated as they are loaded.
    if not weight.is_in_memory and _is_weight(graph, node):
        return None
    try:
        magnitudes = np.abs(weight.load())
    except ModelError:
        return f"{node.id}, which cannot be read"
    max_magnitude = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
    return f"{node.id}, whose {max_magnitude:.3g} exceeds the range of f16" if max_magnitude > F16_MAX else None


def _is_weight(graph: Graph, constant: Node) -> bool:
    consumers = map(graph.__getitem__, graph.consumers[constant.id])
    return all(
        (consumer.op.category in _GEMM_CATEGORIES and constant.id in consumer.operands[:2])
        or (consumer.op.category == "lookup" and constant.id in consumer.operands[:1] and constant.type.rank == 2)
        for consumer in consumers
    )


def _find_precision_critical_tensors(graph: Graph) -> Iterator[tuple[str, RuleReason]]:
    for node in graph:
        functions = _list_functions(node)
        is_accumulation = isinstance(node.op, Reduce) and node.op.kind in ("sum", "prod")
        is_accumulation = is_accumulation or isinstance(node.op, Accumulate | ChannelMoments)
        if isinstance(node.op, Input | HostOp):
            yield node.id, ("f32-interface", "The host provides it in f32.")
        elif isinstance(node.op, Constant) and not _is_weight(graph, node):
            yield (
                node.id,
                ("f32-parameter", "Only the weights of convolutions, matmuls and lookup tables are narrowed."),
            )
        elif is_accumulation or (functions and functions[-1] in _OVERFLOW_PRONE_FUNCTIONS):
            yield node.id, ("f32-growth", "Sums, powers and exponentials easily exceed the range of f16.")
        if isinstance(node.op, Output | HostOp):
            yield from (
                (source, ("f32-interface", f"The host reads it in f32, for {node.id}.")) for source in node.inputs
            )
            continue
        rule_reason = "f32-exact", f"Rounding it could change the result of {node.id} by a whole step."
        yield from (
            (source, rule_reason)
            for source in (_find_sensitive_inputs(node) if is_float(node.type.dtype) else node.inputs)
        )


def _find_sensitive_inputs(node: Node) -> list[str]:
    """Return the inputs that reach a rounding or a periodic function within `node`."""
    sensitive_ids: list[str] = []

    def visit_step(step: FormulaStep, args: list[list[str]]) -> list[str]:
        sources = list(dict.fromkeys(source for arg in args for source in arg))
        sensitive_ids.extend(sources if step.function in _ROUNDING_SENSITIVE_FUNCTIONS else ())
        return sources

    if isinstance(node.op, Elementwise):
        node.op.formula.fold_steps([[source] for source in node.operands], visit_step)
    if node.epilogue:
        node.epilogue.fold_steps(
            [list(node.operands), *([source] for source in node.inputs[len(node.operands) :])], visit_step
        )
    return sensitive_ids
