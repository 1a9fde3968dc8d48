"""OpenVINO's DetectionOutput, which decodes and selects the boxes of an SSD on the host."""

from dataclasses import dataclass

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.selection import suppress_boxes
from stridescope.importers.openvino.ops.arithmetic import require_float
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import Array, TensorType, require
from stridescope.lowering.control import call_host
from stridescope.lowering.emit import Emitter, Value

_CORNER, _CENTER_SIZE = "caffe.priorboxparameter.corner", "caffe.priorboxparameter.center_size"
_ROW_LENGTH = 7
"""An output row is (image index, label, score, xmin, ymin, xmax, ymax)."""


@dataclass(frozen=True)
class DetectionOutput:
    """The layer's attributes, and its computation."""

    background_label_id: int
    top_k: int
    keep_top_k: int
    is_center_size: bool
    nms_threshold: float
    confidence_threshold: float
    objectness_score: float
    clip_before_nms: bool
    clip_after_nms: bool
    decrease_label_id: bool
    image_size: tuple[int, int]
    """The width and height that normalize the priors."""

    def count_rows(self, image_count: Dim, prior_count: Dim, class_count: Dim) -> Dim:
        if self.keep_top_k > 0:
            return image_count * self.keep_top_k
        return image_count * class_count * (self.top_k if self.keep_top_k == -1 and self.top_k > 0 else prior_count)

    def compute_detections(self, offsets: Array, scores: Array, priors: Array, *refinement: Array) -> list[Array]:
        """Return the detections by image, label and descending score, followed by a row that starts with -1.

        Args:
            offsets: [image, prior, 1 or class, 4].
            scores: [image, prior, class].
            priors: [1 or image, 1 or 2, prior * (4 or 5)]: the boxes, and their variances if there are two rows.
            refinement: Nothing, or RefineDet's objectness scores [image, prior, 2] and its offsets for the priors.
        """
        image_count, prior_count, class_count = scores.shape
        boxes = priors[:, 0].reshape(len(priors), prior_count, 1, -1)[..., -4:]
        boxes = boxes / np.array(self.image_size * 2, np.float32)
        variances = priors[:, 1, : 4 * prior_count].reshape(boxes.shape) if priors.shape[1] > 1 else np.float32(1)
        if refinement:
            objectness, prior_offsets = refinement
            is_background = np.arange(class_count) == self.background_label_id
            scores = np.where(objectness[..., 1:] < np.float32(self.objectness_score), is_background, scores)
            boxes = self._decode_boxes(boxes, prior_offsets * variances)
        boxes = np.broadcast_to(self._decode_boxes(boxes, offsets * variances), (*scores.shape, 4))
        row_count = dims.estimate_size(self.count_rows(*scores.shape))
        rows, row_index = np.zeros((row_count, _ROW_LENGTH), np.float32), 0
        for image in range(image_count):
            indices, labels = self._select_detections(boxes[image], scores[image])
            target = rows[row_index : row_index + len(indices)]
            target[:, 0], target[:, 1] = image, labels - self.decrease_label_id
            target[:, 2], corners = scores[image, indices, labels], boxes[image, indices, labels]
            target[:, 3:] = corners.clip(0, 1) if self.clip_after_nms else corners
            row_index += len(indices)
        rows[row_index : row_index + 1, 0] = -1
        return [rows[None, None]]

    def _decode_boxes(self, priors: Array, offsets: Array) -> Array:
        if self.is_center_size:
            low, high = priors[..., :2], priors[..., 2:]
            with np.errstate(all="ignore"):
                centers = offsets[..., :2] * (high - low) + (low + high) / 2
                sizes = np.exp(offsets[..., 2:]) * (high - low)
                boxes = np.concatenate([centers - sizes / 2, centers + sizes / 2], -1)
        else:
            boxes = priors + offsets
        return boxes.clip(0, 1) if self.clip_before_nms else boxes

    def _select_candidates(self, scores: Array) -> list[tuple[int, Array]]:
        """Return each label with the indices of its `top_k` priors."""
        threshold, limit = np.float32(self.confidence_threshold), self.top_k if self.top_k >= 0 else None
        labels = [
            label for label in range(self.decrease_label_id, scores.shape[1]) if label != self.background_label_id
        ]

        def find_best(values: Array, is_candidate: Array) -> Array:
            indices = np.flatnonzero(is_candidate)
            return indices[np.argsort(-values[indices], kind="stable")][:limit]

        if not (self.decrease_label_id and labels):
            return [(label, find_best(scores[:, label], scores[:, label] > threshold)) for label in labels]
        # As in MXNet, a prior is a candidate only for its best label, and top_k applies to all labels together.
        best_scores, best_labels = scores[:, labels].max(1), np.take(labels, scores[:, labels].argmax(1))
        indices = find_best(best_scores, best_scores >= threshold)
        return [(label, indices[best_labels[indices] == label]) for label in labels]

    def _select_detections(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Return the prior index and the label of each detection in one image."""
        selected = [np.zeros((2, 0), np.int64)]
        for label, indices in self._select_candidates(scores):
            corners = boxes[indices, label]
            # A box with swapped corners overlaps nothing, whereas NonMaxSuppression would reorder its corners.
            corners[(corners[:, 2:] < corners[:, :2]).any(1)] = 0
            max_count = self.keep_top_k if self.keep_top_k >= 0 else len(indices)
            limits = np.array(max_count), np.array(self.nms_threshold, np.float32), np.array(-np.inf)
            [kept] = suppress_boxes(False, corners[None], scores[indices, label][None, None], *limits)
            selected.append(np.stack([indices[kept[:, 2]], np.full(len(kept), label)]))
        indices, labels = np.concatenate(selected, 1)
        best = np.lexsort((indices, -scores[indices, labels]))[: self.keep_top_k if self.keep_top_k >= 0 else None]
        return indices[np.sort(best)], labels[np.sort(best)]


@register_converter("DetectionOutput", category="host")
def _convert_detection_output(
    emit: Emitter, op: IrOp, offsets: Value, scores: Value, priors: Value, *refinement: Value
) -> Value:
    is_normalized, image_size = op.get_bool("normalized"), (op.get_int("input_width", 1), op.get_int("input_height", 1))
    layer = DetectionOutput(
        background_label_id=op.get_int("background_label_id", 0),
        top_k=op.get_int("top_k", -1),
        keep_top_k=op.get_ints("keep_top_k")[0],
        is_center_size=op.get_choice("code_type", (_CORNER, _CENTER_SIZE), _CORNER) == _CENTER_SIZE,
        nms_threshold=op.get_float("nms_threshold"),
        confidence_threshold=op.get_float("confidence_threshold", 0),
        objectness_score=op.get_float("objectness_score", 0),
        clip_before_nms=op.get_bool("clip_before_nms"),
        clip_after_nms=op.get_bool("clip_after_nms"),
        decrease_label_id=op.get_bool("decrease_label_id"),
        image_size=(1, 1) if is_normalized else image_size,
    )
    if (offsets.rank, scores.rank, priors.rank) != (2, 2, 3) or len(refinement) not in (0, 2):
        raise ModelError("it needs 3 or 5 inputs, with rank 3 for the priors and rank 2 for the others")
    image_count, prior_length = offsets.shape[0], 4 if is_normalized else 5
    prior_count = priors.shape[2] // prior_length
    class_count = op.get_int("num_classes", 0) or scores.shape[1] // dims.maximum(prior_count, 1)
    is_valid = [
        dims.less(0, prior_count),
        dims.equal(priors.shape[2], prior_count * prior_length),
        dims.equal(priors.shape[1], 1 if op.get_bool("variance_encoded_in_target") else 2),
        dims.any_of(dims.equal(priors.shape[0], size) for size in (1, image_count)),
    ]
    require(dims.all_of(is_valid), "its priors {} do not match its offsets {}", priors.shape, offsets.shape)
    offsets_shape = 1 if op.get_bool("share_location", True) else class_count, 4
    shapes = offsets_shape, (class_count,), (2,), offsets_shape
    inputs = [
        emit.reshape(emit.cast(require_float(x), "f32"), (image_count, prior_count, *shape))
        for x, shape in zip((offsets, scores, *refinement), shapes, strict=False)
    ]
    inputs.insert(2, emit.cast(require_float(priors), "f32"))
    type = TensorType("f32", (1, 1, layer.count_rows(image_count, prior_count, class_count), _ROW_LENGTH))
    reason = "numpy computes it, because non-maximum suppression has no kernel."
    [result] = call_host(emit, op.name, reason, layer.compute_detections, inputs, type)
    return emit.cast(result, offsets.dtype)
