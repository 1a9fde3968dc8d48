"""The usage of each address of a physical buffer. Only visible addresses are decoded, so size does not affect cost."""

from collections.abc import Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stridescope.document import TensorRecord
from stridescope.reports import formatting
from stridescope_inspector.models.snapshot import Snapshot

type Addresses = NDArray[np.int64]

_MAX_NEIGHBOR_COUNT = 24
_PREFERRED_ROW_LENGTH = 32
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


class AddressUsage(IntEnum):
    """If an address has several usages, the lowest value takes precedence."""

    DATA = 0
    HALO = 1
    NEIGHBOR = 2
    LANE = 3
    UNUSED = 4


USAGE_COLORS = {
    AddressUsage.DATA: "blue",
    AddressUsage.HALO: "match",
    AddressUsage.NEIGHBOR: "faint",
    AddressUsage.LANE: "pink",
    AddressUsage.UNUSED: "hover",
}
USAGE_LABELS = {
    AddressUsage.DATA: "data",
    AddressUsage.HALO: "halo",
    AddressUsage.NEIGHBOR: "neighbor",
    AddressUsage.LANE: "unused lane",
    AddressUsage.UNUSED: "unused",
}


class _AddressDigit(NamedTuple):
    stride: int
    axis: int
    span: range
    weight: int
    """The change of the logical index per increment of this digit."""


