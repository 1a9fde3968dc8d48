"""The tiled kernels for 8-bit convolution and matmul."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, override

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.contraction import Contraction
from stridescope.codegen.gemm import CpuTile, GemmProblem, GpuGemm, TiledGemm
from stridescope.codegen.kernel import estimate_tile_size, find_target_mismatch
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.tensor_cores import TensorCoreGemm
from stridescope.codegen.writer import KernelWriter, render_template
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.formats import Format
from stridescope.ops.quantized import IntegerConv
from stridescope.target import Target

_WORD_BYTES = 4
_BLOCK_WORD_COUNT = 48 << 10
"""The size of a block of rows, which stays in a core's second-level cache."""
_MAX_BLOCK_ROWS = 132
_MAX_ROW_WORDS = 8 << 10
_MAX_COPIED_PANEL_WORDS = 64 << 10
_MAX_CHUNKED_WORDS = 2 << 10
"""These three limits bound the kernel's stack frame."""
_MAX_CACHED_WEIGHTS = 1 << 17
_MIN_PART_COLUMNS = 128
"""Each work-item copies its rows again, so it should multiply them by at least this many columns."""
_MAX_UNSCANNED_WORDS = 24
"""Up to this many words of a row times panels, looking for outliers costs more than widening every byte."""
_MIN_CENTERED_ZERO_POINT = 32
"""From this zero point on, a row has fewer outliers as signed differences than as unsigned bytes."""
_STRATEGIES = {
    "vpdpbusd": "It uses VNNI.",
    "vpmaddubsw": "It uses vpmaddubsw, and vpmaddwd for the inputs with which that could saturate.",
    "portable": "It uses 32-bit multiplications.",
}


def _find_depthwise_mismatch(spec: KernelSpec) -> str | None:
    is_depthwise = isinstance(spec.op, IntegerConv) and spec.op.is_depthwise(spec.inputs[1].layout.shape)
    return "A depthwise convolution would leave most of its tile unused." if is_depthwise else None


def _can_pack_weights(spec: KernelSpec) -> bool:
    return spec.inputs[1].is_constant and spec.inputs[1].dtype == "i8"


def find_weight_mismatch(spec: KernelSpec) -> str | None:
    is_supported = _can_pack_weights(spec) and len(spec.operands) <= 3
    return None if is_supported else "It requires constant i8 weights without a zero point, which it packs."


