"""The Node panel's tabs: Details, History, Kernel and What if."""

from collections.abc import Mapping
from typing import override

from psygnal import Signal
from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QTabWidget

from stridescope.overrides import ALL_NODES, Override
from stridescope.reports import formatting
from stridescope_inspector.models import debug_pages, details, markup
from stridescope_inspector.models.buffer import build_buffer_map
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.engine_choices import render_engine_choices
from stridescope_inspector.models.experiments import ExperimentModel, ExperimentResult
from stridescope_inspector.models.file_pages import render_source_weights
from stridescope_inspector.models.history import render_history, render_provenance
from stridescope_inspector.models.overview import render_overview
from stridescope_inspector.models.query_cache import QueryResult
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.views.buffer_view import BufferView
from stridescope_inspector.views.node_page import NodePage
from stridescope_inspector.views.source_view import SourceView
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import (
    ElidedLabel,
    Panel,
    build_column,
    build_row,
    create_label,
    create_tool_button,
    wrap_layout,
)
from stridescope_inspector.worker.requests import (
    ComparePoliciesRequest,
    KernelSourceRequest,
    ListRulesRequest,
    OverrideOptionsRequest,
)

_NO_SELECTION = markup.render_paragraph(markup.render_text("Select a node in the graph or in a table.", "muted"))


class NodeTab(Panel):
    """A rich-text page about the selected node, whose links select a node or a stage."""

    def __init__(self, selection: SelectionModel, theme: Theme) -> None:
        super().__init__(
            selection.stage_changed,
            selection.selection_changed,
            selection.inspection.requests.request_finished,
            theme.changed,
        )
        self.selection, self.inspection = selection, selection.inspection
        self.page = NodePage(self.inspection, theme, self.handle_link)
        self.content_layout = build_column(self.page)
        self.content_layout.setStretch(0, 2)
        self.setLayout(self.content_layout)

    def handle_link(self, kind: str, target: str) -> None:
        if kind == "stage":
            self.selection.set_stage(int(target))
        else:
            self.selection.select_node(target)


class DetailsTab(NodeTab):
    initializer_requested = Signal(str)

    def __init__(self, selection: SelectionModel, theme: Theme) -> None:
        super().__init__(selection, theme)
        self.buffer_view = BufferView(theme)
        self.content_layout.addWidget(self.buffer_view)
        self._policies_node_id: str | None = None

    @override
    def handle_link(self, kind: str, target: str) -> None:
        if kind == "policies":
            self.toggle_policies()
        elif kind == "initializer":
            self.initializer_requested.emit(target)
        else:
            super().handle_link(kind, target)

    def toggle_policies(self) -> None:
        self._policies_node_id = (
            None if self._policies_node_id == self.selection.selected_id else self.selection.selected_id
        )
        self.invalidate_content()

    @override
    def refresh_content(self) -> None:
        node, snapshot = self.selection.selected_node, self.selection.snapshot
        self.buffer_view.setVisible(node is not None)
        if not (node and snapshot):
            self.page.show_html(None, render_overview(self.selection))
            return
        rules = self.inspection.requests.query_engine(ListRulesRequest()).value if node["in_place"] else None
        policies = (
            self.inspection.requests.query_model(ComparePoliciesRequest(self.inspection.job, node["id"]))
            if self._policies_node_id == node["id"]
            else None
        )
        weights_html = render_source_weights(node, self.selection)
        details_html = details.render_details(
            node, snapshot, rules or {}, policies, self.selection.get_graph(0), not self.inspection.uses_other_engine
        )
        self.page.show_html(node["id"], render_provenance(node, self.selection) + details_html + weights_html)
        self.buffer_view.show_buffer(build_buffer_map(node["id"], snapshot))


class HistoryTab(NodeTab):
    @override
    def refresh_content(self) -> None:
        node = self.selection.selected_node
        self.page.show_html(self.selection.selected_id, render_history(node, self.selection) if node else _NO_SELECTION)


