"""Memory formats: an order of axes, with optional inner blocks. Format names are derived from and parsed to these."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property

from stridescope.errors import ModelError
from stridescope.format_names import build_format_name, get_data_letters


def get_weight_letters(rank: int, grouped: bool = False) -> str:
    return ("goi" if grouped else "oi") + get_data_letters(rank - grouped)[2:]


@dataclass(frozen=True)
class Format:
    order: tuple[int, ...]
    """Logical axes, slowest first."""
    blocks: tuple[tuple[int, int], ...] = ()
    """(axis, size) pairs, the last one fastest."""
    letters: str = ""
    """One letter per axis, for weights. If empty, the letters are b, f, ..., y, x."""

    @staticmethod
    @cache
    def create_planar(rank: int) -> "Format":
        return Format(tuple(range(rank)))

    @staticmethod
    def create_channels_last(rank: int) -> "Format":
        return Format((0, *range(2, rank), 1))

    @staticmethod
    def parse(name: str, rank: int) -> "Format":
        """Parse a name such as `b_fs_yx_fsv16`. A tensor below rank 4 takes a 4-D name, without the axes that it lacks.

        Raises:
            ModelError: `name` is not a format for `rank`.
        """
        outer = re.sub(r"_?[a-z]sv\d+", "", name)
        axis_letters = outer.replace("s", "").replace("_", "")
        letters = get_weight_letters(rank, "g" in axis_letters) if "o" in axis_letters else get_data_letters(rank)
        blocks = [(letter, int(size)) for letter, size in re.findall(r"([a-z])sv(\d+)", name)]
        blocked_letters = set(re.findall(r"([a-z])s", outer))
        if (
            sorted(axis_letters) != sorted(letters)
            or blocked_letters != dict(blocks).keys()
            or not all(n for _, n in blocks)
        ):
            raise ModelError(f"{name!r} is not a format for rank {rank}, whose axes are {letters}")
        return Format(
            tuple(axis for axis in map(letters.index, axis_letters) if axis < rank),
            tuple((letters.index(letter), size) for letter, size in blocks if letters.index(letter) < rank),
            letters if "o" in axis_letters else "",
        )

    @cached_property
    def name(self) -> str:
        return build_format_name(self.order, self.blocks, self.letters)

    @property
    def is_planar(self) -> bool:
        return not self.blocks and self.order == tuple(range(len(self.order)))

    @property
    def block_element_count(self) -> int:
        return math.prod(size for _, size in self.blocks)

    def get_block_size(self, axis: int) -> int:
        return math.prod(size for blocked, size in self.blocks if blocked == axis)

    def get_block_digits(self, axis: int) -> list[tuple[int, int, int]]:
        """Return (divisor, size, stride) per block on `axis`.

        Index i adds `i // divisor % size * stride` to the address.
        """
        digits = []
        divisor = stride = 1
        for blocked, size in reversed(self.blocks):
            if blocked == axis:
                digits.append((divisor, size, stride))
                divisor *= size
            stride *= size
        return digits

    def permute_axes(self, axes: tuple[int, ...]) -> "Format":
        """Return the format of the same memory, where new axis k is old axis `axes[k]`."""
        return Format(tuple(map(axes.index, self.order)), tuple((axes.index(a), size) for a, size in self.blocks))

    def __str__(self) -> str:
        return self.name
