"""Left-to-right order of a split's outputs, which crossing minimization alone would permute."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations, pairwise
from statistics import fmean

from stridescope_inspector.graph_layout.coordinates import Vertex


def apply_port_order(rows: list[list[Vertex]], chains: Iterable[list[Vertex]], sequences: list[list[Vertex]]) -> None:
    """Reorder `rows`, and permute the approximate x coordinates within each.

    Args:
        rows: The vertices of each rank, from left to right.
        chains: The vertices of each edge, from the top down.
        sequences: Each lists distinct vertices of one row, in their required order.
    """
    pairs = [pair for sequence in sequences for pair in combinations(sequence, 2)]
    if 2 * sum(left.x > right.x for left, right in pairs) > len(pairs):
        # A mirror image has no more crossings.
        for row in rows:
            row.reverse()
            for vertex in row:
                vertex.x = -vertex.x
    if all(left.x < right.x for left, right in pairs):
        return
    predecessors, sequences_by_rank = defaultdict(list), defaultdict(list)
    for upper, lower in (pair for chain in chains for pair in pairwise(chain)):
        predecessors[lower].append(upper)
    for sequence in sequences:
        sequences_by_rank[sequence[0].rank].append(sequence)
    moved: set[Vertex] = set()
    for row in filter(None, rows):
        previous_row, xs = list(row), [vertex.x for vertex in row]
        if any(upper in moved for vertex in row for upper in predecessors[vertex]):
            connected = [vertex for vertex in row if predecessors[vertex]]
            _permute_vertices(row, sorted(connected, key=lambda lower: fmean(v.x for v in predecessors[lower])))
        for sequence in sequences_by_rank[row[0].rank]:
            _permute_vertices(row, sequence)
        moved = {vertex for vertex, previous in zip(row, previous_row, strict=True) if vertex is not previous}
        for vertex, x in zip(row, xs, strict=True):
            vertex.x = x


def _permute_vertices(row: list[Vertex], sequence: list[Vertex]) -> None:
    """Put the vertices of `sequence` into the slots that they occupy in `row`, in the order of `sequence`."""
    members, replacements = set(sequence), iter(sequence)
    row[:] = [next(replacements) if vertex in members else vertex for vertex in row]
