"""The central widget: the graph, a second graph when stages are compared, and the legend."""

from collections.abc import Mapping

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QBoxLayout, QComboBox, QFrame, QWidget

from stridescope_inspector.models.coloring import COLOR_MODES
from stridescope_inspector.models.explorer import GraphExplorer
from stridescope_inspector.views.canvas import Canvas
from stridescope_inspector.views.card_painter import MARK_LEGEND
from stridescope_inspector.views.instance_box import InstanceBox
from stridescope_inspector.views.legend import Legend
from stridescope_inspector.views.minimap import Minimap
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import (
    ElidedLabel,
    build_column,
    build_row,
    create_label,
    create_tool_button,
    wrap_layout,
)

_CONTEXT_MENU_ACTIONS = (
    "producer",
    "consumer",
    "group",
    "policies",
    "fit",
    "overview",
    "breakpoint",
    "run to",
    "tab Values",
    "tab What if",
)


class GraphPanel(QWidget):
    def __init__(self, explorer: GraphExplorer, theme: Theme, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.explorer = explorer
        self.canvas, self.other_canvas = (
            Canvas(graph, explorer, theme) for graph in (explorer.primary, explorer.secondary)
        )
        for canvas in (self.canvas, self.other_canvas):
            canvas.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
            canvas.addActions([actions[name] for name in _CONTEXT_MENU_ACTIONS])
        self.minimap = Minimap(self.canvas)
        self.instance_box = InstanceBox(explorer)
        self.legend = Legend(theme)
        self.scope_label = ElidedLabel("muted", Qt.TextElideMode.ElideLeft)
        self.coloring_box = QComboBox()
        self.coloring_box.addItems(list(COLOR_MODES))
        self.coloring_box.textActivated.connect(explorer.set_color_mode)

        self._captions = create_label(role="heading"), create_label(role="heading")
        for caption in self._captions:
            caption.setAlignment(Qt.AlignmentFlag.AlignCenter)
        main_pane, self._other_pane = (
            wrap_layout(build_column(caption, canvas))
            for caption, canvas in zip(self._captions, (self.canvas, self.other_canvas), strict=True)
        )
        self._divider = QFrame()
        self._divider.setProperty("role", "divider")
        self._divider.setFixedWidth(3)
        self._panes_layout = build_row(self._other_pane, self._divider, main_pane, spacing=0)
        buttons = (
            create_tool_button(actions[name])
            for name in ("overview", "collapse", "expand", "zoom-out", "zoom-in", "fit")
        )
        button_bar = build_row(
            self.scope_label,
            self.instance_box,
            create_label("Color", "muted"),
            self.coloring_box,
            *buttons,
            margins=(8, 2),
            spacing=4,
        )
        button_bar.setStretch(0, 1)
        self.setLayout(build_column(button_bar, self._panes_layout, self.legend))

        self.canvas.appearance_changed.connect(self._update_legend)
        explorer.selection.stage_changed.connect(self._arrange_panes)
        explorer.primary.camera_moved.connect(self._update_scope_label)
        self._arrange_panes()
        self._update_legend()

    def _arrange_panes(self) -> None:
        selection = self.explorer.selection
        for widget in (self._other_pane, self._divider, self._captions[0]):
            widget.setVisible(selection.compared_index is not None)
        if selection.compared_index is not None:
            for caption, index in zip(self._captions, (selection.stage_index, selection.compared_index), strict=True):
                caption.setText(f"after {selection.stages[index]['name']}")
            # The earlier stage is on the left.
            direction = QBoxLayout.Direction
            self._panes_layout.setDirection(
                direction.LeftToRight if selection.compared_index <= selection.stage_index else direction.RightToLeft
            )

    def _update_legend(self) -> None:
        appearance = self.canvas.scene_painter.appearance if self.canvas.scene_painter else None
        # Without a graph the legend keeps one line, so that its first entries do not resize the canvas.
        entries = [*appearance.legend] if appearance else [("", "")]
        selection = self.explorer.selection
        if appearance and appearance.change_lookup and selection.stage_index != selection.base_index:
            entries += MARK_LEGEND
        self.legend.set_entries(entries + self.canvas.highlights.build_legend())
        self.coloring_box.setCurrentText(self.explorer.color_mode)
        self._update_scope_label()

    def _update_scope_label(self) -> None:
        self.scope_label.show_text(self.explorer.primary.format_breadcrumbs())
