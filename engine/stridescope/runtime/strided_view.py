"""Addressing a node's elements in the bytes of an allocation that has been copied to the host."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stridescope.ir.layout import Layout
from stridescope.ir.types import Array


@dataclass(frozen=True)
class StridedView:
    layout: Layout
    itemsize: int
    start: int
    """The byte offset of the node's buffer in the allocation."""

    @cached_property
    def _addresses(self) -> Array:
        return self.layout.compute_addresses() + self.start // self.itemsize

    @cached_property
    def span(self) -> range:
        """The byte offsets from the lowest element to the end of the highest."""
        if 0 in self.layout.shape:
            return range(self.start, self.start)
        if self.layout.format.blocks:
            return range(int(self._addresses.min()) * self.itemsize, (int(self._addresses.max()) + 1) * self.itemsize)
        shape, strides, offset = self._byte_layout
        extents = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        lowest = offset + sum(extent for extent in extents if extent < 0)
        highest = offset + sum(extent for extent in extents if extent > 0)
        return range(lowest, highest + self.itemsize)

    @cached_property
    def _byte_layout(self) -> tuple[list[int], list[int], int]:
        """The shape, and the strides and the offset of index 0 in bytes."""
        shape, strides = np.array([self.layout.shape, self.layout.strides], np.int64).tolist()
        assert isinstance(self.layout.offset, int)
        return shape, [stride * self.itemsize for stride in strides], self.start + self.layout.offset * self.itemsize

    def read_bits(self, memory: Array) -> Array:
        """Return the elements as unsigned integers, so that NaNs compare equal. The result may alias `memory`."""
        (shape, strides, offset), unsigned = self._byte_layout, np.dtype(f"u{self.itemsize}")
        if not self.span:
            return np.empty(shape, unsigned)
        if self.layout.format.blocks:
            return self._view_elements(memory)[self._addresses]
        return np.ndarray(shape, unsigned, memory, offset, strides)

    def write_bits(self, memory: Array, bits: Array) -> None:
        if self.layout.format.blocks:
            self._view_elements(memory)[self._addresses] = bits
        else:
            self.read_bits(memory)[...] = bits

    def fill_bytes(self, memory: Array, byte: int) -> None:
        self.write_bits(memory, self.repeat_byte(byte))

    def repeat_byte(self, byte: int) -> Array:
        """Return the bits of one element whose bytes all equal `byte`."""
        return np.full(self.itemsize, byte, np.uint8).view(f"u{self.itemsize}").reshape(())

    def _view_elements(self, memory: Array) -> Array:
        return memory[: len(memory) // self.itemsize * self.itemsize].view(f"u{self.itemsize}")
