"""Cards and details describe a weight as the user knows it, however it is stored."""

from types import SimpleNamespace

import numpy as np
import pytest

import stridescope
from debug.faults import save_onnx_text
from stridescope.reports import formatting
from stridescope_inspector.models.file_pages import render_source_weights
from stridescope_inspector.models.topology import StageGraphs
from support import get_device


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    path = save_onnx_text(
        tmp_path_factory.mktemp("weights") / "model.onnx",
        """model (float[2, 32] x) => (float[2, 16] y) {
            scaled = Mul(gain, x) weights = DequantizeLinear(levels, step) y = MatMul(scaled, weights) }""",
        gain=np.arange(32, dtype=np.float32),
        levels=np.ones((32, 16), np.int8),
        step=np.float32(0.5),
    )
    stages = stridescope.compile(path, device=get_device()).record(run=False).document["stages"]
    return StageGraphs(stages), len(stages) - 1


def test_a_layer_lists_its_quantized_weight_but_not_the_weight_of_its_producer(graphs):
    stage_graphs, _ = graphs
    [matmul] = (node for node in stage_graphs.get_nodes(0).values() if node["op"] == "MatMul")
    html = render_source_weights(matmul, SimpleNamespace(get_graph=stage_graphs.get_nodes))
    assert ">levels<" in html and ">step<" in html and "gain" not in html


def test_packed_weights_have_the_shape_and_bit_count_of_their_levels(graphs):
    stage_graphs, last_index = graphs
    nodes = stage_graphs.get_nodes(last_index)
    [matmul] = (node for node in nodes.values() if node["op"] == "PackedMatMul")
    assert formatting.format_constant(nodes[matmul["inputs"][1]]) == "⟨16×32 u8⟩"
    assert "u8" in {weight.dtype for weight in stage_graphs.get_topology(last_index).find_weights([matmul["id"]])}
