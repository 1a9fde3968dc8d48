"""The commands that zoom and fold the graph."""

from functools import partial

from stridescope_inspector.models.explorer import GraphExplorer
from stridescope_inspector.views.command import MenuCommand

_ZOOM_STEP = 1.25


def build_graph_commands(explorer: GraphExplorer) -> list[MenuCommand | None]:
    graph = explorer.primary

    def has_selection() -> bool:
        return explorer.selection.selected_id is not None

    return [
        MenuCommand("zoom-in", "Zoom in", "Ctrl++; Ctrl+=", partial(graph.zoom_by, _ZOOM_STEP)),
        MenuCommand("zoom-out", "Zoom out", "Ctrl+-", partial(graph.zoom_by, 1 / _ZOOM_STEP)),
        MenuCommand("actual", "Actual size", "Ctrl+9", lambda: graph.zoom_by(1 / graph.camera.scale)),
        MenuCommand("fit", "Zoom to fit", "Ctrl+0", explorer.fit_graph),
        MenuCommand("overview", "Overview", "Ctrl+Home", explorer.show_overview),
        None,
        MenuCommand(
            "group", "Collapse or expand selected group", "Ctrl+G", explorer.toggle_selected_group, has_selection
        ),
        MenuCommand("collapse", "Collapse all groups", "Ctrl+Shift+C", explorer.collapse_all),
        MenuCommand("expand", "Expand all groups", "Ctrl+Shift+E", explorer.expand_all),
        MenuCommand("next instance", "Open next instance", "Alt+PgDown", partial(explorer.step_instance, 1)),
        MenuCommand("previous instance", "Open previous instance", "Alt+PgUp", partial(explorer.step_instance, -1)),
        None,
    ]
