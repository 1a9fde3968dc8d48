"""Small graphs in QDQ form. With scales that are powers of two, many values are ties, and none is rounded in f32."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class QdqBuilder:
    def __init__(self, scale_factor=1.0):
        """Every scale is a power of two times `scale_factor`."""
        self._scale_factor, self._rng = scale_factor, np.random.default_rng(0)
        self._nodes, self._initializers, self._declarations, self.inputs = [], [], [], {}

    def add_input(self, *shape):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (self._rng.integers(-64, 65, shape) / 32).astype(np.float32)
        self._declarations.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def add_constant(self, array):
        self._initializers.append(numpy_helper.from_array(np.asarray(array), f"c{len(self._initializers)}"))
        return self._initializers[-1].name

    def add_op(self, op, *inputs, name=None, **attributes):
        name = name or f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def add_quantizers(self, x, exponent=-4, zero_point=np.uint8(120), name=None):  # noqa: B008
        """Add a QuantizeLinear, whose output is `name`, and a DequantizeLinear."""
        parameters = self.add_constant(np.float32(2.0**exponent * self._scale_factor)), self.add_constant(zero_point)
        return self.add_op("DequantizeLinear", self.add_op("QuantizeLinear", x, *parameters, name=name), *parameters)

    def add_weights(self, *shape, axis=0, dtype=np.int8):
        """Add dequantized weights with a scale for each index of `axis`."""
        center = 0 if dtype == np.int8 else 125
        levels = self.add_constant((self._rng.integers(-20, 21, shape) + center).astype(dtype))
        scales = self.add_constant((2.0 ** self._rng.integers(-7, -5, shape[axis]) * self._scale_factor).astype("f4"))
        return self.add_op(
            "DequantizeLinear", levels, scales, self.add_constant(np.full(shape[axis], center, dtype)), axis=axis
        )

    def add_conv(self, x, *weights_shape, name=None, dtype=np.int8, **attributes):
        bias = self.add_constant((self._rng.integers(-64, 64, weights_shape[0]) / 64).astype(np.float32))
        return self.add_op("Conv", x, self.add_weights(*weights_shape, dtype=dtype), bias, name=name, **attributes)

    def build_model(self, *outputs):
        declarations = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "qdq", self._declarations, declarations, self._initializers)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def build_qdq_network(scale_factor=1.0):
    """Return a model with each kind of quantized layer, its inputs, and the names of its 8-bit tensors."""
    builder, pads, names = QdqBuilder(scale_factor), [1] * 4, []

    def quantize(x, *parameters):
        names.append(f"q{len(names)}")
        return builder.add_quantizers(x, *parameters, name=names[-1])

    add_op, add_conv = builder.add_op, builder.add_conv
    x = quantize(builder.add_input(1, 3, 18, 20), -5)
    x = quantize(add_op("Relu", add_conv(x, 16, 3, 3, 3, name="first", pads=pads)), -5, np.uint8(7))
    x = quantize(add_op("MaxPool", x, kernel_shape=[3, 3], pads=pads), -5, np.uint8(7))
    y = quantize(add_conv(x, 16, 16, 3, 3, name="second", pads=pads, dtype=np.uint8), -2, np.int8(-9))
    y = quantize(add_conv(y, 16, 1, 3, 3, name="depthwise", pads=pads, group=16), -2)
    total = quantize(add_op("Add", x, y), -1)
    x = quantize(add_op("Concat", total, y, axis=1), -1)
    x = quantize(add_op("AveragePool", x, kernel_shape=[2, 3], pads=[0, 1, 0, 1], strides=[2, 2]), -1, np.uint8(101))
    x = quantize(add_op("GlobalAveragePool", x), -2)
    x = quantize(add_op("Flatten", x), -2)
    x = quantize(add_op("Gemm", x, builder.add_weights(10, 32), transB=1), -2)
    return builder.build_model(x), builder.inputs, names
