"""On an earlier pass, Values shows that pass's own weights and values."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from stridescope.debug.records import SliceSpec
from stridescope.debug.session import DebugSession
from stridescope.messages import run_to_completion
from stridescope.options import InputSpec, Options
from stridescope.session.session import Session

WEIGHT = np.full((2, 2, 1, 1), 0.03596966, np.float32)
TEXT = """<ir_version: 10, opset_import: ["": 21]>
g (float[1, 2, 3, 3] x) => (y, z) <float[2] gain = {2, 3}, float[2] zero = {0, 0}, float[2] one = {1, 1}> {
    c = Conv(x, w)
    b = BatchNormalization(c, gain, zero, zero, one)
    r = Relu(b)
    y, z = Split<axis = 1, num_outputs = 2>(r)
}"""


@pytest.fixture
def model_path(tmp_path):
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def find_node_id(graph, tensor_name):
    return next(node.id for node in graph if tensor_name in node.tensor_names)


def test_each_pass_has_its_own_values(model_path):
    debug_session = DebugSession(Session.from_source(model_path, Options("reference", "f16"), InputSpec()))
    plan, reader = debug_session.run.plan, debug_session.value_reader
    imported = plan.get_graph_after("import")
    weight_id, conv_id, split_id = (find_node_id(imported, name) for name in "wcy")
    convolved = np.einsum("oi,bihw->bohw", WEIGHT[:, :, 0, 0], debug_session.run.inputs["x"])
    for stage in ("import", "infer-shapes", "lower"):
        np.testing.assert_array_equal(run_to_completion(reader.read_tensor(weight_id, stage=stage)), WEIGHT)
        np.testing.assert_allclose(run_to_completion(reader.read_tensor(conv_id, stage=stage)), convolved, atol=1e-7)
    first_half = run_to_completion(reader.read_tensor(split_id, stage="import"))
    np.testing.assert_allclose(first_half, np.maximum(2 * convolved[:, :1], 0), atol=1e-5)
    folded_id = plan.get_graph_after("fold-batch-norm")[conv_id].inputs[1]
    folded = run_to_completion(reader.read_tensor(folded_id, stage="fold-batch-norm"))
    np.testing.assert_allclose(folded, WEIGHT * np.reshape([2, 3], (2, 1, 1, 1)), rtol=1e-5)
    assert run_to_completion(reader.read_tensor(folded_id)).dtype == np.float16
    assert "on the host" in run_to_completion(reader.read_slice(conv_id, SliceSpec(), stage="import"))["note"]
    assert (
        "From the final plan"
        in run_to_completion(reader.read_slice(conv_id, SliceSpec("difference"), stage="import"))["note"]
    )


@pytest.mark.slow
def test_window_follows_the_selected_pass(launch, model_path):
    driver = launch(str(model_path), run=False, device="reference", precision="f16").wait_until_idle()
    driver.click_tab("Values")
    driver.selection.set_stage(0)
    driver.selection.select_node(driver.find_node("Constant", name="w")["id"])
    tensor_slice = driver.wait_until_idle().window.values.tensor_slice
    assert (tensor_slice["dtype"], tensor_slice["values"][0, 0]) == ("float32", WEIGHT.flat[0])
