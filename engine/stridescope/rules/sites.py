"""The argument of a rule: a candidate node, and the state of the graph around it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from stridescope.ir.graph import Graph, Node
from stridescope.ir.layout import Layout
from stridescope.ir.op import Op
from stridescope.ops.base import Output
from stridescope.ops.host import HostOp
from stridescope.ops.lines import Recurrent
from stridescope.ops.movement import Movement, View
from stridescope.ops.products import MatMul
from stridescope.ops.windows import Conv
from stridescope.rules.context import PassConfig
from stridescope.rules.registry import ONEDNN


def is_onednn(node: Node, config: PassConfig) -> bool:
    """Return whether the policy treats `node` as a oneDNN kernel."""
    return config.policy in ONEDNN and (
        isinstance(node.op, Conv | MatMul) or bool(node.layout_constraint and node.layout_constraint.uses_onednn)
    )


@dataclass(frozen=True)
class RuleContext:
    """The graph during a pass, with the nodes that the pass has already updated, so later rules see earlier
    verdicts."""

    graph: Graph
    config: PassConfig
    pass_name: str
    updated_nodes: dict[str, Node] = field(default_factory=dict)

    def __getitem__(self, node_id: str) -> Node:
        return self.updated_nodes.get(node_id) or self.graph[node_id]

    def get_consumers(self, node: Node) -> list[Node]:
        """Return the consumers of `node`, without the Output nodes."""
        consumers = (self[consumer_id] for consumer_id in self.graph.consumers[node.id])
        return [consumer for consumer in consumers if not isinstance(consumer.op, Output)]

    def is_dynamic(self, node: Node) -> bool:
        """Return whether `node` or one of its inputs has a dynamic shape."""
        return node.id in self._dynamic_ids

    @cached_property
    def _dynamic_ids(self) -> set[str]:
        source_ids = {node.id for node in self.graph if node.types and not node.type.is_static}
        return source_ids | {node.id for node in self.graph if not source_ids.isdisjoint(node.inputs)}

    @cached_property
    def segment_indices(self) -> dict[str, int]:
        return {node.id: index for index, segment in enumerate(self.graph.segments) for node in segment.nodes}

    @cached_property
    def view_context(self) -> "RuleContext":
        """The same state, for predicting a verdict of the later `make-views` pass."""
        return replace(self, pass_name="make-views")

    @cached_property
    def has_dynamic_shapes(self) -> bool:
        return not all(type.is_static for node in self.graph for type in node.types)

    @cached_property
    def dense_only_origins(self) -> set[str]:
        """The source nodes that are loops, non-max suppressions or LSTMs, whose plugin kernels ignore padding."""
        return {origin for node in self.graph if _is_dense_only(node.op) for origin in node.origin[:1]}


def _is_dense_only(op: Op) -> bool:
    if isinstance(op, Recurrent):
        return op.cell == "LSTM"
    return isinstance(op, HostOp) and op.title in ("Loop", "NonMaxSuppression")


@dataclass(frozen=True)
class RuleSite:
    """A node that is a candidate for being in place."""

    context: RuleContext
    node: Node
    waived_rule_ids: list[str] = field(default_factory=list, kw_only=True, compare=False)
    """Filled during evaluation: the rules that would have rejected the node without a waiver."""

    @property
    def op(self) -> Any:
        return self.node.op

    @cached_property
    def sources(self) -> list[Node]:
        return [self.context[source] for source in self.node.operands]

    @property
    def source(self) -> Node:
        return self.sources[0]

    @cached_property
    def consumers(self) -> list[Node]:
        return self.context.get_consumers(self.node)

    @property
    def is_output(self) -> bool:
        return self.context.graph.is_result(self.node.id)

    @property
    def is_dynamic(self) -> bool:
        return self.context.is_dynamic(self.node)

    def filter_onednn(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if is_onednn(node, self.context.config)]

    @cached_property
    def view(self) -> View | None:
        """The layout that the node would have as a view of its input, and the condition under which that is valid."""
        assert isinstance(self.node.op, Movement)
        return _compute_view(self.node.op, self.source.assigned_layout)


@lru_cache(maxsize=1 << 12)
def _compute_view(op: Movement, layout: Layout) -> View | None:
    return op.compute_view(layout)
