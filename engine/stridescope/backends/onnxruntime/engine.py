"""ONNX Runtime as a live engine. Implements `Engine`."""

from collections import Counter
from collections.abc import Collection

from stridescope.backends.onnxruntime.model import OnnxRuntimeModel
from stridescope.backends.onnxruntime.passes import validate_pass_names
from stridescope.backends.onnxruntime.runner import import_onnxruntime
from stridescope.backends.onnxruntime.sessions import CPU_PROVIDER, LEVEL_NAMES, SessionConfig
from stridescope.backends.onnxruntime.source_paths import is_inlined
from stridescope.backends.source import SourceModel
from stridescope.document import DeviceRecord
from stridescope.errors import DeviceError, InputError
from stridescope.options import Options

_PROVIDER_SUFFIX = "ExecutionProvider"
_REMOTE_PROVIDERS = ("AzureExecutionProvider",)
"""These send tensors to a service, so they are never used."""
_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRTRTX", "Dml", "ROCM", "MIGraphX", "WebGpu", "CoreML", "CANN")

_SCRIPT_BODY = """\
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def run_session(model_path, inputs, level, provider, disabled_optimizers=()):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads = {thread_count}
    session = onnxruntime.InferenceSession(
        str(model_path), options, providers=[provider], disabled_optimizers=set(disabled_optimizers)
    )
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))


def run_engine(model_path, inputs):
    level = onnxruntime.GraphOptimizationLevel.{level}
    return run_session(model_path, inputs, level, {provider!r}, {disabled_passes!r})


def run_baseline(model_path, inputs):
    return run_session(model_path, inputs, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, {cpu_provider!r})
"""


def get_version() -> str:
    return str(import_onnxruntime().__version__)


def list_devices() -> list[DeviceRecord]:
    """Return a device for each installed execution provider that runs on this machine, with the CPU's first."""
    providers = [name for name in import_onnxruntime().get_available_providers() if name not in _REMOTE_PROVIDERS]
    return [
        DeviceRecord(
            id=provider.removesuffix(_PROVIDER_SUFFIX).lower(),
            name=provider,
            kind="gpu" if provider.removesuffix(_PROVIDER_SUFFIX) in _GPU_PROVIDERS else "cpu",
            driver=f"ONNX Runtime {get_version()}",
            problem=None,
        )
        for provider in sorted(providers, key=lambda name: name != CPU_PROVIDER)
    ]


def _select_device(options: Options) -> DeviceRecord:
    devices = list_devices()
    if options.device is None:
        return devices[0]
    query = (options.device if isinstance(options.device, str) else options.device.id).lower()
    matches = [device for device in devices if query in (device["id"], device["kind"])]
    matches += [device for device in devices if query in device["name"].lower()]
    if not matches:
        choices = ", ".join(device["id"] for device in devices)
        raise DeviceError(f"ONNX Runtime has no device {options.device!r}; choose from {choices}")
    return matches[0]


def _find_unfused_tensors(source: SourceModel, options: Options) -> tuple[str, ...]:
    """Return the tensors across which a node with a no-fusion override could be fused. No fusion removes an output."""
    names = []
    use_counts = Counter(input_id for node in source.nodes.values() for input_id in node["inputs"])
    for override in options.overrides:
        node = source.nodes[override.node]
        if is_inlined(node["id"]):
            raise InputError(f"cannot {override}: ONNX Runtime cannot expose a tensor inside a function")
        names += [tensor["name"] for tensor in node["outputs"]]
        # Each exposed tensor may cost a reorder, so an input is exposed only if its producer could absorb the node.
        for input_id in node["inputs"] if node["category"] in ("elementwise", "normalise") else ():
            producer = source.nodes[input_id]
            is_computed = input_id not in source.constant_ids and producer["category"] != "io"
            if is_computed and use_counts[input_id] == 1 and not is_inlined(input_id):
                names += [tensor["name"] for tensor in producer["outputs"]]
    output_names = {node["name"] for node in source.nodes.values() if node["op"] == "Output"}
    return tuple(name for name in dict.fromkeys(names) if name and name not in output_names)


def load_model(source: SourceModel, options: Options, expects_profile: bool) -> OnnxRuntimeModel:
    device = _select_device(options)
    config = SessionConfig(
        source.path,
        device["name"],
        options.optimization_level,
        options.disabled_passes,
        options.thread_count,
        _find_unfused_tensors(source, options),
    )
    validate_pass_names(config)
    return OnnxRuntimeModel(source, config, device)


def format_disabled_passes(pass_names: Collection[str]) -> str:
    return f"onnxruntime.InferenceSession(model_path, disabled_optimizers={list(pass_names)!r})".replace("'", '"')


def format_script_body(options: Options) -> str:
    return _SCRIPT_BODY.format(
        thread_count=options.thread_count or 0,
        level=LEVEL_NAMES[options.optimization_level],
        provider=_select_device(options)["name"],
        cpu_provider=CPU_PROVIDER,
        disabled_passes=list(options.disabled_passes),
    )
