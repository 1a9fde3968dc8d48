"""A program is compiled with only the built-in declarations and the prelude functions that it uses."""

import numpy as np
import pytest

from stridescope.codegen import writer
from stridescope.codegen.prelude import prepend_prelude
from stridescope.codegen.writer import render_prelude
from stridescope.runtime.opencl import pocl_header
from support import get_device


def test_prelude_keeps_the_functions_that_are_called_indirectly():
    source = prepend_prelude(render_prelude(get_device("cpu").target), "exp_float8(x)")
    assert "biased_exp_float8(const" in source
    assert "biased_exp_float4" not in source and "store_half8" not in source


def test_only_the_named_built_in_functions_are_declared():
    text = pocl_header.prepend_declarations("clz(x) /* popcount */", get_device().handle.platform.version)
    if text is None:
        pytest.skip("the device is not the PoCL from pip")
    assert "clz(uint16" in text and "popcount(" not in text
    assert pocl_header.prepend_declarations("", "OpenCL 3.0 PoCL 0.1 Linux") is None


def test_a_corrupt_compiled_template_is_compiled_again(tmp_path, monkeypatch):
    def render_probe():
        return writer._create_environment.__wrapped__().get_template("diagnostics.cl").render()

    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    expected = render_probe()
    [path] = (tmp_path / "templates").iterdir()
    contents = path.read_bytes()
    path.write_bytes(contents[:-1])
    assert render_probe() == expected and path.stat().st_size == len(contents)
    monkeypatch.delattr("jinja2.Environment.compile")
    assert render_probe() == expected


def test_a_built_in_function_can_be_named_by_token_pasting():
    source = "#define JOIN(a, b) a##b\nkernel void probe(global int* x) { x[0] = JOIN(pop, count)(x[0]); }"
    values = np.int32([7])
    get_device()._run_probe(source, 1, values)
    assert values.tolist() == [3]
