"""Matching the nodes of two graphs, independently of their names and order.

Nodes with identical ancestry are paired first. From those and from the outputs, a best-first search extends the pairs
toward the inputs, skipping nodes that only one graph has. Names break ties, and pair the nodes that it does not reach.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import count, product, zip_longest

from stridescope.document import NodeRecord
from stridescope.reports import formatting
from stridescope.reports.layout import get_input_ports, is_constant, strip_weight_values

type NodesById = Mapping[str, NodeRecord]

_SIGNATURE_DEPTH = 5
"""The number of ancestor levels over which the inputs of two nodes are compared."""
_MAX_ANCESTOR_COUNT = 12
_MAX_DRIFT = 8

# The costs of a candidate pair. An op mismatch costs less than skipping a node, so that an edit is not reported as a
# removal and an insertion.
_ATTRIBUTE_MISMATCH_COST = 0.3
_OP_MISMATCH_COST = 0.9
_INPUT_MISMATCH_COST = 1.4
_INPUT_INDEX_MISMATCH_COST = 0.2
_FIRST_SKIP_COST = 1
_EXTRA_SKIP_COST = 0.15
_NAME_ONLY_COST = 1.2
_SAME_NAME_COST = -0.05
_DRIFT_COST = 0.3
"""Per level by which the two nodes' depths diverge, as they do when a match is off by one repeated block."""
_REJECTION_COST = _OP_MISMATCH_COST + _INPUT_MISMATCH_COST - 0.01


def format_weights(node: NodeRecord, nodes: NodesById) -> str:
    """Describe the node's constant inputs, which are compared as part of their consumer."""
    constants = (nodes[node_id] for node_id in node["inputs"] if node_id in nodes and is_constant(nodes[node_id]))
    return ", ".join(formatting.format_constant(strip_weight_values(constant)) for constant in constants)


def get_activation_producers(node: NodeRecord, nodes: NodesById) -> list[tuple[str, int]]:
    return [
        (node_id, port)
        for node_id, port in get_input_ports(node)
        if node_id in nodes and not is_constant(nodes[node_id])
    ]


