"""The Sweep tab: latency and memory over a dim, or a decoder's prefill and decode over the context length."""

import math
from collections.abc import Callable
from typing import override

import pyqtgraph as pg
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QLineEdit, QPushButton

from stridescope.reports.sweep_records import SweepResult
from stridescope_inspector.models import sweep
from stridescope_inspector.models.debug_pages import render_hint
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.markup import parse_link, render_text
from stridescope_inspector.models.sweep import Chart, SweepModel
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import (
    ElidedComboBox,
    Panel,
    RichTextView,
    build_column,
    build_row,
    create_label,
    wrap_layout,
)

_MARKER_SYMBOLS = {"o": "●", "t": "▼", "s": "■"}
_MAX_NOTE_COUNT = 2


class SweepPanel(Panel):
    def __init__(self, debugger: DebuggerModel, theme: Theme) -> None:
        inspection = debugger.inspection
        self.sweep = SweepModel(inspection)
        super().__init__(self.sweep.changed, inspection.document_replaced, inspection.load_finished, theme.changed)
        self.debugger, self.theme = debugger, theme
        self.plots: list[pg.PlotItem] = []
        self._choices: dict[str, tuple[str, ...]] = {}
        self.dim_box, self.run_button = ElidedComboBox(), QPushButton("Run sweep")
        self.dim_box.setAccessibleName("The dim to sweep")
        self.dim_box.setFixedWidth(260)
        self.sizes_field = QLineEdit(placeholderText="Sizes (optional), such as 1,16..512")
        self.sizes_field.setAccessibleName("The sizes to sweep")
        self.sizes_field.returnPressed.connect(self.run_button.click)
        self.run_button.clicked.connect(self._run_sweep)
        self.canvas, self.legend = pg.GraphicsLayoutWidget(), create_label(wrap=True)
        self.canvas.ci.setContentsMargins(4, 0, 10, 0)
        self.legend.setTextFormat(Qt.TextFormat.RichText)
        self.legend.setContentsMargins(8, 0, 8, 2)
        self.page = RichTextView(theme, lambda _, node_id: debugger.selection.select_in_plan(node_id))
        self.legend.linkActivated.connect(lambda url: debugger.selection.select_in_plan(parse_link(url)[1]))
        self.table_box = QCheckBox("Table")
        self.table_box.toggled.connect(self._update_controls)
        chart_column = build_column(self.canvas, self.legend)
        chart_column.setStretch(0, 1)
        self.chart_area = wrap_layout(chart_column)
        controls = build_row(self.dim_box, self.sizes_field, self.run_button, self.table_box, margins=(8, 3))
        self.setLayout(build_column(controls, self.chart_area, self.page))
        inspection.status_changed.connect(self._update_controls)

    def _run_sweep(self) -> None:
        self.sweep.run_sweep(list(self._choices.values())[self.dim_box.currentIndex()], self.sizes_field.text())

    def _update_controls(self) -> None:
        for widget in (self.dim_box, self.sizes_field):
            widget.setEnabled(bool(self._choices))
        self.run_button.setEnabled(bool(self._choices) and self.debugger.is_ready)
        self.table_box.setEnabled(bool(self.plots))
        shows_charts = bool(self.plots) and not self.table_box.isChecked()
        self.chart_area.setVisible(shows_charts)
        self.page.setVisible(not shows_charts)

    @override
    def refresh_content(self) -> None:
        inspection, result = self.sweep.inspection, self.sweep.result
        if (choices := {} if inspection.is_recording else self.sweep.list_choices()) != self._choices:
            self._choices = choices
            self.dim_box.clear()
            self.dim_box.addItems(list(choices))
        self.page.show_html(id(result), sweep.render_sweep(result) if result else render_hint(self._get_hint()))
        self.canvas.clear()
        self.canvas.setBackground(self.theme["base"])
        charts = sweep.build_charts(result) if result else []
        self.plots = [self._add_plot(chart, result) for chart in charts if result]
        self._update_controls()
        self.legend.setText(self._render_legend(charts, result) if result else "")

    def _get_hint(self) -> str:
        inspection = self.sweep.inspection
        if inspection.is_recording:
            return "A sweep needs the model itself."
        if not inspection.document["outcome"]:
            return "A sweep is possible once the model is compiled."
        if not self._choices:
            return "This model has no dynamic dims, so there is nothing to sweep."
        return "Run the model at several sizes, to plot latency and memory and to see where in-place verdicts change."

    def _add_plot(self, chart: Chart, result: SweepResult) -> pg.PlotItem:
        sizes = sorted({size for curve in chart.curves for size in curve.sizes})
        scale_x: Callable[[float], float] = math.log10 if sweep.needs_log_axis(sizes) else float
        scale_y: Callable[[float], float] = math.log10 if chart.is_logarithmic else float
        plot = self.canvas.addPlot(enableMenu=False)
        plot.setTitle(chart.title, color=self.theme["text"], size=f"{self.font().pointSizeF()}pt")
        plot.setMouseEnabled(x=False, y=False)
        plot.hideButtons()
        for curve in chart.curves:
            color, points = self.theme[curve.color], ([*map(scale_x, curve.sizes)], [*map(scale_y, curve.values)])
            style = {"symbol": curve.marker, "symbolSize": 7, "symbolBrush": color, "symbolPen": None}
            plot.plot(*points, pen=pg.mkPen(color, width=1.5), antialias=True, **style)
        for size in filter(sizes.__contains__, sweep.list_change_sizes(result)):
            plot.addItem(pg.InfiniteLine(scale_x(size), pen=pg.mkPen(self.theme["red"], style=Qt.PenStyle.DashLine)))
        left_axis, bottom_axis = plot.getAxis("left"), plot.getAxis("bottom")
        for axis in (left_axis, bottom_axis):
            axis.setPen(self.theme["faint"])
            axis.setTextPen(self.theme["muted"])
            axis.setStyle(hideOverlappingLabels=False, maxTickLevel=0)
        labels = {scale_x(size): str(size) for size in sizes}
        label_width = self.fontMetrics().horizontalAdvance(f"{sizes[-1]}0")
        bottom_axis.tickValues = lambda low, high, pixel_count: [
            (1, sweep.select_ticks(list(labels), label_width * (high - low) / max(pixel_count, 1)))
        ]
        bottom_axis.tickStrings = lambda values, *_: [labels.get(value, "") for value in values]
        values = [value for curve in chart.curves for value in curve.values]
        ticks = sweep.choose_log_ticks(min(values), max(values)) if chart.is_logarithmic else [0, max(values)]
        left_axis.setTicks([[(scale_y(tick), chart.format_value(tick)) for tick in ticks]])
        plot.setYRange(scale_y(ticks[0]), scale_y(ticks[-1]), padding=0.08)
        return plot

    def _render_legend(self, charts: list[Chart], result: SweepResult) -> str:
        curves = {curve.label: curve for chart in charts for curve in chart.curves}
        entries = [(curve.color, _MARKER_SYMBOLS[curve.marker], label) for label, curve in curves.items()]
        entries = entries if len(entries) > 1 else []
        entries += [("red", "¦", "a verdict has changed")] if sweep.list_change_sizes(result) else []
        items = [
            f'<font color="{self.theme[color].name()}">{symbol}</font> {label}' for color, symbol, label in entries
        ]
        notes = sweep.render_notes(result) or ["No in-place verdict changes."]
        if len(notes) > _MAX_NOTE_COUNT:
            notes[_MAX_NOTE_COUNT - 1 :] = [
                notes[_MAX_NOTE_COUNT - 1] + f"; {len(notes) - _MAX_NOTE_COUNT} more under Table"
            ]
        heading = " &nbsp; ".join([render_text(f"By {result['axis']}."), *items])
        return f"<style>{self.theme.text_style}</style>{'<br>'.join([heading, *notes])}"
