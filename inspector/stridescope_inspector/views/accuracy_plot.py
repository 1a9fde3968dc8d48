"""The plot of SQNR over execution order."""

from typing import override

import pyqtgraph as pg

from stridescope_inspector.models.accuracy_charts import ACCUMULATED_COLOR, LOCAL_COLOR, build_sqnr_marks
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_inspector.views.plots import PlotPanel
from stridescope_inspector.views.theme import Theme


class SqnrPlot(PlotPanel):
    def __init__(self, debugger: DebuggerModel, theme: Theme) -> None:
        super().__init__(debugger, theme)
        self.caption.hide()
        self.legend.setMinimumWidth(self.fontMetrics().horizontalAdvance("accumulated layer alone (▼)") + 64)
        self.widget.setAccessibleName("SQNR of each tensor, in execution order")

    @override
    def draw_items(self, snapshot: Snapshot) -> str:
        if snapshot.accuracy is None:
            return ""
        accumulated, local = build_sqnr_marks(snapshot.accuracy, snapshot)
        self.add_line([mark.left for mark in accumulated], [mark.top for mark in accumulated], ACCUMULATED_COLOR)
        points = {"x": [mark.left for mark in local], "y": [mark.top for mark in local]}
        self.plot.addItem(pg.ScatterPlotItem(**points, symbol="t", size=8, pen=None, brush=self.theme[LOCAL_COLOR]))
        self.marks += local
        self.add_points(accumulated, size=5)
        self.plot.getAxis("left").tickStrings = lambda values, *_: [f"{value:g} dB" for value in values]
        self.plot.getAxis("bottom").tickStrings = lambda values, *_: [f"#{value:g}" for value in values]
        self.plot.getAxis("left").setStyle(maxTickLevel=0)
        self.plot.getAxis("bottom").setStyle(maxTickLevel=0)
        self.legend.set_entries([(ACCUMULATED_COLOR, "accumulated"), (LOCAL_COLOR, "layer alone (▼)")])
        return ""
