"""A node's history: its source ops, each pass that changed it, and its kernel."""

from stridescope.document import NodeRecord
from stridescope.reports.layout import get_origin_ids, is_constant
from stridescope_inspector.models.details import render_decision
from stridescope_inspector.models.differences import find_changed_fields
from stridescope_inspector.models.markup import (
    render_link,
    render_node_links,
    render_paragraph,
    render_properties,
    render_text,
)
from stridescope_inspector.models.selection import SelectionModel

_MAX_ENTRY_COUNT = 20


def render_provenance(node: NodeRecord, selection: SelectionModel) -> str:
    """Render the passes that added and removed `node`, or the pass that expands it into several nodes."""

    def render_stage_link(index: int) -> str:
        return render_link("stage", str(index), selection.stages[index]["name"])

    if creation_index := selection.find_creating_stage(node["id"]):
        removal_index = next(
            (
                stage_index
                for stage_index in range(creation_index, len(selection.stages))
                if node["id"] not in selection.get_graph(stage_index)
            ),
            None,
        )
        removal = (render_text("and removed by", "muted"), render_stage_link(removal_index)) if removal_index else ()
        return render_paragraph(render_text("Added by", "muted"), render_stage_link(creation_index), *removal)
    if expansion := selection.find_expansion(node["id"]):
        return render_paragraph(
            render_text(f"Becomes {len(expansion[1]):,} nodes in", "muted"), render_stage_link(expansion[0])
        )
    return ""


def render_history(node: NodeRecord, selection: SelectionModel) -> str:
    final = selection.get_snapshot(selection.last_index)
    successor_id = final.find_counterpart(node)
    origin_ids = {*get_origin_ids(node), *(get_origin_ids(final.nodes[successor_id]) if successor_id else ())}
    tracked_ids = {node["id"], successor_id}

    def is_related(other: NodeRecord) -> bool:
        """Match ancestors and successors, but not siblings such as the other outputs of a split."""
        if other["id"] in tracked_ids:
            return True
        return (
            other["id"] not in final.nodes
            and not is_constant(other)
            and not origin_ids.isdisjoint(get_origin_ids(other))
        )

    related_ids: set[str] = set()
    parts = []
    for index, stage in enumerate(selection.stages):
        before = selection.get_graph(index - 1) if index else {}
        added = [
            stage_node
            for stage_node in stage["added"]
            if is_related(stage_node) or (not index and stage_node["id"] in origin_ids)
        ]
        related_ids.update(stage_node["id"] for stage_node in added)
        entries = [
            render_decision(record) for record in stage["decisions"] if record["node"] in tracked_ids | origin_ids
        ]
        if index:
            entries.append(_render_node_list("added", "green", [stage_node["id"] for stage_node in added]))
        else:
            entries += [
                render_paragraph(f"<b>{render_text(source_node['op'])}</b>", render_link("node", source_node["id"]))
                for source_node in added
            ]
        entries.append(
            _render_node_list("removed", "red", [node_id for node_id in stage["removed"] if node_id in related_ids])
        )
        entries += [
            _render_changed_fields(before[stage_node["id"]], stage_node)
            for stage_node in stage["changed"]
            if stage_node["id"] in tracked_ids
        ]
        if len(entries) > _MAX_ENTRY_COUNT:
            entries[_MAX_ENTRY_COUNT:] = [
                render_paragraph(render_text(f"and {len(entries) - _MAX_ENTRY_COUNT:,} more", "muted"))
            ]
        if any(entries):
            suffix = render_text(" (shown)", "muted") if index == selection.stage_index else ""
            parts.append(f"<h4>{render_link('stage', str(index), stage['name'])}{suffix}</h4>{''.join(entries)}")
    return "".join(parts)


def _render_node_list(label: str, color: str, node_ids: list[str]) -> str:
    return render_paragraph(render_text(label, color), render_node_links(node_ids)) if node_ids else ""


def _render_changed_fields(before: NodeRecord, after: NodeRecord) -> str:
    return render_properties(
        (name, f"{render_text(old, 'muted')} → {render_text(new or 'none')}" if old else render_text(new))
        for name, old, new in find_changed_fields(before, after)
        # These fields have separate history entries.
        if name not in ("origin", "reason")
    )
