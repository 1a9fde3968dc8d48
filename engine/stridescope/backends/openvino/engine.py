"""Implements `Engine` for OpenVINO."""

from collections.abc import Collection

from stridescope.backends.engine import EngineModel
from stridescope.backends.openvino import config
from stridescope.backends.openvino.config import list_devices as list_devices
from stridescope.backends.openvino.model import OpenVinoModel
from stridescope.backends.openvino.runner import import_openvino
from stridescope.backends.source import SourceModel
from stridescope.options import Options

_SCRIPT_BODY = """\
def run_openvino(model_path, inputs, device, properties):
    import sys

    sys.modules["openvino_telemetry"] = None  # Disables OpenVINO's telemetry.
    import openvino

    compiled_model = openvino.Core().compile_model(model_path, device, properties)
    return {{name: value for port, value in compiled_model(inputs).items() for name in port.get_names()}}


def run_engine(model_path, inputs):
    return run_openvino(model_path, inputs, {device_id!r}, {properties!r})


def run_baseline(model_path, inputs):
    if str(model_path).endswith(".onnx"):
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(str(model_path))
        return dict(zip(evaluator.output_names, evaluator.run(None, inputs)))
    return run_openvino(model_path, inputs, "CPU", {baseline_properties!r})
"""


def get_version() -> str:
    return str(import_openvino().get_version()).partition("-")[0]


def load_model(source: SourceModel, options: Options, expects_profile: bool) -> EngineModel:
    return OpenVinoModel(source, options, expects_profile)


def format_disabled_passes(pass_names: Collection[str]) -> str:
    return f"core.compile_model(model, device, {config.build_disabling_properties(pass_names)!r})"


def format_script_body(options: Options) -> str:
    device = config.select_device(options)
    return _SCRIPT_BODY.format(
        device_id=device["id"],
        properties=config.build_properties(options, device),
        baseline_properties={config.PRECISION_HINT: "f32", **config.build_disabling_properties(config.OPTIONAL_PASSES)},
    )
