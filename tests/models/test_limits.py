"""A small file that exceeds a limit is rejected before the memory is allocated."""
# ruff: noqa: E501

import tracemalloc

import numpy as np
import onnx
import pytest

import stridescope
from models.model_factories import ModelRunner, parse_model
from models.networks import Network
from stridescope.errors import DeviceError, ModelError, StridescopeError
from support import get_device


def build_function_chain(count, body):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    definitions = (
        f"{header} F{index} (x) => (y) {{ {body.replace('NEXT', f'local.F{index + 1}')} }}" for index in range(count)
    )
    return parse_model(
        f"g (float[1] x) => (y) {{ y = local.F0(x) }} {' '.join(definitions)} {header} F{count} (x) => (y) {{ y = Neg(x) }}"
    )


def build_nested_branches(depth):
    body = "y = Neg(x)"
    for _ in range(depth):
        body = f"y = If(c) <then_branch = a () => (y) {{ {body} }}, else_branch = b () => (y) {{ y = Abs(x) }}>"
    return parse_model(f"g (float[1] x, bool c) => (y) {{ {body} }}")


def build_doubling_chain(op, count):
    nodes = " ".join(f"v{index + 1} = {op}(v{index}, v{index})" for index in range(count))
    return parse_model(
        f"g (float[1] x) => (y) <int64[1] n = {{5000}}> {{ v0 = ConstantOfShape(n)  {nodes}  y = Add(x, v{count}) }}"
    )


HUGE_CONSTANT_PREFIX = "g (float[1] x) => (y) <int64[2] n = {1000000, 1000000}> { big = ConstantOfShape(n)  "
REJECTED_CASES = {
    "functions that multiply": (build_function_chain(20, "a = NEXT(x)  y = NEXT(a)"), "limit of 200,000 nodes"),
    "a function that calls itself": (build_function_chain(1, "y = local.F0(x)"), "deeper than the limit of 30"),
    "nesting": (build_nested_branches(31), "deeper than the limit of 30"),
    "rank": (parse_model(f"g (float{[1] * 33} x) => (y) {{ y = Neg(x) }}"), "limit of 32"),
    "a huge constant": (parse_model(HUGE_CONSTANT_PREFIX + "y = Add(x, big) }"), "1,000,000,000,000 elements; the limit is"),
    "a sum of a huge constant": (parse_model(HUGE_CONSTANT_PREFIX + "e = Exp(big)  s = ReduceSum(e)  y = Add(x, s) }"), "elements; the limit is"),
    "a shape from a huge constant": (parse_model(HUGE_CONSTANT_PREFIX + "s = Cast <to = 7> (big)  y = Reshape(x, s) }"), "Reshape .* cannot run"),
    "a constant that doubles": (build_doubling_chain("Concat <axis = 0>", 40), "elements; the limit is"),
}  # fmt: skip


@pytest.mark.parametrize(("model", "message"), REJECTED_CASES.values(), ids=REJECTED_CASES)
def test_model_over_a_limit_is_rejected(model, message):
    tracemalloc.start()
    try:
        with pytest.raises(StridescopeError, match=message):
            ModelRunner(model, "reference").run(x=np.float32([1]))
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_model_within_the_limits_runs():
    assert ModelRunner(build_nested_branches(30), "reference").run(x=np.float32([2]), c=True)["y"] == -2
    # Each use of a lazy constant computes it again, so folding all of this would take 2**60 steps.
    assert (ModelRunner(build_doubling_chain("Add", 60), "reference").run(x=np.float32([2]))["y"] == 2).all()


def test_model_too_large_for_the_device_reports_its_size(tmp_path):
    count = get_device().handle.global_mem_size // 10**8 + 1
    model = parse_model(f"g (float[1] x) => (y) {{ y = Sum(x, {', '.join(f'w{index}' for index in range(count))}) }}")
    for index in range(count):
        tensor = model.graph.initializer.add(name=f"w{index}", data_type=1, dims=[25_000_000], data_location=1)
        tensor.external_data.add(key="location", value="weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(DeviceError, match=rf"the model needs {count * 100:,} MB, and .* has"):
        stridescope.compile(tmp_path / "model.onnx", get_device()).run({"x": [1]})


def test_ir_limits(tmp_path):
    net = inner = Network()
    for _ in range(31):
        inner.add_layer("Loop")
        inner.attach_body(body := Network(net, "body"), [], [])
        inner = body
    with pytest.raises(ModelError, match="deeper than the limit of 30"):
        stridescope.compile(net.save(tmp_path / "net.xml"))
    entities = "".join(f'<!ENTITY e{index + 1} "{f"&e{index};" * 10}">' for index in range(12))
    (tmp_path / "net.xml").write_text(f'<!DOCTYPE net [<!ENTITY e0 "ha">{entities}]><net version="11">&e12;</net>')
    with pytest.raises(ModelError, match="is not XML"):
        stridescope.compile(tmp_path / "net.xml")


def test_deeply_nested_text_is_rejected(tmp_path):
    (tmp_path / "model.onnxtxt").write_text("g (" + "seq(" * 100_000)
    with pytest.raises(ModelError, match="deeper than the limit"):
        stridescope.compile(tmp_path / "model.onnxtxt")


def test_dense_size_of_a_sparse_weight_is_limited():
    model = parse_model("g (float[1] x) => (y) { y = Add(x, w) }")
    values_and_indices = onnx.numpy_helper.from_array(np.float32([3]), "w"), onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*values_and_indices, [3]))
    assert ModelRunner(model, "reference").run(x=np.float32([1]))["y"].tolist() == [1, 4, 1]
    model.graph.sparse_initializer[0].dims[0] = 10**12
    with pytest.raises(ModelError, match="too large to store as a dense"):
        ModelRunner(model, "reference").run(x=np.float32([1]))
