"""Edges between boxes. Distant consumers get stubs, and long sequences of boxes are split into sections."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from stridescope_inspector.graph_layout.grouping import LayoutBox
from stridescope_inspector.graph_layout.records import GraphOutline

_DISTANT_THRESHOLD = 24
_MIN_DISTANT_COUNT = 3
_MAX_EDGE_DISTANCE = 150
_SECTION_SIZES = range(40, 120)


class LayoutEdge(NamedTuple):
    tail: LayoutBox
    head: LayoutBox
    producer: int
    port: int
    value_count: int = 1
    """The number of values that it stands for, if it joins collapsed groups."""
    split_port: int | None = None
    """Its index among the ordered outputs of a split; None if it is not one."""


def build_edges(root: LayoutBox, outline: GraphOutline, order: list[int]) -> list[LayoutEdge]:
    """Return the edges to draw, and add stubs and sections to the tree at `root`."""
    leaves = list(root.iterate_leaves())
    leaf_by_node: dict[int, LayoutBox] = {}
    for leaf in leaves:
        members = order[leaf.group.bounds[0] : leaf.group.bounds[-1]] if leaf.group else [leaf.node]
        leaf_by_node |= dict.fromkeys(members, leaf)
    consumers = _find_consumers(outline, order, leaf_by_node)
    split_ports = dict(outline.split_ports)
    splits = {producer for producer, port in consumers if port}

    position = {leaf: index for index, leaf in enumerate(leaves)}
    stubs_before: defaultdict[LayoutBox, list[LayoutBox]] = defaultdict(list)
    stubs_after: defaultdict[LayoutBox, list[LayoutBox]] = defaultdict(list)
    edges = []
    for (producer, port), heads in consumers.items():
        tail = leaf_by_node[producer]
        distances = {head: position[head] - position[tail] for head in heads}
        # The first consumer keeps its edge if possible, so that the drawn graph stays connected.
        min_distance = min(distances.values())
        max_distance = _DISTANT_THRESHOLD + (min_distance if min_distance <= _MAX_EDGE_DISTANCE else 0)
        has_many_distant = sum(distance > max_distance for distance in distances.values()) >= _MIN_DISTANT_COUNT
        distant_heads = [
            head
            for head, distance in distances.items()
            if distance > (max_distance if has_many_distant else _MAX_EDGE_DISTANCE)
        ]
        for head in distant_heads:
            del distances[head]
            stubs_before[head].append(LayoutBox("stub-in", producer))
            edges.append(LayoutEdge(stubs_before[head][-1], head, producer, port, heads[head]))
        if distant_heads:
            stubs_after[tail].append(LayoutBox("stub-out", producer, consumer_count=len(distant_heads)))
            edges.append(LayoutEdge(tail, stubs_after[tail][-1], producer, port))
        for head in distances:
            split_port = port if producer in splits and not tail.group else split_ports.get(head.node)
            edges.append(LayoutEdge(tail, head, producer, port, heads[head], split_port))
    _insert_stubs(root, stubs_before, stubs_after)
    _split_into_sections(root, _count_crossings(root, edges))
    return edges


def _find_consumers(
    outline: GraphOutline, order: list[int], leaf_by_node: dict[int, LayoutBox]
) -> dict[tuple[int, int], dict[LayoutBox, int]]:
    """Return the boxes that read each value, with value counts. A collapsed group's last value stands for all."""
    values_by_pair: defaultdict[tuple[LayoutBox, LayoutBox], set[tuple[int, int]]] = defaultdict(set)
    for node in order:
        head = leaf_by_node[node]
        for value in outline.inputs[node]:
            if (tail := leaf_by_node[value[0]]) is not head:
                values_by_pair[tail, head].add(value)
    consumers: defaultdict[tuple[int, int], dict[LayoutBox, int]] = defaultdict(dict)
    for (tail, head), values in values_by_pair.items():
        for value in [max(values)] if tail.group else sorted(values):
            consumers[value][head] = len(values) if tail.group else 1
    return consumers


def _insert_stubs(
    box: LayoutBox, stubs_before: dict[LayoutBox, list[LayoutBox]], stubs_after: dict[LayoutBox, list[LayoutBox]]
) -> None:
    for child in box.children:
        if child.children:
            _insert_stubs(child, stubs_before, stubs_after)
    box.children = [
        sibling
        for child in box.children
        for sibling in (*stubs_before.get(child, ()), child, *stubs_after.get(child, ()))
    ]


def _count_crossings(root: LayoutBox, edges: list[LayoutEdge]) -> dict[LayoutBox, int]:
    """Return, for each leaf, the number of values that a cut after it would cross."""
    crossing_deltas = dict.fromkeys(root.iterate_leaves(), 0)
    # A value's edges are in the order of their heads, so the last one is kept.
    for edge in {(edge.tail, edge.producer, edge.port): edge for edge in edges}.values():
        crossing_deltas[edge.tail] += 1
        crossing_deltas[edge.head] -= 1
    return dict(zip(crossing_deltas, accumulate(crossing_deltas.values()), strict=True))


def _split_into_sections(box: LayoutBox, crossings: dict[LayoutBox, int]) -> None:
    """Split at minimal cuts. These separate a model's repeated blocks, which then share one cached layout."""
    for child in box.children:
        if child.children:
            _split_into_sections(child, crossings)
    if not box.children:
        return
    crossings[box] = crossings[box.children[-1]]
    children, start, sections = box.children, 0, []
    while len(children) - start >= _SECTION_SIZES.stop:
        _, size = min((crossings[children[start + size - 1]], size) for size in _SECTION_SIZES)
        sections.append(LayoutBox(None, children=children[start : start + size]))
        start += size
    if sections:
        box.children = [*sections, LayoutBox(None, children=children[start:])]