class AddressDecoder:
    """The inverse of a tensor's layout: maps addresses to logical indices."""

    def __init__(self, tensor: TensorRecord) -> None:
        self.shape, self.strides = cast(list[int], tensor["shape"]), cast(list[int], tensor["strides"])
        zeros = [0] * len(self.shape)
        self.offset = cast(int, tensor["offset"])
        self.phase = cast(list[int], tensor["phase"] or zeros)
        self.halo_lower, self.halo_upper = tensor["halo_lower"] or zeros, tensor["halo_upper"] or zeros
        blocks = {block[0]: block[1] for block in tensor["blocks"]}
        digits = [
            _AddressDigit(prod(size for _, size in tensor["blocks"][position + 1 :]), axis, range(block), 1)
            for position, (axis, block) in enumerate(tensor["blocks"])
        ]
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            block, phase = blocks.get(axis, 1), self.phase[axis]
            span = range(
                (phase - self.halo_lower[axis]) // block, (phase + size + self.halo_upper[axis] - 1) // block + 1
            )
            digits.append(_AddressDigit(stride, axis, span if stride else span[:1], block))
        self.digits = sorted(digits, key=lambda digit: -abs(digit.stride))
        self.blocks = tensor["blocks"]
        self.is_empty = 0 in self.shape
        extents = [sorted((span.start * stride, (span.stop - 1) * stride)) for stride, _, span, _ in digits]
        self.start = self.offset + sum(low for low, _ in extents)
        self.stop = self.offset + sum(high for _, high in extents) + 1

    @staticmethod
    def supports_tensor(tensor: TensorRecord) -> bool:
        if tensor["shape"] is None or tensor["strides"] is None:
            return False
        sizes = [*tensor["shape"], *tensor["strides"], *(tensor["phase"] or []), tensor["offset"]]
        return all(isinstance(size, int) for size in sizes)

    def compute_address(self, index: Sequence[int]) -> int:
        """Return the address of the element at the logical `index`."""
        positions = [phase + coordinate for phase, coordinate in zip(self.phase, index, strict=True)]
        address, lane_stride = self.offset, 1
        for axis, block in reversed(self.blocks):
            positions[axis], lane = divmod(positions[axis], block)
            address += lane * lane_stride
            lane_stride *= block
        return address + sum(position * stride for position, stride in zip(positions, self.strides, strict=True))

    def compute_data_start(self) -> int:
        """Return the lowest address of the tensor's data. `start` is that of its halo."""
        return self.compute_address(
            [size - 1 if stride < 0 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        )

    def decode_addresses(self, addresses: Addresses) -> tuple[NDArray[np.int8], Addresses]:
        """Return the usage and the logical index of each address. The indices have one row per axis."""
        index = np.zeros((len(self.shape), *addresses.shape), np.int64)
        if self.is_empty:
            return np.full(addresses.shape, AddressUsage.UNUSED, np.int8), index
        remainder = addresses - self.start
        for stride, axis, span, weight in self.digits:
            steps = np.clip(remainder // abs(stride), 0, len(span) - 1) if len(span) > 1 else 0
            remainder = remainder - steps * abs(stride)
            index[axis] += weight * (span.start + steps if stride >= 0 else span.stop - 1 - steps)
        is_data, is_halo = np.ones((2, *addresses.shape), bool)
        for axis, size in enumerate(self.shape):
            index[axis] -= self.phase[axis]
            is_data &= (index[axis] >= 0) & (index[axis] < size)
            is_halo &= (index[axis] >= -self.halo_lower[axis]) & (index[axis] < size + self.halo_upper[axis])
        usages = np.select(
            [remainder != 0, is_data, is_halo],
            [AddressUsage.UNUSED, AddressUsage.DATA, AddressUsage.HALO],
            AddressUsage.LANE,
        )
        return usages.astype(np.int8), index


class BufferMap:
    def __init__(self, node_id: str, tensor: TensorRecord, snapshot: Snapshot) -> None:
        self.decoder = AddressDecoder(tensor)
        members = (
            (member_id, snapshot.get_tensor(member_id))
            for member_id in snapshot.get_buffer_members(node_id)
            if member_id != node_id
        )
        decoders = [
            (member_id, AddressDecoder(member))
            for member_id, member in members
            if member and AddressDecoder.supports_tensor(member)
        ]
        self.owner_decoder = next(
            (decoder for member_id, decoder in decoders if member_id == tensor["buffer"]), self.decoder
        )
        buffers = snapshot.run_record["buffers"] if snapshot.run_record else []
        recorded_count = next((buffer["elements"] for buffer in buffers if buffer["owner"] == tensor["buffer"]), 0)
        self.element_count = recorded_count or max(1, self.decoder.stop, *(decoder.stop for _, decoder in decoders))
        # The smallest view that contains an address identifies it best. The largest is kept to cover the remainder.
        decoders.sort(key=lambda entry: prod(entry[1].shape))
        self.neighbors = decoders[:-1][:_MAX_NEIGHBOR_COUNT] + decoders[-1:]

    def classify_addresses(self, addresses: Addresses) -> NDArray[np.int8]:
        usages, _ = self.decoder.decode_addresses(addresses)
        for _, decoder in self.neighbors:
            if not (is_unassigned := usages > AddressUsage.NEIGHBOR).any():
                break
            neighbor_usages, _ = decoder.decode_addresses(addresses[is_unassigned])
            usages[is_unassigned] = np.minimum(
                usages[is_unassigned],
                np.where(neighbor_usages == AddressUsage.DATA, AddressUsage.NEIGHBOR, neighbor_usages),
            )
        return usages

    def sample_overview(self, column_count: int, sample_count: int) -> NDArray[np.int8]:
        """Sample `column_count` slices of the buffer. Each is sorted by usage, so that heights show proportions."""
        # Golden-ratio sampling cannot alias with a stride.
        sequence = np.arange(column_count * sample_count) * _INVERSE_GOLDEN_RATIO % 1
        fractions = sequence.reshape(column_count, sample_count).T
        addresses = ((np.arange(column_count) + fractions) * self.element_count / column_count).astype(np.int64)
        return np.sort(self.classify_addresses(np.minimum(addresses, self.element_count - 1)), axis=0)[::-1]

    def compute_row_layout(self, max_cell_count: int, is_exact: bool) -> tuple[int, int]:
        """Return the elements per row and per cell, with at most `max_cell_count` cells per row.

        A row is a multiple of a stride where possible, so that corresponding elements align. Unless `is_exact`, a cell
        represents several elements if that makes the gaps between the tensor's rows visible.
        """
        contiguous_length = 1
        for digit in reversed(self.decoder.digits):
            if len(digit.span) > 1 and (stride := abs(digit.stride)) > contiguous_length:
                step = -(-stride // max_cell_count)
                if not is_exact and 1 < step <= min(contiguous_length, stride - contiguous_length):
                    return stride, step
                break
            contiguous_length *= len(digit.span)
        pitches = [
            abs(digit.stride) for digit in (*self.decoder.digits, *self.owner_decoder.digits) if len(digit.span) > 1
        ]
        pitch = max((pitch for pitch in pitches if 1 < pitch <= max_cell_count), default=0)
        row_length = min(max_cell_count, _PREFERRED_ROW_LENGTH)
        if pitch:
            row_length = pitch * max(1, row_length // pitch)
        return row_length, 1

    def format_addressing(self) -> str:
        return f"offset {self.decoder.offset:,}, strides {formatting.format_value(self.decoder.strides)}"

    def describe_address(self, address: int) -> str:
        addresses = np.array([address])
        usage = AddressUsage(self.classify_addresses(addresses)[0])
        if usage in (AddressUsage.DATA, AddressUsage.HALO, AddressUsage.NEIGHBOR):
            for name, decoder in [("", self.decoder), *self.neighbors]:
                [local_usage], index = decoder.decode_addresses(addresses)
                if local_usage == (AddressUsage.HALO if usage == AddressUsage.HALO else AddressUsage.DATA):
                    parts = [
                        "halo" if usage == AddressUsage.HALO else "",
                        formatting.format_value(index[:, 0].tolist()),
                        name and f"of {name}",
                    ]
                    return f"address {address:,}: {formatting.escape_control_characters(' '.join(filter(None, parts)))}"
        return f"address {address:,}: {USAGE_LABELS[usage]}"


def build_buffer_map(node_id: str, snapshot: Snapshot) -> BufferMap | str:
    """Return the buffer map of a node's output, or the reason why it has none."""
    tensor = snapshot.get_primary_tensor(snapshot.nodes[node_id])
    if tensor and tensor["strides"] is None and snapshot.run_record:
        return "The engine does not give this value's strides, so its buffer is unknown."
    if not tensor or tensor["strides"] is None:
        return "This value has no buffer at this pass."
    if not AddressDecoder.supports_tensor(tensor):
        return "The buffer depends on the input sizes. The last pass shows it at the run's sizes."
    producer_id = node_id if snapshot.get_tensor(node_id) else snapshot.nodes[node_id]["inputs"][0]
    return BufferMap(producer_id, tensor, snapshot)
