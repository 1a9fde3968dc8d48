"""Models of one node in any standard domain, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

from models.model_factories import ModelRunner, build_single_op_model, run_onnxruntime
from support import assert_outputs_equal


def build_node_model(op, inputs, outputs=1, opset=21, ml_opset=3, is_data_dependent=False, **attributes):
    """Like `build_single_op_model`. With `is_data_dependent`, the other inputs are computed at run time."""
    model, feed = build_single_op_model(op, [np.asarray(inputs[0]), *inputs[1:]], outputs, opset, **attributes)
    model.opset_import.extend(
        [helper.make_opsetid("ai.onnx.ml", ml_opset), helper.make_opsetid("ai.onnx.preview.training", 1)]
    )
    if is_data_dependent:
        graph, nodes = model.graph, []
        feed["selector"] = np.zeros(5000, np.int64)
        graph.input.append(helper.make_tensor_value_info("selector", onnx.TensorProto.INT64, [5000]))
        nodes.append(helper.make_node("ArgMax", ["selector"], ["index"], keepdims=0))
        for tensor in graph.initializer:
            nodes.append(helper.make_node("Gather", [f"{tensor.name}_stack", "index"], [tensor.name]))
            tensor.name += "_stack"
            tensor.dims.insert(0, 1)
        for node in reversed(nodes):
            graph.node.insert(0, node)
    return model, feed


def run_node(op, inputs, outputs=1, device_kind="reference", **options):
    model, feed = build_node_model(op, inputs, outputs, **options)
    return list(ModelRunner(model, device_kind).run(**feed).values())


def assert_matches_onnxruntime(op, inputs, outputs=1, device_kind="reference", **options):
    model, feed = build_node_model(op, inputs, outputs, **options)
    assert_outputs_equal(ModelRunner(model, device_kind).run(**feed), run_onnxruntime(model, feed))
