"""Selects a kernel for each node that launches one, and packs weights in that kernel's format."""

from functools import cache

from stridescope.codegen.kernel import KernelGenerator
from stridescope.codegen.kernel_spec import KernelInvocation, build_invocations
from stridescope.codegen.registry import KERNELS, get_kernel, select_kernel
from stridescope.errors import InputError
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter
from stridescope.ir.layout import Layout
from stridescope.ops.base import Constant
from stridescope.ops.host import HostOp
from stridescope.ops.lookup import GatherColumns
from stridescope.ops.node_lookup import find_node
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.stage import REFERENCE_KERNEL
from stridescope.target import Target


def select_kernels(graph: Graph, config: PassConfig) -> PassResult:
    """Selects for each node the first kernel whose requirements are met, and packs the weights for it."""
    rewriter, decisions = GraphRewriter(graph), []
    packed_ids: dict[tuple[str, Layout], str] = {}
    forced_kernels = config.get_forced_values("kernel")
    custom_sources = {find_node(graph, name).id: source for name, source in config.get_custom_sources().items()}
    describe_strategy = cache(lambda name, spec: get_kernel(name).describe_strategy(spec, config.target))
    get_weight_format = cache(lambda name, spec: get_kernel(name).get_weight_format(spec, config.target))
    for node in rewriter:
        is_on_host = config.target.kind == "reference" or isinstance(node.op, HostOp)
        if (node.is_free or is_on_host) and (node.id in forced_kernels or node.id in custom_sources):
            cause = "launches nothing" if node.is_free else "runs on the host"
            raise InputError(f"{node.id} {cause}, so it has no kernel to replace")
        if node.is_free:
            continue
        if is_on_host:
            rewriter.nodes[node.id] = node.copy_with(kernel=REFERENCE_KERNEL)
            if isinstance(node.op, HostOp):
                decisions.append(Decision.create_accepted(node.id, "host", node.op.reason))
            continue
        invocations = build_invocations(graph, node)
        spec = invocations[0].spec
        kernel, skipped = select_kernel(spec, config.target)
        if forced_kernels.get(node.id, kernel.name) != kernel.name:
            other_skipped = [candidate for candidate in skipped if candidate[0] != forced_kernels[node.id]]
            skipped = ((kernel.name, f"An override requires {forced_kernels[node.id]}."), *other_skipped)
            kernel = _get_forced_kernel(node.id, forced_kernels[node.id], invocations, config.target)
        decisions += [Decision.create_rejected(node.id, name, reason) for name, reason in skipped]
        description = describe_strategy(kernel.name, spec)
        if node.id in custom_sources:
            description += " Its source has been edited."
        decisions.append(Decision.create_accepted(node.id, kernel.name, description))
        node = node.copy_with(kernel=kernel.name, custom_source=custom_sources.get(node.id))
        format = get_weight_format(kernel.name, spec)
        if format and isinstance((weights := graph[node.inputs[1]]).op, Constant):
            layout = Layout.create_dense(weights.type.shape, format)
            if (weights.id, layout) not in packed_ids:
                # Other consumers keep the unpacked weights.
                is_sole_consumer = graph.consumers[weights.id] == [node.id] and node.inputs.count(weights.id) == 1
                packed_weights = weights.copy_with(
                    id=weights.id if is_sole_consumer else rewriter.generate_id(f"{weights.id}.packed"), layout=layout
                )
                rewriter.add_nodes(packed_weights)
                packed_ids[weights.id, layout] = packed_weights.id
                reason = f"{kernel.name} reads {format}."
                decisions.append(Decision.create_accepted(packed_weights.id, "weights-packed", reason, node.id))
            node = node.copy_with(inputs=(node.inputs[0], packed_ids[weights.id, layout], *node.inputs[2:]))
        rewriter.add_nodes(node)
    _redirect_column_gathers(rewriter, {weights_id: packed_id for (weights_id, _), packed_id in packed_ids.items()})
    return rewriter.build_graph(), decisions


def _redirect_column_gathers(rewriter: GraphRewriter, packed_ids: dict[str, str]) -> None:
    """Let each gather of tied weights read their packed copy, so that the unpacked one has no consumer."""
    for gather in rewriter.source.find_nodes(GatherColumns):
        if packed_id := packed_ids.get(gather.inputs[0]):
            inputs = packed_id, *gather.inputs[1:]
            rewriter.nodes = {packed_id: rewriter[packed_id]} | rewriter.nodes
            rewriter.nodes[gather.id] = rewriter[gather.id].copy_with(inputs=inputs)


def _get_forced_kernel(
    node_id: str, kernel_name: str, invocations: list[KernelInvocation], target: Target
) -> KernelGenerator:
    op = invocations[0].spec.op
    candidates = {kernel.name: kernel for kernel in KERNELS if kernel.supports_op(op)}
    if kernel_name not in candidates:
        raise InputError(
            f"cannot force {kernel_name} at {node_id}: the kernels for {op.title} are {', '.join(candidates)}"
        )
    for invocation in invocations:
        if reason := candidates[kernel_name].get_rejection_reason(invocation.spec, target):
            raise InputError(f"cannot force {kernel_name} at {node_id}: {reason}")
    return candidates[kernel_name]
