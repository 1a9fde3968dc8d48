"""Creating ONNX Runtime sessions, and translating their errors."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stridescope.backends.onnxruntime.protos import NCHWC_DOMAIN
from stridescope.backends.onnxruntime.runner import import_onnxruntime
from stridescope.backends.onnxruntime.trace import TraceRun, split_runs
from stridescope.errors import DeviceError, InputError, ModelError, StridescopeError
from stridescope.ir.host_values import decode_inputs
from stridescope.ir.types import Array

CPU_PROVIDER = "CPUExecutionProvider"
LEVEL_NAMES = {
    "disabled": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_WEIGHTS_FILE_NAME = "weights.bin"
_FATAL_SEVERITY = 4
_MAX_MESSAGE_LENGTH = 500


@dataclass(frozen=True)
class SessionConfig:
    model_path: Path
    provider: str = CPU_PROVIDER
    optimization_level: str = "all"
    disabled_passes: tuple[str, ...] = ()
    thread_count: int | None = None
    added_outputs: tuple[str, ...] = ()
    """Tensors that become graph outputs, which no fusion can remove."""
    saved_path: Path | None = None
    """Receives the optimized model. Its large weights go to `_WEIGHTS_FILE_NAME` in the same directory."""
    profile_prefix: Path | None = None
    is_auxiliary: bool = False
    """Whether its speed is not measured. Its idle threads then sleep, so that they cannot disturb a timed session."""
    packs_weights: bool = True
    reuses_memory: bool = True
    keeps_node_order: bool = False
    log_severity: int = _FATAL_SEVERITY


def create_session(config: SessionConfig) -> Any:
    """Return an `InferenceSession`, or raise ModelError or DeviceError."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, LEVEL_NAMES[config.optimization_level]
    )
    options.log_severity_level = config.log_severity
    options.intra_op_num_threads = config.thread_count or 0
    options.enable_mem_reuse = options.enable_mem_pattern = config.reuses_memory
    if config.keeps_node_order:
        # The default order is a depth-first search, which reverses the branches of a saved graph.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if config.saved_path:
        options.optimized_model_filepath = str(config.saved_path)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", _WEIGHTS_FILE_NAME)
    if config.profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(config.profile_prefix)
    if config.is_auxiliary:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not config.packs_weights:
        options.add_session_config_entry("session.disable_prepacking", "1")
    with translate_errors("load the model"):
        model: str | bytes = str(config.model_path)
        if config.added_outputs:
            # Concatenated protobuf messages merge, so the weights need not be parsed.
            outputs = [onnx.ValueInfoProto(name=name) for name in config.added_outputs]
            model = (
                config.model_path.read_bytes()
                + onnx.ModelProto(graph=onnx.GraphProto(output=outputs)).SerializeToString()
            )
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(config.model_path.parent)
            )
        session = onnxruntime.InferenceSession(
            model,
            options,
            providers=list(dict.fromkeys([config.provider, CPU_PROVIDER])),
            disabled_optimizers=set(config.disabled_passes),
            enable_fallback=0,
            read_config_from_model=0,
        )
    if config.provider not in session.get_providers():
        raise DeviceError(f"ONNX Runtime cannot start {config.provider}; a driver or library may be missing")
    return session


def run_session(session: Any, inputs: Mapping[str, Any], output_names: list[str]) -> dict[str, Any]:
    with translate_errors("run the model"):
        return dict(zip(output_names, session.run(output_names, decode_inputs(inputs)), strict=True))


def read_saved_model(config: SessionConfig) -> onnx.ModelProto:
    """Return the optimized model that a session saved, without its large weights."""
    with translate_errors("save the optimized model"):
        return onnx.load(str(config.saved_path), load_external_data=False)


def list_output_names(session: Any) -> list[str]:
    return [output.name for output in session.get_outputs()]


def read_profile(session: Any) -> list[TraceRun]:
    """End the profiling of `session`, which then runs at full speed, and return its runs."""
    with translate_errors("write its profile"):
        path = Path(session.end_profiling())
        # Node names are written unescaped.
        events = json.loads(path.read_text("utf-8", errors="replace"), strict=False)
        path.unlink()
    return split_runs(events)


def run_single_node(node: onnx.NodeProto, inputs: Mapping[str, Array]) -> Array | None:
    """Return the output of `node` on the CPU provider, or None if this build has no kernel for it."""
    declared_inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    graph = onnx.helper.make_graph([node], "probe", declared_inputs, [onnx.ValueInfoProto(name=node.output[0])])
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid(NCHWC_DOMAIN, 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    with suppress(ModelError), translate_errors("run a probe"):
        return np.asarray(create_isolated_session(model).run(None, dict(inputs))[0])
    return None


def create_isolated_session(model: onnx.ModelProto) -> Any:
    """Return an unoptimized CPU session for a small model, which cannot configure it. Raise ModelError on failure."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A plan may have hundreds of these sessions, and each would start its own threads.
    options.log_severity_level, options.intra_op_num_threads = _FATAL_SEVERITY, 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    with translate_errors("load the model"):
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=[CPU_PROVIDER], enable_fallback=0, read_config_from_model=0
        )


@cache
def measure_block_size() -> int | None:
    """Return the NCHWc block size of this CPU, as the channel count to which a reorder pads. None if it has none."""
    node = onnx.helper.make_node("ReorderInput", ["x"], ["y"], domain=NCHWC_DOMAIN)
    padded = run_single_node(node, {"x": np.zeros((1, 4, 1, 1), np.float32)})
    return None if padded is None else padded.shape[1]


@contextmanager
def translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (StridescopeError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's exception classes have no common base.
        is_input_error = action == "run the model" and type(error).__name__ in ("InvalidArgument", "ValueError")
        message = f"ONNX Runtime cannot {action}: {_shorten_message(str(error))}"
        raise (InputError if is_input_error else ModelError)(message) from error


def _shorten_message(message: str) -> str:
    """Remove the status code, and the C++ source positions and signatures."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", message)
    message = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[with .*?\])?(?= ) ?|\w+ )", "", message)
    return " ".join(message.split())[:_MAX_MESSAGE_LENGTH]
