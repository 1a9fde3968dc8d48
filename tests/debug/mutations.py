"""Mutation testing: a node's result is corrupted immediately after it runs, and `verify` must identify that node."""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

import stridescope
from debug.faults import save_onnx_text
from stridescope import Override
from stridescope.debug.verify import Verifier
from stridescope.messages import run_to_completion
from stridescope.runtime.stepping import DeviceStepExecutor, StepExecutor, needs_kernel
from stridescope.runtime.strided_view import StridedView


def scale_all(factor):
    def mutate(values):
        if values.dtype.kind == "f":
            values[...] = values.astype(np.float64) * factor

    return mutate


def change_one_element(change):
    def mutate(values):
        index = np.random.default_rng(0).choice(np.flatnonzero(values) if values.any() else values.size)
        value = values.flat[index]
        values.flat[index] = change(value) if values.dtype.kind == "f" else value ^ 1

    return mutate


def repeat_border_row(values):
    axis = max(values.ndim - 2, 0)
    rows = np.moveaxis(values, axis, 0)
    rows[-1] = rows[-2 % len(rows)]


def shift_index(values):
    values[...] = np.roll(values, 1)


MUTATIONS = {
    "scaled by 1.0003": scale_all(1.0003),
    "scaled by 1.003": scale_all(1.003),
    "one element off by 1%": change_one_element(lambda value: value * 1.01),
    "one element's sign": change_one_element(np.negative),
    "one element NaN": change_one_element(lambda value: np.nan),
    "border row": repeat_border_row,
    "shifted index": shift_index,
}

# Each result is read by another node, so that it is stored in f16 under --precision f16.
MODELS = {
    "convolutions": """(float[1, 16, 12, 12] x) => (float[1, 16, ?, ?] y) {
        a = Conv(x, w1) b = Conv<pads = [1, 1, 1, 1]>(a, w3) c = Relu(b)
        d = Conv<pads = [1, 1, 1, 1], group = 16>(c, depthwise) e = MaxPool<kernel_shape = [2, 2]>(d)
        f = AveragePool<kernel_shape = [2, 2]>(e) g = Resize<mode = "linear">(f, , scales)
        h = Pad<mode = "reflect">(g, pads) i = Conv<pads = [4, 4, 5, 5], group = 16>(h, wide) j = Shape(i)
        k = Reshape(i, groups) l = InstanceNormalization(k, gain, gain) m = Reshape(l, j) y = Conv(m, w1) }""",
    "attention": """(float[2, 8, 16] x) => (float[2, 8, 16] y) {
        q = MatMul(x, u) n = LayerNormalization(q, gain) k = Transpose<perm = [0, 2, 1]>(n) s = MatMul(q, k)
        m = Add(s, mask) p = Softmax(m) a = MatMul(p, n) b = Softmax(a) c = Tanh(b) d = Add(c, a) e = LogSoftmax(d)
        r = ReduceMean(e, last) f = Sub(e, r) y = MatMul(f, u) }""",
    "lookups": """(float[8, 16] x) => (float[8, 16] y, int64[8, 4] top) {
        a = MatMul(x, u) b = Gather(a, rows) c = GatherElements<axis = 1>(b, columns) d = GatherND(c, pairs)
        e = ScatterElements<axis = 1>(d, columns, a) f = Concat<axis = 1>(e, e) g = Slice(f, start, stop, last, step)
        h = CumSum(g, one) t = Transpose(h) r = Reshape(t, like) y = MatMul(r, u) v, top = TopK(h, four) }""",
    "recurrence": """(float[n, 2, 16] x) => (float[n, 1, 2, 16] y, int64[n] steps, int64[3] shape) {
        a = LSTM<hidden_size = 16>(x, gates, gates) y = MatMul(a, u)
        shape = Shape(x) count = Gather(shape, zero) steps = Range(zero, count, one) }""",
    "quantizer": """(float[8, 16] x) => (uint8[8, 16] y, float[8, 16] z) {
        a = MatMul(x, u) y = QuantizeLinear(a, quantum, offset) b = DequantizeLinear(y, quantum, offset)
        c = MatMul(b, u) z = Round(c) }""",
    "integers": """(float[1, 16, 16, 16] x) => (float[1, 16, 16, 16] y) {
        a = QuantizeLinear(x, quantum, offset)
        i = QLinearConv<pads = [2, 2, 2, 2], dilations = [2, 2]>(
            a, quantum, offset, levels3, fine, center, quantum, offset)
        b = QLinearConv<pads = [1, 1, 1, 1]>(i, quantum, offset, levels3, fine, center, quantum, offset)
        c = QLinearConv<group = 16>(b, quantum, offset, depthwise_levels, fine, center, quantum, offset)
        d = QLinearMatMul(c, quantum, offset, levels, fine, center, quantum, offset)
        e = DequantizeLinear(d, quantum, offset) f = Tanh(e) g = QuantizeLinear(f, quantum, offset)
        h = QLinearMatMul(g, quantum, offset, levels, fine, center, quantum, offset)
        y = DequantizeLinear(h, quantum, offset) }""",
    "tables": """(int64[8] x) => (float[8, 16] y) {
        a = Gather(u, x) t = Transpose(u) b = MatMul(a, t) table = DequantizeLinear(table_levels, fine, center)
        c = Gather(table, x) d = Add(b, c) weights = DequantizeLinear(levels, fine, center) e = MatMul(d, weights)
        y = MatMul(e, square) }""",
}


