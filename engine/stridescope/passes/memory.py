"""Computes the lifetime of each buffer. Arena offsets are assigned later, when the sizes are known."""

from stridescope.ir.decisions import Decision, InPlaceVerdict
from stridescope.ir.graph import Graph
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.movement import Movement
from stridescope.passes.base import PassConfig, PassResult


def find_buffer_owners(graph: Graph) -> dict[str, frozenset[str]]:
    """Return, by node id, the nodes whose buffer it aliases under some outcome of the run-time verdicts."""
    owners: dict[str, frozenset[str]] = {}
    for node in graph:
        alias_chain = []
        while node.id not in owners and node.alias:
            alias_chain.append((node.id, node.alias.condition))
            node = graph[node.alias.base]
        owner_ids = owners.setdefault(node.id, frozenset([node.id]))
        for alias_id, condition in reversed(alias_chain):
            if condition != 1:
                owner_ids |= {alias_id}
            owners[alias_id] = owner_ids
    return owners


def compute_live_ranges(graph: Graph, owners: dict[str, frozenset[str]]) -> dict[str, tuple[int, int]]:
    """Return, by owner id, the first and last position in the graph at which its buffer is written or read."""
    live_ranges: dict[str, tuple[int, int]] = {}
    for position, node in enumerate(graph):
        # Inputs are uploaded before the first kernel, and outputs are downloaded after the last.
        first = 0 if isinstance(node.op, Input) else position
        last = len(graph) - 1 if isinstance(node.op, Output) else position
        for value_id in (node.id, *node.inputs):
            for owner in owners[value_id]:
                start, end = live_ranges.get(owner, (first, last))
                live_ranges[owner] = (min(start, first), max(end, last))
    return live_ranges


def plan_memory(graph: Graph, config: PassConfig) -> PassResult:
    """Computes each buffer's lifetime over all outcomes of the run-time verdicts, so that buffers can share the
    arena."""
    node_ids = list(graph.nodes)
    nodes, decisions = {}, []
    for node in graph.find_nodes(Movement):
        if node.in_place is None:
            reason = "The pass that would make it in place is disabled."
            nodes[node.id] = node.copy_with(
                in_place=InPlaceVerdict("no", 0, "pass-disabled", reason, input_conditions=(0,) * len(node.operands))
            )
    for owner, (first, last) in compute_live_ranges(graph, find_buffer_owners(graph)).items():
        node = nodes.get(owner, graph[owner])
        if isinstance(node.op, Constant | Output):
            continue
        if node.assigned_layout.has_halo:
            lifetime = (0, len(node_ids) - 1)
            decision = Decision.create_rejected(
                owner, "buffer-keeps-halo", "Its buffer is not shared, so its halo stays zero."
            )
        else:
            lifetime = (first, last)
            reason = f"Its buffer is live from {node_ids[first]} to {node_ids[last]}, and is shared outside that range."
            decision = Decision.create_accepted(owner, "buffer-shared", reason, node_ids[last])
        nodes[owner] = node.copy_with(lifetime=lifetime)
        decisions.append(decision)
    return graph.replace_nodes(nodes), decisions
