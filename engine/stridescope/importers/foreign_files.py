"""Identifying a file that is not a supported model, and how to convert or unpack it."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stridescope.suffixes import MODEL_SUFFIXES

_HEADER_BYTE_COUNT = 512
_MAX_SCANNED_BYTES = 64 << 20
"""A compressed tar file has no index, so listing it decompresses every member."""
_TORCH_ADVICE = "load the model in PyTorch, and export it with torch.onnx.export"
_TENSORFLOW_ADVICE = "convert it to ONNX with tf2onnx"
_KERAS = 'a Keras model; load it in Keras, and call model.export("model.onnx", format="onnx")'
_SIGNATURES = (
    (4, b"ORTM", "a model in ONNX Runtime's ORT format, which cannot be converted back; open the .onnx file that it was"
     " converted from"),
    (0, b"GGUF", "a GGUF file, which has weights and no graph; export its source with `optimum-cli export onnx`"),
    (8, b'{"', "a safetensors file, which has weights and no graph; export the model with `optimum-cli export onnx` or"
     " torch.onnx.export"),
    (0, b"\x89HDF", f"an HDF5 file, such as {_KERAS}"),
    (0, b"\x80\x02\x8a\x0a", f"a PyTorch checkpoint; {_TORCH_ADVICE}"),
    (4, b"TFL3", "a TFLite model; rename it so that it ends in .tflite"),
    (4, b"ET12", f"an ExecuTorch program; {_TORCH_ADVICE}"),
    (0, b"ftrt", "a TensorRT engine; open the file that `trtexec --exportLayerInfo` writes for it"),
)  # fmt: skip
"""The offset, the bytes and the description of each format."""
_COMPRESSION_SIGNATURES = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_DESCRIPTIONS_BY_MEMBER = {
    "archive_format": "a PyTorch exported program (.pt2); convert it with"
    ' torch.onnx.export(torch.export.load(path), f="model.onnx")',
    "constants.pkl": "a TorchScript module; load it with torch.jit.load, and export it with torch.onnx.export",
    "data.pkl": f"a PyTorch checkpoint; {_TORCH_ADVICE}",
    "model.weights.h5": _KERAS,
    "saved_model.pb": f"an archive of a TensorFlow SavedModel; extract it, and {_TENSORFLOW_ADVICE}",
}
_DESCRIPTIONS_BY_MEMBER["serialized_exported_program.json"] = _DESCRIPTIONS_BY_MEMBER["archive_format"]
_DESCRIPTIONS_BY_SUFFIX = {
    ".pb": f"probably a TensorFlow graph; {_TENSORFLOW_ADVICE}",
    ".mlmodel": "probably a Core ML model; convert it to ONNX with onnxmltools",
}


def describe_foreign_file(path: Path) -> str | None:
    """Return what the file is and how to get a model that opens, or None if its format is unknown."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTE_COUNT)
    except OSError:
        return None
    if header.startswith(b"PK\x03\x04"):
        return _describe_archive("a zip archive", _list_zip_members(path))
    compression = next((name for magic, name in _COMPRESSION_SIGNATURES.items() if header.startswith(magic)), None)
    if compression or header.startswith(b"ustar", 257):
        if (names := list(_iterate_tar_members(path))) or not compression:
            return _describe_archive(f"a {f'{compression}-compressed ' if compression else ''}tar archive", names)
        return f"compressed with {compression}; decompress it, and open the result"
    descriptions = (description for offset, magic, description in _SIGNATURES if header.startswith(magic, offset))
    return next(descriptions, _DESCRIPTIONS_BY_SUFFIX.get(path.suffix.lower()) if header else None)


def _list_zip_members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return []


def _iterate_tar_members(path: Path) -> Iterator[str]:
    with suppress(tarfile.TarError, OSError, EOFError, zlib.error), tarfile.open(path, "r|*") as archive:
        for member in archive:
            yield member.name
            if member.offset_data + member.size > _MAX_SCANNED_BYTES:
                return


def _describe_archive(kind: str, member_names: list[str]) -> str:
    base_names = {name.rpartition("/")[2]: name for name in member_names}
    suffixes = tuple(suffix for group in MODEL_SUFFIXES.values() for suffix in group if suffix != ".bin")
    # macOS adds a file of metadata, ._NAME, for each member.
    models = [name for base, name in base_names.items() if base.lower().endswith(suffixes) and base[:2] != "._"]
    if models:
        return f"{kind}; extract it, and open {min(models, key=lambda name: name.endswith('.xml'))!r}"
    descriptions = (description for name, description in _DESCRIPTIONS_BY_MEMBER.items() if name in base_names)
    return next(descriptions, f"{kind}; if it contains a model, extract that and open it")
