"""The cost of each node and initializer of a document, and their sums by op, block or dtype."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple, TypedDict

from stridescope.document import MISSING_OUTPUT_OP, Category, Document
from stridescope.reports import formatting
from stridescope.reports.blocks.detection import BlockStructure, detect_blocks
from stridescope.reports.layout import ReportNode, get_missing_outputs, is_constant, merge_run_record, replay_stages
from stridescope.reports.summary.weights import count_elements, find_initializer_owners, list_initializers
from stridescope.reports.totals import compute_share, get_total_time_us, sum_known

type Grouping = Literal["op", "block", "dtype"]
type Metric = Literal["time_us", "flops", "bytes_moved", "parameter_count", "weight_bytes"]

OUTSIDE_BLOCKS = "outside the blocks"
_NODE_METRICS: tuple[Metric, ...] = ("time_us", "flops", "bytes_moved")
_UNUSED = "unused"
_UNKNOWN = "unknown"


class CostItem(NamedTuple):
    """One node of the last stage, or one initializer. A metric that does not apply to it is None."""

    label: str
    node_id: str | None
    """For an initializer, the first node that uses it."""
    op: str
    category: Category
    block: str
    dtype: str
    """That of the node's result, or that in which the file stores the initializer."""
    is_node: bool
    copies: bool = False
    time_us: float | None = None
    flops: int | None = None
    bytes_moved: int | None = None
    parameter_count: int | None = None
    weight_bytes: int | None = None


class CostRow(TypedDict):
    """None means unknown."""

    name: str
    node_count: int
    copy_count: int | None
    time_us: float | None
    latency_share: float | None
    flops: int | None
    bytes_moved: int | None
    parameter_count: int | None
    weight_bytes: int | None
    lower_bounds: list[str]
    """The keys whose sums omit a node for which the value is unknown."""


