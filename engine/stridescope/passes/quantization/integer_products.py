"""Rewrites a convolution, matmul or average of dequantized tensors as an op on their levels, and a scale."""

import math
from collections.abc import Sequence

import numpy as np

from stridescope.ir import dims
from stridescope.ir.decisions import Decision, RuleViolation
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.op import Op
from stridescope.ir.types import DTYPES, Array
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.quantized import IntegerAveragePool, IntegerConv, IntegerMatMul
from stridescope.ops.rows import Reduce, Softmax
from stridescope.ops.windows import Conv, Pool
from stridescope.passes.node_factory import NodeFactory
from stridescope.passes.quantization.matcher import QuantizationMatcher, QuantizedForm
from stridescope.passes.quantization.parameters import BlockedParameter, convert_zero_points, format_parameter

_MAX_POOL_TAPS = 256
"""A larger window is faster as a reduction, which splits it among work-items."""
_MAX_TERM_COUNT = (2**31 - 1) // 255**2
"""The number of products of 8-bit differences whose sum always fits in i32."""
_MAX_SCORE_STEPS = 3
"""The element-wise ops, such as a scale and a mask, between attention's first matmul and its softmax."""


def find_integer_violation(
    matcher: QuantizationMatcher, node: Node, lhs: QuantizedForm | None, rhs: QuantizedForm | None
) -> RuleViolation | None:
    """Return why the convolution or matmul `node` must be computed in floating point, or None."""
    if not (lhs and rhs):
        operand_id = node.inputs[bool(lhs)]
        reason = f"Its operand {operand_id} is not a dequantized 8-bit tensor, so it computes in floating point."
        return RuleViolation("operand-not-quantized", reason, (operand_id,))
    weights_shape = rhs.levels.type.shape
    if isinstance(node.op, Conv):
        _, output_count, depth = node.op.get_channel_counts(weights_shape)
        term_count = depth * math.prod(node.op.window)
        lhs_axes = (1,) if (output_count, depth) == (1, 1) else ()
        rhs_axes = tuple(range(len(weights_shape) - len(node.op.window) - 1))
    else:
        term_count, lhs_axes, rhs_axes = weights_shape[-2], (), (len(weights_shape) - 1,)
    for operand_id, form, axes in zip(node.inputs, (lhs, rhs), (lhs_axes, rhs_axes), strict=True):
        if not all(parameter.varies_only_along(*axes) for parameter in form.parameters):
            reason = f"The scale or zero point of {operand_id} is neither per tensor nor per output channel."
            return RuleViolation("scale-granularity", reason, (operand_id,))
        if any(parameter.values is None for parameter in form.parameters):
            return RuleViolation("scale-unreadable", f"The scale or zero point of {operand_id} cannot be read.")
        if convert_zero_points(_get_values(form.zero_point, 0), DTYPES[form.levels.type.dtype]) is None:
            reason = f"The zero point of {operand_id} is not a value of {form.levels.type.dtype}."
            return RuleViolation("zero-point-range", reason, (operand_id,))
    if not isinstance(term_count, int) or term_count > _MAX_TERM_COUNT:
        reason = f"It sums {term_count} products, and only a fixed count up to {_MAX_TERM_COUNT:,} always fits in i32."
        return RuleViolation("sum-range", reason)
    if softmax_id := _find_softmax(matcher.rewriter.source, node):
        reason = f"Its result reaches {softmax_id} unquantized, so it is left for the fused attention kernel."
        return None if matcher.get_weight(rhs.levels) else RuleViolation("attention-scores", reason, (softmax_id,))
    return None


def _find_softmax(graph: Graph, node: Node) -> str | None:
    for _ in range(_MAX_SCORE_STEPS + 1):
        if len(consumer_ids := graph.consumers[node.id]) != 1:
            return None
        node = graph[consumer_ids[0]]
        if not (isinstance(node.op, Elementwise) and node.op.function in ("add", "mul", "div")):
            break
    return node.id if isinstance(node.op, Softmax) else None


def _get_values(parameter: BlockedParameter | None, default: int) -> Array:
    return np.array(default) if parameter is None or parameter.values is None else parameter.values


