"""The status bar, and the banner for errors and notices."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QFrame, QProgressBar, QPushButton, QStatusBar

from stridescope.debug import formatting as debug_formatting
from stridescope.reports import formatting
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.widgets import ElidedLabel, build_row, create_label, create_tool_button


class StatusBar(QStatusBar):
    def __init__(self, debugger: DebuggerModel, cancel_action: QAction) -> None:
        super().__init__(sizeGripEnabled=False)
        self.debugger = debugger
        self.inspection = inspection = debugger.inspection
        self.summary, self.activity = ElidedLabel(), ElidedLabel("muted")
        self.progress_bar = QProgressBar(textVisible=False)
        self.progress_bar.setFixedWidth(140)
        self.cancel_button = create_tool_button(cancel_action)
        self.cancel_button.setStyleSheet("padding: 0")
        self.setContentsMargins(8, 0, 8, 0)
        self.addWidget(self.summary, 1)
        for widget in (self.activity, self.progress_bar, self.cancel_button):
            self.addPermanentWidget(widget)
        for signal in (
            inspection.status_changed,
            inspection.document_replaced,
            inspection.measurements_changed,
            debugger.execution_changed,
        ):
            signal.connect(self._update_status)
        self._update_status()

    def _update_status(self) -> None:
        document, progress = self.inspection.document, self.inspection.requests.progress
        parts = [formatting.format_device(document["device"], document.get("engine"))] if document["device"] else []
        if run_record := document["outcome"]:
            parts += formatting.format_summary_items(run_record["summary"])
        if verification := self.inspection.verification:
            parts.append(
                self.inspection.layer_names.expand_ids(debug_formatting.format_verification_status(verification))
            )
        if execution_status := self.debugger.status_text:
            parts.append(self.inspection.layer_names.expand_ids(execution_status))
        self.summary.show_text("   ·   ".join(filter(None, parts)))
        self.activity.show_text(formatting.format_progress(progress) if progress else "")
        for widget in (self.progress_bar, self.cancel_button):
            widget.setVisible(progress is not None)
        if progress:
            # Otherwise setValue paints at once, together with every other widget that has a pending update.
            self.progress_bar.setUpdatesEnabled(False)
            self.progress_bar.setRange(0, progress.total_count)
            self.progress_bar.setValue(progress.completed_count)
            self.progress_bar.setUpdatesEnabled(True)


class Banner(QFrame):
    """Shows the inspection's error, or its notices, until it is dismissed."""

    def __init__(self, inspection: Inspection, role: str) -> None:
        super().__init__()
        self.setProperty("role", role)
        self.inspection, self._is_error = inspection, role == "error"
        self.message = create_label(wrap=True)
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.message.setMinimumWidth(100)
        self.dismiss_button = QPushButton("Dismiss")
        self.dismiss_button.setProperty("role", "link")
        self.dismiss_button.clicked.connect(self._dismiss_messages)
        layout = build_row(self.message, self.dismiss_button, margins=(12, 5), spacing=12)
        layout.setStretch(0, 1)
        self.setLayout(layout)
        self._dismissed_notices: set[str] = set()
        self.hide()
        for signal in (inspection.status_changed, inspection.document_replaced):
            signal.connect(self._update_message)

    def _get_messages(self) -> list[str]:
        if self._is_error:
            return [self.inspection.layer_names.expand_ids(self.inspection.error)] if self.inspection.error else []
        return [notice for notice in self.inspection.document["notices"] if notice not in self._dismissed_notices][:3]

    def _update_message(self) -> None:
        self.message.setText("\n".join(map(formatting.escape_control_characters, self._get_messages())))
        self.setVisible(bool(self._get_messages()))

    def _dismiss_messages(self) -> None:
        if self._is_error:
            self.inspection.report_error(None)
        else:
            self._dismissed_notices.update(self._get_messages())
            self._update_message()
