"""Producer-consumer relations and weight sizes. Most passes keep them, so their stages share one `Topology`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import batched, chain
from operator import itemgetter
from typing import NamedTuple

from stridescope.document import NodeRecord, RunRecord, StageRecord, apply_stage
from stridescope.reports.blocks.detection import find_structure_stage
from stridescope.reports.layout import ReportNode, is_constant, merge_run_record
from stridescope_inspector.graph_layout.group_tree import GroupTree
from stridescope_inspector.graph_layout.records import GraphOutline

_NODES_PER_STEP = 1000
_get_connections = itemgetter("inputs", "ports", "scope", "category")


class Weight(NamedTuple):
    node: str
    bytes: int
    dtype: str | None
    """None for a vector or a scalar, whose dtype says little about the layer."""


class Topology:
    def __init__(
        self,
        nodes: Mapping[str, NodeRecord],
        get_tree: Callable[[], GroupTree] | None = None,
        is_tree_stage: bool = False,
    ) -> None:
        """`get_tree` returns the model's groups, which are those of `nodes` if `is_tree_stage`. It may be None."""
        self._nodes, self._get_tree, self._is_tree_stage = nodes, get_tree, is_tree_stage

    @cached_property
    def outline(self) -> GraphOutline:
        if self._get_tree and self._is_tree_stage:
            return self._get_tree().outline
        outline = self._get_tree().build_outline(self._nodes) if self._get_tree else None
        # Another engine may report few of its nodes' origins.
        if not outline or 2 * outline.positions.count(None) > len(outline.ids):
            return GroupTree(self._nodes).outline
        return outline

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        consumers = defaultdict(list)
        for node_id, node in self._nodes.items():
            for producer in dict.fromkeys(node["inputs"]):
                consumers[producer].append(node_id)
        return consumers

    @cached_property
    def categories(self) -> set[str]:
        return set(map(itemgetter("category"), self._nodes.values())) - {"constant"}

    @cached_property
    def indices(self) -> dict[str, int]:
        """Each node's index in execution order."""
        return {node_id: index for index, node_id in enumerate(self._nodes)}

    @cached_property
    def weights_by_reader(self) -> dict[str, list[Weight]]:
        weights = defaultdict(list)
        for node_id, node in self._nodes.items():
            if is_constant(node) and node["outputs"]:
                weight = _describe_weight(node)
                for reader in self.consumers.get(node_id, ()):
                    weights[reader].append(weight)
        return weights

    def find_weights(self, node_ids: Iterable[str]) -> set[Weight]:
        """Return the constants that `node_ids` read."""
        return set(chain.from_iterable(filter(None, map(self.weights_by_reader.get, node_ids))))


def _describe_weight(node: NodeRecord) -> Weight:
    tensor = node["outputs"][0]
    record = tensor.get("quantization")
    dtype = f"u{record['bit_count']}" if record and "packed_shape" in record else tensor["dtype"]
    return Weight(node["id"], tensor["bytes"] or 0, dtype if len(tensor["shape"] or ()) > 1 else None)


def _has_same_topology(node: NodeRecord, previous: NodeRecord) -> bool:
    has_same_weight = not (is_constant(node) and node["outputs"] and previous["outputs"]) or _describe_weight(
        node
    ) == _describe_weight(previous)
    return has_same_weight and _get_connections(node) == _get_connections(previous)


def _load_tree(trees: Mapping[int, GroupTree], index: int, nodes: Mapping[str, NodeRecord]) -> GroupTree:
    return trees.get(index) or GroupTree(nodes)


