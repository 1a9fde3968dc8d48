"""Wrapping of a tall layout into columns, as text is, so that the whole of it fits a wide viewport."""

from array import array
from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import ceil, inf, sqrt
from typing import NamedTuple

from stridescope_inspector.graph_layout.records import HEADER_HEIGHT, GraphLayout, Size, compute_fit_scale

type Point = tuple[float, float]

_PREFERRED_SCALE = 0.92
"""A layout that fits at this scale gets no further column."""
_MIN_GAP_HEIGHT = 8
_LANE_GAP = 7.0
_GUTTER = 14.0


class _Crossing(NamedTuple):
    """A value that continues in the next column."""

    x: float
    producer: int
    port: int


class _Column(NamedTuple):
    """The part of the layout between two cuts."""

    top: float
    bottom: float
    left: float
    right: float
    crossings: list[_Crossing]
    """At its bottom, from right to left, which is the order of their lanes."""


def wrap_into_columns(layout: GraphLayout, viewport: Size) -> GraphLayout:
    """Return `layout` in the number of columns that fits `viewport` at the largest scale."""
    width, height = layout["size"]
    best_scale, best_columns = compute_fit_scale(layout["size"], viewport), None
    estimate = ceil(sqrt(height / max(width, 1) * viewport[0] / max(viewport[1], 1)))
    gaps = _find_gaps(layout) if best_scale < _PREFERRED_SCALE else []
    for count in range(max(estimate - 2, 2), estimate + 3) if gaps else ():
        if len(columns := _measure_columns(layout, _choose_cuts(gaps, height, count))) > 1:
            scale = compute_fit_scale(_compute_offsets(columns)[1], viewport)
            if best_scale < _PREFERRED_SCALE and scale > 1.03 * best_scale:
                best_scale, best_columns = scale, columns
    return _arrange_columns(layout, best_columns) if best_columns else layout


def _iterate_rects(layout: GraphLayout) -> Iterator[tuple[float, float, float, float]]:
    boxes = layout["boxes"]
    return zip(boxes[::4], boxes[1::4], boxes[2::4], boxes[3::4], strict=True)


def _find_gaps(layout: GraphLayout) -> list[float]:
    """Return the y coordinates, in ascending order, at which a cut crosses no card and no frame's header or margin."""
    spans = []
    for kind, (_, top, _, bottom) in zip(layout["kinds"], _iterate_rects(layout), strict=True):
        is_frame = kind == "frame"
        spans += [(top, top + 2 * HEADER_HEIGHT), (bottom - HEADER_HEIGHT, bottom)] if is_frame else [(top, bottom)]
    gaps, end = [], inf
    for top, bottom in sorted(spans):
        if top - end >= _MIN_GAP_HEIGHT:
            gaps.append((top + end) / 2)
        end = bottom if end == inf else max(end, bottom)
    return gaps


def _choose_cuts(gaps: list[float], height: float, column_count: int) -> list[float]:
    """Return the cuts that minimize the height of the tallest of at most `column_count` columns."""

    def cut_greedily(max_height: float) -> list[float]:
        cuts = [0.0]
        while height - cuts[-1] > max_height and len(cuts) <= column_count:
            index = bisect(gaps, cuts[-1] + max_height)
            cuts.append(gaps[index - 1] if index else 0)
        return cuts

    max_height = bisect_left(range(ceil(height) + 1), True, key=lambda limit: len(cut_greedily(limit)) <= column_count)
    return [*cut_greedily(max_height), height]


def _iterate_crossings(route: "array[float]", cuts: list[float]) -> Iterator[tuple[int, int, float]]:
    """Yield the segment index, the cut index and the x coordinate wherever `route` crosses a cut."""
    xs, ys = route[::2], route[1::2]
    for cut in range(bisect(cuts, ys[0]), bisect_left(cuts, ys[-1])):
        segment = bisect(ys, cuts[cut]) - 1
        yield segment, cut, xs[segment]


