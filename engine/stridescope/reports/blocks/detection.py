"""Repeated blocks of a graph, and their members in the stages that derive from it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from string import ascii_uppercase

from stridescope.document import Document, NodeRecord, StageRecord
from stridescope.reports.blocks.description import classify_block, describe_differences, label_instances
from stridescope.reports.blocks.ordering import IndexedGraph, compute_structural_order, is_layer
from stridescope.reports.blocks.repeats import TokenSequence, find_repeats
from stridescope.reports.layout import is_constant, replay_stages

_MIN_TOKEN_COUNT_WITHOUT_LAYER = 24
"""A shorter repeat of elementwise or movement ops, such as the two halves of a rotation, is not a block."""


@dataclass(frozen=True)
class BlockInstance:
    label: str
    """Its name scope in the file, such as "layers.3", or else its number, such as "#4"."""
    node_ids: tuple[str, ...]
    """A contiguous part of `BlockStructure.order`, followed by the constants that only this instance reads."""
    difference: str | None
    """How it differs from most instances, such as "has Conv"; None if it does not."""


@dataclass(frozen=True)
class Block:
    name: str
    """Inferred from its ops, such as "decoder layer", and unique in the graph."""
    instances: tuple[BlockInstance, ...]

    @property
    def repeat_count(self) -> int:
        return len(self.instances)


@dataclass(frozen=True)
class BlockStructure:
    blocks: tuple[Block, ...]
    """Disjoint, and in execution order."""
    order: tuple[str, ...]
    """The ids of all nodes but constants, in a topological order in which each block is contiguous."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return {node_id: position for position, node_id in enumerate(self.order)}

    def find_source_id(self, node: NodeRecord) -> str | None:
        """Return the id in `order` of the node that `node`, of any stage, is or derives from."""
        if node["id"] in self.positions:
            return node["id"]
        return max(filter(self.positions.__contains__, node["origin"]), key=self.positions.__getitem__, default=None)

    def locate_nodes(self, nodes: Mapping[str, NodeRecord]) -> dict[str, tuple[int, int]]:
        """Return the block index and the instance index of each of `nodes` that is in a block.

        Args:
            nodes: The nodes of any stage, in execution order. A constant, or a node of unknown origin, is in an
                instance if all its consumers are.
        """
        source_locations = {
            node_id: (block_index, instance_index)
            for block_index, block in enumerate(self.blocks)
            for instance_index, instance in enumerate(block.instances)
            for node_id in instance.node_ids
        }
        consumer_locations: dict[str, tuple[int, int] | None] = {}
        locations = {}
        for node_id, node in reversed(list(nodes.items())):
            source_id = None if is_constant(node) else self.find_source_id(node)
            location = consumer_locations.get(node_id) if source_id is None else source_locations.get(source_id)
            if location:
                locations[node_id] = location
            for input_id in node["inputs"]:
                if consumer_locations.setdefault(input_id, location) != location:
                    consumer_locations[input_id] = None
        return locations


def detect_document_blocks(document: Document) -> BlockStructure:
    """Detect the blocks among the file's own ops, including those inside its branches and loops."""
    stages = document["stages"]
    return detect_blocks(replay_stages(stages[: find_structure_stage(stages) + 1]))


def find_structure_stage(stages: Sequence[StageRecord]) -> int:
    """Return the index of the stage that expands the file's branches and loops, or 0 if none does."""
    control_ids = {node["id"] for stage in stages[:1] for node in stage["added"] if node["category"] == "control"}
    for index, stage in enumerate(stages[1:] if control_ids else (), 1):
        if any(not control_ids.isdisjoint(node["origin"]) for node in stage["added"]):
            return index
    return 0


