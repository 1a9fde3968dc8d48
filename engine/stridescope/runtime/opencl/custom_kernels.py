"""Presenting a node's kernels for editing, and building the edited source."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pyopencl as cl

from stridescope.codegen.writer import render_prelude
from stridescope.errors import DeviceError, KernelError
from stridescope.files import suppress_stderr
from stridescope.ir.graph import Node
from stridescope.runtime.opencl import kernel_limits
from stridescope.runtime.opencl.arguments import KernelStep
from stridescope.runtime.opencl.compiler_warnings import BuildWarning, load_warnings
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from stridescope.runtime.opencl.invoker_cache import create_kernel
from stridescope.runtime.opencl.kernel_identity import STABLE_NAME_PATTERN, compute_stable_name

_PLACEHOLDER_KERNEL = "stridescope_placeholder"
# Clang puts "error" after the source location, and PoCL before it.
_DIAGNOSTIC = re.compile(r"(?:error: )?\S*:(\d+):(\d+)(?: <[^>]*>)?: (?:(?:fatal )?error: )?(.*)")


def format_editable_source(steps: Sequence[KernelStep]) -> str:
    """Return the generated source of one node's steps, with the kernel names that `build_custom_kernels` looks up."""
    codes = {compute_stable_name(step): step.code for step in steps}
    return "\n".join(replace(code, name=name).source for name, code in codes.items())


def build_custom_kernels(device: OpenclDeviceBase, node: Node, steps: Sequence[KernelStep]) -> list[cl.Kernel]:
    """Return a kernel for each of the node's steps. The source gets a separate program, so no other node runs it."""
    assert node.custom_source is not None
    program = _build_custom_program(device, node.id, node.custom_source)
    names = [name for name in program.kernel_names.split(";") if name and name != _PLACEHOLDER_KERNEL]
    is_renamed = len(names) == 1 and not STABLE_NAME_PATTERN.fullmatch(names[0])
    kernels = []
    for step in steps:
        name = names[0] if is_renamed else compute_stable_name(step)
        if name not in names:
            raise KernelError(
                f"the source for {node.id} has no kernel {name}: it was written for another node, layout or device",
                node.id,
            )
        kernel = create_kernel(program, name)
        if kernel.num_args != (expected_count := len(step.code.parameters)):
            raise KernelError(
                f"the kernel for {node.id} has {kernel.num_args} parameters; it is launched with {expected_count}",
                node.id,
            )
        if device.target.checks_built_kernels:
            resources = kernel_limits.query_kernel_resources(kernel, device.handle)
            if violation := kernel_limits.describe_violation(step.code, resources, device.target):
                raise KernelError(f"the kernel for {node.id} {violation}", node.id)
        kernels.append(kernel)
    return kernels


def load_custom_warnings(device: OpenclDeviceBase, source: str) -> list[BuildWarning]:
    """Return the warnings from the build of an edited `source`, with its own line numbers."""
    header = _render_header(device)
    header_line_count = len(header.splitlines())
    return [
        BuildWarning(line_number and max(line_number - header_line_count, 0), message)
        for line_number, message in load_warnings(device.handle, f"{header}{source}\n")
    ]


def _render_header(device: OpenclDeviceBase) -> str:
    # NVIDIA's driver crashes when asked for the kernel names of a program that has no kernels.
    return f"{render_prelude(device.target)}\nkernel void {_PLACEHOLDER_KERNEL}() {{}}\n"


def _build_custom_program(device: OpenclDeviceBase, node_id: str, source: str) -> cl.Program:
    header = _render_header(device)
    text = f"{header}{source}\n"
    try:
        # Compilers print an error count, in addition to the build log.
        with suppress_stderr():
            return device.build_program(text)
    except (cl.Error, DeviceError) as error:
        log = str(error.__cause__ or error)
        diagnostic = next(
            (match for line in log.splitlines() if "error" in line and (match := _DIAGNOSTIC.search(line))), None
        )
        if diagnostic is None:
            cause = next((line for line in reversed(log.splitlines()) if "error" in line.lower()), log.splitlines()[0])
            raise KernelError(f"the kernel for {node_id} does not build: {cause.strip()}", node_id) from error
        line_number = int(diagnostic[1]) - len(header.splitlines())
        message = f"the kernel for {node_id} does not build: line {line_number}: {diagnostic[3]}"
        raise KernelError(message, node_id, line_number) from error
