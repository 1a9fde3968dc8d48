"""Reading any node's value from the actual run, as a full tensor or one 2-D slice at a time."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from stridescope.debug.provenance import Provenance, compute_reference_values
from stridescope.debug.records import ExecutionState, SliceSpec, TensorSlice, TensorStatistics, ValueView
from stridescope.debug.slices import TensorSlicer, compute_statistics, label_final_plan, slice_host_array
from stridescope.debug.stage_values import StageValues
from stridescope.errors import InputError
from stridescope.ir.graph import Node
from stridescope.ir.layout import Layout
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.ops.base import Constant
from stridescope.passes.placeholders import require_computed_value
from stridescope.plan import Plan
from stridescope.reports.formatting import get_axis_name
from stridescope.runtime.stepping import DeviceStepExecutor, StepExecutor

DEFAULT_CACHE_BYTES = 256 << 20
_STAGE_INDEPENDENT_VIEWS = ("logical", "reference")
"""A raw buffer and a difference exist only in the run of the final plan."""


@dataclass(frozen=True)
class _ValueKey:
    node_id: str
    view: ValueView
    step_count: int | None = None
    """The number of steps after which the value is read. None means immediately after its node."""


class ValueReader:
    """Reads values by replaying `executor`, and keeps up to `max_cache_bytes` of them in an LRU cache."""

    def __init__(self, executor: StepExecutor[Plan], max_cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.executor, self.provenance, self.max_cache_bytes = executor, Provenance(executor.plan), max_cache_bytes
        self._stage_values = StageValues(executor.plan, executor.inputs)
        self._cache: OrderedDict[_ValueKey, Array] = OrderedDict()
        self._summaries: dict[_ValueKey, tuple[tuple[int, ...], TensorStatistics]] = {}
        self._buffers: dict[_ValueKey, tuple[str, list[str], Layout]] = {}
        """For each raw buffer: its owner's id, its axis labels, and the node's layout in it."""

    @property
    def cached_bytes(self) -> int:
        return sum(array.nbytes for array in self._cache.values())

    def read_tensor(
        self, name: str, view: ValueView = "logical", state: ExecutionState | None = None, stage: str | None = None
    ) -> ProgressGenerator[Array]:
        """Return a node's full value, which the caller must not modify.

        Args:
            name: A node id, a node's name in the file, or a tensor name.
            view: The logical tensor, its raw buffer, its numpy reference, or its difference from that reference.
            state: The state of a halted run, which selects the loop iteration and the contents of a raw buffer.
            stage: The earlier pass after which to evaluate the node. None selects the final plan.

        Raises:
            InputError: The node is unknown or has no stored value, or `view` is not available for it.
        """
        if stage and view in _STAGE_INDEPENDENT_VIEWS:
            return (yield from self._stage_values.compute_value(stage, name))[0]
        return (yield from self._read_cached(self._build_key(self.provenance.find_value_node(name)[0], view, state)))

    def read_slice(
        self, name: str, spec: SliceSpec, state: ExecutionState | None = None, stage: str | None = None
    ) -> ProgressGenerator[TensorSlice]:
        """Return the slice `spec` of a value, with the full tensor's statistics. Otherwise like `read_tensor`."""
        if stage and spec.view in _STAGE_INDEPENDENT_VIEWS:
            value, note = yield from self._stage_values.compute_value(stage, name)
            return slice_host_array(name, value, spec, note)
        tensor_slice = yield from self._read_final_slice(name, spec, state)
        return label_final_plan(tensor_slice) if stage else tensor_slice

    def _read_final_slice(
        self, name: str, spec: SliceSpec, state: ExecutionState | None
    ) -> ProgressGenerator[TensorSlice]:
        node, note = self.provenance.find_value_node(name)
        key, array = self._build_key(node, spec.view, state), None
        if key not in self._summaries or key in self._cache or not self._can_crop(key):
            array = yield from self._read_cached(key)
            if key not in self._summaries:
                self._summaries[key] = array.shape, compute_statistics(array)
        shape, summary = self._summaries[key]
        if spec.view == "raw":
            spec = start_at_first_element(spec, self._buffers[key][2], shape)
        slicer = TensorSlicer(shape, spec)
        region_values = (yield from self._read_region(node, slicer.region)) if array is None else array[slicer.region]
        if spec.view != "raw":
            return slicer.build_slice(node.id, region_values, summary, note)
        (owner_id, labels, layout), element_mask = self._buffers[key], np.zeros(shape, bool)
        element_mask.reshape(-1)[layout.compute_addresses()] = True
        time_text = f"after {state['node']}" if state and key.step_count else f"immediately after {node.id}"
        note = f"The buffer of {owner_id}, {time_text}."
        tensor_slice = slicer.build_slice(node.id, region_values, summary, note, labels)
        return tensor_slice | {"own": slicer.reshape_to_2d(element_mask[slicer.region])}

    def _build_key(self, node: Node, view: ValueView, state: ExecutionState | None) -> _ValueKey:
        """In a halted run, a live raw buffer, or the current node of a loop body, is read at the current step."""
        require_computed_value(self.executor.plan.get_graph_after("infer-shapes"), node)
        graph = self.executor.graph
        if state and state["node"] == node.id and node.id in graph.body_node_ids:
            return _ValueKey(node.id, view, state["steps"])
        owner_id = self.executor.plan.bind_inputs(self.executor.inputs).owners.get(node.id)
        lifetime = graph[owner_id].lifetime if owner_id else None
        if view == "raw" and state and lifetime and lifetime[0] <= state["position"] <= lifetime[1]:
            return _ValueKey(node.id, view, state["steps"])
        return _ValueKey(node.id, view)

    def _read_cached(self, key: _ValueKey) -> ProgressGenerator[Array]:
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        array = np.array((yield from self._fetch_tensor(key)), order="C", copy=None)
        if array.nbytes <= self.max_cache_bytes:
            self._cache[key] = array
            while self.cached_bytes > self.max_cache_bytes:
                self._cache.popitem(last=False)
        return array

    def _fetch_tensor(self, key: _ValueKey) -> ProgressGenerator[Array]:
        executor, node = self.executor, self.executor.graph[key.node_id]
        if key.view == "logical":
            yield from executor.replay_steps(key.step_count) if key.step_count else executor.run_to_node(node)
            return executor.read_value(node)
        if key.view == "raw":
            if not isinstance(executor, DeviceStepExecutor):
                raise InputError("the reference device has values, but no buffers")
            yield from executor.replay_steps(key.step_count) if key.step_count else executor.run_to_node(node)
            binding = executor.binding
            shape, labels = compute_physical_axes(binding.get_layout(executor.graph[binding.owners[node.id]]))
            self._buffers[key] = binding.owners[node.id], labels, binding.get_layout(node)
            return executor.read_owner_buffer(node).reshape(shape)
        actual = yield from self._read_cached(_ValueKey(node.id, "logical"))
        if key.view == "difference":
            expected = yield from self._read_cached(_ValueKey(node.id, "reference"))
            with np.errstate(all="ignore"):
                return np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float32))
        if isinstance(node.op, Constant):
            return actual
        if (lowered_id := self.provenance.lowered_ids.get(node.id)) is None:
            raise InputError(f"a pass created {node.id}, so it has no reference value")
        if node.id in executor.graph.body_node_ids:
            raise InputError(f"{node.id} is inside a loop or branch, of which only the results have references")
        yield ProgressMessage("Computing the reference")
        return compute_reference_values(executor.plan, executor.inputs, [lowered_id])[lowered_id].reshape(actual.shape)

    def _can_crop(self, key: _ValueKey) -> bool:
        return key.view == "logical" and not key.step_count and isinstance(self.executor, DeviceStepExecutor)

    def _read_region(self, node: Node, region: tuple[slice, ...]) -> ProgressGenerator[Array]:
        assert isinstance(self.executor, DeviceStepExecutor)
        yield from self.executor.run_to_node(node)
        starts = tuple(axis_slice.start for axis_slice in region)
        sizes = tuple(axis_slice.stop - axis_slice.start for axis_slice in region)
        layout = self.executor.binding.get_layout(node).crop_view(starts, sizes, (1,) * len(region))
        return self.executor.read_value(node, layout)


