"""What the quantization passes decide, and that the result agrees with ONNX Runtime and with `verify`."""

import json
import re

import numpy as np
import onnx
import pytest

import stridescope
from benchmarks.models_quantized import measure_quantization_error
from models.model_factories import ModelRunner, generate_floats, parse_model
from models.quantized_graphs import QdqBuilder, build_qdq_network
from stridescope.debug.provenance import Provenance
from stridescope.debug.verify import Verifier
from stridescope.messages import run_to_completion
from stridescope.ops.base import Constant
from stridescope.overrides import Override
from stridescope.reports.layout_text import describe_quantization
from stridescope.reports.redaction import redact_document
from stridescope.session.stage_records import build_tensor_records
from support import assert_outputs_equal

SLOW = pytest.mark.slow


def list_decisions(plan):
    return [decision for stage in plan.stages if "quantization" in stage.name for decision in stage.decisions]


def assert_verifies(plan, inputs):
    record = run_to_completion(Verifier(plan, inputs).verify_nodes())
    assert record["ok"], record["reason"]


def count_weight_bytes(plan):
    return sum(node.type.byte_count for node in plan.graph.find_nodes(Constant))


@pytest.mark.parametrize(
    ("device_kind", "policy"),
    [
        ("reference", "best"),
        pytest.param(None, "best", marks=SLOW),
        pytest.param(None, "openvino", marks=SLOW),
    ],
)
def test_network_equals_onnxruntime_where_scales_are_powers_of_two(device_kind, policy):
    model, inputs, names = build_qdq_network()
    runner = ModelRunner(model, device_kind, policy=policy)
    runner.run(**inputs)
    assert_verifies(runner.plan, inputs)
    assert [node.type.dtype for node in runner.plan.graph if node.kernel].count("f32") == 1
    assert {node.id for node in runner.plan.graph if node.op.is_quantized} <= Provenance(runner.plan).lowered_ids.keys()
    if policy == "openvino":
        assert {120, 7, -9} <= {node.layout.halo_value for node in runner.plan.graph if node.layout}
    runner.assert_matches_oracle(**inputs)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    if device_kind == "reference":
        ModelRunner(model, device_kind).assert_matches_oracle(**inputs)


@pytest.mark.parametrize("device_kind", ["reference", pytest.param(None, marks=SLOW)])
def test_each_layer_is_within_one_step_of_onnxruntime(device_kind):
    model, inputs, _ = build_qdq_network(scale_factor=1.1)
    assert measure_quantization_error(model, inputs, device_kind)["max_level_difference"] <= 1
    runner = ModelRunner(model, device_kind)
    runner.run(**inputs)
    assert_verifies(runner.plan, inputs)


def build_attention_scores(b):
    scores = b.add_op("MatMul", b.add_quantizers(b.add_input(4, 8)), b.add_quantizers(b.add_input(8, 4)))
    return b.add_op("Softmax", scores)


