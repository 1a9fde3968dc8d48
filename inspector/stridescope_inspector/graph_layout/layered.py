"""Layout of one hierarchy level. fast-sugiyama ranks and orders boxes but ignores sizes; `coordinates` sets x."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from fast_sugiyama import from_edges

from stridescope_inspector.graph_layout.coordinates import EdgeSegment, Vertex, assign_x_coordinates, find_main_path
from stridescope_inspector.graph_layout.port_order import apply_port_order
from stridescope_inspector.graph_layout.records import ROW_GAP

type Pair = tuple[int, int]

_ATTACH_FRACTION = 0.35
"""An edge's attachment point is shifted toward its other endpoint by this fraction of the distance."""


class LevelEdge(NamedTuple):
    """Endpoints are indexed in this order: boxes, entry ports on the top border, exit ports on the bottom border."""

    tail: int
    head: int
    value: int
    tail_x: float | None
    """Offset from the box's center, or None if the edge may attach anywhere."""
    head_x: float | None
    main_path_bonus: int
    """The number of endpoints that continue the main path of a nested box."""
    split_output: Pair | None = None
    """For an output of a split: a key that identifies the split, and the output's index."""


class LevelSpec(NamedTuple):
    sizes: tuple[tuple[float, float], ...]
    entry_count: int
    exit_count: int
    edges: tuple[LevelEdge, ...]
    margins: tuple[float, float, float]
    """Top, sides and bottom."""
    is_compact: bool = False


@dataclass(frozen=True)
class LevelLayout:
    size: tuple[float, float]
    corners: list[tuple[float, float]]
    """Top left of each box, entry and exit."""
    routes: list[list[tuple[float, float]]]
    main_path_indices: set[int]
    """Indices into `corners` of the endpoints on the main path."""


@lru_cache(maxsize=4096)
def arrange_level(level: LevelSpec) -> LevelLayout:
    box_count = len(level.sizes)
    endpoints = [Vertex(*size) for size in level.sizes] + [
        Vertex() for _ in range(level.entry_count + level.exit_count)
    ]
    lanes = _assign_ranks(endpoints, sorted({(edge.tail, edge.head) for edge in level.edges}))
    # Boxes without edges would form one wide row. Some engines' files have no edges at all.
    connected_indices = {end for edge in level.edges for end in (edge.tail, edge.head)}
    for position, index in enumerate(index for index in range(box_count) if index not in connected_indices):
        endpoints[index].rank = position // 2 if level.edges else position
    box_ranks = [box.rank for box in endpoints[:box_count]]
    top_rank, bottom_rank = min(box_ranks) - 1, max(box_ranks) + 1
    port_paths = [
        _extend_port(end, top_rank if index < level.entry_count else bottom_rank)
        for index, end in enumerate(endpoints[box_count:])
    ]
    # The edges of one value share a lane, from which each consumer branches off.
    by_length = sorted(level.edges, key=lambda edge: len(lanes[edge.tail, edge.head]))
    trunks = {edge.value: lanes[edge.tail, edge.head] for edge in by_length}
    chains = []
    for edge in level.edges:
        above = port_paths[edge.tail - box_count][::-1] if edge.tail >= box_count else [endpoints[edge.tail]]
        below = port_paths[edge.head - box_count] if edge.head >= box_count else [endpoints[edge.head]]
        chains.append([*above, *trunks[edge.value][: len(lanes[edge.tail, edge.head])], *below])

    rows: list[list[Vertex]] = [[] for _ in range(top_rank, bottom_rank + 1)]
    for vertex in dict.fromkeys([*endpoints, *(vertex for chain in chains for vertex in chain)]):
        rows[vertex.rank - top_rank].append(vertex)
    for row in rows:
        row.sort(key=lambda vertex: vertex.x)
    if sequences := _list_split_sequences(level, chains):
        apply_port_order(rows, chains, sequences)
    segments = [
        EdgeSegment(
            upper,
            lower,
            (edge.tail_x or 0) if upper is chain[0] else 0,
            (edge.head_x or 0) if lower is chain[-1] else 0,
            edge.main_path_bonus,
        )
        for edge, chain in zip(level.edges, chains, strict=True)
        for upper, lower in pairwise(chain)
    ]
    main_path = find_main_path(segments)
    main_path_vertices = {vertex for segment in main_path for vertex in (segment.upper, segment.lower)}
    width = assign_x_coordinates(rows, list(dict.fromkeys(segments)), main_path, level.margins[1], level.is_compact)
    height = _stack_rows(rows, level.margins)
    # A box without inputs is bottom-aligned in its row, so that it stays near its consumer beside a tall frame.
    for index in {edge.tail for edge in level.edges if edge.tail < box_count} - {edge.head for edge in level.edges}:
        endpoints[index].top = endpoints[index].row_bottom - endpoints[index].height
    positioned = [*endpoints[:box_count], *(port_path[-1] for port_path in port_paths)]
    return LevelLayout(
        (width, height),
        [(vertex.x - vertex.width / 2, vertex.top) for vertex in positioned],
        [_route_edge(edge, chain) for edge, chain in zip(_attach_splits(level, endpoints), chains, strict=True)],
        {index for index, vertex in enumerate(positioned) if vertex in main_path_vertices},
    )


