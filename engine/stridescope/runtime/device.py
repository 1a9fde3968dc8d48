"""The interface of a device, and the numpy reference device."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from pathlib import Path
from typing import ClassVar, override

import numpy as np

from stridescope.document import DeviceRecord, PeakPerformance
from stridescope.errors import DeviceError
from stridescope.ir.graph import Graph, Node
from stridescope.runtime.executor import Executor, KernelFallback
from stridescope.runtime.reference import ReferenceExecutor
from stridescope.target import Target


class DeviceTier(IntEnum):
    """The kinds of device, best first."""

    DISCRETE_GPU = auto()
    INTEGRATED_GPU = auto()
    CPU = auto()
    EMULATOR = auto()
    """A GPU that is emulated on the CPU."""
    REFERENCE = auto()


@dataclass(frozen=True, eq=False)
class Device(ABC):
    """Something that runs plans. The default methods describe a device that has no kernels or memory of its own."""

    id: str
    target: Target
    has_kernels: ClassVar[bool] = False
    """Whether nodes run as generated kernels on device buffers, so that layouts and in-place decisions take effect."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def driver_description(self) -> str: ...

    @abstractmethod
    def create_executor(self, graph: Graph, poison_unused_memory: bool = False) -> Executor:
        """Create an executor for a graph that has been through every pass for this device.

        Args:
            graph: The graph of the last stage.
            poison_unused_memory: Fill unused device memory with NaN before each run.

        Returns:
            An executor whose kernels are not yet built.

        Raises:
            DeviceError: The weights do not fit the device's memory.
        """

    @cached_property
    def probe_error(self) -> str | None:
        """Why the device cannot build and run a kernel, or None if it can."""
        return None

    @property
    def tier(self) -> DeviceTier:
        return DeviceTier.REFERENCE

    @property
    def max_allocation_bytes(self) -> int | None:
        return None

    @property
    def tuning_path(self) -> Path:
        """The file that stores the results of `stridescope tune`. Raises DeviceError unless `has_kernels`."""
        raise DeviceError("the numpy reference has no kernels to tune")

    def check_available(self) -> None:
        """Raise DeviceError if this process must not use the device."""
        return

    def matches_text(self, text: str) -> bool:
        """Return whether the lowercase `text` is part of the device's description."""
        return text in self.name.lower()

    def disable_failing_features(self) -> "tuple[Device, list[str]]":
        """Return the device without the optional features that fail their probes, and a notice for each."""
        return self, []

    def generate_kernel_source(self, graph: Graph, node: Node, fallback: KernelFallback | None = None) -> str | None:
        """Return the source of the node's kernels, as `--kernel` accepts it, or None if the node has none."""
        return None

    def describe_timer_limits(self, node_times_us: Collection[float]) -> str | None:
        """Return a notice if the device's timer is too coarse for some of these times of its kernels."""
        return None

    def measure_peak_performance(self) -> PeakPerformance | None:
        return None

    def measure_gflops(self) -> float:
        """Return a quick estimate of the arithmetic speed, for ranking. It is 0 if it cannot be measured."""
        return 0

    def to_record(self) -> DeviceRecord:
        return DeviceRecord(
            id=self.id, name=self.name, kind=self.target.kind, driver=self.driver_description, problem=self.probe_error
        )


class ReferenceDevice(Device):
    @property
    @override
    def name(self) -> str:
        return "numpy reference (host)"

    @property
    @override
    def driver_description(self) -> str:
        return f"numpy {np.__version__}"

    @override
    def create_executor(self, graph: Graph, poison_unused_memory: bool = False) -> Executor:
        return ReferenceExecutor(graph)


REFERENCE = ReferenceDevice("reference", Target("reference"))