class StageGraphs:
    """The nodes and the topology after each stage of one document, built on demand. `stages` may still grow."""

    def __init__(
        self,
        stages: list[StageRecord],
        previous: "StageGraphs | None" = None,
        trees: dict[int, GroupTree] | None = None,
    ) -> None:
        """Where `previous` has equal nodes, as it does after a what-if, its groups are reused.

        `trees` has the groups that are already detected, by stage index. It may still grow too.
        """
        self._stages = stages
        self._trees = {} if trees is None else trees
        self._graphs: list[dict[str, NodeRecord]] = []
        self._unmeasured_graphs: dict[int, dict[str, ReportNode]] = {}
        self._measured_graph: tuple[int, RunRecord | None, dict[str, ReportNode]] = 0, None, {}
        self._topologies: list[Topology] = []
        self._tree_getters: dict[int, Callable[[], GroupTree]] = {
            index: get_tree
            for index, get_tree in (previous._tree_getters.items() if previous else ())
            if previous and index < len(stages) and previous.get_nodes(index) == self.get_nodes(index)
        }

    def get_nodes(self, index: int) -> dict[str, NodeRecord]:
        while len(self._graphs) <= index:
            self._graphs.append(apply_stage(self._graphs[-1] if self._graphs else {}, self._stages[len(self._graphs)]))
        return self._graphs[index]

    def get_report_nodes(self, index: int, run_record: RunRecord | None) -> dict[str, ReportNode]:
        """Return the nodes with the measurements of `run_record`, or with empty ones."""
        for _ in self.prepare_report_nodes(index, run_record):
            pass
        return self._measured_graph[2] if run_record else self._unmeasured_graphs[index]

    def has_report_nodes(self, index: int, run_record: RunRecord | None) -> bool:
        if run_record:
            return self._measured_graph[0] == index and self._measured_graph[1] is run_record
        return index in self._unmeasured_graphs

    def prepare_report_nodes(self, index: int, run_record: RunRecord | None) -> Iterator[object]:
        """Build the result of `get_report_nodes`, and yield after each chunk.

        Unmeasured records that have not changed are shared with the nearest cached stage.
        """
        if self.has_report_nodes(index, run_record):
            return
        cached_indices = () if run_record else self._unmeasured_graphs
        nearest = min(cached_indices, key=lambda other: abs(other - index), default=None)
        old_nodes, reused_nodes = (
            ({}, {}) if nearest is None else (self.get_nodes(nearest), self._unmeasured_graphs[nearest])
        )
        report_nodes: dict[str, ReportNode] = {}
        for chunk in batched(self.get_nodes(index).items(), _NODES_PER_STEP):
            changed_nodes = {key: node for key, node in chunk if old_nodes.get(key) is not node}
            merged_nodes = merge_run_record(changed_nodes, run_record)
            report_nodes |= {key: merged_nodes.get(key) or reused_nodes[key] for key, _ in chunk}
            yield chunk
        if run_record:
            self._measured_graph = index, run_record, report_nodes
        else:
            self._unmeasured_graphs.setdefault(index, report_nodes)

    def get_topology(self, index: int) -> Topology:
        while (next_index := len(self._topologies)) <= index:
            if next_index and not self._changes_topology(next_index):
                self._topologies.append(self._topologies[-1])
                continue
            # Branches and loops have one tree before their expansion, and another after it.
            tree_index = find_structure_stage(self._stages[: next_index + 1])
            load_tree = partial(_load_tree, self._trees, tree_index, self.get_nodes(tree_index))
            get_tree = self._tree_getters.setdefault(tree_index, cache(load_tree))
            self._topologies.append(Topology(self.get_nodes(next_index), get_tree, next_index == tree_index))
        return self._topologies[index]

    def prepare_stage(self, index: int) -> Iterator[object]:
        """Build what stepping to stage `index` needs and keeps, and yield each part."""
        yield from self.prepare_report_nodes(index, None)
        yield (topology := self.get_topology(index))
        # The outline of the tree's own stage comes with the groups, which may not have arrived yet.
        if topology is not self._topologies[find_structure_stage(self._stages[: index + 1])]:
            yield topology.outline
        yield topology.indices, topology.categories
        yield topology.consumers
        yield topology.weights_by_reader

    def _changes_topology(self, index: int) -> bool:
        stage, previous_nodes = self._stages[index], self.get_nodes(index - 1)
        return bool(stage["added"] or stage["removed"] or stage["order"]) or not all(
            _has_same_topology(node, previous_nodes[node["id"]]) for node in stage["changed"]
        )
