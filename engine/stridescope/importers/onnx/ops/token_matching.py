"""ONNX Runtime's BifurcationDetector, which checks the tokens that aggressive decoding copies from its source."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stridescope.errors import InputError, ShapeError
from stridescope.importers.onnx.ops.registry import OnnxOp, qualify_microsoft_names, register_converter
from stridescope.importers.onnx.ops.selection import DATA_DEPENDENT_REASON
from stridescope.ir.types import Array, TensorType
from stridescope.lowering.control import UNKNOWN_DIM, call_host
from stridescope.lowering.emit import Emitter, Value


def _find_suffix_end(ngram_sizes: range, source: Array, tokens: Array) -> int:
    """Return the index in `source` after the only match of the last n-gram of `tokens`, or -1."""
    end = -1
    for size in ngram_sizes:
        if size > min(len(source), len(tokens)):
            break
        starts = np.flatnonzero((sliding_window_view(source, size) == tokens[-size:]).all(1))
        if not len(starts):
            break
        end = int(starts[0]) + size if len(starts) == 1 else -1
    return end


def _detect_bifurcation(
    ngram_sizes: range, source: Array, tokens: Array, previous_end: Array, predicted: Array | None = None
) -> list[Array]:
    """Append `predicted` to `tokens`, up to and including its first token that differs from `source`."""
    if predicted is not None:
        start = previous_end.item()
        if not 0 <= start <= len(source) or len(predicted) != len(source) + 1 - start:
            raise InputError(
                f"{len(predicted)} predicted tokens do not fit {len(source)} source tokens from index {start}"
            )
        is_different = np.append(predicted[:-1] != source[start:], True)
        tokens = np.concatenate([tokens, predicted[: is_different.argmax() + 1]])
    return [tokens, np.full_like(previous_end, _find_suffix_end(ngram_sizes, source, tokens))]


@register_converter(
    *qualify_microsoft_names("BifurcationDetector"),
    category="host",
    defaults={"min_ngram_size": 1, "max_ngram_size": 3},
)
def _convert_bifurcation_detector(
    emit: Emitter, op: OnnxOp, source: Value, tokens: Value, previous_end: Value, predicted: Value | None = None
) -> list[Value]:
    ngram_sizes, optional_inputs = (
        range(op["min_ngram_size"], op["max_ngram_size"] + 1),
        [predicted] if predicted else [],
    )
    if any(x.rank != 1 for x in (source, tokens, *optional_inputs)):
        raise ShapeError("its token inputs must have rank 1")
    if not ngram_sizes or ngram_sizes.start < 1:
        raise ShapeError(f"min_ngram_size={ngram_sizes.start} must be from 1 to max_ngram_size={ngram_sizes.stop - 1}")
    previous_end = emit.reshape(previous_end, (1,) * previous_end.rank)
    types = TensorType("i64", (UNKNOWN_DIM,)), TensorType("i64", previous_end.shape)
    function, inputs = partial(_detect_bifurcation, ngram_sizes), [source, tokens, previous_end, *optional_inputs]
    return call_host(emit, op.name, DATA_DEPENDENT_REASON, function, inputs, *types)
