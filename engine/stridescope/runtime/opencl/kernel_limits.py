"""Checking built kernels against the driver's limits, and replacing those that do not fit.

A kernel's work-group limit depends on its registers, and a driver may add local memory of its own, so both are known
only after the build. A replacement has the same layouts, since every kernel can address any layout.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyopencl as cl

from stridescope.codegen.registry import generate_kernel, get_kernel, select_kernel
from stridescope.codegen.writer import GeneratedKernel
from stridescope.runtime.executor import KernelFallback
from stridescope.runtime.opencl.arguments import KernelStep
from stridescope.target import Target, floor_to_power_of_two


class KernelResources(NamedTuple):
    max_group_size: int
    local_bytes: int


def query_kernel_resources(kernel: cl.Kernel, handle: cl.Device) -> KernelResources:
    info = cl.kernel_work_group_info
    return KernelResources(
        kernel.get_work_group_info(info.WORK_GROUP_SIZE, handle),
        kernel.get_work_group_info(info.LOCAL_MEM_SIZE, handle),
    )


def describe_violation(code: GeneratedKernel, resources: KernelResources, target: Target) -> str | None:
    """Return the predicate of a sentence on the limit that the built `code` exceeds, or None if it fits."""
    if code.group_size > resources.max_group_size:
        return f"needs work-groups of {code.group_size}, and the driver allows it {resources.max_group_size}"
    if resources.local_bytes > target.local_bytes:
        return f"uses {resources.local_bytes:,} bytes of local memory, and the device has {target.local_bytes:,}"
    return None


def find_fallbacks(
    steps: Iterable[KernelStep],
    query_resources: Callable[[str], KernelResources],
    target: Target,
    previous_fallbacks: dict[str, KernelFallback],
) -> dict[str, KernelFallback]:
    """Select another kernel for each node of `steps` that exceeds a limit.

    Args:
        steps: The steps that were built, with `previous_fallbacks` applied.
        query_resources: Returns the driver's figures for a built kernel, by name.
        target: The device's target.
        previous_fallbacks: By node id, the replacements that were already tried.

    Returns:
        The new replacements by node id. They have lower limits than the previous ones, and must be checked in turn.
    """
    fallbacks = {}
    for step in steps:
        node_id, code = step.node.id, step.code
        if code.group_size == 1 or node_id in fallbacks:
            continue
        resources = query_resources(code.name)
        if not (violation := describe_violation(code, resources, target)):
            continue
        previous = previous_fallbacks.get(node_id)
        spec, kernel = step.invocation.spec, get_kernel(step.node.kernel or "")
        for limited_target in _lower_limits(previous.target if previous else target, code, resources, target):
            if kernel.get_rejection_reason(spec, limited_target):
                kernel, _ = select_kernel(spec, limited_target)
            if generate_kernel(kernel.name, spec, limited_target).name != code.name:
                break
        reason = previous.reason if previous else f"As built, {step.node.kernel} {violation}."
        strategy = kernel.describe_strategy(spec, limited_target)
        fallbacks[node_id] = KernelFallback(kernel.name, limited_target, reason, strategy)
    return fallbacks


def format_fallback_notices(fallbacks: dict[str, KernelFallback]) -> list[str]:
    """Return one notice for all of `fallbacks`, or none if it is empty."""
    others = f" and {len(fallbacks) - 1} more" if len(fallbacks) > 1 else ""
    first_items = islice(fallbacks.items(), 1)
    return [f"a fallback kernel runs {node_id}{others}. {fallback.reason}" for node_id, fallback in first_items]


def _lower_limits(
    current: Target, code: GeneratedKernel, resources: KernelResources, device_target: Target
) -> Iterable[Target]:
    """Yield targets with ever lower limits. Some kernels use less local memory only in a smaller work-group."""
    group_size = min(current.group_size, floor_to_power_of_two(resources.max_group_size))
    if (excess_bytes := resources.local_bytes - device_target.local_bytes) > 0:
        current = replace(current, local_bytes=max(code.local_bytes - excess_bytes, 0))
    while group_size:
        yield replace(current, group_size=group_size)
        group_size //= 2
