"""The kernels for depthwise convolution."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, override

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.gemm import PARTITIONS_PER_CORE
from stridescope.codegen.kernel import select_lanes
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.pointwise import PointwiseKernel
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.formats import Format, get_weight_letters
from stridescope.ops.summation import MAX_SEQUENTIAL_PRODUCTS, is_long_dot_product
from stridescope.ops.windows import Conv
from stridescope.target import Target

_BLOCK_WIDTHS = (7, 8, 5)
_CHANNELS_PER_ITEM = 256
_MAX_CACHED_TAPS = 49
_MAX_EXACT_TAPS = 2**24 // 255**2
"""The number of products of 8-bit differences whose sum is always exact in f32."""
_MAX_UNROLLED_TAPS = 81


@dataclass(frozen=True)
class Depthwise(PointwiseKernel):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        assert isinstance(spec.op, Conv)
        groups, outputs, depth = spec.op.get_channel_counts(spec.inputs[1].layout.shape)
        if (outputs, depth) != (1, 1) or groups == 1:
            return f"It requires one input and one output channel per group, not {depth} and {outputs}."
        return None

    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format:
        rank = spec.inputs[1].layout.rank
        return Format((*range(1, rank), 0), letters=get_weight_letters(rank, grouped=True))


@dataclass(frozen=True)
class CpuDepthwise(Depthwise):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        assert isinstance(spec.op, Conv)
        if reason := super().get_rejection_reason(spec, target):
            return reason
        if target.is_gpu or self.select_lanes(spec, target).width == 1:
            return "It is for a CPU, with vectors along the channels."
        window = spec.op.window
        if is_long_dot_product(math.prod(window)):
            return f"It sums at most {MAX_SEQUENTIAL_PRODUCTS} taps accurately, not {math.prod(window)}."
        return f"It keeps at most {_MAX_CACHED_TAPS} taps in registers." if window[-1] > _MAX_CACHED_TAPS else None

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        op, width, input_width = writer.op, writer.output.shape[-1], writer.inputs[0].shape[-1]
        assert isinstance(op, Conv)
        stride, lower = op.strides[-1], op.lower[-1]
        block_width = _select_block_width(width)
        last_start = (width - block_width) * stride - lower
        return {
            "lanes": self.select_lanes(writer.spec, writer.target),
            "partition_count": PARTITIONS_PER_CORE * writer.target.units,
            "channels_per_item": _CHANNELS_PER_ITEM,
            "block_width": block_width,
            "has_full_blocks": isinstance(width, int),
            # Each with whether it can be outside the input.
            "tap_uses": [
                (pairs, dims.less(offset, lower) != 0 or dims.less(last_start + offset, input_width) != 1)
                for offset, pairs in _group_tap_uses(op, block_width).items()
            ],
        }


def _select_block_width(width: Dim) -> int:
    """Return the number of columns whose sums are in registers. The last block overlaps the one before it."""
    if not isinstance(width, int):
        return max(_BLOCK_WIDTHS)
    block_widths = [block_width for block_width in _BLOCK_WIDTHS if block_width <= width] or [max(width, 1)]
    return min(block_widths, key=lambda block_width: -(-width // block_width) * block_width)


@dataclass(frozen=True)
class CpuIntegerDepthwise(CpuDepthwise):
    """Sums in f32, which is exact for a small window and faster than 32-bit integer multiplication."""

    @override
    def select_lanes(self, spec: KernelSpec, target: Target) -> Lanes:
        layout = spec.result.layout
        return select_lanes(1, layout.shape[1], target) if layout.inner_axis == 1 else Lanes(1, layout.inner_axis)

    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        assert isinstance(spec.op, Conv)
        if (tap_count := math.prod(spec.op.window)) > _MAX_EXACT_TAPS:
            return f"It sums at most {_MAX_EXACT_TAPS} taps exactly, not {tap_count}."
        return super().get_rejection_reason(spec, target)


@dataclass(frozen=True)
class GpuDepthwise(Depthwise):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        assert isinstance(spec.op, Conv)
        if reason := super().get_rejection_reason(spec, target):
            return reason
        if not target.is_gpu or self.select_lanes(spec, target).width == 1:
            return "It is for a GPU, with vectors along the channels."
        if len(spec.op.window) != 2 or math.prod(spec.op.window) > _MAX_UNROLLED_TAPS:
            return f"It requires a 2-D window of at most {_MAX_UNROLLED_TAPS} taps."
        if spec.inputs[0].layout.has_halo or 0 in spec.inputs[0].layout.shape:
            return "It requires an input that has no halo and is not empty."
        return None

    def _select_block_width(self, spec: KernelSpec, target: Target) -> int:
        """Return the smallest width at which all work-items run at once, or else the largest."""
        images, channels, rows, columns = (size if isinstance(size, int) else 0 for size in spec.result.layout.shape)
        line_count = max(images, 1) * channels // 4 * rows
        widths = (width for width in (1, 2, 3) if line_count * -(-columns // width) <= 256 * target.units)
        return max(min(next(widths, 4), columns), 1)

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        return f"Each work-item computes 4 channels by {self._select_block_width(spec, target)} columns."

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        assert isinstance(writer.op, Conv)
        width = self._select_block_width(writer.spec, writer.target)
        values = {"block_width": width, "tap_uses": _group_tap_uses(writer.op, width).values()}
        return super().build_template_context(writer) | values


def _group_tap_uses(op: Conv, block_width: int) -> dict[int, list[tuple[int, int]]]:
    """Return, by the offset of each input of a row, the columns of a block and the taps that use it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for column, tap in product(range(block_width), range(op.window[-1])):
        uses.setdefault(column * op.strides[-1] + tap * op.dilations[-1], []).append((column, tap))
    return uses
