"""Small weights share a transfer, and a CPU's large weights are packed in mapped memory."""

import numpy as np

from stridescope import Builder
from stridescope.ops.base import Constant
from support import CompiledModel


def test_small_and_large_weights_keep_their_values():
    builder, generator = Builder(), np.random.default_rng(0)
    x = builder.input("x", [1, 300])
    sizes = (3, 300, 5, 7, 130, 130)
    outputs = {f"y{index}": builder.matmul(x, generator.random((300, size), "f")) for index, size in enumerate(sizes)}
    model = CompiledModel(builder.graph(**outputs), disabled_passes=["merge-products"])
    model.assert_outputs_match()
    transfer_count = len(list(model.plan.executor.memory.load_weights()))
    assert 1 < transfer_count < len(model.graph.find_nodes(Constant))
