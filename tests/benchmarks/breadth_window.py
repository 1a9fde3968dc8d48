"""Times the features of one window process from inside it. Run by `breadth.py`; reads memory use from /proc."""

import json
import os
import re
import sys
import tempfile
import time
import traceback
from itertools import pairwise
from pathlib import Path
from statistics import median

from stridescope_inspector.cli import launch
from stridescope_inspector.cli.main import main as run_command

WINDOW_SIZE = (1920, 1080)
SCALES = (3, 1, 0.7, 0.55, 0.4, 0.25, 0.15, 0.08, 0.04, 0.02, 0.005, 0)
FRAME_COUNT = 21
EXPORTS = (".html", ".json", ".csv", ".md", ".trace", ".svg", ".png")


class WindowProbe:
    def __init__(self, start_time, window, node, faulty_kernel_path, directory):
        from PySide6.QtCore import Qt, QTimer

        self.start_time, self.window, self.metrics = start_time, window, {}
        self.node, self.faulty_kernel_path, self.directory = node, Path(faulty_kernel_path), Path(directory)
        self.tick_times, self.paint_count = [], 0
        self.tick_timer = QTimer(interval=1, timerType=Qt.TimerType.PreciseTimer)
        self.tick_timer.timeout.connect(lambda: self.tick_times.append(time.perf_counter()))
        self.tick_timer.start()
        window.inspection.measurements_changed.connect(self.on_plan_ready)
        window.inspection.load_finished.connect(self.on_load_finished)

    def record_elapsed_time(self, name):
        self.metrics.setdefault(name, time.time() - self.start_time)

    def on_plan_ready(self):
        inspection = self.window.inspection
        self.record_elapsed_time("open")
        statuses = (
            Path(f"/proc/{pid}/status")
            for pid in (os.getpid(), inspection.workers.engine.pid, inspection.workers.layout.pid)
        )
        peaks = (int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) for status in statuses)
        self.metrics.setdefault("peak memory once open", sum(peaks) * 1024)

    def on_load_finished(self):
        from PySide6.QtCore import QTimer

        if "open and time" not in self.metrics:
            self.record_elapsed_time("open and time")
            QTimer.singleShot(300, self.run_benchmarks)

    def time_action(self, action, *arguments, is_busy=lambda: False):
        """Return the seconds until the workers have replied and the result is laid out and painted."""
        from PySide6.QtWidgets import QApplication

        start, inspection = time.perf_counter(), self.window.inspection
        action(*arguments)
        QApplication.processEvents()
        while inspection.is_waiting or is_busy():
            time.sleep(0.002)
            QApplication.processEvents()
        QApplication.processEvents()
        assert not inspection.error, inspection.error
        return time.perf_counter() - start

    def time_frame(self, action, *arguments):
        previous_paint_count = self.paint_count
        elapsed_seconds = self.time_action(action, *arguments)
        assert self.paint_count > previous_paint_count, "the canvas was not painted"
        return elapsed_seconds

    def run_benchmarks(self):
        try:
            self.tick_timer.stop()
            self.metrics["longest stall while opening"] = max(
                later - earlier for earlier, later in pairwise(self.tick_times)
            )
            for measure in (
                self.measure_browsing,
                self.measure_pan_and_zoom,
                self.measure_tabs,
                self.measure_exports,
                self.measure_debugger,
                self.measure_captures,
            ):
                measure()
        except BaseException:
            # Qt would print the exception and leave the window open.
            traceback.print_exc()
            os._exit(1)
        print(json.dumps(self.metrics))
        self.window.close()

    def measure_browsing(self):
        """Each metric is the maximum over its samples."""
        from PySide6.QtCore import Qt

        window, selection, metrics = self.window, self.window.selection, self.metrics
        ids = selection.snapshot.outline.ids
        metrics["select"] = max(self.time_action(selection.select_node, key) for key in ids[:: len(ids) // 20 + 1])
        search = window.toolbar.search_box.setText
        metrics["search"] = max(self.time_action(search, query) for query in ("a", "mul|conv", r"\d+.*add", ""))
        table = window.tabs["Nodes"]
        metrics["filter"] = max(self.time_action(table.filter_field.setText, query) for query in ("a", "mul|conv", ""))
        sort, columns = table.view.horizontalHeader().setSortIndicator, [*range(len(table.table.columns)), -1]
        metrics["sort"] = max(self.time_action(sort, index, Qt.SortOrder.AscendingOrder) for index in columns)
        metrics["step to a pass"] = max(
            self.time_action(selection.set_stage, index) for index in range(selection.last_index, -1, -1)
        )

    def measure_pan_and_zoom(self):
        """Use the imported graph, fully expanded. Report the median frame time at the slowest scale."""
        graph, pans, zooms = self.window.explorer.primary, [], []
        self.metrics["expand all"] = self.time_action(self.window.explorer.expand_all)
        for scale in SCALES:
            graph.camera.scale = max(scale, graph.camera.compute_fit_scale(graph.scene))
            middle = graph.scene.box_by_node[graph.snapshot.outline.ids[len(graph.scene.box_by_node) // 3]]
            self.time_action(graph.center_on, *graph.scene.get_center(middle))
            pans.append(median(self.time_frame(graph.pan_by, 0, 30) for _ in range(FRAME_COUNT)))
            zooms.append(median(self.time_frame(graph.zoom_by, 1.003) for _ in range(FRAME_COUNT)))
        self.metrics |= {"a frame of pan": max(pans), "a frame of zoom": max(zooms)}

    def measure_tabs(self):
        window, metrics = self.window, self.metrics
        selection, explorer = window.selection, window.explorer
        self.time_action(selection.select_in_plan, self.node)
        metrics["color"] = max(
            self.time_action(explorer.set_color_mode, name) for name in ("Time", "Bytes", "Op category")
        )
        metrics["collapse all"] = self.time_action(explorer.collapse_all)
        self.time_action(window.show_tab, "Changes")
        metrics["compare first and last pass"] = self.time_action(selection.set_compared_stage, 0)
        self.time_action(selection.set_compared_stage, None)
        metrics["compare policies"] = self.time_action(window.compare_policies)
        for title in ("Findings", "History", "Kernel", "Values"):
            metrics[title.lower()] = self.time_action(window.show_tab, title)
        for title in ("Timeline", "Memory", "Roofline"):
            metrics[title.lower()] = self.time_action(
                window.show_tab, title, is_busy=lambda tab=window.tabs[title]: not tab.plot
            )
        for title in ("Nodes", "Details"):
            self.time_action(window.show_tab, title)
        metrics["time again"] = self.time_action(window.inspection.run_model)

    def measure_exports(self):
        from stridescope_inspector.models.export import export_document

        for suffix in (*EXPORTS, ".stridescope"):
            target = self.directory / f"window{suffix}"
            self.metrics[f"export {suffix}"] = self.time_action(
                export_document, self.window.inspection, target, lambda: None
            )

    def measure_debugger(self):
        window, metrics = self.window, self.metrics
        debugger, experiments = window.debugger, window.experiments
        self.time_action(debugger.run_to_selection)
        metrics["step the run"] = self.time_action(debugger.step_forward)
        metrics["verify"] = self.time_action(debugger.run_verification)
        experiments.editor_sources[self.node] = self.faulty_kernel_path.read_text()
        metrics["what if"] = self.time_action(experiments.rebuild_kernel, self.node)
        assert experiments.result.after, experiments.result.error
        metrics["blame"] = self.time_action(debugger.run_blame)
        assert debugger.blame_result["kind"] == "edit"
        metrics["reduce"] = self.time_action(debugger.run_reduction, str(self.directory / "window.onnx"))

    def measure_captures(self):
        from stridescope_inspector.views.comparison_window import ComparisonWindow

        window, capture = self.window, str(self.directory / "window.stridescope")
        self.metrics["open a capture"] = self.time_action(window.inspection.open_source, capture)
        self.metrics["diff"] = self.time_action(
            window.export_actions.open_comparison,
            capture,
            is_busy=lambda: window.findChild(ComparisonWindow).comparison.is_waiting,
        )


def instrument_window(start_time, settings_directory, probe_arguments):
    from PySide6.QtCore import QSettings, QTimer

    from stridescope_inspector.views import canvas, workspace

    QSettings.setPath(QSettings.Format.NativeFormat, QSettings.Scope.UserScope, settings_directory)
    probes = []
    paint = canvas.Canvas.paintEvent

    class ProbedWindow(workspace.MainWindow):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            QTimer.singleShot(0, lambda: self.window().resize(*WINDOW_SIZE))
            probes.append(WindowProbe(start_time, self, *probe_arguments))

    def paint_and_count(self, event):
        paint(self, event)
        if self.scene_painter:
            probes[0].paint_count += 1
            probes[0].record_elapsed_time("first drawn graph")

    workspace.MainWindow, canvas.Canvas.paintEvent = ProbedWindow, paint_and_count


def main(start_time, model, *probe_arguments):
    start_inspection = launch._start_inspection

    def start_then_instrument(*arguments):
        """Import Qt at the same point as the command does, so that start-up time is comparable."""
        inspection, display_error = start_inspection(*arguments)
        if display_error:
            sys.exit(display_error)
        instrument_window(float(start_time), settings_directory, probe_arguments)
        return inspection, None

    with tempfile.TemporaryDirectory() as settings_directory:
        launch._start_inspection = start_then_instrument
        return run_command([model])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
