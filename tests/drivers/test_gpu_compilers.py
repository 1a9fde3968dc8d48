"""The portable GPU kernels compile, without warnings, for Intel and AMD GPUs. They are not run on them.

STRIDESCOPE_GPU_COMPILERS is a directory with Intel's `ocloc` and with `clang`, which .ci/install-drivers creates.
"""

import re
import subprocess
from dataclasses import replace

import pytest

from debug.mutations import MODELS, save_model
from stridescope.codegen.registry import KERNELS
from stridescope.codegen.writer import render_prelude
from stridescope.runtime.opencl.compiler_warnings import parse_warnings
from stridescope.runtime.opencl.executor import generate_node_steps
from stridescope.target import Target
from support import CompiledModel, get_data_directory, get_device

pytestmark = pytest.mark.slow
TARGET = Target("gpu", units=32, has_fp64=False)
CLANG_OPTIONS = "-x cl -cl-std=CL1.2 -target amdgcn-amd-amdhsa -nogpulib -O2 -S -o kernels.s"
COMMANDS = {
    "Intel Iris Xe": "ocloc compile -device tgllp -file kernels.cl",
    "Intel Arc": "ocloc compile -device dg2 -file kernels.cl",
    "AMD RDNA 2": f"clang {CLANG_OPTIONS} -mcpu=gfx1030 kernels.cl",
    "AMD CDNA 2": f"clang {CLANG_OPTIONS} -mcpu=gfx90a kernels.cl",
}


@pytest.fixture(scope="module")
def program_source(tmp_path_factory):
    """Work-groups of 16 fit no tile, and so select the general kernels."""
    directory, sources, kernel_names = tmp_path_factory.mktemp("models"), {}, set()
    for path in (save_model(directory, name) for name in MODELS):
        for precision, group_size in (("f32", 256), ("f16", 256), ("f32", 16)):
            target = replace(TARGET, group_size=group_size)
            graph = CompiledModel(path, target_device=replace(get_device(), target=target), precision=precision).graph
            for step in (step for node in graph for step in generate_node_steps(graph, node, target)):
                if group_size == 256 or step.node.kernel not in kernel_names:
                    sources[step.code.name] = step.code.source
                    kernel_names.add(step.node.kernel)
    assert kernel_names == {
        kernel.name for kernel in KERNELS if not re.search("matrix_units|_cpu|elementwise_table", kernel.name)
    }
    return "\n".join([render_prelude(TARGET), *sources.values()])


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_portable_kernels_compile(command, request, tmp_path):
    program, *arguments = command.split()
    executable = get_data_directory("STRIDESCOPE_GPU_COMPILERS") / program
    (tmp_path / "kernels.cl").write_text(request.getfixturevalue("program_source"))
    process = subprocess.run([executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
    log = process.stdout + process.stderr
    assert process.returncode == 0, log[-3000:]
    assert parse_warnings(log) == []
