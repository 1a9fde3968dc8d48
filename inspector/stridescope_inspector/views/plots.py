"""The timeline, memory and roofline plots, built on pyqtgraph."""

from typing import override

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, Qt
from PySide6.QtWidgets import QGraphicsRectItem

from stridescope.reports import formatting
from stridescope_inspector.models import plots
from stridescope_inspector.models.coloring import build_category_legend
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.plots import PlotMark
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_inspector.views.legend import Legend
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import ElidedLabel, Panel, build_column, build_row, create_label
from stridescope_inspector.worker.requests import PeakPerformanceRequest

_HIT_RADIUS = 6
"""The maximum distance, in pixels, at which the pointer hits a mark."""
_MEMORY_LEGEND = (
    ("blue", "buffer"),
    ("green", "shared buffer"),
    ("text", "alias"),
    ("orange outline", "live bytes"),
    ("red dashed", "peak"),
)


class PlotPanel(Panel):
    """A plot of the run. Clicking a mark selects its node, and the selected node's mark is highlighted."""

    def __init__(self, debugger: DebuggerModel, theme: Theme) -> None:
        inspection, selection = debugger.inspection, debugger.selection
        super().__init__(inspection.document_replaced, inspection.measurements_changed, theme.changed)
        self.selection, self.theme = selection, theme
        self.marks: list[PlotMark] = []
        self.caption, self.readout, self.legend = create_label(wrap=True), ElidedLabel("muted"), Legend(theme)
        self.widget = pg.PlotWidget(enableMenu=False)
        self.widget.setMinimumHeight(70)
        self.plot = self.widget.getPlotItem()
        self.plot.setContentsMargins(6, 8, 8, 0)
        self.outline = QGraphicsRectItem()
        self.point_marker = pg.ScatterPlotItem(size=15, brush=None)
        for item in (self.outline, self.point_marker):
            item.setZValue(10)
            self.plot.getViewBox().addItem(item, ignoreBounds=True)
        self._mark_bounds = np.empty((0, 4))
        self.widget.scene().sigMouseClicked.connect(lambda click: self._handle_click(click.scenePos()))
        self.widget.scene().sigMouseMoved.connect(self._handle_hover)
        caption_layout = build_column(self.caption, margins=(8, 3))
        footer_layout = build_row(self.legend, self.readout)
        footer_layout.setContentsMargins(0, 0, 8, 0)
        self.readout.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        for index in range(2):
            footer_layout.setStretch(index, 1)
        self.setLayout(build_column(caption_layout, self.widget, footer_layout))
        selection.selection_changed.connect(self._show_selection)

    def describe_missing_timing(self) -> str:
        if self.selection.inspection.is_recording:
            return "This file has no measurements for this plot."
        return "No timings yet. Run the model (F5) to measure them."

    def draw_items(self, snapshot: Snapshot) -> str:
        """Add the plot items, and return the caption."""
        raise NotImplementedError

    @override
    def refresh_content(self) -> None:
        self.plot.clear()
        self.marks = []
        self.legend.set_entries([])
        self.widget.setBackground(self.theme["base"])
        for side in ("left", "bottom"):
            self.plot.getAxis(side).setPen(self.theme["faint"])
            self.plot.getAxis(side).setTextPen(self.theme["muted"])
        selection = self.selection
        run_record = selection.inspection.document["outcome"]
        self.caption.setText(
            self.draw_items(selection.get_snapshot(selection.last_index))
            if run_record
            else "The model is not compiled yet."
        )
        # The axes of an empty plot would show an arbitrary range.
        for side in ("left", "bottom"):
            self.plot.showAxis(side, bool(self.marks))
        self._mark_bounds = np.array([mark[1:5] for mark in self.marks], float).reshape(-1, 4)
        for item in (self.outline, self.point_marker):
            item.setPen(pg.mkPen(self.theme["text"], width=2))
        self.plot.enableAutoRange()
        self._show_selection()

    def add_bars(self, marks: list[PlotMark], strength: float) -> None:
        for color, (left, bottom, right, top) in self._register_marks(marks):
            # The outline keeps a bar visible when it is narrower than a pixel.
            pen, brush = pg.mkPen(self.theme[color]), self.theme.blend_color(color, strength)
            self.plot.addItem(pg.BarGraphItem(x0=left, x1=right, y0=bottom, y1=top, pen=pen, brush=brush))

    def add_points(self, marks: list[PlotMark], size: int) -> None:
        for color, (x, y, _, _) in self._register_marks(marks):
            pen = pg.mkPen(self.theme["base"], width=0.5)
            self.plot.addItem(pg.ScatterPlotItem(x=x, y=y, size=size, pen=pen, brush=self.theme[color]))

    def add_line(self, x: object, y: object, color: str, **style: object) -> None:
        self.plot.addItem(pg.PlotCurveItem(np.asarray(x), np.asarray(y), pen=pg.mkPen(self.theme[color]), **style))

    def _register_marks(self, marks: list[PlotMark]) -> list[tuple[str, np.ndarray]]:
        self.marks += marks
        colors = dict.fromkeys(mark.color for mark in marks)
        return [(color, np.array([mark[1:5] for mark in marks if mark.color == color], float).T) for color in colors]

    def find_mark(self, position: QPointF) -> PlotMark | None:
        if not self.marks:
            return None
        view_box = self.plot.getViewBox()
        point, pixel_size = view_box.mapSceneToView(position), np.array(view_box.viewPixelSize())
        coordinates = np.array([point.x(), point.y()])
        lower, upper = self._mark_bounds[:, :2], self._mark_bounds[:, 2:]
        gaps = np.maximum(np.maximum(lower - coordinates, coordinates - upper), 0)
        distances = np.hypot(*(gaps / pixel_size).T)
        # Favor points, so that a point on top of a bar can be selected.
        distances -= _HIT_RADIUS / 2 * (lower == upper).all(axis=1)
        return self.marks[int(distances.argmin())] if distances.min() <= _HIT_RADIUS else None

    def _handle_hover(self, position: QPointF) -> None:
        self._describe_mark(self.find_mark(position))

    def _describe_mark(self, mark: PlotMark | None) -> None:
        names = self.selection.inspection.layer_names
        self.readout.show_text(f"{names.format_label(mark.node)}  {mark.description}" if mark else "")

    def _handle_click(self, position: QPointF) -> None:
        if mark := self.find_mark(position):
            self.selection.select_in_plan(mark.node)

    def _show_selection(self) -> None:
        selection = self.selection
        selected_id = (
            selection.resolve_selection(selection.get_snapshot(selection.last_index)) if selection.stages else None
        )
        mark = next((mark for mark in reversed(self.marks) if mark.node == selected_id), None)
        is_point = mark is not None and mark.left == mark.right
        self.outline.setVisible(mark is not None and not is_point)
        self.point_marker.setVisible(is_point)
        self._describe_mark(mark)
        if mark:
            self.outline.setRect(mark.left, mark.bottom, mark.right - mark.left, mark.top - mark.bottom)
            self.point_marker.setData(x=[mark.left], y=[mark.bottom])


