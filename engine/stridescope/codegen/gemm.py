"""The register-blocked kernels for convolution and matmul, and their tile selection."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, override

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.contraction import Contraction
from stridescope.codegen.kernel import KernelGenerator, estimate_tile_size, find_target_mismatch
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.formats import Format
from stridescope.ir.types import DTYPES
from stridescope.ops.summation import MAX_SEQUENTIAL_PRODUCTS, is_long_dot_product
from stridescope.target import Target

_MAX_CACHED_WEIGHTS = 1 << 17
"""Weights of up to this many elements stay in a core's cache while the rows stream past."""
_MAX_BAND_BYTES = 1 << 17
"""Larger weights are split into bands of panels. One band is in the cache while the next is prefetched."""
_MAX_SHALLOW_DEPTH = 8
_MAX_SMALL_DEPTH = 96
"""Up to this many terms, a tile's overhead matters: its epilogue is unrolled, and it does not prefetch."""
_UNCOMMON_TILE_PENALTY = 1.04
"""Each tile needs its own kernels, so another tile must be this much faster than the common one."""
PARTITIONS_PER_CORE = 48
"""Few enough that a core takes long ranges of tiles, which share weights, and enough to balance the load."""
_TYPICAL_ROW_COUNTS = (16, 64, 128, 128, 512)


