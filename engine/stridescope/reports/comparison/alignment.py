"""Two plans aligned by source node. A row is the smallest set of source nodes that neither plan fuses with others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from stridescope.reports import formatting
from stridescope.reports.comparison.matching import NodesById
from stridescope.reports.comparison.source_keys import KeysByNode, SourceKeys
from stridescope.reports.layout import ReportNode, is_constant
from stridescope.reports.totals import sum_known


class AlignedNode(TypedDict):
    id: str
    op: str
    source_ops: list[str]
    """The ops of the source nodes that it computes; empty if they are not known."""
    formats: list[str | None]
    dtypes: list[str | None]
    copies: bool | None
    time_us: float | None


class AlignedSide(TypedDict):
    nodes: list[AlignedNode]
    copy_count: int | None
    time_us: float | None
    """0 if a timed plan launches nothing for the row."""
    spread_us: float | None
    """The sum of the nodes' interquartile ranges."""


class AlignedRow(TypedDict):
    name: str
    sources: list[str]
    """The names of the source nodes. Empty for a node that is mapped to none."""
    a: AlignedSide
    b: AlignedSide
    difference_us: float | None


class AlignedPlan(NamedTuple):
    nodes: Mapping[str, ReportNode]
    translate_format_name: Callable[[str], str] = str


def align_plans(a: AlignedPlan, b: AlignedPlan, keys: SourceKeys) -> list[AlignedRow]:
    """Return the rows, largest difference first. Each node with a time is in exactly one, so the times add up."""
    constant_keys = _find_constant_keys(keys.nodes)
    side_keys = [_select_linking_keys(keys_by_node, keys.nodes, constant_keys) for keys_by_node in (keys.a, keys.b)]
    roots = _merge_key_sets(node_keys for keys_by_node in side_keys for node_keys in keys_by_node.values())
    groups: defaultdict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, keys_by_node in enumerate(side_keys):
        for node_id, node_keys in keys_by_node.items():
            groups[roots[node_keys[0]] if node_keys else (side, node_id)][side].append(node_id)
    source_indices = {key: index for index, key in enumerate(keys.nodes)}
    sides = [
        _SideSummarizer(plan, keys_by_node, keys.nodes, source_indices)
        for plan, keys_by_node in zip((a, b), side_keys, strict=True)
    ]
    rows = []
    for group in groups.values():
        nodes = [plan.nodes[node_id] for plan, node_ids in zip((a, b), group, strict=True) for node_id in node_ids]
        if all(node["category"] in ("io", "shape") and not node["time_us"] for node in nodes):
            continue
        row_keys = {
            key: None for side, node_ids in enumerate(group) for node_id in node_ids for key in side_keys[side][node_id]
        }
        sorted_keys = sorted(row_keys, key=lambda key: source_indices.get(key, 0))
        sources = [formatting.get_layer_name(keys.nodes[key]) if keys.nodes else key for key in sorted_keys]
        a_side, b_side = (side.summarize_nodes(node_ids) for side, node_ids in zip(sides, group, strict=True))
        a_us, b_us = a_side["time_us"], b_side["time_us"]
        rows.append(
            AlignedRow(
                name=_choose_name(nodes, sources),
                sources=sources,
                a=a_side,
                b=b_side,
                difference_us=None if a_us is None or b_us is None else b_us - a_us,
            )
        )
    return sorted(rows, key=_rank_row, reverse=True)


def _find_constant_keys(source_nodes: NodesById) -> set[str]:
    constant_keys: set[str] = set()
    for key, node in source_nodes.items():
        if is_constant(node) or (node["inputs"] and constant_keys.issuperset(node["inputs"])):
            constant_keys.add(key)
    return constant_keys


def _select_linking_keys(
    keys_by_node: KeysByNode, source_nodes: NodesById, constant_keys: Collection[str]
) -> KeysByNode:
    """Drop the keys that would merge unrelated rows: shared weights, and a mask that each attention node absorbed."""
    keys_by_node = {
        node_id: [key for key in node_keys if key not in constant_keys] or node_keys
        for node_id, node_keys in keys_by_node.items()
    }
    # A reorder repeats its producer's keys, so equal sets count once.
    key_sets = set(map(frozenset, keys_by_node.values()))
    set_counts = Counter(key for key_set in key_sets for key in key_set)
    distinct_sets = {key_set for key_set in key_sets if any(set_counts[key] == 1 for key in key_set)}
    owners = _find_owners(distinct_sets, source_nodes)
    selected_keys = {}
    for node_id, node_keys in keys_by_node.items():
        key_set = frozenset(node_keys)
        is_distinct = key_set in distinct_sets
        selected_keys[node_id] = [key for key in node_keys if not is_distinct or owners[key] == {key_set}]
    return selected_keys


