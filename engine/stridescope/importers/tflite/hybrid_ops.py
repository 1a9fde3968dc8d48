"""Detection of dynamic-range quantization, where LiteRT's results are not those of the file's arithmetic."""

from stridescope.importers.tflite.ops import TfliteOp
from stridescope.ir.graph import Graph, Node


def find_hybrid_node(graph: Graph) -> Node | None:
    """Return a node, in `graph` or its bodies, that multiplies float activations by quantized weights."""
    for node in graph:
        if not isinstance(op := node.op, TfliteOp):
            continue
        is_product = op.category in ("convolution", "matrix") or op.name.endswith("LSTM")
        tensors = list(filter(None, op.input_tensors)) if is_product else []
        if any(x.quantization for x in tensors) and any(x.element_type == "FLOAT32" for x in tensors):
            return node
        if nested_node := next(filter(None, map(find_hybrid_node, op.bodies.values())), None):
            return nested_node
    return None
