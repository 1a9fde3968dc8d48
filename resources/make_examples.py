"""Write the bundled example models: `python resources/make_examples.py`. Weights are random, with a fixed seed."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from stridescope_resources import EXAMPLES


class ExampleBuilder:
    """Names nodes as PyTorch's exporter does, so that the window can group them."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.name_counts: Counter[str] = Counter()

    def make_unique_name(self, stem: str) -> str:
        self.name_counts[stem] += 1
        return stem if self.name_counts[stem] == 1 else f"{stem}_{self.name_counts[stem] - 1}"

    def add_node(self, scope: str, op: str, *inputs: str, **attributes: Any) -> str:
        name = self.make_unique_name(f"{scope}/{op}")
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def add_split(self, scope: str, x: str, axis: int, *parts: str) -> list[str]:
        outputs = [f"{scope}/{part}" for part in parts]
        self.nodes.append(helper.make_node("Split", [x], outputs, f"{scope}/Split", axis=axis, num_outputs=len(parts)))
        return outputs

    def add_constant(self, scope: str, role: str, value: np.ndarray) -> str:
        name = self.make_unique_name(f"{scope[1:].replace('/', '.')}.{role}")
        self.weights.append(numpy_helper.from_array(value, name))
        return name

    def add_weight(self, scope: str, role: str, shape: list[int], mean: float = 0, stddev: float = 0.05) -> str:
        return self.add_constant(scope, role, self.random.normal(mean, stddev, shape).astype(np.float32))

    def add_conv(self, scope: str, x: str, in_channels: int, out_channels: int, size: int, stride: int = 1) -> str:
        weight = self.add_weight(
            scope, "weight", [out_channels, in_channels, size, size], stddev=math.sqrt(2 / in_channels) / size
        )
        bias = self.add_weight(scope, "bias", [out_channels])
        return self.add_node(scope, "Conv", x, weight, bias, pads=[size // 2] * 4, strides=[stride] * 2)

    def add_conv_silu(self, scope: str, x: str, in_channels: int, out_channels: int, size: int) -> str:
        y = self.add_conv(scope, x, in_channels, out_channels, size)
        return self.add_node(scope, "Mul", y, self.add_node(scope, "Sigmoid", y))

    def add_conv_norm(self, scope: str, x: str, in_channels: int, out_channels: int, stride: int = 1) -> str:
        y = self.add_conv(scope, x, in_channels, out_channels, 3, stride)
        roles = (("scale", 1), ("shift", 0), ("mean", 0), ("variance", 1))
        return self.add_node(
            scope,
            "BatchNormalization",
            y,
            *(self.add_weight(scope, role, [out_channels], mean) for role, mean in roles),
        )

    def add_linear(self, scope: str, x: str, in_channels: int, out_channels: int) -> str:
        y = self.add_node(
            scope, "MatMul", x, self.add_weight(scope, "weight", [in_channels, out_channels], stddev=in_channels**-0.5)
        )
        return self.add_node(scope, "Add", y, self.add_weight(scope, "bias", [out_channels]))

    def add_reshape(self, scope: str, x: str, *shape: int) -> str:
        return self.add_node(scope, "Reshape", x, self.add_constant(scope, "shape", np.array(shape, np.int64)))

    def save_model(self, path: Path, graph_input: tuple[str, list[Any]], graph_output: tuple[str, list[Any]]) -> None:
        self.nodes[-1].output[0] = graph_output[0]
        inputs, outputs = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
            for name, shape in (graph_input, graph_output)
        )
        graph = helper.make_graph(self.nodes, path.stem, inputs, outputs, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, path)


def write_detector_block(path: Path) -> None:
    builder = ExampleBuilder()
    shortcut, branch = builder.add_split(
        "/c2f", builder.add_conv_silu("/c2f/enter", "features", 16, 32, 1), 1, "kept", "worked"
    )
    y = builder.add_conv_silu("/c2f/bottleneck/first", branch, 16, 16, 3)
    y = builder.add_node(
        "/c2f/bottleneck", "Add", branch, builder.add_conv_silu("/c2f/bottleneck/second", y, 16, 16, 3)
    )
    y = builder.add_conv_silu("/c2f/leave", builder.add_node("/c2f", "Concat", shortcut, branch, y, axis=1), 48, 32, 1)
    boxes = builder.add_conv("/head/boxes", y, 32, 4, 1)
    scores = builder.add_node("/head/scores", "Sigmoid", builder.add_conv("/head/scores", y, 32, 8, 1))
    builder.add_reshape("/head", builder.add_node("/head", "Concat", boxes, scores, axis=1), 1, 12, -1)
    builder.save_model(path, ("features", [1, 16, 40, 40]), ("detections", [1, 12, 1600]))


def write_attention(path: Path) -> None:
    builder, width, heads = ExampleBuilder(), 64, 4
    gain, shift = builder.add_weight("/norm", "weight", [width], mean=1), builder.add_weight("/norm", "bias", [width])
    fused = builder.add_linear(
        "/attn/qkv", builder.add_node("/norm", "LayerNormalization", "tokens", gain, shift), width, 3 * width
    )
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    query, key, value = (
        builder.add_node(
            "/attn", "Transpose", builder.add_reshape("/attn", part, 0, 0, heads, width // heads), perm=order
        )
        for part, order in zip(builder.add_split("/attn", fused, 2, "query", "key", "value"), orders, strict=True)
    )
    scale = builder.add_constant("/attn", "scale", np.array((width // heads) ** -0.5, np.float32))
    scores = builder.add_node("/attn", "Mul", builder.add_node("/attn", "MatMul", query, key), scale)
    y = builder.add_node("/attn", "MatMul", builder.add_node("/attn", "Softmax", scores, axis=-1), value)
    y = builder.add_reshape("/attn", builder.add_node("/attn", "Transpose", y, perm=orders[0]), 0, 0, width)
    builder.add_node("/residual", "Add", "tokens", builder.add_linear("/attn/proj", y, width, width))
    shape = ["batch", "sequence", width]
    builder.save_model(path, ("tokens", shape), ("attended", shape))


def write_small_cnn(path: Path) -> None:
    builder = ExampleBuilder()
    x = builder.add_node("/stem", "Relu", builder.add_conv_norm("/stem", "image", 3, 16))
    x = builder.add_node("/stem", "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = builder.add_node("/block/first", "Relu", builder.add_conv_norm("/block/first", x, 16, 16))
    x = builder.add_node(
        "/block", "Relu", builder.add_node("/block", "Add", x, builder.add_conv_norm("/block/second", y, 16, 16))
    )
    x = builder.add_node("/down", "Relu", builder.add_conv_norm("/down", x, 16, 32, stride=2))
    x = builder.add_node("/classifier", "Flatten", builder.add_node("/classifier", "GlobalAveragePool", x))
    builder.add_node("/classifier", "Softmax", builder.add_linear("/classifier", x, 32, 10), axis=-1)
    builder.save_model(path, ("image", [1, 3, 64, 64]), ("probabilities", [1, 10]))


if __name__ == "__main__":
    for write_model, example in zip((write_detector_block, write_attention, write_small_cnn), EXAMPLES, strict=True):
        write_model(example.path)