def _measure_columns(layout: GraphLayout, cuts: list[float]) -> list[_Column]:
    xs: list[list[float]] = [[] for _ in cuts[1:]]
    crossings: list[set[_Crossing]] = [set() for _ in cuts[1:]]
    for left, top, right, bottom in _iterate_rects(layout):
        for column in range(bisect(cuts, top) - 1, bisect_left(cuts, bottom)):
            xs[column] += left, right
    for edge, route in enumerate(layout["routes"]):
        for x, y in zip(route[::2], route[1::2], strict=True):
            xs[bisect(cuts, y, hi=len(xs)) - 1].append(x)
        for _, cut, x in _iterate_crossings(route, cuts):
            crossings[cut - 1].add(_Crossing(x, *layout["edges"][4 * edge + 2 : 4 * edge + 4]))
    return [
        _Column(top, bottom, min(column_xs), max(column_xs), sorted(column_crossings, reverse=True))
        for (top, bottom), column_xs, column_crossings in zip(pairwise(cuts), xs, crossings, strict=True)
    ]


def _compute_offsets(columns: list[_Column]) -> tuple[list[Point], Size]:
    """Return the translation of each column, and the total size."""
    top = _LANE_GAP * (max(len(column.crossings) for column in columns) - 1)
    offsets, x, height = [], 0.0, 0.0
    for column in columns:
        offsets.append((x - column.left, max(top, 0) - column.top))
        lanes_width = _LANE_GAP * max(len(column.crossings) - 1, 0)
        x += column.right - column.left + lanes_width + 2 * _GUTTER
        height = max(height, column.bottom + offsets[-1][1] + lanes_width)
    return offsets, (x - 2 * _GUTTER, height)


def _arrange_columns(layout: GraphLayout, columns: list[_Column]) -> GraphLayout:
    cuts = [*(column.top for column in columns), columns[-1].bottom]
    offsets, size = _compute_offsets(columns)
    boxes: array[float] = array("d")
    sources: list[int] = []
    new_indices = {}
    for box, (left, top, right, bottom) in enumerate(_iterate_rects(layout)):
        new_indices[box] = len(sources)
        # A frame that spans a cut has a box in each of its columns.
        for column in range(bisect(cuts, top) - 1, bisect_left(cuts, bottom)):
            x, y = offsets[column]
            sources.append(box)
            boxes.extend((left + x, max(top, cuts[column]) + y, right + x, min(bottom, cuts[column + 1]) + y))
    edges = array("q", layout["edges"])
    for end in (0, 1):
        edges[end::4] = array("q", map(new_indices.__getitem__, edges[end::4]))
    return layout | {
        "size": size,
        "kinds": tuple(layout["kinds"][box] for box in sources),
        "nodes": tuple(layout["nodes"][box] for box in sources),
        "groups": {index: layout["groups"][box] for index, box in enumerate(sources) if box in layout["groups"]},
        "continued_frames": frozenset(index for index, box in enumerate(sources) if new_indices[box] != index),
        "consumer_counts": {new_indices[box]: count for box, count in layout["consumer_counts"].items()},
        "boxes": boxes,
        "edges": edges,
        "routes": [_wrap_route(layout, edge, columns, cuts, offsets) for edge in range(len(layout["routes"]))],
    }


def _wrap_route(
    layout: GraphLayout, edge: int, columns: list[_Column], cuts: list[float], offsets: list[Point]
) -> "array[float]":
    """At each cut, the route runs under its column, up the gutter, and over the next column."""
    route = layout["routes"][edge]
    detours: defaultdict[int, list[float]] = defaultdict(list)
    for segment, cut, x in _iterate_crossings(route, cuts):
        column, (offset_x, offset_y), (next_x, next_y) = columns[cut - 1], offsets[cut - 1], offsets[cut]
        lane = column.crossings.index(_Crossing(x, *layout["edges"][4 * edge + 2 : 4 * edge + 4]))
        gutter_x = column.right + offset_x + _GUTTER + _LANE_GAP * lane
        bottom = cuts[cut] + offset_y + _LANE_GAP * lane
        top = cuts[cut] + next_y - _LANE_GAP * (len(column.crossings) - 1 - lane)
        entry_x = route[2 * segment + 2] + next_x
        detours[segment] += x + offset_x, bottom, gutter_x, bottom, gutter_x, top, entry_x, top
    wrapped_route = array("d")
    for index, (x, y) in enumerate(zip(route[::2], route[1::2], strict=True)):
        offset_x, offset_y = offsets[bisect(cuts, y, hi=len(columns)) - 1]
        wrapped_route.extend((x + offset_x, y + offset_y, *detours[index]))
    return wrapped_route
