"""Parsers for the shapes and dims that users type."""

import re
from collections.abc import Iterable
from dataclasses import replace

from stridescope.errors import InputError
from stridescope.options import InputSpec

_SIZE_PATTERN = r"\s*[0-9]{1,18}\s*"


def parse_size(name: str, text: str) -> int:
    if not re.fullmatch(_SIZE_PATTERN, text):
        raise InputError(f"the size of {name!r} must be a whole number, not {text!r}")
    return int(text)


def parse_sizes(name: str, text: str) -> tuple[int, ...]:
    """Parse a shape as Stridescope prints it or as users paste it: 1,3,8 or 1x3x8 or [1, 3, 8]."""
    stripped = text.strip("[]() ,")
    parts = re.split("[,x×]", stripped) if stripped else []
    if not all(re.fullmatch(_SIZE_PATTERN, part) for part in parts):
        raise InputError(f"the shape of {name!r} must be whole numbers such as 1,3,224,224, not {text!r}")
    return tuple(map(int, parts))


def parse_image_size(text: str | None) -> tuple[int, int] | None:
    """Parse HxW, or one size for a square image."""
    if not text:
        return None
    if not (match := re.fullmatch(f"({_SIZE_PATTERN})(?:[,xX×]({_SIZE_PATTERN}))?", text)):
        raise InputError(f"the image size must be a height and a width such as 224x224, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def parse_channel_values(name: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return tuple(map(float, text.strip("[]() ").replace(",", " ").split())) if text else None
    except ValueError as error:
        raise InputError(f"the image {name} must be numbers such as 0.485,0.456,0.406, not {text!r}") from error


def parse_shape_option(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise InputError(f"--shape takes NAME=1,3,224,224, not {text!r}")
    return name, parse_sizes(name, sizes)


def parse_dim_option(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise InputError(f"--dim takes NAME=128, not {text!r}")
    return name, parse_size(name, size)


def parse_input_options(inputs_path: str | None, shapes: Iterable[str], dims: Iterable[str]) -> InputSpec:
    """Parse the values of `--inputs`, `--shape` and `--dim`."""
    return InputSpec(inputs_path, dict(map(parse_shape_option, shapes)), dict(map(parse_dim_option, dims)))


def parse_input_spec(text: str) -> InputSpec:
    """Parse one run of a shape sequence: "batch=2 sequence=8", "image=1x3x64x64" or the path of an inputs file."""
    if text.strip().lower().endswith((".npz", ".npy")):
        return InputSpec(text.strip())
    # A comma separates two assignments only if a name follows it.
    assignments = [part.rpartition("=") for part in re.split(r"[\s,]+(?=[^\s,=]+=)", text.strip()) if part]
    if not assignments or not all(name for name, _, _ in assignments):
        raise InputError(f"a run is NAME=128, NAME=1x3x64x64 or a .npz file, not {text!r}")
    dims = {name: parse_size(name, value) for name, _, value in assignments if re.fullmatch(_SIZE_PATTERN, value)}
    shapes = {name: parse_sizes(name, value) for name, _, value in assignments if name not in dims}
    return InputSpec(None, shapes, dims)


def merge_input_specs(base: InputSpec, update: InputSpec) -> InputSpec:
    """Return `base` with the shapes and dims that `update` sets. A file in `update` replaces all data of `base`."""
    shapes, dims = {**base.shapes, **update.shapes}, {**base.dims, **update.dims}
    return replace(update if update.file else base, shapes=shapes, dims=dims)
