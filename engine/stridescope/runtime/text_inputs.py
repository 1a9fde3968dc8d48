"""Converting text to the inputs of a language model, which are recognized by their conventional names."""

import re
from collections.abc import Mapping

import numpy as np
from tokenizers import Encoding, Padding, Tokenizer

from stridescope.errors import InputError
from stridescope.files import read_text
from stridescope.input_sources import TOKENIZER_FILE_NAME, TextInput
from stridescope.ir.types import DTYPES, Array, TensorType, is_integer
from stridescope.options import InputSpec
from stridescope.runtime.inputs import get_requested_shape

_ROLE_PATTERNS = {
    role: re.compile(pattern, re.IGNORECASE)
    for role, pattern in {
        # The decoder's tokens and an image's mask do not derive from the text.
        "unrelated": r"decoder_(input_ids|attention_mask)|pixel",
        "use_cache": r"use_cache",
        "cache": r"past",
        "beam": r"beam_idx",
        "mask": r"mask",
        "length": r"length",
        "type": r"type|segment",
        "position": r"position",
    }.items()
}


def tokenize_text(
    text: TextInput, spec: InputSpec, input_types: Mapping[str, TensorType], model_path: str | None
) -> dict[str, Array]:
    """Return the token ids, and the mask, type ids, positions, lengths and empty cache where the model has such inputs.

    Args:
        text: The texts and the tokenizer.
        spec: Its shapes and dims may set the batch size and the length to pad to.
        input_types: The inputs to fill, which exclude the state inputs that have initial values.
        model_path: The file beside which the tokenizer is looked for.

    Raises:
        InputError: There is no usable tokenizer, no input takes token ids, or a text is too long for it.
    """
    roles = {name: _find_role(name) for name in input_types}
    ids_name = _find_ids_input({name: type for name, type in input_types.items() if roles[name] is None})
    *batch_sizes, length = get_requested_shape(ids_name, input_types[ids_name], spec) or (None, None)
    encodings = _encode_texts(text, model_path, length)
    if length and (token_count := max(map(len, encodings))) > length:
        raise InputError(f"the text has {token_count} tokens, but input {ids_name!r} takes {length}")
    batch_size = (batch_sizes[0] or len(encodings)) if batch_sizes else 1
    if batch_size % len(encodings):
        raise InputError(f"input {ids_name!r} has a batch of {batch_size}, which {len(encodings)} texts do not fill")
    encodings *= batch_size // len(encodings)
    mask = np.array([encoding.attention_mask for encoding in encodings])
    rows = {
        "ids": np.array([encoding.ids for encoding in encodings]),
        "mask": mask,
        "type": np.array([encoding.type_ids for encoding in encodings]),
        "position": np.maximum(mask.cumsum(1) - 1, 0),
    }
    arrays = {}
    for name, role in (roles | {ids_name: "ids"}).items():
        type = input_types[name]
        if role in rows and type.rank <= 2:
            arrays[name] = rows[role][0] if type.rank == 1 else rows[role]
        elif role == "length" and type.rank == 1:
            arrays[name] = mask.sum(1)
        elif role == "beam":
            arrays[name] = np.arange(batch_size)
        elif role in ("cache", "use_cache"):
            arrays[name] = np.zeros(_compute_empty_shape(type, batch_size), DTYPES[type.dtype])
    return arrays


def _find_role(name: str) -> str | None:
    return next((role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(name)), None)


def _find_ids_input(input_types: Mapping[str, TensorType]) -> str:
    names = [
        name
        for name, type in input_types.items()
        if is_integer(type.dtype) and (type.rank in (1, 2) or not type.is_ranked)
    ]
    if not names:
        raise InputError("no input of the model takes token ids, which need an integer input of rank 1 or 2")
    return max(names, key=lambda name: ("ids" in name.lower(), input_types[name].rank))


def _encode_texts(text: TextInput, model_path: str | None, length: int | None) -> list[Encoding]:
    """Pad to `length` or, if that is None, as the tokenizer specifies, and at least to the longest text."""
    if (path := text.find_tokenizer(model_path)) is None:
        raise InputError(f"there is no {TOKENIZER_FILE_NAME} beside the model; give the tokenizer's path (--tokenizer)")
    try:
        tokenizer = Tokenizer.from_str(read_text(path))
        compiled = tokenizer.compile()
    except ValueError as error:
        raise InputError(f"{path} is not a {TOKENIZER_FILE_NAME} file: {error}") from error
    texts, base = [text.texts] if isinstance(text.texts, str) else list(text.texts), tokenizer.padding or Padding()
    try:
        max_count = max(map(len, compiled.encode_batch(texts, padding=None)), default=0)
        padded_length = length or max((base.length or 0) if text.uses_tokenizer_length else 0, max_count)
        padding = Padding(base.direction, base.pad_id, base.pad_type_id, base.pad_token, padded_length)
        encodings = compiled.encode_batch(texts, padding=padding)
    except ValueError as error:
        raise InputError(f"cannot tokenize the text: {error}") from error
    except TypeError as error:
        raise InputError("cannot tokenize the text: it is not a valid Unicode string") from error
    if not max_count:
        raise InputError("the text has no tokens")
    return encodings


def _compute_empty_shape(type: TensorType, batch_size: int) -> list[int]:
    """The first dynamic dim of a key-value cache is the batch, unless it is the only one. The others count tokens."""
    dynamic_axes = [axis for axis, size in enumerate(type.shape) if not isinstance(size, int)]
    batch_axis = dynamic_axes[0] if len(dynamic_axes) > 1 or dynamic_axes == [0] else None
    return [
        size if isinstance(size, int) else batch_size if axis == batch_axis else 0
        for axis, size in enumerate(type.shape)
    ]
