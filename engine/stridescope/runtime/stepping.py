"""Running a plan one node at a time, so that its buffers can be read in between."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, override

import numpy as np

from stridescope.errors import InputError
from stridescope.ir.graph import Graph, Node
from stridescope.ir.layout import Layout
from stridescope.ir.types import DTYPES, Array
from stridescope.messages import KernelEndMessage, KernelStartMessage, NoticeMessage, ProgressGenerator, ProgressMessage
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.host import HostOp, RandomCall
from stridescope.runtime.binding import Binding
from stridescope.runtime.executable import Executable
from stridescope.runtime.executor import DeviceExecutor, ExecutionCursor
from stridescope.runtime.memory_accessor import GUARD_BYTES, POISON, DeviceBuffer, MemoryAccessor
from stridescope.runtime.memory_planner import compute_buffer_bytes
from stridescope.runtime.strided_view import StridedView


def has_value(node: Node) -> bool:
    """Return whether a run computes the node's value."""
    return not isinstance(node.op, Input | Output | Constant)


def needs_kernel(node: Node) -> bool:
    """Return whether a device launches a kernel for the node."""
    return not (node.is_free or isinstance(node.op, HostOp))


def has_random_nodes(graph: Graph) -> bool:
    return bool(graph.find_nodes(RandomCall))


class StepExecutor[PlanType: Executable]:
    """Any other run of the plan overwrites this one's buffers; call `invalidate_state` after one."""

    def __init__(self, plan: PlanType, inputs: Mapping[str, Array]) -> None:
        self.plan, self.inputs, self.graph = plan, inputs, plan.graph
        self.execution_history: list[Node] = []
        """The nodes that have run."""
        self._cursor: ExecutionCursor | None = None

    @staticmethod
    def from_plan[Type: Executable](plan: Type, inputs: Mapping[str, Array]) -> "StepExecutor[Type]":
        return DeviceStepExecutor(plan, inputs) if plan.device.has_kernels else StepExecutor(plan, inputs)

    @property
    def cursor(self) -> ExecutionCursor:
        assert self._cursor is not None
        return self._cursor

    @property
    def next_node(self) -> Node | None:
        return self.cursor.next_node

    @property
    def binding(self) -> Binding:
        return self.cursor.binding

    @property
    def position(self) -> int:
        """The index in the graph of the last node that ran, or -1."""
        return self.positions[self.execution_history[-1].id] if self.execution_history else -1

    @cached_property
    def positions(self) -> dict[str, int]:
        return {node_id: position for position, node_id in enumerate(self.graph.nodes)}

    @cached_property
    def last_use_positions(self) -> dict[str, int]:
        """The position of each value's last consumer. Outputs are read after the last node."""
        last_uses = dict(self.positions)
        for position, node in enumerate(self.graph):
            for source in node.inputs:
                last_uses[source] = max(last_uses[source], len(self.graph) if isinstance(node.op, Output) else position)
        return last_uses

    def report_progress(self, label: str) -> ProgressGenerator[None]:
        return _throttle_progress(ProgressMessage(label, self.position + 1, len(self.graph)))

    def invalidate_state(self) -> None:
        self._cursor, self.execution_history = None, []

    def restart(self) -> ProgressGenerator[None]:
        self.invalidate_state()
        for progress in self.plan.executor.prepare():
            yield from _throttle_progress(progress)
        yield from map(NoticeMessage, self.plan.executor.build_notices)
        self._prepare_segment(self.plan.bind_inputs(self.inputs))
        self._cursor = self.plan.create_cursor(self.inputs).seed_random_nodes()

    def step(self) -> ProgressGenerator[Node]:
        node = self.next_node
        assert node is not None
        if isinstance(node.op, HostOp):
            self._prepare_segment(self.binding)
        else:
            self._release_dead_buffers()
        try:
            yield from self._launch_with_notices(node, self.cursor.step)
        except BaseException:
            self._cursor = None
            raise
        self.execution_history.append(node)
        return node

    def run_unchecked_until(self, node: Node) -> list[Node]:
        """Run and return the nodes before `node`, without notices or poison.

        They must be device nodes of the current segment, whose kernels have run before.
        """
        nodes = self.cursor.run_nodes(self.positions[node.id] - self.position - 1)
        self.execution_history += nodes
        return nodes

    def replay_steps(self, step_count: int, label: str = "Running") -> ProgressGenerator[None]:
        """Run until `step_count` nodes have run in total. Restart first if more than that already have."""
        if self._cursor is None or step_count < len(self.execution_history):
            yield from self.restart()
        while len(self.execution_history) < step_count and self.next_node:
            yield from self.report_progress(label)
            yield from self.step()

    def run_to_node(self, node: Node) -> ProgressGenerator[None]:
        """Run until `node` is the last node that ran. Restart first if execution is past it."""
        if self._cursor is None or (self.position > self.positions[node.id] and not isinstance(node.op, Constant)):
            yield from self.restart()
        while not isinstance(node.op, Constant) and self.execution_history[-1:] != [node]:
            if not self.next_node:
                raise InputError(f"{node.id} does not run with these inputs")
            yield from self.replay_steps(len(self.execution_history) + 1)

    def read_value(self, node: Node) -> Array:
        """Return the current contents of the node's memory, which a later node may have overwritten."""
        return self.cursor.read_value(node.id)

    def _launch_with_notices(self, node: Node, launch: Callable[[], None]) -> ProgressGenerator[None]:
        is_device_launch = self.plan.device.has_kernels and needs_kernel(node)
        if is_device_launch:
            yield KernelStartMessage(node.id)
        launch()
        if is_device_launch:
            yield KernelEndMessage()

    def _prepare_segment(self, binding: Binding) -> None:
        """Allocate and poison the memory of the binding's last segment."""

    def _release_dead_buffers(self) -> None:
        """Release the buffers whose last use was the last node that ran."""


