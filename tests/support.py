"""Compiling and running graphs in tests, with unused memory poisoned, against the unoptimized reference."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from stridescope.backends.onnxruntime import runner as onnxruntime_runner
from stridescope.backends.openvino import runner as openvino_runner
from stridescope.compiler import Compiler
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES
from stridescope.options import Options
from stridescope.runtime.device_selection import choose_device
from stridescope.runtime.executable import SanitizerOptions
from stridescope.runtime.inputs import infer_symbol_values
from stridescope.runtime.reference import evaluate_graph, map_inputs_to_nodes
from stridescope.session.run_records import build_run_record
from stridescope.target import Target


@cache
def get_device(kind=None):
    """Return the best OpenCL device. With `kind`, it runs the kernels that are generated for that kind of device."""
    device, notices = choose_device(os.environ.get("STRIDESCOPE_TEST_DEVICE"))
    assert device.has_kernels, notices
    assert device.probe_error is None
    targets = {"gpu": Target("gpu", units=4), "cpu": Target("cpu", lanes=8, units=2)}
    return replace(device, target=replace(targets[kind], has_fp64=device.target.has_fp64)) if kind else device


def import_onnxruntime():
    """Return the onnxruntime module, or skip the test on a Python version that it has no build for."""
    if sys.version_info >= (3, 15) and not find_spec("onnxruntime"):
        pytest.skip("ONNX Runtime has no build for this Python version")
    return onnxruntime_runner.import_onnxruntime()


def import_openvino():
    return openvino_runner.import_openvino()


def require_litert():
    if sys.version_info >= (3, 15) and not find_spec("ai_edge_litert"):
        pytest.skip("LiteRT has no build for this Python version")


def get_data_directory(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


def run_under_oclgrind(module, scratch_directory):
    """Call the module's `run_sample` on oclgrind's device, and return the errors that oclgrind logged."""
    drivers = [path for root in ("/usr/lib", "/usr/local/lib") for path in Path(root).glob("**/liboclgrind-rt-icd.so")]
    assert drivers, "install oclgrind"
    # pyopencl's wheel has an OpenCL loader of its own, which the oclgrind command does not replace.
    (scratch_directory / "oclgrind.icd").write_text(str(drivers[0]))
    environment = {
        "OCL_ICD_VENDORS": str(scratch_directory),
        "OCLGRIND_LOG": str(scratch_directory / "log"),
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_LOCAL_MEM_SIZE": "65536",
        "STRIDESCOPE_TEST_DEVICE": "oclgrind",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    script = f"import support, {module} as sample; print(support.get_device().name); sample.run_sample()"
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert "Oclgrind" in process.stdout
    return (scratch_directory / "log").read_text()[:3000]


class CompiledModel:
    def __init__(
        self,
        source,
        policy="best",
        target_device=None,
        disabled_passes=(),
        precision="f32",
        poison_unused_memory=True,
        isolate_buffers=False,
        overrides=(),
    ):
        options = Options(target_device or get_device(), precision, policy, tuple(disabled_passes), tuple(overrides))
        self.plan = Compiler(source, options, SanitizerOptions(poison_unused_memory, isolate_buffers)).get_plan({})
        self.graph = self.plan.graph

    def generate_inputs(self, shapes=None, seed=0):
        rng = np.random.default_rng(seed)
        inputs = {}
        for name, type in self.plan.inputs.items():
            shape_or_array = (shapes or {}).get(name, type.shape)
            inputs[name] = (
                shape_or_array
                if isinstance(shape_or_array, np.ndarray)
                else (4 * rng.standard_normal(shape_or_array)).astype(DTYPES[type.dtype])
            )
        return inputs

    def compute_expected_outputs(self, inputs):
        lowered = self.plan.get_graph_after("lower")
        sizes = SymbolBindings(infer_symbol_values(self.plan.inputs, inputs))
        return evaluate_graph(lowered, map_inputs_to_nodes(lowered, inputs), sizes)

    def assert_outputs_match(self, shapes=None, seed=0):
        inputs = self.generate_inputs(shapes, seed)
        outputs = self.plan.run(inputs)
        assert_outputs_equal(outputs, self.compute_expected_outputs(inputs))
        return outputs

    def create_run_record(self, shapes=None):
        inputs = self.generate_inputs(shapes)
        return build_run_record(self.plan.bind_inputs(inputs), inputs, False)

    def get_decisions(self, stage_name):
        return next(stage.decisions for stage in self.plan.stages if stage.name == stage_name)


def assert_outputs_equal(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, expected_array in expected.items():
        actual_array = outputs[name]
        assert (actual_array.shape, actual_array.dtype) == (expected_array.shape, expected_array.dtype), name
        if expected_array.dtype.kind != "f":
            np.testing.assert_array_equal(actual_array, expected_array, err_msg=name)
            continue
        tolerance = 2e-3 if expected_array.dtype == np.float16 else 2e-5
        max_magnitude = np.abs(expected_array[np.isfinite(expected_array)]).max(initial=0).astype(float)
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=tolerance, atol=tolerance * max_magnitude, err_msg=name
        )
