"""Selects the convolutions that are faster with the Winograd algorithm."""

from stridescope.codegen.kernel import estimate_tile_size
from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.layout import Layout
from stridescope.ir.types import TensorType
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.summation import MAX_SEQUENTIAL_PRODUCTS, is_long_dot_product
from stridescope.ops.windows import Conv
from stridescope.ops.winograd import PATCH_SIZE, TILE_SIZE, WinogradConv, transform_filters
from stridescope.passes.base import PassConfig, PassResult

_MIN_TILE_COUNT = 25
_MIN_CHANNEL_COUNT = 16


def use_winograd(graph: Graph, config: PassConfig) -> PassResult:
    """On a CPU, transforms the weights of 3x3 convolutions so that they need 4/9 of the multiplications."""
    if config.policy != "best" or config.target.kind != "cpu":
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    for node in rewriter:
        op = node.op
        if not isinstance(op, Conv) or (op.window, op.strides, op.dilations) != ((3, 3), (1, 1), (1, 1)):
            continue
        x, filters = map(graph.__getitem__, node.inputs[:2])
        dtypes = {x.type.dtype, filters.type.dtype, node.type.dtype}
        if not isinstance(filters.op, Constant) or filters.type.rank != 4 or not dtypes <= {"f32", "f16"}:
            continue
        if "winograd" not in (forced_kernel := config.get_forced_values("kernel").get(node.id, "winograd")):
            decisions.append(Decision.create_rejected(node.id, "override", f"An override requires {forced_kernel}."))
            continue
        if rejection := config.check_overrides("use-winograd", node.id):
            decisions.append(rejection)
            continue
        if reason := _get_rejection_reason(node, x):
            decisions.append(Decision.create_rejected(node.id, "winograd", reason))
            continue
        # Rounded to f16, the transformed weights would no longer cancel.
        weight_type = TensorType("f32", (*filters.type.shape[:2], PATCH_SIZE, PATCH_SIZE))
        weights = filters.copy_with(
            id=rewriter.generate_id(f"{filters.id}.winograd"),
            op=Constant(Weight.from_sources(weight_type, transform_filters, filters.op.weight)),
            types=(weight_type,),
            layout=Layout.create_dense(weight_type.shape),
        )
        winograd_conv = WinogradConv(op.window, op.strides, op.dilations, op.lower, op.upper)
        rewriter.add_nodes(weights, node.copy_with(op=winograd_conv, inputs=(x.id, weights.id, *node.inputs[1:])))
        decisions.append(
            Decision.create_accepted(node.id, "winograd", "Each 2x2 tile takes 16 multiplications, not 36.", weights.id)
        )
    return rewriter.build_graph(), decisions


def _get_rejection_reason(node: Node, x: Node) -> str | None:
    batch, output_channels, *sizes = node.type.shape
    tile_count = estimate_tile_size(batch * dims.product(dims.ceil_divide(size, TILE_SIZE) for size in sizes))
    if min(estimate_tile_size(output_channels), estimate_tile_size(x.type.shape[1])) < _MIN_CHANNEL_COUNT:
        return f"With fewer than {_MIN_CHANNEL_COUNT} channels, the transforms would cost more than they save."
    if is_long_dot_product(x.type.shape[1]):
        return f"It sums at most {MAX_SEQUENTIAL_PRODUCTS} channels accurately, not {x.type.shape[1]}."
    if x.assigned_layout.inner_axis != 1 or node.assigned_layout.inner_axis != 1:
        return "The transforms need the channels innermost."
    if tile_count < _MIN_TILE_COUNT or min(map(estimate_tile_size, sizes)) < TILE_SIZE:
        return f"Only {tile_count} tiles would share weights that are 16/9 times as large."
    return None
