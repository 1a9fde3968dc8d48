"""The pass list, with controls to step through passes, compare two stages and disable a pass."""

from collections.abc import Mapping
from typing import override

from PySide6.QtCore import QSignalBlocker, QSize, Qt
from PySide6.QtGui import QAction, QIcon, QResizeEvent
from PySide6.QtWidgets import QCheckBox, QComboBox, QHeaderView, QTreeWidget, QTreeWidgetItem

from stridescope.document import StageRecord
from stridescope_inspector.models import markup, passes
from stridescope_inspector.models.selection import SelectionModel, has_changes
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import Panel, RichTextView, build_column, build_row, create_tool_button

_ALIGN_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


class PassPanel(Panel):
    def __init__(self, selection: SelectionModel, theme: Theme, actions: Mapping[str, QAction]) -> None:
        super().__init__(
            selection.stage_changed,
            selection.inspection.stage_added,
            selection.inspection.load_finished,
            selection.stage_filter_changed,
            theme.changed,
        )
        self.selection, self.theme = selection, theme
        self.tree = QTreeWidget()
        self.tree.setRootIsDecorated(False)
        self.tree.setHeaderLabels(["pass", "nodes"])
        self.tree.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.tree.setIconSize(QSize(15, 15))
        header = self.tree.header()
        header.setStretchLastSection(False)
        header.setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.tree.headerItem().setTextAlignment(1, _ALIGN_RIGHT)
        self.tree.currentItemChanged.connect(lambda item: selection.set_stage(self.tree.indexOfTopLevelItem(item)))
        self.tree.itemChanged.connect(self._toggle_pass)

        self.description_page = RichTextView(theme, lambda kind, target: None)
        self.description_page.setMinimumHeight(self.fontMetrics().lineSpacing() * 8 + 32)
        self.hide_unchanged_box = QCheckBox("Hide no-op passes")
        self.hide_unchanged_box.setToolTip(actions["hide unchanged"].toolTip())
        self.hide_unchanged_box.clicked.connect(actions["hide unchanged"].trigger)
        self.compare_box = QComboBox()
        self.compare_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.compare_box.activated.connect(lambda index: selection.set_compared_stage(index - 1 if index else None))
        step_buttons = build_row(
            create_tool_button(actions["previous"]),
            create_tool_button(actions["next"]),
            None,
            self.hide_unchanged_box,
            spacing=2,
        )
        self.load_button = create_tool_button(actions["load passes"], with_text=True)
        controls = build_column(self.load_button, step_buttons, self.compare_box, margins=(6, 4), spacing=3)
        layout = build_column(self.tree, controls, self.description_page)
        layout.setStretch(0, 4)
        layout.setStretch(2, 1)
        self.setLayout(layout)
        selection.inspection.status_changed.connect(self._update_load_button)
        self._update_load_button()

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        self.tree.scrollTo(self.tree.currentIndex())

    def _update_load_button(self) -> None:
        self.load_button.setVisible(self.selection.inspection.can_load_passes)

    @override
    def refresh_content(self) -> None:
        selection, stages = self.selection, self.selection.stages
        with QSignalBlocker(self.tree):
            while self.tree.topLevelItemCount() > len(stages):
                self.tree.takeTopLevelItem(len(stages))
            for index, stage in enumerate(stages):
                item = self.tree.topLevelItem(index) or QTreeWidgetItem(self.tree)
                self._populate_item(item, stage, passes.format_node_delta(stages, index))
                item.setHidden(not selection.is_listed(index))
                if index == selection.stage_index:
                    self.tree.setCurrentItem(item)
        self.hide_unchanged_box.setChecked(selection.hides_unchanged)
        self.compare_box.clear()
        self.compare_box.addItems(["Compare with…", *(f"Compare with {stage['name']}" for stage in stages)])
        if selection.compared_index is not None:
            self.compare_box.setItemText(0, "Stop comparing")
            self.compare_box.setCurrentIndex(selection.compared_index + 1)
        if stages:
            self.description_page.show_html(
                selection.stage_index, passes.render_description(stages[selection.stage_index])
            )

    def _populate_item(self, item: QTreeWidgetItem, stage: StageRecord, node_delta: str) -> None:
        is_disabled = stage["name"] in self.selection.inspection.requested_job.options.disabled_passes
        tooltip = markup.render_tooltip(
            stage["name"],
            stage["purpose"],
            passes.format_change_counts(stage),
            passes.format_duration(stage),
            passes.format_requirement(stage),
        )
        for column, text in enumerate((stage["name"], node_delta)):
            item.setText(column, text)
            item.setForeground(column, self.theme["text" if has_changes(stage) else "muted"])
            item.setToolTip(column, tooltip)
            if column:
                item.setTextAlignment(column, _ALIGN_RIGHT)
        item.setSizeHint(0, QSize(0, self.fontMetrics().height() + 6))
        # A row is reused, and another engine's list changes between loads.
        if stage["required"]:
            item.setData(0, Qt.ItemDataRole.CheckStateRole, None)
            item.setIcon(0, self.theme.get_icon("required", "faint"))
        else:
            item.setIcon(0, QIcon())
            item.setCheckState(0, Qt.CheckState.Unchecked if is_disabled else Qt.CheckState.Checked)

    def _toggle_pass(self, item: QTreeWidgetItem) -> None:
        name, is_enabled = item.text(0), item.checkState(0) == Qt.CheckState.Checked
        self.selection.inspection.set_pass_enabled(name, is_enabled)
