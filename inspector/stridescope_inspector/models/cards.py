"""The text of a node's card."""

from typing import NamedTuple

from stridescope.reports import formatting, layout_text
from stridescope.reports.layout import ReportNode, is_constant
from stridescope_inspector.models.coloring import VERDICT_COLORS, ColorScheme
from stridescope_inspector.models.snapshot import Snapshot

MAX_SHAPE_LENGTH = 28
"""The maximum number of characters of a shape on a card or an edge label."""
_MAX_NAME_LENGTH = 22
_MAX_OPS_LENGTH = 26
_MAX_LAYOUT_LENGTH = 36


class Card(NamedTuple):
    """Up to four lines, each of a left and a right part."""

    title: str
    color: str = "slate"
    tag: str = ""
    """Secondary text beside the title, which is omitted if the title needs its space."""
    subtitle: str = ""
    time: str = ""
    layout: str = ""
    """Shape, dtype and format, or a group's totals."""
    note: str = ""
    """Padding and weights."""
    badge: str = ""
    badge_color: str = "gray"
    is_view: bool = False
    difference: str = ""
    """Marks a block with instances that differ, or the frame of such an instance."""
    cell_colors: tuple[str, ...] = ()
    """For each instance on a block's card, the color that marks it; empty if it is unremarkable."""


def is_view(node: ReportNode) -> bool:
    """Return whether `node` aliases its input without a kernel. A kernel that overwrites its input is not a view."""
    verdict = formatting.get_effective_verdict(node["in_place"])
    return node["category"] == "movement" and verdict in ("yes", "at-run-time")


def has_mismatch(node: ReportNode, snapshot: Snapshot) -> bool:
    return node["id"] in snapshot.node_errors and not snapshot.node_errors[node["id"]]["ok"]


def build_node_card(node: ReportNode, snapshot: Snapshot, color_scheme: ColorScheme) -> Card:
    tensor, name = snapshot.get_primary_tensor(node), formatting.get_layer_name(node)
    layout = ""
    if tensor:
        shape = formatting.format_abbreviated_shape(tensor["shape"], MAX_SHAPE_LENGTH)
        count = f"{len(node['outputs'])} outputs" if len(node["outputs"]) > 1 else ""
        layouts = [
            "  ".join(filter(None, (count, shape, formatting.format_dtypes(node) or tensor["dtype"], format_name)))
            for format_name in (layout_text.format_format_name(tensor), tensor["format"])
        ]
        layout = layouts[len(layouts[0]) > _MAX_LAYOUT_LENGTH]
    if node["category"] == "io":
        return Card(shorten_name(name), tag=node["op"].lower(), layout=layout)
    producers = [snapshot.nodes[input_id] for input_id in node["inputs"] if input_id in snapshot.nodes]
    weights = ", ".join(
        filter(None, (formatting.format_constant(producer) for producer in producers if is_constant(producer)))
    )
    padding = formatting.format_padding(tensor) if tensor else ""
    note = "  ".join(filter(None, (padding and f"pad {padding}".replace("pad strided", "strided"), weights)))
    badge, color = ("wrong", "red") if has_mismatch(node, snapshot) else _choose_badge(node)
    return Card(
        shorten_name(name),
        tag="" if name == node["id"] else node["id"],
        subtitle=_format_fused_ops(node),
        time=color_scheme.format_metric(node),
        layout=layout,
        note=note,
        badge=badge,
        badge_color=color,
        is_view=is_view(node),
    )


def _format_fused_ops(node: ReportNode) -> str:
    """Return the op with its fused ops or, if they do not all fit, with their count."""
    text = " +".join([node["op"], *node["fused"]])
    return text if len(text) <= _MAX_OPS_LENGTH or len(node["fused"]) < 2 else f"{node['op']} +{len(node['fused'])} ops"


def _choose_badge(node: ReportNode) -> tuple[str, str]:
    verdict = formatting.get_effective_verdict(node["in_place"])
    if node["problem"]:
        return "cannot run", "red"
    if node["runs_on"] == "host":
        return "host", "orange"
    if verdict and (verdict != "no" or node["category"] == "movement"):
        return formatting.VERDICT_LABELS[verdict], VERDICT_COLORS[verdict]
    return ("copy", "red") if node["copies"] else ("", "gray")


def shorten_name(name: str) -> str:
    """Return the trailing components of a path that fit a card, and at least one. Frames show the leading ones."""
    parts = name.strip("/").split("/")
    while len(parts) > 1 and len("/".join(parts)) > _MAX_NAME_LENGTH:
        del parts[0]
    return "/".join(parts) or name