def _align_to_result(values: Array, node: Node, weights_shape: dims.Shape | None = None) -> Array:
    """Reshape a parameter of the input, or of the weights of `weights_shape`, to broadcast to the result of `node`."""
    if values.size == 1 or (values == values.flat[0]).all():
        return np.asarray(values.flat[0])
    if not isinstance(node.op, Conv):
        return values.ravel()
    if weights_shape:
        channel_shape = tuple(map(dims.estimate_size, weights_shape[: -len(node.op.window) - 1]))
        values = np.broadcast_to(values.reshape(values.shape[: len(channel_shape)]), channel_shape)
    return values.reshape(-1, *[1] * len(node.op.window))


def rewrite_as_integer_product(rewriter: GraphRewriter, node: Node, lhs: QuantizedForm, rhs: QuantizedForm) -> Decision:
    factory, zero_points, descriptions = NodeFactory(rewriter, node), [], []
    combined_scale = np.ones((), np.float32)
    for form, weights_shape in ((lhs, None), (rhs, rhs.levels.type.shape)):
        dtype = form.levels.type.dtype
        zero_point = _align_to_result(_get_values(form.zero_point, 0), node, weights_shape)
        scale = _align_to_result(_get_values(form.scale, 1), node, weights_shape)
        zero_points.append(factory.add_constant(zero_point.astype(DTYPES[dtype])))
        combined_scale = np.asarray(combined_scale * scale.astype(np.float32))
        descriptions.append(f"{dtype} (scale {format_parameter(scale)}, zero point {format_parameter(zero_point)})")
    op, operands = node.op, (lhs.levels, rhs.levels, *zero_points)
    integer_op = (
        IntegerConv(op.window, op.strides, op.dilations, op.lower, op.upper)
        if isinstance(op, Conv)
        else IntegerMatMul()
    )
    result_id = _replace_with_scaled_op(factory, integer_op, operands, combined_scale)
    reason = f"It multiplies {descriptions[0]} by {descriptions[1]} exactly in i32, and {result_id} scales the sums."
    return Decision.create_accepted(node.id, "integer-product", reason, result_id)


def match_average_pool(node: Node, source_shape: dims.Shape) -> IntegerAveragePool | None:
    """Return the op that averages 8-bit levels as `node` averages floats, if its window is small."""
    op, spatial_shape = node.op, source_shape[2:]
    if (
        op == Reduce(tuple(range(2, len(source_shape))), "mean")
        and len(spatial_shape) > 1
        and dims.is_static(spatial_shape)
    ):
        ones, zeros = (1,) * len(spatial_shape), (0,) * len(spatial_shape)
        op = Pool(tuple(map(dims.estimate_size, spatial_shape)), ones, ones, zeros, zeros, "average")
    is_supported = isinstance(op, Pool) and op.kind == "average" and 0 < math.prod(op.window) <= _MAX_POOL_TAPS
    return IntegerAveragePool(**vars(op)) if is_supported else None


def rewrite_as_integer_pool(rewriter: GraphRewriter, node: Node, op: Op, form: QuantizedForm) -> Decision:
    factory, dtype = NodeFactory(rewriter, node), form.levels.type.dtype
    zero_point, scale = (
        np.asarray(x.flat[0], np.float32) for x in (_get_values(form.zero_point, 0), _get_values(form.scale, 1))
    )
    result_id = _replace_with_scaled_op(factory, op, (form.levels, factory.add_constant(zero_point)), scale)
    reason = f"It averages the {dtype} levels of {form.levels.id}, and {result_id} scales the result."
    return Decision.create_accepted(node.id, "integer-pool", reason, result_id)


def _replace_with_scaled_op(factory: NodeFactory, op: Op, operands: Sequence[Node], scale: Array) -> str:
    """Give the root's id to `op`, and its value to a node that scales the result. Return that node's id."""
    rewriter, root = factory.rewriter, factory.root
    unscaled = root.copy_with(
        op=op,
        inputs=tuple(operand.id for operand in operands),
        types=(op.infer_type(*(operand.type for operand in operands)),),
        tensor_names=(),
        layout_constraint=None,
    )
    result_id = rewriter.generate_id(f"{root.id}.scaled")
    rewriter.bypass_node(root, result_id)
    rewriter.add_nodes(unscaled)
    scaled = factory.add_call("mul", factory.add_cast(unscaled, "f32"), factory.add_constant(scale))
    result = factory.add_cast(scaled, root.type.dtype)
    rewriter.add_nodes(root.copy_with(id=result_id, op=result.op, inputs=result.inputs))
    return result_id