def detect_blocks(nodes: Mapping[str, NodeRecord]) -> BlockStructure:
    """Find the sequences of equal or nearly equal subgraphs.

    Args:
        nodes: One stage's nodes by id, in execution order. Names only label the result, and shapes may be unknown.

    Returns:
        The blocks, which are none if nothing repeats.
    """
    graph = IndexedGraph(nodes)
    order = [index for index in compute_structural_order(graph) if not is_constant(graph.nodes[index])]
    token_positions = [position for position, index in enumerate(order) if graph.is_token(index)]
    token_nodes = [order[position] for position in token_positions]
    member_lists = []
    for repeat in find_repeats(_build_token_sequence(graph, token_nodes)):
        repeated_nodes = [graph.nodes[index] for index in token_nodes[repeat[0] : repeat[-1]]]
        if len(repeated_nodes) >= _MIN_TOKEN_COUNT_WITHOUT_LAYER or any(map(is_layer, repeated_nodes)):
            for stage in _split_at_downsampling(graph, token_nodes, repeat):
                boundaries = [_find_boundary(graph, order, token_positions, token) for token in stage]
                boundaries[0] += _hoist_shared_nodes(graph, order, boundaries[0], boundaries[1])
                member_lists.append([order[start:stop] for start, stop in pairwise(boundaries)])
    names = _make_names_unique([classify_block(graph, instances[len(instances) // 2]) for instances in member_lists])
    blocks = (_build_block(graph, name, instances) for name, instances in zip(names, member_lists, strict=True))
    return BlockStructure(tuple(blocks), tuple(graph.nodes[index]["id"] for index in order))


def _build_token_sequence(graph: IndexedGraph, token_nodes: list[int]) -> TokenSequence:
    positions = {index: position for position, index in enumerate(token_nodes)}
    producers = [[positions[other] for other in graph.producers[index] if other in positions] for index in token_nodes]
    token_ids: dict[tuple[object, ...], int] = {}
    nodes = [graph.nodes[index] for index in token_nodes]
    tokens, last_uses = [], list(range(len(nodes)))
    for position, index in enumerate(token_nodes):
        # A residual Add and a bias Add are different tokens.
        key = nodes[position]["op"], graph.is_join(index), *nodes[position]["fused"]
        tokens.append(token_ids.setdefault(key, len(token_ids)))
        for producer in producers[position]:
            last_uses[producer] = position
    layer_counts = [0, *accumulate(map(is_layer, nodes))]
    is_merge = [
        graph.is_join(index) and layer_counts[position + 1] > layer_counts[min(producers[position], default=-1) + 1]
        for position, index in enumerate(token_nodes)
    ]
    scores: list[tuple[int, ...]] = [(0,)]
    for position, (previous, node) in enumerate(pairwise(nodes), 1):
        # Prefer the start of a residual connection, then a downsampling, then the end of a branch, then any layer.
        last_use = last_uses[position - 1]
        is_skip = is_merge[last_use] and last_use > position and len(previous["outputs"]) == 1
        skip_length = last_use - position if is_skip else 0
        scores.append((skip_length, _is_strided(node), is_merge[position - 1], is_layer(node)))
    return TokenSequence(tokens, producers, is_merge, last_uses, [*scores, (0,)])


def _split_at_downsampling(graph: IndexedGraph, token_nodes: list[int], repeat: list[int]) -> Iterator[list[int]]:
    """Yield the boundaries of each stage of a CNN, which starts at an instance with a strided convolution or pool."""
    starts = [
        index
        for index, (start, stop) in enumerate(pairwise(repeat))
        if any(_is_strided(graph.nodes[node]) for node in token_nodes[start:stop])
    ]
    instance_count, first = len(repeat) - 1, 0
    for start in starts if 2 * len(starts) <= instance_count else ():
        if start - first > 1 and instance_count - start > 1:
            yield repeat[first : start + 1]
            first = start
    yield repeat[first:]


def _is_strided(node: NodeRecord) -> bool:
    if node["category"] not in ("convolution", "pool"):
        return False
    return any(stride != "1" for stride in re.findall(r"\d+", node["attributes"].get("strides", "")))


def _find_boundary(graph: IndexedGraph, order: list[int], token_positions: list[int], token: int) -> int:
    """Return the position in `order` after the token before `token`, and after the graph outputs that follow it."""
    position = token_positions[token - 1] + 1 if token else 0
    while position < len(order) and (node := graph.nodes[order[position]])["category"] == "io" and node["inputs"]:
        position += 1
    return position


def _hoist_shared_nodes(graph: IndexedGraph, order: list[int], start: int, stop: int) -> int:
    """Move the shape computations that other instances read too to the front of `order[start:stop]`; count them."""
    members, dependent, shared = set(order[start:stop]), set[int](), set[int]()
    for index in order[start:stop]:
        if graph.is_token(index) or not dependent.isdisjoint(graph.producers[index]):
            dependent.add(index)
    for index in reversed(order[start:stop]):
        if index not in dependent and any(user in shared or user not in members for user in graph.consumers[index]):
            shared.add(index)
    order[start:stop] = sorted(order[start:stop], key=lambda index: index not in shared)
    return len(shared)


def _make_names_unique(names: list[str]) -> list[str]:
    totals, counts, unique_names = Counter(names), Counter[str](), []
    for name in names:
        suffix = ascii_uppercase[counts[name]] if totals[name] <= len(ascii_uppercase) else counts[name] + 1
        unique_names.append(name if totals[name] == 1 else f"{name} {suffix}")
        counts[name] += 1
    return unique_names


def _build_block(graph: IndexedGraph, name: str, member_lists: list[list[int]]) -> Block:
    labels = label_instances([[graph.nodes[index] for index in members] for members in member_lists])
    instances = []
    for members, label, difference in zip(member_lists, labels, describe_differences(graph, member_lists), strict=True):
        member_set = set(members)
        inputs = dict.fromkeys(producer for index in members for producer in graph.producers[index])
        constants = [
            index
            for index in inputs
            if is_constant(graph.nodes[index]) and member_set.issuperset(graph.consumers[index])
        ]
        instances.append(BlockInstance(label, tuple(graph.nodes[i]["id"] for i in (*members, *constants)), difference))
    return Block(name, tuple(instances))