class TimelinePlot(PlotPanel):
    @override
    def draw_items(self, snapshot: Snapshot) -> str:
        timeline = plots.TimelineModel(snapshot)
        if not (snapshot.run_record and (snapshot.run_record["timing"] or timeline.marks)):
            return self.describe_missing_timing()
        self.add_bars(timeline.marks, strength=0.75)
        ends, lanes, iqrs = np.array(timeline.error_bars).reshape(-1, 3).T
        whiskers = np.column_stack([ends - iqrs / 2, ends + iqrs / 2]).ravel()
        self.add_line(whiskers, lanes.repeat(2), "text", connect="pairs")
        self.plot.getAxis("left").setTicks([list(enumerate(timeline.lanes))])
        self.plot.getAxis("left").setStyle(textFillLimits=[(0, 2)], hideOverlappingLabels=False)
        self.plot.getAxis("bottom").tickStrings = lambda values, *_: [f"{value:.6g} ms" for value in values]
        self.plot.setMouseEnabled(y=False)
        self.legend.set_entries([("blue", "median time"), ("text", "IQR")])
        timing = snapshot.run_record["timing"]
        caption = plots.format_time_breakdown(timing) if timing else "The file has no end-to-end latency."
        return caption if timeline.has_start_times else f"{caption}  Start times and gaps are unknown."


