"""The prompt to save kernel edits and overrides before they are discarded."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QMessageBox, QWidget

from stridescope.reports import formatting
from stridescope_inspector.models.experiments import ExperimentModel
from stridescope_inspector.views.file_dialogs import KERNEL_FILTER, OVERRIDES_FILTER, FileDialogs

_Button = QMessageBox.StandardButton
_MAX_LISTED_NODES = 5


class UnsavedChangesGuard:
    def __init__(self, window: QWidget, experiments: ExperimentModel, dialogs: FileDialogs) -> None:
        self._window, self._experiments, self._dialogs = window, experiments, dialogs
        self.prompt: QMessageBox | None = None
        """The open prompt, if any."""

    @property
    def has_changes(self) -> bool:
        return self._experiments.has_unsaved_overrides or bool(self._experiments.unsaved_kernels)

    def confirm_discard(self, action_description: str, proceed: Callable[[], object]) -> None:
        """Call `proceed` once nothing is unsaved or the user has chosen Discard. Cancel or a failed save stops it."""
        if not self.has_changes:
            proceed()
            return
        if self.prompt:
            return
        prompt = self.prompt = QMessageBox(self._window)
        prompt.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        prompt.setIcon(QMessageBox.Icon.Warning)
        prompt.setWindowTitle("Unsaved changes")
        prompt.setTextFormat(Qt.TextFormat.PlainText)
        prompt.setText(f"Save your changes before {action_description}?\n\n{self._describe_changes()}")
        prompt.setStandardButtons(_Button.Save | _Button.Discard | _Button.Cancel)
        prompt.button(_Button.Discard).setText("Discard")
        prompt.setDefaultButton(_Button.Save)
        prompt.finished.connect(partial(self._handle_response, proceed))
        prompt.open()

    def _describe_changes(self) -> str:
        nodes = list(map(formatting.escape_control_characters, self._experiments.unsaved_kernels))
        lines = [f"The edited kernel of {node}" for node in nodes[:_MAX_LISTED_NODES]]
        if len(nodes) > _MAX_LISTED_NODES:
            lines.append(formatting.format_count(len(nodes) - _MAX_LISTED_NODES, "more edited kernel"))
        if self._experiments.has_unsaved_overrides:
            lines.append("The overrides")
        return "\n".join(f"• {line}" for line in lines)

    def _handle_response(self, proceed: Callable[[], object], button: int) -> None:
        self.prompt = None
        if button == _Button.Save:
            self._schedule_callback(partial(self._save_next, proceed))
        elif button == _Button.Discard:
            self._schedule_callback(proceed)

    def _save_next(self, proceed: Callable[[], object]) -> None:
        """Prompt for the path of one unsaved change, and continue with the next once it is written."""

        def save_file(write: Callable[[str], bool], path: str) -> None:
            if write(path):
                self._schedule_callback(partial(self._save_next, proceed))

        experiments, show_save_dialog = self._experiments, self._dialogs.show_save_dialog
        if kernels := experiments.unsaved_kernels:
            node, source = next(iter(kernels.items()))
            title = f"Save kernel source of {formatting.escape_control_characters(node)}"
            show_save_dialog(
                title, KERNEL_FILTER, node, partial(save_file, partial(experiments.save_source, source=source))
            )
        elif experiments.has_unsaved_overrides:
            show_save_dialog(
                "Save overrides", OVERRIDES_FILTER, "overrides", partial(save_file, experiments.save_overrides)
            )
        else:
            proceed()

    def _schedule_callback(self, callback: Callable[[], object]) -> None:
        """Run `callback` from the event loop, after the current dialog has closed."""
        QTimer.singleShot(0, self._window, callback)
