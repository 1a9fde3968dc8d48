"""Labels, colors and highlights of a scene's boxes and edges. Labels are computed lazily, when first drawn."""

from collections.abc import Iterable
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

from stridescope.reports import formatting, layout_text
from stridescope_inspector.models import cards, group_cards, markup
from stridescope_inspector.models.coloring import COLOR_MODES, ColorScheme
from stridescope_inspector.models.differences import ChangeLookup, NodeChangeKind
from stridescope_inspector.models.explorer import GraphExplorer
from stridescope_inspector.models.graph import GraphViewModel
from stridescope_inspector.models.scene import Scene
from stridescope_inspector.models.snapshot import Snapshot


class SceneAppearance:
    def __init__(self, scene: Scene, snapshot: Snapshot, color_mode: str, change_lookup: ChangeLookup | None) -> None:
        self.scene, self.snapshot, self.change_lookup = scene, snapshot, change_lookup
        self.color_scheme = COLOR_MODES[color_mode](snapshot)
        # The caches must not reference `self`: a cycle frozen by `gc.freeze` would keep a closed model alive.
        self.get_card = cache(partial(_build_card, scene=scene, snapshot=snapshot, color_scheme=self.color_scheme))
        self.get_change = cache(partial(_get_box_change, scene, change_lookup))
        self.describe_edge = cache(partial(_describe_edge, scene, snapshot))

    @cached_property
    def palette(self) -> tuple[list[str], NDArray[np.intp]]:
        """The colors in use, and each card's index into them."""
        scene, nodes, get_node_color = self.scene, self.snapshot.nodes, self.color_scheme.get_node_color
        card_boxes, color_indices = np.flatnonzero(scene.is_card), np.zeros(len(scene.boxes), np.intp)
        colors = [
            self.get_card(box).color if box in scene.groups else get_node_color(nodes[scene.nodes[box]])
            for box in card_boxes.tolist()
        ]
        index_by_color = {name: index for index, name in enumerate(dict.fromkeys(colors))}
        color_indices[card_boxes] = list(map(index_by_color.__getitem__, colors))
        return list(index_by_color), color_indices

    @cached_property
    def legend(self) -> list[tuple[str, str]]:
        """The entries for the colors and the markings of the cards."""
        scene, entries = self.scene, [*self.color_scheme.legend, ("edge dashed", "view")]
        if any(self.get_card(box).difference for box in scene.groups if scene.is_card[box]):
            entries.append((group_cards.DIFFERENCE_COLOR, "≠ instance differs"))
        node_ids = (node_id for node_id, kind in zip(scene.nodes, scene.kinds, strict=True) if kind == "node")
        tensors = filter(None, map(self.snapshot.get_tensor, node_ids))
        if any(any(tensor["pad_lower"] or ()) or any(tensor["pad_upper"] or ()) for tensor in tensors):
            entries.append(("", layout_text.PADDING_LEGEND))
        return entries

    def get_group_name(self, box: int) -> str:
        """Return a frame's title, without the cost of its totals."""
        group = self.scene.get_group(box)
        block_name = self.scene.tree[group.parent].label if group.label.startswith("#") else ""
        return formatting.escape_control_characters(f"{block_name} {group.label}".strip())

    def format_tooltip(self, box: int, instance: int | None = None) -> str:
        """`instance` is the group index of the cell under the pointer, on a block's card."""
        card = self.get_card(box)
        if box in self.scene.groups:
            return markup.render_tooltip(*group_cards.describe_group(box, self.scene, self.snapshot, card, instance))
        node = self.snapshot.nodes[self.scene.nodes[box]]
        if not self.scene.is_card[box]:
            return markup.render_tooltip(
                f"The output of {formatting.format_node_label(node)}", "Double-click to go to the producer"
            )
        reason = node["in_place"]["reason"] if node["in_place"] else ""
        tensor = self.snapshot.get_primary_tensor(node)
        layout = tensor and (
            formatting.format_shape(tensor["shape"]),
            tensor["dtype"],
            layout_text.format_format_name(tensor),
        )
        return markup.render_tooltip(
            formatting.format_node_label(node),
            formatting.format_op(node),
            "  ".join(filter(None, layout or ())),
            card.note,
            *(layout_text.explain_padding(tensor) if tensor else ()),
            reason,
            node["problem"] or "",
        )


