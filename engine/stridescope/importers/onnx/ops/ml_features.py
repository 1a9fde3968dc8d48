"""The preprocessing ops of `ai.onnx.ml`, and TfIdfVectorizer, in numpy."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from stridescope.errors import InputError, ModelError, ShapeError
from stridescope.importers.lazy_weights import make_in_memory_weight, validate_tensor_type
from stridescope.importers.onnx.ops.host_calls import emit_host_call
from stridescope.importers.onnx.ops.ml_scores import (
    ML_PREFIX,
    get_array,
    get_row_count,
    register_host_converter,
    require_length,
)
from stridescope.importers.onnx.ops.registry import OnnxOp
from stridescope.ir import dims
from stridescope.ir.host_values import MAP, STRING, decode_strings, encode_strings
from stridescope.ir.types import DTYPES, Array, TensorType, is_float, require
from stridescope.ir.weights import Weight
from stridescope.lowering.control import UNKNOWN_DIM, call_host
from stridescope.lowering.emit import Emitter, Value


def _get_feature_values(op: OnnxOp, name: str, x: Value, dtype: str, default: float | None = None) -> Array:
    """An attribute with one value for each element of the last axis of `x`, or one for all."""
    values = np.array(op[name] if default is None else op.get(name) or [default], DTYPES[dtype])
    if len(values) != 1:
        is_valid = dims.equal(x.shape[-1] if x.rank else 1, len(values))
        require(is_valid, f"input shape {{}} does not match the {{}} elements of {name!r}", x.shape, len(values))
    return values


def _get_categories(op: OnnxOp, prefix: str, x: Value) -> Array:
    """The list attribute of strings or of integers, whichever `x` holds."""
    if x.type.declared_dtype == STRING:
        return encode_strings(op[f"{prefix}_strings"])
    return np.array(op[f"{prefix}_int64s"], np.int64)


def _find_keys(keys: Array, queries: Array) -> Array:
    """The index of each query's first occurrence in `keys`, or -1. NaN equals NaN."""
    unique_keys, first_indices = np.unique(keys, return_index=True)
    if not len(unique_keys):
        return np.full(queries.shape, -1)
    positions = np.searchsorted(unique_keys, queries).clip(max=len(unique_keys) - 1)
    candidates = unique_keys[positions]
    return np.where((candidates == queries) | (np.isnan(candidates) & np.isnan(queries)), first_indices[positions], -1)


@register_host_converter(f"{ML_PREFIX}ArrayFeatureExtractor")
def _convert_feature_extractor(emit: Emitter, op: OnnxOp, x: Value, indices: Value) -> list[Value]:
    if not x.rank or indices.dtype != "i64":
        raise ShapeError(f"it takes a tensor of rank 1 or more and int64 indices, not {x.type} and {indices.type}")

    def select_features(x: Array, indices: Array) -> list[Array]:
        if len(invalid := indices[(indices < 0) | (indices >= x.shape[-1])]):
            raise InputError(f"index {invalid[0]} is out of range for {x.shape[-1]} features")
        return [np.atleast_2d(x).take(indices.ravel(), -1)]

    type = x.type.with_shape((*(x.shape[:-1] or (1,)), indices.type.element_count))
    return emit_host_call(emit, op, select_features, [x, indices], type)


@register_host_converter(f"{ML_PREFIX}Binarizer")
def _convert_binarizer(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    threshold = op["threshold"]
    if not is_float(x.dtype) and np.isfinite(threshold):
        threshold = int(np.floor(threshold))
    return emit_host_call(emit, op, lambda x: [x > threshold], [x], x.type.with_shape(x.shape))


@register_host_converter(f"{ML_PREFIX}FeatureVectorizer")
def _convert_feature_vectorizer(emit: Emitter, op: OnnxOp, *inputs: Value) -> list[Value]:
    widths = require_length("inputdimensions", get_array(op, "inputdimensions", np.int64), len(inputs)).tolist()
    if min(widths) < 0 or not all(x.rank for x in inputs):
        raise ShapeError(f"it takes inputs of rank 1 or more and non-negative 'inputdimensions', not {widths}")

    def concatenate_features(*arrays: Array) -> list[Array]:
        columns = []
        for x, width in zip(map(np.atleast_2d, arrays), widths, strict=True):
            rows = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width].astype(np.float32)
            columns.append(np.pad(rows, ((0, 0), (0, width - rows.shape[1]))))
        return [np.hstack(columns)]

    type = TensorType("f32", (inputs[0].shape[0] if inputs[0].rank > 1 else 1, sum(widths)))
    return emit_host_call(emit, op, concatenate_features, inputs, type)


