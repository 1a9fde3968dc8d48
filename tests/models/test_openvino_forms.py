"""Narrow weights, indices out of range, detection heads and unsupported layers in an IR."""

from xml.etree.ElementTree import SubElement

import numpy as np
import pytest

import stridescope
from models.model_factories import generate_floats, generate_integers
from models.networks import Network
from models.openvino_cases import I32, F, LayerCase
from models.openvino_vision_cases import CASES
from models.test_openvino_sweep import assert_outputs_match, run_plugin
from stridescope.errors import InputError, ModelError
from stridescope.importers.registry import load_graph
from stridescope.passes.placeholders import find_placeholder_types
from support import import_openvino

PACKED_WEIGHTS = {
    "u1": ([0b10000011, 0b10000000], [1, 0, 0, 0, 0, 0, 1, 1, 1]),
    "u2": ([0b00111001, 0b10], [1, 2, 3, 0, 2]),
    "u3": ([0b11010001, 0b01011000], [1, 2, 3, 4, 5]),
    "u6": ([0b10000001, 0b00110000, 0b10], [1, 2, 35]),
}


@pytest.mark.parametrize("element_type", PACKED_WEIGHTS)
def test_narrow_weights_are_unpacked(element_type, tmp_path):
    net, (data, expected) = Network(), PACKED_WEIGHTS[element_type]
    weights = net.add_constant(np.uint8(data), element_type=element_type, shape=len(expected))
    net.add_result(
        net.add_layer("Add", net.add_input("x", ""), net.add_layer("Convert", weights, destination_type="f32"))
    )
    assert_outputs_match(net.save(tmp_path / "net.xml"), F(0), [F(expected)])


def test_narrow_weights_of_an_older_release_are_rejected(tmp_path):
    net = Network()
    net.add_result(net.add_constant(np.uint8([0b11010001]), element_type="u3", shape=2))
    path = net.save(tmp_path / "net.xml")
    version = '<rt_info><Runtime_version value="2025.3.0-19807"/></rt_info>'
    path.write_text(path.read_text().replace("</net>", f"{version}</net>"))
    [error] = [node.error for node in load_graph(path) if node.error]
    assert "u3 from OpenVINO 2025.3, whose bit order may differ" in error


@pytest.mark.slow
@pytest.mark.parametrize("bit_count", [1, 2, 3, 4, 6])
def test_compressed_matmul_matches_numpy(bit_count, tmp_path):
    ov, levels, x = import_openvino(), generate_integers(0, 2**bit_count, 24, 64), generate_floats(3, 64)
    ops, scales = ov.opset13, generate_floats(24, 1)
    packed = ov.op.Constant(getattr(ov.Type, f"u{bit_count}"), ov.Shape(levels.shape), levels.ravel().tolist())
    weights = ops.multiply(ops.subtract(ops.convert(packed, F), F(1)), scales)
    parameter = ops.parameter(x.shape, F, name="x")
    ov.save_model(ov.Model(ops.matmul(parameter, weights, False, True), [parameter]), tmp_path / "net.xml", False)
    assert_outputs_match(tmp_path / "net.xml", x, [x @ (F(levels - 1) * scales).T], "cpu")


def build_embedding(opset, table_kind):
    net, table = Network(), F(generate_integers(0, 100, 6, 16))
    if table_kind == "packed":
        weights = net.add_layer(
            "Multiply", net.add_layer("Convert", np.uint8(2 * table), destination_type="f32"), F(0.5)
        )
    else:
        weights = net.add_constant(table)
    rows = net.add_layer("Gather", weights, net.add_input("x", "?", "i32"), 0, opset=opset)
    net.add_result(net.add_layer("MatMul", rows, weights, transpose_b=True) if table_kind == "tied" else rows)
    return net, table @ table.T if table_kind == "tied" else table


