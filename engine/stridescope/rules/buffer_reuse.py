"""Rules for an element-wise op that writes its result into the buffer of one of its inputs."""

from dataclasses import dataclass

from stridescope.ir.graph import Node
from stridescope.ir.types import DTYPES
from stridescope.ops.base import Constant, Input
from stridescope.rules.evaluation import RuleMatch, match_if, match_nodes
from stridescope.rules.registry import BEST, register_acceptance, register_rejection
from stridescope.rules.sites import RuleSite


@dataclass(frozen=True)
class OverwriteSite(RuleSite):
    reused_input: Node
    owners: list[Node]
    """The nodes whose buffer `reused_input` may alias."""
    later_consumers: list[Node]
    """The nodes that use such a buffer after this node."""
    aliases: list[Node]
    """This node's other inputs that may alias such a buffer."""


@register_rejection("overwrite-not-ours", "overwrite", BEST, "correctness")
def match_read_only_buffer(site: OverwriteSite) -> RuleMatch | None:
    """Constants are shared by every run, and graph inputs are preserved for inspection."""
    return match_nodes(
        (owner for owner in site.owners if isinstance(owner.op, Input | Constant)), "The memory belongs to {}."
    )


@register_rejection("overwrite-still-needed", "overwrite", BEST, "correctness")
def match_live_buffer(site: OverwriteSite) -> RuleMatch | None:
    """The input, or another tensor in its buffer, is used later."""
    return match_nodes(site.later_consumers, f"{{}} uses the buffer of {site.reused_input.id} later.")


@register_rejection("overwrite-aliased", "overwrite", BEST, "correctness")
def match_aliased_input(site: OverwriteSite) -> RuleMatch | None:
    """Another input is a different view of the same memory, and would read the new values."""
    return match_nodes(site.aliases, f"{{}} is another view of the memory of {site.reused_input.id}.")


@register_rejection("overwrite-layout-differs", "overwrite", BEST, "correctness")
def match_layout_mismatch(site: OverwriteSite) -> RuleMatch | None:
    """Each result element must have the address of the input element that it is computed from."""
    item_sizes = {DTYPES[node.type.dtype].itemsize for node in (site.node, site.reused_input)}
    is_same_layout = len(site.owners) == 1 and site.reused_input.layout == site.node.layout and len(item_sizes) == 1
    return match_if(
        not is_same_layout, f"{site.reused_input.id} has a different layout from the result.", site.reused_input
    )


@register_acceptance("overwrite-dead-input", "overwrite", BEST)
def match_dead_input(site: OverwriteSite) -> RuleMatch | None:
    """The input is dead after this node, so the result reuses its buffer."""
    return RuleMatch(
        f"{site.reused_input.id} has no later consumer, so the result overwrites it.", (site.reused_input.id,)
    )
