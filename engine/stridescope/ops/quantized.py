"""Ops that compute on quantized data without widening it in memory: integer products, and packed weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.op import Op
from stridescope.ir.types import BYTE_DTYPES, DTYPES, Array, TensorType, expand_rank, is_broadcastable, require
from stridescope.ops.lookup import Gather
from stridescope.ops.products import MatMul
from stridescope.ops.summation import multiply_matrices
from stridescope.ops.windows import Conv, Pool

WORD_BIT_COUNT = 32


def _validate_operands(operands: tuple[TensorType, ...], zero_point_shapes: tuple[Shape, Shape]) -> None:
    """`operands` are the two factors and then their zero points, which must broadcast to `zero_point_shapes`."""
    for factor in operands[:2]:
        if factor.dtype not in BYTE_DTYPES:
            raise ShapeError(f"its operands must be 8-bit integers, not {factor}")
    for factor, zero_point, shape in zip(operands, operands[2:], zero_point_shapes, strict=False):
        if zero_point.dtype != factor.dtype or zero_point.rank > len(shape):
            raise ShapeError(f"the zero point {zero_point} does not match the operand {factor}")
        sizes = zip(expand_rank(zero_point.shape, len(shape)), shape, strict=True)
        is_valid = dims.all_of(is_broadcastable(size, target) for size, target in sizes)
        require(is_valid, "the zero point of shape {} does not broadcast to {}", zero_point.shape, shape)


def _center_values(values: Array, zero_point: Array | None) -> Array:
    """f64 holds every sum exactly, and numpy multiplies it much faster than integers."""
    return np.subtract(values, 0 if zero_point is None else zero_point, dtype=np.float64)


@dataclass(frozen=True)
class IntegerConv(Conv):
    """The i32 convolution of `x - x_zero` with `weights - weights_zero`, so the padding of `x` is its zero point.

    Both zero points broadcast to the result. `weights_zero` is optional and may vary by output channel. `x_zero` may
    vary by channel only in a depthwise convolution.
    """

    halo_value: int | None = field(default=None, kw_only=True)
    """The value of `x_zero`, once a pass has found it constant. The kernel reads a halo only if it holds this."""
    is_quantized = True
    accumulator_dtype = "i32"

    @override
    def infer_type(self, x: TensorType, weights: TensorType, *zero_points: TensorType) -> TensorType:
        result = super().infer_type(replace(x, dtype="i32"), replace(weights, dtype="i32"))
        channel_shape = (result.shape[1], *[1] * len(self.window))
        input_shape = channel_shape if self.is_depthwise(weights.shape) else (1,) * len(channel_shape)
        _validate_operands((x, weights, *zero_points), (input_shape, channel_shape))
        return result

    def is_depthwise(self, weights_shape: Shape) -> bool:
        return self.get_channel_counts(weights_shape)[1:] == (1, 1)

    @override
    def compute_reference(self, x: Array, weights: Array, *zero_points: Array) -> Array:
        filters = weights.reshape(math.prod(weights.shape[: 1 - x.ndim]), *weights.shape[1 - x.ndim :])
        centered = _center_values(filters, zero_points[1].reshape(-1, *[1] * (x.ndim - 1)) if zero_points[1:] else None)
        sums = super().compute_reference(_center_values(x, zero_points[0]), centered.reshape(weights.shape))
        return sums.astype(np.int64)

    @override
    def count_flops(self, result: TensorType, x: TensorType, weights: TensorType, *zero_points: TensorType) -> Dim:
        return super().count_flops(result, x, weights)


@dataclass(frozen=True)
class IntegerMatMul(MatMul):
    """`(a - a_zero) @ (b - b_zero)` in i32. `a_zero` may vary by row, and the optional `b_zero` by column."""

    is_quantized = True
    accumulator_dtype = "i32"

    @override
    def infer_type(self, a: TensorType, b: TensorType, *zero_points: TensorType) -> TensorType:
        result = super().infer_type(replace(a, dtype="i32"), replace(b, dtype="i32"))
        _validate_operands((a, b, *zero_points), ((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])))
        return result

    @override
    def compute_reference(self, a: Array, b: Array, *zero_points: Array) -> Array:
        rhs = _center_values(b, zero_points[1] if zero_points[1:] else None)
        return (_center_values(a, zero_points[0]) @ rhs).astype(np.int64)

    @override
    def count_flops(self, result: TensorType, a: TensorType, b: TensorType, *zero_points: TensorType) -> Dim:
        return super().count_flops(result, a, b)


@dataclass(frozen=True)
class IntegerAveragePool(Pool):
    """The f32 average of `x - x_zero`, for an 8-bit `x` and a scalar `x_zero`."""

    is_quantized = True
    accumulator_dtype = "f32"

    @override
    def infer_type(self, x: TensorType, *zero_point: TensorType) -> TensorType:
        return super().infer_type(replace(x, dtype="f32"))

    @override
    def compute_reference(self, x: Array, *zero_point: Array) -> Array:
        return super().compute_reference(_center_values(x, *zero_point))

    @override
    def count_flops(self, result: TensorType, x: TensorType, *zero_point: TensorType) -> Dim:
        return super().count_flops(result, x)


def pack_levels(levels: Array, bit_count: int) -> Array:
    """Pack the last axis of the u8 matrix `levels` into u32 words, least significant bits first, padding with 0."""
    levels = np.pad(levels, ((0, 0), (0, -levels.shape[1] % (WORD_BIT_COUNT // bit_count))))
    step = 8 // bit_count
    packed = levels[:, ::step].copy()
    for index in range(1, step):
        packed |= levels[:, index::step] << index * bit_count
    return packed.view("<u4")


@dataclass(frozen=True)
class PackedWeightsOp(Op):
    """Reads a matrix of shape [n, depth] that is stored as unsigned levels of `bit_count` bits.

    The operands are the op's input, then `words` from `pack_levels`, then `scales` and `zero_points`. The last two
    broadcast to [n, block count], and a weight is `(level - zero_point) * scale`, rounded to `weight_dtype`.
    """

    bit_count: int
    depth: int
    block_size: int
    weight_dtype: str = "f32"
    is_quantized = True

    @property
    def levels_per_word(self) -> int:
        return WORD_BIT_COUNT // self.bit_count

    def dequantize_weights(self, words: Array, scales: Array, zero_points: Array) -> Array:
        packed = np.ascontiguousarray(words, "<u4").view(np.uint8)
        levels = np.stack([packed >> shift & 2**self.bit_count - 1 for shift in range(0, 8, self.bit_count)], -1)
        weights = levels.reshape(len(words), words.shape[1] * self.levels_per_word)[:, : self.depth].astype(np.float32)
        for function, values in ((np.subtract, zero_points), (np.multiply, scales)):
            repeated = values.repeat(self.block_size, 1)[:, : self.depth] if values.shape[1] > 1 else values
            function(weights, repeated, out=weights)
        return weights.astype(DTYPES[self.weight_dtype], copy=False).astype(np.float32, copy=False)


@dataclass(frozen=True)
class PackedMatMul(PackedWeightsOp):
    """`x @ weights.T`, in floating point."""

    category = "matrix"

    @override
    def infer_type(self, x: TensorType, words: TensorType, *parameters: TensorType) -> TensorType:
        return MatMul().infer_type(x, x.with_shape((self.depth, words.shape[0])))

    @override
    def compute_reference(self, x: Array, *operands: Array) -> Array:
        return multiply_matrices(x, self.dequantize_weights(*operands).T)

    @override
    def count_flops(self, result: TensorType, *inputs: TensorType) -> Dim:
        return 2 * result.element_count * self.depth


@dataclass(frozen=True)
class PackedGather(PackedWeightsOp):
    """`weights[indices]`, which dequantizes only the selected rows."""

    result_dtype: str = "f32"
    fills_zeros: bool = False
    """As in `Gather`."""
    category = "lookup"

    @override
    def infer_type(self, indices: TensorType, words: TensorType, *parameters: TensorType) -> TensorType:
        return Gather(0).infer_type(TensorType(self.result_dtype, (words.shape[0], self.depth)), indices)

    @override
    def compute_reference(self, indices: Array, words: Array, *parameters: Array) -> Array:
        tables = (words, *(np.broadcast_to(values, (len(words), values.shape[1])) for values in parameters))
        rows = (Gather(0, self.fills_zeros).compute_reference(table, indices.ravel()) for table in tables)
        return self.dequantize_weights(*rows).reshape(*indices.shape, self.depth)

    @override
    def count_read_bytes(self, byte_counts: Sequence[int], result_bytes: int, *shapes: tuple[int, ...]) -> int:
        row_count = shapes[1][0]
        read_count = min(math.prod(shapes[0]), row_count)
        return byte_counts[0] + sum(size * read_count // max(row_count, 1) for size in byte_counts[1:])
