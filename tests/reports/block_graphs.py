"""Node records of graphs with repeated blocks. They have no names, scopes or shapes, as from another engine."""

import random

from stridescope.document import NodeRecord

CATEGORIES = {
    "Input": "io", "Output": "io", "Conv": "convolution", "MatMul": "matrix", "Constant": "constant",
    "Softmax": "normalise", "LayerNorm": "normalise", "MaxPool": "pool", "Concat": "movement", "Transpose": "movement",
}  # fmt: skip


class RecordBuilder:
    def __init__(self):
        self.nodes = {}

    def add_node(self, op, *inputs, shape=None, **attributes):
        node_id = f"n{len(self.nodes)}"
        outputs = [] if op == "Output" else [{"name": node_id, "shape": shape, "dtype": "f32"}]
        self.nodes[node_id] = NodeRecord(
            id=node_id, name="", op=op, category=CATEGORIES.get(op, "elementwise"), origin=[], scope=[],
            inputs=list(inputs), ports=[], attributes=attributes, fused=[], runs_on=None, kernel=None, in_place=None,
            outputs=outputs, problem=None,
        )  # fmt: skip
        return node_id

    def add_layer(self, op, x, width=8, **attributes):
        return self.add_node(op, x, self.add_node("Constant", shape=[8, width]), **attributes)

    def add_attention(self, x, mask, memory=None, has_cache=False):
        normalized = self.add_node("LayerNorm", x)
        query = self.add_layer("MatMul", normalized)
        key, value = (self.add_layer("MatMul", memory or normalized) for _ in range(2))
        if has_cache:
            key, value = (self.add_node("Concat", self.add_node("Input"), new) for new in (key, value))
            for present in (key, value):
                self.add_node("Output", present)
        scores = self.add_node("Add", self.add_node("MatMul", query, self.add_node("Transpose", key)), mask)
        context = self.add_node("MatMul", self.add_node("Softmax", scores), value)
        return self.add_node("Add", x, self.add_layer("MatMul", context))

    def add_mlp(self, x, activation="Gelu", width=32):
        hidden = self.add_node(activation, self.add_layer("MatMul", self.add_node("LayerNorm", x), width))
        return self.add_node("Add", x, self.add_layer("MatMul", hidden))

    def add_stack(self, layer_count, memory=None, has_cache=False, mlp_options=None):
        x = self.add_layer("Gather", self.add_node("Input"))
        mask = self.add_node("Mul", self.add_node("Cast", self.add_node("Input")))
        for index in range(layer_count):
            x = self.add_attention(x, mask, has_cache=has_cache)
            if memory:
                x = self.add_attention(x, mask, memory)
            x = self.add_mlp(x, **(mlp_options or {}).get(index, {}))
        return self.add_node("LayerNorm", x)


def build_transformer(layer_count, **options):
    builder = RecordBuilder()
    builder.add_node("Output", builder.add_layer("MatMul", builder.add_stack(layer_count, **options)))
    return builder.nodes


def build_encoder_decoder(encoder_count, decoder_count):
    builder = RecordBuilder()
    builder.add_node("Output", builder.add_stack(decoder_count, memory=builder.add_stack(encoder_count)))
    return builder.nodes


def build_resnet(stage_sizes):
    builder = RecordBuilder()
    x = builder.add_node("MaxPool", builder.add_layer("Conv", builder.add_node("Input")))
    for stage_size in stage_sizes:
        for index in range(stage_size):
            y = x
            for _ in range(2):
                y = builder.add_node("Relu", builder.add_layer("Conv", y))
            y = builder.add_layer("Conv", y)
            shortcut = x if index else builder.add_layer("Conv", x, strides="[2, 2]")
            x = builder.add_node("Relu", builder.add_node("Add", y, shortcut))
    builder.add_node("Output", builder.add_layer("MatMul", x))
    return builder.nodes


def build_detector(head_count):
    builder = RecordBuilder()
    x, heads = builder.add_node("Input"), []
    for index in range(head_count):
        x = builder.add_node(f"Backbone{index}", x)
        branches = [builder.add_layer("Conv", builder.add_node("Relu", builder.add_layer("Conv", x))) for _ in range(2)]
        heads.append(builder.add_node("Transpose", builder.add_node("Concat", *branches)))
    builder.add_node("Output", builder.add_node("Concat", *heads))
    return builder.nodes


def build_irregular_graph(node_count, op_count, seed=0):
    """Return a random graph. Its ops are all different if `op_count` is None."""
    builder, rng = RecordBuilder(), random.Random(seed)
    values = [builder.add_node("Input")]
    for index in range(node_count):
        op = f"Op{index}" if op_count is None else ["Conv", "Add", "Relu", "Concat"][rng.randrange(op_count)]
        values.append(builder.add_node(op, *rng.choices(values[-4:], k=rng.randint(1, 2))))
    for value in values[-2:]:
        builder.add_node("Output", value)
    return builder.nodes


def shuffle_execution_order(nodes, seed=0):
    rng, keys = random.Random(seed), {}
    for node in nodes.values():
        keys[node["id"]] = max((keys[input_id] for input_id in node["inputs"]), default=0) + rng.random()
    return {node_id: nodes[node_id] for node_id in sorted(keys, key=keys.get)}
