"""ONNX's ops whose result has a size that depends on the data. The host runs them with numpy."""

from functools import partial

import numpy as np

from stridescope.errors import InputError, ShapeError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.registry import OnnxOp, emit_onnx_op, register_converter
from stridescope.ir.formula import promote_to_f32
from stridescope.ir.types import Array, TensorType
from stridescope.lowering.control import UNKNOWN_DIM, call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.lookup import Gather

DATA_DEPENDENT_REASON = "numpy computes it, because the size of its result depends on the data."


def _find_nonzero_indices(x: Array) -> list[Array]:
    return [np.argwhere(x).T]


@register_converter("NonZero", category="host")
def _convert_nonzero(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    if x.weight and x.weight.is_in_memory:
        x.mark_read()
        return [emit.constant(_find_nonzero_indices(x.weight.load())[0], "i64")]
    return call_host(
        emit, "NonZero", DATA_DEPENDENT_REASON, _find_nonzero_indices, [x], TensorType("i64", (x.rank, UNKNOWN_DIM))
    )


@register_converter("Compress", category="host", note="the host finds the indices, and the device gathers")
def _convert_compress(emit: Emitter, op: OnnxOp, x: Value, condition: Value) -> Value:
    x = x if "axis" in op.attribute_values else emit.reshape(x, [x.type.element_count])
    indices = emit_onnx_op(emit, "NonZero", emit.reshape(condition, [condition.type.element_count]))
    return emit(Gather(x.type.normalize_axis(op.get("axis", 0))), x, emit.reshape(indices, indices.shape[1:]))


def suppress_boxes(
    is_center_format: bool,
    boxes: Array,
    scores: Array,
    max_box_count: Array,
    iou_threshold: Array,
    score_threshold: Array,
) -> list[Array]:
    """Return the batch, class and box index of each selected box, by descending score within each class."""
    if len(boxes) != len(scores) or boxes.shape[1:] != (scores.shape[2], 4):
        raise InputError(f"boxes {list(boxes.shape)} and scores {list(scores.shape)} do not fit")
    first, second = np.split(promote_to_f32(boxes), 2, -1)
    corners = (first - second / 2, first + second / 2) if is_center_format else (first, second)
    low, high = np.minimum(*corners), np.maximum(*corners)
    areas, selected = (high - low).prod(-1), []
    for batch, class_index in np.ndindex(scores.shape[:2]):
        class_scores = scores[batch, class_index]
        candidates = np.flatnonzero(class_scores > score_threshold.item())
        candidates = candidates[np.argsort(-class_scores[candidates], kind="stable")]
        for _ in range(min(int(max_box_count.item()), len(candidates))):
            if not len(candidates):
                break
            best, candidates = candidates[0], candidates[1:]
            selected.append((batch, class_index, best))
            overlap_low = np.maximum(low[batch, candidates], low[batch, best])
            overlap_high = np.minimum(high[batch, candidates], high[batch, best])
            intersections = (overlap_high - overlap_low).clip(0).prod(-1)
            with np.errstate(all="ignore"):
                ious = intersections / (areas[batch, candidates] + areas[batch, best] - intersections)
                candidates = candidates[~(ious > iou_threshold.ravel()[0])]
    return [np.array(selected, np.int64).reshape(-1, 3)]


@register_converter("NonMaxSuppression", category="host")
def _convert_non_max_suppression(
    emit: Emitter, op: OnnxOp, boxes: Value, scores: Value, *limits: Value | None
) -> list[Value]:
    if boxes.rank != 3 or scores.rank != 3:
        raise ShapeError(f"boxes {boxes.type} and scores {scores.type} must have rank 3")
    thresholds = [
        emit.reshape(value, ()) if value and value.type.element_count != 0 else emit.constant(default, "f32")
        for value, default in zip(pad_inputs(limits, 3), (0, 0, -np.inf), strict=True)
    ]
    function = partial(suppress_boxes, bool(op.get("center_point_box")))
    type = TensorType("i64", (UNKNOWN_DIM, 3))
    return call_host(emit, op.name, DATA_DEPENDENT_REASON, function, [boxes, scores, *thresholds], type)
