"""Extraction of a subset of an OpenVINO IR's layers as a standalone IR. A variable becomes an input."""

from collections.abc import Collection
from pathlib import Path
from typing import override

from stridescope.debug.subgraph_cut import SubgraphCutter, SubgraphFiles
from stridescope.extraction.cut import GraphCut
from stridescope.extraction.openvino_writer import OpenVinoWriter
from stridescope.files import create_scratch_directory
from stridescope.ops.base import Input
from stridescope.session.inputs import PreparedRun


class IrSubgraphExtractor(SubgraphCutter):
    def __init__(self, path: Path, run: PreparedRun) -> None:
        super().__init__(run, folds_constants=True)
        self._path = path
        self.file_node_count = len(self.nodes)

    @override
    def extract_files(self, member_ids: Collection[str]) -> SubgraphFiles:
        cut = self.cut_subgraph(member_ids)
        node_ids, input_ports = {node.id for node in cut.nodes}, list(cut.input_ports)
        # Weights and shapes keep the layers that compute them, since OpenVINO's passes match on those.
        pending_ports = list(cut.constant_ports)
        while pending_ports:
            node = self.graph[(port := pending_ports.pop())[0]]
            if node.id in node_ids or port in input_ports:
                continue
            if isinstance(node.op, Input) or self._is_graph_input(port):
                input_ports.append(port)
            else:
                node_ids.add(node.id)
                pending_ports += node.edges
        nodes = [node for node in self.graph if node.id in node_ids]
        writer = OpenVinoWriter(self._path, self.graph)
        writer.keep_node_ids()
        types = {port: self._get_type(port) for port in input_ports}
        with create_scratch_directory() as directory:
            path = Path(directory, f"subgraph{writer.suffix}")
            writer.write_cut(GraphCut(nodes=nodes, inputs=input_ports, outputs=cut.output_ports), types, path)
            contents = {suffix: path.with_suffix(suffix).read_bytes() for suffix in (writer.data_suffix, writer.suffix)}
        inputs = {writer.tensor_names[port]: value for port, value in self.compute_port_values(input_ports).items()}
        return SubgraphFiles(contents, inputs, len(node_ids & self.nodes.keys()))
