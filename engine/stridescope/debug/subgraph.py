"""Extraction of a subset of a model's nodes as a standalone ONNX model, with the inputs they have in the full model."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import override

import onnx
from onnx import helper, numpy_helper

from stridescope.debug.provenance import Provenance
from stridescope.debug.subgraph_cut import SubgraphCutter, SubgraphFiles
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.dtypes import get_numpy_dtype
from stridescope.importers.onnx.file import read_model
from stridescope.importers.onnx.protos import NodeProtos
from stridescope.ir import dims
from stridescope.ir.graph import Node
from stridescope.ir.types import DTYPES, Array
from stridescope.ops.base import Constant
from stridescope.passes.layout_overrides import LAYOUTS_METADATA_KEY
from stridescope.session.inputs import PreparedRun

NODE_ID_METADATA_KEY = "stridescope.id"


@dataclass(frozen=True)
class Subgraph:
    model: onnx.ModelProto
    inputs: dict[str, Array]


class SubgraphExtractor(SubgraphCutter):
    def __init__(self, path: Path, run: PreparedRun, folds_constants: bool = True) -> None:
        super().__init__(run, folds_constants)
        self._protos = NodeProtos(self.graph, read_model(path).model)
        self.file_node_count = len(self._protos.model.graph.node)

    @override
    def extract_files(self, member_ids: Collection[str]) -> SubgraphFiles:
        subgraph = self.extract_subgraph(member_ids)
        return SubgraphFiles(
            {".onnx": subgraph.model.SerializeToString()}, subgraph.inputs, len(subgraph.model.graph.node)
        )

    def extract_subgraph(self, member_ids: Collection[str], layout_node_id: str | None = None) -> Subgraph:
        """Extract `member_ids`. If `layout_node_id` is given, that plan node and its inputs keep their layouts."""
        nodes, input_ports, constant_ports, output_ports = self.cut_subgraph(member_ids)
        values = self.compute_port_values([*input_ports, *constant_ports])
        initializers = [
            numpy_helper.from_array(
                values[port].astype(get_numpy_dtype(self._get_type(port)), copy=False),
                self._protos.get_tensor_name(port),
            )
            for port in constant_ports
        ]
        graph = helper.make_graph(
            [self._copy_node_proto(node) for node in nodes],
            f"{self.graph.name} (reduced)",
            [self._build_value_info(port) for port in input_ports],
            [self._build_value_info(port) for port in output_ports],
            initializers,
        )
        model = self._protos.build_model(graph, "stridescope reduce")
        if layout_node_id:
            helper.set_model_props(
                model, {LAYOUTS_METADATA_KEY: json.dumps(self._collect_layouts(layout_node_id, input_ports))}
            )
        return Subgraph(model, {self._protos.get_tensor_name(port): values[port] for port in input_ports})

    def _collect_layouts(self, center_id: str, input_ports: list[Port]) -> dict[str, tuple[str, object, object]]:
        graph, lowered_ids = self.run.plan.graph, Provenance(self.run.plan).lowered_ids
        input_ids: Mapping[str | None, str] = {
            self._get_primitive_id(port): f"input_{index}" for index, port in enumerate(input_ports)
        }
        layouts: dict[str, tuple[str, object, object]] = {}
        for node in map(graph.__getitem__, (center_id, *graph[center_id].inputs)):
            padding = node.assigned_layout.padding
            if not isinstance(node.op, Constant) and padding and dims.is_static(padding[0] + padding[1]):
                name = node.id if node.id == center_id else input_ids.get(lowered_ids.get(node.id), node.id)
                layouts[name] = (node.assigned_layout.format.name, *padding)
        return layouts

    def _build_value_info(self, port: Port) -> onnx.ValueInfoProto:
        """Dynamic dims stay dynamic, because static sizes would generate different kernels."""
        type = self._get_type(port)
        shape = [size if isinstance(size, int) else str(size) for size in type.shape]
        return helper.make_tensor_value_info(
            self._protos.get_tensor_name(port), helper.np_dtype_to_tensor_dtype(DTYPES[type.dtype]), shape
        )

    def _copy_node_proto(self, node: Node) -> onnx.NodeProto:
        proto = self._protos.copy_proto(node)
        if not any(entry.key == NODE_ID_METADATA_KEY for entry in proto.metadata_props):
            proto.metadata_props.add(key=NODE_ID_METADATA_KEY, value=node.id)
        return proto
