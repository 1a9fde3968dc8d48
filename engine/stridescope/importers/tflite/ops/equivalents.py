"""Lowering through OpenVINO's converters, for the ops that IR took from TensorFlow and that ONNX lacks."""

from collections.abc import Sequence
from typing import Any

from stridescope.ir.dims import Dim
from stridescope.lowering.emit import Emitter, Value


def emit_ir_op(emit: Emitter, title: str, opset: int, *inputs: Value, **attributes: Any) -> Value:
    """Lower the IR op `title`, which has one output. An attribute is a scalar or a list."""
    from stridescope.importers.openvino.ops import IrOp  # Lazy, because few models need it.

    texts = {name: ",".join(map(str, x)) if isinstance(x, list) else str(x) for name, x in attributes.items()}
    return IrOp(title, opset, texts, (True,), {}).expand(emit, *inputs)[0]


def emit_vector(emit: Emitter, values: Sequence[Dim]) -> Value:
    return emit.shape_value(values, (len(values),))
