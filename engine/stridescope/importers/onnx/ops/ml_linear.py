"""The linear models and support vector machines of `ai.onnx.ml`, in numpy."""

from collections.abc import Callable

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.host_calls import emit_host_call
from stridescope.importers.onnx.ops.ml_scores import (
    ML_PREFIX,
    compute_logistic,
    convert_to_rows,
    get_array,
    get_binary_transform,
    get_class_labels,
    get_matrix,
    get_post_transform,
    get_row_count,
    get_score_transform,
    make_classifier_types,
    register_host_converter,
    require_length,
)
from stridescope.importers.onnx.ops.registry import OnnxOp
from stridescope.ir.types import Array, TensorType
from stridescope.lowering.emit import Emitter, Value

_MIN_PROBABILITY = 1e-7
_MAX_COUPLING_ITERATIONS = 100


def _get_intercepts(op: OnnxOp, score_count: int) -> Array:
    intercepts = require_length("intercepts", get_array(op, "intercepts"), score_count, 0)
    return intercepts if len(intercepts) else np.zeros(score_count)


@register_host_converter(f"{ML_PREFIX}LinearRegressor")
def _convert_linear_regressor(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    target_count = op["targets"]
    weights, intercepts = get_matrix(op, "coefficients", target_count), _get_intercepts(op, target_count)
    transform = get_score_transform(op, target_count)
    type = TensorType("f32", (get_row_count(x, weights.shape[1]), target_count))
    return emit_host_call(emit, op, lambda x: [transform(convert_to_rows(x) @ weights.T + intercepts)], [x], type)


@register_host_converter(f"{ML_PREFIX}LinearClassifier")
def _convert_linear_classifier(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    op.ignore_attributes("multi_class", reason="it describes the training; post_transform decides the scores")
    labels, score_count = get_class_labels(op, "classlabels_ints"), len(get_array(op, "intercepts"))
    if not score_count:
        score_count = 1 if len(get_array(op, "coefficients")) == x.shape[-1] else len(labels)
    weights, intercepts = get_matrix(op, "coefficients", score_count), _get_intercepts(op, score_count)
    require_length("classlabels_ints", labels, *((score_count,) if score_count > 1 else (2, 0)))
    is_binary = (score_count, len(labels)) == (1, 2)
    transform = get_binary_transform(op, is_probability=True) if is_binary else get_score_transform(op, score_count)

    def classify_rows(x: Array) -> list[Array]:
        scores = convert_to_rows(x) @ weights.T + intercepts
        indices = scores.argmax(1) if score_count > 1 else (scores[:, 0] > 0).astype(np.int64)
        return [labels[indices] if len(labels) else indices, transform(scores)]

    types = make_classifier_types(op, get_row_count(x, weights.shape[1]), 2 if is_binary else score_count)
    return emit_host_call(emit, op, classify_rows, [x], *types)


def _get_kernel(op: OnnxOp, vectors: Array) -> Callable[[Array], Array]:
    """A function from the input to its kernel values, [samples, support vectors]."""
    kind = op.get_choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = require_length("kernel_params", get_array(op, "kernel_params"), 3, 0).tolist() or (0, 0, 0)

    def compute_kernel(x: Array) -> Array:
        rows = convert_to_rows(x)
        if kind == "RBF":
            # Centering keeps the expansion of the squared distance from canceling.
            rows, centered = rows - vectors.mean(0), vectors - vectors.mean(0)
            distances = (rows**2).sum(1, keepdims=True) - 2 * rows @ centered.T + (centered**2).sum(1)
            distances[np.isinf(rows).any(1) & ~np.isnan(rows).any(1)] = np.inf
            return np.exp(-gamma * distances)
        products = rows @ vectors.T
        if kind == "LINEAR":
            return products
        return (gamma * products + offset) ** degree if kind == "POLY" else np.tanh(gamma * products + offset)

    return compute_kernel


def _ignore_kernel(op: OnnxOp) -> None:
    op.ignore_attributes(
        "kernel_type", "kernel_params", "support_vectors", reason="a vector count of 0 makes it linear"
    )


def _get_bias(op: OnnxOp) -> Array:
    if not len(rho := get_array(op, "rho")):
        raise ModelError("its attribute 'rho' is missing")
    return rho[:1]


@register_host_converter(f"{ML_PREFIX}SVMRegressor")
def _convert_svm_regressor(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    get_post_transform(op, ("NONE",))
    coefficients, bias, is_one_class = get_array(op, "coefficients"), _get_bias(op), op["one_class"]
    if vector_count := op["n_supports"]:
        vectors = get_matrix(op, "support_vectors", vector_count)
        require_length("coefficients", coefficients, vector_count)
        kernel, feature_count = _get_kernel(op, vectors), vectors.shape[1]
    else:
        _ignore_kernel(op)
        kernel, feature_count = convert_to_rows, len(coefficients)

    def predict_rows(x: Array) -> list[Array]:
        scores = kernel(x) @ coefficients[:, None] + bias
        return [np.where(scores > 0, 1, -1) if is_one_class else scores]

    return emit_host_call(emit, op, predict_rows, [x], TensorType("f32", (get_row_count(x, feature_count), 1)))


def _couple_probabilities(pairwise: Array) -> Array:
    """Class probabilities from `pairwise[sample, i, j]`, the probability of class i given that it is i or j.

    This is the second method of Wu, Lin and Weng (2004), with LIBSVM's stopping criterion, which the results depend on.
    """
    sample_count, class_count, _ = pairwise.shape
    matrix, diagonal = -pairwise * pairwise.mT, np.arange(class_count)
    matrix[:, diagonal, diagonal] = (pairwise**2).sum(1)
    probabilities = np.full((sample_count, class_count), 1 / class_count)

    def compute_residuals() -> Array:
        gradients = np.einsum("nij,nj->ni", matrix, probabilities)
        return (probabilities * gradients).sum(1, keepdims=True) - gradients

    for _ in range(_MAX_COUPLING_ITERATIONS):
        is_active = np.abs(compute_residuals()).max(1) >= 0.005 / class_count
        if not is_active.any():
            break
        for index in range(class_count):
            probabilities[:, index] += is_active * compute_residuals()[:, index] / matrix[:, index, index]
            probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities


def _convert_linear_svm(emit: Emitter, op: OnnxOp, x: Value, labels: Array) -> list[Value]:
    _ignore_kernel(op)
    op.ignore_attributes("prob_a", "prob_b", reason="they calibrate pairwise decisions, which this model has none of")
    weights, bias = get_matrix(op, "coefficients", len(labels)), _get_bias(op)
    transform = get_score_transform(op, len(labels))
    has_threshold = len(labels) == 2 and not op.get("prob_a")

    def classify_rows(x: Array) -> list[Array]:
        scores = convert_to_rows(x) @ weights.T + bias
        indices, best = scores.argmax(1), scores.max(1)
        if has_threshold:
            # ONNX Runtime and onnx.reference both treat the larger of two scores as that of the second class.
            indices[best >= 0.5 if weights.min() >= 0 else best > 0] = 1
        return [labels[indices], transform(scores)]

    types = make_classifier_types(op, get_row_count(x, weights.shape[1]), len(labels))
    return emit_host_call(emit, op, classify_rows, [x], *types)


@register_host_converter(f"{ML_PREFIX}SVMClassifier")
def _convert_svm_classifier(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    labels, vector_counts = get_class_labels(op, "classlabels_ints"), get_array(op, "vectors_per_class", np.int64)
    if not vector_counts.any():
        return _convert_linear_svm(emit, op, x, labels)
    class_count = len(require_length("classlabels_ints", labels, len(vector_counts)))
    vectors = get_matrix(op, "support_vectors", vector_counts.sum())
    kernel, coefficients = _get_kernel(op, vectors), get_matrix(op, "coefficients", class_count - 1)
    require_length("coefficients", coefficients.ravel(), (class_count - 1) * len(vectors))
    pair_count, boundaries = class_count * (class_count - 1) // 2, vector_counts.cumsum()[:-1]
    biases = require_length("rho", get_array(op, "rho"), pair_count)
    slopes = require_length("prob_a", get_array(op, "prob_a"), pair_count, 0)
    offsets = require_length("prob_b", get_array(op, "prob_b"), len(slopes))
    first, second = np.triu_indices(class_count, 1)
    score_count = class_count if len(slopes) else max(pair_count, 2)
    is_binary = pair_count == 1 and not len(slopes)
    transform = get_binary_transform(op, is_probability=False) if is_binary else get_score_transform(op, score_count)

    def classify_rows(x: Array) -> list[Array]:
        blocks = zip(np.split(kernel(x), boundaries, 1), np.split(coefficients, boundaries, 1), strict=True)
        # [sample, class of the support vectors, index among the other classes]
        sums = np.stack([values @ weights.T for values, weights in blocks], 1)
        scores = sums[:, first, second - 1] + sums[:, second, first] + biases
        votes = np.zeros((len(scores), class_count), np.int64)
        np.add.at(votes, (np.arange(len(scores))[:, None], np.where(scores > 0, first, second)), 1)
        if len(slopes):
            calibrated = compute_logistic(-(scores * slopes + offsets)).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
            pairwise = np.zeros((len(scores), class_count, class_count))
            pairwise[:, first, second], pairwise[:, second, first] = calibrated, 1 - calibrated
            scores = _couple_probabilities(pairwise)
        return [labels[votes.argmax(1)], transform(scores)]

    types = make_classifier_types(op, get_row_count(x, vectors.shape[1]), score_count)
    return emit_host_call(emit, op, classify_rows, [x], *types)