class KernelTab(NodeTab):
    def __init__(
        self, selection: SelectionModel, experiments: ExperimentModel, theme: Theme, actions: Mapping[str, QAction]
    ) -> None:
        super().__init__(selection, theme)
        self.experiments, self._save_action = experiments, actions["save source"]
        self.edited_node_id: str | None = None
        """The node whose kernel source is in the editor."""
        self._highlighted_result: ExperimentResult | None = None
        self.editor = SourceView(theme)
        self.line_label = create_label(role="muted")
        buttons = (create_tool_button(actions[name]) for name in ("rebuild", "revert", "save source"))
        self.button_bar = wrap_layout(build_row(*buttons, None, self.line_label, margins=(6, 1)))
        self.content_layout.addWidget(self.button_bar)
        self.content_layout.addWidget(self.editor, 4)
        self.page.document().documentLayout().documentSizeChanged.connect(self._fit_page)
        self.editor.textChanged.connect(self._store_edited_source)
        self.editor.cursorPositionChanged.connect(self._update_line_label)
        experiments.changed.connect(self.invalidate_content)
        self.inspection.status_changed.connect(self._update_read_only)

    def _update_read_only(self) -> None:
        # Text typed while another file is loading would be discarded without a prompt.
        is_opening = self.inspection.requested_job.source is not self.inspection.job.source
        self.editor.setReadOnly(self.edited_node_id is None or self.inspection.is_recording or is_opening)

    def _store_edited_source(self) -> None:
        # The syntax highlighter also emits textChanged, so check the modified flag.
        if self.edited_node_id and self.editor.document().isModified():
            is_first_edit = self.edited_node_id not in self.experiments.editor_sources
            self.experiments.editor_sources[self.edited_node_id] = self.editor.toPlainText()
            if is_first_edit:
                self.experiments.changed.emit()

    def _update_line_label(self) -> None:
        self.line_label.setText(f"line {self.editor.textCursor().blockNumber() + 1}")

    def _fit_page(self) -> None:
        """Limit the page to its content height, so that the editor gets the remaining space."""
        height = self.screen().size().height() if self.editor.isHidden() else self.page.document().size().height()
        self.page.setMaximumHeight(int(height) + 4)

    @override
    def refresh_content(self) -> None:
        node, result = self.selection.selected_node, self.experiments.result
        if not (node and result and result.node == node["id"] and result.is_edit):
            result = None
        choice_html = details.render_kernel_choice(node, self.selection.stages) if node else _NO_SELECTION
        self.page.show_html(
            self.selection.selected_id, debug_pages.render_experiment_result(result) if result else choice_html
        )
        has_source = bool(node and node["kernel"]) and not self.inspection.uses_other_engine
        for widget in (self.button_bar, self.editor):
            widget.setVisible(has_source)
        self._fit_page()
        self.edited_node_id = None
        if node and has_source:
            query = self.inspection.requests.query_model(KernelSourceRequest(self.inspection.job, node["id"]))
            source = self.experiments.editor_sources.get(node["id"], query.value)
            self.editor.setPlaceholderText(query.error or ("No OpenCL source." if query.is_ready else "Loading…"))
            self.editor.set_source(source or "")
            self.edited_node_id = None if source is None else node["id"]
        self._update_read_only()
        if result is not self._highlighted_result:
            self._highlighted_result = result
            self.editor.highlight_line(result.error_line if result else None)
        self._update_line_label()
        self._save_action.setEnabled(self.edited_node_id is not None)


class WhatIfTab(NodeTab):
    def __init__(
        self, debugger: DebuggerModel, experiments: ExperimentModel, theme: Theme, actions: Mapping[str, QAction]
    ) -> None:
        super().__init__(debugger.selection, theme)
        self.debugger, self.experiments = debugger, experiments
        buttons = (create_tool_button(actions[name]) for name in ("undo", "redo", "load overrides", "save overrides"))
        self.content_layout.addLayout(build_row(*buttons, None, margins=(6, 2)))
        experiments.changed.connect(self.invalidate_content)

    @override
    def handle_link(self, kind: str, target: str) -> None:
        if kind == "node":
            super().handle_link(kind, target)
        elif not self.debugger.is_ready:
            return
        elif kind == "remove":
            self.experiments.remove_override(int(target))
        elif kind == "revert":
            self.experiments.revert_kernel(target)
        elif kind == "waive":
            self.experiments.apply_overrides(Override(ALL_NODES, "waive", target))
        elif kind == "disable":
            self.experiments.disable_passes(target)
        elif kind == "enable":
            self.experiments.enable_pass(target)
        elif kind == "level":
            self.experiments.set_optimization_level(target)
        elif kind == "threads":
            self.experiments.set_thread_count(int(target) or None)
        elif (query := self._query_choices()) and query.value:
            self.experiments.apply_overrides(Override(query.value["node"], *target.split(":")))

    def _query_choices(self) -> QueryResult | None:
        node = self.debugger.plan_node_id
        return self.inspection.requests.query_model(OverrideOptionsRequest(self.inspection.job, node)) if node else None

    @override
    def refresh_content(self) -> None:
        edits, result = self.experiments.current_edits, self.experiments.result
        if self.inspection.is_recording:
            self.page.show_html(None, debug_pages.render_recorded_edits(self.inspection.document["options"]))
            return
        page = debug_pages.render_what_if(self._query_choices(), edits, result)
        if self.inspection.uses_other_engine:
            page += render_engine_choices(self.inspection.job.options, self.selection.stages)
        self.page.show_html(self.debugger.plan_node_id, page)


class NodePanel(Panel):
    """The selected node's name, op and id, above the tabs."""

    def __init__(self, selection: SelectionModel, tabs: QTabWidget) -> None:
        super().__init__(selection.stage_changed, selection.selection_changed)
        self.selection = selection
        self.name_label, self.op_label = ElidedLabel("heading", Qt.TextElideMode.ElideMiddle), ElidedLabel("muted")
        self.setLayout(build_column(build_column(self.name_label, self.op_label, margins=(10, 4), spacing=1), tabs))

    @override
    def refresh_content(self) -> None:
        node, model = self.selection.selected_node, self.selection.inspection.document["model"]
        if node is None:
            self.name_label.show_text(model["name"] if model else "")
            self.op_label.show_text("No node is selected.")
            return
        name, selected_count = formatting.get_layer_name(node), len(self.selection.selected_ids)
        parts = (
            f"1 of {selected_count:,} selected" if selected_count > 1 else "",
            formatting.format_op(node),
            node["id"] if node["id"] != name else "",
        )
        self.name_label.show_text(name)
        self.op_label.show_text(" · ".join(filter(None, parts)))
