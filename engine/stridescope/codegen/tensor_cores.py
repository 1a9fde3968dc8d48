"""Convolution and matmul on NVIDIA tensor cores."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

from stridescope.codegen.contraction import Contraction
from stridescope.codegen.gemm import GemmProblem, TiledGemm
from stridescope.codegen.kernel import find_target_mismatch
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.persistent_kernel import LAUNCH_NANOSECONDS, MAX_WAVE_COUNT, count_resident_groups
from stridescope.codegen.vector_tiles import VectorTile, list_vector_tiles
from stridescope.codegen.warpgroups import DepthUnits, StagedTile, list_staged_tiles
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.formats import Format
from stridescope.ir.types import DTYPES
from stridescope.ops.products import MatMul, NormalizedMatMul
from stridescope.ops.summation import MAX_SEQUENTIAL_PRODUCTS, is_long_dot_product
from stridescope.target import Target

_PREFETCH_DEPTH = 2
"""The number of steps that are loaded ahead of their use. Three measured no faster."""
_MIN_TERMS_PER_ADDITION = 16
"""The tensor cores sum this many products before they add to an accumulator."""
_MAX_LOCAL_FLOATS = 11_000
"""A little under the 48 KB that a work-group may have."""
_MIN_GATHERED_COLUMN_COUNT = 8
_LARGE_ROW_COUNTS = (400, 1024, 4096)
_ROW_RANGES = ((1, 16), (32, 64, 128, 128, 256), _LARGE_ROW_COUNTS)
"""The typical row counts of each matmul variant. The last of each is the variant's upper limit."""
_ROW_RANGES_WITH_VECTOR = ((1,), (2, 16), *_ROW_RANGES[1:])


class _Costs(NamedTuple):
    """Nanoseconds per row, column or output of a warp's tile, or else per event."""

    row_load: float
    column_load: float
    product: float
    product_latency: float
    store: float
    store_latency: float
    code: float
    iteration: float
    warp: float
    wave: float
    step: float


_COSTS = {
    "f16": _Costs(0.77, 0.23, 0.0063, 0.013, 0.08, 2.6, 0.1, 215, 28, 680, 400),
    "f32": _Costs(0.77, 0.23, 0.0145, 0.03, 0.08, 2.6, 0.23, 215, 28, 680, 400),
}