@dataclass(frozen=True)
class Mutant:
    node: str
    kernel: str
    dtype: str
    mutation: str
    is_detected: bool


def save_model(directory, name):
    random = np.random.default_rng(0)

    def create_weights(*shape):
        return (0.25 * random.standard_normal(shape)).astype(np.float32)

    def create_levels(*shape):
        return random.integers(-127, 128, shape, np.int8)

    constants = {
        "groups": np.array([1, 16, -1]),
        "w1": create_weights(16, 16, 1, 1), "w3": create_weights(16, 16, 3, 3),
        "depthwise": create_weights(16, 1, 3, 3),
        "u": create_weights(16, 16), "gain": create_weights(16), "gates": create_weights(1, 64, 16),
        "mask": np.triu(np.full((8, 8), -1e9, np.float32), 1), "scales": np.float32([1, 1, 1.5, 1.5]),
        "pads": [0, 0, 1, 1, 0, 0, 1, 1], "last": [-1], "start": [0], "stop": [32], "step": [2], "four": [4],
        "like": [8, 16],
        "zero": 0, "one": 1, "rows": random.permutation(8), "pairs": random.permutation(8)[:, None],
        "columns": random.permuted(np.tile(np.arange(16), (8, 1)), axis=1),
        "wide": create_weights(16, 1, 10, 10),
        "quantum": np.float32(0.05), "offset": np.uint8(128), "fine": np.float32(0.0015), "center": np.int8(0),
        "levels": create_levels(16, 16), "table_levels": create_levels(16, 16), "levels3": create_levels(16, 16, 3, 3),
        "depthwise_levels": create_levels(16, 1, 1, 1), "square": create_weights(16, 16),
    }  # fmt: skip
    return save_onnx_text(directory / f"{name}.onnx", f"{name} {MODELS[name]}", **constants)


@contextmanager
def mutate_node(node_id, mutate):
    """Yield a list that tells, for each run of the node, whether the mutation changed any element."""
    launch_unchanged, changes = StepExecutor._launch_with_notices, []

    def launch_mutated(executor, node, launch):
        yield from launch_unchanged(executor, node, launch)
        if node.id == node_id:
            values = executor.read_value(node).copy()
            mutate(values)
            changes.append(not np.array_equal(values, executor.read_value(node)))
            write_value(executor, node, values)

    with mock.patch.object(StepExecutor, "_launch_with_notices", launch_mutated):
        yield changes


def write_value(executor, node, values):
    if not isinstance(executor, DeviceStepExecutor):
        executor.cursor.values[node.id] = values
        return
    buffer, view = executor.locate_view(node)
    memory = executor.memory.read_bytes(buffer, view.span)
    StridedView(view.layout, view.itemsize, view.start - view.span.start).write_bits(
        memory, values.view(f"u{view.itemsize}")
    )
    executor.memory.write_bytes(buffer, memory, view.span.start)


def run_mutants(path, device, precision, with_naive_kernels=False):
    """Return a Mutant for each mutation that changes the result of each node that computes."""
    debugger = stridescope.compile(path, device=device, precision=precision).debug()
    if with_naive_kernels:
        overrides = [
            Override(node.id, "kernel", f"{match[0]}_naive")
            for node in debugger.plan.graph
            if (match := re.match("(conv|matmul)(_integer|_packed)?", node.kernel or ""))
        ]
        debugger = stridescope.compile(path, device=device, precision=precision, overrides=overrides).debug()
    plan, inputs = debugger._debug_session.run
    baseline = run_to_completion(Verifier(plan, inputs).verify_nodes())
    assert baseline["ok"], baseline["reason"]
    mutants = []
    for node in filter(needs_kernel, plan.graph):
        if with_naive_kernels and not node.kernel.endswith("naive"):
            continue
        for name, mutate in MUTATIONS.items():
            with mutate_node(node.id, mutate) as changes:
                verification = run_to_completion(Verifier(plan, inputs).verify_nodes(continue_on_failure=False))
            if changes[0]:
                mutants.append(
                    Mutant(node.id, node.kernel, node.type.dtype, name, verification["first_bad_node"] == node.id)
                )
    return mutants
