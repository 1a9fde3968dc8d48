"""The names of memory formats, such as `bfyx` and `b_fs_yx_fsv16`, for the IR and for other engines' profiles."""

import math
import re
from collections.abc import Sequence


def get_data_letters(rank: int) -> str:
    # OpenVINO names 8 axes. The letters before v are those that no format name uses otherwise.
    return "bf" + "acdehjklvuwzyx"[-max(rank - 2, 2) :]


def build_format_name(order: Sequence[int], blocks: Sequence[tuple[int, int]], letters: str = "") -> str:
    """Return the name of a memory format.

    Args:
        order: Logical axes, slowest first.
        blocks: (axis, size) pairs, the last one fastest.
        letters: One letter per axis. The default is that of activations: b, f, ..., y, x.
    """
    letters = letters or get_data_letters(len(order))
    order = (*order, *range(len(order), len(letters)))
    if not blocks:
        return "".join(letters[axis] for axis in order)
    tokens = []
    for axis in order:
        letter = letters[axis]
        if math.prod(size for blocked_axis, size in blocks if blocked_axis == axis) > 1:
            tokens.append(f"_{letter}s_")
        else:
            tokens.append(f"_{letter}_" if letter in "bf" else letter)
    tokens += [f"_{letters[axis]}sv{size}" for axis, size in blocks]
    return re.sub("_+", "_", "".join(tokens)).strip("_")