def _throttle_progress(progress: ProgressMessage) -> ProgressGenerator[None]:
    # A progress bar shows at most 100 steps.
    if progress.completed_count % (progress.total_count // 100 + 1) == 0:
        yield progress


class DeviceStepExecutor[PlanType: Executable](StepExecutor[PlanType]):
    """For a device that has kernels. Unused memory is poisoned, and each allocation is followed by a guard."""

    def __init__(self, plan: PlanType, inputs: Mapping[str, Array]) -> None:
        super().__init__(plan, inputs)
        self.owners_by_last_use: dict[int, list[Node]] = {}
        """The current segment's buffer owners, by the position of their last use."""
        self._has_front_guards = False

    def enable_front_guards(self) -> None:
        """From the next restart, precede each allocation with a guard too, for `find_underrun_offsets`."""
        self._has_front_guards = True

    @property
    @override
    def cursor(self) -> ExecutionCursor:
        self.plan.device.check_available()
        return super().cursor

    @property
    def memory(self) -> MemoryAccessor[Any]:
        self.plan.device.check_available()
        return self._memory

    @cached_property
    def _memory(self) -> MemoryAccessor[Any]:
        return self._executor.create_memory_accessor()

    @property
    def _executor(self) -> DeviceExecutor:
        executor = self.plan.executor
        assert isinstance(executor, DeviceExecutor)
        return executor

    @override
    def _prepare_segment(self, binding: Binding) -> None:
        self.owners_by_last_use = {}
        for owner in binding.buffers:
            assert owner.lifetime is not None
            self.owners_by_last_use.setdefault(owner.lifetime[1], []).append(owner)
        self.memory.reserve_guarded_arena(binding, self._has_front_guards)

    @override
    def _release_dead_buffers(self) -> None:
        """Poison them, so that an element which a later node leaves unwritten is not mistaken for a value."""
        for owner in self.owners_by_last_use.get(self.position, ()):
            buffer, start = self.memory.locate_value(self.binding, owner.id)
            self.memory.fill_bytes(buffer, POISON, start, self.binding.buffer_sizes[owner.id])

    def find_underrun_offsets(self, allocation_index: int) -> Array:
        """Return the negative offsets of the bytes before an allocation that were written since the last call."""
        if (guard := self.memory.get_front_guard(allocation_index)) is None:
            return np.empty(0, np.intp)
        written_offsets = np.flatnonzero(self.memory.read_bytes(guard, range(GUARD_BYTES)) != POISON)
        if written_offsets.size:
            self.memory.fill_bytes(guard, POISON, 0, GUARD_BYTES)
        return written_offsets - GUARD_BYTES

    def relaunch_node(self, node: Node) -> ProgressGenerator[None]:
        """Launch the kernels of a node of the current segment again."""
        return self._launch_with_notices(node, lambda: self._executor.launch_nodes(self.binding, [node]))

    def locate_view(self, node: Node, layout: Layout | None = None) -> tuple[DeviceBuffer, StridedView]:
        buffer, start = self.memory.locate_value(self.binding, node.id)
        return buffer, StridedView(layout or self.binding.get_layout(node), DTYPES[node.type.dtype].itemsize, start)

    @override
    def read_value(self, node: Node, crop_layout: Layout | None = None) -> Array:
        """With `crop_layout`, a crop of the node's layout, only the bytes that it spans are downloaded."""
        buffer, view = self.locate_view(node, crop_layout)
        span = view.span
        if span and (span.start < 0 or span.stop > buffer.size):
            raise InputError(f"the layout of {node.id} reaches outside its allocation")
        shifted_view = StridedView(view.layout, view.itemsize, view.start - span.start)
        return shifted_view.read_bits(self.memory.read_bytes(buffer, span)).view(DTYPES[node.type.dtype])

    def read_owner_buffer(self, node: Node) -> Array:
        """Return the entire buffer that holds the node's value, as a flat array."""
        buffer, view = self.locate_view(node)
        size = compute_buffer_bytes(self.graph[self.binding.owners[node.id]], self.binding.sizes)
        return self.memory.read_bytes(buffer, range(view.start, view.start + size)).view(DTYPES[node.type.dtype])
