"""Strings, and input sequences and maps, which a plan handles as i64 tensors of ids, valid only in this process."""

import itertools
import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from stridescope.ir.types import Array

STRING, MAP = "string", "map"
"""Values of `TensorType.declared_dtype`."""

_strings: list[str] = [""]
_ids_by_string: dict[str, int] = {"": 0}
_lock = threading.Lock()
_sequence_ids = itertools.count()


class EncodedInput(np.ndarray):
    """An input's ids, with the value that they stand for. An array that is derived from it has no `host_value`."""

    host_value: Any = None


_sequences_by_id: WeakValueDictionary[int, EncodedInput] = WeakValueDictionary()


def encode_strings(strings: Any) -> Array:
    """Return an id for each element of an array-like of `str`. Equal strings have equal ids."""
    array = np.asarray(strings, object)
    with _lock:
        for string in array.flat:
            if _ids_by_string.setdefault(string, len(_strings)) == len(_strings):
                _strings.append(str(string))
    return np.array([_ids_by_string[string] for string in array.flat], np.int64).reshape(array.shape)


def decode_strings(ids: Array) -> Array:
    return np.array([_strings[index] for index in ids.ravel().tolist()], object).reshape(ids.shape)


def encode_string_input(strings: Array) -> EncodedInput:
    encoded = encode_strings(strings).view(EncodedInput)
    encoded.host_value = decode_strings(encoded)
    return encoded


def encode_sequence_input(items: list[Array] | dict[Any, Any]) -> EncodedInput:
    """Return a scalar id, which `decode_sequence` resolves for as long as the result is referenced."""
    encoded = np.array(next(_sequence_ids), np.int64).view(EncodedInput)
    encoded.host_value, _sequences_by_id[int(encoded)] = items, encoded
    return encoded


def decode_sequence(sequence_id: Array) -> Any:
    """Return a shallow copy of the list or dict."""
    return _sequences_by_id[int(sequence_id)].host_value.copy()


def is_encoded_input(value: Any) -> bool:
    return isinstance(value, EncodedInput) and value.host_value is not None


def decode_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `inputs` as another engine takes them."""
    return {name: value.host_value if is_encoded_input(value) else value for name, value in inputs.items()}
