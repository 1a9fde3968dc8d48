"""The Weights tab (the file's initializers) and the Docs tab (the schemas of the selected node's ops)."""

from collections.abc import Callable
from typing import override

from stridescope.document import InitializerRecord
from stridescope.reports import formatting
from stridescope.reports.file_tables import build_initializer_columns
from stridescope_inspector.models.debug_pages import render_hint
from stridescope_inspector.models.file_contents import FileContentsModel
from stridescope_inspector.models.file_pages import list_source_layers
from stridescope_inspector.models.markup import render_text
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.table import TableViewModel
from stridescope_inspector.models.values import TensorValuesModel, get_top_level_id
from stridescope_inspector.views.node_panel import NodeTab
from stridescope_inspector.views.table_panel import TablePanel
from stridescope_inspector.views.theme import Theme


class InitializerTable(TablePanel[InitializerRecord]):
    def __init__(self, values: TensorValuesModel, theme: Theme, show_initializer: Callable[[str], None]) -> None:
        self._values, self._contents = values, values.file_contents
        columns = build_initializer_columns(self._contents.statistics)
        super().__init__(TableViewModel(columns, lambda row: get_top_level_id(row["node"])), values.selection, theme)
        # The rows belong to no stage. A click selects the import stage, and a reset would drop a double click.
        values.selection.stage_changed.disconnect(self.invalidate_content)
        values.inspection.document_replaced.connect(self.invalidate_content)
        self._contents.statistics_changed.connect(self.invalidate_content)
        self.view.activated.connect(lambda index: show_initializer(self.table.rows[index.row()]["node"]))

    @override
    def get_rows(self) -> list[InitializerRecord]:
        self._contents.request_statistics()
        return self._contents.initializers

    @override
    def format_summary(self) -> str:
        contents, row_count = self._contents, len(self.table.all_rows)
        if not row_count:
            return "No initializers"
        if not contents.is_readable:
            status = "their values need the model itself"
        elif error := next((entry for entry in contents.statistics.values() if isinstance(entry, str)), None):
            status = error
        elif len(contents.statistics) < row_count:
            status = f"{len(contents.statistics):,} read so far"
        else:
            non_finite_count = sum(self._has_non_finite_values(row) for row in self.table.all_rows)
            status = f"{non_finite_count:,} with NaN or infinity; double-click for values"
        return f"{formatting.format_count(row_count, 'initializer')}; {status}"

    @override
    def get_cell_color(self, entry: InitializerRecord, column_title: str) -> str | None:
        return "red" if self._has_non_finite_values(entry) else None

    def _has_non_finite_values(self, entry: InitializerRecord) -> bool:
        statistics = self._contents.statistics.get(entry["node"])
        return isinstance(statistics, dict) and bool(statistics["nan"] or statistics["infinite"])

    @override
    def list_optional_columns(self) -> list[str]:
        return ["size", "zeros", "NaN, ∞"]

    @override
    def select_row(self, entry: InitializerRecord) -> None:
        self._values.select_initializer(entry["node"])


class DocsTab(NodeTab):
    def __init__(self, selection: SelectionModel, contents: FileContentsModel, theme: Theme) -> None:
        super().__init__(selection, theme)
        self._contents = contents
        contents.query_finished.connect(self.invalidate_content)

    @override
    def refresh_content(self) -> None:
        node = self.selection.selected_node
        layers = list_source_layers(node, self.selection) if node and self._contents.record else []
        op_titles = tuple(dict.fromkeys(layer["op"] for layer in layers))
        sections = []
        for op_title in op_titles:
            query = self._contents.query_documentation(op_title)
            sections += [f"<h3>{render_text(op_title)}</h3>", query.value or render_hint(query.error or "Loading…")]
        hint = "This node is not an op of a model file." if node else "Select a node to read the schema of its op."
        self.page.show_html(op_titles, "".join(sections) or render_hint(hint))