@register_host_converter(f"{ML_PREFIX}Imputer")
def _convert_imputer(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    op.ignore_attributes("replaced_value_float", "replaced_value_int64", reason="the input's type selects one of them")
    kind = "float" if is_float(x.dtype) else "int64"
    replaced, imputed = op[f"replaced_value_{kind}"], _get_feature_values(op, f"imputed_value_{kind}s", x, x.dtype)

    def impute_values(x: Array) -> list[Array]:
        return [np.where(np.isnan(x) if np.isnan(replaced) else x == replaced, imputed, x).reshape(x.shape)]

    return emit_host_call(emit, op, impute_values, [x], x.type.with_shape(x.shape))


def _get_typed_list(op: OnnxOp, prefix: str) -> Weight:
    if tensor := op.get(f"{prefix}_tensor"):
        return cast(Weight, tensor)
    if strings := op.get(f"{prefix}_strings"):
        return make_in_memory_weight(encode_strings(strings), STRING)
    if op.get(f"{prefix}_floats"):
        return Weight.from_array(get_array(op, f"{prefix}_floats", np.float32))
    return Weight.from_array(np.array(op[f"{prefix}_int64s"], np.int64))


@register_host_converter(f"{ML_PREFIX}LabelEncoder", f"{ML_PREFIX}CategoryMapper")
def _convert_label_encoder(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    op.ignore_attributes("default_float", "default_int64", "default_string", reason="the values' type selects one")
    if op.name == "LabelEncoder" and op.opset >= 2:
        keys, values = _get_typed_list(op, "keys"), _get_typed_list(op, "values")
    else:
        strings = encode_strings(op["cats_strings" if op.name == "CategoryMapper" else "classes_strings"])
        integers = np.array(op["cats_int64s"] if op.name == "CategoryMapper" else range(len(strings)), np.int64)
        tables = Weight.from_array(integers), make_in_memory_weight(strings, STRING)
        keys, values = tables[::-1] if x.type.declared_dtype == STRING else tables
    key_type, value_type = keys.type, replace(values.type, shape=x.shape, values=None)
    key_array, value_array = keys.load().ravel(), values.load().ravel()
    is_same_type = (key_type.dtype, key_type.declared_dtype) == (x.dtype, x.type.declared_dtype)
    if len(key_array) != len(value_array) or not is_same_type:
        raise ModelError(f"its keys {key_type} do not match its {len(value_array)} values or its input {x.type}")
    if tensor := op.get("default_tensor"):
        default = require_length("default_tensor", tensor.load().ravel(), 1)
    elif value_type.declared_dtype == STRING:
        default = encode_strings([op.get("default_string", "_Unused")])
    else:
        default = np.array([op["default_float" if is_float(value_type.dtype) else "default_int64"]])
    if op.name == "CategoryMapper" or op.opset not in (2, 3):
        # The last of equal keys takes precedence.
        key_array, value_array = key_array[::-1], value_array[::-1]
    table = np.concatenate([value_array, default.astype(value_array.dtype)])
    return emit_host_call(emit, op, lambda x: [table[_find_keys(key_array, x)]], [x], value_type)


@register_host_converter(f"{ML_PREFIX}ZipMap", note="as a graph output")
def _convert_zip_map(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    """The result stays a matrix, which becomes a list of dicts when a run returns it."""
    keys = op.get("classlabels_strings") or op["classlabels_int64s"]
    type = TensorType("f32", (get_row_count(x, len(keys)), len(keys)), declared_dtype=MAP, map_keys=keys)
    return call_host(emit, op.title, "Maps are kept on the host.", lambda x: [np.atleast_2d(x)], [x], type)


def _get_map_value_type(x: Value) -> TensorType:
    if x.type.declared_dtype != MAP or not x.type.sequence_element:
        raise ShapeError(f"it takes an input map, not {x.type}")
    return x.type.sequence_element


@register_host_converter(f"{ML_PREFIX}DictVectorizer", takes_sequences=True, note="of numbers")
def _convert_dict_vectorizer(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    keys = op.get("string_vocabulary") or op["int64_vocabulary"]
    type = _get_map_value_type(x).with_shape((1, len(keys)))
    return emit_host_call(emit, op, lambda items: [[[items.get(key, 0) for key in keys]]], [x], type)


@register_host_converter(f"{ML_PREFIX}CastMap", takes_sequences=True, note="of numbers")
def _convert_cast_map(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    _get_map_value_type(x)
    dtype = "f32" if op.get_choice("cast_to", ("TO_FLOAT", "TO_INT64")) == "TO_FLOAT" else "i64"
    is_dense, key_count = op.get_choice("map_form", ("DENSE", "SPARSE")) == "DENSE", op["max_map"]

    def list_values(items: dict[int, float]) -> list[list[list[float]]]:
        if any(isinstance(key, str) or (key < 0 and not is_dense) for key in items):
            raise InputError(f"its keys must be {'' if is_dense else 'nonnegative '}integers")
        return [[[items.get(key, 0) for key in (sorted(items) if is_dense else range(key_count))]]]

    type = validate_tensor_type("result", TensorType(dtype, (1, UNKNOWN_DIM if is_dense else key_count)))
    return emit_host_call(emit, op, list_values, [x], type)


@register_host_converter(f"{ML_PREFIX}Normalizer")
def _convert_normalizer(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    norm = op.get_choice("norm", ("MAX", "L1", "L2"))
    get_row_count(x)

    def normalize_rows(x: Array) -> list[Array]:
        x = x.astype(np.float64)
        if norm == "MAX":
            divisors = np.fmax.reduce(x, -1, keepdims=True, initial=-np.inf)
        else:
            divisors = np.linalg.norm(x, 1 if norm == "L1" else 2, -1, keepdims=True)
        return [x / np.where(divisors == 0, 1, divisors)]

    return emit_host_call(emit, op, normalize_rows, [x], TensorType("f32", x.shape))


@register_host_converter(f"{ML_PREFIX}OneHotEncoder")
def _convert_one_hot_encoder(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    categories, allows_unknown = _get_categories(op, "cats", x), op["zeros"]
    is_string = x.type.declared_dtype == STRING

    def encode_categories(x: Array) -> list[Array]:
        # The last of equal categories takes precedence, so they are searched in reverse.
        indices = np.where(np.isfinite(x), _find_keys(categories[::-1], x.astype(np.int64)), -1)
        if not allows_unknown and (indices < 0).any():
            value = (decode_strings(x) if is_string else x)[indices < 0].tolist()[0]
            raise InputError(f"{value!r} is not in 'cats_{'strings' if is_string else 'int64s'}', and 'zeros' is 0")
        return [indices[..., None] == np.arange(len(categories))[::-1]]

    return emit_host_call(emit, op, encode_categories, [x], TensorType("f32", (*x.shape, len(categories))))


@register_host_converter(f"{ML_PREFIX}Scaler")
def _convert_scaler(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    offset, scale = _get_feature_values(op, "offset", x, "f32", 0), _get_feature_values(op, "scale", x, "f32", 1)
    # numpy promotes int32 and int64 to f64 here.
    type = TensorType("f32", x.shape)
    return emit_host_call(emit, op, lambda x: [((x - offset) * scale).reshape(x.shape)], [x], type)


def _view_as_keys(ngrams: Array) -> Array:
    """One comparable item for each n-gram on the last axis."""
    return np.ascontiguousarray(ngrams, np.int64).view(f"S{8 * ngrams.shape[-1]}")[..., 0]


@register_host_converter("TfIdfVectorizer")
def _convert_tfidf_vectorizer(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    get_row_count(x)
    mode, max_skip_count = op.get_choice("mode", ("TF", "IDF", "TFIDF")), op["max_skip_count"]
    min_length, max_length = op["min_gram_length"], op["max_gram_length"]
    pools = np.split(_get_categories(op, "pool", x), op["ngram_counts"])[1:]
    pools = [pool.reshape(-1, length) for length, pool in enumerate(pools, 1)]
    first_indices = np.cumsum([0, *map(len, pools)])
    columns = require_length("ngram_indexes", get_array(op, "ngram_indexes", np.int64), first_indices[-1])
    weights = require_length("weights", get_array(op, "weights"), len(columns), 0)
    weights = weights if len(weights) and mode != "TF" else np.ones(len(columns))
    if is_float(x.dtype) or columns.min() < 0:
        raise ModelError(f"it takes integers and non-negative 'ngram_indexes', not {x.type} and {columns.min()}")
    column_count = int(columns.max()) + 1

    def count_ngrams(x: Array) -> list[Array]:
        rows = np.atleast_2d(x)
        result, token_count = np.zeros((len(rows), column_count)), rows.shape[1]
        for length, pool in enumerate(pools, 1):
            if not (len(pool) and min_length <= length <= min(max_length, token_count)):
                continue
            order = np.argsort(_view_as_keys(pool))
            keys = _view_as_keys(pool)[order]
            max_step = min(max_skip_count + 1, (token_count - 1) // (length - 1)) if length > 1 else 1
            for step in range(1, max_step + 1):
                windows = np.lib.stride_tricks.sliding_window_view(rows, (length - 1) * step + 1, 1)
                queries = _view_as_keys(windows[..., ::step])
                positions = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
                is_match = keys[positions] == queries
                indices = first_indices[length - 1] + order[positions[is_match]]
                destinations = (is_match.nonzero()[0], columns[indices])
                if mode == "IDF":
                    result[destinations] = weights[indices]
                else:
                    np.add.at(result, destinations, weights[indices])
        return [result if x.ndim == 2 else result[0]]

    return emit_host_call(emit, op, count_ngrams, [x], TensorType("f32", (*x.shape[:-1], column_count)))
