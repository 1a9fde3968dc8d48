"""Running a model in LiteRT."""

from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any

from stridescope.files import suppress_stderr


def run_model(model: str | bytes, inputs: Mapping[str, Any], output_names: Collection[str]) -> dict[str, Any]:
    """Implements `BackendRunner.run_model`."""
    # The XNNPACK delegate, which is LiteRT's default, requantizes with one rounding. The builtin kernels round twice.
    try:
        with suppress_stderr():
            return run_interpreter(model, inputs, "BUILTIN")
    except RuntimeError:
        return run_interpreter(model, inputs, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")


def run_interpreter(model: str | bytes, inputs: Mapping[str, Any], resolver_name: str) -> dict[str, Any]:
    """Run with the `OpResolverType` of that name. If input names repeat, `inputs` must be in the model's order."""
    litert = import_module("ai_edge_litert.interpreter")
    resolver = litert.OpResolverType[resolver_name]
    source = {"model_path" if isinstance(model, str) else "model_content": model}
    interpreter = litert.Interpreter(**source, experimental_op_resolver_type=resolver)
    details = interpreter.get_input_details()
    is_named = {detail["name"] for detail in details} == inputs.keys()
    arrays = [inputs[detail["name"]] for detail in details] if is_named else list(inputs.values())
    for detail, array in zip(details, arrays, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    for detail, array in zip(details, arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    # Of outputs with one name, the importer gives that name to the first.
    return {
        detail["name"]: interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()[::-1]
    }