@pytest.mark.parametrize("device_kind", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("table_kind", ["plain", "packed", "tied"])
def test_gather_8_gives_zeros_out_of_range(table_kind, device_kind, tmp_path):
    net, rows = build_embedding(8, table_kind)
    expected = np.stack([rows[1], 0 * rows[0], rows[0], 0 * rows[0]])
    assert_outputs_match(net.save(tmp_path / "net.xml"), I32([1, 6, -6, -7]), [expected], device_kind)


def test_gather_7_rejects_an_index_out_of_range(tmp_path):
    model = stridescope.compile(build_embedding(7, "plain")[0].save(tmp_path / "net.xml"), "reference")
    with pytest.raises(InputError, match="out of range"):
        model.run({"x": I32([6])})


@pytest.mark.slow
@pytest.mark.parametrize(
    "type",
    ["PriorBox", "DetectionOutput", "RegionYolo", "ReorgYolo", "NV12toRGB", "I420toBGR", "FakeConvert", "Gather"],
)
def test_kernels_match_openvino(type, tmp_path):
    for index in (0, -1):
        case = CASES[type][index]
        x, path = np.asarray(case.inputs[0]), case.save(tmp_path / f"net_{index}.xml")
        assert_outputs_match(path, x, run_plugin(path, x), "cpu")


def test_lstm_cell_1_reads_its_weights_format(tmp_path):
    inputs = [generate_floats(*shape) for shape in ((2, 5), (2, 3), (2, 3), (12, 5), (12, 3), (12,))]
    path = LayerCase("LSTMCell", 4, tuple(inputs), {"hidden_size": 3}, 2).save(tmp_path / "fico.xml")
    expected = stridescope.compile(path, "reference").run({"x": inputs[0]}).values()
    inputs[3:] = (np.roll(weights, -3, 0) for weights in inputs[3:])
    case = LayerCase("LSTMCell", 1, (*inputs, np.zeros(9, F)), {"hidden_size": 3, "weights_format": "icof"}, 2)
    assert_outputs_match(case.save(tmp_path / "icof.xml"), inputs[0], expected)


DELEGATED_CASES = {
    "dynamic shape": LayerCase(
        "ROIPooling", 2, (generate_floats(1, 2, 6, 6), F([[0, 0, 1, 4, 5]])),
        {"pooled_h": 2, "pooled_w": 2, "spatial_scale": 1, "method": "max"},
    ),
    "data-dependent shape": LayerCase(
        "NonMaxSuppression", 9,
        (F([[[0, 0, 1, 1], [0, 0.1, 1, 1.1]]]), F([[[0.9, 0.8]]]), np.int64(2), F(0.9), F(0.1), F(0.5)),
        {"box_encoding": "corner"}, 3,
    ),
    "large constant": LayerCase(
        "ROIPooling", 2, (generate_floats(1, 2, 6, 6), F([[0, 0, 1, 4, 5]] * 300)),
        {"pooled_h": 2, "pooled_w": 2, "spatial_scale": 1, "method": "max"},
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("case", DELEGATED_CASES.values(), ids=DELEGATED_CASES)
def test_unsupported_layer_runs_in_openvino(case, monkeypatch, tmp_path):
    path = case.save(tmp_path / "net.xml", is_dynamic=case is DELEGATED_CASES["dynamic shape"])
    with pytest.raises(ModelError, match="not supported"):
        stridescope.compile(path, "reference").run({"x": case.inputs[0]})
    monkeypatch.delenv("STRIDESCOPE_NO_DELEGATION")
    assert_outputs_match(path, case.inputs[0], run_plugin(path, case.inputs[0]))


@pytest.mark.parametrize(("sizes", "expected"), [(("2", "5"), ["f32 [2, 5]"]), (("-1", "5"), []), ((), [])])
def test_unsupported_layer_has_its_declared_type(sizes, expected, tmp_path):
    net = Network()
    result = net.add_layer("Magic", net.add_input("x", "2,3"))
    port = net.layers[-1].find("output/port")
    port.set("precision", "FP32")
    for size in sizes:
        SubElement(port, "dim").text = size
    net.add_result(net.add_layer("ReLU", result))
    graph = load_graph(net.save(tmp_path / "net.xml"))
    assert list(map(str, find_placeholder_types(graph, graph["magic_1"], {}))) == expected
