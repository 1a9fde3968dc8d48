"""Layout constraints from `format` overrides, and from the metadata that a reduced model keeps of its original."""

import json
from dataclasses import replace

from stridescope.errors import InputError, ModelError
from stridescope.ir.formats import Format
from stridescope.ir.graph import Graph, LayoutConstraint, Node
from stridescope.ops.base import Constant, Output
from stridescope.passes.base import PassConfig

LAYOUTS_METADATA_KEY = "stridescope.layouts"
"""The ONNX metadata key of a JSON object that maps a node id to [format, lower padding, upper padding]."""


def apply_format_overrides(graph: Graph, config: PassConfig) -> Graph:
    """Return `graph` with the layout constraints of its metadata and of the `format` overrides."""
    constrained = _read_layout_metadata(graph)
    for node_id, format_name in config.get_forced_values("format").items():
        if (node := graph.nodes.get(node_id)) is None:
            continue
        if isinstance(node.op, Constant | Output):
            raise InputError(f"cannot force a format at {node_id}: its consumer determines its format")
        try:
            format = Format.parse(format_name, node.type.rank)
        except ModelError as error:
            raise InputError(f"cannot force a format at {node_id}: {error}") from error
        constraint = replace(node.layout_constraint or LayoutConstraint(), format=format)
        constrained[node_id] = node.copy_with(layout_constraint=constraint)
    return graph.replace_nodes(constrained) if constrained else graph


def _read_layout_metadata(graph: Graph) -> dict[str, Node]:
    try:
        layouts = json.loads(graph.metadata.get(LAYOUTS_METADATA_KEY, "{}"))
        return {
            node_id: _constrain_layout(graph[node_id], *layout)
            for node_id, layout in layouts.items()
            if node_id in graph.nodes
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's metadata {LAYOUTS_METADATA_KEY!r} is corrupt") from error


def _constrain_layout(node: Node, format: str, lower: list[int], upper: list[int]) -> Node:
    has_node_rank = len(lower) == len(upper) == node.type.rank
    if not has_node_rank or not all(type(size) is int and size >= 0 for size in lower + upper):
        raise ValueError
    return node.copy_with(
        layout_constraint=LayoutConstraint(Format.parse(format, node.type.rank), tuple(lower), tuple(upper))
    )
