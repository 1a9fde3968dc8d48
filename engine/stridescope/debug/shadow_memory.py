"""The memory check: a host copy of the arena, which is compared with the device's after every launch."""

from typing import NamedTuple

import numpy as np

from stridescope.debug.records import MemoryFault
from stridescope.ir.graph import Node
from stridescope.ir.layout import pack_array
from stridescope.ir.types import DTYPES, Array
from stridescope.messages import ProgressGenerator
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.host import HostOp
from stridescope.plan import Plan
from stridescope.reports.formatting import format_count
from stridescope.runtime.memory_accessor import POISON
from stridescope.runtime.stepping import DeviceStepExecutor, has_value, needs_kernel
from stridescope.runtime.strided_view import StridedView

_FINITE_POISON = 0x7B
"""A byte pattern that is large and finite in every float dtype, since `max` and comparisons can discard NaN."""
_WRITTEN = 0xFF


class _ValueLocation(NamedTuple):
    """Where a value is in a list that has one byte array per allocation of the current segment."""

    allocation: int
    view: StridedView

    def read_bits(self, memories: list[Array]) -> Array:
        return self.view.read_bits(memories[self.allocation])

    def fill_bytes(self, memories: list[Array], byte: int) -> None:
        self.view.fill_bytes(memories[self.allocation], byte)

    def has_overlap(self, other: "_ValueLocation") -> bool:
        span, other_span = self.view.span, other.view.span
        return self.allocation == other.allocation and span.start < other_span.stop and other_span.start < span.stop


