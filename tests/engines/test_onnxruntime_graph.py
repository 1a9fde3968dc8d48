"""ONNX Runtime's optimized graph: layouts, source tensors, times and memory."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engines import onnxruntime_models as models
from stridescope.backends.onnxruntime import engine, sessions
from stridescope.backends.onnxruntime import model as model_module
from stridescope.backends.onnxruntime.pass_log import parse_log
from stridescope.engines.session import EngineSession
from stridescope.engines.verify import EngineVerifier
from stridescope.errors import DeviceError, InputError, ModelError
from stridescope.messages import run_to_completion
from stridescope.options import Options
from stridescope.overrides import Override
from support import import_onnxruntime


@pytest.fixture
def open_session(tmp_path):
    import_onnxruntime()
    opened_sessions = []

    def open_case(case, has_node_names=True, save_options=None, **options):
        model = case if isinstance(case, onnx.ModelProto) else models.build_model(*case, has_node_names)
        inputs = models.generate_inputs(model)
        onnx.save(model, path := tmp_path / f"model{len(opened_sessions)}.onnx", **save_options or {})
        options = Options(engine="onnxruntime", thread_count=1, **options)
        opened_sessions.append(EngineSession.from_source(path, options, inputs))
        return opened_sessions[-1]

    yield open_case
    for session in opened_sessions:
        session.close()


@pytest.fixture
def block_size():
    import_onnxruntime()
    return sessions.measure_block_size() or pytest.skip("ONNX Runtime has no NCHWc kernels for this CPU")


def list_kernels(graph):
    return [node for node in graph.nodes if node.kind in ("compute", "reorder")]


def assert_verifies(session):
    verification = run_to_completion(EngineVerifier(session).verify_nodes())
    assert verification["ok"], verification["reason"]


@pytest.mark.parametrize("has_node_names", [True, False], ids=["named", "unnamed"])
@pytest.mark.parametrize("case", models.CASES.values(), ids=models.CASES.keys())
def test_every_tensor_holds_the_value_of_its_source_tensor(open_session, case, has_node_names):
    session = open_session(case, has_node_names)
    for node in list_kernels(session.read_final_graph(0).graph):
        assert node.origin and node.time_us is not None and node.spread_us is not None, node
        assert all(tensor.source_name and tensor.format and tensor.shape for tensor in node.outputs), node
    assert_verifies(session)
    tensors = [tensor for node in list_kernels(session.final_graph.graph) for tensor in node.outputs]
    values = session.model.read_values(session.inputs, [tensor.name for tensor in tensors])
    for tensor in tensors:
        first_value = values[session.stored_tensors[tensor.source_name].name].logical
        assert values[tensor.name].logical.shape == tensor.shape
        assert_allclose(values[tensor.name].logical, first_value, rtol=1e-3, atol=1e-6)


def test_blocked_conv_absorbs_a_residual_add_and_pads_its_channels(open_session, block_size):
    session = open_session(models.RESIDUAL)
    nodes = {node.outputs[0].source_name: node for node in list_kernels(session.final_graph.graph) if node.op == "Conv"}
    assert nodes["c"].origin == ["conv_0", "batchnormalization_1", "relu_2"]
    assert nodes["active"].origin[1:] == ["add_5", "relu_6"]
    [tensor] = nodes["padded"].outputs
    assert (tensor.shape, tensor.format.name) == ((1, 21, 6, 5), f"b_fs_yx_fsv{block_size}")
    weights_name = nodes["padded"].inputs[1]
    values = session.model.read_values(session.inputs, [tensor.name, weights_name])
    blocks = values[tensor.name].buffer.reshape(-1, 6, 5, block_size)
    assert len(blocks) == -(-21 // block_size)
    assert_array_equal(blocks[20 // block_size, :, :, 20 % block_size], values[tensor.name].logical[0, 20])
    weights = next(entry for entry in models.build_model(*models.RESIDUAL).graph.initializer if entry.name == "w3")
    assert_array_equal(values[weights_name].logical[:21], onnx.numpy_helper.to_array(weights))


def test_reorders_name_the_op_without_a_blocked_form(open_session, block_size):
    reorders = [node for node in open_session(models.SPLIT).final_graph.graph.nodes if node.kind == "reorder"]
    rules = {(node.op, node.outputs[0].source_name): node.in_place["rule"] for node in reorders}
    assert rules.pop(("ReorderInput", "x")) == rules.pop(("ReorderOutput", "y")) == "planar-model-boundary"
    assert set(rules.values()) == {"no-blocked-kernel"}
    reason = next(node.in_place["reason"] for node in reorders if node.outputs[0].source_name == "b")
    assert reason == "Inferred: the Add has a planar operand, because Split 'layer3' has no NCHWc form."


def test_quantized_tensors_are_channels_last_and_keep_their_signedness(open_session):
    session = open_session(models.CASES["quantized"])
    tensor = session.stored_tensors["aq"]
    assert (tensor.shape, tensor.format.name) == ((1, 4, 6, 4), "byxf")
    assert session.model.read_values(session.inputs, [tensor.name])[tensor.name].logical.dtype == np.int8


def test_views_and_memory_are_inferred_from_the_allocator(open_session):
    graph = open_session(models.RESHAPED_GEMM).read_final_graph(0).graph
    first, gemm, view, _ = nodes = list_kernels(graph)
    assert [node.op for node in nodes] == ["Reshape", "Gemm", "Reshape", "Neg"]
    assert first.origin == gemm.origin == view.origin == ["matmul_0", "add_1"]
    assert (view.in_place["actual"], view.runs, view.copies) == (True, False, False)
    assert view.in_place["reason"].startswith("Inferred: with buffer reuse off")
    assert gemm.live_bytes == view.live_bytes == 6 * 64 * 4 <= graph.arena_bytes

    flatten = open_session(("g (float[2,3] x) => (float[1,6] y) { y = Flatten<axis = 0>(x) }", {}))
    [node] = list_kernels(flatten.final_graph.graph)
    assert (node.in_place["actual"], node.copies) == (False, True)


def test_control_flow_node_has_the_time_and_the_captured_inputs_of_its_body(open_session):
    nodes = list_kernels(open_session(models.CASES["control flow"], has_node_names=False).read_final_graph(0).graph)
    assert [node.op for node in nodes] == ["Exp", "Loop", "Sigmoid"]
    assert "outer" in nodes[1].inputs
    assert "Sigmoid" in nodes[1].attributes["subgraph times, last run"]
    assert nodes[2].start_us >= nodes[1].start_us + nodes[1].time_us / 2


def test_passes_and_rules_lead_to_the_final_graph(open_session, block_size, capfd):
    session = open_session(models.RESIDUAL, disabled_passes=("QuickGeluFusion",))
    passes = {entry.name: entry for entry in session.model.iterate_passes(session.inputs)}
    assert list(passes) == ["Load", "ConvBNFusion", "ConvActivationFusion", "QuickGeluFusion", "NchwcTransformer"]
    assert passes["Load"].required_reason and passes["QuickGeluFusion"].graph is None
    assert all(entry.purpose for entry in passes.values())
    assert [len(list_kernels(passes[name].graph)) for name in list(passes)[:3]] == [10, 9, 8]
    assert session.build_records(passes["NchwcTransformer"].graph).keys() == session.final_graph.nodes.keys()
    assert capfd.readouterr() == ("", "")


def test_log_orders_transformers_by_their_first_change():
    lines = [("A", 0), ("B", 1), ("C", 0), ("A", 1), ("B", 0)]
    log = "".join(f"[I: Apply] GraphTransformer {name} modified: {flag} with status: OK\n" for name, flag in lines)
    for encoding in ("utf-8", "utf-16-le"):
        assert list(parse_log(log.encode(encoding)).items()) == [("B", True), ("C", False), ("A", True)]


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"disabled_passes": ("QuickGeluFusoin",)}, InputError, "no pass .* did you mean QuickGeluFusion"),
        ({"disabled_passes": ("MemcpyTransformer",)}, InputError, "cannot be disabled"),
        ({"device": "azure"}, DeviceError, "has no device 'azure'; choose from cpu"),
    ],
)
def test_invalid_option_is_rejected(open_session, options, error_type, message):
    with pytest.raises(error_type, match=message):
        open_session(models.SPLIT, **options).load_model()


def test_rejected_model_gives_one_line_without_source_positions(open_session, capfd):
    with pytest.raises(ModelError, match=r"^ONNX Runtime cannot load the model: [^\n]*Magic") as error:
        open_session(("g (float[2] x) => (float[2] y) { y = local.Magic(x) }", {})).load_model()
    assert ".cc:" not in str(error.value)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("node_id", ["batchnormalization_1", "relu_2"])
def test_no_fusion_override_works_with_external_data(open_session, node_id):
    save_options = {"save_as_external_data": True, "size_threshold": 0}
    session = open_session(models.RESIDUAL, save_options=save_options, overrides=(Override(node_id, "no-fusion"),))
    assert [node_id] in [node.origin for node in session.final_graph.graph.nodes]
    assert list(session.run_model()) == [node.name for node in session.final_graph.graph.nodes if node.kind == "output"]
    assert_verifies(session)


def test_names_with_quotes_and_control_characters_survive_the_profile(open_session):
    model = models.build_model(*models.SPLIT)
    for index, node in enumerate(model.graph.node):
        node.name = f'a"b\\c\né{index}'
    assert all(node.time_us is not None for node in list_kernels(open_session(model).read_final_graph(0).graph))


def test_absolute_error_of_an_approximated_sigmoid_is_no_fault(open_session):
    case = "g (float[64] x) => (float[64] y) <float shift = {-17}> { low = Add(x, shift)  y = Sigmoid(low) }"
    assert_verifies(open_session((case, {})))


def test_saturating_kernel_is_reported_with_its_remedy(open_session):
    case = (
        "g (float[1,64] x) => (int32[1,4] y) { q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, z) }",
        {"w": np.full((64, 4), 127, np.int8)},
    )
    session = open_session(case)
    verification = run_to_completion(EngineVerifier(session).verify_nodes())
    assert bool(session.final_graph.graph.notices) == (not verification["ok"])
    assert verification["ok"] or "session.x64quantprecision" in verification["reason"]


def test_provider_that_compiles_nodes_shows_its_profile(open_session, monkeypatch):
    def create_unsavable_session(config):
        if config.saved_path:
            raise ModelError("Unable to serialize model as it contains compiled nodes.")
        return sessions.create_session(replace(config, optimization_level="disabled"))

    monkeypatch.setattr(model_module, "create_session", create_unsavable_session)
    session = open_session(models.SPLIT)
    graph = session.final_graph.graph
    assert "only its profile" in graph.notices[0]
    assert {node.origin[0] for node in graph.nodes if node.op == "Conv"} == {"conv_0", "conv_4", "conv_6"}
    assert all(node.time_us is not None and node.outputs[0].shape for node in graph.nodes)
    assert list(session.model.iterate_passes(session.inputs)) == []


def test_devices_exclude_remote_providers(monkeypatch):
    providers = ["CUDAExecutionProvider", "AzureExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(import_onnxruntime(), "get_available_providers", lambda: providers)
    assert [(device["id"], device["kind"]) for device in engine.list_devices()] == [("cpu", "cpu"), ("cuda", "gpu")]


def test_graph_reader_does_not_import_onnxruntime():
    script = "import sys, stridescope.backends.onnxruntime.graph_reader; sys.exit('onnxruntime' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