class WarpTile(NamedTuple):
    warp_rows: int
    """The rows that one warp computes."""
    warp_columns: int
    row_warp_count: int
    """With the next two fields, the warps of a work-group along rows, columns and depth."""
    column_warp_count: int
    slice_count: int

    @property
    def template(self) -> str:
        return "gemm_mma.cl"

    @property
    def rows(self) -> int:
        return self.warp_rows * self.row_warp_count

    @property
    def columns(self) -> int:
        return self.warp_columns * self.column_warp_count

    @property
    def warp_count(self) -> int:
        return self.row_warp_count * self.column_warp_count * self.slice_count

    def estimate_registers(self, dtype: str) -> int:
        """Count, per work-item, the accumulators, the prefetched steps and, for f32, both parts of one step."""
        step = (self.warp_rows + self.warp_columns) // 2
        return self.warp_rows * self.warp_columns // 32 + (_PREFETCH_DEPTH + 2 * (dtype == "f32")) * step + 40

    @property
    def resident_slice_count(self) -> int:
        """The number of slices whose sums fit in local memory at once."""
        return min(self.slice_count, _MAX_LOCAL_FLOATS // (self.rows * (self.columns + 8)))


_TILES = [
    tile
    for warp_shape in (
        (16, 8),
        (16, 16),
        (16, 32),
        (32, 16),
        (32, 24),
        (32, 32),
        (32, 40),
        (32, 48),
        (64, 16),
        (64, 32),
    )
    for warps in itertools.product((1, 2, 4), (1, 2), (1, 2, 4, 8, 16))
    if (tile := WarpTile(*warp_shape, *warps)).warp_count in (4, 8, 16) and tile.resident_slice_count
]
_GATHERING_TILES = [
    *(tile for tile in _TILES if tile.warp_rows <= 32),
    *(tile._replace(warp_columns=64) for tile in _TILES if tile[:2] == (16, 32) and tile.column_warp_count == 1),
]
"""Gathering a row costs more than loading a column, so these tiles are wider."""
type Tile = WarpTile | StagedTile | VectorTile


def _get_chunk_depth(dtype: str) -> int:
    """Return the depth of one step: 16 bytes for each of four work-items."""
    return 64 // DTYPES[dtype].itemsize


def _is_standalone(tile: Tile, problem: GemmProblem, target: Target) -> bool:
    is_largest_variant = problem.typical_row_counts == _LARGE_ROW_COUNTS
    return is_largest_variant or (isinstance(tile, StagedTile) and tile.is_standalone(problem, target))


def _count_steps(problem: GemmProblem) -> int:
    return problem.tap_count * -(-problem.depth // _get_chunk_depth(problem.dtype))


def _list_warp_tiles(problem: GemmProblem, tiles: Iterable[WarpTile]) -> Iterable[WarpTile]:
    fitting = (tile for tile in tiles if tile.estimate_registers(problem.dtype) <= min(245, 2450 // tile.warp_count))
    return (tile for tile in fitting if tile.slice_count <= max(_count_steps(problem), 1))


@dataclass(frozen=True)
class TensorCoreGemm(TiledGemm[Tile]):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        if reason := find_target_mismatch(spec, target, "gpu", uses_tensor_cores=True):
            return reason
        gemm = Contraction.from_writer(KernelWriter(spec, target))
        if not spec.inputs[1].is_constant:
            return "It requires constant weights, which it packs."
        if is_long_dot_product(dims.ceil_divide(gemm.depth * gemm.tap_count, _MIN_TERMS_PER_ADDITION)):
            limit = _MIN_TERMS_PER_ADDITION * MAX_SEQUENTIAL_PRODUCTS
            return f"It sums at most {limit} terms accurately, not {gemm.depth * gemm.tap_count}."
        return self._find_operand_mismatch(gemm)

    def _find_operand_mismatch(self, gemm: Contraction) -> str | None:
        vector = _get_chunk_depth(gemm.lhs.tensor.dtype) // 4
        if gemm.lhs.tensor.dtype != gemm.rhs.tensor.dtype:
            return "It requires both operands to have the same dtype."
        if gemm.depth % vector != 0 or not gemm.lhs.is_aligned(gemm.depth_axis, vector):
            return f"It loads {vector} aligned elements along the depth, which this input does not have."
        return None

    def _get_units(self, gemm: Contraction) -> DepthUnits:
        return DepthUnits(gemm, _get_chunk_depth(gemm.lhs.tensor.dtype) // 4, is_gathered=False)

    def _get_row_ranges(self, spec: KernelSpec) -> tuple[tuple[int, ...], ...]:
        return _ROW_RANGES if spec.op.is_quantized else _ROW_RANGES_WITH_VECTOR

    @override
    def get_variants(self, spec: KernelSpec, target: Target) -> list[tuple[KernelSpec, Dim]]:
        rows = Contraction.from_writer(KernelWriter(spec, target)).row_count
        # A convolutional network has too many distinct kernels to build three variants of each.
        if isinstance(rows, int) or not isinstance(spec.op, MatMul):
            return super().get_variants(spec, target)
        variants, lower_bounds = [], list[Dim]()
        for row_counts in self._get_row_ranges(spec):
            is_within_range = dims.less(rows, row_counts[-1] + 1) if row_counts != _LARGE_ROW_COUNTS else 1
            variants.append(
                (replace(spec, variant_row_counts=row_counts), dims.all_of([is_within_range, *lower_bounds]))
            )
            lower_bounds = [1 - is_within_range]
        return [variant for variant in variants if variant[1] != 0]

    @override
    def list_tiles(self, problem: GemmProblem, target: Target) -> Iterable[Tile]:
        steps = _count_steps(problem)
        if problem.dtype in _COSTS and (problem.typical_row_counts or (problem.row_count,)) == (1,):
            yield from list_vector_tiles(steps)
            return
        yield from _list_warp_tiles(problem, _TILES)
        if target.has_warpgroups and steps and problem.dtype in _COSTS:
            yield from list_staged_tiles(problem, -(-steps // 2))

    @override
    def estimate_time(self, tile: Tile, problem: GemmProblem, target: Target) -> float:
        """Return nanoseconds as a step of a persistent kernel. The coefficients were fitted to times on an H200."""
        steps = _count_steps(problem)
        if isinstance(tile, VectorTile):
            return tile.estimate_time(problem, steps, target)
        if isinstance(tile, StagedTile):
            return tile.estimate_time(problem, -(-steps // 2), _is_standalone(tile, problem, target), target)
        iteration_count = -(-steps // tile.slice_count)
        per_unit = max(-(-problem.count_tiles(tile.rows, tile.columns) // target.units), 1)
        resident = count_resident_groups(
            32 * tile.warp_count, 4 * tile.resident_slice_count * tile.rows * (tile.columns + 8), target
        )
        if is_standalone := per_unit > MAX_WAVE_COUNT * resident or problem.typical_row_counts == _LARGE_ROW_COUNTS:
            resident = max(
                min(2048 // (tile.estimate_registers(problem.dtype) * tile.warp_count), 64 // tile.warp_count), 1
            )
        waves = -(-per_unit // resident)
        area, costs = tile.warp_rows * tile.warp_columns, _COSTS.get(problem.dtype, _COSTS["f16"])
        loads = costs.row_load * tile.warp_rows + costs.column_load * tile.warp_columns
        compute_time = per_unit * tile.warp_count * iteration_count * (costs.product * area + loads)
        latency = waves * (costs.wave + iteration_count * (costs.iteration + costs.product_latency * area))
        store_time = costs.store * per_unit * tile.rows * tile.columns * tile.slice_count
        store_time += costs.store_latency * waves * area / tile.slice_count
        fixed_time = costs.code * area + costs.warp * per_unit * tile.warp_count + LAUNCH_NANOSECONDS * is_standalone
        return math.hypot(compute_time, latency) + store_time + fixed_time + costs.step

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        variants = [variant for variant, _ in self.get_variants(spec, target)]
        clauses: list[str] = []
        for variant in variants:
            tile = self.select_tile(Contraction.from_writer(KernelWriter(variant, target)), target)
            clause = f"{tile.rows} by {tile.columns} outputs"
            if isinstance(tile, StagedTile):
                clause += f" in warpgroups, with {tile.stage_count} stages in flight"
            elif isinstance(tile, VectorTile):
                clause += " without tensor cores"
            else:
                clause += f", with the depth in {tile.slice_count} slices"
            if variant is not variants[-1]:
                limit = variant.variant_row_counts[-1]
                clause += f", for up to {limit} rows" if limit > 1 else ", for one row"
            elif clauses:
                clause = f"otherwise {clause}"
            clauses.append(clause)
        uses_tf32 = "f32" in (spec.inputs[0].dtype, spec.inputs[1].dtype) and not isinstance(tile, VectorTile)
        f32_note = " f32 is a TF32 matmul plus correction terms." if uses_tf32 else ""
        return f"Work-groups compute {'; '.join(clauses)}.{f32_note}"

    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format:
        return self._get_units(Contraction.from_writer(KernelWriter(spec, target))).get_weight_format()

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        values, row_counts = super().build_template_context(writer), writer.spec.variant_row_counts
        gemm, is_largest_variant = values["gemm"], row_counts == _LARGE_ROW_COUNTS
        problem, rows = self.create_problem(gemm), gemm.row_count
        return values | {
            "prefetch_depth": _PREFETCH_DEPTH,
            "chunk": _get_chunk_depth(problem.dtype),
            "units": self._get_units(gemm),
            "is_tall": max(problem.row_count, *problem.typical_row_counts, 0) > problem.column_count,
            "is_normalized": isinstance(writer.op, NormalizedMatMul),
            "is_largest_variant": is_largest_variant,
            "is_standalone": _is_standalone(values["tile"], problem, writer.target),
            # A grid that is known to be small needs no standalone kernel beside the persistent one.
            "bounded_rows": dims.minimum(rows, row_counts[-1]) if row_counts and not is_largest_variant else rows,
        }


@dataclass(frozen=True)
class GatheringGemm(TensorCoreGemm):
    """For an input without aligned vectors along the depth, such as an image. Its warps load single elements."""

    @override
    def _find_operand_mismatch(self, gemm: Contraction) -> str | None:
        if gemm.depth == 0 or dims.estimate_size(gemm.column_count) < _MIN_GATHERED_COLUMN_COUNT:
            return f"It requires a depth and at least {_MIN_GATHERED_COLUMN_COUNT} columns."
        return None

    @override
    def _get_row_ranges(self, spec: KernelSpec) -> tuple[tuple[int, ...], ...]:
        return _ROW_RANGES

    @override
    def _get_units(self, gemm: Contraction) -> DepthUnits:
        return DepthUnits(gemm, 4, is_gathered=True)

    @override
    def create_problem(self, gemm: Contraction) -> GemmProblem:
        depth = _get_chunk_depth("f32") * self._get_units(gemm).step_count
        return super().create_problem(gemm)._replace(dtype="f32", depth=depth, tap_count=1)

    @override
    def list_tiles(self, problem: GemmProblem, target: Target) -> Iterable[Tile]:
        return _list_warp_tiles(problem, _GATHERING_TILES)