class ShadowMemory:
    """Call `start_run`, and then for each node `run_next_node`, optionally `probe_node`, and `commit_node`."""

    def __init__(self, executor: DeviceStepExecutor[Plan]) -> None:
        self.executor = executor
        executor.enable_front_guards()
        self.faults: list[MemoryFault] = []
        self._live_nodes: dict[str, Node] = {}
        self._tainted_ids: set[str] = set()
        """Values with unwritten elements that have been reported, so that their consumers are not reported too."""

    def start_run(self) -> ProgressGenerator[None]:
        yield from self.executor.restart()
        # An earlier run may have corrupted the weights.
        for node in self.executor.graph:
            self._restore_weights(node)
        self._enter_segment(self.executor.graph.find_nodes(Input))

    def resume_tracking(self) -> None:
        """Continue after nodes that ran unchecked. The live values count as written, and the rest is poisoned."""
        executor = self.executor
        nodes = [*executor.graph.find_nodes(Input), *filter(has_value, executor.execution_history)]
        self._enter_segment([node for node in nodes if executor.last_use_positions[node.id] > executor.position])

    def _enter_segment(self, written_nodes: list[Node]) -> None:
        """Start tracking the memory of the current segment, in which only `written_nodes` have been written."""
        executor = self.executor
        self._allocations = executor.binding.segment_allocations
        self._buffers = [executor.memory.get_allocation(index) for index in self._allocations]
        self._memory_before = self._download_memory()
        self._written_masks = [np.zeros_like(memory) for memory in self._memory_before]
        self._live_nodes = {node.id: node for node in written_nodes}
        for owner in executor.binding.buffers:
            has_halo, is_written = owner.assigned_layout.has_halo, owner.id in self._live_nodes
            if has_halo or is_written:
                allocation, span = self._locate_buffer(owner)
                self._written_masks[allocation][span] = _WRITTEN
            if has_halo and not is_written and (location := self._locate_value(owner)):
                location.fill_bytes(self._written_masks, 0)
        for node in written_nodes:
            if node.alias and (location := self._locate_value(node)):
                location.fill_bytes(self._written_masks, _WRITTEN)
        self._memory_before = self._memory_after = self._poison_unwritten(POISON)
        self._upload_memory(self._memory_before)

    def run_next_node(self) -> ProgressGenerator[Node]:
        node = self.executor.next_node
        assert node is not None
        if needs_kernel(node):
            for source in node.inputs:
                self._require_written(node, self.executor.graph[source])
        yield from self.executor.step()
        if isinstance(node.op, HostOp):
            self._enter_segment([node])
        elif needs_kernel(node):
            self._memory_after = self._download_memory()
            self._check_writes(node)
            if corrupted_ids := self._restore_weights(node):
                reason = f"{node.id} writes into its weights, {', '.join(corrupted_ids)}, which every later run needs."
                self.faults.append(
                    MemoryFault(node=node.id, kind="writes-outside", reason=reason, blamed=corrupted_ids)
                )
        elif has_value(node):
            self._require_written(node, node)
        return node

    def read_value(self, node: Node) -> Array:
        """Return the node's value, which may be a view that is valid only until the next `commit_node`."""
        if (location := self._locate_value(node)) is None:
            return self.executor.read_value(node)
        return location.read_bits(self._memory_after).view(DTYPES[node.type.dtype])

    def probe_node(self, node: Node) -> ProgressGenerator[None]:
        """Rerun the node with a different poison in unwritten memory. A correct kernel gives the same bits."""
        if not needs_kernel(node) or (location := self._locate_value(node)) is None:
            return
        self._upload_memory(self._poison_unwritten(_FINITE_POISON))
        yield from self.executor.relaunch_node(node)
        first, second = location.read_bits(self._memory_after), location.read_bits(self._download_memory())
        self._upload_memory(self._memory_after)
        self._restore_weights(node)
        # This resets the front guards, whose writes were reported for the first launch.
        for index in self._allocations:
            self.executor.find_underrun_offsets(index)
        view = location.view
        is_unwritten = (first == view.repeat_byte(POISON)) & (second == view.repeat_byte(_FINITE_POISON))
        if is_unwritten.any():
            reason = f"{node.id} leaves part of its output unwritten: {_describe_elements(is_unwritten)}."
            self.faults.append(MemoryFault(node=node.id, kind="leaves-unwritten", reason=reason, blamed=[]))
        elif (is_different := first != second).any() and not self._tainted_ids.intersection(node.inputs):
            reason = f"{node.id} reads uninitialized memory, which affects {_describe_elements(is_different)}."
            self.faults.append(MemoryFault(node=node.id, kind="reads-unwritten", reason=reason, blamed=[]))

    def commit_node(self, node: Node) -> None:
        """Mark the node's elements as written, and poison the buffers whose last use it was."""
        executor, position = self.executor, self.executor.position
        self._memory_before = self._memory_after
        if not node.is_free and (location := self._locate_value(node)):
            location.fill_bytes(self._written_masks, _WRITTEN)
        if has_value(node):
            self._live_nodes[node.id] = node
        for node_id in (node.id, *node.inputs):
            if executor.last_use_positions[node_id] <= position:
                self._live_nodes.pop(node_id, None)
        if position + 1 >= len(executor.graph):
            return
        for owner in executor.owners_by_last_use.get(position, ()):
            allocation, span = self._locate_buffer(owner)
            self._memory_before[allocation][span], self._written_masks[allocation][span] = POISON, 0

    def _require_written(self, consumer: Node, value: Node) -> None:
        if self._tainted_ids.intersection((value.id, *consumer.inputs)):
            self._tainted_ids.add(consumer.id)
            return
        if (location := self._locate_value(value)) is None:
            return
        if (is_unwritten := location.read_bits(self._written_masks) == 0).any():
            self._tainted_ids.update((consumer.id, value.id))
            relation = "is a view of" if consumer is value else f"reads {value.id} from"
            reason = f"{consumer.id} {relation} uninitialized memory: {_describe_elements(is_unwritten)}."
            self.faults.append(MemoryFault(node=consumer.id, kind="reads-unwritten", reason=reason, blamed=[value.id]))

    def _check_writes(self, node: Node) -> None:
        location = self._locate_value(node)
        stray_offsets = self._find_stray_offsets(location)
        overwritten_ids = self._find_overwritten_values(location, has_stray_writes=stray_offsets is not None)
        overwritten_text = ""
        if overwritten_ids:
            last_consumer_id = self.executor.graph.consumers[overwritten_ids[0]][-1]
            overwritten_text = f"{', '.join(overwritten_ids[:3])}, which {last_consumer_id} needs"
        if stray_offsets is not None:
            itemsize = DTYPES[node.type.dtype].itemsize
            element_count = format_count(len(np.unique(stray_offsets // itemsize)), "element")
            position_text = "another buffer"
            if location:
                position_text = f"element {(stray_offsets[0] - location.view.start) // itemsize:,} of its buffer"
            reason = f"{node.id} writes {element_count} out of bounds, the first at {position_text}."
            if overwritten_ids:
                reason += f" That overwrites {overwritten_text}."
            self.faults.append(MemoryFault(node=node.id, kind="writes-outside", reason=reason, blamed=overwritten_ids))
        elif overwritten_ids:
            reason = f"{node.id} overwrites {overwritten_text} later."
            self.faults.append(MemoryFault(node=node.id, kind="overwrites-live", reason=reason, blamed=overwritten_ids))

    def _find_stray_offsets(self, output: _ValueLocation | None) -> Array | None:
        """Return the byte offsets that changed outside `output`, in the first allocation that has any."""
        allowed = [memory.copy() for memory in self._memory_before]
        if output:
            output.view.write_bits(allowed[output.allocation], output.read_bits(self._memory_after))
        offsets = [
            np.concatenate([self.executor.find_underrun_offsets(index), np.flatnonzero(expected != actual)])
            for index, expected, actual in zip(self._allocations, allowed, self._memory_after, strict=True)
        ]
        return next(filter(len, offsets), None)

    def _find_overwritten_values(self, output: _ValueLocation | None, has_stray_writes: bool) -> list[str]:
        """Return the ids of the values that the last launch changed and that a later node reads."""
        return [
            node.id
            for node in self._live_nodes.values()
            if self.executor.last_use_positions[node.id] > self.executor.position
            and (location := self._locate_value(node))
            and (has_stray_writes or (output and output.has_overlap(location)))
            and not np.array_equal(location.read_bits(self._memory_before), location.read_bits(self._memory_after))
        ]

    def _restore_weights(self, node: Node) -> list[str]:
        """Restore the weights that the node's edited kernel has changed, and return their ids."""
        if not node.custom_source:
            return []  # Generated kernels declare their weights const.
        executor, corrupted_ids = self.executor, []
        for source in dict.fromkeys(node.inputs):
            if not isinstance((weight := executor.graph[source]).op, Constant):
                continue
            packed = pack_array(weight.op.evaluate([]), weight.assigned_layout)
            expected = np.ascontiguousarray(packed).reshape(-1).view(np.uint8)
            buffer, start = executor.memory.locate_value(executor.binding, weight.id)
            actual = executor.memory.read_bytes(buffer, range(start, start + expected.size))
            if not np.array_equal(actual, expected):
                executor.memory.write_bytes(buffer, expected, start)
                corrupted_ids.append(weight.id)
        return corrupted_ids

    def _locate_value(self, node: Node) -> _ValueLocation | None:
        """Return None if the value is not in the current segment's memory."""
        binding = self.executor.binding
        if isinstance(node.op, Output) or binding.owners[node.id] not in binding.locations:
            return None
        allocation = binding.locations[binding.owners[node.id]][0]
        if allocation not in self._allocations:
            return None
        return _ValueLocation(allocation - self._allocations.start, self.executor.locate_view(node)[1])

    def _locate_buffer(self, owner: Node) -> tuple[int, slice]:
        allocation, start = self.executor.binding.locations[owner.id]
        return allocation - self._allocations.start, slice(start, start + self.executor.binding.buffer_sizes[owner.id])

    def _poison_unwritten(self, byte: int) -> list[Array]:
        return [
            np.where(written_mask, memory, np.uint8(byte))
            for written_mask, memory in zip(self._written_masks, self._memory_before, strict=True)
        ]

    def _download_memory(self) -> list[Array]:
        return [self.executor.memory.read_bytes(buffer, range(buffer.size)) for buffer in self._buffers]

    def _upload_memory(self, memories: list[Array]) -> None:
        for buffer, memory in zip(self._buffers, memories, strict=True):
            self.executor.memory.write_bytes(buffer, memory)


def check_memory(executor: DeviceStepExecutor[Plan]) -> ProgressGenerator[list[MemoryFault]]:
    """Return the memory faults of one run. No reference is needed: every kernel runs twice, with different poisons."""
    shadow = ShadowMemory(executor)
    yield from shadow.start_run()
    while executor.next_node:
        yield from executor.report_progress("Checking memory")
        node = yield from shadow.run_next_node()
        yield from shadow.probe_node(node)
        shadow.commit_node(node)
    return shadow.faults


def _describe_elements(mask: Array) -> str:
    first_index = list(map(int, np.unravel_index(mask.argmax(), mask.shape)))
    return f"{np.count_nonzero(mask):,} of {mask.size:,} elements, the first at {first_index}"
