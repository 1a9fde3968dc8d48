"""The graph after one pass, with the lookups that panels need."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

from stridescope.debug.records import Verification
from stridescope.document import NodeRecord, RunRecord, StageRecord, TensorRecord
from stridescope.reports.accuracy.node_errors import NodeErrorIndex
from stridescope.reports.formatting import get_effective_verdict
from stridescope.reports.layout import ReportNode, get_input_ports, get_origin_ids, is_constant, merge_run_record
from stridescope_inspector.graph_layout.records import GraphOutline
from stridescope_inspector.models.topology import Topology


class Snapshot:
    def __init__(
        self,
        stage: StageRecord,
        symbolic_nodes: Mapping[str, NodeRecord],
        run_record: RunRecord | None,
        verification: Verification | None = None,
        topology: Topology | None = None,
        load_nodes: Callable[[], dict[str, ReportNode]] | None = None,
    ) -> None:
        """`load_nodes` returns `symbolic_nodes` merged with `run_record`. It and `topology` are computed if None."""
        self.stage = stage
        self.symbolic_nodes = symbolic_nodes
        """The nodes as the pass produced them, with symbolic shapes."""
        self.run_record, self.verification = run_record, verification
        self.accuracy: NodeErrorIndex | None = None
        self.node_errors = verification["nodes"] if verification else {}
        self.topology = topology or Topology(symbolic_nodes)
        self._load_nodes = load_nodes or partial(merge_run_record, symbolic_nodes, run_record)

    @cached_property
    def nodes(self) -> dict[str, ReportNode]:
        return self._load_nodes()

    def get_nodes(self, node_ids: Iterable[str]) -> list[ReportNode]:
        return list(map(self.nodes.__getitem__, node_ids))

    def get_tensor(self, node_id: str, port: int = 0) -> TensorRecord | None:
        outputs = self.nodes[node_id]["outputs"] if node_id in self.nodes else []
        return outputs[port] if port < len(outputs) else None

    def get_primary_tensor(self, node: NodeRecord) -> TensorRecord | None:
        """Return the node's first output or, for a graph output, the tensor that it returns."""
        return next(iter(node["outputs"]), None) or next(
            (self.get_tensor(*source) for source in get_input_ports(node)), None
        )

    def get_producers(self, node_id: str) -> list[str]:
        inputs = dict.fromkeys(self.nodes[node_id]["inputs"])
        return [input_id for input_id in inputs if input_id in self.nodes and not is_constant(self.nodes[input_id])]

    def get_consumers(self, node_id: str) -> list[str]:
        return self.topology.consumers.get(node_id, [])

    def get_buffer_members(self, node_id: str) -> list[str]:
        """Return the ids of all nodes whose output is in the same buffer, including `node_id`."""
        tensor = self.get_tensor(node_id)
        if not (tensor and tensor["buffer"]):
            return []
        # A node shares a buffer only through a producer or a consumer that does.
        members, visited_ids = [node_id], {node_id}
        for member in members:
            for neighbor in (*self.nodes[member]["inputs"], *self.get_consumers(member)):
                if neighbor not in visited_ids and (other := self.get_tensor(neighbor)):
                    visited_ids.add(neighbor)
                    members += [neighbor] if other["buffer"] == tensor["buffer"] else []
        return sorted(members, key=self.topology.indices.__getitem__)

    def get_blamed_nodes(self, node_id: str) -> list[str]:
        """Return the ids of the nodes that prevent `node_id` from being in place."""
        in_place = self.nodes[node_id]["in_place"]
        if not in_place or get_effective_verdict(in_place) == "yes":
            return []
        return [*in_place["blamed"], *(node for violation in in_place["objections"] for node in violation["blamed"])]

    @cached_property
    def host_reasons(self) -> dict[str, str]:
        findings = self.run_record["findings"] if self.run_record else []
        return {finding["node"]: finding["cause"] for finding in findings if finding["kind"] == "host"}

    def find_successor(self, source_id: str) -> str | None:
        """Return the node that computes the node `source_id` of the import stage."""
        is_kept = source_id in self.nodes and source_id in get_origin_ids(self.nodes[source_id])
        return source_id if is_kept else self._successors.get(source_id)

    def find_counterpart(self, node: NodeRecord) -> str | None:
        """Map a node of another stage to this one: the same id, or else a node with the same source op."""
        if node["id"] in self.nodes:
            return node["id"]
        return next((self._successors[origin] for origin in get_origin_ids(node) if origin in self._successors), None)

    @property
    def outline(self) -> GraphOutline:
        return self.topology.outline

    @cached_property
    def _successors(self) -> dict[str, str]:
        # The first successor takes precedence, and ops take precedence over constants.
        ranked = sorted(self.nodes.values(), key=is_constant)
        return {origin: node["id"] for node in reversed(ranked) for origin in get_origin_ids(node)}
