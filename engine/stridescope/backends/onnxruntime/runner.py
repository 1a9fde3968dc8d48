"""Running a model in ONNX Runtime."""

import os
from collections.abc import Collection, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any


def import_onnxruntime() -> ModuleType:
    """Import `onnxruntime` with its telemetry, which is on by default, disabled."""
    # The native library reads the variable when it initializes, which may be after the import, so it stays set.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = import_module("onnxruntime")
    # For a process that has imported it already, and for Windows, where the variable has no effect.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def run_model(model: str | bytes, inputs: Mapping[str, Any], output_names: Collection[str]) -> dict[str, Any]:
    """Implements `BackendRunner.run_model`. An ONNX output has one name, so `output_names` is not needed."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # The graph optimizer has produced wrong results.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Without VNNI, the default int8 kernels saturate their intermediate sums.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, dict(inputs)), strict=True))
