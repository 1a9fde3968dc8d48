"""Showing the file's layer names in text that cites nodes by id, as the stored reasons do."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from stridescope.document import Document, NodeRecord, StageRecord

# Not inside quotes, a path or an assignment, where a name or an option may look like an id.
_ID_CANDIDATE = re.compile(r"""(?<![\w./'"=-])[A-Za-z]\w*(?:\.\w+)*(?![\w/'"=])""")


class LayerNames(dict[str, str]):
    """The name in the file by node id, for each node whose name is not its id."""

    @classmethod
    def from_nodes(cls, nodes: Iterable[NodeRecord]) -> Self:
        return cls((node["id"], node["name"]) for node in nodes if node["name"] not in ("", node["id"]))

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """Cover the nodes of every stage."""
        return cls.from_stages(document["stages"])

    @classmethod
    def from_stages(cls, stages: Iterable[StageRecord]) -> Self:
        return cls.from_nodes(node for stage in stages for node in (*stage["added"], *stage["changed"]))

    def format_label(self, node_id: str) -> str:
        return f"{self[node_id]} ({node_id})" if node_id in self else node_id

    def expand_ids(self, text: str, format_id: Callable[[str], str] | None = None) -> str:
        """Replace the first occurrence of each known id in `text` with `format_id(id)`, by default "name (id)"."""
        expanded_ids: set[str] = set()

        def expand_match(match: re.Match[str]) -> str:
            node_id, is_labeled = match[0], text.endswith(" (", 0, match.start()) and text.startswith(")", match.end())
            if node_id not in self or node_id in expanded_ids or is_labeled:
                return node_id
            expanded_ids.add(node_id)
            return (format_id or self.format_label)(node_id)

        return _ID_CANDIDATE.sub(expand_match, text)


def expand_node_ids(text: str, nodes: Mapping[str, NodeRecord]) -> str:
    """Like `LayerNames.expand_ids`, in a time that does not depend on the number of `nodes`."""
    cited_nodes = (nodes[node_id] for node_id in _ID_CANDIDATE.findall(text) if node_id in nodes)
    return LayerNames.from_nodes(cited_nodes).expand_ids(text)
