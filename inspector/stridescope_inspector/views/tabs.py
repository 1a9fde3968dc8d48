"""The tab registry. An entry defines a panel's dock, menu item, shortcut and help entry."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from PySide6.QtWidgets import QWidget

from stridescope_inspector.views.docks import BOTTOM_DOCK, NODE_DOCK
from stridescope_inspector.views.lazy_tabs import LazyModule
from stridescope_inspector.views.node_panel import DetailsTab, HistoryTab, KernelTab, WhatIfTab
from stridescope_inspector.views.plot_tab import PlotTab
from stridescope_inspector.views.tables import ChangeTable, NodeTable
from stridescope_inspector.views.window_context import WindowContext

if TYPE_CHECKING:
    from stridescope_inspector.views import accuracy_tabs, debug_tabs, file_tabs, findings_tab, summary_tab, values_tab
else:
    # These tabs are hidden at first, and their modules would delay the first graph.
    accuracy_tabs, debug_tabs, file_tabs, findings_tab, summary_tab, values_tab = map(
        LazyModule, ("accuracy_tabs", "debug_tabs", "file_tabs", "findings_tab", "summary_tab", "values_tab")
    )


class TabSpec(NamedTuple):
    title: str
    dock: str
    shortcut: str
    create_widget: Callable[[WindowContext], QWidget]


TABS = (
    TabSpec("Nodes", BOTTOM_DOCK, "Alt+1", lambda w: NodeTable(w.selection, w.theme)),
    TabSpec(
        "Summary",
        BOTTOM_DOCK,
        "Ctrl+Shift+Y",
        lambda w: summary_tab.SummaryTab(w.selection, w.theme),
    ),
    TabSpec(
        "Weights",
        BOTTOM_DOCK,
        "Ctrl+Alt+W",
        lambda w: file_tabs.InitializerTable(w.values, w.theme, w.show_initializer),
    ),
    TabSpec("Changes", BOTTOM_DOCK, "Alt+2", lambda w: ChangeTable(w.selection, w.theme)),
    TabSpec("Timeline", BOTTOM_DOCK, "Alt+3", lambda w: PlotTab("TimelinePlot", w.debugger, w.theme)),
    TabSpec("Memory", BOTTOM_DOCK, "Alt+4", lambda w: PlotTab("MemoryPlot", w.debugger, w.theme)),
    TabSpec("Roofline", BOTTOM_DOCK, "Alt+5", lambda w: PlotTab("RooflinePlot", w.debugger, w.theme)),
    TabSpec(
        "Findings",
        BOTTOM_DOCK,
        "Alt+6",
        lambda w: findings_tab.FindingTable(w.debugger, w.experiments, w.theme, w.show_tab),
    ),
    TabSpec(
        "Values",
        BOTTOM_DOCK,
        "Ctrl+Shift+V",
        lambda w: values_tab.ValuesTab(w.values, w.theme, w.commands),
    ),
    TabSpec(
        "Checks",
        BOTTOM_DOCK,
        "Ctrl+Shift+H",
        lambda w: debug_tabs.ChecksTab(w.debugger, w.experiments, w.theme, w.commands),
    ),
    TabSpec("Shapes", BOTTOM_DOCK, "Ctrl+Shift+A", lambda w: debug_tabs.ShapesTab(w.debugger, w.theme)),
    TabSpec("Sweep", BOTTOM_DOCK, "Ctrl+Shift+J", lambda w: PlotTab("SweepPanel", w.debugger, w.theme, "sweep_panel")),
    TabSpec("Accuracy", BOTTOM_DOCK, "Ctrl+Shift+L", lambda w: accuracy_tabs.AccuracyTab(w)),
    TabSpec("Details", NODE_DOCK, "Alt+7", lambda w: DetailsTab(w.selection, w.theme)),
    TabSpec(
        "Docs",
        NODE_DOCK,
        "Shift+F1",
        lambda w: file_tabs.DocsTab(w.selection, w.values.file_contents, w.theme),
    ),
    TabSpec("History", NODE_DOCK, "Alt+8", lambda w: HistoryTab(w.selection, w.theme)),
    TabSpec("Kernel", NODE_DOCK, "Alt+9", lambda w: KernelTab(w.selection, w.experiments, w.theme, w.commands)),
    TabSpec("Error", NODE_DOCK, "Ctrl+Shift+G", lambda w: accuracy_tabs.ErrorTab(w)),
    TabSpec("What if", NODE_DOCK, "Ctrl+Shift+W", lambda w: WhatIfTab(w.debugger, w.experiments, w.theme, w.commands)),
)
