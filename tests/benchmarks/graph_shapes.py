"""Compile very wide and very deep graphs at two sizes, and list the passes whose time grows faster than the size.

python tests/benchmarks/graph_shapes.py [--policy POLICY] [--nodes N] [SHAPE...]
"""

import argparse
import gc
import tempfile
import time
from functools import reduce
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stridescope.messages import StageMessage
from stridescope.options import Options
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection

INPUT_SHAPE = [1, 8, 4, 4]
SIZE_RATIO = 10
MIN_LISTED_SECONDS = 0.1


class GraphWriter:
    def __init__(self):
        self.nodes, self.initializers = [], []
        self._generator = np.random.default_rng(0)
        self.root = self.add_convolution("x")

    def add_node(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def add_constant(self, value):
        self.initializers.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_weight(self, *shape):
        return self.add_constant(self._generator.standard_normal(shape, np.float32))

    def add_convolution(self, source):
        return self.add_node("Conv", source, self.add_weight(8, 8, 1, 1))

    def add_scaling(self):
        return self.add_node("Mul", self.root, self.add_weight(1))

    def add_chain(self, add_link, count):
        return reduce(lambda source, _: add_link(source), range(count), self.root)

    def add_split(self, count):
        tiled = self.add_node("Tile", self.root, self.add_constant([1, count, 1, 1]))
        names = [f"part{index}" for index in range(count)]
        self.nodes.append(helper.make_node("Split", [tiled], names, axis=1, num_outputs=count))
        return names

    def save_model(self, output_names, path):
        graph = helper.make_graph(
            self.nodes,
            "graph",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, INPUT_SHAPE)],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in output_names],
            self.initializers,
        )
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)


GRAPH_SHAPES = {
    "many-outputs": lambda g, n: [g.add_scaling() for _ in range(n)],
    "wide-concat": lambda g, n: [g.add_node("Concat", *(g.add_scaling() for _ in range(n)), axis=1)],
    "wide-sum": lambda g, n: [g.add_node("Sum", *(g.add_scaling() for _ in range(n)))],
    "wide-convolutions": lambda g, n: [g.add_node("Concat", *(g.add_convolution(g.root) for _ in range(n)), axis=1)],
    "wide-duplicates": lambda g, n: [g.add_node("Softmax", g.add_node("Relu", g.root)) for _ in range(n // 2)],
    "wide-split": lambda g, n: [g.add_node("Concat", *(g.add_node("Relu", x) for x in g.add_split(n // 2)), axis=1)],
    "shared-operand": lambda g, n: [g.add_chain(lambda x: g.add_node("Add", g.add_convolution(x), g.root), n // 2)],
    "deep-elementwise": lambda g, n: [g.add_chain(lambda x: g.add_node("Tanh", x), n)],
    "deep-views": lambda g, n: [g.add_chain(lambda x: g.add_node("Transpose", x, perm=[0, 1, 3, 2]), n)],
    "deep-concats": lambda g, n: [g.add_chain(lambda x: g.add_node("Concat", x, g.add_scaling(), axis=1), n // 2)],
}


def measure_stages(shape_name, node_count, policy, path):
    """Return the CPU seconds of each pass with its records, and of planning the run."""
    writer = GraphWriter()
    writer.save_model(GRAPH_SHAPES[shape_name](writer, node_count), path)
    session, seconds = Session.from_source(path, Options(policy=policy), {}), {}
    gc.collect()
    start = time.process_time()
    for message in stream_inspection(session, run=False):
        if isinstance(message, StageMessage):
            seconds[message.stage["name"]], start = time.process_time() - start, time.process_time()
    return seconds | {"memory plan": time.process_time() - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(GRAPH_SHAPES))
    parser.add_argument("--policy", default="best")
    parser.add_argument("--nodes", type=int, default=5000)
    args = parser.parse_args()
    gc.disable()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "graph.onnx")
        measure_stages("wide-convolutions", 20, args.policy, path)
        for name in args.shapes:
            small, large = (measure_stages(name, args.nodes // ratio, args.policy, path) for ratio in (SIZE_RATIO, 1))
            superlinear = [
                f"{stage} {seconds:.2f} s"
                for stage, seconds in large.items()
                if seconds > max(MIN_LISTED_SECONDS, 2 * SIZE_RATIO * small[stage])
            ]
            print(f"{name:20}{sum(small.values()):6.2f} s{sum(large.values()):7.2f} s  {', '.join(superlinear)}")


if __name__ == "__main__":
    main()
