"""What a file states is recorded without compiling it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import stridescope
from models.networks import Network
from stridescope import reports
from stridescope.importers import load_graph
from stridescope.session.file_records import build_file_record

UNKNOWN_OP_MODEL = """
<ir_version: 10, opset_import: ["": 21, "custom": 3], producer_name: "maker", producer_version: "1.2",
 metadata_props: ["license": "MIT"]>
g (float[batch, 4, ?] x, string[2] text, bool c) => (float[batch, 4] y, seq(map(int64, float)) scores, z)
    <float[2, 2] w = {1, 2, 3, 4}> {
    y, scores = custom.Mystery(x, w, text)
    axes = Constant<value_ints = [0]>()
    z = If(c) <
        then_branch = t () => (p) <float[3] inner = {5, 6, 7}> { p = Identity(inner) },
        else_branch = e () => (q) { q = Unsqueeze(w, axes) }>
}"""


def read_file_record(model, directory):
    onnx.save(model, directory / "model.onnx")
    return build_file_record(load_graph(directory / "model.onnx"))


def test_header_of_model_with_unknown_op(tmp_path):
    record = read_file_record(onnx.parser.parse_model(UNKNOWN_OP_MODEL), tmp_path)
    assert (record["format"], record["producer"]) == ("ONNX IR 10", "maker 1.2")
    assert record["opsets"] == {"ai.onnx": 21, "custom": 3}
    assert record["metadata"] == {"graph name": "g", "license": "MIT"}
    assert [tuple(tensor.values()) for tensor in (*record["inputs"], *record["outputs"])] == [
        ("x", "f32", ["batch", 4, "?"]),
        ("text", "string", [2]),
        ("c", "bool", []),
        ("y", "f32", ["batch", 4]),
        ("scores", "sequence<map<i64, f32>>", None),
        ("z", None, None),
    ]
    assert [tensor["node"] for tensor in record["initializers"]] == ["weight_0", "if_2/then_branch/weight_0"]
    assert (record["parameter_count"], record["weight_bytes"]) == (7, 28)


def test_weight_bytes_are_those_in_the_file(tmp_path):
    packed = helper.make_tensor("packed", TensorProto.INT4, [10], [1] * 10)
    values, indices = numpy_helper.from_array(np.float32([1]), "sparse"), numpy_helper.from_array(np.int64([5]))
    constant = helper.make_node("Constant", [], ["table"], value=numpy_helper.from_array(np.ones(100, np.float16)))
    graph = helper.make_graph([constant], "g", [], [helper.make_empty_tensor_value_info("table")], [packed])
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [50]))
    record = read_file_record(helper.make_model(graph), tmp_path)
    assert [(tensor["name"], tensor["dtype"], tensor["bytes"]) for tensor in record["initializers"]] == [
        ("packed", "int4", 5),
        ("sparse", "sparse f32", 12),
        ("table", "f16", 200),
    ]


@pytest.mark.parametrize("version_tag", ["Runtime_version", 'info name="OpenVINO Runtime"'])
def test_header_of_ir(version_tag, tmp_path):
    net = Network()
    net.add_result(net.add_layer("Add", net.add_input("x", "?,1..8,3"), np.ones(3, np.float32), opset=8))
    path = net.save(tmp_path / "net.xml")
    runtime_info = f'<rt_info><{version_tag} value="2026.1"/><info><labels value="a b"/></info></rt_info></net>'
    path.write_text(path.read_text().replace("</net>", runtime_info))
    record = build_file_record(load_graph(path))
    assert (record["format"], record["producer"]) == ("OpenVINO IR 11", "OpenVINO 2026.1")
    assert (record["opsets"], record["metadata"]["info.labels"]) == ({"openvino": 8}, "a b")
    assert record["inputs"] == [{"name": "x", "dtype": "f32", "shape": ["?", "1..8", 3]}]
    assert (len(record["outputs"]), record["parameter_count"], record["weight_bytes"]) == (1, 3, 12)


@pytest.mark.parametrize(("weights", "expected"), [(False, "withheld"), (True, "0.485")])
def test_capture_has_metadata_values_only_with_weights(weights, expected, tmp_path):
    text = (
        '<ir_version: 10, opset_import: ["": 21], metadata_props: ["mean": "0.485"]> g (float[2] x) => (y) {y = Neg(x)}'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    stridescope.compile(tmp_path / "model.onnx", device="reference").capture(
        tmp_path / "a.stridescope", weights=weights
    )
    assert reports.load(tmp_path / "a.stridescope").document["model"]["file"]["metadata"]["mean"] == expected