def _count_words(depth: Dim) -> int:
    return -(-dims.estimate_size(depth) // _WORD_BYTES)


def render_row_functions(target: Target) -> str:
    return render_template(
        "integer_rows.cl",
        w=target.lanes,
        instructions=target.integer_instructions,
        max_row_count=_MAX_BLOCK_ROWS,
        max_unscanned_words=_MAX_UNSCANNED_WORDS,
        min_centered_zero_point=_MIN_CENTERED_ZERO_POINT,
    )


def _render_chunk_functions() -> str:
    return render_template(
        "integer_chunks.cl", max_chunked_words=_MAX_CHUNKED_WORDS, block_word_count=_BLOCK_WORD_COUNT
    )


@dataclass(frozen=True)
class CpuIntegerGemm(TiledGemm[CpuTile]):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        if reason := find_target_mismatch(spec, target, "cpu") or _find_depthwise_mismatch(spec):
            return reason
        gemm = Contraction.from_writer(KernelWriter(spec, target))
        word_count = _count_words(gemm.depth) * gemm.tap_count
        tile = self.select_tile(gemm, target)
        limit = _MAX_ROW_WORDS if _can_pack_weights(spec) else _MAX_COPIED_PANEL_WORDS // (tile.vectors * tile.width)
        if not isinstance(gemm.depth, int) or not 0 < word_count <= min(limit, _MAX_ROW_WORDS):
            term_count = gemm.depth * gemm.tap_count
            return (
                f"It sums a fixed count of 1 to {_WORD_BYTES * min(limit, _MAX_ROW_WORDS):,} terms, not {term_count}."
            )
        return None

    @override
    def list_tiles(self, problem: GemmProblem, target: Target) -> Iterable[CpuTile]:
        register_count = 32 if target.lanes == 16 else 16
        # Besides the sums, registers hold one or two words of each operand, and the intermediate results.
        per_vector, fixed = (1, 1) if target.integer_instructions == "vpdpbusd" else (2, 4)
        return (
            CpuTile(rows, vectors, target.lanes)
            for vectors in (1, 2, 3, 4)
            for rows in (1, 2, 3, 4, 6)
            if (rows + per_vector) * vectors + fixed <= register_count
        )

    @override
    def estimate_time(self, tile: CpuTile, problem: GemmProblem, target: Target) -> float:
        # vpdpbusd accumulates with a latency that about ten sums hide.
        min_sum_count = 10 if target.integer_instructions == "vpdpbusd" else 4
        step = max(tile.rows * tile.vectors, min_sum_count) + 0.3 * (tile.rows + tile.vectors)
        return max(problem.count_tiles(tile.rows, tile.vectors * tile.width), 1) * step

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        tile = self.select_tile(Contraction.from_writer(KernelWriter(spec, target)), target)
        tiling = f"Each work-item keeps {tile.rows} rows by {tile.vectors * tile.width} columns of i32 in registers."
        return f"{tiling} {_STRATEGIES[target.integer_instructions]}"

    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format | None:
        if not _can_pack_weights(spec):
            return None
        gemm = Contraction.from_writer(KernelWriter(spec, target))
        tile = self.select_tile(gemm, target)
        return gemm.get_packed_format(tile.vectors * tile.width, _WORD_BYTES)

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        values, target = super().build_template_context(writer), writer.target
        gemm, tile, instructions = values["gemm"], values["tile"], target.integer_instructions
        is_packed = gemm.rhs.tensor.layout.format == self.get_weight_format(writer.spec, target)
        space = "global" if is_packed else "private"
        has_row_zero_points = writer.operands[2].tensor.type.element_count != 1
        has_chunks = is_packed and target.is_limited_to_avx2
        panel_function = f"multiply_{space}_panel_{tile.rows}x{tile.vectors}{'_by_row' * has_row_zero_points}"
        shared_values = {
            "instructions": instructions,
            "max_row_count": _MAX_BLOCK_ROWS,
            "has_row_zero_points": has_row_zero_points,
            "has_chunks": has_chunks,
        }
        writer.add_definitions(
            render_row_functions(target),
            *([_render_chunk_functions()] if has_chunks else []),
            render_template("integer_panel.cl", name=panel_function, tile=tile, space=space, **shared_values),
        )
        word_count = _count_words(gemm.depth) * gemm.tap_count
        pitch = -(-word_count // tile.width) * tile.width
        block_tile_count = max(min(_BLOCK_WORD_COUNT // pitch, _MAX_BLOCK_ROWS) // tile.rows, 1)
        copy_width = _select_copy_width(gemm)
        pixel_copy = _select_pixel_copy(gemm)
        return {
            **values,
            **shared_values,
            **partition_work(gemm, gemm.row_count, tile, block_tile_count, target),
            "is_packed": is_packed,
            "panel_function": panel_function,
            "tap_word_count": _count_words(gemm.depth),
            "word_count": word_count,
            "pitch": pitch,
            "word_capacity": max(_BLOCK_WORD_COUNT, tile.rows * pitch),
            "copy_width": copy_width,
            "copied_depth": gemm.depth // copy_width * copy_width if copy_width > 1 else 0,
            "pixel_copy": pixel_copy,
            "inner_tap_count": gemm.window[-1] if pixel_copy else 1,
        }


class PixelCopy(NamedTuple):
    stride: Dim
    """Between the pixels of an image row."""
    width: int
    """The bytes of one channel or of one pixel that are copied at once, whichever are consecutive."""
    read_count: int
    """The pixels that the copy touches, which may be more than the window has."""


def _select_pixel_copy(gemm: Contraction) -> PixelCopy | None:
    op, lhs, depth = gemm.writer.op, gemm.lhs, dims.estimate_size(gemm.depth)
    if not isinstance(op, IntegerConv) or gemm.group_count != 1 or op.dilations[-1] != 1:
        return None
    stride = lhs.get_lane_stride(Lanes(2, lhs.rank - 1, is_aligned=False))
    width = next((width for width in (4, 8, 16) if width >= op.window[-1]), None)
    if stride is None or width is None or lhs.tensor.layout.format.blocks:
        return None
    is_interleaved = lhs.get_lane_stride(Lanes(2, 1)) == 1
    if depth > _WORD_BYTES:
        is_supported = is_interleaved and depth % 16 == 0 and op.window[-1] > 1
        return PixelCopy(stride, 32 if depth % 32 == 0 else 16, op.window[-1]) if is_supported else None
    if stride == 1:
        return PixelCopy(1, width, width)
    return PixelCopy(depth, _WORD_BYTES, op.window[-1] + 1) if is_interleaved and stride == depth else None


def _select_copy_width(gemm: Contraction) -> int:
    """Return how many bytes along the depth one iteration copies, as vectors of up to 16."""
    for width in (16, 8, 4):
        is_divisor = gemm.depth % width == 0
        lanes = Lanes(width, gemm.depth_axis, is_aligned=gemm.group_count == 1 or is_divisor)
        if (is_divisor or estimate_tile_size(gemm.depth) > 4 * width) and gemm.lhs.get_lane_stride(lanes) == 1:
            return 64 if width == 16 and gemm.depth % 64 == 0 else width
    return 1


def partition_work(
    gemm: Contraction, row_count: Dim, tile: CpuTile, block_tile_count: int, target: Target
) -> dict[str, Dim]:
    """Split the rows into blocks and the columns into parts, so that all cores have equal shares.

    Each block reads the weights again, and each part copies the rows again.
    """
    column_count, units = estimate_tile_size(gemm.column_count), target.units
    row_tile_count = dims.ceil_divide(row_count, tile.rows)
    has_large_weights = column_count * estimate_tile_size(gemm.depth) * gemm.tap_count > _MAX_CACHED_WEIGHTS
    max_part_count = max(column_count // _MIN_PART_COLUMNS, 1) if has_large_weights else 1
    part_count = max(count for count in range(1, min(units, max_part_count) + 1) if units % count == 0)
    multiple = units // part_count if gemm.group_count == 1 else 1
    return {
        "row_tile_count": row_tile_count,
        "block_count": dims.ceil_divide(row_tile_count, block_tile_count * multiple) * multiple,
        "panel_count": dims.ceil_divide(gemm.column_count, tile.vectors * tile.width),
        "part_count": part_count,
    }


@dataclass(frozen=True)
class GpuIntegerGemm(GpuGemm):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        return super().get_rejection_reason(spec, target) or _find_depthwise_mismatch(spec)


@dataclass(frozen=True)
class TensorCoreIntegerGemm(TensorCoreGemm):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        if reason := find_target_mismatch(spec, target, "gpu", uses_tensor_cores=True):
            return reason
        if target.integer_instructions != "mma.sync":
            return "The device has not passed the self-test of its 8-bit tensor cores."
        if reason := find_weight_mismatch(spec):
            return reason
        if dims.product(spec.operands[2].layout.shape) != 1:
            return "It requires one zero point for the whole input."
        gemm = Contraction.from_writer(KernelWriter(spec, target))
        is_contiguous = gemm.lhs.get_lane_stride(Lanes(16, gemm.depth_axis)) == 1
        if gemm.depth == 0 or gemm.depth % 16 != 0 or not (is_contiguous and gemm.lhs.is_aligned(gemm.depth_axis, 8)):
            return "It loads 16 aligned elements along the depth, which this input does not have."
        return None

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        writer.add_definitions(render_template("integer_mma.cl"))
        return super().build_template_context(writer)
