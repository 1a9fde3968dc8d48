"""Converters for TFLite's ops, which mostly emit the equivalent ONNX or IR op. Importing a module registers its ops."""

from stridescope.importers.tflite.ops import arithmetic, control, indexing, layers, recurrent, shapes  # noqa: F401
from stridescope.importers.tflite.ops.registry import CONVERTERS, TfliteOp

__all__ = ["CONVERTERS", "TfliteOp"]
