"""The buffer diagrams of an HTML report: a strip for the whole buffer, and a grid around the start of the data."""

import numpy as np

from stridescope.document import TensorRecord
from stridescope.reports.layout import ReportNode
from stridescope_inspector.models.buffer import AddressDecoder, Addresses, BufferMap, build_buffer_map
from stridescope_inspector.models.snapshot import Snapshot

_GRID_COLUMN_COUNT, _GRID_ROW_COUNT, _STRIP_COLUMN_COUNT, _STRIP_ROW_COUNT = 96, 8, 96, 12
_SAMPLES_PER_CELL = 12
"""The number of addresses sampled for each cell of the overview strip."""
_ROW_END_CELL_COUNT = 40
"""The number of cells shown from each end of a row that is too long for the grid."""
_NO_CELL = -1


class BufferMapPool:
    """Encoded buffer maps, deduplicated across nodes with equal layouts."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.encoded_maps: list[object] = []
        self._snapshot = snapshot
        self._index_by_key: dict[object, int] = {}
        self._layout_keys_by_buffer: dict[str | None, frozenset[str]] = {}

    def get_index(self, node: ReportNode) -> int:
        snapshot, tensor = self._snapshot, self._snapshot.get_tensor(node["id"])
        owner = tensor and tensor["buffer"]
        if owner not in self._layout_keys_by_buffer:
            self._layout_keys_by_buffer[owner] = frozenset(
                _make_layout_key(snapshot.get_tensor(key)) for key in snapshot.get_buffer_members(node["id"])
            )
        key = (_make_layout_key(tensor), self._layout_keys_by_buffer[owner]) if tensor else node["id"]
        if key not in self._index_by_key:
            self._index_by_key[key] = len(self.encoded_maps)
            buffer_map = build_buffer_map(node["id"], snapshot)
            self.encoded_maps.append(buffer_map if isinstance(buffer_map, str) else _encode_buffer_map(buffer_map))
        return self._index_by_key[key]


def _make_layout_key(tensor: TensorRecord | None) -> str:
    return repr([value for name, value in (tensor or {}).items() if name not in ("name", "buffer")])


def _encode_buffer_map(buffer_map: BufferMap) -> dict[str, object]:
    element_count = buffer_map.element_count
    addresses, description = _select_grid_addresses(buffer_map)
    is_shown = (addresses >= 0) & (addresses < element_count)
    cells = np.where(is_shown, buffer_map.classify_addresses(addresses), _NO_CELL)[is_shown.any(axis=1)]
    samples = buffer_map.sample_overview(min(element_count, _STRIP_COLUMN_COUNT), _STRIP_ROW_COUNT * _SAMPLES_PER_CELL)
    return {
        "strip": samples[_SAMPLES_PER_CELL // 2 :: _SAMPLES_PER_CELL].tolist(),
        "cells": cells.tolist(),
        "caption": f"All {element_count:,} elements, then from address {addresses[is_shown].min():,}{description}",
    }


def _select_grid_addresses(buffer_map: BufferMap) -> tuple[Addresses, str]:
    """Return the address of each cell, negative where there is no cell, and a description of the rows."""
    decoder = buffer_map.decoder
    data_start = 0 if decoder.is_empty else decoder.compute_data_start()
    if pitch := _find_long_row_pitch(decoder):
        origin = decoder.start % pitch
        columns = _select_row_ends(decoder, pitch, (data_start - origin) % pitch)
        description = f": both ends of each row of {pitch:,}"
    else:
        pitch, step = buffer_map.compute_row_layout(_GRID_COLUMN_COUNT, is_exact=False)
        # With several elements per cell, the sampled addresses must include that of the first element.
        origin, columns = 0, np.arange(data_start % pitch % step, pitch, step)
        description = f", {step:,} per cell" if step > 1 else ""
    data_row, halo_row = (data_start - origin) // pitch, (decoder.start - origin) // pitch
    row_count = -(-(buffer_map.element_count - origin) // pitch)
    first_row = max(min(max(halo_row - 1, data_row - _GRID_ROW_COUNT // 2), row_count - _GRID_ROW_COUNT), 0)
    row_starts = origin + np.arange(first_row, first_row + _GRID_ROW_COUNT)[:, None] * pitch
    return np.where(columns == _NO_CELL, _NO_CELL, row_starts + columns), description


def _find_long_row_pitch(decoder: AddressDecoder) -> int | None:
    """Return the stride of the rows that the halo surrounds, if they are too long for the grid."""
    digits = [digit for digit in reversed(decoder.digits) if len(digit.span) > 1]
    if decoder.is_empty or any(digit.stride <= 0 for digit in digits):
        return None
    inner_index = next(
        (
            index
            for index, digit in enumerate(digits[:-1])
            if decoder.halo_lower[digit.axis] or decoder.halo_upper[digit.axis]
        ),
        None,
    )
    pitch = 0 if inner_index is None else digits[inner_index + 1].stride
    return pitch if pitch > _GRID_COLUMN_COUNT else None


def _select_row_ends(decoder: AddressDecoder, pitch: int, first_column: int) -> Addresses:
    """Return the columns around a row's first and last data element, with a gap between them."""
    last_index = [
        size - 1 if stride < pitch else 0 for size, stride in zip(decoder.shape, decoder.strides, strict=True)
    ]
    for axis, block in decoder.blocks:
        last_index[axis] = max(last_index[axis], min(block - decoder.phase[axis] % block, decoder.shape[axis]) - 1)
    last_column = first_column + decoder.compute_address(last_index) - decoder.compute_data_start()
    half = _ROW_END_CELL_COUNT // 2
    left = max(min(first_column - half, pitch - 2 * _ROW_END_CELL_COUNT), 0)
    right = max(min(last_column + 1 - half, pitch - _ROW_END_CELL_COUNT), left + _ROW_END_CELL_COUNT)
    run = np.arange(_ROW_END_CELL_COUNT)
    return np.concatenate([left + run, [_NO_CELL] * 3, right + run])
