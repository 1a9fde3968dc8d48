"""Rules for removing a reorder from the graph. The first match decides."""

from dataclasses import dataclass
from enum import Enum, auto

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, Node
from stridescope.ir.layout import Layout
from stridescope.ir.types import is_float
from stridescope.ops.base import Constant, Input
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Permute, Reorder, Reshape
from stridescope.ops.rows import RowOp
from stridescope.ops.windows import Conv, SlidingWindowOp
from stridescope.rules.context import PassConfig
from stridescope.rules.evaluation import RuleMatch, find_first_match, match_if, match_nodes
from stridescope.rules.openvino_fusion import find_fused_consumer
from stridescope.rules.openvino_reorders import can_read_source_format, can_write_target_layout
from stridescope.rules.registry import ALL_POLICIES, OPENVINO, register_acceptance, register_rejection
from stridescope.rules.sites import RuleContext


def has_few_channels(conv: Node, graph: Graph) -> bool:
    """Return whether `conv` has so few input channels that one pixel does not fill a cache line in any format."""
    return isinstance(conv.op, Conv) and dims.estimate_size(graph[conv.inputs[0]].type.shape[1]) < 16


class ReorderRemoval(Enum):
    BYPASS = auto()
    """The consumers read the source directly."""
    SKIP_SOURCE = auto()
    """The source is a reorder too, and is merged into this one."""
    INTO_SOURCE = auto()
    """The source writes the reorder's layout and dtype."""
    USE_SIBLING = auto()
    """The consumers read an equal reorder of the same source."""


@dataclass(frozen=True)
class ReorderSite:
    context: RuleContext
    node: Node
    source: Node
    is_source_shared: bool
    siblings: list[Node]
    """The reorders of the same source that have been kept."""

    @property
    def graph(self) -> Graph:
        return self.context.graph

    @property
    def config(self) -> PassConfig:
        return self.context.config

    @property
    def can_source_write_target(self) -> bool:
        """Whether the producer can write the reorder's layout and dtype."""
        source = self.source
        if self.is_source_shared:
            return False
        if self.config.is_openvino_policy:
            # The plugin tries the consumers first.
            is_needed = source.type.dtype != self.node.type.dtype or self.graph.is_result(self.node.id)
            is_needed = is_needed or any(map(self.needs_reorder, self.consumers))
            return is_needed and can_write_target_layout(self.context, source, self.node)
        if self.consumers and all(
            consumer.op.is_quantized and has_few_channels(consumer, self.graph) for consumer in self.consumers
        ):
            # A vector of so few channels would be mostly empty, and these consumers read any format as fast.
            return False
        is_flexible = isinstance(source.op, Elementwise | RowOp) and source.type.dtype == self.node.type.dtype
        return is_flexible and not source.layout_constraint and source.layout != self.node.layout

    @property
    def consumers(self) -> list[Node]:
        return [self.graph[consumer] for consumer in self.graph.consumers[self.node.id]]

    @property
    def follows_reorder(self) -> bool:
        is_plain_reorder = (
            isinstance(self.source.op, Reorder) and self.source.op.shape is None and not self.source.epilogue
        )
        return is_plain_reorder and not self.is_source_shared

    def needs_reorder(self, consumer: Node) -> bool:
        """Return whether `consumer` would be incorrect or slower on the source's format."""
        format = self.source.assigned_layout.format
        if self.config.is_openvino_policy:
            return not can_read_source_format(self.context, self.source, self.node, consumer)
        if isinstance(consumer.op, SlidingWindowOp) and consumer.inputs[0] == self.node.id:
            return self.source.assigned_layout.inner_axis != 1 and not has_few_channels(consumer, self.graph)
        return isinstance(consumer.op, Reshape) and bool(format.blocks)


@register_rejection("reorder-computes", "removal", ALL_POLICIES, "correctness")
def match_computing_reorder(site: ReorderSite) -> RuleMatch | None:
    """A reorder with fused ops, or one that changes the rank, does more than change the format."""
    if site.config.is_openvino_policy and (consumer := find_fused_consumer(site.context, site.node)):
        return RuleMatch(f"The plugin fuses {consumer.id} into it.", (consumer.id,))
    return match_if(site.node.epilogue or site.node.type.shape != site.source.type.shape, "It does more than reorder.")


@register_rejection("reorder-chain-lossy", "removal", ALL_POLICIES, "correctness")
def match_lossy_chain(site: ReorderSite) -> RuleMatch | None:
    """The first of two reorders converts the dtype, and its rounding is part of the result."""
    if not site.follows_reorder:
        return None
    input_dtype, intermediate_dtype = site.graph[site.source.inputs[0]].type.dtype, site.source.type.dtype
    is_widening = is_float(input_dtype) and is_float(intermediate_dtype) and intermediate_dtype >= input_dtype
    return match_if(
        input_dtype != intermediate_dtype and not is_widening,
        f"{site.source.id} rounds {input_dtype} to {intermediate_dtype}.",
        site.source,
    )


@register_acceptance("reorder-chain", "removal", ALL_POLICIES)
def match_reorder_chain(site: ReorderSite) -> RuleMatch | None:
    """Two consecutive reorders are merged into one."""
    return match_if(site.follows_reorder, f"{site.source.id} is merged into it.", site.source)


