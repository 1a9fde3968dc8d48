"""Running a plan on an OpenCL device. All kernels are built once; a new shape only changes their arguments."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import override

import numpy as np
import pyopencl as cl

from stridescope.codegen.kernel_spec import build_invocations
from stridescope.codegen.registry import expand_variants, generate_kernel
from stridescope.errors import InputError
from stridescope.ir.graph import Graph, Node
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array
from stridescope.messages import ProgressMessage
from stridescope.ops.base import Constant, Input, Output, ShapeValue
from stridescope.runtime.binding import Binding
from stridescope.runtime.control_flow import ControlFlow
from stridescope.runtime.executor import DeviceExecutor, ExecutionCursor, KernelFallback, Trace
from stridescope.runtime.memory_accessor import POISON
from stridescope.runtime.opencl.arguments import ArgumentTable, KernelLaunch, KernelStep, StepTable
from stridescope.runtime.opencl.device_base import OpenclDeviceBase
from stridescope.runtime.opencl.enqueue import EnqueueFunction, create_enqueue_function
from stridescope.runtime.opencl.extrapolation import ArgumentExtrapolator, add_increments, resize_in_place
from stridescope.runtime.opencl.kernel_limits import find_fallbacks, format_fallback_notices
from stridescope.runtime.opencl.launch_builder import LaunchBuilder
from stridescope.runtime.opencl.memory import OpenclMemory
from stridescope.runtime.opencl.memory_accessor import OpenclMemoryAccessor
from stridescope.runtime.opencl.profiling import Profiler
from stridescope.runtime.opencl.transfers import Transfers
from stridescope.runtime.reference import format_index_error
from stridescope.target import Target

_HOST_VALUE_NAME = ""


@dataclass(frozen=True)
class _BoundSegment:
    """One segment's kernel arguments and transfers, for one binding."""

    binding: Binding
    buffers: list[cl.Buffer]
    arguments: ArgumentTable
    launch_builder: LaunchBuilder
    queue: cl.CommandQueue
    inputs: Transfers
    """The model's inputs, or the value of the host node that starts a later segment."""
    outputs: Transfers
    """Empty except in the last segment."""

    @cached_property
    def can_fault(self) -> bool:
        return any(step.code.can_fault for step in self.arguments.steps)

    @cached_property
    def launches(self) -> list[KernelLaunch]:
        return list(self.launch_builder.build_launches(self.arguments))

    def reuse_launches(self, previous: "_BoundSegment | None") -> None:
        """Take over the launches of `previous`, which must not run afterward."""
        if previous and "launches" in vars(previous):
            launches = self.launch_builder.resize_launches(previous.launches, previous.arguments, self.arguments)
            vars(self)["launches"] = launches

    @cached_property
    def enqueue_all(self) -> EnqueueFunction:
        launches = ((launch.kernel, launch.global_size, launch.local_size) for launch in self.launches)
        return create_enqueue_function(self.queue, launches)

    def extrapolate(self, binding: Binding, deltas: Array, inputs: Transfers, outputs: Transfers) -> "_BoundSegment":
        """Return the segment for `binding`, whose arguments differ by `deltas`. This one must not run afterward."""
        arguments = replace(self.arguments, arguments=self.arguments.arguments + deltas)
        bound = _BoundSegment(binding, self.buffers, arguments, self.launch_builder, self.queue, inputs, outputs)
        launches = self.launch_builder.add_to_arguments(self.launches, arguments, deltas)
        vars(bound).update(launches=launches, enqueue_all=self.enqueue_all, can_fault=self.can_fault)
        return bound

    @cached_property
    def rows_by_node(self) -> dict[str, slice]:
        rows: dict[str, slice] = {}
        for row, step in enumerate(self.arguments.steps):
            rows[step.node.id] = slice(rows.get(step.node.id, slice(row, row)).start, row + 1)
        return rows


def generate_node_steps(
    graph: Graph, node: Node, target: Target, fallback: KernelFallback | None = None
) -> list[KernelStep]:
    """Generate a kernel for every variant of every launch that the node may need."""
    if fallback:
        node, target = node.copy_with(kernel=fallback.kernel), fallback.target
    kernel_name = node.kernel or ""
    return [
        KernelStep(node, variant, generate_kernel(kernel_name, variant.spec, target))
        for invocation in build_invocations(graph, node)
        for variant in expand_variants(kernel_name, invocation, target)
    ]


