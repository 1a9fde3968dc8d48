"""A file of another kind is named, with the step that gives a model."""

import gzip
import io
import tarfile
import zipfile

import pytest

import stridescope
from stridescope.errors import ModelError


def create_zip(*member_names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in member_names:
            archive.writestr(name, "data")
    return buffer.getvalue()


def create_tar(mode, *member_names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name in member_names:
            archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


CASES = {
    "model.ort": (b"\x14\0\0\0ORTM" + bytes(40), "ORT format.*open the .onnx file"),
    "model.pt2": (create_zip("model/archive_format", "model/models/model.json"), r"exported program.*export\.load"),
    "script.pt": (create_zip("m/data.pkl", "m/constants.pkl"), r"TorchScript.*torch\.onnx\.export"),
    "pytorch_model.bin": (create_zip("m/data.pkl"), "PyTorch checkpoint"),
    "model.zip": (create_zip("m/._a.onnx", "x.xml", "a\n.onnx"), r"zip archive; extract it, and open 'a\\n.onnx'"),
    "renamed.onnx": (create_zip("notes.txt"), "a zip archive; if it contains a model"),
    "model.tar.gz": (create_tar("w:gz", "net/model.onnx"), "gzip-compressed tar archive.*'net/model.onnx'"),
    "cut.tar.gz": (create_tar("w:gz", "net/model.onnx")[:30], "compressed with gzip"),
    "saved.tar": (create_tar("w", "1/saved_model.pb"), "TensorFlow SavedModel.*tf2onnx"),
    "model.onnx.gz": (gzip.compress(b"model"), "compressed with gzip; decompress it"),
    "model.safetensors": (b"\x02" + bytes(7) + b'{"a": 1}', "safetensors file"),
    "model.gguf": (b"GGUF\3\0\0\0", "GGUF file"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_error_names_the_kind_of_file(name, tmp_path):
    content, pattern = CASES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=rf"^[^\n]*{name} is .*{pattern}[^\n]*$"):
        stridescope.compile(tmp_path / name, "reference")
