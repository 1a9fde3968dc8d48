"""The rule behind each copy of an engine that gives no reasons, from the policy that models that engine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from stridescope.backends.graph import EngineGraph, EngineNode, make_in_place_record
from stridescope.backends.source import SourceModel
from stridescope.document import InPlaceRecord
from stridescope.errors import StridescopeError
from stridescope.ir.graph import Node
from stridescope.options import Options
from stridescope.session.session import Session
from stridescope.session.stage_records import build_in_place_record

_RULE_PREFIX = "modeled:"


def add_modeled_rules(graph: EngineGraph, node_ids: Sequence[str], source: SourceModel, reference: Session) -> None:
    """Explain each copy of `graph` with the verdict of `graph.modeling_policy` on the same source node.

    Args:
        graph: The engine's final graph.
        node_ids: The id of each node of `graph`.
        source: The model that the engine loaded.
        reference: A session of the same model and inputs.
    """
    copies = [node for node in graph.nodes if node.copies and node.kind == "compute"]
    if not (copies and graph.modeling_policy):
        return
    try:
        options = Options(device="reference", policy=graph.modeling_policy)
        plan, inputs = reference.clone_with_options(options).prepare_run()
    except StridescopeError as error:
        graph.notices.append(f"copies have no modeled rule, as the policy {graph.modeling_policy} fails: {error}")
        return
    sizes = plan.bind_inputs(inputs).sizes
    plan_nodes = defaultdict[str, list[Node]](list)
    for plan_node in plan.graph:
        for source_id in plan_node.origin if plan_node.in_place else ():
            plan_nodes[source_id].append(plan_node)
    engine_ids = {
        source_id: node_id
        for node, node_id in zip(graph.nodes, node_ids, strict=True)
        if node.kind != "reorder"
        for source_id in node.origin
    }
    for node in copies:
        counterpart = _find_counterpart(node, source, plan_nodes)
        if counterpart and (verdict := build_in_place_record(counterpart.in_place, sizes)):
            blamed_nodes = (plan.graph[plan_id] for plan_id in verdict["blamed"] if plan_id in plan.graph.nodes)
            blamed_ids = [engine_ids[key] for blamed in blamed_nodes for key in blamed.origin[:1] if key in engine_ids]
            node.in_place = _describe_verdict(node, verdict | {"blamed": blamed_ids}, graph.modeling_policy)


def _find_counterpart(node: EngineNode, source: SourceModel, plan_nodes: Mapping[str, list[Node]]) -> Node | None:
    """Return the plan's only data movement of the same kind and origin."""
    candidates = {
        plan_node.id: plan_node
        for source_id in node.origin
        for plan_node in plan_nodes.get(source_id, ())
        if type(plan_node.op).__name__ == node.op
    }
    source_name = node.outputs[0].source_name if node.outputs else None
    if len(candidates) > 1 and source_name:
        producer = source.nodes[source.producer_ids[source_name]]
        index = [tensor["name"] for tensor in producer["outputs"]].index(source_name)
        return candidates.get(f"{producer['id']}.{index}") or candidates.get(producer["id"])
    return next(iter(candidates.values())) if len(candidates) == 1 else None


def _describe_verdict(node: EngineNode, verdict: InPlaceRecord, policy: str) -> InPlaceRecord | None:
    if verdict["actual"]:
        note = f"The policy {policy} models no copy here ({verdict['rule']}), so the cause is unknown."
        return node.in_place and node.in_place | {"reason": f"{node.in_place['reason']} {note}"}
    reason = f"Modeled by the policy {policy}: {verdict['reason']}"
    return make_in_place_record(False, _RULE_PREFIX + verdict["rule"], reason) | {"blamed": verdict["blamed"]}