def _build_card(box: int, scene: Scene, snapshot: Snapshot, color_scheme: ColorScheme) -> cards.Card:
    members = snapshot.get_nodes(scene.get_members(box))
    match scene.kinds[box]:
        case "node":
            card = cards.build_node_card(members[0], snapshot, color_scheme)
        case "stub-in":
            card = cards.Card(cards.shorten_name(formatting.get_layer_name(members[0])))
        case "stub-out":
            card = cards.Card(formatting.format_count(scene.layout["consumer_counts"][box], "distant consumer"))
        case _:
            card = group_cards.build_group_card(box, scene, snapshot, members)
    fields = (formatting.escape_control_characters(value) if isinstance(value, str) else value for value in card)
    color = color_scheme.choose_group_color(members) if box in scene.groups else color_scheme.get_node_color(members[0])
    return cards.Card._make(fields)._replace(color=color)


def _get_box_change(scene: Scene, change_lookup: ChangeLookup | None, box: int) -> NodeChangeKind | None:
    if not change_lookup or not scene.is_card[box]:
        return None
    changes = map(change_lookup, scene.get_members(box))
    first_change = next(changes)
    return first_change if all(change == first_change for change in changes) else "changed"


def _describe_edge(scene: Scene, snapshot: Snapshot, edge: int) -> tuple[str, bool]:
    """Return the formatted shape of the edge's value, and whether that value is a view."""
    if value_count := scene.layout["value_counts"].get(edge):
        return formatting.format_count(value_count, "tensor"), False
    *_, producer, port = scene.edges[edge].tolist()
    node = snapshot.nodes[scene.layout["order"][producer]]
    tensor = snapshot.get_tensor(node["id"], port)
    shape = formatting.format_abbreviated_shape(tensor["shape"], cards.MAX_SHAPE_LENGTH) if tensor else ""
    return formatting.escape_control_characters(shape), cards.is_view(node)


def build_appearance(graph: GraphViewModel, explorer: GraphExplorer) -> SceneAppearance | None:
    selection = explorer.selection
    if not (graph.scene and graph.snapshot):
        return None
    # The last pass assigns a kernel to every node, so its change markers would carry no information.
    shows_changes = selection.compared_index is not None or selection.stage_index < selection.last_index
    change_lookup = explorer.change_lookup or (selection.stage_diff.get_change if shows_changes else None)
    return SceneAppearance(graph.scene, graph.snapshot, explorer.color_mode, change_lookup)


class Highlights:
    """The boxes that are highlighted by the selection, the search or the debugger."""

    def __init__(self, graph: GraphViewModel, explorer: GraphExplorer) -> None:
        selected_id, snapshot = graph.selected_id, graph.snapshot
        self.selected_box = graph.find_box(selected_id)

        def find_boxes(node_ids: Iterable[str]) -> set[int]:
            return {box for box in map(graph.find_box, node_ids) if box is not None}

        selected_boxes = find_boxes([*explorer.selection.selected_ids, *filter(None, [selected_id])])
        alias_ids = snapshot.get_buffer_members(selected_id) if snapshot and selected_id is not None else []
        state = explorer.debugger.execution_state
        self.breakpoint_boxes = find_boxes(list(explorer.debugger.breakpoints))
        self.outlines = {
            "green": find_boxes([state["node"]] if state and state["node"] else []),
            "match": find_boxes(explorer.search.matches),
            "shared": find_boxes(alias_ids) - selected_boxes,
            "red": set(graph.find_blamed_boxes()) - selected_boxes,
            "accent": selected_boxes,
        }
        """The boxes to outline, by color name."""

    def build_legend(self) -> list[tuple[str, str]]:
        labels = {
            "match": "search match",
            "shared": "same buffer",
            "red": "prevents in place",
            "green": "halted after",
        }
        entries = [(f"{color} outline", label) for color, label in labels.items() if self.outlines[color]]
        if self.breakpoint_boxes:
            entries.append(("red", "breakpoint"))
        return entries
