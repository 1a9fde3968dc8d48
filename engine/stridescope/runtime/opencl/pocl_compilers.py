"""Compiling persistent kernels on several cores.

PoCL compiles one program at a time in a process. Compiler processes, which run this module, therefore fill its cache,
and their parent then loads the programs from there. If one fails, the parent compiles its programs itself.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pyopencl as cl

from stridescope.runtime.opencl import drivers, pocl_cache, pocl_header
from stridescope.runtime.opencl.invoker_cache import create_kernel

PERSISTENT_KERNEL_NAME = "chain"
_COUNT_VARIABLE = "STRIDESCOPE_COMPILER_COUNT"
_MAX_COMPILER_COUNT = 4
"""Each one uses about 400 MB."""
_COUNTER_BYTES = 1 << 20
_UNLINKABLE_SOURCE = "void undefined_function(void); kernel void preload() { undefined_function(); }"

_idle_processes: list[subprocess.Popen[bytes]] = []
_start_permit = threading.Semaphore(0)
_preloaded_contexts: list[cl.Context] = []
"""PoCL's contexts share its library of built-ins, and the last one frees it."""


def get_compiler_count() -> int:
    """Return the number of processes that may compile at once, including this one."""
    assert sys.platform == "linux"
    limit = os.environ.get(_COUNT_VARIABLE, "")
    return max(min(int(limit) if limit.isdecimal() else _MAX_COMPILER_COUNT, len(os.sched_getaffinity(0))), 1)


def preload_compilers(model_key: str) -> None:
    """If PoCL will run the model and has not seen `model_key`, load its compiler in the background.

    PoCL takes a second to read its library of built-ins, which the caller can spend on imports and passes.
    The kernels may be cached for another model, so this is done only with a core to spare.
    """
    if _preloaded_contexts or pocl_cache.has_marker(model_key):
        return
    handles = [handle for handle in drivers.list_device_handles() if not drivers.is_gpu_emulator(handle)]
    if len(handles) != 1 or not drivers.is_pocl_on_x86_linux(handles[0]) or get_compiler_count() == 1:
        return
    pocl_cache.create_marker(model_key)
    _preloaded_contexts.append(context := cl.Context(handles))

    _start_permit.release()

    def load_compilers() -> None:
        _load_library(context)
        start_idle_processes()

    threading.Thread(target=load_compilers, daemon=True).start()


def start_idle_processes() -> None:
    """After `preload_compilers`, start the compiler processes once. Call it when a core is about to become idle."""
    if _start_permit.acquire(blocking=False):
        with suppress(OSError):
            _idle_processes.extend(_start_process() for _ in range(min(get_compiler_count() - 1, 2)))


def distribute_sources(handle: cl.Device, sources: Sequence[str], compiler_count: int) -> Iterator[str]:
    """Yield each source once, for the caller to build: its own share first, and then what others have compiled."""
    version = handle.version
    missing_sources = [source for source in sources if not pocl_cache.has_marker(version + source)]
    shares = [missing_sources[index::compiler_count] for index in range(1, min(compiler_count, len(missing_sources)))]
    delegated_sources = [source for share in shares for source in share]
    with ExitStack() as stack:
        for share in shares:
            with suppress(OSError):
                stack.enter_context(_compile_in_process(share))
        stop_idle_processes()
        yield from (source for source in sources if source not in delegated_sources)
    yield from delegated_sources
    for source in missing_sources:
        pocl_cache.create_marker(version + source)


def compile_persistent_kernel(context: cl.Context, program: cl.Program) -> None:
    """Launch the persistent kernel with no steps, because PoCL generates its machine code at the first launch."""
    kernel = create_kernel(program, PERSISTENT_KERNEL_NAME)
    flags, zero = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, np.int32(0)
    buffer = cl.Buffer(context, flags, hostbuf=np.zeros(_COUNTER_BYTES, np.uint8))
    kernel.set_args(buffer, zero, buffer, buffer, zero, *[buffer] * (kernel.num_args - 5))
    cl.enqueue_nd_range_kernel(cl.CommandQueue(context), kernel, (1,), (1,)).wait()


@atexit.register
def stop_idle_processes() -> None:
    while _idle_processes:
        with _idle_processes.pop() as process:
            process.kill()


def _load_library(context: cl.Context) -> None:
    """Linking reads the library, and since it fails, it is never cached."""
    with suppress(cl.Error):
        cl.Program(context, _UNLINKABLE_SOURCE).build([pocl_header.SKIP_HEADER_OPTION], cache_dir=False)  # type: ignore[arg-type]


def _start_process() -> subprocess.Popen[bytes]:
    variables = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # The compiler runs on one of PoCL's threads, which must be free to move to an idle core.
        "POCL_AFFINITY": "0",
        "POCL_CPU_MAX_CU_COUNT": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    argv, null = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=null, stderr=null, env=os.environ | variables)


@contextmanager
def _compile_in_process(sources: Sequence[str]) -> Iterator[None]:
    """Compile `sources` in another process, and wait for it on exit."""
    with _idle_processes.pop() if _idle_processes else _start_process() as process:
        assert process.stdin is not None
        process.stdin.write(json.dumps(sources).encode() + b"\n")
        process.stdin.flush()
        try:
            yield
        except BaseException:
            process.kill()
            raise
        process.wait()


def _serve_parent() -> None:
    """Compile the sources on the first line of standard input. Exit as soon as the parent closes it."""
    sources: list[str] = []
    has_sources = threading.Event()

    def read_input() -> None:
        for line in sys.stdin.buffer:
            sources.extend(json.loads(line))
            has_sources.set()
        os._exit(0)

    threading.Thread(target=read_input, daemon=True).start()
    context = cl.Context([next(filter(drivers.is_pocl_on_x86_linux, drivers.list_device_handles()))])
    _load_library(context)
    from stridescope.runtime.opencl import program_cache  # At the top, it would delay `preload_compilers`.

    has_sources.wait()
    for source in sources:
        compile_persistent_kernel(context, program_cache.build_program(context, source))
    os._exit(0)


if __name__ == "__main__":
    _serve_parent()
