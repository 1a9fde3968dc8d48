"""Detection of the ops at which a rounding error can change a result by a discrete step."""

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from stridescope.debug.rounding import is_exact
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import is_float
from stridescope.ops.base import Constant, Input
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.host import HostCall, HostOp, RandomCall
from stridescope.ops.lines import Ranking

_STEP_FUNCTIONS = frozenset(("floor", "ceil", "round", "sign", "mod", "fmod", "floor_div"))
_causes_by_graph: WeakKeyDictionary[Graph, Mapping[str, str]] = WeakKeyDictionary()


def is_discontinuous(graph: Graph, node: Node) -> bool:
    """`graph` is the lowered graph, where nothing is fused. Host calls such as NonMaxSuppression count too."""
    if not any(is_float(graph[source].type.dtype) for source in node.inputs):
        return False
    if not isinstance(node.op, Elementwise):
        return isinstance(node.op, Ranking | HostCall) and not isinstance(node.op, RandomCall)
    is_nan_test = node.op.function == "equal" and node.inputs[0] == node.inputs[1]
    steps = node.op.formula.steps
    return not is_nan_test and any(step.function in _STEP_FUNCTIONS or not is_float(step.dtype) for step in steps)


def find_discontinuous_values(graph: Graph) -> Mapping[str, str]:
    """Map each node that depends on a discontinuous function of rounded data to the first such function's node."""
    if graph in _causes_by_graph:
        return _causes_by_graph[graph]
    rounded: set[str] = set()
    causes: dict[str, str] = {}
    for node in graph:
        has_rounded_input = not rounded.isdisjoint(node.inputs)
        is_source = bool(node.types) and is_float(node.type.dtype) and not is_exact(node.op)
        if has_rounded_input or is_source or (isinstance(node.op, Elementwise) and _has_float_input(graph, node)):
            rounded.add(node.id)
        if cause := next((causes[source] for source in node.inputs if source in causes), None):
            causes[node.id] = cause
        elif has_rounded_input and is_discontinuous(graph, node):
            causes[node.id] = node.id
    return _causes_by_graph.setdefault(graph, causes)


def _has_float_input(graph: Graph, node: Node) -> bool:
    sources = map(graph.__getitem__, node.inputs)
    return is_float(node.type.dtype) and any(
        is_float(source.type.dtype) and not isinstance(source.op, Constant | Elementwise) for source in sources
    )


@dataclass(frozen=True)
class DiscontinuousTail:
    """The nodes between a value's last inexact reductions and the value, if any of them is discontinuous."""

    nodes: list[Node]
    inputs: list[str]
    """The ids of the values that `nodes` read. If `nodes` is empty, the id of the value itself."""

    @property
    def has_selection(self) -> bool:
        """Whether a node compares or ranks, so that a value between two valid results is not valid itself."""
        formulas = (node.op.formula for node in self.nodes if isinstance(node.op, Elementwise))
        has_comparison = any(step.dtype == "bool" for formula in formulas for step in formula.steps)
        return has_comparison or any(isinstance(node.op, Ranking) for node in self.nodes)


def find_tail(graph: Graph, node_id: str) -> DiscontinuousTail:
    """A value that also reaches `node_id` through a sum, as in a residual connection, is an input of the tail."""
    ancestors, summed, nodes = {node_id}, set[str](), []
    for node in reversed(graph.nodes.values()):
        if node.id not in ancestors:
            continue
        ancestors.update(node.inputs)
        if node.id in summed or isinstance(node.op, Input | Constant | HostOp) or not is_exact(node.op):
            summed.update(node.inputs)
        else:
            nodes.append(node)
    if not any(is_discontinuous(graph, node) for node in nodes):
        return DiscontinuousTail([], [node_id])
    inputs = {source for node in nodes for source in node.inputs} - {node.id for node in nodes}
    return DiscontinuousTail(nodes[::-1], sorted(inputs))
