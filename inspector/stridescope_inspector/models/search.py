"""Search over names, ops and tensors, by text or regular expression."""

from collections.abc import Iterable

from psygnal import Signal

from stridescope.document import NodeRecord
from stridescope.reports.filtering import filter_rows
from stridescope.reports.formatting import format_op
from stridescope.reports.layout import is_constant
from stridescope_inspector.models.selection import SelectionModel


class SearchModel:
    changed = Signal()

    def __init__(self, selection: SelectionModel) -> None:
        self.selection = selection
        self.query = ""
        self.matches: list[str] = []
        self._other_stage_matches: tuple[int, int] | None = None
        """If the current stage has no match: the index of the first stage that adds matches, and their count."""
        selection.stage_changed.connect(lambda: self.set_query(self.query))

    @property
    def status_text(self) -> str:
        if self._other_stage_matches:
            index, count = self._other_stage_matches
            return f"{count:,} after {self.selection.stages[index]['name']}  ⏎"
        if not self.matches:
            return "no match" if self.query else ""
        if self.selection.selected_id in self.matches:
            return f"{self.matches.index(self.selection.selected_id) + 1:,} of {len(self.matches):,}"
        return f"{len(self.matches):,} found"

    def set_query(self, query: str) -> None:
        self.query, snapshot = query, self.selection.snapshot
        self.matches = _find_matching_ids(query, snapshot.nodes.values()) if query and snapshot else []
        stages = self.selection.stages if query and not self.matches else ()
        counts = ((index, len(_find_matching_ids(query, stage["added"]))) for index, stage in enumerate(stages))
        self._other_stage_matches = next((entry for entry in counts if entry[1]), None)
        self.changed.emit()

    def select_next_match(self, direction: int) -> None:
        if self._other_stage_matches:
            self.selection.set_stage(self._other_stage_matches[0])
            self.selection.select_node(self.matches[0])
        elif self.selection.selected_id in self.matches:
            index = self.matches.index(self.selection.selected_id) + direction
            self.selection.select_node(self.matches[index % len(self.matches)])
        elif self.matches:
            self.selection.select_node(self.matches[0 if direction > 0 else -1])


def _find_matching_ids(query: str, nodes: Iterable[NodeRecord]) -> list[str]:
    candidates = list(nodes)
    matches = filter_rows(query, candidates, map(_format_search_text, candidates))
    # Constants are sorted after ops, since they have no card of their own.
    return [node["id"] for node in sorted(matches, key=is_constant)]


def _format_search_text(node: NodeRecord) -> str:
    tensor_names = (tensor["name"] for tensor in node["outputs"])
    return "\n".join([node["id"], node["name"], node["op"], *node["fused"], format_op(node), *tensor_names])
