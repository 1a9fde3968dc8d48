"""Lowers channels-last tensors (NHWC) onto primitives, whose axes are channels-first (NCHW).

Each op's result is a permute of its channels-first primitive. The next op reads that primitive directly, so the permute
is dead unless an output or an op in the file's axis order needs it. Even then it can be a view, because the format of a
convolution's result is channels-last.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import override

from stridescope.ir.formats import Format
from stridescope.ir.types import expand_rank
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import permute_axes


@dataclass(frozen=True, eq=False)
class ChannelsLastValue(Value):
    channels_first: Value = field(kw_only=True)
    """The value that this one is a permute of."""

    @staticmethod
    def from_values(value: Value, channels_first: Value) -> "ChannelsLastValue":
        return ChannelsLastValue(
            value.id, value.type, value.weight, value.port, value.trace, channels_first=channels_first
        )

    @override
    def with_ids(self, new_ids: Mapping[str, str]) -> Value:
        return self.from_values(super().with_ids(new_ids), self.channels_first.with_ids(new_ids))


def get_stored_value(x: Value) -> Value:
    """Return the value that holds the elements of `x` in a plan."""
    return x.channels_first if isinstance(x, ChannelsLastValue) else x


def get_channels_first_order(rank: int) -> tuple[int, ...]:
    """Return the channels-last axis for each channels-first axis."""
    return (0, rank - 1, *range(1, rank - 1))


def reorder_axes(emit: Emitter, x: Value, order: Sequence[int]) -> Value:
    """Permute `x`, with a reshape if only axes of size 1 move."""
    moved_axes = [axis for axis in order if x.shape[axis] != 1]
    if moved_axes == sorted(moved_axes):
        return emit.reshape(x, [x.shape[axis] for axis in order])
    return permute_axes(emit, x, order)


def convert_to_channels_first(emit: Emitter, x: Value, rank: int) -> Value:
    """Return `x`, which broadcasts to a channels-last tensor of `rank`, with channels-first axes."""
    if isinstance(x, ChannelsLastValue) and x.rank == rank:
        return x.channels_first
    if x.rank == 0:
        return x
    return reorder_axes(emit, emit.reshape(x, expand_rank(x.shape, rank)), get_channels_first_order(rank))


def convert_to_channels_last(emit: Emitter, x: Value) -> Value:
    result = reorder_axes(emit, x, Format.create_channels_last(x.rank).order)
    return ChannelsLastValue.from_values(result, x)
