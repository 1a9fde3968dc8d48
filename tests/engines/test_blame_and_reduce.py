"""Blame and reduction on another engine. The faults are injected, so no release of the engine needs to have them."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest

import stridescope
from engines import onnxruntime_models as models
from inspector.window_driver import WindowDriver
from stridescope.backends.onnxruntime import model as model_module
from stridescope.backends.onnxruntime import pass_catalog, passes
from stridescope.backends.onnxruntime.model import OnnxRuntimeModel
from stridescope.engines.debug_session import EngineDebugSession
from stridescope.engines.session import EngineSession
from stridescope.errors import InputError, ModelError
from stridescope.messages import run_to_completion
from stridescope.options import Options
from stridescope_inspector.models import debug_pages
from support import import_onnxruntime

TRANSPOSED_MATMUL = """g (float[4,3] x, float[4] w) => (float[3] y) {
    e = Exp(x)  t = Transpose<perm = [1, 0]>(e)  product = MatMul(t, w)  y = Neg(product)
}"""


@pytest.fixture
def create_debugger(tmp_path):
    import_onnxruntime()

    def create(case, **options):
        onnx.save(model := models.build_model(*case), tmp_path / "model.onnx")
        compiled = stridescope.compile(tmp_path / "model.onnx", engine="onnxruntime", thread_count=1, **options)
        return compiled.debug(models.generate_inputs(model))

    return create


@pytest.fixture
def corrupt_nodes(monkeypatch):
    """Make the values of the nodes that a predicate selects wrong."""

    def corrupt(is_faulty):
        def read_faulty_values(model, inputs, names):
            values = read_values(model, inputs, names)
            for node in model.read_graph(inputs, None).nodes:
                if node.kind == "compute" and is_faulty(node) and (name := node.outputs[0].name) in values:
                    values[name] = values[name]._replace(logical=values[name].logical + 5)
            return values

        read_values = OnnxRuntimeModel.read_values
        monkeypatch.setattr(OnnxRuntimeModel, "read_values", read_faulty_values)

    return corrupt


@pytest.fixture
def without_log_process(monkeypatch):
    """List the passes from the catalog alone, which saves starting a process."""
    monkeypatch.setattr(passes, "read_applied_transformers", lambda config: dict.fromkeys(pass_catalog.PURPOSES, False))


def test_correct_model_has_nothing_to_blame_or_reduce(create_debugger, tmp_path):
    debugger = create_debugger(models.SPLIT)
    assert debugger.blame()["kind"] == "nothing"
    assert debugger.reduce(tmp_path / "reduced.onnx") is None
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.usefixtures("without_log_process")
@pytest.mark.parametrize(
    ("is_faulty", "expected_passes"),
    [
        (lambda node: node.op == "QuickGelu", ["QuickGeluFusion"]),
        (lambda node: {"conv_0", "batchnormalization_1"} <= set(node.origin), ["ConvBNFusion"]),
        (lambda node: "relu_2" in node.origin[1:], ["ConvActivationFusion", "NchwcTransformer"]),
    ],
    ids=["transformer", "rewrite rule", "second pass takes over"],
)
def test_blame_names_the_passes_to_disable(create_debugger, corrupt_nodes, is_faulty, expected_passes):
    corrupt_nodes(is_faulty)
    blame = create_debugger(models.RESIDUAL).blame()
    assert (blame["kind"], blame["stage"]) == ("pass", expected_passes[0])
    assert blame["disabled_passes"][: len(expected_passes)] == expected_passes
    assert blame["reason"].endswith("the model verifies.")
    assert f'disabled_optimizers=["{expected_passes[0]}"' in blame["code"]
    assert f"disable {expected_passes[0]}" in debug_pages._render_blame(blame)
    assert create_debugger(models.RESIDUAL, disable_passes=blame["disabled_passes"]).verify()["ok"]


@pytest.mark.usefixtures("without_log_process")
def test_blame_reports_a_kernel_that_no_pass_affects(create_debugger, corrupt_nodes):
    corrupt_nodes(lambda node: node.op == "Split")
    blame = create_debugger(models.SPLIT).blame()
    assert (blame["kind"], blame["node"], blame["stage"]) == ("kernel", "split_3", None)


@pytest.mark.usefixtures("without_log_process")
def test_pass_that_makes_loading_fail_is_blamed_and_reduced(tmp_path, monkeypatch):
    def read_invalid_model(config):
        model = read_saved_model(config)
        if any(node.op_type == "QuickGelu" for node in model.graph.node):
            raise ModelError("ONNX Runtime cannot load the model: the graph is invalid")
        return model

    import_onnxruntime()
    read_saved_model = model_module.read_saved_model
    monkeypatch.setattr(model_module, "read_saved_model", read_invalid_model)
    onnx.save(model := models.build_model(*models.SPLIT), path := tmp_path / "model.onnx")
    options = Options(engine="onnxruntime", thread_count=1)
    debug_session = EngineDebugSession(EngineSession.from_source(path, options, models.generate_inputs(model)))
    assert run_to_completion(debug_session.find_fault())["disabled_passes"] == ["QuickGeluFusion"]
    reduction = run_to_completion(debug_session.reduce_model(tmp_path / "reduced.onnx"))
    assert (reduction["nodes"], reduction["cause"]) == (2, "crash")


def run_script(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True, check=False)


def test_reduced_model_has_a_script_that_needs_no_stridescope(create_debugger, corrupt_nodes, tmp_path):
    corrupt_nodes(lambda node: node.op == "QuickGelu")
    reduction = create_debugger(models.RESIDUAL).reduce(tmp_path / "reduced.onnx")
    assert [node.op_type for node in onnx.load(reduction["model"]).graph.node] == ["Sigmoid", "Mul"]
    assert "stridescope" not in (tmp_path / "reduced.reproduce.py").read_text().lower()
    # The injected fault does not exist in the script's process, so it is moved into the expected outputs.
    np.savez(reduction["expected"], y=np.load(reduction["expected"])["y"] + np.arange(5))
    process = run_script(reduction["script"])
    assert process.returncode == 1, process.stderr
    assert "as configured: 504 of 630 elements of 'y' differ" in process.stdout


def test_reduction_keeps_the_dequantization_of_weights(create_debugger, corrupt_nodes, tmp_path):
    corrupt_nodes(lambda node: node.op == "QLinearConv" and "w1" in node.inputs)
    reduction = create_debugger(models.CASES["quantized"]).reduce(tmp_path / "reduced.onnx")
    graph = onnx.load(reduction["model"]).graph
    assert [node.input[1] for node in graph.node if node.op_type == "Conv"] == ["w1d"]
    assert [tensor.data_type for tensor in graph.initializer if tensor.name == "w1"] == [onnx.TensorProto.INT8]
    assert reduction["nodes"] == len(graph.node) < reduction["original_nodes"]


def test_reduction_never_overwrites_the_model(create_debugger, tmp_path):
    with pytest.raises(InputError, match="it is an input"):
        create_debugger(models.SPLIT).reduce(tmp_path / "model.onnx")


@pytest.mark.slow
def test_fault_of_release_1_32_is_found_if_the_installed_release_has_it(create_debugger, tmp_path):
    debugger = create_debugger((TRANSPOSED_MATMUL, {}))
    if debugger.verify()["ok"]:
        pytest.skip("this release of ONNX Runtime does not have the fault")
    assert debugger.blame()["stage"] == "MatmulTransposeFusion"
    reduction = debugger.reduce(tmp_path / "reduced.onnx")
    process = run_script(reduction["script"])
    assert (reduction["nodes"], process.returncode) == (2, 1)
    assert "baseline: 0 of 3" in process.stdout


@pytest.mark.slow
def test_window_applies_the_fix_if_the_installed_release_has_the_fault(qtbot, tmp_path):
    import_onnxruntime()
    onnx.save(models.build_model(TRANSPOSED_MATMUL), tmp_path / "model.onnx")
    with closing(WindowDriver(str(tmp_path / "model.onnx"), engine="onnxruntime").wait_until_idle()) as driver:
        driver.press_keys("Ctrl+Shift+B")
        page = driver.window.tabs["Checks"].page
        if "nothing to blame" in page.toPlainText():
            pytest.skip("this release of ONNX Runtime does not have the fault")
        assert 'disabled_optimizers=["MatmulTransposeFusion"]' in page.toPlainText()
        driver.click_link(page, "Apply the fix")
        assert driver.inspection.job.options.disabled_passes == ("MatmulTransposeFusion",)
        assert driver.inspection.verification["ok"]
