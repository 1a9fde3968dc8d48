"""The searches that blame and reduction use on every engine. Each takes the trial that it repeats as a function."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping

from stridescope.ir.graph import Node
from stridescope.messages import ProgressGenerator

_SHRINK_TIMEOUT_SECONDS = 30


def find_first_faulty(
    suspect_count: int, is_correct_with: Callable[[int], ProgressGenerator[bool]]
) -> ProgressGenerator[int | None]:
    """Return the index of the first suspect with which the model fails, or None if it fails with none of them.

    `is_correct_with(count)` applies the first `count` suspects. The model is known to fail with all of them.
    """
    good, bad = 0, suspect_count
    if not suspect_count or not (yield from is_correct_with(0)):
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        if (yield from is_correct_with(middle)):
            good = middle
        else:
            bad = middle
    return good


def iterate_neighborhoods(nodes: Mapping[str, Node], center_ids: Collection[str]) -> Iterator[list[str]]:
    """Yield the ids of `nodes` within a distance of 0, 1, 2, 4 and so on from `center_ids`, and then all of them."""
    import networkx as nx  # No other debugger operation needs it.

    adjacency: nx.Graph[str] = nx.Graph(
        (member_id, source) for member_id in nodes for source in nodes[member_id].inputs if source in nodes
    )
    adjacency.add_nodes_from(nodes)
    start_ids = nodes.keys() & center_ids
    distances = nx.multi_source_dijkstra_path_length(adjacency, start_ids) if start_ids else {}
    radius = 0
    while radius < max(distances.values(), default=0):
        yield [member_id for member_id in nodes if distances.get(member_id, len(nodes)) <= radius]
        radius = 2 * radius or 1
    yield list(nodes)


def shrink_members[Failure](
    member_ids: list[str], failure: Failure, find_failure: Callable[[list[str]], ProgressGenerator[Failure | None]]
) -> ProgressGenerator[tuple[list[str], Failure]]:
    """Remove ever smaller chunks of `member_ids` while the rest still fails. Return the rest, and its failure."""
    deadline, chunk_size = time.monotonic() + _SHRINK_TIMEOUT_SECONDS, len(member_ids)
    while chunk_size > 1:
        chunk_size = (chunk_size + 1) // 2
        for start in reversed(range(0, len(member_ids), chunk_size)):
            remaining_ids = member_ids[:start] + member_ids[start + chunk_size :]
            if not remaining_ids or time.monotonic() >= deadline:
                continue
            if smaller := (yield from find_failure(remaining_ids)):
                member_ids, failure = remaining_ids, smaller
    return member_ids, failure
