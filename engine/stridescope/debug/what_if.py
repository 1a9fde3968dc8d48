"""The overrides that are available at a node, and the metrics by which two plans are compared."""

from stridescope.codegen.kernel import KernelGenerator
from stridescope.codegen.kernel_spec import KernelInvocation, build_invocations
from stridescope.codegen.registry import KERNELS
from stridescope.debug.records import NON_FINITE_ERROR, OverrideOptions, RunMetrics, Verification
from stridescope.ir.formats import Format
from stridescope.ir.graph import Node
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.ops.base import Constant, Output
from stridescope.plan import Plan
from stridescope.reports.totals import sum_copy_times
from stridescope.rules import RULES
from stridescope.rules.waivers import find_waivable_rules
from stridescope.runtime.timing import measure_runs
from stridescope.session.run_records import add_measurement
from stridescope.session.session import Session


def list_alternative_kernels(plan: Plan, node: Node) -> list[str]:
    """Return the names of the other kernels whose requirements the node meets."""
    if not plan.device.has_kernels or not build_invocations(plan.graph, node):
        return []
    # A late pass may have specialized the op for one kernel, which an override reverts.
    graphs_by_op_type = {
        type(stage_node.op): stage.graph
        for stage in plan.stages
        if (stage_node := stage.graph.nodes.get(node.id)) and stage_node.layout and not stage_node.kernel
    }
    invocation_lists = [
        invocations for graph in graphs_by_op_type.values() if (invocations := build_invocations(graph, graph[node.id]))
    ]

    def can_run(kernel: KernelGenerator, invocations: list[KernelInvocation]) -> bool:
        target = plan.device.target
        return all(
            kernel.supports_op(invocation.spec.op) and not kernel.get_rejection_reason(invocation.spec, target)
            for invocation in invocations
        )

    return [
        candidate.name
        for candidate in KERNELS
        if candidate.name != node.kernel and any(can_run(candidate, invocations) for invocations in invocation_lists)
    ]


def list_override_options(plan: Plan, node: Node) -> OverrideOptions:
    formats = []
    if not isinstance(node.op, Constant | Output) and (rank := node.type.rank) >= 2:
        blocked = Format(tuple(range(rank)), ((1, 16),))
        formats = [Format.create_planar(rank), Format.create_channels_last(rank), blocked]
    violated_rule_ids = [violation.rule for violation in node.in_place.violations] if node.in_place else []
    cost_rule_ids = {rule.id for rule in RULES if rule.category == "cost"}
    input_conditions = node.in_place.input_conditions if node.in_place else ()
    return OverrideOptions(
        node=node.id,
        in_place=node.alias is not None or any(condition != 0 for condition in input_conditions),
        costly_view=bool(violated_rule_ids) and cost_rule_ids.issuperset(violated_rule_ids),
        fusion=len(node.origin) > 1 or node.epilogue is not None,
        f32=bool(node.types) and node.type.dtype == "f16",
        formats=list(dict.fromkeys(format.name for format in formats if format != node.assigned_layout.format)),
        kernels=list_alternative_kernels(plan, node),
        waivable_rules=find_waivable_rules(violated_rule_ids),
    )


def measure_run_metrics(
    session: Session, node_id: str | None, verification: Verification
) -> ProgressGenerator[RunMetrics]:
    yield ProgressMessage("Timing")
    run = session.prepare_run()
    measurement = measure_runs(lambda trace: run.plan.run(run.inputs, trace))
    run_record = add_measurement(session.get_run_record(), measurement)
    session.store_timed_run(run_record)
    summary = run_record["summary"]
    return RunMetrics(
        latency_ms=measurement.timing["latency_ms"],
        latency_spread_ms=measurement.timing["latency_spread_ms"],
        node_us=measurement.nodes[node_id][1] if node_id in measurement.nodes else None,
        kernel_launches=summary["kernel_launches"],
        copy_kernels=summary["copy_kernels"],
        bytes_copied=summary["bytes_copied"],
        arena_bytes=summary["arena_bytes"],
        copy_time_us=sum_copy_times(run_record),
        waived_node_count=sum(bool(node.in_place and node.in_place.waived_rules) for node in run.plan.graph),
        error=max((output["error"] for output in verification["outputs"]), default=NON_FINITE_ERROR),
        verification=verification,
    )
