"""Paths through the source model that ONNX Runtime's optimizers may have removed or absorbed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from stridescope.backends.onnxruntime.layouts import AxisOrder
from stridescope.backends.source import SourceModel
from stridescope.document import NodeRecord, TensorRecord

_BYPASSED_OPS = ("Identity", "Dropout", "Cast", "Transpose", "Pad", "QuantizeLinear", "DequantizeLinear")
"""The ops that can lie between a tensor that the engine stores and the source node that a kernel stands for."""


class SourcePort(NamedTuple):
    """A tensor of the source model."""

    node_id: str
    port: int = 0


def is_inlined(node_id: str) -> bool:
    """Whether the node is from a local function's body. Its id then starts with that of the call."""
    return node_id.count("_") > 1


class SourceGraph:
    def __init__(self, source: SourceModel) -> None:
        self.source = source
        self.nodes = source.nodes
        self.consumers: defaultdict[SourcePort, list[NodeRecord]] = defaultdict(list)
        self.nodes_by_name = {
            node["name"]: node for node in source.nodes.values() if node["inputs"] and node["outputs"]
        }
        self.ports_by_name: dict[str, SourcePort] = {}
        for node in source.nodes.values():
            for port in dict.fromkeys(self.get_inputs(node)):
                self.consumers[port].append(node)
            self.ports_by_name |= {
                tensor["name"]: SourcePort(node["id"], index) for index, tensor in enumerate(node["outputs"])
            }
        # An output that a function computes has the function's name for it in the producer's record.
        self.ports_by_name |= {
            node["name"]: self.get_inputs(node)[0] for node in source.nodes.values() if node["op"] == "Output"
        }

    def get_inputs(self, node: NodeRecord) -> list[SourcePort]:
        return list(map(SourcePort, node["inputs"], node["ports"] or [0] * len(node["inputs"])))

    def get_variable_inputs(self, node: NodeRecord) -> list[SourcePort]:
        return [port for port in self.get_inputs(node) if port.node_id not in self.source.constant_ids]

    def get_tensor(self, port: SourcePort) -> TensorRecord:
        return self.nodes[port.node_id]["outputs"][port.port]

    def iterate_bypassed_ancestors(self, port: SourcePort) -> Iterator[SourcePort]:
        """Yield `port`, and then the tensors that it was derived from by bypassed ops, nearest first."""
        yield port
        while (node := self.nodes[port.node_id])["op"] in _BYPASSED_OPS and node["inputs"]:
            port = self.get_inputs(node)[0]
            yield port

    def iterate_readers(self, port: SourcePort) -> Iterator[NodeRecord]:
        """Yield the nodes that read `port`, directly or through bypassed ops."""
        pending_ports = [port]
        while pending_ports:
            for node in self.consumers[pending_ports.pop()]:
                yield node
                if node["op"] in _BYPASSED_OPS:
                    pending_ports.append(SourcePort(node["id"]))

    def find_sole_consumer(self, port: SourcePort) -> NodeRecord | None:
        """Return the only node that reads `port`, past any Identity or Dropout."""
        while len(consumers := self.consumers[port]) == 1:
            if consumers[0]["op"] not in ("Identity", "Dropout"):
                return consumers[0]
            port = SourcePort(consumers[0]["id"])
        return None

    def translate_order(self, order: AxisOrder, ancestor: SourcePort, port: SourcePort) -> AxisOrder | None:
        """Return the axis order of a buffer relative to `port`, given its `order` relative to a bypassed `ancestor`."""
        permutations = []
        for candidate in self.iterate_bypassed_ancestors(port):
            if candidate == ancestor:
                break
            if (node := self.nodes[candidate.node_id])["op"] == "Transpose":
                permutations.append([int(axis) for axis in re.findall(r"\d+", node["attributes"].get("perm", ""))])
        else:
            return None
        for permutation in reversed(permutations):
            permutation = permutation or list(reversed(range(len(order))))
            if sorted(permutation) != sorted(order):
                return None
            order = tuple(map(permutation.index, order))
        return order
