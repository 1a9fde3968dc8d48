"""A kernel cache that is corrupt, unusable or shared costs time at most, and never causes a wrong result."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from stridescope import Builder
from stridescope.errors import DeviceError
from stridescope.runtime.device_selection import list_devices
from stridescope.runtime.opencl import pocl_cache, program_cache
from stridescope_resources import EXAMPLES
from support import get_device

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="PoCL's cache is validated on Linux only")

SCRIPT = """
import glob, os, shutil, numpy as np, stridescope
builder = stridescope.Builder()
model = stridescope.compile(builder.graph(y=builder.softmax(builder.input("x", [1, 4]), [1])), "cpu")
{before_run}
try:
    print(model.run({{"x": np.ones((1, 4), "f")}})["y"].tolist())
except stridescope.StridescopeError as error:
    print(error)
"""
EXPECTED_OUTPUT = "[[0.25, 0.25, 0.25, 0.25]]\n"
CORRUPTIONS = {
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "reversed": lambda data: data[::-1],
}


def run_script(cache_root, before_run="", **overrides):
    variables = os.environ | {"XDG_CACHE_HOME": str(cache_root), "POCL_CACHE_DIR": "", **overrides}
    environment = {name: value for name, value in variables.items() if value}
    command = [sys.executable, "-W", "error", "-c", SCRIPT.format(before_run=before_run)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def warm_cache_root(tmp_path_factory):
    cache_root = tmp_path_factory.mktemp("warm")
    assert run_script(cache_root, 'assert "POCL_CACHE_DIR" not in os.environ') == EXPECTED_OUTPUT
    return cache_root


@pytest.fixture
def cache_root(warm_cache_root, tmp_path):
    return shutil.copytree(warm_cache_root, tmp_path / "cache")


@pytest.mark.slow
def test_only_the_private_directory_is_written(warm_cache_root):
    """The databases and kernel caches that pyopencl and PoCL share between programs are not even created."""
    assert [path.name for path in warm_cache_root.iterdir()] == ["stridescope"]
    assert any((warm_cache_root / "stridescope" / "pocl").glob("??/*/program.bc"))


@pytest.mark.slow
def test_pocl_cache_dir_gets_a_private_subdirectory(warm_cache_root, tmp_path):
    shared = tmp_path / "shared"
    shutil.copytree(warm_cache_root / "stridescope" / "pocl", shared / "stridescope")
    foreign_file = shared / "AB" / "CDEF" / "program.bc"
    foreign_file.parent.mkdir(parents=True)
    foreign_file.write_bytes(b"corrupt")
    foreign_file.with_name("last_accessed").touch()
    assert [file.write_bytes(b"corrupt") for file in (shared / "stridescope").rglob("*.bc")]
    check_variable = f'assert os.environ["POCL_CACHE_DIR"] == {str(shared)!r}'
    assert run_script(tmp_path / "unused", check_variable, POCL_CACHE_DIR=str(shared)) == EXPECTED_OUTPUT
    assert {path.name for path in shared.iterdir()} == {"AB", "stridescope"}
    assert foreign_file.read_bytes() == b"corrupt"


@pytest.mark.parametrize("pattern", ["*.so", "*.bc"])
@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda data: data[: len(data) // 2], id="truncated"),
        *(pytest.param(corrupt, id=name, marks=pytest.mark.slow) for name, corrupt in CORRUPTIONS.items()),
    ],
)
@pytest.mark.slow
def test_corrupt_files_are_rebuilt(cache_root, pattern, corrupt):
    assert [file.write_bytes(corrupt(file.read_bytes())) for file in cache_root.rglob(pattern)]
    assert run_script(cache_root) == EXPECTED_OUTPUT


def test_unwritable_cache_falls_back_to_a_temporary_directory(tmp_path):
    # Unlike permissions, a file in place of the directory stops root too.
    (tmp_path / "file").touch()
    assert run_script(tmp_path / "file", TMPDIR=str(tmp_path)) == EXPECTED_OUTPUT
    [fallback] = tmp_path.glob("stridescope-pocl-*")
    assert (fallback.stat().st_mode & 0o777, any(fallback.rglob("*.so"))) == (0o700, True)


def test_full_disk_is_reported(monkeypatch):
    context = get_device().context
    if context.devices[0].platform.name != pocl_cache.PLATFORM_NAME:
        pytest.skip("only PoCL needs the disk")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(DeviceError, match=r"is on a full disk; .* set POCL_CACHE_DIR"):
        program_cache.build_program(context, "kernel void nothing() {}")


def test_compile_failure_at_first_launch_is_an_error(tmp_path):
    replace_directories_with_files = """
