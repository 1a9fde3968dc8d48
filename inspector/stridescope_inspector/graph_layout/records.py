"""The input and output records of the layout process."""

from array import array
from typing import Literal, NamedTuple, TypedDict

from stridescope.messages import Request

LAYOUT_SERVICE = "stridescope_inspector.graph_layout.service:LayoutService"

BoxKind = Literal["node", "collapsed", "frame", "stub-in", "stub-out"]
GroupKind = Literal["scope", "section", "terminals", "block", "instance"]
type Size = tuple[float, float]

CARD_SIZE = (272.0, 76.0)
TERMINAL_SIZE = (272.0, 44.0)
STUB_SIZE = (160.0, 18.0)
HEADER_HEIGHT = 24.0
ROW_GAP = 28.0
READABLE_SCALE = 0.85
"""From this scale up, every line of a card is legible."""
_VIEWPORT_MARGIN = 12


class Group(NamedTuple):
    """A range of the model's nodes in structural order. A section is a range that has no name scope of its own."""

    kind: GroupKind
    label: str
    start: int
    stop: int
    parent: int
    """An index into the list of groups, which is in preorder. The first group is the whole model."""
    children: tuple[int, ...]
    note: str = ""
    """For a block, the name scope that contains it. For an instance, how it differs from the others."""


class Folding(NamedTuple):
    """Group indices. Each group that is not expanded is drawn as one card."""

    expanded: frozenset[int] = frozenset()
    framed: frozenset[int] = frozenset()
    """The groups that are drawn with a frame while they are expanded."""


class GraphOutline(NamedTuple):
    """A graph's topology, in execution order."""

    ids: tuple[str, ...]
    inputs: tuple[tuple[tuple[int, int], ...], ...]
    """For each node, the producer index and output port of each input."""
    terminals: frozenset[int]
    """Indices of the graph's input and output nodes."""
    positions: tuple[int | None, ...]
    """The position of each node's source in the order that `groups` divide; None if the source is unknown."""
    groups: tuple[Group, ...]
    split_ports: tuple[tuple[int, int], ...] = ()
    """The index of each node that a pass derived from one output of a split, with the port of that output."""


class NodeGroup(NamedTuple):
    """The contents of a frame or a collapsed card: one group, or consecutive instances of a block."""

    indices: tuple[int, ...]
    bounds: tuple[int, ...]
    """The members of group `indices[i]` are `GraphLayout.order[bounds[i] : bounds[i + 1]]`."""


class GraphLayout(TypedDict):
    """Boxes are indexed with each frame before its contents. Numbers are packed in arrays for fast serialization."""

    size: Size
    folding: Folding
    order: tuple[str, ...]
    kinds: tuple[BoxKind, ...]
    nodes: tuple[str, ...]
    """The node id of each card, and the producer id of each stub."""
    groups: dict[int, NodeGroup]
    continued_frames: frozenset[int]
    """The frames that continue one from the previous column, and have no header."""
    consumer_counts: dict[int, int]
    """The number of distant consumers of each "stub-out" box."""
    boxes: "array[float]"
    """Left, top, right and bottom of each box."""
    edges: "array[int]"
    """For each edge: tail box, head box, producer index in `order`, and output port."""
    value_counts: dict[int, int]
    """The number of values of each edge that stands for several, between collapsed groups."""
    routes: list["array[float]"]
    """For each edge, x and y of its points, from its tail to its head."""


class LayoutRequest(Request[GraphLayout], frozen=True):
    outline: GraphOutline
    folding: Folding | None = None
    """None requests the overview: as much of the model's structure as is readable in `viewport`."""
    viewport: Size | None = None
    """If set, a tall graph is wrapped into columns to fit this size."""


def compute_fit_scale(size: Size, viewport: Size) -> float:
    """Return the scale, at most 1, at which a scene of `size` fits `viewport` with a margin."""
    scales = (
        max(limit - 2 * _VIEWPORT_MARGIN, 1) / max(length, 1) for length, limit in zip(size, viewport, strict=True)
    )
    return min(*scales, 1)
