"""OpenVINO's ops whose output shape depends on the data."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import emit_onnx_op, emit_onnx_outputs
from stridescope.importers.onnx.ops.selection import DATA_DEPENDENT_REASON, suppress_boxes
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir.types import Array, TensorType
from stridescope.lowering.control import UNKNOWN_DIM, call_host
from stridescope.lowering.emit import Emitter, Value


@register_converter("NonZero", category="host")
def _convert_nonzero(emit: Emitter, op: IrOp, x: Value) -> Value:
    return emit.cast(emit_onnx_op(emit, "NonZero", x if x.rank else emit.reshape(x, (1,))), op.get_dtype("output_type"))


def _compute_nms(is_centered: bool, sorts_by_score: bool, boxes: Array, scores: Array, *limits: Array) -> list[Array]:
    [selected] = suppress_boxes(is_centered, boxes, scores, *limits)
    selected_scores = scores[tuple(selected.T)]
    order = np.argsort(-selected_scores, kind="stable") if sorts_by_score else slice(None)
    return [selected[order], np.column_stack([selected[:, :2], selected_scores])[order], np.array([len(selected)])]


@register_converter("NonMaxSuppression", category="host", note="without soft suppression")
def _convert_nms(emit: Emitter, op: IrOp, boxes: Value, scores: Value, *limits: Value) -> Sequence[Value]:
    if any(sigma.read_array("sigma").any() for sigma in limits[3:]):
        raise ModelError("a non-zero soft_nms_sigma is not supported")
    if (boxes.rank, scores.rank) != (3, 3):
        raise ModelError(f"boxes {boxes.type} and scores {scores.type} must have rank 3")
    scalar_limits = [emit.reshape(value, ()) for value in (*limits, *[emit.constant(0, "f32")] * 3)[:3]]
    is_centered = op.get_choice("box_encoding", ("corner", "center"), "corner") == "center"
    function = partial(_compute_nms, is_centered, op.get_bool("sort_result_descending", True))
    index_dtype = op.get_dtype("output_type")
    types = (
        TensorType(index_dtype, (UNKNOWN_DIM, 3)),
        TensorType(scores.dtype, (UNKNOWN_DIM, 3)),
        TensorType(index_dtype, (1,)),
    )
    results = call_host(emit, op.name, DATA_DEPENDENT_REASON, function, [boxes, scores, *scalar_limits], *types)
    return results if op.opset >= 5 else results[:1]


@register_converter("Unique", category="host", note="by `onnx.reference`")
def _convert_unique(emit: Emitter, op: IrOp, x: Value, axis: Value | None = None) -> Sequence[Value]:
    unique_axis = x.type.normalize_axis(axis.read_ints("axis")[0]) if axis else None
    values, *index_outputs, counts = emit_onnx_outputs(
        emit, "Unique", x, output_count=4, axis=unique_axis, sorted=int(op.get_bool("sorted", True))
    )
    index_outputs = [emit.cast(indices, op.get_dtype("index_element_type")) for indices in index_outputs]
    return [values, *index_outputs, emit.cast(counts, op.get_dtype("count_element_type"))]
