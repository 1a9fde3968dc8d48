"""The interfaces for running a plan, on a device or on the host."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import Array
from stridescope.messages import ProgressMessage
from stridescope.ops.host import HostOp
from stridescope.runtime.binding import Binding
from stridescope.runtime.control_flow import ControlFlow
from stridescope.runtime.memory_accessor import MemoryAccessor
from stridescope.target import Target


@dataclass
class Trace:
    """One profiled run, in microseconds."""

    spans: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each node's start time, and the total duration of its kernels."""
    upload_us: float = 0
    download_us: float = 0
    busy_us: float = 0
    """From the start of the first command to the end of the last."""
    readback_us: float = 0
    """The time spent reading the profile, after the run."""

    def add_span(self, node_id: str, start: float, duration: float) -> None:
        first_start, total_duration = self.spans.get(node_id, (start, 0))
        self.spans[node_id] = (first_start, total_duration + duration)


class KernelFallback(NamedTuple):
    """The kernel that replaces a node's planned one, which exceeded a limit of the driver once it was built."""

    kernel: str
    target: Target
    """The device's target, with the lower limits that the kernel is generated for."""
    reason: str
    strategy: str

    def __str__(self) -> str:
        return f"{self.reason} This version of {self.kernel} runs instead: {self.strategy}"


class Executor(ABC):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernel_fallbacks: dict[str, KernelFallback] = {}
        """By node id. `prepare` fills it."""
        self.build_notices: list[str] = []
        """What `prepare` has to tell the user: the compiler's warnings, and the kernels that were replaced."""

    @abstractmethod
    def prepare(self) -> Iterator[ProgressMessage]:
        """Load the weights and build the kernels, unless that is done. It must finish before a run starts."""

    @abstractmethod
    def run(self, binding: Binding, inputs: Mapping[str, Array], trace: Trace | None = None) -> dict[str, Array]:
        """Run the graph once, and return its outputs by name. `Executable.run` has the full contract."""

    @abstractmethod
    def create_cursor(self, binding: Binding, inputs: Mapping[str, Array]) -> "ExecutionCursor":
        """Start a run that advances one node at a time."""


class DeviceExecutor(Executor):
    """An executor that runs kernels on device buffers."""

    @abstractmethod
    def launch_nodes(self, binding: Binding, nodes: Sequence[Node], host_value: Array | None = None) -> None:
        """Run the kernels of consecutive nodes and wait for them. For a host node, upload its `host_value` instead."""

    @abstractmethod
    def run_component(
        self, binding: Binding, node_ids: frozenset[str], inputs: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Like `run`, but only for `node_ids`, which include all of their ancestors. The graph has no host nodes."""

    @abstractmethod
    def run_and_prebind(
        self,
        binding: Binding,
        inputs: Mapping[str, Array],
        increments: Mapping[str, int] | None,
        store_successor: Callable[[Binding], None],
    ) -> dict[str, Array]:
        """Like `run`, and prepare the run that is expected next while the device works. The graph has no host nodes.

        Args:
            binding: The sizes of this run.
            inputs: An array for every input that is uploaded.
            increments: What each symbol is expected to grow by, or None if that is unknown.
            store_successor: Receives the next run's binding, if it could be prepared.
        """

    @abstractmethod
    def read_value(self, binding: Binding, node_id: str) -> Array:
        """Download the value of a node whose buffer has not been reused."""

    @abstractmethod
    def create_memory_accessor(self) -> MemoryAccessor[Any]: ...


class ExecutionCursor(ABC):
    """A position in a run. It follows branches and loops, so it may visit a node many times, or never."""

    def __init__(self, binding: Binding) -> None:
        self.graph, self.binding = binding.graph, binding
        """`binding` changes at each host node."""
        self._first_binding = binding
        # A reference cycle would keep the device's buffers alive until the next garbage collection.
        cursor = weakref.proxy(self)
        self._control_flow = ControlFlow(self.graph, binding.sizes, lambda node_id: cursor.read_value(node_id))
        self._segments = iter(self._control_flow)
        self._pending_nodes = deque(self.graph.segments[0].nodes)
        self._host_value: Array | None = None

    def seed_random_nodes(self) -> Self:
        """Seed the random nodes, so that this run can be replayed and compared with another."""
        self._control_flow.is_deterministic = True
        return self

    @property
    def next_node(self) -> Node | None:
        """The node that runs next. At the end of a segment, this evaluates the host node that starts the next one."""
        if not self._pending_nodes:
            segment_index, self._host_value = next(self._segments, (None, None))
            self._first_binding.execution_history[:] = self._control_flow.execution_history
            if segment_index is None:
                return None
            self.binding = self.binding.get_successor(*self._control_flow.execution_history[-1])
            self._pending_nodes.extend(self.graph.segments[segment_index].nodes)
        return self._pending_nodes[0]

    def step(self) -> None:
        if node := self.next_node:
            self._run_node(node, self._host_value if isinstance(node.op, HostOp) else None)
            self._pending_nodes.popleft()

    def run_nodes(self, node_count: int) -> list[Node]:
        """Run and return the next `node_count` nodes, which must be in the current segment and not run on the host."""
        nodes = [self._pending_nodes.popleft() for _ in range(node_count)]
        self._run_nodes(nodes)
        return nodes

    def _run_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._run_node(node, None)

    @abstractmethod
    def _run_node(self, node: Node, host_value: Array | None) -> None: ...

    @abstractmethod
    def read_value(self, node_id: str) -> Array:
        """Return the value of a node that has run, and that a later node still needs."""