class OpenclExecutor(DeviceExecutor):
    def __init__(self, graph: Graph, device: OpenclDeviceBase, poison_unused_memory: bool = False) -> None:
        super().__init__(graph)
        self.device, self._poison_unused_memory = device, poison_unused_memory
        self.memory = OpenclMemory(device, graph)
        self._queue = self.memory.queue
        self._profiling_queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        inputs = {node.op.name: node for node in graph if isinstance(node.op, Input)}
        self._inputs = {name: node for name, node in inputs.items() if not node.alias}
        self._cache_inputs = {name: node for name, node in inputs.items() if node.alias}
        """A decoder's cache, which is uploaded only by a run that has all of it among its inputs."""
        self._outputs = {node.op.name: graph[node.inputs[0]] for node in graph if isinstance(node.op, Output)}
        self._step_tables: list[StepTable] = []
        """One for each segment."""
        self._launch_builder: LaunchBuilder | None = None
        self._bound_segments: dict[int, _BoundSegment] = {}
        self._bound_components: dict[frozenset[str], _BoundSegment] = {}
        self._extrapolator: ArgumentExtrapolator | None = None
        self._host_fault = self.memory.allocate_host_array((1,), np.dtype(np.int32))

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            self._bound_segments.clear()
            raise self.device.convert_error(error) from error

    @override
    def prepare(self) -> Iterator[ProgressMessage]:
        if self._launch_builder is not None:
            return
        with self._convert_errors(), ThreadPoolExecutor(1) as pool:
            steps = self._generate_steps()
            # The driver compiles while the weights load.
            launch_builder = pool.submit(LaunchBuilder, self.device, list(chain.from_iterable(steps)), self.memory)
            for loaded_count in self.memory.load_weights():
                yield ProgressMessage("Loading weights", loaded_count, len(self.memory.weights))
            yield ProgressMessage("Building kernels")
            self._step_tables = [StepTable(segment_steps, self.memory) for segment_steps in steps]
            builder = launch_builder.result()
            while fallbacks := self._find_new_fallbacks(steps, builder):
                self.kernel_fallbacks |= fallbacks
                steps = self._generate_steps()
                self._step_tables = [StepTable(segment_steps, self.memory) for segment_steps in steps]
                builder = LaunchBuilder(self.device, list(chain.from_iterable(steps)), self.memory)
            builder.register_custom_kernels()
            self.build_notices = [*format_fallback_notices(self.kernel_fallbacks), *builder.list_warning_notices()]
            self._launch_builder = builder

    def _generate_steps(self) -> list[list[KernelStep]]:
        """Return the steps of each segment."""
        graph, target, fallbacks = self.graph, self.device.target, self.kernel_fallbacks
        return [
            [
                step
                for node in segment.nodes
                for step in generate_node_steps(graph, node, target, fallbacks.get(node.id))
            ]
            for segment in graph.segments
        ]

    def _find_new_fallbacks(self, steps: list[list[KernelStep]], builder: LaunchBuilder) -> dict[str, KernelFallback]:
        if not (target := self.device.target).checks_built_kernels:
            return {}
        query_resources = cache(builder.query_kernel_resources)
        return find_fallbacks(chain.from_iterable(steps), query_resources, target, self.kernel_fallbacks)

    def _bind_segment(self, binding: Binding, waits: bool = True) -> _BoundSegment:
        """Without `waits`, the result is valid only for commands on `_queue`."""
        bound = self._bound_segments.pop(binding.segment_index, None)
        if bound is None or bound.binding is not binding or bound.buffers != self._get_allocations(binding):
            previous, bound = bound, self._set_arguments(binding)
            bound.reuse_launches(previous)
        elif not binding.segment_index:
            return self._bound_segments.setdefault(0, bound)
        # A later segment's allocations may have served another branch since it last ran.
        self.memory.zero_halos(self._queue, binding)
        if waits:
            self._queue.finish()
        return self._bound_segments.setdefault(binding.segment_index, bound)

    def _get_allocations(self, binding: Binding) -> list[cl.Buffer]:
        return self.memory.get_used_allocations(binding)

    def _set_arguments(self, binding: Binding) -> _BoundSegment:
        assert self._launch_builder is not None
        self._bound_components.clear()
        if self._extrapolator:
            self._extrapolator.invalidate()
        self.memory.reserve_cache(binding.sizes)
        self.memory.reserve_arena(binding, use_exact_sizes=self._poison_unused_memory and not binding.segment_index)
        arguments = self._step_tables[binding.segment_index].bind_arguments(binding)
        transfers = self._plan_transfers(binding)
        return _BoundSegment(
            binding, self._get_allocations(binding), arguments, self._launch_builder, self._queue, *transfers
        )

    def _plan_transfers(self, binding: Binding) -> tuple[Transfers, Transfers]:
        segments = self.graph.segments
        inputs = {_HOST_VALUE_NAME: segments[binding.segment_index].nodes[0]} if binding.segment_index else self._inputs
        outputs = self._outputs if binding.segment_index == len(segments) - 1 else {}
        # A batched upload zeroes the gaps between tensors, which would erase the poison.
        is_batched = not self._poison_unused_memory
        return Transfers(self.memory, binding, inputs, is_batched), Transfers(self.memory, binding, outputs, is_batched)

    def _upload_inputs(
        self, queue: cl.CommandQueue, bound: _BoundSegment, arrays: Mapping[str, Array]
    ) -> list[cl.Event]:
        if self._poison_unused_memory:
            for allocation in self.memory.allocations[bound.binding.segment_allocations.start :]:
                self.memory.fill_buffer(queue, allocation, POISON, 0, allocation.size)
            self.memory.zero_halos(queue, bound.binding)
        uploads = bound.inputs.upload(queue, arrays)
        if self._cache_inputs and self._cache_inputs.keys() <= arrays.keys():
            uploads += Transfers(self.memory, bound.binding, self._cache_inputs).upload(queue, arrays)
        return uploads

    @override
    def read_value(self, binding: Binding, node_id: str) -> Array:
        op = self.graph[node_id].op
        if isinstance(op, Constant | ShapeValue):
            return op.bind_symbols(binding.sizes).evaluate([])
        with self._convert_errors():
            arrays, _ = Transfers(self.memory, binding, {node_id: self.graph[node_id]}).download(self._queue)
            self._queue.finish()
        return arrays[node_id]

    def _wait_for_completion(
        self, queue: cl.CommandQueue, bound: _BoundSegment, events: list[cl.Event]
    ) -> list[cl.Event]:
        """Wait for the queue, and return the fault download's event, if any. Raise InputError for a bad index."""
        fault_downloads = self._download_fault(queue, bound)
        queue.finish()
        if events:
            # Only a kernel's event reports that it failed to run.
            cl.wait_for_events(events)
        self._raise_fault(queue, bound)
        return fault_downloads

    def _download_fault(self, queue: cl.CommandQueue, bound: _BoundSegment) -> list[cl.Event]:
        fault = self._host_fault
        fault[0] = 0
        return [cl.enqueue_copy(queue, fault, self.memory.fault, is_blocking=False)] if bound.can_fault else []

    def _raise_fault(self, queue: cl.CommandQueue, bound: _BoundSegment) -> None:
        if (fault := self._host_fault)[0]:
            self.memory.fill_buffer(queue, self.memory.fault, 0, 0, fault.nbytes)
            queue.finish()
            step = self._step_tables[bound.binding.segment_index].steps[fault[0] - 1]
            raise InputError(format_index_error(self.graph, step.node.id, bound.binding.sizes))

    @override
    def run(self, binding: Binding, inputs: Mapping[str, Array], trace: Trace | None = None) -> dict[str, Array]:
        queue = self._profiling_queue if trace else self._queue
        first_binding, last_segment_index = binding, len(self.graph.segments) - 1
        control_flow = ControlFlow(self.graph, binding.sizes, lambda node_id: self.read_value(binding, node_id))
        host_start = time.perf_counter()
        with self._convert_errors():
            for segment_index, host_value in chain([(0, None)], control_flow) if last_segment_index else [(0, None)]:
                binding = binding.get_successor(*control_flow.execution_history[-1]) if segment_index else binding
                bound = self._bind_segment(binding)
                if trace and host_value is not None:
                    host_us = (time.perf_counter() - host_start) * 1e6
                    trace.add_span(self.graph.segments[segment_index].nodes[0].id, trace.busy_us, host_us)
                    trace.busy_us += host_us
                arrays = inputs if host_value is None else {_HOST_VALUE_NAME: host_value}
                profiler = Profiler(queue, self.device.uses_host_clock) if trace else None
                uploads = self._upload_inputs(queue, bound, arrays)
                kernels = profiler.enqueue_launches(bound.launches) if profiler else bound.enqueue_all()
                outputs, downloads = bound.outputs.download(queue)
                fault_downloads = self._wait_for_completion(queue, bound, kernels)
                if trace and profiler:
                    profiler.record_trace(trace, bound.launches, uploads, kernels, downloads + fault_downloads)
                host_start = time.perf_counter()
        first_binding.execution_history[:] = control_flow.execution_history
        return outputs

    @override
    def run_and_prebind(
        self,
        binding: Binding,
        inputs: Mapping[str, Array],
        increments: Mapping[str, int] | None,
        store_successor: Callable[[Binding], None],
    ) -> dict[str, Array]:
        with self._convert_errors():
            bound = self._bind_segment(binding)
            events = [*self._upload_inputs(self._queue, bound, inputs), *bound.enqueue_all()]
            outputs, downloads = bound.outputs.download(self._queue)
            events += [*downloads, *self._download_fault(self._queue, bound)]
            self._queue.flush()
            # The queue is in order, so the next run's tables are written only after this run.
            if increments is not None and (successor := self._prebind_successor(bound, increments)):
                store_successor(successor)
            if downloads:
                cl.wait_for_events(events)
            else:
                self._queue.finish()
            self._raise_fault(self._queue, bound)
        return outputs

    def _prebind_successor(self, bound: _BoundSegment, increments: Mapping[str, int]) -> Binding | None:
        """Bind the sizes of `bound` plus `increments`, if they are valid and fit the same memory."""
        binding, values = bound.binding, add_increments(bound.binding, increments)
        self._extrapolator = self._extrapolator or ArgumentExtrapolator(self._step_tables[0], self.memory)
        if (deltas := self._extrapolator.get_deltas(binding, bound.arguments, increments)) is not None:
            binding = replace(binding, sizes=SymbolBindings(values))
            del self._bound_segments[0]
            bound = self._bound_segments[0] = bound.extrapolate(binding, deltas, *self._plan_transfers(binding))
            self.memory.zero_halos(self._queue, binding)
        elif resized := resize_in_place(self.memory, binding, values):
            bound = self._bind_segment(resized, waits=False)
        else:
            return None
        bound.inputs.prepare_staging()
        return bound.binding

    @override
    def run_component(
        self, binding: Binding, node_ids: frozenset[str], inputs: Mapping[str, Array]
    ) -> dict[str, Array]:
        with self._convert_errors():
            whole = self._bind_segment(binding)
            if (bound := self._bound_components.get(node_ids)) is None:
                bound = self._bound_components[node_ids] = self._bind_component(whole, node_ids)
            uploads = bound.inputs.upload(self._queue, inputs)
            kernels = bound.enqueue_all()
            outputs, _ = bound.outputs.download(self._queue)
            self._wait_for_completion(self._queue, bound, [*uploads, *kernels])
        return outputs

    def _bind_component(self, whole: _BoundSegment, node_ids: frozenset[str]) -> _BoundSegment:
        nodes = [self.graph[node_id] for node_id in node_ids]
        spans = filter(None, map(whole.rows_by_node.get, node_ids))
        rows = np.array(sorted(row for span in spans for row in range(span.start, span.stop)), np.intp)
        inputs = {node.op.name: node for node in nodes if isinstance(node.op, Input)}
        outputs = {node.op.name: self._outputs[node.op.name] for node in nodes if isinstance(node.op, Output)}
        transfers = [Transfers(self.memory, whole.binding, boundary) for boundary in (inputs, outputs)]
        return replace(whole, arguments=whole.arguments[rows], inputs=transfers[0], outputs=transfers[1])

    @override
    def create_cursor(self, binding: Binding, inputs: Mapping[str, Array]) -> "OpenclCursor":
        self._bound_segments.clear()
        with self._convert_errors():
            bound = self._bind_segment(binding)
            self._wait_for_completion(self._queue, bound, self._upload_inputs(self._queue, bound, inputs))
        return OpenclCursor(self, binding)

    @override
    def create_memory_accessor(self) -> OpenclMemoryAccessor:
        return OpenclMemoryAccessor(self.memory)

    @override
    def launch_nodes(self, binding: Binding, nodes: Sequence[Node], host_value: Array | None = None) -> None:
        with self._convert_errors():
            bound = self._bound_segments.get(binding.segment_index)
            if host_value is not None or bound is None or bound.binding is not binding:
                bound = self._bind_segment(binding)
            events = []
            if host_value is not None:
                events += self._upload_inputs(self._queue, bound, {_HOST_VALUE_NAME: host_value})
            spans = [bound.rows_by_node[node.id] for node in nodes if node.id in bound.rows_by_node] or [slice(0)]
            arguments = bound.arguments[spans[0].start : spans[-1].stop]
            # The list keeps each launch's buffers alive until its kernel has finished.
            launches = list(bound.launch_builder.build_launches(arguments))
            events += [launch.enqueue(self._queue) for launch in launches]
            self._wait_for_completion(self._queue, bound, events)


class OpenclCursor(ExecutionCursor):
    def __init__(self, executor: OpenclExecutor, binding: Binding) -> None:
        super().__init__(binding)
        self._executor = executor

    @override
    def _run_node(self, node: Node, host_value: Array | None) -> None:
        if not node.is_free:
            self._executor.launch_nodes(self.binding, [node], host_value)

    @override
    def _run_nodes(self, nodes: Sequence[Node]) -> None:
        self._executor.launch_nodes(self.binding, nodes)

    @override
    def read_value(self, node_id: str) -> Array:
        source = self.graph[node_id]
        return self._executor.read_value(self.binding, source.inputs[0] if isinstance(source.op, Output) else node_id)
