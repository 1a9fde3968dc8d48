"""The converters from ONNX ops to primitives. Importing a module here registers its ops."""

from stridescope.importers.onnx.ops import (  # noqa: F401
    arithmetic,
    attention,
    channels_last,
    contrib,
    control,
    einsum,
    experimental,
    formulas,
    fused,
    fused_quantized,
    indexing,
    layers,
    ml_features,
    ml_linear,
    ml_trees,
    nchwc,
    optionals,
    quantized,
    quantized_lstm,
    recurrent,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    token_matching,
)
from stridescope.importers.onnx.ops.registry import CONVERTERS, OnnxOp

__all__ = ["CONVERTERS", "OnnxOp"]
