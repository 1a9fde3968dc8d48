"""Seeded random graphs of data movement, convolution and element-wise ops, with some dynamic dims."""

import contextlib
import random

import numpy as np

from stridescope import Builder
from stridescope.errors import ShapeError
from stridescope.ir import dims
from stridescope.ir.symbol_bindings import SymbolBindings

FORMATS = ["bfyx", "byxf", "yxfb", "fbyx", "b_fs_yx_fsv4", "b_fs_yx_fsv16", "fs_b_yx_fsv32", "bs_fs_yx_bsv16_fsv16"]
RUNS = [{"n": 2, "h": 3}, {"n": 1, "h": 1}, {"n": 3, "h": 2}, {"n": 1, "h": 4}, {"n": 2, "h": 3}]


class RandomGraph:
    def __init__(self, seed, steps=10):
        self.random, self.builder = random.Random(seed), Builder()
        pick = self.random.choice
        self.constraint_probability = pick([0, 0, 0.3])
        self.shape = [pick([1, 2, "n", "n"]), pick([2, 4, 6, 16, 20]), pick([1, 3, "h", "h"]), pick([1, 2, 4])]
        x = self.builder.input("x", self.shape, **self.choose_placement(4))
        self.tensors = [x, self.builder.elementwise("neg", x)]
        generators = [
            self.add_crop,
            self.add_split,
            self.add_split,
            self.add_concat,
            self.add_concat,
            self.add_split_and_concat,
            self.add_reshape,
            self.add_reshape,
        ]
        generators += [
            self.toggle_unit_axis,
            self.add_permute,
            self.add_broadcast,
            self.add_conv,
            self.add_unary,
            self.add_binary,
            self.add_reorder,
        ]
        for _ in range(steps):
            with contextlib.suppress(ShapeError):
                results = pick(generators)(pick(self.tensors[-3:] if self.random.random() < 0.7 else self.tensors))
                self.tensors += [
                    tensor for tensor in results if SymbolBindings({"n": 3, "h": 4})(tensor.type.element_count) < 20_000
                ]
        consumed = {
            (source, port)
            for node in self.builder.graph()
            for source, port in zip(node.inputs, node.ports or [0] * 99, strict=False)
        }
        outputs = [
            tensor
            for tensor in self.tensors
            if (tensor.node, tensor.port) not in consumed or tensor is self.tensors[-1] or self.random.random() < 0.1
        ]
        outputs = [
            tensor if self.random.random() < 0.4 else self.builder.elementwise("abs", tensor) for tensor in outputs
        ]
        self.graph = self.builder.graph(**{f"y{index}": tensor for index, tensor in enumerate(outputs)})

    def list_input_shapes(self):
        runs = RUNS if any(isinstance(size, str) for size in self.shape) else RUNS[:1]
        return [{"x": tuple(run.get(size, size) for size in self.shape)} for run in runs]

    def choose_placement(self, rank):
        placement = {}
        if self.random.random() < self.constraint_probability and rank == 4:
            placement["format"] = self.random.choice(FORMATS)
        if self.random.random() < self.constraint_probability / 2:
            placement["lower"], placement["upper"] = (
                [self.random.choice([0, 0, 1, 2]) for _ in range(rank)] for _ in range(2)
            )
        return placement

    def choose_axis(self, x):
        return self.random.randrange(x.type.rank)

    def add_crop(self, x):
        starts, sizes, steps = [0] * x.type.rank, list(x.shape), [1] * x.type.rank
        for axis in {self.choose_axis(x), self.choose_axis(x)}:
            if isinstance(size := sizes[axis], int):
                steps[axis] = step = self.random.choice([1, 1, 1, 2, -1])
                starts[axis] = start = self.random.randrange(size)
                sizes[axis] = self.random.randint(1, len(range(size)[start::step]))
            else:
                starts[axis], sizes[axis] = size // 2, size - size // 2
        return [self.builder.crop(x, starts, sizes, steps, **self.choose_placement(x.type.rank))]

    def split_randomly(self, x, axis):
        size = x.shape[axis]
        return (
            self.builder.split(x, axis, [self.random.randint(1, size - 1), -1])
            if isinstance(size, int) and size > 1
            else [x]
        )

    def add_split(self, x):
        return self.split_randomly(x, self.choose_axis(x))

    def add_split_and_concat(self, x):
        axis = self.choose_axis(x)
        parts = self.split_randomly(self.add_unary(x)[0], axis)
        parts.insert(self.random.randint(0, len(parts)), self.add_unary(parts[-1])[0])
        return [parts[0], self.builder.concat(parts, axis)]

    def add_concat(self, x):
        axis = self.choose_axis(x)
        other_sizes = x.shape[:axis] + x.shape[axis + 1 :]
        compatible = [
            tensor
            for tensor in self.tensors
            if tensor.type.rank == x.type.rank and tensor.shape[:axis] + tensor.shape[axis + 1 :] == other_sizes
        ]
        parts = [x, *self.random.choices(compatible, k=self.random.randint(1, 2))]
        parts = [self.add_unary(part)[0] if self.random.random() < 0.5 else part for part in parts]
        return [self.builder.concat(parts, axis, **self.choose_placement(x.type.rank))]

    def add_reshape(self, x):
        axis = self.choose_axis(x)
        size = x.shape[axis]
        tail = x.shape[axis + 1 :]
        if isinstance(size, int) and x.type.rank < 6 and dims.is_static(tail) and self.random.random() < 0.5:
            factor = self.random.choice([divisor for divisor in range(1, size + 1) if size % divisor == 0])
            return [self.builder.reshape(x, [0] * axis + [factor, size // factor, *tail])]
        trailing_shape = tail[1:] if dims.is_static(tail[1:]) else ()
        return [
            self.builder.reshape(
                x, [0] * axis + [-1, *trailing_shape], **self.choose_placement(axis + 1 + len(trailing_shape))
            )
        ]

    def toggle_unit_axis(self, x):
        if 1 in x.shape and x.type.rank > 1:
            return [self.builder.squeeze(x, [self.random.choice([a for a, size in enumerate(x.shape) if size == 1])])]
        return [self.builder.unsqueeze(x, [self.random.randint(0, x.type.rank)])] if x.type.rank < 6 else []

    def add_permute(self, x):
        return [self.builder.permute(x, self.random.sample(range(x.type.rank), x.type.rank))]

    def add_broadcast(self, x):
        other = self.random.choice(self.tensors)
        if other.type.rank == x.type.rank and all(a in (1, b) for a, b in zip(x.shape, other.shape, strict=True)):
            return [self.builder.broadcast(x, self.builder.shape_of(other))]
        return [
            self.builder.broadcast(
                x, [self.random.choice([1, 3]) if size == 1 else 1 for size in x.shape], "bidirectional"
            )
        ]

    def add_conv(self, x):
        if x.type.rank not in (3, 4) or not isinstance(channels := x.shape[1], int) or channels > 64:
            return []
        size = self.random.choice([1, 3])
        shape = self.random.choice([(4, channels), (16, channels), (20, channels), (channels, 1, 1)]) + (size,) * (
            x.type.rank - 2
        )
        filters = np.random.default_rng(self.random.randrange(99)).standard_normal(shape, np.float32) / 4
        return [self.builder.conv(x, filters, pad=size // 2, **self.choose_placement(x.type.rank))]

    def add_unary(self, x):
        return [self.builder.elementwise("add", x, self.random.randint(1, 99), **self.choose_placement(x.type.rank))]

    def add_binary(self, x):
        return [
            self.builder.elementwise(
                "max", x, self.random.choice([tensor for tensor in self.tensors if tensor.shape == x.shape])
            )
        ]

    def add_reorder(self, x):
        return [self.builder.reorder(x, **self.choose_placement(x.type.rank))]
