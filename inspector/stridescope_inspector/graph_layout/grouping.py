"""Conversion of an outline and its folding to a tree of boxes.

A group is a range of a topological order. No path can leave such a range and re-enter it, so collapsing a group never
creates a cycle.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from stridescope_inspector.graph_layout.records import BoxKind, Folding, GraphOutline, NodeGroup

_MIN_FRAME_SIZE = 2


@dataclass(eq=False, slots=True)
class LayoutBox:
    kind: BoxKind | None
    """None for an invisible box, which only limits the size of a layout subproblem."""
    node: int = -1
    group: NodeGroup | None = None
    children: list["LayoutBox"] = field(default_factory=list)
    consumer_count: int = 0

    def iterate_leaves(self) -> Iterator["LayoutBox"]:
        for child in self.children:
            if child.children:
                yield from child.iterate_leaves()
            else:
                yield child


class GroupedGraph:
    def __init__(self, outline: GraphOutline) -> None:
        self.outline = outline
        positions = _make_positions_monotonic(outline)
        self.order = sorted(range(len(positions)), key=positions.__getitem__)
        """The node indices in tree order."""
        self._sorted_positions = sorted(positions)

    def get_bounds(self, index: int) -> tuple[int, int]:
        """Return the range of `order` that group `index` contains."""
        group = self.outline.groups[index]
        start, stop = (bisect_left(self._sorted_positions, position) for position in (group.start, group.stop))
        return (start, stop) if index else (0, len(self.order))

    def build_box_tree(self, folding: Folding) -> LayoutBox:
        return LayoutBox(None, children=list(self._iterate_contents(0, folding)))

    def _iterate_nodes(self, start: int, stop: int) -> Iterator[LayoutBox]:
        return (LayoutBox("node", node) for node in self.order[start:stop])

    def _iterate_contents(self, index: int, folding: Folding) -> Iterator[LayoutBox]:
        position, end = self.get_bounds(index)
        for child in self.outline.groups[index].children:
            start, stop = self.get_bounds(child)
            yield from self._iterate_nodes(position, start)
            if start < stop:
                yield from self._iterate_group(child, folding)
            position = stop
        yield from self._iterate_nodes(position, end)

    def _iterate_group(self, index: int, folding: Folding) -> Iterator[LayoutBox]:
        group, (start, stop) = self.outline.groups[index], self.get_bounds(index)
        if group.kind == "block":
            yield from self._iterate_instances(group.children, folding)
        elif stop - start < _MIN_FRAME_SIZE and group.kind != "instance":
            yield from self._iterate_nodes(start, stop)
        elif index not in folding.expanded:
            yield LayoutBox("collapsed", group=NodeGroup((index,), (start, stop)))
        elif index not in folding.framed:
            yield from self._iterate_contents(index, folding)
        elif children := list(self._iterate_contents(index, folding)):
            yield LayoutBox("frame", group=NodeGroup((index,), (start, stop)), children=children)

    def _iterate_instances(self, instances: tuple[int, ...], folding: Folding) -> Iterator[LayoutBox]:
        """Consecutive instances that are not expanded share one card."""
        for is_expanded, run in groupby(instances, folding.expanded.__contains__):
            indices = tuple(run)
            if is_expanded:
                yield from (box for index in indices for box in self._iterate_group(index, folding))
                continue
            bounds = (self.get_bounds(indices[0])[0], *(self.get_bounds(index)[1] for index in indices))
            if bounds[0] < bounds[-1]:
                yield LayoutBox("collapsed", group=NodeGroup(indices, bounds))


def _make_positions_monotonic(outline: GraphOutline) -> list[int]:
    """Return a position for each node, such that none precedes its producers.

    A pass can merge or move nodes. Each is first capped by its consumers, so that one outlier does not displace all
    its descendants.
    """
    caps = list(outline.positions)
    for position, inputs in zip(outline.positions, outline.inputs, strict=True):
        for producer, _ in inputs if position is not None else ():
            cap = caps[producer]
            is_unknown = cap is None and not outline.inputs[producer]
            if position is not None and (is_unknown or (cap is not None and position < cap)):
                caps[producer] = position
    positions: list[int] = []
    for cap, inputs in zip(caps, outline.inputs, strict=True):
        position = cap or 0
        for producer, _ in inputs:
            if positions[producer] > position:
                position = positions[producer]
        positions.append(position)
    return positions
