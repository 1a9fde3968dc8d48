"""The exact Winograd kernel for 8-bit 3x3 convolutions, on processors that are limited to AVX2."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, override

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.contraction import Contraction
from stridescope.codegen.gemm import CpuTile, GemmProblem, TiledGemm
from stridescope.codegen.integer_gemm import find_weight_mismatch, partition_work, render_row_functions
from stridescope.codegen.kernel import estimate_tile_size, find_target_mismatch
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.writer import KernelWriter, render_template
from stridescope.ir import dims
from stridescope.ir.dims import Shape
from stridescope.ir.formats import Format
from stridescope.ops.quantized import IntegerConv
from stridescope.target import Target

_MAX_DEPTH = 1024
"""Four times the sum over up to 1,827 channels fits in 32 bits. This also bounds the kernel's stack frame."""
_MIN_TILE_COUNT = 20
"""With fewer, transforming the weights costs more than the method saves."""
_MAX_BLOCK_TILES = 60
_BLOCK_WORD_COUNT = 128 << 10
_VECTOR_COUNT = 2


def _get_tile_shape(spec: KernelSpec) -> Shape:
    batch, _, height, width = spec.result.layout.shape
    return batch, dims.ceil_divide(height, 2), dims.ceil_divide(width, 2)


def _estimate_tile_count(spec: KernelSpec) -> int:
    """On a CPU, a dynamic batch is usually one image."""
    batch, *sizes = _get_tile_shape(spec)
    return (batch if isinstance(batch, int) else 1) * math.prod(map(estimate_tile_size, sizes))


@dataclass(frozen=True)
class CpuIntegerWinograd(TiledGemm[CpuTile]):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        if reason := find_target_mismatch(spec, target, "cpu"):
            return reason
        if not target.is_limited_to_avx2:
            return "It is for x86 processors with AVX2, and without VNNI or AVX-512."
        op, gemm = spec.op, Contraction.from_writer(KernelWriter(spec, target))
        assert isinstance(op, IntegerConv)
        if (op.window, op.strides, op.dilations, gemm.group_count) != ((3, 3), (1, 1), (1, 1), 1):
            return "It requires a 3x3 window without strides, dilations or groups."
        if reason := find_weight_mismatch(spec):
            return reason
        has_vectors = gemm.depth in range(16, _MAX_DEPTH + 1, 16) and gemm.lhs.get_lane_stride(Lanes(2, 1)) == 1
        if not has_vectors or gemm.lhs.tensor.layout.format.blocks:
            return f"It requires consecutive input channels: a multiple of 16, up to {_MAX_DEPTH:,}."
        if min(map(estimate_tile_size, spec.result.layout.shape[2:])) < 2:
            return "Half of each 2x2 tile would be outside the result."
        if _estimate_tile_count(spec) < _MIN_TILE_COUNT:
            return f"It needs {_MIN_TILE_COUNT} tiles of 2x2 results to repay transforming the weights."
        return None

    @override
    def create_problem(self, gemm: Contraction) -> GemmProblem:
        return super().create_problem(gemm)._replace(row_count=_estimate_tile_count(gemm.writer.spec))

    @override
    def list_tiles(self, problem: GemmProblem, target: Target) -> Iterable[CpuTile]:
        return (CpuTile(rows, _VECTOR_COUNT, target.lanes) for rows in (6, 5, 4))

    @override
    def estimate_time(self, tile: CpuTile, problem: GemmProblem, target: Target) -> float:
        return problem.count_tiles(tile.rows, tile.vectors * tile.width) * (tile.rows + 1)

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        tile = self.select_tile(Contraction.from_writer(KernelWriter(spec, target)), target)
        return (
            "It computes each 2x2 results exactly from 16 products per channel, instead of 36, with vpmaddwd. "
            f"Each work-item keeps {tile.rows} tiles by {tile.vectors * tile.width} columns of i32 in registers."
        )

    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format | None:
        return Contraction.from_writer(KernelWriter(spec, target)).get_packed_format(_VECTOR_COUNT * target.lanes, 2)

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        values, target = super().build_template_context(writer), writer.target
        gemm, tile, tile_shape = values["gemm"], values["tile"], _get_tile_shape(writer.spec)
        panel_function = f"multiply_winograd_panel_{tile.rows}"
        limits = {"max_depth": _MAX_DEPTH, "max_tile_count": _MAX_BLOCK_TILES}
        writer.add_definitions(
            render_row_functions(target),
            render_template("integer_winograd_tiles.cl", name=panel_function, tile=tile, **limits),
        )
        block_size = min(_BLOCK_WORD_COUNT // (8 * gemm.depth), _MAX_BLOCK_TILES)
        return {
            **values,
            **limits,
            **partition_work(gemm, dims.product(tile_shape), tile, block_size // tile.rows, target),
            "panel_function": panel_function,
            "tile_shape": tile_shape,
            "word_capacity": _BLOCK_WORD_COUNT + 16 * _MAX_BLOCK_TILES,
        }
