"""Formats and padding in the terms of other frameworks and in sentences, for readers who do not know the notation."""

import re

from stridescope.document import TensorRecord
from stridescope.reports import formatting

PADDING_LEGEND = "pad f 0|16: on axis f, the buffer has 0 elements before the tensor and 16 after it"
_COMMON_AXIS_LETTERS = str.maketrans("bfzyx", "NCDHW")
_AXIS_TITLES = {"b": "batch", "f": "features", "z": "depth", "y": "height", "x": "width"}
_PADDED_CHANNELS_LAST = re.compile(r"b_(z?yx)_fs_fsv(\d+)")
_BLOCKED_FEATURES = re.compile(r"b_fs_(z?yx)_fsv(\d+)")


def get_common_format_name(format_name: str | None, rank: int) -> str:
    """Return the name that other frameworks use, such as "NCHW" or "nChw16c", or "" if there is none."""
    if not format_name:
        return ""
    if rank not in (4, 5):
        # Such a tensor has the name of a 4-D format, but no height and width.
        return {"bfyx": "row-major", "bfwzyx": "row-major", "byxf": "channels-last"}.get(format_name, "")
    if blocked := _BLOCKED_FEATURES.fullmatch(format_name):
        return f"nC{blocked[1].translate(_COMMON_AXIS_LETTERS).lower()}{blocked[2]}c"
    if padded := _PADDED_CHANNELS_LAST.fullmatch(format_name):
        return f"N{padded[1].translate(_COMMON_AXIS_LETTERS)}C{padded[2]}"
    return format_name.translate(_COMMON_AXIS_LETTERS) if set(format_name) <= set("bfzyx") else ""


def format_format_name(tensor: TensorRecord, is_brief: bool = True) -> str:
    """Return the tensor's format with its common name, as in "bfyx (NCHW)". `is_brief` allows only such axis orders."""
    common_name = get_common_format_name(tensor["format"], len(tensor["shape"] or ()))
    is_shown = common_name.isupper() if is_brief else bool(common_name)
    return f"{tensor['format']} ({common_name})" if is_shown else tensor["format"] or ""


def describe_quantization(tensor: TensorRecord) -> dict[str, str]:
    """Return what the levels of a quantized tensor mean, by label. It is empty for any other tensor."""
    if (record := tensor.get("quantization")) is None:
        return {}
    levels = f"{record['bit_count']}-bit"
    if "packed_shape" in record:
        levels += f" {record['packed_shape']}, packed in u32"
    return {
        "levels": levels,
        "scale": record["scale"] or "applied after the product",
        "zero point": record["zero_point"],
    }


def explain_padding(tensor: TensorRecord) -> list[str]:
    """Return a sentence for each padded axis, or one for a view that padding cannot describe."""
    lower, upper = tensor["pad_lower"], tensor["pad_upper"]
    if lower is None or upper is None:
        is_strided = tensor["strides"] is not None
        return ["strided: no padding gives these addresses, so see the strides and the offset."] if is_strided else []
    zeros = [0] * len(lower)
    halos = zip(tensor["halo_lower"] or zeros, tensor["halo_upper"] or zeros, strict=True)
    sentences = []
    halo_name = "halo of the zero point" if tensor.get("halo_is_zero_point") else "halo of zeros"
    for axis, (before, after, halo) in enumerate(zip(lower, upper, halos, strict=True)):
        if not (before or after):
            continue
        name = formatting.get_axis_name(axis, len(lower))
        title = f"axis {axis} ({_AXIS_TITLES[name]})" if name in _AXIS_TITLES else f"axis {axis}"
        if halo == (before, after):
            content = f"They are a {halo_name}"
        elif tensor["buffer"] is None and not before and axis in (block[0] for block in tensor["blocks"]):
            # Another engine's tensors have no owner, and are padded only to fill their last block.
            content = "They fill the last block, and are unused"
        else:
            content = f"Beyond the {halo_name}, they hold other data" if any(halo) else "They hold other data"
        count = f"{before} {'element' if before == 1 else 'elements'}"
        sentences.append(
            f"{name} {before}|{after}: on {title}, the buffer has {count} before this tensor and {after}"
            f" after it. {content}."
        )
    return sentences
