"""The layout process: it lays out a given folding, or searches for the overview that fits a viewport."""

import heapq

from stridescope.messages import ProgressGenerator, ResultMessage
from stridescope_inspector.graph_layout.columns import wrap_into_columns
from stridescope_inspector.graph_layout.folding import MAX_VISIBLE_TERMINAL_COUNT, expand_all, list_ancestors
from stridescope_inspector.graph_layout.grouping import GroupedGraph
from stridescope_inspector.graph_layout.hierarchy import lay_out_graph
from stridescope_inspector.graph_layout.records import (
    READABLE_SCALE,
    Folding,
    GraphLayout,
    GraphOutline,
    LayoutRequest,
    Size,
    compute_fit_scale,
)

_MAX_UNFOLDED_NODE_COUNT = 30
_MAX_CARD_COUNT = 18
_MAX_TRIAL_COUNT = 24
_MAX_COMPACT_BOX_COUNT = 40
_MIN_EXPANDED_FRACTION = 0.25
"""The overview expands a group without blocks only if it has this share of the nodes."""


class LayoutService:
    def handle_request(self, request: LayoutRequest) -> ProgressGenerator[ResultMessage[GraphLayout]]:
        yield from ()  # A layout reports no progress.
        return request.create_result(compute_layout(request.outline, request.folding, request.viewport))


def compute_layout(outline: GraphOutline, folding: Folding | None = None, viewport: Size | None = None) -> GraphLayout:
    """Lay out a graph from top to bottom.

    Args:
        outline: The graph's topology and groups.
        folding: The groups to expand. None selects the overview or, without a viewport, expands every group.
        viewport: If set, a tall graph is wrapped into columns to fit this size.

    Returns:
        The rectangle of every box and the route of every edge, in scene coordinates.
    """
    graph = GroupedGraph(outline)
    if viewport is None:
        return lay_out_graph(graph, folding or expand_all(outline.groups))
    if folding is None:
        return _find_overview(graph, viewport)
    return _fit_viewport(graph, folding, viewport)


def _fit_viewport(graph: GroupedGraph, folding: Folding, viewport: Size) -> GraphLayout:
    layout = wrap_into_columns(lay_out_graph(graph, folding), viewport)
    scale = compute_fit_scale(layout["size"], viewport)
    if scale >= READABLE_SCALE or len(layout["kinds"]) > _MAX_COMPACT_BOX_COUNT:
        return layout
    compact_layout = wrap_into_columns(lay_out_graph(graph, folding, is_compact=True), viewport)
    return compact_layout if compute_fit_scale(compact_layout["size"], viewport) > scale else layout


def _find_overview(graph: GroupedGraph, viewport: Size) -> GraphLayout:
    """Expand groups, largest first, for as long as the whole graph stays readable in `viewport`."""
    groups = graph.outline.groups

    def try_folding(folding: Folding) -> tuple[GraphLayout, float]:
        layout = _fit_viewport(graph, folding, viewport)
        return layout, compute_fit_scale(layout["size"], viewport)

    if len(graph.order) <= _MAX_UNFOLDED_NODE_COUNT:
        layout, scale = try_folding(expand_all(groups))
        if scale >= READABLE_SCALE:
            return layout
    blocks = [index for index, group in enumerate(groups) if group.kind == "block"]
    block_ancestors = {ancestor for index in blocks for ancestor in list_ancestors(groups, index)}
    queue: list[tuple[bool, bool, int, int]] = []

    def enqueue_children(parent: int) -> None:
        for index in groups[parent].children:
            group, (start, stop) = groups[index], graph.get_bounds(index)
            is_structural = index in block_ancestors or group.kind == "terminals"
            is_terminal_row = group.kind == "terminals" and stop - start <= MAX_VISIBLE_TERMINAL_COUNT
            is_large = stop - start >= _MIN_EXPANDED_FRACTION * len(graph.order)
            has_named_groups = group.kind == "section" and any(groups[child].label for child in group.children)
            if group.kind != "block" and (is_structural or is_large or has_named_groups):
                heapq.heappush(queue, (not is_terminal_row, not is_structural, start - stop, index))

    best_layout, best_scale = try_folding(Folding())
    enqueue_children(0)
    for _ in range(_MAX_TRIAL_COUNT):
        if not queue:
            break
        *_, index = heapq.heappop(queue)
        folding = Folding(best_layout["folding"].expanded | {index})
        if len(graph.build_box_tree(folding).children) > _MAX_CARD_COUNT:
            continue
        layout, scale = try_folding(folding)
        if scale >= min(READABLE_SCALE, best_scale):
            best_layout, best_scale = layout, scale
            enqueue_children(index)
    return best_layout
