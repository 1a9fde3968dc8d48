"""X coordinates for ordered rows of boxes. Vertices are aligned into vertical columns, the main path first."""

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise
from math import inf
from statistics import median
from typing import NamedTuple

_BOX_GAP = 26.0
_LANE_GAP = 16.0
_SWEEP_COUNT = 3
_PORT_WEIGHT = 200.0
"""A path through a port continues outside the frame, so it outweighs a slightly longer path inside the frame."""


@dataclass(eq=False, slots=True)
class Vertex:
    """A box or, if its size is zero, a dummy vertex on an edge."""

    width: float = 0
    height: float = 0
    rank: int = 0
    x: float = 0
    top: float = 0
    row_bottom: float = 0


class EdgeSegment(NamedTuple):
    """The part of an edge between adjacent rows. `upper_x` and `lower_x` are offsets from the vertex centers."""

    upper: Vertex
    lower: Vertex
    upper_x: float
    lower_x: float
    main_path_bonus: int
    """The number of endpoints that continue the main path of a nested box."""


def assign_x_coordinates(
    rows: list[list[Vertex]], segments: list[EdgeSegment], main_path: set[EdgeSegment], margin: float, is_compact: bool
) -> float:
    """Set the center `x` of every vertex, preserving the order within each row, and return the total width.

    With `is_compact`, the width is that of the widest row, at the cost of bends in the main path.
    """
    vertical_segments = {} if is_compact else _select_vertical_segments(rows, segments, main_path)
    column_head: dict[Vertex, Vertex] = {}
    column_offset: dict[Vertex, float] = {}
    for row in rows:
        for vertex in row:
            segment = vertical_segments.get(vertex)
            column_head[vertex] = column_head[segment.upper] if segment else vertex
            column_offset[vertex] = column_offset[segment.upper] + segment.upper_x - segment.lower_x if segment else 0

    left_constraints: dict[Vertex, dict[Vertex, float]] = {head: {} for head in column_head.values()}
    right_constraints: dict[Vertex, dict[Vertex, float]] = {head: {} for head in column_head.values()}
    for row in rows:
        for left_vertex, neighbor in pairwise(row):
            gap = _BOX_GAP if left_vertex.width and neighbor.width else _LANE_GAP
            distance = (
                column_offset[left_vertex] + (left_vertex.width + neighbor.width) / 2 + gap - column_offset[neighbor]
            )
            left, right = column_head[left_vertex], column_head[neighbor]
            left_constraints[right][left] = right_constraints[left][right] = max(
                distance, left_constraints[right].get(left, -inf)
            )
    attractions = defaultdict(list)
    for segment in segments:
        upper, lower = column_head[segment.upper], column_head[segment.lower]
        if upper is not lower:
            distance = column_offset[segment.upper] + segment.upper_x - column_offset[segment.lower] - segment.lower_x
            attractions[lower].append((upper, distance))
            attractions[upper].append((lower, -distance))

    order = list(TopologicalSorter(left_constraints).static_order())
    x: dict[Vertex, float] = {}
    for head in order:
        x[head] = max((x[left] + distance for left, distance in left_constraints[head].items()), default=head.width / 2)
    left_limit, right_limit = (0, max(x[head] + head.width / 2 for head in order)) if is_compact else (-inf, inf)
    for head in (order[::-1] + order) * _SWEEP_COUNT:
        if attractions[head]:
            min_x = max(
                (x[left] + distance for left, distance in left_constraints[head].items()),
                default=left_limit + head.width / 2,
            )
            max_x = min(
                (x[right] - distance for right, distance in right_constraints[head].items()),
                default=right_limit - head.width / 2,
            )
            x[head] = min(max(median(x[neighbor] + distance for neighbor, distance in attractions[head]), min_x), max_x)

    origin = min(x[head] + column_offset[vertex] - vertex.width / 2 for vertex, head in column_head.items()) - margin
    for vertex, head in column_head.items():
        vertex.x = x[head] + column_offset[vertex] - origin
    return max(vertex.x + vertex.width / 2 for vertex in column_head) + margin


def _select_vertical_segments(
    rows: list[list[Vertex]], segments: list[EdgeSegment], main_path: set[EdgeSegment]
) -> dict[Vertex, EdgeSegment]:
    """Select at most one incoming segment per vertex to be vertical.

    No two selected segments cross, so the resulting columns can be ordered from left to right.
    """
    position = {vertex: index for row in rows for index, vertex in enumerate(row)}
    pairs_by_rank: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    vertical_segments = {}

    def get_priority(segment: EdgeSegment) -> tuple[bool, int, float]:
        box_count = bool(segment.upper.width) + bool(segment.lower.width)
        return segment not in main_path, (0, 2, 1)[box_count], abs(segment.upper.x - segment.lower.x)

    for segment in sorted(segments, key=get_priority):
        pair, selected_pairs = (position[segment.upper], position[segment.lower]), pairs_by_rank[segment.upper.rank]
        index = bisect(selected_pairs, pair)
        adjacent_pairs = [*selected_pairs[max(index - 1, 0) : index], pair, *selected_pairs[index : index + 1]]
        if all(left[0] < right[0] and left[1] < right[1] for left, right in pairwise(adjacent_pairs)):
            selected_pairs.insert(index, pair)
            vertical_segments[segment.lower] = segment
    return vertical_segments


def find_main_path(segments: list[EdgeSegment]) -> set[EdgeSegment]:
    """Return the segments of the path with the greatest total box height."""
    path_length: dict[Vertex, float] = {}
    incoming: dict[Vertex, list[EdgeSegment]] = {}
    for segment in sorted(segments, key=lambda segment: segment.upper.rank):
        new_length = (
            path_length.get(segment.upper, segment.upper.height or _PORT_WEIGHT)
            + segment.lower.height
            + segment.main_path_bonus
            + 1
        )
        if new_length > path_length.get(segment.lower, 0):
            path_length[segment.lower], incoming[segment.lower] = new_length, [segment]
        elif new_length == path_length[segment.lower]:
            incoming[segment.lower].append(segment)
    path, non_sinks = set(), {segment.upper for segment in segments}
    sinks = [vertex for vertex in path_length if vertex not in non_sinks]
    end = max(sinks, key=lambda vertex: path_length[vertex] + (0 if vertex.height else _PORT_WEIGHT), default=None)
    while end in incoming:
        # Of three or more equal branches, such as a row of inputs, the middle one keeps the path centered.
        branches = incoming[end]
        segment = (
            sorted(branches, key=lambda branch: branch.upper.x)[len(branches) // 2] if branches[2:] else branches[0]
        )
        path.add(segment)
        end = segment.upper
    return path
