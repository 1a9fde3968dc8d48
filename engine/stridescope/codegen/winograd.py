"""The CPU kernel for Winograd convolutions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, override

from stridescope.codegen.gemm import PARTITIONS_PER_CORE, estimate_step_time, list_register_tiles
from stridescope.codegen.kernel import KernelGenerator, estimate_tile_size, find_target_mismatch
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.dims import Shape
from stridescope.ir.formats import Format, get_weight_letters
from stridescope.ops.winograd import INPUT_TRANSFORM, OUTPUT_TRANSFORM, TILE_SIZE
from stridescope.target import Target

_MAX_TILE_COUNT = 30
_MAX_CHANNEL_COUNT = 64
_MAX_FILTER_COUNT = 128
"""With these limits, a work-item's transformed patches and sums stay under 400 KB of stack."""


class WinogradBlock(NamedTuple):
    """The part of the output that one work-item computes."""

    rows: int
    """Tiles whose sums are in registers together."""
    vectors: int
    """The width of one panel of filters."""
    row_block_count: int
    panel_count: int
    """Panels that share the transformed patches."""


def _compute_tile_grid(spec: KernelSpec) -> Shape:
    batch, _, *sizes = spec.result.layout.shape
    return (batch, *(dims.ceil_divide(size, TILE_SIZE) for size in sizes))


def _format_signed_sum(signs: Iterable[int], terms: Sequence[str]) -> str:
    text = " ".join(f"{'+' if sign > 0 else '-'} {term}" for sign, term in zip(signs, terms, strict=True) if sign)
    return text.removeprefix("+ ")


@lru_cache(maxsize=1 << 10)
def _select_block(tile_count: int, filter_count: int, target: Target) -> WinogradBlock:
    def estimate_time(block: WinogradBlock) -> float:
        rows, vectors, row_block_count, panel_count = block
        column_count = -(-filter_count // (vectors * target.lanes * panel_count))
        item_count = -(-tile_count // (rows * row_block_count)) * column_count
        # Per channel and patch element: the products, streaming the weights, and the input transform.
        products = row_block_count * estimate_step_time(rows, vectors, target)
        item_time = panel_count * (products + 3 * vectors) + 0.5 * rows * row_block_count
        return -(-item_count // target.units) * item_time

    blocks = (
        WinogradBlock(rows, vectors, row_block_count, panel_count)
        for rows, vectors in list_register_tiles(target)
        for row_block_count in range(1, _MAX_TILE_COUNT // rows + 1)
        for panel_count in range(1, _MAX_FILTER_COUNT // (vectors * target.lanes) + 1)
    )
    return min(blocks, key=estimate_time)


@dataclass(frozen=True)
class WinogradKernel(KernelGenerator):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        return find_target_mismatch(spec, target, "cpu")

    def select_block(self, spec: KernelSpec, target: Target) -> WinogradBlock:
        return _select_block(
            estimate_tile_size(dims.product(_compute_tile_grid(spec))),
            estimate_tile_size(spec.result.layout.shape[1]),
            target,
        )

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        rows, vectors, row_block_count, panel_count = self.select_block(spec, target)
        channel_count = panel_count * vectors * target.lanes
        return (
            f"Each work-item transforms {rows * row_block_count} tiles, and computes {channel_count} channels of them."
        )

    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format:
        return Format(
            (0, 2, 3, 1), ((0, self.select_block(spec, target).vectors * target.lanes),), get_weight_letters(4)
        )

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        return {
            "block": self.select_block(writer.spec, writer.target),
            "grid": _compute_tile_grid(writer.spec),
            "partition_count": PARTITIONS_PER_CORE * writer.target.units,
            "format_signed_sum": _format_signed_sum,
            "MAX_TILE_COUNT": _MAX_TILE_COUNT,
            "MAX_CHANNEL_COUNT": _MAX_CHANNEL_COUNT,
            "MAX_FILTER_COUNT": _MAX_FILTER_COUNT,
            "INPUT_TRANSFORM": INPUT_TRANSFORM,
            "OUTPUT_TRANSFORM": OUTPUT_TRANSFORM,
        }