def start_at_first_element(spec: SliceSpec, layout: Layout, buffer_shape: tuple[int, ...]) -> SliceSpec:
    """Unless `spec` has a position, start it at the first element of `layout`, and not in a neighbor's data."""
    if spec.position or 0 in layout.shape:
        return spec
    first_element = layout.crop_view((0,) * layout.rank, (1,) * layout.rank, (1,) * layout.rank)
    assert first_element is not None
    index = np.unravel_index(first_element.compute_addresses().item(), buffer_shape)
    return spec._replace(position=(0,) * (2 - len(index)) + tuple(map(int, index)))


def compute_physical_axes(layout: Layout) -> tuple[list[int], list[str]]:
    """Return the padded size and the label of each axis of a buffer, from the outermost to the innermost."""
    extents = [layout.halo_lower, layout.shape, layout.halo_upper, layout.unused_lanes]
    padded_shape = np.array(extents, np.int64).sum(0).tolist()
    names = [get_axis_name(axis, layout.rank) for axis in range(layout.rank)]
    sizes, labels = [], []
    for axis in layout.format.order:
        block_size = layout.format.get_block_size(axis)
        sizes.append(padded_shape[axis] // block_size)
        labels.append(f"{names[axis]} block" if block_size > 1 else names[axis])
    for axis, block_size in layout.format.blocks:
        sizes.append(block_size)
        labels.append(f"{names[axis]} lane")
    return sizes, labels