def _list_split_sequences(level: LevelSpec, chains: list[list[Vertex]]) -> list[list[Vertex]]:
    """Return, for each split, the first vertices on which its outputs diverge, in the order of the outputs."""
    vertices: defaultdict[int, dict[int, Vertex]] = defaultdict(dict)
    for edge, chain in zip(level.edges, chains, strict=True):
        if edge.split_output:
            split, output = edge.split_output
            vertices[split].setdefault(output, chain[edge.tail < len(level.sizes)])
    sequences = (list(dict.fromkeys(outputs[index] for index in sorted(outputs))) for outputs in vertices.values())
    return [sequence for sequence in sequences if len(sequence) > 1]


def _attach_splits(level: LevelSpec, endpoints: list[Vertex]) -> list[LevelEdge]:
    """Return the edges, with the outputs of each split evenly spaced along its bottom."""
    output_counts: defaultdict[int, int] = defaultdict(int)
    for split, output in filter(None, (edge.split_output for edge in level.edges)):
        output_counts[split] = max(output_counts[split], output + 1)
    edges = list(level.edges)
    for index, edge in enumerate(edges):
        if edge.split_output and edge.tail_x is None:
            split, output = edge.split_output
            fraction = (output + 1) / (output_counts[split] + 1) - 0.5
            edges[index] = edge._replace(tail_x=fraction * endpoints[edge.tail].width)
    return edges


def _assign_ranks(endpoints: list[Vertex], pairs: list[Pair]) -> dict[Pair, list[Vertex]]:
    """Set each endpoint's rank and approximate x, and return the dummy vertices of each edge."""
    lanes = {}
    left = 0.0
    # fast-sugiyama's dummy vertex ids are disjoint from the input ids only for a connected graph with contiguous ids.
    for component in _find_components(pairs):
        local_indices = {end: index for index, end in enumerate(component)}
        local_pairs = [(local_indices[tail], local_indices[head]) for tail, head in pairs if tail in local_indices]
        sugiyama_layouts: Any = from_edges(local_pairs, vertex_spacing=1, dummy_vertices=True)
        [(positions, width, _, edges)] = sugiyama_layouts
        max_y = max(y for _, (_, y) in positions)
        vertices = {}
        for key, (x, y) in positions:
            vertex = vertices[key] = endpoints[component[key]] if key < len(component) else Vertex()
            vertex.rank, vertex.x = round(max_y - y), left + x
        successors = dict(edges)
        for tail, head in edges:
            lane = []
            while tail < len(component) <= head:
                lane.append(vertices[head])
                head = successors[head]
            if tail < len(component):
                lanes[component[tail], component[head]] = lane
        left += width + 1
    return lanes


def _find_components(pairs: list[Pair]) -> list[list[int]]:
    # Importing networkx would take longer than laying out 10,000 nodes.
    components: dict[int, list[int]] = {}
    for pair in pairs:
        smaller, larger = sorted((components.setdefault(end, [end]) for end in pair), key=len)
        if smaller is not larger:
            larger += smaller
            components |= dict.fromkeys(smaller, larger)
    return [sorted(members) for end, members in components.items() if end == members[0]]


def _extend_port(port: Vertex, border_rank: int) -> list[Vertex]:
    """Return the vertices from the rank of `port` to the frame's border at `border_rank`."""
    step = 1 if border_rank > port.rank else -1
    return [port, *(Vertex(rank=rank, x=port.x) for rank in range(port.rank + step, border_rank + step, step))]


def _stack_rows(rows: list[list[Vertex]], margins: tuple[float, float, float]) -> float:
    y = 0.0
    gaps = [0, margins[0], *[ROW_GAP] * (len(rows) - 3), margins[2]]
    for row, gap in zip(rows, gaps, strict=True):
        top = y + gap
        y = top + max((vertex.height for vertex in row), default=0)
        for vertex in row:
            vertex.top, vertex.row_bottom = top, y
    return y


def _route_edge(edge: LevelEdge, chain: list[Vertex]) -> list[tuple[float, float]]:
    """Return the edge's points. It is vertical within a row and bends only between rows, so it never crosses a box."""
    tail, *lane, head = chain
    start, end = tail.x + (edge.tail_x or 0), head.x + (edge.head_x or 0)
    next_x, previous_x = (lane[0].x, lane[-1].x) if lane else (end, start)
    if edge.tail_x is None:
        start = _compute_attachment_x(tail, next_x)
    if edge.head_x is None:
        end = _compute_attachment_x(head, previous_x)
    points = [(start, tail.top + tail.height), (start, tail.row_bottom)]
    for vertex in lane:
        points += [(vertex.x, vertex.top), (vertex.x, vertex.row_bottom)]
    return [*points, (end, head.top)]


def _compute_attachment_x(vertex: Vertex, target_x: float) -> float:
    max_offset = vertex.width * _ATTACH_FRACTION
    return vertex.x + min(max((target_x - vertex.x) * _ATTACH_FRACTION, -max_offset), max_offset)
