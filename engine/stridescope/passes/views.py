"""Turns data movement into views, and lets element-wise ops reuse the buffers of their inputs."""

from stridescope.ir.decisions import Decision
from stridescope.ir.graph import BufferAlias, Graph
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Concat, Movement
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.memory import compute_live_ranges, find_buffer_owners
from stridescope.rules.buffer_reuse import OverwriteSite
from stridescope.rules.evaluation import evaluate_rules
from stridescope.rules.registry import get_rules
from stridescope.rules.sites import RuleContext, RuleSite


def make_views(graph: Graph, config: PassConfig) -> PassResult:
    """Makes each crop, reshape, permute, broadcast and reorder a view of its input, unless a rule rejects that."""
    context, decisions = RuleContext(graph, config, "make-views"), []
    for node in graph.find_nodes(Movement):
        if isinstance(node.op, Concat) or node.in_place:
            continue
        site = RuleSite(context, node)
        verdict, match = evaluate_rules(node.op.title.lower(), site)
        node = node.copy_with(in_place=verdict)
        if match:
            view = match.layout or (site.view and site.view[0])
            assert view is not None
            node = node.copy_with(
                alias=BufferAlias(site.source.id, verdict.condition),
                layout=view.select_layout(verdict.condition, node.assigned_layout),
            )
        context.updated_nodes[node.id] = node
        decisions.append(verdict.to_decision(node.id))
    return graph.replace_nodes(context.updated_nodes), decisions


def overwrite_inputs(graph: Graph, config: PassConfig) -> PassResult:
    """Lets an element-wise op overwrite an input that has no later consumer."""
    if not any(rule.is_acceptance for rule in get_rules("overwrite", config.policy)):
        return graph, []
    context, decisions = RuleContext(graph, config, "overwrite-inputs"), []
    order = list(graph)
    owners = find_buffer_owners(graph)
    last_uses = {owner: end for owner, (_, end) in compute_live_ranges(graph, owners).items()}
    reused_owners: dict[str, str] = {}

    def get_buffer_ids(node_id: str) -> set[str]:
        return {reused_owners.get(owner, owner) for owner in owners[node_id]}

    for position, node in enumerate(order):
        if not isinstance(node.op, Elementwise) or node.alias:
            continue
        node_decisions: list[Decision] = []
        for reused_input in map(graph.__getitem__, dict.fromkeys(node.inputs)):
            if reused_input.type.shape != node.type.shape or isinstance(reused_input.op, Constant):
                continue
            buffer_ids = sorted(get_buffer_ids(reused_input.id))
            later_consumers = [order[last_uses[owner]] for owner in buffer_ids if last_uses[owner] > position]
            aliases = [
                graph[input_id]
                for input_id in node.inputs
                if input_id != reused_input.id and get_buffer_ids(input_id) & set(buffer_ids)
            ]
            buffer_owners = [graph[owner] for owner in buffer_ids]
            site = OverwriteSite(context, node, reused_input, buffer_owners, later_consumers, aliases)
            verdict, match = evaluate_rules("overwrite", site)
            if match:
                context.updated_nodes[node.id] = node.copy_with(alias=BufferAlias(reused_input.id), in_place=verdict)
                reused_owners[node.id], last_uses[buffer_ids[0]] = buffer_ids[0], last_uses[node.id]
                node_decisions = [verdict.to_decision(node.id)]
                break
            node_decisions.append(verdict.to_decision(node.id))
        decisions += node_decisions
    return graph.replace_nodes(context.updated_nodes), decisions
