"""A topological order that depends on the graph's structure, not on its names or on the order in its file.

It is a depth-first postorder that visits the deepest input first. Each side input, such as a dequantized weight, then
directly precedes its first consumer, and equal blocks give equal, contiguous op sequences.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from stridescope.document import NodeRecord

_LAYER_CATEGORIES = ("convolution", "matrix")
_SHAPE_OPS = ("Shape", "ShapeOf", "Size")
_MIN_SHARED_LAYER_SPAN = 3
"""A value is shared between blocks if equal ops consume it this many convolutions or products apart."""


def is_layer(node: NodeRecord) -> bool:
    return node["category"] in _LAYER_CATEGORIES or "attention" in node["op"].lower()


class IndexedGraph:
    """Nodes by their index in execution order."""

    def __init__(self, nodes: Mapping[str, NodeRecord]) -> None:
        self.nodes = list(nodes.values())
        self.producers: list[list[int]] = []
        self.consumers: list[list[int]] = [[] for _ in self.nodes]
        self.is_activation: list[bool] = []
        """Whether each node depends on the values of a graph input, and not only on weights and shapes."""
        indices: dict[str, int] = {}
        for index, node in enumerate(self.nodes):
            producers = [indices[node_id] for node_id in dict.fromkeys(node["inputs"]) if node_id in indices]
            indices[node["id"]] = index
            self.producers.append(producers)
            for producer in producers:
                self.consumers[producer].append(index)
            has_activation_input = not producers or any(map(self.is_activation.__getitem__, producers))
            self.is_activation.append(
                has_activation_input and node["category"] not in ("constant", "shape") and node["op"] not in _SHAPE_OPS
            )

    def is_token(self, index: int) -> bool:
        """Return whether the node is compared between blocks: it computes on activations."""
        return self.is_activation[index] and bool(self.producers[index]) and self.nodes[index]["category"] != "io"

    def is_join(self, index: int) -> bool:
        return sum(map(self.is_activation.__getitem__, self.producers[index])) > 1


def compute_structural_order(graph: IndexedGraph) -> list[int]:
    """Return the node indices in structural order."""
    heights = [0] * len(graph.nodes)
    for index in reversed(range(len(graph.nodes))):
        height = max([heights[consumer] for consumer in graph.consumers[index]], default=0)
        heights[index] = height + is_layer(graph.nodes[index])
    depths = _compute_depths(graph, set())
    sinks = sorted((index for index, users in enumerate(graph.consumers) if not users), key=lambda sink: -depths[sink])
    order = _traverse_postorder(graph, sinks, depths)
    # A mask or an encoder's output would otherwise be ordered inside the first block that reads it.
    if shared := [index for index in order if _is_shared(graph, index, heights)]:
        order = _traverse_postorder(graph, [*shared, *sinks], _compute_depths(graph, set(shared)))
    return _move_side_outputs(graph, order, heights, sinks[0]) if len(sinks) > 1 else order


def count_live_values(producers: Sequence[Iterable[int]]) -> list[int]:
    """Return the number of values that are live before each position and at the end.

    Args:
        producers: For each position of a topological order, the positions of its inputs.
    """
    last_uses = {producer: position for position, inputs in enumerate(producers) for producer in inputs}
    changes = [0] * (len(producers) + 1)
    for producer, last_use in last_uses.items():
        changes[producer + 1] += 1
        changes[last_use + 1] -= 1
    return list(accumulate(changes))


def _is_shared(graph: IndexedGraph, index: int, heights: list[int]) -> bool:
    if len(graph.consumers[index]) < 2 or graph.nodes[index]["category"] == "constant":
        return False
    heights_by_op: dict[str, list[int]] = {}
    for consumer in graph.consumers[index]:
        heights_by_op.setdefault(graph.nodes[consumer]["op"], []).append(heights[consumer])
    return any(max(values) - min(values) >= _MIN_SHARED_LAYER_SPAN for values in heights_by_op.values())


def _compute_depths(graph: IndexedGraph, ignored_producers: set[int]) -> list[int]:
    depths: list[int] = []
    for producers, is_activation in zip(graph.producers, graph.is_activation, strict=True):
        depth = max([depths[producer] for producer in producers if producer not in ignored_producers], default=0)
        depths.append(depth + is_activation)
    return depths


def _traverse_postorder(graph: IndexedGraph, roots: list[int], depths: list[int]) -> list[int]:
    order, is_visited = [], [False] * len(graph.nodes)
    stack = roots[::-1]
    while stack:
        index = stack.pop()
        if index < 0:
            order.append(~index)
        elif not is_visited[index]:
            is_visited[index] = True
            stack.append(~index)
            deepest_first = sorted(graph.producers[index], key=depths.__getitem__, reverse=True)
            stack += deepest_first[::-1]
    return order


def _move_side_outputs(graph: IndexedGraph, order: list[int], heights: list[int], main_sink: int) -> list[int]:
    """Move each branch that only leads to another output, as a cache does, to just after its last producer."""
    keys = {index: position for position, index in enumerate(order)}
    for index in order[keys[main_sink] + 1 :]:
        inputs = [producer for producer in graph.producers[index] if graph.is_activation[producer]]
        if not heights[index] and inputs:
            keys[index] = max(keys[producer] for producer in inputs)
    for index in reversed(order):
        keys[index] = min([keys[index], *(keys[consumer] for consumer in graph.consumers[index])])
    return sorted(order, key=keys.__getitem__)
