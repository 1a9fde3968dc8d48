"""How ONNX Runtime's integer kernels and tensors differ from those that a quantized model declares."""

from functools import cache

import numpy as np
import onnx

from stridescope.backends.engine import convert_to_signed
from stridescope.backends.graph import EngineGraph, EngineTensor
from stridescope.backends.onnxruntime.sessions import run_single_node
from stridescope.backends.source import SourceModel
from stridescope.ir.types import Array

_WEIGHT_INDICES = {
    "QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "ConvInteger": 1, "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1, "DynamicQuantizeMatMul": 1, "QAttention": 1,
}  # fmt: skip
_SATURATION = (
    "On this CPU, ONNX Runtime's u8 × i8 kernels saturate each sum of two products at 16 bits (measured). "
    "The session config entry session.x64quantprecision=1 avoids that, and so do weights quantized with reduce_range."
)


def restore_signedness(logical: Array, tensor: EngineTensor, source: SourceModel) -> Array:
    """Return the source's i8 values if QDQS8ToU8Transformer made `tensor` store them as u8, offset by 128."""
    if logical.dtype != np.uint8 or tensor.source_name not in source.producer_ids:
        return logical
    producer = source.nodes[source.producer_ids[tensor.source_name]]
    if producer["op"] != "QuantizeLinear" or len(producer["inputs"]) < 3:
        return logical
    zero_point = source.nodes[producer["inputs"][2]]["outputs"][0]
    return convert_to_signed(logical) if zero_point["dtype"] == "i8" else logical


@cache
def measure_saturation() -> bool:
    """Return whether the CPU provider's product of u8 and i8 matrices saturates, as it does on x86 without VNNI."""
    inputs = {"a": np.full((2, 4), 255, np.uint8), "b": np.full((4, 2), 127, np.int8)}
    product = run_single_node(onnx.helper.make_node("MatMulInteger", ["a", "b"], ["y"]), inputs)
    return product is not None and bool((product != 4 * 255 * 127).any())


def mark_saturating_kernels(graph: EngineGraph) -> None:
    """Set the `known_limitation` of each node that multiplies u8 by i8, and add a notice, if that saturates."""
    dtypes = {tensor.name: tensor.dtype for node in graph.nodes for tensor in node.outputs}
    nodes = [
        node
        for node in graph.nodes
        if (index := _WEIGHT_INDICES.get(node.op, len(node.inputs))) < len(node.inputs)
        and dtypes.get(node.inputs[index]) == "i8"
        and dtypes.get(node.inputs[0]) != "i8"
    ]
    if nodes and measure_saturation():
        graph.notices.append(_SATURATION)
        for node in nodes:
            node.known_limitation = _SATURATION
