"""Converters for OpenVINO's ops, most of which emit the equivalent ONNX op. Importing a module registers its ops."""

from stridescope.importers.openvino.ops import (  # noqa: F401
    arithmetic,
    colors,
    control,
    detection,
    float8,
    generation,
    host_ops,
    indexing,
    layers,
    priors,
    recurrent,
    sampling,
    selection,
    shapes,
    signals,
    yolo,
)
from stridescope.importers.openvino.ops.registry import CONVERTERS, IrOp

__all__ = ["CONVERTERS", "IrOp"]
