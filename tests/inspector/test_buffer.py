"""The buffer map decodes addresses to indices. These tests encode indices with the document's address formula."""

from itertools import product
from math import prod

import numpy as np
import pytest

from stridescope_inspector.models.buffer import AddressDecoder, AddressUsage, build_buffer_map
from stridescope_inspector.models.snapshot import Snapshot


def make_tensor(shape, strides, offset=0, blocks=(), phase=None, halo=None, buffer="owner"):
    return {
        "shape": shape, "strides": strides, "offset": offset, "blocks": list(blocks),
        "phase": phase or [0] * len(shape),
        "halo_lower": halo or [0] * len(shape), "halo_upper": halo or [0] * len(shape), "buffer": buffer,
    }  # fmt: skip


def compute_address(layout, index):
    address, blocks = layout["offset"], layout["blocks"]
    for axis, coordinate in enumerate(index):
        level = next((level for level, block in enumerate(blocks) if block[0] == axis), None)
        outer, lane = divmod(layout["phase"][axis] + coordinate, 1 if level is None else blocks[level][1])
        address += outer * layout["strides"][axis]
        if lane:
            address += lane * prod(size for _, size in blocks[level + 1 :])
    return address


def make_snapshot(**tensors):
    return Snapshot(
        None,
        {name: {"id": name, "inputs": list(tensors), "outputs": [tensor]} for name, tensor in tensors.items()},
        None,
    )


LAYOUTS = {
    "dense": make_tensor([1, 3, 4, 5], [60, 20, 5, 1]),
    "channels last, cropped": make_tensor([1, 2, 3, 3], [54, 1, 18, 6], offset=4),
    "halo": make_tensor([1, 2, 3, 3], [50, 25, 5, 1], offset=6, halo=[0, 0, 1, 1]),
    "blocked": make_tensor([1, 5, 2, 2], [32, 16, 8, 4], blocks=[[1, 4]]),
    "blocked, cropped mid-block": make_tensor([1, 4, 2, 2], [32, 16, 8, 4], blocks=[[1, 4]], phase=[0, 2, 0, 0]),
    "two blocks": make_tensor([3, 3, 1, 2], [16, 8, 8, 4], blocks=[[0, 2], [1, 2]]),
    "every other": make_tensor([3, 3], [10, 2]),
    "reversed": make_tensor([2, 4], [4, -1], offset=3),
    "scalar": make_tensor([], [], offset=2),
    "empty": make_tensor([0, 3], [3, 1]),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS.keys())
def test_address_decodes_to_its_index(layout):
    usages, index = AddressDecoder(layout).decode_addresses(np.arange(80))
    ranges = (range(-halo, size + halo) for size, halo in zip(layout["shape"], layout["halo_lower"], strict=True))
    expected = {compute_address(layout, coordinates): coordinates for coordinates in product(*ranges)}
    assert {address: tuple(index[:, address]) for address in np.flatnonzero(usages <= AddressUsage.HALO)} == expected
    assert (usages == AddressUsage.DATA).sum() == prod(layout["shape"])


def test_lanes_after_last_channel_are_unused():
    usages, _ = AddressDecoder(LAYOUTS["blocked"]).decode_addresses(np.arange(32))
    assert np.flatnonzero(usages == AddressUsage.LANE).tolist() == [address for address in range(16, 32) if address % 4]


def test_broadcast_view_covers_only_its_source():
    usages, _ = AddressDecoder(make_tensor([5, 3], [0, 1])).decode_addresses(np.arange(5))
    assert usages.tolist() == [AddressUsage.DATA] * 3 + [AddressUsage.UNUSED] * 2


def test_view_in_large_buffer_is_distinguished_from_its_neighbor():
    side = 50_000
    strides = [8 * side * side, 1, 8 * side, 8]
    halves = {
        name: make_tensor([1, size, side, side], strides, start) for name, start, size in (("a", 0, 2), ("b", 2, 6))
    }
    buffer_map = build_buffer_map("a", make_snapshot(owner=make_tensor([1, 8, side, side], strides), **halves))
    last = 8 * side * side - 8
    assert buffer_map.describe_address(last + 1) == f"address {last + 1:,}: [0, 1, 49999, 49999]"
    assert buffer_map.describe_address(last + 3) == f"address {last + 3:,}: [0, 1, 49999, 49999] of b"
    assert (buffer_map.sample_overview(100, 20) == AddressUsage.DATA).mean() == pytest.approx(0.25, abs=0.05)
    assert buffer_map.compute_row_layout(100, is_exact=False) == (32, 1)


def test_long_rows_are_downsampled_unless_exact():
    strides = [2304, 1]
    buffer_map = build_buffer_map(
        "key", make_snapshot(owner=make_tensor([9, 2304], strides), key=make_tensor([9, 768], strides, offset=768))
    )
    assert (buffer_map.compute_row_layout(144, is_exact=False), buffer_map.compute_row_layout(144, is_exact=True)) == (
        (2304, 16),
        (32, 1),
    )


def test_symbolic_shape_returns_reason_instead_of_map():
    assert "depends on the input sizes" in build_buffer_map("x", make_snapshot(x=make_tensor(["n", 4], [4, 1])))
