"""The kernels of the CPU plugin whose results differ from the source model's by design."""

from collections.abc import Collection
from functools import cache

import numpy as np

from stridescope.backends.graph import EngineGraph
from stridescope.backends.openvino.config import PRECISION_HINT, get_core
from stridescope.backends.openvino.errors import translate_errors
from stridescope.backends.openvino.runner import import_openvino

_SATURATION = (
    "On this CPU, OpenVINO's 8-bit products saturate their 16-bit intermediate sums; "
    "weights that are quantized to 7 bits avoid that."
)
_CACHE_QUANTIZATION = "OpenVINO stores the key-value cache as {}, unless KVCacheQuantization is disabled."
_DYNAMIC_QUANTIZATION = "OpenVINO may quantize the activations here, unless DynamicQuantization is disabled."
_COMPRESSED_DTYPES = ("u8", "i8", "u4", "i4")
_CHANNEL_COUNT = 16


@cache
def measure_saturation() -> bool:
    """Return whether a convolution of the largest u8 activations with the largest i8 weights is wrong.

    It is on x86 without VNNI.
    """
    openvino = import_openvino()
    ops, shape = openvino.opset13, (1, _CHANNEL_COUNT, 2, 2)
    parameter = ops.parameter(shape, np.uint8)
    weights = ops.constant(np.full((_CHANNEL_COUNT, _CHANNEL_COUNT, 1, 1), 127, np.int8))
    # A dequantization of each operand selects the integer kernel.
    x, w = (ops.multiply(ops.convert(operand, np.float32), np.float32(0.5)) for operand in (parameter, weights))
    x = ops.fake_quantize(x, *map(np.float32, (0, 127.5, 0, 127.5)), 256)
    model = openvino.Model(ops.convolution(x, w, (1, 1), (0, 0), (0, 0), (1, 1)), [parameter])
    with translate_errors("run an 8-bit convolution"):
        result = get_core().compile_model(model, "CPU", {PRECISION_HINT: "f32"})(np.full(shape, 255, np.uint8))[0]
    return not np.allclose(result, _CHANNEL_COUNT * 255 * 127 / 4)


def mark_known_limitations(graph: EngineGraph, disabled_passes: Collection[str]) -> None:
    """Set the `known_limitation` of each such node, and add a notice for those that certainly apply."""
    dtypes = {tensor.name: tensor.dtype for node in graph.nodes for tensor in node.outputs}
    for node in (node for node in graph.nodes if node.category in ("convolution", "matrix")):
        if (cache_dtype := node.attributes.get("kv_cache_precision")) in _COMPRESSED_DTYPES:
            # The attribute is also set where the cache is an ordinary input.
            node.known_limitation = _CACHE_QUANTIZATION.format(cache_dtype) if len(node.outputs) > 1 else None
        elif node.attributes.get("runtimePrecision") in ("u8", "i8"):
            node.known_limitation = _SATURATION if measure_saturation() else None
        elif node.op == "FullyConnected" and dtypes[node.inputs[1]] in _COMPRESSED_DTYPES:
            node.known_limitation = None if "DynamicQuantization" in disabled_passes else _DYNAMIC_QUANTIZATION
    limitations = dict.fromkeys(node.known_limitation for node in graph.nodes)
    graph.notices += [text for text in limitations if text and text != _DYNAMIC_QUANTIZATION]
