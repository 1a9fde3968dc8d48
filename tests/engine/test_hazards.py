"""Graph patterns on which released engines have given wrong results. STRIDESCOPE_HAZARDS is their directory."""

import numpy as np
import pytest

from stridescope.ops.base import Input
from stridescope.options import POLICIES
from support import CompiledModel, assert_outputs_equal, get_data_directory, get_device


@pytest.mark.slow
@pytest.mark.parametrize("device_kind", [None, "gpu"])
@pytest.mark.parametrize("policy", POLICIES)
def test_outputs_match_under_every_policy(policy, device_kind):
    paths = sorted(get_data_directory("STRIDESCOPE_HAZARDS").glob("*.onnx"))
    assert paths
    for path in paths:
        model = CompiledModel(path, policy, get_device(device_kind))
        input_paths = sorted(path.parent.glob(f"{path.stem}.*.inputs.npz"))
        assert input_paths
        for input_path in input_paths:
            inputs = dict(np.load(input_path))
            expected = dict(np.load(input_path.with_name(input_path.name.replace(".inputs.", ".outputs."))))
            assert_outputs_equal(model.plan.run(inputs), expected)
            if policy == "best" and path.name.startswith("free_"):
                nodes, graph = model.create_run_record(inputs)["nodes"], model.graph
                for node in (graph[node_id] for node_id, record in nodes.items() if record["copies"]):
                    is_at_boundary = isinstance(graph[node.inputs[0]].op, Input) or graph.is_result(node.id)
                    assert node.op.title == "Reorder" and is_at_boundary, (
                        f"{path.stem}: {node.id}: {node.in_place.reason}"
                    )
