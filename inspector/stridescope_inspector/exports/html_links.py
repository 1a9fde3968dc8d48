"""Links between the nodes of an HTML report. Each one leads to a node that the report has."""

import re
from functools import cached_property
from urllib.parse import quote

from stridescope.document import Document, NodeRecord
from stridescope.reports import formatting
from stridescope.reports.layer_names import LayerNames
from stridescope.reports.layout import ReportNode
from stridescope_inspector.models import markup
from stridescope_inspector.models.snapshot import Snapshot

_WINDOW_LINK = re.compile(r'<a href="(\w+:[0-9a-f]*)"[^>]*>.*?</a>')


def format_href(node_id: str) -> str:
    return f"#node={quote(node_id, safe='', errors='replace')}"


class NodeLinks:
    def __init__(self, document: Document, snapshot: Snapshot, reported_nodes: list[ReportNode]) -> None:
        self._snapshot, self.layer_names = snapshot, LayerNames.from_document(document)
        self._nodes = {node["id"]: node for node in reported_nodes}
        self._records: dict[str, NodeRecord] = {}
        self._removing_passes: dict[str, str] = {}
        self._rendered_links: dict[str, str] = {}
        for stage in document["stages"]:
            self._records |= {node["id"]: node for node in (*stage["added"], *stage["changed"])}
            self._removing_passes |= dict.fromkeys(stage["removed"], stage["name"])

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The id of the reported node for each layer name, and for each id that a pass removed."""
        successors = {node_id: self._snapshot.find_counterpart(node) for node_id, node in self._records.items()}
        aliases: dict[str, str] = {}
        for node_id in (*self._nodes, *self._records):
            if (successor := successors[node_id]) and successor in self._nodes:
                aliases.setdefault(node_id, successor)
                aliases.setdefault(formatting.get_layer_name(self._records[node_id]), successor)
        return {key: node_id for key, node_id in aliases.items() if key not in self._nodes}

    def render_link(self, node_id: str) -> str:
        """Return a link to the node or to its successor, or else its name with the reason why it has no link."""
        if node_id not in self._rendered_links:
            self._rendered_links[node_id] = self._build_link(node_id)
        return self._rendered_links[node_id]

    def convert_links(self, rich_text: str) -> str:
        """Replace the window's links in `rich_text`. Those that request work from the engine are removed."""

        def convert_link(match: re.Match[str]) -> str:
            kind, target = markup.parse_link(match[1])
            return self.render_link(target) if kind == "node" else ""

        return markup.insert_layer_names(_WINDOW_LINK.sub(convert_link, rich_text), self.layer_names)

    def _build_link(self, node_id: str) -> str:
        record = self._records.get(node_id)
        name = formatting.get_layer_name(record) if record else node_id
        label = markup.render_text(name)
        if node_id in self._nodes:
            # Reasons cite ids, and several nodes can share a name.
            if name != node_id:
                label += f" {markup.render_text(node_id, 'id')}"
            return f'<a href="{format_href(node_id)}">{label}</a>'
        if successor := self.aliases.get(node_id):
            note = markup.render_text(f"(now in {successor})", "muted")
            return f'<a href="{format_href(successor)}">{label}</a> {note}'
        removing_pass = None if node_id in self._snapshot.nodes else self._removing_passes.get(node_id)
        reason = f"removed by {removing_pass}" if removing_pass else "excluded by the filter"
        return f"{label} {markup.render_text(f'({reason})', 'muted')}" if record else label
