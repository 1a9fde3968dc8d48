"""Images and text as the source of a model's inputs, with their preprocessing settings."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridescope.errors import InputError

TOKENIZER_FILE_NAME = "tokenizer.json"


class Normalization(NamedTuple):
    """A pixel value of 0 to 255 becomes `(pixel * scale - mean) / std`. Three values are in RGB order."""

    description: str
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


NORMALIZATIONS = {
    "unit": Normalization("0 to 1"),
    "symmetric": Normalization("-1 to 1", mean=(0.5,), std=(0.5,)),
    "imagenet": Normalization("ImageNet mean and std", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "clip": Normalization(
        "CLIP mean and std", mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
    ),
    "none": Normalization("0 to 255", scale=1),
}
RESIZE_MODES = ("stretch", "crop", "pad")
CHANNEL_ORDERS = ("rgb", "bgr")


@dataclass(frozen=True)
class ImageInput:
    """An image file for one input. Several images for the same input form a batch.

    Args:
        path: The image file.
        input_name: The model's input. None selects the first input that has the shape of an image.
        size: (height, width). None takes the sizes from the model, its dims and shapes, or else the image.
        normalization: A key of `NORMALIZATIONS`. None is "unit" for a float input and "none" for an integer input.
        mean: One or three values that replace the mean of `normalization`.
        std: Likewise for its standard deviation.
        resize_mode: "stretch", "crop" (the center) or "pad" (with black). The last two keep the aspect ratio.
        channel_order: "rgb" or "bgr".

    Raises:
        InputError: A setting is invalid.
    """

    path: str
    input_name: str | None = None
    size: tuple[int, int] | None = None
    normalization: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize_mode: str = "stretch"
    channel_order: str = "rgb"

    def __post_init__(self) -> None:
        for parameter, value, choices in (
            ("normalization", self.normalization or "unit", NORMALIZATIONS),
            ("resize mode", self.resize_mode, RESIZE_MODES),
            ("channel order", self.channel_order, CHANNEL_ORDERS),
        ):
            if value not in choices:
                raise InputError(f"unknown {parameter} {value!r}; choose from {', '.join(choices)}")
        for parameter, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and not (len(values) in (1, 3) and all(map(math.isfinite, values))):
                raise InputError(f"the image {parameter} must be 1 or 3 finite numbers, not {list(values)}")
        if self.std and 0 in self.std:
            raise InputError(f"the image std must be nonzero, not {list(self.std)}")
        if self.size is not None and (len(self.size) != 2 or min(self.size) < 1):
            raise InputError(f"the image size must be a positive height and width, not {list(self.size)}")


@dataclass(frozen=True)
class TextInput:
    """Text for a language model.

    Args:
        texts: One text for each row of the batch.
        tokenizer_path: A tokenizer.json file. None selects the one in the model's directory or its parent.
        uses_tokenizer_length: Whether to pad to the fixed length that the tokenizer may specify.
    """

    texts: Sequence[str]
    tokenizer_path: str | None = None
    uses_tokenizer_length: bool = True

    def find_tokenizer(self, model_path: str | None) -> str | None:
        """Return the tokenizer's path, or None if none was given and none is beside `model_path`."""
        if self.tokenizer_path or model_path is None:
            return self.tokenizer_path
        # Hugging Face repositories keep the model in onnx/. Symbolic links are not resolved, as its cache uses them.
        directory = os.path.dirname(os.path.abspath(model_path))
        candidates = (os.path.join(parent, TOKENIZER_FILE_NAME) for parent in (directory, os.path.dirname(directory)))
        return next(filter(os.path.isfile, candidates), None)
