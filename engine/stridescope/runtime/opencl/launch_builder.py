"""Building a plan's programs, and grouping its kernels into launches."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyopencl as cl

from stridescope.codegen.persistent_kernel import build_persistent_kernels, get_max_group_count
from stridescope.codegen.prelude import prepend_prelude
from stridescope.codegen.writer import render_prelude
from stridescope.ir import dims
from stridescope.ir.types import Array
from stridescope.runtime.opencl import kernel_limits, pocl_compilers
from stridescope.runtime.opencl.arguments import ArgumentTable, KernelLaunch, KernelStep
from stridescope.runtime.opencl.compiler_warnings import BuildWarning, format_notice, load_warnings
from stridescope.runtime.opencl.custom_kernels import build_custom_kernels, load_custom_warnings
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from stridescope.runtime.opencl.invoker_cache import create_kernel, set_scalar_dtypes
from stridescope.runtime.opencl.memory import OpenclMemory
from stridescope.runtime.opencl.persistent_launch import PersistentLaunch, PersistentLauncher
from stridescope.runtime.opencl.program_cache import ignore_compiler_warnings

_GPU_BUILD_THREAD_COUNT = 8
_MIN_PERSISTENT_STEP_COUNT = 3


class LaunchBuilder:
    def __init__(self, device: OpenclDeviceBase, steps: Sequence[KernelStep], memory: OpenclMemory) -> None:
        target = device.target
        self._max_group_counts = {step: get_max_group_count(step.code, target) for step in steps}
        """The largest grid with which each step joins a persistent kernel."""
        if target.is_gpu:
            self._exclude_isolated_steps(steps)
        # A node with a custom kernel keeps its generated one in the program, which is then already in the cache.
        persistent_codes, standalone_sources = [], {}
        for step, limit in self._max_group_counts.items():
            min_group_count, max_group_count = dims.get_bounds(dims.product(step.code.group_counts))
            if limit and min_group_count <= limit:
                persistent_codes.append(step.code)
            if not limit or max_group_count > limit:
                standalone_sources[step.code.name] = step.code.source
        persistent_kernels = build_persistent_kernels(persistent_codes, target)
        prelude = render_prelude(target)
        texts = [*(kernel.source for kernel in persistent_kernels), "\n".join(standalone_sources.values())]
        self._device, self._sources = device, [prepend_prelude(prelude, text) for text in texts if text]
        self._programs = _build_programs(device, self._sources, len(persistent_kernels))
        self._persistent_launchers: dict[str, list[PersistentLauncher]] = {}
        """By kernel name, the launchers that have the kernel."""
        for kernel, program in zip(persistent_kernels, self._programs, strict=False):
            launcher = PersistentLauncher(kernel, program, memory)
            for name in kernel.function_indices:
                self._persistent_launchers.setdefault(name, []).append(launcher)
        self._kernels: dict[KernelStep, cl.Kernel] = {}

    def query_kernel_resources(self, name: str) -> kernel_limits.KernelResources:
        """Return the driver's figures for the standalone kernel `name`."""
        return kernel_limits.query_kernel_resources(create_kernel(self._programs[-1], name), self._device.handle)

    def list_warning_notices(self) -> list[str]:
        """Return a line for the compiler's warnings about the generated kernels, and one for each edited kernel's."""
        device = self._device
        # The line numbers refer to a whole program, which the user does not see.
        messages = (warning.message for source in self._sources for warning in load_warnings(device.handle, source))
        warnings = {"the generated kernels": [BuildWarning(None, message) for message in dict.fromkeys(messages)]}
        for node in {step.node: None for step in self._max_group_counts if step.node.custom_source}:
            warnings[f"the kernel for {node.id}"] = load_custom_warnings(device, node.custom_source or "")
        return [format_notice(subject, items) for subject, items in warnings.items() if items]

    def build_launches(self, table: ArgumentTable) -> Iterator[KernelLaunch]:
        group_counts = table.group_counts.prod(axis=1).tolist()
        candidates: list[Sequence[PersistentLauncher | None]] = [
            self._persistent_launchers[step.code.name] if group_count <= self._max_group_counts[step] else [None]
            for step, group_count in zip(table.steps, group_counts, strict=True)
        ]

        def find_end(launcher: PersistentLauncher | None) -> int:
            return next((row for row in range(start, len(table)) if launcher not in candidates[row]), len(table))

        start = 0
        while start < len(table):
            launcher, end = max(((launcher, find_end(launcher)) for launcher in candidates[start]), key=itemgetter(1))
            rows, start = table[start:end], end
            yield from launcher.build_launches(rows) if launcher else self._build_single_launches(rows)

    def _exclude_isolated_steps(self, steps: Sequence[KernelStep]) -> None:
        """Make short sequences between standalone kernels standalone too: a persistent kernel starts more slowly."""

        def can_join(step: KernelStep) -> bool:
            limit = self._max_group_counts[step]
            return bool(limit) and dims.get_bounds(dims.product(step.code.group_counts))[0] <= limit

        # A standalone variant for other sizes does not interrupt a sequence.
        candidates = (step for step in steps if can_join(step) or step.invocation.condition == 1)
        for _, group in groupby(candidates, can_join):
            if len(sequence := list(group)) < min(_MIN_PERSISTENT_STEP_COUNT, len(steps)):
                self._max_group_counts |= dict.fromkeys(sequence, 0)

    def resize_launches(
        self, launches: Sequence[KernelLaunch], old_table: ArgumentTable, table: ArgumentTable
    ) -> list[KernelLaunch]:
        """Return the launches of `table`, and reuse those of `old_table` if only sizes differ, as in decoding."""
        if not table.has_same_memory(old_table):
            return list(self.build_launches(table))
        group_counts, old_group_counts = table.group_counts.prod(axis=1), old_table.group_counts.prod(axis=1)
        for row in np.flatnonzero(group_counts != old_group_counts).tolist():
            limit = self._max_group_counts[table.steps[row]]
            if (group_counts[row] <= limit) != (old_group_counts[row] <= limit):
                return list(self.build_launches(table))
        resized, start = list[KernelLaunch](), 0
        for launch in launches:
            rows, start = table[start : start + len(launch.steps)], start + len(launch.steps)
            resized += (
                [launch.write_sizes(rows)]
                if isinstance(launch, PersistentLaunch)
                else self._build_single_launches(rows)
            )
        return resized

    def add_to_arguments(
        self, launches: Sequence[KernelLaunch], table: ArgumentTable, deltas: Array
    ) -> list[KernelLaunch]:
        """Update `launches` to `table`, whose arguments are theirs plus `deltas`. They keep their kernels and grids."""
        updated, end = list[KernelLaunch](), 0
        for launch in launches:
            rows, end = slice(end, end + len(launch.steps)), end + len(launch.steps)
            if not deltas[rows].any():
                updated.append(launch)
            elif isinstance(launch, PersistentLaunch):
                updated.append(launch.add_to_arguments(deltas[rows]))
            else:
                updated += self._build_single_launches(table[rows])
        return updated

    def register_custom_kernels(self) -> None:
        """Build the edited sources, which then replace their nodes' generated kernels."""
        custom_steps = (step for step in self._max_group_counts if step.node.custom_source is not None)
        for node, group in groupby(custom_steps, lambda step: step.node):
            node_steps = list(group)
            for step, kernel in zip(node_steps, build_custom_kernels(self._device, node, node_steps), strict=True):
                self._max_group_counts[step] = 0
                self._register_kernel(step, kernel)

    def _register_kernel(self, step: KernelStep, kernel: cl.Kernel) -> None:
        dtypes = [None if "*" in type else np.int64 if "long" in type else np.int32 for type, _ in step.code.parameters]
        set_scalar_dtypes(kernel, dtypes)
        self._kernels[step] = kernel

    def _build_single_launches(self, table: ArgumentTable) -> Iterator[KernelLaunch]:
        arguments = table.arguments.astype(object)
        arguments[table.is_buffer] = np.array(table.buffers, object)[table.arguments[table.is_buffer]]
        for step, values, group_counts in zip(
            table.steps, arguments.tolist(), table.group_counts.tolist(), strict=True
        ):
            code, rank = step.code, len(step.code.group_counts)
            if step not in self._kernels:
                self._register_kernel(step, create_kernel(self._programs[-1], code.name))
            self._kernels[step].set_args(*values[: len(code.parameters)])
            global_size, local_size = (group_counts[0] * code.group_size, *group_counts[1:]), (code.group_size, 1, 1)
            yield KernelLaunch([step], self._kernels[step], global_size[:rank], local_size[:rank])


def _build_programs(device: OpenclDeviceBase, sources: Sequence[str], persistent_count: int) -> list[cl.Program]:
    """Return a program for each source. The first `persistent_count` sources are persistent kernels."""
    target = device.target
    if target.is_gpu:
        # The threads' own warning contexts overlap, so only this outer one restores the original filters.
        with ignore_compiler_warnings(), ThreadPoolExecutor(_GPU_BUILD_THREAD_COUNT) as pool:
            return list(pool.map(device.build_program, sources))
    programs = {}
    persistent_sources = sources[:persistent_count]
    for source in pocl_compilers.distribute_sources(device.handle, persistent_sources, target.compiler_count):
        programs[source] = device.build_program(source)
        pocl_compilers.compile_persistent_kernel(device.context, programs[source])
    return [programs.get(source) or device.build_program(source) for source in sources]
