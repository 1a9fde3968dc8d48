"""OpenVINO's CPU plugin as an engine: its graph, times, values, passes and options."""

import os
import re

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import stridescope
from engines import openvino_models as models
from models.quantized_graphs import QdqBuilder
from stridescope import Override
from stridescope.backends.openvino import config, counters, frontend, limitations, pass_tracer, passes
from stridescope.backends.openvino.variants import ReplayCompiler, SourceCompiler
from stridescope.engines.session import EngineSession
from stridescope.engines.source_values import SourceEvaluator, compute_tie_bounds
from stridescope.engines.streaming import stream_inspection
from stridescope.errors import DeviceError, InputError, ModelError
from stridescope.options import InputSpec, Options

pytestmark = pytest.mark.slow
SUFFIXES = [".onnx", ".xml"]


def open_session(path, dims=None, **options):
    return EngineSession.from_source(path, Options(engine="openvino", **options), InputSpec(dims=dims or {}))


def get_source_ops(session, node):
    return [session.source_model.nodes[node_id]["op"] for node_id in node.origin]


def assert_values_match_source(session):
    """Return the values of the stored tensors, which must equal numpy's."""
    tensors = session.stored_tensors
    values = session.model.read_values(session.inputs, [tensor.name for tensor in tensors.values()])
    reference = stridescope.compile(session.source_model.path, device="reference", disable_passes=["fuse-epilogues"])
    debugger = reference.debug(session.inputs)
    for name, tensor in tensors.items():
        assert values[tensor.name].logical.shape == tensor.shape
        assert_allclose(values[tensor.name].logical, debugger.value(name), atol=1e-4, err_msg=name)
    return values


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_graph_has_fusions_formats_and_reorders(suffix, tmp_path):
    session = open_session(models.save_residual_model(tmp_path, suffix))
    graph, records = session.read_final_graph(0.01)
    convolutions = [node for node in graph.nodes if node.op == "Convolution"]
    assert [len(node.origin) for node in convolutions] == [2, 1, 3, 1, 3]
    source_names = [node.outputs[0].source_name for node in convolutions]
    assert source_names == ["first", "inner_a", "second", "inner_b", "third"]
    assert all(node.kernel and node.time_us is not None for node in convolutions)
    assert not convolutions[0].outputs[0].format.is_planar
    reorder = next(record for record in records.values() if record["op"] == "Reorder")
    assert re.match(r"Input input_0 produces bfyx; Convolution \S+ needs ", reorder["in_place"]["reason"])
    assert all(node.origin for node in graph.nodes if node.kind != "constant")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_dynamic_model_has_concrete_shapes_and_confirmed_names(suffix, tmp_path):
    session = open_session(models.save_attention_model(tmp_path, suffix))
    for length in (3, 5):
        session = session.clone_with_inputs({"x": models.make_weights(2, length, 16)})
        graph = session.read_final_graph(0.01).graph
        assert all(isinstance(size, int) for node in graph.nodes for tensor in node.outputs for size in tensor.shape)
        assert session.stored_tensors["y"].shape == (2, 2, length, length)
        assert_values_match_source(session)


def test_name_of_a_tensor_that_a_pass_rescaled_is_dropped(tmp_path):
    text = """g (float[1, 4, 16] x) => (float[1, 8, 4, 2] y) <int64[4] target = {1, 4, 2, 8}, float scale = {3.0}> {
        product = MatMul(x, w) heads = Reshape(product, target) moved = Transpose<perm=[0, 3, 1, 2]>(heads)
        scaled = Mul(moved, scale) y = Softmax(scaled)
    }"""
    session = open_session(models.save_model(tmp_path, text, w=models.make_weights(16, 16)))
    assert "heads" not in session.stored_tensors
    assert_values_match_source(session)


def test_transpose_that_became_a_reorder_keeps_its_origin(tmp_path):
    text = "g (float[1, 16, 8, 8] x) => (float[1, 8, 8, 16] y) { c = Conv(x, w) y = Transpose<perm=[0, 2, 3, 1]>(c) }"
    session = open_session(models.save_model(tmp_path, text, w=models.make_weights(16, 16, 1, 1)))
    assert session.final_graph.graph.nodes[-2].origin == ["transpose_1"]
    assert_values_match_source(session)


def test_names_with_commas_and_unused_inputs(tmp_path):
    text = 'g (float[2, 4] x, float[2] unused) => (float[2, 4] y) { ["a,b"] s = Softmax(x) ["/c,a"] y = Softmax(s) }'
    session = open_session(models.save_model(tmp_path, text))
    assert session.stored_tensors.keys() == {"s", "y"}
    assert [node.name for node in session.final_graph.graph.nodes if node.kind == "output"] == ["y"]