class CostBreakdown:
    """The items of one document. It is a snapshot: later changes to the document need a new breakdown."""

    def __init__(self, document: Document, structure: BlockStructure | None = None) -> None:
        """`structure` has the blocks of the first stage, which are detected if it is None."""
        self._run = document["outcome"]
        self._source_nodes = replay_stages(document["stages"][:1])
        self._initializers = list_initializers(document)
        self.nodes = merge_run_record(replay_stages(document["stages"]), self._run)
        self._blocked_ids = _find_blocked_ids(document)
        self.nodes |= merge_run_record({node_id: self._source_nodes[node_id] for node_id in self._blocked_ids}, None)
        self.structure = structure or detect_blocks(self._source_nodes)
        self.total_time_us = get_total_time_us(self._run)
        node_items = {item.node_id: item for item in self._iterate_node_items()}
        self.items = [*node_items.values(), *self._iterate_weight_items(node_items)]

    def _iterate_node_items(self) -> Iterator[CostItem]:
        locations = self.structure.locate_nodes(self.nodes)
        # A document without a run, or from an older profile reader, has zeros for what it does not know.
        has_counts = any(node["flops"] or node["bytes_moved"] for node in self.nodes.values())
        is_timed = any(node["time_us"] is not None for node in self.nodes.values())
        for node_id, node in self.nodes.items():
            if (is_constant(node) or node["category"] == "io") and not node["time_us"]:
                continue
            if node["op"] == MISSING_OUTPUT_OP:
                continue
            has_no_kernel = is_timed and node["time_us"] is None and _is_skipped(node)
            # Before a run, the sizes after a branch or a data-dependent shape are not known.
            is_unplanned = not is_timed and node["runs_on"] == "device" and not node["launches"]
            is_counted = has_counts and not is_unplanned and node_id not in self._blocked_ids
            yield CostItem(
                label=formatting.get_layer_name(node),
                node_id=node_id,
                op=node["op"],
                category=node["category"],
                block=self.structure.blocks[locations[node_id][0]].name if node_id in locations else OUTSIDE_BLOCKS,
                dtype=next(filter(None, (tensor["dtype"] for tensor in node["outputs"])), _UNKNOWN),
                is_node=True,
                copies=bool(node["copies"]),
                time_us=0.0 if has_no_kernel else node["time_us"],
                flops=node["flops"] if is_counted and not _is_host_call(node) else None,
                bytes_moved=node["bytes_moved"] if is_counted else None,
            )

    def _iterate_weight_items(self, node_items: dict[str | None, CostItem]) -> Iterator[CostItem]:
        initializers = self._initializers or []
        owner_ids = find_initializer_owners(initializers, self._source_nodes, self.nodes)
        for initializer, owner_id in zip(initializers, owner_ids, strict=True):
            owner, is_imported = node_items.get(owner_id), initializer["node"] in self._source_nodes
            yield CostItem(
                label=initializer["name"],
                node_id=owner.node_id if owner else None,
                op=owner.op if owner else _UNUSED if is_imported else _UNKNOWN,
                category=owner.category if owner else "constant",
                block=owner.block if owner else OUTSIDE_BLOCKS,
                dtype=initializer["dtype"] or _UNKNOWN,
                is_node=False,
                parameter_count=count_elements(initializer),
                weight_bytes=initializer["bytes"],
            )

    def group_items(self, grouping: Grouping) -> dict[str, list[CostItem]]:
        groups = defaultdict(list)
        for item in self.items:
            groups[getattr(item, grouping)].append(item)
        return dict(groups)

    def build_rows(self, grouping: Grouping) -> list[CostRow]:
        """Return a row for each op, block or dtype, in descending order of time, then of FLOPs, then of parameters."""
        rows = [self.sum_items(name, items) for name, items in self.group_items(grouping).items()]

        def get_sort_key(row: CostRow) -> list[float]:
            return [-(cost or 0) for cost in (row["time_us"], row["flops"], row["parameter_count"], row["node_count"])]

        return sorted(rows, key=get_sort_key)

    def sum_items(self, name: str, items: list[CostItem]) -> CostRow:
        nodes, weights = [item for item in items if item.is_node], [item for item in items if not item.is_node]

        def sum_metric(members: list[CostItem], metric: Metric) -> int | None:
            """An empty group costs nothing, if the metric is known for the model."""
            if not members:
                return 0 if metric in self.known_metrics else None
            return sum_known(getattr(item, metric) for item in members)

        time_us = sum_metric(nodes, "time_us")
        knows_copies = self._run is not None and self._run["summary"]["copy_kernels"] is not None
        lower_bounds: list[str] = [
            metric
            for metric in _NODE_METRICS
            if sum_metric(nodes, metric) and any(getattr(item, metric) is None for item in nodes)
        ]
        return CostRow(
            name=name,
            node_count=len(nodes),
            copy_count=sum(item.copies for item in nodes) if knows_copies else None,
            time_us=time_us,
            latency_share=compute_share(time_us, self.total_time_us),
            flops=sum_metric(nodes, "flops"),
            bytes_moved=sum_metric(nodes, "bytes_moved"),
            parameter_count=sum_metric(weights, "parameter_count"),
            weight_bytes=sum_metric(weights, "weight_bytes"),
            lower_bounds=lower_bounds + ["latency_share"] * ("time_us" in lower_bounds),
        )

    @cached_property
    def known_metrics(self) -> list[Metric]:
        nodes = [item for item in self.items if item.is_node]
        known = [metric for metric in _NODE_METRICS if sum_known(getattr(item, metric) for item in nodes) is not None]
        return known if self._initializers is None else [*known, "parameter_count", "weight_bytes"]


def _find_blocked_ids(document: Document) -> dict[str, None]:
    """Return the imported nodes that the plan omits, because they depend on one that cannot run."""
    stages = document["stages"] if get_missing_outputs(document) else []
    return {
        decision["node"]: None for stage in stages for decision in stage["decisions"] if decision["rule"] == "blocked"
    }


def _is_host_call(node: ReportNode) -> bool:
    """Return whether host code without a count of its arithmetic computes the node."""
    return node["category"] in ("host", "unknown") and not node["flops"]


def _is_skipped(node: ReportNode) -> bool:
    """Return whether the node is known to run no kernel, so that its time is 0 and not unknown."""
    is_in_untaken_branch = node["runs_on"] == "device" and not node["launches"]
    is_view = node["runs_on"] == "nothing" and formatting.get_effective_verdict(node["in_place"]) != "unknown"
    return is_view or is_in_untaken_branch
