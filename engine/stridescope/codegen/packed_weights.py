"""The kernels that dequantize packed weights as they read them."""

from dataclasses import dataclass
from functools import partial
from typing import Any, override

from stridescope.codegen.accessor import Accessor
from stridescope.codegen.contraction import MatMulContraction
from stridescope.codegen.gemm import PARTITIONS_PER_CORE, CpuTile, GpuGemm
from stridescope.codegen.kernel import KernelGenerator
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.pointwise import PointwiseKernel
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.formats import Format
from stridescope.ops.quantized import PackedWeightsOp
from stridescope.target import Target

_CHUNK_BYTES = 12 << 10
"""The dequantized weights that stay in the first-level cache while a block of rows is multiplied by them."""
_BLOCK_ROW_COUNT = 96


def _select_cpu_tile(target: Target) -> CpuTile:
    return CpuTile(4, 4 if target.lanes == 16 else 3, target.lanes)


def get_packed_format(target: Target) -> Format:
    """Return the format of the words, scales and zero points. It is the same for every kernel that shares them."""
    if target.kind != "cpu":
        return Format((1, 0), (), "oi")
    tile = _select_cpu_tile(target)
    return Format((0, 1), ((0, tile.vectors * tile.width),), "oi")


def _get_parameters(writer: KernelWriter) -> list[Accessor]:
    """Return the scales and the zero points, indexed by row and block."""
    assert isinstance(writer.op, PackedWeightsOp)
    shape = writer.operands[1].shape[0], dims.ceil_divide(writer.op.depth, writer.op.block_size)
    return [operand.broadcast_to(shape) for operand in writer.operands[2:]]


def _emit_weight(writer: KernelWriter, row: str, depth: str) -> str:
    op = writer.op
    assert isinstance(op, PackedWeightsOp)
    word = writer.operands[1].emit_element([row, f"({depth} / {op.levels_per_word})"])
    level = f"({word} >> {depth} % {op.levels_per_word} * {op.bit_count} & {2**op.bit_count - 1})"
    scale, zero_point = (x.emit_element([row, f"({depth} / {op.block_size})"]) for x in _get_parameters(writer))
    weight = f"(((float){level} - {zero_point}) * {scale})"
    return f"round_to_half{weight}" if op.weight_dtype == "f16" else weight


class PackedContraction(MatMulContraction):
    @property
    def parameters(self) -> list[Accessor]:
        return _get_parameters(self.writer)

    @override
    def emit_rhs_element(self, group: str, step: str, tap: str, depth: str, column: str) -> str:
        return _emit_weight(self.writer, column, depth)


@dataclass(frozen=True)
class CpuPackedGemm(KernelGenerator):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        if target.kind != "cpu":
            return "It is for a CPU."
        format = get_packed_format(target)
        # It reads whole panels, which only this format pads.
        panels = [spec.inputs[1], *(tensor for tensor in spec.operands[2:] if tensor.layout.shape[0] != 1)]
        return None if all(tensor.layout.format == format for tensor in panels) else f"It requires weights in {format}."

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        tile = _select_cpu_tile(target)
        return (
            f"Each work-item dequantizes {_CHUNK_BYTES >> 10} KiB of weights at a time, and keeps {tile.rows} rows by "
            f"{tile.vectors * tile.width} columns in registers."
        )

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        tile = _select_cpu_tile(writer.target)
        return {
            "gemm": PackedContraction(writer),
            "tile": tile,
            "chunk_depth": _CHUNK_BYTES // (4 * tile.vectors * tile.width),
            "block_row_count": _BLOCK_ROW_COUNT,
            "partition_count": PARTITIONS_PER_CORE * writer.target.units,
        }


@dataclass(frozen=True)
class GpuPackedGemm(GpuGemm):
    @override
    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format:
        return spec.inputs[1].layout.format

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        return super().build_template_context(writer) | {"gemm": PackedContraction(writer)}


@dataclass(frozen=True)
class PackedPointwiseKernel(PointwiseKernel):
    """The gather, and the matmul that computes one element at a time."""

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        values = super().build_template_context(writer) | {"emit_weight": partial(_emit_weight, writer)}
        return values | ({"gemm": PackedContraction(writer)} if writer.op.category == "matrix" else {})
