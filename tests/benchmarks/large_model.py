"""A transformer of any number of nodes, with tiny weights, so that only the node count costs time."""

from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TOKENS, HIDDEN, HEADS = 8, 32, 4
SHAPE = [1, TOKENS, HIDDEN]


class Transformer:
    def __init__(self):
        self.nodes, self.weights, self.op_counts, self.rng = [], [], Counter(), np.random.default_rng(0)

    def add_node(self, scope, op, *inputs, outputs=1, **attributes):
        self.op_counts[scope, op] += 1
        name = f"{scope}/{op}_{self.op_counts[scope, op]}"
        results = [f"{name}_output_{port}" for port in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, results, name, **attributes))
        return results if outputs > 1 else results[0]

    def add_constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def add_weight(self, shape, mean, std):
        return self.add_constant(self.rng.normal(mean, std, shape).astype(np.float32))

    def add_linear(self, scope, x, input_size, output_size):
        product = self.add_node(scope, "MatMul", x, self.add_weight([input_size, output_size], 0, input_size**-0.5))
        return self.add_node(scope, "Add", product, self.add_weight([output_size], 0, 0.02))

    def add_layer_norm(self, scope, x):
        return self.add_node(
            scope, "LayerNormalization", x, self.add_weight([HIDDEN], 1, 0.02), self.add_weight([HIDDEN], 0, 0.02)
        )

    def add_block(self, scope, x, mask, split_shape, merged_shape, scale):
        attn, mlp = f"{scope}/attn", f"{scope}/mlp"
        fused = self.add_linear(f"{attn}/qkv", self.add_layer_norm(f"{scope}/ln_1", x), HIDDEN, 3 * HIDDEN)
        parts = self.add_node(attn, "Split", fused, outputs=3, axis=2, num_outputs=3)
        q, k, v = (
            self.add_node(attn, "Transpose", self.add_node(attn, "Reshape", part, split_shape), perm=perm)
            for part, perm in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = self.add_node(
            attn, "Add", self.add_node(attn, "Mul", self.add_node(attn, "MatMul", q, k), scale), mask
        )
        y = self.add_node(attn, "MatMul", self.add_node(attn, "Softmax", scores, axis=-1), v)
        y = self.add_node(attn, "Reshape", self.add_node(attn, "Transpose", y, perm=[0, 2, 1, 3]), merged_shape)
        x = self.add_node(scope, "Add", x, self.add_linear(f"{attn}/proj", y, HIDDEN, HIDDEN))
        y = self.add_linear(f"{mlp}/fc_1", self.add_layer_norm(f"{scope}/ln_2", x), HIDDEN, 2 * HIDDEN)
        y = self.add_node(mlp, "Mul", y, self.add_node(mlp, "Sigmoid", y))
        return self.add_node(scope, "Add", x, self.add_linear(f"{mlp}/fc_2", y, 2 * HIDDEN, HIDDEN))


def write_transformer(path, node_count):
    """`node_count` is rounded up to complete blocks. One mask feeds them all, the worst case for graph layout."""
    transformer = Transformer()
    sizes = [
        transformer.add_constant(np.array(shape, np.int64)) for shape in ([1, TOKENS, HEADS, HIDDEN // HEADS], SHAPE)
    ]
    scale = transformer.add_constant(np.float32((HIDDEN // HEADS) ** -0.5))
    x, mask, layer = "x", transformer.add_node("/mask", "Tanh", "mask"), 0
    while len(transformer.nodes) < node_count:
        x, layer = transformer.add_block(f"/layers.{layer}", x, mask, *sizes, scale), layer + 1
    y = transformer.add_layer_norm("/ln_f", x)
    x, mask, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", SHAPE), ("mask", [1, 1, 1, TOKENS]), (y, SHAPE))
    )
    graph = helper.make_graph(transformer.nodes, path.stem, [x, mask], [y], transformer.weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), path)
    return path
