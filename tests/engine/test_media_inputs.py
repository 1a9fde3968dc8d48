"""Images and text as inputs."""

import numpy as np
import onnx
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from stridescope.errors import InputError
from stridescope.input_sources import ImageInput, TextInput
from stridescope.options import InputSpec, Options
from stridescope.session.session import Session
from stridescope_inspector.cli.main import main

COLOR = np.array([255, 102, 0])
DECODER_INPUTS = (
    "int64[batch, length] input_ids, int64[batch, total] attention_mask, int64[batch, length] position_ids,"
    " float[batch, 2, past, 4] past_key, int64[batch] lengths"
)


def save_model(directory, inputs):
    first_name = inputs.partition("] ")[2].partition(",")[0]
    text = f'<ir_version: 10, opset_import: ["": 21]> g ({inputs}) => (y) {{ y = Identity({first_name}) }}'
    onnx.save(onnx.parser.parse_model(text), directory / "model.onnx")
    return directory / "model.onnx"


def read_arrays(model_path, **fields):
    return Session.from_source(model_path, Options("reference"), InputSpec(**fields)).read_provided_inputs().arrays


@pytest.fixture
def image_path(tmp_path):
    Image.new("RGB", (12, 6), tuple(COLOR.tolist())).save(tmp_path / "image.png")
    return str(tmp_path / "image.png")


@pytest.fixture
def tokenizer_path(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "red": 2, "fox": 3}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(tmp_path / "tokenizer.json")
    return tmp_path / "tokenizer.json"


IMAGE_CASES = {
    "static NCHW": ("float[1, 3, 4, 5] x", {}, (1, 3, 4, 5), COLOR / 255),
    "dynamic size": ("float[n, 3, h, w] x", {}, (1, 3, 6, 12), COLOR / 255),
    "requested size": ("float[n, c, h, w] x", {"size": (8, 2)}, (1, 3, 8, 2), COLOR / 255),
    "integer NHWC batch": ("uint8[2, 4, 4, 3] x", {"channel_order": "bgr"}, (2, 4, 4, 3), COLOR[::-1]),
    "CHW": ("float16[3, 5, 5] x", {"normalization": "symmetric"}, (3, 5, 5), COLOR / 127.5 - 1),
    "gray": ("float[1, 1, 5, 5] x", {"normalization": "none"}, (1, 1, 5, 5), [136]),
    "imagenet BGR": (
        "float[1, 3, 5, 5] x",
        {"normalization": "imagenet", "channel_order": "bgr"},
        (1, 3, 5, 5),
        ((COLOR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[::-1],
    ),
    "custom": ("float[1, 3, 5, 5] x", {"normalization": "none", "mean": (1, 2, 3)}, (1, 3, 5, 5), [254, 100, -3]),
}


@pytest.mark.parametrize(("inputs", "settings", "shape", "pixel"), IMAGE_CASES.values(), ids=IMAGE_CASES.keys())
def test_image_is_converted_for_the_input(inputs, settings, shape, pixel, image_path, tmp_path):
    array = read_arrays(save_model(tmp_path, inputs), images=(ImageInput(image_path, **settings),))["x"]
    assert array.shape == shape
    pixels = np.moveaxis(array, shape.index(len(pixel), len(shape) - 3), -1).reshape(-1, len(pixel))
    np.testing.assert_allclose(pixels, np.broadcast_to(pixel, pixels.shape), rtol=1e-3)


def test_padding_orientation_and_bit_depth(image_path, tmp_path):
    model_path = save_model(tmp_path, "uint8[1, 1, h, w] x")
    padded = read_arrays(model_path, images=(ImageInput(image_path, size=(4, 4), resize_mode="pad"),))["x"]
    assert padded[0, 0, :, 0].tolist() == [0, 136, 136, 0]
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotated by 90 degrees.
    Image.fromarray(np.uint16([[0, 257 * 100, 65535]])).save(tmp_path / "deep.png", exif=exif)
    rotated = read_arrays(model_path, images=(ImageInput(str(tmp_path / "deep.png")),))["x"]
    assert rotated[0, 0].tolist() == [[0], [100], [255]]


@pytest.mark.parametrize(
    ("inputs", "settings", "cause"),
    [
        ("int64[1, 8] x", {}, "no input of the model has the shape of an image"),
        ("float[1, 3, 4, 4] x", {"input_name": "z"}, "no input 'z'"),
        ("uint8[1, 3, 4, 4] x", {"normalization": "imagenet"}, "cannot be normalized"),
        ("float[1, 1, 4, 4] x", {"normalization": "imagenet"}, "has 1 channel"),
        ("float[1, 3, 4, 4] x", {"std": (0,)}, "must be nonzero"),
        ("float[1, 3, 4, 4] x", {"path": __file__}, "is not an image"),
    ],
)
def test_invalid_image_input_names_the_cause(inputs, settings, cause, image_path, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_arrays(save_model(tmp_path, inputs), images=(ImageInput(**{"path": image_path} | settings),))


def test_text_fills_the_inputs_of_a_decoder(tokenizer_path, tmp_path):
    (tmp_path / "onnx").mkdir()
    arrays = read_arrays(save_model(tmp_path / "onnx", DECODER_INPUTS), text=TextInput(("red fox runs", "fox")))
    assert arrays.pop("past_key").shape == (2, 2, 0, 4)
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "input_ids": [[2, 3, 1], [3, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "position_ids": [[0, 1, 2], [0, 0, 0]],
        "lengths": [3, 1],
    }


def test_text_is_padded_to_a_static_length_and_never_truncated_to_it(tokenizer_path, tmp_path):
    model_path = save_model(tmp_path, "int32[1, 3] tokens")
    assert read_arrays(model_path, text=TextInput(("fox",)))["tokens"].tolist() == [[3, 0, 0]]
    with pytest.raises(InputError, match="has 4 tokens, but input 'tokens' takes 3"):
        read_arrays(model_path, text=TextInput(("red red red fox",)))
    tokenizer_path.write_text("{}")
    with pytest.raises(InputError, match=r"is not a tokenizer\.json"):
        read_arrays(model_path, text=TextInput(("fox",)))


@pytest.mark.slow
def test_command_line_takes_an_image_and_protects_the_tokenizer(image_path, tokenizer_path, tmp_path, capfd):
    model_path, output_path = str(save_model(tmp_path, "float[1, 3, h, w] x")), str(tmp_path / "out.npz")
    options = ["--image", f"x={image_path}", "--image-size", "2x4", "--std", "0.5", "--device", "reference"]
    assert main(["run", model_path, *options, "-o", output_path]) == 0
    assert np.load(output_path)["y"][0, 0].tolist() == [[2.0] * 4] * 2
    assert main(["report", model_path, "--text", "fox", "-o", str(tokenizer_path)]) == 2
    assert main(["report", model_path, "--normalize", "imagenet"]) == 2
    overwrite_line, option_line = capfd.readouterr().err.splitlines()
    assert ("it is an input" in overwrite_line, "--normalize needs --image" in option_line) == (True, True)
