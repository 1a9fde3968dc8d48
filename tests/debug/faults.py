"""Fault injection, into a kernel's source as a user's edit would do, and into the passes."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

import stridescope
from stridescope.ir.formula import Formula
from stridescope.passes import views
from stridescope.runtime.opencl import executor
from stridescope_resources import EXAMPLES
from support import get_device

DETECTOR, ATTENTION, CNN = (str(example.path) for example in EXAMPLES)


def replace_in_source(old_text, new_text):
    def edit_source(source):
        assert old_text in source
        return source.replace(old_text, new_text)

    return edit_source


def prepend_statement(statement):
    return replace_in_source("out += out_offset;", f"out += out_offset;\n    {statement}")


KERNEL_FAULTS = {
    "returns early": prepend_statement("if (get_global_id(0) >= get_global_size(0) / 2) return;"),
    "wrong arithmetic": replace_in_source("op_result + extra0", "extra0 - op_result"),
    "writes out of bounds": prepend_statement("out[-1] = 7;"),
    "reads unwritten memory": prepend_statement("in0 += 16;"),
    "crash": prepend_statement("*(volatile global float*)(out_offset % 2 * 4) = 7;"),
    "endless loop": prepend_statement("while (*(volatile global const float*)in1 != 12345.f) {}"),
}


def create_debugger(model, inputs=None, **options):
    return stridescope.compile(model, device=get_device(), **options).debug(inputs)


def create_faulty_debugger(model, node, fault, inputs=None, **options):
    source = create_debugger(model, inputs, **options).kernel_source(node)
    return create_debugger(model, inputs, kernels={node: KERNEL_FAULTS.get(fault, fault)(source)}, **options)


def inject_view_offset_fault(monkeypatch, node, offset):
    """Make the rule that turns `node` into a view add `offset` elements to its address."""
    original = views.evaluate_rules

    def evaluate_with_fault(subject, site):
        verdict, ruling = original(subject, site)
        if ruling and site.node.id == node:
            ruling = replace(ruling, layout=replace(site.view[0], offset=site.view[0].offset + offset))
        return verdict, ruling

    monkeypatch.setattr(views, "evaluate_rules", evaluate_with_fault)


def inject_swapped_operands(monkeypatch):
    """Swap the operands of each fused subtraction."""
    original = Formula.remap_operands

    def remap_with_fault(self, names, operands):
        return original(self, names[::-1] if self.titles == ["Sub"] else names, operands)

    monkeypatch.setattr(Formula, "remap_operands", remap_with_fault)


def inject_premature_overwrite(monkeypatch):
    """Let an elementwise op overwrite an input that has a later consumer."""
    original = views.evaluate_rules
    monkeypatch.setattr(
        views,
        "evaluate_rules",
        lambda subject, site: original(subject, replace(site, later_consumers=[]) if subject == "overwrite" else site),
    )


def inject_codegen_fault(monkeypatch, old_text, new_text):
    """Replace `old_text` with `new_text` in every generated kernel except the naive ones."""
    original = executor.generate_kernel

    def generate_with_fault(name, spec, target):
        kernel = original(name, spec, target)
        return kernel if name.endswith("naive") else replace(kernel, body=kernel.body.replace(old_text, new_text))

    monkeypatch.setattr(executor, "generate_kernel", generate_with_fault)


def save_onnx_text(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(weight), name) for name, weight in weights.items()
    )
    onnx.save(model, path)
    return str(path)


def _create_matrix(seed, scale=0.25):
    return (scale * np.random.default_rng(seed).standard_normal((16, 16))).astype(np.float32)


def save_layers_model(directory):
    """Three matmuls, each with an epilogue. Only the second epilogue is a subtraction."""
    text = """layers (float[4, 16] x) => (float[4, 16] y) {
        a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Sub(shift, c) e = MatMul(d, w) y = Tanh(e) }"""
    return save_onnx_text(
        directory / "layers.onnx",
        text,
        u=_create_matrix(0),
        v=_create_matrix(1),
        w=_create_matrix(2),
        shift=_create_matrix(3)[0],
    )


def save_overflow_model(directory):
    """The second matmul's result exceeds the range of f16, and the third's is within it again."""
    text = """loud (float[4, 16] x) => (float[4, 16] y) {
        a = MatMul(x, u) b = MatMul(a, v) c = MatMul(b, w) y = MatMul(c, z) }"""
    return save_onnx_text(
        directory / "loud.onnx",
        text,
        u=_create_matrix(0, 200),
        v=_create_matrix(1, 200),
        w=_create_matrix(2, 1e-3),
        z=_create_matrix(3),
    )


def save_reused_input_model(directory):
    """`a` is needed after the negation that reads it."""
    text = """reused (float[16, 16] x) => (float[16, 16] y) { a = MatMul(x, u) b = Neg(a) y = MatMul(b, a) }"""
    return save_onnx_text(directory / "reused.onnx", text, u=_create_matrix(0))
