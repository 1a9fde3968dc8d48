"""Graphs and devices for the tests of driver limits."""

from dataclasses import replace

import numpy as np

from stridescope import Builder
from stridescope.ops.lines import GATE_COUNTS, Recurrent
from support import get_device


def create_device(kind=None, **target_changes):
    device = get_device(kind)
    return replace(device, target=replace(device.target, **target_changes))


def create_weights(*shape):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) / 16).astype(np.float32)


def build_matmul_graph():
    builder = Builder()
    return builder.graph(y=builder.matmul(builder.input("x", [70, 96]), create_weights(96, 80), name="product"))


def build_tiled_graph():
    """Each kernel that shares local memory within a work-group, except the recurrent one."""
    builder = Builder()
    image, rows = builder.input("image", [1, 24, 19, 18], format="byxf"), builder.input("rows", [2, 37, 250])
    return builder.graph(
        conv=builder.conv(image, create_weights(40, 24, 3, 3), pad=1, activation="relu"),
        depthwise=builder.conv(image, create_weights(24, 1, 1, 3, 3), pad=1),
        product=builder.matmul(rows, create_weights(250, 70)),
        single_row=builder.matmul(builder.input("row", [1, 300]), create_weights(300, 50)),
        attention=builder.attention(rows, builder.permute(rows, (0, 2, 1)), rows, scale=0.001),
        softmax=builder.softmax(builder.input("logits", [2, 3001]), [1]),
    )


def build_recurrent_graph(cell):
    builder, hidden_size = Builder(), 8
    gate_size, is_lstm = GATE_COUNTS[cell] * hidden_size, cell == "LSTM"
    activations = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}[cell]
    operands = (
        builder.input("gates", [3, 2, gate_size]),
        create_weights(hidden_size, gate_size),
        create_weights(2, hidden_size * (1 + is_lstm)),
        builder.input("lengths", [2], "i32"),
        create_weights(hidden_size * (3 if is_lstm else 1)),
    )
    return builder.graph(y=builder.add(Recurrent(cell, activations), *operands, name="cell"))
