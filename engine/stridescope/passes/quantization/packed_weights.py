"""Rewrites a matmul or a gather of dequantized constant weights, so that its kernel dequantizes them."""

from functools import partial

import numpy as np

from stridescope.codegen.packed_weights import get_packed_format
from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import LayoutConstraint, Node
from stridescope.ir.types import BYTE_DTYPES, Array, TensorType
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.lookup import Gather
from stridescope.ops.movement import Permute
from stridescope.ops.quantized import WORD_BIT_COUNT, PackedGather, PackedMatMul, pack_levels
from stridescope.passes.node_factory import NodeFactory
from stridescope.passes.quantization.matcher import QuantizationMatcher, QuantizedForm
from stridescope.passes.quantization.parameters import BlockedParameter, apply_to_weight
from stridescope.target import Target

_RULE = "packed-weights"
_TRANSPOSE = Permute((1, 0))


def _pack_unsigned_levels(bit_count: int, offset: int, levels: Array) -> Array:
    return pack_levels(levels.view(np.uint8) + np.uint8(offset) if offset else levels, bit_count)


def _shift_zero_points(zero_points: Weight, offset: int) -> Weight:
    """Zero points of the levels' own type stay 8-bit."""
    if not offset and zero_points.type.dtype in ("u8", "f16", "f32"):
        return zero_points
    is_byte = zero_points.type.dtype == "i8" and offset == 128
    type = TensorType(
        "u8" if is_byte else "f16" if zero_points.type.dtype in BYTE_DTYPES else "f32", zero_points.type.shape
    )
    dtype = {"u8": np.uint8, "f16": np.float16, "f32": np.float32}[type.dtype]
    return Weight.from_sources(type, lambda values: (values.astype(np.float32) + offset).astype(dtype), zero_points)


class WeightPacker:
    """Packs each matrix once, so that an embedding table and an output projection that share it still do."""

    def __init__(self, matcher: QuantizationMatcher, target: Target) -> None:
        self._matcher, self._format = matcher, get_packed_format(target)
        self._operands: dict[tuple[str, bool], list[Node]] = {}

    def rewrite_consumer(self, node: Node, form: QuantizedForm) -> Decision:
        """Replace the matmul or gather `node`, whose constant operand has `form`."""
        gather = node.op if isinstance(node.op, Gather) else None
        is_gather = gather is not None
        x, matrix = self._matcher.get_inputs(node)[:: -1 if is_gather else 1]
        if matrix.type.rank != 2 or matrix.type.element_count == 0 or (gather and gather.axis != 0):
            reason = f"Only the rows of a matrix are packed, so {matrix.id} is dequantized when it is loaded."
            return Decision.create_rejected(node.id, _RULE, reason, matrix.id)
        depth_axis = int(is_gather)
        depth = dims.estimate_size(matrix.type.shape[depth_axis])
        block_sizes = {p.block_sizes[depth_axis] for p in form.parameters if depth_axis in p.varying_axes}
        block_size, levels_per_word = min(block_sizes, default=depth), WORD_BIT_COUNT // form.bit_count
        has_row_blocks = any(
            p.block_sizes[1 - depth_axis] > 1 and p.shape[1 - depth_axis] != 1 for p in form.parameters
        )
        if has_row_blocks or len(block_sizes) > 1 or (block_sizes and block_size % levels_per_word):
            reason = (
                f"The scales of {matrix.id} are not in blocks of a multiple of {levels_per_word} along axis "
                f"{depth_axis} alone, so it is dequantized when it is loaded."
            )
            return Decision.create_rejected(node.id, _RULE, reason, matrix.id)
        is_transpose = matrix.op == _TRANSPOSE
        key = matrix.inputs[0] if is_transpose else matrix.id, is_gather != is_transpose
        if key not in self._operands:
            self._operands[key] = self._add_operands(matrix, form, is_transposed=not is_gather)
        fields = form.bit_count, depth, block_size, form.dtype
        op = PackedGather(*fields, node.type.dtype, gather.fills_zeros) if gather else PackedMatMul(*fields)
        NodeFactory(self._matcher.rewriter, node).replace_root(op, x, *self._operands[key])
        byte_count = sum(dims.estimate_size(operand.type.byte_count) for operand in self._operands[key])
        reason = (
            f"Its kernel dequantizes {form.bit_count}-bit weights, in blocks of {block_size}. With their scales they "
            f"take {byte_count:,} bytes, not {dims.estimate_size(matrix.type.byte_count):,}."
        )
        return Decision.create_accepted(node.id, _RULE, reason, self._operands[key][0].id)

    def _add_operands(self, matrix: Node, form: QuantizedForm, is_transposed: bool) -> list[Node]:
        def orient_weight(weight: Weight) -> Weight:
            return apply_to_weight(_TRANSPOSE, weight) if is_transposed else weight

        def get_weight(parameter: BlockedParameter | None, default: float) -> Weight:
            return (
                orient_weight(parameter.weight)
                if parameter
                else Weight.from_array(np.full((1, 1), default, np.float32))
            )

        levels = self._matcher.get_weight(form.levels)
        assert levels is not None
        levels = orient_weight(levels)
        offset = 2 ** (form.bit_count - 1) if levels.type.dtype == "i8" else 0
        row_count, depth = levels.type.shape
        words_type = TensorType("u32", (row_count, dims.ceil_divide(depth * form.bit_count, WORD_BIT_COUNT)))
        words = Weight.from_sources(words_type, partial(_pack_unsigned_levels, form.bit_count, offset), levels)
        weights = {
            "packed": words,
            "scales": get_weight(form.scale, 1),
            "zero_points": _shift_zero_points(get_weight(form.zero_point, 0), offset),
        }
        record = form.build_record()
        record["packed_shape"] = list(map(dims.estimate_size, levels.type.shape))
        if offset:
            record["zero_point"] = f"{offset} more than {record['zero_point']}" if form.zero_point else str(offset)
        rewriter, operands = self._matcher.rewriter, []
        for role, weight in weights.items():
            constraint = LayoutConstraint(self._format) if weight.type.shape[0] != 1 or role == "packed" else None
            operand = matrix.copy_with(
                id=rewriter.generate_id(f"{matrix.id}.{role}"),
                op=Constant(weight),
                inputs=(),
                types=(weight.type,),
                tensor_names=(),
                layout_constraint=constraint,
                quantization=record if role == "packed" else None,
            )
            rewriter.add_nodes(operand)
            operands.append(operand)
        return operands
