"""A fully compiled graph on one device, with its executor and its cache of bindings."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from stridescope.errors import StridescopeError
from stridescope.ir.graph import Graph
from stridescope.ir.types import Array
from stridescope.runtime.binding import Binder, Binding
from stridescope.runtime.device import Device
from stridescope.runtime.executor import ExecutionCursor, Executor, Trace
from stridescope.runtime.inputs import get_declared_inputs, infer_symbol_values

_MAX_CACHED_BINDINGS = 64


@dataclass(frozen=True)
class SanitizerOptions:
    """Slow settings that expose a kernel's invalid memory accesses."""

    poison_unused_memory: bool = False
    """Fill unused device memory with NaN before each run."""
    isolate_buffers: bool = False
    """Give each buffer an allocation of its exact size, so that an overrun leaves the allocation."""


class Executable:
    def __init__(self, graph: Graph, device: Device, sanitizer: SanitizerOptions | None = None) -> None:
        self.graph, self.device = graph, device
        self.inputs = get_declared_inputs(graph)
        self._sanitizer = sanitizer or SanitizerOptions()
        self._bindings: OrderedDict[Hashable, Binding] = OrderedDict()

    @property
    def executor(self) -> Executor:
        self.device.check_available()
        return self._executor

    @cached_property
    def _executor(self) -> Executor:
        return self.device.create_executor(self.graph, self._sanitizer.poison_unused_memory)

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self.graph, self.device.max_allocation_bytes, self._sanitizer.isolate_buffers)

    def bind_inputs(self, inputs: Mapping[str, Array]) -> Binding:
        """Resolve the symbols and plan the memory for a set of inputs.

        Args:
            inputs: An array of the declared dtype for every input.

        Returns:
            The binding of the first segment.

        Raises:
            InputError: A shape contradicts the model, or a tensor would be too large.
            DeviceError: A buffer exceeds the device's maximum allocation size.
        """
        key = tuple((inputs[name].shape, type.values and inputs[name].tobytes()) for name, type in self.inputs.items())
        if key not in self._bindings:
            self._bindings[key] = self._binder.bind_first_segment(infer_symbol_values(self.inputs, inputs))
            if len(self._bindings) > _MAX_CACHED_BINDINGS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        return self._bindings[key]

    def run(self, inputs: Mapping[str, Array], trace: Trace | None = None) -> dict[str, Array]:
        """Run the graph once. The first call builds the kernels and loads the weights.

        Args:
            inputs: An array of the declared dtype for every input.
            trace: If given, the run is profiled into it.

        Returns:
            Arrays by output name, which the caller owns.

        Raises:
            InputError: A shape contradicts the model, or an index is out of range.
            DeviceError: Memory is insufficient, or a kernel fails to build or launch.
        """
        binding = self.bind_inputs(inputs)
        return self.prepare_executor().run(binding, inputs, trace)

    def create_cursor(self, inputs: Mapping[str, Array]) -> ExecutionCursor:
        """Start a run that advances one node at a time. The arguments and errors are those of `run`."""
        binding = self.bind_inputs(inputs)
        return self.prepare_executor().create_cursor(binding, inputs)

    def generate_kernel_source(self, node_id: str) -> str | None:
        """Return None if the node does not exist, or launches no kernel."""
        if node_id not in self.graph.nodes:
            return None
        fallback = None
        if self.device.target.checks_built_kernels and not self.graph[node_id].is_free:
            # Only the build shows which kernel runs. The source of a plan that does not build is still of use.
            with suppress(StridescopeError):
                fallback = self.prepare_executor().kernel_fallbacks.get(node_id)
        return self.device.generate_kernel_source(self.graph, self.graph[node_id], fallback)

    def prepare_executor(self) -> Executor:
        executor = self.executor
        for _ in executor.prepare():
            pass
        return executor