@register_acceptance("reorder-duplicate", "removal", ALL_POLICIES)
def match_duplicate_reorder(site: ReorderSite) -> RuleMatch | None:
    """Sibling reorders with the same layout and dtype are merged. The plugin merges only static ones that are not
    outputs."""
    if site.config.is_openvino_policy and (not site.node.type.is_static or site.graph.is_result(site.node.id)):
        return None
    duplicates = [other for other in site.siblings if (other.layout, other.type) == (site.node.layout, site.node.type)]
    duplicates = [other for other in duplicates if other.op == site.node.op and not other.epilogue]
    return match_nodes(duplicates[:1], "{} makes the same copy.")


@register_rejection("reorder-converts", "removal", ALL_POLICIES, "correctness")
def match_dtype_conversion(site: ReorderSite) -> RuleMatch | None:
    """A dtype conversion needs a kernel, unless the producer performs it."""
    needs_kernel = site.node.type.dtype != site.source.type.dtype and not site.can_source_write_target
    return match_if(needs_kernel, f"It converts to {site.node.type.dtype}.")


@register_acceptance("reorder-into-producer", "removal", ALL_POLICIES, "kernel limit")
def match_fusable_producer(site: ReorderSite) -> RuleMatch | None:
    """The producer has no other consumer, and writes the target layout at no greater cost. In the plugin, a dtype
    conversion is fused into an element-wise op, concat, gather, broadcast, normalization or oneDNN fully-connected
    node, and a format change into a permute or a static convolution (`b_fs_yx_fsv16` to `bfyx`, without oneDNN)."""
    source, node = site.source, site.node
    target = node.assigned_layout.format if node.type.dtype == source.type.dtype else node.type.dtype
    return match_if(site.can_source_write_target, f"{source.id} writes {target} itself.", source)


@register_rejection("reorder-output-kept", "removal", ALL_POLICIES, "correctness")
def match_graph_output(site: ReorderSite) -> RuleMatch | None:
    """A graph output must have this layout."""
    return match_if(site.graph.is_result(site.node.id), "It produces a graph output.")


@register_acceptance("reorder-identical", "removal", ALL_POLICIES)
def match_identical_layouts(site: ReorderSite) -> RuleMatch | None:
    """The input and the output have the same layout."""
    is_identical = site.source.layout == site.node.layout and site.node.type.is_static
    return match_if(is_identical, f"{site.source.id} has this layout already.", site.source)


@register_acceptance("reorder-undone-by-permute", "removal", ALL_POLICIES - OPENVINO)
def match_inverse_permute(site: ReorderSite) -> RuleMatch | None:
    """The only consumer is a permute that would restore the original byte order."""
    [consumer, *other_consumers] = site.consumers or [site.node]
    if other_consumers or not isinstance(consumer.op, Permute):
        return None
    permuted_layout = Layout.create_dense(site.source.type.shape, site.source.assigned_layout.format).permute_view(
        consumer.op.axes
    )
    return match_if(
        permuted_layout.format == consumer.assigned_layout.format, f"{consumer.id} would undo it.", consumer
    )


@register_rejection("reorder-needed", "removal", ALL_POLICIES, "cost")
def match_required_reorder(site: ReorderSite) -> RuleMatch | None:
    """A consumer does not support the source's format or is faster on a copy, or the graph requires a halo."""
    can_pad_source = not (site.is_source_shared or isinstance(site.source.op, Input | Constant))
    if site.node.assigned_layout.has_halo and not (site.config.is_openvino_policy and can_pad_source):
        return RuleMatch("The graph requires its halo.")
    dependent_consumers = [consumer for consumer in site.consumers if site.needs_reorder(consumer)]
    format = site.source.assigned_layout.format
    if site.config.is_openvino_policy or not any(
        isinstance(consumer.op, SlidingWindowOp) for consumer in dependent_consumers
    ):
        return match_nodes(dependent_consumers, f"{{}} cannot read {format}.")
    return match_nodes(
        dependent_consumers, f"A copy is faster: {{}} iterates over features, which are not contiguous in {format}."
    )


@register_acceptance("reorder-into-user", "removal", ALL_POLICIES, "kernel limit")
def match_fusable_consumers(site: ReorderSite) -> RuleMatch | None:
    """Every consumer's kernel supports the source's format. In the plugin these are: eltwise and pooling among `bfyx`,
    `byxf` and `yxfb`, fully-connected, a convolution with up to 4 input features, strided slice, reorder, and `mvn`
    between blocks of 16 and 32. With dynamic shapes, only convolution and `mvn`. A halo moves to the producer."""
    return RuleMatch(
        f"Its consumers read {site.source.assigned_layout.format} directly.",
        tuple(consumer.id for consumer in site.consumers[:8]),
    )


_REMOVALS = {
    "reorder-chain": ReorderRemoval.SKIP_SOURCE,
    "reorder-duplicate": ReorderRemoval.USE_SIBLING,
    "reorder-into-producer": ReorderRemoval.INTO_SOURCE,
}


def evaluate_removal(site: ReorderSite) -> tuple[Decision, ReorderRemoval | None]:
    """Return the decision on the reorder at `site`, and how to remove it, or None if it stays."""
    first_match = find_first_match("removal", site.config.policy, site)
    assert first_match is not None
    rule, match = first_match
    decision = Decision(site.node.id, rule.id, "yes" if rule.is_acceptance else "no", match.reason, match.blamed)
    return decision, _REMOVALS.get(rule.id, ReorderRemoval.BYPASS) if rule.is_acceptance else None
