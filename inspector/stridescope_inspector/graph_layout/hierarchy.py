"""Hierarchical layout: each group is laid out separately, as one box of its parent. Edges cross frames at ports."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from stridescope_inspector.graph_layout import records
from stridescope_inspector.graph_layout.edge_routing import LayoutEdge, build_edges
from stridescope_inspector.graph_layout.grouping import GroupedGraph, LayoutBox
from stridescope_inspector.graph_layout.layered import LevelEdge, LevelLayout, LevelSpec, arrange_level
from stridescope_inspector.graph_layout.records import BoxKind, Folding, GraphLayout, GraphOutline

_FRAME_MARGINS = (records.HEADER_HEIGHT + 10, 12.0, 14.0)
_SECTION_MARGINS = (records.ROW_GAP / 2, 0.0, records.ROW_GAP / 2)

type ValueKey = tuple[LayoutBox, int, int, int | None]
"""Tail, producer, port, and index among the ordered outputs of a split."""
type EdgePart = tuple[LayoutBox | None, LayoutBox | None, ValueKey]
"""The part of an edge inside one box: tail child, head child and value. None is the box's top or bottom border."""


@dataclass
class _BoxInterior:
    part_indices: dict[EdgePart, int] = field(default_factory=dict)
    entries: dict[ValueKey, float] = field(default_factory=dict)
    """The x offset from the center at which each value crosses the top border."""
    exits: dict[ValueKey, float] = field(default_factory=dict)
    main_path_values: set[ValueKey] = field(default_factory=set)
    """The values through which the main path enters and leaves the box."""


def lay_out_graph(graph: GroupedGraph, folding: Folding, is_compact: bool = False) -> GraphLayout:
    """Lay out `graph` in one column, from top to bottom. `is_compact` prefers a small width to straight edges."""
    root, outline, order = graph.build_box_tree(folding), graph.outline, graph.order
    edges = build_edges(root, outline, order)
    hierarchy = _HierarchyLayout(root, outline, is_compact)
    edge_paths = [hierarchy.split_edge(edge) for edge in edges]
    size = hierarchy.measure_box(root) if order else (0.0, 0.0)
    hierarchy.assign_positions(root, 0, 0)

    box_indices = {box: index for index, box in enumerate(box for box in hierarchy.corners if box.kind)}
    position = {node: index for index, node in enumerate(order)}
    kinds: list[BoxKind] = [box.kind for box in box_indices if box.kind]
    layout = GraphLayout(
        size=size,
        folding=folding,
        order=tuple(outline.ids[node] for node in order),
        kinds=tuple(kinds),
        nodes=tuple("" if box.group else outline.ids[box.node] for box in box_indices),
        groups={index: box.group for box, index in box_indices.items() if box.group},
        continued_frames=frozenset(),
        consumer_counts={index: box.consumer_count for box, index in box_indices.items() if box.consumer_count},
        boxes=array("d"),
        edges=array("q"),
        value_counts={index: edge.value_count for index, edge in enumerate(edges) if edge.value_count > 1},
        routes=[hierarchy.build_route(edge_path) for edge_path in edge_paths],
    )
    for box in box_indices:
        (x, y), (width, height) = hierarchy.corners[box], hierarchy.sizes[box]
        layout["boxes"].extend((x, y, x + width, y + height))
    for edge in edges:
        layout["edges"].extend((box_indices[edge.tail], box_indices[edge.head], position[edge.producer], edge.port))
    return layout


