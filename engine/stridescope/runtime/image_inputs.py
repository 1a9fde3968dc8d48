"""Converting image files to input arrays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageOps

from stridescope.errors import InputError
from stridescope.input_sources import NORMALIZATIONS, ImageInput
from stridescope.ir.types import DTYPES, Array, TensorType, is_float
from stridescope.options import InputSpec
from stridescope.runtime.inputs import get_requested_shape, require_known_names
from stridescope.suffixes import IMAGE_FORMATS_BY_SUFFIX

_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
_MAX_PIXEL_COUNT = 1 << 26


def read_images(spec: InputSpec, input_types: Mapping[str, TensorType]) -> dict[str, Array]:
    """Return an array for each input that `spec.images` has an image for.

    Raises:
        InputError: A file is not a readable image, or an input does not take images of the requested size.
    """
    images_by_input = defaultdict(list)
    for image in spec.images:
        images_by_input[image.input_name or _find_image_input(input_types)].append(image)
    require_known_names(images_by_input, input_types)
    return {name: _build_batch(name, input_types[name], images, spec) for name, images in images_by_input.items()}


def _find_image_input(input_types: Mapping[str, TensorType]) -> str:
    names = [name for name, type in input_types.items() if _find_layout(type)]
    if not names:
        declared = ", ".join(f"{name} ({type})" for name, type in list(input_types.items())[:4]) or "none"
        raise InputError(f"no input of the model has the shape of an image; its inputs are {declared}")
    return max(names, key=lambda name: input_types[name].rank == 4)


def _find_layout(type: TensorType) -> str | None:
    """Return the axis order, such as "NCHW", or None if `type` cannot hold an image."""
    if not type.is_ranked:
        return "NCHW"
    layouts = {3: ("CHW", "HWC"), 4: ("NCHW", "NHWC")}.get(type.rank, ())
    channel_counts = {layout: type.shape[layout.index("C")] for layout in layouts}
    candidates = [layout for layout, count in channel_counts.items() if count in _MODES_BY_CHANNEL_COUNT]
    if not candidates and type.rank == 4 and not isinstance(type.shape[1], int):
        return "NCHW"
    return max(candidates, key=lambda layout: channel_counts[layout] == 3, default=None)


def _build_batch(name: str, type: TensorType, images: Sequence[ImageInput], spec: InputSpec) -> Array:
    if (layout := _find_layout(type)) is None:
        raise InputError(f"input {name!r} is {type}, which is not the shape of an image")
    sizes = dict(zip(layout, get_requested_shape(name, type, spec), strict=False))
    if (channel_count := sizes.get("C") or 3) not in _MODES_BY_CHANNEL_COUNT:
        raise InputError(f"input {name!r} has {channel_count} channels; an image has 1, 3 or 4")
    height, width = sizes.get("H"), sizes.get("W")
    arrays = []
    for image in images:
        decoded = _decode_image(image.path, _MODES_BY_CHANNEL_COUNT[channel_count])
        height, width = image.size or (height or decoded.height, width or decoded.width)
        if height * width > _MAX_PIXEL_COUNT:
            raise InputError(f"the image size {height}x{width} is above the limit of {_MAX_PIXEL_COUNT:,} pixels")
        pixels = np.atleast_3d(np.asarray(_resize_image(decoded, (width, height), image.resize_mode)))
        arrays.append(_normalize_pixels(pixels, image, name, type))
    batch_size = (sizes.get("N") or len(arrays)) if "N" in layout else 1
    if batch_size % len(arrays) or len({array.shape for array in arrays}) > 1:
        raise InputError(f"input {name!r} is {type}, which {len(arrays)} images of these sizes do not fill")
    batch = np.stack(arrays * (batch_size // len(arrays)))
    batch = batch if layout.endswith("C") else batch.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(batch if "N" in layout else batch[0])


def _decode_image(path: str, mode: str) -> Image.Image:
    try:
        # The list excludes the formats that Pillow decodes by running another program, such as EPS.
        with Image.open(path, formats=list(dict.fromkeys(IMAGE_FORMATS_BY_SUFFIX.values()))) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):
                # `convert` would clip 16-bit values, not scale them.
                image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise InputError(f"{path} has 32-bit samples, whose range is unknown; save the array as .npy")
            return image.convert(mode)
    except Image.UnidentifiedImageError as error:
        formats = ", ".join(dict.fromkeys(IMAGE_FORMATS_BY_SUFFIX.values()))
        raise InputError(f"{path} is not an image in a supported format: {formats}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _resize_image(image: Image.Image, size: tuple[int, int], resize_mode: str) -> Image.Image:
    if resize_mode == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    return (ImageOps.fit if resize_mode == "crop" else ImageOps.pad)(image, size, Image.Resampling.BILINEAR)


def _normalize_pixels(pixels: Array, image: ImageInput, name: str, type: TensorType) -> Array:
    """`pixels` has the axes HWC, and the channels L, RGB or RGBA."""
    channel_count = pixels.shape[2]
    if is_float(type.dtype):
        preset = NORMALIZATIONS[image.normalization or "unit"]
        mean, std = image.mean or preset.mean, image.std or preset.std
        if max(len(mean), len(std)) > channel_count:
            raise InputError(f"input {name!r} has 1 channel, but the image mean and std are for 3")
        values = pixels.astype(np.float64) * preset.scale
        values[..., :3] = (values[..., :3] - mean) / std
        pixels = values.astype(DTYPES[type.dtype])
    elif image.mean or image.std or image.normalization not in (None, "none"):
        raise InputError(f"input {name!r} is {type.dtype}, so its pixel values cannot be normalized")
    if image.channel_order == "bgr" and channel_count >= 3:
        return pixels[..., [2, 1, 0, 3][:channel_count]]
    return pixels
