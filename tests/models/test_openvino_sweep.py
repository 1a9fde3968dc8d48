"""Every IR converter against OpenVINO, with static and with dynamic input shapes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import stridescope
from models.model_factories import generate_floats
from models.networks import Network
from models.openvino_vision_cases import CASES
from stridescope.importers.openvino.ops import CONVERTERS
from stridescope.importers.openvino.ops.registry import LAST_CHECKED_OPSET
from stridescope.importers.openvino.ops.specification import ATTRIBUTES, is_attribute_defined
from support import assert_outputs_equal, import_openvino


def run_plugin(path, x):
    settings = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": 1}
    return list(import_openvino().Core().compile_model(path, "CPU", settings)([x]).values())


def run_reference(path, x):
    ov = import_openvino()
    model = ov.Core().read_model(path)
    node = model.get_results()[0].input_value(0).get_node()
    node.input(0).replace_source_output(ov.op.Constant(x).output(0))
    node.validate_and_infer_types()
    outputs = [ov.Tensor(port.get_element_type(), port.get_partial_shape().get_min_shape()) for port in node.outputs()]
    assert node.evaluate(outputs, [ov.Tensor(np.array(port.get_node().data)) for port in node.input_values()])
    return [tensor.data.copy() for tensor in outputs]


def assert_outputs_match(path, x, expected, device="reference"):
    outputs = stridescope.compile(path, device).run({"x": x})
    assert_outputs_equal(outputs, dict(zip(outputs, expected, strict=True)))


def test_every_converter_has_cases():
    covered = {*CASES, "If", "Loop", "TensorIterator"}
    assert {name.lower() for name in CONVERTERS} == {name.lower() for name in covered}


@pytest.mark.slow
@pytest.mark.parametrize("type", CASES)
def test_layer_matches_openvino(type, tmp_path):
    for index, case in enumerate(CASES[type]):
        # OpenVINO maps the weights, so no file is written twice.
        x, path = np.asarray(case.inputs[0]), case.save(tmp_path / f"static_{index}.xml")
        try:
            expected = (run_plugin if case.oracle == "plugin" else run_reference)(path, x)
            assert_outputs_match(path, x, expected)
            if index % 3 == 0 or len(CASES[type]) < 50:
                assert_outputs_match(case.save(tmp_path / f"dynamic_{index}.xml", is_dynamic=True), x, expected)
        except Exception as error:
            error.add_note(str(case))
            raise


def test_every_converter_has_an_attribute_list():
    assert ATTRIBUTES.keys() == CONVERTERS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("type", CASES)
def test_attribute_list_matches_openvino_in_every_opset(type, tmp_path):
    core = import_openvino().Core()
    [op_type] = (name for name in ATTRIBUTES if name.lower() == type.lower())
    cases_by_opset = {case.opset: case for case in CASES[type]}
    for opset in range(min(cases_by_opset), LAST_CHECKED_OPSET + 1):
        case = cases_by_opset[max(version for version in cases_by_opset if version <= opset)]
        try:
            model = core.read_model(replace(case, opset=opset).save(tmp_path / f"opset_{opset}.xml"))
        except RuntimeError:
            # An opset without a case of its own may lack the op, or have a version with other inputs.
            assert opset not in cases_by_opset
            continue
        expected = model.get_results()[0].input_value(0).get_node().get_attributes().keys()
        assert {name for name in ATTRIBUTES[op_type] if is_attribute_defined(op_type, opset, name)} == expected, opset


def build_scan(type, axis, part_size, is_reversed, trip_count):
    """A running sum over parts of x, to which a Loop adds its counter in one branch of an If."""
    net, shape = Network(), [4, 6]
    body, shape[axis] = Network(net, "body"), part_size
    chunk, total = (body.add_input(name, ",".join(map(str, shape))) for name in ("chunk", "total"))
    summed, inputs, outputs, leading = body.add_layer("Add", total, chunk), [], [], []
    if type == "Loop":
        counter = body.add_input("counter", "", "i64")
        offset = body.add_layer("Convert", counter, destination_type="f32")
        summed = body.add_layer("If", body.add_layer("Greater", counter, 0), summed, offset)
        for tag, op in (("then_body", "Add"), ("else_body", "Multiply")):
            branch = Network(net, tag)
            a, b = branch.add_input("a", ",".join(map(str, shape))), branch.add_input("b", "")
            body.attach_body(
                branch, [(1, a[0], {}), (2, b[0], {})], [(0, branch.add_result(branch.add_layer(op, a, b)), {})]
            )
        inputs, leading = [(-1, counter[0], {"purpose": "current_iteration"})], [trip_count, True]
        outputs = [(-1, body.add_result(body.add_constant(True)), {"purpose": "execution_condition"})]
    result, first = body.add_result(summed), len(leading)
    slicing = {"axis": axis, "part_size": part_size, "stride": -part_size if is_reversed else part_size}
    slicing |= {"start": -1, "end": 0} if is_reversed else {"start": 0, "end": -1}
    ports = net.add_layer(type, *leading, net.add_input("x", "4,6"), generate_floats(*shape), outputs=2)
    inputs += [(first, chunk[0], slicing), (first + 1, total[0], {})]
    net.attach_body(
        body, inputs, [*outputs, (first + 2, result, {}), (first + 3, result, slicing)], [(result, total[0])]
    )
    for port in ports:
        net.add_result(port)
    return net


@pytest.mark.slow
@pytest.mark.parametrize("type", ["Loop", "TensorIterator"])
def test_control_flow_matches_openvino(type, tmp_path):
    x = generate_floats(4, 6)
    for index, (axis, part_size, is_reversed) in enumerate(itertools.product([0, 1], [1, 2], [False, True])):
        net = build_scan(type, axis, part_size, is_reversed, x.shape[axis] // part_size)
        path = net.save(tmp_path / f"net_{index}.xml")
        assert_outputs_match(path, x, run_plugin(path, x))
