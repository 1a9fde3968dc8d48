"""Moves the nodes that the device cannot compute to the host."""

from stridescope.codegen.scan import count_recurrent_local_bytes
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, Node
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.host import HostOp, ReferenceCall
from stridescope.ops.lines import Recurrent
from stridescope.ops.movement import Movement
from stridescope.passes.base import PassConfig, PassResult
from stridescope.target import Target


def move_to_host(graph: Graph, config: PassConfig) -> PassResult:
    """Lets numpy compute the nodes that need f64 on a device without it, or more local memory than the device has."""
    target = config.target
    nodes, decisions = {}, []
    for node in graph.find_nodes(Recurrent) if target.has_fp64 else graph:
        if obstacle := _find_obstacle(graph, node, target):
            rule_id, reason = obstacle
            nodes[node.id] = node.copy_with(op=ReferenceCall(node.type, (), node, reason), epilogue=None)
            decisions.append(Decision.create_accepted(node.id, rule_id, reason))
    return graph.replace_nodes(nodes) if nodes else graph, decisions


def _find_obstacle(graph: Graph, node: Node, target: Target) -> tuple[str, str] | None:
    """Return the rule id and the reason for which the device cannot compute `node`, or None if it can."""
    if not node.op.needs_launch or isinstance(node.op, HostOp):
        return None
    if not target.has_fp64 and _needs_fp64(graph, node):
        return "no-fp64", "It computes in f64, which the device does not support, so numpy runs it."
    if target.is_gpu and isinstance(node.op, Recurrent):
        byte_count = count_recurrent_local_bytes(node.op, graph[node.inputs[1]].type)
        if byte_count > target.local_bytes:
            need = f"{byte_count:,} bytes of local memory, and the device has {target.local_bytes:,}"
            return "local-memory", f"Its state and gates need {need}, so numpy runs it."
    return None


def _needs_fp64(graph: Graph, node: Node) -> bool:
    """A kernel that only moves f64 elements copies them as 64-bit integers."""
    dtypes = {node.type.dtype, *(graph[source].type.dtype for source in node.inputs)}
    if isinstance(node.op, Movement) and not node.epilogue and len(dtypes) == 1:
        return False
    formulas = (node.op.formula if isinstance(node.op, Elementwise) else None, node.epilogue)
    return "f64" in dtypes or any(step.dtype == "f64" for formula in formulas if formula for step in formula.steps)