def test_values_keep_the_fusion_in_two_compiles(tmp_path, monkeypatch):
    session, calls = open_session(models.save_residual_model(tmp_path)), []
    compile_variant = ReplayCompiler.compile_variant
    monkeypatch.setattr(ReplayCompiler, "compile_variant", lambda *args: calls.append(1) or compile_variant(*args))
    values = assert_values_match_source(session)
    assert len(calls) == 2
    assert not any(value.caveat for value in values.values())


@pytest.mark.parametrize("is_negligible", [True, False])
def test_counters_stay_on_only_if_their_cost_is_negligible(is_negligible, tmp_path, monkeypatch):
    monkeypatch.setattr(counters, "is_overhead_negligible", lambda *_: is_negligible)
    session = open_session(models.save_residual_model(tmp_path))
    list(stream_inspection(session, run=True, loads_passes=False))
    request = session.model._request
    assert request.compiled_model.get_property("PERF_COUNT") == ("YES" if is_negligible else "NO")
    assert ("_blob" in vars(session.model._compiler)) is not is_negligible
    assert session.timed_run["summary"]["kernel_time_ms"] > 0
    assert_values_match_source(session)
    assert not any(node.time_us for node in session.read_final_graph(None).graph.nodes)
    assert any(node.time_us for node in session.read_final_graph(0.01).graph.nodes)


def test_values_from_the_source_model_are_checked_against_the_plan(tmp_path):
    """The GPU plugin's way of reading values, on the CPU."""
    session = open_session(models.save_residual_model(tmp_path))
    model = session.model
    network, model._frontend = frontend.convert_model(session.source_model, ())
    model._compiler = SourceCompiler(network, model._frontend, "CPU", {config.PRECISION_HINT: "f32"})
    assert not any(value.caveat for value in assert_values_match_source(session).values())


def test_stateful_model_has_no_hidden_state(tmp_path):
    model = stridescope.compile(models.save_stateful_model(tmp_path), engine="openvino")
    x = models.make_weights(2, 4)
    for _ in range(2):
        assert_allclose(model.run({"x": x, "total": 2 * x})["total.next"], 3 * x, rtol=1e-6)
    assert model.debug({"x": x, "total": 2 * x}).verify()["ok"]


