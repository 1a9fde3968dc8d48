"""The Checks tab (debugger results) and the Shapes tab (runs over a sequence of input shapes)."""

from collections.abc import Mapping
from typing import override

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QLineEdit, QPushButton

from stridescope.overrides import Override
from stridescope_inspector.models import debug_pages
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.experiments import ExperimentModel
from stridescope_inspector.views.node_page import NodePage
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import Panel, build_column, build_row, create_tool_button


class ChecksTab(Panel):
    def __init__(
        self, debugger: DebuggerModel, experiments: ExperimentModel, theme: Theme, actions: Mapping[str, QAction]
    ) -> None:
        super().__init__(debugger.results_changed, debugger.inspection.measurements_changed, theme.changed)
        self.debugger, self.experiments, self._difference_action = debugger, experiments, actions["difference"]
        self.page = NodePage(debugger.inspection, theme, self._handle_link)
        action_names = ("verify", "expected", "check memory", "blame", "reduce")
        buttons = build_row(
            *(create_tool_button(actions[name], with_text=True) for name in action_names), None, margins=(6, 2)
        )
        self.setLayout(build_column(buttons, self.page))

    def _handle_link(self, kind: str, target: str) -> None:
        debugger = self.debugger
        match kind:
            case "mend" if debugger.blame_result and debugger.is_ready:
                self.experiments.apply_overrides(*(Override(**fields) for fields in debugger.blame_result["mend"]))
            case "disable" if debugger.blame_result and debugger.is_ready:
                self.experiments.disable_passes(*debugger.blame_result["disabled_passes"])
            case "revert" if debugger.is_ready:
                self.experiments.revert_kernel(target)
            case "node":
                debugger.selection.select_node(target)
            case "difference":
                debugger.selection.select_node(target)
                self._difference_action.trigger()

    @override
    def refresh_content(self) -> None:
        self.page.show_html(self.debugger.latest_result_name, debug_pages.render_checks(self.debugger))


class ShapesTab(Panel):
    def __init__(self, debugger: DebuggerModel, theme: Theme) -> None:
        super().__init__(debugger.results_changed, debugger.inspection.status_changed, theme.changed)
        self.debugger = debugger
        self.page = NodePage(debugger.inspection, theme, lambda _, node: debugger.selection.select_in_plan(node))
        self.runs_field, self.run_button = QLineEdit(), QPushButton("Run sequence")
        self.runs_field.setAccessibleName("Input shapes per run, separated by semicolons")
        self.runs_field.returnPressed.connect(self.run_button.click)
        self.run_button.clicked.connect(
            lambda: debugger.run_shapes(self.runs_field.text() or self.runs_field.placeholderText())
        )
        self.setLayout(build_column(build_row(self.runs_field, self.run_button, margins=(8, 4)), self.page))

    @override
    def refresh_content(self) -> None:
        model = self.debugger.inspection.document["model"]
        dims = model["dims"] if model else []
        self.runs_field.setPlaceholderText("; ".join(f"{dims[-1]}={size}" for size in (8, 1, 32)) if dims else "")
        self.runs_field.setEnabled(bool(dims))
        self.run_button.setEnabled(bool(dims) and self.debugger.can_step)
        self.page.show_html(None, debug_pages.render_shape_runs(self.debugger.shape_runs, dims))
