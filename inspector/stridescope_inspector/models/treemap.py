"""The layout of a two-level treemap: a frame for each op, block or dtype, and in it a tile for each costly item."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import squarify

from stridescope.reports.summary.costs import CostItem, Metric
from stridescope_inspector.models.scene import Rect

_MIN_TILE_AREA = 100
"""In square pixels. Smaller tiles are merged, so that their number depends on the view's size and not the model's."""
_MAX_TILE_COUNT = 300


class Tile(NamedTuple):
    rect: Rect
    label: str
    value: float
    items: Sequence[CostItem]


class Frame(NamedTuple):
    tile: Tile
    has_header: bool
    tiles: list[Tile]


def layout_treemap(
    groups: Mapping[str, Sequence[CostItem]], metric: Metric, rect: Rect, header_height: float
) -> list[Frame]:
    """Return frames whose areas are proportional to the sums of `metric`. Items without a cost are omitted.

    A frame's header covers the top of its tiles, so that every tile's area stays proportional too.
    """
    entries = [(name, [item for item in items if getattr(item, metric)]) for name, items in groups.items()]
    frames = []
    for tile in _layout_tiles(entries, metric, rect):
        left, top, right, bottom = tile.rect
        has_header = bottom - top >= header_height and right - left >= 2 * header_height
        tiles = _layout_tiles([(item.label, [item]) for item in tile.items], metric, tile.rect)
        frames.append(Frame(tile, has_header, tiles))
    return frames


def _layout_tiles(entries: Sequence[tuple[str, Sequence[CostItem]]], metric: Metric, rect: Rect) -> list[Tile]:
    left, top, right, bottom = rect
    width, height = right - left, bottom - top
    tiles = [Tile(rect, label, sum(getattr(item, metric) for item in items), items) for label, items in entries]
    tiles = sorted((tile for tile in tiles if tile.value > 0), key=lambda tile: -tile.value)
    if not tiles or width <= 0 or height <= 0:
        return []
    min_value = sum(tile.value for tile in tiles) * _MIN_TILE_AREA / (width * height)
    shown_count = min(sum(tile.value >= min_value for tile in tiles), _MAX_TILE_COUNT)
    if len(merged := tiles[shown_count:]) > 1:
        merged_items = [item for tile in merged for item in tile.items]
        label = f"{len(merged):,} smaller"
        tiles[shown_count:] = [Tile(rect, label, sum(tile.value for tile in merged), merged_items)]
        tiles.sort(key=lambda tile: -tile.value)
    sizes = squarify.normalize_sizes([tile.value for tile in tiles], width, height)
    # Rounding can leave no room for a last tile that is far smaller than a pixel.
    boxes = squarify.squarify([size for size in sizes if size > 1e-3], left, top, width, height)
    return [
        tile._replace(rect=(box["x"], box["y"], box["x"] + box["dx"], box["y"] + box["dy"]))
        for tile, box in zip(tiles, boxes, strict=False)
    ]
