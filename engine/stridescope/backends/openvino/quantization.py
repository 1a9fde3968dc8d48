"""FakeQuantize operations, whose float results the plugins store as 8-bit levels."""

from typing import Any, NamedTuple

import numpy as np

from stridescope.ir.types import Array

LEVEL_DTYPES = ("u8", "i8")


class Quantizer(NamedTuple):
    output_low: Array
    output_high: Array
    level_count: int

    @property
    def step(self) -> Array:
        return (self.output_high - self.output_low) / (self.level_count - 1)

    def dequantize_levels(self, levels: Array) -> Array:
        """Return the float values of u8 or i8 `levels`. Signed levels are centered on 0."""
        indices = levels.astype(np.float32) + (self.level_count // 2 if levels.dtype.kind == "i" else 0)
        return indices * self.step + self.output_low


def read_quantizers(ordered_nodes: list[Any]) -> dict[str, Quantizer]:
    """Return the quantizer of each float tensor that has one with a constant range, by each name of the tensor."""
    quantizers: dict[str, Quantizer] = {}
    for node in ordered_nodes:
        if quantizer := _read_quantizer(node, 3) or _read_dequantizer(node):
            quantizers |= dict.fromkeys(node.output(0).get_names(), quantizer)
    return quantizers


def _read_quantizer(node: Any, low_index: int) -> Quantizer | None:
    """A FakeQuantize has its input range at `low_index` 1, and its output range at 3."""
    if node.get_type_name() != "FakeQuantize":
        return None
    low, high = (_read_constant(node.input_value(index).get_node()) for index in (low_index, low_index + 1))
    return None if low is None or high is None else Quantizer(low, high, node.get_attributes()["levels"])


def _read_dequantizer(node: Any) -> Quantizer | None:
    """QuantizeLinear and DequantizeLinear become a FakeQuantize, Converts, a Subtract and the Multiply `node`."""
    if node.get_type_name() != "Multiply":
        return None
    producer = node.input_value(0).get_node()
    while producer.get_type_name() in ("Subtract", "Convert"):
        producer = producer.input_value(0).get_node()
    quantizer = _read_quantizer(producer, 1)
    if quantizer is None or (scale := _read_constant(node.input_value(1).get_node())) is None:
        return None
    return quantizer if scale.size == 1 and np.allclose(scale, quantizer.step, rtol=1e-4, atol=0) else None


def _read_constant(node: Any) -> Array | None:
    """An IR with f16 weights has a Convert after each constant."""
    if node.get_type_name() == "Convert":
        node = node.input_value(0).get_node()
    return node.get_data(dtype=np.float32, copy=True) if node.get_type_name() == "Constant" else None
