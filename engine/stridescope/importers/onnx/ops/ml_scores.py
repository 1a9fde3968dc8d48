"""Helpers of the `ai.onnx.ml` models: parameter arrays, feature matrices, class labels and `post_transform`.

The specification defines these ops only in outline. ONNX Runtime, against which exporters are tested, defines the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stridescope.errors import ModelError, ShapeError
from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.host_values import STRING, encode_strings
from stridescope.ir.types import Array, TensorType, require
from stridescope.ir.weights import Weight
from stridescope.lowering.emit import Value

ML_PREFIX = "ai.onnx.ml."
POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's enumeration."""
type Transform = Callable[[Array], Array]
register_host_converter = partial(register_converter, category="host")


def get_array(op: OnnxOp, name: str, dtype: Any = np.float64) -> Array:
    """The list or tensor attribute `name`, else its `_as_tensor` variant, as a vector. Empty if both are absent."""
    value = op.get(name) or op.get(f"{name}_as_tensor") or ()
    return np.asarray(value.load() if isinstance(value, Weight) else value, dtype).ravel()


def require_length(name: str, array: Array, *lengths: int) -> Array:
    if len(array) not in lengths:
        expected = " or ".join(map(str, dict.fromkeys(lengths)))
        raise ModelError(f"its attribute {name!r} has {len(array)} elements; expected {expected}")
    return array


def get_matrix(op: OnnxOp, name: str, row_count: int) -> Array:
    values = get_array(op, name)
    if row_count < 1 or not len(values) or len(values) % row_count:
        raise ModelError(f"its attribute {name!r} has {len(values)} elements, which do not form {row_count} rows")
    return values.reshape(row_count, -1)


def get_class_labels(op: OnnxOp, name: str) -> Array:
    strings, integers = op.get("classlabels_strings"), get_array(op, name, np.int64)
    return encode_strings(strings) if strings else integers


def get_row_count(x: Value, feature_count: int | None = None) -> Dim:
    """The number of samples in `x`, which is [samples, features] or one sample."""
    if x.rank not in (1, 2):
        raise ShapeError(f"its input must have rank 1 or 2, and is {x.type}")
    if feature_count is not None:
        require(dims.equal(x.shape[-1], feature_count), "input shape {} must have {} features", x.shape, feature_count)
    return x.shape[0] if x.rank == 2 else 1


def convert_to_rows(x: Array) -> Array:
    """[samples, features] in f64, which holds f32 and int32 exactly."""
    return np.atleast_2d(x).astype(np.float64)


def make_classifier_types(op: OnnxOp, row_count: Dim, score_count: int) -> tuple[TensorType, TensorType]:
    label_type = TensorType("i64", (row_count,), declared_dtype=STRING if op.get("classlabels_strings") else None)
    return label_type, TensorType("f32", (row_count, score_count))


def compute_logistic(scores: Array) -> Array:
    return np.exp(-np.logaddexp(0, -scores))


def _compute_softmax(scores: Array) -> Array:
    exponentials = np.exp(scores - scores.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def _compute_softmax_of_nonzero(scores: Array) -> Array:
    return _compute_softmax(np.where(np.abs(scores) <= 1e-7, -np.inf, scores))


def _compute_probit(scores: Array) -> Array:
    """By Winitzki's approximation of the inverse error function, which ONNX Runtime and `onnx.reference` both use."""
    logarithm = np.log(4 * scores * (1 - scores))
    offset = 2 / (np.pi * 0.147) + logarithm / 2
    return np.copysign(np.sqrt(2 * (np.sqrt(offset**2 - logarithm / 0.147) - offset)), scores - 0.5)


_TRANSFORMS: dict[str, Transform] = {
    "NONE": np.asarray,
    "SOFTMAX": _compute_softmax,
    "LOGISTIC": compute_logistic,
    "SOFTMAX_ZERO": _compute_softmax_of_nonzero,
    "PROBIT": _compute_probit,
}


def get_post_transform(op: OnnxOp, supported: tuple[str, ...] = POST_TRANSFORMS) -> str:
    """`supported` omits the values that the specification applies to this node, and ONNX Runtime does not."""
    if op.name == "TreeEnsemble":
        name = POST_TRANSFORMS[op.get_choice("post_transform", range(len(POST_TRANSFORMS)))]
    else:
        name = op.get_choice("post_transform", POST_TRANSFORMS)
    if name not in supported:
        raise ModelError(
            f"post_transform {name} of a single score is not supported: the specification applies it,"
            " and ONNX Runtime does not"
        )
    return name


def get_score_transform(op: OnnxOp, score_count: int) -> Transform:
    return _TRANSFORMS[get_post_transform(op, POST_TRANSFORMS if score_count > 1 else ("NONE", "PROBIT"))]


def get_binary_transform(op: OnnxOp, is_probability: bool) -> Transform:
    """A function from the second class's score, [samples, 1], to the transformed scores of both classes."""
    name = get_post_transform(op, ("NONE", "LOGISTIC"))
    total = int(is_probability and name == "NONE")
    return lambda scores: _TRANSFORMS[name](np.hstack([total - scores, scores]))
