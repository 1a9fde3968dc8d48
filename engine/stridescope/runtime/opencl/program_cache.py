"""Building and caching OpenCL programs. A cache that is corrupt, read-only or full costs only time."""

import re
import time
import warnings
from contextlib import AbstractContextManager, suppress

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from stridescope.cache_files import get_cache_path, read_cache_file, write_cache_file
from stridescope.codegen.writer import HOPPER_MARKER, OCCUPANCY_MARKER
from stridescope.errors import DeviceError
from stridescope.runtime.opencl import compiler_warnings, pocl_cache, pocl_header


def build_program(context: cl.Context, source: str) -> cl.Program:
    [handle] = context.devices
    options = []
    # Resize rounds a quotient to pick a pixel, so division must agree with the host's to the last bit.
    if handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if handle.platform.name == pocl_cache.PLATFORM_NAME:
        return _build_with_pocl_cache(context, source, options)
    program = (_compile_source if has_src_build_cache(handle) else _build_with_binary_cache)(context, source, options)
    is_for_hopper = f"{HOPPER_MARKER}wgmma" in source or OCCUPANCY_MARKER in source
    return _retarget_program(context, program, options) if is_for_hopper else program


def _retarget_program(context: cl.Context, program: cl.Program, options: list[str]) -> cl.Program:
    """Activate Hopper's own instructions. NVIDIA's binary is PTX text, which the driver assembles when it loads it."""
    ptx = retarget_ptx(program.binaries[0].decode()).encode()
    with ignore_compiler_warnings():
        return cl.Program(context, context.devices, [ptx]).build(options)


def retarget_ptx(ptx: str) -> str:
    """Return `ptx` for sm_90a, with the instructions and register limits that its comments specify."""
    header, *entries = ptx.replace(HOPPER_MARKER, "").split(".entry ")
    for index, entry in enumerate(entries):
        if occupancy := re.search(rf"{OCCUPANCY_MARKER}(\d+)", entry):
            entries[index] = entry.replace("\n{", f"\n.minnctapersm {occupancy[1]}\n{{", 1)
    return ".entry ".join([re.sub(r"\.target sm_90\b", ".target sm_90a", header), *entries])


def ignore_compiler_warnings() -> AbstractContextManager[None]:
    """pyopencl warns about any build log, without its text. `compiler_warnings` has the actual warnings."""
    return warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)


def _compile_source(context: cl.Context, source: str, options: list[str]) -> cl.Program:
    [handle], program = context.devices, None
    if handle.platform.name == pocl_cache.PLATFORM_NAME and (
        text := pocl_header.prepend_declarations(source, handle.platform.version)
    ):
        # A macro can form a name that `source` does not contain, so only the entire header shows a real error.
        with suppress(cl.Error):
            program = _build_text(context, text, [*options, pocl_header.SKIP_HEADER_OPTION])
    program = program or _build_text(context, source, options)
    compiler_warnings.store_warnings(program, handle, source)
    return program


def _build_text(context: cl.Context, text: str, options: list[str]) -> cl.Program:
    with ignore_compiler_warnings():
        # Not pyopencl's cache: a canceled worker leaves its lock behind, and a corrupt entry is an error.
        return cl.Program(context, text).build(options, cache_dir=False)  # type: ignore[arg-type]


def _build_with_pocl_cache(context: cl.Context, source: str, options: list[str]) -> cl.Program:
    if message := pocl_cache.get_error_message():
        raise DeviceError(message)
    start = time.time()
    try:
        program = _compile_source(context, source, options)
    except cl.Error as error:
        if "error" in str(error):
            raise
        # The compiler found no error in the source, so reading the cached bitcode failed.
        pocl_cache.discard_bitcode()
        program = _compile_source(context, source, options)
    return _compile_source(context, source, options) if pocl_cache.discard_corrupt_files(start) else program


def _build_with_binary_cache(context: cl.Context, source: str, options: list[str]) -> cl.Program:
    """For drivers without a cache of their own."""
    [handle] = context.devices
    identity = "\n".join((handle.platform.version, handle.name, handle.driver_version, *options, source))
    path = get_cache_path("programs", identity)
    with suppress(cl.Error), ignore_compiler_warnings():
        if binary := read_cache_file(path):
            return cl.Program(context, [handle], [binary]).build(options)
    program = _compile_source(context, source, options)
    with suppress(cl.Error):
        write_cache_file(path, program.binaries[0])
    return program
