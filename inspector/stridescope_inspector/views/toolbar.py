"""The toolbar: compile options, run and debug buttons, and the search box."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast, override

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QAction, QKeyEvent, QStandardItemModel
from PySide6.QtWidgets import QComboBox, QLineEdit, QListView, QSizePolicy, QToolBar

from stridescope.options import ENGINE_FEATURES, OPTIMIZATION_LEVELS, OWN_ENGINE, POLICIES, PRECISIONS
from stridescope.reports import formatting
from stridescope_inspector.models import markup
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.models.query_cache import QueryResult
from stridescope_inspector.models.search import SearchModel
from stridescope_inspector.views.widgets import ElidedComboBox, ElidedLabel, create_label, create_tool_button
from stridescope_inspector.worker.requests import ListDevicesRequest


class SearchBox(QLineEdit):
    def __init__(self, search: SearchModel) -> None:
        super().__init__(placeholderText="Search", clearButtonEnabled=True)
        self.setToolTip("Search names, ops and tensors by regular expression (Ctrl+F)")
        self.setMinimumWidth(140)
        self.setMaximumWidth(270)
        self._search = search
        self.textChanged.connect(search.set_query)

    def focus_and_select(self) -> None:
        self.setFocus()
        self.selectAll()

    @override
    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._search.select_next_match(-1 if event.modifiers() & Qt.KeyboardModifier.ShiftModifier else 1)
        elif event.key() == Qt.Key.Key_Escape:
            self.clear()
            self.clearFocus()
        else:
            super().keyPressEvent(event)


class MainToolBar(QToolBar):
    def __init__(self, inspection: Inspection, search: SearchModel, actions: Mapping[str, QAction]) -> None:
        super().__init__("Toolbar", movable=False)
        self.setObjectName("toolbar")
        self.setIconSize(QSize(16, 16))
        self.inspection = inspection
        self.addWidget(create_tool_button(actions["open"]))
        self.addWidget(create_tool_button(actions["export"]))
        self.addSeparator()
        self._box_actions: dict[QComboBox, list[QAction]] = {}
        self.engine_box = self._add_box("Engine", {features.title: name for name, features in ENGINE_FEATURES.items()})
        self.engine_box.activated.connect(lambda: actions[f"engine {self.engine_box.currentData()}"].trigger())
        self.engine_box.activated.connect(self._update_option_boxes)
        self.device_box = self._add_option_box("device", ())
        self.device_box.setFixedWidth(160)
        self.precision_box = self._add_option_box("precision", PRECISIONS)
        self.policy_box = self._add_option_box("policy", POLICIES)
        self.level_box = self._add_option_box("optimization_level", OPTIMIZATION_LEVELS, "Level")
        self.addSeparator()
        for name in ("run", "inputs"):
            self.addWidget(create_tool_button(actions[name], with_text=True))
        self.addSeparator()
        for name in ("step", "step-back", "continue", "verify"):
            self.addWidget(create_tool_button(actions[name], with_text=name == "verify"))
        # The label must be able to shrink, or it would push the search box out of a narrow window while typing.
        self.info_label, self.search_box, self._search = ElidedLabel("muted"), SearchBox(search), search
        self.info_label.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
        for widget in (self.info_label, self.search_box):
            self.addWidget(widget)
        for box in (self.device_box, self.precision_box, self.policy_box):
            actions[box.accessibleName()].triggered.connect(box.showPopup)
        actions["search"].triggered.connect(self.search_box.focus_and_select)
        for signal in (search.changed, search.selection.selection_changed):
            signal.connect(self._update_info_label)
        for signal in (
            inspection.status_changed,
            inspection.requests.request_finished,
            inspection.measurements_changed,
            inspection.document_replaced,
        ):
            signal.connect(self._update_option_boxes)
        self._devices: list[tuple[str, str | None, str | None]] = []
        self._update_option_boxes()

    def _add_box(self, title: str, values_by_label: Mapping[str, str]) -> QComboBox:
        box = ElidedComboBox()
        box.setAccessibleName(title.lower())
        for label, value in values_by_label.items():
            box.addItem(label, value)
        self._box_actions[box] = [self.addWidget(create_label(f" {title}", "muted")), self.addWidget(box)]
        return box

    def _add_option_box(self, option: str, values: tuple[str, ...], title: str = "") -> QComboBox:
        box = self._add_box(title or option.capitalize(), {value: value for value in values})
        box.activated.connect(lambda: self._set_option(option, box.currentData()))
        return box

    def _show_engine(self, engine: str) -> None:
        """Offer only the options that `engine` has. A saved file may be from an engine that cannot be selected."""
        features = ENGINE_FEATURES.get(engine)
        self.engine_box.setPlaceholderText(formatting.escape_control_characters(engine))
        self.engine_box.setCurrentIndex(self.engine_box.findData(engine))
        precision_list = cast(QListView, self.precision_box.view())
        for row, precision in enumerate(PRECISIONS):
            is_offered = features is not None and precision in features.precisions
            precision_list.setRowHidden(row, not is_offered)
            cast(QStandardItemModel, self.precision_box.model()).item(row).setEnabled(is_offered)
        for box, is_visible in (
            (self.precision_box, features is not None and len(features.precisions) > 1),
            (self.policy_box, engine == OWN_ENGINE),
            (self.level_box, features is not None and features.has_optimization_levels),
        ):
            for action in self._box_actions[box]:
                action.setVisible(is_visible)

    def _set_option(self, option: str, value: str) -> None:
        options = self.inspection.requested_job.options
        if getattr(options, option) != value:
            self.inspection.set_options(replace(options, **{option: value}))  # type: ignore[arg-type]

    def _update_info_label(self) -> None:
        """Show the match count during a search, otherwise the dimension sizes. A small window cannot fit both."""
        run_record, search_status = self.inspection.document["outcome"], self._search.status_text
        alignment = Qt.AlignmentFlag.AlignRight if search_status else Qt.AlignmentFlag.AlignLeft
        self.info_label.setAlignment(alignment | Qt.AlignmentFlag.AlignVCenter)
        dims_text = formatting.format_dims(run_record["dims"]) if run_record else ""
        # The Details tab has the sizes too.
        self.info_label.show_text(search_status or dims_text, is_optional=not search_status)

    def _update_option_boxes(self) -> None:
        inspection, options = self.inspection, self.inspection.requested_job.options
        # A recording shows its recorded options, and does not query this machine's drivers.
        displayed_options = inspection.document["options"] if inspection.is_recording else vars(options)
        for box in self._box_actions:
            box.setEnabled(not inspection.is_recording)
        recorded_engine = inspection.document.get("engine")
        self._show_engine(
            options.engine
            if not inspection.is_recording
            else recorded_engine["name"]
            if recorded_engine
            else OWN_ENGINE
        )
        self.level_box.setCurrentIndex(
            self.level_box.findText(displayed_options.get("optimization_level", "all")) if displayed_options else -1
        )
        self.precision_box.setCurrentIndex(
            self.precision_box.findText(displayed_options["precision"]) if displayed_options else -1
        )
        self.policy_box.setCurrentIndex(
            self.policy_box.findText(displayed_options["policy"]) if displayed_options else -1
        )
        current_device = inspection.document["device"]
        self._update_info_label()
        device_query = (
            QueryResult()
            if inspection.is_loading_recording
            else inspection.requests.query_engine(ListDevicesRequest(options.engine))
        )
        device_records = device_query.value or ([current_device] if current_device else [])
        devices = [
            ("best available", None, None),
            *((device["name"], device["id"], device["problem"]) for device in device_records),
        ]
        if device_query.error and options.engine == OWN_ENGINE:
            # The reference device needs no driver, so offer it even if a driver crashes during enumeration.
            devices.append(("numpy reference", "reference", None))
        if devices != self._devices:
            self._devices = devices
            self.device_box.clear()
            for index, (name, device_id, problem) in enumerate(devices):
                suffix = " (unusable)" if problem else ""
                self.device_box.addItem(formatting.escape_control_characters(name) + suffix, device_id)
                self.device_box.setItemData(
                    index, markup.render_tooltip(name, problem or ""), Qt.ItemDataRole.ToolTipRole
                )
            self.device_box.view().setMinimumWidth(self.device_box.view().sizeHintForColumn(0) + 20)
        displayed_id = (
            current_device["id"]
            if current_device
            and (options.engine, options.device) == (inspection.job.options.engine, inspection.job.options.device)
            else options.device
        )
        self.device_box.setCurrentIndex(max(self.device_box.findData(displayed_id), 0))