class MemoryPlot(PlotPanel):
    def __init__(self, debugger: DebuggerModel, theme: Theme) -> None:
        super().__init__(debugger, theme)
        self.debugger = debugger
        debugger.execution_changed.connect(self.invalidate_content)

    @override
    def draw_items(self, snapshot: Snapshot) -> str:
        if marks := plots.build_live_memory_marks(snapshot):
            return self._draw_live_memory(marks)
        if self.selection.inspection.uses_other_engine:
            return "This engine does not expose its memory use."
        memory = plots.MemoryMapModel(snapshot)
        if not (snapshot.run_record and memory.marks):
            return (
                "This file has no buffers." if self.selection.inspection.is_recording else "The arena has no buffers."
            )
        summary = snapshot.run_record["summary"]
        self.add_bars(memory.marks, strength=0.35)
        self.add_points(memory.aliases, size=5)
        self.add_line(np.arange(len(memory.live_bytes) + 1), memory.live_bytes, "orange", stepMode="center")
        peak_pen = pg.mkPen(self.theme["red"], style=Qt.PenStyle.DashLine)
        self.plot.addItem(pg.InfiniteLine(memory.peak_step + 0.5, pen=peak_pen))
        if state := self.debugger.execution_state:
            self.plot.addItem(
                pg.InfiniteLine(memory.steps[state["position"] + 1], pen=pg.mkPen(self.theme["green"], width=3))
            )
        self.plot.getAxis("left").tickStrings = _format_byte_ticks
        self.legend.set_entries([*_MEMORY_LEGEND, ("green outline", "current step")] if state else _MEMORY_LEGEND)
        arena, live = (formatting.format_bytes(size) for size in (summary["arena_bytes"], max(memory.live_bytes)))
        return f"Arena offset vs. execution step.  Arena {arena}; peak {live} live, at step {memory.peak_step}."

    def _draw_live_memory(self, marks: list[PlotMark]) -> str:
        self.add_bars(marks, strength=0.35)
        self.plot.getAxis("left").tickStrings = _format_byte_ticks
        self.legend.set_entries([("blue", "in use"), ("red", "peak")])
        peak = max(marks, key=lambda mark: mark.top)
        peak_text = f"Peak {formatting.format_bytes(peak.top)}, at step {peak.left}."
        return f"Memory in use vs. execution step, as the engine reports it.  {peak_text}  Buffer offsets are unknown."


def _format_byte_ticks(values: list[float], *_: object) -> list[str]:
    return list(map(formatting.format_bytes, values))


class RooflinePlot(PlotPanel):
    def __init__(self, debugger: DebuggerModel, theme: Theme) -> None:
        super().__init__(debugger, theme)
        self._is_peak_pending = False
        debugger.inspection.requests.request_finished.connect(
            lambda: self.invalidate_content() if self._is_peak_pending else None
        )
        for side in ("left", "bottom"):
            axis = self.plot.getAxis(side)
            axis.tickValues = lambda low, high, size: [
                (1, list(range(int(np.ceil(low)), int(np.floor(high)) + 1))[:40])
            ]
            axis.tickStrings = lambda values, *_: [f"{10.0**value:g}" for value in np.clip(values, -30, 30)]

    @override
    def draw_items(self, snapshot: Snapshot) -> str:
        if self.selection.inspection.uses_other_engine:
            return "This engine does not expose the arithmetic of its kernels."
        marks = plots.build_roofline_marks(snapshot)
        if not marks:
            return (
                "No kernel performs arithmetic."
                if snapshot.run_record and snapshot.run_record["timing"]
                else self.describe_missing_timing()
            )
        self.add_points(marks, size=8)
        self.legend.set_entries(build_category_legend({snapshot.nodes[mark.node]["category"] for mark in marks}))
        inspection = self.selection.inspection
        query = inspection.requests.query_model(PeakPerformanceRequest(inspection.job))
        self._is_peak_pending = not query.is_ready
        axes_text = "GFLOP/s vs. FLOP per byte, log-log.  "
        if not query.value:
            return axes_text + (
                query.error
                or ("Peak performance was not measured." if query.is_ready else "Measuring peak performance…")
            )
        peak_gflops, peak_bandwidth = query.value["gflops"], query.value["gbytes_per_s"]
        self.add_line(*plots.compute_roofline(marks, peak_gflops, peak_bandwidth), "text", antialias=True)
        peak_text = f"{peak_gflops:,.0f} GFLOP/s and {peak_bandwidth:,.1f} GB/s"
        has_integers = any("integer" in (snapshot.nodes[mark.node]["kernel"] or "") for mark in marks)
        integer_note = " It is for floating point, so an integer kernel can exceed it." if has_integers else ""
        return f"{axes_text}The line is this device's measured peak: {peak_text}.{integer_note}"
