"""The window's commands, with their menus and shortcuts. An action uses the icon file of the same name, if any."""

from functools import partial

from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMenu

from stridescope.options import ENGINE_FEATURES, ENGINES
from stridescope_inspector.models.coloring import COLOR_MODES
from stridescope_inspector.views.command import MenuCommand
from stridescope_inspector.views.debug_actions import build_debug_menus
from stridescope_inspector.views.docks import BOTTOM_DOCK, NODE_DOCK, PASSES_DOCK
from stridescope_inspector.views.export_actions import ExportActions
from stridescope_inspector.views.extraction_action import create_extract_command
from stridescope_inspector.views.graph_actions import build_graph_commands
from stridescope_inspector.views.tabs import TABS
from stridescope_inspector.views.theme import THEMES
from stridescope_inspector.views.window_context import WindowContext
from stridescope_resources import ROOT


def build_menus(window: WindowContext, export_actions: ExportActions) -> dict[str, list[MenuCommand | None]]:
    """Return the commands by menu path. None is a separator, and a slash in a path denotes a submenu."""
    inspection, selection, explorer, theme = window.inspection, window.selection, window.explorer, window.theme
    search, docks = explorer.search, window.docks

    def is_always_enabled() -> bool:
        return True

    def is_model_idle() -> bool:
        return bool(selection.stages) and not inspection.requests.is_busy

    def is_live_model() -> bool:
        return bool(selection.stages) and not inspection.is_recording

    def has_selection() -> bool:
        return selection.selected_id is not None

    def is_comparing() -> bool:
        return selection.compared_index is not None

    def create_color_command(number: int, name: str) -> MenuCommand:
        handler = partial(explorer.set_color_mode, name)
        # Ctrl+9 and Ctrl+0 set the zoom.
        shortcut = f"Ctrl+{number}" if number < 9 else f"Ctrl+Alt+{number}"
        return MenuCommand(f"color {name}", name, shortcut, handler, None, lambda: explorer.color_mode == name)

    def create_theme_command(name: str) -> MenuCommand:
        handler = partial(window.set_theme, name)
        return MenuCommand(
            name,
            name.capitalize(),
            f"Alt+Shift+{name[0].upper()}",
            handler,
            is_always_enabled,
            lambda: theme.name == name,
        )

    def create_engine_command(number: int, name: str) -> MenuCommand:
        def is_selected() -> bool:
            return inspection.requested_job.options.engine == name

        def select_engine() -> None:
            if not is_selected():
                window.unsaved_changes.confirm_discard("changing the engine", partial(inspection.select_engine, name))

        title, shortcut = ENGINE_FEATURES[name].title, f"Ctrl+Alt+{number}"
        return MenuCommand(
            f"engine {name}", title, shortcut, select_engine, lambda: not inspection.is_recording, is_selected
        )

    def create_dock_command(title: str, shortcut: str) -> MenuCommand:
        return MenuCommand(
            f"dock {title}",
            title,
            shortcut,
            partial(docks.toggle_dock, title),
            None,
            partial(docks.is_dock_visible, title),
        )

    return {
        "&File": [
            MenuCommand("open", "Open…", "Ctrl+O", window.choose_model_file, is_always_enabled),
            MenuCommand("open here", "Open in this tab…", "Ctrl+Alt+O", window.choose_replacement_file),
            MenuCommand(
                "add profile",
                "Add profile…",
                "Ctrl+Alt+J",
                export_actions.choose_profile,
                lambda: is_model_idle() and inspection.job.takes_profile,
            ),
            MenuCommand("properties", "Model properties", "Ctrl+Shift+I", window.show_model_properties),
            MenuCommand("reload", "Reload", "Ctrl+R", inspection.reload_source),
            MenuCommand(
                "watch",
                "Reload on file change",
                "Ctrl+Shift+R",
                window.toggle_auto_reload,
                is_always_enabled,
                lambda: window.file_watcher.is_enabled,
            ),
            None,
            MenuCommand("export", "Export report…", "Ctrl+S", export_actions.export_report, is_model_idle),
            MenuCommand(
                "export view",
                "Export current pass (filtered)…",
                "Ctrl+Alt+S",
                export_actions.export_current_pass,
                is_model_idle,
            ),
            create_extract_command(window),
            MenuCommand("capture", "Save capture…", "Ctrl+Alt+C", export_actions.save_capture, is_model_idle),
            MenuCommand(
                "compare files",
                "Compare with another file…",
                "Ctrl+Alt+B",
                export_actions.choose_comparison_file,
                is_model_idle,
            ),
            MenuCommand(
                "compare engines",
                "Compare with another engine",
                "Ctrl+Alt+E",
                export_actions.compare_engines,
                lambda: is_model_idle() and is_live_model(),
            ),
            None,
            MenuCommand("quit", "Quit", "Ctrl+Q", lambda: window.window().close(), is_always_enabled),
        ],
        "&View": build_graph_commands(explorer),
        "&View/Color by": [create_color_command(number, name) for number, name in enumerate(COLOR_MODES, 1)],
        "&View/Theme": [create_theme_command(name) for name in THEMES],
        "&View/Panels": [
            create_dock_command(PASSES_DOCK, "F6"),
            create_dock_command(NODE_DOCK, "F7"),
            create_dock_command(BOTTOM_DOCK, "F8"),
            MenuCommand("reset", "Reset layout", "Shift+F8", docks.reset_layout),
            None,
            *(
                MenuCommand(f"tab {title}", title, shortcut, partial(window.show_tab, title))
                for title, _, shortcut, _ in TABS
            ),
        ],
        "&Go": [
            MenuCommand("search", "Search", "Ctrl+F", None),
            MenuCommand("next match", "Next match", "F3", partial(search.select_next_match, 1)),
            MenuCommand("previous match", "Previous match", "Shift+F3", partial(search.select_next_match, -1)),
            None,
            MenuCommand("producer", "Go to producer", "Alt+Up", explorer.select_producer),
            MenuCommand("consumer", "Go to consumer", "Alt+Down", explorer.select_consumer),
            MenuCommand(
                "sibling",
                "Go to next producer or consumer",
                "Alt+Right",
                partial(explorer.select_sibling, 1),
                has_selection,
            ),
        ],
        "&Passes": [
            MenuCommand("previous", "Previous pass", "[; Ctrl+PgUp", partial(selection.step_stage, -1)),
            MenuCommand("next", "Next pass", "]; Ctrl+PgDown", partial(selection.step_stage, 1)),
            MenuCommand("first", "Imported graph", "{; Ctrl+Shift+PgUp", partial(selection.set_stage, 0)),
            MenuCommand(
                "last", "Final plan", "}; Ctrl+Shift+PgDown", lambda: selection.set_stage(selection.last_index)
            ),
            None,
            MenuCommand(
                "compare", "Compare with previous pass", "Ctrl+B", selection.toggle_comparison, None, is_comparing
            ),
            MenuCommand(
                "hide unchanged",
                "Hide no-op passes",
                "Ctrl+I",
                selection.toggle_unchanged_stages,
                None,
                lambda: selection.hides_unchanged,
            ),
            MenuCommand("toggle pass", "Enable or disable pass", "Ctrl+T", selection.toggle_pass, is_live_model),
            MenuCommand(
                "load passes",
                "Load the engine's passes",
                "Ctrl+Alt+P",
                inspection.load_passes,
                lambda: inspection.can_load_passes,
            ),
        ],
        "&Run": [
            MenuCommand("run", "Run", "F5", inspection.run_model, is_live_model),
            MenuCommand(
                "cancel",
                "Cancel",
                "Shift+F5; Ctrl+.",
                inspection.cancel_requests,
                lambda: inspection.requests.is_cancelable,
            ),
            MenuCommand("inputs", "Inputs…", "Ctrl+L", window.choose_inputs, is_live_model),
            None,
            MenuCommand("device", "Select device", "Ctrl+Shift+D", None, is_always_enabled),
            MenuCommand("precision", "Select precision", "Ctrl+Shift+F", None, is_always_enabled),
            MenuCommand("policy", "Select policy", "Ctrl+Shift+P", None, is_always_enabled),
            MenuCommand(
                "policies",
                "Compare in-place verdict across policies",
                "Ctrl+P",
                window.compare_policies,
                lambda: has_selection() and not inspection.uses_other_engine,
            ),
        ],
        "&Run/Engine": [create_engine_command(number, name) for number, name in enumerate(ENGINES, 1)],
        **build_debug_menus(window),
        "&Help": [MenuCommand("help", "Keyboard and mouse shortcuts", "F1", window.show_help, is_always_enabled)],
    }


