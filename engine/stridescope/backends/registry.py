"""The table of other engines, and lookups by name, by file and by document."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from stridescope.backends import litert, onnxruntime, openvino, tensorrt
from stridescope.backends.base import ProfileFormat
from stridescope.document import Document

BACKENDS = {backend.name: backend for backend in (onnxruntime.BACKEND, openvino.BACKEND)}
ORACLES_BY_FORMAT = {"onnx": onnxruntime.BACKEND, "openvino": openvino.BACKEND, "tflite": litert.BACKEND}
"""The engine that defines the expected outputs of each model format."""
PROFILE_FORMATS = [*filter(None, (backend.profile_format for backend in BACKENDS.values())), tensorrt.LAYER_INFO]
_HEADER_BYTE_COUNT = 1 << 12


def read_file_header(path: str | os.PathLike[str]) -> bytes:
    """Return the bytes from which a file's format is detected, or none if `path` is not a readable regular file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as file:
        return file.read(_HEADER_BYTE_COUNT)


def detect_profile_format(path: str | os.PathLike[str], has_timing_file: bool = False) -> ProfileFormat | None:
    """Return the format of the file at `path`, or None if it is neither another engine's graph nor its times.

    With `has_timing_file`, a model counts as the optimized model that an engine saved.
    """
    suffix = os.path.splitext(path)[1].lower()
    for profile_format in PROFILE_FORMATS:
        signature = profile_format.signature
        if suffix == profile_format.suffix and (_matches_header(path, signature) if signature else has_timing_file):
            return profile_format
    return next((candidate for candidate in PROFILE_FORMATS if is_timing_file(path, candidate)), None)


def is_timing_file(path: str | os.PathLike[str], profile_format: ProfileFormat) -> bool:
    signature = profile_format.timing_signature
    return os.path.splitext(path)[1].lower() == ".json" and signature is not None and _matches_header(path, signature)


def _matches_header(path: str | os.PathLike[str], pattern: bytes) -> bool:
    # Without its zero bytes, ASCII text in UTF-16 reads as in UTF-8.
    return re.search(pattern, read_file_header(path).replace(b"\0", b"")) is not None


def find_source_format(document: Document) -> ProfileFormat | None:
    """Return the format of the profile that `document` came from, or None if it is from a model."""
    stage_name = document["stages"][-1]["name"]
    return next((candidate for candidate in PROFILE_FORMATS if candidate.stage_name == stage_name), None)


def find_modeling_policy(paths: Iterable[str | Path | None]) -> str | None:
    """Return the policy that models the engine of a profile among `paths`, or None if there is no such policy."""
    for path in paths:
        if path and (profile_format := detect_profile_format(path)) and (policy := profile_format.find_policy(path)):
            return policy
    return None
