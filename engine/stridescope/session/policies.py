"""Comparison of a node's in-place verdicts across policies."""

from dataclasses import replace

from stridescope.document import InPlaceRecord
from stridescope.ir.graph import Graph
from stridescope.options import POLICIES, Options
from stridescope.passes.pipeline import run_passes
from stridescope.plan import Plan
from stridescope.rules.context import PassConfig
from stridescope.session.session import Session
from stridescope.session.stage_records import build_in_place_record

_LAST_SHARED_PASS = "fuse-epilogues"
"""Up to this pass, every policy gives the same graph."""


class PolicyComparator:
    """Caches each plan's final graph under every policy, since a client asks about one node at a time."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Plan, str], Graph] = {}

    def compare_verdicts(self, session: Session, node_id: str) -> dict[str, InPlaceRecord | None]:
        """Return the node's verdict by policy, at the session's input sizes. None where a policy has no verdict."""
        plan, inputs = session.prepare_run()
        sizes = plan.bind_inputs(inputs).sizes
        verdicts = {}
        for policy in POLICIES:
            if (plan, policy) not in self._graphs:
                self._graphs[plan, policy] = _compile_with_policy(plan, session.options, policy)
            node = self._graphs[plan, policy].nodes.get(node_id)
            verdicts[policy] = build_in_place_record(node and node.in_place, sizes)
        return verdicts


def _compile_with_policy(plan: Plan, options: Options, policy: str) -> Graph:
    if policy == options.policy:
        return plan.graph
    # Edited and forced kernels may be invalid for another policy's layouts.
    config = PassConfig.from_options(plan.device.target, replace(options, policy=policy, kernels=()))
    config = replace(config, overrides=tuple(override for override in config.overrides if override.kind != "kernel"))
    *_, stage = run_passes(plan.get_graph_after(_LAST_SHARED_PASS), config, options.disabled_passes, _LAST_SHARED_PASS)
    return stage.graph