class ActionRegistry(dict[str, QAction]):
    def __init__(self, window: WindowContext, export_actions: ExportActions) -> None:
        self._window = window
        self.commands: list[MenuCommand] = []
        self.menus: dict[str, QMenu] = {}
        for path, commands in build_menus(window, export_actions).items():
            parent, _, title = path.rpartition("/")
            menu = self.menus[path] = (self.menus[parent] if parent else window.menuBar()).addMenu(title)
            menu.aboutToShow.connect(self.update_states)
            for command in commands:
                if command:
                    menu.addAction(self._create_action(command))
                else:
                    menu.addSeparator()
        inspection, selection = window.inspection, window.selection
        for signal in (
            inspection.status_changed,
            inspection.requests.request_sent,
            inspection.requests.request_finished,
            selection.stage_changed,
            selection.selection_changed,
            window.debugger.execution_changed,
            window.experiments.changed,
        ):
            signal.connect(self.update_states)
        window.theme.changed.connect(self._update_icons)
        self._update_icons()

    def _create_action(self, command: MenuCommand) -> QAction:
        action = self[command.name] = QAction(command.title, self._window, checkable=command.is_checked is not None)
        action.setShortcuts(QKeySequence.listFromString(command.shortcuts))
        shortcut = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
        action.setToolTip(f"{command.title.rstrip('…')} ({shortcut})")
        action.setIconText(command.title)
        action.triggered.connect(lambda: command.handler and command.handler())
        action.triggered.connect(lambda: self.update_states())
        self.commands.append(command)
        return action

    def update_states(self) -> None:
        is_model_open = bool(self._window.selection.stages)
        for command in self.commands:
            self[command.name].setEnabled(command.is_enabled() if command.is_enabled else is_model_open)
            if command.is_checked:
                self[command.name].setChecked(command.is_checked())

    def _update_icons(self) -> None:
        for name in {path.stem for path in (ROOT / "icons").iterdir()} & self.keys():
            self[name].setIcon(self._window.theme.get_icon(name))
