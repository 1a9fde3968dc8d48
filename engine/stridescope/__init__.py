"""Stridescope's engine: load a model, optimize it, run it on OpenCL, and explain the layout of each node."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stridescope.errors import StridescopeError
from stridescope.version import __version__ as __version__

if TYPE_CHECKING:
    from stridescope.accuracy.api import analyze_accuracy
    from stridescope.builder import Builder
    from stridescope.input_sources import ImageInput, TextInput
    from stridescope.model import Model, compile, summarize
    from stridescope.model_file import ModelFile
    from stridescope.overrides import Override

__all__ = [
    "Builder",
    "ImageInput",
    "Model",
    "ModelFile",
    "Override",
    "StridescopeError",
    "TextInput",
    "analyze_accuracy",
    "compile",
    "summarize",
]

# Imported on first use, so that the window can read documents without importing numpy, onnx and pyopencl.
_MODULES_BY_EXPORT = {
    "Builder": "builder",
    "ImageInput": "input_sources",
    "Model": "model",
    "ModelFile": "model_file",
    "Override": "overrides",
    "TextInput": "input_sources",
    "analyze_accuracy": "accuracy.api",
    "compile": "model",
    "summarize": "model",
}


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return import_module("stridescope.onnx_backend")
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'stridescope' has no attribute {name!r}")
    return getattr(import_module(f"stridescope.{_MODULES_BY_EXPORT[name]}"), name)