class GemmProblem(NamedTuple):
    """The sizes that a tile is selected by."""

    dtype: str
    group_count: int
    row_count: int
    column_count: int
    depth: int
    tap_count: int
    typical_row_counts: tuple[int, ...]
    """If the row count is dynamic, the counts that one tile must serve."""

    @staticmethod
    def from_contraction(gemm: Contraction) -> "GemmProblem":
        groups, rows, columns, depth = map(
            estimate_tile_size, (gemm.group_count, gemm.row_count, gemm.column_count, gemm.depth)
        )
        typical_row_counts = (
            () if isinstance(gemm.row_count, int) else gemm.writer.spec.variant_row_counts or _TYPICAL_ROW_COUNTS
        )
        return GemmProblem(gemm.lhs.tensor.dtype, groups, rows, columns, depth, gemm.tap_count, typical_row_counts)

    def count_tiles(self, rows: int, columns: int) -> int:
        return self.group_count * -(-self.row_count // rows) * -(-self.column_count // columns)


@dataclass(frozen=True)
class TiledGemm[Tile: tuple[int, ...]](KernelGenerator):
    def list_tiles(self, problem: GemmProblem, target: Target) -> Iterable[Tile]:
        raise NotImplementedError

    def estimate_time(self, tile: Tile, problem: GemmProblem, target: Target) -> float:
        """Return the estimated time, in a unit that the subclass chooses."""
        raise NotImplementedError

    def format_tuning_key(self, problem: GemmProblem) -> str:
        """Return the key of `problem` in the tuning cache."""
        return " ".join(map(str, (self.name, *problem[:-1], *problem.typical_row_counts)))

    def create_problem(self, gemm: Contraction) -> GemmProblem:
        return GemmProblem.from_contraction(gemm)

    def select_tile(self, gemm: Contraction, target: Target) -> Tile:
        problem = self.create_problem(gemm)
        tiles, tuned = rank_tiles(self, problem, target), target.tuning.tiles.get(self.format_tuning_key(problem))
        return next((tile for tile in tiles if tile == tuned), tiles[0])

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        gemm = Contraction.from_writer(writer)
        return {"gemm": gemm, "tile": self.select_tile(gemm, writer.target)}


@lru_cache(maxsize=1 << 10)
def rank_tiles[Tile: tuple[int, ...]](kernel: TiledGemm[Tile], problem: GemmProblem, target: Target) -> list[Tile]:
    """Return the candidate tiles in order of estimated time."""
    # Ranking by the product of the times weights each row count equally.
    counts = problem.typical_row_counts if problem.typical_row_counts and target.is_gpu else (problem.row_count,)
    cases = [problem._replace(row_count=rows) for rows in counts]
    tiles = kernel.list_tiles(problem, target)
    return sorted(tiles, key=lambda tile: math.prod(kernel.estimate_time(tile, case, target) for case in cases))


def list_register_tiles(target: Target) -> list[tuple[int, int]]:
    """Return each (rows, vectors) whose accumulators fit in a CPU's registers, with one row of operands."""
    registers = 32 if target.lanes == 16 else 16
    return [(r, v) for v in range(1, 6) for r in range(1, 13) if r * v + v + 1 <= registers]


def estimate_step_time(rows: int, vectors: int, target: Target) -> float:
    """Return the time that a register tile takes for one term of its sums, in FMAs."""
    # Eight accumulators hide the latency of two FMA units, and loads should stay well under one per FMA.
    time = max(rows * vectors, 8) + 0.3 * (rows + vectors)
    return time if (rows, vectors) == (6, 4 if target.lanes == 16 else 2) else time * _UNCOMMON_TILE_PENALTY


class CpuTile(NamedTuple):
    rows: int
    vectors: int
    width: int


@dataclass(frozen=True)
class CpuGemm(TiledGemm[CpuTile]):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        return find_target_mismatch(spec, target, "cpu")

    @override
    def list_tiles(self, problem: GemmProblem, target: Target) -> Iterable[CpuTile]:
        return (CpuTile(rows, vectors, target.lanes) for rows, vectors in list_register_tiles(target))

    @override
    def estimate_time(self, tile: CpuTile, problem: GemmProblem, target: Target) -> float:
        step = estimate_step_time(tile.rows, tile.vectors, target)
        return max(problem.count_tiles(tile.rows, tile.vectors * tile.width), 1) * step

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        tile = self.select_tile(Contraction.from_writer(KernelWriter(spec, target)), target)
        return f"Each work-item keeps {tile.rows} rows by {tile.vectors * tile.width} columns in registers."

    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format:
        gemm = Contraction.from_writer(KernelWriter(spec, target))
        tile = self.select_tile(gemm, target)
        return gemm.get_packed_format(tile.vectors * tile.width)

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        values = super().build_template_context(writer)
        gemm, tile, weights = values["gemm"], values["tile"], writer.spec.inputs[1]
        panel_width = tile.vectors * tile.width
        panel_count = max(-(-estimate_tile_size(gemm.column_count) // panel_width), 1)
        panel_size = max(panel_width * estimate_tile_size(gemm.depth) * gemm.tap_count, 1)
        is_staged = _can_stage_rows(gemm, tile)
        band_width = panel_count
        if panel_count * panel_size > _MAX_CACHED_WEIGHTS:
            max_width = max(_MAX_BAND_BYTES // (panel_size * DTYPES[weights.dtype].itemsize), 1)
            band_width = max(width for width in range(1, max_width + 1) if panel_count % width == 0)
        is_single_band = band_width == panel_count or not isinstance(gemm.column_count, int)
        return values | {
            "is_packed": weights.is_constant
            and weights.layout.format == self.get_weight_format(writer.spec, writer.target),
            "is_shallow": gemm.tap_count > 1 and estimate_tile_size(gemm.depth) <= _MAX_SHALLOW_DEPTH,
            "partition_count": PARTITIONS_PER_CORE * writer.target.units,
            "is_small": is_single_band and panel_size <= _MAX_SMALL_DEPTH * panel_width,
            "band_count": 1 if is_single_band else panel_count // band_width,
            "band_width": dims.ceil_divide(gemm.column_count, panel_width) if is_single_band else band_width,
            # The odd extra vectors keep the rows from falling on the same cache sets.
            "staged_pitch": is_staged and MAX_SEQUENTIAL_PRODUCTS + 3 * tile.width,
        }


def _can_stage_rows(gemm: Contraction, tile: CpuTile) -> bool:
    """Return whether a tile's f16 rows can be converted to f32 by vectors, and fit on the stack."""
    return (
        gemm.lhs.tensor.dtype == "f16"
        and gemm.lhs.get_lane_stride(Lanes(tile.width, gemm.depth_axis, is_aligned=False)) == 1
        and not is_long_dot_product(gemm.depth * gemm.tap_count)
        and estimate_tile_size(gemm.depth) > _MAX_SHALLOW_DEPTH
    )


class GpuTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    slice_count: int
    """The number of parts of the work-group that each sum a slice of the depth."""

    @property
    def group_size(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns) * self.slice_count

    @property
    def local_bytes(self) -> int:
        """The staged operands, whose memory then holds each slice's sums."""
        return 4 * max(self.depth * (self.rows + 4 + self.columns), self.slice_count * self.rows * self.columns)


_GPU_TILES = (
    GpuTile(64, 64, 32, 8, 4, 2),
    GpuTile(64, 32, 32, 8, 4, 4),
    GpuTile(32, 32, 64, 4, 4, 4),
    GpuTile(16, 32, 64, 4, 4, 8),
    GpuTile(128, 16, 16, 4, 4, 2),
    GpuTile(128, 32, 16, 4, 4, 1),
    GpuTile(64, 64, 16, 4, 4, 1),
    GpuTile(4, 32, 128, 4, 4, 32),
)


@lru_cache
def _list_fitting_tiles(max_group_size: int, max_local_bytes: int) -> tuple[GpuTile, ...]:
    """Return the tiles within these limits, each with as many of its slices as fit."""
    tiles = []
    for tile in _GPU_TILES:
        while tile.slice_count and (tile.group_size > max_group_size or tile.local_bytes > max_local_bytes):
            tile = tile._replace(slice_count=tile.slice_count // 2)
        # The work-group loads whole rows of each operand at once.
        if tile.group_size >= max(tile.depth, tile.columns):
            tiles.append(tile)
    return tuple(tiles)


def _describe_limits(target: Target) -> str:
    return f"work-groups of {target.group_size} and {target.local_bytes:,} bytes of local memory"


@dataclass(frozen=True)
class GpuGemm(TiledGemm[GpuTile]):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        if reason := find_target_mismatch(spec, target, "gpu"):
            return reason
        has_tiles = bool(_list_fitting_tiles(target.group_size, target.local_bytes))
        return None if has_tiles else f"None of its tiles fits {_describe_limits(target)}."

    @override
    def list_tiles(self, problem: GemmProblem, target: Target) -> Iterable[GpuTile]:
        return _list_fitting_tiles(target.group_size, target.local_bytes)

    @override
    def estimate_time(self, tile: GpuTile, problem: GemmProblem, target: Target) -> float:
        steps = -(-problem.depth * problem.tap_count // tile.depth)
        # A step costs its arithmetic and its loads, and a latency that other work-groups on the unit can hide.
        step = tile.depth * (tile.rows * tile.columns + 16 * (tile.rows + tile.columns)) / 128
        return (steps + 1) * (-(-problem.count_tiles(tile.rows, tile.columns) // target.units) * step + 400)

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        tile = self.select_tile(Contraction.from_writer(KernelWriter(spec, target)), target)
        slices = f"{tile.slice_count} slices" if tile.slice_count > 1 else "1 slice"
        limits = "" if tile in _GPU_TILES else f" More slices do not fit {_describe_limits(target)}."
        return f"Work-groups compute {tile.rows} by {tile.columns} outputs, with the depth in {slices}.{limits}"

    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format:
        return Contraction.from_writer(KernelWriter(spec, target)).get_packed_format(None)