@pytest.mark.parametrize(("time_us", "has_spread"), [(3, False), (40, False), (900, True)])
@pytest.mark.parametrize("warm_up_count", [1, 2])
def test_time_is_recovered_from_running_means(time_us, has_spread, warm_up_count):
    times_us = np.array([50_000, *np.resize([time_us, time_us * 1.1, time_us * 0.9], 39)]).astype(int)
    estimate = counters.estimate_layer_time((times_us.cumsum() // np.arange(1, 41))[warm_up_count - 1 :], warm_up_count)
    assert estimate.time_us == pytest.approx(time_us, rel=0.03, abs=1.01)
    assert estimate.spread_us == (pytest.approx(0.2 * time_us, rel=0.2) if has_spread else None)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_passes_lead_from_the_file_to_the_runtime_graph(suffix, tmp_path):
    session = open_session(models.save_attention_model(tmp_path, suffix, shape="1, 4"))
    by_name = {engine_pass.name: engine_pass for engine_pass in session.model.iterate_passes(session.inputs)}
    assert next(iter(by_name)) == "Frontend"
    assert by_name["SnippetsTokenization"].required_reason is None
    assert by_name["ConvertMatMulToFC"].required_reason
    [node] = [node for node in by_name["ConvertMatMulToFC"].graph.nodes if node.op == "FullyConnected"]
    assert (get_source_ops(session, node), node.outputs[0].source_name) == (["MatMul"], "qk")


def test_tracing_writes_no_weights(tmp_path):
    session = open_session(models.save_attention_model(tmp_path))
    (directory := tmp_path / "trace").mkdir()
    trace = passes.run_tracer(pass_tracer.TraceRequest(session.source_model, (), "CPU", {}), directory)
    assert len(trace.passes) > 10
    assert all(os.path.islink(directory / run.file_name.replace(".xml", ".bin")) for run in trace.passes)


def test_disabled_pass_and_forbidden_fusion_change_the_graph(tmp_path):
    path = models.save_attention_model(tmp_path, shape="1, 4")
    assert "Subgraph" in {node.op for node in open_session(path).final_graph.graph.nodes}
    session = open_session(path, disabled_passes=("SnippetsTokenization",), thread_count=1)
    assert "Subgraph" not in {node.op for node in session.final_graph.graph.nodes}
    assert "SnippetsTokenization" not in session.model.list_optional_passes()
    session = open_session(models.save_residual_model(tmp_path), overrides=(Override("relu_1", "no-fusion"),))
    assert {"stem", "first"} <= session.stored_tensors.keys()
    assert session.run_model().keys() == {"y"}
    assert_values_match_source(session)


@pytest.mark.parametrize("weight_limit", [63, 127])
def test_saturation_is_the_only_error_of_a_quantized_model(weight_limit, tmp_path):
    model = stridescope.compile(models.save_quantized_model(tmp_path, weight_limit), engine="openvino")
    verification = model.debug({"x": np.full((1, 16, 4, 4), 2.55, np.float32)}).verify()
    saturates = weight_limit == 127 and limitations.measure_saturation()
    assert (verification["ok"], "saturate" in verification["reason"]) == (not saturates, saturates)


@pytest.mark.parametrize(
    ("op", "attributes"), [("GlobalAveragePool", {}), ("AveragePool", {"kernel_shape": [2, 2]}), ("Relu", {})]
)
def test_a_layer_whose_scale_was_moved_after_it_raises_no_false_alarm(op, attributes, tmp_path):
    builder = QdqBuilder()
    x = builder.add_quantizers(builder.add_input(1, 16, 4, 4), zero_point=np.uint8(0))
    x = builder.add_quantizers(builder.add_conv(x, 16, 16, 1, 1), zero_point=np.uint8(0))
    x = builder.add_op("Flatten", builder.add_op(op, x, **attributes))
    builder.add_op("Sin", x, name="y")
    onnx.save(builder.build_model("y"), path := tmp_path / "model.onnx")
    verification = stridescope.compile(path, engine="openvino").debug(builder.inputs).verify()
    assert verification["ok"], verification["reason"]


def test_signed_levels_are_read_as_in_the_source_model(tmp_path):
    builder = QdqBuilder()
    x = builder.add_quantizers(builder.add_input(1, 16, 4, 4), zero_point=np.int8(-7), name="levels")
    builder.add_conv(x, 16, 16, 1, 1, name="y")
    onnx.save(builder.build_model("y"), path := tmp_path / "model.onnx")
    session, x = open_session(path), np.round(builder.inputs["x0"] * 16) / 16
    [value] = session.model.read_values({"x0": x}, [session.stored_tensors["levels"].name]).values()
    assert (value.logical.dtype, value.logical.tolist()) == (np.int8, (x * 16 - 7).tolist())


def test_quantizer_may_round_only_a_tie_the_other_way(tmp_path):
    """OpenVINO adds the zero point before it rounds to even, so an odd one changes each tie."""
    text = """g (float[8] x) => (float[8] y) <float scale = {0.5}, uint8 zero = {3}> {
        levels = QuantizeLinear(x, scale, zero) y = DequantizeLinear(levels, scale, zero)
    }"""
    session = open_session(models.save_model(tmp_path, text))
    ties = np.arange(8, dtype=np.float32) / 2 + 0.25
    assert stridescope.compile(session.source_model.path, engine="openvino").debug({"x": ties}).verify()["ok"]
    for offset, expected_width in ((0, 0.5), (0.01, 0)):
        evaluator = SourceEvaluator(session.clone_with_inputs({"x": ties + offset}).reference.prepare_run())
        nodes, _ = evaluator.find_boundary("y", ())
        lower, upper = compute_tie_bounds(evaluator.create_local_run(nodes, {}), [node.id for node in nodes])
        assert_allclose(upper - lower, expected_width)


@pytest.mark.parametrize("low", [0, -0.5, -2 * 128 / 127])
def test_levels_of_a_fake_quantize_are_read_as_its_values(low, tmp_path):
    session = open_session(models.save_fake_quantized_model(tmp_path, low))
    assert {session.stored_tensors[name].dtype for name in ("first", "second")} <= {"u8", "i8"}
    [value] = session.model.read_values(session.inputs, [session.stored_tensors["first"].name]).values()
    assert value.quantization_step == pytest.approx((2 - low) / 255)
    assert_allclose(value.logical, session.inputs["x"].clip(low, 2), atol=0.51 * (2 - low) / 255)
    # Without VNNI, oneDNN also rounds the weights of a product with signed activations.
    if low >= -0.5:
        assert stridescope.compile(session.source_model.path, engine="openvino").debug().verify()["ok"]


def test_notice_names_the_default_precision_of_the_plugin():
    device = config.describe_device("CPU")
    [notice] = config.list_precision_notices(Options(engine="openvino", precision="f16"), device)
    assert re.search("in f16, but OpenVINO's default on CPU is (f32|bf16)", notice)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"disabled_passes": ("ConstantFolding",)}, InputError, "cannot disable 'ConstantFolding' on CPU; choose from"),
        ({"device": "abacus"}, DeviceError, "no device that matches 'abacus'; choose from CPU"),
    ],
)
def test_invalid_option_is_rejected(options, error_type, message, tmp_path):
    with pytest.raises(error_type, match=message):
        open_session(models.save_residual_model(tmp_path), **options).load_model()


def test_unsupported_op_is_reported_in_one_line(tmp_path):
    path = models.save_model(tmp_path, "g (float[2, 2] x) => (float y) { y = Imaginary(x) }")
    with pytest.raises(ModelError, match=r"OpenVINO cannot read model\.onnx: .*Imaginary") as error:
        open_session(path).load_model()
    assert not re.search(r"\n|\.cpp", str(error.value))