class _HierarchyLayout:
    def __init__(self, root: LayoutBox, outline: GraphOutline, is_compact: bool) -> None:
        self.terminals, self.is_compact = outline.terminals, is_compact
        self.ancestor_paths: dict[LayoutBox, tuple[LayoutBox, ...]] = {}
        self.interiors: defaultdict[LayoutBox, _BoxInterior] = defaultdict(_BoxInterior)
        self.level_layouts: dict[LayoutBox, LevelLayout] = {}
        self.sizes: dict[LayoutBox, tuple[float, float]] = {}
        self.corners: dict[LayoutBox, tuple[float, float]] = {}
        self._record_ancestors(root, ())

    def _record_ancestors(self, box: LayoutBox, ancestors: tuple[LayoutBox, ...]) -> None:
        path = self.ancestor_paths[box] = (*ancestors, box)
        for child in box.children:
            self._record_ancestors(child, path)

    def split_edge(self, edge: LayoutEdge) -> list[tuple[LayoutBox, int]]:
        """Split `edge` at each frame that it crosses, and return the enclosing box and the index of each part."""
        tail_path, head_path = self.ancestor_paths[edge.tail], self.ancestor_paths[edge.head]
        value = edge.tail, edge.producer, edge.port, edge.split_port
        fork_depth = next(depth for depth in count() if tail_path[depth] is not head_path[depth])
        parts: list[tuple[LayoutBox, EdgePart]] = []
        for depth in range(len(tail_path) - 1, fork_depth, -1):
            parts.append((tail_path[depth - 1], (tail_path[depth], None, value)))
        parts.append((tail_path[fork_depth - 1], (tail_path[fork_depth], head_path[fork_depth], value)))
        for depth in range(fork_depth + 1, len(head_path)):
            parts.append((head_path[depth - 1], (None, head_path[depth], value)))
        edge_path = []
        for box, part in parts:
            part_indices = self.interiors[box].part_indices
            edge_path.append((box, part_indices.setdefault(part, len(part_indices))))
        return edge_path

    def measure_box(self, box: LayoutBox) -> tuple[float, float]:
        if box.children:
            size = self._arrange_children(box).size
        elif box.kind in ("stub-in", "stub-out"):
            size = records.STUB_SIZE
        else:
            size = records.TERMINAL_SIZE if box.node in self.terminals else records.CARD_SIZE
        self.sizes[box] = size
        return size

    def _arrange_children(self, box: LayoutBox) -> LevelLayout:
        sizes = tuple(map(self.measure_box, box.children))
        interior = self.interiors[box]
        child_indices = {child: index for index, child in enumerate(box.children)}
        entering = dict.fromkeys(value for tail, _, value in interior.part_indices if tail is None)
        leaving = dict.fromkeys(value for _, head, value in interior.part_indices if head is None)
        entries = {value: index for index, value in enumerate(entering, len(child_indices))}
        exits = {value: index for index, value in enumerate(leaving, len(child_indices) + len(entries))}
        value_indices = {value: index for index, (_, _, value) in enumerate(interior.part_indices)}
        split_indices = {value[1]: index for value, index in value_indices.items()}
        edges = tuple(
            LevelEdge(
                child_indices[tail] if tail else entries[value],
                child_indices[head] if head else exits[value],
                value_indices[value],
                self.interiors[tail].exits[value] if tail and tail.children else None,
                self.interiors[head].entries[value] if head and head.children else None,
                sum(value in self.interiors[end].main_path_values for end in (tail, head) if end and end.children),
                None if value[3] is None else (split_indices[value[1]], value[3]),
            )
            for tail, head, value in interior.part_indices
        )
        margins = _FRAME_MARGINS if box.kind else _SECTION_MARGINS
        level_layout = self.level_layouts[box] = arrange_level(
            LevelSpec(sizes, len(entries), len(exits), edges, margins, self.is_compact)
        )
        interior.entries, interior.exits = (
            {value: level_layout.corners[index][0] - level_layout.size[0] / 2 for value, index in ports.items()}
            for ports in (entries, exits)
        )
        interior.main_path_values = {
            value for value, index in (entries | exits).items() if index in level_layout.main_path_indices
        }
        return level_layout

    def assign_positions(self, box: LayoutBox, x: float, y: float) -> None:
        self.corners[box] = x, y
        for index, child in enumerate(box.children):
            left, top = self.level_layouts[box].corners[index]
            self.assign_positions(child, x + left, y + top)

    def build_route(self, edge_path: list[tuple[LayoutBox, int]]) -> "array[float]":
        route = array("d")
        for box, part in edge_path:
            left, top = self.corners[box]
            for x, y in self.level_layouts[box].routes[part]:
                if len(route) >= 4 and abs(route[-4] - route[-2]) + abs(route[-2] - left - x) < 0.01:
                    route[-1] = top + y
                else:
                    route.extend((left + x, top + y))
        return route
