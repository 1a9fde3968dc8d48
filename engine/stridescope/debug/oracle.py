"""Expected outputs from outside Stridescope, which are independent of its importers and its numpy reference."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stridescope.backends.registry import ORACLES_BY_FORMAT
from stridescope.errors import DeviceError, InputError, StridescopeError
from stridescope.importers import ModelSource, find_format
from stridescope.importers.native_model import resolve_native_model
from stridescope.importers.onnx.nchwc_blocks import describe_block_size_conflict
from stridescope.ir.graph import Graph
from stridescope.ir.host_values import STRING, decode_inputs, encode_strings
from stridescope.ir.types import Array, TensorType
from stridescope.runtime.inputs import read_inputs, require_known_names


class OracleUnavailableError(StridescopeError):
    """No other engine can run the model. The message gives the reason."""


def read_expected_outputs(
    expected: str | Path | Mapping[str, Array], output_names: list[str]
) -> tuple[str, Mapping[str, Array]]:
    """Return a label for `expected` to use in messages, and its arrays by output name."""
    label = "the expected outputs" if isinstance(expected, Mapping) else Path(expected).name
    arrays = (
        {name: np.asarray(value) for name, value in expected.items()}
        if isinstance(expected, Mapping)
        else read_inputs(str(expected), output_names)
    )
    require_known_names(arrays, dict.fromkeys(output_names), "output")
    if not arrays or any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise InputError(f"{label} must hold arrays of numbers, keyed by output name")
    return label, arrays


def is_onnx_file(source: ModelSource) -> bool:
    return not isinstance(source, Graph) and find_format(source).name == "onnx"


def run_oracle(
    source: ModelSource,
    imported_graph: Graph,
    inputs: Mapping[str, Array],
    actual_outputs: Mapping[str, Array],
    host_output_types: Mapping[str, TensorType] | None = None,
) -> tuple[str, dict[str, Array]]:
    """Run an ONNX file in ONNX Runtime, an IR file in OpenVINO, or a TFLite file in LiteRT.

    The outputs in `host_output_types` are converted to the form in which a plan holds them.

    Returns:
        The engine's name, and its values for those of `actual_outputs` that it returns in a comparable form.

    Raises:
        OracleUnavailableError: The model is not a file, or the engine is not installed or cannot run it.
    """
    if isinstance(source, Graph) or (format_name := find_format(source).name) not in ORACLES_BY_FORMAT:
        raise OracleUnavailableError("the model is not a file that another engine can read")
    backend = ORACLES_BY_FORMAT[format_name]
    try:
        backend.require_installation()
    except DeviceError as error:
        raise OracleUnavailableError(str(error)) from error
    if format_name == "tflite":
        _reject_hybrid_model(imported_graph)
    elif format_name == "onnx" and (conflict := describe_block_size_conflict(imported_graph)):
        raise OracleUnavailableError(conflict)
    try:
        model = resolve_native_model(Path(source))
        outputs = backend.import_runner().run_model(model, decode_inputs(inputs), actual_outputs.keys())
    except Exception as error:  # The engines' exceptions share no narrower base class.
        message = " ".join(str(error).split())[:200].rstrip(".")
        raise OracleUnavailableError(f"{backend.title} cannot run this model: {message}") from error
    for name, type in (host_output_types or {}).items():
        if type.declared_dtype == STRING:
            outputs[name] = encode_strings(outputs[name])
        elif type.map_keys:
            outputs[name] = np.array([[row[key] for key in type.map_keys] for row in outputs[name]], np.float32)
    return backend.title, {
        name: outputs[name] for name, actual in actual_outputs.items() if _is_comparable(outputs.get(name), actual)
    }


def _reject_hybrid_model(graph: Graph) -> None:
    from stridescope.importers.tflite.hybrid_ops import find_hybrid_node  # Lazy, as the importer is.

    if node := find_hybrid_node(graph):
        raise OracleUnavailableError(f"LiteRT rounds the float input of {node.id} to 8 bits, and the plan does not")


def _is_comparable(value: object, actual: Array) -> bool:
    """An engine returns a sequence as a list, and floats that numpy lacks, such as float8, as their bits."""
    return isinstance(value, np.ndarray) and value.dtype.kind in ("f" if actual.dtype.kind == "f" else "biu")
