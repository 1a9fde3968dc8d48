"""Byte-level access to an executor's buffers, for the stepper and the memory check."""

from abc import ABC, abstractmethod
from typing import Protocol

from stridescope.ir.types import Array
from stridescope.runtime.binding import Binding

POISON = 0xFF
"""A byte whose repetition is NaN in every floating-point type."""
GUARD_BYTES = 1 << 20
"""Padding next to an allocation, where an overrun of its outermost buffers is detectable and harmless."""


class DeviceBuffer(Protocol):
    """An opaque handle, valid only with the accessor that returned it."""

    @property
    def size(self) -> int: ...


class MemoryAccessor[Buffer: DeviceBuffer](ABC):
    """Every method blocks until the device has finished the operation."""

    @abstractmethod
    def reserve_guarded_arena(self, binding: Binding, has_front_guards: bool) -> None:
        """Allocate the binding's last segment with a guard after each allocation, and fill all of it with POISON.

        With `has_front_guards`, each allocation gets a guard before it too. Guards shrink or are omitted where they
        would exceed the device's maximum allocation size.
        """

    @abstractmethod
    def get_allocation(self, index: int) -> Buffer: ...

    @abstractmethod
    def get_front_guard(self, allocation_index: int) -> Buffer | None:
        """Return a buffer whose first GUARD_BYTES precede the allocation, or None if it has no front guard."""

    @abstractmethod
    def locate_value(self, binding: Binding, node_id: str) -> tuple[Buffer, int]:
        """Return the allocation that holds the node's value, and the byte offset of the value's buffer in it."""

    @abstractmethod
    def read_bytes(self, buffer: Buffer, span: range) -> Array: ...

    @abstractmethod
    def write_bytes(self, buffer: Buffer, data: Array, offset: int = 0) -> None: ...

    @abstractmethod
    def fill_bytes(self, buffer: Buffer, byte: int, offset: int, size: int) -> None: ...
