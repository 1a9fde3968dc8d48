"""The Findings tab: copies, reorders, host work and unused lanes, grouped by cause."""

from collections.abc import Callable
from typing import override

from PySide6.QtWidgets import QCheckBox, QPushButton

from stridescope.overrides import ALL_NODES, Override
from stridescope.reports import formatting
from stridescope.reports.findings import FINDING_GROUP_COLUMNS, FindingGroup, format_groups_total, group_findings
from stridescope.reports.totals import get_total_time_us
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.experiments import ExperimentModel
from stridescope_inspector.models.markup import render_tooltip
from stridescope_inspector.models.table import TableViewModel
from stridescope_inspector.views.table_panel import TablePanel
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import create_label
from stridescope_inspector.worker.requests import ListRulesRequest


class FindingTable(TablePanel[FindingGroup]):
    has_totals = True

    def __init__(
        self, debugger: DebuggerModel, experiments: ExperimentModel, theme: Theme, show_tab: Callable[[str], None]
    ) -> None:
        self.group_box, self.waive_button = QCheckBox("Group by cause"), QPushButton("Waive")
        self.group_box.setChecked(True)
        table = TableViewModel(FINDING_GROUP_COLUMNS, lambda group: group["nodes"][0])
        super().__init__(table, debugger.selection, theme, self.waive_button, self.group_box)
        self.debugger, self.experiments, self._show_tab = debugger, experiments, show_tab
        # A cause is a full sentence, which rarely fits in its cell.
        self.cause_label = create_label(wrap=True)
        self.cause_label.setMargin(6)
        self.content_layout.addWidget(self.cause_label)
        self.group_box.toggled.connect(self.invalidate_content)
        self.waive_button.clicked.connect(self._waive_rule)
        self.view.selectionModel().currentRowChanged.connect(self._show_current_group)
        table.changed.connect(self._show_current_group)
        debugger.inspection.requests.request_finished.connect(self._update_waive_button)
        debugger.inspection.status_changed.connect(self._update_waive_button)
        self._show_current_group()

    @property
    def _current_group(self) -> FindingGroup | None:
        row_index = self.view.currentIndex().row()
        return self.table.rows[row_index] if 0 <= row_index < len(self.table.rows) else None

    def _show_current_group(self) -> None:
        group = self._current_group
        self.cause_label.setText(formatting.escape_control_characters(group["cause"]) if group else "")
        self.cause_label.setVisible(group is not None)
        self._update_waive_button()

    def _find_waivable_rule(self) -> str | None:
        group, inspection = self._current_group, self.debugger.inspection
        if not (group and group["rule"]) or inspection.is_recording:
            return None
        rules = inspection.requests.query_engine(ListRulesRequest()).value or {}
        return rules[group["rule"]]["waiver"] if group["rule"] in rules else None

    def _update_waive_button(self) -> None:
        has_waivers = self.debugger.inspection.job.options.policy.startswith("openvino")
        rule_id = self._find_waivable_rule() if has_waivers else None
        self.waive_button.setVisible(has_waivers)
        self.waive_button.setEnabled(rule_id is not None and self.debugger.is_ready)
        tooltip = f"Try the model without {rule_id}" if rule_id else "Select a cause that correctness does not need"
        self.waive_button.setToolTip(render_tooltip(tooltip))

    def _waive_rule(self) -> None:
        if rule_id := self._find_waivable_rule():
            self._show_tab("What if")
            self.experiments.apply_overrides(Override(ALL_NODES, "waive", rule_id))

    @override
    def get_rows(self) -> list[FindingGroup]:
        selection = self.selection
        if not (run_record := selection.inspection.document["outcome"]):
            return []
        nodes, total_time_us = selection.get_snapshot(selection.last_index).nodes, get_total_time_us(run_record)
        if self.group_box.isChecked():
            return group_findings(nodes, run_record["findings"], total_time_us)
        return [group_findings(nodes, [finding], total_time_us)[0] for finding in run_record["findings"]]

    @override
    def format_summary(self) -> str:
        if not self.selection.inspection.document["outcome"]:
            return "Findings appear once the model is compiled"
        if not self.table.all_rows:
            return "No copies, reorders, host work or wasted block lanes"
        return format_groups_total(self.table.rows)

    @override
    def list_optional_columns(self) -> list[str]:
        return ["costliest node", "reason"]

    @override
    def list_unelided_cells(self) -> dict[str, list[str]]:
        """A cause ends with its rule's name."""
        [column] = (column for column in FINDING_GROUP_COLUMNS if column.title == "cause")
        return {column.title: list(set(map(column.format_cell, self.table.all_rows)))}

    @override
    def list_row_node_ids(self, entry: FindingGroup) -> list[str]:
        return entry["nodes"]

    @override
    def select_row(self, entry: FindingGroup) -> None:
        self.select_plan_nodes(entry["nodes"])
