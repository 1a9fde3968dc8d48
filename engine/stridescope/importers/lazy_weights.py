"""Reading model files, and weights that stay on disk until they are needed."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.types import DTYPES, MAX_RANK, Array, TensorType
from stridescope.ir.weights import Weight

_LFS_POINTER = b"version https://git-lfs"
_MAX_EAGER_ELEMENT_COUNT = 1 << 8
"""A tensor up to this size is read on import, because it may determine shapes."""


class InvalidModelError(ModelError):
    """Aborts the import. Any other ModelError is recorded on the node that caused it."""


class UnrecognizedFileError(ModelError):
    """The file is not in the format that its suffix selects. The registry appends the supported formats."""


def _reject_lfs_pointer(path: Path, header: bytes) -> None:
    if header.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the real file; run `git lfs pull`")


def read_file(path: Path, byte_count: int = -1) -> bytes:
    """Read the first `byte_count` bytes of a model file, or all of them by default."""
    try:
        with path.open("rb") as file:
            data = file.read(byte_count)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if not data:
        raise UnrecognizedFileError(f"{path} is empty")
    _reject_lfs_pointer(path, data)
    return data


def validate_file_header(path: Path) -> None:
    """Raise ModelError if the file is unreadable, empty or a Git LFS pointer."""
    read_file(path, len(_LFS_POINTER))


def validate_tensor_type(name: str, type: TensorType) -> TensorType:
    if type.rank > MAX_RANK:
        raise ModelError(f"tensor {name!r} has rank {type.rank}, above the limit of {MAX_RANK}")
    if any(dims.get_bounds(size)[1] < 0 for size in type.shape):
        raise ModelError(f"tensor {name!r} has the shape {dims.format_shape(type.shape)}, with a negative size")
    if dims.estimate_size(dims.product(size or 1 for size in type.shape if isinstance(size, int))) >= 1 << 48:
        raise ModelError(f"tensor {name!r} has the shape {dims.format_shape(type.shape)}, which is too large")
    return type


def make_in_memory_weight(array: Array, declared_dtype: str | None) -> Weight:
    weight = Weight.from_array(array)
    return replace(weight, type=replace(weight.type, declared_dtype=declared_dtype)) if declared_dtype else weight


@dataclass(frozen=True)
class FileSignature:
    """A file's size and modification time when the model was opened. Both are None for a missing file."""

    path: Path
    size: int | None
    modified_ns: int | None

    @classmethod
    def from_path(cls, path: Path) -> Self:
        # os.path.isfile, unlike Path.is_file, returns False for a name that is too long.
        status = path.stat() if os.path.isfile(path) else None
        return cls(path, status and status.st_size, status and status.st_mtime_ns)

    def make_weight(
        self, name: str, type: TensorType, byte_range: range, decode: Callable[[Array], Array] | None = None
    ) -> Weight:
        """Return a weight backed by `byte_range`. `decode` converts bytes that are not stored as `type.dtype`."""
        load = partial(self._read_tensor, name, type, byte_range, decode)
        if dims.estimate_size(type.element_count) <= _MAX_EAGER_ELEMENT_COUNT and (self.size or 0) >= byte_range.stop:
            try:
                return make_in_memory_weight(load(), type.declared_dtype)
            except ModelError:
                pass  # The lazy weight raises it again when a run loads it.
        return Weight(type, load)

    def make_raw_weight(self, name: str, byte_range: range) -> Weight:
        """Return the bytes of `byte_range` as a u8 vector."""
        return self.make_weight(name, TensorType("u8", (byte_range.stop - byte_range.start,)), byte_range)

    def _read_tensor(
        self, name: str, type: TensorType, byte_range: range, decode: Callable[[Array], Array] | None
    ) -> Array:
        current, byte_count = FileSignature.from_path(self.path), byte_range.stop - byte_range.start
        if current.size is None:
            raise ModelError(f"{self.path} is missing; tensor {name!r} needs {byte_count} bytes of it")
        if current != self:
            raise ModelError(f"{self.path} has changed since the model was opened; open it again")
        try:
            with self.path.open("rb") as file:
                _reject_lfs_pointer(self.path, file.read(len(_LFS_POINTER)))
                if current.size < byte_range.stop:
                    raise ModelError(
                        f"{self.path} has {current.size} bytes, but tensor {name!r} needs it to have {byte_range.stop}"
                    )
                file.seek(byte_range.start)
                data = np.fromfile(file, np.uint8, byte_count)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        elements = decode(data).astype(DTYPES[type.dtype]) if decode else data.view(DTYPES[type.dtype])
        return elements.reshape(tuple(map(dims.estimate_size, type.shape)))
