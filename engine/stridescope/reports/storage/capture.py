"""The capture file: a zip archive of JSON and .npy members. Nothing in it is code."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from stridescope.document import Document
from stridescope.errors import InputError
from stridescope.files import open_atomic
from stridescope.reports.formatting import escape_control_characters
from stridescope.reports.layout import replay_stages
from stridescope.reports.recording import Recording
from stridescope.reports.redaction import find_weight_nodes, redact_document, redact_kernels
from stridescope.reports.storage.validation import validate_document, validate_format_version

CAPTURE_VERSION = 1
MAX_MEMBER_BYTES = 1 << 30
"""The limit on a member's uncompressed size."""


class _VersionHeader(TypedDict):
    format_version: int


class _Manifest(_VersionHeader):
    written_by: str
    kernels: dict[str, int]
    """By node id, an index into kernels.json, since many nodes share one source."""
    tensors: dict[str, str]
    """By node id, the name of an archive member."""


def write_capture(
    path: Path,
    document: Document,
    kernels: Mapping[str, str],
    tensors: Iterable[tuple[str, Any]] = (),
    include_weights: bool = False,
) -> None:
    """Write a capture atomically.

    Args:
        path: The output file.
        document: The inspection to store.
        kernels: OpenCL source by node id.
        tensors: (node id, array) pairs. They are consumed one at a time, so they need not fit in memory together.
        include_weights: Whether `document` and `kernels` keep the model's parameters.

    Raises:
        InputError: A tensor exceeds `MAX_MEMBER_BYTES`, or `path` cannot be written.
    """
    from numpy.lib.format import write_array

    if not include_weights:
        document = redact_document(document)
        kernels = redact_kernels(kernels, replay_stages(document["stages"]))
    if model := document["model"]:
        # A file name may contain undecodable bytes, which JSON cannot represent.
        path_text = model["path"] and escape_control_characters(model["path"])
        document = document | {"model": model | {"name": escape_control_characters(model["name"]), "path": path_text}}
    source_indices = {source: index for index, source in enumerate(dict.fromkeys(kernels.values()))}
    manifest = _Manifest(
        format_version=CAPTURE_VERSION,
        written_by=f"stridescope {version('stridescope')}",
        kernels={node: source_indices[source] for node, source in kernels.items()},
        tensors={},
    )
    with open_atomic(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("document.json", msgspec.json.encode(document))
        archive.writestr("kernels.json", msgspec.json.encode(list(source_indices)))
        for node, array in tensors:
            if array.nbytes >= MAX_MEMBER_BYTES:
                raise InputError(f"the value of {node} is too large for a capture; `stridescope value` saves it")
            name = manifest["tensors"][node] = f"tensors/{len(manifest['tensors'])}.npy"
            with archive.open(name, "w") as member:
                write_array(member, array, allow_pickle=False)
        archive.writestr("capture.json", msgspec.json.encode(manifest))


def copy_capture(recording: Recording, path: Path, include_weights: bool) -> None:
    """Write an opened capture again, with its activations, and with its parameters only if `include_weights`."""
    omitted_ids = set() if include_weights else find_weight_nodes(replay_stages(recording.document["stages"]))
    tensors = ((node_id, recording.tensors[node_id]) for node_id in recording.tensors if node_id not in omitted_ids)
    write_capture(path, recording.document, recording.kernels, tensors, include_weights)


def read_capture(path: Path) -> Recording:
    with _open_archive(path) as archive:
        validate_format_version(
            path, _decode_member(archive, "capture.json", _VersionHeader)["format_version"], CAPTURE_VERSION
        )
        manifest, sources = (
            _decode_member(archive, "capture.json", _Manifest),
            _decode_member(archive, "kernels.json", list[str]),
        )
        document = _decode_member(archive, "document.json", Document)
        validate_document(document)
        kernels = {node: sources[index] for node, index in manifest["kernels"].items()}
        members = {node: archive.getinfo(name) for node, name in manifest["tensors"].items()}
        return Recording(document, kernels, _LazyTensors(path, members))


class _LazyTensors(Mapping[str, Any]):
    """Arrays by node id. Each is read from the archive on access."""

    def __init__(self, path: Path, members: dict[str, zipfile.ZipInfo]) -> None:
        self._path, self._members = path, members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, node: object) -> bool:
        return node in self._members

    def __getitem__(self, node: str) -> Any:
        from numpy.lib.format import read_array, read_array_header_1_0, read_magic

        member = self._members[node]
        with _open_archive(self._path) as archive:
            if archive.getinfo(member.filename).CRC != member.CRC:
                raise InputError(f"{self._path} has changed since it was opened")
            content = io.BytesIO(_read_member(archive, member.filename))
            read_magic(content)
            shape, _, dtype = read_array_header_1_0(content)
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"{member.filename} is shorter than its shape needs")
            content.seek(0)
            return read_array(content, allow_pickle=False)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is corrupt, or is not a capture: it is not a valid ZIP archive") from error
    except (LookupError, ValueError, RuntimeError) as error:
        cause = error.args[0] if isinstance(error, KeyError) else error
        raise InputError(f"{path} is corrupt, or is not a capture: {cause}") from error


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    if (size := archive.getinfo(name).file_size) > MAX_MEMBER_BYTES:
        raise InputError(
            f"{archive.filename} is too large: {name} unpacks to {size:,} bytes, over {MAX_MEMBER_BYTES:,}"
        )
    with archive.open(name) as member:
        return member.read(size)


def _decode_member[Content](archive: zipfile.ZipFile, name: str, type: type[Content]) -> Content:
    return msgspec.json.decode(_read_member(archive, name), type=type)
