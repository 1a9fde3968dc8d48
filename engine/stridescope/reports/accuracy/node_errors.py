"""Maps an accuracy analysis to the nodes of any stage of its subject, through their origins."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from stridescope.accuracy_records import AccuracyReport, TensorError
from stridescope.document import NodeRecord
from stridescope.reports.layout import get_origin_ids, is_constant


class NodeErrors(NamedTuple):
    """The errors of a node. For a fused node, those of its last tensor and of its worst layer."""

    sqnr_db: float | None
    cosine: float | None
    max_abs_error: float | None
    local_sqnr_db: float | None
    sqnr_gain_db: float | None


class NodeErrorIndex:
    def __init__(self, report: AccuracyReport) -> None:
        self.report = report
        self._tensor_indices, self._weight_indices = map(self._index_by_source, (report["tensors"], report["weights"]))
        self._tensors_by_candidate_id = {
            node_id: tensor for tensor in report["tensors"] for node_id in tensor["candidate_node_ids"]
        }
        self.tensors_by_name = {tensor["name"]: tensor for tensor in (*report["weights"], *report["tensors"])}
        layers = report["sensitivity"] or ()
        self.gains_by_name = {name: layer["sqnr_gain_db"] for layer in layers for name in layer["tensors"]}

    def get_source_ids(self, tensor: TensorError) -> list[str]:
        """Return the ids, in the subject's import stage, of the nodes that compute a tensor or read a weight."""
        return tensor["node_ids"] if self.report["subject"] == "reference" else tensor["candidate_node_ids"]

    def _index_by_source(self, tensors: list[TensorError]) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, tensor in enumerate(tensors):
            for node_id in self.get_source_ids(tensor):
                indices[node_id].append(index)
        return indices

    def find_tensors(self, node: NodeRecord) -> list[TensorError]:
        """Return the compared tensors that `node` computes or contributes to, in execution order."""
        return _look_up_origins(node, self.report["tensors"], self._tensor_indices)

    def list_node_tensors(self, node: NodeRecord) -> list[TensorError]:
        """Return the tensors of `find_tensors`, the last first, and then their layers' weights."""
        weights = _look_up_origins(node, self.report["weights"], self._weight_indices)
        return [*reversed(self.find_tensors(node)), *weights]

    def find_row_tensor(self, row: Mapping[str, Any]) -> TensorError | None:
        """Return the tensor that an entry of any of the report's lists is about."""
        if "reason" in row:
            return next(filter(None, map(self._tensors_by_candidate_id.get, row["node_ids"])), None)
        names = row["tensors"] if "tensors" in row else [row.get("tensor") or row["name"]]
        return next(filter(None, map(self.tensors_by_name.get, names)), None)

    def get_errors(self, node: NodeRecord) -> NodeErrors:
        if not (tensors := self.find_tensors(node)):
            return NodeErrors(None, None, None, None, None)
        last, gains = tensors[-1], (self.gains_by_name.get(tensor["name"]) for tensor in tensors)
        return NodeErrors(
            last["sqnr_db"],
            last["cosine"],
            last["max_abs_error"],
            min((tensor["local"]["sqnr_db"] for tensor in tensors if tensor["local"]), default=None),
            max((gain for gain in gains if gain is not None), default=None),
        )


def _look_up_origins(node: NodeRecord, tensors: list[TensorError], indices: dict[str, list[int]]) -> list[TensorError]:
    origin_ids = () if is_constant(node) else get_origin_ids(node)
    return [tensors[index] for index in sorted({index for key in origin_ids for index in indices.get(key, ())})]
