"""A saved kernel source stays valid until its op, layouts, parameter list or launch grid change."""

import re
from dataclasses import replace

import numpy as np
import pytest

import stridescope
from stridescope.runtime.opencl import executor
from stridescope.runtime.opencl.kernel_identity import compute_stable_name
from support import CompiledModel, get_device


def build_graph(function="neg", shape=("n", 16), **placement):
    builder = stridescope.Builder()
    return builder.graph(y=builder.elementwise(function, builder.input("x", list(shape), **placement), name="node"))


def generate_step(graph):
    compiled = CompiledModel(graph).graph
    [step] = executor.generate_node_steps(compiled, compiled["node"], get_device().target)
    return step


def test_saved_source_runs_after_the_generated_text_changes(monkeypatch):
    source = CompiledModel(build_graph()).plan.generate_kernel_source("node")
    generate_original = executor.generate_kernel

    def generate_changed(*arguments):
        code = generate_original(*arguments)
        parameters = tuple((type, name.replace("in0", "source")) for type, name in code.parameters)
        body = f"// A new comment.\n{code.body.replace('in0', 'source')}"
        return replace(code, name="elementwise_0123456789", parameters=parameters, body=body)

    monkeypatch.setattr(executor, "generate_kernel", generate_changed)
    assert CompiledModel(build_graph()).plan.generate_kernel_source("node") != source
    model = stridescope.compile(build_graph(), get_device(), kernels={"node": source})
    assert (model.run({"x": np.ones((3, 16), np.float32)})["y"] == -1).all()


@pytest.mark.parametrize("changes", [{"function": "abs"}, {"shape": ("n", 32)}, {"lower": [0, 1]}, {"dtype": "i32"}])
def test_name_depends_on_the_op_and_the_layouts(changes):
    assert compute_stable_name(generate_step(build_graph(**changes))) != compute_stable_name(
        generate_step(build_graph())
    )


def test_name_depends_on_the_parameter_list_and_the_grid():
    step = generate_step(build_graph())
    code = step.code
    variants = [
        code,
        replace(code, parameters=(*code.parameters, ("const int", "extra"))),
        replace(code, sizes=tuple(size + 1 for size in code.sizes)),
        replace(code, group_counts=(*code.group_counts, 2)),
        replace(code, group_size=2 * code.group_size),
    ]
    assert len({compute_stable_name(replace(step, code=variant)) for variant in variants}) == len(variants)


@pytest.mark.parametrize(("halo", "is_read"), [((0, 16, 0, 0), False), ((0, 0, 1, 1), True)])
def test_name_depends_only_on_a_halo_that_the_kernel_reads(halo, is_read):
    builder = stridescope.Builder()
    y = builder.conv(builder.input("x", [1, 4, 5, 5]), np.ones((4, 4, 3, 3), np.float32), pad=1, name="node")
    step = generate_step(builder.graph(y=y))
    spec = step.invocation.spec
    x, *other_inputs = spec.inputs
    spec = replace(spec, inputs=(replace(x, layout=replace(x.layout, halo_lower=halo)), *other_inputs))
    step_with_halo = replace(step, invocation=replace(step.invocation, spec=spec))
    assert (compute_stable_name(step_with_halo) != compute_stable_name(step)) == is_read


def test_different_kernels_of_one_node_get_different_names():
    builder = stridescope.Builder()
    inputs = [builder.input(f"x{index}", [2, size]) for index, size in enumerate((3, 5, 3))]
    plan = CompiledModel(builder.graph(y=builder.concat(inputs, 1, name="node")), "copy").plan
    names = re.findall(r"void (\w+)\(", plan.generate_kernel_source("node"))
    assert len(set(names)) == len(names) > 1