def _find_owners(key_sets: Iterable[frozenset[str]], source_nodes: NodesById) -> Mapping[str, set[frozenset[str]]]:
    """Return the sets that each key belongs to. Of several that contain it, those are the ones that read its result."""
    claimants: defaultdict[str, set[frozenset[str]]] = defaultdict(set)
    for key_set in key_sets:
        for key in key_set:
            claimants[key].add(key_set)
    owners = {key: sets if len(sets) == 1 else set() for key, sets in claimants.items()}
    for key in filter(owners.__contains__, reversed(list(source_nodes))):
        for input_key in filter(owners.__contains__, source_nodes[key]["inputs"]):
            owners[input_key] |= owners[key] & claimants[input_key]
    return owners


def _merge_key_sets(key_sets: Iterable[Sequence[str]]) -> Mapping[str, str]:
    """Return one representative for all keys that are connected through the sets."""
    from networkx.utils import UnionFind  # A comparison within one engine does not need networkx.

    components: UnionFind[str] = UnionFind()
    for key_set in key_sets:
        components.union(*key_set)
    return {key: components[key] for key in list(components)}


def _choose_name(nodes: Sequence[ReportNode], sources: Sequence[str]) -> str:
    """Return the name of the source node that the slowest node is named after."""
    source_names = set(sources)
    named_nodes = [node for node in nodes if node["name"] in source_names]
    if not named_nodes and sources:
        return sources[0]
    return formatting.get_layer_name(max(named_nodes or nodes, key=lambda node: node["time_us"] or 0))


def _rank_row(row: AlignedRow) -> tuple[float, int, float]:
    a, b = row["a"], row["b"]
    copy_difference = abs((a["copy_count"] or 0) - (b["copy_count"] or 0))
    return abs(row["difference_us"] or 0), copy_difference, a["time_us"] or b["time_us"] or 0


class _SideSummarizer:
    def __init__(
        self, plan: AlignedPlan, keys_by_node: KeysByNode, source_nodes: NodesById, source_indices: Mapping[str, int]
    ) -> None:
        self._plan, self._keys_by_node = plan, keys_by_node
        self._source_nodes, self._source_indices = source_nodes, source_indices
        self._is_timed = any(node["time_us"] is not None for node in plan.nodes.values())

    def summarize_nodes(self, node_ids: Sequence[str]) -> AlignedSide:
        nodes = [self._plan.nodes[node_id] for node_id in node_ids]
        entries = list(map(self._describe_node, nodes))
        copy_flags = [entry["copies"] for entry in entries]
        time_us = sum_known(node["time_us"] for node in nodes)
        if time_us is None and self._is_timed and not any(node["launches"] for node in nodes):
            time_us = 0.0
        return AlignedSide(
            nodes=entries,
            copy_count=None if None in copy_flags else copy_flags.count(True),
            time_us=time_us,
            spread_us=sum_known(node["spread_us"] for node in nodes),
        )

    def _describe_node(self, node: ReportNode) -> AlignedNode:
        is_unknown = formatting.get_effective_verdict(node["in_place"]) == "unknown"
        keys = (
            sorted(self._keys_by_node[node["id"]], key=self._source_indices.__getitem__) if self._source_nodes else []
        )
        if node["category"] == "movement":
            # A reorder has its producer's source nodes, but computes none of them.
            keys = [key for key in keys if self._source_nodes[key]["category"] == "movement"]
        names = [tensor["format"] for tensor in node["outputs"]]
        return AlignedNode(
            id=node["id"],
            op=node["op"] if self._source_nodes else formatting.format_op(node),
            source_ops=[self._source_nodes[key]["op"] for key in keys],
            formats=[name and self._plan.translate_format_name(name) for name in names],
            dtypes=[tensor["dtype"] for tensor in node["outputs"]],
            copies=None if is_unknown and not node["copies"] else node["copies"],
            time_us=node["time_us"],
        )
