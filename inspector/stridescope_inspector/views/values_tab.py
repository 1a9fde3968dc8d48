"""The Values tab: a 2D slice of the selected node's output, and statistics of the whole tensor."""

from collections.abc import Mapping
from functools import partial
from typing import override

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QCheckBox, QComboBox, QSlider, QStackedWidget, QTableView, QWidget

from stridescope.debug import formatting as debug_formatting
from stridescope.debug.records import TensorSlice
from stridescope.reports import formatting
from stridescope_inspector.models.values import DISPLAY_MODE_LABELS, TensorValuesModel
from stridescope_inspector.views.legend import Legend
from stridescope_inspector.views.tensor_plots import HeatMap, Histogram, SliceTableModel
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import (
    ElidedLabel,
    Panel,
    build_column,
    build_row,
    create_label,
    create_tool_button,
    wrap_layout,
)


class AxisSlider(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.name_label, self.slider = create_label(role="muted"), QSlider(Qt.Orientation.Horizontal)
        self.setLayout(build_row(self.name_label, self.slider))

    def set_axis(self, name: str, position: int, max_position: int) -> None:
        self.setVisible(max_position > 0)
        self.name_label.setText(f"{name} {position}")
        self.name_label.setFixedWidth(self.fontMetrics().horizontalAdvance(f"{name} {max_position}") + 4)
        self.slider.setAccessibleName(name)
        self.slider.blockSignals(True)
        self.slider.setMaximum(max_position)
        self.slider.setValue(position)
        self.slider.blockSignals(False)


class ValuesTab(Panel):
    def __init__(self, values: TensorValuesModel, theme: Theme, actions: Mapping[str, QAction]) -> None:
        super().__init__(values.changed)
        self.values = values
        self._displayed_slice: TensorSlice | None = None
        theme.changed.connect(self._apply_theme)
        self.mode_box = QComboBox()
        self.mode_box.setAccessibleName("Display mode")
        for key, title in DISPLAY_MODE_LABELS.items():
            self.mode_box.addItem(title, key)
        self.mode_box.activated.connect(lambda: values.set_display_mode(self.mode_box.currentData()))
        self.axis_boxes = QComboBox(), QComboBox()
        for side, box in enumerate(self.axis_boxes):
            box.setAccessibleName(("Row axis", "Column axis")[side])
            box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
            box.activated.connect(partial(values.set_axis, side))
        self.numbers_box = QCheckBox("Numbers")
        self.caption, self.readout, self.legend = ElidedLabel("muted"), ElidedLabel("muted"), Legend(theme)
        self.readout.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)

        self.heat_map = HeatMap(
            theme, lambda *cell: self.readout.show_text(values.describe_element(*cell)), self._show_cell_in_table
        )
        self.table_model, self.table = SliceTableModel(theme, self), QTableView()
        self.table.setModel(self.table_model)
        self.table.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 4)
        self.table.horizontalHeader().setDefaultSectionSize(self.fontMetrics().horizontalAdvance("-0.00000000000"))
        self.view_stack = QStackedWidget()
        for widget in (self.heat_map, self.table):
            self.view_stack.addWidget(widget)
        self.numbers_box.toggled.connect(lambda is_checked: self.view_stack.setCurrentIndex(int(is_checked)))

        self.histogram, self.statistics_labels = Histogram(theme), [ElidedLabel(), ElidedLabel(), ElidedLabel()]
        summary_panel = wrap_layout(build_column(self.histogram, *self.statistics_labels))
        summary_panel.setFixedWidth(self.fontMetrics().horizontalAdvance("zeros 000,000   NaN 000,000   infinite 0"))
        self.sliders: list[AxisSlider] = []
        self._slider_row = build_row(spacing=14)
        self._axis_controls = wrap_layout(
            build_row(
                create_label("↓", "muted"),
                self.axis_boxes[0],
                create_label("→", "muted"),
                self.axis_boxes[1],
                self.numbers_box,
            )
        )
        header_layout = build_row(
            self.mode_box, self._axis_controls, self.caption, create_tool_button(actions["save value"]), margins=(8, 2)
        )
        header_layout.setStretch(2, 1)
        footer_layout = build_row(self.legend, self.readout)
        footer_layout.setContentsMargins(0, 0, 8, 0)
        for item_index in range(2):
            footer_layout.setStretch(item_index, 1)
        content_layout = build_row(
            build_column(self.view_stack, self._slider_row, spacing=2), summary_panel, margins=(8, 0), spacing=12
        )
        self.body = wrap_layout(build_column(content_layout, footer_layout))
        self.message = create_label(role="muted", wrap=True)
        self.message.setAlignment(Qt.AlignmentFlag.AlignCenter)
        layout = build_column(header_layout, self.body, self.message)
        for item_index in (1, 2):
            layout.setStretch(item_index, 1)
        self.setLayout(layout)

    def _apply_theme(self) -> None:
        self._displayed_slice = None
        self.invalidate_content()

    @override
    def refresh_content(self) -> None:
        self.values.update_slice()
        tensor_slice = self.values.tensor_slice
        self.mode_box.setCurrentIndex(self.mode_box.findData(self.values.slice_spec.view))
        self.message.setText(formatting.escape_control_characters(self.values.message))
        self.message.setVisible(tensor_slice is None)
        for widget in (self.body, self._axis_controls):
            widget.setVisible(tensor_slice is not None)
        if tensor_slice is None:
            self.caption.show_text("")
        elif tensor_slice is not self._displayed_slice:
            self._show_slice(tensor_slice)
        self._displayed_slice = tensor_slice

    def _show_slice(self, tensor_slice: TensorSlice) -> None:
        shape = [size for size, name in zip(tensor_slice["shape"], tensor_slice["labels"], strict=True) if name]
        label = self.values.format_label(tensor_slice["node"])
        self.caption.show_text(f"{label}  {tensor_slice['dtype']}  {formatting.format_shape(shape)}")
        self.readout.show_text(tensor_slice["note"])
        self.legend.set_entries(self.heat_map.show_slice(tensor_slice))
        self.table_model.show_slice(tensor_slice)
        self.histogram.show_statistics(tensor_slice["statistics"])
        parts = [" ".join(pair) for pair in debug_formatting.format_statistics(tensor_slice["statistics"])]
        for statistics_label, group in zip(
            self.statistics_labels, (parts[-7:-5], parts[-5:-3], parts[-3:]), strict=True
        ):
            statistics_label.show_text("   ".join(group))
        for box, axis in zip(self.axis_boxes, tensor_slice["axes"], strict=True):
            box.clear()
            box.addItems([name or "–" for name in tensor_slice["labels"]])
            box.setCurrentIndex(axis)
        while len(self.sliders) < len(tensor_slice["shape"]):
            self.sliders.append(AxisSlider())
            self.sliders[-1].slider.valueChanged.connect(partial(self.values.set_position, len(self.sliders) - 1))
            self._slider_row.addWidget(self.sliders[-1])
        # While a slider is dragged, the requested index is newer than the displayed slice's.
        index = self.values.slice_spec.position or tensor_slice["index"]
        displayed_sizes = dict(zip(tensor_slice["axes"], tensor_slice["values"].shape, strict=True))
        for axis, slider in enumerate(self.sliders):
            if axis < min(len(tensor_slice["shape"]), len(index)):
                label = tensor_slice["labels"][axis]
                name = f"{label} from" if axis in displayed_sizes else label
                slider.set_axis(name, index[axis], tensor_slice["shape"][axis] - displayed_sizes.get(axis, 1))
            else:
                slider.hide()

    def _show_cell_in_table(self, row: int, column: int) -> None:
        self.numbers_box.setChecked(True)
        self.table.setCurrentIndex(self.table_model.index(row, column))
        self.table.scrollTo(self.table.currentIndex(), QTableView.ScrollHint.PositionAtCenter)
