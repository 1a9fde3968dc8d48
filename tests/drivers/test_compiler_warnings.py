"""The compiler's warnings, from the build log to the user."""

import numpy as np
import pytest

import stridescope
from drivers.samples import build_matmul_graph
from engine.test_decoder import build_decoder_graph, create_step
from stridescope.runtime.opencl import compiler_warnings, launch_builder
from support import get_device

INPUTS = {"x": np.ones((70, 96), np.float32)}
LOG_CASES = {
    "PoCL": ("warning: /cache/tempfile_a.cl:12:5: unused result", [(12, "unused result")]),
    "PoCL in a macro": ("warning: /c/t.cl:12:5 <Spelling=/c/t.cl:3:1>: unused result", [(12, "unused result")]),
    "Clang": ("<kernel>:7:1: warning: unused result\n  x == 1;\n1 warning generated.", [(7, "unused result")]),
    "back end": ("warning: kernel k spilled around 20", [(None, "kernel k spilled around 20")]),
    "unrolling hint": ("warning: <unknown>:0:0: loop not unrolled: the optimizer was unable", []),
    "progress": ("Compilation started\nKernel k was not vectorized\nDone.", []),
    "NVIDIA's note on every kernel": ("(): Warning: Function k is a kernel, so overriding noinline attribute.", []),
}


@pytest.mark.parametrize(("log", "expected"), LOG_CASES.values(), ids=LOG_CASES)
def test_log_formats(log, expected):
    assert compiler_warnings.parse_warnings(log) == expected


@pytest.mark.slow
def test_an_edited_kernel_gets_its_warning_with_its_line_from_a_cache_too(monkeypatch):
    device = get_device()
    source = stridescope.compile(build_matmul_graph(), device).compiler.get_plan({}).generate_kernel_source("product")
    kernels = {"product": f"\nint truncate_constant(void) {{ return 1.5f; }}\n{source}"}
    expected = "the compiler warns about the kernel for product: line 2: implicit conversion"
    with pytest.warns(UserWarning, match=expected):
        stridescope.compile(build_matmul_graph(), device, kernels=kernels).run(INPUTS)
    monkeypatch.setattr(compiler_warnings, "_logs_by_path", {})
    monkeypatch.setattr(compiler_warnings, "store_warnings", lambda *arguments: None)
    [notice] = stridescope.compile(build_matmul_graph(), device, kernels=kernels).report()["notices"]
    assert notice.startswith(expected)


@pytest.mark.slow
def test_warnings_about_generated_kernels_reach_the_report(monkeypatch):
    monkeypatch.setattr(launch_builder, "load_warnings", compiler_warnings.load_warnings)
    render_original = launch_builder.render_prelude
    prefix = '#warning "first"\n#warning "second"\n'
    monkeypatch.setattr(launch_builder, "render_prelude", lambda target: prefix + render_original(target))
    [notice] = stridescope.compile(build_matmul_graph(), get_device()).report()["notices"]
    assert notice == 'the compiler warns about the generated kernels: "first" (and 1 more)'


@pytest.mark.slow
def test_decoder_issues_the_warnings(monkeypatch):
    monkeypatch.setattr(launch_builder, "load_warnings", lambda *_: [compiler_warnings.BuildWarning(None, "spill")])
    decoder = stridescope.compile(build_decoder_graph(), get_device()).create_decoder()
    with pytest.warns(UserWarning, match="the compiler warns about the generated kernels: spill"):
        decoder.run(create_step(1, 0, 2))
