"""Splits an `InputSpec` into samples. The command line needs their files too, so this imports no numpy."""

import os
from collections.abc import Collection
from dataclasses import replace

from stridescope.errors import InputError
from stridescope.options import InputSpec
from stridescope.suffixes import IMAGE_FORMATS_BY_SUFFIX

_ARRAY_SUFFIXES = (".npz", ".npy")


def split_samples(spec: InputSpec) -> list[InputSpec]:
    """Return a spec for each file of a directory of arrays, for each text, or for each image of a single input.

    An image may be a directory too. A spec that has both texts and images is one sample.
    """
    if spec.file and os.path.isdir(spec.file):
        return [replace(spec, file=path) for path in _list_files(spec.file, _ARRAY_SUFFIXES, ".npz or .npy")]
    if spec.text and not spec.images:
        # No application reads the outputs at padded positions, whose error would outweigh that of a short text.
        unpadded = replace(spec.text, uses_tokenizer_length=False)
        return [replace(spec, text=replace(unpadded, texts=(text,))) for text in spec.text.texts]
    if spec.text or len({image.input_name for image in spec.images}) != 1:
        return [spec]
    return [
        replace(spec, images=(replace(image, path=path),))
        for image in spec.images
        for path in (
            _list_files(image.path, IMAGE_FORMATS_BY_SUFFIX, "image") if os.path.isdir(image.path) else [image.path]
        )
    ]


def _list_files(directory: str, suffixes: Collection[str], kind: str) -> list[str]:
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}") from error
    # macOS writes a hidden `._NAME` beside each file on other file systems.
    names = [name for name in names if name.lower().endswith(tuple(suffixes)) and not name.startswith(".")]
    if not names:
        raise InputError(f"{directory} has no {kind} file; save one sample in each")
    return [os.path.join(directory, name) for name in names]