from stridescope.runtime.opencl import program_cache
build_original = program_cache.build_program
def build_and_replace(*arguments):
    program = build_original(*arguments)
    for directory in glob.glob(os.environ["XDG_CACHE_HOME"] + "/stridescope/pocl/??/*"):
        shutil.rmtree(directory)
        open(directory, "w").close()
    return program
program_cache.build_program = build_and_replace
"""
    assert "PoCL could not compile a kernel into" in run_script(tmp_path, replace_directories_with_files)


def test_temporary_files_of_other_processes_are_not_deleted(cache_root, monkeypatch):
    monkeypatch.setattr(pocl_cache, "get_cache_directory", lambda: cache_root / "stridescope" / "pocl")
    corrupt_file, *_ = cache_root.rglob("*.so")
    corrupt_file.write_bytes(b"")
    corrupt_file.with_name(f"{corrupt_file.name}_a1B2c3.so").touch()
    paths_before = set(cache_root.rglob("*"))
    assert pocl_cache.discard_corrupt_files(since=0)
    assert paths_before - set(cache_root.rglob("*")) == {corrupt_file}
    assert not pocl_cache.discard_corrupt_files(since=0)


def test_binary_cache_stores_and_validates_programs(tmp_path, monkeypatch):
    arguments = get_device().context, "kernel void cached(global int* x) { x[0] = 1; }", []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert program_cache._build_with_binary_cache(*arguments).kernel_names == "cached"
    [file] = (tmp_path / "stridescope" / "programs").iterdir()
    truncated_size = file.write_bytes(file.read_bytes()[:100])
    assert program_cache._build_with_binary_cache(*arguments).kernel_names == "cached"
    assert file.stat().st_size > truncated_size
    monkeypatch.delattr(program_cache, "_compile_source")
    assert program_cache._build_with_binary_cache(*arguments).kernel_names == "cached"


def build_staged_graph():
    """Its kernels are distinct, and large enough together for two compiler processes."""
    builder = Builder()
    x = builder.input("x", [1, 16, 10, 10], format="byxf")
    for activation in ("relu", "sigmoid", "tanh", "abs"):
        weights = np.random.default_rng(0).standard_normal((16, 16, 3, 3), np.float32) / 12
        x = builder.conv(x, weights, pad=1, activation=activation, format="byxf")
    return builder.graph(y=x)


@pytest.mark.slow
@pytest.mark.parametrize("is_interpreter_missing", [False, True])
def test_compiler_process_fills_the_cache_or_its_parent_does(tmp_path, is_interpreter_missing):
    if not get_device().target.has_persistent_kernels or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("compiler processes need persistent kernels and two cores")
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
from stridescope.runtime.opencl import pocl_cache, program_cache
from support import CompiledModel
from {__name__} import build_staged_graph
build_original, library_counts = program_cache.build_program, []
def build_counting(context, source):
    library_counts.append(len(list(pocl_cache.get_cache_directory().rglob("chain.so"))))
    return build_original(context, source)
program_cache.build_program = build_counting
sys.executable += "-missing" * {is_interpreter_missing}
CompiledModel(build_staged_graph()).assert_outputs_match()
print(library_counts)
"""
    output = run_script(tmp_path, script, STRIDESCOPE_COMPILER_COUNT="2")
    assert output == f"[0, {1 if is_interpreter_missing else 2}]\n{EXPECTED_OUTPUT}"


@pytest.mark.slow
def test_preloading_is_once_per_model_and_leaves_no_process(cache_root):
    script = """
import threading
from stridescope.runtime.opencl import pocl_compilers
thread_count = threading.active_count()
pocl_compilers.preload_compilers("model")
for thread in threading.enumerate()[thread_count:]:
    thread.join()
print(len(pocl_compilers._preloaded_contexts))
processes = list(pocl_compilers._idle_processes)
model.run({"x": np.ones((1, 4), "f")})
assert all(process.returncode is not None for process in processes)
"""
    if len(list_devices()) > 2 or not get_device().target.has_persistent_kernels:
        pytest.skip("the compiler is preloaded only if PoCL has the only device")
    outputs = [run_script(cache_root, script, STRIDESCOPE_COMPILER_COUNT="2") for _ in range(2)]
    assert outputs == [f"1\n{EXPECTED_OUTPUT}", f"0\n{EXPECTED_OUTPUT}"]


@pytest.mark.slow
def test_command_compiles_in_several_processes_without_a_notice(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "STRIDESCOPE_COMPILER_COUNT": "2"}
    command = [sys.executable, "-m", "stridescope_inspector", "verify", EXAMPLES[0].path, "--no-oracle"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
