"""A lookup reads the selected rows, however its table is stored."""

import numpy as np

import stridescope
from debug.faults import save_onnx_text
from support import get_device


def test_the_bytes_moved_by_a_lookup_exclude_the_rows_that_it_does_not_select(tmp_path):
    path = save_onnx_text(
        tmp_path / "tables.onnx",
        """tables (int64[2] x) => (float[2, 4096] y, float[2, 16] z) {
            a = Gather(table, x) t = Transpose(table) y = MatMul(a, t)
            weights = DequantizeLinear(levels, scale) z = Gather(weights, x) }""",
        table=np.ones((4096, 16), np.float32),
        levels=np.ones((4096, 16), np.int8),
        scale=np.float32(0.5),
    )
    nodes = stridescope.compile(path, device=get_device()).record(run=False).report()["nodes"]
    byte_counts = {node["kernel"]: node["bytes_moved"] for node in nodes if node["category"] == "lookup"}
    assert byte_counts == {"gather_columns": 16 + 2 * 128, "gather_packed": 16 + 32 + 128}
