"""Transitions between foldings of a list of groups."""

import heapq
from collections.abc import Iterable, Sequence

from stridescope_inspector.graph_layout.records import Folding, Group

MAX_OPEN_NODE_COUNT = 250
"""A group of up to this many source nodes opens completely, and a larger one by one level."""
MAX_VISIBLE_TERMINAL_COUNT = 3
"""Up to this many inputs, or outputs, are folded only if nothing else makes the graph fit."""
_OPEN_CARD_COUNT = 12


def expand_all(groups: Sequence[Group]) -> Folding:
    indices = range(len(groups))
    return Folding(frozenset(indices), frozenset(i for i in indices if groups[i].kind in ("scope", "instance")))


def collapse_all(groups: Sequence[Group]) -> Folding:
    rows = [index for index in groups[0].children if groups[index].kind == "terminals"]
    short_rows = [index for index in rows if groups[index].stop - groups[index].start <= MAX_VISIBLE_TERMINAL_COUNT]
    return Folding(frozenset([*short_rows, *_list_top_sections(groups, 0)]))


def collapse_group(folding: Folding, index: int) -> Folding:
    return Folding(folding.expanded - {index}, folding.framed - {index})


def expand_group(groups: Sequence[Group], folding: Folding, index: int) -> Folding:
    """Expand group `index` and its ancestors. Blocks inside it stay folded."""
    group, ancestors = groups[index], list_ancestors(groups, index)
    expanded = set(folding.expanded)
    for instance in (other for other in (index, *ancestors) if groups[other].kind == "instance"):
        # Opening an instance closes the previous one, unless several are open.
        if len(open_siblings := expanded.intersection(groups[groups[instance].parent].children)) == 1:
            expanded -= open_siblings
    is_small = group.stop - group.start <= MAX_OPEN_NODE_COUNT
    opened = _list_subtree(groups, index) if is_small else _list_top_sections(groups, index)
    new_ancestors = [ancestor for ancestor in ancestors if ancestor not in expanded]
    framed = [other for other in (*opened, *new_ancestors) if groups[other].kind in ("scope", "instance")]
    return Folding(frozenset(expanded.union(opened, ancestors)), folding.framed.union(framed, [index]))


def list_ancestors(groups: Sequence[Group], index: int) -> list[int]:
    ancestors = []
    while (index := groups[index].parent) >= 0:
        ancestors.append(index)
    return ancestors


def _list_subtree(groups: Sequence[Group], index: int) -> list[int]:
    children: Iterable[int] = () if groups[index].kind == "block" else groups[index].children
    return [index, *(descendant for child in children for descendant in _list_subtree(groups, child))]


def _list_top_sections(groups: Sequence[Group], index: int) -> list[int]:
    """Return `index` and the sections to expand, largest first, so that about a dozen groups are visible."""
    expanded, queue, card_count = [], [(0, index)], 1
    while queue and card_count < _OPEN_CARD_COUNT:
        _, parent = heapq.heappop(queue)
        expanded.append(parent)
        card_count += len(groups[parent].children) - 1
        for child in groups[parent].children:
            if groups[child].kind == "section" and groups[child].children:
                heapq.heappush(queue, (groups[child].start - groups[child].stop, child))
    return expanded
