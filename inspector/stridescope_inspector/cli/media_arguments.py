"""The options that supply a model's inputs from images and text."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from stridescope.errors import InputError
from stridescope.input_sources import CHANNEL_ORDERS, NORMALIZATIONS, RESIZE_MODES, ImageInput, TextInput
from stridescope.options import InputSpec
from stridescope_inspector.input_parsing import parse_channel_values, parse_image_size

_IMAGE_SETTINGS = ("image_size", "normalize", "mean", "std", "resize", "channel_order")


def add_media_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("images and text as inputs").add_argument
    add("--image", action="append", default=[], metavar="[NAME=]FILE", help="an image; repeat it for a batch")
    add("--image-size", metavar="HxW", help="by default the model's size, or else the image's")
    add("--normalize", choices=NORMALIZATIONS, help="the range of pixel values (default: unit, which is 0 to 1)")
    add("--mean", metavar="R,G,B", help="replaces the mean of --normalize")
    add("--std", metavar="R,G,B", help="replaces its standard deviation")
    add("--resize", choices=RESIZE_MODES, help=f"default: {ImageInput.resize_mode}")
    add("--channel-order", choices=CHANNEL_ORDERS, help=f"default: {ImageInput.channel_order}")
    add("--text", action="append", default=[], help="text to tokenize; repeat it for a batch")
    add("--tokenizer", metavar="FILE", help="by default the tokenizer.json beside the model")


def add_media_inputs(input_spec: InputSpec, args: Namespace) -> InputSpec:
    """Return `input_spec` with the images and the text of `args`."""
    for setting, source in (*((name, "image") for name in _IMAGE_SETTINGS), ("tokenizer", "text")):
        if getattr(args, setting) is not None and not getattr(args, source):
            raise InputError(f"--{setting.replace('_', '-')} needs --{source}")
    images = tuple(_create_image_input(text, args) for text in args.image)
    return replace(input_spec, images=images, text=TextInput(tuple(args.text), args.tokenizer) if args.text else None)


def _create_image_input(text: str, args: Namespace) -> ImageInput:
    input_name, separator, path = text.partition("=")
    has_name = separator and not os.path.exists(text)
    return ImageInput(
        path if has_name else text,
        input_name if has_name else None,
        parse_image_size(args.image_size),
        args.normalize,
        parse_channel_values("mean", args.mean),
        parse_channel_values("std", args.std),
        args.resize or ImageInput.resize_mode,
        args.channel_order or ImageInput.channel_order,
    )
