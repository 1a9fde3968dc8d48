import pytest

from accuracy.samples import (
    CNN,
    CNN_WEIGHTS,
    ENCODER,
    ENCODER_WEIGHTS,
    build_model,
    generate_images,
    quantize_qdq,
    save_model,
)
from inspector.conftest import command, launch  # noqa: F401 (fixtures)
from stridescope.accuracy import fix


@pytest.fixture(autouse=True)
def shorten_timing(monkeypatch):
    monkeypatch.setattr(fix, "_LATENCY_SECONDS", 0)


@pytest.fixture
def cnn_path(tmp_path):
    return save_model(build_model(CNN, CNN_WEIGHTS), tmp_path / "cnn.onnx")


@pytest.fixture
def encoder_path(tmp_path):
    return save_model(build_model(ENCODER, ENCODER_WEIGHTS), tmp_path / "encoder.onnx")


@pytest.fixture
def quantize_cnn(tmp_path):
    """A function that writes the QDQ form of `cnn_path`, with the options of `quantize_qdq`, and returns its path."""

    def write_model(name="int8", **options):
        model = quantize_qdq(build_model(CNN, CNN_WEIGHTS), generate_images(), tmp_path, **options)
        return save_model(model, tmp_path / f"{name}.onnx")

    return write_model