def build_blocked_matmul(b, block_size):
    scales = np.full((32 // block_size, 5), 0.25, np.float32) * np.arange(1, 6, dtype=np.float32)
    levels = b.add_constant(np.arange(160).reshape(32, 5).astype(np.int8))
    weights = b.add_op("DequantizeLinear", levels, b.add_constant(scales), axis=0, block_size=block_size)
    return b.add_op("MatMul", b.add_input(3, 32), weights)


DECISION_CASES = {
    "computed operands": (
        lambda b: b.add_op("MatMul", b.add_quantizers(b.add_input(2, 4, 8)), b.add_quantizers(b.add_input(8, 4))),
        ("integer-product", "yes"),
    ),
    "grouped convolution": (
        lambda b: b.add_conv(b.add_quantizers(b.add_input(1, 6, 4, 4)), 4, 3, 1, 1, group=2),
        ("integer-product", "yes"),
    ),
    "float input": (lambda b: b.add_conv(b.add_input(1, 3, 4, 4), 4, 3, 1, 1), ("operand-not-quantized", "no")),
    "scale along the sum": (
        lambda b: b.add_op("Conv", b.add_quantizers(b.add_input(1, 3, 4, 4)), b.add_weights(4, 3, 1, 1, axis=1)),
        ("scale-granularity", "no"),
    ),
    "long sum": (
        lambda b: b.add_op("MatMul", b.add_quantizers(b.add_input(1, 33100)), b.add_weights(33100, 2, axis=1)),
        ("sum-range", "no"),
    ),
    "attention": (build_attention_scores, ("attention-scores", "no")),
    "same parameters": (lambda b: b.add_quantizers(b.add_quantizers(b.add_input(9))), ("keep-8-bit", "yes")),
    "other parameters": (lambda b: b.add_quantizers(b.add_quantizers(b.add_input(9)), -2), ("keep-8-bit", "no")),
    "weights only": (
        lambda b: b.add_op("MatMul", b.add_input(2, 6), b.add_weights(6, 3, axis=1)),
        ("packed-weights", "yes"),
    ),
    "blocks": (lambda b: build_blocked_matmul(b, 8), ("packed-weights", "yes")),
    "blocks within a word": (lambda b: build_blocked_matmul(b, 2), ("packed-weights", "no")),
}


@pytest.mark.parametrize(("build", "expected"), DECISION_CASES.values(), ids=DECISION_CASES.keys())
def test_decision_and_result(build, expected):
    builder = QdqBuilder()
    runner = ModelRunner(builder.build_model(build(builder)), "reference")
    runner.assert_matches_oracle(**builder.inputs)
    assert expected in {(decision.rule, decision.verdict) for decision in list_decisions(runner.plan)}


@pytest.mark.parametrize("override", [("skip", "fold-quantization"), ("no-fusion",)])
def test_override_keeps_one_layer_in_floating_point(override):
    model, inputs, _ = build_qdq_network()
    runner = ModelRunner(model, "reference")
    expected = runner.run(**inputs)
    [node_id] = (node.id for node in runner.plan.graph if node.name == "second" and node.op.is_quantized)
    runner = ModelRunner(model, "reference", overrides=(Override(node_id, *override),))
    assert_outputs_equal(runner.run(**inputs), expected)
    assert [node.id for node in runner.plan.graph if node.op.title == "Conv"] == [node_id]
    assert (node_id, "override") in {(decision.node, decision.rule) for decision in list_decisions(runner.plan)}


def test_records_show_scales_and_true_sizes():
    builder = QdqBuilder()
    x = builder.add_conv(builder.add_quantizers(builder.add_input(1, 3, 4, 4), name="levels"), 4, 3, 1, 1)
    model = builder.build_model(builder.add_quantizers(x, -2, np.int8(-9), "result"), build_blocked_matmul(builder, 8))
    graph = ModelRunner(model, "reference").compiler.get_plan({}).graph
    tensors = [tensor for node in graph for tensor in build_tensor_records(node, node.id) if "quantization" in tensor]
    assert {(tensor["bytes"], *describe_quantization(tensor).values()) for tensor in tensors} == {
        (48, "8-bit", "0.0625", "120"),
        (12, "8-bit", "0.00781 to 0.0156 by channel", "0"),
        (64, "8-bit", "0.25", "-9"),
        (160, "8-bit [5, 32], packed in u32", "one per block of 8", "128"),
    }


def test_exports_withhold_scales_and_zero_points(tmp_path):
    builder = QdqBuilder(scale_factor=16 * 0.123456)
    x = builder.add_quantizers(builder.add_input(1, 3, 4, 4), zero_point=np.uint8(231))
    onnx.save(builder.build_model(builder.add_conv(x, 4, 3, 3, 3, pads=[1] * 4)), tmp_path / "model.onnx")
    document = (
        stridescope.compile(tmp_path / "model.onnx", "reference", policy="openvino").record(builder.inputs).document
    )
    pattern = r"0\.123456|(point|value)\W+231"
    assert re.search(pattern, json.dumps(document))
    assert not re.search(pattern, json.dumps(redact_document(document)))


@SLOW
@pytest.mark.parametrize(("row_length", "zero_point"), [(1500, np.int8(3)), (1504, np.int8(3)), (1504, np.uint8(131))])
def test_costly_function_of_one_tensor_is_a_table(row_length, zero_point):
    builder = QdqBuilder()
    x = builder.add_quantizers(builder.add_input(3, row_length), -6, zero_point, name="levels")
    builder.add_quantizers(builder.add_op("Mul", x, builder.add_op("Sigmoid", x)), -6, np.uint8(20), name="result")
    runner = ModelRunner(builder.build_model("levels", "result"), "cpu")
    runner.assert_matches_oracle(x0=np.resize(np.arange(-131, 126, dtype=np.float32) / 64, (3, row_length)))
    assert "elementwise_table" in {node.kernel for node in runner.plan.graph}


@pytest.mark.parametrize("device_kind", ["reference", pytest.param(None, marks=SLOW)])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_tied_embedding_table_is_stored_once(is_quantized, device_kind):
    source = "table = DequantizeLinear <axis = 0> (levels, scales)" if is_quantized else ""
    model = parse_model(
        f"""g (int64[2, 3] ids) => (float[2, 3, 96] y) {{
            {source}  rows = Gather(table, ids)  columns = Transpose(table)  y = MatMul(rows, columns)
        }}"""
    )
    table = generate_floats(96, 64)
    arrays = {"levels": (30 * table).astype(np.int8), "scales": table[:, 0]} if is_quantized else {"table": table}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    runner = ModelRunner(model, device_kind)
    runner.assert_matches_oracle(ids=[[0, 95, -1], [7, 7, -96]])
    assert count_weight_bytes(runner.plan) <= sum(array.nbytes for array in arrays.values()) + 8


@pytest.mark.parametrize("device_kind", ["reference", pytest.param(None, marks=SLOW)])
@pytest.mark.parametrize(
    ("scales", "expected_rule"),
    [((0.0371, 0.0371, 0.0742), "quantize"), ((0.1, 0.05, 0.2), "quantize"), ((0.0371, 0.0213, 0.0533), "requantize")],
    ids=["equal inputs", "simple ratios", "unrelated"],
)
def test_sum_of_levels_rounds_ties_as_the_file_does(device_kind, scales, expected_rule):
    text = """g (uint8[256, 1] a, int8[256] b) => (uint8[256, 256] y)
        <float a_scale = {{{}}}, float b_scale = {{{}}}, float scale = {{{}}}, uint8 zero = {{120}}> {{
        u = DequantizeLinear(a, a_scale, zero)
        v = DequantizeLinear(b, b_scale)
        total = Add(u, v)
        y = QuantizeLinear(total, scale, zero)
    }}"""
    inputs = {"a": np.arange(256, dtype=np.uint8)[:, None], "b": np.arange(-128, 128, dtype=np.int8)}
    a_scale, b_scale, scale = np.float32(scales)
    total = (np.float32(inputs["a"]) - 120) * a_scale + inputs["b"] * b_scale
    runner = ModelRunner(parse_model(text.format(*scales)), device_kind)
    assert_outputs_equal(runner.run(**inputs), {"y": np.uint8(np.clip(np.rint(total / scale) + 120, 0, 255))})
    assert [decision.rule for decision in list_decisions(runner.plan)] == [expected_rule]