def group_ids(node_ids: Iterable[str], get_key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for node_id in node_ids:
        groups[get_key(node_id)].append(node_id)
    return groups


class _GraphSignatures:
    """Structural hashes of the non-constant nodes of one graph."""

    def __init__(self, nodes: NodesById) -> None:
        self.nodes = {node_id: node for node_id, node in nodes.items() if not is_constant(node)}
        self.producer_ids: dict[str, list[str]] = {}
        self.local_hashes: dict[str, int] = {}
        for node_id, node in self.nodes.items():
            producers = get_activation_producers(node, nodes)
            self.producer_ids[node_id] = [producer_id for producer_id, _ in producers]
            ports = (port for _, port in producers)
            weights = format_weights(node, nodes)
            self.local_hashes[node_id] = hash((node["op"], *node["attributes"].items(), weights, *ports))
        self.hashes_by_depth = [self.local_hashes]
        for _ in range(_SIGNATURE_DEPTH - 1):
            self.hashes_by_depth.append(
                {node_id: self._hash_node(node_id, self.hashes_by_depth[-1]) for node_id in self.nodes}
            )
        self.ancestry_hashes: dict[str, int] = {}
        self.levels: dict[str, int] = {}
        for node_id in self.nodes:
            self.levels[node_id] = 1 + max(
                (self.levels.get(source, 0) for source in self.producer_ids[node_id]), default=0
            )
            self.ancestry_hashes[node_id] = self._hash_node(node_id, self.ancestry_hashes)

    def _hash_node(self, node_id: str, producer_hashes: Mapping[str, int]) -> int:
        return hash((self.local_hashes[node_id], *map(producer_hashes.get, self.producer_ids[node_id])))

    def find_ancestors(self, node_id: str) -> Iterator[tuple[str, float]]:
        """Return the nearest ancestors, each with the cost of skipping to it."""
        ancestors = [(node_id, 0)]
        for source, distance in ancestors:
            ancestors += [
                (producer_id, distance + 1)
                for producer_id in self.producer_ids[source][: _MAX_ANCESTOR_COUNT - len(ancestors)]
            ]
        return ((source, _FIRST_SKIP_COST + _EXTRA_SKIP_COST * (distance - 1)) for source, distance in ancestors[1:])


class _GraphMatcher:
    def __init__(self, a: NodesById, b: NodesById) -> None:
        self.a, self.b = _GraphSignatures(a), _GraphSignatures(b)
        self.pairs: dict[str, str] = {}
        self._paired_b_ids: set[str] = set()
        self._candidates: list[tuple[float, int, str, str]] = []
        self._sequence_numbers = count()

    def find_equal_pairs(
        self, get_key: Callable[[_GraphSignatures, str], Hashable], requires_unique: bool
    ) -> list[tuple[str, str]]:
        """Return the pairs of unpaired nodes that have equal keys. A key of None matches nothing."""
        a_groups = group_ids(
            (node_id for node_id in self.a.nodes if node_id not in self.pairs), lambda node_id: get_key(self.a, node_id)
        )
        b_groups = group_ids(
            (node_id for node_id in self.b.nodes if node_id not in self._paired_b_ids),
            lambda node_id: get_key(self.b, node_id),
        )
        return [
            pair
            for group_key, a_ids in a_groups.items()
            if group_key is not None and (not requires_unique or len(a_ids) == len(b_groups.get(group_key, ())) == 1)
            for pair in zip(a_ids, b_groups.get(group_key, ()), strict=False)
        ]

    def accept_pairs(self, pairs: list[tuple[str, str]]) -> None:
        self.pairs.update(pairs)
        self._paired_b_ids.update(b_id for _, b_id in pairs)
        for a_id, b_id in pairs:
            self._add_producer_candidates(
                self.a.producer_ids[a_id], self.b.producer_ids[b_id], self._compute_drift(a_id, b_id)
            )

    def _compute_drift(self, a_id: str, b_id: str) -> int:
        return abs(self.a.levels[a_id] - self.b.levels[b_id])

    def _add_producer_candidates(self, a_ids: list[str], b_ids: list[str], drift: int) -> None:
        input_pairs = (
            zip(enumerate(a_ids), enumerate(b_ids), strict=True)
            if len(a_ids) == len(b_ids) > 3
            else product(enumerate(a_ids), enumerate(b_ids))
        )
        for (a_index, a_id), (b_index, b_id) in input_pairs:
            if a_index == b_index or self.a.nodes[a_id]["op"] == self.b.nodes[b_id]["op"]:
                self.add_candidate(a_id, b_id, 0 if a_index == b_index else _INPUT_INDEX_MISMATCH_COST, drift)
            if a_index == b_index and self.a.hashes_by_depth[-1][a_id] != self.b.hashes_by_depth[-1][b_id]:
                for source, cost in self.a.find_ancestors(a_id):
                    self.add_candidate(source, b_id, cost, drift)
                for source, cost in self.b.find_ancestors(b_id):
                    self.add_candidate(a_id, source, cost, drift)

    def add_candidate(self, a_id: str, b_id: str, cost: float, drift: int = 0) -> None:
        if a_id in self.pairs or b_id in self._paired_b_ids:
            return
        a_node, b_node = self.a.nodes[a_id], self.b.nodes[b_id]
        if a_node["op"] != b_node["op"]:
            if "io" in (a_node["category"], b_node["category"]):
                return
            cost += _OP_MISMATCH_COST + (_ATTRIBUTE_MISMATCH_COST if cost >= _FIRST_SKIP_COST else 0)
        elif self.a.local_hashes[a_id] != self.b.local_hashes[b_id]:
            cost += _ATTRIBUTE_MISMATCH_COST
        producer_pairs = list(zip_longest(self.a.producer_ids[a_id], self.b.producer_ids[b_id]))
        dissimilarity = sum(self._compute_dissimilarity(*pair) for pair in producer_pairs)
        cost += _INPUT_MISMATCH_COST * dissimilarity / max(len(producer_pairs), 1)
        if a_node["name"] == b_node["name"]:
            cost += _SAME_NAME_COST
        if cost < _REJECTION_COST or a_node["op"] == b_node["op"]:
            cost += _DRIFT_COST * min(max(self._compute_drift(a_id, b_id) - drift, -1), _MAX_DRIFT)
            heapq.heappush(self._candidates, (cost, next(self._sequence_numbers), a_id, b_id))

    def _compute_dissimilarity(self, a_id: str | None, b_id: str | None) -> float:
        if a_id is None or b_id is None:
            return 1
        if self.pairs.get(a_id) == b_id:
            return 0
        return 0.5 ** sum(
            a_hashes[a_id] == b_hashes[b_id]
            for a_hashes, b_hashes in zip(self.a.hashes_by_depth, self.b.hashes_by_depth, strict=True)
        )

    def drain_candidates(self) -> None:
        while self._candidates:
            _, _, a_id, b_id = heapq.heappop(self._candidates)
            if a_id not in self.pairs and b_id not in self._paired_b_ids:
                self.accept_pairs([(a_id, b_id)])


def match_by_structure(a: NodesById, b: NodesById) -> dict[str, str]:
    """Return the id of the counterpart in `b` for each node of `a` that has one. Constants are not matched."""

    def get_ancestry_key(side: _GraphSignatures, node_id: str) -> Hashable:
        return side.ancestry_hashes[node_id]

    def get_name_key(side: _GraphSignatures, node_id: str) -> Hashable:
        node = side.nodes[node_id]
        return (node["op"], node["name"]) if node["name"] else None

    def get_io_key(side: _GraphSignatures, node_id: str) -> Hashable:
        node = side.nodes[node_id]
        return node["op"] if node["category"] == "io" else None

    def get_io_name_key(side: _GraphSignatures, node_id: str) -> Hashable:
        return get_name_key(side, node_id) if get_io_key(side, node_id) else None

    def get_output_key(side: _GraphSignatures, node_id: str) -> Hashable:
        return "Output" if get_io_key(side, node_id) == "Output" else None

    matcher = _GraphMatcher(a, b)
    matcher.accept_pairs(matcher.find_equal_pairs(get_ancestry_key, requires_unique=True))
    matcher.accept_pairs(matcher.find_equal_pairs(get_io_name_key, requires_unique=True))
    matcher.accept_pairs(matcher.find_equal_pairs(get_output_key, requires_unique=False))
    for pair in matcher.find_equal_pairs(get_name_key, requires_unique=True):
        matcher.add_candidate(*pair, _NAME_ONLY_COST)
    matcher.drain_candidates()
    # No output depends on the remaining nodes.
    matcher.accept_pairs(matcher.find_equal_pairs(get_ancestry_key, requires_unique=False))
    matcher.accept_pairs(matcher.find_equal_pairs(get_io_key, requires_unique=False))
    return matcher.pairs


def match_by_origin(
    a: NodesById, b: NodesById, a_origins: Mapping[str, list[str]], b_origins: Mapping[str, list[str]]
) -> dict[str, str]:
    """Pair the nodes of two plans. `a_origins` and `b_origins` must identify source ops by the same keys."""
    pairs: dict[str, str] = {}
    paired_b_ids: set[str] = set()

    def get_op_family(node: NodeRecord) -> str:
        # A reorder has its producer's origin, and must not pair with that.
        return node["op"] if node["category"] in ("movement", "io") else ""

    key_functions: tuple[Callable[[NodeRecord, list[str]], Iterable[Hashable]], ...] = (
        lambda node, origin: [(node["op"], frozenset(origin))] if origin else [],
        lambda node, origin: [(node["op"], origin_id) for origin_id in origin],
        lambda node, origin: [(get_op_family(node), origin_id) for origin_id in origin],
    )
    for get_keys in key_functions:
        b_ids_by_key = defaultdict(list)
        for node_id in _sort_by_name(b, b_origins):
            for match_key in get_keys(b[node_id], b_origins[node_id]):
                b_ids_by_key[match_key].append(node_id)
        for node_id in _sort_by_name(a, a_origins):
            candidates = (
                b_id
                for match_key in get_keys(a[node_id], a_origins[node_id])
                for b_id in b_ids_by_key[match_key]
                if b_id not in paired_b_ids
            )
            if node_id not in pairs and (b_id := next(candidates, None)) is not None:
                pairs[node_id] = b_id
                paired_b_ids.add(b_id)
    return pairs


def _sort_by_name(nodes: NodesById, node_ids: Iterable[str]) -> list[str]:
    """The parts of a split are numbered in their ids or names, but may run in any order."""
    return sorted(
        node_ids, key=lambda node_id: (len(nodes[node_id]["name"]), nodes[node_id]["name"], len(node_id), node_id)
    )
