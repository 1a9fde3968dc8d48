"""Predicates that map a node to the corresponding primitive of OpenVINO's GPU plugin."""

from stridescope.ir.graph import Graph, Node
from stridescope.ops.base import Constant, Input
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Crop, Movement
from stridescope.ops.products import MatMul
from stridescope.ops.rows import Normalize
from stridescope.rules.sites import RuleContext


def is_gemm(graph: Graph, node: Node) -> bool:
    return isinstance(node.op, MatMul) and not is_fully_connected(graph, node)


def is_fully_connected(graph: Graph, node: Node) -> bool:
    return isinstance(node.op, MatMul) and isinstance(graph[node.inputs[1]].op, Constant)


def is_mvn(node: Node) -> bool:
    """RMS normalization is a separate primitive in the plugin."""
    return isinstance(node.op, Normalize) and node.op.centres


def is_select(node: Node) -> bool:
    """Ops such as Elu also lower to a final `where`, but to more steps than there are source nodes."""
    formula = node.epilogue or (node.op.formula if isinstance(node.op, Elementwise) else None)
    return formula is not None and formula.steps[-1].function == "where" and len(formula.steps) <= len(node.origin)


def is_strided_slice(context: RuleContext, node: Node) -> bool:
    """The plugin lowers a slice to a crop only if its steps are 1 and the whole model is static."""
    if not isinstance(node.op, Crop):
        return False
    is_dynamic_slice = node.op.source == "slice" and (context.has_dynamic_shapes or not node.op.is_static)
    return is_dynamic_slice or any(step != 1 for step in node.op.steps)


def is_crop(context: RuleContext, node: Node) -> bool:
    return isinstance(node.op, Crop) and not is_strided_slice(context, node)


def is_optimized_out(node: Node) -> bool:
    """Return whether `node` is a data movement that is already planned in place, in all runs or in some."""
    return isinstance(node.op, Movement) and node.in_place is not None and node.in_place.planned != "no"


def is_in_shape_subgraph(node: Node) -> bool:
    return node.type.values is not None and not isinstance(node.op, Constant | Input)


def get_static_padded_axes(node: Node) -> frozenset[int]:
    """Return the axes that have padding amounts at build time, when a masked axis still reads as unpadded."""
    layout = node.assigned_layout
    halo_axes = {axis for axis in range(layout.rank) if layout.halo_lower[axis] or layout.halo_upper[axis]}
    return frozenset(halo_axes) if layout.dynamic_padding_axes else layout.padded_axes
