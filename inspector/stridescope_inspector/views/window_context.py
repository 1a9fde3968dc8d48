"""State shared by the panels and the commands: the view-models, the theme, the docks and the dialogs."""

from collections.abc import Callable, Mapping

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QApplication, QMainWindow, QTabWidget

from stridescope_inspector.models.accuracy import AccuracyModel
from stridescope_inspector.models.experiments import ExperimentModel
from stridescope_inspector.models.explorer import GraphExplorer
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.values import TensorValuesModel
from stridescope_inspector.views.docks import BOTTOM_DOCK, NODE_DOCK, Docks
from stridescope_inspector.views.file_dialogs import MODEL_FILTER, FileDialogs
from stridescope_inspector.views.file_watch import ModelFileWatcher
from stridescope_inspector.views.lazy_tabs import LazyTabs
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.unsaved_changes import UnsavedChangesGuard


class WindowContext(QMainWindow):
    """The base class of the main window, without its panels."""

    commands: Mapping[str, QAction]

    def __init__(self, inspection: Inspection, preferences: Preferences) -> None:
        super().__init__()
        self.inspection, self.preferences = inspection, preferences
        self.selection = SelectionModel(inspection)
        self.explorer = GraphExplorer(self.selection)
        self.debugger = self.explorer.debugger
        self.experiments, self.values = ExperimentModel(self.selection), TensorValuesModel(self.debugger)
        self.accuracy = AccuracyModel(self.selection)
        self.theme = Theme(self, preferences.get_text("theme"))
        self.file_watcher = ModelFileWatcher(inspection, self)
        self.file_watcher.is_enabled = preferences.get_text("watch") != "off"
        self.docks, self.dialogs = Docks(self), FileDialogs(self, preferences)
        self.unsaved_changes = UnsavedChangesGuard(self, self.experiments, self.dialogs)
        self.tab_widgets = {NODE_DOCK: QTabWidget(), BOTTOM_DOCK: QTabWidget()}
        self.tabs = LazyTabs()
        self.open_in_tab: Callable[[str], None] = self.open_file
        """Opens a file beside this model. `Workspace` replaces it."""
        QApplication.styleHints().colorSchemeChanged.connect(self._apply_system_theme)

    def show_tab(self, title: str) -> None:
        for dock, tabs in self.tab_widgets.items():
            if tabs.indexOf(self.tabs[title]) >= 0:
                tabs.setCurrentWidget(self.tabs[title])
                self.docks[dock].show()
                self.docks[dock].raise_()

    def choose_model_file(self) -> None:
        self.dialogs.show_open_dialog("Open a model", MODEL_FILTER, self.open_in_tab)

    def choose_replacement_file(self) -> None:
        self.dialogs.show_open_dialog("Open a model in this tab", MODEL_FILTER, self.open_file)

    def open_file(self, path: str) -> None:
        """The single entry point for opening a file, because doing so discards kernel edits and overrides."""
        self.unsaved_changes.confirm_discard("opening another file", lambda: self.inspection.open_source(path))

    def show_difference(self) -> None:
        self.values.set_display_mode("difference")
        self.show_tab("Values")

    def show_model_properties(self) -> None:
        self.selection.select_node(None)
        self.show_tab("Details")

    def show_initializer(self, node_path: str) -> None:
        self.values.select_initializer(node_path)
        self.show_tab("Values")

    def choose_inputs(self, image_path: str | None = None) -> None:
        from stridescope_inspector.views.inputs_dialog import InputsDialog  # The first graph does not need it.

        dialog = InputsDialog(self.inspection, self.preferences, self)
        if image_path:
            dialog.show_image(image_path)
        dialog.open()

    def show_help(self) -> None:
        from stridescope_inspector.views.help import HelpDialog  # The first graph does not need it.

        HelpDialog(self, self.theme).show()

    def set_theme(self, name: str) -> None:
        self.theme.apply_theme(name)
        self.preferences.set_value("theme", name)

    def _apply_system_theme(self) -> None:
        self.theme.apply_theme(self.theme.name)

    def toggle_auto_reload(self) -> None:
        self.file_watcher.is_enabled = not self.file_watcher.is_enabled
        self.preferences.set_value("watch", "on" if self.file_watcher.is_enabled else "off")

    def compare_policies(self) -> None:
        self.show_tab("Details")
        self.tabs["Details"].toggle_policies()
