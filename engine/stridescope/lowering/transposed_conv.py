"""Lowers a transposed convolution to convolutions.

On each axis, output `input_index * stride + tap * dilation` receives one product. The outputs with the same remainder
modulo the stride, a *phase*, are therefore an ordinary convolution with some of the taps. Phases become channels, and
are interleaved afterwards. Phases with different taps get separate convolutions: filling a kernel with zeros would
multiply infinities outside the receptive field into NaN.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from stridescope.ir import dims
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, concat_values, flip_axes, move_axis, pad_axes, slice_axis
from stridescope.ops.movement import Permute
from stridescope.ops.windows import Conv


class _PhaseRange(NamedTuple):
    """Consecutive phases of one axis that one convolution computes."""

    phase_count: int
    first_tap: int
    tap_count: int
    """For each phase. It is 0 for phases that no tap reaches."""
    shift: int
    """The position, in strides, that the first tap of the first input reaches."""


class _Axis(NamedTuple):
    kernel_size: int
    stride: int
    dilation: int

    @property
    def tap_period(self) -> int:
        """The distance between two taps that reach the same phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phase_dilation(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def extra_positions(self) -> int:
        """How many more positions each phase has than the input."""
        return (self.kernel_size - 1) * self.dilation // self.stride

    def split_phases(self) -> list[_PhaseRange]:
        first_taps = {tap * self.dilation % self.stride: tap for tap in range(min(self.tap_period, self.kernel_size))}

        def get_tap_count_and_shift(phase: int) -> tuple[int, int]:
            if (tap := first_taps.get(phase)) is None:
                return 0, 0
            return len(range(tap, self.kernel_size, self.tap_period)), tap * self.dilation // self.stride

        groups = [(key, list(phases)) for key, phases in groupby(range(self.stride), get_tap_count_and_shift)]
        return [_PhaseRange(len(phases), first_taps.get(phases[0], 0), *key) for key, phases in groups]


def emit_transposed_conv(
    emit: Emitter, x: Value, weights: Value, group_count: int, strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    """Emit a transposed convolution without padding or bias.

    Args:
        weights: Of static shape [input channels, output channels per group, *kernel sizes].

    Returns:
        The full output, extended with zeros to a multiple of the stride on each spatial axis.
    """
    input_channels, group_channels, *kernel_sizes = map(dims.estimate_size, weights.shape)
    axes = [_Axis(*values) for values in zip(kernel_sizes, strides, dilations, strict=True)]
    rank, leading_shape = len(axes), (x.shape[0], group_count * group_channels)
    positions = [size + axis.extra_positions for size, axis in zip(x.shape[2:], axes, strict=True)]
    weights = _split_taps_by_phase(emit, weights, axes)

    def emit_convolution(ranges: Sequence[_PhaseRange]) -> Value:
        shape = (*leading_shape, *(phases.phase_count for phases in ranges), *positions)
        window = tuple(phases.tap_count for phases in ranges)
        if 0 in window:
            return broadcast_to(emit, emit.constant(0, x.dtype), shape)
        filters, lower, upper = weights, [], []
        for index, (axis, phases) in enumerate(zip(axes, ranges, strict=True)):
            filters = slice_axis(emit, filters, 2 + index, phases.first_tap, phases.phase_count)
            filters = slice_axis(emit, filters, 2 + rank + index, 0, phases.tap_count)
            lower.append((phases.tap_count - 1) * axis.phase_dilation + phases.shift)
            upper.append(axis.extra_positions - phases.shift)
        channel_count = group_channels * math.prod(phases.phase_count for phases in ranges)
        filters = emit.reshape(filters, (group_count, input_channels // group_count, channel_count, *window))
        filters = flip_axes(emit, move_axis(emit, filters, 1, 2), *range(3, 3 + rank))
        conv = Conv(window, (1,) * rank, tuple(axis.phase_dilation for axis in axes), tuple(lower), tuple(upper))
        if group_count == 1:
            filters = emit.reshape(filters, filters.shape[1:])
        return emit.reshape(emit(conv, x, filters), shape)

    def emit_phases(ranges: Sequence[_PhaseRange]) -> Value:
        if len(ranges) == rank:
            return emit_convolution(ranges)
        parts = [emit_phases([*ranges, phases]) for phases in axes[len(ranges)].split_phases()]
        return concat_values(emit, parts, 2 + len(ranges))

    interleaved_order = (0, 1, *(axis for index in range(rank) for axis in (2 + rank + index, 2 + index)))
    output_sizes = (count * stride for count, stride in zip(positions, strides, strict=True))
    return emit.reshape(emit(Permute(interleaved_order), emit_phases([])), (*leading_shape, *output_sizes))


def _split_taps_by_phase(emit: Emitter, weights: Value, axes: Sequence[_Axis]) -> Value:
    """Return `weights` as [inputs, outputs, *first tap of the phase, *tap within the phase]. Padding is never read."""
    shapes = [(-(-axis.kernel_size // axis.tap_period), axis.tap_period) for axis in axes]
    pads = {2 + index: (0, -axis.kernel_size % axis.tap_period) for index, axis in enumerate(axes)}
    weights = emit.reshape(pad_axes(emit, weights, pads), (*weights.shape[:2], *(n for shape in shapes for n in shape)))
    return emit(Permute((0, 1, *range(3, weights.rank, 2), *range(2, weights.rank, 2))), weights)
